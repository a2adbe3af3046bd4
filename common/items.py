"""What goes through the loop: an item, the sample made from it, and the feature computed from that."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    import torch

Tensors: TypeAlias = dict[str, "torch.Tensor"]
"""Named tensors: a batch, with items along the first axis, or one item's feature."""


class Item(NamedTuple):
    """One input and its key. A change in its file, text, label or ratio makes its output stale."""

    key: str  # names the output; in most layouts it is the path under the cache's root
    path: str = ""  # the input file, if there is one
    text: str = ""
    label: int = 0
    ratio: float = 0.0  # height / width of the bucket that a list puts it in
    members: tuple[str, ...] = ()  # for an item made of many files: their names under `path`
    origin: str = ""  # the list and line that it came from
    row: int = -1  # which row of the lists that is
    problem: str = ""  # why that row cannot be used
    subject: str = ""  # what its list calls it, where the key drops part of that; default: `path`
    span: tuple[int, ...] = ()  # for a shard cut from a larger file: its source's note of where it lies

    @property
    def files(self) -> list[str]:
        if self.members:
            return [os.path.join(self.path, member) for member in self.members]
        return [self.path] if self.path else []

    @property
    def name(self) -> str:
        """What a message calls it."""
        name = self.key if self.members else self.path or self.key
        return f"{name} ({self.origin})" if name and self.origin else name or self.origin


class RowId(NamedTuple):
    """Shows whether samples of two caches are one row of the data. Each number is a hash."""

    place: int  # the table or archive, and the row's number or key there
    cells: int  # the row without its images, whichever columns a run reads
    images: int = 0  # the images that lie inside the table or tar; 0 if they were not read
    # The column whose path gave the key. 1 in a folder or a zip; 0 if it is no path; 2 if it has a suffix.
    key_column: int = 1


class Packed(NamedTuple):
    """One input inside a shard."""

    key: str
    members: Mapping[str, bytes]  # by suffix: "jpg", "txt" for the caption, "cls" for the label, "json"
    image: str = ""  # the suffix of the image or video among them, if there is one
    path: str = ""  # that member's own file, for a video, which is not read whole
    problem: str = ""  # why it cannot be used
    row_id: RowId | None = None  # None if the key alone tells the sample, as in a folder
    notes: tuple[str, ...] = ()  # for the summary to count


class Unpacker(Protocol):
    """Reads items that hold many inputs. It runs in worker processes."""

    def unpack(self, shard: Item) -> Iterator[Packed]:
        """The inputs, always in one order. BadItem or OSError fails the whole shard."""

    def stamp(self, shard: Item) -> int:
        """A hash of paths, sizes and times, which changes whenever the content may have."""

    def digest(self, shard: Item) -> int:
        """A hash of the content, wherever it lies."""


@dataclass(frozen=True)
class Source:
    """Where items come from."""

    items: Iterable[Item]  # the same, in the same order, on every rank
    inputs: Sequence[Path] = ()  # lists, tars and image folders, which no output may replace or enter
    copy_without: Callable[[Collection[int], Path], None] | None = None  # writes a list less some rows
    unpacker: Unpacker | None = None  # for items that are shards
    location: str = ""  # the absolute pattern that names the data set; default: `inputs`
    partial: bool = False  # other lists or patterns may add their items to the same cache


@dataclass
class Sample:
    """An item made ready for the model. Samples whose arrays have equal shapes are batched together."""

    arrays: dict[str, np.ndarray]  # all that the feature depends on, the model's main input first
    notes: list[str] = field(default_factory=list)  # the summary counts each, and names some items
    unlike_original: bool = False  # the original script would have seen other pixels
    metadata: dict[str, Any] = field(default_factory=dict)  # numbers for a trainer, kept in a shard's table
