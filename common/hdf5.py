"""The layout for large arrays, which plain h5py reads as `File("rank_0.h5")[name][()]`."""

from pathlib import Path

from ._stores.hdf5 import Hdf5Store
from .layouts import Files


class LinkedHdf5(Files):
    """Stores each item's `feature["map"]`, a matrix, under its key."""

    def __init__(self, root: Path, name: str, *, compress: bool) -> None:
        super().__init__(root, name, lambda *_: b"")
        self._store = lambda: Hdf5Store(self.root, compress)
