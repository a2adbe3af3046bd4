"""The time that a photo costs a decode worker, with each way to resize it."""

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
from common.items import Item, Sample, Task
from common.options import ImageOptions
from common.workers import Workers

from . import _inputs
from ._machine import describe
from ._tables import Table, figure

_CASES = [((500, 375), 256), ((1600, 1200), 512), ((1601, 1201), 512), ((4000, 3000), 1024)]
_SHAPES = {"square": lambda size: (size, size), "bucket": lambda size: (size * 7 // 8, size * 9 // 8)}
_CROPS: dict[str, Callable[..., Image.Image]] = {
    "square": transforms.adm_crop,
    "bucket": lambda image, size, fast: transforms.bucket_crop(
        image, _SHAPES["bucket"](size), size, fast=fast
    ),
    "area": lambda image, size, fast: transforms.area_crop(image, _SHAPES["bucket"](size), fast=fast),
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
        for crop in _SHAPES:
            exact, fast, reduced = ((data, crop, size, way) for way in ("exact", "fast", "reduced"))
            fork = multiprocessing.get_context("fork")
            with Workers(_prepare, 1) as ours, ProcessPoolExecutor(1, fork) as plain:
                turns = [
                    (plain.submit(_prepare, exact).result(), *map(ours.call, (exact, fast, reduced)))
                    for _ in range(rounds)
                ]
            times = [statistics.median(spent for spent, _ in side) for side in zip(*turns, strict=True)]
            gaps, reduced_gaps = (np.abs(turns[0][0][1].astype(int) - turns[0][n][1]) for n in (2, 3))
            table.add(
                {
                    "JPEG": f"{width} × {height}",
                    "crop": f"{crop}, {size}",
                    "a plain process": figure(times[0]),
                    "our worker": figure(times[1]),
                    "with the fast resize": figure(times[2]),
                    "reduced too": figure(times[3]),
                    "ratio": f"{times[0] / times[3]:.2f}×",
                    "values that differ": f"{(gaps > 0).mean():.2%}, by up to {gaps.max()}",
                    "reduced, dB": f"{10 * np.log10(255**2 / np.mean(reduced_gaps**2.0)):.0f}",
                }
            )
    print()
    _compare_area_crop(rounds)
    print("\nTimes are milliseconds of CPU time.")


def _compare_area_crop(rounds: int) -> None:
    """musubi-tuner's crop beside our bucket crop, in one worker. The last photo is enlarged."""
    table = Table()
    for (width, height), size in [*_CASES, (_CASES[0][0], _CASES[-1][1])]:
        data = _inputs.camera_photo((width, height))
        with Workers(_prepare, 1) as ours:
            turns = [
                [ours.call((data, crop, size, "exact"))[0] for crop in ("bucket", "area")]
                for _ in range(rounds)
            ]
        bucket, area = map(statistics.median, zip(*turns, strict=True))
        table.add(
            {
                "JPEG": f"{width} × {height}",
                "size": str(size),
                "bucket crop": figure(bucket),
                "musubi-tuner's crop": figure(area),
                "its share": f"{area / bucket:.2f}×",
            }
        )


def _prepare(job: tuple[bytes, str, int, str]) -> tuple[float, np.ndarray]:
    """The milliseconds that it took, and the pixels."""
    data, crop, size, way = job
    transform = partial(_CROPS[crop], size=size, fast=way != "exact")
    shape_for = (lambda _ratio: _SHAPES[crop](size)) if way == "reduced" else None
    decoder = images.Decoder(ImageOptions())

    def prepare(_item: Item, data: bytes) -> Sample:
        return decoder.sample(data, transform, shape_for=shape_for)

    started = time.process_time()
    sample = Task(Item(""), "", data=data).prepared(prepare)
    assert not isinstance(sample, str)
    return 1000 * (time.process_time() - started), sample.arrays["pixels"]


if __name__ == "__main__":
    typer.run(main)
