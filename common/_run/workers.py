"""A function mapped over forked processes, in order and a bounded way ahead.

Each worker has a pipe of its own, so its death is an end of file here and ours is one there.
The standard pools share one pipe, and hang when a worker is killed in the middle of a result;
DataLoader needs more shared memory than a container has by default.
"""

import gc
import multiprocessing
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
from typing import Any, Generic, TypeVar

from .._ranks.signals import STOP_SIGNALS
from ..errors import RunError

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Context = TypeVar("Context")


class WorkerDied(RunError):
    pass


class Workers(Generic[Argument, Result]):
    """With a count of 0 the caller does the work. Where forking is unsafe (macOS), threads do."""

    def __init__(self, function: Callable[[Argument], Result], count: int) -> None:
        self._function = function
        self._count = count
        self._threads = ThreadPoolExecutor(max(count, 1))
        self._workers: list[tuple[BaseProcess, Connection]] = []
        self._idle: SimpleQueue[tuple[BaseProcess, Connection]] = SimpleQueue()

    def __enter__(self) -> "Workers[Argument, Result]":
        for _ in range(self._count if sys.platform == "linux" else 0):
            ours, theirs = multiprocessing.Pipe()
            inherited = [ours, *(pipe for _, pipe in self._workers)]
            process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(self._function, theirs, inherited), daemon=True
            )
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()  # our other threads are heartbeats, whose locks a worker never takes
            theirs.close()
            self._workers.append((process, ours))
            self._idle.put((process, ours))
        return self

    def __exit__(self, *_: object) -> None:
        for process, _pipe in self._workers:
            process.kill()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process, _pipe in self._workers:
            process.join(1)

    def map(self, jobs: Iterable[tuple[Context, Argument]]) -> Iterator[tuple[Context, Result]]:
        """Each argument comes with a context, which stays in this process and returns with the result."""
        if not self._count:
            yield from ((context, self._function(argument)) for context, argument in jobs)
            return
        call = self._call if self._workers else self._function
        ahead: deque[tuple[Context, Future[Result]]] = deque()
        for context, argument in jobs:
            ahead.append((context, self._threads.submit(call, argument)))
            if len(ahead) > 4 * self._count:
                yield _oldest(ahead)
        while ahead:
            yield _oldest(ahead)

    def _call(self, argument: Argument) -> Result:
        process, pipe = self._idle.get()
        try:
            pipe.send(argument)
            result, error = pipe.recv()
        except (EOFError, OSError):
            raise WorkerDied(argument) from None
        finally:
            self._idle.put((process, pipe))
        if error:
            raise RuntimeError(f"A worker failed:\n{error}")
        return result


def _oldest(ahead: deque[tuple[Context, Future[Result]]]) -> tuple[Context, Result]:
    context, future = ahead.popleft()
    return context, future.result()


def _serve(function: Callable[[Any], Any], pipe: Connection, inherited: list[Connection]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # the rank decides when to stop
    gc.freeze()  # a collection would touch, and so copy, every object of the parent
    for other in inherited:
        other.close()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool did not survive the fork
    try:
        while True:
            argument = pipe.recv()
            try:
                answer = function(argument), ""
            except Exception:
                answer = None, traceback.format_exc()
            pipe.send(answer)
    except (EOFError, OSError):
        return
