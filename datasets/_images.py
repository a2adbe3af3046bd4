"""Decode an image as the extractors do by default, so that pixels and cached latents agree."""

from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

from ._files import StrPath, reading

# Raster formats only: Pillow would hand PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")


def load_image(path: StrPath) -> Image.Image:
    """The first frame in RGB: upright, 16-bit samples scaled to 8 bits, transparency laid over white."""
    Image.init()
    with reading(path), Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as stored:
        stored.load()
        with suppress(Exception):  # broken metadata does not spoil the pixels
            ImageOps.exif_transpose(stored, in_place=True)
        image: Image.Image = stored
        if image.mode.startswith("I"):
            image = _to_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    samples = np.asarray(image)
    grey = np.rint(samples.clip(0, 65535) / np.float32(257)).astype(np.uint8)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)
