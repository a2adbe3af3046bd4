"""SIGTERM, SIGUSR1 and Ctrl-C become one exception, and the process is gone within ten seconds."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LAST_RESORT_SECONDS = 8.5


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number


@dataclass
class _State:
    number: int = 0
    since: float = 0.0


_state = _State()
_this_thread = threading.local()  # handlers run in the main thread, and see only its shield


def _on_signal(number: int, _frame: object) -> None:
    if _state.number:  # a launcher and the terminal often both send one
        return
    _state.number, _state.since = number, time.monotonic()
    last_resort = threading.Timer(_LAST_RESORT_SECONDS, os._exit, [128 + number])
    last_resort.daemon = True
    last_resort.start()
    if not getattr(_this_thread, "shielded", False):
        raise Stopped(number)


@contextmanager
def handled() -> Iterator[None]:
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
        if not _state.number:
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
    if _state.number:
        raise Stopped(_state.number)


def seconds_since_signal() -> float:
    return time.monotonic() - _state.since if _state.number else 0.0
