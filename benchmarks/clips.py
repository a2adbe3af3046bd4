"""What the clips of a video cost a decode worker, beside one plain decode of that video."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

import av
import typer

from common.items import Item
from common.video import ClipReader
from common.video.pixels import Converter
from common.workers import reuse_freed_memory

from . import _inputs
from ._machine import describe
from ._tables import Table, figure

# The video's seconds, height and width at 30 frames a second, and its frames between keyframes.
_CASES = [(10, 720, 1280, 250), (60, 720, 1280, 250), (60, 720, 1280, 30)]
_CLIP = 81, 480, 832


def main(rounds: Annotated[int, typer.Option(min=1, help="Take the median of this many.")] = 5) -> None:
    """From an H.264 file to the pixels of its clips, on one core. The sides take turns.

    python -m benchmarks.clips
    """
    print(describe("cpu", Path.cwd()))
    reuse_freed_memory(256 << 20)  # as a worker does
    table = Table()
    for seconds, height, width, spacing in _CASES:
        with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
            _write(file.name, 30 * seconds, height, width, spacing)
            sides: dict[str, Callable[[], None]] = {
                "decoding alone": partial(_plain, file.name, resizes=False),
                "one decode, resized": partial(_plain, file.name, resizes=True),
                "--clips all": partial(_clips, file.name, "all"),
                "--clips 8": partial(_clips, file.name, "8"),
            }
            turns = [{name: _seconds(side) for name, side in sides.items()} for _ in range(rounds)]
        times = {name: statistics.median(turn[name] for turn in turns) for name in sides}
        table.add(
            {
                "video": f"{seconds} s, {height}p, a keyframe in {spacing}",
                **{name: figure(spent) for name, spent in times.items()},
                "all / one decode": f"{times['--clips all'] / times['one decode, resized']:.2f}×",
            }
        )
    print("\nTimes are seconds of CPU time.")


def _write(path: str, frames: int, height: int, width: int, spacing: int) -> None:
    with av.open(path, "w") as file:
        options = {"preset": "veryfast", "g": str(spacing), "sc_threshold": "0"}
        stream = file.add_stream("libx264", rate=30, options=options)
        stream.height, stream.width = height, width
        for image in _inputs.pan(random.Random(0), (width, height), frames):
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())


def _seconds(side: Callable[[], None]) -> float:
    started = time.process_time()
    side()
    return time.process_time() - started


def _plain(path: str, resizes: bool) -> None:
    """It resizes with our own filters, which are quicker than PyAV's plain way."""
    with av.open(path) as file:
        stream = file.streams.video[0]
        stream.codec_context.thread_count = 1
        first = next(frames := file.decode(stream))
        convert = Converter(
            first, stream, (0, 0, 0, 0), lambda _ratio: _CLIP[1:], set(), is_raw=True, converts_colours=False
        )
        for frame in chain([first], frames):
            if resizes:
                convert(frame)


def _clips(path: str, count: str) -> None:
    Path(path).touch()  # Otherwise a later round would not read the packets again.
    reader = ClipReader(_CLIP[0], 4, None, lambda _ratio: _CLIP[1:], clips=count)
    for item in reader.cut(Item("", path), b"").values():
        reader.sample(item, b"")


if __name__ == "__main__":
    typer.run(main)
