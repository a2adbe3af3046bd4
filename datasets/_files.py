"""Read feature files without running code from them, and name the file when that fails."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Union

import numpy as np
import torch

StrPath = Union[str, os.PathLike[str]]


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Turn whatever a decoder raises into an OSError that names `path`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename == os.fspath(path):
            raise
        raise OSError(f"Cannot read {path}: {type(error).__name__}: {error}") from error


def load_npy(file: StrPath | IO[bytes]) -> torch.Tensor:
    return torch.from_numpy(np.load(file, allow_pickle=False))


def load_pt(path: StrPath, *keys: str) -> dict[str, torch.Tensor]:
    with reading(path):
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return {key: stored[key].detach() for key in keys}


def is_litter(name: str) -> bool:
    """Whether this is a hidden file, or an output that an extractor has renamed to *.stale."""
    return name.startswith(".") or name.endswith(".stale")
