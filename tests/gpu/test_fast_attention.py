"""The attention maps' kernels against PyTorch."""

import logging
from functools import reduce

import pytest
import torch

from tests.gpu.harness import DEVICE, Sabotaged, error, skip_without_kernels, without_waiting

skip_without_kernels()

from common.kernels import attention as kernels  # noqa: E402
from common.kernels.attention_maps import accelerate_maps  # noqa: E402


def plain_maps(query, key, scale, thr):
    maps = (query.double() @ key.double().mT * scale).softmax(2)
    maps = maps / (maps.amax(1, keepdim=True) + 1e-5)
    maps = maps * (maps >= thr)
    return maps / (maps.sum(2, keepdim=True) + 1e-5)


def plain(query, key, scale, thr):
    return reduce(torch.matmul, plain_maps(query, key, scale, thr)).half()


def vectors(*shape, dtype=torch.float32):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("tokens", "dim", "scale", "thr"),
    [(64, 64, 0.125, 0.1), (45, 40, 0.3, 0.1), (37, 8, 0.5, 0), (33, 40, 4.0, 0.9), (1, 40, 1.0, 0.1)],
)
def test_each_map(tokens, dim, scale, thr):
    query, key = vectors(2, tokens, dim)
    maps = torch.stack(list(kernels.normalised_maps(query, key, scale, thr, 1, torch.float32)))
    expected = plain_maps(query, key, scale, thr)
    assert error(maps, expected) < 2e-5
    assert torch.equal(maps == 0, expected == 0)


@pytest.mark.parametrize(
    ("dtype", "heads", "bound"),
    [(torch.float32, 3, 1e-4), (torch.float16, 3, 1e-3), (torch.bfloat16, 2, 1e-3), (torch.float16, 1, 1e-3)],
)
def test_product_of_strided_heads(caplog, dtype, heads, bound):
    query, key = vectors(70 if dtype == torch.float16 else 30, heads, 40, dtype=dtype).transpose(1, 2)
    with caplog.at_level(logging.INFO, "featcache"):
        result = accelerate_maps(plain)(query, key, scale=0.3, thr=0.1)
    assert caplog.messages == ["Attention maps: fast path (fused normalisation, with Triton kernels)."]
    assert result.dtype == torch.float16
    assert error(result, plain(query, key, 0.3, 0.1)) < bound


def test_logits_beyond_float16(caplog):
    query, key = vectors(2, 20, 16, dtype=torch.float16)
    query[..., 0], key[..., 0] = 260, -260
    assert error(accelerate_maps(plain)(query, key, 0.25, 0), plain(query, key, 0.25, 0)) < 1e-2
    assert not caplog.messages


def test_a_nan_is_not_hidden():
    query, key = vectors(2, 20, 16, dtype=torch.float16)
    fast = accelerate_maps(plain)
    fast(query, key, 0.25, 0.1)
    query[1, 3, 0] = torch.nan
    assert fast(query, key, 0.25, 0.1).isnan().any()


def test_a_sabotaged_kernel_is_given_up(monkeypatch, caplog):
    Sabotaged(
        monkeypatch, kernels, "_row_sums_kernel", lambda args: (*args[:6], 0.0, *args[7:])
    )  # no threshold
    query, key = vectors(2, 30, 16)
    fast = accelerate_maps(plain)
    for _ in range(2):
        assert torch.equal(fast(query, key, 0.3, 0.3), plain(query, key, 0.3, 0.3))
    [warning] = caplog.messages
    assert "differs" in warning


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "dim"), [(4096, 64), (2401, 40)])
@pytest.mark.real_gpu
def test_full_size_and_last_gpu_never_awaited(caplog, dtype, tokens, dim):
    query, key = vectors(4, tokens, dim, dtype=dtype)
    fast = accelerate_maps(plain)
    fast(query, key, dim**-0.5, 0.1)
    result = without_waiting(lambda: fast(query, key, dim**-0.5, 0.1))
    assert error(result, plain(query, key, dim**-0.5, 0.1)) < 3e-3
    assert not caplog.messages
