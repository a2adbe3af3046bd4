"""Batches whose items all have one shape."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DistributedSampler, Sampler, Subset

from ._batches import RankBatches
from ._epochs import Epochs, Position
from ._trainers import batches_restored_by_torchdata
from .shard_dataset import ShardDataset


class BucketBatchSampler(RankBatches, Sampler[list[int]]):
    """Batches of one bucket each, in a new order for each pass. Pass it as a DataLoader's `batch_sampler`.

    `dataset` is a ShardDataset or an InternalDataMSSigma, or any ConcatDataset or Subset of them.
    With `drop_last`, each bucket's short batch is dropped, as are batches left over among the ranks.
    Without it, short batches stay, and up to `world_size - 1` batches are repeated to even out the ranks.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(dataset, DistributedSampler):  # Lightning makes the sampler again, around one of these
            rank, world_size = dataset.rank, dataset.num_replicas
            shuffle, seed, dataset = dataset.shuffle, dataset.seed, dataset.dataset
        RankBatches.__init__(self, dataset, batch_size, shuffle, seed, drop_last, rank, world_size)
        self._cached: tuple[Any, list[np.ndarray]] = (None, [])

    @property
    def sampler(self) -> BucketBatchSampler:
        """Lightning calls `set_epoch` on this attribute of a batch sampler."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        # Accelerate also loses short batches, if it is left to split them alone.
        self._refuse_second_split(self.world_size > 1 or not self.drop_last)
        self._report_loss()
        return _Pass(self, self._epochs)

    def batches_from(self, epoch: int, start: int) -> Iterator[list[int]]:
        """This rank's batches in that epoch, without the first `start`."""
        rng = np.random.default_rng([self._seed, epoch])
        buckets = [rng.permutation(bucket) if self._shuffle else bucket for bucket in self._buckets()]
        # A batch is kept as a bucket's number and an offset, to avoid a Python object for each item.
        counts = self._counts()
        bucket_of = np.repeat(np.arange(len(buckets)), counts)
        start_of = np.concatenate([np.arange(count) * self.batch_size for count in counts])
        order = rng.permutation(len(bucket_of)) if self._shuffle else np.arange(len(bucket_of))
        for batch in np.resize(order, self._evened())[self.rank :: self.world_size][start:]:
            yield buckets[bucket_of[batch]][start_of[batch] : start_of[batch] + self.batch_size].tolist()

    def _counts(self) -> list[int]:
        rounding = 0 if self.drop_last else self.batch_size - 1
        return [(len(bucket) + rounding) // self.batch_size for bucket in self._buckets()]

    def _total(self) -> int:
        return sum(self._counts())

    def _buckets(self) -> list[np.ndarray]:
        if self._cached[0] is not self.dataset or hasattr(self.dataset, "ratio_index"):  # that may be edited
            self._cached = self.dataset, list(_by_shape(self.dataset).values())
        return self._cached[1]


class _Pass(Iterator[list[int]]):
    """It counts as an epoch only with its first batch, because a DataLoader makes passes that it never uses.

    torchdata's StatefulDataLoader saves and loads its state.
    """

    def __init__(self, sampler: BucketBatchSampler, epochs: Epochs) -> None:
        self._sampler, self._epochs = sampler, epochs
        self._restored = batches_restored_by_torchdata()
        self._position: Position | None = None
        self._batches: Iterator[list[int]] | None = None

    def state_dict(self) -> dict[str, int]:
        return asdict(self._position or self._upcoming())

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position, self._batches = Position(**state), None
        self._epochs.resume(self._position)
        self._epochs.count(self._position)

    def __next__(self) -> list[int]:
        position = self._position or self._upcoming()
        self._batches = self._batches or self._sampler.batches_from(
            position.epoch, position.skipped + position.served
        )
        batch = next(self._batches)
        if not self._position:
            self._epochs.count(position)
        self._position = Position(position.epoch, position.served + 1, position.skipped)
        return batch

    def _upcoming(self) -> Position:
        upcoming = self._epochs.upcoming
        return Position(upcoming.epoch, self._restored) if self._restored else upcoming


def _by_shape(dataset: Any) -> dict[Hashable, np.ndarray]:
    """The indices of each bucket's items."""
    if isinstance(dataset, ShardDataset):
        return dataset.indices_by_shape()
    if isinstance(dataset, Subset):
        taken = np.asarray(dataset.indices, np.int64) % len(dataset.dataset)  # type: ignore[arg-type]
        buckets = _by_shape(dataset.dataset).items()
        return {shape: np.flatnonzero(np.isin(taken, indices)) for shape, indices in buckets}
    if isinstance(dataset, ConcatDataset):
        parts: dict[Hashable, list[np.ndarray]] = {}
        for part, first in zip(dataset.datasets, [0, *dataset.cumulative_sizes]):
            for shape, indices in _by_shape(part).items():
                parts.setdefault(shape, []).append(indices + first)
        return {shape: np.concatenate(indices) for shape, indices in parts.items()}
    ratios = getattr(dataset, "ratio_index", {})
    if sum(map(len, ratios.values())) != len(dataset):
        raise ValueError(
            f"This {type(dataset).__name__} has no ratio_index that lists every item. Use a ShardDataset or "
            "this package's InternalDataMSSigma, and shrink it only with Subset or sample_subset."
        )
    return {(id(dataset), ratio): np.asarray(indices, np.int64) for ratio, indices in ratios.items()}
