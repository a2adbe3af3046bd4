"""What rank 0 does before any output is written: claim, plan, compare, and set aside what is wrong.

docs/cache.md gives the rules that these steps follow.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np

from .. import atomic
from ..cache.claims import Taken
from ..cache.journal import Entry, hash_keys
from ..cache.plan import UNRECORDED, Plan, State, refuse_harm
from ..cache.record import Record
from ..items import Item
from ..messages import remarks
from .job import Job, shuffled
from .tables import add_tables


def open_caches(jobs: list[Job], before_comparing: Callable[[Job, int], None]) -> list[np.ndarray]:
    """Gives the indices of each job's items to encode. Any refusal comes before an output is set aside.

    `before_comparing` gets the count of those items, so that other ranks can load their models meanwhile.
    """
    # Jobs of an array wait for each other. So none may hold a later cache while it waits for an earlier one.
    claims_first = jobs[0].options.subset[1] == 1
    for job in jobs if claims_first else ():
        _claim(job)
    last_steps = [_examine(job, partial(before_comparing, job), is_claimed=claims_first) for job in jobs]
    return [step() for step in last_steps]


def _claim(job: Job) -> None:
    cache, options, is_array = job.cache, job.options, job.options.subset[1] > 1
    cache.refuse_other_layouts()
    cache.refuse_stray_folders()
    # Another job of the array may hold the whole cache for a while, to begin it again.
    cache.claim.acquire(options.subset, lambda rival: options.overwrite and is_array and rival == (0, 1))
    if options.overwrite:
        _require_room(job)


def _require_room(job: Job) -> None:
    job.recipe.require_room(job.model.compute(job.options.dtype or job.model.default_dtype()))


def _examine(
    job: Job, before_comparing: Callable[[int], None], *, is_claimed: bool = False
) -> Callable[[], np.ndarray]:
    """Plan and compare, and give the step that applies the plan. It starts anew if the record changes."""
    cache, options, is_array = job.cache, job.options, job.options.subset[1] > 1
    if not is_claimed:
        _claim(job)
    stored = cache.read_record(even_if_damaged=options.overwrite)
    if stored is None and Record.read(cache.folder, even_if_damaged=True) and cache.claim.is_alone():
        (cache.folder / "record.json").unlink()  # It is that of a run which wrote nothing.
    if stored is None and not options.overwrite:
        _require_room(job)
    if options.overwrite and _must_begin_again(job, stored):
        _begin_again(job, stored)
        if is_array:
            return _examine(job, before_comparing)
        stored = cache.record
    job.attach(stored)
    if options.overwrite:  # All entries go at once, so that an interrupted run keeps no old output.
        job.layout.prevent_reuse(item.key for item in job.items.at(job.covered))
        cache.journal.add_at_once(Entry(item.key) for item in job.items.at(job.recorded(job.covered)))
    plan = job.plan()
    if not (options.repair or options.overwrite):
        refuse_harm(plan, job.layout, cache.journal)
    if stored is None and not _begin(job, plan):
        return _examine(job, before_comparing)
    # A killed job leaves a few outputs that it had no time to record. Any others are not known to be ours.
    doubts_unrecorded = bool(stored) and not (options.overwrite or cache.claim.dead)
    if stored and not options.overwrite and (len(plan.to_do) or job.has_other_script(stored)):
        from . import compare

        compare.require_same_features(job, stored, plan, before_comparing)
        unrecorded = (item for item, finding in plan.findings() if finding == UNRECORDED)
        if doubts_unrecorded and not options.repair and (first := next(unrecorded, None)):
            compare.require_same_unrecorded(job, chain([first], unrecorded), "--repair to set them aside")
    return partial(_apply, job, plan, keeps_unrecorded=doubts_unrecorded and options.repair)


def _begin(job: Job, plan: Plan) -> bool:
    """Write a cache's first record. False if a parallel job has written its own."""
    cache = job.cache
    # Check the outputs first: a parallel job writes its record before any output.
    if len(plan.done) or any(plan.findings()) or job.layout.has_outputs(job.items.at(job.uncovered)):
        if Record.read(cache.folder):
            return False
        from .compare import require_same_unrecorded

        existing = job.layout.with_outputs(job.items.at(shuffled(job.items.listed)))
        require_same_unrecorded(job, existing, "--overwrite to redo everything")
    job.layout.prevent_reuse(None)
    try:
        cache.record.write(cache.folder, replace=False)
    except FileExistsError:
        return False
    return True


def _must_begin_again(job: Job, stored: Record | None) -> bool:
    """Whether --overwrite must set all outputs aside, and not only those that this job covers."""
    layout = job.layout
    if stored is None:
        is_damaged = (job.cache.folder / "record.json").exists()
        return is_damaged or layout.has_outputs(job.items) or any(layout.listing())
    if stored.differences(job.wanted_record(stored)):
        return True
    entries = job.cache.journal.load()
    if (
        job.options.is_whole_run
        and not entries.are_finished(np.setdiff1d(entries.key_hashes, job.items.key_hashes)).any()
    ):
        return True
    from .compare import may_differ

    return may_differ(job, stored)


def _begin_again(job: Job, stored: Record | None) -> None:
    """A job of an array waits for the whole cache, unless another job begins it again meanwhile."""

    def is_unchanged(*_: object) -> bool:
        return Record.read(job.cache.folder, even_if_damaged=True) == stored

    wanted = job.wanted_record(stored, anew=True)
    job.model.encoder(wanted.settings["dtype"])  # A model that does not load must cost no output.
    if job.options.subset[1] > 1:
        with suppress(Taken):
            job.cache.claim.acquire((0, 1), is_unchanged)
    if is_unchanged():
        job.cache.begin_again(stored, wanted)
        remarks.append(
            f"Each earlier output is set aside as *{atomic.OLD_COPY} until its new one is in place."
        )


def _apply(job: Job, plan: Plan, *, keeps_unrecorded: bool) -> np.ndarray:
    """Record what the plan has found, and set aside every output that is wrong."""
    cache, counters = job.cache, job.counters
    cache.tidy_up()
    job.failures.clear()
    replaced, foreign, unlinked, without_table = [], [], [], []
    for item, finding in plan.findings():
        if finding.state == State.NO_INPUT:  # Its output stays, as a disk may just be unmounted.
            job.failures.add(item, finding.cause)
        elif finding.is_foreign or (keeps_unrecorded and finding == UNRECORDED):
            foreign.append(item.key)
        elif finding.state != State.DONE:
            counters.note(f"Redone, as {finding.cause}", [item.key])
            replaced.append(item.key)
        if finding.unlinked:
            unlinked.append(item.key)
        if finding.table_fault:
            without_table.append(item)
        for name, cause in finding.left_out:
            job.failures.add(Item("", origin=name), cause)
    cache.journal.add_at_once(finding.entry for _, finding in plan.findings() if finding.entry)
    job.layout.link(unlinked)
    is_wrong = (State.MISSING, State.STALE, State.DAMAGED)
    job.layout.prevent_reuse(
        item.key for item, each in plan.findings() if each.state in is_wrong and not each.may_lend
    )
    misread = []
    for item, cause in add_tables(job, without_table):
        counters.note(f"Redone, as {cause}" if cause else "Shards that got their sample table", [item.key])
        misread += [item.key] if cause else []
    is_misread = np.isin(job.items.key_hashes[plan.done], hash_keys(misread))
    to_do, done = np.union1d(plan.to_do, plan.done[is_misread]), job.items.counted(plan.done[~is_misread])
    counters.to_do, counters.skipped = len(to_do), len(done)
    counters.skipped_samples = int(cache.journal.load().column("samples", job.items.key_hashes[done]).sum())
    if len(to_do) or plan.strays or plan.stray_classes:
        cache.withdraw(to_do, replaced + misread, foreign + plan.strays)
    for name in plan.stray_classes:
        atomic.set_aside([str(job.layout.root / name)], keep=True)
    if kept := [*foreign, *plan.strays, *(f"{name}/" for name in plan.stray_classes)]:
        counters.note(f"Not of this data set, and now set aside as *{atomic.STALE}", kept, len(kept))
    return to_do
