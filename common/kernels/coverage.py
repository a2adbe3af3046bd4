"""Decide whether a fast path may run for a model, a device and a call."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ..messages import log

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def log_path(name: str, reason: str | None, how: str) -> None:
    """Log which path is used: the stock one if there is a `reason`, else the fast one."""
    log.info("%s: %s.", name, f"plain PyTorch ({reason})" if reason else f"fast path ({how})")


def why_no_triton(device: torch.device) -> str | None:
    """Say why Triton's kernels cannot run on this device, or return None if they can."""
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return "the Triton kernels need a CUDA device"
    try:
        import_module("triton")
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


def needs_stock(model: nn.Module, x: Tensor, device_type: str) -> bool:
    """Whether a call must take the stock path: it needs gradients, is empty, or the model was moved."""
    needs_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *model.parameters()))
    return needs_gradients or x.device.type != device_type or not x.numel()


def number_types(model: nn.Module, x: Tensor) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """The types of a call's input, weights and products. Each combination runs other kernels."""
    weights, device = next(model.parameters()).dtype, x.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return x.dtype, weights, torch.get_autocast_dtype(device) if autocast else weights
