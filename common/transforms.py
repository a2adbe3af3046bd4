"""Resizing and cropping, pixel for pixel as the originals do it. Each returns an RGB image.

With `fast`, torch resizes instead of Pillow. It is several times faster, but a few values round differently.
A JPEG that was decoded at a reduced scale gets the sizes and the corners that it would get at full size.
"""

import warnings

from PIL import Image

from . import _libraries
from .errors import BadItem
from .images import CROP, MAX_PIXELS, REDUCED, full_size

_LANCZOS_FROM = 2048  # PixArt changes its filter at this size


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
    return _rgb(resized.crop((0, 0, size, size)))  # a crop past the edge is filled with zeros


def pixart_crop(image: Image.Image, size: int, *, fast: bool = False) -> Image.Image:
    """torchvision's Resize(size), then CenterCrop(size)."""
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


def mirror(image: Image.Image) -> Image.Image:
    """Flip left and right. A crop's corner becomes the one that it has in the flipped picture."""
    mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if cut := getattr(image, CROP, None):
        top, left, right = cut
        setattr(mirrored, CROP, (top, right, left))
    return mirrored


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
        warnings.simplefilter("ignore")  # about the read-only bytes: we only read them, and a copy is slow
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


def _torch_has(resample: Image.Resampling, image: Image.Image) -> bool:
    """Whether torch has vectorised code that gives Pillow's result."""
    import torch

    has_filter = resample != Image.Resampling.LANCZOS or not _libraries.is_older("torch", "2.14")
    return has_filter and image.mode == "RGB" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    return _crop(image, round((image.width - width) / 2), round((image.height - height) / 2), width, height)


def _crop(image: Image.Image, left: int, top: int, width: int, height: int) -> Image.Image:
    cropped = image.crop((left, top, left + width, top + height))
    setattr(cropped, CROP, (top, left, image.width - left - width))
    return cropped
