"""All access to input files. The readers open, measure and list files only through this module."""

import glob
import os
from collections.abc import Iterator

from braceexpand import braceexpand

from .. import folders
from .._disk import files, identity
from ..errors import UsageError
from .names import is_video

exists = os.path.exists
is_folder = os.path.isdir
size = os.path.getsize
listing = folders.walk
has_entries = files.has_entries
open_file = identity.open_input
read = identity.read_file
stamp = identity.input_stamp
digest = identity.input_digest


def version(path: str) -> int:
    """A number that changes when the file is edited."""
    stat = os.stat(path)
    return identity.combine(stat.st_size, stat.st_mtime_ns)


def content_hash(path: str) -> int:
    """A file that is unreadable or too large gives 0: its sample fails, but its shard still has a digest."""
    return identity.hash_member(path, any_size=is_video(path))


def matching(pattern: str) -> list[str]:
    """The absolute paths for a file's name, a glob or a brace pattern."""
    try:
        globs = [pattern] if exists(pattern) else list(braceexpand(pattern))
    except ValueError:
        raise UsageError(f"--data-path {pattern}: its braces do not match.") from None
    paths: list[str] = []
    for one in globs:
        # A missing file that a brace pattern names is kept, so that it is reported as a failure.
        paths += [one] if exists(one) or not glob.has_magic(one) else sorted(glob.glob(one, recursive=True))
    paths = [os.path.abspath(path) for path in paths if not is_folder(path)]
    if not any(map(os.path.isfile, paths)):
        raise UsageError(
            f"No file matches {pattern}. Give one folder or file, or a quoted glob or brace pattern."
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
