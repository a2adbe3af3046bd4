"""Both sides of a comparison are timed from the moment at which the device has finished the warm-up."""

import json
import time

import torch


class Clock:
    def __init__(self, warm_up: int) -> None:
        self._warm_up = warm_up
        self._untimed = 0
        self.started: float | None = None

    def before_batch(self, items: int) -> None:
        if self._untimed < self._warm_up:
            self._untimed += items
        elif self.started is None:
            self.started = now()

    def report(self, **more: float) -> None:
        device_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
        figures = {"started": self.started, "untimed": self._untimed, "device_bytes": device_bytes}
        print(f"Measured: {json.dumps(figures | more)}", flush=True)


def now() -> float:
    """Wait for the device, then return the time on the clock that file times use."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()
