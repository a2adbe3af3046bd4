"""Tensors that say that they are on a GPU, and the rules for operating on them."""

import contextlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)

from . import driver

# The host needs their result, or its size.
_WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SUMMING = {getattr(torch.ops.aten, name).default for name in ("convolution", "linear", "mm", "addmm", "bmm")}
_NOT_YET_COPIED = 77
cudnn_plans = set()  # the shapes for which cuDNN's attention would have to plan


class OnGpu(torch.Tensor):
    """Its values are those of `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, gpu):
        form = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        with torch._C.DisableTorchFunction():
            return cls._make_wrapper_subclass(cls, host.shape, device=torch.device("cuda", gpu), **form)

    def __init__(self, host, gpu):
        self.host, self.gpu = host, gpu

    def __repr__(self):
        return f"OnGpu({self.host!r}, {self.gpu})"

    def __tensor_flatten__(self):
        return ["host"], self.gpu

    @staticmethod
    def __tensor_unflatten__(inner, gpu, *_):
        return OnGpu(inner["host"], gpu)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, **_):
        raise TypeError("can't convert cuda tensor to numpy")

    def record_stream(self, stream):
        driver.blocks[driver.storage_of(self.host)].shared_with.add(stream)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _operate(func, args, dict(kwargs or {}))


def _tensors_in(args, kwargs):
    """An operator's arguments hold lists, but nothing deeper. torch's pytree is much slower."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [each for each in value if isinstance(each, torch.Tensor)]
    return found


def _host(value):
    if type(value) in (list, tuple):
        return type(value)(map(_host, value))
    if type(value) is dict:
        return {key: _host(each) for key, each in value.items()}
    return value.host if isinstance(value, OnGpu) else value


def _written(value, gpu):
    if isinstance(value, (list, tuple)):
        return type(value)([_written(each, gpu) for each in value])
    if not isinstance(value, torch.Tensor):
        return value
    driver.note_write(value, gpu)
    return OnGpu(value, gpu)


def _is_pinned(tensor):
    return not isinstance(tensor, OnGpu) and driver.storage_of(tensor) in driver.pinned


def _copy(target, source, non_blocking=False):
    if isinstance(target, OnGpu):
        _written(target.host.copy_(_host(source)), target.gpu)
        if not isinstance(source, OnGpu):
            _upload(source, target.gpu, non_blocking)
    elif non_blocking and _is_pinned(target):
        _start_download(target, source)
    else:
        driver.synchronize(source.gpu, "a blocking download")
        target.copy_(source.host)
    return target


def _upload(source, gpu, non_blocking):
    if not (non_blocking and _is_pinned(source) and source.is_contiguous()):
        return driver.synchronize(gpu, "an upload that blocks, or is not from pinned memory")
    sent = source.clone()

    def compare():
        if not torch.equal(sent.nan_to_num(), source.nan_to_num()):
            driver.fault("pinned memory changes before its upload ends")

    driver.current_stream(gpu).enqueue(compare)


def _start_download(target, source):
    stream, block = driver.current_stream(source.gpu), driver.blocks[driver.storage_of(source.host)]
    if stream is not block.stream and stream.follows.get(block.stream, 0) < block.written:
        driver.fault("a side stream reads without wait_stream")
    if stream is not block.stream and stream not in block.shared_with:
        driver.fault("a side stream reads without record_stream")
    values = source.host.clone()
    target.fill_(0 if target.dtype == torch.bool else _NOT_YET_COPIED)
    stream.enqueue(lambda: target.copy_(values))


def _require_one_device(name, tensors):
    """A CPU scalar may be mixed with tensors on any device."""
    if len(devices := {str(each.device) for each in tensors if each.ndim or isinstance(each, OnGpu)}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")


def _operate(func, args, kwargs):
    name, asked = func.overloadpacket.__name__, kwargs.get("device")
    if name == "is_pinned":
        return _is_pinned(args[0])
    tensors = _tensors_in(args, kwargs)
    on_gpu = [tensor for tensor in tensors if isinstance(tensor, OnGpu)]
    to_gpu = asked is not None and asked.type == "cuda"
    if not (on_gpu or to_gpu):
        return func(*args, **kwargs)
    gpu = driver.touch(asked if to_gpu else on_gpu[0].gpu)

    if name == "copy_":
        return _copy(*args, **kwargs)
    if name == "_to_copy" and asked is not None and asked.type != "meta":
        later = kwargs.get("non_blocking", False)
        form = {key: kwargs[key] for key in ("dtype", "memory_format") if key in kwargs}
        target = torch.empty_like(_host(args[0]), **form)
        return _copy(
            _written(target, gpu) if to_gpu else driver.pin(target) if later else target, *args, later
        )
    if name in _INDEXING and isinstance(args[0], OnGpu):
        if len(on_gpu) < len(tensors) or any(
            each is not None and each.dtype == torch.bool for each in args[1]
        ):
            driver.synchronize(gpu, "indexing with a mask, or from the host")
    else:
        _require_one_device(name, tensors)
    if name in _WAITING:
        driver.synchronize(gpu, name)
    if kwargs.get("generator"):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")

    result = _compute(func, _host(args), _host(kwargs) | ({"device": torch.device("cpu")} if to_gpu else {}))
    if asked is not None and not to_gpu:
        return result
    result = _written(result, gpu)
    return return_and_correct_aliasing(func, args, kwargs, result) if func._schema.is_mutable else result


def _compute(func, args, kwargs):
    if func is torch.ops.aten.bmm.dtype:  # which the CPU lacks
        return torch.bmm(args[0].float(), args[1].float())
    if (
        func in _SUMMING
        and args[0].itemsize == 2
        and len({each.dtype for each in _tensors_in(args, {})}) == 1
    ):
        # cuDNN and cuBLAS sum in float32. Most CPUs are also many times faster that way.
        wide = [value.float() if isinstance(value, torch.Tensor) else value for value in args]
        return func(*wide, **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    """Catches the operators that create a tensor on a GPU without an input tensor."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return _operate(func, args, dict(kwargs or {}))


class _Functions(TorchFunctionMode):
    """Catches the functions that would ask the real driver before they reach an operator."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("scaled_dot_product_attention", "rms_norm") and isinstance(args[0], OnGpu):
            return _whole_on_host(func, args, kwargs)
        if name == "linear" and isinstance(args[0], OnGpu) and not kwargs and _is_plain_inference(args):
            return _linear_on_host(*args)
        if name == "tensor" and isinstance(args[0], list):  # CUDA fetches each number too.
            args = ([each.item() if isinstance(each, OnGpu) else each for each in args[0]], *args[1:])
        if name == "pin_memory":
            return driver.pin(args[0].clone())
        if kwargs.get("pin_memory"):
            return driver.pin(func(*args, **kwargs | {"pin_memory": False}))
        if name == "__set__" and all(isinstance(value, OnGpu) for value in args):  # tensor.data = other
            args[0].host = args[1].host
        if name == "to" or "device" in kwargs:
            args, kwargs = tuple(map(_with_index, args)), {key: _with_index(kwargs[key]) for key in kwargs}
        return func(*args, **kwargs)


def _with_index(value):
    is_any_gpu = isinstance(value, str | torch.device) and str(value) == "cuda"
    return torch.device("cuda", driver.current_device()) if is_any_gpu else value


def _is_plain_inference(tensors):
    needs_gradients = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in tensors
    )
    return not needs_gradients and not torch.is_autocast_enabled("cuda")


def _linear_on_host(*args):
    """This is one step where torch would dispatch four operators."""
    _require_one_device("linear", _tensors_in(args, {}))
    gpu = driver.touch(args[0].gpu)
    with torch._C._DisableTorchDispatch():
        result = _compute(torch.ops.aten.linear.default, _host(args), {})
    return _written(result, gpu)


def _whole_on_host(func, args, kwargs):
    first = args[0]
    _require_one_device(func.__name__, _tensors_in(args, kwargs))
    if "attention" in func.__name__ and torch.backends.cuda.cudnn_sdp_enabled() and first.itemsize == 2:
        cudnn_plans.add((first.shape, args[1].shape))
    args, kwargs = _host(args), _host(kwargs)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return _written(func(*args, **kwargs), first.gpu)


@contextlib.contextmanager
def paused():
    """Let this thread compute on the CPU at full speed. A tensor for a GPU then raises an error."""
    with torch.overrides._pop_mode_temporarily(), _disable_current_modes():
        yield


def intercept_this_thread():
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=gpu) then uploads like any other
    modes = contextlib.ExitStack()
    modes.enter_context(_Functions())
    modes.enter_context(_Operators())
    return modes
