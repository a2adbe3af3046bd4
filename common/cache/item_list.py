"""Millions of items in a few buffers, which forked workers share instead of copying."""

import marshal
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from ..errors import UsageError
from ..hashes import combine, hash_text
from ..items import Item

_BLOCK = 16  # neighbours repeat most of a path, so they are compressed together


class ItemList:
    """A list of items that takes about a hundred bytes for each."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._packed = bytearray()
        self._offsets = array("Q", [0])
        self._unpacked: tuple[int, list[tuple]] = (-1, [])
        hashes = array("Q")
        self.signature = 0  # equal on two ranks if they list the same
        remaining = iter(items)
        while block := list(islice(remaining, _BLOCK)):
            hashes.extend(hash_text(item.key) for item in block)
            self.signature = combine(
                self.signature, *((item.key, item.path.rpartition("/")[2], item.members) for item in block)
            )
            self._packed += zlib.compress(marshal.dumps([tuple(item) for item in block]), 1)
            self._offsets.append(len(self._packed))
        self.key_hashes = np.frombuffer(hashes, dtype=np.uint64)

    def __len__(self) -> int:
        return len(self.key_hashes)

    def __getitem__(self, index: int) -> Item:
        wanted, position = divmod(index, _BLOCK)
        block, rows = self._unpacked
        if block != wanted:
            packed = self._packed[self._offsets[wanted] : self._offsets[wanted + 1]]
            rows = marshal.loads(zlib.decompress(packed))
            self._unpacked = (wanted, rows)
        return Item._make(rows[position])

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def at(self, indices: Iterable[int]) -> Iterator[Item]:
        return (self[int(index)] for index in indices)

    def distinct(self) -> np.ndarray:
        """The indices left when exact repeats are dropped. Two inputs with one key are an error."""
        order = np.argsort(self.key_hashes, kind="stable")
        hashes = self.key_hashes[order]
        keep = np.ones(len(self), dtype=bool)
        for position in np.flatnonzero(hashes[1:] == hashes[:-1]):
            first, second = self.at(order[position : position + 2])
            if not first.key or first.key != second.key:
                continue
            if first != second._replace(origin=first.origin, row=first.row, subject=first.subject):
                raise UsageError(
                    f"Two different inputs would both be stored as {first.key}: "
                    f"{first.name} and {second.name}. Rename or remove one of them."
                )
            keep[order[position + 1]] = False
        return np.flatnonzero(keep)
