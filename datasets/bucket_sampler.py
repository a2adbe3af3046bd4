"""Batches whose items all have one shape."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from ._ranks import rank_and_world_size
from .internal_data_ms import InternalDataMSSigma

_QUIET_LOSS = 0.02  # the share of an epoch that may be left out without a warning


class BucketBatchSampler(Sampler[list[int]]):
    """Batches of one bucket each, the same number on every rank. Pass it as a DataLoader's `batch_sampler`.

    With `drop_last`, each bucket's short batch is dropped, as are batches left over among the ranks.
    Without it, short batches stay, and up to `world_size - 1` batches are repeated to even out the ranks.
    """

    def __init__(
        self,
        dataset: InternalDataMSSigma,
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
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.rank, self.world_size = rank_and_world_size(rank, world_size)
        self._shuffle, self._seed, self._epoch = shuffle, seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Every rank must use the same seed and epoch."""
        self._epoch = epoch

    def __len__(self) -> int:
        batches = sum(self._groups(len(bucket), self.batch_size) for bucket in self._buckets())
        return self._groups(batches, self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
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
        buckets = [np.asarray(members, np.int64) for members in self.dataset.ratio_index.values()]
        if sum(map(len, buckets)) != len(self.dataset):
            raise ValueError(
                "ratio_index does not list every item. Use this package's InternalDataMSSigma, "
                "and shrink it only with sample_subset."
            )
        return buckets
