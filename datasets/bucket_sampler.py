"""Batches whose items all have one shape."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, DistributedSampler, Sampler, Subset

from ._ranks import OnRank
from .shard_dataset import ShardDataset

_QUIET_LOSS = 0.02  # the share of an epoch that may be left out without a warning


class BucketBatchSampler(OnRank, Sampler[list[int]]):
    """Batches of one bucket each, the same number on every rank. Pass it as a DataLoader's `batch_sampler`.

    `dataset` is a ShardDataset or an InternalDataMSSigma, or any ConcatDataset or Subset of them.
    With `drop_last`, each bucket's short batch is dropped, as are batches left over among the ranks.
    Without it, short batches stay, and up to `world_size - 1` batches are repeated to even out the ranks.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        if isinstance(dataset, DistributedSampler):  # Lightning makes the sampler again, around one of these
            rank, world_size = dataset.rank, dataset.num_replicas
            shuffle, seed, dataset = dataset.shuffle, dataset.seed, dataset.dataset
        OnRank.__init__(self, rank, world_size)
        self.dataset: Any = dataset
        self.batch_size, self.drop_last = batch_size, drop_last
        self._shuffle, self._seed, self._epoch = shuffle, seed, 0
        self._cached: tuple[Any, list[np.ndarray]] = (None, [])

    @property
    def sampler(self) -> BucketBatchSampler:
        """Lightning calls `set_epoch` on this attribute of a batch sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Every rank must use the same seed and epoch."""
        self._epoch = epoch

    def __len__(self) -> int:
        batches = sum(self._groups(len(bucket), self.batch_size) for bucket in self._buckets())
        return self._groups(batches, self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        if self.world_size > 1 and sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader":
            warnings.warn(
                "BucketBatchSampler and accelerator.prepare both split the batches among the ranks, so most "
                "are left out. Do not give this DataLoader to prepare.",
                stacklevel=2,
            )
        left_out = len(self.dataset) - len(self) * self.world_size * self.batch_size
        if left_out > _QUIET_LOSS * len(self.dataset):
            warnings.warn(
                f"With batch_size={self.batch_size} and world_size={self.world_size}, each epoch has "
                f"{len(self)} batches and leaves out {left_out} of the {len(self.dataset)} items. "
                "drop_last=False yields every item.",
                stacklevel=2,
            )
        rng = np.random.default_rng([self._seed, self._epoch])
        buckets = [rng.permutation(bucket) if self._shuffle else bucket for bucket in self._buckets()]
        # A batch is kept as a bucket's number and an offset, to avoid a Python object for each item.
        counts = [self._groups(len(bucket), self.batch_size) for bucket in buckets]
        bucket_of = np.repeat(np.arange(len(buckets)), counts)
        start_of = np.concatenate([np.arange(count) * self.batch_size for count in counts])
        order = rng.permutation(len(bucket_of)) if self._shuffle else np.arange(len(bucket_of))
        for batch in np.resize(order, (len(self), self.world_size))[:, self.rank]:
            yield buckets[bucket_of[batch]][start_of[batch] : start_of[batch] + self.batch_size].tolist()

    def _groups(self, count: int, size: int) -> int:
        return count // size if self.drop_last else (count + size - 1) // size

    def _buckets(self) -> list[np.ndarray]:
        if self._cached[0] is not self.dataset or hasattr(self.dataset, "ratio_index"):  # that may be edited
            self._cached = self.dataset, list(_by_shape(self.dataset).values())
        return self._cached[1]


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
