"""One writer process: it adds each feature to its output's sink, and seals the sinks that are full."""

import errno
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cache import Cache
from ..cache.journal import Entry
from ..errors import BadItem, cause_of
from ..hashes import Identity
from ..items import InputLost, Item, Task
from ..layouts import Sink
from ..workers import Parcel, Slot, Workers
from .encode import Feature

_THREADS = 8  # they wait in fsync, which a file system can serve for many at once


class Outcome(NamedTuple):
    """How an item has ended. It has failed if it has no entry."""

    key: str
    failures: Sequence[tuple[Item, str]]  # those that arose in the writer
    entry: Entry | None = None
    size: int = 0  # the bytes written
    error: OSError | None = None  # of the output's disk: it stops the run
    reused: int = 0  # samples that needed no encoding


@dataclass
class _Output:
    """An output whose tasks are arriving, in any order."""

    sink: Sink
    arrived: int = 0
    reused: int = 0
    last: Task | None = None
    left_out: list[list[str]] = field(default_factory=list)  # the name and cause of each failed sample
    failures: list[tuple[Item, str]] = field(default_factory=list)  # those that the rank has not seen
    lost: str = ""  # the cause, if the input could not be read again

    def failed(self, item: Item, *causes: str) -> Outcome:
        self.sink.discard()
        return Outcome(item.key, self.failures + [(item, cause) for cause in causes])


class Writer(Workers):
    """Its private methods run in the process."""

    def __init__(self, cache: Cache, slot_bytes: int, fork: bool) -> None:
        super().__init__(self._write, int(fork), "writer process")
        self.slot, self._cache = Slot(slot_bytes), cache
        self._may_have_old_copies = cache.journal.size() > 0  # A new cache need not look for them.
        self._outputs: dict[str, _Output] = {}
        self._sealers = ThreadPoolExecutor(_THREADS)  # it starts no thread until it is used, after the fork

    def _write(self, parcel: Parcel) -> list[Outcome]:
        """A recipe's `save` runs in one thread, and only the waiting for the disk in several."""
        full = []
        for task, feature in self.slot.unpack(parcel):
            output = self._outputs.pop(task.output, None) or _Output(self._cache.layout.sink(task))
            self._add(output, task, feature)
            if output.last and output.arrived > output.last.position:
                full.append((output, output.last))
            else:
                self._outputs[task.output] = output
        # After the loop: sealing beside `save` makes the threads compete for the GIL, and slows both.
        ending = [self._end(output, last) for output, last in full]
        return [each if isinstance(each, Outcome) else each.result() for each in ending]

    def _add(self, output: _Output, task: Task, feature: Feature | str) -> None:
        if not isinstance(feature, str) and not output.lost:
            output.reused += bool(task.reused)
            try:
                output.sink.add(task, feature.tensors())
            except InputLost as error:
                output.lost = str(error)
            except BadItem as error:
                feature = str(error)
                output.failures.append((task.item, feature))
        if isinstance(feature, str):
            output.left_out.append([task.item.name, feature])
            try:
                output.sink.skip(task)  # which writes the samples that waited for this one
            except InputLost as error:
                output.lost = str(error)
        output.arrived += 1
        output.last = task if task.last_of else output.last

    def _end(self, output: _Output, last: Task) -> Outcome | Future[Outcome]:
        item = last.last_of or last.item
        if len(output.left_out) == output.arrived or (last.is_whole_item and last.item.problem):
            return output.failed(item)  # the causes have been reported
        if output.lost:
            return output.failed(item, output.lost.removeprefix(f"{item.path}: "))
        try:
            read = self._cache.items.source.identity(item, last.identity)
        except (BadItem, OSError) as error:  # of the input: it fails the item, and not the run
            return output.failed(item, cause_of(error).removeprefix(f"{item.path}: "))
        return self._sealers.submit(self._seal, output, item, read)

    def _seal(self, output: _Output, item: Item, read: Identity) -> Outcome:
        cache, left_out = self._cache, output.left_out
        try:
            written = output.sink.seal()
            if self._may_have_old_copies:
                output.sink.remove_old_copy()
        except OSError as error:
            if error.errno in (errno.ENAMETOOLONG, errno.EILSEQ):  # the item's fault, not the disk's
                return output.failed(item, f"its output cannot be named ({error.strerror})")
            return Outcome(item.key, [], error=error)
        counts = output.arrived - len(left_out), len(left_out)
        origin = cache.items.source_id, item.input_name
        entry = Entry(item.key, *read, written.digest, written.stamp, *counts, *origin, left_out)
        return Outcome(item.key, output.failures, entry, written.size, reused=output.reused)
