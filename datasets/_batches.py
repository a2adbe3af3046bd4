"""What the sampler and the reader share: batches of one shape, split among the ranks, epoch after epoch."""

from __future__ import annotations

import warnings
from collections.abc import Sized
from typing import Any

from ._epochs import Epochs, Position
from ._ranks import OnRank
from ._trainers import is_counted_by_a_wrapper, is_split_by_accelerate, lightning_position
from .shard_dataset import parts_of

_QUIET_LOSS = 0.02  # the share of an epoch that may be left out without a warning


class RankBatches(OnRank):
    """Every rank gets as many batches, except of a validation set, where every sample comes exactly once."""

    def __init__(
        self, dataset: Sized, batch_size: int, shuffle: bool, seed: int, drop_last: bool, *ranks: int | None
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        OnRank.__init__(self, *ranks)
        self._is_validation = {part.is_validation for part in parts_of(dataset)} == {True}
        self.dataset: Any = dataset
        self.batch_size, self.drop_last = batch_size, drop_last and not self._is_validation
        self._shuffle, self._seed, self._epochs = shuffle, seed, Epochs()
        self._from_lightning: tuple[int, int] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, as a resumed job must. All ranks need one seed and epoch."""
        self._refuse_second_split(self.world_size > 1)
        if not is_counted_by_a_wrapper():
            self._epochs.choose(epoch)

    def __len__(self) -> int:
        # Lightning asks for the length before it starts the workers, and calls nothing else in time.
        if (position := lightning_position()) and position != self._from_lightning:
            epoch, done = self._from_lightning = position
            self._epochs.choose(epoch)
            self._epochs.resume(Position(epoch, skipped=done))
        return len(range(self.rank if self._is_validation else 0, self._evened(), self.world_size))

    def _total(self) -> int:
        """How many batches there are, before the ranks are evened out."""
        raise NotImplementedError

    def _evened(self) -> int:
        """How many batches all the ranks get together."""
        total = self._total()
        if self._is_validation:
            return total
        return total - total % self.world_size if self.drop_last else total + -total % self.world_size

    def _report_loss(self) -> None:
        count = len(self.dataset)
        if (lost := count - self._evened() * self.batch_size) > _QUIET_LOSS * count:
            warnings.warn(
                f"With batch_size={self.batch_size} and world_size={self.world_size}, each epoch leaves out "
                f"{lost} of the {count} samples. drop_last=False yields every sample.",
                stacklevel=1,
            )

    def _refuse_second_split(self, would_lose_samples: bool) -> None:
        if would_lose_samples and is_split_by_accelerate():
            raise RuntimeError(
                f"{type(self).__name__} splits the data among the ranks, and accelerator.prepare would split "
                "it again. Do not give this DataLoader to prepare. Call set_epoch(epoch) before each pass, "
                "and move each batch with accelerate.utils.send_to_device(batch, accelerator.device)."
            )
