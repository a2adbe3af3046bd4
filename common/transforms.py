"""Resizing and cropping, pixel for pixel as the originals do it. Each returns an RGB image."""

from PIL import Image

from .errors import BadItem
from .images import MAX_PIXELS

_LANCZOS_FROM = 2048  # PixArt changes its filter at this size


def adm_crop(image: Image.Image, size: int) -> Image.Image:
    """The centre crop of ADM (guided-diffusion), which DDT and LlamaGen use."""
    image = _rgb(image)
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    image = _resize(image, round(image.width * scale), round(image.height * scale), Image.Resampling.BICUBIC)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def resize_longest(image: Image.Image, size: int) -> Image.Image:
    """Fit the long side to `size`, and pad right and bottom with black."""
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    resized = _resize(image, width, height, Image.Resampling.BICUBIC)
    return _rgb(resized.crop((0, 0, size, size)))  # a crop past the edge is filled with zeros


def pixart_crop(image: Image.Image, size: int) -> Image.Image:
    """torchvision's Resize(size), then CenterCrop(size)."""
    width, height = (int(size * side / min(image.size)) for side in image.size)
    resample = Image.Resampling.LANCZOS if size >= _LANCZOS_FROM else Image.Resampling.BILINEAR
    return _centre(_resize(_rgb(image), width, height, resample), size, size)


def bucket_crop(image: Image.Image, bucket: tuple[int, int], base_size: int) -> Image.Image:
    """Resize to cover a (height, width) bucket, and crop the centre."""
    height, width = bucket
    if height / image.height > width / image.width:
        cover = max(width, int(image.width * height / image.height)), height
    else:
        cover = width, max(height, int(image.height * width / image.width))
    resample = Image.Resampling.LANCZOS if base_size >= _LANCZOS_FROM else Image.Resampling.BICUBIC
    return _centre(_resize(_rgb(image), *cover, resample), width, height)


def _rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def _resize(image: Image.Image, width: int, height: int, resample: Image.Resampling) -> Image.Image:
    if width * height > MAX_PIXELS:
        raise BadItem(f"resized to {width} x {height} it would pass {MAX_PIXELS // 10**6} megapixels")
    return image.resize((width, height), resample)


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
