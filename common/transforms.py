"""Crops and aspect-ratio buckets. Each crop is an RGB image, equal to the one that its trainer makes.

With `fast`, torch resizes instead of Pillow. It is several times faster, but a few values round differently.
A JPEG that was decoded at a reduced scale gets the sizes and the corners that it would get at full size.
"""

import math
import re
import warnings

import numpy as np
from PIL import Image

from . import libraries
from .decoding import MAX_PIXELS
from .errors import BadItem, UsageError
from .images import CROP, REDUCED, full_size

_LANCZOS_FROM = 2048  # PixArt changes its filter at this size.
_STRIP_ROWS = 16  # So many rows of the result are computed at once, which keeps them in the CPU's cache.

# PixArt's training buckets, from height / width to (height, width). Those in diffusers are for sampling.
# PixArt rounds the ratios, and matches against the rounded ones.
# fmt: off
_BASE_256 = {
    0.25: (128, 512), 0.26: (128, 496), 0.27: (128, 480), 0.28: (128, 464), 0.32: (144, 448),
    0.33: (144, 432), 0.35: (144, 416), 0.4: (160, 400), 0.42: (160, 384), 0.48: (176, 368),
    0.5: (176, 352), 0.52: (176, 336), 0.57: (192, 336), 0.6: (192, 320), 0.68: (208, 304),
    0.72: (208, 288), 0.78: (224, 288), 0.82: (224, 272), 0.88: (240, 272), 0.94: (240, 256),
    1.0: (256, 256), 1.07: (256, 240), 1.13: (272, 240), 1.21: (272, 224), 1.29: (288, 224),
    1.38: (288, 208), 1.46: (304, 208), 1.67: (320, 192), 1.75: (336, 192), 2.0: (352, 176),
    2.09: (368, 176), 2.4: (384, 160), 2.5: (400, 160), 2.89: (416, 144), 3.0: (432, 144),
    3.11: (448, 144), 3.62: (464, 128), 3.75: (480, 128), 3.88: (496, 128), 4.0: (512, 128),
}
_BASE_2880 = {
    0.25: (1408, 5760), 0.26: (1408, 5568), 0.27: (1408, 5376), 0.28: (1408, 5184), 0.32: (1600, 4992),
    0.33: (1600, 4800), 0.34: (1600, 4672), 0.4: (1792, 4480), 0.42: (1792, 4288), 0.47: (1920, 4096),
    0.49: (1920, 3904), 0.51: (1920, 3776), 0.55: (2112, 3840), 0.59: (2112, 3584), 0.68: (2304, 3392),
    0.72: (2304, 3200), 0.78: (2496, 3200), 0.83: (2496, 3008), 0.89: (2688, 3008), 0.93: (2688, 2880),
    1.0: (2880, 2880), 1.07: (2880, 2688), 1.12: (3008, 2688), 1.21: (3008, 2496), 1.28: (3200, 2496),
    1.39: (3200, 2304), 1.47: (3392, 2304), 1.7: (3584, 2112), 1.82: (3840, 2112), 2.03: (3904, 1920),
    2.13: (4096, 1920), 2.39: (4288, 1792), 2.5: (4480, 1792), 2.92: (4672, 1600), 3.0: (4800, 1600),
    3.12: (4992, 1600), 3.68: (5184, 1408), 3.82: (5376, 1408), 3.95: (5568, 1408), 4.0: (5760, 1408),
}
# fmt: on
# Other sizes get the ratios of cameras and screens, and some in between, as portrait and as landscape.
_LONG_SIDES = (1.1, 1.25, 4 / 3, 1.5, 1.6, 16 / 9, 2, 2.2, 2.4, 2.7, 3, 3.5, 4)
_RATIOS = sorted([1, *_LONG_SIDES, *(1 / ratio for ratio in _LONG_SIDES)])


def adm_crop(image: Image.Image, size: int, *, fast: bool = False) -> Image.Image:
    """The centre crop of ADM (guided-diffusion), which DDT and LlamaGen use."""
    halvings, sides = 0, full_size(image)
    while min(sides) >> halvings >= 2 * size:
        halvings += 1
    scale = size / (min(sides) >> halvings)
    width, height = (round((side >> halvings) * scale) for side in sides)
    image = _resize(_rgb(image), width, height, Image.Resampling.BICUBIC, fast, halvings)
    return _crop(image, (image.width - size) // 2, (image.height - size) // 2, size, size)


def resize_longest(image: Image.Image, size: int, *, fast: bool = False) -> Image.Image:
    """Fit the long side to `size`, and pad right and bottom with black."""
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    resized = _resize(image, width, height, Image.Resampling.BICUBIC, fast)
    return _rgb(resized.crop((0, 0, size, size)))  # A crop past the edge is filled with zeros.


def pixart_crop(image: Image.Image, size: int, *, fast: bool = False) -> Image.Image:
    """PixArt's crop, which is torchvision's Resize(size) and then CenterCrop(size)."""
    width, height = (int(size * side / min(image.size)) for side in image.size)
    resample = Image.Resampling.LANCZOS if size >= _LANCZOS_FROM else Image.Resampling.BILINEAR
    return _centre(_resize(_rgb(image), width, height, resample, fast), size, size)


def bucket_crop(
    image: Image.Image, bucket: tuple[int, int], base_size: int, *, fast: bool = False
) -> Image.Image:
    """Resize to cover a (height, width) bucket, and crop the centre."""
    (height, width), (full_width, full_height) = bucket, full_size(image)
    if height / full_height > width / full_width:
        cover = max(width, int(full_width * height / full_height)), height
    else:
        cover = width, max(height, int(full_height * width / full_width))
    resample = Image.Resampling.LANCZOS if base_size >= _LANCZOS_FROM else Image.Resampling.BICUBIC
    return _centre(_resize(_rgb(image), *cover, resample, fast), width, height)


def area_crop(image: Image.Image, bucket: tuple[int, int], *, fast: bool = False) -> Image.Image:
    """musubi-tuner's crop to a (height, width). It enlarges with Lanczos, and shrinks by averaging areas."""
    (height, width), image = bucket, _rgb(image)
    scale = max(width / image.width, height / image.height)
    across, down = (int(side * scale + 0.5) for side in image.size)
    if scale >= 1:
        image = _resize(image, across, down, Image.Resampling.LANCZOS, fast)
    else:  # OpenCV rounds in another way for exactly half the size.
        image = image.reduce(2) if image.size == (2 * across, 2 * down) else _averaged(image, across, down)
    return _crop(image, (across - width) // 2, (down - height) // 2, width, height)


def mirror(image: Image.Image) -> Image.Image:
    """Flip left and right. A crop's corner becomes the one that it has in the flipped picture."""
    mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if cut := getattr(image, CROP, None):
        top, left, right = cut
        setattr(mirrored, CROP, (top, right, left))
    return mirrored


def bucket_table(
    base_size: int, *, multiple: int | None = None, side_step: int = 1
) -> dict[float, tuple[int, int]]:
    """Map each height / width to a (height, width), for buckets of about base_size² pixels.

    PixArt's five sizes get its tables. For any other size, each side is a multiple of `multiple`, which is
    two latent cells. The same holds if PixArt's sides are no multiples of `side_step`.
    """
    if base_size in (256, 512, 1024, 2048, 2880):
        base, factor = (_BASE_2880, 1) if base_size == 2880 else (_BASE_256, base_size // 256)
        pixart = {ratio: (height * factor, width * factor) for ratio, (height, width) in base.items()}
        if multiple is None or not any(side % side_step for shape in pixart.values() for side in shape):
            return pixart
    if multiple is None:
        raise UsageError(
            f"PixArt has no buckets for size {base_size}. Use 256, 512, 1024, 2048 or 2880, "
            "or --layout webdataset, which takes any."
        )

    def side(pixels: float) -> int:
        return max(1, round(pixels / multiple)) * multiple

    shapes = [(side(base_size * ratio**0.5), side(base_size / ratio**0.5)) for ratio in _RATIOS]
    return {height / width: (height, width) for height, width in shapes}


def nearest_bucket(buckets: dict[float, tuple[int, int]], ratio: float) -> float:
    """The key of the bucket for an image of this height / width."""
    return min(buckets, key=lambda key: abs(key - ratio))


def bucket_shape(buckets: dict[float, tuple[int, int]], ratio: float) -> tuple[int, int]:
    """The (height, width) of the bucket for an image of this height / width."""
    return buckets[nearest_bucket(buckets, ratio)]


def parse_size(size: str) -> tuple[int, int]:
    """Read the value of --size as (height, width)."""
    match = re.fullmatch(r"([1-9]\d{0,3})[xX×]([1-9]\d{0,3})", size.strip())
    if not match or max(int(match[1]), int(match[2])) > 8192:
        raise UsageError(f"--size {size}: write height x width, each up to 8192, as in 480x832.")
    return int(match[1]), int(match[2])


def _rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def _resize(
    image: Image.Image, width: int, height: int, resample: Image.Resampling, fast: bool, halvings: int = 0
) -> Image.Image:
    """Halve the image `halvings` times with a box filter, then resize it."""
    if width * height > MAX_PIXELS:
        raise BadItem(f"resized to {width} x {height} it would pass {MAX_PIXELS // 10**6} megapixels")
    fast = fast and image.size != (width, height) and _torch_has(resample, image)
    box = None
    if reduced := getattr(image, REDUCED, None):  # Its last row and column may be only partly in the picture.
        halvings, box = 0, (0, 0, reduced[0] / reduced[2], reduced[1] / reduced[2])
    # torch halves as Pillow does only while the sides are even.
    while halvings and not (fast and image.width % 2**halvings == image.height % 2**halvings == 0):
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
        halvings -= 1
    if not fast:
        return image.resize((width, height), resample, box)
    import torch
    from torch.nn.functional import interpolate

    # Pillow and torch both keep four bytes for a pixel, so with three each would convert the image.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of read-only bytes, but nothing writes to them.
        pixels = torch.frombuffer(image.tobytes("raw", "RGBX"), dtype=torch.uint8)
    pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    for _ in range(halvings):
        pixels = interpolate(pixels, scale_factor=0.5, mode="bilinear")
    # torch rounds a size down, so the scales are a little too large.
    scales = box and ((height + 1e-3) / box[3], (width + 1e-3) / box[2])
    pixels = interpolate(
        pixels, None if box else (height, width), scales, resample.name.lower(), antialias=True
    )
    rows = pixels[0].permute(1, 2, 0).contiguous()
    return Image.frombytes("RGB", (width, height), rows.numpy(), "raw", "RGBX", rows.stride(0))


def _averaged(image: Image.Image, width: int, height: int) -> Image.Image:
    """Shrink as OpenCV's INTER_AREA does. The float32 sums have its order, so that they round alike."""
    (columns, across), (rows, down) = _coverage(image.width, width), _coverage(image.height, height)
    pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(image.height, image.width)
    result, across = np.empty((height, 4 * width), np.uint8), across.repeat(4, axis=1)
    for top in range(0, height, _STRIP_ROWS):
        strip = slice(top, top + _STRIP_ROWS)
        first, last = rows[0, top], rows[:, strip].max()
        under = pixels[first : last + 1].take(columns, axis=1).view(np.uint8).astype(np.float32)
        narrow = np.einsum("rnx,nx->rx", under, across)
        result[strip] = np.rint(np.einsum("nrx,nr->rx", narrow[rows[:, strip] - first], down[:, strip]))
    return Image.frombytes("RGB", (width, height), result, "raw", "RGBX")  # type: ignore[arg-type]


def _coverage(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The old pixels under each new one, and their weights. Both are (the most under one, `new`)."""
    step = 1 / (new / old)
    starts = np.arange(new) * step
    cells = starts.astype(int) + np.arange(math.ceil(step) + 1)[:, None]
    covered = np.minimum(np.minimum(starts + step, old), cells + 1) - np.maximum(starts, cells)
    weights = (covered * (covered > 1e-3) / np.minimum(step, old - starts)).astype(np.float32)
    return np.minimum(cells, old - 1)[weights.any(1)], weights[weights.any(1)]


def _torch_has(resample: Image.Resampling, image: Image.Image) -> bool:
    """Whether torch has vectorised code that gives Pillow's result."""
    import torch

    has_filter = resample != Image.Resampling.LANCZOS or not libraries.is_older("torch", "2.14")
    return has_filter and image.mode == "RGB" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    return _crop(image, round((image.width - width) / 2), round((image.height - height) / 2), width, height)


def _crop(image: Image.Image, left: int, top: int, width: int, height: int) -> Image.Image:
    cropped = image.crop((left, top, left + width, top + height))
    setattr(cropped, CROP, (top, left, image.width - left - width))
    return cropped
