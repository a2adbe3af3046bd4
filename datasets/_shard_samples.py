"""Find the samples of a WebDataset tar by their headers, and read a member when it is needed."""

from __future__ import annotations

import io
import json
import math
import os
import tarfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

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


@contextmanager
def opened(shard: Shard) -> Iterator[io.BufferedReader]:
    """Open the shard's file, and add its path to any error raised while it is open."""
    with reading(shard.path), open(shard.path, "rb") as file:
        stat = os.fstat(file.fileno())
        if (stat.st_size, stat.st_mtime_ns) != (shard.size, shard.written):
            raise ValueError("it has changed since this reader was made")
        yield file


def samples_between(shard: Shard, start: int, stop: int) -> Iterator[Sample]:
    """The shard's samples from number `start` up to `stop`."""
    count = 0
    with opened(shard) as file:
        for sample in samples_from(shard, file, 0):
            if start <= count < min(stop, shard.samples):
                yield sample
            count += 1
            if count == stop < shard.samples:
                return
        # Going on with a wrong count would leave the ranks with unequal numbers of batches.
        if count != shard.samples:
            raise ValueError(f"it has {count} samples, but index.json says {shard.samples}")


def samples_from(shard: Shard, file: io.BufferedReader, offset: int) -> Iterator[Sample]:
    """The samples from `offset` on. A sample is consecutive members with one key, including a feature."""
    for key, group in groupby(_headers(file, offset), key=itemgetter(0)):
        headers = list(group)
        members = {}
        for _, suffix, header in headers:
            member = members[suffix] = Member(header.name, header.offset_data, header.size)
            members.setdefault(suffix.lower(), member)
        if any(suffix.endswith(".npy") or suffix == FEATURES["prompt"] for suffix in members):
            latent, prompt = members.get(FEATURES["latent"]), members.get(FEATURES["prompt"])
            shape = latent and _array_form(file, latent)[0], prompt and _prompt_shape(file, prompt)
            yield Sample(shard, key, headers[0][2].offset, members, shape)


def read_bytes(file: io.BufferedReader, member: Member) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)


def read_array(file: io.BufferedReader, member: Member) -> np.ndarray:
    """A .npy member, read straight into its array."""
    shape, is_fortran, dtype = _array_form(file, member)
    array = np.empty(shape[::-1] if is_fortran else shape, dtype)
    if file.readinto(array.data) != array.nbytes:
        raise ValueError(f"{member.name} is cut short")
    return array.T if is_fortran else array


def _headers(file: io.BufferedReader, offset: int) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each visible file's key, suffix and header. A key ends at the base name's first dot."""
    file.seek(offset)
    tar = tarfile.TarFile(fileobj=file)
    while header := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header that it has read
        folder, slash, base = header.name.rpartition("/")
        stem, _, suffix = base.partition(".")
        if stem and header.isfile():
            yield folder + slash + stem, suffix, header
    # tarfile treats a truncated or damaged header as the end of the tar.
    file.seek(tar.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise ValueError(f"it is cut short or damaged at byte {tar.offset}")


def _prompt_shape(file: io.BufferedReader, member: Member) -> Hashable:
    """The prompt's shape, from its header. safetensors cannot read a header from inside a tar."""
    file.seek(member.offset)
    length = int.from_bytes(file.read(8), "little")
    with reading(member.name):
        if length > member.size - 8:
            raise ValueError("it is not a complete safetensors file")
        return _parse_prompt_header(file.read(length))


@lru_cache(maxsize=4096)
def _parse_prompt_header(header: bytes) -> Hashable:
    entries = json.loads(header)
    padding = json.loads(entries.pop("__metadata__", {}).get("padding", "{}"))
    tensors = {name: torch.empty(entries[name]["shape"], device="meta") for name in sorted(entries)}
    return Prompt(tensors, padding).shape


def _array_form(file: io.BufferedReader, member: Member) -> tuple[tuple[int, ...], bool, np.dtype]:
    """A .npy member's shape, Fortran order and type. The file is left at its first value."""
    file.seek(member.offset)
    try:
        return _parse_npy_header(file.readline(_LONGEST_NPY_HEADER), member.size)
    except ValueError as error:
        raise ValueError(f"{member.name} is not a valid .npy file: {error}") from None


@lru_cache(maxsize=4096)  # headers repeat, and numpy takes longer to parse one than to read a small latent
def _parse_npy_header(header: bytes, member_size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(stream)
    parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = parse(stream)
    if dtype.hasobject or len(header) + math.prod(shape) * dtype.itemsize != member_size:
        raise ValueError(f"its {member_size} bytes are not plain numbers of shape {shape} and type {dtype}")
    return shape, is_fortran, dtype
