"""What keeps a fast path honest: where it may run, and its comparison with the stock forward pass."""

import logging
import os
from collections.abc import Callable, Hashable, Iterator
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._memory import is_out_of_memory
from ..errors import cause_of
from .float32 import InFloat32

_log = logging.getLogger("featcache")

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_TIMES_STOCK_ERROR = 5  # Two correct passes round differently, and one image or caption can be unlucky.
_MOST_ERROR = 0.5  # However the stock pass rounds: zeros are only 1 away from any result.
_Result = TypeVar("_Result")


def log_path(name: str, reason: str | None, how: str) -> None:
    """Say which path was taken: the stock one, if there is a `reason` for that."""
    _log.info("%s: %s.", name, f"plain PyTorch ({reason})" if reason else f"fast path ({how})")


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


def why_not_ordinary(model: nn.Module) -> str | None:
    """A fast path reads weights and calls few modules. Say what it would miss in this model, if anything."""
    for module in model.modules():
        # A kernel from the hub takes the place of `forward` too, but computes the same.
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
    """Whether a call is not for a fast path: it needs gradients, is empty, or the model has been moved."""
    learns = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *model.parameters()))
    return learns or x.device.type != device_type or not x.numel()


def number_types(model: nn.Module, x: Tensor) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """The types of a call's input, weights and products. Each combination runs other kernels."""
    weights, device = next(model.parameters()).dtype, x.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return x.dtype, weights, torch.get_autocast_dtype(device) if autocast else weights


class SelfCheck:
    """Runs a fast path for as long as it works, having found it about as close to float32 as the stock path.

    A difference from the stock path of up to `tolerance` always passes.
    """

    def __init__(
        self,
        name: str,
        *,
        triton: bool = False,
        path: str = "the fast path",
        instead: str = "plain PyTorch",
        tolerance: float = 2e-4,
    ) -> None:
        self.name, self.path, self.instead, self.tolerance = name, path, instead, tolerance
        self.uncompiled = triton
        self.failed = False
        self.passed: set[Hashable] = set()

    def run(
        self,
        fast: Callable[[], _Result],
        stock: Callable[[slice], _Result],
        items: int,
        mode: Hashable,
        *,
        fallback: Callable[[], _Result] | None = None,
        compared: Callable[[Any], Tensor] = lambda result: result,
    ) -> _Result:
        """Return the result for a batch of `items`. `stock` computes it for a slice of the batch.

        Each `mode` is compared once. After that nothing here waits for the device. `fallback` takes over from
        a failed fast path, if `stock` is not to. `compared` picks the tensor from a result that holds more.
        """
        fallback = fallback or (lambda: stock(slice(None)))
        if self.failed:
            return fallback()
        if self.uncompiled:
            from .launching import compile_ahead  # brings Triton, which is optional

            self.uncompiled = False
            compile_ahead(fast)
        try:
            result = fast()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"could not run ({cause_of(error)})"
        else:
            mode = mode, compared(result).dtype  # A pass under `InFloat32` vouches for no other.
            if mode in self.passed:
                return result
            ends = slice(None, None, max(1, items - 1))  # The last item has the largest offsets.
            expected = compared(stock(ends))
            if not expected.isfinite().all():
                return stock(slice(None))  # The model overflows in this type, which decides nothing.
            singly = (compared(stock(slice(item, item + 1))) for item in range(items)[ends])
            problem = self._why_wrong(compared(result)[ends], expected, singly)
            if not problem:
                self.passed.add(mode)
                return result
        result = fallback()  # If this raises too, the input is at fault and the fast path stays.
        self.failed = True
        _log.warning("%s: %s %s. Using %s from here on.", self.name, self.path, problem, self.instead)
        return result

    def _why_wrong(self, result: Tensor, stock_result: Tensor, singly: Iterator[Tensor]) -> str:
        """Empty if rounding explains the result. `singly` runs the stock path again, an item at a time."""
        # On CUDA even float32 may mean TF32, which has float16's mantissa.
        if _difference(result, stock_result) <= max(self.tolerance, 1e-2 if result.is_cuda else 0):
            return ""
        try:
            with InFloat32(), torch.autocast(result.device.type, enabled=False):
                exact = torch.cat(list(singly))
        except (RuntimeError, MemoryError) as error:
            if len(result) > 1 or not is_out_of_memory(error):
                raise
            return "could not be checked, as one item in float32 does not fit"
        ours, stocks = _difference(result, exact), _difference(stock_result, exact)
        if ours <= min(_TIMES_STOCK_ERROR * stocks, _MOST_ERROR):
            return ""
        return f"differs from float32 by {ours:.1e}, and the stock one by {stocks:.1e}"


def _difference(result: Tensor, expected: Tensor) -> float:
    """The worst item's relative error, in norm: single entries may differ freely, as at a threshold."""
    if result.shape != expected.shape:
        return float("inf")
    result, expected = result.flatten(1).float(), expected.flatten(1).float()
    return float(((result - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max())
