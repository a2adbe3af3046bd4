"""The fifth stage: features go to writer processes, and finished items are recorded every few seconds."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .. import atomic
from ..cache import Cache
from ..cache.journal import Entry
from ..distributed import signals
from ..errors import BadItem, cause_of
from ..hashes import Identity
from ..items import FilePart, InputLost, Item, Task
from ..layouts import Sink
from ..workers import Parcel, Slot, Workers
from .encode import Feature, Result
from .job import Job

CHUNK_BYTES, _CHUNK_TASKS = 32 << 20, 64  # in one call to a writer
_MOST_BYTES = 1 << 30  # waiting for a writer
_MOST_TASKS = 4096
_SEALING_THREADS = 8  # They wait in fsync, which a file system can serve for many at once.
_COMMIT_SECONDS = 2.0
_SEAL_SECONDS = 4.0  # after a signal


class Writers:
    """A rank's writers. With no `processes` to fork, a thread writes."""

    def __init__(self, job: Job, processes: int) -> None:
        self._cache, self._counters, self._failures = job.cache, job.counters, job.failures
        self._uncounted = {item.key for item in job.recipe.extras if job.items.source.holds_shards}
        # A call ends with the feature that passes the limit. The recipe's estimate may be far too high.
        slot_bytes = CHUNK_BYTES + min(2 * job.recipe.feature_bytes, 2 << 30)
        # For each writer, the keys of the outputs that it has begun and not finished.
        self._begun: dict[Writer, set[str]] = {
            Writer(job.cache, slot_bytes, fork=processes > 0): set() for _ in range(max(processes, 1))
        }
        self._finished: list[Entry] = []
        self._bytes = self._tasks = 0  # waiting for a writer
        self._error: Exception | None = None
        self._changed, self._closing = threading.Condition(), threading.Event()
        self._recorder = threading.Thread(target=self._record, daemon=True)
        self._running = ExitStack()

    def __enter__(self) -> Writers:
        for writer in self._begun:
            self._running.enter_context(writer)
        self._recorder.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Whatever ends the run, what has been encoded is written and recorded."""
        with signals.shielded():
            self.drain()
            self._running.close()
            self._closing.set()
            self._recorder.join()
            paths = (
                self._cache.layout.paths(key) for keys in self._begun.values() for key in list(keys) if key
            )
            atomic.sweep({os.path.dirname(path) for group in paths for path in group}, [atomic.TOKEN])
        if self._error and kind is None:
            raise self._error

    def drain(self) -> None:
        with self._changed:
            while self._tasks and not self._error and signals.seconds_since_signal() < _SEAL_SECONDS:
                self._changed.wait(0.1)

    def write(self, results: Iterable[Result]) -> None:
        """Waits while too much is queued. All of an output's samples go to one writer."""
        chunks: dict[str, list[Result]] = defaultdict(list)
        sizes: dict[str, int] = defaultdict(int)
        for task, feature in results:
            group = "" if task.last_of and not task.position else task.output  # "": an output of one sample
            chunks[group].append((task, feature))
            if isinstance(feature, str):
                self._failures.add(task.item, feature)
            else:
                sizes[group] += feature.size + task.member_bytes
            if len(chunks[group]) >= _CHUNK_TASKS or sizes[group] >= CHUNK_BYTES:
                self._submit(group, chunks.pop(group), sizes.pop(group))
        for group, chunk in chunks.items():
            self._submit(group, chunk, sizes[group])

    def _submit(self, group: str, chunk: list[Result], size: int) -> None:
        """To the writer that has begun this output, or else to the one with the fewest."""
        with self._changed:
            while not self._error and (self._bytes > _MOST_BYTES or self._tasks >= _MOST_TASKS):
                self._changed.wait(0.2)
            if self._error:
                raise self._error
            writer, keys = min(self._begun.items(), key=lambda pair: (group not in pair[1], len(pair[1])))
            with signals.shielded():
                keys.update(task.output for task, _ in chunk)
                writer.threads.submit(self._send, writer, chunk, size)
                self._tasks += len(chunk)
                self._bytes += size

    def _send(self, writer: Writer, chunk: list[Result], size: int) -> None:
        try:
            outcomes = writer.call(writer.slot.pack(chunk))
            with self._changed:
                for outcome in outcomes:
                    self._take(outcome, self._begun[writer])
        except Exception as error:
            self._error = self._error or error
        with self._changed:
            self._tasks -= len(chunk)
            self._bytes -= size
            self._changed.notify_all()

    def _take(self, outcome: Outcome, begun: set[str]) -> None:
        if outcome.error:
            self._error = self._error or outcome.error
            return
        begun.discard(outcome.key)
        for item, cause in outcome.failures:
            self._failures.add(item, cause)
        if outcome.entry is None:
            self._counters.failed_items += 1
            self._finished.append(Entry(outcome.key, left_out=1))
            return
        self._finished.append(outcome.entry)
        if outcome.key not in self._uncounted:
            self._counters.done += 1
            self._counters.samples += outcome.entry.samples
            self._counters.bytes += outcome.size
            self._counters.reused += outcome.reused

    def _record(self) -> None:
        closing = False
        try:
            while not closing:
                closing = self._closing.wait(_COMMIT_SECONDS)
                with self._changed:
                    entries, self._finished = self._finished, []
                self._cache.commit(entries)
        except Exception as error:
            self._error = self._error or error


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
    """One writer process, in which the private methods run. It fills each output's sink, and seals it."""

    def __init__(self, cache: Cache, slot_bytes: int, fork: bool) -> None:
        super().__init__(self._write, int(fork), "writer process")
        self.slot, self._cache = Slot(slot_bytes), cache
        self._may_have_old_copies = cache.journal.size() > 0  # A new cache need not look for them.
        self._outputs: dict[str, _Output] = {}
        self._sealers = ThreadPoolExecutor(_SEALING_THREADS)  # Its threads start after the fork.

    def _write(self, parcel: Parcel) -> list[Outcome]:
        """A recipe's `save` runs in one thread, and only the waiting for the disk in several."""
        full = []
        for task, feature in self.slot.unpack(parcel):
            for part in task.kept.values():
                if isinstance(part, FilePart) and part.is_spilled:  # It goes whether it is stored or not.
                    weakref.finalize(part, Path(part.path).unlink, missing_ok=True)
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
