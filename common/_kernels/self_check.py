"""Decide where a fast path may run, compare it with the stock forward pass, and fall back if it is wrong."""

import os
from collections.abc import Callable, Hashable, Iterator
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._memory import is_out_of_memory
from .._messages import log
from ..errors import cause_of
from . import compile_ahead

_16_BIT = (torch.float16, torch.bfloat16)
_FLOAT_TYPES = (torch.float32, *_16_BIT)
# These operations do not round. Converting their input would copy an embedding table of gigabytes.
_EXACT = ("embedding", "is_floating_point", "__get__")
_TIMES_STOCK_ERROR = 5  # Two correct passes round differently, and one image or caption can be unlucky.
_MAX_ERROR = 0.5  # However badly the stock pass rounds. An output of zeros has an error of only 1.
_Result = TypeVar("_Result")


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


class InFloat32(TorchFunctionMode):
    """Runs a 16-bit model in float32. Each weight is converted as it is used, so the model still fits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _EXACT:
            return func(*args, **kwargs)
        func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
        return func(*map(_to_float32, args), **{name: _to_float32(value) for name, value in kwargs.items()})


def _to_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _16_BIT else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _16_BIT else value


class WrongResult(Exception):
    """A fast path failed its comparison. The message continues the words "the fast path"."""


class SelfCheck:
    """Runs a fast path until it fails or gives a wrong result. Then it warns, and stays on the fallback.

    A result is right if it is within `tolerance` of the stock one, or about as close to float32 as that is.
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

        Each `mode` is compared once. After that nothing here waits for the device. `fallback` replaces a
        failed fast path; the default is `stock`. `compared` picks the tensor from a result that holds more.
        """

        def checked() -> _Result:
            if self.uncompiled:
                self.uncompiled = False
                compile_ahead(fast)
            result = fast()
            key = mode, compared(result).dtype  # A pass under `InFloat32` says nothing of the other types.
            if key in self.passed:
                return result
            ends = slice(None, None, max(1, items - 1))  # The last item has the largest offsets.
            expected = compared(stock(ends))
            if not expected.isfinite().all():
                return stock(slice(None))  # The model overflows in this type, so compare the next batch.
            one_by_one = (compared(stock(slice(item, item + 1))) for item in range(items)[ends])
            self._compare(compared(result)[ends], expected, one_by_one)
            self.passed.add(key)
            return result

        return self.with_fallback(checked, fallback or (lambda: stock(slice(None))))

    def with_fallback(self, checked: Callable[[], _Result], fallback: Callable[[], _Result]) -> _Result:
        """Like `run`, for a fast path that makes its own comparison and raises WrongResult."""
        if self.failed:
            return fallback()
        try:
            return checked()
        except WrongResult as error:
            problem = str(error)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"could not run ({cause_of(error)})"
        result = fallback()  # If this raises too, the input is at fault and the fast path stays.
        self.failed = True
        log.warning("%s: %s %s. Using %s from here on.", self.name, self.path, problem, self.instead)
        return result

    def _compare(self, result: Tensor, stock_result: Tensor, one_by_one: Iterator[Tensor]) -> None:
        """Raise unless rounding explains the result. `one_by_one` runs the stock path again on each item."""
        # On CUDA even float32 may mean TF32, which has float16's mantissa.
        if _worst_error(result, stock_result) <= max(self.tolerance, 1e-2 if result.is_cuda else 0):
            return
        try:
            with InFloat32(), torch.autocast(result.device.type, enabled=False):
                exact = torch.cat(list(one_by_one))
        except (RuntimeError, MemoryError) as error:
            if len(result) > 1 or not is_out_of_memory(error):
                raise
            raise WrongResult("could not be checked, as one item in float32 does not fit") from error
        ours, stocks = _worst_error(result, exact), _worst_error(stock_result, exact)
        if not ours <= min(_TIMES_STOCK_ERROR * stocks, _MAX_ERROR):  # NaN fails too
            raise WrongResult(f"differs from float32 by {ours:.1e}, and the stock one by {stocks:.1e}")


def relative_errors(result: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row, in norm. Single values may differ freely, as at a threshold."""
    return (result - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def _worst_error(result: Tensor, expected: Tensor) -> float:
    """The largest relative error of an item."""
    if result.shape != expected.shape:
        return float("inf")
    return float(relative_errors(result.flatten(1).float(), expected.flatten(1).float()).max())
