"""The lean pass of both HunyuanVideos, against diffusers."""

import copy
import logging

import diffusers
import pytest
import torch

from common import autoencoders, fast_hunyuan
from common.devices import Compute, peak_bytes
from examples import stand_ins
from tests.gpu.harness import error, exact_float32, unsettled, warnings  # noqa: F401
from tests.unit.test_fast_causal_stills import accelerated, operations, posterior

WIDER = {  # so that the residual blocks have shortcuts, and the downsamplers average
    "hunyuan": {"block_out_channels": [8, 16, 16, 24], "layers_per_block": 2},
    "hunyuan1.5": {"block_out_channels": [8, 16, 32, 32, 32], "layers_per_block": 2},
}


@pytest.fixture(params=WIDER)
def vae(request):
    name, settings = stand_ins._autoencoder(request.param, real=False)
    return unsettled(getattr(diffusers, name)(**settings | WIDER[request.param]), "cpu")


@pytest.mark.parametrize("frames", [1, 5, 13, 33])
def test_stills_and_clips_encode_as_before(caplog, vae, frames):
    clip = torch.randn(1, 3, frames, 32, 48)
    before, fast = clip.clone(), accelerated(vae)
    assert 0 < error(posterior(fast, clip), posterior(vae, clip)) < 1e-5
    assert not warnings(caplog) and torch.equal(clip, before)
    assert fast.state_dict().keys() == vae.state_dict().keys()


def test_clips_of_a_batch_do_not_mix(caplog, vae):
    clips = torch.randn(2, 3, 9, 32, 32)
    expected = torch.cat([posterior(vae, clip) for clip in clips.split(1)])
    assert error(posterior(accelerated(vae), clips), expected) < 1e-5
    assert not warnings(caplog)


def test_a_still_takes_far_fewer_operations(vae):
    fast, still = accelerated(vae), torch.randn(1, 3, 1, 32, 32)
    posterior(fast, still)
    assert 2.5 * operations(fast, still) < operations(vae, still)


def test_the_stock_pass_gets_only_a_corner_of_a_large_clip(monkeypatch, vae):
    monkeypatch.setattr(fast_hunyuan, "_MOST_COMPARED", 10_000)
    shapes, forward = [], type(vae.encoder).forward
    monkeypatch.setattr(
        type(vae.encoder), "forward", lambda m, x: shapes.append(x.shape[2:]) or forward(m, x)
    )
    posterior(accelerated(vae), torch.randn(1, 3, 13, 16, 272))
    assert shapes == [(9, 16, 256)]


def test_a_small_clip_is_compared_to_its_end(monkeypatch, caplog, vae):
    encode = fast_hunyuan._encode
    monkeypatch.setattr(
        fast_hunyuan, "_encode", lambda *given: encode(*given).index_fill(2, torch.tensor(3), 0)
    )
    clip = torch.randn(1, 3, 13, 32, 32)
    assert torch.equal(posterior(accelerated(vae), clip), posterior(vae, clip)) and warnings(caplog)


def test_a_pass_that_forgets_earlier_frames_is_given_up(monkeypatch, caplog, vae):
    step = fast_hunyuan._Pass.convolve_step

    def forgetful(state, frames, conv):
        out = step(state, frames, conv)
        state.past[conv] = state.past[conv] * (frames.shape[2] == 1)
        return out

    monkeypatch.setattr(fast_hunyuan._Pass, "convolve_step", forgetful)
    clip = torch.randn(1, 3, 13, 32, 32)
    assert torch.equal(posterior(accelerated(vae), clip), posterior(vae, clip))
    assert "differs from float32" in warnings(caplog)[0]


def test_other_padding_is_handed_back_and_gradients_take_the_stock_path(caplog, vae):
    other = copy.deepcopy(vae.encoder)
    other.conv_in.pad_mode = "constant"
    with caplog.at_level(logging.INFO, "featcache"):
        assert fast_hunyuan.accelerate_encoder(other) is other and "conv_in" in caplog.text
    fast = accelerated(vae)
    with torch.enable_grad():
        posterior(fast, torch.randn(1, 3, 5, 32, 32)).sum().backward()
    assert fast.encoder.conv_in.conv.weight.grad.any()


@pytest.mark.exhaustive(but=["hunyuan"])
@pytest.mark.parametrize(("kind", "frames"), [("hunyuan", 129), ("hunyuan1.5", 121)])
def test_the_published_models_fit_20_gib_at_720p(tmp_path, kind, frames):
    compute = Compute(torch.device("meta"), torch.half, True, torch.half)
    vae = autoencoders.describe(stand_ins.vae_config(tmp_path, kind))
    four_frames = 4 * 720 * 1280 * 128 * 2
    assert 3 * four_frames < vae.peak_bytes((frames, 720, 1280), compute) < 20 * 2**30


def test_the_count_sees_tensors_while_they_live_and_views_once():
    def compute():
        kept = torch.empty(1000, device="meta")
        for _ in range(3):
            (kept[:500] * 2).view(2, -1).half()

    assert peak_bytes(compute) == 4000 + 2000 + 1000
