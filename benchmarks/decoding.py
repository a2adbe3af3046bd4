"""The time that a photo costs a decode worker, with Pillow's resize and with torch's."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image

from common import images, transforms
from common._tasks import Task
from common._workers import Workers
from common.items import Item
from common.options import ImageOptions

from . import _inputs
from ._machine import describe
from ._tables import Table, figure

_CASES = [((500, 375), 256), ((1600, 1200), 512), ((1601, 1201), 512), ((4000, 3000), 1024)]
_CROPS: dict[str, Callable[..., Image.Image]] = {
    "square": transforms.adm_crop,
    "bucket": lambda image, size, fast: transforms.bucket_crop(
        image, (size * 7 // 8, size * 9 // 8), size, fast=fast
    ),
}


def main(rounds: Annotated[int, typer.Option(min=1, help="Take the median of this many.")] = 41) -> None:
    """From a JPEG's bytes to its hashed sample, on one core. A plain process and our worker take turns.

    python -m benchmarks.decoding
    """
    torch.set_num_threads(1)
    print(describe("cpu", Path.cwd()))
    table = Table()
    for (width, height), size in _CASES:
        data = _inputs.camera_photo((width, height))
        for crop in _CROPS:
            exact, fast = (data, crop, size, False), (data, crop, size, True)
            fork = multiprocessing.get_context("fork")
            with Workers(_prepare, 1) as ours, ProcessPoolExecutor(1, fork) as plain:
                turns = [
                    (plain.submit(_prepare, exact).result(), ours.call(exact), ours.call(fast))
                    for _ in range(rounds)
                ]
            times = [statistics.median(spent for spent, _ in side) for side in zip(*turns, strict=True)]
            gaps = np.abs(turns[0][0][1].astype(int) - turns[0][2][1])
            table.add(
                {
                    "JPEG": f"{width} × {height}",
                    "crop": f"{crop}, {size}",
                    "a plain process": figure(times[0]),
                    "our worker": figure(times[1]),
                    "with the fast resize": figure(times[2]),
                    "ratio": f"{times[0] / times[2]:.2f}×",
                    "values that differ": f"{(gaps > 0).mean():.2%}, by up to {gaps.max()}",
                }
            )
    print("\nTimes are milliseconds of CPU time.")


def _prepare(job: tuple[bytes, str, int, bool]) -> tuple[float, np.ndarray]:
    """The milliseconds that it took, and the pixels."""
    data, crop, size, fast = job
    prepare = images.Decoder(ImageOptions()).prepare(partial(_CROPS[crop], size=size, fast=fast))
    started = time.process_time()
    sample = Task(Item(""), "", data=data).prepared(prepare)
    assert not isinstance(sample, str)
    return 1000 * (time.process_time() - started), sample.arrays["pixels"]


if __name__ == "__main__":
    typer.run(main)
