"""The fused convolutions against PyTorch."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F

from tests.gpu.harness import (
    ATTN_DOWN,
    DEVICE,
    DOWN,
    Sabotaged,
    error,
    exact_float32,  # noqa: F401
    pictures,
    skip_without_kernels,
    unsettled,
    warnings,
)

skip_without_kernels()
pytest.importorskip("triton", "3.6")

from diffusers.models.autoencoders.vae import Encoder  # noqa: E402

from common import fast_conv  # noqa: E402
from common.kernels import fused_conv as fused  # noqa: E402
from common.kernels import layers as kernels  # noqa: E402

pytestmark = pytest.mark.skipif(not fast_conv._runs_fused(torch.device(DEVICE)), reason="needs sm_90")


def layer(inputs, outputs, stride=1):
    return unsettled(torch.nn.Conv2d(inputs, outputs, 3, stride, padding=2 - stride)).half()


def exactly(module, x):
    """The module in float32, on channels-last values."""
    return copy.deepcopy(module).float()(x.float().permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)


def assert_holds(measured, expected):
    """The values, and the moments, by way of the GroupNorm that they give."""
    norm = unsettled(torch.nn.GroupNorm(expected.shape[-1] // 64, expected.shape[-1]))
    assert error(measured.values, expected) < 1e-3
    assert error(kernels.normalise(measured, norm, silu=False), exactly(norm, expected)) < 1e-3


def test_stem_with_whole_and_cut_tiles():
    conv, images = layer(3, 128), pictures(2, 3, 3, 70).half()
    assert_holds(fused.stem(images, conv), exactly(conv, images.permute(0, 2, 3, 1)))


def test_stride_two_pads_the_right_and_the_bottom():
    conv, x = layer(128, 128, stride=2), pictures(2, 6, 36, 128).half()
    assert_holds(fused.convolve(x, conv), exactly(conv, F.pad(x, (0, 0, 0, 1, 0, 1))))


@pytest.mark.parametrize(
    ("shape", "outputs", "winograd"),
    [((1, 9, 17, 128), 256, False), ((2, 10, 33, 256), 128, True), ((1, 1, 17, 256), 128, False)],
    ids=["direct", "Winograd", "odd height"],
)
def test_norm_convolution_and_residual_with_whole_and_cut_tiles(monkeypatch, shape, outputs, winograd):
    counted = Sabotaged(monkeypatch, fused, "_winograd_kernel", lambda args: args)
    norm, conv = unsettled(torch.nn.GroupNorm(4, shape[-1])).half(), layer(shape[-1], outputs)
    x, residual = pictures(*shape).half(), pictures(*shape[:3], outputs).half()
    expected = exactly(conv, F.silu(exactly(norm, x))) + residual
    measured = kernels.measure(x.clone(), torch.zeros_like(norm.bias))

    assert_holds(fused.normalise_and_convolve(measured, norm, conv, residual), expected)
    assert torch.equal(measured.values, x)
    assert counted.launches == winograd


def test_encoder_at_a_bucket_size_is_as_exact_as_stock_float16(caplog):
    encoder = unsettled(Encoder(3, 4, (DOWN, DOWN), (128, 256), 1, norm_num_groups=4))
    images = pictures(1, 3, 8, 40)
    expected = encoder(images)
    stock_error = error(encoder.half()(images.half()), expected)
    with caplog.at_level(logging.INFO, "featcache"):
        result = fast_conv.accelerate_encoder(encoder)(images.half())
    assert caplog.messages == ["Image encoder: fast path (fused convolutions)."]
    assert error(result, expected) < 1.3 * stock_error
    assert result.is_contiguous()


def smallest_encoder():
    return unsettled(
        Encoder(3, 4, (DOWN,), (128,), 1, norm_num_groups=2, mid_block_add_attention=False)
    ).half()


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda args: (args[0].flip(1), *args[1:]), "differs"), (lambda args: args[:-1], "could not run")],
    ids=["swaps colours", "does not launch"],
)
def test_a_sabotaged_convolution_gives_way_to_the_other_fast_path(monkeypatch, caplog, change, words):
    stem = Sabotaged(monkeypatch, fused, "_stem_kernel", change)
    unfused = Sabotaged(monkeypatch, kernels, "_measure_kernel", lambda args: args)
    encoder, images = smallest_encoder(), pictures(1, 3, 2, 4).half()
    fast = fast_conv.accelerate_encoder(encoder)
    for fused_launches in (1, 0):
        stem.launches = unfused.launches = 0
        assert error(fast(images), encoder(images)) < 5e-3
        assert stem.launches == fused_launches and unfused.launches
    [warning] = warnings(caplog)
    assert words in warning and "cuDNN" in warning


@pytest.mark.parametrize(
    ("blocks", "widths"),
    [((DOWN,) * 4, (128, 256, 512, 512)), ((DOWN,) * 4 + (ATTN_DOWN,), (128, 128, 256, 256, 512))],
    ids=["SD", "VQ-16"],
)
@pytest.mark.parametrize("size", [(256, 256), (512, 512), (208, 336), (832, 1216)])
@pytest.mark.real_gpu
def test_full_size_error(monkeypatch, caplog, blocks, widths, size):
    counted = Sabotaged(monkeypatch, fused, "_winograd_kernel", lambda args: args)
    encoder, images = unsettled(Encoder(3, 4, blocks, widths)), pictures(2, 3, *size)
    expected = torch.cat([encoder(image) for image in images.split(1)])
    stock_error = error(encoder.half()(images.half()), expected)
    assert error(fast_conv.accelerate_encoder(encoder)(images.half()), expected) < 1.3 * stock_error
    assert counted.launches and not warnings(caplog)


@pytest.mark.parametrize("shape", [(66, 512, 512, 128), (33, 256, 256, 512)], ids=["direct", "Winograd"])
@pytest.mark.real_gpu
def test_offsets_beyond_32_bits(shape):
    norm, conv = unsettled(torch.nn.GroupNorm(32, shape[-1])).half(), layer(shape[-1], 128)
    x = torch.randn(shape, device=DEVICE, dtype=torch.float16)
    expected = exactly(conv, F.silu(exactly(norm, x[-1:])))
    out = fused.normalise_and_convolve(
        kernels.measure(x, torch.zeros_like(norm.bias)), norm, conv, keep=False
    )
    assert_holds(kernels.Measured(out.values[-1:], None, out.moments[-1:], out.counts[-1:]), expected)
