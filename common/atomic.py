"""Writing a file under a hidden name and renaming it, so that it appears whole or not at all."""

import errno
import os
import re
import secrets
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count

from .errors import UsageError

TOKEN = secrets.token_hex(6)  # marks the temporary files of this rank and its workers, and its claim
STALE = ".stale"  # ends the name of every output that was set aside
OLD_COPY = f".old{STALE}"  # and this, of one that goes when its new output is in place
_PREFIX = ".featcache-"
_serial = count()


class PendingFile(AbstractContextManager["PendingFile"]):
    """A hidden file beside `path` that takes its name on `seal`. Leaving a `with` block discards it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        folder = os.path.dirname(self.path)
        self._temporary = os.path.join(folder, f"{_PREFIX}{TOKEN}-{os.getpid()}-{next(_serial)}.tmp")
        try:
            self.file = open(self._temporary, "xb")  # noqa: SIM115
        except FileNotFoundError:
            os.makedirs(folder, exist_ok=True)
            self.file = open(self._temporary, "xb")  # noqa: SIM115

    def __exit__(self, *_: object) -> None:
        self.discard()

    def flush(self) -> os.stat_result:
        """Put the content on the disk, and close the file."""
        with self.file:
            self.file.flush()
            os.fsync(self.file.fileno())
            return os.fstat(self.file.fileno())

    def rename(self, *, replace: bool = True) -> None:
        if replace or not self._linked():
            os.replace(self._temporary, self.path)

    def seal(self) -> os.stat_result:
        stat = self.flush()
        self.rename()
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
        return True


def write_together(
    paths: Sequence[str], contents: Sequence[bytes | memoryview], *, replace: bool = True
) -> list[os.stat_result]:
    """Write files that belong together: none takes its name until all are on the disk."""
    written, stats = [], []
    with ExitStack() as unfinished:
        for path, content in zip(paths, contents, strict=True):
            with naming(path):
                written.append(pending := unfinished.enter_context(PendingFile(path)))
                pending.file.write(content)
                stats.append(pending.flush())
        for pending in written:
            with naming(pending.path):
                pending.rename(replace=replace)
    return stats


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Let an error name the output, and not its temporary file."""
    try:
        yield
    except OSError as error:
        error.filename = path
        raise


@contextmanager
def naming_temporary_folder() -> Iterator[None]:
    """Let a full disk name the folder, where a file has no name."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = f"its copy does not fit in {tempfile.gettempdir()}; set TMPDIR to a larger disk"
        raise OSError(errno.ENOSPC, cause) from None


def flush(paths: Iterable[str]) -> None:
    """Put files on the disk that a copy may have left in the page cache alone."""
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            os.fsync(file.fileno())


def read_shared(path: str | os.PathLike[str]) -> bytes:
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


def is_url(path: str | os.PathLike[str]) -> bool:
    """Also for a list in braces, webdataset's `pipe:`, and a Path, which keeps one of the two slashes."""
    return bool(re.match(r"\{?([a-zA-Z][a-zA-Z0-9+]+:/|pipe:)", os.fspath(path)))


def refuse_url(path: str | os.PathLike[str], flag: str = "--data-path") -> None:
    """Stop if this file or folder, which must be on a disk, is a URL."""
    if is_url(path):
        raise UsageError(
            f"{flag} must be on a disk, not a URL. Download an input first, and upload an output afterwards. "
            "Only --layout webdataset reads from a server, and only its --data-path."
        )


def set_aside(paths: Sequence[str], *, keep: bool, now_ending: str = "") -> None:
    """Rename files that belong together, so that they are neither read nor lost. Some may be absent.

    They get the ending OLD_COPY, whose earlier files they replace. With `keep`, they get the first free of
    `kept_endings`. `now_ending` is the one that they have now.
    """
    free = (ending for ending in kept_endings() if not any(os.path.lexists(path + ending) for path in paths))
    ending = next(free) if keep else OLD_COPY
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.replace(path + now_ending, path + ending)


def kept_endings() -> Iterator[str]:
    return (f".{number}{STALE}" if number else STALE for number in count())


def sweep(folders: Iterable[str], tokens: Collection[str]) -> None:
    """Remove the temporary files of the dead processes that had these tokens."""
    prefixes = tuple(f"{_PREFIX}{token}-" for token in tokens)
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for path in [entry.path for entry in entries if entry.name.startswith(prefixes)]:
                with suppress(FileNotFoundError):
                    os.unlink(path)


def write(path: str | os.PathLike[str], data: bytes | memoryview, *, replace: bool = True) -> os.stat_result:
    """Write a whole file to the disk, making its folder.

    Without `replace`, an existing one is a FileExistsError.
    """
    return write_together([os.fspath(path)], [data], replace=replace)[0]
