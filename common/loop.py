"""The one loop.

    list items -> this rank's share -> drop what is done -> decode in workers -> encode on the device
    -> write in threads -> record

Rank 0 leads: it opens the cache before the others start, shows the progress of all, and sums up.
"""

import logging
import time
from contextlib import suppress
from dataclasses import asdict

from ._messages import log, remarks
from ._ranks import signals
from ._ranks.environment import Ranks
from ._ranks.team import Team
from ._record.claims import Claim
from ._record.failures import Failures
from ._record.header import Record
from ._record.opening import open_cache
from ._run.inspection import inspect
from ._run.job import Job
from ._run.leftovers import remark_on_outdated
from ._run.progress import Progress, summarise
from ._run.rank_work import RankWork
from ._run.tally import Tally
from ._run.writer import write_error
from .errors import RunError, UsageError
from .options import Options
from .recipe import Recipe

_LATE_RANK_SECONDS = 120  # how long a refusal waits for a rank that is still starting


def run(recipe: Recipe, options: Options) -> None:
    """Make the recipe's cache, or inspect it. Raises SystemExit if the exit status is not 0."""
    ranks = Ranks.from_environment()
    if options.reads_only or options.single_process:
        if not ranks.leads:
            return
        ranks = Ranks()
    if options.reads_only:
        status = inspect(Job(recipe, options, ranks))
    else:
        tally = Tally()
        with Team(ranks, tally.snapshot) as team:
            job = Job(recipe, options, ranks)
            failures = Failures(recipe.layout.record_folder, options.share, ranks.rank, tally)
            try:
                with Claim(recipe.layout.record_folder, options.share) as claim:
                    status = (_lead if ranks.leads else _follow)(job, team, claim, failures, tally)
            except OSError as error:
                raise write_error(error) from None
    if status:
        raise SystemExit(status)


def _lead(job: Job, team: Team, claim: Claim, failures: Failures, tally: Tally) -> int:
    started = time.monotonic()
    followers = range(1, job.ranks.count)

    def total() -> Tally:
        return Tally.total(notes["tally"] for notes in map(team.notes, range(job.ranks.count)) if notes)

    try:
        record = open_cache(job, claim)
    except UsageError:
        _dismiss(team, 2)
        raise
    failures.clear()
    team.post("order", {"record": asdict(record), "listing": job.items.signature})
    work = RankWork(job, record, claim, failures, tally)
    heading, status = "Finished", 0
    try:
        with Progress(total, job.ranks.count, job.layout._unit):
            work.run()
            signals.check()
            status = max((team.wait_for(rank, "ended") for rank in followers), default=0)
    except signals.Stopped as stop:
        status = stop.status
        for rank in followers:
            with suppress(RunError):
                team.wait_for(rank, "ended", seconds=3)
    with signals.shielded():
        if status:
            heading = "Stopped"
            remarks.append("Run the same command again, without --overwrite, to finish.")
        failures.join()
        keys = (failure["key"] for failure in failures)
        job.layout._finish(lambda: job.items.at(job.listed), work.journal, job.options.share, keys)
        if not status:
            if work.saw_outdated:
                remark_on_outdated(job, work.journal)
            _write_clean_list(job, failures)
            status = int(total().failed > job.options.allow_failures)
        summarise(job, total(), failures, heading, time.monotonic() - started)
        _dismiss(team, status)
    return status


def _follow(job: Job, team: Team, claim: Claim, failures: Failures, tally: Tally) -> int:
    order = team.wait_for(0, "order")
    if "record" in order:
        if order["listing"] != job.items.signature:
            raise RunError(
                f"Rank {job.ranks.rank} lists other items than rank 0. The inputs are changing, or differ "
                "between nodes. Run again once every rank sees the same."
            )
        claim.join()
        log.setLevel(logging.WARNING)  # from here on, what this rank has to say is its own
        try:
            RankWork(job, Record(**order["record"]), claim, failures, tally).run()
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
        time.sleep(3)  # the leader has yet to print why
    return status


def _dismiss(team: Team, status: int) -> None:
    """Tell the others how to exit, and stay until they know: the store may be in this process."""
    team.post("status", status)
    if "order" not in team.notes(0):
        team.post("order", {})
    deadline = time.monotonic() + (1 if status > 128 else _LATE_RANK_SECONDS)
    for rank in range(1, team.ranks.count):
        with suppress(RunError):
            team.wait_for(rank, "dismissed", seconds=deadline - time.monotonic())


def _write_clean_list(job: Job, failures: Failures) -> None:
    if job.options.clean_list and job.recipe.source.copy_without:
        keys = {failure["key"] for failure in failures} - {""}
        rows = {item.row for item in job.items if item.problem or item.key in keys}  # repeats too
        job.recipe.source.copy_without(rows, job.options.clean_list)
        remarks.append(f"The list without the failed items is {job.options.clean_list}.")
