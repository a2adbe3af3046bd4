"""Getting outputs onto the disk before they are recorded.

An fsync costs a small file several times its write, enough to hold a GPU back. So small files share one
syncfs where that is as safe and stays brief. Any other file gets its own fsync.
"""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

_SMALL_BYTES = 256 << 10
_MOST_DIRTY_BYTES = 512 << 20  # syncfs waits for other programs' data too, and no signal cuts it short
_LOCAL_TYPES = {"ext4", "xfs"}  # elsewhere it need not reach the server's disk
_FIRST_LINUX = (5, 8)  # before that, it hides write errors
_PROC = Path("/proc")


class Flusher:
    """Ask `defers` of each new file, fsync it if not, and else `add` it once it has its name."""

    def __init__(self) -> None:
        self._devices = _local_devices()
        self._is_quiet = False
        # One for each device, and kept: syncfs reports the errors since its descriptor was opened.
        self._descriptors: dict[int, int] = {}
        self._waiting: list[str] = []
        self._error: OSError | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._error = None
        self._look_at_disk()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # files are left waiting only by a run that has failed already
            self.flush()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def defers(self, descriptor: int) -> bool:
        stat = os.fstat(descriptor)
        if not (self._is_quiet and stat.st_size <= _SMALL_BYTES and stat.st_dev in self._devices):
            return False
        with self._lock:
            if stat.st_dev not in self._descriptors:
                self._descriptors[stat.st_dev] = os.dup(descriptor)
        return True

    def add(self, path: str) -> None:
        with self._lock:
            self._waiting.append(path)

    def flush(self) -> None:
        """Put the added files on the disk or remove them: an error shows once, and they would look whole."""
        with self._lock:
            paths, self._waiting = self._waiting, []
        try:
            if self._error:
                raise self._error
            self._flush_together(paths)
        except OSError as error:
            self._error = error
            for path in paths:
                with suppress(OSError):
                    os.unlink(path)
            raise

    def flush_existing(self, paths: Iterable[str]) -> None:
        """For files that a copy, or a killed run, may have left in the page cache alone."""
        self._flush_together([path for path in paths if _fsync(path, unless=self.defers)])

    def _flush_together(self, paths: list[str]) -> None:
        self._look_at_disk()
        if not self._is_quiet:
            for path in paths:
                _fsync(path)
        elif paths:
            for descriptor in list(self._descriptors.values()):
                _syncfs(descriptor, paths[0])

    def _look_at_disk(self) -> None:
        self._is_quiet = bool(self._devices) and _dirty_bytes() < _MOST_DIRTY_BYTES


def _fsync(path: str, unless: Callable[[int], bool] = lambda _: False) -> bool:
    """Returns whether it was put off. A file that is gone is no error: no run counts it as done."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        if unless(file.fileno()):
            return True
        try:
            os.fsync(file.fileno())
        except OSError as error:
            error.filename = path
            raise
    return False


def _syncfs(descriptor: int, path: str) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), path)


def _local_devices() -> set[int]:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if platform.system() != "Linux" or version < _FIRST_LINUX:
        return set()
    mounts = re.findall(r"^\d+ \d+ (\d+):(\d+) .* - (\S+)", _read("self/mountinfo"), re.MULTILINE)
    return {os.makedev(int(major), int(minor)) for major, minor, kind in mounts if kind in _LOCAL_TYPES}


def _dirty_bytes() -> float:
    sizes = re.findall(r"^(?:Dirty|Writeback): +(\d+) kB", _read("meminfo"), re.MULTILINE)
    return 1024 * sum(map(int, sizes)) if sizes else float("inf")


def _read(name: str) -> str:
    try:
        return (_PROC / name).read_text(errors="replace")
    except OSError:
        return ""
