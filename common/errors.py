"""The errors that reach a user as a line or two instead of a traceback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class UsageError(Exception):
    """The command cannot work as given. Each argument is a line of the message. Exit status 2."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class RunError(Exception):
    """The run cannot go on, as with a full disk or a dead worker. Exit status 1."""


class WrongOutputs(RunError):
    """What this run has already written cannot be trusted."""


class BadItem(Exception):
    """One input cannot be processed. It is reported with this cause, and the rest go on."""


def cause_of(error: BaseException) -> str:
    """Describe an error on one line."""
    text = " ".join(str(error).split())
    if isinstance(error, (UsageError, RunError, BadItem)):
        return text
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {text[:300]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Triton, cuBLAS, cuDNN and the CPU's allocator each report it as a plain RuntimeError."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return type(error).__name__.endswith("MemoryError") or any(sign in str(error) for sign in signs)


def stop_if_crashed(device: "torch.device", what_happened: str, way_out: str) -> None:
    """Stop the run if the GPU has crashed. After an illegal memory access, every later CUDA call fails."""
    import torch

    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = cause_of(error).partition(" Search for ")[0].partition(" CUDA kernel errors ")[0]
        raise RunError(
            f"{what_happened} ({cause}). Run again with {way_out}: finished items are kept."
        ) from None
