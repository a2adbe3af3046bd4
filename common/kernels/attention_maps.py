"""A faster product of normalised attention maps: fused normalisation, and products in half precision."""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

from . import log_path, why_no_triton
from .self_check import SelfCheck

_NAME, _HOW = "Attention maps", "fused normalisation, with Triton kernels"

# Entries are about 1/N, which is subnormal in float16, so maps are kept multiplied by this.
# A row sums to at most 1, so no partial sum of a product exceeds the gain's square, which fits in float16.
_GAIN = 128.0


def accelerate_maps(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a faster `plain(query, key, scale, thr)`, or `plain` itself where Triton cannot run.

    `query` and `key` are (heads, N, d). For each head, `plain` takes softmax(scale * q kᵀ), divides each
    column by its maximum + 1e-5, zeroes what is under `thr` and divides each row by its sum + 1e-5.
    It returns the product of these maps, left to right, as (N, N) float16.
    """
    if reason := why_no_triton(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        log_path(_NAME, reason, _HOW)
        return plain
    # `plain` multiplies in float32, and an entry at the threshold may fall on either side of it.
    check = SelfCheck(_NAME, triton=True, tolerance=2e-2)
    reasons: dict[torch.device, str | None] = {}

    @wraps(plain)
    def fast(query: Tensor, key: Tensor, scale: float, thr: float) -> Tensor:
        if query.device not in reasons:  # A machine with a GPU may still be asked to use its CPU.
            reason = reasons[query.device] = why_no_triton(query.device)
            log_path(_NAME, reason, _HOW)
        if reasons[query.device]:
            return plain(query, key, scale, thr)
        return check.run(
            fast=lambda: _product_of_maps(query, key, scale, thr)[None],
            stock=lambda _: plain(query, key, scale, thr)[None],
            items=1,
            mode=(query.dtype, query.shape[1:]),  # Each shape has kernels of its own.
            device=query.device,
            compared=lambda maps: [maps.flatten(1)],  # One entry at the threshold can change a whole row.
        )[0]

    return fast


def _product_of_maps(query: Tensor, key: Tensor, scale: float, thr: float) -> Tensor:
    from .attention import normalised_maps  # It needs Triton, which is optional.

    if key.shape != query.shape:
        raise ValueError(f"query is {tuple(query.shape)} but key is {tuple(key.shape)}")
    dtype = torch.float32 if query.dtype == torch.float32 else torch.float16  # bf16 has too few digits.
    maps = normalised_maps(query, key, scale, thr, _GAIN, dtype)
    product = next(maps)
    for factor in maps:
        # This sums in float32. Unlike `@`, the in-place form is left alone by autocast.
        product = torch.empty_like(product).addmm_(product, factor, beta=0, alpha=1 / _GAIN)
    return product.div_(_GAIN).half()
