"""A source's items, listed once. Millions of them fit in a few buffers, which forked workers share."""

import marshal
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ..atomic import is_url
from ..errors import UsageError
from ..hashes import combine, hash_text
from ..items import Item, Source
from ..layouts import Files
from .journal import hash_keys

_BLOCK = 16  # Neighbours repeat most of a path, so they are compressed together.


class ItemList:
    """Takes about a hundred bytes for an item, and names items by their indices.

    `listed` holds the indices of the source's own items, without repeats. The `extras` follow them.
    """

    def __init__(self, source: Source, extras: Sequence[Item] = ()) -> None:
        self.source, self.is_remote = source, is_url(source.location)
        places = map(os.path.realpath, [source.location] if source.location else source.inputs)
        split = {(source.split or "").strip().lower()} - {"", "all"}
        self.source_id = combine(*([source.location] if self.is_remote else places), *split)
        self.signature = 0  # equal on two ranks if they list the same
        self._packed, self._offsets, hashes = bytearray(), array("Q", [0]), array("Q")
        self._unpacked: tuple[int, list[tuple]] = (-1, [])
        remaining = chain(source.items, extras)
        while block := list(islice(remaining, _BLOCK)):
            hashes.extend(hash_text(item.key) for item in block)
            self.signature = combine(
                self.signature, *((item.key, item.path.rpartition("/")[2], item.members) for item in block)
            )
            self._packed += zlib.compress(marshal.dumps([tuple(item) for item in block]), 1)
            self._offsets.append(len(self._packed))
        self.key_hashes = np.frombuffer(hashes, dtype=np.uint64)
        distinct = self._distinct()
        self.listed, self.extras = np.split(distinct, [distinct.searchsorted(len(self) - len(extras))])
        if not len(self.listed):
            raise UsageError(
                f"There are no items in {', '.join(map(str, source.inputs[:3])) or 'the input'}."
            )
        if all(item.problem for item in self.at(self.listed)):
            raise UsageError(f"No row can be used. The first: {self[0].origin}: {self[0].problem}.")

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

    def of_job(self, subset: tuple[int, int], limit: int | None) -> np.ndarray:
        """The indices that --shard and --limit leave. The first job of an array also gets the extras."""
        first, step = subset
        return np.concatenate([self.listed[:limit][first::step], self.extras[: 0 if first else None]])

    def counted(self, indices: np.ndarray) -> np.ndarray:
        """Those that a summary counts. An extra, such as the null prompt, is no shard."""
        return np.setdiff1d(indices, self.extras) if self.source.holds_shards else indices

    def unlisted(self, keys: Iterable[str]) -> Iterator[str]:
        """Those of these keys that no item has."""
        known, remaining = np.sort(self.key_hashes), iter(keys)
        while block := list(islice(remaining, 1 << 16)):
            hashes = hash_keys(block)
            is_unknown = known[known.searchsorted(hashes) % len(known)] != hashes
            yield from (block[n] for n in np.flatnonzero(is_unknown))

    def _distinct(self) -> np.ndarray:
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


def refuse_clashes(
    items: ItemList, layout: Files, input_paths: list[Path], other_outputs: list[Path]
) -> None:
    """Refuse an output that would replace an input, or lie in an image folder."""
    inputs, others = _PathSet(input_paths), _PathSet(other_outputs)
    for output in (layout.root, *other_outputs):
        real = output.resolve()
        if clash := inputs.real.intersection(map(str, (real, *real.parents))):
            raise UsageError(
                f"{output} is, or lies inside, the input {clash.pop()}. Put the output somewhere else."
            )
    if layout.root.exists() and not layout.root.is_dir():
        raise UsageError(f"{layout.root} is a file. Give a folder for the output.")
    for item in items:
        for path in layout.paths(item.key):
            if path == item.path or path in inputs:
                raise UsageError(
                    f"{item.name} would be stored at {path}, which is an input. Change that path."
                )
            if other_outputs and (path in others or item.path in others):
                raise UsageError(
                    f"{other_outputs[0]} is an input or a cached file. Give another name to write to."
                )


class _PathSet:
    """Membership through links. Resolving is slow, so it is done only for a name that could match."""

    def __init__(self, paths: list[Path]) -> None:
        self.real = {os.path.realpath(path) for path in paths}
        self._names = {os.path.basename(path) for path in (*map(str, paths), *self.real)}

    def __contains__(self, path: str) -> bool:
        return path.rpartition("/")[2] in self._names and os.path.realpath(path) in self.real
