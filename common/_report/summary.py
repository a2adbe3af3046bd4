"""A job's closing summary: what was done, what limited it, and what needs the user's attention."""

from __future__ import annotations

import os
import re
from itertools import islice

from .._messages import counted, duration, rate, remarks, say, size, some
from .._plan.cache import Cache
from .._record.failures import Failures
from .._tally import NAMES_KEPT, Tally
from ..recipe import Recipe

_BUSY = 0.8  # from this share of the time on, the device is the limit


def summarise(
    heading: str,
    tally: Tally,
    failures: Failures,
    cache: Cache,
    recipe: Recipe,
    allowed_failures: int,
    seconds: float,
) -> None:
    unit, place = cache.store.unit, _place(cache)
    lines = [
        f"{heading}: {tally.done:,} done, {tally.skipped:,} skipped, {tally.failed:,} failed, in "
        f"{duration(seconds)}."
    ]
    if tally.done and tally.longest_seconds:
        what, per = counted(tally.done, unit), "items"
        if unit != "item":
            what, per = f"{what} of {counted(tally.samples, 'sample')}", "samples"
        speed = rate(tally.samples / tally.longest_seconds)
        lines.append(f"Wrote {what}, {size(tally.bytes)}, to {place} at {speed} {per}/s.")
        lines += _limit(tally, recipe)
    else:
        lines.append(f"The cache is in {place}.")
    lines += [f"{text}: {count:,} ({some(names, count)})" for text, (count, names) in tally.notes.items()]
    if tally.failed:
        retry = "the next run tries them again" if unit == "item" else "--repair tries them all again"
        lines.append(f"Failed inputs are listed in {failures.path}, and {retry}:")
        lines += [f"  {failure['input']}: {failure['cause']}" for failure in islice(failures, NAMES_KEPT)]
        if recipe.gap_warning:
            lines.append(f"Warning: {recipe.gap_warning}")
        if not (tally.done or tally.skipped) and _share_one_cause(failures):
            lines.append("Every input failed, for one reason. Mend that, or check the paths and flags.")
        elif tally.failed > allowed_failures:
            lines.append(f"To accept them, pass --allow-failures {tally.failed}.")
    say("\n".join([*lines, *remarks]))


def _place(cache: Cache) -> str:
    """The cache's root or, where a list names the outputs, the folder that holds them."""
    if not cache.shares_root:
        return str(cache.store.root)
    listed = cache.data.listed
    items = cache.data.items.at([*listed[:: 1 + len(listed) // 100], listed[-1]])
    folders = [os.path.dirname(cache.store.paths(item.key)[0]) for item in items if item.key]
    return os.path.commonpath(folders or [str(cache.store.root)])


def _limit(tally: Tally, recipe: Recipe) -> list[str]:
    busy, input_wait, disk_wait = (
        min(1, seconds / tally.working_seconds)
        for seconds in (tally.device_seconds, tally.input_seconds, tally.disk_seconds)
    )
    line = (
        f"The device computed for {busy:.0%} of the time. Its process waited {input_wait:.0%} for input "
        f"and {disk_wait:.0%} for the writers."
    )
    if tally.device_bytes:
        line += f" Peak device memory: {size(tally.device_bytes)}."
    if busy >= _BUSY:
        advice = "The model is the limit: add ranks, or try another --batch-size."
    elif max(input_wait, disk_wait) < (1 - busy) / 2:
        advice = "The launching process is the limit: raise --batch-size, or leave it a core (--num-workers)."
    elif input_wait > disk_wait:
        flag = f"pass {recipe.input_advice}, " if recipe.input_advice else ""
        advice = (
            f"Input is the limit: {flag}raise --num-workers if there are idle cores, "
            "or read from a faster disk."
        )
    else:
        less = f", or store less ({recipe.disk_advice})" if recipe.disk_advice else ""
        advice = (
            f"Writing is the limit: use a faster disk, raise --num-workers if there are idle cores{less}."
        )
    return [line, advice]


def _share_one_cause(failures: Failures) -> bool:
    """Causes that differ only in the names and numbers within them are one."""
    return len({re.sub(r"\S*[\d/.]\S*", "", failure["cause"]) for failure in failures}) == 1
