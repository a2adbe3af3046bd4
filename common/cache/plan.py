"""Compares a source's items with the outputs and the journal: what is done, what is to do, and what strays.

A run, --check, --dry-run and --repair all read this one result. Nothing here writes.
"""

import os
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..atomic import flush, is_url
from ..errors import BadItem, UsageError, cause_of
from ..hashes import output_digest, output_stamp
from ..items import Item, Sample
from ..layouts import Files
from ..messages import NAMES_SHOWN, counted, some
from ..workers import Workers
from . import migrate
from .item_list import ItemList
from .journal import Entry, Journal, hash_keys

_MOST_STRAYS = 0.1  # of a cache's samples. More suggest a wrong path, or data that is out of reach.


class State(IntEnum):
    DONE = 0
    MISSING = 1
    STALE = 2
    DAMAGED = 3
    NO_INPUT = 4  # The output may be good, but its input cannot be read.


class Finding(NamedTuple):
    """What is to be said of one item."""

    state: State
    cause: str = ""
    is_foreign: bool = False  # Another data path made the output, from other content.
    may_lend: bool = False  # The output is known to be of this cache's recipe, so its samples may be reused.
    entry: Entry | None = None  # a new one to record: the item is done, under other stamps or another path
    unlinked: bool = False  # The output is whole, but readers cannot find it.
    left_out: Sequence[
        Sequence[str]
    ] = ()  # the name and the cause of each sample that a finished shard lacks
    table_fault: str = ""  # of a whole shard's sample table: "missing" or "damaged"


_DONE, _NEW = Finding(State.DONE), Finding(State.MISSING)
UNRECORDED = Finding(State.MISSING, "its output is not recorded")


@dataclass(frozen=True)
class Plan:
    """`states` holds a State for each of the `indices`."""

    items: ItemList
    indices: np.ndarray
    states: np.ndarray
    packed_findings: list[bytes]  # Compressed, since a copied cache has a finding for every item.
    strays: list[str]  # the keys of outputs that a trainer would find, and that no item has
    stray_classes: list[str]
    out_of_reach: list[str]  # the keys of other outputs, which stay because their input cannot be read now

    @property
    def done(self) -> np.ndarray:
        return self.indices[self.states == State.DONE]

    @property
    def to_do(self) -> np.ndarray:
        return self.indices[~np.isin(self.states, (State.DONE, State.NO_INPUT))]

    def findings(self) -> Iterator[tuple[Item, Finding]]:
        """The items that are not simply done, or simply new."""
        for packed in self.packed_findings:
            yield from ((self.items[index], each) for index, each in pickle.loads(zlib.decompress(packed)))


def plan(
    items: ItemList,
    layout: Files,
    journal: Journal,
    indices: np.ndarray,
    *,
    deep: bool = False,
    retry: Callable[[Item, bytes], Sample] | None = None,
    workers: int = 0,
) -> Plan:
    """Examine the items at `indices`, and list the strays. See `Audit` for the other arguments."""
    journal.load()
    audit = Audit(items, layout, journal, deep, retry)
    states, findings = audit.run(indices, workers)
    strays = sorted(set(items.unlisted(layout.listing()))) if layout.can_have_strays else []
    if items.source.partial:  # What other lists have added is theirs.
        sources = journal.entries.column("source", hash_keys(strays))
        strays = [key for key, source in zip(strays, sources, strict=True) if source in (0, items.source_id)]
    out_of_reach = audit.out_of_reach(strays) if strays and items.source.holds_shards else []
    if strays and items.source.reachable:
        input_of = _inputs_in(journal)
        out_of_reach = [key for key in strays if not items.source.reachable.get(input_of.get(key, ""), True)]
    strays = sorted(set(strays).difference(out_of_reach))
    return Plan(items, indices, states, findings, strays, layout.stray_classes(), out_of_reach)


def _inputs_in(journal: Journal) -> dict[str, str]:
    """What each output was made from, by its key."""
    return {entry.key: entry.input for entry in journal}


def refuse_harm(plan: Plan, layout: Files, journal: Journal) -> None:
    """Stop if the plan would take away what another data path made, or a large part of the cache."""
    way_out = "--repair sets them aside as *.stale, and goes on."
    clashes = (item for item, finding in plan.findings() if finding.is_foreign)
    if first := next(clashes, None):
        more = f" (and {count:,} more)" if (count := sum(1 for _ in clashes)) else ""
        made_from = [entry.input for entry in journal if entry.key == first.key][-1]
        if made_from in ("", first.input_name):
            made_from = "another list or data path"
        raise UsageError(
            f"{layout.paths(first.key)[0]} was made from {made_from}, and {first.input_name or first.name} "
            f"would replace it{more}. Give each data set its own output. If they are one data set, {way_out}"
        )
    entries, hashes = journal.entries, hash_keys(plan.strays)
    is_cancelled = np.isin(hashes, entries.key_hashes) & ~entries.are_finished(hashes)
    is_own = is_cancelled | (entries.column("source", hashes) == np.uint64(plan.items.source_id))
    if foreign := [key for key, own in zip(plan.strays, is_own, strict=True) if not own]:
        pattern = ", such as '{first,second}/*.tar'" if plan.items.source.holds_shards else ""
        raise UsageError(
            f"{layout.root} holds {counted(len(foreign), 'output')} that this data path neither lists nor "
            f"made: {some(foreign[:NAMES_SHOWN], len(foreign))}. Give one --data-path that covers all"
            f"{pattern}, or use another output folder. Otherwise {way_out}"
        )
    gone = plan.strays
    if gone and (listed := plan.items.source.reachable):  # The output of a listed input is only replaced.
        input_of = _inputs_in(journal)
        gone = [key for key in gone if input_of[key] not in listed]
    lost, total = (
        int(entries.column("samples", keys).sum()) for keys in (hash_keys(gone), entries.key_hashes)
    )
    if lost > _MOST_STRAYS * total:
        raise UsageError(
            f"{lost:,} of the {total:,} samples in {layout.root} are no longer in the data set: "
            f"{some(gone[:NAMES_SHOWN], len(gone))}. If their inputs are only out of reach, "
            f"bring them back. Otherwise {way_out}"
        )


@dataclass(frozen=True)
class Audit:
    """Compares items with their entries. A file is read only if its stamp has changed, unless `deep`.

    `retry` is the recipe's `prepare`, if the samples that a shard lacks are to be tried again.
    """

    items: ItemList
    layout: Files
    journal: Journal
    deep: bool = False
    retry: Callable[[Item, bytes], Sample] | None = None

    def run(self, indices: np.ndarray, workers: int) -> tuple[np.ndarray, list[bytes]]:
        """Each item's state, and the packed findings."""
        size = int(np.clip(len(indices) // (8 * max(workers, 1)), 1, 1024))
        chunks = (indices[start : start + size] for start in range(0, len(indices), size))
        with Workers(self._examine_chunk, min(workers, len(indices)), "worker that checks the cache") as pool:
            results = [result for _, result in pool.map(chunks, ahead=4 * max(workers, 1))]
        return np.frombuffer(b"".join(states for states, _ in results), np.uint8), [
            each for _, each in results
        ]

    def _examine_chunk(self, indices: np.ndarray) -> tuple[bytes, bytes]:
        items = list(self.items.at(indices))
        entries = [self.journal.entries.get(item.key, item.input_name) for item in items]
        unfinished = (
            item for item, entry in zip(items, entries, strict=True) if not (entry and entry.output_digest)
        )
        in_the_way = {item.key for item in self.layout.with_outputs(unfinished)}
        findings = [
            self._examine_unfinished(item, entry) if item.key in in_the_way else self.examine(item, entry)
            for item, entry in zip(items, entries, strict=True)
        ]
        notable = [
            pair for pair in zip(indices.tolist(), findings, strict=True) if pair[1] not in (_DONE, _NEW)
        ]
        return bytes(finding.state for finding in findings), zlib.compress(pickle.dumps(notable), 1)

    def examine(self, item: Item, entry: Entry | None) -> Finding:
        if not (entry and entry.output_digest):
            return _NEW
        source, paths = self.items.source, self.layout.paths(item.key)
        is_own_path, is_same_input = entry.source == self.items.source_id, entry.input == item.input_name
        try:
            written = output_stamp(map(os.stat, paths))
            if (self.deep or written != entry.output_stamp) and output_digest(paths) != entry.output_digest:
                has_own_table = not self.layout.table_fault(item, entry.output_digest, deep=False)
                return Finding(State.DAMAGED, "the output differs from its checksum", may_lend=has_own_table)
            if written != entry.output_stamp:
                flush(paths)  # A copy must be on the disk before it is recorded.
        except (FileNotFoundError, NotADirectoryError):
            return Finding(State.MISSING, "the output is gone")
        except OSError as error:
            return Finding(State.DAMAGED, cause_of(error))
        # Another pattern may name the very same file. A list's relative name may mean another.
        is_same_file = is_same_input and (os.path.isabs(item.input_name) or is_url(item.input_name))
        changed = Finding(
            State.STALE, "the input has changed", not (is_own_path or is_same_file), may_lend=True
        )
        try:
            read, is_in_doubt = source.stamp(item), self.deep or not source.has_stamps
            if self.items.is_remote and is_own_path and source.has_stamps:  # Its version decides.
                if read != entry.input_stamp:
                    return changed
            elif (is_in_doubt or read != entry.input_stamp) and not source.has_digest(
                item, entry.input_digest
            ):
                return changed
            left_out = self._still_failing(item) if entry.left_out and self.retry else migrate.failures(entry)
        except (OSError, BadItem) as error:
            cause = f"the input cannot be read ({error.strerror if isinstance(error, OSError) else error})"
            # When a list's rows shift, the output is that of another input.
            return Finding(State.NO_INPUT, cause) if is_same_input else changed._replace(cause=cause)
        if len(left_out) != entry.left_out:
            return Finding(State.STALE, "a sample that it lacks may work now", may_lend=True)
        renewed = None
        if (read, written, left_out) != (
            entry.input_stamp,
            entry.output_stamp,
            entry.failures,
        ) or not is_own_path:
            renewed = entry._replace(input_stamp=read, output_stamp=written, failures=left_out)
            renewed = renewed._replace(source=self.items.source_id, input=item.input_name)
        table_fault = self.layout.table_fault(item, entry.output_digest, deep=self.deep)
        unlinked = not self.layout.is_linked(item.key)
        return Finding(
            State.DONE, entry=renewed, unlinked=unlinked, left_out=left_out, table_fault=table_fault
        )

    def out_of_reach(self, keys: list[str]) -> list[str]:
        """Those of these shards whose input is listed, but cannot be read to tell which shards it gives."""
        input_of = _inputs_in(self.journal)
        inputs = set(map(input_of.get, keys))
        examples = {item.input_name: item for item in self.items if item.input_name in inputs}
        entries = {name: self.journal.entries.get(item.key, name) for name, item in examples.items()}
        lost = {
            name for name in examples if self.examine(examples[name], entries[name]).state == State.NO_INPUT
        }
        return [key for key in keys if input_of.get(key) in lost]

    def _examine_unfinished(self, item: Item, entry: Entry | None) -> Finding:
        """An output is there, although the journal does not call the item finished."""
        if entry:
            return Finding(State.STALE, "it is out of date, or from before an --overwrite")
        if not os.path.isabs(item.key):
            return UNRECORDED
        # A key that is a whole path changes when the cache moves. Its checksums do not.
        source, paths = self.items.source, self.layout.paths(item.key)
        try:
            written, read = output_stamp(map(os.stat, paths)), source.stamp(item)
            made_from, holds = source.digest(item), output_digest(paths)
            flush(paths)
        except (OSError, BadItem):
            return UNRECORDED
        entry = Entry(item.key, made_from, read, holds, written, 1, 0, self.items.source_id, item.input_name)
        return (
            Finding(State.DONE, entry=entry) if self.journal.entries.holds(made_from, holds) else UNRECORDED
        )

    def _still_failing(self, item: Item) -> list[list[str]]:
        """Try again the samples that a shard lacks, as the cause may lie outside the input."""
        assert self.retry
        present, failures = {name for name, _ in self.layout.read(item)}, []
        for task in self.items.source.tasks(item):
            if task.is_whole_item:  # The shard cannot be read at all.
                raise BadItem(task.item.problem)
            is_lacking = task.item.problem or task.name not in present
            if is_lacking and isinstance(cause := task.prepared(self.retry), str):
                failures.append([task.item.name, cause])
        return failures
