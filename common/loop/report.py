"""What a run tells its user: the disk space it needs, one progress bar, and the closing summary."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from ..cache import Cache
from ..items import Item
from ..messages import NAMES_SHOWN, counted, duration, log, rate, remarks, say, size, some
from ..recipe import Recipe
from .counters import NO_CAPTION, NO_LABEL, Failures, Tally

_FIRST_LINE_SECONDS = 10
_LINE_SECONDS = 30
_SHORT_RUN_SECONDS = 5  # in less, the start decides the speed
_BUSY = 0.8  # from this share of the time on, the device is the limit


def estimate_space(cache: Cache, example: Item, count: int) -> str:
    """Say what `count` items like this one will take, and warn if the disk lacks the space or the inodes."""
    recipe, paths = cache.recipe, cache.store.paths(example.key) or [f"{cache.store.root}/output"]
    disk = os.statvfs(next(folder for folder in Path(paths[0]).parents if os.path.isdir(folder)))
    each = len(paths) * min(disk.f_frsize, 4096)  # headers, and the unused end of a block
    for task in cache.data.inputs.tasks(example):  # a tar adds about 1,024 bytes to each member
        each += recipe.feature_bytes + 1024 * bool(task.name) + sum(1024 + len(d) for d in task.kept.values())
    needed, files, free = each * count, len(paths) * count, disk.f_bavail * disk.f_frsize
    advice = f" To store less: {recipe.disk_advice}." if recipe.disk_advice else ""
    if needed > free:
        log.warning(
            f"The disk may be too small: about {size(needed)} to write, and {size(free)} free.{advice}"
        )
    if disk.f_files and files > disk.f_favail:  # some file systems do not count inodes
        log.warning(
            f"The disk has too few inodes: {counted(files, 'file')} to write, and "
            f"{disk.f_favail:,} inodes free.{advice}"
        )
    return f"About {size(needed)} in {counted(files, 'file')} under {cache.store.root}; {size(free)} free."


@contextmanager
def progress(total: Callable[[], Tally], ranks: int, unit: str) -> Iterator[None]:
    """Show a bar on a terminal, and plain lines now and then in a log file."""
    stopped = threading.Event()
    thread = threading.Thread(target=_show_progress, args=(total, ranks, unit, stopped), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(1)


def _show_progress(total: Callable[[], Tally], ranks: int, unit: str, stopped: threading.Event) -> None:
    while not total().encoding:  # loading the model is not part of the rate
        if stopped.wait(0.1):
            return
    on_terminal = sys.stderr.isatty()
    started = time.monotonic()
    next_line = started + _FIRST_LINE_SECONDS
    with tqdm(
        unit=f" {unit}s", disable=not on_terminal, dynamic_ncols=True, smoothing=0.05, leave=False
    ) as bar:
        while not stopped.wait(0.25):
            tally = total()
            to_do = tally.to_do * ranks // max(tally.planned, 1)
            reached = tally.done + tally.failed_items
            seconds = time.monotonic() - started
            notes = [f"{tally.failed:,} failed"]
            if unit != "item":  # a shard may take minutes
                notes.insert(0, f"{tally.encoded:,} samples at {rate(tally.encoded / seconds)}/s")
            if on_terminal:
                bar.total = to_do
                bar.update(reached - bar.n)
                bar.set_postfix_str(", ".join(notes))
            elif time.monotonic() >= next_line:
                next_line += _LINE_SECONDS
                left = duration((to_do - reached) * seconds / reached) if reached else "unknown time"
                log.info(
                    f"{reached:,}/{to_do:,} {unit}s, {rate(reached / seconds)}/s, {left} left, "
                    + ", ".join(notes)
                )


def summarise(heading: str, cache: Cache, tally: Tally, failures: Failures, seconds: float) -> None:
    """Say what was done, what limited the speed, and what needs attention."""
    recipe, unit, place = cache.recipe, cache.store.unit, _place(cache)
    lines = [
        f"{heading}: {tally.done:,} done, {tally.skipped:,} skipped, {tally.failed:,} failed, in "
        f"{duration(seconds)}."
    ]
    if unit != "item":
        lines.append(
            f"Samples: {tally.samples - tally.reused:,} encoded, {tally.reused:,} reused, "
            f"{tally.skipped_samples:,} in skipped {unit}s."
        )
    if tally.done and tally.longest_seconds:
        what, per = counted(tally.done, unit), "items"
        if unit != "item":
            what, per = f"{what} of {counted(tally.samples, 'sample')}", "samples"
        speed = rate(tally.samples / tally.longest_seconds)
        lines.append(f"Wrote {what}, {size(tally.bytes)}, to {place} at {speed} {per}/s.")
        if unit != "item":
            having = {
                note: max(0, tally.samples - tally.notes.get(note, (0,))[0])
                for note in (NO_CAPTION, NO_LABEL)
            }
            lines[-1] += f" With a caption: {having[NO_CAPTION]:,}. With a label: {having[NO_LABEL]:,}."
        lines += _limit(tally, recipe) if tally.longest_seconds >= _SHORT_RUN_SECONDS else []
    else:
        lines.append(f"The cache is in {place}.")
    for text, (count, names) in tally.notes.items():
        if text not in (NO_CAPTION, NO_LABEL) or count < tally.samples:  # it is odd only if others have one
            lines.append(f"{text}: {count:,} ({some(names, count)})")
    if tally.failed:
        retry = "the next run tries them again" if unit == "item" else "--repair tries them all again"
        lines.append(f"Failed inputs are listed in {failures.path}, and {retry}:")
        lines += [f"  {failure['input']}: {failure['cause']}" for failure in islice(failures, NAMES_SHOWN)]
        if recipe.gap_warning:
            lines.append(f"Warning: {recipe.gap_warning}")
        if not (tally.done or tally.skipped) and _share_one_cause(failures):
            lines.append("Every input failed, for one reason. Fix that, or check the paths and flags.")
        elif tally.failed > cache.options.allow_failures:
            lines.append(f"To accept them, pass --allow-failures {tally.failed}.")
    say("\n".join([*lines, *remarks]))


def _place(cache: Cache) -> str:
    """The cache's root or, where a list names the outputs, the folder that holds them."""
    if not cache.recipe.layout.shares_root:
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
