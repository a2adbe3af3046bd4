"""The causal encoder's fast path, with its kernel, against diffusers."""

import copy
import logging

import pytest
import torch

from tests.gpu.harness import (
    DEVICE,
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

from diffusers import AutoencoderKLQwenImage, AutoencoderKLWan  # noqa: E402

from common import fast_causal  # noqa: E402
from common.kernels import layers as kernels  # noqa: E402

SMALL = {"base_dim": 6, "z_dim": 2, "num_res_blocks": 1, "dim_mult": [1, 2], "temperal_downsample": [True]}
DEEP = SMALL | {"dim_mult": [1, 2, 2, 2], "temperal_downsample": [False, True, True]}
WAN_2_2 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}


def accelerated(vae):
    vae = copy.deepcopy(vae)
    vae.encoder = fast_causal.accelerate_encoder(vae.encoder)
    return vae


def posterior(vae, clips):
    return vae.encode(clips).latent_dist.parameters


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (AutoencoderKLWan, SMALL, (2, 3, 9, 5, 7)),
        (AutoencoderKLWan, DEEP | WAN_2_2, (1, 3, 9, 16, 32)),
        (AutoencoderKLQwenImage, SMALL, (3, 3, 1, 4, 4)),
    ],
    ids=["Wan 2.1", "Wan 2.2", "Qwen-Image"],
)
def test_autoencoders_encode_as_before(caplog, kind, options, shape):
    vae, clips = unsettled(kind(**options)), pictures(*shape)
    before = clips.clone()
    with caplog.at_level(logging.INFO, "featcache"):
        fast = accelerated(vae)
        result = posterior(fast, clips)
    assert caplog.messages == ["Causal encoder: fast path (channels-last, with Triton kernels)."]
    assert 0 < error(result, posterior(vae, clips)) < 1e-5
    assert torch.equal(clips, before)
    torch.testing.assert_close(fast.state_dict(), vae.state_dict(), rtol=0, atol=0)


def test_frames_without_a_cache(caplog):
    encoder, clips = unsettled(AutoencoderKLWan(**SMALL).encoder), pictures(1, 3, 3, 4, 4)
    assert 0 < error(fast_causal.accelerate_encoder(encoder)(clips), encoder(clips)) < 1e-5
    assert not warnings(caplog)


def test_float16_is_as_exact_as_stock(caplog):
    vae, clips = unsettled(AutoencoderKLWan(**SMALL)), pictures(1, 3, 5, 16, 16)
    expected = posterior(vae, clips)
    stock_error = error(posterior(vae.half(), clips.half()), expected)
    assert error(posterior(accelerated(vae), clips.half()), expected) < 1.3 * stock_error
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda args: (args[0], None, *args[2:]), "differs"), (lambda args: args[:-1], "could not run")],
    ids=["no bias", "does not launch"],
)
def test_the_stock_pass_takes_over_in_the_middle_of_a_clip(monkeypatch, caplog, change, words):
    vae, clips = unsettled(AutoencoderKLWan(**SMALL)), pictures(1, 3, 9, 4, 4)
    fast = accelerated(vae)
    # The fault is in the last layers, which are given two frames of 2×2 once the first frame is done.
    Sabotaged(monkeypatch, kernels, "_rms_kernel", lambda args: change(args) if args[5] == 8 else args)
    assert 0 < error(posterior(fast, clips), posterior(vae, clips)) < 1e-5
    [warning] = warnings(caplog)
    assert words in warning


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (AutoencoderKLQwenImage, {}, (2, 3, 1, 512, 416)),
        (AutoencoderKLWan, {}, (2, 3, 13, 120, 208)),
        (AutoencoderKLWan, WAN_2_2 | {"base_dim": 160, "z_dim": 48}, (1, 3, 13, 160, 288)),
    ],
    ids=["Qwen-Image", "Wan 2.1", "Wan 2.2"],
)
@pytest.mark.real_gpu
def test_full_width_error_and_last_gpu_never_awaited(caplog, dtype, kind, options, shape):
    device = torch.device(DEVICE)
    vae, clips = unsettled(kind(**options), device), torch.randn(shape, device=device)
    expected = posterior(vae, clips)
    clips = clips.to(dtype)
    stock_error = error(posterior(vae.to(dtype), clips), expected)
    fast = accelerated(vae)
    posterior(fast, clips)
    assert error(without_waiting(lambda: posterior(fast, clips)), expected) < 1.3 * stock_error
    assert not warnings(caplog)
