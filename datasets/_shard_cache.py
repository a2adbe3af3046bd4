"""Any sample of a shard cache by its number, found through the shards' sample tables.

docs/cache.md describes the tables. A shard without one is scanned instead, which is much slower.
"""

from __future__ import annotations

import json
import os
import struct
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, chain, count
from tarfile import BLOCKSIZE
from typing import Any, NamedTuple

import numpy as np
import torch

from ._files import reading
from ._prompts import Prompt
from ._shard_batches import Item, SampleLoader
from ._shard_index import Shard, read_index
from ._shard_samples import FEATURES, Member, Sample, ShardFile, samples_between, samples_from

_parse_json = json.JSONDecoder().raw_decode  # it stops at the NULs that fill a field
_NAME_BYTES = 100  # in a tar's header


class _Table(NamedTuple):
    """Where a table's records lie in its file. A record is read only when its sample is."""

    file: Shard
    start: int
    record_bytes: int
    key: slice
    details: slice


class ShardCache:
    """`shapes` gives each sample's number in `shape_names`. A join compares `row_ids`."""

    def __init__(self, root: str, max_length: int | None, members: tuple[str, ...], *, joining: bool) -> None:
        self.root = root
        self._shards, scale = read_index(root)
        self.loader = SampleLoader(root, scale, max_length, members)
        self._firsts = [0, *accumulate(shard.samples for shard in self._shards)]
        self._tables: list[_Table | np.ndarray] = []  # for a shard without a table: its samples' offsets
        self.shapes = np.empty(len(self), np.uint32)
        self.row_ids = {
            name: np.zeros(len(self), np.uint64) for name in ("place", "cells", "images") if joining
        }
        self.key_columns: set[int] = set()
        numbers: defaultdict[bytes, int] = defaultdict(count().__next__)
        for shard, first in zip(self._shards, self._firsts):
            table, columns = _read_table(shard) or _scan(shard)
            self._tables.append(table)
            part = slice(first, first + shard.samples)
            self.shapes[part] = list(map(numbers.__getitem__, columns["shapes"].tolist()))
            self.key_columns.update(columns["key_column"].tolist() if joining else ())
            for name, ids in self.row_ids.items():
                if isinstance(table, _Table) and columns[name].any():  # untouched zeros take no memory
                    ids[part] = columns[name]
        self.shape_names = list(numbers)
        self.features = {suffix for name in numbers for suffix in json.loads(name)}
        self.has_tables = all(isinstance(table, _Table) for table in self._tables)

    def key_hashes(self) -> np.ndarray:
        """Python's own hashes will do, as no other process sees them."""
        keys = ((_read_table(shard) or _scan(shard))[1]["key"].tolist() for shard in self._shards)
        return np.fromiter(map(hash, chain.from_iterable(keys)), np.int64, len(self))

    def __len__(self) -> int:
        return self._firsts[-1]

    def shard_of(self, number: int) -> Shard:
        return self._shards[bisect_right(self._firsts, number) - 1]

    def load(self, number: int) -> tuple[Item, Prompt]:
        """As `SampleLoader.load`, with the table's sizes and frame rate in the item."""
        place = bisect_right(self._firsts, number) - 1
        shard, table, row = self._shards[place], self._tables[place], number - self._firsts[place]
        if not isinstance(table, _Table):
            with ShardFile(shard) as file:
                return self.loader.load(file, next(samples_from(file, int(table[row]))))
        with ShardFile(table.file) as file:
            record = file.read(table.start + row * table.record_bytes, table.record_bytes)
            key = record[table.key].rstrip(b"\0").decode(errors="surrogateescape")
            details = _parse_json(record[table.details].decode())[0]
        members = {suffix: Member(f"{key}.{suffix}", *where) for suffix, where in details["members"].items()}
        with ShardFile(shard) as file:
            _require_member(file, next(iter(members.values())))
            item, text = self.loader.load(file, Sample(shard, key, 0, members, None))
        for name, numbers in (details["metadata"] or {}).items():
            array = np.array(numbers)  # torch.tensor takes several times as long
            item[name] = torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)
        return item, text


def _read_table(shard: Shard) -> tuple[_Table, Any] | None:
    """None if there is no table, or if it is another tar's, as after a run of an older featcache."""
    path = f"{shard.path.removesuffix('.tar')}.table.npy"
    if not os.path.exists(path):
        return None
    with reading(path), open(path, "rb") as file:
        records, stat = np.load(file, allow_pickle=False), os.fstat(file.fileno())
        start, made_for = file.tell() - records.nbytes, struct.unpack("<2Q", file.read(16))
        fields = (records.dtype.fields[name] for name in ("key", "details"))
        key, details = (slice(offset, offset + kind.itemsize) for kind, offset in fields)
    table = _Table(
        Shard(path, len(records), stat.st_size, stat.st_mtime_ns), start, records.itemsize, key, details
    )
    return (
        (table, records) if (len(records), *made_for) == (shard.samples, shard.size, shard.digest) else None
    )


def _scan(shard: Shard) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    offsets, keys, shapes = [], [], []
    for sample in samples_between(shard, 0, shard.samples):
        features = (suffix for suffix in FEATURES.values() if suffix in sample.members)
        offsets.append(sample.offset)
        keys.append(sample.key.encode(errors="surrogateescape"))
        shapes.append(json.dumps(dict.fromkeys(features, repr(sample.shape))).encode())
    return np.array(offsets), {
        "key": np.array(keys),
        "shapes": np.array(shapes),
        "key_column": np.zeros(1, int),
    }


def _require_member(file: ShardFile, member: Member) -> None:
    """A tar that was copied in from another cache must not pass for this table's."""
    name = file.read(member.offset - BLOCKSIZE, _NAME_BYTES).rstrip(b"\0")
    if name != member.name.encode("ascii", "replace")[:_NAME_BYTES]:
        raise ValueError(f"{member.name} is not where its sample table says. Run the script with --repair")
