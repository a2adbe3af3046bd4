"""3×3 convolutions for sm_90 that also add the bias and the residual, and gather GroupNorm's moments.

Activations are contiguous (images, height, width, channels). Kernels see them through tensor descriptors,
which read zeros outside the image (that is the padding) and drop what is written there. A descriptor's third
axis tells apart the rows of a pair, or Winograd's four terms. Products have the channels along their rows,
so that the moments need few shuffles. Sizes and options are run-time arguments, so each kernel compiles once.
"""

# Triton reads annotations as types to compile for, so kernels carry only `tl.constexpr`.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from . import launch
from .layers import Measured, affine_of, normalise


class _Tile(NamedTuple):
    """What one program writes, how many input channels it reads at a step, and how it is launched."""

    rows: int
    columns: int
    channels: int
    depth: int
    warps: int
    stages: int


# These tiles were the fastest of those tried on an H100. They suit layers of 128, 256 or 512 channels.
_STEM = _Tile(2, 64, 128, 32, 4, 3)
_DIRECT = _Tile(8, 16, 128, 64, 4, 3)
_WINOGRAD = _Tile(4, 32, 128, 64, 8, 4)  # Its rows are pairs of rows.
_WINOGRAD_FROM = 256  # input channels: with fewer, writing the terms costs more than the products save


@triton.jit
def _place(height, width, outputs, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's block of pixels, and its image, first row, first column and first channel."""
    tile, slices = tl.program_id(0), outputs // CHANNELS
    block, across, down = tile // slices, tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    image, y, x = block // (across * down), block // across % down * ROWS, block % across * COLUMNS
    return block, image, y, x, tile % slices * CHANNELS


@triton.jit
def _accumulate(total, source, weights, image, y, part, x, first_input, first_output, first_weight):
    kernel = weights.load([first_output, first_weight])
    pixels = source.load([image, y, part, x, first_input]).reshape(total.shape[1], kernel.shape[1])
    return tl.dot(kernel, pixels.T, total)


@triton.jit
def _finish(
    total, out, bias, residual, has_residual, moments, counts,
    block, image, y, part, x, first_output, height, width, outputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Add the bias and the residual to a tile, and store it and its moments."""
    channel = first_output + tl.arange(0, CHANNELS)
    total += tl.load(bias + channel).to(tl.float32)[:, None]
    if has_residual:
        total += (
            residual.load([image, y, part, x, first_output])
            .reshape(ROWS * COLUMNS, CHANNELS)
            .T.to(tl.float32)
        )
    out.store([image, y, part, x, first_output], total.to(out.dtype).T.reshape(1, ROWS, 1, COLUMNS, CHANNELS))

    count = tl.minimum(height - y, ROWS) * tl.minimum(width - x, COLUMNS)
    if count == ROWS * COLUMNS:
        mean = tl.sum(total, 1) / (ROWS * COLUMNS)
        spread = total - mean[:, None]
        squares = tl.sum(spread * spread, 1)
    else:
        pixel = tl.arange(0, ROWS * COLUMNS)[None, :]
        inside = (y + pixel // COLUMNS < height) & (x + pixel % COLUMNS < width)
        mean = tl.sum(tl.where(inside, total, 0.0), 1) / count
        spread = tl.where(inside, total - mean[:, None], 0.0)
        squares = tl.sum(spread * spread, 1)
    at = moments + block.to(tl.int64) * 2 * outputs + channel
    tl.store(at, mean)
    tl.store(at + outputs, squares)
    tl.store(counts + block, count.to(tl.float32))


@triton.jit(do_not_specialize=["height", "width"])
def _stem_kernel(
    images, weights, out, bias, moments, counts, height, width, outputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The first convolution: 27 inputs to a pixel, gathered from (images, 3, height, width)."""
    block, image, y, x, first_output = _place(height, width, outputs, ROWS, COLUMNS, CHANNELS)
    tap, pixel = tl.arange(0, DEPTH)[:, None], tl.arange(0, ROWS * COLUMNS)[None, :]
    row, column = y + pixel // COLUMNS + tap % 9 // 3 - 1, x + pixel % COLUMNS + tap % 3 - 1
    inside = (tap < 27) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    first = images + image.to(tl.int64) * 3 * height * width
    patches = tl.load(first + ((tap // 9 * height + row) * width + column), inside, other=0.0)
    channel, taps = first_output + tl.arange(0, CHANNELS)[:, None], tl.arange(0, DEPTH)[None, :]
    kernel = tl.load(weights + channel * 27 + taps, taps < 27, other=0.0)
    _finish(
        tl.dot(kernel, patches), out, bias, None, False, moments, counts,
        block, image, y, 0, x, first_output, height, width, outputs, ROWS, COLUMNS, CHANNELS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["has_residual", "height", "width", "halves"])
def _direct_kernel(
    source, weights, out, bias, residual, has_residual, moments, counts,
    height, width, inputs, outputs, halves,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Nine products to a tile. `halves` is 1 at stride 2, where only the right and the bottom are padded.

    The source is then seen as (images, height, 2, width, 2 * inputs), so that each tap is a dense box.
    """
    block, image, y, x, first_output = _place(height, width, outputs, ROWS, COLUMNS, CHANNELS)
    top, left = y + halves - 1, x + halves - 1
    total = tl.zeros((CHANNELS, ROWS * COLUMNS), tl.float32)
    for step in range(9 * (inputs // DEPTH)):
        first, down, right = step // 9 * DEPTH, step % 9 // 3, step % 3
        total = _accumulate(
            total, source, weights, image, top + (down >> halves), down & halves, left + (right >> halves),
            (right & halves) * inputs + first, first_output, step % 9 * inputs + first,
        )  # fmt: skip
    _finish(
        total, out, bias, residual, has_residual != 0, moments, counts,
        block, image, y, 0, x, first_output, height, width, outputs, ROWS, COLUMNS, CHANNELS,
    )  # fmt: skip


@triton.jit
def _add_term(
    total, source, weights, image, y, x, first_output, inputs, TERM: tl.constexpr, DEPTH: tl.constexpr
):
    for step in range(3 * (inputs // DEPTH)):
        first, right = step // 3 * DEPTH, step % 3
        total = _accumulate(
            total, source, weights, image, y, TERM, x + right - 1,
            first, first_output, (3 * TERM + right) * inputs + first,
        )  # fmt: skip
    return total


@triton.jit(do_not_specialize=["has_residual", "height", "width"])
def _winograd_kernel(
    source, weights, out, bias, residual, has_residual, moments, counts, height, width, inputs, outputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Winograd's F(2, 3) down the rows: four terms give a pair of rows, where the direct form takes six."""
    block, image, y, x, first_output = _place(height, width, outputs, ROWS, COLUMNS, CHANNELS)
    zero = tl.zeros((CHANNELS, ROWS * COLUMNS), tl.float32)
    first = _add_term(zero, source, weights, image, y, x, first_output, inputs, 1, DEPTH)
    second = _add_term(zero, source, weights, image, y, x, first_output, inputs, 2, DEPTH)
    upper, lower = first + second, first - second
    upper = _add_term(upper, source, weights, image, y, x, first_output, inputs, 0, DEPTH)
    _finish(
        upper, out, bias, residual, has_residual != 0, moments, counts,
        2 * block, image, y, 0, x, first_output, height, width, outputs, ROWS, COLUMNS, CHANNELS,
    )  # fmt: skip
    lower = _add_term(lower, source, weights, image, y, x, first_output, inputs, 3, DEPTH)
    _finish(
        lower, out, bias, residual, has_residual != 0, moments, counts,
        2 * block + 1, image, y, 1, x, first_output, height, width, outputs, ROWS, COLUMNS, CHANNELS,
    )  # fmt: skip


@triton.jit
def _activated(at, inside, scale, shift):
    x = tl.load(at, inside, other=0.0).to(tl.float32) * scale + shift
    return tl.where(inside, x * tl.sigmoid(x), 0.0)


@triton.jit(do_not_specialize=["height", "width"])
def _input_terms_kernel(
    values, affine, out, height, width, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr
):
    """GroupNorm and SiLU, written as each pair of rows' terms: (images, height / 2, 4, width, channels)."""
    program, across, down = tl.program_id(0), tl.cdiv(width, COLUMNS), tl.cdiv(height // 2, PAIRS)
    image, first_pair = (program // (across * down)).to(tl.int64), program // across % down * PAIRS
    x, channel = program % across * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.arange(0, CHANNELS)[None, :]
    scale = tl.load(affine + image * 2 * CHANNELS + channel)
    shift = tl.load(affine + (image * 2 + 1) * CHANNELS + channel)
    line = width * CHANNELS
    source = values + (image * height + 2 * first_pair) * line + (x * CHANNELS + channel)
    target = out + (image * (height // 2) + first_pair) * 4 * line + (x * CHANNELS + channel)
    above = _activated(source - line, (x < width) & (first_pair > 0), scale, shift)
    upper = _activated(source, x < width, scale, shift)
    for pair in tl.static_range(PAIRS):
        row = 2 * (first_pair + pair)
        lower = _activated(source + (2 * pair + 1) * line, (x < width) & (row + 1 < height), scale, shift)
        below = _activated(source + (2 * pair + 2) * line, (x < width) & (row + 2 < height), scale, shift)
        inside = (x < width) & (row < height)
        tl.store(target + 4 * pair * line, (above - lower).to(out.dtype.element_ty), inside)
        tl.store(target + (4 * pair + 1) * line, (upper + lower).to(out.dtype.element_ty), inside)
        tl.store(target + (4 * pair + 2) * line, (lower - upper).to(out.dtype.element_ty), inside)
        tl.store(target + (4 * pair + 3) * line, (below - upper).to(out.dtype.element_ty), inside)
        above, upper = lower, below


@triton.jit
def _weight_terms_kernel(weights, out, inputs, BLOCK: tl.constexpr):
    """(outputs, inputs, 3, 3) to (outputs, 4, 3, inputs)."""
    kernel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for right in tl.static_range(3):
        top = tl.load(weights + kernel * 9 + right).to(tl.float32)
        middle = tl.load(weights + kernel * 9 + right + 3).to(tl.float32)
        bottom = tl.load(weights + kernel * 9 + right + 6).to(tl.float32)
        at = out + (kernel // inputs * 12 + right) * inputs + kernel % inputs
        tl.store(at, top.to(out.dtype.element_ty))
        tl.store(at + 3 * inputs, ((top + middle + bottom) / 2).to(out.dtype.element_ty))
        tl.store(at + 6 * inputs, ((top - middle + bottom) / 2).to(out.dtype.element_ty))
        tl.store(at + 9 * inputs, bottom.to(out.dtype.element_ty))


def stem(images: Tensor, conv: nn.Conv2d) -> Measured:
    """The encoder's first convolution, of (images, 3, height, width)."""
    height, width = images.shape[2:]
    out, programs = _allocate(images, height, 1, width, conv.out_channels, _STEM)
    launch(
        _stem_kernel, programs, images.contiguous(), conv.weight.contiguous(), _output(out.values, 1, _STEM),
        conv.bias, out.moments, out.counts, height, width, conv.out_channels, *_STEM[:4],
        num_warps=_STEM.warps, maxnreg=168,  # so that three programs share a multiprocessor
    )  # fmt: skip
    return out


def convolve(x: Tensor, conv: nn.Conv2d, residual: Tensor | None = None) -> Measured:
    """A direct convolution. At stride 2 the sides are even, and padded as by diffusers' `Downsample2D`."""
    images, height, width, channels = x.shape
    stride = conv.stride[0]
    source = x.view(images, height // stride, stride, width // stride, stride * channels)
    weights = conv.weight.permute(0, 2, 3, 1).contiguous()
    return _run_tiles(_direct_kernel, _DIRECT, source, weights, conv, residual, 1, stride - 1)


def normalise_and_convolve(
    x: Measured, norm: nn.GroupNorm, conv: nn.Conv2d, residual: Tensor | None = None, *, keep: bool = True
) -> Measured:
    """GroupNorm, SiLU and a convolution, in the faster form. Without `keep`, `x` may be overwritten."""
    images, height, width, channels = x.values.shape
    # On a narrow image, half of each of Winograd's tiles would be empty.
    if channels < _WINOGRAD_FROM or height % 2 or width <= _DIRECT.columns:
        return convolve(normalise(x, norm, in_place=not keep), conv, residual)
    terms, columns, pairs = x.values.new_empty((images, height // 2, 4, width, channels)), 1024 // channels, 4
    programs, affine = (
        images * triton.cdiv(height // 2, pairs) * triton.cdiv(width, columns),
        affine_of(x, norm),
    )
    launch(_input_terms_kernel, programs, x.values, affine, terms, height, width, channels, columns, pairs)
    # Transforming the weights at each call is cheap, and leaves no copy that could go stale.
    weights, block = x.values.new_empty((conv.out_channels, 4, 3, channels)), 2048
    programs = conv.out_channels * channels // block
    launch(_weight_terms_kernel, programs, conv.weight.contiguous(), weights, channels, block)
    return _run_tiles(_winograd_kernel, _WINOGRAD, terms, weights, conv, residual, 2)


def _run_tiles(
    kernel: triton.JITFunction,
    tile: _Tile,
    source: Tensor,
    weights: Tensor,
    conv: nn.Conv2d,
    residual: Tensor | None,
    parts: int,
    *options: int,
) -> Measured:
    """Run a convolution that writes `parts` rows for each row of `source`."""
    height, width = source.shape[1], source.shape[3]
    out, programs = _allocate(source, height, parts, width, conv.out_channels, tile)
    target = _output(out.values, parts, tile)
    launch(
        kernel, programs,
        TensorDescriptor.from_tensor(source, [1, tile.rows, 1, tile.columns, tile.depth]),
        TensorDescriptor.from_tensor(weights.flatten(1), [tile.channels, tile.depth]),
        target, conv.bias, target if residual is None else _output(residual, parts, tile),
        int(residual is not None), out.moments, out.counts, height, width, conv.in_channels,
        conv.out_channels, *options, *tile[:4], num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def _allocate(
    like: Tensor, height: int, parts: int, width: int, channels: int, tile: _Tile
) -> tuple[Measured, int]:
    """Allocate a convolution's result, and count the programs that write it."""
    tiles = triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns)
    values = like.new_empty((len(like), height * parts, width, channels))
    return Measured.allocate(values, tiles * parts), len(like) * tiles * (channels // tile.channels)


def _output(values: Tensor, parts: int, tile: _Tile) -> TensorDescriptor:
    box = [1, tile.rows, 1, tile.columns, tile.channels]
    return TensorDescriptor.from_tensor(values.unflatten(1, (-1, parts)), box)
