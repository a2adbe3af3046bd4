"""The kernels between the image encoder's convolutions, against PyTorch."""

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
    without_waiting,
)

skip_without_kernels()

from diffusers import AutoencoderKL, AutoencoderKLFlux2, VQModel  # noqa: E402
from diffusers.models.autoencoders.vae import Encoder  # noqa: E402

from common import fast_conv  # noqa: E402
from common.kernels import layers as kernels  # noqa: E402

UP = "UpDecoderBlock2D"


def small_encoder():
    return unsettled(Encoder(3, 4, (DOWN,), (8,), 1, norm_num_groups=1, mid_block_add_attention=False))


@pytest.mark.parametrize(
    ("shape", "groups", "mean"),
    [
        ((2, 19, 31, 128), 2, 0),
        ((2, 19, 31, 128), 2, 100),
        ((1, 9, 11, 330), 6, 100),
        ((3, 1, 1, 15), 3, 0),
    ],
)
@pytest.mark.parametrize("store", [True, False])
def test_bias_residual_norm_and_silu(shape, groups, mean, store):
    norm = unsettled(torch.nn.GroupNorm(groups, shape[-1], eps=1e-6))
    values, bias = pictures(*shape) + mean, pictures(shape[-1])
    residual = pictures(*shape) if store else None
    before = values.clone()
    total = values.double() + bias + (residual if store else 0)
    expected = copy.deepcopy(norm).double()(total.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)

    measured = kernels.measure(values, bias, residual, store=store)

    assert (
        error(kernels.normalise(measured, norm, silu=store), F.silu(expected) if store else expected) < 2e-5
    )
    assert error(values, total if store else before) < 1e-7


def test_softmax_of_long_rows_and_huge_logits():
    logits = pictures(2, 2, 4500) * 30 + 1e6
    logits[0, 0, -1] += 200
    expected = (logits.double() / 16).softmax(-1)
    assert error(kernels.softmax(logits, 1 / 16, torch.float32), expected) < 1e-5


@pytest.mark.parametrize("logits_at_once", [2 * 9 * 9, 4 * 9], ids=["two images", "four rows"])
def test_attention_in_pieces_with_logits_beyond_float16(monkeypatch, logits_at_once):
    monkeypatch.setattr(kernels, "_MAX_LOGITS", logits_at_once)
    query, key, value = pictures(3, 3, 9, 16).half()
    query[..., 0] = key[..., 0] = 300
    expected = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
    assert error(kernels.attend(query, key, value, 0.25), expected) < 1e-2


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        (AutoencoderKL, {"down_block_types": (DOWN,) * 3, "block_out_channels": (6, 12, 12)}, (14, 21)),
        (AutoencoderKLFlux2, {"down_block_types": (DOWN,) * 2, "block_out_channels": (8, 8)}, (8, 4)),
        (VQModel, {"down_block_types": (DOWN, ATTN_DOWN), "block_out_channels": (8, 16)}, (6, 8)),
    ],
)
def test_autoencoders_encode_as_before(caplog, kind, options, size):
    up = (UP,) * len(options["down_block_types"])
    model = unsettled(kind(**options, up_block_types=up, layers_per_block=1, norm_num_groups=2))
    images, weights = pictures(1, 3, *size), copy.deepcopy(model.state_dict())

    def encode():
        out = model.encode(images)
        return out.latents if kind is VQModel else out.latent_dist.parameters

    expected = encode()
    with caplog.at_level(logging.INFO, "featcache"):
        model.encoder = fast_conv.accelerate_encoder(model.encoder)
        result = encode()

    assert caplog.messages == ["Image encoder: fast path (channels-last, with Triton kernels)."]
    assert 0 < error(result, expected) < 1e-5
    assert result.is_contiguous()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 4e-3), (torch.bfloat16, 4e-2)])
def test_half_precision_and_channels_last_input(caplog, dtype, bound):
    encoder, images = small_encoder(), pictures(3, 3, 5, 8)
    expected = encoder(images)
    fast = fast_conv.accelerate_encoder(encoder.to(dtype))
    result = fast(images.to(dtype, memory_format=torch.channels_last))
    assert result.dtype == dtype
    assert error(result, expected) < bound
    assert not warnings(caplog)


def test_follows_changed_weights_and_a_float32_copy(caplog):
    encoder, images = small_encoder().half(), pictures(1, 3, 4, 4)
    fast = fast_conv.accelerate_encoder(encoder)
    fast(images.half())
    other = small_encoder()
    wide = copy.deepcopy(fast).float()
    wide.load_state_dict(other.state_dict())
    assert error(wide(images), other(images)) < 1e-5
    assert error(fast(images.half()), encoder(images.half())) < 4e-3
    assert not warnings(caplog)


def test_statistics_of_more_blocks_than_a_program_holds():
    norm, values = unsettled(torch.nn.GroupNorm(1, 60)), pictures(2, 70, 1, 60) + pictures(2, 70, 1, 1) + 100
    x = kernels.Measured.allocate(values, 70)
    x.moments[:, :, 0], x.moments[:, :, 1], x.counts[:] = values[:, :, 0], 0, 1
    expected = copy.deepcopy(norm).double()(values.double().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    assert error(kernels.normalise(x, norm, silu=False), expected) < 2e-5


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda args: (*args[:3], 0, *args[4:]), "differs"), (lambda args: args[:-1], "could not run")],
    ids=["no SiLU", "does not launch"],
)
def test_a_sabotaged_kernel_is_given_up(monkeypatch, caplog, change, words):
    kernel = Sabotaged(monkeypatch, kernels, "_apply_kernel", change)
    encoder, images = small_encoder(), pictures(1, 3, 4, 6)
    fast = fast_conv.accelerate_encoder(encoder)
    assert error(fast(images), encoder(images)) < 1e-6
    kernel.launches = 0
    assert error(fast(images), encoder(images)) < 1e-6
    assert kernel.launches == 0
    [warning] = warnings(caplog)
    assert words in warning


def sd_encoder():
    return unsettled(Encoder(3, 4, (DOWN,) * 4, (128, 256, 512, 512)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [(512, 512), (250, 333), (1024, 768)])
@pytest.mark.real_gpu
def test_full_size_error(caplog, dtype, size):
    encoder, images = sd_encoder(), pictures(2, 3, *size)
    expected = encoder(images)
    stock_error = error(encoder.to(dtype)(images.to(dtype)), expected)
    fast = fast_conv.accelerate_encoder(encoder, fused=False)
    assert error(fast(images.to(dtype)), expected) < 1.3 * stock_error
    assert not warnings(caplog)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.real_gpu
def test_last_gpu_is_never_awaited(caplog, dtype):
    device = torch.device(DEVICE)
    fast = fast_conv.accelerate_encoder(sd_encoder().to(device, dtype))
    images = pictures(2, 3, 64, 96).to(device, dtype)
    first = fast(images)
    second = without_waiting(lambda: fast(images))
    assert error(second, first) < 1e-3
    assert not warnings(caplog)


@pytest.mark.real_gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info(DEVICE)[0] < 7 * 2**30:
        pytest.skip("needs 7 GiB of free GPU memory")
    norm = unsettled(torch.nn.GroupNorm(32, 128)).half()
    values = torch.randn(66, 512, 512, 128, device=DEVICE, dtype=torch.float16)
    expected = F.silu(norm((values[-1:] + norm.bias).permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
    result = kernels.normalise(kernels.measure(values, norm.bias), norm, in_place=True)
    assert error(result[-1:], expected) < 2e-3
