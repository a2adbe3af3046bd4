"""What a baseline is asked to do. It gets this as JSON, its only argument."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from .._clock import Clock


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    data: str
    output: str
    device: str
    shape: tuple[int, ...]  # an image's side, or a clip's frames, height and width
    first: int = 0  # the items before this one are left out
    count: int  # the items from this one on are left out too
    warm_up: int
    ten_crop: bool = False
    compiled: bool = False
    reference: bool = False  # compute and store in float32, to measure the others' error

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.warm_up)

    def compute_type(self, original: torch.dtype) -> torch.dtype:
        return torch.float32 if self.reference or self.device == "cpu" else original

    def loader(
        self, dataset: Any, *, batch_size: int, workers: int, pin: bool = False, **more: Any
    ) -> Iterator[Any]:
        workers = min(workers, len(os.sched_getaffinity(0)))  # more would only get in the model's way
        pin = pin and self.device == "cuda"
        more |= {"num_workers": workers, "pin_memory": pin, "multiprocessing_context": "fork"}
        for batch in DataLoader(Subset(dataset, range(self.first, self.count)), batch_size, **more):
            self.clock.before_batch(batch_size)
            yield batch


def run(extract: Callable[[Plan], None]) -> None:
    plan = Plan(**json.loads(sys.argv[1]))
    extract(plan)
    plan.clock.report()
