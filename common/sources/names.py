"""Names of files: the kind, key and split that they show, and how messages list them."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection

from ..errors import UsageError
from ..folders import IMAGE_EXTENSIONS as _IMAGE_FOLDERS
from ..messages import counted, remarks, some

IMAGE_EXTENSIONS = (*_IMAGE_FOLDERS, ".jfif", ".heic", ".heif")
VIDEO_EXTENSIONS = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif", ".m4v")
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS + VIDEO_EXTENSIONS

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?:ing)?(?![a-z])", re.IGNORECASE)


def extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_EXTENSIONS)


def path_under(folder: str, cell: str) -> str:
    """The file that a table's cell names. The table may come from Windows."""
    return posixpath.normpath(posixpath.join(folder, cell.strip().replace("\\", "/")))


def sample_key(name: str) -> str:
    """The key for a file's path. WebDataset ends a key at the first dot, and skips a top `__folder__`."""
    return re.sub(r"^_+(?=_[^/]*__/)", "", posixpath.splitext(name)[0].replace(".", "_"))


def prefixes(paths: list[str]) -> list[str]:
    """What each file's shards are named with, before its own name: its folder, if another has that name."""
    paths = list(map(posixpath.normpath, paths))  # `commonpath` would shorten a URL's two slashes too
    counts, shared = Counter(map(posixpath.basename, paths)), len(posixpath.commonpath(paths).rstrip("/")) + 1
    return [
        path[shared : path.rfind("/") + 1].replace("/", "-") * (counts[posixpath.basename(path)] > 1)
        for path in paths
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
    """Searches below the folder that all the paths share, since its name cannot tell them apart."""
    shared = len(posixpath.commonpath(paths)) if paths else 0
    return [match for path in paths if (match := _SPLIT.search(path, shared))]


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
