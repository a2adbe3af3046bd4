"""Which models and machines get the Triton paths. No kernel runs here: see test_fast_interpreted.py."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderDC
from diffusers.models.autoencoders.vae import Encoder

from common import fast_conv
from common.fast_attention import accelerate_maps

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


def test_imports_need_no_triton_and_only_the_image_encoder_needs_diffusers():
    code = (
        "import sys; sys.modules['triton'] = None; import common.fast_t5, common.fast_attention; "
        "assert 'diffusers' not in sys.modules; import common.fast_conv"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
