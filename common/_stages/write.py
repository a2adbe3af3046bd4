"""The last stage: features go to writer processes, and what those finish is recorded every few seconds.

A shard's writer also unpacks its input, so the first stage asks here for a shard's samples.
"""

from __future__ import annotations

import errno
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import cycle

from .._disk import files
from .._ranks import signals
from .._record.journal import Entry
from .._stores.files import FileStore
from .._workers import Parcel, Slot, WorkerDied, Workers
from ..errors import RunError, cause_of
from ..items import Item
from .task import Feature, Task
from .writer_process import Outcome, WriterProcess

Row = tuple[Task, "Feature | str"]  # a task with its feature, or with the cause of its failure

_MOST_BYTES = 1 << 30  # waiting for a writer
_MOST_TASKS = 4096
CHUNK_BYTES, _CHUNK_TASKS = 32 << 20, 64  # in one call to a writer
_COMMIT_SECONDS = 2.0
_SEAL_SECONDS = 4.0  # after a signal
_ADVICE = {
    errno.ENOSPC: "The disk is full. Free some space",
    errno.EDQUOT: "The disk quota is used up. Free some space",
    errno.EROFS: "The disk is read-only. Make it writable or choose another output",
    errno.EACCES: "Make it writable or choose another output",
}


def write_error(error: OSError) -> RunError:
    advice = _ADVICE.get(error.errno or 0, "Mend that")
    return RunError(f"Cannot write {cause_of(error)}. {advice}, then run again: finished items are kept.")


class _Writer(Workers):
    """One process, which takes its calls in turn."""

    def __init__(self, process: WriterProcess, fork: bool) -> None:
        super().__init__(process, int(fork))
        self.slot: Slot = process.slot
        self.tasks = 0  # that it has yet to answer for


class Writers:
    """A rank's writers. With no `processes` to fork, a thread writes.

    `count` is told of each finished item, `commit` records entries, and `report` is told of each failed task.
    """

    def __init__(
        self,
        store: FileStore,
        make_process: Callable[[], WriterProcess],
        processes: int,
        count: Callable[[Outcome], None],
        commit: Callable[[list[Entry]], None],
        report: Callable[[Task, str], None],
    ) -> None:
        self._store, self._count, self._commit, self._report = store, count, commit, report
        self._writers = [_Writer(make_process(), fork=processes > 0) for _ in range(max(processes, 1))]
        self._writer_of_shard: dict[str, _Writer] = {}
        self._unfinished: set[str] = set()  # keys that may have a temporary file
        self._finished: list[Entry] = []
        self._bytes = 0
        self._error: Exception | None = None
        self._changed, self._closing = threading.Condition(), threading.Event()
        self._recorder = threading.Thread(target=self._record, daemon=True)
        self._running = ExitStack()

    def __enter__(self) -> Writers:
        for writer in self._writers:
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
            folders = {
                os.path.dirname(path) for key in list(self._unfinished) for path in self._store.paths(key)
            }
            files.sweep(folders, [files.TOKEN])
        if kind is None:
            self._raise_error()

    def drain(self) -> None:
        with self._changed:
            while self._tasks and not self._error and signals.seconds_since_signal() < _SEAL_SECONDS:
                self._changed.wait(0.1)

    def opening_ahead(self, items: Iterable[Item], is_shard: Callable[[Item], bool]) -> Iterator[Item]:
        """Pass the items on. Each shard goes to the next writer, which opens it while the last is read."""
        writers = cycle(self._writers)
        previous: list[Item] = []
        for item in items:
            if is_shard(item):
                writer = self._writer_of_shard[item.key] = next(writers)
                self._unfinished.add(item.key)
                writer.threads.submit(self._open_shard, writer, item)
            yield from previous
            previous = [item]
        yield from previous

    def read_shard(self, shard: Item, count: int, slot: int) -> tuple[list[Task], Parcel | None, bool]:
        """See `ReadShard`."""
        writer = self._writer_of_shard[shard.key]
        try:
            answer = writer.threads.submit(writer.call, ("read", shard.key, count, slot)).result()
        except WorkerDied as error:
            raise _explained(error) from None
        if isinstance(answer, Outcome):
            self._take([answer])
            return [], None, False
        return answer

    def write(self, rows: Iterable[Row]) -> None:
        """Waits while too much is queued."""
        chunks: dict[str, list[Row]] = defaultdict(list)
        sizes: dict[str, int] = defaultdict(int)
        for task, feature in rows:
            if isinstance(feature, str):
                self._report(task, feature)
                if not task.shard:
                    continue
            chunks[task.shard].append((task, feature))
            sizes[task.shard] += 0 if isinstance(feature, str) else feature.size
            if len(chunks[task.shard]) >= _CHUNK_TASKS or sizes[task.shard] >= CHUNK_BYTES:
                self._submit(chunks.pop(task.shard), sizes.pop(task.shard))
        for shard, chunk in chunks.items():
            self._submit(chunk, sizes[shard])

    @property
    def _tasks(self) -> int:
        return sum(writer.tasks for writer in self._writers)

    def _submit(self, rows: list[Row], size: int) -> None:
        with self._changed:
            while not self._error and (self._bytes > _MOST_BYTES or self._tasks >= _MOST_TASKS):
                self._changed.wait(0.2)
            self._raise_error()
            shard = rows[0][0].shard
            writer = (
                self._writer_of_shard[shard] if shard else min(self._writers, key=lambda each: each.tasks)
            )
            with signals.shielded():
                self._unfinished.update(() if shard else (task.item.key for task, _ in rows))
                writer.threads.submit(self._send, writer, rows, size)
                writer.tasks += len(rows)
                self._bytes += size

    def _open_shard(self, writer: _Writer, shard: Item) -> None:
        try:
            self._take([failure] if (failure := writer.call(("open", shard))) else [])
        except Exception as error:
            self._error = self._error or error

    def _send(self, writer: _Writer, rows: list[Row], size: int) -> None:
        try:
            self._take(writer.call(("write", writer.slot.pack(rows))))
        except Exception as error:
            self._error = self._error or error
        with self._changed:
            writer.tasks -= len(rows)
            self._bytes -= size
            self._changed.notify_all()

    def _take(self, outcomes: list[Outcome]) -> None:
        with self._changed:
            for outcome in outcomes:
                if outcome.error:
                    self._error = self._error or outcome.error
                    continue
                self._unfinished.discard(outcome.key)
                if outcome.failure:
                    self._report(Task(outcome.failure[0]), outcome.failure[1])
                elif outcome.entry:
                    self._finished.append(outcome.entry)
                    self._count(outcome)

    def _record(self) -> None:
        closing = False
        try:
            while not closing:
                closing = self._closing.wait(_COMMIT_SECONDS)
                with self._changed:
                    entries, self._finished = self._finished, []
                self._commit(entries)
        except Exception as error:
            self._error = self._error or error

    def _raise_error(self) -> None:
        if self._error:
            raise _explained(self._error) from None


def _explained(error: Exception) -> Exception:
    if isinstance(error, WorkerDied):
        return RunError(
            "A writer process died, perhaps for lack of memory. Run again: finished items are kept."
        )
    return write_error(error) if isinstance(error, OSError) else error
