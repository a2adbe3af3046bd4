"""Open a video file, choose its stream, and refuse one that is cut short or too large."""

import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, BinaryIO

from ..errors import BadItem, UsageError
from ..hashes import open_input
from ..items import Excerpt

try:
    import av
except ImportError as error:
    raise UsageError(f"Videos need PyAV ({error}). Run `pip install av`.") from None
if int(av.__version__.split(".")[0]) < 15:
    raise UsageError(f"Videos need PyAV 15 or later, not {av.__version__}. Run `pip install -U av`.")

EMPTY_SPAN = "its span holds no frame of the video"
IF_CUT = "If the videos are cut already, rename the table's columns for the start and the end"

_MOST_OVERHANG = 1  # seconds, by which a span may end after its video. Tables round their times.
_ROUNDING = 0.05  # seconds, which is about a frame
_MAX_PIXELS = 8192 * 4352  # in one frame of an input file
_MAX_HOURS = 4
_MAX_HEADERS = 100_000  # so that a file with nothing but headers cannot stall a worker

# Only these are opened, as FFmpeg would read a text file of any name as a playlist, and open the
# files that it lists.
_CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf"


@contextmanager
def as_bad_item() -> Iterator[None]:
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


def open_file(path: str, data: bytes) -> BinaryIO:
    """A video in a file of its own is not read whole, so it comes without `data`."""
    return io.BytesIO(data) if data or not path else open_input(path)


def open_container(file: BinaryIO) -> Any:
    if not _read_at(file, 0, 1):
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


def video_stream(container: Any) -> Any:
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
    check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.thread_count = 1  # Every core has a worker already.
    return stream


def zero_of(container: Any) -> Fraction:
    """The time from which players and `ffmpeg -ss` count."""
    return Fraction(container.start_time or 0, av.time_base)


def bounds(container: Any, stream: Any, excerpt: Excerpt) -> tuple[Any, Any, float]:
    """Where an excerpt starts and ends in the stream's time, and its length, or 0 if that is not known.

    As in ffmpeg, both times are rounded to the stream's unit. One that is not given is infinite.
    """
    unit, zero = stream.time_base, zero_of(container)
    stated = stream.duration and ((stream.start_time or 0) + stream.duration) * unit - zero
    length = float(stated or (container.duration or 0) / av.time_base)
    first, overhang = float(excerpt.start or 0), float(excerpt.end or 0) - length
    is_cut = (
        overhang > _ROUNDING and abs(overhang - first) < 2 * _ROUNDING < first
    )  # to just this span's length
    if length and (first > length or overhang > _MOST_OVERHANG or is_cut):
        reach = float(excerpt.end or excerpt.start or 0)
        raise BadItem(f"its span reaches {reach:g} s, and the video is {length:g} s long. {IF_CUT}")
    start, end = (
        default if time is None else math.floor((time + zero) / unit + Fraction(1, 2)) * unit
        for time, default in ((excerpt.start, -math.inf), (excerpt.end, math.inf))
    )
    return start, end, length and min(length, float(excerpt.end or length)) - first


def check_size(width: int, height: int) -> None:
    if width * height > _MAX_PIXELS:
        raise BadItem(
            f"{width} x {height} pixels is more than the limit of {_MAX_PIXELS / 1e6:.1f} megapixels"
        )


def stated_crop(container: Any, stream: Any) -> tuple[int, ...]:
    """The pixels that a player hides at the left, right, top and bottom. PyAV shows them only in its log."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    description = container.dumps_format()
    av.logging.set_level(level)
    own = description.partition(f"Stream #0:{stream.index}")[2].partition("Stream #")[0]
    found = re.search(r"(?im)^ *Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", own)
    return tuple(map(int, found.groups())) if found else (0, 0, 0, 0)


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
