"""Choosing a rank's device, and how much fits on it."""

import os
from dataclasses import dataclass

import psutil
import torch

from ._messages import log
from ._ranks.environment import Ranks
from .errors import UsageError

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_LARGE_GPU_BYTES = 24 << 30  # free memory from which a recipe's full batch is used


@dataclass(frozen=True)
class Compute:
    """Where and how to run a model."""

    device: torch.device
    dtype: torch.dtype
    fast: bool
    run_dtype: torch.dtype  # differs from `dtype` while a batch that overflowed is redone in float32

    @property
    def memory(self) -> int:
        """The device's, in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total

    def accelerate(self, encoder: torch.nn.Module) -> torch.nn.Module:
        """An autoencoder's convolutional encoder on the fastest path that suits it, unless --no-fast."""
        if self.fast:
            from .fast_conv import accelerate_encoder  # brings diffusers, which not every script needs

            return accelerate_encoder(encoder)
        log.info("Encoder: the stock forward pass, as --no-fast asks.")
        return encoder

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def pixels(self, images: torch.Tensor) -> torch.Tensor:
        """uint8 (B, H, W, 3), anywhere, to (B, 3, H, W) in [-1, 1], on the device and in its type."""
        return (self.upload(images).permute(0, 3, 1, 2).float() / 127.5 - 1).to(self.dtype).contiguous()


def _choose(name: str | None, ranks: Ranks) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name is None and os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        name = "cpu"
    try:
        device = torch.device(name or next(kind for kind, there in available.items() if there))
    except RuntimeError:
        raise UsageError(f"--device {name} is not a device. Use cuda, cuda:N, mps or cpu.") from None
    if not available.get(device.type) or (
        device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    ):
        usable = " or ".join(kind for kind, there in available.items() if there)
        raise UsageError(f"--device {name}: PyTorch finds no such device here. Use {usable}.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", ranks.local_rank % torch.cuda.device_count())
    return device


def _activate(device: torch.device, dtype: str, fast: bool, ranks: Ranks) -> Compute:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), ranks.cores))
    return Compute(device, _DTYPES[dtype], fast, _DTYPES[dtype])


def _capacity(compute: Compute) -> float:
    """The part of a large GPU's batch that suits this device, with the model already on it."""
    if compute.device.type != "cuda":
        return 1 / 8 if compute.device.type == "mps" else 1 / 32
    free, _total = torch.cuda.mem_get_info(compute.device)
    return min(1.0, free / _LARGE_GPU_BYTES * 2 / compute.dtype.itemsize)


def _is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(
        sign in str(error) for sign in signs
    )
