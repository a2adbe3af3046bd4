"""Run a script unchanged and time its batches. If asked, then time its model alone on the same batches."""

import json
import sys
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import torch

import common
from common.devices import Compute
from common.items import Tensors
from common.options import Options
from common.recipe import Encode, Recipe

from ._clock import Clock, now

_CHEAP_TO_COPY = 1 << 20  # bytes


class Batches:
    """The timed batches, to replay. All tokens are kept, but only one batch of pixels for each shape."""

    def __init__(self) -> None:
        self._kept: list[tuple[Encode, Tensors]] = []
        self._by_shape: dict[tuple, Tensors] = {}

    def keep(self, encode: Encode, batch: Tensors, is_timed: bool) -> None:
        shapes = tuple(tensor.shape for tensor in batch.values())
        if shapes not in self._by_shape or sum(tensor.nbytes for tensor in batch.values()) < _CHEAP_TO_COPY:
            self._by_shape[shapes] = {
                name: torch.empty_like(tensor, pin_memory=torch.cuda.is_initialized()).copy_(tensor)
                for name, tensor in batch.items()
            }
        if is_timed:
            self._kept.append((encode, self._by_shape[shapes]))

    @torch.no_grad()
    def rate(self) -> float:
        started = now()
        for encode, batch in self._kept:
            encode(batch)
        return sum(_items(batch) for _, batch in self._kept) / max(now() - started, 1e-6)


def _items(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def main(script: str, flags: list[str], warm_up: int, model_alone: bool) -> None:
    run_loop, clock, batches = common.loop.run, Clock(warm_up), Batches()

    def run_timed(recipes: Recipe | list[Recipe], options: Options) -> None:
        [recipe] = recipes if isinstance(recipes, list) else [recipes]

        def load(compute: Compute) -> Encode:
            encode = recipe.load(compute)

            def timed_encode(batch: Tensors) -> Tensors:
                clock.before_batch(_items(batch))
                if model_alone:
                    batches.keep(encode, batch, is_timed=clock.started is not None)
                return encode(batch)

            return timed_encode

        run_loop(replace(recipe, load=load), options)
        clock.report(model_rate=batches.rate())

    with patch.object(common.loop, "run", run_timed):
        import_module(script).app(flags)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
