"""Input files, on a disk or on a server: how to find and open them, and what their names say."""

import glob
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from io import BufferedReader
from typing import Any, cast

from braceexpand import braceexpand

from .. import folders, hashes
from ..atomic import is_url
from ..errors import UsageError
from ..items import Item, input_stamp
from ..messages import counted, remarks, some, without_secrets
from . import remote

IMAGE_EXTENSIONS = (*folders.IMAGE_EXTENSIONS, ".jfif", ".heic", ".heif")
VIDEO_EXTENSIONS = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif", ".m4v")
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS + VIDEO_EXTENSIONS

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?:ing)?(?![a-z])", re.IGNORECASE)


# Finding and opening files


def matching(pattern: str) -> list[str]:
    """The absolute paths, or the URLs without their secrets, for a file's name, a glob or a brace pattern."""
    try:
        globs = [pattern] if os.path.exists(pattern) else list(braceexpand(pattern))
    except ValueError:
        raise UsageError(f"--data-path {without_secrets(pattern)}: its braces do not match.") from None
    if is_url(pattern):
        remote.forget()
        return remote.matching(*globs)
    paths: list[str] = []
    for one in globs:
        # A missing file that a brace pattern names is kept, so that it is reported as a failure.
        paths += [one] if exists(one) or not glob.has_magic(one) else sorted(glob.glob(one, recursive=True))
    paths = [os.path.abspath(path) for path in paths if not os.path.isdir(path)]
    if not any(map(os.path.isfile, paths)):
        raise UsageError(
            f"No file matches {without_secrets(pattern)}. "
            "Give one folder or file, or a quoted glob or brace pattern."
        )
    return list(dict.fromkeys(paths))


def exists(path: str) -> bool:
    return remote.can_be_read(path) if is_url(path) else os.path.exists(path)


def open_file(path: str) -> BufferedReader:
    return cast(BufferedReader, remote.File(path)) if is_url(path) else hashes.open_input(path)


def prefetch(path: str, ranges: Iterable[tuple[int, int]] | None = None) -> None:
    """Say which bytes of a file will be read next: each range's start and end, or else all."""
    if is_url(path):
        remote.fetch_ahead(path, ranges)


def map_files(function: Callable[[str], Any], paths: list[str]) -> Iterator[Any]:
    """This works like `map`, but it waits for several answers of a server at once."""
    return (remote.in_threads if is_url(paths[0]) else map)(function, paths)


def version(path: str) -> int:
    """A number that changes when the file is edited."""
    if is_url(path):
        return hashes.combine(*remote.version(path))
    stat = os.stat(path)
    return hashes.combine(stat.st_size, stat.st_mtime_ns)


def stamp(item: Item) -> int:
    return hashes.combine(item.path, version(item.path)) if is_url(item.path) else input_stamp(item)


def content_hash(path: str) -> int:
    """A file that is unreadable or too large gives 0: its sample fails, but its shard still has a digest."""
    return hashes.hash_member(path, any_size=is_video(path))


def glimpse(path: str) -> int:
    """A hash of a file's size and of 4 KiB from its middle, which tells photos apart. 0 if unreadable."""
    try:
        with hashes.open_input(path) as file:
            size = os.fstat(file.fileno()).st_size
            return hashes.combine(size, hashes.hash_bytes(os.pread(file.fileno(), 4096, size // 2)))
    except OSError:
        return 0


# What a file's name says


def extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_EXTENSIONS)


def sample_key(name: str) -> str:
    """The key for a file's path. WebDataset ends a key at the first dot, and skips a top `__folder__`."""
    return re.sub(r"^_+(?=_[^/]*__/)", "", posixpath.splitext(name)[0].replace(".", "_"))


def unique_names(paths: list[str]) -> list[str]:
    """The file names that shards are named after. Two files of one name get their folders as a prefix."""
    paths = list(map(posixpath.normpath, paths))  # `commonpath` would shorten a URL's two slashes too.
    names = list(map(posixpath.basename, paths))
    counts, shared = Counter(names), len(posixpath.commonpath(paths).rstrip("/")) + 1
    return [
        name if counts[name] == 1 else path[shared:].replace("/", "-")
        for path, name in zip(paths, names, strict=True)
    ]


def splits_among(paths: list[str]) -> list[str]:
    """The splits, if there are several and every path names one. `train` alone may be a class of vehicle."""
    found = _split_matches(paths)
    splits = sorted({match[1].lower() for match in found})
    return splits if len(splits) > 1 and len(found) == len(paths) else []


def warn_of_splits(location: str, paths: list[str]) -> None:
    if splits := splits_among(paths):
        remarks.append(
            f"Warning: the splits {', '.join(splits)} of {location} go into one cache. "
            "To train on one split, give only that split as --data-path."
        )


def refuse_splits(root: str, parquet_names: list[str]) -> None:
    splits = {match[1].lower(): match for match in _split_matches(parquet_names)}
    if len(splits) > 1:
        match = splits.get("train") or splits[min(splits)]
        rest = re.sub(r"\d[^/]*$", "*.parquet", match.string[match.end() :])
        raise UsageError(
            f"{root} holds the splits {', '.join(sorted(splits))}. "
            f"Choose with a pattern, such as --data-path '{root}/{match.string[: match.end()]}{rest}'."
        )


def _split_matches(paths: list[str]) -> list[re.Match[str]]:
    """Search below the folder that all the paths share, since its name cannot tell them apart."""
    shared = len(posixpath.commonpath(paths)) if paths else 0
    return [match for path in paths if (match := _SPLIT.search(path, shared))]


# Names in messages


def listed(names: Collection[str]) -> str:
    """Names of columns or members, cut short for a message."""
    return some([name[:40] for name in list(names)[:20]], len(names)) or "none"


def counted_files(names: list[str]) -> str:
    """The count, with examples. One example of each extension comes before a second of any."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(extension(name), []).append(name)
    examples = [name for turn in range(3) for group in groups.values() for name in group[turn : turn + 1]]
    return f"{counted(len(names), 'file')} ({some(examples[:5], len(names))})" if names else "no files"


def report_unread(names: list[str], what_is_read: str) -> None:
    if names:
        remarks.append(f"Warning: only {what_is_read} are read. Left out: {counted_files(names)}")
