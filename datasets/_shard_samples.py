"""Find the samples of a WebDataset tar by their headers, and read a member when it is needed."""

from __future__ import annotations

import io
import json
import math
import os
import tarfile
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from ._files import reading
from ._prompts import Prompt
from ._shard_index import Shard

FEATURES = {"latent": "latent.npy", "t5": "t5.npy", "pooled": "pooled.npy", "prompt": "prompt.safetensors"}
_LONGEST_NPY_HEADER = 4096


class Member(NamedTuple):
    name: str
    offset: int
    size: int


class Sample(NamedTuple):
    """Where a sample is stored. It holds no data, so the shuffle buffer stays small even for videos."""

    shard: Shard
    key: str
    offset: int  # of its first header
    members: dict[str, Member]  # by suffix, as stored and in lower case
    shape: Hashable  # equal for samples that can share a batch


class ShardFile:
    """A shard's file, open in a `with` block. An error that is raised there gets the file's path.

    It is opened for each sample, so it avoids Python's file objects, which take longer than a small read.
    """

    def __init__(self, shard: Shard) -> None:
        self.shard, self.number = shard, os.open(shard.path, os.O_RDONLY)

    def __enter__(self) -> ShardFile:
        stat = os.fstat(self.number)
        if stat.st_size != self.shard.size or stat.st_mtime_ns != self.shard.written:
            self.__exit__(None, ValueError("it has changed since this reader was made"), None)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        os.close(self.number)
        if isinstance(error, Exception):
            with reading(self.shard.path):
                raise error

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.number, size, offset)

    def array(self, member: Member) -> np.ndarray:
        """A .npy member, read straight into its array."""
        content = np.empty(member.size, np.uint8)
        if os.preadv(self.number, [content.data], member.offset) != member.size:
            raise ValueError(f"{member.name} is cut short")
        return np.ndarray(buffer=content, **_array_form(member, content[:_LONGEST_NPY_HEADER].tobytes()))


def samples_between(shard: Shard, start: int, stop: int) -> Iterator[Sample]:
    """The shard's samples from number `start` up to `stop`."""
    count = 0
    with ShardFile(shard) as file:
        for sample in samples_from(file, 0):
            if start <= count < min(stop, shard.samples):
                yield sample
            count += 1
            if count == stop < shard.samples:
                return
        # Going on with a wrong count would leave the ranks with unequal numbers of batches.
        if count != shard.samples:
            raise ValueError(f"it has {count} samples, but index.json says {shard.samples}")


def samples_from(file: ShardFile, offset: int) -> Iterator[Sample]:
    """The samples from `offset` on. A sample is consecutive members with one key, including a feature."""
    for key, group in groupby(_headers(file, offset), key=itemgetter(0)):
        headers = list(group)
        members = {}
        for _, suffix, header in headers:
            member = members[suffix] = Member(header.name, header.offset_data, header.size)
            members.setdefault(suffix.lower(), member)
        if any(suffix.endswith(".npy") or suffix == FEATURES["prompt"] for suffix in members):
            latent, prompt = members.get(FEATURES["latent"]), members.get(FEATURES["prompt"])
            shape = latent and _latent_shape(file, latent), prompt and _prompt_shape(file, prompt)
            yield Sample(file.shard, key, headers[0][2].offset, members, shape)


def _headers(file: ShardFile, offset: int) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each visible file's key, suffix and header. A key ends at the base name's first dot."""
    stream = io.BufferedReader(io.FileIO(file.number, closefd=False))
    stream.seek(offset)
    tar = tarfile.TarFile(fileobj=stream)
    while header := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header that it has read
        folder, slash, base = header.name.rpartition("/")
        stem, _, suffix = base.partition(".")
        if stem and header.isfile():
            yield folder + slash + stem, suffix, header
    # tarfile treats a truncated or damaged header as the end of the tar.
    if file.read(tar.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise ValueError(f"it is cut short or damaged at byte {tar.offset}")


def _latent_shape(file: ShardFile, member: Member) -> Hashable:
    return _array_form(member, file.read(member.offset, min(member.size, _LONGEST_NPY_HEADER)))["shape"]


def _prompt_shape(file: ShardFile, member: Member) -> Hashable:
    """The prompt's shape, from its header. safetensors cannot read a header from inside a tar."""
    length = int.from_bytes(file.read(member.offset, 8), "little")
    with reading(member.name):
        if length > member.size - 8:
            raise ValueError("it is not a complete safetensors file")
        return _parse_prompt_header(file.read(member.offset + 8, length))


@lru_cache(maxsize=4096)
def _parse_prompt_header(header: bytes) -> Hashable:
    entries = json.loads(header)
    padding = json.loads(entries.pop("__metadata__", {}).get("padding", "{}"))
    tensors = {name: torch.empty(entries[name]["shape"], device="meta") for name in sorted(entries)}
    return Prompt(tensors, padding).shape


def _array_form(member: Member, start: bytes) -> dict[str, Any]:
    """From the first bytes of a .npy member: its shape, dtype and order, and the offset of its values."""
    try:
        return _parse_npy_header(start[: start.find(b"\n", 10) + 1], member.size)
    except ValueError as error:
        raise ValueError(f"{member.name} is not a valid .npy file: {error}") from None


@lru_cache(maxsize=4096)  # headers repeat, and numpy takes longer to parse one than to read a small latent
def _parse_npy_header(header: bytes, member_size: int) -> dict[str, Any]:
    stream = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(stream)
    parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = parse(stream)
    if dtype.hasobject or len(header) + math.prod(shape) * dtype.itemsize != member_size:
        raise ValueError(f"its {member_size} bytes are not plain numbers of shape {shape} and type {dtype}")
    return {"shape": shape, "dtype": dtype, "order": "F" if is_fortran else "C", "offset": len(header)}
