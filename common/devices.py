"""The device and number type that a recipe's model runs with, and settings for its kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ._messages import log

_Model = TypeVar("_Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class Compute:
    """Where and how to run a model."""

    device: torch.device
    dtype: torch.dtype
    fast: bool
    run_dtype: torch.dtype  # differs from `dtype` while a batch that overflowed is redone in float32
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
        from . import fast_causal, fast_conv, fast_hunyuan  # Late, as they import diffusers and Triton.

        if fast_causal.is_causal(encoder):
            return fast_causal.accelerate_encoder(encoder)
        if fast_hunyuan.is_hunyuan(encoder):
            return fast_hunyuan.accelerate_encoder(encoder)
        return fast_conv.accelerate_encoder(encoder, fused=self.fused)

    def accelerate_vae(self, vae: _Model) -> _Model:
        """Apply `accelerate` to the encoder of any diffusers autoencoder. Call the result as before."""
        encoder = getattr(vae, "encoder", None)
        if isinstance(encoder, torch.nn.Module):
            vae.encoder = self.accelerate(encoder)
        return vae

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def pixels(self, images: torch.Tensor) -> torch.Tensor:
        """Convert uint8 (B, H, W, 3) to (B, 3, H, W) in [-1, 1], on `device` and in `dtype`."""
        return (self.upload(images).permute(0, 3, 1, 2).float() / 127.5 - 1).to(self.dtype).contiguous()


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
