"""The store of a file or two for each item, on which the other stores build."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .. import atomic, formats, submodule
from ..hashes import combine, hash_bytes, output_stamp
from ..items import Item, Task, Tensors

if TYPE_CHECKING:
    from . import hdf5, repa, webdataset  # noqa: F401

__getattr__ = partial(submodule, __name__)

Save = Callable[[Item, Tensors], "bytes | list[bytes]"]
Contents = dict[str, bytes]  # a sample's files by their number, or its members by their suffix


class Written(NamedTuple):
    """An item's output, whole and on the disk."""

    digest: int
    stamp: int
    size: int


class Sink:
    """Takes an item's samples, in any order, and stores them as its output. A plain file has one sample."""

    def __init__(self, store: FileStore, key: str) -> None:
        self._store, self._key = store, key

    def add(self, task: Task, feature: Tensors) -> None:
        """The feature is valid only during the call."""
        self.contents = self._store.serialise(task, feature)

    def skip(self, task: Task) -> None:
        """Leave out a sample that has failed."""

    def seal(self) -> Written:
        """Put the output on the disk, whole, under its name."""
        data = list(self.contents.values())
        stats = atomic.write_together(self._store.paths(self._key), data)
        return Written(combine(*map(hash_bytes, data)), output_stamp(stats), sum(map(len, data)))

    def discard(self) -> None:
        """Remove what has been written of the output."""


class FileStore:
    """See `Files` for the arguments."""

    unit = "item"
    reads: Literal["image", "text"] | None = None  # if items are shards: which member the model reads
    adoptable = True  # whether outputs with no record can be compared with what a run computes
    input_is_incomplete = False  # its input is another cache, whose job has not finished
    generation = ""  # of the cache's settings and models, once it is attached

    def __init__(
        self,
        root: Path,
        save: Save,
        names: Callable[[str], Sequence[str]] = lambda key: [key],
        listing: Callable[[Path], Iterable[str]] | None = None,
        summary: Callable[[Iterable[Item]], dict[str, bytes]] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        self.root, self._prefix = root, os.path.join(root, "")
        self._save, self._names = save, names
        self._listing, self._summary, self._classes = listing, summary, classes
        self.has_index = summary is not None

    # One item

    def paths(self, key: str) -> list[str]:
        """The output's files. The empty key, which a row that cannot be used may have, has no files."""
        names = map(str, self._names(key)) if key else ()
        return [name if name[:1] == "/" else self._prefix + name for name in names]

    def sink(self, task: Task) -> Sink:
        """For the output of this task, which is the first of its tasks to arrive."""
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
        """The tensors in one file, which has a format of `formats` or is safetensors."""
        if data[8:10] != b'{"':
            return formats.load(data)
        from safetensors.torch import load

        return load(data)

    def reusable(self, task: Task) -> Contents:
        """The features of a prepared sample, if the output that is redone already holds them."""
        return {}

    def prevent_reuse(self, items: Iterable[Item]) -> None:
        """Make `reusable` find nothing in these outputs, also in a later run."""

    def table_fault(self, item: Item, digest: int, *, deep: bool) -> str:
        """Whether the sample table of a whole output is "missing" or "damaged". Only shards have one."""
        return ""

    def set_aside(self, key: str) -> list[str]:
        """Rename what there is of an output, so that no trainer reads it. Gives the new names."""
        if not key.endswith("/"):
            return [atomic.set_aside(path) for path in self.paths(key) if os.path.isfile(path)]
        names = (name for *_, names in os.walk(self.root / key) for name in names)
        is_the_users = any(name[0] != "." and not name.endswith(".stale") for name in names)
        return [] if is_the_users else [atomic.set_aside(str(self.root / key))]

    # The whole cache

    def listing(self) -> Iterable[str] | None:
        """The keys that a trainer finds, with `name/` for a stray class. None if it goes by a list."""
        return None if self._listing is None else self._list(self._listing)

    def _list(self, listing: Callable[[Path], Iterable[str]]) -> Iterator[str]:
        yield from listing(self.root)
        if self._classes is not None and self.root.is_dir():
            folders = {entry.name for entry in os.scandir(self.root) if entry.is_dir()} - set(self._classes)
            yield from (f"{name}/" for name in folders if name[0] != "." and not name.endswith(".stale"))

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
        return [name for name in self._classes or () if not (self.root / name).is_dir()]

    def set_up(self, share: tuple[int, int]) -> None:
        """Called on rank 0, before any rank writes."""
        for name in self.lacking():  # a class without outputs still takes a label
            (self.root / name).mkdir(parents=True, exist_ok=True)

    # Files that sum the cache up, written when a job ends

    def index(
        self, finished: Iterable[tuple[Item, int, int]], complete: bool, models: dict[str, str]
    ) -> dict[str, bytes]:
        """From each finished item with its count of samples and its digest, and the models' fingerprints."""
        return self._summary(item for item, *_ in finished) if self._summary else {}

    def index_says(self, name: str, content: bytes) -> bool:
        return (self.root / name).is_file() and atomic.read_shared(self.root / name) == content

    def index_promises(self, items: Iterable[Item]) -> bool:
        """Whether the index on the disk calls any of these items finished, or the whole cache complete."""
        return False

    def summary_paths(self) -> list[Path]:
        """Files that must go while outputs change: after a kill they would give new ones old labels."""
        return [self.root / name for name in self._summary(())] if self._summary else []

    def facts(self) -> dict[str, Any]:
        """What all outputs must have in common, beyond the recipe's settings and models."""
        return {}

    def facts_on_disk(self) -> dict[str, Any]:
        return {}

    # For a store whose outputs are found through links

    def attach(self, cache_id: str, number: int) -> None:
        """Called on every rank, before it looks at outputs. No other rank of any share has this number."""

    def cache_id_on_disk(self) -> str:
        return ""

    def is_linked(self, key: str) -> bool:
        return True

    def link(self, keys: Sequence[str]) -> None:
        """Let readers find these finished outputs."""

    def unlink(self, keys: Iterable[str], share: tuple[int, int]) -> None:
        """Drop the links to those of these outputs that are not there."""


class Files:
    """Stores each item's feature at `root / key`.

    name:         names the record, as several caches may share a root.
    save:         the bytes of an item's file, or a list of them. It runs in a worker process.
    paths:        the names of an item's files, from its key.
    listing:      the keys that a trainer finds by listing the root. --check fails on any that is not an item.
    summary:      files to write at the end, by name, from the finished items.
    classes:      the root's subfolders, where a trainer numbers them for labels.
    shares_root:  lists with no output in common are separate caches, though their root is one.
    """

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
    ) -> None:
        self.root = Path(os.path.abspath(root))
        self.record_folder = self.root / ".featcache" / name
        self.shares_root = shares_root
        self._store: Callable[[], FileStore] = partial(
            FileStore, self.root, save, paths, listing, summary, classes
        )

    def open(self) -> FileStore:
        """The store through which the loop writes and reads this layout."""
        return self._store()


def files_under(folder: Path, suffix: str | tuple[str, ...]) -> Iterator[str]:
    """The paths, from `folder`, of the visible files with this ending in any case, less those set aside."""
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if name[0] != "." and not name.endswith(".stale")]
        prefix = f"{parent}/".removeprefix(f"{folder}/")
        yield from (prefix + name for name in names if name.lower().endswith(suffix) and name[0] != ".")
