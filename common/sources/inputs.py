"""All access to input files. The readers open, measure and list files only through this module."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from typing import TypeVar, cast

from braceexpand import braceexpand

from .. import atomic, folders, hashes
from ..errors import UsageError
from ..items import Item, input_digest, input_stamp
from ..messages import without_secrets
from . import remote
from .names import is_video

_Result = TypeVar("_Result")

is_url = atomic.is_url
is_folder = os.path.isdir
size = os.path.getsize
listing = folders.walk
has_entries = atomic.has_entries
read = hashes.read_file


def exists(path: str) -> bool:
    return remote.can_be_read(path) if is_url(path) else os.path.exists(path)


def open_file(path: str) -> BufferedReader:
    return cast(BufferedReader, remote.File(path)) if is_url(path) else hashes.open_input(path)


def fetch_ahead(path: str, ranges: Iterable[tuple[int, int]] | None = None) -> None:
    """Say which bytes of a file will be read next: each range's start and end, or else all."""
    if is_url(path):
        remote.fetch_ahead(path, ranges)


def each(function: Callable[[str], _Result], paths: list[str]) -> Iterator[_Result]:
    """Like `map`, but it waits for several answers of a server at once."""
    return (remote.in_threads if is_url(paths[0]) else map)(function, paths)


def stamp(item: Item) -> int:
    return hashes.combine(item.path, version(item.path)) if is_url(item.path) else input_stamp(item)


def digest(item: Item, file_hashes: Iterable[int] | None = None) -> int:
    """The same wherever the file lies."""
    if is_url(item.path):
        remote.fetch_ahead(item.path, None)
        file_hashes = [hashes.hash_content(open_file(item.path))]
    return input_digest(item, file_hashes)


def version(path: str) -> int:
    """A number that changes when the file is edited."""
    if is_url(path):
        return hashes.combine(*remote.version(path))
    stat = os.stat(path)
    return hashes.combine(stat.st_size, stat.st_mtime_ns)


def content_hash(path: str) -> int:
    """A file that is unreadable or too large gives 0: its sample fails, but its shard still has a digest."""
    return hashes.hash_member(path, any_size=is_video(path))


def matching(pattern: str) -> list[str]:
    """The absolute paths, or the URLs without their secrets, for a file's name, a glob or a brace pattern."""
    try:
        globs = [pattern] if os.path.exists(pattern) else list(braceexpand(pattern))
    except ValueError:
        raise UsageError(f"--data-path {without_secrets(pattern)}: its braces do not match.") from None
    if is_url(pattern):
        return remote.matching(*globs)
    paths: list[str] = []
    for one in globs:
        # A missing file that a brace pattern names is kept, so that it is reported as a failure.
        paths += [one] if exists(one) or not glob.has_magic(one) else sorted(glob.glob(one, recursive=True))
    paths = [os.path.abspath(path) for path in paths if not is_folder(path)]
    if not any(map(os.path.isfile, paths)):
        raise UsageError(
            f"No file matches {without_secrets(pattern)}. "
            "Give one folder or file, or a quoted glob or brace pattern."
        )
    return list(dict.fromkeys(paths))


def names_in(folder: str, pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, root_dir=folder))


def files_under(folder: str) -> Iterator[str]:
    """The visible files, for a message. Skips caches in subfolders, and folders that cannot be listed."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith(".") and not is_folder(os.path.join(parent, name, ".featcache"))
        )
        yield from (os.path.join(parent, name) for name in sorted(names) if not name.startswith("."))
