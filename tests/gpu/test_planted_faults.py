"""Faults that a GPU could have, planted in whole runs. Each is noticed, and leaves no wrong output."""

import pytest
import torch

from benchmarks import _inputs
from tests.gpu.harness import DEVICE, error, exact_float32, skip_without_kernels, unsettled, warnings  # noqa: F401
from tests.support import PHOTOS, put, run, visible_files

skip_without_kernels()

from diffusers.models.autoencoders.vae import Encoder  # noqa: E402

from common import (  # noqa: E402
    fast_causal,
    fast_conv,
    fast_hunyuan,
)
from common.kernels import self_check  # noqa: E402
from tests.gpu.test_scripts import shard_arrays  # noqa: E402
from tests.simulated_cuda import driver  # noqa: E402

# The interpreter's time grows with the numbers of layers and of groups, and no fault here depends on them.
SHALLOW = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 2,
}


@pytest.fixture
def latents(tmp_path, models):
    def latents(output, *arguments, kind="sd", **flags):
        if kind == "sd":
            vae = flags.pop("vae", None) or models.make(
                "vae", "shallow", block_out_channels=[16, 32], **SHALLOW
            )
        else:
            vae = models.make("vae", f"tiny-{kind}", kind)
        flags = {"data_path": PHOTOS, "image_size": 16, "device": DEVICE, "num_workers": 0} | flags
        return run("extract_vae_latents", *arguments, vae=vae, output=tmp_path / output, **flags)

    return latents


@pytest.fixture
def clips(tmp_path):
    pytest.importorskip("av")
    data = put(tmp_path / "clips/0.mp4", _inputs.clip(0, (9, 32, 32))).parent
    return {"layout": "webdataset", "data_path": data, "frames": 9}


def test_zeros_in_wans_cache(tmp_path, monkeypatch, latents, clips):
    write = fast_causal._Pass.write_cache
    monkeypatch.setattr(fast_causal._Pass, "write_cache", lambda state, frames: write(state, 0 * frames))
    assert "Causal encoder: the fast path differs" in latents("gpu", kind="wan", **clips)
    latents("cpu", kind="wan", **clips, device="cpu")
    assert error(*(torch.tensor(shard_arrays(tmp_path / side)) for side in ("gpu", "cpu"))) < 2e-2


def test_one_lost_tile_of_one_convolution(monkeypatch, caplog):
    """The stock pass has the fast one's place, as Triton's interpreter would take minutes at this size."""
    encoder = unsettled(
        Encoder(3, 4, ("DownEncoderBlock2D",) * 2, (8, 8), 1, 2, mid_block_add_attention=False)
    )
    encoder, images = encoder.half(), torch.randn(1, 3, 768, 768, device=DEVICE).half()
    expected, kept = encoder(images), torch.ones(768, 768, device=DEVICE).half()
    kept[96:104, 160:176] = 0

    def losing_a_tile(model, pixels):
        with model.down_blocks[0].resnets[0].conv1.register_forward_hook(lambda _, __, out: out * kept):
            return Encoder.forward(model, pixels)

    wrong = losing_a_tile(encoder, images)
    assert error(wrong, expected) < 1e-2 < 0.05 < error(wrong[..., 50, 84], expected[..., 50, 84])
    monkeypatch.setattr(fast_conv, "_encode", losing_a_tile)
    assert error(fast_conv.accelerate_encoder(encoder)(images), expected) < 2e-3
    assert "at the worst position" in warnings(caplog)[0]


@pytest.mark.parametrize("layout", ["ddt", "webdataset"])
def test_a_fault_that_starts_later_stops_the_run_and_cancels_its_outputs(
    tmp_path, monkeypatch, latents, layout
):
    calls = []

    def failing_later(model, pixels):
        calls.append(1)
        return Encoder.forward(model, pixels) * (1 if len(calls) < 5 else 0.5)

    monkeypatch.setattr(fast_conv, "_encode", failing_later)
    monkeypatch.setattr(self_check, "_COMPARE_EVERY", 8)
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 2)
    for number in range(16):
        put(tmp_path / f"photos/{number:02d}.jpg", _inputs.photo(number))
    flags = {"data_path": tmp_path / "photos", "batch_size": 1, "layout": layout}
    output = latents("out", status=1, **flags)
    assert "earlier outputs may be wrong too" in output and "--overwrite and --no-fast" in output
    files = visible_files(tmp_path / "out")
    assert any(name.endswith(".stale") for name in files)
    assert not [name for name in files if name.endswith((".pt", ".tar"))]
    latents("out", "--check", status=1, **flags)
    assert " 0 skipped" in latents("out", "--no-fast", **flags)
    latents("out", "--check", **flags)


def test_a_later_fault_stops_the_run_also_where_the_stock_pass_does_not_fit(
    tmp_path, monkeypatch, latents, clips
):
    from diffusers.models.autoencoders.autoencoder_kl_hunyuanvideo15 import HunyuanVideo15Encoder3D as Stock

    calls, encode, forward = [], fast_hunyuan._encode, Stock.forward

    def racing(model, pixels):
        calls.append(1)
        return encode(model, pixels) / max(1, len(calls) - 2)

    def small_only(model, pixels):
        if pixels.shape[2] > 9:
            raise torch.OutOfMemoryError
        return forward(model, pixels)

    for number in range(4):
        put(tmp_path / f"clips/{number}.mp4", _inputs.clip(number, (13, 32, 32)))
    monkeypatch.setattr(fast_hunyuan, "_encode", racing)
    monkeypatch.setattr(fast_hunyuan, "_MOST_COMPARED", 0)
    monkeypatch.setattr(Stock, "forward", small_only)
    monkeypatch.setattr(self_check, "_COMPARE_EVERY", 3)
    output = latents("out", kind="hunyuan1.5", **clips | {"frames": 13}, batch_size=1, status=1)
    assert "earlier outputs may be wrong too" in output and not list(tmp_path.glob("out/*.tar"))


def test_a_suspect_cudnn_gets_a_large_batch_of_stills_in_parts(tmp_path, monkeypatch, latents):
    from torch.overrides import TorchFunctionMode

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            sizes.extend([args[0].nbytes] if func is torch.conv3d and args[1].shape[2] > 1 else [])
            return func(*args, **kwargs or {})

    sizes = []
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    monkeypatch.setattr("common.devices._WRONG_FROM_BYTES", 20_000)  # An image takes 15,552.
    with Watching():
        latents("gpu", "--no-fast", kind="qwen", batch_size=4)
    assert 10_000 < max(sizes) <= 20_000
    latents("cpu", kind="qwen", device="cpu")
    means = (torch.load(tmp_path / side / "things/rocket.jpg.pt")["mean"] for side in ("gpu", "cpu"))
    assert error(*means) < 2e-2


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("crashing_call", "words"),
    [(1, "the fused path crashed the GPU"), (3, "The GPU crashed")],
    ids=["first", "later"],
)
def test_an_illegal_access_names_the_flag_that_avoids_it(monkeypatch, models, latents, crashing_call, words):
    calls = []

    def crashing(model, pixels):
        calls.append(1)
        result = Encoder.forward(model, pixels)
        driver.machine.has_crashed = len(calls) == crashing_call
        return result

    monkeypatch.setattr(self_check, "compile_ahead", lambda fast: None)
    monkeypatch.setattr(fast_conv, "_encode_fused", crashing)
    monkeypatch.setattr(fast_conv, "_encode", Encoder.forward)
    flags = {"vae": models.make("vae", "wide", block_out_channels=[128] * 2, **SHALLOW), "batch_size": 1}
    output = latents("out", status=1, **flags)
    assert words in output and "illegal memory access" in output and "Run again with --no-fused" in output
    driver.machine.has_crashed = False
    output = latents("out", "--no-fused", **flags)
    assert len(calls) == crashing_call and "fast path (channels-last" in output
    latents("out", "--check", **flags)


@pytest.mark.exhaustive(but=["90800", "91500"])
@pytest.mark.parametrize(
    ("cudnn", "dtype", "large", "is_refused"),
    [
        (90800, "fp16", True, True),
        (91002, "bf16", True, True),
        (91002, "bf16", False, False),
        (91002, "fp32", True, False),
        (90701, "bf16", True, False),
        (91500, "bf16", True, False),
    ],
)
def test_a_cudnn_that_is_reported_wrong(
    tmp_path, monkeypatch, latents, clips, cudnn, dtype, large, is_refused
):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    if large:
        monkeypatch.setattr("common.devices._WRONG_FROM_BYTES", 10_000)
    output = latents("out", kind="hunyuan", dtype=dtype, status=2 * is_refused, **clips)
    assert ("can give wrong results" in output and ">=9.15" in output) == is_refused
    assert bool(list(tmp_path.glob("out/*.tar"))) != is_refused and "from here on" not in output
    if is_refused:
        assert f"cuDNN 9.{cudnn // 100 % 100} " in latents("out", "--no-fast", kind="wan", status=2, **clips)
        latents("images", dtype=dtype)
        assert torch.load(tmp_path / "images/things/rocket.jpg.pt")["mean"].isfinite().all()
