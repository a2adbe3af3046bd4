"""The samples of a table's shard: each row's image, caption, label and other cells."""

import io
import json
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from PIL import Image

from ..atomic import is_url
from ..errors import BadItem
from ..folders import names
from ..hashes import combine, hash_text, stamp_file, stamp_member
from ..items import Item, RowId
from . import inputs, samples, spans, text_tables
from .columns import Columns, Span, Table
from .samples import RawSample, ReadOptions, SampleFile, ShardSource
from .zips import Zip, open_zip

# For a table beside zips: from the path that it names to the zip and the name there; None if two zips hold it
Zipped = dict[str, tuple[Zip | None, str]]


@lru_cache(maxsize=8)  # Otherwise each of a file's shards would parse its header or footer again.
def opened(path: str, options: ReadOptions, _version: int) -> Table:
    if names.extension(path) != ".parquet":
        return text_tables.open_table(path, options)
    from .parquet import ParquetTable

    return ParquetTable(path, options)


def in_zip(table: Table, name: str, zipped: Zipped) -> tuple[Zip | None, str] | None:
    """Where the image that a row names lies, unless it is a file of its own."""
    path = table.path_of(name)
    if (own := inputs.in_zip(table.path)) and not table.options.image_root:
        return open_zip(own[0]), posixpath.relpath(path, posixpath.normpath(own[0]))
    return zipped.get(names.composed(path))


@dataclass(frozen=True, kw_only=True)
class TableSource(ShardSource):
    """A shard's table is its `path`. If that is a folder, the table is the shard's one member."""

    zipped: Zipped = field(default_factory=dict)
    taken: set[str] | None = None  # with --split: the rows to read, by what `Table.split_of` gives

    def read(self, shard: Item) -> Iterator[RawSample]:
        table, span = self._table_and_span(shard)
        # A folder's shards have only a number. Those of a table or a zip start with its name.
        table_name = shard.key.rpartition("-")[0] + os.path.splitext("".join(shard.members))[0]
        if is_url(table.path) and inputs.in_zip(table.path) and self.options.images:
            places = (in_zip(table, name, {}) for name in table.image_names(span))
            inputs.prefetch(shard.path, open_zip(shard.path).byte_ranges(each[1] for each in places if each))
        key_prefix = os.path.basename(table_name).replace(".", "_")
        keys: set[str] = set()
        rows = zip(table.rows(span), table.image_hashes(span), strict=False)
        for number, (row, images) in enumerate(rows, span[0]):
            key, key_column = f"{key_prefix}_{number:09d}", 0
            try:
                if isinstance(row, BadItem):
                    raise row
                if self.taken is not None and table.split_of(row) not in self.taken:
                    continue
                name = table.image_name(row)
                if name and (path_key := _key_from_path(shard, table, name)):
                    key, key_column = path_key, hash_text(table.columns.image)
                    while key in keys:  # An image may have several rows.
                        key, key_column = f"{key}_{number}", 2
                    keys.add(key)
                samples.check_names(key)
                sample = self._image_sample(key, table, row, name)
                self._put_other_cells(sample, row, table.columns)
                if self.options.videos and names.is_video(f".{sample.image}"):
                    self._put_span(sample, row, is_repeat=key_column == 2)
                cells = [pair for pair in row.items() if not table.embeds or pair[0] != table.columns.image]
                content = hash_text(json.dumps(cells, default=str))
                sample.row_id = RowId(combine(table_name, number), content, images, key_column)
                if name and _reaches_files(table):
                    sample.file = hash_text(table.path_of(name))
                    sample.glimpse = self._content_hash(table, name, inputs.glimpse)
            except (BadItem, OSError) as error:
                if is_url(table.path) and isinstance(error, OSError):
                    raise  # This is an error of the server.
                sample = RawSample.failed(key, error)
            sample.in_shard = span[1]
            yield sample

    def shard_stamp(self, shard: Item) -> int:
        if not shard.span:
            return inputs.stamp(shard)
        if is_url(shard.path):  # Opening it would fetch its footer again.
            return self.options.hashed_with(inputs.stamp(shard), *shard.span, *self._split())
        table, span = self._table_and_span(shard)
        if inputs.in_zip(table.path) and not self.options.image_root:
            content = combine(stamp_file(shard.path), *shard.members, *span)
        elif table.columns.image and not table.embeds:
            # The rows stand in for the table's date, or one edit would have every image hashed again.
            rows = table.rows(span)
            stamps = [combine(row, self._file_stamp(table, table.image_name(row))) for row in rows]
            content = combine(table.path, span[0], *stamps)
        else:
            files = [self._file_stamp(table, name) for name in table.image_names(span)]
            content = combine(stamp_member(table.path), *span, *files)
        added = [*self._split(), *self._spans(table)]
        return self.options.hashed_with(content, shard.path, table.columns.identity, *added)

    def shard_digest(self, shard: Item) -> int:
        table, span = self._table_and_span(shard)
        files = table.image_names(span) if _reaches_files(table) else []
        # Many rows may name one long video.
        hashes = {name: self._content_hash(table, name) for name in set(files)}
        images = [hashes[name] for name in files]
        embedded = (cell for cell in map(table.image_cell, table.rows(span)) if isinstance(cell, bytes))
        if files and not any(images) and not any(embedded):
            raise BadItem(f"none of its image files can be read, such as {table.path_of(files[0]):.300}")
        # Each of these changes the samples, but not the rows. Most tables have none of them.
        extras = [*self._split(), *self._spans(table), *map(str, table.partition.items())]
        if table.columns.caption and self.options.caption_number(table.columns.caption):
            extras.append(self.options.caption_column)
        if table.drops_late_labels:
            extras.append("no labels")
        # The key of such a path depends on where the table lies.
        outward = (name for name in files if name.startswith("/") or ".." in name.split("/"))
        extras += filter(None, (_key_from_path(shard, table, name) for name in outward))
        return combine(
            table.rows_digest(span), table.columns.identity, span[0], *shard.members, *images, *extras
        )

    def _split(self) -> list[str]:
        return [] if self.taken is None else [f"split {self.split}"]

    def _spans(self, table: Table) -> list[str]:
        """An older featcache ignored these columns, so its shards of them are out of date."""
        return spans.span_columns(table.names) if self.options.reads_frames else []

    def _put_span(self, sample: RawSample, row: dict[str, Any], *, is_repeat: bool) -> None:
        sample.excerpt = spans.excerpt_of(row)
        if sample.excerpt and self.options.keeps_images:
            raise BadItem(
                "a shard that keeps its video would lose its span; pass --no-images, and join the caches"
            )
        if sample.excerpt:
            sample.notes += (
                f"Rows with a span of their video, from {inputs.listed(spans.span_columns(row))}",
            )
        elif is_repeat and not self.options.prompts:
            sample.notes += ("Rows that repeat a video and have no start or end, so get the same frames",)

    def _table_and_span(self, shard: Item) -> tuple[Table, Span]:
        version = inputs.version(shard.files[0])
        if shard.span and version != shard.span[0]:
            raise BadItem("the table changed during the run; run again")
        table = opened(shard.files[0], self.options, version)
        if not shard.span:
            raise BadItem("the table could not be read when the run began; run again")
        return table, shard.span[1:]

    def _file_stamp(self, table: Table, name: str) -> str:
        """The stamp of the image's file, or of the zip that holds it."""
        archive, _ = in_zip(table, name, self.zipped) or (None, "")
        return (
            stamp_member(archive.path if archive else names.as_on_disk(table.path_of(name))) if name else ""
        )

    def _content_hash(
        self, table: Table, name: str, of_file: Callable[[str], int] = inputs.content_hash
    ) -> int:
        archive, member = in_zip(table, name, self.zipped) or (None, "")
        return archive.digest([member]) if archive else of_file(names.as_on_disk(table.path_of(name)))

    def _image_sample(self, key: str, table: Table, row: dict[str, Any], name: str) -> RawSample:
        """A sample that holds only the row's image. `name` is its file, if the row names one."""
        column, cell = table.columns.image, table.image_cell(row)
        if name and ("://" in name or not names.ends_with(name, self.options.extensions)):
            advice = "; a video needs --frames" * (names.is_video(name) and not self.options.videos)
            raise BadItem(f'its "{column}" is {name[:200]}, not the path of an image file{advice}')
        if not column or (not self.options.images and (name or table.embeds)):
            return RawSample(key)
        if cell and isinstance(cell, bytes):
            suffix = self._embedded_suffix(row[column], cell)
            return RawSample(key, {suffix: cell}, suffix)
        if not name:
            found = f"{json.dumps(cell, default=str)[:40]}, not an image or a path" if cell else "empty"
            raise BadItem(f'its "{column}" is {found}')
        if not _reaches_files(table):
            raise BadItem(f"its image, {name[:200]}, is not inside the table; download the data set")
        if not (place := in_zip(table, name, self.zipped)):
            files = [SampleFile.at(names.as_on_disk(table.path_of(name)))]
        elif not place[0]:
            raise BadItem("several zips hold its image; put the zip's name before the path")
        elif not (files := place[0].files(place[1])):
            raise BadItem(f"the zip does not hold its image, {place[1][:200]}")
        return samples.read_sample(key, files, ReadOptions(videos=self.options.videos))

    def _embedded_suffix(self, cell: Any, data: bytes) -> str:
        ending = names.extension(cell.get("path") or "") if isinstance(cell, dict) else ""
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


def _reaches_files(table: Table) -> bool:
    """The files that a table on a server names are not fetched, unless they lie in its zip."""
    return not is_url(table.path) or bool(inputs.in_zip(table.path) or table.options.image_root)


def _key_from_path(shard: Item, table: Table, name: str) -> str:
    """An image's path gives the key only if it lies inside the data's folder. Otherwise this gives ""."""
    is_found = shard.members and not table.options.image_root
    folder, path = posixpath.normpath(shard.path) if is_found else table.folder, table.path_of(name)
    return inputs.sample_key(path[len(folder) + 1 :]) if path.startswith(f"{folder}/") else ""
