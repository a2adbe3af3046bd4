"""Getting outputs onto the disk before they are recorded.

An fsync costs a small file several times its write, enough to hold a GPU back. So small files share one
syncfs where that is as safe and stays brief. Any other file gets its own fsync.
"""

import ctypes
import os
import platform
import re
import threading
from pathlib import Path

_SMALL_BYTES = 256 << 10
_MOST_DIRTY_BYTES = 512 << 20  # syncfs waits for other programs' data too, and no signal cuts it short
_LOCAL_TYPES = {"ext4", "xfs"}  # elsewhere it need not reach the server's disk
_FIRST_LINUX = (5, 8)  # before that, it hides write errors
_PROC = Path("/proc")


class Flusher:
    """A file given to `add` is on the disk once the next `flush` has returned."""

    def __init__(self) -> None:
        self._devices = _local_devices()
        self._is_brief = False
        self._waiting: dict[int, tuple[int, str]] = {}  # a descriptor and its path, for each device
        self._lock = threading.Lock()

    def add(self, descriptor: int, path: str) -> None:
        stat = os.fstat(descriptor)
        if not (self._is_brief and stat.st_size <= _SMALL_BYTES and stat.st_dev in self._devices):
            os.fsync(descriptor)
            return
        with self._lock:
            if stat.st_dev not in self._waiting:
                self._waiting[stat.st_dev] = os.dup(descriptor), path

    def flush(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        try:
            for descriptor, path in waiting.values():
                _syncfs(descriptor, path)
        finally:
            for descriptor, _ in waiting.values():
                os.close(descriptor)
        self.look_at_disk()

    def look_at_disk(self) -> None:
        self._is_brief = bool(self._devices) and _dirty_bytes() < _MOST_DIRTY_BYTES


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
