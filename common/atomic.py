"""Files that appear whole or not at all."""

import errno
import os
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count

from ._flusher import Flusher

_TOKEN = secrets.token_hex(6)  # marks this process's temporary files, and its claim
_PREFIX = ".featcache-"
_serial = count()


class _PendingFile:
    """A hidden file beside `path` that takes its name on `seal`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        folder = os.path.dirname(self.path)
        self._temporary = os.path.join(folder, f"{_PREFIX}{_TOKEN}-{next(_serial)}.tmp")
        try:
            self.file = open(self._temporary, "xb")  # noqa: SIM115
        except FileNotFoundError:
            os.makedirs(folder, exist_ok=True)
            self.file = open(self._temporary, "xb")  # noqa: SIM115

    def seal(self, *, replace: bool = True, flusher: Flusher | None = None) -> os.stat_result:
        self.file.flush()
        deferred = flusher and flusher.defers(self.file.fileno())
        if not deferred:
            os.fsync(self.file.fileno())
        stat = os.fstat(self.file.fileno())
        self.file.close()
        if replace or not self._linked():
            os.replace(self._temporary, self.path)
        if flusher and deferred:
            flusher.add(self.path)
        return stat

    def discard(self) -> None:
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            os.unlink(self._temporary)

    def _linked(self) -> bool:
        """Take the name only if it is free. False where the file system has no hard links."""
        try:
            os.link(self._temporary, self.path)
        except OSError:
            if os.path.exists(self.path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.path) from None
            return False
        os.unlink(self._temporary)
        return True


def write(path: str | os.PathLike[str], data: bytes | memoryview, *, replace: bool = True) -> os.stat_result:
    """Write a whole file to the disk, making its folder.

    Without `replace`, an existing one is a FileExistsError.
    """
    return _write(path, data, replace=replace)


def _write(
    path: str | os.PathLike[str],
    data: bytes | memoryview,
    *,
    replace: bool = True,
    flusher: Flusher | None = None,
) -> os.stat_result:
    """With a `flusher`, the file is safe from a power cut only after that has flushed."""
    pending = None
    try:
        pending = _PendingFile(path)
        pending.file.write(data)
        return pending.seal(replace=replace, flusher=flusher)
    except BaseException as error:
        if pending:
            pending.discard()
        if isinstance(error, OSError):
            error.filename = os.fspath(path)  # not the temporary name, which tells a user nothing
        raise


def _read(path: str | os.PathLike[str]) -> bytes:
    """Read a file that another node may be replacing, which NFS reports as a stale handle."""
    retries = 3
    while True:
        try:
            with open(path, "rb") as file:
                return file.read()
        except OSError as error:
            if error.errno != errno.ESTALE or not retries:
                raise
            retries -= 1


def _set_aside(path: str) -> str:
    """Rename an output that no longer matches its input, so that it is neither read nor lost."""
    names = (f"{path}.{number}.stale" if number else f"{path}.stale" for number in count())
    name = next(name for name in names if not os.path.lexists(name))
    os.replace(path, name)
    return name


def _sweep(folders: Iterable[str], tokens: Collection[str]) -> None:
    """Remove the temporary files of the dead processes that had these tokens."""
    prefixes = tuple(f"{_PREFIX}{token}-" for token in tokens)
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for path in [entry.path for entry in entries if entry.name.startswith(prefixes)]:
                with suppress(FileNotFoundError):
                    os.unlink(path)
