"""Compiles every kernel for real GPUs, since the interpreter accepts code that the compiler rejects.

The launchers run on meta tensors, with a driver that only names a target. So Triton compiles just the
signatures that a GPU would get, down to machine code, and launches nothing.
"""

import os
from types import SimpleNamespace

import pytest
import torch

if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter replaces the compiler", allow_module_level=True)
pytest.importorskip("triton")

from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.vae import Encoder
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from common import fast_causal, fast_conv
from common.kernels import attention, attention_maps, compile_ahead, fused_conv, layers

KIB = 1024


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Aim launches at an architecture. Gives a dictionary that fills with the compiled kernels, by hash."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    run, compiled = jit.JITFunction.run, {}

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        if not warmup:
            compiled[kernel.hash] = kernel

    def aim(architecture):
        driver = SimpleNamespace(
            get_current_device=lambda: tmp_path,  # so that no other test has compiled for it
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(jit.JITFunction, "run", compile_only)
        return compiled

    with torch.no_grad():
        yield aim


def names(compiled):
    return {kernel.name for kernel in compiled.values()}


def kernels_of(*modules):
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def assert_fit(compiled, architecture, shared_memory):
    for kernel in compiled.values():
        assert kernel.asm["cubin"] and f".target sm_{architecture}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= shared_memory


def blank(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.exhaustive(but=["90"])
@pytest.mark.parametrize(
    ("architecture", "dtype", "channels", "head"),
    [(90, torch.float16, 128, 64), (80, torch.bfloat16, 96, 40), (80, torch.float32, 128, 64)],
)
def test_every_kernel_compiles_and_a_new_image_size_needs_no_more(
    compile_for, architecture, dtype, channels, head
):
    compiled = compile_for(architecture)
    with torch.device("meta"):
        encoder = Encoder(block_out_channels=(channels,), layers_per_block=1).to(dtype)
    query = blank(2, 4096 if head == 64 else 2401, head, dtype=dtype)
    attention_maps._product_of_maps(query, query, 0.125, 0.1)
    fast_conv._encode(encoder, blank(2, 3, 64, 64, dtype=dtype))
    at_first = len(compiled)
    fast_conv._encode(encoder, blank(1, 3, 2, 24, dtype=dtype))

    assert len(compiled) == at_first
    assert names(compiled) == kernels_of(layers, attention) - {"_rms_kernel"}
    assert_fit(compiled, architecture, 64 * KIB)  # what the smallest supported GPUs have


def test_the_causal_kernel_compiles_once_for_stills_and_clips(compile_for):
    compiled, counts = compile_for(90), []
    with torch.device("meta"):
        encoder = AutoencoderKLWan(dim_mult=[1], num_res_blocks=1).encoder.bfloat16()
    for shape in ((2, 3, 1, 64, 64), (2, 3, 4, 2, 24)):
        fast_causal._Pass(None, 0, triton=True).encode(encoder, blank(*shape, dtype=torch.bfloat16))
        counts.append(len(compiled))
    assert counts[0] == counts[1]
    assert names(compiled) == {"_rms_kernel", "_softmax_kernel"}
    assert_fit(compiled, 90, 64 * KIB)


def test_the_fused_path_compiles_ahead_and_once_for_all_sizes(compile_for, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    compiled = compile_for(90)
    with torch.device("meta"):
        encoder = Encoder(3, 4, ("DownEncoderBlock2D",) * 4, (128, 256, 512, 512)).half()

    compile_ahead(lambda: fast_conv._encode_fused(encoder, blank(2, 3, 512, 512)))
    assert not compiled and len(list(tmp_path.rglob("*.cubin"))) == 13

    for shape in ((2, 3, 512, 512), (1, 3, 832, 1216), (3, 3, 200, 384)):
        fast_conv._encode_fused(encoder, blank(*shape))
    assembler = capsys.readouterr().out
    assert "_winograd_kernel" in assembler and "instructions are serialized" not in assembler
    assert len(compiled) == 13
    assert names(compiled) == kernels_of(layers, fused_conv) - {"_rms_kernel"}
    assert_fit(compiled, 90, 227 * KIB)
    for kernel in compiled.values():
        if kernel.name in ("_direct_kernel", "_winograd_kernel"):
            assert "wgmma" in kernel.asm["ptx"] and "cp.async.bulk.tensor" in kernel.asm["ptx"]
        if kernel.name == "_direct_kernel":
            assert kernel.metadata.shared <= 113 * KIB  # Two programs share a multiprocessor.


def test_a_fault_while_compiling_ahead_leaves_later_launches_alone(compile_for):
    compiled = compile_for(80)
    compile_ahead(lambda: 1 / 0)
    layers.softmax(blank(2, 16), 1.0, torch.float16)
    assert names(compiled) == {"_softmax_kernel"}
