"""The fast paths' Triton kernels and their self-check. This file launches and compiles the kernels."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from .. import submodule

if TYPE_CHECKING:
    from . import attention_maps  # noqa: F401

__getattr__ = partial(submodule, __name__)

_compiling = ContextVar("compiling", default=False)


def launch(kernel: Any, grid: int | tuple[int, int], *arguments: Any, **options: int) -> None:
    """Run a kernel on the device of its tensors, whichever device is current."""
    programs = (grid,) if isinstance(grid, int) else grid
    with torch.cuda.device_of(next(value for value in arguments if isinstance(value, torch.Tensor))):
        if _compiling.get():
            kernel.warmup(*arguments, grid=programs, **options)
        else:
            kernel[programs](*arguments, **options)


def compile_ahead(forward: Callable[[], object]) -> None:
    """Call `forward` without running its kernels, so that threads can compile them all at once.

    This only saves time. After an error, or before Triton 3.6, the real pass compiles and reports as usual.
    """

    def compile_all() -> None:
        import triton  # It is optional, and the self-check is used without it.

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
