"""Turn stored frames into upright RGB with square pixels, resized and cropped to one shape."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from ..errors import BadItem
from ..images import colours
from .containers import check_size
from .frames import description, guess_matrix, linked, over_white

Crop = Callable[[Image.Image, tuple[int, int]], Image.Image]  # to a (height, width)


class Converter:
    """Converts one video's frames. The `first` decides their shape. Without `shape_for`, that is its own."""

    def __init__(
        self,
        first: Any,
        stream: Any,
        hidden: tuple[int, ...],
        shape_for: Callable[[float], tuple[int, int]] | None,
        notes: set[str],
        *,
        is_raw: bool,
        converts_colours: bool,
        crop: Crop | None = None,
    ) -> None:
        self._view = view = _View(hidden, stream.sample_aspect_ratio or 1, _rotation_filters(first))
        self.shape = shape_for(float(view.ratio(first))) if shape_for else view.shown_shape(first)
        tagged = first if hasattr(first, "color_trc") else stream.codec_context  # before PyAV 17
        self._space = tagged.color_primaries, tagged.color_trc
        self.is_wide = colours.needs_conversion(*self._space)
        self._notes, self._is_raw, self._converts = notes, is_raw, converts_colours
        self._to_rgba: dict[str, Any] = {}
        self._form, self._previous, self._crop = "", None, crop

    def __call__(self, stored: Any) -> np.ndarray:
        if stored is self._previous:
            self._notes.add("Frames repeated to reach --fps")
        if self._converts:
            guess_matrix(stored, self._notes)
        frame = stored if self._is_raw else over_white(stored, self._to_rgba, self._notes)
        self._previous, narrows = stored, self._converts and self.is_wide
        if self._form != (form := description(frame)):  # A screen recording can change it.
            pixel_format = "rgb48le" if narrows else "rgb24"
            height, width = self._view.shown_shape(frame) if self._crop else self.shape
            self._form, self._graph = form, self._view.filter_graph(frame, height, width, pixel_format)
        self._graph.push(frame)
        rgb = self._graph.pull().to_ndarray()
        if narrows:
            self._notes.add("HDR or wide colours converted to BT.709, with highlights clipped")
            rgb = colours.converted(rgb, *self._space, colours.BT709)
        return np.asarray(self._crop(Image.fromarray(rgb), self.shape)) if self._crop else rgb


@dataclass(frozen=True)
class _View:
    """What a player shows of a stored frame."""

    hidden: tuple[int, ...]  # pixels at the left, right, top and bottom
    pixel_aspect: Fraction | int
    rotation: list[str]  # the filters that turn it upright

    def size(self, frame: Any) -> tuple[int, int]:
        width, height = frame.width - sum(self.hidden[:2]), frame.height - sum(self.hidden[2:])
        if min(width, height) < 1:
            raise BadItem("its container crops the whole picture away")
        return width, height

    def ratio(self, frame: Any) -> Fraction:
        """Its height / width."""
        stored = Fraction(*self.size(frame)[::-1]) / self.pixel_aspect
        return 1 / stored if "transpose" in self.rotation else stored

    def shown_shape(self, frame: Any) -> tuple[int, int]:
        width, height = self.size(frame)
        shape = height, max(1, round(width * self.pixel_aspect))
        return shape[::-1] if "transpose" in self.rotation else shape

    def filter_graph(self, frame: Any, height: int, width: int, pixel_format: str) -> Any:
        """Build the filters that resize, convert, rotate and crop frames of this one's format."""
        check_size(frame.width, frame.height)
        ratio, shown = self.ratio(frame), self.size(frame)
        cover = max(width, int(height / ratio)), max(height, int(width * ratio))
        check_size(*cover)
        across, down = cover[::-1] if "transpose" in self.rotation else cover
        # At an odd width, FFmpeg has no SIMD code for packed RGB. Planar RGB gives the same values faster.
        in_planes = across % 2 and across != shown[0] and pixel_format == "rgb24"
        steps = [
            ("buffer", description(frame)),
            *[("crop", "{}:{}:{}:{}:exact=1".format(*shown, *self.hidden[::2]))] * any(self.hidden),
            ("setparams", "color_trc=unknown"),  # No curve is converted here, but some would be refused.
            ("scale", f"w={across}:h={down}:flags=bicubic:threads=1"),
            *[("format", "gbrp"), ("scale", "threads=1")] * in_planes,
            ("format", pixel_format),
            *((name,) for name in self.rotation),
            ("crop", f"{width}:{height}:{(cover[0] - width) // 2}:{(cover[1] - height) // 2}"),
        ]
        return linked(*steps)


def _rotation_filters(frame: Any) -> list[str]:
    """The filters that do what the frame's display matrix says: (x, y) goes to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if (a or d) and (b or c):
        raise BadItem("it is rotated by an angle that is no multiple of 90 degrees")
    needed = {"transpose": b or c, "hflip": a + c < 0, "vflip": b + d < 0}
    return [name for name, is_needed in needed.items() if is_needed]
