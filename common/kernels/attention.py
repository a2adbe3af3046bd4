"""Triton kernels that turn queries and keys into thresholded, normalised attention maps.

Three passes reduce each map to three vectors, and a fourth writes it. Each pass computes its tiles of
logits again, which moves far less memory than keeping them would. Logarithms are to base 2.
"""

# Triton reads annotations as types to compile for, so kernels carry only `tl.constexpr`.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import math
import os
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch

_EPS = tl.constexpr(1e-5)


@triton.jit
def _tokens(vectors, head, index, N: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    """Rows `index` of one head, with zeros past the last token and the last dimension."""
    dim = tl.arange(0, WIDTH)[None, :]
    at = vectors + head.to(tl.int64) * N * D + (index[:, None] * D + dim)
    return tl.load(at, (index[:, None] < N) & (dim < D), other=0.0)


@triton.jit
def _products(left, right):
    return tl.dot(left, tl.trans(right), input_precision="ieee")


@triton.jit
def _kept(q, k, log_sum, log_peak, scale, thr):
    """A tile of the softmax, with each column divided by its peak, and zero where that is under `thr`."""
    # An explicit fma leaves the compiler no choice of rounding, so both callers keep the same entries.
    x = tl.exp2(tl.fma(_products(q, k), scale, -log_sum[:, None]) - log_peak[None, :])
    return tl.where(x < thr, 0.0, x)


@triton.jit
def _log_sums_kernel(
    query, key, log_sums, scale,
    N: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The logarithm of each row's softmax denominator."""
    head, row = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = _tokens(query, head, row, N, D, WIDTH)
    top = tl.full((TILE,), float("-inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, N, TILE):
        column = start + tl.arange(0, TILE)
        x = _products(q, _tokens(key, head, column, N, D, WIDTH)) * scale
        x = tl.where(column[None, :] < N, x, float("-inf"))
        new_top = tl.maximum(top, tl.max(x, 1))
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(x - new_top[:, None]), 1)
        top = new_top
    tl.store(log_sums + head * N + row, top + tl.log2(total), row < N)


@triton.jit
def _log_peaks_kernel(
    query, key, log_sums, log_peaks, scale,
    N: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The logarithm of each column's divisor. Tiles are transposed, to reduce along their fast axis."""
    head, column = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    k = _tokens(key, head, column, N, D, WIDTH)
    top = tl.full((TILE,), float("-inf"), tl.float32)
    for start in range(0, N, TILE):
        row = start + tl.arange(0, TILE)
        log_sum = tl.load(log_sums + head * N + row, row < N, other=float("inf"))
        x = _products(k, _tokens(query, head, row, N, D, WIDTH)) * scale - log_sum[None, :]
        top = tl.maximum(top, tl.max(x, 1))
    tl.store(log_peaks + head * N + column, tl.log2(tl.exp2(top) + _EPS), column < N)


@triton.jit
def _row_sums_kernel(
    query, key, log_sums, log_peaks, row_sums, scale, thr,
    N: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each row's divisor, after the threshold."""
    head, row = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = _tokens(query, head, row, N, D, WIDTH)
    log_sum = tl.load(log_sums + head * N + row, row < N, other=float("inf"))
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, N, TILE):
        column = start + tl.arange(0, TILE)
        log_peak = tl.load(log_peaks + head * N + column, column < N, other=float("inf"))
        total += tl.sum(_kept(q, _tokens(key, head, column, N, D, WIDTH), log_sum, log_peak, scale, thr), 1)
    tl.store(row_sums + head * N + row, total + _EPS, row < N)


@triton.jit(do_not_specialize=["head"])
def _write_kernel(
    query, key, log_sums, log_peaks, row_sums, out, head, scale, thr, gain,
    N: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One tile of one head's finished map, times `gain`."""
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    q, k = _tokens(query, head, row, N, D, WIDTH), _tokens(key, head, column, N, D, WIDTH)
    log_sum = tl.load(log_sums + head * N + row, row < N, other=float("inf"))
    log_peak = tl.load(log_peaks + head * N + column, column < N, other=float("inf"))
    row_sum = tl.load(row_sums + head * N + row, row < N, other=1.0)
    x = _kept(q, k, log_sum, log_peak, scale, thr) * (gain / row_sum)[:, None]
    x = tl.where(x > gain, gain, x)  # An entry that its row's sum had missed would be divided by 1e-5.
    at = out + row[:, None].to(tl.int64) * N + column[None, :]
    tl.store(at, x.to(out.dtype.element_ty), (row[:, None] < N) & (column[None, :] < N))


def normalised_maps(
    query: Tensor, key: Tensor, scale: float, thr: float, gain: float, dtype: torch.dtype
) -> Iterator[Tensor]:
    """Yield each head's (N, N) map times `gain`, in `dtype`. `query` and `key` are (heads, N, d)."""
    if query.dtype == torch.bfloat16 and os.environ.get("TRITON_INTERPRET") == "1":  # no bf16 product there
        query, key = query.float(), key.float()
    query, key = query.contiguous(), key.contiguous()
    heads, tokens, dim = query.shape
    # Tiles of 64 need more registers than there are, in true float32 and on a T4.
    is_old = query.is_cuda and torch.cuda.get_device_capability(query.device) < (8, 0)
    tile = 32 if query.dtype == torch.float32 or is_old else 64
    tiles = triton.cdiv(tokens, tile)
    sizes = (tokens, dim, max(16, triton.next_power_of_2(dim)), tile)
    scale, thr, gain = scale * math.log2(math.e), float(thr), float(gain)
    log_sums, log_peaks, row_sums = (query.new_empty((heads, tokens), dtype=torch.float32) for _ in range(3))
    launch(_log_sums_kernel, (tiles, heads), query, key, log_sums, scale, *sizes)
    launch(_log_peaks_kernel, (tiles, heads), query, key, log_sums, log_peaks, scale, *sizes)
    reduced = (query, key, log_sums, log_peaks, row_sums)
    launch(_row_sums_kernel, (tiles, heads), *reduced, scale, thr, *sizes)
    for head in range(heads):
        out = query.new_empty((tokens, tokens), dtype=dtype)
        launch(_write_kernel, (tiles, tiles), *reduced, out, head, scale, thr, gain, *sizes)
        yield out
