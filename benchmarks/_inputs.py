"""Images, captions and clips to measure with. All differ, because the loop encodes equal items only once."""

import io
import json
import math
import random
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from PIL import Image

from examples import stand_ins

_MAX_TOKENS = 128
IMAGE_BYTES = 110_000  # ImageNet's mean
_PHOTOS = Path(stand_ins.__file__).with_name("photos")
# Most of ImageNet is 500 px on its long side, and a few images are far larger.
_SIZES = [(500, 375)] * 8 + [(500, 333)] * 4 + [(375, 500)] * 3 + [(333, 500), (320, 240), (640, 480)]
_SIZES += [(400, 400), (1280, 960)]
_LARGE_SIZES = [(1600, 1200), (1200, 1600), (1728, 1152), (1152, 1728), (1920, 1080), (1414, 1414)]


def name(index: int) -> str:
    """An item's path without its suffix: as long as ImageNet's, and in the order of the indices."""
    return f"n{index // 1000:08d}/n{index // 1000:08d}_{index:07d}"


def write_folder(folder: Path, suffix: str, count: int, content: Callable[[int], bytes]) -> Path:
    """Write whichever of the first `count` files are missing."""

    def add(first: int) -> None:
        for index in range(first, count, 16):
            path = folder / f"{name(index)}{suffix}"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content(index))

    with ThreadPoolExecutor() as threads:
        list(threads.map(add, range(16)))
    return folder


def write_tars(folder: Path, count: int, per_tar: int, members: Callable[[int], dict[str, bytes]]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for first in range(0, count, per_tar):
        with tarfile.open(folder / f"{first // per_tar:05d}.tar", "w") as tar:
            for index in range(first, min(first + per_tar, count)):
                for suffix, data in members(index).items():
                    header = tarfile.TarInfo(f"{name(index)}.{suffix}")
                    header.size = len(data)
                    tar.addfile(header, io.BytesIO(data))
    return folder


def write_caption_list(path: Path, count: int, warm_up: int = 0) -> Path:
    rows = ({"text": caption(index, warm_up), "text_fea": f"{name(index)}.pt"} for index in range(count))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def caption(index: int, warm_up: int = 0) -> str:
    """About 32 tokens on average, with a long tail.

    The warm-up captions come first and are the longest, so a program that sorts by length also starts
    with them, and the timed captions cover all lengths.
    """
    draw = random.Random(index)
    if index < warm_up:
        words = 2 * _MAX_TOKENS
    elif index == warm_up:
        words = _MAX_TOKENS - 1  # pushes out the last warm-up batch, which waits for more of its length
    else:
        words = min(_MAX_TOKENS - 1, max(5, round(draw.lognormvariate(math.log(26), 0.6))))
    return " ".join(draw.choices(stand_ins.WORDS, k=words))


def photo(index: int) -> bytes:
    """A JPEG of a random part of a photo. The grain and the quality bring it near ImageNet's size."""
    draw = random.Random(index)
    return _jpeg(_grainy(draw, draw.choice(_SIZES)), quality=94, subsampling=0)


def camera_photo(size: tuple[int, int], index: int = 0) -> bytes:
    """A JPEG of this width and height, with half as many colour samples each way, as cameras save it."""
    return _jpeg(_grainy(random.Random(index), size), quality=92)


def large_photo(index: int) -> bytes:
    """A JPEG of about 2 megapixels, in one of the usual aspect ratios."""
    return camera_photo(random.Random(index).choice(_LARGE_SIZES), index)


def plain_image(index: int, side: int = 8, file_bytes: int = 0) -> bytes:
    """A JPEG that is quick to make and to decode: the index in black and white, then padding."""
    image = Image.new("L", (side, side))
    image.paste(Image.frombytes("1", (8, 8), index.to_bytes(8, "big")))
    data = _jpeg(image.convert("RGB"))
    return data + random.Random(index).randbytes(max(0, file_bytes - len(data)))


def clip(index: int, shape: tuple[int, ...]) -> bytes:
    """An H.264 MP4 that pans across a photo."""
    import av

    frames, height, width = shape

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate=16, options={"preset": "veryfast"})
        stream.height, stream.width = height, width
        for image in pan(random.Random(index), (width, height), frames):
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())
    return buffer.getvalue()


def _grainy(draw: random.Random, size: tuple[int, int]) -> Image.Image:
    grain = Image.frombytes("L", size, draw.randbytes(size[0] * size[1])).convert("RGB")
    return Image.blend(next(pan(draw, size, 1)), grain, 0.04)


def pan(draw: random.Random, size: tuple[int, int], steps: int) -> Iterator[Image.Image]:
    whole = draw.choice(_photos())
    left, top, right, bottom = (side * draw.uniform(0, 0.2) for side in whole.size * 2)
    for step in range(steps):
        shift = right * step / steps
        yield whole.resize(size, box=(left + shift, top, whole.width - right + shift, whole.height - bottom))


def _jpeg(image: Image.Image, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()


@cache
def _photos() -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path in sorted(_PHOTOS.glob("*/*.[jp][pn]g"))]
