"""One cache of shards: any of its samples by number, checked and turned into tensors."""

from __future__ import annotations

import json
import re
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, chain, count
from typing import Any, NamedTuple

import numpy as np
import torch

from . import _prompts
from ._files import reading
from ._json_rows import encoding_of
from ._prompts import Prompt
from ._sample_tables import FEATURES, TEXT_FEATURES, Row, Scan, Table, hasher, open_table
from ._shard_file import Shard, ShardFile, array_of, read_ahead
from ._shard_index import read_index

_CLASS_NUMBER = re.compile(rb"\s*-?[0-9]{1,18}\s*")
_ROW_IDS = ("place", "cells", "images", "file", "glimpse")


class Sample(NamedTuple):
    values: dict[str, Any]  # Its `latent` is still a mean and a std.
    text: Prompt
    arrays: dict[str, torch.Tensor]  # the other .npy members, which may have come with the input


class ShardCache:
    """`shapes` gives each sample's number in `shape_names`. A join compares `ids`, where 0 means unknown."""

    def __init__(
        self, root: str, prefix: str, members: tuple[str, ...], *, joining: bool, allow_partial: bool
    ) -> None:
        self.root, self.prefix, self._members = root, prefix, members
        self.index = read_index(root, allow_partial)
        self.settings = self.index.record.get("settings", {})
        self.firsts = [0, *accumulate(shard.samples for shard in self.index.shards)]
        if not len(self):
            raise ValueError(f"{root} has 0 samples")
        self._tables: list[Table | Scan] = []
        self.shapes, self.has_labels = np.empty(len(self), np.uint32), False
        self.ids = {name: np.zeros(len(self), np.uint64) for name in _ROW_IDS if joining}
        self.key_columns: set[int] = set()
        numbers: defaultdict[bytes, int] = defaultdict(count().__next__)
        for shard, first in zip(self.index.shards, self.firsts):
            table, columns, has_labels = open_table(shard)
            self._tables.append(table)
            self.has_labels |= has_labels
            part = slice(first, first + shard.samples)
            self.shapes[part] = list(map(numbers.__getitem__, columns["shapes"].tolist()))
            self.key_columns.update(columns.get("key_column", np.zeros(1, int)).tolist() if joining else ())
            for name in self.ids.keys() & columns.keys():
                if columns[name].any():  # untouched zeros take no memory
                    self.ids[name][part] = columns[name]
        self.shape_names = list(numbers)
        self.features = {suffix for name in numbers for suffix in json.loads(name)}
        self.is_text = self.features <= set(TEXT_FEATURES) and not self.index.prompts_see
        self.has_tables = all(isinstance(table, Table) for table in self._tables)
        for shapes, number in numbers.items():
            if lacking := self.features.intersection(FEATURES).difference(json.loads(shapes)):
                shard, row = self._row(int(np.argmax(self.shapes == number)))
                raise ValueError(f"{shard.path} has no {row.key}.{min(lacking)}, unlike other samples")
        self.latent_axes = len(json.loads(self.shape_names[0]).get("latent.npy") or ())

    def __len__(self) -> int:
        return self.firsts[-1]

    def key_hashes(self, seed: int = 0) -> np.ndarray:
        """All clips of a video have the hash of that video's key."""
        keys = (key.rpartition(b"@")[0] or key for key in self._keys()) if self.index.clips else self._keys()
        return np.fromiter((hasher()(key, seed) for key in keys), np.uint64, len(self))

    def first_frames(self) -> np.ndarray:
        """The number with which each clip's key ends."""
        return np.fromiter((int(key.rpartition(b"@")[2]) for key in self._keys()), np.uint64, len(self))

    def inputs(self) -> np.ndarray:
        """A rising number for each sample's image or row. All clips of a video have the same."""
        if not self.index.clips:
            return np.arange(len(self))
        is_new = np.diff(self.key_hashes(), prepend=np.uint64(0)) != 0
        is_new[self.firsts[:-1]] = True
        return is_new.cumsum() - 1

    def _keys(self) -> Iterator[bytes]:
        return chain.from_iterable(open_table(shard)[1]["key"].tolist() for shard in self.index.shards)

    def shard_of(self, number: int) -> Shard:
        return self.index.shards[bisect_right(self.firsts, number) - 1]

    def key_and_caption(self, number: int) -> tuple[str, str]:
        shard, row = self._row(number)
        with ShardFile(shard) as file:
            return row.key, _caption(row.key, file.read(*row.members.get("txt", (0, 0))))

    def load(self, number: int, *, front_to_back: bool = False) -> Sample:
        shard, row = self._row(number)
        if front_to_back:
            read_ahead(shard, next(iter(row.members.values()))[0])
        with ShardFile(shard) as file:
            stored: dict[str, Any] = {}
            for suffix, (offset, size) in row.members.items():
                if suffix.endswith(".npy"):
                    stored[suffix] = file.read_writable(offset, size)
                elif suffix in ("txt", "cls", "prompt.safetensors") or suffix in (row.made or ()):
                    stored[suffix] = file.read(offset, size)
            checked = stored if row.made is None else {suffix: stored[suffix] for suffix in row.made}
            if row.checksum is not None and _checksum(checked) != row.checksum:
                raise ValueError(
                    f"{row.key} does not match its checksum. Run the cache's command with --repair"
                )
            sample = self._parsed(row, stored)
            for suffix in () if self.prefix else self._members:
                place = row.members.get(suffix) or row.members.get(suffix.lower())
                sample.values[suffix] = place and file.read(*place)
        return sample

    def _row(self, number: int) -> tuple[Shard, Row]:
        place = bisect_right(self.firsts, number) - 1
        return self.index.shards[place], self._tables[place].row(number - self.firsts[place])

    def _parsed(self, row: Row, stored: dict[str, Any]) -> Sample:
        sample = values, text, arrays = Sample({"key": row.key, "txt": ""}, Prompt({}, {}), {})
        for suffix, data in stored.items():
            name = f"{row.key}.{suffix}"
            if suffix == "latent.npy":
                values["latent"] = array_of(name, data)
            elif suffix == "prompt.safetensors":
                with reading(name):
                    _prompts.read_into(text, data)
            elif suffix == "t5.npy":
                t5 = array_of(name, data)
                text.tensors.update(
                    t5=torch.from_numpy(t5), mask=torch.from_numpy(np.ones(len(t5), np.int64))
                )
            elif suffix == "pooled.npy":
                text.tensors["pooled"] = torch.from_numpy(array_of(name, data))
            elif suffix == "cls" and _CLASS_NUMBER.fullmatch(data):
                values["label"] = torch.from_numpy(np.array(int(data)))
            elif suffix in self._members:
                continue
            elif suffix == "txt":
                values["txt"] = _caption(row.key, data)
            elif suffix == "cls":
                warnings.warn(
                    'A .cls is no number, so its label is -1. members=["cls"] gives it.', stacklevel=1
                )
            elif suffix.endswith(".npy"):
                try:
                    arrays[suffix.removesuffix(".npy")] = torch.from_numpy(array_of(name, data))
                except (ValueError, TypeError):
                    warnings.warn(
                        f'A .{suffix} is not a tensor. members=["{suffix}"] gives it.', stacklevel=1
                    )
        for name, numbers in (row.metadata or {}).items():
            array = np.array(numbers)  # torch.tensor takes several times as long
            values[name] = torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)
        return sample


def _checksum(members: dict[str, Any]) -> int:
    parts = [*members, *map(str, map(hasher(), members.values()))]
    return hasher()("\0".join(parts).encode(errors="surrogatepass"))


def _caption(key: str, data: bytes) -> str:
    with suppress(UnicodeError):
        if "\0" not in (caption := data.decode(encoding_of(data))):
            return caption.strip()
    raise ValueError(
        f"the caption {key}.txt is neither UTF-8 nor UTF-16 with a byte-order mark. "
        'members=["txt"] gives captions as bytes.'
    )
