"""What Accelerate and Lightning do to a loader without telling it. Only the call stack shows that."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

_SPLITTERS = ("BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher")  # of accelerator.prepare
_PASS_COUNTERS = ("iteration", "_num_iter_calls")  # of Accelerate's and of Fabric's loader


def _calls(*names: str) -> Iterator[dict[str, Any]]:
    """The variables of each running function of these names that belongs to a trainer or to torchdata."""
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        package = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in names and package.startswith(
            ("accelerate", "lightning", "pytorch_lightning", "torchdata")
        ):
            yield frame.f_locals


def is_split_by_accelerate() -> bool:
    calls = _calls("__iter__", "_iter_with_split", "_iter_with_no_split", "set_epoch")
    return any(type(call.get("self")).__name__ in _SPLITTERS for call in calls)


def is_counted_by_a_wrapper() -> bool:
    """Such a loader sets the epoch before each pass, and counts from 0 again in a resumed job."""
    return any(hasattr(call["self"], name) for call in _calls("__iter__") for name in _PASS_COUNTERS)


def batches_restored_by_torchdata() -> int:
    """While a StatefulDataLoader loads a state: its count of batches, which is all that older states hold."""
    call = next(_calls("load_state_dict", "_restore_main_state"), {})
    return getattr(call.get("self"), "_sampler_iter_yielded", 0)


def lightning_position() -> tuple[int, int] | None:
    """While Lightning sets a training loader up: the epoch that comes next, and its batches that are done.

    Lightning starts the workers before it calls a sampler's `set_epoch`, and it never calls a data set's.
    """
    loop = next(_calls("setup_data"), {}).get("self")
    if loop is None or not hasattr(loop, "epoch_progress"):
        return None
    epochs, batches = loop.epoch_progress.state_dict(), loop.epoch_loop.batch_progress.state_dict()
    # `estimated_stepping_batches` sets the loader up before the checkpoint has reached the loop.
    if saved := loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
        epochs, batches = (
            saved["fit_loop"][name] for name in ("epoch_progress", "epoch_loop.batch_progress")
        )
    elif loop.trainer.ckpt_path is None and next(_calls("_run"), {}).get("ckpt_path"):
        raise RuntimeError(
            "This strategy starts the loader before it reads the checkpoint, so the epoch is not known. "
            "Count the steps from len(loader) instead of trainer.estimated_stepping_batches."
        )
    epoch, is_begun = (
        epochs["current"]["processed"],
        epochs["current"]["started"] > epochs["current"]["processed"],
    )
    if is_begun and not batches["is_last_batch"]:
        return epoch, batches["current"]["processed"]
    return epoch + is_begun, 0
