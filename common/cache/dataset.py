"""A source's items, listed once and checked against the output: which a job takes, and how they are read."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from ..atomic import is_url
from ..errors import UsageError
from ..hashes import combine
from ..items import Item
from ..layouts import FileStore
from ..models.finding import NotYetFetched
from ..recipe import Recipe
from .item_list import ItemList


class DataSet:
    """`listed` holds the indices in `items` of the source's own, without repeats."""

    def __init__(self, recipe: Recipe, store: FileStore, side_outputs: list[Path]) -> None:
        source = recipe.source
        fetched = (model for model in recipe.models.values() if not isinstance(model, NotYetFetched))
        paths = [*source.inputs, *(path for model in fetched for path in model.files)]
        self.items = ItemList(_refuse_clashes(chain(source.items, recipe.extras), store, paths, side_outputs))
        distinct = self.items.distinct()
        first_extra = len(self.items) - len(recipe.extras)
        self.listed, self.extras = np.split(distinct, [distinct.searchsorted(first_extra)])
        if not len(self.listed):
            raise UsageError(
                f"There are no items in {', '.join(map(str, source.inputs[:3])) or 'the input'}."
            )
        if all(item.problem for item in self.items.at(self.listed)):
            first = self.items[0]
            raise UsageError(f"No row can be used. The first: {first.origin}: {first.problem}.")
        self.is_remote = is_url(source.location)
        places = map(os.path.realpath, [source.location] if source.location else source.inputs)
        self.id = combine(source.location) if self.is_remote else combine(*places)
        self.inputs, self.partial = source, source.partial or source.holds_shards
        self.uncounted: set[str] = set()  # the keys of items that a summary does not count
        if store.reads:
            from ..sources import remote

            self._remote = remote
            self.uncounted = {item.key for item in recipe.extras}

    def taken(self, stride: tuple[int, int], limit: int | None) -> np.ndarray:
        """The listed items of a share, or of one rank in it. `stride` is (first, step)."""
        return self.listed[:limit][stride[0] :: stride[1]]

    def indices(self, stride: tuple[int, int], limit: int | None) -> np.ndarray:
        """Like `taken`, with the extras for the first rank of the first share."""
        return np.concatenate([self.taken(stride, limit), self.extras[: None if stride[0] == 0 else 0]])

    def count(self, indices: np.ndarray) -> int:
        """How many of these items a summary counts."""
        return int(np.isin(indices, self.listed).sum()) if self.uncounted else len(indices)

    def gone_from_server(self, paths: Iterable[str]) -> set[str]:
        """Those of these inputs that the data set's server surely lacks."""
        return self._remote.gone(list(paths)) if self.is_remote else set()

    def is_unreachable(self, path: str) -> bool:
        return self.is_remote and not self._remote.can_be_read(path)

    @staticmethod
    def input_name(item: Item) -> str:
        """What tells an input from another data set's input that has the same key."""
        return item.subject or item.path


def _refuse_clashes(
    items: Iterable[Item], store: FileStore, input_paths: list[Path], side_outputs: list[Path]
) -> Iterator[Item]:
    """Pass the items on, but refuse an output that would replace an input or land in an image folder."""
    inputs = _PathSet(input_paths)
    for output in (store.root, *side_outputs):
        real = output.resolve()
        if clash := inputs.real.intersection(map(str, (real, *real.parents))):
            raise UsageError(
                f"{output} is, or lies inside, the input {clash.pop()}. Put the output somewhere else."
            )
    if store.root.exists() and not store.root.is_dir():
        raise UsageError(f"{store.root} is a file. Give a folder for the output.")
    sides = _PathSet(side_outputs)
    for item in items:
        for path in store.paths(item.key):
            if path == item.path or path in inputs:
                raise UsageError(
                    f"{item.name} would be stored at {path}, which is an input. Change that path."
                )
            if side_outputs and (path in sides or item.path in sides):
                raise UsageError(
                    f"{side_outputs[0]} is an input or a cached file. Give another name to write to."
                )
        yield item


class _PathSet:
    """Membership through links. Resolving is slow, so it is done only for a name that could match."""

    def __init__(self, paths: list[Path]) -> None:
        self.real = {os.path.realpath(path) for path in paths}
        self._names = {os.path.basename(path) for path in (*map(str, paths), *self.real)}

    def __contains__(self, path: str) -> bool:
        return path.rpartition("/")[2] in self._names and os.path.realpath(path) in self.real
