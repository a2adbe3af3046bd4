"""Puts the simulated machine in CUDA's place for one run of pytest, with no hub and Triton's interpreter.

A test fails if it breaks a rule of streams or forks, or touches another GPU than the last.
"""

import dataclasses
import functools
import gc
import os
import threading
from types import SimpleNamespace
from unittest.mock import patch

os.environ |= {"TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ.setdefault("OMP_NUM_THREADS", "1")

import diffusers.models.autoencoders.vae  # noqa: F401 (its import asks the real driver, if CUDA seems there)
import pytest
import torch
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from common import kernels

from . import driver, tensors
from .driver import machine
from .tensors import OnGpu


def pytest_configure():
    torch._C._ensureCUDADeviceGuardSet()
    torch.backends.cudnn.enabled = False
    vars(torch.cuda).update(_CUDA)
    torch.accelerator.current_device_index = driver.current_device
    torch.accelerator.set_device_index = torch.cuda.set_device
    # A parameter that wraps another tensor would count as a quantised one.
    kernels.type = lambda value: torch.nn.Parameter if isinstance(value, OnGpu) else type(value)
    interpreter.GridExecutor.__call__ = _launch
    builder = interpreter.interpreter_builder  # It spends half of its time on checks that it then ignores.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    threading.Thread._bootstrap_inner = _start_thread
    tensors.intercept_this_thread()


def pytest_report_header():
    return f"CUDA is simulated: {driver.GPUS} GPUs, computed on the CPU"


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not item.get_closest_marker("real_gpu")]


@pytest.fixture(autouse=True)
def simulated_machine():
    driver.exchange_device(0)
    gc.collect()
    vars(machine).update(vars(driver.Machine(used=machine.used, peak=machine.used)))
    tensors.cudnn_plans.clear()
    yield machine
    assert not driver.take_faults()
    assert machine.touched <= {driver.GPUS - 1}


def _properties(device=None):
    major, minor = machine.capability
    return SimpleNamespace(name="Simulated", uuid="0", total_memory=driver.MEMORY, major=major, minor=minor)


_CUDA = {
    **{name: getattr(driver, name) for name in ("Stream", "Event", "stream", "current_stream")},
    **dict.fromkeys(["_exchange_device", "_maybe_exchange_device"], driver.exchange_device),
    **dict.fromkeys(["_lazy_init", "empty_cache", "manual_seed_all"], lambda *_: None),
    **dict.fromkeys(["get_rng_state", "set_rng_state", "set_per_process_memory_fraction"], lambda *_: None),
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_current_stream_capturing": lambda: False,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or machine.capability >= (8, 0),
    "device_count": lambda: driver.GPUS,
    "current_device": driver.current_device,
    "set_device": lambda device: driver.exchange_device(driver.touch(device)),
    "synchronize": driver.synchronize,
    "set_sync_debug_mode": lambda mode: setattr(machine, "forbids_waits", mode == "error"),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "get_device_capability": lambda device=None: machine.capability,
    "mem_get_info": lambda device=None: (driver.MEMORY - machine.used, driver.MEMORY),
    "memory_allocated": lambda device=None: machine.used,
    "memory_reserved": lambda device=None: machine.used,
    "max_memory_allocated": lambda device=None: machine.peak,
}


def _start_thread(thread, start=threading.Thread._bootstrap_inner):
    with tensors.intercept_this_thread():  # A mode that outlives its thread aborts Python's exit.
        start(thread)


def _launch(kernel, *arguments, warmup=False, interpret=interpreter.GridExecutor.__call__, **options):
    def on_host(value):
        if isinstance(value, TensorDescriptor):
            return dataclasses.replace(value, base=on_host(value.base))
        if not isinstance(value, torch.Tensor):
            return value
        if not isinstance(value, OnGpu) or value.gpu != driver.current_device():
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return value.host

    if not warmup:
        arguments = list(map(on_host, arguments))
        # The interpreter would prepare the language again at each call of a function in a kernel.
        once = patch.object(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang))
        with once, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            interpret(kernel, *arguments, **options)
