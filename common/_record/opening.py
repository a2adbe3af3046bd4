"""What the leader does before any rank writes: claim the share, and settle the record."""

from __future__ import annotations

import os
import time
from dataclasses import replace

from .. import atomic
from .._messages import log
from .._run.job import Job
from .claims import Claim, token_of
from .header import Record
from .journal import Entry, Journal


def open_cache(job: Job, claim: Claim) -> Record:
    folder, share = job.layout.record_folder, job.options.share
    dead = claim.acquire()
    record = _settle_record(job, alone=claim.is_alone(dead))
    job.layout._open(record.cache_id, share[0])
    if dead:
        outputs = {
            os.path.dirname(path) for item in job.items if item.key for path in job.layout._paths(item.key)
        }
        own = map(str, (job.layout.root, folder, folder / "journal"))
        atomic._sweep({*outputs, *own}, [token_of(path) for path in dead])
        for path in dead:
            path.unlink(missing_ok=True)
    job.layout._tidy(share)
    journal = Journal(folder, record.generation)
    if job.options.overwrite:  # at once: this run may not live to its end
        job.layout._finish(lambda: job.items.at(job.listed), journal, share, failed=())
    if share[1] == 1:
        journal.compact(len(job.items))
    return record


def _settle_record(job: Job, *, alone: bool) -> Record:
    folder, overwrite = job.layout.record_folder, job.options.overwrite
    exists = (folder / "record.json").exists()
    stored = Record.read(folder, even_if_damaged=overwrite)
    if stored and alone and _is_unused(job, stored):
        (folder / "record.json").unlink()
        stored, exists = None, False
    wanted = job.record(stored)
    try:
        if overwrite:
            if exists:
                job.encoder(wanted.settings["dtype"])  # a model that does not load must not void a good cache
            wanted = replace(
                wanted,
                cache_id=stored.cache_id if stored else job.layout._cache_id_on_disk() or wanted.cache_id,
            )
            _forget(job, wanted)
            wanted.write(folder, replace=exists)
            return wanted
        if stored is None:
            wanted = _with_adoption(job, wanted)
            wanted.write(folder, replace=False)
            return wanted
    except FileExistsError:
        if exists or not (folder / "record.json").exists():
            raise
        return _settle_record(job, alone=False)  # another share began at the same moment
    stored.require_same(wanted, job.layout.root)
    if stored.models != wanted.models and job.options.share[1] == 1:
        stored = replace(stored, models=wanted.models)  # moved weights: spare the next run the hashing
        stored.write(folder)
    return stored


def _is_unused(job: Job, stored: Record) -> bool:
    """A run that stopped before its first output, say at a wrong checkpoint, binds nobody to its settings."""
    layout = job.layout
    if next(iter(Journal(layout.record_folder, stored.generation)), None):
        return False
    layout._open(stored.cache_id, 0)
    return not layout._has_outputs(job.items) and next(layout._with_outputs(job.items), None) is None


def _forget(job: Job, record: Record) -> None:
    """Void the share's entries at one stroke, so an interrupted --overwrite counts no old item as new."""
    journal = Journal(job.layout.record_folder, record.generation)
    entries = journal.load()
    if entries.lines:
        share = job.items.at(job.indices(job.options.share))
        journal.add_at_once(Entry(item.key) for item in share if entries.get(item.key))
    else:  # outputs with no record get void entries, so that any which stay are reported
        job.layout._open(record.cache_id, 0)
        share = job.items.at(job.indices(job.options.share, limited=False))
        journal.add_at_once(Entry(item.key) for item in job.layout._with_outputs(share))


def _with_adoption(job: Job, record: Record) -> Record:
    layout = job.layout
    if not layout._has_outputs(job.items.at(job.listed)):
        return record
    if (layout.record_folder / "record.json").exists():
        raise FileExistsError  # they are the first outputs of another share
    from .adoption import SAMPLE_SIZE, compare_sample, refusal

    if not layout._adoptable:
        raise refusal(layout, "this kind of cache cannot be checked by computing it again")
    log.info(f"{layout.root} holds outputs with no record. Computing up to {SAMPLE_SIZE} again, to compare.")
    started = time.time_ns()
    encoder = job.encoder(record.settings["dtype"])
    form = compare_sample(job.recipe, layout._with_outputs(job.items.at(job.listed)), encoder)
    return replace(record, adoption={"before": started, **form._asdict()})
