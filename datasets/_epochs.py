"""Which epoch a pass belongs to. Each pass is a new one, unless `set_epoch` or a saved state chooses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ._trainers import is_counted_by_accelerate

_MOST_WORKERS = 512


@dataclass
class Position:
    """A place in an epoch, in batches. The pass began after `skipped`, and one process has `served` since."""

    epoch: int
    served: int = 0
    skipped: int = 0


class Epochs:
    """Counts passes in shared memory, because a DataLoader's workers have only copies of a data set.

    Each worker counts for itself, as they begin a pass at different times.
    """

    def __init__(self) -> None:
        self._next = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()
        self._choices = torch.tensor(0).share_memory_()  # how often an epoch has been chosen
        self._choices_seen: int | None = 0
        self._start: Position | None = None
        self._after_start = 0

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A deep copy's tensors are not in shared memory yet."""
        self.__dict__.update(attributes)
        self._next.share_memory_()
        self._choices.share_memory_()

    @property
    def upcoming(self) -> Position:
        epoch = int(self._own[0])
        return self._start if self._start and self._start.epoch == epoch else Position(epoch)

    @property
    def workers_agree(self) -> bool:
        return bool(self._next.max() == self._own[0])

    def choose(self, epoch: int) -> None:
        self._next.fill_(max(epoch, int(self._next[0])) if is_counted_by_accelerate() else epoch)
        self._choices_seen = int(self._choices.add_(1))

    def resume(self, start: Position) -> None:
        """The next pass goes on from there. If a later epoch has been chosen, it follows that pass."""
        self._start, self._after_start = start, int(self._own[0])
        self._own.fill_(start.epoch)

    def count(self, position: Position) -> None:
        """A pass has begun there."""
        # A worker that was started before the last choice belongs to an earlier pass.
        if self._choices_seen in (None, int(self._choices)):
            self._own.fill_(max(position.epoch + 1, self._after_start))
        self._choices_seen, self._start, self._after_start = None, None, 0

    @property
    def _own(self) -> torch.Tensor:
        """Together the workers cover all the counts, for a later loader that has more workers."""
        worker, workers = worker_and_count()
        return self._next[worker::workers]


def worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
