"""The webdataset layout: a tar out for each shard in, whose samples gain their features as members."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from . import formats
from ._record.header import Header
from ._stores.shards import ShardStore
from .items import Item, Tensors
from .layouts import Files
from .options import Options


class TarShards(Files):
    """Stores each shard of the source as a tar.

    reads:    which member of a sample is the model's input.
    members:  what a sample gains, by suffix. It runs in a worker process.
    facts:    go into index.json.
    scaling:  gives more facts. It is called late, as it may need the model's weights.
    save:     stores a recipe's extras, which are ordinary files.
    """

    def __init__(
        self,
        root: Path,
        *,
        reads: Literal["image", "text"],
        members: Callable[[Tensors], dict[str, bytes]],
        facts: dict[str, Any],
        scaling: Callable[[], dict[str, Any]] = dict,
        save: Callable[[Item, Tensors], bytes] = lambda _, feature: formats.pt(feature),
    ) -> None:
        super().__init__(root, "webdataset", save)
        self._store = partial(ShardStore, self.root, save, reads, members, facts, scaling)


def has_setting(root: Path, name: str, options: Options) -> bool:
    """Whether to use a setting that new caches have. A cache that was begun without it goes on without.

    An --overwrite of all shards begins a new cache.
    """
    if options.overwrite and options.limit is None and options.share[1] == 1:
        return True
    header = Header.read(root / ".featcache/webdataset", even_if_damaged=True)
    return header is None or name in header.settings
