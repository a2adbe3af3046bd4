"""Triton kernels for the layers between an encoder's convolutions: bias, residual, norm, SiLU, attention.

Activations are contiguous (images, pixels..., channels). Image sizes are run-time arguments, so a new size
compiles nothing. Grids have one axis, since CUDA's other two end at 65,535. Loops are
`while` loops, since the interpreter of Triton 3.6 cannot take a run-time `range` under NumPy 2.4.
"""

# Triton reads annotations as types to compile for, so kernels carry only `tl.constexpr`.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from . import launch

_TILE = 4096  # elements that a program holds at once
_MAX_BLOCKS = 256  # `measure` gathers an image's statistics in at most this many blocks of pixels
_MIN_TILES = 8  # in a block, so that the statistics are much smaller than the data
_MAX_LOGITS = 2**26  # that `attend` holds at once: 256 MiB
_SOFTMAX_WIDTH = 2048  # logits that a program holds at once
_HAS_OUT_DTYPE = hasattr(torch.ops.aten.bmm, "dtype") and not torch.version.hip  # since torch 2.8


# GroupNorm, for the image encoder.


class Measured(NamedTuple):
    """An activation, `values + pending`, with the statistics that GroupNorm needs."""

    values: Tensor
    pending: Tensor | None  # a bias that is counted in the moments, but not added to the values
    moments: Tensor  # (images, blocks, 2, channels): the mean, and the sum of squared distances from it
    counts: Tensor  # (images, blocks): the pixels in each block

    @staticmethod
    def allocate(values: Tensor, blocks: int, pending: Tensor | None = None) -> "Measured":
        """Allocate the statistics. A kernel fills them."""
        moments = values.new_empty((len(values), blocks, 2, values.shape[-1]), dtype=torch.float32)
        return Measured(values, pending, moments, moments.new_empty((len(values), blocks)))


@triton.jit(do_not_specialize=["pixels", "block_pixels", "blocks"])
def _measure_kernel(
    values, bias, residual, moments, counts, pixels, block_pixels, blocks,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, STORE: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    first = (program % blocks) * block_pixels
    count = tl.minimum(pixels - first, block_pixels).to(tl.int32)
    first += (program // blocks) * pixels
    row = tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    added = tl.load(bias + channel, channel < CHANNELS, other=0.0).to(tl.float32)

    # Welford's update, in each of the tile's cells. Unlike E[x²] - E[x]², it cannot cancel.
    mean = tl.zeros((ROWS, WIDTH), tl.float32)
    squares = tl.zeros((ROWS, WIDTH), tl.float32)
    step = 0
    while step * ROWS < count:
        inside = (step * ROWS + row < count) & (channel < CHANNELS)
        at = (first + step * ROWS) * CHANNELS + (row * CHANNELS + channel)
        x = tl.load(values + at, inside, other=0.0).to(tl.float32) + added
        if residual is not None:
            x += tl.load(residual + at, inside, other=0.0).to(tl.float32)
        if STORE:
            rounded = x.to(values.dtype.element_ty)
            tl.store(values + at, rounded, inside)
            x = rounded.to(tl.float32)
        step += 1
        delta = tl.where(inside, x - mean, 0.0)
        mean += delta * (1.0 / step)
        squares += delta * (x - mean)

    seen = ((count - row + ROWS - 1) // ROWS).to(tl.float32)
    block_mean = tl.sum(seen * mean, 0)[None, :] / count
    block_squares = tl.sum(squares + seen * (mean - block_mean) * (mean - block_mean), 0)[None, :]
    out = moments + program * 2 * CHANNELS + channel
    tl.store(out, block_mean, channel < CHANNELS)
    tl.store(out + CHANNELS, block_squares, channel < CHANNELS)
    tl.store(counts + program, count.to(tl.float32))


@triton.jit(do_not_specialize=["has_pending", "pixels", "blocks"])
def _fold_kernel(
    moments, counts, weight, bias, pending, has_pending, affine, pixels, blocks, eps,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    image = program // (CHANNELS // GROUP)
    member = tl.arange(0, WIDTH)[None, :]
    channel = (program % (CHANNELS // GROUP)) * GROUP + member
    first = moments + image * blocks * 2 * CHANNELS + channel

    # Sums are taken about the first block's mean, so that they cannot cancel.
    pivot = tl.sum(tl.load(first, member < GROUP, other=0.0)) / GROUP
    sums = tl.zeros((BLOCKS, WIDTH), tl.float32)
    squares = tl.zeros((BLOCKS, WIDTH), tl.float32)
    start = 0
    while start < blocks:
        block = start + tl.arange(0, BLOCKS)[:, None]
        at, inside = first + block * 2 * CHANNELS, (block < blocks) & (member < GROUP)
        count = tl.load(counts + image * blocks + block, block < blocks, other=0.0)
        distance = tl.where(inside, tl.load(at, inside, other=0.0) - pivot, 0.0)
        sums += count * distance
        squares += tl.load(at + CHANNELS, inside, other=0.0) + count * distance * distance
        start += BLOCKS
    total = pixels.to(tl.float32) * GROUP
    offset = tl.sum(sums) / total
    variance = tl.sum(squares) / total - offset * offset

    scale = tl.load(weight + channel, member < GROUP).to(tl.float32) / tl.sqrt(variance + eps)
    shift = tl.load(bias + channel, member < GROUP).to(tl.float32) - (pivot + offset) * scale
    shift += (
        tl.load(pending + channel, (member < GROUP) & (has_pending != 0), other=0.0).to(tl.float32) * scale
    )
    out = affine + image * 2 * CHANNELS + channel
    tl.store(out, scale, member < GROUP)
    tl.store(out + CHANNELS, shift, member < GROUP)


@triton.jit(do_not_specialize=["silu", "pixels", "tiles"])
def _apply_kernel(
    values, affine, out, silu, pixels, tiles,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    image = (tl.program_id(0) // tiles).to(tl.int64)
    first = (tl.program_id(0) % tiles) * ROWS
    row = tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    scale = tl.load(affine + image * 2 * CHANNELS + channel, channel < CHANNELS, other=0.0)
    shift = tl.load(affine + (image * 2 + 1) * CHANNELS + channel, channel < CHANNELS, other=0.0)
    inside = (first + row < pixels) & (channel < CHANNELS)
    at = (image * pixels + first) * CHANNELS + (row * CHANNELS + channel)
    x = tl.load(values + at, inside, other=0.0).to(tl.float32) * scale + shift
    if silu != 0:
        x *= tl.sigmoid(x)
    tl.store(out + at, x.to(out.dtype.element_ty), inside)


def _tiling(values: Tensor) -> tuple[int, int, int, int]:
    """An image's pixels and channels, and a tile's rows and width."""
    channels = values.shape[-1]
    width = triton.next_power_of_2(channels)
    return values.shape[1:-1].numel(), channels, max(1, _TILE // width), width


def measure(values: Tensor, bias: Tensor, residual: Tensor | None = None, *, store: bool = True) -> Measured:
    """Add the bias and the residual in place, and gather each channel's statistics in the same pass.

    Without `store` (and then without a residual) the values are only read, and the bias is left pending.
    """
    pixels, channels, rows, width = _tiling(values)
    block_pixels = rows * max(_MIN_TILES, triton.cdiv(pixels, rows * _MAX_BLOCKS))
    blocks = triton.cdiv(pixels, block_pixels)
    x = Measured.allocate(values, blocks, None if store else bias)
    launch(
        _measure_kernel, len(values) * blocks, values, bias, residual, x.moments, x.counts,
        pixels, block_pixels, blocks, channels, rows, width, store, num_warps=8,
    )  # fmt: skip
    return x


def affine_of(x: Measured, norm: nn.GroupNorm) -> Tensor:
    """GroupNorm as a scale and a shift for `x.values`: (images, 2, channels)."""
    pixels, channels = _tiling(x.values)[:2]
    images, blocks = x.counts.shape
    group = channels // norm.num_groups
    width = triton.next_power_of_2(group)
    affine = x.moments.new_empty((images, 2, channels))
    launch(
        _fold_kernel, images * norm.num_groups, x.moments, x.counts, norm.weight, norm.bias,
        norm.bias if x.pending is None else x.pending, int(x.pending is not None), affine,
        pixels, blocks, norm.eps, channels, group, min(_MAX_BLOCKS, _TILE // width), width,
    )  # fmt: skip
    return affine


def normalise(x: Measured, norm: nn.GroupNorm, *, silu: bool = True, in_place: bool = False) -> Tensor:
    """GroupNorm, and then SiLU."""
    pixels, channels, rows, width = _tiling(x.values)
    tiles = triton.cdiv(pixels, rows)
    out = x.values if in_place else torch.empty_like(x.values)
    launch(
        _apply_kernel, len(out) * tiles, x.values, affine_of(x, norm), out, int(silu),
        pixels, tiles, channels, rows, width,
    )  # fmt: skip
    return out


# RMS norm, for the causal encoder.


@triton.jit(do_not_specialize=["pixels"])
def _rms_kernel(
    values, bias, residual, gamma, out, pixels,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    at, inside = row * CHANNELS + channel, (row < pixels) & (channel < CHANNELS)
    x = tl.load(values + at, inside, other=0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + channel, channel < CHANNELS, other=0.0).to(tl.float32)
    if residual is not None:
        x += tl.load(residual + at, inside, other=0.0).to(tl.float32)
        tl.store(values + at, x.to(values.dtype.element_ty), inside)
    if out is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / CHANNELS + 1e-24)
        x *= tl.load(gamma + channel, channel < CHANNELS, other=0.0).to(tl.float32)
        tl.store(out + at, (x * tl.sigmoid(x)).to(out.dtype.element_ty), inside)


def add_and_activate(
    values: Tensor, bias: Tensor | None, residual: Tensor | None, gamma: Tensor | None, out: Tensor | None
) -> None:
    """Write SiLU(RMS norm) of the three terms' sum to `out`. With a residual, leave the sum in `values`.

    Tensors are contiguous (clips, pixels..., channels), but `out` may have gaps between its clips.
    """
    if out is not None and not out.is_contiguous():
        for clip in range(len(values)):
            add_and_activate(
                values[clip], bias, None if residual is None else residual[clip], gamma, out[clip]
            )
        return
    channels, pixels = values.shape[-1], values.shape[:-1].numel()
    width = triton.next_power_of_2(channels)
    rows = max(1, _TILE // width)
    programs = triton.cdiv(pixels, rows)
    launch(_rms_kernel, programs, values, bias, residual, gamma, out, pixels, channels, rows, width)


# Attention with one wide head, as in the middle block of both encoders.


@triton.jit
def _softmax_kernel(logits, out, columns, scale, WIDTH: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * columns
    top = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    step = 0
    while step * WIDTH < columns:
        column = step * WIDTH + tl.arange(0, WIDTH)
        x = tl.load(logits + first + column, column < columns, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp((top - new_top) * scale) + tl.sum(tl.exp((x - new_top) * scale))
        top = new_top
        step += 1
    while step > 0:
        step -= 1
        column = step * WIDTH + tl.arange(0, WIDTH)
        x = tl.load(logits + first + column, column < columns, other=float("-inf")).to(tl.float32)
        weights = tl.exp((x - top) * scale) * (1.0 / total)
        tl.store(out + first + column, weights.to(out.dtype.element_ty), column < columns)


def softmax(logits: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """softmax(scale * logits) over the last axis, computed in float32 and written once, in `dtype`."""
    out = torch.empty_like(logits, dtype=dtype)
    launch(_softmax_kernel, logits.shape[:-1].numel(), logits, out, logits.shape[-1], scale, _SOFTMAX_WIDTH)
    return out


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """One head as two matrix products, on a few images or rows at once. Fused attention is slower here."""
    images, tokens, _ = query.shape
    images_at_once, rows_at_once = max(1, _MAX_LOGITS // tokens**2), max(1, _MAX_LOGITS // tokens)
    out = torch.empty_like(value)
    for image in range(0, images, images_at_once):
        some = slice(image, image + images_at_once)
        for row in range(0, tokens, rows_at_once):
            rows = slice(row, row + rows_at_once)
            weights = softmax(_logits(query[some, rows], key[some]), scale, value.dtype)
            torch.bmm(weights, value[some], out=out[some, rows])
    return out


def _logits(query: Tensor, key: Tensor) -> Tensor:
    """In float32: half precision would overflow, or round away the differences that softmax sees."""
    if _HAS_OUT_DTYPE and query.is_cuda and query.dtype != torch.float32:
        return torch.bmm(query, key.mT, out_dtype=torch.float32)
    logits = query.new_empty((*query.shape[:2], key.shape[1]), dtype=torch.float32)
    return torch.bmm(query.float(), key.float().mT, out=logits)  # Autocast leaves the `out` form alone.
