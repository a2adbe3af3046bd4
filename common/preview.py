"""The figures that --preview draws of a cache."""

import textwrap
from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from .recipe import Cached

_ROWS = 4
_FRAMES_SHOWN = 5
_CELL_INCHES = 3.0
_POINTS = ((0.5, 0.5), (0.25, 0.25), (0.75, 0.7))  # x and y, as fractions of the unpadded image
_DOT = {"boxstyle": "circle", "facecolor": "red", "edgecolor": "white"}


@torch.no_grad()
def reconstructions(
    cached: Iterator[Cached],
    original: Callable[[bytes], Image.Image],
    decode: Callable[[Cached], tuple[np.ndarray, torch.Tensor]],
) -> Figure:
    """Draw each input, its crop and its decoded latent.

    `decode` gives the crop as uint8 (H, W, 3), and the decoded latent as (3, H, W) in [-1, 1].
    """
    rows = list(islice(cached, _ROWS))
    figure, cells = _grid(len(rows), 3, "Each input, its crop, and the cache decoded")
    for row, (left, middle, right) in zip(rows, cells, strict=True):
        crop, decoded = decode(row)
        image = original(row.data)
        title = f"{_name(row)}\ninput, {image.width} x {image.height}"
        image.thumbnail((768, 768))
        _show(left, np.asarray(image), title)
        _show(middle, crop, f"crop, {crop.shape[1]} x {crop.shape[0]}")
        _show_decoded(right, decoded, crop)
    return figure


@torch.no_grad()
def strips(cached: Iterator[Cached], decode: Callable[[Cached], torch.Tensor]) -> Figure:
    """Draw some frames of each clip above its decoded latent, which `decode` gives as (3, T, H, W)."""
    rows = list(islice(cached, _ROWS // 2))
    figure, cells = _grid(
        2 * len(rows), _FRAMES_SHOWN, "Frames of each clip, and below them the cache decoded"
    )
    for axes in cells.flat:
        axes.set_axis_off()
    for row, upper, lower in zip(rows, cells[::2], cells[1::2], strict=True):
        frames = row.sample.arrays["pixels"]
        decoded = decode(row)[:, -len(frames) :]  # For 8k + 5 frames, CogVideoX adds three at the start.
        numbers = np.linspace(0, len(frames) - 1, min(_FRAMES_SHOWN, len(frames))).round().astype(int)
        for column, number in enumerate(numbers):
            name = "" if column else _name(row)
            _show(upper[column], frames[number], f"{name}\nframe {number + 1} of {len(frames)}")
            _show_decoded(lower[column], decoded[:, number], frames[number])
    return figure


def heat_maps(cached: Iterator[Cached]) -> Figure:
    """Mark a few points of each image, and draw their rows of the stored "map" over it."""
    rows = list(islice(cached, _ROWS))
    figure, cells = _grid(len(rows), 1 + len(_POINTS), "What each marked point attends to (yellow: most)")
    for row, (first, *others) in zip(rows, cells, strict=True):
        pixels, attention = row.sample.arrays["pixels"], row.stored["map"]
        size, side = len(pixels), round(len(attention) ** 0.5)
        width, height = (
            1 + np.flatnonzero(pixels.any(axis=axes)).max(initial=0) for axes in ((0, 2), (1, 2))
        )
        _show(first, pixels, _name(row))
        for number, (axes, (across, down)) in enumerate(zip(others, _POINTS, strict=True), 1):
            x, y = across * width, down * height
            heat = attention[int(y * side / size) * side + int(x * side / size)].float().reshape(side, side)
            _show(axes, pixels, f"point {number}, at most {heat.max():.2g}")
            axes.imshow(
                heat.numpy(), cmap="viridis", alpha=0.75, vmin=0, extent=(-0.5, size - 0.5, size - 0.5, -0.5)
            )
            for marked in (first, axes):
                marked.text(x, y, str(number), ha="center", va="center", color="white", fontsize=8, bbox=_DOT)
    return figure


def token_lengths(
    cached: Iterator[Cached], count: Callable[[Cached], tuple[int, bool]], max_length: int
) -> Figure:
    """Draw a histogram above a few captions. `count` gives a caption's tokens, and whether it was cut."""
    rows = list(islice(cached, _ROWS))
    lengths, truncated = zip(*map(count, islice(chain(rows, cached), 2000)), strict=True)
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    examples = "\n".join(_shortened(row.caption, 120) for row in rows)
    figure.supxlabel(examples, x=0.02, ha="left", fontsize=9, parse_math=False)
    axes = figure.subplots()
    step = max(1, max_length // 64)
    axes.hist(lengths, bins=np.arange(0.5, max_length + step, step).tolist())
    axes.axvline(max_length, color="red", linestyle="--", label=f"cut-off: {max_length} tokens")
    axes.set(xlabel="tokens stored", ylabel="captions")
    axes.set_title(
        f"{len(lengths):,} cached captions: mean {np.mean(lengths):.0f} tokens, "
        f"{np.mean(truncated):.1%} truncated"
    )
    axes.locator_params(axis="y", integer=True)
    axes.legend(loc="upper center")
    return figure


def _show_decoded(axes: Axes, decoded: torch.Tensor, original: np.ndarray) -> None:
    """`decoded` is (3, H, W) in [-1, 1], and `original` is uint8 (H, W, 3)."""
    pixels = ((decoded.float().clamp(-1, 1) + 1) * 127.5).round().permute(1, 2, 0).byte().cpu().numpy()
    error = np.mean((pixels.astype(np.float64) - original) ** 2)
    _show(axes, pixels, f"decoded, PSNR {10 * np.log10(255**2 / max(error, 1e-10)):.1f} dB")


def _grid(rows: int, columns: int, title: str) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(columns * _CELL_INCHES, rows * _CELL_INCHES + 1), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False)


def _show(axes: Axes, pixels: np.ndarray, title: str) -> None:
    axes.imshow(pixels)
    axes.set_title(title, fontsize=9, parse_math=False)
    axes.set_axis_off()


def _name(row: Cached) -> str:
    name = "/".join((row.item.path or row.item.name).split("/")[-2:])
    lines = [name[-40:], *textwrap.wrap(_shortened(row.caption, 70), 36)]
    return "\n".join(lines).encode(errors="replace").decode()


def _shortened(caption: str, length: int) -> str:
    text = " ".join(caption.split()).encode(errors="replace").decode()
    return text if len(text) <= length else f"{text[: length - 1]}…"
