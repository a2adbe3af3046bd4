"""A rank's device, and the recipe's model on it."""

import glob
import os

import torch

from ..devices import Compute
from ..distributed import Ranks
from ..errors import UsageError
from ..messages import log
from ..options import Options
from ..recipe import Recipe
from ..workers import reuse_freed_memory
from .encode import Encoder
from .prepare import default_workers

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Model:
    """The weights are loaded at the first call of `encoder`, unless `loaded` holds them in that type."""

    def __init__(self, recipe: Recipe, options: Options, ranks: Ranks, loaded: dict[str, Encoder]) -> None:
        self._recipe, self._options, self._cores = recipe, options, ranks.cores
        self.device = _choose_device(options.device, ranks.local_rank)
        self._loaded = loaded

    def default_dtype(self) -> str:
        """The recipe's type for a GPU, but fp16 where bf16 is only emulated, as on a T4."""
        kind, dtype = self.device.type, self._recipe.gpu_dtype
        if kind == "cuda" and dtype == "bf16" and torch.cuda.get_device_capability(self.device) < (8, 0):
            return "fp16"
        return "fp32" if kind == "cpu" else dtype

    def decode_workers(self) -> int:
        if self._options.num_workers is not None:
            return self._options.num_workers
        if self.device.type == "cpu":  # the model needs the cores
            return default_workers(max(1, self._cores // 8), self._recipe.sample_bytes)
        idle = self._cores if self._cores <= 4 else min(self._cores - 1, 32)  # one core drives the GPU
        return default_workers(idle, self._recipe.sample_bytes)

    def compute(self, dtype: str) -> Compute:
        """Make the device this process's own."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        elif self.device.type == "cpu":
            reuse_freed_memory(2**31 - 1)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), self._cores))
        fast, fused = not self._options.no_fast, not self._options.no_fused
        return Compute(self.device, _DTYPES[dtype], fast, _DTYPES[dtype], fused)

    def encoder(self, dtype: str) -> Encoder:
        if dtype not in self._loaded:
            self._loaded.clear()
            self._loaded[dtype] = Encoder(self._recipe, self.compute(dtype), self._options.batch_size)
        return self._loaded[dtype]

    def warn_if_slow(self, dtype: str) -> None:
        """Of a GPU that is not used, and of float32 where it is not needed."""
        has_gpu = glob.glob("/dev/nvidia[0-9]*") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        if has_gpu and self.device.type == "cpu" and self._options.device is None:
            build = (
                f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
            )
            log.warning(
                f"This machine has an NVIDIA GPU that torch cannot use, so the CPU computes. "
                f"torch {torch.__version__} {build}: install a build that suits the driver (see nvidia-smi), "
                "or pass --device cpu."
            )
        if self._options.dtype is None and dtype == "fp32" != self.default_dtype():
            log.warning(
                f"This cache was begun in fp32, as on a CPU, so it goes on in fp32. "
                f"{self.default_dtype()} is faster here, and may be smaller: pass --overwrite for it."
            )


def _choose_device(name: str | None, local_rank: int) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind, there in available.items() if there]
    if name is None and os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        name = "cpu"
    try:
        device = torch.device(name or usable[0])
    except RuntimeError:
        raise UsageError(f"--device {name} is not a device. Use cuda, cuda:N, mps or cpu.") from None
    if device.type not in usable or (
        device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    ):
        raise UsageError(f"--device {name}: PyTorch finds no such device here. Use {' or '.join(usable)}.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return device
