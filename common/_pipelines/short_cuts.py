"""Quicker ways to a pipeline's own result, and the check that they give it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._kernels.float32 import InFloat32
from .._memory import is_out_of_memory
from .._messages import log
from ..devices import matmul_precision
from ..errors import cause_of
from ..fast_t5 import FastT5
from ..items import Tensors

_Step = Callable[[Tensors], Tensors]
_ROUNDING = 2e-3  # of float32, through a deep network


def with_lean_t5(encoders: dict[str, Any]) -> dict[str, Any]:
    return {
        part: LeanT5(model) if type(model).__name__.endswith("T5EncoderModel") else model
        for part, model in encoders.items()
    }


class LeanT5(torch.nn.Module):
    """FastT5, where a pipeline expects the model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._fast = model, FastT5(model)
        self.config, self.device, self.dtype = model.config, model.device, model.dtype

    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None, **options: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        if any(options.values()):
            return self.model(input_ids, attention_mask, **options)
        mask = torch.ones(input_ids.shape, dtype=torch.bool) if attention_mask is None else attention_mask
        return BaseModelOutput(last_hidden_state=self._fast(input_ids, mask))


class Checked:
    """Encodes batches with `quick` for as long as it agrees with `alone`, the pipeline on single captions.

    `unjoin` gives one caption's tensors, as they are stored, from its row of either's result.
    """

    def __init__(self, name: str, quick: _Step, alone: _Step, unjoin: _Step) -> None:
        self._name, self._quick, self._alone, self._unjoin = name, quick, alone, unjoin
        self._passed: set[Hashable] = set()
        self._failed = False

    def run(self, batch: Tensors, mode: Hashable) -> Tensors:
        """The first batch of each `mode` is compared."""
        if self._failed:
            return self._alone(batch)
        try:
            if mode in self._passed or self._agrees(batch):
                self._passed.add(mode)
                return self._quick(batch)
            problem = "differ from its own result"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"could not run ({cause_of(error)})"
        features = self._alone(batch)  # if this raises too, the short cuts were not at fault
        self._failed = True
        log.warning(f"{self._name}: the short cuts {problem}. Encoding one caption at a time from here on.")
        return features

    def _agrees(self, batch: Tensors) -> bool:
        """For the shortest and the longest. In bf16, two right passes of an unmasked T5 can differ by 25%."""
        by_length = batch["mask"].sum(1).argsort()
        ends = by_length[:: max(1, len(by_length) - 1)]
        few = {name: tensor[ends] for name, tensor in batch.items()}
        with InFloat32(), matmul_precision("highest"):
            results = self._quick(few), self._alone(few)
        for row in range(len(ends)):
            ours, own = (self._unjoin({name: each[name][row].cpu() for name in each}) for each in results)
            if not all(_is_close(ours[name], own[name]) for name in own):
                return False
        return True


def _is_close(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """Row by row, as a language model's first row can outweigh all the others."""
    if result.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(result, expected)
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return bool(errors.mean() <= _ROUNDING)
