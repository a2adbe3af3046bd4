"""What the GPU's tests share. Those not marked `real_gpu` also run on the simulated device."""

import contextlib
import logging
import os
import sys
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from common.loop import compare
from common.loop.encode import Encoder
from tests.support import run

DEVICE = f"cuda:{max(torch.cuda.device_count() - 1, 0)}"  # the last, as the first would be right by default
DOWN, ATTN_DOWN = "DownEncoderBlock2D", "AttnDownEncoderBlock2D"


def text_dtype():
    return torch.bfloat16 if torch.cuda.get_device_capability(DEVICE) >= (8, 0) else torch.float16


def skip_without_kernels():
    if find_spec("triton") is None or not torch.cuda.is_available():
        pytest.skip("needs CUDA and Triton", allow_module_level=True)


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


def error(result, expected):
    assert result.shape == expected.shape
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "featcache" and r.levelno >= logging.WARNING]


def unsettled(model, device=DEVICE):
    """Fresh norms scale by 1 and shift by 0, which would hide a kernel that ignores them."""
    for weight in model.parameters():
        if weight.numel() == len(weight):
            weight.add_(0.3 * torch.randn_like(weight))
    return model.eval().to(device)


def pictures(*shape):
    return torch.randn(*shape, device=DEVICE)


def without_waiting(call):
    """Fail if the call makes the host wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        return call()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def without_simulation():
    """Work for the CPU alone is several times faster in this block."""
    simulation = sys.modules.get("tests.simulated_cuda.plugin")
    return simulation.tensors.paused() if simulation else contextlib.nullcontext()


def run_on_cpu(script, *arguments, **flags):
    with without_simulation():
        return run(script, *arguments, device="cpu", num_workers=0, **flags)


def run_on_last_gpu(script, *arguments, **flags):
    """Run a script as the last GPU's rank, and give what it printed.

    A batch of a shape that has come before has passed all self-checks, so it must not make the host wait.
    """
    shapes, start = [], Encoder.start

    def start_without_waiting(encoder, batch, **options):
        if sys._getframe(1).f_globals is vars(compare):  # This check comes before the work, and may wait.
            return start(encoder, batch, **options)
        shapes.append([tensor.shape for tensor in batch.tensors.values()])
        call = partial(start, encoder, batch, **options)
        return without_waiting(call) if shapes[-1] in shapes[:-1] else call()

    rank = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": DEVICE.removeprefix("cuda:")}
    full_summary = patch("common.loop.report._SHORT_RUN_SECONDS", 0)
    with patch.dict(os.environ, rank), patch.object(Encoder, "start", start_without_waiting), full_summary:
        output = run(script, *arguments, **flags)
    assert any(shapes.count(each) > 1 for each in shapes), "no batch was free of self-checks"
    assert f"Encoding on {DEVICE}" in output and "Peak device memory" in output, output
    assert "from here on" not in output, output
    return output


class Sabotaged:
    """Takes a kernel's place, and passes its arguments through `change`."""

    def __init__(self, monkeypatch, module, name, change):
        self.kernel, self.change, self.launches = getattr(module, name), change, 0
        monkeypatch.setattr(module, name, self)

    def __getitem__(self, grid):
        self.launches += 1
        return lambda *args, **options: self.kernel[grid](*self.change(args), **options)
