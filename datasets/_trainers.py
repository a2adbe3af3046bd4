"""What Accelerate and Lightning do to a loader without telling it. Only the call stack shows that."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

_SPLITTERS = ("BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher")  # of accelerator.prepare


def callers() -> Iterator[tuple[str, Any]]:
    """The name and the `self` of each method on the stack that belongs to a trainer or to torchdata."""
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("accelerate", "lightning", "pytorch_lightning", "torchdata"):
            yield frame.f_code.co_name, frame.f_locals.get("self")


def is_split_by_accelerate() -> bool:
    return any(type(caller).__name__ in _SPLITTERS for _, caller in callers())


def is_counted_by_accelerate() -> bool:
    """A prepared loader sets the epoch before each pass. It counts from 0 again in a resumed job."""
    return any(name == "__iter__" and hasattr(caller, "iteration") for name, caller in callers())


def batches_restored_by_torchdata() -> int:
    """While a StatefulDataLoader loads a state: its count of batches, which is all that older states hold."""
    loading = (loader for name, loader in callers() if name in ("load_state_dict", "_restore_main_state"))
    return getattr(next(loading, None), "_sampler_iter_yielded", 0)


def lightning_position() -> tuple[int, int] | None:
    """While Lightning sets a training loader up: the epoch that comes next, and its batches that are done.

    Lightning starts the workers before it calls a sampler's `set_epoch`, and it never calls a data set's.
    """
    for name, loop in callers():
        if name == "setup_data" and hasattr(loop, "epoch_progress"):
            epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
            if epochs.started <= epochs.processed:
                return epochs.processed, 0
            return (
                (epochs.processed + 1, 0)
                if batches.is_last_batch
                else (epochs.processed, batches.current.processed)
            )
    return None
