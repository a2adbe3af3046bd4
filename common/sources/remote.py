"""Input files on a server: which there are, and fetching what a shard needs ahead of its reader."""

import errno
import glob
import hashlib
import io
import os
import posixpath
import re
import tempfile
import threading
import weakref
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from ..atomic import naming_temporary_folder
from ..errors import UsageError, cause_of
from ..messages import without_secrets
from . import servers
from .servers import HTTP, Range, Version

_Result = TypeVar("_Result")

_LISTING_SECONDS = 900  # The hub's library waits for the rate limit, but also for a hub that is silent.
_THREADS = 16
_PIECE_BYTES = 8 << 20
_GAP_BYTES = 64 << 10  # fetching this much is quicker than another request

listing: dict[str, Version | OSError] = {}  # by name, without secrets. Rank 0 hands it to the others.
_copies: weakref.WeakValueDictionary[tuple, "_Copy"] = weakref.WeakValueDictionary()
_this_thread = threading.local()  # keeps its newest copy alive


# Which files there are


def begin(patterns: list[str]) -> None:
    """Begin a run over these URLs and globs. What a server has said before may have changed."""
    listing.clear()
    _copies.clear()
    _this_thread.copy = None
    servers.begin(patterns)


def matching(patterns: list[str]) -> list[str]:
    """The names for these URLs and globs. One that cannot be read is kept, unless none can."""
    advice = "Give a file's URL, or a quoted glob or brace pattern such as 's3://bucket/data/*.tar'."
    on_hub = sorted(pattern for pattern in patterns if pattern.startswith("hf:"))
    if on_hub and re.fullmatch(r"hf://(datasets/)?[^/]+/[^/]+/?", on_hub[0]):
        raise UsageError(f"{on_hub[0]} is a whole repository. Add a pattern for its files, such as /*.tar.")
    try:
        for _, group in groupby(on_hub, lambda each: _fixed_folder(each).split("/")[:5]):  # by repository
            own = list(group)
            top = posixpath.commonpath(list(map(_fixed_folder, own))).replace(":/", "://", 1)
            _list_hub(top, deep=any(re.search(r"/|\*\*", each[len(top) + 1 :]) for each in own))
        if not (names := list(dict.fromkeys(name for pattern in patterns for name in _expanded(pattern)))):
            raise UsageError(f"No file matches {servers.name_of(patterns[0])}. {advice}")
        if not sum(in_threads(can_be_read, names)):
            version(names[0])
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UsageError(f"{cause_of(error)}. {advice}") from None
    return names


def require_access(names: list[str]) -> None:
    """Read a byte of one of these files. A gated data set, or a bucket, lists what it refuses to send."""
    there, errors = [name for name in names if can_be_read(name) and version(name).size], []
    for name in there[:: 1 + len(there) // 3]:
        try:
            servers.fetch(name, version(name), (0, 1), lambda *_: None)
            return
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def in_threads(function: Callable[[Any], _Result], values: Iterable[Any]) -> Iterator[_Result]:
    """Like `map`, for calls that wait for a server."""
    with ThreadPoolExecutor(_THREADS) as threads:
        yield from threads.map(function, values)


def version(name: str) -> Version:
    """As it was when this run first asked."""
    if isinstance(found := listing.get(name) or listing.setdefault(name, _ask(name)), OSError):
        raise found.with_traceback(None)
    return found


def can_be_read(name: str) -> bool:
    with suppress(OSError):
        return bool(version(name))
    return False


def _fixed_folder(name: str) -> str:
    """The last folder before the file's name, or before the first wildcard."""
    host = servers.host_of(name)
    return host + re.split(r"[*?[]", name[len(host) :])[0].rpartition("/")[0]


def _expanded(pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    folder = _fixed_folder(name := servers.name_of(pattern))
    if not glob.has_magic("/".join(without_secrets(pattern).split("/")[3:])):
        return [name]
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in name[len(folder) :].split("/")]
    is_match = re.compile(re.escape(folder) + r"(?!.*/\.)" + glob_translate("/".join(parts))).match
    if not name.startswith("hf:"):
        return sorted(filter(is_match, _walk(folder, parts[1:])))
    if not (inside := [each for each in listing if each.startswith(f"{folder}/")]):
        raise FileNotFoundError(errno.ENOENT, "the server has no file there", folder)
    return sorted(filter(is_match, inside))


def _list_hub(folder: str, *, deep: bool) -> None:
    """It takes a request for each 1,000 files, in any folders. The hub is asked about no other name."""

    def note(system: Any, url: str) -> None:
        system.dircache.clear()  # Before version 1, the library takes the pages of a failed try for all.
        try:
            start = len(system.resolve_path(url).unresolve())
        except (ValueError, NotImplementedError):  # It names no repository.
            raise FileNotFoundError from None
        ask = partial(system.find if deep else system.ls, url, detail=True, expand_info=False)
        found, base = servers.in_time(ask, _LISTING_SECONDS), ""
        for info in found.values() if deep else found:
            name = info["name"][start:]
            if info["type"] == "file":
                base = base or system.url(info["name"]).removesuffix(quote(name))[len(system.endpoint) + 1 :]
                listing[folder + name] = Version.of(info, base + quote(name))
            elif name == "/.featcache":  # It shows that the tars are one of our caches.
                _list_hub(folder + name, deep=True)

    servers.retried(folder, note)


def _walk(folder: str, parts: list[str]) -> Iterator[str]:
    """fsspec's own glob would take a folder that it cannot list for an empty one."""
    for info in servers.retried(f"{folder}/", lambda system, url: system.ls(url, detail=True)):
        last = info["name"].removesuffix("/" * (info["type"] == "directory")).rpartition("/")[2]
        last = unquote(last.partition("?")[0]) if folder.startswith(HTTP) else last
        if last[:1] in ("", ".") or not fnmatchcase(last, parts[0]):
            continue
        if info["type"] != "directory":
            if info["size"] is not None:  # a page of links gives none
                listing[f"{folder}/{last}"] = Version.of(info)
            yield f"{folder}/{last}"
        elif (rest := parts[parts[0] != "**" :]) and folder.count("/") < 32:  # links may lead in a circle
            yield from _walk(f"{folder}/{last}", rest)


def _ask(name: str) -> Version | OSError:
    if name.startswith("hf:"):
        return OSError(errno.ENOENT, "the server does not have it, or it is a folder", name)
    try:
        info = servers.retried(name, lambda system, url: system.info(url))
    except OSError as error:
        return error
    if info["type"] == "directory" or info.get("mimetype") == "text/html":
        return OSError(errno.EISDIR, "it is a folder, or the server shows a web page such as a login", name)
    if info["size"] is None:
        return OSError(errno.EINVAL, "the server does not say how large it is", name)
    return Version.of(info)


# Reading them


class _Copy:
    """Parts of a file, on the temporary disk. They have no name there, so a kill leaves nothing."""

    def __init__(self, name: str, ranges: tuple[Range, ...] | None) -> None:
        self.name, listed = name, version(name)
        with naming_temporary_folder():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ranges = [(0, listed.size)] if ranges is None else _joined(ranges, listed.size)
        is_stream = ranges is None and name.startswith(HTTP)  # A web server may have no ranges.
        pieces = self._ranges if is_stream else [piece for each in self._ranges for piece in _pieces(*each)]
        each = in_threads if len(pieces) > 1 else map  # A signal does not interrupt a thread.
        if not all(list(each(partial(servers.fetch, name, listed, store=self._store), pieces))):
            servers.retried(
                name, lambda system, url: servers.shows(listed, *Version.of(system.info(url))[:2])
            )
        # A mirror may send old bytes under a new hash. A bucket's mark is of the same length, but no SHA-256.
        if ranges is None and re.match("hf://(?!buckets/)", name) and len(listed.mark) == 64:
            hasher = hashlib.sha256()
            while block := self._file.read(1 << 20):
                hasher.update(block)
            if hasher.hexdigest() != listed.mark:
                raise OSError(errno.ESTALE, "its content does not have the SHA-256 that the hub lists", name)

    def read(self, start: int, end: int) -> bytes | None:
        """None for bytes that it does not hold."""
        before = bisect(self._ranges, start, key=lambda each: each[0])
        is_held = before and end <= self._ranges[before - 1][1]
        return os.pread(self._file.fileno(), end - start, start) if is_held else None

    def _store(self, offset: int, data: bytes) -> None:
        with naming_temporary_folder():
            while data:  # a full disk takes a part, and then raises
                written = os.pwrite(self._file.fileno(), data, offset)
                offset, data = offset + written, data[written:]


class File(io.RawIOBase):
    """Reads from this thread's copy. What is not there, such as a parquet footer, comes from the server."""

    def __init__(self, name: str) -> None:
        self._name, self._listed, self._position = name, version(name), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._listed.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, min(self._position + size if size >= 0 else 1 << 63, self._listed.size)
        if end <= start:
            return b""
        copy = getattr(_this_thread, "copy", None)
        data = (copy and copy.name == self._name and copy.read(start, end)) or self._fetched(start, end)
        self._position += len(data)
        return data

    def _fetched(self, start: int, end: int) -> bytes:
        def store(offset: int, data: bytes) -> None:
            received[offset - start : offset - start + len(data)] = data

        received = bytearray()
        try:
            servers.fetch(self._name, self._listed, (start, end), store)
        except OSError as error:
            listing[self._name] = error  # or a parser would report it as damage to the file
            raise
        return bytes(received)


def fetch_ahead(name: str, ranges: Iterable[Range] | None) -> None:
    """Fetch these parts, or the whole file, in place of what this thread has fetched before."""
    key = name, None if ranges is None else tuple(sorted(ranges))
    _this_thread.copy = _copies.get(key)  # first, to free the disk
    _this_thread.copy = _copies[key] = _this_thread.copy or _Copy(*key)


def _pieces(start: int, end: int) -> list[Range]:
    """A few connections are faster than one, but many would each be too slow."""
    step = max(_PIECE_BYTES, -((start - end) // 4))
    return [(first, min(first + step, end)) for first in range(start, end, step)]


def _joined(ranges: tuple[Range, ...], size: int) -> list[Range]:
    joined: list[Range] = []
    for start, end in ranges:
        if joined and start <= joined[-1][1] + _GAP_BYTES:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((max(start, 0), min(end, size)))
    return joined
