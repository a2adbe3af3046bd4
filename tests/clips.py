"""Clips made with the ffmpeg program, and the frames that it shows of them."""

import shutil
import subprocess

import numpy as np
import pytest

H264 = "-c:v libx264 -pix_fmt yuv420p -crf 12"


def ffmpeg(*arguments):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def make(path, options="", *, frames=12, size="64x48", rate=10, source=None):
    """A test card that scrolls, so that no two frames are alike."""
    path.parent.mkdir(parents=True, exist_ok=True)
    card = source or f"testsrc=size={size}:rate={rate},scroll=h=0.013:v=0.017,trim=end_frame={frames}"
    ffmpeg("-f", "lavfi", "-i", card, *(options or H264).split(), path)
    return path


def shown(path, height, width, filters="null", start=None):
    """uint8 (T, H, W, 3): every frame once, turned upright as ffmpeg does unasked."""
    output = ["-vsync", "passthrough", "-an", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    raw = ffmpeg(*(["-ss", start] if start else []), "-i", path, "-vf", filters, *output)
    return np.frombuffer(raw, np.uint8).reshape(-1, height, width, 3)
