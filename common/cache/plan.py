"""Comparing each item with its entry in the record: is its output there, whole and current?"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .. import atomic
from ..errors import BadItem, cause_of
from ..hashes import output_digest, output_stamp
from ..items import Item
from ..workers import Workers
from . import Cache
from .journal import Entry


class State(IntEnum):
    DONE = 0
    MISSING = 1
    STALE = 2
    DAMAGED = 3
    NO_INPUT = 4  # the output may be good, but its input cannot be read


class Finding(NamedTuple):
    state: State
    cause: str = ""
    entry: Entry | None = None  # a new one to record: the item is done, under other stamps
    unlinked: bool = False  # whole, but readers cannot find it
    left_out: Sequence[Sequence[str]] = ()  # the name and cause of each sample that a finished output lacks
    table_fault: str = ""  # of a whole shard's sample table: "missing" or "damaged"


_DONE = Finding(State.DONE)
_NEW = Finding(State.MISSING, "no output is recorded")
INPUT_CHANGED = Finding(State.STALE, "the input has changed")


class Audit:
    """Examines the items at `indices` in worker processes, and yields those that are not just done or new.

    `states` then holds a State for each index.
    """

    def __init__(self, cache: Cache, indices: np.ndarray, *, deep: bool = False) -> None:
        self._cache, self._indices, self._deep = cache, indices, deep
        self.states = np.full(len(indices), State.MISSING, dtype=np.uint8)

    def __iter__(self) -> Iterator[tuple[Item, Finding]]:
        cache, count = self._cache, len(self._indices)
        if not cache.entries.lines:
            return
        workers = cache.audit_workers
        size = int(np.clip(count // (8 * max(workers, 1)), 1, 1024))
        chunks = (slice(start, start + size) for start in range(0, count, size))
        with Workers(self._examine_chunk, min(workers, count), "worker that checks the cache") as pool:
            for chunk, (states, notable) in pool.map(chunks, ahead=4 * max(workers, 1)):
                self.states[chunk] = np.frombuffer(states, np.uint8)
                yield from notable

    def where(self, *states: State) -> np.ndarray:
        """Run the audit, and give the indices of the items in these states."""
        deque(self, maxlen=0)
        return self._indices[np.isin(self.states, states)]

    def _examine_chunk(self, chunk: slice) -> tuple[bytes, list[tuple[Item, Finding]]]:
        items = self._cache.data.items.at(self._indices[chunk])
        findings = [(item, examine(self._cache, item, self._deep)) for item in items]
        notable = [pair for pair in findings if pair[1] is not _DONE and pair[1] is not _NEW]
        return bytes(finding.state for _, finding in findings), notable


def examine(cache: Cache, item: Item, deep: bool = False) -> Finding:
    """An input or output is read only if its stamp has changed, unless `deep`.

    A file on a server is not fetched for that: its stamp decides, unless another location made the output.
    """
    data, entry = cache.data, None if item.problem else cache.entries.get(item.key)
    if entry is None:
        return _find_moved(cache, item) if os.path.isabs(item.key) and not item.problem else _NEW
    paths = cache.store.paths(item.key)
    try:
        written = output_stamp(map(os.stat, paths))
        if not entry.output_digest:
            return Finding(State.STALE, "it is out of date, or from before an --overwrite")
        if (deep or written != entry.output_stamp) and output_digest(paths) != entry.output_digest:
            return Finding(State.DAMAGED, "the output differs from its checksum")
        if written != entry.output_stamp and not cache.options.reads_only:
            atomic.flush(paths)  # a copy must be on the disk before it is recorded
    except (FileNotFoundError, NotADirectoryError):
        return Finding(State.MISSING, "the output is gone")
    except OSError as error:
        return Finding(State.DAMAGED, cause_of(error))
    try:
        read = data.inputs.stamp(item)
        if data.is_remote and entry.source == data.id and read != entry.input_stamp:
            return INPUT_CHANGED
        rereads = deep and not data.is_remote
        if (rereads or read != entry.input_stamp) and data.inputs.digest(item) != entry.input_digest:
            if getattr(data.inputs, "is_unmounted", lambda _: False)(item):
                raise BadItem("the folders of its images are empty or not there, as on an unmounted disk")
            return INPUT_CHANGED
        failures = entry.failures
        if entry.left_out and (rereads or (deep and cache.options.repair) or not failures):
            failures = _still_failing(cache, item)
            if len(failures) != entry.left_out:
                return Finding(State.STALE, "a sample that it lacks may work now")
    except (OSError, BadItem) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        return Finding(State.NO_INPUT, f"the input cannot be read ({cause})")
    unlinked = not cache.store.is_linked(item.key)
    table_fault = cache.store.table_fault(item, entry.output_digest, deep=deep)
    done = Finding(State.DONE, "", None, unlinked, failures, table_fault)
    recorded = entry.input_stamp, entry.output_stamp, entry.source, entry.failures
    if (read, written, data.id, failures) == recorded:
        return done if unlinked or failures or table_fault else _DONE
    entry = entry._replace(
        input_stamp=read, output_stamp=written, source=data.id, input=data.input_name(item), failures=failures
    )
    return done._replace(entry=entry)


def _still_failing(cache: Cache, item: Item) -> list[list[str]]:
    """Try again the samples that an output lacks, as the cause may lie outside the input."""
    present, failures = {name for name, _ in cache.store.read(item)}, []
    for task in cache.data.inputs.tasks(item):
        if task.is_whole_item:  # it cannot be read at all
            raise BadItem(task.item.problem)
        is_lacking = task.item.problem or task.name not in present
        if is_lacking and isinstance(cause := task.prepared(cache.recipe.prepare), str):
            failures.append([task.item.name, cause])
    return failures


def _find_moved(cache: Cache, item: Item) -> Finding:
    """A key that is a whole path changes when the cache moves. Its checksums do not."""
    data, paths = cache.data, cache.store.paths(item.key)
    try:
        written, read = output_stamp(map(os.stat, paths)), data.inputs.stamp(item)
        made_from, holds = data.inputs.digest(item), output_digest(paths)
        atomic.flush(() if cache.options.reads_only else paths)
    except (OSError, BadItem):
        return _NEW
    entry = Entry(item.key, made_from, read, holds, written, 1, 0, data.id, data.input_name(item))
    return Finding(State.DONE, entry=entry) if cache.entries.holds(made_from, holds) else _NEW
