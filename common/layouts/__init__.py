"""A layout names, writes, reads and lists a cache's outputs. This one has a file or two for each item."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import atomic, formats, submodule
from ..hashes import combine, hash_bytes, output_stamp
from ..items import Item, Task, Tensors

if TYPE_CHECKING:
    from . import hdf5, musubi, repa, webdataset  # noqa: F401

__getattr__ = partial(submodule, __name__)

Contents = dict[str, bytes]  # a sample's files by their number, or its members by their suffix
Finished = Iterable[tuple[Item, int, int]]  # each finished item, its count of samples, and its digest


class Written(NamedTuple):
    """An item's output, whole and on the disk."""

    digest: int
    stamp: int
    size: int


class Sink:
    """Takes an item's samples, in any order, and stores them as its output. A plain file has one sample."""

    def __init__(self, layout: Files, key: str) -> None:
        self._layout, self._key = layout, key

    def add(self, task: Task, feature: Tensors) -> None:
        """The feature is valid only during the call."""
        self._contents = self._layout.serialise(task, feature)

    def skip(self, task: Task) -> None:
        """Leave out a sample that has failed."""

    def seal(self) -> Written:
        """Put the output on the disk, whole, under its name."""
        data = list(self._contents.values())
        stats = atomic.write_together(self._layout.paths(self._key), data)
        return Written(combine(*map(hash_bytes, data)), output_stamp(stats), sum(map(len, data)))

    def remove_old_copy(self) -> None:
        """Delete what was set aside until this output would be in place."""
        for path in self._layout.all_paths(self._key):
            Path(path + atomic.OLD_COPY).unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove what has been written of the output."""


class Files:
    """Stores each item's feature at `root / key`.

    name:         names the record.
    save:         gives the bytes of an item's file, or a list of them. It runs in a worker process.
    paths:        gives the names of an item's files, from its key.
    listing:      gives the keys that a trainer finds by listing the root. Any that is no item is a stray.
    summary:      gives files to write at the end, by name, from the finished items.
    classes:      the root's subfolders, where a trainer numbers them for labels.
    shares_root:  other caches that say so too may lie in the same root.
    per_list:     lists with no output in common are separate caches, each with its own record.
    """

    unit = "item"
    input_is_incomplete = False  # whether the input is another cache, whose job has not finished

    def __init__(
        self,
        root: str | os.PathLike[str],
        name: str,
        save: Callable[[Item, Tensors], bytes | list[bytes]],
        paths: Callable[[str], Sequence[str]] = lambda key: [key],
        *,
        listing: Callable[[Path], Iterable[str]] | None = None,
        summary: Callable[[Iterable[Item]], dict[str, bytes]] | None = None,
        classes: Sequence[str] | None = None,
        shares_root: bool = False,
        per_list: bool = False,
    ) -> None:
        self.root, self.name = Path(os.path.abspath(root)), name
        self.shares_root, self.per_list = shares_root or per_list, per_list
        self.can_have_strays = listing is not None
        self._prefix, self._save, self._names = os.path.join(self.root, ""), save, paths
        self._listing, self._summary, self.classes = listing, summary, classes
        self.fingerprints: dict[str, str] = {}  # of the record's models, from `attach` on

    def attach(self, cache_id: str, generation: str, writer: int) -> None:
        """Each rank calls this before it looks at outputs. No other rank of any job has its `writer`."""

    # One item

    def paths(self, key: str) -> list[str]:
        """The output's files. The empty key, which a row that cannot be used may have, has no files."""
        names = map(str, self._names(key)) if key else ()
        return [name if name[:1] == "/" else self._prefix + name for name in names]

    def all_paths(self, key: str) -> list[str]:
        """The output's files, and those that only describe it."""
        return self.paths(key)

    def sink(self, task: Task) -> Sink:
        """The sink for this task's output. The task is the first of that output to arrive."""
        return Sink(self, task.output)

    def serialise(self, task: Task, feature: Tensors) -> Contents:
        saved = self._save(task.item, feature)
        return {str(n): data for n, data in enumerate(saved if isinstance(saved, list) else [saved], 1)}

    def read(self, item: Item) -> Iterator[tuple[str, Contents]]:
        """Each sample of an output: its name there, and what `serialise` gave for it."""
        yield "", {str(n): Path(path).read_bytes() for n, path in enumerate(self.paths(item.key), 1)}

    def parse(self, contents: Contents) -> Tensors:
        """A sample's tensors. Those of a second file get its number after their names."""
        loaded = ((n, self.load(data)) for n, data in contents.items())
        return {
            name if n == "1" else f"{name} {n}": value for n, file in loaded for name, value in file.items()
        }

    def load(self, data: bytes) -> Tensors:
        """The tensors in one file."""
        return formats.load(data)

    def set_aside(self, key: str, *, keep: bool) -> None:
        """Rename an output, so that no trainer reads it. Without `keep`, it goes once it is redone."""
        atomic.set_aside(self.all_paths(key), keep=keep)

    # Only shards have sample tables, through which they lend their features.

    def can_lend(self, key: str) -> bool:
        """Whether an earlier output of this name may hold features to reuse."""
        return False

    def reusable(self, task: Task) -> Contents:
        """The features of a prepared sample, if an earlier output of its name holds them."""
        return {}

    def prevent_reuse(self, keys: Iterable[str] | None) -> None:
        """Make `reusable` find nothing in these outputs and their copies, or with None in any copy."""

    def table_fault(self, item: Item, digest: int, *, deep: bool) -> str:
        """Whether the sample table of a whole output is "missing" or "damaged"."""
        return ""

    # The whole cache

    def listing(self) -> Iterable[str]:
        """The keys that a trainer finds by listing the root."""
        return self._listing(self.root) if self._listing else ()

    def stray_classes(self) -> list[str]:
        """The folders that a trainer would take for classes, although the data set lacks them."""
        if self.classes is None or not self.root.is_dir():
            return []
        folders = {entry.name for entry in os.scandir(self.root) if entry.is_dir()} - set(self.classes)
        return sorted(filter(_is_visible, folders))

    def with_outputs(self, items: Iterable[Item]) -> Iterator[Item]:
        is_folder = lru_cache(4096)(os.path.isdir)  # so that a new cache need not look for every file
        for item in items:
            paths = self.paths(item.key)
            if any(is_folder(path.rpartition("/")[0] or "/") and os.path.exists(path) for path in paths):
                yield item

    def has_outputs(self, items: Iterable[Item]) -> bool:
        return next(self.with_outputs(items), None) is not None

    def lacking(self) -> list[str]:
        """What `set_up` makes, and is not there."""
        return [name for name in self.classes or () if not (self.root / name).is_dir()]

    def set_up(self, subset: tuple[int, int]) -> None:
        """Rank 0 calls this before any rank writes."""
        for name in self.lacking():  # A class without outputs still takes a label.
            (self.root / name).mkdir(parents=True, exist_ok=True)

    def facts(self) -> dict[str, Any]:
        """What all outputs must have in common, beyond the recipe's settings and models."""
        return {}

    def index(self, finished: Finished, expected: int | None, *, ready: bool) -> dict[str, bytes]:
        """The files that sum the cache up. `expected` counts all items, and is None while outputs change.

        A summary must go at that time, or after a kill it would give new outputs old labels. b"" removes it.
        Until the cache is `ready`, its name ends in .partial, so that no trainer takes a part for the whole.
        """
        if not self._summary:
            return {}
        files = self._summary(() if expected is None else (item for item, *_ in finished))
        written = None if expected is None else "" if ready else ".partial"
        return {name + end: files[name] * (end == written) for name in files for end in ("", ".partial")}

    def index_says(self, name: str, content: bytes) -> bool:
        return (atomic.read_shared(self.root / name) if (self.root / name).is_file() else b"") == content

    # Only HDF5's outputs are found through links.

    def cache_id_on_disk(self) -> str:
        return ""

    def is_linked(self, key: str) -> bool:
        return True

    def link(self, keys: Sequence[str]) -> None:
        """Let readers find these finished outputs."""

    def unlink(self, keys: Iterable[str], subset: tuple[int, int]) -> None:
        """Drop the links to those of these outputs that are not there."""


def files_under(folder: Path, suffix: str | tuple[str, ...]) -> Iterator[str]:
    """The paths, from `folder`, of the visible files with this ending in any case, less those set aside."""
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = filter(_is_visible, subfolders)
        prefix = f"{parent}/".removeprefix(f"{folder}/")
        yield from (prefix + name for name in names if name.lower().endswith(suffix) and _is_visible(name))


def _is_visible(name: str) -> bool:
    return name[0] != "." and not name.endswith(atomic.STALE)
