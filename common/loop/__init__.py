"""The one loop.

    read ──▶ prepare ──▶ batch ──▶ encode ──▶ write ──▶ record

Rank 0 leads. It opens the cache, tells the other ranks what is to do, shows the progress of all, and sums up.
"""

import errno
import json
import logging
import sys
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from ..cache.journal import Entry
from ..cache.record import Record
from ..distributed import Ranks, signals
from ..distributed.team import LATE_RANK_SECONDS, Team
from ..errors import RunError, UsageError, WrongOutputs, cause_of
from ..hashes import script_hash
from ..items import Item, Tensors
from ..messages import log, remarks, say
from ..options import Options
from ..recipe import Recipe
from .counters import Counters
from .job import Job
from .opening import open_caches
from .report import estimate_space, progress, summarise

_ADVICE = {
    errno.ENOSPC: "The disk is full. Free some space",
    errno.EDQUOT: "The disk quota is used up. Free some space",
    errno.EFBIG: "Raise the limit on the size of files",
    errno.EROFS: "The disk is read-only. Make it writable or choose another output",
    errno.EACCES: "Make it writable or choose another output",
}


def run(recipe: Recipe | list[Recipe], options: Options) -> None:
    """Make the recipe's cache, or inspect it. Raises SystemExit if the exit status is not 0.

    Several recipes give a cache each, and must have the same `models` and `load`. All are opened before any
    is written, so that a refusal or an --overwrite covers them all.
    The file that calls this is the script whose edits the cache notices.
    """
    ranks, script = Ranks.from_environment(), script_hash(sys._getframe(1).f_code.co_filename)
    if options.needs_one_rank:
        if not ranks.leads:
            return
        ranks = Ranks()
    with Team(ranks) as team:
        jobs: list[Job] = []
        for each in recipe if isinstance(recipe, list) else [recipe]:
            jobs.append(Job(each, options, ranks, script, jobs[0] if jobs else None))
        status = _inspect(jobs) if options.reads_only else _make(jobs, team)
    if status:
        raise SystemExit(status)


def _inspect(jobs: list[Job]) -> int:
    from . import check

    if path := jobs[0].options.preview:
        return check.preview(jobs[0], path)
    return _report_each(jobs, check.check if jobs[0].options.check else check.dry_run)


def _make(jobs: list[Job], team: Team) -> int:
    team.counters = lambda: {str(number): job.counters.snapshot() for number, job in enumerate(jobs)}
    try:
        with ExitStack() as claims:
            for job in jobs:
                claims.enter_context(job.cache.claim)
            return (_lead if team.ranks.leads else _follow)(jobs, team)
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0)
        what = f"Cannot write {cause_of(error)}. {advice}" if advice else f"{cause_of(error)}. Fix that"
        raise RunError(f"{what}, then run again: finished items are kept.") from None


def _report_each(jobs: list[Job], report: Callable[[Job], int]) -> int:
    """Give the worst of the reports' statuses. The remarks so far are printed with the last report."""
    for_the_end, faulty = list(remarks), []
    for job in jobs:
        remarks[:] = for_the_end if job is jobs[-1] else []
        if len(jobs) > 1:
            say(f"The cache in {job.layout.root}:")
        if report(job):
            faulty.append(str(job.layout.root))
    if faulty and len(jobs) > 1:
        say(f"Items have failed or are missing in {len(faulty)} of {len(jobs)} caches: {', '.join(faulty)}")
    return int(bool(faulty))


def stored(recipe: Recipe, options: Options) -> Iterator[tuple[Item, Tensors]]:
    """Each finished feature of the recipe's cache, read back. Ranks other than the first get none."""
    from .check import stored_features

    if Ranks.from_environment().leads:
        yield from stored_features(Job(recipe, options, Ranks(), script=""))


def _lead(jobs: list[Job], team: Team) -> int:
    started, stopped = time.monotonic(), 0
    followers = range(1, team.ranks.count)

    def total(*numbers: int) -> Counters:
        """Of these jobs, in all ranks."""
        heard = filter(None, (team.notes(rank).get("counters") for rank in range(team.ranks.count)))
        return Counters.total(counters[str(number)] for counters in heard for number in numbers)

    def let_load(job: Job, count: int) -> None:
        team.post("load", [count, job.cache.record.settings["dtype"]])

    def close(job: Job) -> int:
        job.close(finished=not stopped)
        counters = total(jobs.index(job))
        summarise("Stopped" if stopped else "Finished", job, counters, time.monotonic() - started)
        return int(counters.failed > job.options.allow_failures)

    try:
        work = list(zip(jobs, open_caches(jobs, let_load), strict=True))
    except UsageError:
        _dismiss(team, 2)
        raise
    team.post("order", [_order(job, to_do) for job, to_do in work])
    team.post("load", None)
    try:
        for job, to_do in work:
            if len(to_do):  # Other jobs write to the same disk.
                lacking = len(job.items.listed[: job.options.limit]) - len(job.recorded(job.items.listed))
                estimate_space(job, job.items[int(to_do[0])], max(len(to_do), lacking))
        with progress(partial(total, *range(len(jobs))), jobs[0].layout.unit):
            _work(work)
            stopped = max((team.wait_for(rank, "ended") for rank in followers), default=0)
    except signals.Stopped as stop:
        stopped = stop.status
        for rank in followers:
            with suppress(RunError):
                team.wait_for(rank, "ended", seconds=3)
    with signals.shielded():
        if stopped:
            remarks.append("Run the same command again, without --overwrite, to finish.")
        status = max(stopped, _report_each(jobs, close))
        _dismiss(team, status)
    return status


def _order(job: Job, to_do: np.ndarray) -> dict[str, Any]:
    is_to_do = np.packbits(np.isin(np.arange(len(job.items)), to_do))
    order = {"record": asdict(job.cache.record), "to_do": b64encode(zlib.compress(is_to_do.data)).decode()}
    return order | {"listing": job.items.signature, "code": _code_of(job)}


def _follow(jobs: list[Job], team: Team) -> int:
    # While rank 0 compares, the ranks that will have work load their models too.
    if (load := team.wait_for(0, "load")) and team.ranks.rank < load[0]:
        jobs[0].model.encoder(load[1])
    orders = team.wait_for(0, "order")
    team.post("has order", True)
    if orders:
        work = [(job, _accept(job, order)) for job, order in zip(jobs, orders, strict=True)]
        log.setLevel(logging.WARNING)  # From here on, its warnings do not repeat those of rank 0.
        try:
            _work(work)
        except signals.Stopped as stop:
            team.post("ended", stop.status)
            with suppress(RunError):
                team.wait_for(0, "status", seconds=5)
            team.post("dismissed", True)
            raise
        team.post("ended", 0)
    # Nobody leaves before the summary is out: a launcher kills every rank once one exits with an error.
    status: int = team.wait_for(0, "status")
    team.post("dismissed", True)
    if status == 2:
        time.sleep(3)  # Rank 0 has not yet printed why.
    return status


def _accept(job: Job, order: dict[str, Any]) -> np.ndarray:
    """Join the cache that rank 0 has opened, and give the indices of the items to do."""
    if order["listing"] != job.items.signature:
        raise RunError(
            f"Rank {job.ranks.rank} lists other items than rank 0. The inputs are changing, or differ "
            "between nodes. Run again once every rank sees the same."
        )
    if order["code"] != _code_of(job):
        raise RunError(
            f"Rank {job.ranks.rank} has another script or common/ than rank 0, or other settings. "
            "Give all the same."
        )
    job.cache.claim.join(job.options.subset)
    job.cache.attach(Record(**order["record"]), job.ranks.rank)
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(b64decode(order["to_do"])), np.uint8)))


def _work(work: list[tuple[Job, np.ndarray]]) -> None:
    """Encode this rank's part of each job's items to do."""
    parts = [(job, to_do[job.ranks.rank :: job.ranks.count]) for job, to_do in work]
    try:
        for job, own in parts:
            if len(own):
                from .work import work_through

                work_through(job, own)
            signals.check()
    except WrongOutputs:  # No later run may skip or reuse them, and no trainer may read them.
        for job, own in parts:
            written = [item.key for item in job.items.at(job.recorded(own))]
            job.layout.prevent_reuse(written)
            job.cache.commit([Entry(key) for key in written])
            for key in written:
                job.layout.set_aside(key, keep=False)
        raise


def _code_of(job: Job) -> str:
    """The script's hash and the settings, as each rank may take some of them from the record."""
    return f"{job.script} {json.dumps([job.recipe.settings, job.recipe.source.choices], sort_keys=True)}"


def _dismiss(team: Team, status: int) -> None:
    """Tell the others how to exit, and stay until they know: the store may be in this process."""
    team.post("status", status)
    if "order" not in team.notes(0):
        team.post("order", {})
        team.post("load", None)
    deadline = time.monotonic() + (1 if status > 128 else LATE_RANK_SECONDS)
    for rank in range(1, team.ranks.count):
        with suppress(RunError):
            team.wait_for(rank, "dismissed", seconds=deadline - time.monotonic())
