"""Shards from the rows of tables in any format, given by name or found as a folder's metadata."""

import io
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from PIL import Image

from ..atomic import is_url
from ..errors import BadItem, UsageError, cause_of
from ..hashes import combine, hash_text, stamp_file, stamp_member
from ..items import Item, RowId
from ..messages import counted, remarks, some
from . import inputs, samples, text_tables, trees
from .columns import Columns, NoSuchColumn, Span, Table
from .samples import RawSample, ReadOptions, SampleFile, ShardSource

_TIME_COLUMNS = {"start", "end", "start_time", "end_time"}
_WHOLE_VIDEO = "Warning: rows that get their video's first frames, as no column chooses a part of it"


# From tables to shards


def items(paths: list[str], options: ReadOptions) -> list[Item]:
    def cut(path: str) -> tuple[Columns | None, list[Span]]:
        with suppress(BadItem, OSError):
            table, spans = _cut(path, options)
            return table.columns, spans
        return None, [()]  # A file that cannot be opened fails as one shard.

    found: list[Item] = []
    first_paths: dict[Columns, str] = {}
    cuts = inputs.map_files(cut, paths)
    for path, name, (columns, spans) in zip(paths, inputs.unique_names(paths), cuts, strict=True):
        if columns:
            first_paths.setdefault(columns, path)
        if not spans:
            remarks.append(f"{path} has no rows.")
        stem = os.path.splitext(name)[0]
        found += (Item(f"{stem}-{number:05d}.tar", path, span=span) for number, span in enumerate(spans))
    if not found:
        raise UsageError(f"{paths[0]} has no rows.")
    for columns, path in first_paths.items():
        keeps_images = options.prompts and options.images and columns.image
        advice = " (--image-column none reads the captions alone)" if keeps_images else ""
        remarks.append(f"Columns of {path}: {columns.identity}{advice}")
    return found


def metadata_items(
    root: str, listing: trees.Listing, options: ReadOptions, zipped: trees.Zipped
) -> list[Item]:
    """Shards from a folder's metadata tables. There are none if it has no table that is of use."""
    if not (names := trees.metadata_tables(listing)):
        return []
    if len(set(map(os.path.dirname, names))) < len(names):
        raise UsageError(f"{root} has two tables for one folder ({some(names[:4], len(names))}). Keep one.")
    has_caption_files = trees.has_captions(listing, options.videos)
    unread = set(trees.paths_in(listing)) - set(names)
    found: list[Item] = []
    for name in names:
        path = os.path.join(root, name)
        try:
            table, spans = _cut(path, options)
            if not table.columns.image or not spans:
                raise NoSuchColumn(f"{path} names no images.")
            if has_caption_files and not table.columns.caption:
                raise NoSuchColumn(f"{path} has no caption column.")
            for span in spans:
                files = list(map(table.path_of, table.image_names(span[1:])))
                if zipped and span == spans[0] and not any(file in zipped for file in files):
                    raise NoSuchColumn(f"{path} names no images in the zips beside it.")
                unread -= {"/".join(zipped.get(file, [file])).removeprefix(f"{root}/") for file in files}
                found.append(Item(f"{len(found):05d}.tar", root, members=(name,), span=span))
        except NoSuchColumn as error:
            needs_table = options.needs_captions or options.image_column or options.caption_column
            if needs_table and not has_caption_files:
                raise
            remarks.append(f"Warning: {error} The folder is read without its tables.")
            return []
        except (BadItem, OSError) as error:
            raise UsageError(f"Cannot read {path}: {cause_of(error)}. Fix it, or move it away.") from None
    inputs.warn_of_splits(root, trees.image_folders(listing, options.extensions))
    remarks.append(f"Columns of {path}: {table.columns.identity}")
    if len(names) > 1:
        remarks.append(f"{counted(len(names), 'table')} go into one cache: {some(names[:3], len(names))}")
    inputs.report_unread(sorted(unread), f"the images with a row in {os.path.basename(path)}")
    return found


def _cut(path: str, options: ReadOptions) -> tuple[Table, list[Span]]:
    """The table, and each shard's `Item.span`: the version of the file, then the table's own span."""
    version = inputs.version(path)
    table = _opened(path, options, version)
    size = math.ceil(options.shard_size / (samples.VIDEO_WEIGHT if table.holds_videos() else 1))
    return table, [(version, *span) for span in table.spans(size)]


@lru_cache(maxsize=8)  # Otherwise each of a file's shards would parse its header or footer again.
def _opened(path: str, options: ReadOptions, _version: int) -> Table:
    if inputs.extension(path) != ".parquet":
        return text_tables.BY_EXTENSION[inputs.extension(path)](path, options)
    from .parquet import ParquetTable

    return ParquetTable(path, options)


# From a shard to its samples


@dataclass(frozen=True, kw_only=True)
class TableSource(ShardSource):
    """A shard's table is its `path`. If that is a folder, the table is the shard's one member."""

    zipped: trees.Zipped = field(default_factory=dict)

    def read(self, shard: Item) -> Iterator[RawSample]:
        table, span = self._table_and_span(shard)
        table_name = os.path.splitext(shard.members[0])[0] if shard.members else shard.key.rpartition("-")[0]
        key_prefix = os.path.basename(table_name).replace(".", "_")
        keys: set[str] = set()
        rows = zip(table.rows(span), table.image_hashes(span), strict=False)
        for number, (row, images) in enumerate(rows, span[0]):
            key, key_column = f"{key_prefix}_{number:09d}", 0
            try:
                if isinstance(row, BadItem):
                    raise row
                name = table.image_name(row)
                if name and (path_key := _key_from_path(shard, table, name)):
                    key, key_column = path_key, hash_text(table.columns.image)
                    while key in keys:  # An image may have several rows.
                        key, key_column = f"{key}_{number}", 2
                    keys.add(key)
                samples.check_names(key)
                sample = self._image_sample(key, table, row, name)
                self._put_other_cells(sample, row, table.columns)
                cells = [pair for pair in row.items() if not table.embeds or pair[0] != table.columns.image]
                content = hash_text(json.dumps(cells, default=str))
                sample.row_id = RowId(combine(table_name, number), content, images, key_column)
                if name and not is_url(table.path):
                    path = table.path_of(name)
                    sample.file, sample.glimpse = hash_text(path), self._content_hash(path, inputs.glimpse)
                if inputs.is_video(f".{sample.image}") and (key_column == 2 or _TIME_COLUMNS & row.keys()):
                    sample.notes += (_WHOLE_VIDEO,)
                yield sample
            except (BadItem, OSError) as error:
                yield RawSample.failed(key, error)

    def shard_stamp(self, shard: Item) -> int:
        if not shard.span:
            return inputs.stamp(shard)
        if is_url(shard.path):  # Opening it would fetch its footer again.
            return self.options.hashed_with(inputs.stamp(shard), *shard.span)
        table, span = self._table_and_span(shard)
        if table.columns.image and not table.embeds:
            # The rows stand in for the table's date, or one edit would have every image hashed again.
            rows = table.rows(span)
            stamps = [combine(row, self._file_stamp(table, table.image_name(row))) for row in rows]
            content = combine(table.path, span[0], *stamps)
        else:
            files = [self._file_stamp(table, name) for name in table.image_names(span)]
            content = combine(stamp_file(table.path), *span, *files)
        return self.options.hashed_with(content, shard.path, table.columns.identity)

    def shard_digest(self, shard: Item) -> int:
        table, span = self._table_and_span(shard)
        names = [] if is_url(table.path) else table.image_names(span)
        images = [self._content_hash(table.path_of(name)) for name in names]
        embedded = (cell for cell in map(table.image_cell, table.rows(span)) if isinstance(cell, bytes))
        if names and not any(images) and not any(embedded):
            raise BadItem(f"none of its image files can be read, such as {table.path_of(names[0]):.300}")
        # Each of these changes the samples, but not the rows. Most tables have none of them.
        extras = []
        if table.columns.caption and self.options.caption_number(table.columns.caption):
            extras.append(self.options.caption_column)
        if table.drops_late_labels:
            extras.append("no labels")
        # The key of such a path depends on where the table lies.
        outward = (name for name in names if name.startswith("/") or ".." in name.split("/"))
        extras += filter(None, (_key_from_path(shard, table, name) for name in outward))
        return combine(
            table.rows_digest(span), table.columns.identity, span[0], *shard.members, *images, *extras
        )

    def _table_and_span(self, shard: Item) -> tuple[Table, Span]:
        version = inputs.version(shard.files[0])
        if shard.span and version != shard.span[0]:
            raise BadItem("the table changed during the run; run again")
        table = _opened(shard.files[0], self.options, version)
        if not shard.span:
            raise BadItem("the table could not be read when the run began; run again")
        return table, shard.span[1:]

    def _file_stamp(self, table: Table, name: str) -> str:
        """The stamp of the image's file, or of the zip that holds it."""
        path = table.path_of(name)
        return stamp_member((self.zipped.get(path) or [path])[0]) if name else ""

    def _content_hash(self, path: str, of_file: Callable[[str], int] = inputs.content_hash) -> int:
        place = self.zipped.get(path)
        return trees.open_zip(place[0]).digest([place[1]]) if place else of_file(path)

    def _image_sample(self, key: str, table: Table, row: dict[str, Any], name: str) -> RawSample:
        """A sample that holds only the row's image. `name` is its file, if the row names one."""
        column, cell = table.columns.image, table.image_cell(row)
        if name and ("://" in name or not name.lower().endswith(self.options.extensions)):
            raise BadItem(f'its "{column}" is {name[:200]}, not the path of an image file')
        if not column or (not self.options.images and (name or table.embeds)):
            return RawSample(key)
        if cell and isinstance(cell, bytes):
            suffix = self._embedded_suffix(row[column], cell)
            return RawSample(key, {suffix: cell}, suffix)
        if not name:
            found = f"{json.dumps(cell, default=str)[:40]}, not an image or a path" if cell else "empty"
            raise BadItem(f'its "{column}" is {found}')
        if is_url(table.path):
            raise BadItem(f"its image, {name[:200]}, is not inside the table; download the data set")
        path = table.path_of(name)
        place = self.zipped.get(path)
        if place == ():
            raise BadItem("several zips hold its image; put the zip's name before the path")
        files = trees.open_zip(place[0]).files(place[1]) if place else [SampleFile.at(path)]
        return samples.read_sample(key, files, ReadOptions(videos=self.options.videos))

    def _embedded_suffix(self, cell: Any, data: bytes) -> str:
        ending = inputs.extension(cell.get("path") or "") if isinstance(cell, dict) else ""
        if ending in self.options.extensions:
            return ending[1:]
        with suppress(OSError, ValueError, Image.DecompressionBombError):
            image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"))
            return "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
        return "mp4" if self.options.videos else "jpg"  # The decoder will say what is wrong with it.

    def _with_late_columns(self, row: dict[str, Any], columns: Columns) -> Columns:
        """The columns are chosen from the first rows, which may lack a caption or a label that this has."""
        if not columns.caption and len(captions := self.options.captions_among(row)) == 1:
            columns = columns._replace(caption=captions[0])
        for name in () if columns.label or self.options.label_column else row:
            if name.lower() == "label" and samples.class_number(row[name]) is not None:
                return columns._replace(label=name)
        return columns

    def _put_other_cells(self, sample: RawSample, row: dict[str, Any], columns: Columns) -> None:
        """Add a row's caption, its label, and the rest as JSON. Only a needed caption can fail the row."""
        columns = self._with_late_columns(row, columns)
        others = {name: value for name, value in row.items() if name != columns.image}
        caption = others.pop(columns.caption, None) if columns.caption else None
        label = others.pop(columns.label, None) if columns.label else None
        if caption is not None:
            with suppress(*[] if self.options.prompts else [BadItem]):
                sample.put_caption(caption, columns.caption, self.options)
        elif self.options.needs_captions:
            raise BadItem(f'its caption "{columns.caption}" is missing')
        if (number := samples.class_number(label)) is not None:
            sample.put("cls", str(number).encode())
        elif label not in (None, ""):
            others[columns.label] = label
        if not isinstance(caption, str | None):
            others[columns.caption] = caption
        if isinstance(cell := row.get(columns.image), dict) and cell.get("path"):
            others[columns.image] = cell["path"]  # An embedded file's name would be lost otherwise.
        if others:
            # Python writes NaN and Infinity, which JSON does not have.
            valid = json.loads(json.dumps(others, default=str), parse_constant=lambda _: None)
            sample.put("json", json.dumps(valid, ensure_ascii=False).encode(errors="backslashreplace"))


def _key_from_path(shard: Item, table: Table, name: str) -> str:
    """An image's path gives the key only if it lies inside the data's folder. Otherwise this gives ""."""
    folder, path = shard.path if shard.members else table.folder, table.path_of(name)
    return inputs.sample_key(path[len(folder) + 1 :]) if path.startswith(f"{folder}/") else ""
