"""Where a video's frames lie in time, and so its clips. In most formats, the packets tell that."""

from bisect import bisect_right
from fractions import Fraction
from functools import lru_cache
from itertools import islice, pairwise
from typing import BinaryIO, NamedTuple

import numpy as np

from ..errors import BadItem
from ..hashes import stamp_file
from ..items import Excerpt, Item
from . import containers
from .frames import can_seek, decoded, length_of, shown

# A clip begins a decode of its own, in another worker, if that repeats at most this part of the work so far.
_MOST_REPEATED = 1 / 16

_Row = tuple[float, float, bool]  # a frame's start and length, and whether it is a keyframe


class _Timeline(NamedTuple):
    stamps: np.ndarray  # of each frame, in the order of display: its start and its length, in `unit`
    keyframes: list[float]  # in seconds
    unit: Fraction
    zero: Fraction  # the time from which a span's seconds count
    is_regular: bool  # whether every frame has a time of its own, by which a seek can find it

    def seconds(self, frame: int) -> Fraction:
        return int(self.stamps[frame, 0]) * self.unit - self.zero


def in_seconds(item: Item, data: bytes) -> Excerpt:
    """The item's excerpt, with times in place of any frame numbers."""
    excerpt = item.excerpt or Excerpt()
    return _in_seconds(excerpt, _timeline(item, data)) if excerpt.in_frames else excerpt


def frame_count(item: Item) -> int:
    if is_regular(item):
        return len(_timeline(item, b"").stamps)
    with containers.open_file(item.path, b"") as file:
        return len(_decoded(file, None))


def is_regular(item: Item) -> bool:
    return _timeline(item, b"").is_regular


def clips(item: Item, data: bytes, length: int, fps: float | None, count: int | None) -> dict[int, Excerpt]:
    """`count` evenly spaced clips, or else all whole consecutive ones, by the number of their first frame."""
    timeline, excerpt = _timeline(item, data), item.excerpt or Excerpt(0, in_frames=True)
    excerpt, unit = _in_seconds(excerpt, timeline), timeline.unit
    with containers.open_file(item.path, data) as file, containers.open_container(file) as container:
        start, end, _ = containers.bounds(container, containers.video_stream(container), excerpt)
    rows = timeline.stamps[
        slice(*timeline.stamps[:, 0].searchsorted([float(start / unit), float(end / unit)]))
    ]
    timed = (
        (None, int(stamp) * unit, int(stamp) * unit + Fraction(last) * unit) for stamp, last in rows.tolist()
    )
    if not len(rows):
        raise BadItem(containers.EMPTY_SPAN)
    times = [time for _, time in shown(timed, fps, start)]
    last = max(0, len(times) - length)
    spaced = (
        np.linspace(0, last, min(count, last + 1), dtype=int).tolist()
        if count
        else range(0, last + 1, length)
    )
    runs: list[list[int]] = []
    for first in spaced:
        if runs:
            reached = times[runs[-1][-1] + length - 1]
            keyframe = timeline.keyframes[max(0, bisect_right(timeline.keyframes, times[first]) - 1)]
        if not runs or reached - keyframe <= _MOST_REPEATED * (reached - times[runs[-1][0]]):
            runs.append([])
        runs[-1].append(first)
    return {
        first: excerpt._replace(clips=tuple(times[each] for each in run[place:]))
        for run in runs
        for place, first in enumerate(run)
    }


def _in_seconds(excerpt: Excerpt, timeline: _Timeline) -> Excerpt:
    if not excerpt.in_frames:
        return excerpt
    start, end, count = int(excerpt.start or 0), int(excerpt.end or 0), len(timeline.stamps)
    if max(start + 1, end) > count:
        raise BadItem(
            f"its span reaches frame {max(start, end):,}, and the video has {count:,}. {containers.IF_CUT}"
        )
    return Excerpt(timeline.seconds(start), timeline.seconds(end) if 0 < end < count else None)


def _timeline(item: Item, data: bytes) -> _Timeline:
    return _read("", data) if data or not item.path else _of_file(item.path, stamp_file(item.path))


@lru_cache(maxsize=32)  # Many rows of a table may name one long video.
def _of_file(path: str, _stamp: str) -> _Timeline:
    return _read(path, b"")


def _read(path: str, data: bytes) -> _Timeline:
    with containers.open_file(path, data) as file:
        with containers.open_container(file) as container:
            stream = containers.video_stream(container)
            unit, zero, seeks = stream.time_base, containers.zero_of(container), can_seek(container)
            # In an AVI and in VP8, a packet may hold two frames or a hidden one. Only a decode tells.
            is_unclear = container.format.name == "avi" or stream.codec_context.name == "vp8"
        if packets := [] if is_unclear else _packets(file):
            [(first, _, _)] = _decoded(file, 1)  # Earlier frames cannot be decoded, or are not shown.
            rows = [row for row in packets if row[0] >= first]
            is_regular = _rise(sorted(row[0] for row in packets)) and _rise(
                [row[0] for row in packets if row[2]]
            )
        else:
            rows = _decoded(file, None)
            is_regular = is_unclear and _rise([row[0] for row in rows])
    table = np.array(sorted(rows), np.float64)
    keyframes = [float(int(stamp) * unit) for stamp in (table[0, 0], *table[table[:, 2] * seeks > 0, 0])]
    return _Timeline(table[:, :2], keyframes, unit, zero, is_regular)


def _decoded(file: BinaryIO, count: int | None) -> list[_Row]:
    with containers.open_container(file) as container:
        stream = containers.video_stream(container)
        frames, unit = islice(decoded(container, stream, with_alpha=False), count), stream.time_base
        return [
            (float(start / unit), float((end - start) / unit), each.key_frame) for each, start, end in frames
        ]


def _packets(file: BinaryIO) -> list[_Row]:
    """The frames in the order of the file. None are given if a packet lacks its time."""
    rows = []
    with containers.open_container(file) as container:
        stream = containers.video_stream(container)
        for packet in (each for each in container.demux(stream) if each.size and not each.is_discard):
            if packet.pts is None:
                return []
            rows.append((packet.pts, float(length_of(packet, stream) / stream.time_base), packet.is_keyframe))
    return rows


def _rise(times: list[float]) -> bool:
    return all(earlier < later for earlier, later in pairwise(times))
