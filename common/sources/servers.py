"""Asking a server through fsspec: with the user's secrets, again after a failure, and within its rate limit.

Outside this module a file has only its *name*: its URL without a password or a query.
"""

import errno
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import cache, partial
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
_MOST_LIMITED_SECONDS = 3600  # at a rate limit, without any answer
_MOST_FAILED = 32  # files in a row; then a process stops asking
_SLOW_SECONDS, _LEAST_BYTES = 30, 64 << 10  # A stream that brings less in this time counts as broken.
_BLOCK_BYTES, _BLOCK_SECONDS = 8 << 20, 240  # The hub and buckets are asked for one block at a time.
_MARKS = ("ETag", "etag", "blob_id", "xet_hash", "Last-Modified", "last_modified", "mtime")  # best first
_NO_RANGES = "the server cannot send parts of a file; download the data"
_CHANGED = "it changed on the server during the run; run again"

_urls: dict[str, str] = {}  # as the user gave them: by name, and one for each host
_addresses: dict[str, str] = {}  # of the hub's files on its CDN, which has no rate limit
_tags: dict[str, str] = {}  # the first ETag that each of those has given
_failed: set[str] = set()  # the files that could not be fetched since a server last answered
_limited: list[float] = []  # the times at which it has named its rate limit since then
_quiet_until = memoryview(mmap.mmap(-1, 8)).cast("d")  # A rank and its workers announce a wait only once.


class Version(NamedTuple):
    size: int
    mark: str  # a hash or a date; empty if the server gives neither
    hub_path: str = ""  # of its HTTP URL. A reader asks there, as the hub's file system would list again.

    @classmethod
    def of(cls, info: dict[str, Any], hub_path: str = "") -> "Version":
        marks = [getattr(info.get("lfs"), "sha256", ""), *map(info.get, _MARKS)]
        return cls(info["size"], str(next(filter(None, marks), "")), hub_path)


def begin(urls: list[str]) -> None:
    """Begin a run over these URLs and globs, and keep their secrets."""
    for known in (_addresses, _tags, _failed, _limited):
        known.clear()
    _file_system.cache_clear()
    _quiet_until[0] = 0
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
def _file_system(protocol: str, _process: int) -> Any:
    """fsspec's asynchronous file systems do not survive a fork, so each process has its own."""
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot read {protocol}:// URLs. {error}") from None
    options: dict[str, Any] = {"max_workers": 1} if protocol == "hf" else {"use_listings_cache": False}
    if f"{protocol}:" in HTTP:
        from aiohttp import ClientTimeout

        options["encoded"] = True  # a signature holds for one spelling of its URL
        options["client_kwargs"] = {
            "requote_redirect_url": False,
            "timeout": ClientTimeout(sock_connect=_SLOW_SECONDS, sock_read=_SLOW_SECONDS),
            "headers": {"Accept-Encoding": "identity"},
            "read_bufsize": _BLOCK_BYTES // 2,
            "trust_env": True,  # for proxies and .netrc
        }
    return kind(skip_instance_cache=True, **options)


# Reading a part of a file


def fetch(name: str, listed: Version, part: Range, store: Callable[[int, bytes], object]) -> bool:
    """Give each block to `store`, after its offset. True if every answer has named the listed version."""
    (start, end), is_shown = part, True

    def receive(system: Any, url: str) -> None:
        nonlocal start, is_shown
        before = start
        try:
            for block in (_streamed if url.startswith(HTTP) else _in_blocks)(system, url, listed, start, end):
                if not part[0] <= block.offset <= start:
                    raise OSError(errno.ESPIPE, _NO_RANGES)
                store(block.offset, block.data)
                start, is_shown = max(start, block.offset + len(block.data)), is_shown and block.is_shown
        except Exception:
            if start < before + _LEAST_BYTES:  # An answer that has brought more uses up no try.
                raise

    while start < end:
        retried(name, receive)
    return is_shown


class _Block(NamedTuple):
    offset: int
    data: bytes
    is_shown: bool  # whether its answer has named the listed version


def _streamed(system: Any, url: str, listed: Version, start: int, end: int) -> Iterator[_Block]:
    """One request, for which a web server needs no ranges if it is for the whole file."""
    asked = {"Range": f"bytes={start}-{end - 1}"} if end - start < listed.size else {}
    with system.open(url, size=listed.size, block_size=0, headers=asked) as file:
        part = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", file.r.headers.get("Content-Range", ""))
        start, size = (int(part[1]), part[2]) if part else (0, file.r.content_length)
        mark = file.r.headers.get("Last-Modified" if listed.mark.endswith("GMT") else "ETag")
        is_shown, due, goal = shows(listed, size, mark), 0.0, start
        while start < end:
            if start >= goal:
                due, goal = time.monotonic() + _SLOW_SECONDS, start + _LEAST_BYTES
            elif time.monotonic() > due:
                raise TimeoutError
            if not (data := file.read(min(end - start, _BLOCK_BYTES))):  # It gives what has arrived.
                raise ConnectionError("the answer is cut short")
            yield _Block(start, data, is_shown)
            start += len(data)


def _in_blocks(system: Any, url: str, listed: Version, start: int, end: int) -> Iterator[_Block]:
    with nullcontext() if listed.hub_path else system.open(url, cache_type="none") as file:
        if file:  # s3fs asks for each block on the condition that the file has the version in `details`.
            shows(listed, listed.size, Version.of(getattr(file, "details", {"size": 0})).mark)
            file.seek(start)
        for first in range(start, end, _BLOCK_BYTES):
            count = min(_BLOCK_BYTES, end - first)
            read = partial(file.read, count) if file else partial(_from_hub, listed, first, first + count)
            if len(data := in_time(read, _BLOCK_SECONDS)) != count:
                raise ConnectionError("the answer has the wrong length")
            yield _Block(first, data, not file)


def _from_hub(listed: Version, start: int, end: int) -> bytes:
    from huggingface_hub import constants, get_hf_file_metadata, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    def get(address: str) -> bytes:
        is_on_hub = address.startswith(f"{constants.ENDPOINT}/")  # as a small file is, or any on a mirror
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers |= build_hf_headers() if is_on_hub else {}
        hf_raise_for_status(answer := get_session().get(address, headers=headers, timeout=_SLOW_SECONDS))
        if answer.status_code != 206 and end - start < listed.size == len(answer.content):
            raise OSError(errno.ESPIPE, _NO_RANGES)
        tag = answer.headers.get("X-Linked-Etag") or answer.headers.get("ETag", "")
        is_own_tag = is_on_hub and not answer.history  # The CDN's is another hash, which must stay the same.
        wanted = listed.mark if is_own_tag else _tags.setdefault(str(answer.url).partition("?")[0], tag)
        shows(Version(listed.size, wanted), listed.size, tag)
        return answer.content

    with suppress(Exception):  # The address may have expired.
        return get(_addresses[listed.hub_path])
    # This asks for no range, or the address would be signed for that one alone.
    found = get_hf_file_metadata(f"{constants.ENDPOINT}/{listed.hub_path}", headers={"Accept": "*/*"})
    shows(listed, listed.size, found.etag, getattr(getattr(found, "xet_file_data", None), "file_hash", None))
    _addresses[listed.hub_path] = found.location
    return get(found.location)


def shows(listed: Version, size: int | str | None, *marks: str | None) -> bool:
    """Whether an answer names the listed version. It raises an error if the answer is of another."""
    wanted, *shown = (mark.removeprefix("W/").strip('"') for mark in (listed.mark, *filter(None, marks)))
    if wanted and shown and wanted not in shown:
        raise OSError(errno.ESTALE, _CHANGED)
    if str(size) != str(listed.size) and (size is not None or wanted not in shown):
        raise ConnectionError("the answer has the wrong length")  # It may be a page with an error message.
    return wanted in shown


# Trying again


def retried(name: str, call: Callable[[Any, str], _Result]) -> _Result:
    """Call this with a file system and the URL. It raises a ConnectionError if a later run may succeed."""
    from tenacity import Retrying, retry_if_exception

    failures: list[BaseException] = []  # without those for a rate limit

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, Exception) and isinstance(_explained(name, error), ConnectionError)

    def wait(state: Any) -> float:
        pause, is_limit = _pause_in(state.outcome.exception())
        return max(_FIRST_WAIT * 2 ** min(state.attempt_number - 1, 3), pause if is_limit else min(pause, 60))

    def stop(state: Any) -> bool:
        pause, is_limit = _pause_in(error := state.outcome.exception())
        if is_limit:
            _limited.append(now := time.monotonic())
            return now + pause - min(_limited, default=now) > _MOST_LIMITED_SECONDS
        failures.append(error)
        return len(failures) >= _TRIES or state.seconds_since_start - state.idle_for > _MOST_SECONDS

    if len(_failed) >= _MOST_FAILED:
        raise OSError(errno.ECONNABORTED, f"it was not tried, as {_MOST_FAILED} files in a row failed", name)
    system, retry = _file_system(name.partition(":")[0], os.getpid()), retry_if_exception(may_pass)
    retrying = Retrying(
        retry=retry, wait=wait, stop=stop, before_sleep=partial(_announce, name), reraise=True
    )
    try:
        result = retrying(call, system, _url_of(name))
    except Exception as error:  # each library has errors of its own
        _failed.update([name] * may_pass(error))
        raise _explained(name, error) from None
    _failed.clear()
    _limited.clear()
    return result


def in_time(call: Callable[[], _Result], seconds: float) -> _Result:
    with ThreadPool(1) as thread:
        return thread.apply_async(call).get(seconds)


def _announce(name: str, state: Any) -> None:
    """Explain a wait that would look like a hang."""
    error, seconds = state.outcome.exception(), state.next_action.sleep
    if (_pause_in(error)[0] or _is_slow(error)) and time.monotonic() > _quiet_until[0]:
        _quiet_until[0] = time.monotonic() + seconds
        log.warning(f"{cause_of(_explained(name, error))}. Trying again in {duration(seconds)}.")


def _is_slow(error: BaseException) -> bool:
    return "Timeout" in type(error).__name__  # Each library has a class of its own.


def _pause_in(error: BaseException) -> tuple[int, bool]:
    """The seconds that the server asks for, and whether for a rate limit. The hub sends no Retry-After."""
    status, headers = _answer_in(error)
    text = headers.get("Retry-After") or headers.get("RateLimit", "") * (status == 429)
    asked = re.search(r"(?:^|;\s*t=)([1-9]\d*)(?:$|;)", text)
    return (int(asked[1]) + 1, status == 429) if asked else (0, False)


def _answer_in(error: BaseException) -> tuple[int, Any]:
    """The status and the headers that aiohttp or the hub's library has kept, or botocore's fields."""
    for answer in (getattr(each, "response", each) for each in (error, error.__cause__)):
        if isinstance(answer, dict):
            return answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), answer.get("Error", {})
        if status := getattr(answer, "status", 0) or getattr(answer, "status_code", 0):
            return status, getattr(answer, "headers", None) or {}
    return 0, {}


def _explained(name: str, error: BaseException) -> OSError:
    """A library's error as an OSError that names the file and the cause, and holds no secret."""
    if name.startswith(HTTP) and isinstance(error, FileNotFoundError):
        error = error.__cause__ or error  # fsspec says that a file is not found, whatever went wrong.
    (status, headers), number = _answer_in(error), getattr(error, "errno", None)
    text = f"the server answers {status}" if status else cause_of(error)
    reason = headers.get("X-Error-Message") or headers.get("Code", "")
    text += f": {reason}" if reason not in text else ""
    is_refusal = isinstance(error, PermissionError) or re.search("Credential|Token", type(error).__name__)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        number, text = errno.ENOENT, "the server does not have it, or does not show it without a login"
    elif status == 412 or type(error).__name__ == "FileExpired":
        number, text = errno.ESTALE, _CHANGED
    elif is_refusal or (400 <= status < 500 and status not in (408, 416, 429)):
        number, text = errno.EACCES, f"access is refused ({text}); your credentials may be wrong or expired"
    elif number not in (errno.ESPIPE, errno.ENOSPC, errno.ESTALE):  # These are our own.
        text = "its rate limit is reached" if status == 429 else text
        text = "the server is silent or very slow" if _is_slow(error) else text
        number, text = errno.ECONNABORTED, f"it cannot be fetched ({text})"
    return OSError(number, without_secrets(text), name)
