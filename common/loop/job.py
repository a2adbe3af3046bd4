"""The steps of a run, in their order: open the cache, plan, work, close."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from .. import atomic
from ..cache import Cache, leftovers, ownership
from ..cache.journal import Entry
from ..cache.plan import Audit, State
from ..cache.record import BEGUN_AGAIN_BY, FORMAT_VERSION, Header
from ..errors import UsageError, WrongOutputs
from ..hashes import hash_text
from ..items import Item
from ..messages import counted, log, remarks
from .counters import Failures, Tally
from .report import estimate_space

if TYPE_CHECKING:
    from .model import Model

_INDEX_ROUNDS = 3


class Job:
    """One rank's part of a run. Only rank 0 calls `open` and `close`."""

    def __init__(self, cache: Cache, tally: Tally) -> None:
        recipe, options = cache.recipe, cache.options
        if options.clean_list and not recipe.source.copy_without:
            raise UsageError("--clean-list needs a list as input, not a folder or tars.")
        self.cache, self.tally = cache, tally
        self.failures = Failures(cache.record_folder, options.share, cache.ranks.rank, tally)
        weights = (role for role in recipe.models if "tokenizer" not in role and role != "scheduler")
        self.stand_ins = ", ".join(role for role in weights if recipe.models[role].stand_in)
        if self.stand_ins:
            log.warning(f"Stand-ins with random weights, whose features mean nothing: {self.stand_ins}.")

    @cached_property
    def model(self) -> Model:
        from .model import Model

        return Model(self.cache.recipe, self.cache.options, self.cache.ranks)

    def open(self) -> None:
        """Before any rank writes: claim the share, write the header, and refuse what would mix the cache."""
        cache, options = self.cache, self.cache.options
        dead_jobs, whole_job = cache.claim.acquire(), options.share[1] == 1
        stored = cache.stored_header()
        if stored and cache.claim.is_alone(dead_jobs) and self._is_unused(stored):
            (cache.record_folder / "record.json").unlink()
            stored = None
        if stored is None or options.overwrite:
            cache.recipe.require_room(self.model.compute(options.dtype or self.model.default_dtype()))
        wanted = self._header(stored)
        if cache.scripts.is_edited(wanted) and not (stored and self._edit_is_harmless(stored, wanted)):
            wanted = replace(wanted, settings=wanted.settings | {BEGUN_AGAIN_BY: cache.scripts.code})
            if stored and not options.overwrite:  # this job redoes all its items anyway
                stored = replace(stored, settings=wanted.settings)
                stored.write(cache.record_folder)
        header = self._start_over(stored, wanted) if options.overwrite else stored or self._begin(wanted)
        header.require_same(wanted, cache.store.root)
        if header.format_version < FORMAT_VERSION or (whole_job and header.models != wanted.models):
            # With the models' new signatures, the next run need not hash weights that have moved.
            header = replace(header, format_version=FORMAT_VERSION, models=wanted.models, facts=wanted.facts)
            header.write(cache.record_folder)
        cache.attach(header)
        if dead_jobs:
            self._clear_up(cache.claim.tokens_of(dead_jobs))
            for path in dead_jobs:
                path.unlink(missing_ok=True)
        if whole_job:
            cache.journal.compact(len(cache.data.items))
        cache.journal.load()
        cache.scripts.add_this(header)
        cache.own_ids = ownership.find_own_ids(cache)
        if cache.entries.lines:
            cache.journal.add_at_once(ownership.take_over(cache))
        ownership.note_moves(cache)
        cache.store.set_up(options.share)
        if options.overwrite:  # now, as this run may be killed before it ends
            self._write_index(finished=False)
        self.failures.clear()

    def open_to_read(self) -> list[leftovers.Leftover]:
        """Like `open`, with the same refusals, but it changes nothing and loads no model."""
        cache, store, stored = self.cache, self.cache.store, self.cache.stored_header()
        if cache.options.overwrite:
            return []
        if stored is None:
            if store.has_outputs(cache.data.items.at(cache.data.listed)):
                then = (
                    "computes each again, and adopts it if it agrees"
                    if store.adoptable
                    else "needs --overwrite"
                )
                remarks.append(f"{store.root} holds outputs with no record. An ordinary run {then}.")
            return []
        stored.require_same(self._header(stored), store.root)
        cache.attach(stored)
        cache.journal.load()
        if cache.options.reads_only and cache.scripts.is_edited(stored):
            remarks.append(
                "Warning: the script or common/ has changed since this cache was made, and may now compute "
                "other features. An ordinary run compares a few finished items, and stops if they differ."
            )
        cache.own_ids = ownership.find_own_ids(cache)
        deque(ownership.take_over(cache), maxlen=0)
        return leftovers.find_leftovers(cache)

    def work(self) -> None:
        cache, data = self.cache, self.cache.data
        to_do = self._plan()
        self.tally.to_do, self.tally.planned = len(to_do), 1
        if not len(to_do):
            return
        if cache.ranks.leads:  # other shares write to the same disk
            unrecorded = len(data.listed[: cache.options.limit]) - len(cache.entries.key_hashes)
            estimate_space(cache, data.items[int(to_do[0])], max(len(to_do) * cache.ranks.count, unrecorded))
        from .work import work_through

        for path in cache.store.summary_paths():
            path.unlink(missing_ok=True)
        if cache.store.index_promises(data.items.at(to_do)):  # a kill would leave it over old and new shards
            self._write_index(finished=False)
        try:
            work_through(to_do, cache, self.model, self.tally, self.failures)
        except WrongOutputs:  # so that no later run skips them, and no trainer reads them
            written = to_do[cache.journal.load().counted(data.items.key_hashes[to_do])]
            cache.commit([Entry(item.key) for item in data.items.at(written)])
            for item in data.items.at(written):
                cache.store.set_aside(item.key)
            raise

    def close(self, *, finished: bool) -> None:
        """After all ranks have ended: list the failures, write the index, and report on other outputs."""
        cache, options = self.cache, self.cache.options
        self.failures.join()
        failed = {failure["key"] for failure in self.failures} - {""}
        cache.store.unlink(failed, options.share)
        if finished and options.clean_list and (copy_without := cache.recipe.source.copy_without):
            rows = {item.row for item in cache.data.items if item.problem or item.key in failed}
            copy_without(rows, options.clean_list)
            remarks.append(f"The list without the failed items is {options.clean_list}.")
        found, outdated = self._write_index(finished=finished)
        if outdated is None:
            return
        if (covered := len(cache.data.taken(options.share, options.limit))) < len(cache.data.listed):
            remarks.append(
                f"This job covers {covered:,} of {counted(len(cache.data.listed), cache.store.unit)}. "
                "Before you train, run --check without --limit and --shard."
            )
        leftovers.remark(
            (item.key for item in cache.data.items.at(outdated)),
            len(outdated),
            "left from before an --overwrite or a change of input: {}. "
            "Run the same command without --limit, --shard and --overwrite to redo them.",
        )
        leftovers.remark_on(found)

    # Opening

    def _header(self, stored: Header | None) -> Header:
        """What this run would record. Without --dtype it keeps a cache's own type, whatever the device."""
        recipe, options = self.cache.recipe, self.cache.options
        kept = stored.settings.get("dtype") if stored and not options.overwrite else None
        settings = {**recipe.settings, "dtype": options.dtype or kept or self.model.default_dtype()}
        if stored and BEGUN_AGAIN_BY in stored.settings:
            settings[BEGUN_AGAIN_BY] = stored.settings[BEGUN_AGAIN_BY]
        return Header.of_run(settings, recipe.models, self.cache.store.facts(), stored)

    def _is_unused(self, stored: Header) -> bool:
        """After a run that wrote nothing, as with a wrong checkpoint, the next may have other settings."""
        store, items = self.cache.store, self.cache.data.items
        if any(self.cache.journal):
            return False
        store.attach(stored.cache_id, 0)
        return not store.has_outputs(items) and not any(store.with_outputs(items))

    def _begin(self, header: Header) -> Header:
        """Write a cache's first header. Outputs that are already there must be what this run computes."""
        cache, store = self.cache, self.cache.store
        # Asked in this order, as another share's first outputs follow its header.
        if store.has_outputs(cache.data.items.at(cache.data.listed)) and not cache.stored_header():
            from .compare import why_not_adopted

            reason = "this kind of cache cannot be checked by computing it again"
            if store.adoptable:
                reason = why_not_adopted(cache, self.model.encoder(header.settings["dtype"]))
            if reason:
                raise UsageError(
                    f"{store.root} holds outputs with no record, and {reason}.\nUse the model and flags that "
                    "made them, or another output folder, or pass --overwrite to redo everything."
                )
            header = replace(header, adoption=True)
        return self._write_first(header)

    def _write_first(self, header: Header) -> Header:
        """Write the header and return it. If another share has just written its own, return that one."""
        try:
            header.write(self.cache.record_folder, replace=False)
        except FileExistsError:
            if other := self.cache.stored_header():
                return other
            header.write(self.cache.record_folder)  # over a damaged one
        return header

    def _start_over(self, stored: Header | None, header: Header) -> Header:
        """--overwrite cancels all entries at once, so that an interrupted run keeps no old item."""
        cache, items = self.cache, self.cache.data.items
        if (cache.record_folder / "record.json").exists():
            self.model.encoder(header.settings["dtype"])  # a model that does not load must cancel nothing
        cache_id = stored.cache_id if stored else cache.store.cache_id_on_disk() or header.cache_id
        header = replace(header, cache_id=cache_id)
        cache.attach(header)
        entries = cache.journal.load()
        cache.own_ids = ownership.find_own_ids(cache)  # now, as cancelled entries cannot show a move
        ownership.note_moves(cache)
        cache.store.prevent_reuse(items.at(cache.covered))
        if stored and stored.other_facts(header):  # then nothing else may stay
            keys = iter(cache.journal.newest(set(entries.key_hashes.tolist())))
        elif entries.lines:
            recorded = cache.covered[np.isin(items.key_hashes[cache.covered], entries.key_hashes)]
            keys = (item.key for item in items.at(recorded))
        else:  # outputs with no record get cancelled entries, so that any which stay are reported
            share = items.at(cache.data.indices(cache.options.share, None))
            keys = (item.key for item in cache.store.with_outputs(share))
        cache.journal.add_at_once(map(Entry, keys))
        if not stored and cache.options.share[1] > 1:
            return self._write_first(header)
        header.write(cache.record_folder)
        return header

    def _edit_is_harmless(self, stored: Header, wanted: Header) -> bool:
        """True if the finished items can stay, and False if the cache is to begin again. Or it refuses."""
        if self.cache.options.overwrite and not stored.is_same(wanted):
            return False
        stored.require_same(wanted, self.cache.store.root)
        self.cache.attach(stored)
        self.cache.journal.load()
        from .compare import compare_edited_script

        return compare_edited_script(self.cache, self.model)

    def _clear_up(self, tokens: list[str]) -> None:
        """Remove the temporary files of killed jobs, and set aside any half of an item that they left."""
        cache, store, data = self.cache, self.cache.store, self.cache.data
        folders = {os.path.dirname(path) for item in data.items for path in store.paths(item.key)}
        folders |= {str(store.root), str(cache.record_folder), str(cache.journal.folder)}
        atomic.sweep(folders | set(map(os.path.dirname, store.summary_paths())), tokens)
        for item in data.items.at(data.indices(cache.options.share, None)):
            if len(paths := store.paths(item.key)) > 1 and not all(map(os.path.exists, paths)):
                store.set_aside(item.key)

    # Planning and closing

    def _plan(self) -> np.ndarray:
        """Audit this rank's items, update their entries, and give the indices of those to encode."""
        cache, options = self.cache, self.cache.options
        indices = cache.data.indices(cache.ranks.stride(options.share), options.limit)
        cache.journal.load()
        audit = Audit(cache, indices, deep=options.repair)
        entries: list[Entry] = []
        unlinked, without_table = [], []
        for item, finding in audit:
            if finding.state == State.NO_INPUT:  # its output stays, as a disk may just be unmounted
                self.failures.add(item, finding.cause)
            elif finding.state != State.DONE:
                self.tally.note(f"Redone, as {finding.cause}", [item.key])
                entries.append(Entry(item.key))  # cancelled, so that no index lists it if this run stops
            elif finding.entry:
                entries.append(finding.entry)
            if finding.unlinked:
                unlinked.append(item.key)
            if finding.table_fault:
                without_table.append(item)
            for name, cause in finding.left_out:
                self.failures.add(Item("", origin=name), cause)
            if len(entries) >= 10_000:
                cache.commit(entries)
                entries = []
        unreadable = indices[audit.states == State.NO_INPUT]
        others_are_read = len(unreadable) < int(np.count_nonzero(audit.states != State.MISSING))
        for item in ownership.made_from_other_inputs(cache, unreadable, others_are_read=others_are_read):
            cache.store.set_aside(item.key)
            self.tally.note("Set aside as *.stale, as another input made them", [item.key])
            entries.append(Entry(item.key))
        cache.commit(entries)
        cache.store.link(unlinked)
        if without_table:
            from .compare import add_tables

            wrong = []
            for item, cause in add_tables(cache, without_table):
                self.tally.note(
                    f"Redone, as {cause}" if cause else "Shards that got their sample table", [item.key]
                )
                wrong += [item] if cause else []
            cache.commit([Entry(item.key) for item in wrong])
            is_wrong = np.isin(cache.data.items.key_hashes[indices], [hash_text(item.key) for item in wrong])
            audit.states[is_wrong] = State.STALE
        done = indices[audit.states == State.DONE]
        self.tally.skipped = cache.data.count(done)
        counted_keys = cache.data.items.key_hashes[done[~np.isin(done, cache.data.extras)]]
        self.tally.skipped_samples = int(cache.entries.column("samples", counted_keys).sum())
        return indices[~np.isin(audit.states, (State.DONE, State.NO_INPUT))]

    def _write_index(self, *, finished: bool) -> tuple[list[leftovers.Leftover], np.ndarray | None]:
        """Gives the leftovers and, if the job has `finished`, the outdated items that it did not cover."""
        cache, store, options = self.cache, self.cache.store, self.cache.options
        if not finished and (not store.has_index or store.summary_paths()):  # a partial summary would mislead
            return [], None
        # Shares that end together all write the index, each again if the journal has grown meanwhile.
        for _ in range(_INDEX_ROUNDS):
            size = cache.journal.size()
            cache.journal.load()
            found = leftovers.find_leftovers(cache)
            outdated = leftovers.find_outdated(cache) if finished else None
            if finished and options.repair and options.share[1] == 1:
                found = leftovers.set_strays_aside(cache, found)
            if not store.has_index:
                break
            for name, content in leftovers.index_files(cache, found, outdated).items():
                if not (store.root / name).is_file() or (store.root / name).read_bytes() != content:
                    atomic.write(store.root / name, content)
            if size == cache.journal.size():
                break
        return found, outdated
