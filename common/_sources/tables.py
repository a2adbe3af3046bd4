"""Shards from the rows of tables, whatever their format."""

import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import xxhash
from PIL import Image

from .._disk.identity import combine, input_stamp
from .._messages import remarks
from ..errors import BadItem, UsageError, cause_of
from ..items import Item, Packed
from . import text_tables
from .columns import NO_IMAGES, Columns, whole_number
from .image_folder import file_hash, file_member
from .samples import VIDEO_WEIGHT, Wanted, caption_bytes, extension, pack, sample_key

_CAPTIONS_ALONE = f" (--image-column {NO_IMAGES} reads the captions alone)"
_TEXT_TABLES = {
    ".csv": text_tables.Csv,
    ".tsv": text_tables.Csv,
    ".jsonl": text_tables.JsonLines,
    ".txt": text_tables.PromptList,
}


class Table(Protocol):
    """One file of rows. A span says where a shard's rows lie, and starts with the number of the first."""

    path: str
    columns: Columns

    def spans(self, size: int) -> Iterator[tuple[int, ...]]: ...

    def rows(self, span: tuple[int, ...]) -> Iterator[text_tables.Row]: ...

    def may_name_files(self, span: tuple[int, ...]) -> bool:
        """False saves reading the rows to find their images' files."""

    def stored_hash(self, span: tuple[int, ...]) -> int | None:
        """A hash of these rows' bytes, where that is quicker than reading them."""


def items(paths: list[str], wanted: Wanted, size: int) -> list[Item]:
    found: list[Item] = []
    uses: dict[str, str] = {}
    for path in paths:
        spans: list[tuple[int, ...]] = [()]  # a file that cannot be opened fails as one shard
        with suppress(BadItem, OSError):
            table, spans = cut(path, wanted, size)
            may_do_without = wanted.prompts and table.columns.image
            uses.setdefault(f"{table.columns}{_CAPTIONS_ALONE if may_do_without else ''}", path)
        if not spans:
            remarks.append(f"{path} has no rows.")
        found += (
            Item(f"{_stem(path)}-{number:05d}.tar", path, span=span) for number, span in enumerate(spans)
        )
    if not found:
        raise UsageError(f"{paths[0]} has no rows.")
    remarks.extend(f"Columns of {path}: {use}" for use, path in uses.items())
    return found


def cut(path: str, wanted: Wanted, size: int) -> tuple[Table, list[tuple[int, ...]]]:
    """The table, and each shard's `Item.span`: the version of the file, then the table's own span."""
    version = _version(path)
    table = _opened(path, wanted, version)
    size = -(-size // VIDEO_WEIGHT) if table.columns.videos else size
    return table, [(version, *span) for span in table.spans(size)]


def named_files(table: Table, span: tuple[int, ...]) -> Iterator[str]:
    """The paths of the images that these rows name."""
    for row in table.rows(span) if table.may_name_files(span) else ():
        with suppress(BadItem):
            if isinstance(row, dict) and (name := _image(table, row)[0]):
                yield _beside(table, name)


@dataclass(frozen=True)
class Tables:
    """A shard's table is its `path`, or its one member where that is a folder."""

    wanted: Wanted

    def unpack(self, shard: Item) -> Iterator[Packed]:
        table, span = self._rows_of(shard)
        folder = shard.path if shard.members else os.path.dirname(shard.path)
        keys: set[str] = set()
        for number, row in enumerate(table.rows(span), span[0]):
            key = f"{_stem(shard.files[0]).replace('.', '_')}_{number:09d}"
            try:
                if isinstance(row, BadItem):
                    raise row
                name, data = _image(table, row)
                if name and (path := _beside(table, name)).startswith(f"{folder}/"):
                    key = sample_key(path[len(folder) + 1 :])
                    while key in keys:  # an image may have several rows
                        key = f"{key}_{number}"
                    keys.add(key)
                yield self._packed(key, table, row, name, data)
            except (BadItem, OSError) as error:
                yield Packed(key, {}, problem=cause_of(error))

    def stamp(self, shard: Item) -> int:
        if not shard.span:
            return input_stamp(shard)
        table, span = self._rows_of(shard)
        files = Item("", "/", members=(table.path, *named_files(table, span)))
        return self.wanted.marked(input_stamp(files), table.columns.identity, *span)

    def digest(self, shard: Item) -> int:
        table, span = self._rows_of(shard)
        if (rows := table.stored_hash(span)) is None:
            hasher = xxhash.xxh3_64()
            for row in table.rows(span):
                hasher.update(json.dumps(row, default=str).encode())
            rows = hasher.intdigest()
        return combine(
            rows, table.columns.identity, span[0], *shard.members, *map(file_hash, named_files(table, span))
        )

    def _rows_of(self, shard: Item) -> tuple[Table, tuple[int, ...]]:
        version = _version(shard.files[0])
        if shard.span and version != shard.span[0]:
            raise BadItem("the table changed during the run; run again")
        table = _opened(shard.files[0], self.wanted, version)
        if not shard.span:
            raise BadItem("the table could not be read when the run began; run again")
        return table, shard.span[1:]

    def _packed(self, key: str, table: Table, row: dict[str, Any], name: str, data: bytes) -> Packed:
        packed = Packed(key, {})
        if data:
            suffix = self._suffix(row[table.columns.image], data)
            packed = Packed(key, {suffix: data}, suffix)
        elif name:
            if "://" in name or not name.lower().endswith(self.wanted.extensions):
                raise BadItem(f'its "{table.columns.image}" is {name[:200]}, not the path of an image file')
            packed = pack(key, [file_member(_beside(table, name))], Wanted(videos=self.wanted.videos))
        elif table.columns.image:
            raise BadItem(f'its "{table.columns.image}" is empty')
        return packed._replace(members={**packed.members, **_described(row, table.columns, self.wanted)})

    def _suffix(self, cell: Any, data: bytes) -> str:
        """For the member that holds an embedded file."""
        ending = extension(cell.get("path") or "") if isinstance(cell, dict) else ""
        if ending in self.wanted.extensions:
            return ending[1:]
        with suppress(OSError, ValueError, Image.DecompressionBombError):
            image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"))
            return "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
        return "mp4" if self.wanted.videos else "jpg"  # the decoder will say what is wrong with it


def _described(row: dict[str, Any], columns: Columns, wanted: Wanted) -> dict[str, bytes]:
    """A row's caption, its label, and its other columns as JSON."""
    members = {}
    if (caption := row.get(columns.caption) if columns.caption else None) is not None:
        members["txt"] = caption_bytes(caption, columns.caption)
    elif wanted.prompts:
        raise BadItem(f'its caption "{columns.caption}" is missing')
    if columns.label:
        if (label := whole_number(value := row.get(columns.label))) is None:
            raise BadItem(
                f'its "{columns.label}" is {json.dumps(value, default=str)[:40]}, not a whole number'
            )
        members["cls"] = str(label).encode()
    others = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
        if name not in (columns.image, columns.caption, columns.label)
    }
    if isinstance(cell := row.get(columns.image), dict) and cell.get("path"):
        others[columns.image] = cell["path"]  # the only trace of an embedded file's name
    if others:
        try:
            members["json"] = json.dumps(others, default=str, ensure_ascii=False).encode()
        except UnicodeError:
            raise BadItem("its row is not UTF-8; save the table as UTF-8") from None
    return members


def _image(table: Table, row: dict[str, Any]) -> tuple[str, bytes]:
    """The name of a row's image or else its bytes. Both are empty if it has none."""
    cell = row.get(table.columns.image) if table.columns.image else None
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return "", cell
    if cell is None:
        return "", b""
    with suppress(UnicodeError):
        if isinstance(cell, str) and b"\0" not in os.fsencode(cell):
            return cell.strip().replace("\\", "/"), b""
    raise BadItem(
        f'its "{table.columns.image}" is {json.dumps(cell, default=str)[:40]}, not an image or a path'
    )


def _beside(table: Table, name: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(table.path), name))


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _version(path: str) -> int:
    stat = os.stat(path)
    return combine(stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=8)  # or each of a file's shards would parse its footer again
def _opened(path: str, wanted: Wanted, version: int) -> Table:
    if extension(path) != ".parquet":
        return _TEXT_TABLES[extension(path)](path, wanted)
    from .parquet import Parquet

    return Parquet(path, wanted)
