"""Asking a server through fsspec: with the user's secrets, again after a failure, and within its rate limit.

Outside this module a file has only its *name*: its URL without a password or a query.
"""

import asyncio
import errno
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache, partial
from multiprocessing import TimeoutError as NoAnswer
from multiprocessing.pool import ThreadPool
from string import punctuation
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from ..errors import UsageError, cause_of
from ..messages import duration, log, without_secrets

_Result = TypeVar("_Result")
Range = tuple[int, int]  # of bytes: the start, and the end
HTTP = ("http:", "https:")

_TRIES, _FIRST_WAIT = 5, 1.0  # The seconds between two tries double, up to eight times these.
_MOST_SECONDS = 600  # of all tries together, without the waits
_PAUSES, _MOST_PAUSE_SECONDS = 12, 3600  # for a server that says how long to wait, as at a rate limit
_SLOW_SECONDS, _LEAST_BYTES = 30, 256 << 10  # An answer that brings less in this time counts as broken.
_BLOCK_BYTES = 8 << 20  # in one read
_MOST_FAILED = 32  # files in a row; then a process stops asking
_TOO_SLOW = (TimeoutError, asyncio.TimeoutError, NoAnswer)
_MARKS = ("ETag", "etag", "blob_id", "xet_hash", "Last-Modified", "last_modified", "mtime")  # best first
_MARK_HEADERS = ("ETag", "Last-Modified", "X-Linked-Etag", "X-Xet-Hash")

_urls: dict[str, str] = {}  # as the user gave them: by name, and one for each host
_redirects: dict[str, tuple[str, str]] = {}  # the address to which a URL has led, and the file's ETag there
_failed: set[str] = set()  # the files that could not be fetched since a server last answered
_quiet_until = memoryview(mmap.mmap(-1, 8)).cast("d")  # A rank and its workers announce a wait only once.


class Version(NamedTuple):
    size: int
    mark: str  # a hash or a date; empty if the server gives neither
    hub_url: str = ""  # A reader asks there, as the hub's library would list the folder again.

    @classmethod
    def of(cls, info: dict[str, Any], hub_url: str = "") -> "Version":
        marks = [getattr(info.get("lfs"), "sha256", ""), *map(info.get, _MARKS)]
        return cls(info["size"], str(next(filter(None, marks), "")), hub_url)


def begin(urls: list[str]) -> None:
    """Begin a run over these URLs and globs, and keep their secrets."""
    _redirects.clear()
    _failed.clear()
    _file_system.cache_clear()
    if len(set(names := list(map(name_of, urls)))) < len(set(urls)):
        raise UsageError("Two of the URLs differ only in their query, so their shards would have one name.")
    for name, url in zip(names, urls, strict=True):
        _urls[name] = _urls[host_of(name)] = quote(url, safe=punctuation) if name.startswith(HTTP) else url


def name_of(url: str) -> str:
    if url.startswith(HTTP):
        return unquote(without_secrets(url))
    if "://" not in url or without_secrets(url) != url:
        raise UsageError(
            f"{without_secrets(url)}: give only URLs, and a password or a query only for HTTP. "
            "Other servers take their credentials from the environment."
        )
    return url


def host_of(name: str) -> str:
    return "/".join(name.split("/")[:3])


def _url_of(name: str) -> str:
    """A file that the user did not name, such as index.json, gets its host's password and query."""
    if name in _urls or not name.startswith(HTTP):
        return _urls.get(name, name)
    host = host_of(name)
    return urlsplit(_urls.get(host, name))._replace(path=quote(name[len(host) :])).geturl()


@cache
def _file_system(protocol: str, _process: int, hub: str | None) -> Any:
    """fsspec's asynchronous file systems do not survive a fork, so each process has its own."""
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot read {protocol}:// URLs. {error}") from None
    options: dict[str, Any] = {"max_workers": 1} if protocol == "hf" else {"use_listings_cache": False}
    if f"{protocol}:" in HTTP:
        from urllib.request import getproxies, proxy_bypass

        from aiohttp import ClientTimeout

        options["encoded"] = True  # a signature holds for one spelling of its URL
        options["proxy"] = getproxies().get(protocol) if hub and not proxy_bypass(hub) else None
        options["client_kwargs"] = {
            "requote_redirect_url": False,
            "timeout": ClientTimeout(sock_connect=_SLOW_SECONDS, sock_read=_SLOW_SECONDS),
            "headers": {"Accept-Encoding": "identity"},
            "read_bufsize": _BLOCK_BYTES // 2,
            "trust_env": not hub,  # It reads proxies and .netrc, whose login would clash with the token.
        }
    return kind(skip_instance_cache=True, **options)


# Reading a part of a file


def fetch(name: str, listed: Version, part: Range, store: Callable[[int, bytes], object]) -> None:
    """Give each block of this version to `store`, after its offset. A broken answer is resumed."""
    start, end = part

    def receive(system: Any, url: str) -> None:
        nonlocal start
        before = start
        try:
            for offset, data in _blocks(system, url, listed, start, end):
                if not part[0] <= offset <= start:
                    cause = "the server cannot send parts of a file, as parquet and zips need; download it"
                    raise OSError(errno.ESPIPE, cause)
                store(offset, data)
                start = max(start, offset + len(data))
        except Exception:
            if start < before + _LEAST_BYTES:  # An answer that has brought more uses up no try.
                raise

    while start < end:
        retried(name, receive, listed.hub_url)


def _blocks(system: Any, url: str, listed: Version, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    if url.startswith(HTTP):
        part = {"Range": f"bytes={start}-{end - 1}"} if end - start < listed.size else {}
        file, start = _stream(system, url, listed, part)
    else:  # s3fs asks for each block on the condition that the file still has the version in `details`.
        file = system.open(url, cache_type="none")
        _require(listed, [Version.of(file.details).mark], file.size)
        file.seek(start)
    with closing(file):
        due, goal = 0.0, start
        while start < end:
            if start >= goal:
                due, goal = time.monotonic() + _SLOW_SECONDS, start + _LEAST_BYTES
            elif time.monotonic() > due:
                raise TimeoutError
            read = partial(file.read, min(end - start, _BLOCK_BYTES))  # A stream gives what has arrived.
            if not (data := read() if url.startswith(HTTP) else in_time(read, 4 * _SLOW_SECONDS)):
                raise ConnectionError("the answer is cut short")
            yield start, data
            start += len(data)


def _stream(system: Any, url: str, listed: Version, headers: dict[str, str]) -> tuple[Any, int]:
    """An HTTP answer that shows the listed version, and its offset in the file."""
    with suppress(Exception):  # The hub's CDN needs no quota, but its addresses expire.
        address, mark = _redirects[url]
        return _stream(system, address, Version(listed.size, mark), headers)
    if listed.hub_url:
        from huggingface_hub.utils import build_hf_headers

        headers = headers | build_hf_headers()
    file = system.open(url, size=listed.size, block_size=0, headers=headers)
    answers = [*file.r.history, file.r]
    part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", file.r.headers.get("Content-Range", ""))
    offset, size = map(int, part.groups()) if part else (0, file.r.content_length)
    _require(listed, [each.headers.get(name, "") for each in answers for name in _MARK_HEADERS], size)
    if file.r.url.origin() != answers[0].url.origin() and "ETag" in file.r.headers:
        _redirects[url] = str(file.r.url), file.r.headers["ETag"]
    return file, offset


def _require(listed: Version, marks: list[str], size: int | None) -> None:
    wanted, *shown = (mark.removeprefix("W/").strip('"') for mark in (listed.mark, *filter(None, marks)))
    if wanted and shown and wanted not in shown:
        raise OSError(errno.ESTALE, "The versions differ.")
    if size != listed.size and (size is not None or wanted not in shown):  # It may be a page with an error.
        raise ConnectionError("the answer has the wrong length")


# Trying again


def retried(name: str, call: Callable[[Any, str], _Result], hub_url: str = "") -> _Result:
    """Call this with a file system and the URL. It raises a ConnectionError if a later run may succeed."""
    import tenacity

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, Exception) and isinstance(explained(name, error), ConnectionError)

    def wait(state: Any) -> float:
        return max(_FIRST_WAIT * 2 ** min(state.attempt_number - 1, 3), _pause_in(state.outcome.exception()))

    def stop(state: Any) -> bool:
        if pause := _pause_in(state.outcome.exception()):
            return state.attempt_number >= _PAUSES or state.idle_for + pause > _MOST_PAUSE_SECONDS
        return state.attempt_number >= _TRIES or state.seconds_since_start - state.idle_for > _MOST_SECONDS

    if len(_failed) >= _MOST_FAILED:
        raise OSError(errno.ECONNABORTED, f"it was not tried, as {_MOST_FAILED} files in a row failed", name)
    url = hub_url or _url_of(name)
    system = _file_system(url.partition(":")[0], os.getpid(), urlsplit(hub_url).hostname)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=wait,
        stop=stop,
        before_sleep=partial(_announce, name),
        reraise=True,
    )
    try:
        result = retrying(call, system, url)
        _failed.clear()
        return result
    except Exception as error:  # each library has errors of its own
        failure = explained(name, error)
    if isinstance(failure, ConnectionError):
        _failed.add(name)
    raise failure


def in_time(call: Callable[[], _Result], seconds: float) -> _Result:
    with ThreadPool(1) as thread:
        return thread.apply_async(call).get(seconds)


def _announce(name: str, state: Any) -> None:
    """Explain a wait that would look like a hang."""
    error, seconds = state.outcome.exception(), state.next_action.sleep
    if (_pause_in(error) or isinstance(error, _TOO_SLOW)) and time.monotonic() > _quiet_until[0]:
        _quiet_until[0] = time.monotonic() + seconds
        log.warning(f"{cause_of(explained(name, error))}. Trying again in {duration(seconds)}.")


def _pause_in(error: BaseException) -> int:
    """The seconds for which the server asks to be left alone, or 0. The hub sends no Retry-After."""
    status, headers = _answer_in(error)
    text = headers.get("Retry-After") or headers.get("RateLimit", "") * (status == 429)
    asked = re.search(r"(?:^|;\s*t=)([1-9]\d*)(?:$|;)", text)
    return int(asked[1]) + 1 if asked else 0


def _answer_in(error: BaseException) -> tuple[int, Any]:
    """The status and the headers that aiohttp or the hub's library has kept, or botocore's fields."""
    for answer in (getattr(each, "response", each) for each in (error, error.__cause__)):
        if isinstance(answer, dict):
            return answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), answer.get("Error", {})
        if status := getattr(answer, "status", 0) or getattr(answer, "status_code", 0):
            return status, getattr(answer, "headers", None) or {}
    return 0, {}


def explained(name: str, error: BaseException) -> OSError:
    """A library's error as an OSError that names the file and the cause, and holds no secret."""
    if name.startswith(HTTP) and isinstance(error, FileNotFoundError):
        error = error.__cause__ or error  # fsspec says that a file is not found, whatever went wrong.
    (status, headers), number = _answer_in(error), getattr(error, "errno", None)
    text = f"the server answers {status}" if status else cause_of(error)
    text += f": {reason}" if (reason := headers.get("X-Error-Message") or headers.get("Code")) else ""
    is_refusal = isinstance(error, PermissionError) or re.search("Credential|Token", type(error).__name__)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        number, text = errno.ENOENT, "the server does not have it, or does not show it without a login"
    elif number == errno.ESTALE or status == 412 or type(error).__name__ == "FileExpired":
        number, text = errno.ESTALE, "it changed on the server during the run; run again"
    elif is_refusal or (400 <= status < 500 and status not in (408, 416, 429)):
        number, text = errno.EACCES, f"access is refused ({text}); your credentials may be wrong or expired"
    elif number not in (errno.ESPIPE, errno.ENOSPC):  # These two are our own.
        text = "its rate limit is reached" if status == 429 else text
        text = "the server is silent or very slow" if isinstance(error, _TOO_SLOW) else text
        number, text = errno.ECONNABORTED, f"it cannot be fetched ({text})"
    return OSError(number, without_secrets(text), name)
