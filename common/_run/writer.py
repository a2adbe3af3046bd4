"""The loop's output side: threads write features, and finished items are recorded every few seconds."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .._ranks import signals
from .._record.journal import Entry
from ..errors import RunError, cause_of
from ..items import Tensors
from ..layouts import Files, _Task
from .tally import Tally

_THREADS = 32  # they may wait in fsync, which a file system can serve for many at once
_MOST_BYTES = 1 << 30
_MOST_TASKS = 4096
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


class Writer:
    """`commit` records entries; `report` notes a failed task with its cause."""

    def __init__(
        self,
        layout: Files,
        tally: Tally,
        commit: Callable[[list[Entry]], None],
        report: Callable[[_Task, str], None],
    ) -> None:
        self._layout, self._tally, self._commit, self._report = layout, tally, commit, report
        self._threads = ThreadPoolExecutor(_THREADS)
        self._recorder = threading.Thread(target=self._record, daemon=True)
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._tasks = self._bytes = 0
        self._finished: list[Entry] = []
        self._error: Exception | None = None

    def __enter__(self) -> Writer:
        self._recorder.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Whatever ends the run, what has been encoded is written and recorded."""
        with signals.shielded():
            self.drain()
            self._threads.shutdown(cancel_futures=True)
            self._closing.set()
            self._recorder.join()
            self._layout._close()
        if kind is None:
            self._raise_error()

    def drain(self) -> None:
        with self._changed:
            while self._tasks and not self._error and signals.seconds_since_signal() < _SEAL_SECONDS:
                self._changed.wait(0.1)

    def write(self, task: _Task, feature: Tensors) -> None:
        """Waits while too much is queued."""
        self._submit(task, feature, task.held + sum(tensor.nbytes for tensor in feature.values()))

    def fail(self, task: _Task, cause: str) -> None:
        self._submit(task, cause, 0)

    def _submit(self, task: _Task, outcome: Tensors | str, size: int) -> None:
        with self._changed:
            while not self._error and (self._bytes > _MOST_BYTES or self._tasks >= _MOST_TASKS):
                self._changed.wait(0.2)
            self._raise_error()
            with signals.shielded():
                self._threads.submit(self._store, task, outcome, size)
                self._tasks += 1
                self._bytes += size

    def _store(self, task: _Task, outcome: Tensors | str, size: int) -> None:
        entry, written = None, 0
        try:
            entry, written = self._write_or_omit(task, outcome)
        except Exception as error:
            self._error = self._error or error
        with self._changed:
            self._tasks -= 1
            self._bytes -= size
            self._tally.bytes += written
            if entry:
                self._finished.append(entry)
                self._tally.done += 1
                self._tally.samples += entry.samples
            self._changed.notify_all()

    def _write_or_omit(self, task: _Task, outcome: Tensors | str) -> tuple[Entry | None, int]:
        if not isinstance(outcome, str):
            try:
                return self._layout._write(task, outcome)
            except OSError as error:
                if error.errno not in (errno.ENAMETOOLONG, errno.EILSEQ):  # the item's fault, not the disk's
                    raise
                outcome = f"its output cannot be named ({error.strerror})"
        self._report(task, outcome)
        return self._layout._omit(task)

    def _record(self) -> None:
        closing = False
        try:
            while not closing:
                closing = self._closing.wait(_COMMIT_SECONDS)
                with self._changed:
                    entries, self._finished = self._finished, []
                self._layout._flusher.flush()  # after taking the entries, so that it covers them all
                self._commit(entries)
        except Exception as error:
            self._error = self._error or error

    def _raise_error(self) -> None:
        if isinstance(self._error, OSError):
            raise write_error(self._error) from None
        if self._error:
            raise self._error
