"""Stopping on SIGTERM, SIGUSR1 or Ctrl-C: each raises Stopped, and the process exits within ten seconds."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_FORCED_EXIT_SECONDS = 8.5


class Stopped(BaseException):
    """A stop signal arrived. `status` is the exit status for it."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number


_received = SimpleNamespace(number=0, at=0.0)  # the first stop signal, if `number` is not 0
_this_thread = threading.local()  # handlers run in the main thread, and see only its shield


def _on_signal(number: int, _frame: object) -> None:
    if _received.number:  # a launcher and the terminal often both send one
        return
    _received.number, _received.at = number, time.monotonic()
    forced_exit = threading.Timer(_FORCED_EXIT_SECONDS, os._exit, [128 + number])
    forced_exit.daemon = True
    forced_exit.start()
    if not getattr(_this_thread, "shielded", False):
        raise Stopped(number)


@contextmanager
def handled() -> Iterator[None]:
    """Raise Stopped for a stop signal within the block. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, _on_signal) for number in STOP_SIGNALS}
    try:
        yield
    except Exception:
        check()  # a library that is interrupted may raise an error of its own instead
        raise
    finally:
        if not _received.number:
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def shielded() -> Iterator[None]:
    """Let a block finish before a signal takes effect."""
    before, _this_thread.shielded = getattr(_this_thread, "shielded", False), True
    try:
        yield
    finally:
        _this_thread.shielded = before


def check() -> None:
    """Raise for a signal that was shielded, or swallowed by other code."""
    if _received.number:
        raise Stopped(_received.number)


def seconds_since_signal() -> float:
    """0 if there has been none."""
    return time.monotonic() - _received.at if _received.number else 0.0
