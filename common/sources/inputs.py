"""Input files, on a disk or on a server: how to find and open them, and what their names say."""

import glob
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from io import BufferedReader, BytesIO
from typing import Any, cast

from braceexpand import braceexpand

from .. import hashes
from ..atomic import is_url
from ..errors import UsageError
from ..folders import names
from ..items import Item, input_stamp
from ..messages import some, without_secrets
from . import remote

_TABLE_IN_ZIP = re.compile(r"(?is)(.*\.zip)/((?:.*/)?metadata\.\w+)")


# Finding and opening files


def without_braces(pattern: str) -> list[str]:
    try:
        return [pattern] if os.path.exists(pattern) else list(braceexpand(pattern))
    except ValueError:
        raise UsageError(f"--data-path {without_secrets(pattern)}: its braces do not match.") from None


def matching(pattern: str) -> list[str]:
    """The absolute paths, or the URLs without their secrets, for a file's name, a glob or a brace pattern."""
    if is_url(pattern):
        return remote.matching(without_braces(pattern))
    paths: list[str] = []
    for one in without_braces(pattern):
        # A missing file that a brace pattern names is kept, so that it is reported as a failure.
        if exists(one) or not glob.has_magic(one):
            paths.append(one)
        else:  # A system's folder counts only where the pattern spells it out.
            spelled = re.split(r"[*?[]", one)[0].rfind("/") + 1
            found = sorted(glob.glob(one, recursive=True))
            paths += (path for path in found if not names.is_system(path[spelled:]))
    paths = [os.path.abspath(path) for path in paths if not os.path.isdir(path)]
    if not any(map(os.path.isfile, paths)):
        raise UsageError(
            f"No file matches {without_secrets(pattern)}. "
            "Give one folder or file, or a quoted glob or brace pattern."
        )
    return list(dict.fromkeys(paths))


def exists(path: str) -> bool:
    return remote.can_be_read(path) if is_url(path) else os.path.exists(path)


def in_zip(table: str) -> tuple[str, str] | None:
    """For a table that lies in a zip: that zip, and the table's name in it."""
    match = _TABLE_IN_ZIP.fullmatch(table)
    return (match[1], match[2]) if match and not os.path.isdir(match[1]) else None


def open_file(path: str) -> BufferedReader:
    if place := in_zip(path):
        from .zips import open_zip

        return BufferedReader(cast(Any, BytesIO(open_zip(place[0]).table(place[1]))))
    return cast(BufferedReader, remote.File(path)) if is_url(path) else hashes.open_input(path)


def prefetch(path: str, ranges: Iterable[tuple[int, int]] | None = None) -> None:
    """Say which bytes of a file will be read next: each range's start and end, or else all."""
    if is_url(path) and not in_zip(path):
        remote.fetch_ahead(path, ranges)


def map_files(function: Callable[[str], Any], paths: list[str]) -> Iterator[Any]:
    """This works like `map`, but it waits for several answers of a server at once."""
    return (remote.in_threads if is_url(paths[0]) else map)(function, paths)


def version(path: str) -> int:
    """A number that changes when the file is edited."""
    path = (in_zip(path) or [path])[0]
    if is_url(path):
        return hashes.combine(remote.version(path).size, remote.version(path).mark)
    stat = os.stat(path)
    return hashes.combine(stat.st_size, stat.st_mtime_ns)


def stamp(item: Item) -> int:
    return hashes.combine(item.path, version(item.path)) if is_url(item.path) else input_stamp(item)


def content_hash(path: str) -> int:
    """A file that is unreadable or too large gives 0: its sample fails, but its shard still has a digest."""
    return hashes.hash_member(path, any_size=names.is_video(path))


def glimpse(path: str) -> int:
    """A hash of a file's size and of 4 KiB from its middle, which tells photos apart. 0 if unreadable."""
    try:
        with hashes.open_input(path) as file:
            size = os.fstat(file.fileno()).st_size
            return hashes.combine(size, hashes.hash_bytes(os.pread(file.fileno(), 4096, size // 2)))
    except OSError:
        return 0


# What a file's name says


def sample_key(name: str) -> str:
    """The key for a file's path. WebDataset ends a key at the first dot, and skips a top `__folder__`."""
    return re.sub(r"^_+(?=_[^/]*__/)", "", posixpath.splitext(name)[0].replace(".", "_"))


def suffix_of(name: str) -> str:
    """An image without an extension is stored as a .jpg. Decoders go by its content."""
    return names.extension(name)[1:] or "jpg"


def unique_names(paths: list[str]) -> list[str]:
    """The file names that shards are named after. Two files of one name get their folders as a prefix."""
    paths = list(map(posixpath.normpath, paths))  # `commonpath` would shorten a URL's two slashes too.
    files = list(map(posixpath.basename, paths))
    counts, shared = Counter(files), len(posixpath.commonpath(paths).rstrip("/")) + 1
    return [
        name if counts[name] == 1 else path[shared:].replace("/", "-")
        for path, name in zip(paths, files, strict=True)
    ]


# Names in messages


def listed(every: Collection[str]) -> str:
    """Names of columns or members, cut short for a message."""
    return some([name[:40] for name in list(every)[:20]], len(every)) or "none"
