"""The ordinary layout: a file or two for each item. The HDF5 and tar layouts build on it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ._stores.files import FileStore
from .items import Item, Tensors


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
