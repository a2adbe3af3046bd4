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
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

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
from .opening import open_cache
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

    Several recipes give a cache each, one after the other. They must have the same `models` and `load`.
    The file that calls this is the script whose edits the cache notices.
    """
    ranks, script = Ranks.from_environment(), script_hash(sys._getframe(1).f_code.co_filename)
    if options.needs_one_rank:
        if not ranks.leads:
            return
        ranks = Ranks()
    recipes = (recipe if isinstance(recipe, list) else [recipe])[: 1 if options.preview else None]
    for_the_end, job, faulty = list(remarks), None, []
    for each in recipes:
        remarks[:] = for_the_end if each is recipes[-1] else []
        with Team(ranks) as team:
            job = Job(each, options, ranks, script, job)
            status = _inspect(job) if options.reads_only else _make(job, team)
        if status > 1:
            raise SystemExit(status)
        faulty += [str(job.layout.root)] * status
    if faulty and len(recipes) > 1 and ranks.leads:
        say(f"{len(faulty)} of the {len(recipes)} caches lack something. See above for: {', '.join(faulty)}")
    if faulty:
        raise SystemExit(1)


def _inspect(job: Job) -> int:
    from . import check

    if job.options.preview:
        return check.preview(job, job.options.preview)
    return check.check(job) if job.options.check else check.dry_run(job)


def _make(job: Job, team: Team) -> int:
    team.counters = job.counters.snapshot
    try:
        with job.cache.claim:
            return (_lead if job.ranks.leads else _follow)(job, team)
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0)
        what = f"Cannot write {cause_of(error)}. {advice}" if advice else f"{cause_of(error)}. Fix that"
        raise RunError(f"{what}, then run again: finished items are kept.") from None


def stored(recipe: Recipe, options: Options) -> Iterator[tuple[Item, Tensors]]:
    """Each finished feature of the recipe's cache, read back. Ranks other than the first get none."""
    from .check import stored_features

    if Ranks.from_environment().leads:
        yield from stored_features(Job(recipe, options, Ranks(), script=""))


def _lead(job: Job, team: Team) -> int:
    started = time.monotonic()
    followers = range(1, team.ranks.count)

    def total() -> Counters:
        return Counters.total(
            filter(None, (team.notes(rank).get("counters") for rank in range(team.ranks.count)))
        )

    def let_load(count: int) -> None:
        team.post("load", [count, job.cache.record.settings["dtype"]])

    try:
        to_do = open_cache(job, let_load)
    except UsageError:
        _dismiss(team, 2)
        raise
    is_to_do = np.packbits(np.isin(np.arange(len(job.items)), to_do))
    order = {"record": asdict(job.cache.record), "to_do": b64encode(zlib.compress(is_to_do.data)).decode()}
    team.post("order", order | {"listing": job.items.signature, "code": _code_of(job)})
    team.post("load", None)
    try:
        if len(to_do):  # Other jobs write to the same disk.
            lacking = len(job.items.listed[: job.options.limit]) - len(job.recorded(job.items.listed))
            estimate_space(job, job.items[int(to_do[0])], max(len(to_do), lacking))
        with progress(total, job.layout.unit):
            _work(job, to_do)
            status = max((team.wait_for(rank, "ended") for rank in followers), default=0)
    except signals.Stopped as stop:
        status = stop.status
        for rank in followers:
            with suppress(RunError):
                team.wait_for(rank, "ended", seconds=3)
    with signals.shielded():
        job.close(finished=not status)
        if status:
            remarks.append("Run the same command again, without --overwrite, to finish.")
        counters = total()
        summarise("Stopped" if status else "Finished", job, counters, time.monotonic() - started)
        status = status or int(counters.failed > job.options.allow_failures)
        _dismiss(team, status)
    return status


def _follow(job: Job, team: Team) -> int:
    # While rank 0 compares, the ranks that will have work load their models too.
    if (load := team.wait_for(0, "load")) and team.ranks.rank < load[0]:
        job.model.encoder(load[1])
    order = team.wait_for(0, "order")
    team.post("has order", True)
    if order:
        if order["listing"] != job.items.signature:
            raise RunError(
                f"Rank {team.ranks.rank} lists other items than rank 0. The inputs are changing, or differ "
                "between nodes. Run again once every rank sees the same."
            )
        if order["code"] != _code_of(job):
            raise RunError(
                f"Rank {team.ranks.rank} has another script or common/ than rank 0, or other settings. "
                "Give all the same."
            )
        job.cache.claim.join(job.options.subset)
        job.cache.attach(Record(**order["record"]), team.ranks.rank)
        log.setLevel(logging.WARNING)  # From here on, its warnings do not repeat those of rank 0.
        try:
            is_to_do = np.frombuffer(zlib.decompress(b64decode(order["to_do"])), np.uint8)
            _work(job, np.flatnonzero(np.unpackbits(is_to_do)))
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


def _work(job: Job, to_do: np.ndarray) -> None:
    """Encode this rank's part of the items to do."""
    if len(own := to_do[job.ranks.rank :: job.ranks.count]):
        from .work import work_through

        try:
            work_through(job, own)
        except WrongOutputs:  # No later run may skip or reuse them, and no trainer may read them.
            written = [item.key for item in job.items.at(job.recorded(own))]
            job.layout.prevent_reuse(written)
            job.cache.commit([Entry(key) for key in written])
            for key in written:
                job.layout.set_aside(key, keep=False)
            raise
    signals.check()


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
