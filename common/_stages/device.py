"""Choosing a rank's device, and how much fits on it."""

import glob
import os

import torch

from .._memory import reuse_freed_memory
from .._messages import log
from .._ranks.environment import Ranks
from ..devices import Compute
from ..errors import UsageError

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_LARGE_GPU_BYTES = 24 << 30  # free memory from which a recipe's full batch is used


def choose(name: str | None, ranks: Ranks) -> torch.device:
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


def default_dtype(device: torch.device, gpu_dtype: str) -> str:
    """The recipe's type for a GPU, but fp16 where bf16 is only emulated, as on a T4."""
    if device.type == "cuda" and gpu_dtype == "bf16" and torch.cuda.get_device_capability(device) < (8, 0):
        return "fp16"
    return "fp32" if device.type == "cpu" else gpu_dtype


def warn_of_unusable_gpu() -> None:
    """For a run that has fallen back on the CPU."""
    if glob.glob("/dev/nvidia[0-9]*") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        log.warning(
            f"This machine has an NVIDIA GPU that torch cannot use, so the CPU computes. "
            f"torch {torch.__version__} {build}: install a build that suits the driver (see nvidia-smi), "
            "or pass --device cpu."
        )


def activate(device: torch.device, dtype: str, fast: bool, ranks: Ranks) -> Compute:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif device.type == "cpu":
        reuse_freed_memory(2**31 - 1)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), ranks.cores))
    return Compute(device, _DTYPES[dtype], fast, _DTYPES[dtype])


def capacity(compute: Compute) -> float:
    """The part of a large GPU's batch that suits this device, with the model already on it."""
    if compute.device.type != "cuda":
        return 1 / 8 if compute.device.type == "mps" else 1 / 32
    free, _total = torch.cuda.mem_get_info(compute.device)
    return min(1.0, free / _LARGE_GPU_BYTES * 2 / compute.dtype.itemsize)
