"""Where each sample lies in its tar. docs/cache.md describes the sample tables that say so.

A tar without a table is scanned instead, which is much slower.
"""

from __future__ import annotations

import io
import json
import os
import struct
import tarfile
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from . import _prompts
from ._files import reading
from ._packed import PackedRows
from ._shard_file import LONGEST_NPY_HEADER, Shard, ShardFile, array_form

TEXT_FEATURES = ("t5.npy", "pooled.npy", "prompt.safetensors")
FEATURES = ("latent.npy", *TEXT_FEATURES)

_parse_json = json.JSONDecoder().raw_decode  # it stops at the NULs that fill a field
_ENDING = struct.Struct("<3Q")  # the tar's size, the tar's digest, and the checksum of the table

Columns = dict[str, np.ndarray]


class Row(NamedTuple):
    key: str
    members: dict[str, list[int]]  # the offset and the size, by suffix
    metadata: dict[str, Any] | None = None
    checksum: int | None = None
    made: list[str] | None = (
        None  # An older table's checksum covers these members, and not those of the item.
    )


class Table(NamedTuple):
    """A table on the disk. A record is read only when its sample is."""

    file: Shard
    start: int
    record_bytes: int
    fields: dict[str, slice]

    def row(self, number: int) -> Row:
        with ShardFile(self.file) as file:
            record = file.read(self.start + number * self.record_bytes, self.record_bytes)
            key = record[self.fields["key"]].rstrip(b"\0").decode(errors="surrogateescape")
            details = _parse_json(record[self.fields["details"]].decode())[0]
        is_older = "item_checksum" not in self.fields
        checksum = int.from_bytes(record[self.fields["checksum" if is_older else "item_checksum"]], "little")
        return Row(
            key, details["members"], details["metadata"], checksum, details["made"] if is_older else None
        )


class Scan(PackedRows):
    """The rows of a tar that has no table."""

    def row(self, number: int) -> Row:
        return Row(*self[number])


@cache
def hasher() -> Callable[..., int]:
    import xxhash  # Only shards need it.

    return xxhash.xxh3_64_intdigest


def open_table(shard: Shard) -> tuple[Table | Scan, Columns, bool]:
    """A shard's table, all its columns, and whether any sample has a label."""
    path = f"{shard.path.removesuffix('.tar')}.table.npy"
    if not os.path.exists(path):
        return _scan(shard)
    with ShardFile(Shard.at(path, shard.samples)) as file:
        content = file.read(0, file.shard.size)
        array = content[: -_ENDING.size]
        if hasher()(array).to_bytes(8, "little") != content[-8:]:
            raise ValueError("it does not match its checksum. Run the cache's command with --repair")
    records = np.load(io.BytesIO(array), allow_pickle=False)
    if (len(records), *_ENDING.unpack(content[len(array) :])[:2]) != (
        shard.samples,
        shard.size,
        shard.digest,
    ):
        return _scan(shard)  # It is another tar's table, as after a run of an older featcache.
    fields = {name: slice(at, at + kind.itemsize) for name, (kind, at) in records.dtype.fields.items()}
    table = Table(file.shard, len(array) - records.nbytes, records.itemsize, fields)
    return table, {name: records[name] for name in fields}, b'"cls":[' in array


def _scan(shard: Shard) -> tuple[Scan, Columns, bool]:
    """A sample is consecutive members with one key, of which one is a feature."""
    rows, shapes = [], []
    with ShardFile(shard) as file:
        for key, headers in groupby(_headers(file), key=itemgetter(0)):
            members = {suffix: place for _, suffix, place in headers}
            members = {suffix.lower(): place for suffix, place in members.items()} | members
            if any(suffix.endswith((".npy", "prompt.safetensors")) for suffix in members):
                rows.append((key, members))
                shapes.append(
                    {one: _shape(file, f"{key}.{one}", *members[one]) for one in FEATURES if one in members}
                )
        if len(rows) != shard.samples:
            raise ValueError(f"it has {len(rows)} samples, but index.json says {shard.samples}")
    columns = {
        "key": np.array([key.encode(errors="surrogateescape") for key, _ in rows]),
        "shapes": np.array([json.dumps(each, separators=(",", ":")).encode() for each in shapes]),
    }
    return Scan(rows), columns, any("cls" in members for _, members in rows)


def _headers(file: ShardFile) -> Iterator[tuple[str, str, list[int]]]:
    """Each visible file's key, suffix and place. A key ends at the base name's first dot."""
    tar = tarfile.TarFile(fileobj=io.BufferedReader(io.FileIO(file.number, closefd=False)))
    for header in tar:
        folder, slash, base = header.name.rpartition("/")
        stem, _, suffix = base.partition(".")
        if stem and header.isfile():
            yield folder + slash + stem, suffix, [header.offset_data, header.size]
    # tarfile treats a truncated or damaged header as the end of the tar.
    if file.read(tar.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise ValueError(f"it is cut short or damaged at byte {tar.offset}")


def _shape(file: ShardFile, name: str, offset: int, size: int) -> Any:
    """As a table has it: equal for members that can share a batch."""
    if name.endswith(".npy"):
        shape = array_form(name, file.read(offset, min(size, LONGEST_NPY_HEADER)), size)["shape"]
        return ["padded", *shape[1:]] if name.endswith(".t5.npy") else shape
    with reading(name):
        length = min(size, int.from_bytes(file.read(offset, 8), "little"))
        return _prompts.shapes_in(file.read(offset + 8, length))
