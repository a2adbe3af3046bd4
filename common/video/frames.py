"""A stream's frames in time: decoded, made progressive and opaque, and resampled to another rate."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from itertools import chain, dropwhile
from typing import Any, BinaryIO

from PIL import Image

from .. import decoding
from ..errors import BadItem
from .containers import EMPTY_SPAN, av, open_container, video_stream, zero_of

Timed = tuple[Any, Fraction, Fraction]  # a frame, and the seconds at which it starts and ends

DEINTERLACED, OVER_WHITE = "Interlaced videos, which are deinterlaced", "Transparency laid over white"

_BT709, _UNTAGGED = 1, 2  # matrices, as H.273 numbers them
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop a WebM's alpha.


def decoded(container: Any, stream: Any, *, with_alpha: bool, after_seek: bool = False) -> Iterator[Timed]:
    """Yield each frame with its start and end. There is at least one."""
    decoder, tags = stream.codec_context, {name.lower(): value for name, value in stream.metadata.items()}
    if with_alpha and tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        decoder.thread_count = 1
    # A seek may land before a keyframe, and frames that follow one in the file may be shown before it.
    packets = dropwhile(lambda packet: after_seek and not packet.is_keyframe, container.demux(stream))
    frames = chain.from_iterable(map(decoder.decode, packets))
    frame, end = None, Fraction(0)
    for frame in dropwhile(lambda frame: after_seek and not frame.key_frame, frames):
        # AVI stores no display times, and the ones that FFmpeg makes up for it are out of order.
        stamp = frame.dts if container.format.name == "avi" else frame.pts
        start = end if stamp is None else stamp * stream.time_base
        if frame.is_corrupt:
            raise BadItem(f"the frame at {float(start - zero_of(container)):.2f} s is damaged")
        end = start + length_of(frame, stream)
        yield frame, start, end
    if frame is None:
        raise BadItem("its video stream holds no frame")


def length_of(frame_or_packet: Any, stream: Any) -> Fraction:
    return (frame_or_packet.duration or 0) * stream.time_base or 1 / (stream.guessed_rate or Fraction(25))


def can_seek(container: Any) -> bool:
    return container.format.name != "gif"  # Each of a GIF's frames is drawn over the earlier ones.


def within(
    file: BinaryIO, container: Any, stream: Any, since: Any, start: Any, end: Any, with_alpha: bool
) -> Generator[Timed, None, None]:
    """The frames from `start` until `end`. There is at least one. Some before `since` may be skipped."""
    with ExitStack() as stack:
        is_far = can_seek(container) and since > (stream.start_time or 0) * stream.time_base
        if not (timed := is_far and _after_seeking(container, stream, since, with_alpha)):
            container = stack.enter_context(open_container(file)) if is_far else container
            timed = decoded(container, video_stream(container) if is_far else stream, with_alpha=with_alpha)
        is_empty = True
        for each in dropwhile(lambda each: each[1] < start, timed):
            if each[1] >= end:
                break
            is_empty = False
            yield each
        if is_empty:
            raise BadItem(EMPTY_SPAN)


def _after_seeking(container: Any, stream: Any, since: Any, with_alpha: bool) -> Iterator[Timed] | None:
    """The frames from a keyframe before this time on. Containers may seek roughly, or not at all."""
    for seconds_earlier in (0, 1, 4, 16):
        with suppress(av.FFmpegError, BadItem):
            container.seek(round((since - seconds_earlier) / stream.time_base), stream=stream)
            frame, start, end = first = next(
                timed := decoded(container, stream, with_alpha=with_alpha, after_seek=True)
            )
            # bwdif also needs the frame before an interlaced one.
            if float(end if frame.interlaced_frame else start) <= float(since):
                return chain([first], timed)
    return None


def deinterlaced(timed: Iterator[Timed], notes: set[str]) -> Iterator[Timed]:
    """From the first interlaced frame on, the frames go through FFmpeg's bwdif, which keeps their number."""
    for first in timed:
        if first[0].interlaced_frame:
            break
        yield first
    else:
        return
    notes.add(DEINTERLACED)
    graph = linked(("buffer", description(first[0])), ("bwdif", "mode=send_frame:deint=interlaced:threads=1"))
    times: deque[tuple[Fraction, Fraction]] = deque()
    for frame, start, end in chain([first], timed):
        if description(frame) != description(first[0]):
            raise BadItem("it is interlaced, and changes its size or format; cut it into clips")
        graph.push(frame)
        times.append((start, end))
        if len(times) > 1:  # The filter needs the next frame too.
            yield graph.pull(), *times.popleft()
    graph.push(None)
    yield graph.pull(), *times.popleft()


def guess_matrix(frame: Any, notes: set[str]) -> None:
    """Players take untagged HD for BT.709, where FFmpeg assumes BT.601."""
    sides, is_yuv = (frame.width, frame.height), not (frame.format.is_rgb or frame.format.has_palette)
    if is_yuv and frame.colorspace == _UNTAGGED and (min(sides) >= 720 or max(sides) >= 1280):
        frame.colorspace = _BT709
        notes.add("Untagged HD videos, taken for BT.709 (--icc ignore takes them for BT.601, as ffmpeg does)")


def over_white(frame: Any, graphs: dict[str, Any], notes: set[str]) -> Any:
    """Put white behind its transparent parts. `graphs` keeps a clip's conversions to RGBA."""
    if not (frame.format.has_palette or any(component.is_alpha for component in frame.format.components)):
        return frame
    if (form := description(frame)) not in graphs:  # PyAV's own conversion has threads, which a fork loses.
        graphs[form] = linked(("buffer", form), ("scale", "threads=1"), ("format", "rgba"))
    graphs[form].push(frame)
    colours, alpha = decoding.split_alpha(Image.fromarray(graphs[form].pull().to_ndarray()))
    if alpha is None:
        return frame
    notes.add(OVER_WHITE)
    return av.VideoFrame.from_image(decoding.over_white(colours, alpha))


def shown(timed: Iterator[Timed], fps: float | None, origin: Any) -> Iterator[tuple[Any, float]]:
    """Each frame of the output, with its time. Without `fps`, those are the stored frames.

    With it, the ticks count from `origin`, or from the first frame if that is infinite. As in FFmpeg's fps
    filter, each tick gets the last frame whose time rounds to it or less.
    """
    if not fps:
        yield from ((frame, float(start)) for frame, start, _ in timed)
        return
    latest, start, end = next(timed)
    rate, origin = Fraction(fps).limit_denominator(1001), start if math.isinf(origin) else origin
    tick = first = math.floor((start - origin) * rate + Fraction(1, 2))
    for frame, start, end in timed:  # noqa: B007
        while (start - origin) * rate >= tick + 0.5:
            yield latest, float(origin + tick / rate)
            tick += 1
        latest = frame
    while tick == first or (end - origin) * rate >= tick + 0.5:
        yield latest, float(origin + tick / rate)
        tick += 1


def linked(*filters: tuple[str, ...]) -> Any:
    """A graph of these filters, each a name and its options."""
    graph = av.filter.Graph()
    graph.link_nodes(*(graph.add(*each) for each in (*filters, ("buffersink",)))).configure()
    return graph


def description(frame: Any) -> str:
    """Describe a frame in the syntax of FFmpeg's buffer filter."""
    colours = f"pix_fmt={frame.format.name}:colorspace={frame.colorspace}:range={frame.color_range}"
    return f"video_size={frame.width}x{frame.height}:time_base=1/1000:{colours}"
