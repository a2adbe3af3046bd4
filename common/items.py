"""What goes through the loop: an item, the sample made from it, and the feature computed from that."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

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


@dataclass(frozen=True)
class Source:
    """Where items come from."""

    items: Iterable[Item]  # the same, in the same order, on every rank
    inputs: Sequence[Path] = ()  # lists, tars and image folders, which no output may replace or enter
    copy_without: Callable[[Collection[int], Path], None] | None = None  # writes a list less some rows


@dataclass
class Sample:
    """An item made ready for the model. Samples whose arrays have equal shapes are batched together."""

    arrays: dict[str, np.ndarray]  # all that the feature depends on, the model's main input first
    notes: list[str] = field(default_factory=list)  # the summary counts each, and names some items
    unlike_original: bool = False  # the original script would have seen other pixels
