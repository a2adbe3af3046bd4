"""The steps from an image file to RGB pixels. `common/` and `datasets/` hold equal copies of this file."""

from __future__ import annotations

import os
import warnings
from contextlib import nullcontext
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

MAX_PIXELS = 200_000_000

# Only raster formats are read, as Pillow would hand PostScript to an interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "HEIF")
_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION = 258, 262, 274


def open_image(file: str | os.PathLike[str] | IO[bytes]) -> Image.Image:
    """Read the header. Pillow's own limits, which are global, are raised so that valid files pass."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
    Image.init()
    try:
        return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if "HEIF" in Image.OPEN or not _is_heic(file):
            raise
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("it is a HEIC; run `pip install pillow-heif`") from None
    pillow_heif.register_heif_opener(decode_threads=1, thumbnails=False)
    return open_image(file)


def _is_heic(file: str | os.PathLike[str] | IO[bytes]) -> bool:
    with open(file, "rb") if isinstance(file, (str, os.PathLike)) else nullcontext(file) as opened:
        opened.seek(4)
        return opened.read(8) in (b"ftypheic", b"ftypheix", b"ftypmif1")


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation that is left to apply, from the metadata read so far. 1 is upright."""
    if image.format == "TIFF":  # Pillow rotates a TIFF as it loads it.
        return 1
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # PNG's own getexif would decode the pixels.
            orientation = int(Image.Image.getexif(image).get(_ORIENTATION, 1))
    except Exception:  # Broken metadata does not spoil the pixels.
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    bare = image.copy()
    bare.info.clear()  # exif_transpose would write the metadata again, and fail where it is broken.
    bare.getexif()[_ORIENTATION] = orientation
    return ImageOps.exif_transpose(bare)


def to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a 12- or 16-bit grey image, which Pillow would clip at 255. Other images are not changed."""
    if image.mode == "F":
        raise ValueError("floating-point samples have no known range; convert it to 8 or 16 bits")
    if not image.mode.startswith("I"):
        return image
    tags: Any = getattr(image, "tag_v2", {})
    white = 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    samples = np.asarray(image)
    if samples.min() < 0 or samples.max() > white:
        raise ValueError("signed or 32-bit samples have no known range; convert it to 8 or 16 bits")
    levels = ((samples.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    grey = Image.fromarray(255 - levels if tags.get(_PHOTOMETRIC) == 0 else levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray((samples != image.info["transparency"]).astype(np.uint8) * 255))
    return grey


def split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Split an image into its colours and its alpha channel. An opaque image gives None for the latter."""
    if image.mode not in ("P", "PA", "LA", "RGBA") and "transparency" not in image.info:
        return image, None
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    return image.convert("RGB"), None if alpha.getextrema()[0] == 255 else alpha


def over_white(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """Convert the image to RGB, with white behind its transparent parts."""
    if alpha is not None:
        image = Image.merge("RGBA", (*image.convert("RGB").split(), alpha))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")
