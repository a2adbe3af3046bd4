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

from ..items import Item
from ..messages import NAMES_SHOWN, counted, duration, log, rate, remarks, say, size, some
from ..recipe import Recipe
from .counters import NO_CAPTION, NO_LABEL, Counters, Failures
from .job import Job

_FIRST_LINE_SECONDS = 10
_LINE_SECONDS = 30
_SHORT_RUN_SECONDS = 5  # in less, the start decides the speed
_BUSY = 0.8  # from this fraction of the time on, the device is the limit


def estimate_space(job: Job, example: Item, count: int) -> str:
    """Say what `count` items like this one will take, and warn if the disk lacks the space or the inodes."""
    recipe, paths = job.recipe, job.layout.paths(example.key) or [f"{job.layout.root}/output"]
    disk = os.statvfs(next(folder for folder in Path(paths[0]).parents if os.path.isdir(folder)))
    each = len(paths) * min(disk.f_frsize, 4096)  # headers, and the unused end of a block
    for task in job.items.source.tasks(example):  # a tar adds about 1,024 bytes to each member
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
    return f"About {size(needed)} in {counted(files, 'file')} under {job.layout.root}; {size(free)} free."


@contextmanager
def progress(total: Callable[[], Counters], unit: str) -> Iterator[None]:
    """Show a bar on a terminal, and plain lines now and then in a log file."""
    stopped = threading.Event()
    thread = threading.Thread(target=_show_progress, args=(total, unit, stopped), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(1)


def _show_progress(total: Callable[[], Counters], unit: str, stopped: threading.Event) -> None:
    while not total().encoding:  # loading the model is not part of the rate
        if stopped.wait(0.1):
            return
    on_terminal = sys.stderr.isatty()
    started = time.monotonic()
    next_line = started + _FIRST_LINE_SECONDS
    noun = "item" if unit == "item" else "sample"  # A shard may take minutes.
    with tqdm(
        unit=f" {noun}s", disable=not on_terminal, dynamic_ncols=True, smoothing=0.05, leave=False
    ) as bar:
        while not stopped.wait(0.25):
            counters = total()
            reached, to_do = counters.done + counters.failed_items, counters.to_do
            notes = f"{counters.failed:,} failed"
            if unit != "item":
                notes = f"{reached:,}/{to_do:,} {unit}s, {notes}"
                reached, to_do = (
                    min(counters.encoded + counters.failed, counters.samples_to_do),
                    counters.samples_to_do,
                )
            if on_terminal:
                bar.total = to_do
                bar.update(reached - bar.n)
                bar.set_postfix_str(notes)
            elif to_do and time.monotonic() >= next_line:
                next_line, seconds = next_line + _LINE_SECONDS, time.monotonic() - started
                left = duration((to_do - reached) * seconds / reached) if reached else "unknown time"
                log.info(f"{reached:,}/{to_do:,} {noun}s, {rate(reached / seconds)}/s, {left} left, {notes}")


def summarise(heading: str, job: Job, counters: Counters, seconds: float) -> None:
    """Say what was done, what limited the speed, and what needs attention."""
    recipe, unit, place = job.recipe, job.layout.unit, _place(job)
    failures, counts = (
        job.failures,
        f"{counters.done:,} done, {counters.skipped:,} skipped, {counters.failed:,} failed",
    )
    lines = [f"{heading}: {counts}, in {duration(seconds)}."]
    if unit != "item":
        samples, shards = counters.samples + counters.skipped_samples, counters.done + counters.skipped
        whole = f"{counted(samples, 'sample')} in {counted(shards, unit)}"
        lines = [f"{heading}: {whole} ({counts}), in {duration(seconds)}."]
        lines.append(
            f"Samples: {counters.samples - counters.reused:,} encoded, {counters.reused:,} reused, "
            f"{counters.skipped_samples:,} in skipped {unit}s."
        )
    if counters.done and counters.longest_seconds:
        what, per = counted(counters.done, unit), "items"
        if unit != "item":
            what, per = f"{what} of {counted(counters.samples, 'sample')}", "samples"
        speed = rate(counters.samples / counters.longest_seconds)
        lines.append(f"Wrote {what}, {size(counters.bytes)}, to {place} at {speed} {per}/s.")
        if unit != "item":
            having = {
                note: max(0, counters.samples - counters.notes.get(note, (0,))[0])
                for note in (NO_CAPTION, NO_LABEL)
            }
            lines[-1] += f" With a caption: {having[NO_CAPTION]:,}. With a label: {having[NO_LABEL]:,}."
            if labels := counters.labels:
                first = some([str(label) for label in labels[:3]], len(labels))
                lines[-1] += f" They are of {counted(len(labels), 'class')}: {first}."
        lines += (
            _limit(counters, recipe, job.ranks.count)
            if counters.longest_seconds >= _SHORT_RUN_SECONDS
            else []
        )
    else:
        lines.append(f"The cache is in {place}.")
    if counters.frames:
        used = counters.frames_used / counters.frames
        advice = " --clips all takes every whole clip." * (used <= 0.9)
        lines.append(f"The clips hold {100 * used:.3g}% of their videos' frames.{advice}")
    for text, (count, names) in counters.notes.items():
        if (
            text not in (NO_CAPTION, NO_LABEL) or count < counters.samples
        ):  # it is odd only if others have one
            lines.append(f"{text}: {count:,} ({some(names, count)})")
    if counters.failed:
        retry = "the next run tries them again" if unit == "item" else "--repair tries them all again"
        lines.append(f"Failed inputs are listed in {failures.path}, and {retry}:")
        lines += [f"  {failure['input']}: {failure['cause']}" for failure in islice(failures, NAMES_SHOWN)]
        if recipe.gap_warning:
            lines.append(f"Warning: {recipe.gap_warning}")
        if not (counters.done or counters.skipped) and _share_one_cause(failures):
            lines.append("Every input failed, for one reason. Fix that, or check the paths and flags.")
        elif counters.failed > job.options.allow_failures:
            lines.append(f"To accept them, pass --allow-failures {counters.failed}.")
    say(*lines, *dict.fromkeys(remarks))


def _place(job: Job) -> str:
    """The cache's root or, where a list names the outputs, the folder that holds them."""
    if not job.recipe.layout.per_list:
        return str(job.layout.root)
    listed = job.items.listed
    items = job.items.at([*listed[:: 1 + len(listed) // 100], listed[-1]])
    folders = [os.path.dirname(job.layout.paths(item.key)[0]) for item in items if item.key]
    return os.path.commonpath(folders or [str(job.layout.root)])


def _limit(counters: Counters, recipe: Recipe, ranks: int) -> list[str]:
    busy, input_wait, disk_wait = (
        min(1, seconds / counters.working_seconds)
        for seconds in (counters.device_seconds, counters.input_seconds, counters.disk_seconds)
    )
    line = (
        f"The device computed for {busy:.0%} of the time. Its process waited {input_wait:.0%} for input "
        f"and {disk_wait:.0%} for the writers."
    )
    if counters.device_bytes:
        line += f" Peak device memory: {size(counters.device_bytes)}."
    if busy >= _BUSY:
        more = "add ranks, or " if counters.to_do > ranks else ""  # One rank writes each shard.
        advice = f"The model is the limit: {more}try another --batch-size."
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
