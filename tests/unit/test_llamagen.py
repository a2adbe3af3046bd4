import argparse
import os

import pytest
import torch
import torch.nn.functional as F

from common import models
from common.errors import UsageError
from common.models import llamagen
from examples import stand_ins

CODEBOOK = "quantize.embedding.weight"


class Reference:
    """LlamaGen's network as plain functions of the checkpoint's own names."""

    def __init__(self, weights):
        self.weights = weights

    def has(self, name):
        return any(key.startswith(f"{name}.") for key in self.weights)

    def conv(self, name, x, stride=1):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.conv2d(x, weight, bias, stride, padding=weight.shape[-1] // 2 if stride == 1 else 0)

    def norm(self, name, x):
        return F.group_norm(x, 32, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], eps=1e-6)

    def residual(self, name, x):
        change = x
        for i in (1, 2):
            change = self.conv(f"{name}.conv{i}", F.silu(self.norm(f"{name}.norm{i}", change)))
        return change + (x if x.shape == change.shape else self.conv(f"{name}.nin_shortcut", x))

    def attend(self, name, x):
        q, k, v = (self.conv(f"{name}.{part}", self.norm(f"{name}.norm", x)).flatten(2) for part in "qkv")
        shares = (q.mT @ k / x.shape[1] ** 0.5).softmax(-1)
        return x + self.conv(f"{name}.proj_out", (v @ shares.mT).reshape(x.shape))

    def middle(self, side, x):
        return self.residual(f"{side}.mid.2", self.attend(f"{side}.mid.1", self.residual(f"{side}.mid.0", x)))

    def levels(self, side, x):
        for level in filter(self.has, (f"{side}.conv_blocks.{i}" for i in range(5))):
            for i in range(2 if side == "encoder" else 3):
                x = self.residual(f"{level}.res.{i}", x)
                if self.has(f"{level}.attn"):
                    x = self.attend(f"{level}.attn.{i}", x)
            if self.has(f"{level}.downsample"):
                x = self.conv(f"{level}.downsample.conv", F.pad(x, (0, 1, 0, 1)), stride=2)
            if self.has(f"{level}.upsample"):
                x = self.conv(f"{level}.upsample.conv", F.interpolate(x, scale_factor=2.0))
        return x

    def head(self, side, x):
        return self.conv(f"{side}.conv_out", F.silu(self.norm(f"{side}.norm_out", x)))

    def encode(self, pixels):
        x = self.middle("encoder", self.levels("encoder", self.conv("encoder.conv_in", pixels)))
        return self.conv("quant_conv", self.head("encoder", x))

    def decode(self, vectors):
        x = self.conv("decoder.conv_in", self.conv("post_quant_conv", vectors))
        return self.head("decoder", self.levels("decoder", self.middle("decoder", x)))


@pytest.fixture(scope="module", params=["VQ-16", "VQ-8"])
def checkpoint(request, tmp_path_factory):
    path = stand_ins.llamagen(tmp_path_factory.mktemp("llamagen") / "vq.pt", request.param)
    yield request.param, path, torch.load(path, weights_only=True, mmap=True)["model"]
    path.unlink()


def load(path, dtype=torch.float32, **flags):
    return llamagen.load_tokenizer(models.locate_file(path), device="cpu", dtype=dtype, **flags)


def shapes_only(weights):
    """The same names and shapes in a file of a few kilobytes."""
    return {name: torch.zeros(()).expand(tensor.shape) for name, tensor in weights.items()}


@pytest.mark.exhaustive(but=["VQ-16"])
def test_encoder_and_decoder_equal_the_reference(checkpoint):
    vq_model, path, weights = checkpoint
    model, reference = load(path, vq_model=vq_model), Reference(weights)
    pixels = torch.rand(1, 3, 32, 48, generator=torch.Generator().manual_seed(0)) * 2 - 1
    vectors = model.quant_conv(model.encoder(pixels))
    torch.testing.assert_close(vectors, reference.encode(pixels), rtol=0, atol=1e-4)
    vectors = F.normalize(vectors, dim=1)
    decoded = model.decode(vectors, force_not_quantize=True).sample
    torch.testing.assert_close(decoded, reference.decode(vectors), rtol=0, atol=1e-4)
    assert not model.training
    assert not any(weight.requires_grad for weight in model.parameters())


def test_the_codebook_stays_exact_in_half_precision(checkpoint):
    vq_model, path, weights = checkpoint
    model = load(path, torch.float16, vq_model=vq_model)
    torch.testing.assert_close(model.quantize.embedding.weight.data, weights[CODEBOOK], rtol=0, atol=0)
    assert {weight.dtype for name, weight in model.named_parameters() if name != CODEBOOK} == {torch.float16}


def test_another_shape_names_the_flags_that_fit(checkpoint, tmp_path):
    vq_model, path, weights = checkpoint
    with pytest.raises(UsageError, match=rf"Give --vq-model {vq_model}\.$"):
        load(path, vq_model={"VQ-16": "VQ-8", "VQ-8": "VQ-16"}[vq_model])
    with pytest.raises(UsageError, match=r"Give --codebook-size 16384 --codebook-embed-dim 8\.$"):
        load(path, vq_model=vq_model, codebook_size=4096, codebook_embed_dim=32)
    with pytest.raises(UsageError, match="Give --vq-model VQ-16 or VQ-8"):
        load(path, vq_model="VQ-4")

    training = {
        "model": shapes_only(weights) | {CODEBOOK: torch.ones(64, 8)},
        "args": argparse.Namespace(lr=0.1),
    }
    torch.save(training, tmp_path / "training.pt")
    model = load(tmp_path / "training.pt", vq_model=vq_model, codebook_size=64)
    assert torch.equal(model.quantize.embedding.weight, torch.ones(64, 8))


def test_other_checkpoints_are_refused(checkpoint, tmp_path):
    vq_model, _, weights = checkpoint
    whole, path = shapes_only(weights), tmp_path / "other.pt"
    for content, message in [
        ({"model": {"tok_embeddings.weight": torch.zeros(2, 2)}}, "not a LlamaGen tokenizer.*--vq-ckpt"),
        ([1, 2], "not a LlamaGen tokenizer"),
        ({"model": dict(list(whole.items())[1:])}, "lack encoder.conv_in.weight"),
        ({"model": whole | {"quant_conv.bias": torch.zeros(3)}}, "another shape for quant_conv.bias"),
        ({"model": whole | {"extra": torch.zeros(3)}}, "also hold extra"),
        ({"model": whole, "path": tmp_path}, "could run code"),
    ]:
        torch.save(content, path)
        with pytest.raises(UsageError, match=message):
            load(path, vq_model=vq_model)
    os.truncate(path, 5000)
    with pytest.raises(UsageError, match="truncated"):
        load(path, vq_model=vq_model)
