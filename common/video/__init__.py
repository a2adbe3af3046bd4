"""Decode video files to the frames that a player shows. It needs PyAV."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from ..cache.migrate import NOW_TREATED
from ..errors import BadItem, UsageError
from ..folders.names import STILL
from ..hashes import open_input
from ..images import colours
from ..items import Item, Sample
from . import containers
from .containers import check_size
from .frames import (
    DEINTERLACED,
    OVER_WHITE,
    decoded,
    deinterlaced,
    description,
    guess_matrix,
    linked,
    over_white,
    resampled,
)

_MAX_CLIP_BYTES = 1 << 30  # in all the frames of one sample


def is_still(data: bytes) -> bool:
    """Whether these are an image's bytes. A GIF counts as a video."""
    return bool(STILL.match(data))


@dataclass(frozen=True)
class ClipReader:
    """Reads the start of a video: `frames` frames, or the largest k * step + 1 that a shorter video has.

    `shape_for` maps a video's height / width to the (height, width) to resize and crop it to.
    """

    frames: int
    step: int
    fps: float | None
    shape_for: Callable[[float], tuple[int, int]]
    flip: bool = False
    is_raw: bool = False  # Interlacing, transparency and a stated crop are left as they are stored.
    converts_colours: bool = True
    in_old_cache: bool = False  # Its clips are raw, so one that would now be treated fails.

    def __post_init__(self) -> None:
        if self.fps is not None and not 0.01 <= self.fps <= 1000:
            raise UsageError(f"--fps {self.fps:g} is not between 0.01 and 1000.")
        height, width = self.shape_for(1)
        if self.frames * height * width * 3 > _MAX_CLIP_BYTES:
            raise UsageError(
                f"{self.frames:,} frames of {height}×{width} are more than the limit of "
                f"{_MAX_CLIP_BYTES >> 30} GiB of pixels a clip. Give fewer --frames, or a smaller size."
            )

    def sample(self, item: Item, data: bytes) -> Sample:
        """Make a sample whose "pixels" are uint8 (T, H, W, 3). Without `data`, the item's file is read."""
        notes: set[str] = set()
        with (
            containers.as_bad_item(),
            io.BytesIO(data) if data or not item.path else open_input(item.path) as file,
        ):
            pixels, rate = self._read(file, notes)
        if len(pixels) < self.frames:
            pixels = pixels[: len(pixels) - (len(pixels) - 1) % self.step]
            notes.add("Shorter than --frames, so cut to the largest count that the autoencoder takes")
        pixels = pixels[:, :, ::-1].copy() if self.flip else pixels
        return Sample({"pixels": pixels}, sorted(notes), metadata={"fps": float(rate)} if rate else {})

    def _read(self, file: BinaryIO, notes: set[str]) -> tuple[np.ndarray, Any]:
        """Return the frames, and their rate if it is known."""
        with containers.open_container(file) as container:
            stream = containers.video_stream(container)
            hidden = containers.stated_crop(container, stream) if not self.is_raw else (0, 0, 0, 0)
            with closing(decoded(container, stream, with_alpha=not self.is_raw)) as stored:
                timed = stored if self.is_raw else deinterlaced(stored, notes)
                frames = resampled(timed, self.fps) if self.fps else (frame for frame, *_ in timed)
                pixels = self._to_pixels(islice(frames, self.frames), stream, hidden, notes)
            return pixels, self.fps or stream.guessed_rate

    def _to_pixels(
        self, frames: Iterator[Any], stream: Any, hidden: tuple[int, ...], notes: set[str]
    ) -> np.ndarray:
        """Turn frames into upright RGB with square pixels, resized and cropped to the first frame's shape."""
        previous, form = None, ""
        to_rgba: dict[str, Any] = {}
        for number, stored in enumerate(frames):
            if previous is None:
                view = _View(hidden, stream.sample_aspect_ratio or 1, _rotation_filters(stored))
                shape = self.shape_for(float(view.ratio(stored)))
                pixels = np.empty((self.frames, *shape, 3), np.uint8)
                tagged = stored if hasattr(stored, "color_trc") else stream.codec_context  # before PyAV 17
                space = tagged.color_primaries, tagged.color_trc
                is_wide = self.converts_colours and colours.needs_conversion(*space)
            if stored is previous:
                notes.add("Frames repeated to reach --fps")
            if self.converts_colours:
                guess_matrix(stored, notes)
            frame, previous = stored if self.is_raw else over_white(stored, to_rgba, notes), stored
            if form != (form := description(frame)):  # A screen recording can change it.
                graph = view.filter_graph(frame, *shape, "rgb48le" if is_wide else "rgb24")
            graph.push(frame)
            rgb = graph.pull().to_ndarray()
            pixels[number] = colours.converted(rgb, *space, colours.BT709) if is_wide else rgb
        notes.update(["HDR or wide colours converted to BT.709, with highlights clipped"] * is_wide)
        is_treated = any(hidden) or notes & {DEINTERLACED, OVER_WHITE} or colours.needs_conversion(*space)
        if self.in_old_cache and is_treated and not self.is_raw:
            raise BadItem(NOW_TREATED)
        return pixels[: number + 1]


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
