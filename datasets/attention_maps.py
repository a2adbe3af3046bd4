"""Read attention maps from `rank_<r>.h5`: links to part files, or the maps themselves (DeCLIP)."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import Dataset

from ._files import StrPath, reading
from ._packed import Column, PackedRows
from ._record import require_ready

_RANK_FILE = re.compile(r"rank_[0-9]+\.h5")


class AttentionMaps(Dataset[tuple[str, torch.Tensor]]):
    """An item is an image's name and its float16 map (N, N), in order of name.

    No file stays open between items, so that workers may be forked or spawned.
    """

    def __init__(self, cache_dir: StrPath, *, allow_partial: bool = False) -> None:
        self.cache_dir = os.path.abspath(cache_dir)
        require_ready(self.cache_dir, "sd-attention", allow_partial)
        places: dict[str, tuple[str, str]] = {}
        for rank_file in sorted(filter(_RANK_FILE.fullmatch, os.listdir(self.cache_dir))):
            with reading(path := os.path.join(self.cache_dir, rank_file)), _open(path) as file:
                for name, place in _places(file, rank_file):
                    places.setdefault(name, place)  # DeCLIP's sampler gives a few images to two ranks
        if not places:
            raise FileNotFoundError(f"{self.cache_dir} has no rank_<r>.h5 with maps in it")
        self._rows = PackedRows((name, *places[name]) for name in sorted(places))
        self.names = Column(self._rows, itemgetter(0))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        name, file_name, inner_path = self._rows[range(len(self))[index]]
        with reading(path := os.path.join(self.cache_dir, file_name)), _open(path) as file:
            return name, torch.from_numpy(file[inner_path][()])

    def map_of(self, name: str) -> torch.Tensor:
        """The map of the image with this name, for a data set that has its own order."""
        index = bisect_left(Column(self._rows, itemgetter(0)), name)
        if index == len(self) or self._rows[index][0] != name:
            raise KeyError(f"{self.cache_dir} has no map for {name!r}")
        return self[index][1]


def _open(path: str) -> Any:
    """Open without a lock. A finished file never changes, and some network file systems have no locks."""
    import h5py

    return h5py.File(path, "r", locking=False)


def _places(group: Any, rank_file: str, prefix: str = "") -> Iterator[tuple[str, tuple[str, str]]]:
    """Each map's name, with its file and its path in that file. Links are read, not followed."""
    import h5py

    for key in group:
        name, link = prefix + key, group.get(key, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            yield name, (link.filename, link.path)
        elif group.get(key, getclass=True) is h5py.Group:
            yield from _places(group[key], rank_file, f"{name}/")
        else:
            yield name, (rank_file, name)
