"""The device and number type that a model runs with, the memory that it needs, and the GPU's faults."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .errors import UsageError
from .messages import log

# These versions of cuDNN give wrong results for large 3D convolutions in 16 bits (pytorch/pytorch#163539).
_WRONG_CUDNN = range(90800, 91500)
_WRONG_FROM_BYTES = 1 << 30  # The fault is known at 3.4 GiB. The smallest size that fails is not known.


@dataclass(frozen=True)
class Compute:
    """Where and how to run a model."""

    device: torch.device
    dtype: torch.dtype
    fast: bool
    run_dtype: torch.dtype  # It differs from `dtype` while a batch that overflowed is redone in float32.
    fused: bool = True  # whether a fast path may use the fused convolutions

    @property
    def memory(self) -> int:
        """The device's total memory, in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total

    def accelerate(self, encoder: torch.nn.Module) -> torch.nn.Module:
        """Put an autoencoder's encoder on the fastest path that supports it, unless --no-fast was given."""
        if not self.fast:
            log.info("Encoder: the stock forward pass, as --no-fast asks.")
            return encoder
        name = type(encoder).__name__
        if name.startswith(("Wan", "QwenImage")):
            from . import fast_causal

            return fast_causal.accelerate_encoder(encoder)
        if name.startswith("HunyuanVideo"):
            from . import fast_hunyuan

            return fast_hunyuan.accelerate_encoder(encoder)
        from . import fast_conv

        return fast_conv.accelerate_encoder(encoder, fused=self.fused)

    def accelerate_vae(self, vae: Any) -> Any:
        """Apply `accelerate` to the encoder of any diffusers autoencoder. Call the result as before."""
        if isinstance(getattr(vae, "encoder", None), torch.nn.Module):
            vae.encoder = self.accelerate(vae.encoder)
        return vae

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def pixels(self, images: torch.Tensor) -> torch.Tensor:
        """Convert uint8 (B, H, W, 3) to (B, 3, H, W) in [-1, 1], on `device` and in `dtype`.

        Clips, which are (B, T, H, W, 3), become (B, 3, T, H, W).
        """
        return (self.upload(images).movedim(-1, 1).float() / 127.5 - 1).to(self.dtype).contiguous()


def upload_together(tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Upload the tensors as int64 in one copy, which on CUDA does not wait for the device."""
    flat = torch.cat([tensor.flatten().long() for tensor in tensors])
    flat = flat.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else flat.to(device)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def attention_for_any_shape() -> AbstractContextManager[object]:
    """Turn off cuDNN's attention. It makes a plan for each new shape, and most text batches have one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def matmul_precision(precision: Literal["highest", "high"]) -> Iterator[None]:
    """Use true float32 or TF32 for the matrix products in a `with` block, whatever the global setting."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def peak_bytes(call: Callable[[], object]) -> int:
    """Count the most memory that this call's new tensors hold at once. They should be on the meta device.

    A real device needs more, for the work space of its kernels.
    """
    with torch.no_grad(), _CountingTensors() as counter:
        call()
    return counter.peak


class _CountingTensors(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and (storage := result.untyped_storage()) not in self._sizes:
            self._sizes[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def refusing_wrong_cudnn(pixels: torch.Tensor) -> AbstractContextManager[object]:
    """If this cuDNN has the fault, split a large batch in a `with` block, and refuse a large item."""
    is_suspect = pixels.is_cuda and torch.backends.cudnn.version() in _WRONG_CUDNN
    return _RefusingLargeConv3d() if is_suspect else nullcontext()


class _RefusingLargeConv3d(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv3d or args[0].itemsize != 2 or args[1].shape[2:].numel() == 1:
            return func(*args, **kwargs or {})
        x, weight, *rest = args
        item_bytes = max(x[0].nbytes, x[0].nbytes * weight.shape[0] // weight.shape[1])  # input or output
        if item_bytes > _WRONG_FROM_BYTES:
            minor, cuda = torch.backends.cudnn.version() % 10000 // 100, str(torch.version.cuda).split(".")[0]
            raise UsageError(
                f"cuDNN 9.{minor} can give wrong results for 3D convolutions as large as these, in 16 bits. "
                f"Install torch 2.10 or later, or run `pip install 'nvidia-cudnn-cu{cuda}>=9.15'`."
            )
        parts = [
            func(some, weight, *rest, **kwargs or {}) for some in x.split(_WRONG_FROM_BYTES // item_bytes)
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]
