"""The batches of a ShardDataset, in an order that reads its shards from front to back."""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ._batches import RankBatches
from ._collate import Batch
from ._epochs import Position, worker_and_count
from ._files import StrPath
from .shard_dataset import ShardDataset

_RUN = 16  # A rank reads in shuffle_buffer / _RUN places at once, so that sorted classes mix.


class ShardReader(RankBatches, IterableDataset[Batch]):
    """Yields whole batches, so give it to a DataLoader with `batch_size=None`.

    `root` is a ShardDataset, or its `roots`, and then `options` are its other arguments.
    With `drop_last`, the batches left over among the ranks are dropped, and so is the short batch of a data
    set that has one shape. Without it, up to `world_size - 1` batches are repeated instead.
    """

    def __init__(
        self,
        root: StrPath | Sequence[StrPath] | ShardDataset,
        batch_size: int,
        *,
        shuffle: bool = True,
        shuffle_buffer: int = 1000,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = True,
        **options: Any,
    ) -> None:
        data = root if isinstance(root, ShardDataset) and not options else ShardDataset(root, **options)  # type: ignore[arg-type]
        RankBatches.__init__(self, data, batch_size, shuffle, seed, drop_last, rank, world_size)
        self.root, self.unscale, self._shuffle_buffer = data.caches[0].root, data.unscale, shuffle_buffer
        buckets = list(data.indices_by_shape().values())
        self._shapes = np.empty(len(data), np.min_scalar_type(len(buckets)))
        for number, bucket in enumerate(buckets):
            self._shapes[bucket] = number
        self._counts = list(map(len, buckets))
        shards = [
            (os.path.basename(one.path), one.samples) for cache in data.caches for one in cache.index.shards
        ]
        self._contents = f"{len(data)} samples, checksum {zlib.crc32(ascii(shards).encode()):08x}"
        self._position: Position | None = None  # of the last pass that began
        self._resumed: dict[str, Any] | None = None  # a loaded state, until its pass begins
        self._require_a_batch()
        self._report_loss()

    def set_epoch(self, epoch: int) -> None:
        self._refuse_second_split(True)  # Even on one rank, Accelerate cannot split a batch that has text.
        super().set_epoch(epoch)
        if self._position and self._position.epoch != epoch:
            self._position, self._resumed = None, None

    def state_dict(self) -> dict[str, Any]:
        """Where this worker is in its pass. torchdata's StatefulDataLoader collects it from each."""
        if self._epochs.last_ran_in_workers and not (get_worker_info() or self._resumed):
            raise RuntimeError(
                "DataLoader workers read this ShardReader, and only they know its position. "
                "Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        return self._settings() | asdict(self._position or self._epochs.upcoming)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`, in that state's epoch."""
        self._require_same_settings(state)
        if "skipped" not in state:
            warnings.warn(
                f"An older featcache saved this state. Epoch {state['epoch']} goes on after the same number "
                "of batches, but in a new order, so it may repeat some samples and miss others.",
                stacklevel=2,
            )
        self._position, self._resumed = (
            Position(state["epoch"], state["served"], state.get("skipped", 0)),
            state,
        )
        self._epochs.resume(self._position)

    def __iter__(self) -> Iterator[Batch]:
        # Not a generator, because state_dict must describe this pass even before its first batch.
        if self._resumed:
            self._require_same_settings(self._resumed)  # it may have been loaded before the workers started
        self._position, self._resumed = self._epochs.upcoming, None
        self._epochs.count(self._position)
        return self._pass(self._position)

    def _pass(self, position: Position) -> Iterator[Batch]:
        self._require_a_batch()  # The ranks may have started after this reader was made.
        indices, edges = self._plan(position.epoch)
        for number in _turns(range(position.skipped, len(edges) - 1))[position.served :]:
            noise = torch.Generator().manual_seed(hash((self._seed, position.epoch, self.rank, number)))
            batch = indices[edges[number] : edges[number + 1]].tolist()
            items = [self.dataset.read(index, noise, front_to_back=True) for index in batch]
            position.served += 1
            yield self.dataset.collate(items)
        if not self._epochs.workers_agree:
            raise RuntimeError(
                "This reader's workers are in different epochs. Call set_epoch before each pass."
            )

    def _require_a_batch(self) -> None:
        if not self._evened():
            raise ValueError(
                f"{self.root} has {len(self.dataset)} samples: too few for batch_size={self.batch_size} and "
                f"world_size={self.world_size}. drop_last=False yields every sample."
            )

    def _total(self) -> int:
        rounding = 0 if self.drop_last and len(self._counts) == 1 else self.batch_size - 1
        return sum((count + rounding) // self.batch_size for count in self._counts)

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """This rank's items, batch after batch, and where each batch starts among them."""
        rng, size, total = np.random.default_rng([self._seed, epoch]), self.batch_size, self._total()
        sequence = self._mixed_sequence(rng) if self._shuffle else np.arange(len(self.dataset))
        # A batch is the next samples of one shape. Batches take turns as their first samples do.
        places, ends = self._shapes[sequence].argsort(kind="stable"), np.cumsum(self._counts)
        starts = np.concatenate([np.arange(end - count, end, size) for count, end in zip(self._counts, ends)])
        sizes, order = np.diff(starts, append=len(places)), places[starts[:total]].argsort()
        if self._shuffle and self.drop_last:  # Every batch has the same chance to be left over.
            order = np.delete(order, rng.choice(total, total - self._evened(), replace=False))
        own = np.array_split(np.resize(order, self._evened()), self.world_size)[self.rank]
        edges = np.concatenate([[0], sizes[own].cumsum()])
        return sequence[places[np.repeat(starts[own] - edges[:-1], sizes[own]) + np.arange(edges[-1])]], edges

    def _mixed_sequence(self, rng: np.random.Generator) -> np.ndarray:
        """The shuffled shards are joined and cut into equal streams. A rank reads its own side by side.

        The first stream starts anywhere, so every sample has the same chance to come last.
        """
        shards, count = self.dataset.indices_by_shard(), len(self.dataset)
        sequence = np.roll(
            np.concatenate([shards[n] for n in rng.permutation(len(shards))]), rng.integers(count)
        )
        streams = max(1, self._shuffle_buffer // _RUN)
        turn = np.linspace(0, streams * self.world_size, count, endpoint=False)
        turn = (turn // streams + turn % 1) * (count / self.world_size)
        turn += rng.uniform(0, self._shuffle_buffer, count)
        return sequence[turn.argsort()]

    def _settings(self) -> dict[str, Any]:
        """Everything that decides a worker's batches, except the epoch."""
        worker, workers = worker_and_count()
        return {
            "world_size": self.world_size,
            "rank": self.rank,
            "num_workers": workers,
            "worker": worker,
            "batch_size": self.batch_size,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "shuffle_buffer": self._shuffle_buffer,
            "drop_last": self.drop_last,
            "shards": self._contents,
        }

    def _require_same_settings(self, state: dict[str, Any]) -> None:
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise ValueError(
                    f"Cannot resume {self.root}: the state was saved with {name}={state.get(name)!r}, "
                    f"and now {name}={value!r}. Restore that, or start the epoch again without the state."
                )


def _turns(batches: range) -> list[int]:
    """This worker's batches. A DataLoader asks its workers in turn, so any number of them gives one order."""
    worker, workers = worker_and_count()
    rounds, rest = divmod(len(batches), workers)
    # The last batches go to the workers that saved states expect to have one more.
    last = batches[rounds * workers :][rest * worker // workers : rest * (worker + 1) // workers]
    return [*batches[worker : rounds * workers : workers], *last]
