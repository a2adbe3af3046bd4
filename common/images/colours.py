"""Conversions to sRGB: Pillow's for an ICC profile, and FFmpeg's for a colour space that H.273 numbers."""

import io
import re
import struct
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from ..errors import BadItem

BT709, SRGB = 1, 13  # transfer curves

_HDR_CURVES = (8, 16, 18)  # linear, PQ and HLG
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
_SAME_COLOUR = 3  # The many sRGB profiles differ by up to this many levels out of 255.
_TILE = 256  # FFmpeg takes seconds to prepare a conversion for one size, so all pixels go through in tiles.
_AT_WORK = threading.Lock()  # Without worker processes, threads share a conversion.
_ADOBE_RGB = {  # the values of its ICC tags, from Adobe's specification
    b"rXYZ": (0.60974, 0.31111, 0.01947),
    b"gXYZ": (0.20528, 0.62567, 0.06087),
    b"bXYZ": (0.14919, 0.06322, 0.74457),
    b"rTRC": (0, 563 / 256),  # A plain power. Pillow's sRGB profile has one curve for all three colours.
}

Convert = Callable[[Image.Image], Image.Image]


def conversion_for(image: Image.Image, data: bytes) -> Convert | None:
    """What converts the pixels of this opened file to sRGB. It is None if nothing would change."""
    profile = image.info.get("icc_profile") or (_adobe_rgb() if _exif_says_adobe_rgb(image) else None)
    primaries, curve = _numbered_space(image, data)
    if profile and curve not in _HDR_CURVES:  # An ICC profile cannot describe HDR.
        return _from_profile(profile, image.mode == "CMYK")
    if not needs_conversion(primaries, curve):
        return None
    return lambda each: Image.fromarray(converted(np.asarray(each.convert("RGB")), primaries, curve, SRGB))


# ICC profiles


@lru_cache(64)  # A data set has few profiles.
def _from_profile(profile: bytes, is_cmyk: bool) -> Convert | None:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space)
    if mode is None or (mode == "CMYK") != is_cmyk:
        raise ValueError("the profile is for other channels than the image has")
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")

    def convert(image: Image.Image) -> Image.Image:
        return transform.apply(image.convert(mode))

    colours = np.array([list(product(range(32, 256, 48), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(convert(probe), int) - np.asarray(probe.convert("RGB"))
    return convert if np.abs(change).max() > _SAME_COLOUR else None


def _exif_says_adobe_rgb(image: Image.Image) -> bool:
    """A camera embeds no profile. It marks such a JPEG as "uncalibrated", with the index R03."""
    if b"R03\0" not in (image.info.get("exif") or b""):
        return False
    tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
    is_uncalibrated = tags.get(ExifTags.Base.ColorSpace) == 0xFFFF and ExifTags.IFD.Interop in tags
    return is_uncalibrated and image.getexif().get_ifd(ExifTags.IFD.Interop).get(1) == "R03"


@lru_cache(1)
def _adobe_rgb() -> bytes:
    """Pillow makes no such profile, so Adobe's values go into the tags of its sRGB profile."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, values in _ADOBE_RGB.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag, 128) + 4)
        struct.pack_into(f">{len(values)}i", profile, start + 8, *(round(each * 65536) for each in values))
    return bytes(profile)


# Numbered colour spaces, as in HEIC, AVIF, PNG and video


def needs_conversion(primaries: int, curve: int) -> bool:
    return primaries in _WIDE_PRIMARIES or curve in _HDR_CURVES


def converted(pixels: np.ndarray, primaries: int, curve: int, to_curve: int) -> np.ndarray:
    """Convert uint8 or uint16 RGB to uint8 with sRGB's primaries. HDR also gets the curve `to_curve`."""
    try:
        import av

        form = "rgb24" if pixels.dtype == np.uint8 else "rgb48le"
        graph = _graph(form, primaries, curve if curve in _HDR_CURVES else to_curve, to_curve)
    except Exception:  # PyAV is missing, or its FFmpeg lacks these options.
        raise BadItem(
            "its HDR or wide colours need FFmpeg 8 to be converted; run `pip install -U av`"
        ) from None
    tiles = np.resize(pixels, (-(-pixels.size // (3 * _TILE**2)), _TILE, _TILE, 3))
    result = np.empty(tiles.shape, np.uint8)
    with _AT_WORK:
        for number, tile in enumerate(tiles):
            graph.push(av.VideoFrame.from_ndarray(tile, format=form))
            result[number] = graph.pull().to_ndarray()
    return result.reshape(-1)[: pixels.size].reshape(pixels.shape)


@cache
def _graph(form: str, primaries: int, curve: int, to_curve: int) -> Any:
    """The intent `perceptual` would keep more of the highlights, but it darkens the whole picture."""
    import av

    source = f"in_primaries={primaries if primaries in (1, *_WIDE_PRIMARIES) else 9}:in_transfer={curve}"
    target = f"out_primaries=bt709:out_transfer={to_curve}:intent=relative_colorimetric"
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", f"video_size={_TILE}x{_TILE}:time_base=1/1000:pix_fmt={form}"),
        graph.add("scale", f"{source}:{target}:threads=1"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph


def _numbered_space(image: Image.Image, data: bytes) -> tuple[int, int]:
    """The primaries and the curve that a file states. Pillow does not give those of an AVIF or a PNG."""
    if stated := image.info.get("nclx_profile"):
        return stated["color_primaries"], stated["transfer_characteristics"]
    if image.format == "AVIF" and (box := re.search(rb"(?s)colrnclx\0(.)\0(.)", data[: 1 << 20])):
        return ord(box[1]), ord(box[2])
    if image.format == "PNG" and (chunk := re.search(rb"(?s)\0\x04cICP(.)(.)", data[: data.find(b"IDAT")])):
        return ord(chunk[1]), ord(chunk[2])
    return 1, SRGB
