"""The one loop.

    read ──▶ prepare ──▶ batch ──▶ encode ──▶ write ──▶ record

Rank 0 leads: it opens the cache before the others start, shows the progress of all, and sums up.
"""

import errno
import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

from ..cache import Cache
from ..cache.record import Header
from ..cache.scripts import code_hash
from ..distributed import Ranks, signals
from ..distributed.team import Team
from ..errors import RunError, UsageError, cause_of
from ..items import Item, Tensors
from ..messages import log, remarks
from ..options import Options
from ..recipe import Recipe
from . import check
from .counters import Tally
from .job import Job
from .report import progress, summarise

_LATE_RANK_SECONDS = 120  # how long a refusal waits for a rank that is still starting
_ADVICE = {
    errno.ENOSPC: "The disk is full. Free some space",
    errno.EDQUOT: "The disk quota is used up. Free some space",
    errno.EFBIG: "Raise the limit on the size of files",
    errno.EROFS: "The disk is read-only. Make it writable or choose another output",
    errno.EACCES: "Make it writable or choose another output",
}


def run(recipe: Recipe, options: Options) -> None:
    """Make the recipe's cache, or inspect it. Raises SystemExit if the exit status is not 0.

    The file that calls this is the script whose edits the cache notices.
    """
    ranks, tally, code = Ranks.from_environment(), Tally(), code_hash(sys._getframe(1).f_code.co_filename)
    if options.reads_only or options.single_process:
        if not ranks.leads:
            return
        ranks = Ranks()
    if options.reads_only:
        job = Job(Cache(recipe, options, ranks, code), tally)
        if options.preview:
            status = check.preview(job, options.preview)
        else:
            status = check.check(job) if options.check else check.dry_run(job)
    else:
        with Team(ranks, tally.snapshot) as team:
            job = Job(Cache(recipe, options, ranks, code), tally)
            try:
                with job.cache.claim:
                    status = (_lead if ranks.leads else _follow)(job, team)
            except OSError as error:
                advice = _ADVICE.get(error.errno or 0)
                what = (
                    f"Cannot write {cause_of(error)}. {advice}" if advice else f"{cause_of(error)}. Fix that"
                )
                raise RunError(f"{what}, then run again: finished items are kept.") from None
    if status:
        raise SystemExit(status)


def stored(recipe: Recipe, options: Options) -> Iterator[tuple[Item, Tensors]]:
    """Each finished feature of the recipe's cache, read back. Ranks other than the first get none."""
    if Ranks.from_environment().leads:
        yield from check.stored_features(Job(Cache(recipe, options, Ranks(), code=""), Tally()))


def _lead(job: Job, team: Team) -> int:
    started = time.monotonic()
    followers = range(1, team.ranks.count)

    def total() -> Tally:
        return Tally.total(notes["tally"] for notes in map(team.notes, range(team.ranks.count)) if notes)

    try:
        job.open()
    except UsageError:
        _dismiss(team, 2)
        raise
    seen = {"listing": job.cache.data.items.signature, "code": _code_of(job)}
    team.post("order", {"header": asdict(job.cache.header), **seen})
    try:
        with progress(total, team.ranks.count, job.cache.store.unit):
            job.work()
            signals.check()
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
        tally, seconds = total(), time.monotonic() - started
        summarise("Stopped" if status else "Finished", job.cache, tally, job.failures, seconds)
        status = status or int(tally.failed > job.cache.options.allow_failures)
        _dismiss(team, status)
    return status


def _follow(job: Job, team: Team) -> int:
    order = team.wait_for(0, "order")
    if "header" in order:
        if order["listing"] != job.cache.data.items.signature:
            raise RunError(
                f"Rank {team.ranks.rank} lists other items than rank 0. The inputs are changing, or differ "
                "between nodes. Run again once every rank sees the same."
            )
        if order["code"] != _code_of(job):
            raise RunError(
                f"Rank {team.ranks.rank} has another script or common/ than rank 0, or other settings. "
                "Give all the same."
            )
        job.cache.claim.join()
        job.cache.attach(Header(**order["header"]))
        log.setLevel(logging.WARNING)  # from here on, its warnings do not repeat rank 0's
        try:
            job.work()
            signals.check()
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
        time.sleep(3)  # rank 0 has not yet printed why
    return status


def _code_of(job: Job) -> str:
    """With the settings, as each rank may take some of them from the record."""
    return f"{job.cache.scripts.code} {json.dumps(job.cache.recipe.settings, sort_keys=True)}"


def _dismiss(team: Team, status: int) -> None:
    """Tell the others how to exit, and stay until they know: the store may be in this process."""
    team.post("status", status)
    if "order" not in team.notes(0):
        team.post("order", {})
    deadline = time.monotonic() + (1 if status > 128 else _LATE_RANK_SECONDS)
    for rank in range(1, team.ranks.count):
        with suppress(RunError):
            team.wait_for(rank, "dismissed", seconds=deadline - time.monotonic())
