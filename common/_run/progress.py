"""One progress bar for the whole job, and its closing summary."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from itertools import islice

from tqdm import tqdm

from .._messages import counted, duration, log, remarks, say, size, some
from .._record.failures import Failures
from .job import Job
from .tally import NAMES_KEPT, Tally

_FIRST_LINE_SECONDS = 10
_LINE_SECONDS = 30
_LIMITING = 0.2  # the share of the time from which a wait gets advice


class Progress:
    """A bar on a terminal, and plain lines now and then in a log file."""

    def __init__(self, total: Callable[[], Tally], ranks: int, unit: str) -> None:
        self._total, self._ranks, self._unit = total, ranks, unit
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Progress:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _show(self) -> None:
        while not self._total().working_seconds:  # loading the model is not part of the rate
            if self._stopped.wait(0.1):
                return
        on_terminal = sys.stderr.isatty()
        started = time.monotonic()
        next_line = started + _FIRST_LINE_SECONDS
        with tqdm(
            unit=f" {self._unit}s", disable=not on_terminal, dynamic_ncols=True, smoothing=0.05, leave=False
        ) as bar:
            while not self._stopped.wait(0.25):
                tally = self._total()
                total = tally.to_do * self._ranks // max(tally.planned, 1)
                reached = tally.done + tally.failed_items
                if on_terminal:
                    bar.total = total
                    bar.set_postfix_str(f"{tally.failed:,} failed" if tally.failed else "", refresh=False)
                    bar.update(reached - bar.n)
                elif time.monotonic() >= next_line:
                    next_line += _LINE_SECONDS
                    rate = reached / (time.monotonic() - started)
                    left = duration((total - reached) / rate) if rate else "unknown time"
                    log.info(
                        f"{reached:,}/{total:,} {self._unit}s, {_rate(rate)}/s, {left} left, "
                        f"{tally.failed:,} failed"
                    )


def summarise(job: Job, tally: Tally, failures: Failures, heading: str, seconds: float) -> None:
    unit = job.layout._unit
    lines = [
        f"{heading}: {tally.done:,} done, {tally.skipped:,} skipped, {tally.failed:,} failed, in "
        f"{duration(seconds)}."
    ]
    if tally.done and seconds:
        what = counted(tally.done, unit) + (
            f" of {counted(tally.samples, 'sample')}" if unit != "item" else ""
        )
        per = "items" if unit == "item" else "samples"
        rate = _rate(tally.samples / tally.longest_seconds) if tally.longest_seconds else "?"
        lines.append(f"Wrote {what}, {size(tally.bytes)}, to {job.layout.root} at {rate} {per}/s.")
        lines += _where_time_went(tally)
    else:
        lines.append(f"The cache is in {job.layout.root}.")
    lines += [f"{text}: {count:,} ({some(names, count)})" for text, (count, names) in tally.notes.items()]
    lines += remarks
    if tally.failed:
        lines.append(f"Failed inputs are listed in {failures.path}, and the next run tries them again:")
        lines += [f"  {failure['input']}: {failure['cause']}" for failure in islice(failures, NAMES_KEPT)]
        if job.recipe.gap_warning:
            lines.append(f"Warning: {job.recipe.gap_warning}")
        if tally.failed > job.options.allow_failures:
            lines.append(f"To accept them, pass --allow-failures {tally.failed}.")
    say("\n".join(lines))


def _where_time_went(tally: Tally) -> list[str]:
    if not tally.working_seconds:
        return []
    waiting, writing = (
        min(1, wait / tally.working_seconds) for wait in (tally.input_seconds, tally.disk_seconds)
    )
    encoding = max(0, 1 - waiting - writing)
    line = (
        f"Time: {waiting:.0%} waiting for input, {encoding:.0%} encoding, {writing:.0%} waiting for the disk."
    )
    if tally.device_bytes:
        line += f" Peak device memory: {size(tally.device_bytes)}."
    if waiting > max(writing, _LIMITING):
        advice = (
            "Input is the limit: raise --num-workers if there are idle cores, or read from a faster disk."
        )
    elif writing > _LIMITING:
        advice = (
            "The disk is the limit: write to a faster one, or store less (--layout webdataset, "
            "--compression lzf)."
        )
    else:
        advice = "The model is the limit: add ranks, or try another --batch-size."
    return [line, advice]


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
