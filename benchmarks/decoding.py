"""The time that a photo costs a decode worker, with Pillow's resize and with torch's."""

import io
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image

from common import images, transforms
from common._stages.prepare import Prepared, prepare_one
from common.items import Item
from common.options import ImageOptions

from . import _inputs
from ._machine import describe
from ._tables import Table, figure

_CASES = [
    ((500, 375), 256),
    ((500, 375), 512),
    ((1600, 1200), 512),
    ((1601, 1201), 512),
    ((4000, 3000), 1024),
]
_CROPS: dict[str, Callable[..., Image.Image]] = {
    "square": transforms.adm_crop,
    "bucket": lambda image, size, fast: transforms.bucket_crop(
        image, (size * 7 // 8, size * 9 // 8), size, fast=fast
    ),
}


def main(rounds: Annotated[int, typer.Option(min=1, help="Take the median of this many.")] = 31) -> None:
    """From a JPEG's bytes to its hashed sample, on one core. The two resizes take turns.

    python -m benchmarks.decoding
    """
    torch.set_num_threads(1)  # as in a worker
    print(describe("cpu", Path.cwd()))
    decoder, table = images.Decoder(ImageOptions()), Table()
    for (width, height), size in _CASES:
        data = _inputs.camera_photo((width, height))
        for name, crop in _CROPS.items():
            prepares = [decoder.prepare(partial(crop, size=size, fast=fast)) for fast in (False, True)]
            sides = [partial(prepare_one, prepare, Item(""), data) for prepare in prepares]
            gaps = np.abs(np.subtract(*map(_pixels, sides)))
            times = [list(map(_milliseconds, [*sides, partial(_decode, data)])) for _ in range(rounds)]
            pillow, fast, decoding = map(statistics.median, zip(*times, strict=True))
            table.add(
                {
                    "JPEG": f"{width} × {height}",
                    "crop": f"{name}, {size}",
                    "with Pillow's resize": figure(pillow),
                    "with torch's": figure(fast),
                    "ratio": f"{pillow / fast:.2f}×",
                    "decoding alone": figure(decoding),
                    "values that differ": f"{(gaps > 0).mean():.2%}, by up to {gaps.max()}",
                }
            )
    print("\nTimes are milliseconds of CPU time.")


def _decode(data: bytes) -> None:
    Image.open(io.BytesIO(data)).load()


def _pixels(side: Callable[[], Prepared]) -> np.ndarray:
    sample = side().sample
    assert sample
    return sample.arrays["pixels"].astype(int)


def _milliseconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return 1000 * (time.process_time() - started)


if __name__ == "__main__":
    typer.run(main)
