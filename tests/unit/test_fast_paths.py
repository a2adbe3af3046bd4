"""Which models and machines get the Triton paths. No kernel runs here: see tests/gpu."""

import logging
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderDC
from diffusers.models.autoencoders.vae import Encoder

from common import fast_conv
from common.kernels.attention_maps import accelerate_maps

DOWN = "DownEncoderBlock2D"


@pytest.fixture
def with_triton(monkeypatch, caplog):
    monkeypatch.setattr(fast_conv, "why_no_triton", lambda device: None)
    caplog.set_level(logging.INFO, "featcache")


def changed(path, **attributes):
    encoder = Encoder(down_block_types=(DOWN, DOWN), block_out_channels=(32, 32))
    for name, value in attributes.items():
        setattr(encoder.get_submodule(path), name, value)
    return encoder


def hooked():
    encoder = Encoder()
    encoder.conv_in.register_forward_hook(lambda module, inputs, output: 2 * output)
    return encoder


@pytest.mark.parametrize(
    "options",
    [
        {"out_channels": 16, "down_block_types": (DOWN,) * 4, "block_out_channels": (128, 256, 512, 512)},
        {
            "out_channels": 256,
            "down_block_types": (DOWN,) * 4 + ("AttnDownEncoderBlock2D",),
            "block_out_channels": (128, 128, 256, 256, 512),
            "double_z": False,
        },
    ],
    ids=["FLUX", "VQ-16"],
)
def test_published_architectures_are_covered(with_triton, caplog, options):
    with torch.device("meta"):
        encoder = Encoder(**options)
    fast = fast_conv.accelerate_encoder(encoder)
    assert fast is not encoder and fast_conv.accelerate_encoder(fast) is fast
    assert list(map(id, fast.parameters())) == list(map(id, encoder.parameters()))
    assert caplog.messages == ["Image encoder: fast path (channels-last, with Triton kernels)."]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: AutoencoderDC().encoder, "autoencoder_dc.Encoder"),
        (lambda: Encoder(act_fn="mish"), "Mish"),
        (lambda: Encoder(down_block_types=("DownBlock2D",)), "DownBlock2D"),
        (lambda: Encoder(block_out_channels=(128,), norm_num_groups=1), "GroupNorm"),
        (lambda: Encoder().double(), "not plain"),
        (lambda: changed("conv_in", padding_mode="circular"), "conv_in"),
        (lambda: changed("conv_in", stride=(2, 2)), "conv_in"),
        (lambda: changed("down_blocks.0.downsamplers.0", padding=1), "Downsample2D"),
        (lambda: changed("mid_block.resnets.1", output_scale_factor=2), "resnets.1"),
        (lambda: changed("mid_block.attentions.0", heads=2), "Attention"),
        (lambda: changed("mid_block.attentions.0", norm_q=torch.nn.GroupNorm(1, 32)), "Attention"),
        (hooked, "hook"),
    ],
)
def test_anything_else_is_handed_back_with_the_reason(with_triton, caplog, build, words):
    with torch.device("meta"):
        encoder = build()
    assert fast_conv.accelerate_encoder(encoder) is encoder
    [line] = caplog.messages
    assert "plain PyTorch" in line and words in line


@pytest.mark.parametrize(("missing", "words"), [("CUDA", "need a CUDA device"), ("Triton", "not installed")])
def test_machines_without_the_kernels_keep_plain_pytorch(monkeypatch, caplog, missing, words):
    encoder = Encoder()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("TRITON_INTERPRET", "0" if missing == "CUDA" else "1")
    if missing == "Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    with caplog.at_level(logging.INFO, "featcache"):
        assert fast_conv.accelerate_encoder(encoder) is encoder
        assert accelerate_maps(torch.matmul) is torch.matmul
    assert [words in line for line in caplog.messages] == [True, True]


@pytest.fixture
def taken(monkeypatch, with_triton):
    """Puts the stock pass in the place of both fast ones. Lists the passes that run, comparisons too."""
    passes, forward = [], Encoder.forward

    def named(name):
        return lambda encoder, images: passes.append(name) or forward(encoder, images)

    pytest.importorskip("triton")
    monkeypatch.setattr("common.kernels.self_check.compile_ahead", lambda fast: None)
    monkeypatch.setattr(fast_conv, "_encode_fused", named("fused"))
    monkeypatch.setattr(fast_conv, "_encode", named("unfused"))
    monkeypatch.setattr(Encoder, "forward", named("stock"))
    with torch.no_grad():
        yield passes


def two_levels(dtype=torch.float16, width=128):
    return fast_conv.accelerate_encoder(Encoder(3, 4, (DOWN, DOWN), (width, width), 1).to(dtype))


@pytest.mark.parametrize(
    ("dtype", "width", "size", "path"),
    [
        (torch.float16, 128, (2, 6), "fused"),
        (torch.float16, 128, (3, 6), "unfused"),
        (torch.float16, 128, (2, 5), "unfused"),
        (torch.float16, 96, (2, 6), "unfused"),
        (torch.bfloat16, 128, (2, 6), "unfused"),
        (torch.float32, 128, (2, 6), "unfused"),
    ],
)
def test_only_float16_with_even_sides_and_the_usual_widths_is_fused(taken, dtype, width, size, path):
    two_levels(dtype, width)(torch.ones(1, 3, *size, dtype=dtype))
    assert taken == [path, "stock"]


@pytest.mark.parametrize(("version", "how"), [("3.5.1", "channels-last"), ("3.6.0", "fused")])
def test_the_fused_path_needs_triton_3_6(monkeypatch, caplog, version, how):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", version)
    monkeypatch.setattr("common.kernels.why_no_triton", lambda device: None)
    accelerate = runpy.run_path(fast_conv.__file__, run_name="common.imported_again")["accelerate_encoder"]
    with caplog.at_level(logging.INFO, "featcache"):
        accelerate(Encoder(3, 4, (DOWN,), (128,), 1).half())
    assert f"fast path ({how}" in caplog.text


@pytest.mark.parametrize(
    ("capability", "hip", "fuses"),
    [((9, 0), None, True), ((8, 9), None, False), ((10, 0), None, False), ((9, 0), "6.2", False)],
)
def test_only_sm_90_is_fused(monkeypatch, capability, hip, fuses):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch, "version", SimpleNamespace(hip=hip))
    assert fast_conv._runs_fused(torch.device("cuda")) == fuses


def test_each_path_and_kind_of_size_is_compared_before_it_is_trusted(taken):
    encoder = two_levels()
    for width in (2, 6, 4, 3, 5):
        encoder(torch.ones(1, 3, 2, width).half())
    assert taken == ["fused", "stock", "fused", "fused", "stock", "unfused", "stock", "unfused"]


def test_a_call_that_needs_gradients_takes_the_stock_path(taken):
    encoder = two_levels(torch.float32, 32)
    with torch.enable_grad():
        encoder(torch.ones(1, 3, 4, 4)).sum().backward()
    assert taken == ["stock"] and encoder.conv_in.weight.grad.any()


def test_autocast_is_compared_before_it_is_trusted(taken):
    encoder, images = two_levels(torch.float32, 32), torch.ones(1, 3, 4, 4)
    encoder(images)
    with torch.autocast("cpu", torch.bfloat16):
        encoder(images)
    assert taken == ["unfused", "stock"] * 2


def test_imports_need_no_triton_and_only_the_image_encoder_needs_diffusers():
    code = (
        "import sys; sys.modules['triton'] = None; "
        "import common.fast_t5, common.kernels.attention_maps, common.fast_causal, common.fast_hunyuan; "
        "assert 'diffusers' not in sys.modules; import common.fast_conv"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
