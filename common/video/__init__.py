"""Decode video files to the frames that a player shows. It needs PyAV."""

import math
import os
from collections.abc import Callable, Container, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from ..cache.migrate import NOW_TREATED
from ..errors import BadItem, UsageError
from ..folders.names import STILL
from ..hashes import hash_bytes
from ..items import MAX_CLIP_BYTES, Excerpt, Item, Sample
from . import containers, timeline
from .conditions import FirstFrames  # noqa: F401
from .frames import DEINTERLACED, OVER_WHITE, deinterlaced, shown, within
from .pixels import Converter, Crop

_ENDS_EARLY = "the video ends before this clip, although its packets do not"
_SHORTER = "Shorter than --frames, so cut to the largest count that the autoencoder takes"


def is_still(data: bytes) -> bool:
    """Whether these are an image's bytes. A GIF counts as a video."""
    return bool(STILL.match(data))


def measure(path: str, *, is_raw: bool) -> tuple[int, int, int]:
    """A video's number of frames, and the height and the width that a player shows."""
    reader = ClipReader(1, 1, None, None, is_raw=is_raw, converts_colours=False)
    _, height, width, _ = reader.sample(Item("", path), b"").arrays["pixels"].shape
    with containers.as_bad_item():
        return timeline.frame_count(Item("", path)), height, width


@dataclass(frozen=True)
class ClipReader:
    """Reads a clip of a video: `frames` frames, or the largest k * step + 1 that a shorter video has.

    `shape_for` maps a video's height / width to the (height, width) to resize and crop it to. Without it,
    the frames keep their size. `clips` is the value of --clips.
    """

    frames: int
    step: int
    fps: float | None
    shape_for: Callable[[float], tuple[int, int]] | None
    flip: bool = False
    is_raw: bool = False  # Interlacing, transparency and a stated crop are left as they are stored.
    converts_colours: bool = True
    in_old_cache: bool = False  # Its clips are raw, so one that would now be treated fails.
    clips: str | None = None
    crop: Crop | None = None  # resizes and crops each whole frame, in place of FFmpeg
    keeps: Container[int] | None = None  # the only frames to take, counted from the excerpt's first
    _paused: dict[object, Iterator[Sample]] = field(default_factory=dict)  # by the clip that each gives next

    def __post_init__(self) -> None:
        if self.fps is not None and not 0.01 <= self.fps <= 1000:
            raise UsageError(f"--fps {self.fps:g} is not between 0.01 and 1000.")
        if self.clips not in (None, "all") and not (self.clips.isdecimal() and int(self.clips)):
            raise UsageError(f"--clips {self.clips}: give a number from 1 on, or all.")
        height, width = self.shape_for(1) if self.shape_for else (0, 0)
        if self.frames * height * width * 3 > MAX_CLIP_BYTES:
            raise UsageError(
                f"{self.frames:,} frames of {height}×{width} are more than the limit of "
                f"{MAX_CLIP_BYTES >> 30} GiB of pixels a clip. Give fewer --frames, or a smaller size."
            )

    @property
    def settings(self) -> dict[str, Any]:
        """What a cache's record must hold. Older records lack the last two keys."""
        newer = {"treated_frames": not self.in_old_cache, "clips": self.clips}
        return {"frames": self.frames, "fps": self.fps} | {name: newer[name] for name in newer if newer[name]}

    def cut(self, item: Item, data: bytes) -> dict[int, Item]:
        """An item for each clip that --clips takes, by its first frame's number. An image is one clip."""
        if is_still(data):
            return {0: item}
        count = None if self.clips == "all" else int(self.clips or 1)
        with containers.as_bad_item():
            clips = timeline.clips(item, data, self.frames, self.fps, count)
        return {first: item._replace(excerpt=excerpt) for first, excerpt in clips.items()}

    def sample(self, item: Item, data: bytes) -> Sample:
        """Make a sample whose "pixels" are uint8 (T, H, W, 3). Without `data`, the item's file is read.

        The video stays open if the same decode is to give its next clip. A forked worker opens its own.
        """
        excerpt = item.excerpt or Excerpt()
        video = os.getpid(), item.path, excerpt.clips and hash_bytes(data)
        clips = self._paused.pop((video, excerpt), None) or self._clips(item, data)
        with containers.as_bad_item():
            sample = next(clips)
        if excerpt.clips[1:]:
            self._paused[video, excerpt._replace(clips=excerpt.clips[1:])] = clips
        return sample

    def at_numbers(self, path: str, numbers: list[int]) -> Sample:
        """The clip of these frames. Where a seek cannot find them, it decodes from the video's start."""
        first = numbers[0] if timeline.is_regular(Item("", path)) else 0
        item = Item("", path, excerpt=Excerpt(first, in_frames=True) if first else None)
        sample = replace(self, keeps={number - first for number in numbers}).sample(item, b"")
        if len(sample.arrays["pixels"]) != len(numbers):
            raise BadItem(_ENDS_EARLY)
        return replace(sample, frames=(0, 0))

    def _clips(self, item: Item, data: bytes) -> Iterator[Sample]:
        """The clips of the item's excerpt, from one decode. A frame that two share is converted once."""
        notes: set[str] = set()
        excerpt = timeline.in_seconds(item, data)
        with containers.open_file(item.path, data) as file, containers.open_container(file) as container:
            stream = containers.video_stream(container)
            hidden = containers.stated_crop(container, stream) if not self.is_raw else (0, 0, 0, 0)
            start, end, seconds = containers.bounds(container, stream, excerpt)
            rate = self.fps or stream.guessed_rate
            available = round(seconds * (self.fps or stream.average_rate or rate or 0))
            since = excerpt.clips[0] if excerpt.clips else start
            with closing(within(file, container, stream, since, start, end, not self.is_raw)) as stored:
                frames = shown(stored if self.is_raw else deinterlaced(stored, notes), self.fps, start)
                frames = (each for n, each in enumerate(frames) if self.keeps is None or n in self.keeps)
                options = {"is_raw": self.is_raw, "converts_colours": self.converts_colours}
                convert = Converter(
                    (first := next(frames))[0],
                    stream,
                    hidden,
                    self.shape_for,
                    notes,
                    crop=self.crop,
                    **options,
                )
                frames, pixels = chain([first], frames), np.empty((0, *convert.shape, 3), np.uint8)
                times: list[float] = []
                for clip_start in excerpt.clips or [-math.inf]:
                    earlier, times = len(times), [time for time in times if time >= clip_start]
                    shared = pixels[earlier - len(times) : earlier].copy()
                    del pixels  # The next clip then takes its memory.
                    pixels = np.empty((self.frames, *convert.shape, 3), np.uint8)
                    pixels[: len(times)] = shared
                    wanted = (each for each in frames if each[1] >= clip_start)
                    for frame, time in islice(wanted, self.frames - len(times)):
                        pixels[len(times)] = convert(frame)
                        times.append(time)
                    is_treated = any(hidden) or notes & {DEINTERLACED, OVER_WHITE} or convert.is_wide
                    if self.in_old_cache and is_treated and not self.is_raw:
                        raise BadItem(NOW_TREATED)
                    yield self._finished(pixels[: len(times)], notes, rate, 0 if self.clips else available)

    def _finished(self, pixels: np.ndarray, notes: set[str], rate: Any, available: int) -> Sample:
        if not (count := len(pixels)):
            raise BadItem(_ENDS_EARLY)
        pixels = pixels[: count - (count - 1) % self.step] if count < self.frames else pixels
        return Sample(
            {"pixels": pixels[:, :, ::-1].copy() if self.flip else pixels},
            sorted(notes) + [_SHORTER] * (count < self.frames),
            {"fps": float(rate)} if rate else {},
            frames=(len(pixels), max(count, available)) if available else (0, 0),
        )
