"""The limits of a device: its memory, the convolutions that its cuDNN gets wrong, and crashes."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .errors import RunError, UsageError, cause_of

# pytorch/pytorch#163539 shows a wrong result for 3.4 GiB. Nobody has stated the smallest size that fails.
_WRONG_CUDNN, _WRONG_FROM_BYTES = range(90800, 91500), 1 << 30


def peak_bytes(compute: Callable[[], object]) -> int:
    """The most memory that the new tensors of this call hold at once. They should be on the meta device.

    A real device needs more, for the work space of its kernels.
    """
    with torch.no_grad(), _CountingTensors() as counter:
        compute()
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
    """Keep from this cuDNN what it may get wrong: a large batch is split, and a large item is refused."""
    is_suspect = pixels.is_cuda and torch.backends.cudnn.version() in _WRONG_CUDNN
    return _RefusingLargeConv3d() if is_suspect else nullcontext()


class _RefusingLargeConv3d(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv3d or args[0].itemsize != 2 or args[1].shape[2:].numel() == 1:
            return func(*args, **kwargs or {})
        x, weight, *rest = args
        item_bytes = max(x[0].nbytes, x[0].nbytes * weight.shape[0] // weight.shape[1])  # in, or out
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


def stop_if_crashed(device: torch.device, what_happened: str, way_out: str) -> None:
    """After an error such as an illegal memory access, every later CUDA call of the process fails too."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = cause_of(error).partition(" Search for ")[0].partition(" CUDA kernel errors ")[0]
        raise RunError(
            f"{what_happened} ({cause}). Run again with {way_out}: finished items are kept."
        ) from None
