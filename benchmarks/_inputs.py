"""Images, captions and models to measure with. No two items are equal, as repeats are encoded once."""

import json
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from PIL import Image

from examples import stand_ins

from ._settings import Job, Setting

MAX_TOKENS = 128
_PHOTOS = Path(stand_ins.__file__).with_name("photos")
# Most of ImageNet is 500 px on its long side, and a few images are far larger.
_SIZES = [(500, 375)] * 8 + [(500, 333)] * 4 + [(375, 500)] * 3 + [(333, 500), (320, 240), (640, 480)]
_SIZES += [(400, 400), (1280, 960)]


class Inputs:
    """Makes each on first use. A shorter list of items is the start of a longer one."""

    def __init__(self, folder: Path, setting: Setting) -> None:
        self.folder, self._setting = folder, setting

    def model(self, job: Job) -> Path:
        path, setting = self.folder / "models" / job.kind, self._setting
        if not path.exists():
            if job.kind == "vae_latents":
                stand_ins.vae(path, size=setting.vae_size, device=setting.device)
            elif job.kind == "vq_codes":
                stand_ins.llamagen(path / "vq.pt")
            elif job.kind == "text_features":
                stand_ins.pyramid(path, size=setting.t5_size, device=setting.device)
            else:
                stand_ins.stable_diffusion(path, size=setting.sd_size, device=setting.device)
        return path / "vq.pt" if job.kind == "vq_codes" else path

    def data(self, job: Job, count: int) -> Path:
        if job.kind == "text_features":
            return self._caption_list(count, job.ours.warm_up)
        return self._image_folder(count)

    def _caption_list(self, count: int, warm_up: int) -> Path:
        path = self.folder / f"captions-{count}.jsonl"
        rows = ({"text": caption(index, warm_up), "text_fea": text_name(index)} for index in range(count))
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path

    def _image_folder(self, count: int) -> Path:
        folder = self.folder / f"images-{count}"

        def add(index: int) -> None:
            original, link = self.folder / f"jpegs/{index}.JPEG", folder / image_name(index)
            if not original.exists():
                write_jpeg(original, index)
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(original, link)

        if not folder.exists():
            with ThreadPoolExecutor() as threads:
                list(threads.map(add, range(count)))
        return folder


def image_name(index: int) -> str:
    return f"n{index // 1000:05d}/{index:08d}.JPEG"


def text_name(index: int) -> str:
    return f"{index // 1000:05d}/{index:08d}.pt"


def write_jpeg(path: Path, index: int) -> None:
    """A random part of a photo. The grain and the quality bring it near ImageNet's 110 kB a file."""
    draw = random.Random(index)
    photo, size = draw.choice(_photos()), draw.choice(_SIZES)
    left, top, right, bottom = (side * draw.uniform(0, 0.2) for side in photo.size * 2)
    image = photo.resize(size, box=(left, top, photo.width - right, photo.height - bottom))
    grain = Image.frombytes("L", size, draw.randbytes(size[0] * size[1])).convert("RGB")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.blend(image, grain, 0.04).save(path, "JPEG", quality=94, subsampling=0)


def caption(index: int, warm_up: int = 0) -> str:
    """About 32 tokens on average, with a long tail.

    The warm-up captions come first and are the longest, so a program that sorts by length also starts
    with them, and what is timed is the whole spread of lengths.
    """
    draw = random.Random(index)
    if index < warm_up:
        words = 2 * MAX_TOKENS
    elif index == warm_up:
        words = MAX_TOKENS - 1  # pushes out the last warm-up batch, which waits for more of its length
    else:
        words = min(MAX_TOKENS - 1, max(5, round(draw.lognormvariate(math.log(26), 0.6))))
    return " ".join(draw.choices(stand_ins.WORDS, k=words))


def timed_lengths(job: Job) -> list[int]:
    """Of the timed captions, in tokens: one a word, and the end token."""
    warm_up = job.ours.warm_up
    return [len(caption(index, warm_up).split()) + 1 for index in range(warm_up, job.ours.total)]


@cache
def _photos() -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path in sorted(_PHOTOS.glob("*/*.[jp][pn]g"))]
