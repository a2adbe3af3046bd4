"""Decode an image as the extractors do by default, so that pixels and cached latents agree."""

from PIL import Image

from ._decoding import open_image, orientation_of, over_white, split_alpha, to_8_bits, upright
from ._files import StrPath, reading


def load_image(path: StrPath) -> Image.Image:
    """The first frame in RGB: rotated by EXIF, scaled to 8 bits, with transparency laid over white."""
    with reading(path), open_image(path) as stored:
        stored.load()
        return upright(over_white(*split_alpha(to_8_bits(stored))), orientation_of(stored)).copy()
