"""Shards from the rows of tables in any format, given by name or found as a folder's metadata."""

import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import xxhash
from PIL import Image

from ..errors import BadItem, UsageError, cause_of
from ..hashes import combine, hash_text
from ..items import Item, RowId
from ..messages import counted, remarks, some
from . import inputs, samples, text_tables, trees
from .names import extension, is_video, path_under, prefixes, report_unread, sample_key, stem, warn_of_splits
from .samples import Columns, NoSuchColumn, Packed, SampleFile, TableRow, Wanted

_CAPTIONS_ALONE = f" (--image-column {samples.NONE} reads the captions alone)"
_TIMES = {"start", "end", "start_time", "end_time"}
_WHOLE_VIDEO = ("Warning: rows that get their video's first frames, as no column chooses a part of it",)
_TEXT_TABLES = {
    ".csv": text_tables.Csv,
    ".tsv": text_tables.Csv,
    ".jsonl": text_tables.JsonLines,
    ".json": text_tables.JsonArray,
    ".txt": text_tables.PromptList,
}


class Table(Protocol):
    """One file of rows. A span says where a shard's rows are, and starts with the number of the first row."""

    path: str
    columns: Columns
    embeds: bool  # whether the image column holds the images themselves

    def spans(self, size: int) -> Iterator[tuple[int, ...]]: ...

    def rows(self, span: tuple[int, ...]) -> Iterator[TableRow]: ...

    def may_name_files(self, span: tuple[int, ...]) -> bool:
        """If not, the rows need not be read to find the files of their images."""

    def stored_hash(self, span: tuple[int, ...]) -> int | None:
        """A hash of these rows' bytes, where that is quicker than reading the rows."""

    def image_hashes(self, span: tuple[int, ...]) -> Iterator[int]:
        """For each row, a hash that covers its embedded images in every column. 0 if none are read."""


# From tables to shards


def items(paths: list[str], wanted: Wanted, size: int) -> list[Item]:
    found: list[Item] = []
    first_paths: dict[str, str] = {}  # for each choice of columns

    def cut(path: str) -> tuple[Columns | None, list[tuple[int, ...]]]:
        with suppress(BadItem, OSError):
            table, spans = _cut(path, wanted, size)
            return table.columns, spans
        return None, [()]  # a file that cannot be opened fails as one shard

    for path, prefix, (columns, spans) in zip(paths, prefixes(paths), inputs.each(cut, paths), strict=True):
        if columns:
            advice = _CAPTIONS_ALONE if wanted.prompts and wanted.images and columns.image else ""
            first_paths.setdefault(f"{columns}{advice}", path)
        if not spans:
            remarks.append(f"{path} has no rows.")
        found += (
            Item(f"{prefix}{stem(path)}-{number:05d}.tar", path, span=one) for number, one in enumerate(spans)
        )
    if not found:
        raise UsageError(f"{paths[0]} has no rows.")
    remarks.extend(f"Columns of {path}: {choice}" for choice, path in first_paths.items())
    return found


def metadata_items(
    root: str, listing: trees.Listing, wanted: Wanted, size: int, zipped: Mapping[str, str]
) -> list[Item]:
    """Shards from a folder's metadata tables. Empty if it has none, or if they are of no use."""
    if not (names := trees.metadata_tables(listing)):
        return []
    if len(set(map(os.path.dirname, names))) < len(names):
        raise UsageError(f"{root} has two tables for one folder ({some(names[:4], len(names))}). Keep one.")
    has_caption_files = trees.has_captions(listing, wanted.videos)
    unread = set(trees.paths_in(listing)) - set(names)
    found: list[Item] = []
    for name in names:
        path = os.path.join(root, name)
        try:
            table, spans = _cut(path, wanted, size)
            if not table.columns.image or not spans:
                raise NoSuchColumn(f"{path} names no images.")
            if has_caption_files and not table.columns.caption:
                raise NoSuchColumn(f"{path} has no caption column.")
            if zipped and not any(file in zipped for file in _named_files(table, spans[0][1:])):
                raise NoSuchColumn(f"{path} names no images in the zips beside it.")
            for span in spans:
                files = _named_files(table, span[1:])
                unread.difference_update(zipped.get(file, file)[len(root) + 1 :] for file in files)
                found.append(Item(f"{len(found):05d}.tar", root, members=(name,), span=span))
        except NoSuchColumn as error:
            if not has_caption_files and (
                wanted.needs_captions or wanted.image_column or wanted.caption_column
            ):
                raise
            remarks.append(f"Warning: {error} The folder is read without its tables.")
            return []
        except (BadItem, OSError) as error:
            raise UsageError(f"Cannot read {path}: {cause_of(error)}. Fix it, or move it away.") from None
    warn_of_splits(root, trees.image_folders(listing, Wanted(videos=wanted.videos)))
    remarks.append(f"Columns of {path}: {table.columns}")
    if len(names) > 1:
        remarks.append(f"{counted(len(names), 'table')} go into one cache: {some(names[:3], len(names))}")
    report_unread(sorted(unread), f"the images with a row in {os.path.basename(path)}")
    return found


def _cut(path: str, wanted: Wanted, size: int) -> tuple[Table, list[tuple[int, ...]]]:
    """The table, and each shard's `Item.span`: the version of the file, then the table's own span."""
    version = inputs.version(path)
    table = _opened(path, wanted, version)
    size = math.ceil(size / samples.VIDEO_WEIGHT) if table.columns.videos else size
    return table, [(version, *span) for span in table.spans(size)]


@lru_cache(maxsize=8)  # otherwise each of a file's shards would parse its header or footer again
def _opened(path: str, wanted: Wanted, _version: int) -> Table:
    if extension(path) != ".parquet":
        return _TEXT_TABLES[extension(path)](path, wanted)
    from .parquet import ParquetTable

    return ParquetTable(path, wanted)


# From a shard to its samples


class TableUnpacker(NamedTuple):
    """A shard's table is its `path`. If that is a folder, the table is the shard's one member."""

    wanted: Wanted
    zipped: Mapping[str, str] = {}  # see `trees.unzipped`

    def unpack(self, shard: Item) -> Iterator[Packed]:
        table, span = self._table_and_span(shard)
        folder = shard.path if shard.members else path_under(shard.path, "..")
        keys: set[str] = set()
        table_name = os.path.splitext(shard.members[0])[0] if shard.members else shard.key.rpartition("-")[0]
        rows = zip(table.rows(span), table.image_hashes(span), strict=False)
        for number, (row, images) in enumerate(rows, span[0]):
            key, key_column = f"{os.path.basename(table_name).replace('.', '_')}_{number:09d}", 0
            try:
                if isinstance(row, BadItem):
                    raise row
                name, data = _image_cell(table, row)
                if name and (path := _path_of(table, name)).startswith(f"{folder}/"):
                    key, key_column = sample_key(path[len(folder) + 1 :]), hash_text(table.columns.image)
                    while key in keys:  # an image may have several rows
                        key, key_column = f"{key}_{number}", 2
                    keys.add(key)
                cells = [pair for pair in row.items() if not table.embeds or pair[0] != table.columns.image]
                content = hash_text(json.dumps(cells, default=str))
                row_id = RowId(combine(table_name, number), content, images, key_column)
                image = self._packed_image(key, table, row, name, data)._replace(row_id=row_id)
                if is_video(name or f".{image.image}") and self.wanted.images:
                    image = image._replace(notes=_WHOLE_VIDEO * bool(key_column == 2 or _TIMES & row.keys()))
                yield samples.with_members(image, self._other_members(row, table.columns))
            except (BadItem, OSError) as error:
                yield Packed(key, {}, problem=cause_of(error))

    def stamp(self, shard: Item) -> int:
        if not shard.span:
            return inputs.stamp(shard)
        if inputs.is_url(shard.path):  # without opening it, which would fetch its footer again
            return self.wanted.hashed_with(inputs.stamp(shard), *shard.span)
        table, span = self._table_and_span(shard)
        files = Item("", "/", members=(table.path, *self._files_on_disk(table, span)))
        return self.wanted.hashed_with(inputs.stamp(files), table.columns.identity, *span)

    def digest(self, shard: Item) -> int:
        table, span = self._table_and_span(shard)
        if (rows := table.stored_hash(span)) is None:
            hasher = xxhash.xxh3_64()
            for row in table.rows(span):
                hasher.update(json.dumps(row, default=str).encode())
            rows = hasher.intdigest()
        images = map(self._content_hash, _named_files(table, span))
        is_from_list = table.columns.caption and self.wanted.place_in(table.columns.caption)
        place = [self.wanted.caption_column] if is_from_list else []
        return combine(rows, table.columns.identity, span[0], *shard.members, *images, *place)

    def is_unmounted(self, shard: Item) -> bool:
        """Whether the rows name image files, and none of their folders can be seen."""
        folders = set(map(os.path.dirname, self._files_on_disk(*self._table_and_span(shard), surely=True)))
        return bool(folders) and not any(map(inputs.has_entries, folders))

    def _files_on_disk(self, table: Table, span: tuple[int, ...], *, surely: bool = False) -> Iterator[str]:
        files = _named_files(table, span, surely=surely)
        return (trees.in_zip(self.zipped[file])[0] if self.zipped.get(file) else file for file in files)

    def _content_hash(self, path: str) -> int:
        if not self.zipped.get(path):
            return inputs.content_hash(path)
        archive, name = trees.in_zip(self.zipped[path])
        return trees.ZipTree(archive).digest(Item("", archive, members=(name,)))

    def _files_of(self, path: str) -> list[SampleFile]:
        if path not in self.zipped:
            return [SampleFile.at(path)]
        if not self.zipped[path]:
            raise BadItem("several zips hold its image; put the zip's name before the path")
        archive, name = trees.in_zip(self.zipped[path])
        return trees.ZipTree(archive).files(name)

    def _table_and_span(self, shard: Item) -> tuple[Table, tuple[int, ...]]:
        version = inputs.version(shard.files[0])
        if shard.span and version != shard.span[0]:
            raise BadItem("the table changed during the run; run again")
        table = _opened(shard.files[0], self.wanted, version)
        if not shard.span:
            raise BadItem("the table could not be read when the run began; run again")
        return table, shard.span[1:]

    def _packed_image(self, key: str, table: Table, row: dict[str, Any], name: str, data: bytes) -> Packed:
        if name and ("://" in name or not name.lower().endswith(self.wanted.extensions)):
            raise BadItem(f'its "{table.columns.image}" is {name[:200]}, not the path of an image file')
        if not self.wanted.images and (name or table.embeds):
            return Packed(key, {})
        if data:
            suffix = self._embedded_suffix(row[table.columns.image], data)
            return Packed(key, {suffix: data}, suffix)
        if name and inputs.is_url(table.path):
            raise BadItem(f"its image, {name[:200]}, is not inside the table; download the data set")
        if name:
            return samples.pack(key, self._files_of(_path_of(table, name)), Wanted(videos=self.wanted.videos))
        if table.columns.image:
            raise BadItem(f'its "{table.columns.image}" is empty')
        return Packed(key, {})

    def _embedded_suffix(self, cell: Any, data: bytes) -> str:
        ending = extension(cell.get("path") or "") if isinstance(cell, dict) else ""
        if ending in self.wanted.extensions:
            return ending[1:]
        with suppress(OSError, ValueError, Image.DecompressionBombError):
            image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"))
            return "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
        return "mp4" if self.wanted.videos else "jpg"  # the decoder will say what is wrong with it

    def _with_late_columns(self, row: dict[str, Any], columns: Columns) -> Columns:
        """The columns are chosen from the first rows, which may lack a caption or a label that this has."""
        if not columns.caption and len(captions := self.wanted.captions_among(row)) == 1:
            columns = columns._replace(caption=captions[0])
        for name in row if not (columns.label or self.wanted.label_column) else ():
            if name.lower() == "label" and samples.class_number(row[name]) is not None:
                return columns._replace(label=name)
        return columns

    def _other_members(self, row: dict[str, Any], columns: Columns) -> dict[str, bytes]:
        """A row's caption, its label, and the rest as JSON. Only a caption that the run needs can fail it."""
        columns = self._with_late_columns(row, columns)
        members, others = {}, {name: value for name, value in row.items() if name != columns.image}
        caption, label = (
            others.pop(name, None) if name else None for name in (columns.caption, columns.label)
        )
        if caption is None and self.wanted.needs_captions:
            raise BadItem(f'its caption "{columns.caption}" is missing')
        with suppress(*[] if self.wanted.prompts else [BadItem]):
            if caption is not None:
                members["txt"] = samples.caption_bytes(caption, columns.caption, self.wanted)
        if (number := samples.class_number(label)) is not None:
            members["cls"], label = str(number).encode(), None
        if label not in (None, ""):
            others[columns.label] = label
        if not isinstance(caption, str | None):
            others[columns.caption] = caption
        if isinstance(cell := row.get(columns.image), dict) and cell.get("path"):
            others[columns.image] = cell["path"]  # an embedded file's name would be lost otherwise
        if others:
            # Python writes NaN and Infinity, which JSON does not have.
            valid = json.loads(json.dumps(others, default=str), parse_constant=lambda _: None)
            members["json"] = json.dumps(valid, ensure_ascii=False).encode(errors="backslashreplace")
        return members


def _named_files(table: Table, span: tuple[int, ...], *, surely: bool = False) -> Iterator[str]:
    """The paths of the images that these rows name. Only `surely` finds all that do not exist."""
    if inputs.is_url(table.path):
        return
    for row in table.rows(span) if surely or table.may_name_files(span) else ():
        with suppress(BadItem):
            if isinstance(row, dict) and (name := _image_cell(table, row)[0]):
                yield _path_of(table, name)


def _image_cell(table: Table, row: dict[str, Any]) -> tuple[str, bytes]:
    """The name of a row's image, or else its bytes. Both are empty if the row has no image."""
    cell = row.get(table.columns.image) if table.columns.image else None
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if cell is None or isinstance(cell, bytes):
        return "", cell or b""
    with suppress(UnicodeError):
        if isinstance(cell, str) and b"\0" not in os.fsencode(cell):
            return cell.strip(), b""
    raise BadItem(
        f'its "{table.columns.image}" is {json.dumps(cell, default=str)[:40]}, not an image or a path'
    )


def _path_of(table: Table, name: str) -> str:
    return path_under(os.path.dirname(table.path), name)
