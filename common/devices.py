"""What a recipe is told of its device."""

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

    @property
    def memory(self) -> int:
        """The device's, in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total

    def accelerate(self, encoder: torch.nn.Module) -> torch.nn.Module:
        """An autoencoder's encoder on the fastest path that suits it, unless --no-fast."""
        if not self.fast:
            log.info("Encoder: the stock forward pass, as --no-fast asks.")
            return encoder
        from . import fast_causal, fast_conv  # They bring diffusers, which not every script needs.

        if fast_causal.is_causal(encoder):
            return fast_causal.accelerate_encoder(encoder)
        return fast_conv.accelerate_encoder(encoder)

    def accelerate_vae(self, vae: _Model) -> _Model:
        """Any diffusers autoencoder, with its encoder replaced by `accelerate`'s. Call it as before."""
        encoder = getattr(vae, "encoder", None)
        if isinstance(encoder, torch.nn.Module):
            vae.encoder = self.accelerate(encoder)
        return vae

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def pixels(self, images: torch.Tensor) -> torch.Tensor:
        """uint8 (B, H, W, 3), anywhere, to (B, 3, H, W) in [-1, 1], on the device and in its type."""
        return (self.upload(images).permute(0, 3, 1, 2).float() / 127.5 - 1).to(self.dtype).contiguous()


def attention_for_any_shape() -> AbstractContextManager[object]:
    """Turns off cuDNN's attention, which plans each new shape. Most batches of captions have a new one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def matmul_precision(precision: Literal["highest", "high"]) -> Iterator[None]:
    """True float32 or TF32 for a block's matrix products, whatever the process has chosen."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
