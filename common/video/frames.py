"""A stream's frames in time: decoded, made progressive and opaque, and resampled to another rate."""

from collections import deque
from collections.abc import Generator, Iterator
from fractions import Fraction
from itertools import chain
from typing import Any

from PIL import Image

from .. import decoding
from ..errors import BadItem
from .containers import av

Timed = tuple[Any, Fraction, Fraction]  # a frame, and the seconds at which it starts and ends

_BT709, _UNTAGGED = 1, 2  # matrices, as H.273 numbers them
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop a WebM's alpha.


def decoded(container: Any, stream: Any, *, with_alpha: bool) -> Generator[Timed, None, None]:
    """Yield each frame with its start and end. There is at least one."""
    decoder, tags = stream.codec_context, {name.lower(): value for name, value in stream.metadata.items()}
    if with_alpha and tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        decoder.thread_count = 1
    number, end = -1, Fraction(0)
    for number, frame in enumerate(chain.from_iterable(map(decoder.decode, container.demux(stream)))):
        if frame.is_corrupt:
            raise BadItem(f"frame {number} is damaged")
        # AVI stores no display times, and the ones that FFmpeg makes up for it are out of order.
        stamp = frame.dts if container.format.name == "avi" else frame.pts
        start = end if stamp is None else stamp * stream.time_base
        end = start + (frame.duration * stream.time_base or 1 / (stream.guessed_rate or Fraction(25)))
        yield frame, start, end
    if number < 0:
        raise BadItem("its video stream holds no frame")


def deinterlaced(timed: Iterator[Timed], notes: set[str]) -> Iterator[Timed]:
    """From the first interlaced frame on, the frames go through FFmpeg's bwdif, which keeps their number."""
    for first in timed:
        if first[0].interlaced_frame:
            break
        yield first
    else:
        return
    notes.add("Interlaced videos, which are deinterlaced")
    graph, times = av.filter.Graph(), deque[tuple[Fraction, Fraction]]()
    steps = [
        ("buffer", description(first[0])),
        ("bwdif", "mode=send_frame:deint=interlaced:threads=1"),
        ("buffersink",),
    ]
    graph.link_nodes(*(graph.add(*step) for step in steps)).configure()
    for frame, start, end in chain([first], timed):
        if description(frame) != description(first[0]):
            raise BadItem("it is interlaced, and changes its size or format; cut it into clips")
        graph.push(frame)
        times.append((start, end))
        if len(times) > 1:  # The filter needs the next frame too.
            yield graph.pull(), *times.popleft()
    graph.push(None)
    yield graph.pull(), *times.popleft()


def as_shown(frame: Any, notes: set[str]) -> Any:
    """The frame as a player takes it: untagged HD is BT.709, and white lies behind transparent parts."""
    if frame.colorspace == _UNTAGGED and (frame.height >= 720 or frame.width >= 1280):
        frame.colorspace = _BT709
    if any(component.is_alpha for component in frame.format.components) or frame.format.has_palette:
        colours, alpha = decoding.split_alpha(Image.fromarray(frame.to_ndarray(format="rgba")))
        if alpha is not None:
            notes.add("Transparency laid over white")
            return av.VideoFrame.from_image(decoding.over_white(colours, alpha))
    return frame


def resampled(timed: Iterator[Timed], fps: float) -> Iterator[Any]:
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


def description(frame: Any) -> str:
    """Describe a frame in the syntax of FFmpeg's buffer filter."""
    colours = f"pix_fmt={frame.format.name}:colorspace={frame.colorspace}:range={frame.color_range}"
    return f"video_size={frame.width}x{frame.height}:time_base=1/1000:{colours}"
