"""The files under a folder or in a zip."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from ..hashes import open_input, read_file
from . import names

_CACHES = ("ddt", "repa", "webdataset")  # Each has its folder to itself.


@dataclass(frozen=True)
class Tree:
    root: str
    folders: dict[str, str]  # in order; each folder's file names are joined by "/", as there may be millions
    read: Callable[[str], bytes] = read_file  # takes a path that starts with the root
    split_depth: int | None = None  # which part of a path is a split's folder
    train_classes: tuple[str, ...] = ()  # the classes of the split train, even if another is taken

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        """Each folder's path under the root, with the paths of its files."""
        return ((folder, self.files(folder)) for folder in self.folders)

    def files(self, folder: str) -> list[str]:
        prefix = folder and f"{folder}/"
        return [prefix + name for name in self.folders[folder].split("/") if name]

    def paths(self, extensions: tuple[str, ...] = ()) -> Iterator[str]:
        for folder, joined in self.folders.items():
            if not extensions:
                yield from self.files(folder)
            elif ".jpg" in extensions or any(map(joined.lower().__contains__, extensions)):  # Most have none.
                yield from (path for path in self.files(folder) if names.ends_with(path, extensions))

    def folders_with(self, extensions: tuple[str, ...]) -> list[str]:
        return [folder for folder, files in self if any(names.ends_with(path, extensions) for path in files)]

    def only(self, keeps: Callable[[str], object]) -> Tree:
        """Keep some of the files. A folder that loses all of its own goes too, so that it is no class."""
        kept = {folder: "/".join(map(posixpath.basename, filter(keeps, files))) for folder, files in self}
        return replace(
            self, folders={each: kept[each] for each in kept if kept[each] or not self.folders[each]}
        )

    def under(self, top: str) -> Tree:
        inside = (folder for folder in self.folders if f"{folder}/".startswith(f"{top}/"))
        folders = {folder[len(top) + 1 :]: self.folders[folder] for folder in inside}
        return replace(self, root=f"{self.root}/{top}", folders=folders, split_depth=None)


def walk(root: str | Path) -> Tree:
    """List a folder, without what is hidden or a system's own, and without our caches in it."""
    top = os.path.abspath(root)

    def visit(folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        path = os.path.join(top, folder)
        if (real := os.path.realpath(path)) in above:  # A link to a parent folder would loop for ever.
            return
        with os.scandir(path) as entries:
            found = {entry.name: entry.is_dir() for entry in entries}
        is_cache = ".featcache" in found and any(
            os.path.isdir(f"{path}/.featcache/{each}") for each in _CACHES
        )
        if folder and is_cache:
            return
        visible = sorted(name for name in found if not names.is_system(name))
        files = (name for name in visible if not found[name])
        yield folder, "/".join(name for name in files if "." in name or _is_image(os.path.join(path, name)))
        for name in filter(found.get, visible):
            yield from visit(posixpath.join(folder, name), (*above, real))

    try:
        return Tree(top, dict(sorted(visit("", ()))))
    except OSError as error:  # Skipping a folder would shift every later index.
        raise UsageError(
            f"Cannot list {error.filename}: {error.strerror}. Fix it, or move it away."
        ) from None


def _is_image(path: str) -> bool:
    os.stat(path)  # A broken link may be a class on a disk that is not mounted.
    with suppress(OSError), open_input(path) as file:
        return bool(names.STILL.match(file.read(32)))
    return False
