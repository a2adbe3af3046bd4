"""Video files to frames, as the ffmpeg program shows them. Only this module needs PyAV."""

from __future__ import annotations

import io
import math
import re
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from ..errors import BadItem, UsageError
from ..items import Item, Sample
from .video_ends import missing_end

try:
    import av
except ImportError as error:
    raise UsageError(f"--frames needs PyAV ({error}). Run `pip install av`.") from None
if int(av.__version__.split(".")[0]) < 15:
    raise UsageError(f"--frames needs PyAV 15 or later, not {av.__version__}. Run `pip install -U av`.")

_MAX_PIXELS = 8192 * 4352  # in a frame of a file
_MAX_HOURS = 4
_MAX_CLIP_BYTES = 1 << 30  # of the frames that one sample holds

# Whatever its name, FFmpeg would take a text file for a playlist, and open what that names.
_CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf"
# How JPEG, PNG, WebP, AVIF, BMP, TIFF and PPM begin.
_STILL = re.compile(
    rb"\xff\xd8|\x89PNG|RIFF....WEBP|....ftyp(avi[fs]|mif1)|BM|II[*+]|MM\0[*+]|P[1-6]", re.DOTALL
)
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them
_SHORT = "Shorter than --frames, so cut to the largest count that the autoencoder takes"

_Timed = tuple[Any, Fraction, Fraction]


def is_still(data: bytes) -> bool:
    """Whether these are an image's bytes. A GIF counts as a video."""
    return bool(_STILL.match(data))


@dataclass(frozen=True)
class Decoder:
    """Reads the start of a video: `frames` frames, or of a shorter one the most that is k * step + 1.

    `size_for` gives the (height, width) to cover and crop to, for a video of some height / width.
    """

    frames: int
    step: int
    fps: float | None
    size_for: Callable[[float], tuple[int, int]]

    def __post_init__(self) -> None:
        if self.fps is not None and not 0.01 <= self.fps <= 1000:
            raise UsageError(f"--fps {self.fps:g} is not between 0.01 and 1000.")
        height, width = self.size_for(1)
        if self.frames * height * width * 3 > _MAX_CLIP_BYTES:
            raise UsageError(
                f"{self.frames:,} frames of {height}×{width} are more than the limit of "
                f"{_MAX_CLIP_BYTES >> 30} GiB of pixels a clip. Give fewer --frames, or a smaller size."
            )

    def sample(self, item: Item, data: bytes) -> Sample:
        """A sample whose "pixels" are uint8 (T, H, W, 3). Without `data`, the video is the item's file."""
        notes: set[str] = set()
        with _damage_named(), io.BytesIO(data) if data or not item.path else open(item.path, "rb") as file:
            pixels = self._read(file, notes)
        if len(pixels) < self.frames:
            pixels = pixels[: len(pixels) - (len(pixels) - 1) % self.step]
            notes.add(_SHORT)
        return Sample({"pixels": pixels}, sorted(notes))

    def _read(self, file: BinaryIO, notes: set[str]) -> np.ndarray:
        with _open(file) as container:
            stream = _video_stream(container)
            with closing(_decoded(container, stream, notes)) as timed:
                chosen = _resampled(timed, self.fps, notes) if self.fps else (frame for frame, *_ in timed)
                first = next(chosen, None)
                if first is None:
                    raise BadItem("its video stream holds no frame")
                view = _View(first, stream.sample_aspect_ratio or Fraction(1), self.size_for)
                pixels = np.empty((self.frames, *view.size, 3), np.uint8)
                pixels[0], count = view.of(first), 1
                for count, frame in enumerate(islice(chosen, self.frames - 1), 2):
                    pixels[count - 1] = view.of(frame)
        return pixels[:count]


@contextmanager
def _damage_named() -> Iterator[None]:
    """FFmpeg skips the damaged stretches of an .mkv or .webm, and says so only in its log."""
    av.logging.set_level(max(av.logging.get_level() or 0, av.logging.ERROR))
    av.logging.set_skip_repeated(False)  # or a second file with the same damage would pass
    with av.logging.Capture() as log:
        try:
            yield
        except av.FFmpegError as error:
            raise BadItem(f"cannot be decoded: {error.strerror}") from None
    for level, speaker, message in log:
        if level <= av.logging.ERROR and speaker.startswith("matroska"):
            raise BadItem(f"the file is damaged or cut short: {message.strip()}")


def _open(file: BinaryIO) -> Any:
    if not file.read(1):
        raise BadItem("the file is empty")
    if problem := missing_end(file):
        raise BadItem(f"the file is cut short: {problem}")
    file.seek(0)
    try:
        return av.open(
            file, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError):
        raise BadItem("not a video, or its header is damaged or missing") from None


def _video_stream(container: Any) -> Any:
    """Of several, the one that ffmpeg takes: the default one, or else the largest."""
    marks = av.stream.Disposition
    streams = [each for each in container.streams.video if not each.disposition & marks.attached_pic]
    if not streams:
        raise BadItem("the file has no video stream")
    if not (streams := [each for each in streams if each.codec_context]):
        raise BadItem("PyAV has no decoder for its video stream")
    stream = max(streams, key=lambda each: (bool(each.disposition & marks.default), each.width * each.height))
    if (hours := (container.duration or 0) / av.time_base / 3600) > _MAX_HOURS:
        raise BadItem(f"{hours:.1f} hours is more than the limit of {_MAX_HOURS}; cut it into clips")
    _check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.thread_count = 1  # every core has a worker already
    return stream


def _check_size(width: int, height: int) -> None:
    if width * height > _MAX_PIXELS:
        raise BadItem(
            f"{width} x {height} pixels is more than the limit of {_MAX_PIXELS / 1e6:.1f} megapixels"
        )


def _decoded(container: Any, stream: Any, notes: set[str]) -> Generator[_Timed, None, None]:
    """Each frame with the times, in seconds, at which it appears and is due to go."""
    end = Fraction(0)
    for number, frame in enumerate(container.decode(stream)):
        if frame.is_corrupt:
            raise BadItem(f"frame {number} is damaged")
        if getattr(frame, "color_trc", stream.codec_context.color_trc) in _HDR_TRANSFERS:
            notes.add("Warning: HDR video is not tone-mapped, so it looks washed out")
        if frame.interlaced_frame:
            notes.add("Warning: interlaced video is not deinterlaced")
        # AVI stores no display times, and the ones that FFmpeg makes up for it are out of order.
        stamp = frame.dts if container.format.name == "avi" else frame.pts
        start = end if stamp is None else stamp * stream.time_base
        end = start + (frame.duration * stream.time_base or 1 / (stream.guessed_rate or Fraction(25)))
        yield frame, start, end


def _resampled(timed: Iterable[_Timed], fps: float, notes: set[str]) -> Iterator[Any]:
    """FFmpeg's fps filter: each tick gets the last frame whose time rounds to it, or to an earlier one."""
    rate = Fraction(fps).limit_denominator(1001)

    def with_last_ticks() -> Iterator[tuple[Any, int]]:
        held = None
        for frame, start, end in timed:
            if held is None:
                origin = start
            else:
                yield held, _nearest((start - origin) * rate)
            held, held_end = frame, end
        if held is not None:
            yield held, max(1, _nearest((held_end - origin) * rate))

    tick = 0
    for frame, until in with_last_ticks():
        for repeat in range(until - tick):
            if repeat:
                notes.add("Frames repeated to reach --fps")
            yield frame
        tick = max(tick, until)


def _nearest(number: Fraction) -> int:
    return math.floor(number + Fraction(1, 2))


class _View:
    """Turns a video's frames into upright RGB with square pixels, covering `size` and cropped to it."""

    def __init__(
        self, first: Any, pixel_aspect: Fraction, size_for: Callable[[float], tuple[int, int]]
    ) -> None:
        self._turns = _turns(first)
        self._pixel_aspect = pixel_aspect
        self.size = size_for(float(self._ratio(first)))
        self._graph: Any = None
        self._format: tuple[Any, ...] = ()

    def of(self, frame: Any) -> np.ndarray:
        format = frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
        if format != self._format:  # as happens within a recorded call or screen
            self._graph, self._format = self._filters(frame), format
        self._graph.push(frame)
        return self._graph.pull().to_ndarray()

    def _ratio(self, frame: Any) -> Fraction:
        stored = frame.height / (frame.width * self._pixel_aspect)
        return 1 / stored if "transpose" in self._turns else stored

    def _filters(self, frame: Any) -> Any:
        _check_size(frame.width, frame.height)
        (height, width), ratio = self.size, self._ratio(frame)
        cover = max(width, int(height / ratio)), max(height, int(width * ratio))
        _check_size(*cover)
        across, down = cover[::-1] if "transpose" in self._turns else cover
        # Scaling to an odd width, FFmpeg packs RGB without vector code. Planes give the same values sooner.
        in_planes = across % 2 and across != frame.width
        graph = av.filter.Graph()
        source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000"
        graph.link_nodes(
            graph.add("buffer", f"{source}:colorspace={frame.colorspace}:range={frame.color_range}"),
            graph.add("setparams", "color_trc=unknown"),  # no curve is converted, but some would be refused
            graph.add("scale", f"w={across}:h={down}:flags=bicubic:threads=1"),
            *([graph.add("format", "gbrp"), graph.add("scale", "threads=1")] if in_planes else []),
            graph.add("format", "rgb24"),
            *map(graph.add, self._turns),
            graph.add("crop", f"{width}:{height}:{(cover[0] - width) // 2}:{(cover[1] - height) // 2}"),
            graph.add("buffersink"),
        ).configure()
        return graph


def _turns(frame: Any) -> list[str]:
    """The filters that do what the frame's display matrix says: (x, y) goes to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if (a or d) and (b or c):
        raise BadItem("it is to be shown turned by an angle that is no multiple of 90 degrees")
    needed = {"transpose": b or c, "hflip": a + c < 0, "vflip": b + d < 0}
    return [name for name, is_needed in needed.items() if is_needed]
