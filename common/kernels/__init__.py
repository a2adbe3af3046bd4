"""What the fast paths share: deciding whether one may run, wrapping an encoder, and launching kernels.

Triton is optional, so the modules that need it load on first use, as in `kernels.layers.measure`.
"""

import gc
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import submodule
from ..messages import log

if TYPE_CHECKING:
    from . import attention_maps, fused_conv, layers  # noqa: F401

__getattr__ = partial(submodule, __name__)

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_compiling = ContextVar("compiling", default=False)


class FastEncoder(nn.Module):
    """Holds an encoder's layers under their own names, so that its `state_dict` does not change."""

    def __init__(self, encoder: nn.Module) -> None:
        self.__dict__.update(vars(encoder))
        self.stock_forward: Callable[..., Tensor] = type(encoder).forward
        self._device_type = next(encoder.parameters()).device.type

    def needs_stock(self, x: Tensor) -> bool:
        """Whether a call must take the stock path: it needs gradients, is empty, or the model was moved."""
        needs_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters()))
        return needs_gradients or x.device.type != self._device_type or not x.numel()

    def number_types(self, x: Tensor) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
        """The types of a call's input, weights and products. Each combination runs other kernels."""
        weights, device = next(self.parameters()).dtype, x.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return x.dtype, weights, torch.get_autocast_dtype(device) if autocast else weights


def log_path(name: str, reason: str | None, how: str) -> None:
    """Log which path is used: the stock one if there is a `reason`, and otherwise the fast one."""
    log.info("%s: %s.", name, f"plain PyTorch ({reason})" if reason else f"fast path ({how})")


def why_no_triton(device: torch.device) -> str | None:
    """Say why Triton's kernels cannot run on this device, or return None if they can."""
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return "the Triton kernels need a CUDA device"
    try:
        import triton  # noqa: F401
    except ImportError:
        return "Triton is not installed"
    return None


def why_not_covered(model: nn.Module, is_covered: Callable[[str, Any], bool]) -> str | None:
    """A fast path reads weights and calls few modules. Say what it would miss in this model, if anything.

    `is_covered` gets each module's name and the module. The model itself comes first, with the name "".
    """
    for name, module in model.named_modules():
        if not is_covered(name, module):
            kind = type(module)
            what = f"{name}, a {kind.__name__}" if name else f"{kind.__module__}.{kind.__name__}"
            return f"the fast path does not cover {what}"
        # A kernel from the hub also replaces `forward`, but computes the same.
        is_patched = "forward" in vars(module) and "_kernel_repo" not in vars(module)
        if module._forward_hooks or module._forward_pre_hooks or is_patched:
            return f"its {type(module).__name__} has a hook"
    weights = list(model.parameters())
    if any(type(weight) is not nn.Parameter or weight.dtype not in _FLOAT_TYPES for weight in weights):
        return "its weights are not plain fp32, fp16 or bf16"
    if len({weight.device for weight in weights}) != 1:
        return "its weights are not on one device"
    return None


def layer_kind(prefixes: Mapping[str, str], layer: nn.Module) -> str | None:
    """The name of a diffusers layer's class without its model's prefix, or None for any other layer.

    `prefixes` maps a file of diffusers to its prefix. Names are compared, as old releases lack the classes.
    """
    prefix = prefixes.get(type(layer).__module__.removeprefix("diffusers.models.autoencoders."))
    return prefix and type(layer).__name__.removeprefix(prefix)


def pointwise(x: Tensor, layer: Any) -> Tensor:
    """Apply a linear layer, or a convolution of size 1, to an input whose channels come last."""
    return nn.functional.linear(x, layer.weight.flatten(1), layer.bias)


def launch(kernel: Any, grid: int | tuple[int, int], *arguments: Any, **options: int) -> None:
    """Run a kernel on the device of its tensors, whichever device is current."""
    programs = (grid,) if isinstance(grid, int) else grid
    with torch.cuda.device_of(next(value for value in arguments if isinstance(value, Tensor))):
        if _compiling.get():
            kernel.warmup(*arguments, grid=programs, **options)
        else:
            kernel[programs](*arguments, **options)


def compile_ahead(forward: Callable[[], object]) -> None:
    """Call `forward` without running its kernels, so that threads can compile them all at once.

    This only saves time. After an error, or before Triton 3.6, the real pass compiles and reports as usual.
    """

    def compile_all() -> None:
        import triton

        _compiling.set(True)
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            forward()

    collects = gc.isenabled()
    gc.disable()  # In Python 3.11, a collection during `ast.parse` can break another thread's parse.
    try:
        with suppress(Exception):
            Context().run(compile_all)  # Neither our flag nor Triton's outlives its context.
    finally:
        if collects:
            gc.enable()
