"""Input files on a server, through fsspec: finding them, and fetching what a shard needs ahead of its reader.

Outside this module a file has only its *name*: its URL without a password or a query.
"""

import errno
import glob
import io
import os
import re
import tempfile
import threading
import time
import weakref
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import cache, partial
from multiprocessing import TimeoutError as NoAnswer
from multiprocessing.pool import ThreadPool
from string import punctuation
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from ..errors import UsageError, cause_of
from ..messages import remarks, without_secrets

_Result = TypeVar("_Result")
_Range = tuple[int, int]  # of bytes: the start, and the end

_WAITS = (1, 2, 4, 8)  # seconds before each retry
_SILENCE_SECONDS = 30  # of an HTTP server; the other libraries have limits of their own
_LISTING_SECONDS = 120  # the hub's library would wait for a listing without end
_THREADS = 16
_MOST_UNANSWERED = 2 * _THREADS  # files in a row; then the server counts as down
_PIECE_BYTES = 8 << 20  # in one request
_GAP_BYTES = 64 << 10  # fetching this much is quicker than another request
_HTTP = ("http:", "https:")
_MARKS = ("ETag", "etag", "blob_id", "xet_hash", "Last-Modified", "last_modified", "mtime")  # best first


class Version(NamedTuple):
    size: int
    mark: str  # a hash or a date; empty if the server gives neither


_urls: dict[str, str] = {}  # as the user gave them: by name, and one for each host
_known: dict[str, Version | OSError] = {}
_unanswered: set[str] = set()  # the files that were asked for since a server last answered
_copies: weakref.WeakValueDictionary[tuple, "_Copy"] = weakref.WeakValueDictionary()
_this_thread = threading.local()  # keeps its newest copy alive


# Which files there are


def forget() -> None:
    """Begin a run: what a server has said before may have changed."""
    _known.clear()
    _unanswered.clear()
    _copies.clear()
    _this_thread.copy = None
    _file_system.cache_clear()
    matching.cache_clear()


@cache
def matching(*patterns: str) -> list[str]:
    """The names for these URLs and globs. One that cannot be read is kept, unless none can."""
    if len(set(map(_name_of, patterns))) < len(set(patterns)):
        raise UsageError("Two of the URLs differ only in their query, so their shards would have one name.")
    advice = "Give a file's URL, or a quoted glob or brace pattern such as 's3://bucket/data/*.tar'."
    try:
        names = list(dict.fromkeys(name for pattern in patterns for name in _expanded(pattern)))
        if not names:
            raise UsageError(f"No file matches {_name_of(patterns[0])}. {advice}")
        if not sum(in_threads(can_be_read, names)):
            version(names[0])
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UsageError(f"{cause_of(error)}. {advice}") from None
    if any(can_be_read(name) and not version(name).mark for name in names):
        remarks.append("Warning: the server gives no version or date, so only a new size shows a change.")
    return names


def in_threads(function: Callable[[Any], _Result], values: Iterable[Any]) -> Iterator[_Result]:
    """Like `map`, for calls that wait for a server."""
    with ThreadPoolExecutor(_THREADS) as threads:
        yield from threads.map(function, values)


def version(name: str) -> Version:
    """As it was when this run first asked."""
    if isinstance(found := _look_up(name), OSError):
        raise found.with_traceback(None)
    return found


def can_be_read(name: str) -> bool:
    return isinstance(_look_up(name), Version)


def _name_of(url: str) -> str:
    if url.startswith(_HTTP):
        return unquote(without_secrets(url))
    if "://" not in url or without_secrets(url) != url:
        raise UsageError(
            f"{without_secrets(url)}: give only URLs, and a password or a query only for HTTP. "
            "Other servers take their credentials from the environment."
        )
    return url


def _url_of(name: str) -> str:
    """A file that the user did not name, such as index.json, gets its host's password and query."""
    if name in _urls or not name.startswith(_HTTP):
        return _urls.get(name, name)
    return urlsplit(_urls.get(_host(name), name))._replace(path=quote(name[len(_host(name)) :])).geturl()


def _host(name: str) -> str:
    return "/".join(name.split("/")[:3])


def _expanded(pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    name = _name_of(pattern)
    parts = name.split("/")
    url = _urls[_host(name)] = quote(pattern, safe=punctuation) if name.startswith(_HTTP) else pattern
    if not glob.has_magic("/".join(without_secrets(pattern).split("/")[3:])):
        _urls[name] = url
        return [name]
    first = next(number for number in range(3, len(parts)) if glob.has_magic(parts[number]))
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in parts]
    is_match = re.compile(glob_translate("/".join(parts))).match
    return sorted(filter(is_match, _walk("/".join(parts[:first]), parts[first:])))


def _walk(folder: str, parts: list[str]) -> Iterator[str]:
    """fsspec's own glob would take a folder that it cannot list for an empty one."""
    for info in _answer(f"{folder}/", lambda system, url: system.ls(url, detail=True)):
        last = info["name"].removesuffix("/" * (info["type"] == "directory")).rpartition("/")[2]
        last = unquote(last.partition("?")[0]) if folder.startswith(_HTTP) else last
        if last[:1] in ("", ".") or not fnmatchcase(last, parts[0]):
            continue
        if info["type"] != "directory":
            if info["size"] is not None:  # a page of links gives none
                _known[f"{folder}/{last}"] = _version_in(info)
            yield f"{folder}/{last}"
        elif (rest := parts[parts[0] != "**" :]) and folder.count("/") < 32:  # links may lead in a circle
            yield from _walk(f"{folder}/{last}", rest)


def _look_up(name: str) -> Version | OSError:
    return _known.get(name) or _known.setdefault(name, _ask(name))


def _ask(name: str, *, again: bool = False) -> Version | OSError:
    def info_of(system: Any, url: str) -> dict[str, Any]:
        if not (again and re.match("hf://(?!buckets/)", url)):
            return system.info(url)
        from huggingface_hub import get_hf_file_metadata  # its `info` would repeat the first listing

        found = get_hf_file_metadata(system.url(url))
        return {"type": "file", "size": found.size, "etag": found.etag}

    try:
        info = _answer(name, info_of)
    except OSError as error:
        return error
    if info["type"] == "directory" or info.get("mimetype") == "text/html":
        return OSError(errno.EISDIR, "it is a folder, or the server shows a web page such as a login", name)
    if info["size"] is None:
        return OSError(errno.EINVAL, "the server does not say how large it is", name)
    return _version_in(info)


def _version_in(info: dict[str, Any]) -> Version:
    marks = [getattr(info.get("lfs"), "sha256", ""), *map(info.get, _MARKS)]
    return Version(info["size"], str(next(filter(None, marks), "")))


# Reading them


class _Copy:
    """Parts of a file, on the temporary disk. They have no name there, so a kill leaves nothing."""

    def __init__(self, name: str, ranges: tuple[_Range, ...] | None) -> None:
        self.name, listed = name, version(name)
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ranges = [(0, listed.size)] if ranges is None else _joined(ranges, listed.size)
        starts = ((start, end) for first, end in self._ranges for start in range(first, end, _PIECE_BYTES))
        pieces = [(start, min(start + _PIECE_BYTES, end)) for start, end in starts]
        if ranges is None:
            self._fetch(None)
        else:
            list(in_threads(self._fetch, pieces))
        if isinstance(now := _ask(name, again=True), Version) and now != listed:
            raise OSError(errno.ESTALE, "it changed on the server during the run; run again", name)

    def read(self, start: int, end: int) -> bytes | None:
        """None for bytes that it does not hold."""
        before = bisect(self._ranges, start, key=lambda each: each[0])
        is_held = before and end <= self._ranges[before - 1][1]
        return os.pread(self._file.fileno(), end - start, start) if is_held else None

    def _fetch(self, piece: _Range | None) -> None:
        def store(system: Any, url: str) -> None:
            for offset, data in _received(system, url, version(self.name).size, piece):
                while data:  # a full disk takes a part, and then raises
                    written = os.pwrite(self._file.fileno(), data, offset)
                    offset, data = offset + written, data[written:]

        _retried(self.name, store)


class File(io.RawIOBase):
    """Reads from this thread's copy. What is not there, such as a parquet footer, comes from the server."""

    def __init__(self, name: str) -> None:
        self._name, self._size, self._position = name, version(name).size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._size if size < 0 else min(self._position + size, self._size)
        if end <= start:
            return b""
        copy = getattr(_this_thread, "copy", None)
        data = (copy and copy.name == self._name and copy.read(start, end)) or self._fetched(start, end)
        self._position += len(data)
        return data

    def _fetched(self, start: int, end: int) -> bytes:
        def receive(system: Any, url: str) -> bytes:
            return b"".join(data for _, data in _received(system, url, self._size, (start, end)))

        try:
            return _retried(self._name, receive)
        except OSError as error:
            _known[self._name] = error  # or a parser would report it as damage to the file
            raise


def fetch_ahead(name: str, ranges: Iterable[_Range] | None) -> None:
    """Fetch these parts, or the whole file, in place of what this thread has fetched before."""
    key = name, None if ranges is None else tuple(sorted(ranges))
    _this_thread.copy = _copies.get(key)  # first, to free the disk
    _this_thread.copy = _copies[key] = _this_thread.copy or _Copy(*key)


def _joined(ranges: tuple[_Range, ...], size: int) -> list[_Range]:
    joined: list[_Range] = []
    for start, end in ranges:
        if joined and start <= joined[-1][1] + _GAP_BYTES:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((max(start, 0), min(end, size)))
    return joined


def _received(system: Any, url: str, size: int, piece: _Range | None) -> Iterator[tuple[int, bytes]]:
    """Each block, after its offset. A whole file comes as one stream, which any HTTP server can send."""
    start, end = piece or (0, size)
    file: IO[bytes]
    with system.open(url, size=size, cache_type="none", block_size=_PIECE_BYTES if piece else 0) as file:
        if start:
            file.seek(start)
        while start < end:
            data = file.read(wanted := min(end - start, _PIECE_BYTES))
            if len(data) != wanted and (piece or not data):  # it may be a page with an error message
                raise ConnectionError("the answer has the wrong length")
            yield start, data
            start += len(data)


# Talking to a server


@cache
def _file_system(protocol: str, _process: int) -> Any:
    """fsspec's asynchronous file systems do not survive a fork, so each process has its own."""
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot read {protocol}:// URLs. {error}") from None
    options: dict[str, Any] = {} if protocol == "hf" else {"use_listings_cache": False}
    if f"{protocol}:" in _HTTP:
        from aiohttp import ClientTimeout

        options["encoded"] = True  # a signature holds for one spelling of its URL
        options["client_kwargs"] = {
            "requote_redirect_url": False,
            "timeout": ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS),
            "headers": {"Accept-Encoding": "identity"},
            "read_bufsize": _PIECE_BYTES // 2,
            "trust_env": True,  # for proxies and .netrc
        }
    return kind(skip_instance_cache=True, **options)


def _answer(name: str, ask: Callable[[Any, str], _Result]) -> _Result:
    def in_time(system: Any, url: str) -> _Result:
        with ThreadPool(1) as thread:
            return thread.apply_async(partial(ask, system, url)).get(_LISTING_SECONDS)

    return _retried(name, in_time)


def _retried(name: str, call: Callable[[Any, str], _Result]) -> _Result:
    """Raises an OSError that holds no secret: a ConnectionError, if a later run may have more luck."""
    system, waits = _file_system(name.partition(":")[0], os.getpid()), list(_WAITS)
    _unanswered.add(name)
    while len(_unanswered) <= _MOST_UNANSWERED:
        try:
            result = call(system, _url_of(name))
            _unanswered.clear()
            return result
        except Exception as error:  # each library has errors of its own
            # fsspec says that an HTTP file is not found, whatever went wrong.
            is_masked = name.startswith(_HTTP) and isinstance(error, FileNotFoundError)
            cause = (is_masked and error.__cause__) or error
        number, text = _explained(cause)
        if is_final := number != errno.ECONNABORTED:
            _unanswered.clear()
        if is_final or not waits or isinstance(cause, NoAnswer):
            raise OSError(number, without_secrets(text), name)
        asked = (getattr(cause, "headers", None) or {}).get("Retry-After", "")
        time.sleep(max(waits.pop(0), min(int(asked) if asked.isdecimal() else 0, 2 * _SILENCE_SECONDS)))
    raise OSError(errno.ECONNABORTED, "it cannot be fetched (the server is down)", name)


def _explained(error: BaseException) -> tuple[int, str]:
    """The errno that suits a library's error, and its cause in words."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", 0)
    text = f"the server answers {status}" if hasattr(error, "status") else cause_of(error)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return errno.ENOENT, "the server does not have it, or does not show it without a login"
    is_refusal = 400 <= status < 500 and status not in (408, 429)
    if is_refusal or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return errno.EACCES, f"access is refused ({text}); check your credentials"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return errno.ENOSPC, f"its copy does not fit in {tempfile.gettempdir()}; set TMPDIR to a larger disk"
    if "range requests" in text:
        return errno.ESPIPE, "the server cannot send parts of a file, as parquet and zips need; download it"
    is_silent = isinstance(error, (NoAnswer, TimeoutError))
    return errno.ECONNABORTED, f"it cannot be fetched ({'the server is silent' if is_silent else text})"
