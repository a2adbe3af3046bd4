"""A recipe with its options and its listed items: what a run and an inspection both start from."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from .._messages import log
from .._ranks.environment import Ranks
from .._record.header import Record
from ..errors import UsageError
from ..options import Options
from ..recipe import Recipe
from .guard import sparing_inputs
from .item_list import ItemList

if TYPE_CHECKING:
    import torch

    from ..devices import Compute
    from .encoder import Encoder


class Job:
    def __init__(self, recipe: Recipe, options: Options, ranks: Ranks) -> None:
        self.recipe, self.options, self.ranks = recipe, options, ranks
        self.layout = recipe.layout
        self._encoder: Encoder | None = None
        if options.clean_list and not recipe.source.copy_without:
            raise UsageError("--clean-list needs a list as input, not a folder or tars.")
        self.items = ItemList(sparing_inputs(chain(recipe.source.items, recipe.extras), recipe, options))
        distinct = self.items.distinct()
        first_extra = len(self.items) - len(recipe.extras)
        self.listed, self._extras = np.split(distinct, [distinct.searchsorted(first_extra)])
        if not len(self.listed):
            raise UsageError(
                f"There are no items in {', '.join(map(str, recipe.source.inputs[:3])) or 'the input'}."
            )
        if all(item.problem for item in self.items.at(self.listed)):
            raise UsageError(
                f"No row can be used. The first: {self.items[0].origin}: {self.items[0].problem}."
            )
        weights = {
            role: files
            for role, files in recipe.models.items()
            if not role.endswith(("tokenizer", "scheduler"))
        }
        self.stand_ins = [role for role, files in weights.items() if files.stand_in]
        if self.stand_ins:
            log.warning(
                f"Stand-ins with random weights, whose features mean nothing: {', '.join(self.stand_ins)}."
            )

    def indices(self, lane: tuple[int, int], *, limited: bool = True) -> np.ndarray:
        """The items of a share, or of one rank's lane in it."""
        first, step = lane
        own = self.listed[: self.options.limit if limited else None][first::step]
        return np.concatenate([own, self._extras]) if first == 0 else own

    def record(self, stored: Record | None) -> Record:
        """What this run would record. Without --dtype it keeps a cache's own, whatever the device."""
        dtype = self.options.dtype
        if dtype is None and stored and not self.options.overwrite:
            dtype = stored.settings.get("dtype")
        if dtype is None:
            dtype = "fp32" if self.device().type == "cpu" else self.recipe.gpu_dtype
        return Record.of_run({**self.recipe.settings, "dtype": dtype}, self.recipe.models, stored)

    def device(self) -> torch.device:
        from . import device

        return device.choose(self.options.device, self.ranks)

    def compute(self, dtype: str) -> Compute:
        from . import device

        return device.activate(self.device(), dtype, not self.options.no_fast, self.ranks)

    def encoder(self, dtype: str) -> Encoder:
        """The recipe's model, loaded on the first call."""
        from .encoder import Encoder

        if self._encoder is None:
            recipe = self.recipe
            self._encoder = Encoder(
                recipe.load, self.compute(dtype), self.options.batch_size, recipe.batch_values
            )
        return self._encoder

    @property
    def audit_workers(self) -> int:
        return min(self.ranks.cores, 32) if self.options.num_workers is None else self.options.num_workers

    def decode_workers(self, device: torch.device) -> int:
        if self.options.num_workers is not None:
            return self.options.num_workers
        cores = self.ranks.cores
        if device.type == "cpu":  # the model needs them
            return max(1, cores // 8)
        return cores if cores <= 4 else min(cores - 1, 32)  # one drives the GPU, where one can be spared
