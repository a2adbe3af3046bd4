"""A recipe's model on a rank's device. Nothing is imported or loaded until there is work for it."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from .._messages import log
from .._ranks.environment import Ranks
from .._record.header import Header
from ..options import Options
from ..recipe import Recipe

if TYPE_CHECKING:
    import torch

    from ..devices import Compute
    from .encode import Encoder


class Model:
    def __init__(self, recipe: Recipe, options: Options, ranks: Ranks) -> None:
        self._recipe, self._options, self._ranks = recipe, options, ranks
        self._encoder: Encoder | None = None
        weights = {role: files for role, files in recipe.models.items() if "tokenizer" not in role}
        self.stand_ins = [role for role, files in weights.items() if files.stand_in and role != "scheduler"]
        if self.stand_ins:
            log.warning(
                f"Stand-ins with random weights, whose features mean nothing: {', '.join(self.stand_ins)}."
            )

    def header(self, stored: Header | None, facts: dict[str, object]) -> Header:
        """What this run would record. Without --dtype it keeps a cache's own, whatever the device."""
        kept = stored.settings.get("dtype") if stored and not self._options.overwrite else None
        dtype = self._options.dtype or kept or self._default_dtype()
        return Header.of_run({**self._recipe.settings, "dtype": dtype}, self._recipe.models, facts, stored)

    @cached_property
    def device(self) -> torch.device:
        from . import device

        return device.choose(self._options.device, self._ranks)

    def compute(self, dtype: str) -> Compute:
        from . import device

        return device.activate(self.device, dtype, not self._options.no_fast, self._ranks)

    def encoder(self, dtype: str) -> Encoder:
        """Loads the model on the first call."""
        from .encode import Encoder

        if self._encoder is None:
            load, batch_values = self._recipe.load, self._recipe.batch_values
            self._encoder = Encoder(load, self.compute(dtype), self._options.batch_size, batch_values)
        return self._encoder

    def warn_if_slower_than_need_be(self, dtype: str) -> None:
        from . import device

        if self.device.type == "cpu" and self._options.device is None:
            device.warn_of_unusable_gpu()
        if self._options.dtype is None and dtype == "fp32" != self._default_dtype():
            log.warning(
                f"This cache was begun in fp32, as on a CPU, so it goes on in fp32. "
                f"{self._default_dtype()} is faster here, and may be smaller: pass --overwrite for it."
            )

    def _default_dtype(self) -> str:
        from . import device

        return device.default_dtype(self.device, self._recipe.gpu_dtype)
