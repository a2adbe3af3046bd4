"""A shard's sample table: where each sample lies, which row of the data it is, and what it was made from.

The file is a .npy of records, followed by `_ENDING`. docs/cache.md describes it, and datasets/ reads it.
"""

import io
import json
import os
import struct
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..hashes import combine, hash_bytes
from ..items import RowId, Task
from . import Contents

SUFFIX = ".table.npy"
TEXT_FEATURES = {"t5.npy", "pooled.npy", "prompt.safetensors"}

_TEXTS, _NUMBERS = ("key", "shapes", "details"), ("digest", "checksum", *RowId._fields, "item_checksum")
_ENDING = struct.Struct("<3Q")  # the tar's size, the tar's digest, and the checksum of the .npy


def path_of(tar: str) -> str:
    return tar.removesuffix(".tar") + SUFFIX


class NewTable:
    """Collects the records of a tar that is being written. `generation` stands for settings and models."""

    def __init__(self, generation: str) -> None:
        self._generation = generation
        self._records: list[tuple[Any, ...]] = []

    def add(self, task: Task, members: Contents, offsets: dict[str, int], made: Collection[str]) -> None:
        """`made` names the members that this cache's model computed."""
        features = sorted(members.keys() & {"latent.npy", *TEXT_FEATURES, *made})
        shapes = {suffix: _shape(suffix, members[suffix]) for suffix in features}
        places = {suffix: [offsets[suffix], len(data)] for suffix, data in members.items()}
        details = {"members": places, "made": list(made), "metadata": task.metadata}
        texts = (json.dumps(value, separators=(",", ":")).encode() for value in (shapes, details))
        digest, checksum = _digest(task, self._generation), _checksum({one: members[one] for one in made})
        key = task.name.encode(errors="surrogateescape")
        in_item = {suffix: data for suffix, data in members.items() if _is_in_item(suffix)}
        self._records.append((key, *texts, digest, checksum, *task.row_id, _checksum(in_item)))

    def content(self, tar_size: int, tar_digest: int) -> bytes:
        texts = [(name, f"S{max(len(each[n]) for each in self._records)}") for n, name in enumerate(_TEXTS)]
        np.save(file := io.BytesIO(), np.array(self._records, texts + [(name, "<u8") for name in _NUMBERS]))
        return file.getvalue() + _ENDING.pack(tar_size, tar_digest, hash_bytes(file.getbuffer()))


class EarlierTable:
    """Finds features in an earlier tar, whose name may have an `ending`. It needs a whole table."""

    def __init__(self, tar: str, ending: str, generation: str) -> None:
        self._tar, self._generation = tar + ending, generation
        self._numbers: dict[int, int] = {}  # of the records, by their digests
        self.keys: set[str] = set()
        with suppress(OSError):
            if _is_whole(content := Path(path_of(tar) + ending).read_bytes()):
                self._records = np.load(io.BytesIO(content))
                self._numbers = {digest: n for n, digest in enumerate(self._records["digest"].tolist())}
                self.keys = {key.decode(errors="surrogateescape") for key in self._records["key"].tolist()}

    def features_for(self, task: Task) -> Contents:
        """What the model made of an equal sample, if those bytes are still there."""
        if (number := self._numbers.get(_digest(task, self._generation))) is not None:
            details = json.loads(self._records["details"][number])
            places = ((suffix, *details["members"][suffix]) for suffix in details["made"])
            with suppress(OSError), open(self._tar, "rb") as file:
                found = {suffix: os.pread(file.fileno(), size, offset) for suffix, offset, size in places}
                if _checksum(found) == int(self._records["checksum"][number]):
                    return found
        return {}


def fault(tar: str, tar_digest: int, *, deep: bool) -> str:
    """Empty if this tar has its table, else "missing" or "damaged". Only `deep` reads the whole table."""
    try:
        with open(path_of(tar), "rb") as file:
            if not deep:
                file.seek(-_ENDING.size, os.SEEK_END)
            content = file.read()
        is_right = _ENDING.unpack(content[-_ENDING.size :])[:2] == (os.path.getsize(tar), tar_digest)
    except FileNotFoundError:
        return "missing"
    except (OSError, struct.error):
        return "damaged"
    return "" if is_right and (not deep or _is_whole(content)) else "damaged"


def _is_whole(content: bytes) -> bool:
    return hash_bytes(content[: -_ENDING.size]).to_bytes(8, "little") == content[-8:]


def _is_in_item(suffix: str) -> bool:
    """Whether a loader reads this member. It may have come with the input, like another cache's feature."""
    return suffix in ("txt", "cls", "prompt.safetensors") or suffix.endswith(".npy")


def _digest(task: Task, generation: str) -> int:
    return combine(generation, task.content_hash)


def _checksum(members: Contents) -> int:
    return combine(*members, *map(hash_bytes, members.values()))


def _shape(suffix: str, data: bytes) -> Any:
    """Equal for members that can share a batch. In place of a length that is padded, it says how."""
    if suffix.endswith(".safetensors"):
        return _shape_in_header(suffix, data[8 : 8 + int.from_bytes(data[:8], "little")])
    return _shape_in_header(suffix, data[: data.find(b"\n") + 1]) if suffix.endswith(".npy") else None


@lru_cache(maxsize=4096)  # headers repeat, and numpy is slow to parse one
def _shape_in_header(suffix: str, header: bytes) -> Any:
    with suppress(Exception):  # a member that came with the input may hold anything
        if suffix.endswith(".npy"):
            np.lib.format.read_magic(stream := io.BytesIO(header))
            shape = np.lib.format.read_array_header_1_0(stream)[0]
            return ["padded", *shape[1:]] if suffix == "t5.npy" else shape
        tensors = json.loads(header)
        padding = json.loads(tensors.pop("__metadata__", {}).get("padding", "{}"))
        shapes = ((name, tensors[name]["shape"]) for name in sorted(tensors))
        return [[padding[name], *shape[1:]] if name in padding else shape for name, shape in shapes]
    return None
