"""Run a 16-bit model in float32, as the reference for a check."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NARROW = (torch.float16, torch.bfloat16)
# These round nothing, and meet an embedding table, which is gigabytes.
_EXACT = ("embedding", "is_floating_point", "__get__")


class InFloat32(TorchFunctionMode):
    """Each weight is widened as it is used, so that the model still fits on its device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _EXACT:
            return func(*args, **kwargs)
        func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
        return func(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
