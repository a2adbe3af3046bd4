"""Training batches from the shards that `--layout webdataset` writes."""

from __future__ import annotations

import os
import random
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ._files import StrPath
from ._ranks import OnRank
from ._shard_batches import SampleLoader
from ._shard_index import read_index
from ._shard_order import ClassMixing, Survey, full_batches, run_of, shuffled
from ._shard_samples import Sample

_QUIET_LOSS = 0.02  # the share of an epoch that may be left out without a warning
_KEEP_ALL = "drop_last=False yields every sample."


@dataclass
class _Progress:
    """How far one worker is in one pass."""

    epoch: int
    served: int = 0  # batches
    noise: str = ""  # the generator's state after them, in hex: a tensor would be slow to send at each step


class ShardReader(OnRank, IterableDataset[dict[str, Any]]):
    """Yields whole batches, so give it to a DataLoader with `batch_size=None`.

    A batch has `key` and `txt` (lists) and, where the shards hold them, `latent` (B, C, h, w) or
    (B, C, t, h, w), sampled and scaled; `label` (B,); `t5` (B, T, D) with `mask` (B, T); `pooled` (B, P); and
    a pipeline's prompt tensors and any other `<name>.npy` under their own names. T is `max_length`, or with
    None the length of the batch's longest caption. Each suffix in `members`, such as "json", adds a list of
    its bytes.

    The shards are joined into one sequence, and each worker of each rank reads one part of it. Every rank
    yields `len(self)` batches. For that, `drop_last` leaves samples out. Without it, a few batches repeat.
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
        drop_last: bool = True,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.root = os.path.abspath(root)
        OnRank.__init__(self, rank, world_size)
        self._batch_size, self._seed = batch_size, seed
        self._shuffle, self._shuffle_buffer = shuffle, shuffle_buffer
        self._shards, scale = read_index(self.root)
        self._loader = SampleLoader(self.root, scale, max_length, tuple(members))
        self._samples = sum(shard.samples for shard in self._shards)
        listing = [(os.path.basename(shard.path), shard.samples) for shard in self._shards]
        self._contents = f"{self._samples} samples, checksum {zlib.crc32(ascii(listing).encode()):08x}"

        # Shared with the workers, so that persistent workers see set_epoch.
        self._epoch = torch.tensor(0).share_memory_()
        self._read_by_workers = torch.tensor(False).share_memory_()
        self._epoch_is_used = torch.tensor(False).share_memory_()
        self._progress = _Progress(epoch=0)
        self._resumed: dict[str, Any] | None = None  # a loaded state, until its pass starts

        if not self._samples:
            raise ValueError(f"{self.root} has 0 samples: too few for a batch")
        self._survey = None if drop_last else Survey(self._shards, batch_size)
        batches = f"batch_size={batch_size} and world_size={self.world_size}"
        if not len(self):
            raise ValueError(f"{self.root} has {self._samples} samples: too few for {batches}. {_KEEP_ALL}")
        if self._remainder > _QUIET_LOSS * self._samples:
            warnings.warn(
                f"With {batches}, each epoch leaves out {self._remainder} of the {self._samples} samples in "
                f"{self.root}. {_KEEP_ALL}",
                stacklevel=2,
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the noise of the next pass. Every rank must use the same seed and epoch."""
        self._epoch.fill_(epoch)
        self._epoch_is_used.fill_(False)
        if epoch != self._progress.epoch:
            self._progress, self._resumed = _Progress(int(epoch)), None

    def state_dict(self) -> dict[str, Any]:
        """Where this worker is in its pass. torchdata's StatefulDataLoader collects it from each."""
        if self._resumed:
            return dict(self._resumed)
        if self._read_by_workers and not get_worker_info():
            raise RuntimeError(
                "DataLoader workers read this ShardReader, and only they know its position. "
                "Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        return {**self._settings(), **asdict(self._progress)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`, in that state's epoch."""
        self._require_same_settings(state)
        self._progress = _Progress(state["epoch"], state["served"], state["noise"])
        self._resumed = dict(state)
        self._epoch_is_used.fill_(False)

    def __len__(self) -> int:
        if self._survey:
            return (self._survey.batches + self.world_size - 1) // self.world_size
        return self._samples // (self._batch_size * self.world_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator, because state_dict must describe this pass even before its first batch.
        if self._resumed:
            self._require_same_settings(self._resumed)  # it may have been loaded before the workers started
        else:
            self._progress = _Progress(int(self._epoch))
        self._resumed = None
        self._read_by_workers.fill_(get_worker_info() is not None)
        return self._pass(self._progress)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A deep copy's tensors are not in shared memory yet."""
        self.__dict__.update(attributes)
        self._epoch.share_memory_()
        self._read_by_workers.share_memory_()
        self._epoch_is_used.share_memory_()

    @property
    def _remainder(self) -> int:
        return 0 if self._survey else self._samples % (self._batch_size * self.world_size)

    def _pass(self, progress: _Progress) -> Iterator[dict[str, Any]]:
        if not len(self):  # the ranks may have started after this reader was made
            raise ValueError(f"{self.root} has too few samples for {self.world_size} ranks. {_KEEP_ALL}")
        if self._shuffle and _worker_and_count()[0] == 0:
            if self._epoch_is_used:
                warnings.warn(
                    f"This pass over {self.root} repeats the order and the noise of the last one. "
                    "Call the reader's set_epoch(epoch) before each pass.",
                    stacklevel=1,
                )
            self._epoch_is_used.fill_(True)
        shards, turn = list(self._shards), 0
        rng = random.Random(f"{self._seed}:{progress.epoch}")
        if self._shuffle:
            rng.shuffle(shards)
            turn = rng.randrange(self._samples)  # start anywhere, so that any sample can be the one left out
        mine = self._batch_numbers()
        start, stop = mine.start * self._batch_size, mine.stop * self._batch_size
        if self._survey:
            samples = self._survey.samples_of(shards, turn, mine)
        else:
            samples = run_of(shards * 2, turn + start, turn + stop)

        # Up to here every worker drew the same numbers; from here each has its own.
        rng.seed(f"{rng.random()}:{start}")
        noise = torch.Generator().manual_seed(rng.getrandbits(63))
        if progress.noise:
            noise.set_state(torch.frombuffer(bytearray.fromhex(progress.noise), dtype=torch.uint8))
        if self._shuffle:
            samples = shuffled(samples, self._shuffle_buffer, rng)
        mixing = ClassMixing(self.root)
        # The order needs only headers, so batches that were already served are skipped without reading.
        for group in islice(self._batched(samples, len(mine)), progress.served, None):
            batch = self._loader.batch(group, noise)
            if self._shuffle and getattr(batch.get("label"), "ndim", 0) == 1:  # a label.npy may be anything
                mixing.watch(batch["label"].tolist())
            progress.served += 1
            progress.noise = noise.get_state().numpy().tobytes().hex()
            yield batch

    def _batch_numbers(self) -> range:
        """This worker's batches, among those of all ranks."""
        worker, workers = _worker_and_count()
        return range(*(self.rank * len(self) + len(self) * edge // workers for edge in (worker, worker + 1)))

    def _batched(self, samples: Iterator[Sample], count: int) -> Iterator[list[Sample]]:
        """Exactly `count` batches. With mixed shapes, the largest short batches make up the count."""
        full, unfilled = yield from full_batches(samples, self._batch_size)
        kept, lost = unfilled[: count - full], sum(map(len, unfilled[count - full :]))
        run = count * self._batch_size
        if lost and lost / run + self._remainder / self._samples > _QUIET_LOSS:
            warnings.warn(
                f"A worker leaves out {lost} of its {run} samples from {self.root} in this epoch, as their "
                f"shapes fill no batch. {_KEEP_ALL}",
                stacklevel=1,
            )
        yield from kept

    def _settings(self) -> dict[str, Any]:
        """Everything that decides a worker's batches, except the epoch."""
        worker, workers = _worker_and_count()
        return {
            "world_size": self.world_size,
            "rank": self.rank,
            "num_workers": workers,
            "worker": worker,
            "batch_size": self._batch_size,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "shuffle_buffer": self._shuffle_buffer,
            "drop_last": self._survey is None,
            "shards": self._contents,
        }

    def _require_same_settings(self, state: dict[str, Any]) -> None:
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise ValueError(
                    f"Cannot resume {self.root}: the state was saved with {name}={state.get(name)!r}, "
                    f"and now {name}={value!r}. Restore that, or start the epoch again without the state."
                )


def _worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
