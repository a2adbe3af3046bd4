"""Decode image files to RGB pixels, whatever their mode, orientation or file extension."""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, UnidentifiedImageError

from .. import decoding, libraries
from ..errors import BadItem
from ..hashes import open_input
from ..items import Item, Sample
from ..options import ImageOptions
from . import colours

MAX_ASPECT_RATIO = 100
# A cropped image has this attribute. It holds the pixels that were cut at the top, the left and the right.
CROP = "_featcache_crop"
# A JPEG that was decoded at a reduced scale has this one. It holds the full width and height, and the factor.
REDUCED = "_featcache_reduced"
SWAPPED_SIDES = (
    "the list has its height and width swapped; --clean-list FILE fixes them, then run with that list and "
    "--repair"
)

_PNG_TAIL_BYTES = 1 << 17  # A PNG may have its metadata after the pixels.

ShapeFor = Callable[[float], tuple[int, int]]  # from an image's height / width to its crop's height and width


def full_size(image: Image.Image) -> tuple[int, int]:
    """The width and height that an image has in its file, even if it was decoded at a reduced scale."""
    return getattr(image, REDUCED, image.size)[:2]


@dataclass(frozen=True)
class Decoder:
    """Makes samples of image files. The defaults are what the layout does without --exif and --icc."""

    options: ImageOptions
    default_exif: Literal["apply", "ignore"] = "apply"
    min_side: int = 1
    default_icc: Literal["apply", "ignore"] = "ignore"

    def __post_init__(self) -> None:
        libraries.require("PIL")  # An old Pillow's errors would look like bad images.

    @property
    def settings(self) -> dict[str, object]:
        exif = "ignore" if self.options.raw_pixels else self.options.exif or self.default_exif
        converts = not self.options.raw_pixels and (self.options.icc or self.default_icc) == "apply"
        icc = {"icc": "apply"} if converts else {}  # Older records lack this key.
        return {"exif": exif, "raw_pixels": self.options.raw_pixels, **icc}

    def prepare(self, transform: Callable[[Image.Image], Image.Image]) -> Callable[[Item, bytes], Sample]:
        """Make a recipe's `prepare`, for the common case that the transform needs only the image."""
        return lambda item, data: self.sample(data, transform)

    def sample(
        self,
        data: bytes,
        transform: Callable[[Image.Image], Image.Image],
        *,
        listed_ratio: float = 0.0,
        shape_for: ShapeFor | None = None,
    ) -> Sample:
        """Make a sample whose "pixels" are uint8 (H, W, 3). `listed_ratio` is a list's height / width.

        With `shape_for`, a JPEG is decoded at a half, a quarter or an eighth, if it still covers that shape.
        """
        sample = Sample({})
        image = self._decode(data, sample.notes, shape_for)
        if listed_ratio and (listed_ratio - 1) * (image.height - image.width) < 0:
            raise BadItem(SWAPPED_SIDES)
        sample.metadata["original_size"] = full_size(image)[::-1]
        sample.arrays["pixels"] = np.asarray(cropped := transform(image))
        if cut := getattr(cropped, CROP, None):  # A step of your own after the crop drops this attribute.
            sample.metadata["crop_top_left"] = list(cut[:2])
        return sample

    def size(self, path: str | os.PathLike[str]) -> tuple[int, int]:
        """Find the (width, height) that a file decodes to, from its header alone where possible."""
        with open_input(os.fspath(path)) as file, _as_bad_item():
            file.seek(max(0, os.fstat(file.fileno()).st_size - _PNG_TAIL_BYTES))
            has_late_exif = b"exif" in file.read().lower()
            image = decoding.open_image(file)
            _check_size(*image.size, self.min_side)
            if image.format == "TIFF" or (image.format == "PNG" and has_late_exif):
                image.load()
            turned = self.settings["exif"] == "apply" and decoding.orientation_of(image) > 4
        return (image.height, image.width) if turned else image.size

    def image(self, data: bytes) -> Image.Image:
        """Decode the image, without any transform."""
        return self._decode(data, []).convert("RGB")

    def _decode(self, data: bytes, notes: list[str], shape_for: ShapeFor | None = None) -> Image.Image:
        if not data:
            raise BadItem("the file is empty")
        with _as_bad_item():
            stored = decoding.open_image(io.BytesIO(data))
            _check_size(*stored.size, self.min_side)
            if stored.format != "MPO" and getattr(stored, "is_animated", False):  # An MPO is a photo.
                notes.append("Animations, of which only the first frame is encoded")
            if _has_16_bits(stored) and not self.options.raw_pixels:
                notes.append("16-bit samples scaled to 8 bits")
            reduced = shape_for and stored.format in ("JPEG", "MPO") and self._reduce(stored, shape_for)
            stored.load()
            if self.options.raw_pixels:
                return stored
            image = decoding.to_8_bits(stored)
        image, alpha = decoding.split_alpha(image)
        image = self._in_srgb(image, stored, data, notes)
        if alpha is not None:
            notes.append("Transparency laid over white")
        image = self._oriented(decoding.over_white(image, alpha), decoding.orientation_of(stored), notes)
        if reduced:
            setattr(image, REDUCED, reduced)
        return image

    def _reduce(self, jpeg: Image.Image, shape_for: ShapeFor) -> tuple[int, int, int] | None:
        """Choose the scale at which libjpeg decodes. Return the value of REDUCED, or None at full size."""
        orientation = decoding.orientation_of(jpeg) if self.settings["exif"] == "apply" else 1
        width, height = jpeg.size[::-1] if orientation > 4 else jpeg.size
        rows, columns = shape_for(height / width)
        factor = next((each for each in (8, 4, 2) if height >= each * rows and width >= each * columns), 1)
        if orientation != 1:  # A partial pixel at the right or the bottom would be turned to another side.
            factor = math.gcd(factor, width, height)
        if factor == 1 or not jpeg.draft(None, (jpeg.width // factor, jpeg.height // factor)):
            return None
        return width, height, factor

    def _in_srgb(self, image: Image.Image, stored: Image.Image, data: bytes, notes: list[str]) -> Image.Image:
        try:
            convert = colours.conversion_for(stored, data)
        except Exception:  # A damaged tag need not even be bytes. Viewers ignore it too.
            notes.append("Colour profile ignored, as it cannot be read")
            return image
        if convert and "icc" in self.settings:
            notes.append("Colours converted to sRGB")
            return convert(image)
        if convert:
            notes.append("Colour profile ignored (--icc apply converts to sRGB)")
        return image

    def _oriented(self, image: Image.Image, orientation: int, notes: list[str]) -> Image.Image:
        if orientation != 1 and self.settings["exif"] == "apply":
            notes.append("EXIF orientation applied")
            return decoding.upright(image, orientation)
        if orientation != 1 and self.options.exif is None:
            notes.append(
                "EXIF orientation ignored, as by this layout's trainer (--exif apply turns them upright)"
            )
        return image


@contextmanager
def _as_bad_item() -> Iterator[None]:
    """Turn what Pillow raises for a bad file into the item's failure."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about metadata that we do not read.
            yield
    except UnidentifiedImageError:
        raise BadItem("not an image, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise BadItem(f"more than the limit of {decoding.MAX_PIXELS // 10**6} megapixels") from None
    except BadItem:
        raise
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise BadItem(f"cannot be decoded: {error}") from None


def _has_16_bits(unloaded: Image.Image) -> bool:
    """Pillow gives 16-bit colour images an 8-bit mode, so only their decoder's arguments show it."""
    if unloaded.format == "BMP":  # In a BMP, 16 bits are a whole pixel.
        return False
    return unloaded.mode.startswith("I") or any(
        ";16" in str(tile[3]) for tile in getattr(unloaded, "tile", ())
    )


def _check_size(width: int, height: int, min_side: int) -> None:
    size = f"{width} x {height} pixels"
    if width * height > decoding.MAX_PIXELS:
        raise BadItem(f"{size} is more than the limit of {decoding.MAX_PIXELS // 10**6} megapixels")
    if min(width, height) < min_side:
        raise BadItem(f"{size} has a side under {min_side} px")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadItem(f"{size} is beyond the aspect ratio limit of {MAX_ASPECT_RATIO}:1")
