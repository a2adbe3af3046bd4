"""Training batches from the shards that `--layout webdataset` writes."""

import os
import random
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ._files import StrPath
from ._ranks import rank_and_world_size
from ._shard_index import read_index
from ._shard_samples import FEATURES, Sample, read_run


class ShardReader(IterableDataset[dict[str, Any]]):
    """Yields whole batches, so give it to a DataLoader with `batch_size=None`.

    A batch has `key` and `txt` (lists) and, where the shards hold them, `latent` (B, C, h, w), sampled and
    scaled; `t5` (B, T, D) with `mask` (B, T); and `pooled` (B, P). T is `max_length`, or with None the length
    of the batch's longest caption. Each suffix in `members`, such as "json", adds a list of its bytes.

    The shards are laid end to end, and each worker of each rank reads one run of that sequence. A run is a
    whole number of batches, so every rank yields `len(self)` of them, whatever the sizes of the shards.
    """

    def __init__(
        self,
        root: StrPath,
        batch_size: int,
        *,
        max_length: int | None = 300,
        shuffle: bool = True,
        shuffle_buffer: int = 1000,
        seed: int = 0,
        members: Sequence[str] = (),
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.root = os.path.abspath(root)
        self.rank, self.world_size = rank_and_world_size(rank, world_size)
        self._batch_size, self._max_length, self._members = batch_size, max_length, tuple(members)
        self._shuffle, self._shuffle_buffer, self._seed = shuffle, shuffle_buffer, seed
        self._epoch = torch.tensor(0).share_memory_()  # so that set_epoch reaches persistent workers
        self._shards, self._scale = read_index(self.root)
        self._samples = sum(shard.samples for shard in self._shards)
        if not len(self):
            raise ValueError(
                f"{self.root} has {self._samples} samples: too few for a batch of {batch_size} "
                f"on each of {self.world_size} ranks"
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the noise of the next pass. Every rank must use the same seed and epoch."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._samples // (self._batch_size * self.world_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        shards, offset = list(self._shards), 0
        rng = random.Random(f"{self._seed}:{int(self._epoch)}")
        if self._shuffle:
            rng.shuffle(shards)
            offset = rng.randrange(self._samples)  # runs wrap around, so any sample can be the one left over
        start, stop = self._run()
        samples = read_run(shards * 2, offset + start, offset + stop, self._members)

        # Up to here every worker drew the same numbers; from here each has its own.
        rng.seed(f"{rng.random()}:{start}")
        noise = torch.Generator().manual_seed(rng.getrandbits(63))
        if self._shuffle:
            samples = _shuffled(samples, self._shuffle_buffer, rng)
        for batch in _batched_by_shape(samples, self._batch_size):
            yield self._collate(batch, noise)

    def _run(self) -> tuple[int, int]:
        """Where this worker's samples start and stop."""
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        first, last = (self.rank * len(self) + len(self) * edge // workers for edge in (worker, worker + 1))
        return first * self._batch_size, last * self._batch_size

    def _collate(self, samples: list[Sample], noise: torch.Generator) -> dict[str, Any]:
        batch: dict[str, Any] = {name: [sample[name] for sample in samples] for name in ("key", "txt")}
        batch |= {suffix: [sample["members"][suffix] for sample in samples] for suffix in self._members}
        if latents := _features(samples, "latent"):
            if self._scale is None:
                raise ValueError(f"{self.root} holds latents, but its index.json has no scaling_factor")
            mean, std = torch.stack(latents).float().chunk(2, dim=1)
            batch["latent"] = self._scale.apply(mean + std * torch.randn(mean.shape, generator=noise))
        if captions := _features(samples, "t5"):
            batch["t5"], batch["mask"] = _padded(captions, self._max_length)
        if pooled := _features(samples, "pooled"):
            batch["pooled"] = torch.stack(pooled)
        return batch


def _shuffled(samples: Iterable[Sample], buffer_size: int, rng: random.Random) -> Iterator[Sample]:
    buffer: list[Sample] = []
    for sample in samples:
        buffer.append(sample)
        if len(buffer) >= buffer_size:
            yield buffer.pop(rng.randrange(len(buffer)))
    rng.shuffle(buffer)
    yield from buffer


def _batched_by_shape(samples: Iterable[Sample], batch_size: int) -> Iterator[list[Sample]]:
    """Exactly one batch for every `batch_size` samples, each of one latent shape."""
    waiting: dict[Any, list[Sample]] = defaultdict(list)
    for sample in samples:
        shape = sample["latent"].shape if "latent" in sample else None
        waiting[shape].append(sample)
        if len(waiting[shape]) == batch_size:
            yield waiting.pop(shape)
    # Mixed shapes leave groups that never filled. The largest make up the count that other ranks expect.
    batches_owed = sum(map(len, waiting.values())) // batch_size
    yield from sorted(waiting.values(), key=len, reverse=True)[:batches_owed]


def _features(samples: list[Sample], name: str) -> list[torch.Tensor]:
    """This feature of every sample, or [] if none has it."""
    lacking = [sample for sample in samples if name not in sample]
    if 0 < len(lacking) < len(samples):
        raise ValueError(f"{lacking[0]['shard']} has no {lacking[0]['key']}.{FEATURES[name]}, unlike others")
    return [] if lacking else [sample[name] for sample in samples]


def _padded(captions: list[torch.Tensor], length: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.tensor([len(caption) for caption in captions])
    if length is None:
        length = int(tokens.max())
    elif tokens.max() > length:
        warnings.warn(f"Some captions have more tokens than max_length={length}, and are cut.", stacklevel=1)
    features = captions[0].new_zeros(len(captions), length, captions[0].shape[-1])
    for row, caption in zip(features, captions, strict=True):
        row[: len(caption)] = caption[:length]
    return features, (torch.arange(length) < tokens[:, None]).long()
