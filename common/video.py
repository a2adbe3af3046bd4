"""Decode video files to the frames that the ffmpeg program shows. Only this module needs PyAV."""

import io
import os
import re
import struct
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from .errors import BadItem, UsageError
from .hashes import open_input
from .items import Item, Sample

try:
    import av
except ImportError as error:
    raise UsageError(f"--frames needs PyAV ({error}). Run `pip install av`.") from None
if int(av.__version__.split(".")[0]) < 15:
    raise UsageError(f"--frames needs PyAV 15 or later, not {av.__version__}. Run `pip install -U av`.")

_MAX_PIXELS = 8192 * 4352  # in one frame of an input file
_MAX_HOURS = 4
_MAX_CLIP_BYTES = 1 << 30  # in all the frames of one sample
_MAX_HEADERS = 100_000  # so that a file with nothing but headers cannot stall a worker

# Only these are opened, as FFmpeg would read a text file of any name as a playlist, and open the
# files that it lists.
_CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf"
# JPEG, PNG, WebP, AVIF, HEIC, BMP, TIFF and PPM files start with these bytes.
_STILL = re.compile(
    rb"\xff\xd8|\x89PNG|RIFF....WEBP|....ftyp(avi[fs]|mif1|hei[cx])|BM|II[*+]|MM\0[*+]|P[1-6]", re.DOTALL
)
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them

_Timed = tuple[Any, Fraction, Fraction]  # a frame, and the seconds at which it starts and ends


def is_still(data: bytes) -> bool:
    """Whether these are an image's bytes. A GIF counts as a video."""
    return bool(_STILL.match(data))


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
    is_trained_on: Callable[[int], bool] = lambda frames: True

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
        with _as_bad_item(), io.BytesIO(data) if data or not item.path else open_input(item.path) as file:
            pixels, rate = self._read(file, notes)
        if len(pixels) < self.frames:
            pixels = pixels[: len(pixels) - (len(pixels) - 1) % self.step]
            notes.add("Shorter than --frames, so cut to the largest count that the autoencoder takes")
        if not self.is_trained_on(len(pixels)):
            notes.add("Clips with a number of frames that the model is not trained on")
        pixels = pixels[:, :, ::-1].copy() if self.flip else pixels
        return Sample({"pixels": pixels}, sorted(notes), metadata={"fps": float(rate)} if rate else {})

    def _read(self, file: BinaryIO, notes: set[str]) -> tuple[np.ndarray, Any]:
        """Return the frames, and their rate if it is known."""
        with _open(file) as container:
            stream = _video_stream(container)
            with closing(_decoded(container, stream, notes)) as timed:
                frames = _resampled(timed, self.fps) if self.fps else (frame for frame, *_ in timed)
                pixels = self._to_pixels(islice(frames, self.frames), stream.sample_aspect_ratio or 1, notes)
            return pixels, self.fps or stream.guessed_rate

    def _to_pixels(self, frames: Iterator[Any], pixel_aspect: Fraction | int, notes: set[str]) -> np.ndarray:
        """Turn frames into upright RGB with square pixels, resized and cropped to the first frame's shape."""
        previous = None
        for number, frame in enumerate(frames):
            if previous is None:
                rotation = _rotation_filters(frame)
                shape = self.shape_for(float(_shown_ratio(frame, pixel_aspect, rotation)))
                pixels = np.empty((self.frames, *shape, 3), np.uint8)
            if previous is None or _format(frame) != _format(previous):  # A screen recording can change it.
                graph = _filter_graph(frame, pixel_aspect, rotation, *shape)
            if frame is previous:
                notes.add("Frames repeated to reach --fps")
            graph.push(frame)
            pixels[number], previous = graph.pull().to_ndarray(), frame
        return pixels[: number + 1]


@contextmanager
def _as_bad_item() -> Iterator[None]:
    """Fail the item if FFmpeg raises, or if it logs that it skipped a damaged part of an .mkv or .webm."""
    av.logging.set_level(max(av.logging.get_level() or 0, av.logging.ERROR))
    av.logging.set_skip_repeated(False)  # Otherwise a second file with the same damage would pass.
    with av.logging.Capture() as log:
        try:
            yield
        except av.FFmpegError as error:
            raise BadItem(f"cannot be decoded: {error.strerror}") from None
    for level, module, message in log:
        if level <= av.logging.ERROR and module.startswith("matroska"):
            raise BadItem(f"the file is damaged or cut short: {message.strip()}")


def _open(file: BinaryIO) -> Any:
    if not file.read(1):
        raise BadItem("the file is empty")
    if problem := _missing_end(file):
        raise BadItem(f"the file is cut short: {problem}")
    file.seek(0)
    try:
        return av.open(
            file, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError):
        raise BadItem("not a video, or its header is damaged or missing") from None


def _video_stream(container: Any) -> Any:
    """Choose a stream as ffmpeg does: the default one, or else the largest."""
    flags = av.stream.Disposition
    streams = [each for each in container.streams.video if not each.disposition & flags.attached_pic]
    if not streams:
        raise BadItem("the file has no video stream")
    if not (streams := [each for each in streams if each.codec_context]):
        raise BadItem("PyAV has no decoder for its video stream")
    stream = max(streams, key=lambda each: (bool(each.disposition & flags.default), each.width * each.height))
    if (hours := (container.duration or 0) / av.time_base / 3600) > _MAX_HOURS:
        raise BadItem(f"{hours:.1f} hours is more than the limit of {_MAX_HOURS}; cut it into clips")
    _check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.thread_count = 1  # Every core has a worker already.
    return stream


def _check_size(width: int, height: int) -> None:
    if width * height > _MAX_PIXELS:
        raise BadItem(
            f"{width} x {height} pixels is more than the limit of {_MAX_PIXELS / 1e6:.1f} megapixels"
        )


def _decoded(container: Any, stream: Any, notes: set[str]) -> Generator[_Timed, None, None]:
    """Yield each frame with its start and end. There is at least one."""
    number, end = -1, Fraction(0)
    for number, frame in enumerate(container.decode(stream)):
        if frame.is_corrupt:
            raise BadItem(f"frame {number} is damaged")
        if getattr(frame, "color_trc", stream.codec_context.color_trc) in _HDR_TRANSFERS:
            notes.add("Warning: HDR video is not tone-mapped, so it looks washed out")
        if frame.interlaced_frame:
            notes.add("Warning: interlaced video is not deinterlaced")
        if not number and _is_transparent(frame, stream):
            notes.add("Warning: a video's transparency is ignored, so hidden colours show")
        # AVI stores no display times, and the ones that FFmpeg makes up for it are out of order.
        stamp = frame.dts if container.format.name == "avi" else frame.pts
        start = end if stamp is None else stamp * stream.time_base
        end = start + (frame.duration * stream.time_base or 1 / (stream.guessed_rate or Fraction(25)))
        yield frame, start, end
    if number < 0:
        raise BadItem("its video stream holds no frame")


def _is_transparent(frame: Any, stream: Any) -> bool:
    """FFmpeg's own VP9 decoder drops the alpha, which then shows only in the metadata."""
    if any(component.is_alpha for component in frame.format.components) or frame.format.has_palette:
        return bool(frame.to_ndarray(format="rgba")[..., 3].min() < 255)
    return any(name.lower() == "alpha_mode" and value == "1" for name, value in stream.metadata.items())


def _resampled(timed: Iterator[_Timed], fps: float) -> Iterator[Any]:
    """Resample as FFmpeg's fps filter does: each tick gets the last frame whose time rounds to it or less."""
    rate, tick = Fraction(fps).limit_denominator(1001), 0
    shown, origin, end = next(timed)
    for frame, start, end in timed:  # noqa: B007
        while (start - origin) * rate >= tick + 0.5:
            yield shown
            tick += 1
        shown = frame
    while not tick or (end - origin) * rate >= tick + 0.5:
        yield shown
        tick += 1


def _format(frame: Any) -> str:
    """Describe a frame in the syntax of FFmpeg's buffer filter."""
    colours = f"pix_fmt={frame.format.name}:colorspace={frame.colorspace}:range={frame.color_range}"
    return f"video_size={frame.width}x{frame.height}:time_base=1/1000:{colours}"


def _shown_ratio(frame: Any, pixel_aspect: Fraction | int, rotation: list[str]) -> Fraction:
    """The height / width that a player shows the frame with."""
    stored = Fraction(frame.height, frame.width) / pixel_aspect
    return 1 / stored if "transpose" in rotation else stored


def _filter_graph(
    frame: Any, pixel_aspect: Fraction | int, rotation: list[str], height: int, width: int
) -> Any:
    """Build the filters that resize, convert, rotate and crop frames of this one's format."""
    _check_size(frame.width, frame.height)
    ratio = _shown_ratio(frame, pixel_aspect, rotation)
    cover = max(width, int(height / ratio)), max(height, int(width * ratio))
    _check_size(*cover)
    across, down = cover[::-1] if "transpose" in rotation else cover
    # At an odd width, FFmpeg has no SIMD code for packed RGB. Planar RGB gives the same values faster.
    in_planes = across % 2 and across != frame.width
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", _format(frame)),
        graph.add("setparams", "color_trc=unknown"),  # No curve is converted, but some would be refused.
        graph.add("scale", f"w={across}:h={down}:flags=bicubic:threads=1"),
        *([graph.add("format", "gbrp"), graph.add("scale", "threads=1")] if in_planes else []),
        graph.add("format", "rgb24"),
        *map(graph.add, rotation),
        graph.add("crop", f"{width}:{height}:{(cover[0] - width) // 2}:{(cover[1] - height) // 2}"),
        graph.add("buffersink"),
    ).configure()
    return graph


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


def _missing_end(file: BinaryIO) -> str:
    """Say why the file seems truncated, or return "". FFmpeg would play some such files as shorter clips."""
    size = file.seek(0, os.SEEK_END)
    head = _read_at(file, 0, 128)
    if head.startswith(b"GIF8"):
        has_mark = _read_at(file, max(0, size - 128), 128).rstrip(b"\0\r\n ").endswith(b"\0;")
        return "" if has_mark else "it lacks a GIF's end mark"
    if head.startswith(b"\x1aE\xdf\xa3"):
        stated = _matroska_end(head)
    else:
        stated = _riff_end(file) if head.startswith(b"RIFF") else _mp4_end(file)
    return f"it has {size:,} bytes, and its headers count {stated:,}" if stated > size else ""


def _matroska_end(head: bytes) -> int:
    """The segment's length follows its id. The length's leading zeros say how many bytes it has."""
    before, segment, after = head.partition(b"\x18S\x80g")
    width = 9 - after[0].bit_length() if after else 0
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(after[:width], "big") & unknown
    return 0 if length == unknown else len(before + segment) + width + length


def _riff_end(file: BinaryIO) -> int:
    """Find where an AVI's last RIFF chunk ends."""
    end = 0
    for _ in range(_MAX_HEADERS):
        header = _read_at(file, end + end % 2, 8)
        if header[:4] != b"RIFF" or header[4:] == b"\xff" * 4:
            break
        end += end % 2 + 8 + int.from_bytes(header[4:], "little")
    return end


def _mp4_end(file: BinaryIO) -> int:
    """Find where the last box with frames or their index ends. Cameras append other data after it."""
    position = end = 0
    for _ in range(_MAX_HEADERS):
        header = _read_at(file, position, 16)
        length, kind = int.from_bytes(header[:4], "big"), header[4:8]
        if length == 1:
            length = int.from_bytes(header[8:], "big")
        if length < 8 or not kind.isalnum():
            break
        position += length
        if kind in (b"mdat", b"moov", b"moof"):
            end = position
    return end


def _read_at(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(min(position, file.seek(0, os.SEEK_END)))  # A damaged length can be too large for `seek`.
    return file.read(count)
