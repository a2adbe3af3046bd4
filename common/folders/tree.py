"""The files under a folder or in a zip, and the rules for which of them are the data."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from ..errors import UsageError
from ..hashes import open_input, read_file
from ..messages import counted, remarks, some
from . import names, splits

_OTHER_IMAGES = (
    ".jxl",
    ".psd",
    ".exr",
    ".tga",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".raf",
    ".orf",
    ".rw2",
)
_CACHES = ("ddt", "repa", "webdataset")  # Each has its folder to itself.


@dataclass(frozen=True)
class Tree:
    root: str
    folders: dict[str, str]  # in order; each folder's file names are joined by "/", as there may be millions
    read: Callable[[str], bytes] = read_file  # takes a path that starts with the root
    split_depth: int | None = None  # which part of a path is a split's folder
    train_classes: tuple[str, ...] = ()  # the subfolders of the split train, even if another is taken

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

    def of_split(self, choice: splits.Choice, extensions: tuple[str, ...]) -> Tree:
        """Keep the folders of the chosen split. Images are splits only if all in their folder name one."""
        places, by_file = [], set()
        for folder in self.folders_with(extensions):
            images = [path for path in self.files(folder) if names.ends_with(path, extensions)]
            if all(splits.parse(posixpath.basename(path))[0] for path in images):
                by_file.update(images)
            places += images if images[0] in by_file else [folder]
        taken, depth = set(choice.among_paths(self.root, places)), splits.depth_among(places)
        if depth is None:
            return self
        parts = [folder.split("/") for folder in self.folders]
        below = (each[depth:] for each in parts if len(each) == depth + 2)
        train_classes = tuple(sorted({name for split, name in below if splits.parse(split)[0] == "train"}))
        tops = {tuple(place.split("/")[: depth + 1]) for place in taken}
        folders = {
            folder: self.folders[folder]
            for folder, each in zip(self.folders, parts, strict=True)
            if not folder or len(each) <= depth or tuple(each[: depth + 1]) in tops
        }
        left_out = by_file - taken
        left_out.update(*(self.files(folder) for folder in set(places) - taken if folder in folders))
        tree = replace(self, folders=folders, split_depth=depth, train_classes=train_classes)
        return tree.only(lambda path: path not in left_out) if left_out else tree

    def without_companions(self, extensions: tuple[str, ...]) -> Tree:
        if not (found := names.companions(self.paths, extensions)):
            return self
        remarks.append(
            f"Left out, as masks, thumbnails or copies of other images: {counted_files(sorted(found))}"
        )
        # A folder of masks may hold some whose images are gone. It is no class either.
        masks = {posixpath.dirname(path) for path in found} - set(map(posixpath.dirname, found.values()))
        masks = {folder for folder in masks if names.names_companions(folder)}
        tree = self.only(lambda path: path not in found and posixpath.dirname(path) not in masks)
        above = {parent for folder in masks for parent in parents(folder)}
        above -= {parent for folder in tree.folders_with(extensions) for parent in parents(folder)}
        return replace(tree, folders={each: tree.folders[each] for each in tree.folders if each not in above})

    def unreadable_data(self, extensions: tuple[str, ...]) -> list[str]:
        """Archives and pictures that are not of these kinds, unless they are there in another form too."""
        kinds = (*_OTHER_IMAGES, *names.ARCHIVE_EXTENSIONS)
        others = [path for path in self.paths(kinds) if not names.ends_with(path, extensions)]
        stems = {*self.folders, *map(names.stem, self.paths(extensions))} if others else set()
        return [path for path in others if names.stem(path).removesuffix(".tar") not in stems]


def parents(folder: str) -> Iterator[str]:
    """a/b gives a and a/b."""
    return accumulate(folder.split("/"), posixpath.join)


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


# What a run leaves out


def refuse_left_out(
    root: str, left_out: Collection[str], read: Collection[str], advice: str, *, tolerant: bool = True
) -> None:
    """Stop if the files that a run would leave out may be the data, as they are many or large."""

    def size(path: str) -> int:
        with suppress(OSError):
            return os.path.getsize(os.path.join(root, path))
        return 0

    if tolerant and len(left_out) <= min(100, max(2, len(read) // 10)):
        lost = sum(map(size, left_out))
        if not lost or any(total > lost for total in accumulate(map(size, read))):
            return
    raise UsageError(
        f"In {root}, this run would read {counted_files(read)}, and leave out {counted_files(left_out)}, "
        f"which may be the data. {advice}"
    )


def report_left_out(paths: Collection[str], what_is_read: str) -> None:
    if paths:
        remarks.append(f"Only {what_is_read} are read. Left out: {counted_files(paths)}")


def counted_files(paths: Collection[str]) -> str:
    """The count, with examples. One example of each extension comes before a second of any."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(names.extension(path), []).append(path)
    examples = [path for turn in range(3) for group in groups.values() for path in group[turn : turn + 1]]
    return f"{counted(len(paths), 'file')} ({some(examples[:5], len(paths))})" if paths else "no files"
