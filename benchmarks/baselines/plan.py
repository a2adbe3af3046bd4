"""What a baseline is asked to do. It gets this as JSON, its only argument."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    data: str
    output: str
    device: str
    image_size: int = 0
    ten_crop: bool = False
    compiled: bool = False
    first: int = 0  # the items before this one are left out
    reference: bool = False  # compute and store in float32, to measure the others' error

    def compute_type(self, original: torch.dtype) -> torch.dtype:
        return torch.float32 if self.reference or self.device == "cpu" else original

    def loader(self, dataset: Any, *, batch_size: int, workers: int, pin: bool = False, **more: Any) -> Any:
        items = Subset(dataset, range(self.first, len(dataset)))
        if self.reference:
            return DataLoader(items, batch_size)
        workers = min(workers, len(os.sched_getaffinity(0)))  # more would only get in the model's way
        pin = pin and self.device == "cuda"
        return DataLoader(
            items, batch_size, num_workers=workers, pin_memory=pin, multiprocessing_context="fork", **more
        )


def run(extract: Callable[[Plan], None]) -> None:
    plan = Plan(**json.loads(sys.argv[1]))
    extract(plan)
    if plan.device == "cuda":
        print(f"Peak device memory: {torch.cuda.max_memory_allocated()}B.")
