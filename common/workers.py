"""Forked worker processes, and the shared memory in which arrays pass between them and their rank.

Each worker has a pipe of its own, so its death is an end of file here. The standard pools share one
pipe, and hang when a worker is killed in the middle of a result.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import multiprocessing
import os
import pickle
import platform
import signal
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .distributed.signals import STOP_SIGNALS
from .errors import RunError, UsageError

Self = TypeVar("Self", bound="Workers")

_Pipes = SimpleQueue[Connection | None]  # None stands for a thread.

_KEPT_BYTES = 256 << 20  # of freed memory, by a worker
_ALIGNMENT_ROOM = 1 << 20
_WORTH_A_SLOT = 4096
_PR_SET_PDEATHSIG = 1


class Blob(bytearray):
    """Bytes that cross in a slot as an array does. They are copied out on arrival, so they stay valid."""

    def __reduce_ex__(self, _protocol: object) -> tuple:
        return Blob, (pickle.PickleBuffer(self),)


class Parcel(NamedTuple):
    """A value whose large arrays lie in a slot."""

    pickled: bytes
    spans: list[tuple[int, int]]


class Slot:
    """Memory shared with the workers that are forked later. It is anonymous, so /dev/shm may be small."""

    def __init__(self, size: int) -> None:
        self._bytes = np.frombuffer(mmap.mmap(-1, size + _ALIGNMENT_ROOM), np.uint8)

    def pack(self, value: Any) -> Parcel:
        """Replace the slot's content. Arrays that are small, or do not fit, stay in the pickle."""
        spans: list[tuple[int, int]] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            start = -(-spans[-1][1] // 64) * 64 if spans else 0
            if not _WORTH_A_SLOT <= len(raw) <= len(self._bytes) - start:
                return True
            spans.append((start, start + len(raw)))
            self._bytes[start : start + len(raw)] = np.frombuffer(raw, np.uint8)  # copies without the GIL
            return False

        return Parcel(pickle.dumps(value, protocol=5, buffer_callback=stays_in_pickle), spans)

    def unpack(self, parcel: Parcel) -> Any:
        """The value. Its arrays are valid until the next `pack`."""
        return pickle.loads(parcel.pickled, buffers=[self._bytes[start:end] for start, end in parcel.spans])


class WorkerDied(RunError):
    """`argument` is that of the call which got no answer."""

    def __init__(self, workers: Workers, argument: Any) -> None:
        super().__init__(
            f"A {workers.role} died, perhaps for lack of memory. Run again, with fewer --num-workers if it "
            "recurs: finished items are kept."
        )
        self.workers, self.argument = workers, argument


class Workers:
    """Runs one function in `count` processes. Threads do it if that is 0, or forking is unsafe (macOS)."""

    def __init__(self, function: Callable[[Any], Any], count: int, role: str = "worker") -> None:
        self._function, self._count, self.role = function, count, role
        self.threads = ThreadPoolExecutor(max(count, 1))  # each waits for one process
        self._processes: list[BaseProcess] = []
        self._idle: _Pipes = SimpleQueue()

    def __enter__(self: Self) -> Self:
        # A worker's collection would copy every object of the parent, and could hang in PyAV's garbage.
        gc.freeze()
        for _ in range(self._count if sys.platform == "linux" else 0):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(self._function, theirs, os.getpid()), daemon=True
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                process.start()  # our other threads are heartbeats, whose locks a worker never takes
            theirs.close()
            self._processes.append(process)
            self._idle.put(ours)
        gc.unfreeze()
        for _ in range(0 if self._processes else max(self._count, 1)):
            self._idle.put(None)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.join(1)

    def call(self, argument: Any, source: _Pipes | None = None, target: _Pipes | None = None) -> Any:
        """The function's result, from the next idle worker. The other arguments are for `map`."""
        pipe = (source or self._idle).get()
        try:
            return self._function(argument) if pipe is None else self._ask(pipe, argument)
        finally:
            (target or self._idle).put(pipe)

    def _ask(self, pipe: Connection, argument: Any) -> Any:
        try:
            pipe.send(argument)
            result, error = pipe.recv()
        except (EOFError, OSError):
            raise WorkerDied(self, argument) from None
        if error:
            raise error
        return result

    def map(
        self,
        arguments: Iterable[Any],
        ahead: int,
        series_of: Callable[[Any], tuple[int, bool]] = lambda _: (0, False),
    ) -> Iterator[tuple[Any, Any]]:
        """Each argument with its result, in order.

        An argument is taken only once the result of the one `ahead` places before it has been used.
        `series_of` numbers an argument's series, and says whether its worker must wait for the next of that
        series. Several series at once need more workers than there are series.
        """
        running: deque[tuple[Any, Future[Any]]] = deque()
        waiting: dict[int, _Pipes | None] = {}
        for argument in arguments:
            series, is_continued = series_of(argument)
            source, waiting[series] = waiting.get(series), SimpleQueue() if is_continued else None
            running.append((argument, self.threads.submit(self.call, argument, source, waiting[series])))
            if len(running) >= ahead:
                oldest, future = running.popleft()
                yield oldest, future.result()
        for argument, future in running:
            yield argument, future.result()


def _serve(function: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # no writer outlives a killed rank
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # the rank decides when to stop
    reuse_freed_memory(_KEPT_BYTES)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool did not survive the fork
    while os.getppid() == parent:
        argument = pipe.recv()
        try:
            pipe.send((function(argument), None))
        except (OSError, UsageError) as error:
            pipe.send((None, error))
        except Exception:
            pipe.send((None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))


def reuse_freed_memory(max_bytes: int) -> None:
    """By default glibc returns each large block to the kernel, so the next one page-faults all over again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, max_bytes)
