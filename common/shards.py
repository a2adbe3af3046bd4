"""The webdataset layout: a tar out for each shard in, whose samples gain their features as members."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from . import formats
from ._stores.shards import ShardStore
from .items import Item, Tensors
from .layouts import Files


class TarShards(Files):
    """Stores each shard of the source as a tar.

    reads:    which member of a sample is the model's input.
    members:  what a sample gains, by suffix. It runs in a worker process.
    facts:    go into index.json.
    save:     stores a recipe's extras, which are ordinary files.
    """

    def __init__(
        self,
        root: Path,
        *,
        reads: Literal["image", "text"],
        members: Callable[[Tensors], dict[str, bytes]],
        facts: dict[str, Any],
        save: Callable[[Item, Tensors], bytes] = lambda _, feature: formats.pt(feature),
    ) -> None:
        super().__init__(root, "webdataset", save)
        self._store = partial(ShardStore, self.root, save, reads, members, facts)
