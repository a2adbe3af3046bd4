"""Which epoch a pass belongs to. Each pass is a new one, unless `set_epoch` or a saved state chooses."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import get_worker_info

_MOST_WORKERS = 512
# In the shared memory: how often an epoch was chosen, where the last pass ran, and each worker's next epoch.
_CHOICES, _IN_WORKERS, _NEXT = range(3)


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
        self._memory, self._owner = (
            torch.zeros(_NEXT + _MOST_WORKERS, dtype=torch.int64).share_memory_(),
            os.getpid(),
        )
        self._choices_seen: int | None = 0
        self._start: Position | None = None
        self._after_start = 0
        _all.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.shared()
        return self.__dict__

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._memory.share_memory_()  # A deep copy's is not yet.
        _all.add(self)

    def shared(self) -> torch.Tensor:
        """What a rank shares with its workers. Ranks that come from one process each need their own."""
        if self._owner != os.getpid() and not get_worker_info():
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()
        return self._memory

    @property
    def upcoming(self) -> Position:
        epoch = int(self._own[0])
        return self._start if self._start and self._start.epoch == epoch else Position(epoch)

    @property
    def workers_agree(self) -> bool:
        return bool(self.shared()[_NEXT:].max() == self._own[0])

    @property
    def last_ran_in_workers(self) -> bool:
        return bool(self.shared()[_IN_WORKERS])

    def choose(self, epoch: int) -> None:
        self.shared()[_NEXT:] = epoch
        self._choices_seen = int(self._memory[_CHOICES].add_(1))

    def resume(self, start: Position) -> None:
        """The next pass goes on from there. If a later epoch has been chosen, it follows that pass."""
        self._start, self._after_start = start, int(self._own[0])
        self._own.fill_(start.epoch)

    def count(self, position: Position) -> None:
        """A pass has begun there."""
        self.shared()[_IN_WORKERS] = get_worker_info() is not None
        # A worker that was started before the last choice belongs to an earlier pass.
        if self._choices_seen in (None, int(self._memory[_CHOICES])):
            self._own.fill_(max(position.epoch + 1, self._after_start))
        self._choices_seen, self._start, self._after_start = None, None, 0

    @property
    def _own(self) -> torch.Tensor:
        """Together the workers cover all the counts, for a later loader that has more workers."""
        worker, workers = worker_and_count()
        return self.shared()[_NEXT + worker :: workers]


_all: WeakSet[Epochs] = WeakSet()
os.register_at_fork(before=lambda: [each.shared() for each in list(_all)])  # A rank may fork workers at once.


def worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
