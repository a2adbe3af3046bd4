"""Read bytes and arrays out of a shard's files, and notice if those have changed."""

from __future__ import annotations

import io
import math
import os
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ._files import reading

LONGEST_NPY_HEADER = 4096
_BLOCK = 1 << 19  # Linux ignores much larger requests to read ahead.


class Shard(NamedTuple):
    """A tar, or its sample table."""

    path: str
    samples: int
    size: int
    written: int  # the time, in nanoseconds. With the size, it shows that the file has been replaced.
    digest: int | None  # as the index has it

    @classmethod
    def at(cls, path: str, samples: int, digest: int | None = None) -> Shard:
        stat = os.stat(path)
        return cls(path, samples, stat.st_size, stat.st_mtime_ns, digest)


class ShardFile:
    """A shard's file, open in a `with` block. An error that is raised there gets the file's path.

    It is opened for each sample, so it avoids Python's file objects, which take longer than a small read.
    """

    def __init__(self, shard: Shard) -> None:
        self.shard, self.number = shard, os.open(shard.path, os.O_RDONLY)

    def __enter__(self) -> ShardFile:
        stat = os.fstat(self.number)
        if stat.st_size != self.shard.size or stat.st_mtime_ns != self.shard.written:
            self.__exit__(None, ValueError("it has changed since this data set was opened"), None)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        os.close(self.number)
        if isinstance(error, Exception):
            with reading(self.shard.path):
                raise error

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.number, size, offset)

    def read_writable(self, offset: int, size: int) -> np.ndarray:
        """An array can use this memory without a copy."""
        content = np.empty(size, np.uint8)
        if os.preadv(self.number, [content.data], offset) != size:
            raise ValueError("it is cut short")
        return content


def read_ahead(shard: Shard, offset: int) -> None:
    """Ask the system to fetch what follows this offset, in large pieces. macOS has no such call."""
    if hasattr(os, "posix_fadvise"):
        _request(shard.path, offset // _BLOCK)
        _request(shard.path, offset // _BLOCK + 1)


@lru_cache(maxsize=1024)
def _request(path: str, block: int) -> None:
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), block * _BLOCK, _BLOCK, os.POSIX_FADV_WILLNEED)


def array_of(name: str, content: np.ndarray) -> np.ndarray:
    return np.ndarray(
        buffer=content, **array_form(name, content[:LONGEST_NPY_HEADER].tobytes(), len(content))
    )


def array_form(name: str, start: bytes, size: int) -> dict[str, Any]:
    """From the first bytes of a .npy member: its shape, dtype and order, and the offset of its values."""
    try:
        return _parse_npy_header(start[: start.find(b"\n", 10) + 1], size)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid .npy file: {error}") from None


@lru_cache(maxsize=4096)  # headers repeat, and numpy takes longer to parse one than to read a small latent
def _parse_npy_header(header: bytes, member_size: int) -> dict[str, Any]:
    stream = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(stream)
    parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = parse(stream)
    if dtype.hasobject or len(header) + math.prod(shape) * dtype.itemsize != member_size:
        raise ValueError(f"its {member_size} bytes are not plain numbers of shape {shape} and type {dtype}")
    return {"shape": shape, "dtype": dtype, "order": "F" if is_fortran else "C", "offset": len(header)}
