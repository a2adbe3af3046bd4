"""One rank's part of a run: drop what is done, then decode, encode, write and record the rest."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .. import atomic
from .._messages import counted, log
from .._ranks import signals
from .._record.audit import Audit, State
from .._record.claims import Claim
from .._record.failures import Failures
from .._record.header import Record
from .._record.journal import Entries, Entry, Journal
from ..errors import RunError
from ..items import Item, Sample
from ..layouts import _Task
from . import feed
from .job import Job
from .leftovers import remark_on_orphans
from .space import Space
from .tally import Tally
from .workers import Workers
from .writer import Writer

if TYPE_CHECKING:
    from ..devices import Compute
    from .encoder import Encoder, InFlight


class RankWork:
    def __init__(self, job: Job, record: Record, claim: Claim, failures: Failures, tally: Tally) -> None:
        self._job, self._record, self._claim, self._failures, self._tally = (
            job,
            record,
            claim,
            failures,
            tally,
        )
        self._layout = job.layout
        self.journal = Journal(job.layout.record_folder, record.generation)
        self.saw_outdated = False

    def run(self) -> None:
        with self._layout._flusher:
            self._run()

    def _run(self) -> None:
        to_do = self._plan()
        self._tally.to_do, self._tally.planned = len(to_do), 1
        if not len(to_do):
            return
        job = self._job
        if job.recipe.order:
            order = np.fromiter(map(job.recipe.order, job.items.at(to_do)), np.int64, len(to_do))
            to_do = to_do[np.argsort(order, kind="stable")]
        compute = job.compute(self._record.settings["dtype"])
        workers = job.decode_workers(compute.device)
        where = f"{compute.device} in {self._record.settings['dtype']}"
        log.info(
            f"Encoding on {where}: {counted(job.ranks.count, 'rank')}, "
            f"{counted(workers, 'decode worker')} each."
        )
        # Forked before the model is loaded, so that no worker keeps a copy of it alive.
        with feed.decoders(job.recipe.prepare, min(workers, 64 * len(to_do))) as decoders:
            self._encode(job.items.at(to_do), decoders, compute)

    def _plan(self) -> np.ndarray:
        job = self._job
        lane = job.ranks.lane(job.options.share)
        indices = job.indices(lane)
        self._layout._open(self._record.cache_id, lane[0])
        audit = Audit(job.recipe, self.journal.load(), deep=job.options.repair, adopt=self._adopter())
        if job.ranks.leads:
            remark_on_orphans(job, self.journal, audit.entries)
            self.saw_outdated = bool(len(audit.entries.void_key_hashes))
        refreshed: list[Entry] = []
        unlisted = []
        for item, finding in audit.run(job.items, indices, job.audit_workers):
            refreshed += [finding.entry] if finding.entry else []
            unlisted += [item.key] if finding.unlisted else []
            if finding.adopted:
                self._tally.note("Adopted from a cache with no record", [item.key])
            if finding.state == State.NO_INPUT:  # its output stays: the input may only be out of reach
                self._failures.add(item, finding.cause, was_to_do=False)
            elif finding.state != State.DONE:
                self._tally.note(f"Redone, as {finding.cause}", [item.key])
            for sample, cause in finding.left_out:
                self._failures.add(sample, cause, was_to_do=False)
            if len(refreshed) >= 1000:
                self._commit_found(refreshed, audit.entries)
                refreshed = []
        self._commit_found(refreshed, audit.entries)
        self._layout._list(unlisted)
        self._tally.skipped = int(np.count_nonzero(audit.states == State.DONE))
        to_do = indices[~np.isin(audit.states, (State.DONE, State.NO_INPUT))]
        if job.ranks.leads and len(to_do):
            # Other shares write to the same disk.
            unrecorded = len(job.listed[: job.options.limit]) - len(audit.entries.key_hashes)
            count = max(len(to_do) * job.ranks.count, unrecorded)
            Space.needed(job, job.items[int(to_do[0])], count).warn_if_short()
        return to_do

    def _adopter(self) -> Callable[[Item], Entry | None] | None:
        if not (adoption := self._record.adoption):
            return None
        from .._record.adoption import Form, adopt

        form = Form(adoption["dtypes"], adoption["shapes"], adoption["dates_tell"])
        return partial(adopt, self._job.recipe, form, adoption["before"])

    def _encode(self, items: Iterator[Item], decoders: Workers, compute: Compute) -> None:
        import torch

        job, tally, on_gpu = self._job, self._tally, compute.device.type == "cuda"
        encoder = job.encoder(self._record.settings["dtype"])
        started = time.perf_counter()
        tally.working_seconds = 1e-9
        try:
            with Writer(self._layout, tally, self._commit, self._report) as writer:
                batches = feed.batches(self._samples(items, decoders, writer), encoder.size, pin=on_gpu)
                # A new thread would pin its memory through GPU 0, and take a context there.
                with feed.Ahead(
                    batches, lambda: torch.cuda.set_device(compute.device) if on_gpu else None
                ) as ahead:
                    self._pump(ahead, encoder, writer)
                with tally.timing("disk_seconds"):
                    writer.drain()
        finally:
            tally.working_seconds = tally.longest_seconds = time.perf_counter() - started
            tally.device_bytes = torch.cuda.max_memory_allocated(compute.device) if on_gpu else 0

    def _pump(self, ahead: feed.Ahead, encoder: Encoder, writer: Writer) -> None:
        """A GPU gets its next batch before the last one's results are awaited, so it never idles."""
        flights: list[InFlight] = []
        while True:
            signals.check()
            if flights and not (flights[0].copied and ahead.is_ready()):
                self._store(flights, encoder, writer)
                flights = []
            with self._tally.timing("input_seconds"):
                batch = ahead.next()
            previous, flights = flights, encoder.start(batch) if batch else []
            self._store(previous, encoder, writer)
            if batch is None:
                return

    def _store(self, flights: list[InFlight], encoder: Encoder, writer: Writer) -> None:
        rows = [row for flight in flights for row in encoder.finish(flight)]
        with self._tally.timing("disk_seconds"):
            for tasks, feature in rows:
                for task in tasks:
                    if isinstance(feature, str):
                        writer.fail(task, feature)
                    else:
                        writer.write(task, feature)

    def _samples(
        self, items: Iterator[Item], decoders: Workers, writer: Writer
    ) -> Iterator[tuple[_Task, Sample, int]]:
        for task, result in feed.prepared(feed.tasks_of(items, self._layout, writer.fail), decoders):
            if result.sample is None:
                writer.fail(task, result.cause)
                continue
            for note in result.sample.notes:
                self._tally.note(note, [task.item.path or task.item.name])
            yield task, result.sample, result.sameness

    def _commit_found(self, found: list[Entry], recorded: Entries) -> None:
        """An output that reads whole may not be on the disk, unless it is the file that was recorded."""
        for_new_files = (
            entry
            for entry in found
            if not (old := recorded.get(entry.key)) or old.output_stamp != entry.output_stamp
        )
        self._layout._flusher.flush_existing(
            path for entry in for_new_files for path in self._layout._paths(entry.key)
        )
        self._commit(found)

    def _commit(self, entries: list[Entry]) -> None:
        self._claim.verify()
        if (now := Record.read(self._layout.record_folder)) and now.generation != self._record.generation:
            raise RunError(f"Another job's --overwrite has changed the settings of {self._layout.root}.")
        self._layout._list([entry.key for entry in entries])
        self.journal.append(entries)

    def _report(self, task: _Task, cause: str) -> None:
        """An output from another input, model or index must not stay where a trainer would read it."""
        if task.item.key:
            for path in filter(os.path.isfile, self._layout._paths(task.item.key)):
                cause += f"; its old output is now {atomic._set_aside(path)}"
        self._failures.add(task.item, cause, was_to_do=task.place is None)
