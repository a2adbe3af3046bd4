"""Parquet files, as Hugging Face's datasets and pandas write them, streamed a page at a time."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any
from urllib.parse import unquote

import xxhash

from ..atomic import is_url
from ..errors import BadItem, UsageError, cause_of
from ..lists.json_rows import MAX_ROW_CHARACTERS
from ..messages import size as size_text
from . import inputs
from .columns import Span, Table, TableRow
from .samples import ReadOptions

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError:
    raise UsageError("Reading parquet needs pyarrow: pip install pyarrow") from None

MAX_ROW_GROUP_BYTES = 2 << 30

_BATCH_BYTES = 64 << 20  # of text that is decoded at once
_MOST_CUTS = 64  # of one row group, because each piece is decoded from the start of the group


def holds_samples(path: str) -> bool:
    """Whether a column holds the bytes of images or videos, or the file is a part of a Hive table."""
    if _partition(path):
        return True
    try:
        with inputs.open_file(path) as file:
            return any(_is_file(field.type) for field in pq.read_schema(file))
    except (pa.ArrowException, OSError, UnicodeError):
        return False


class ParquetTable(Table):
    """A span is (first row, rows, first row group, rows to skip in it)."""

    def __init__(self, path: str, options: ReadOptions) -> None:
        self.path = path
        self._metadata: Any = None
        with self._opened() as file:
            self._metadata = file.metadata
            self._column_paths = [file.schema.column(index).path for index in range(len(file.schema))]
            fields = (field for field in file.schema_arrow if not field.name.startswith("__index_level_"))
            self._types = {field.name: field.type for field in fields}
        embedded = [name for name, kind in self._types.items() if _is_file(kind)]
        binary = [name for name, kind in self._types.items() if _holds_bytes(kind)]
        self.partition = {name: value for name, value in _partition(path).items() if name not in self._types}
        super().__init__(path, options, [*self._types, *self.partition], embedded, binary)

    def examples(self, name: str) -> list[Any]:
        if name in self.partition:
            return [0 if name.lower() == "label" and self.partition[name] is None else self.partition[name]]
        if pa.types.is_integer(self._types[name]):
            return [0]
        batch = next(self._batches(range(min(1, self._metadata.num_row_groups)), [name], 100), None)
        return [row[name] for row in (_as_rows(batch) if batch else ()) if row[name] not in (None, "")]

    def _spans(self, size: int) -> Iterator[Span]:
        """Whole row groups, with at least `size` rows in all. Only a large group without images is cut."""
        first = count = 0
        start = 0, 0
        for group in range(self._metadata.num_row_groups):
            rows = self._metadata.row_group(group).num_rows
            step = max(size, rows if self.embeds else -(-rows // _MOST_CUTS))
            for skip in range(0, rows, step):
                start = start if count else (group, skip)
                count += min(step, rows - skip)
                if count >= size:
                    yield first, count, *start
                    first, count = first + count, 0
        if count:
            yield first, count, *start

    def rows(self, span: Span) -> Iterator[TableRow]:
        names = [name for name in self._types if name not in self.columns.unread]
        if self.embeds and not self.options.images and not self.may_name_files(span):
            names.remove(self.columns.image)
        self._prefetch(span, names)
        yield from self._rows(span, names)

    def _rows(self, span: Span, names: list[str]) -> Iterator[dict[str, Any]]:
        _, count, _, skip = span
        for batch in self._batches(self._groups(span), names, 16 if self.embeds else 1024):
            part = batch.slice(min(skip, len(batch)), count)
            skip, count = max(0, skip - len(batch)), count - len(part)
            yield from (row | dict(self.partition) for row in _as_rows(part))
            if not count:
                return
        raise BadItem("the parquet file is damaged (it holds fewer rows than its footer says)")

    def surveyed(self, size: int, names: list[str]) -> Iterator[tuple[Span, list[list[Any]]]]:
        return ((span, [self._values(span, name) for name in names]) for span in self._spans(size))

    def _values(self, span: Span, name: str) -> list[Any]:
        """The footer gives a value that all rows share, so that a file of one split needs no reading."""
        if name not in self._types:
            return [self.partition[name]] if name else []
        known = [chunk.statistics for path, chunk in self._chunks(span) if path == name]
        if known and all(
            each and each.has_min_max and not each.null_count and each.min == each.max for each in known
        ):
            return [each.min for each in known]
        return [row[name] for row in self._rows(span, [name])]

    def may_name_files(self, span: Span) -> bool:
        """Where Hugging Face leaves out an image's bytes, it stores the path of its file."""
        if not self.embeds:
            return bool(self.columns.image)
        for name, chunk in self._chunks(span):
            if name == f"{self.columns.image}.bytes":
                known = chunk.statistics
                if not chunk.is_stats_set or known.null_count != 0 or (known.has_min_max and not known.max):
                    return True
        # Other writers store empty bytes, which the footer does not count. The named file then exists.
        column = f"{self.columns.image}.path"
        if is_url(self.path) or column not in self._column_paths:
            return False
        rows = (row for batch in self._batches(self._groups(span), [column], 1024) for row in _as_rows(batch))
        return any(inputs.exists(self.path_of(name)) for name in map(self.image_name, rows) if name)

    def rows_digest(self, span: Span) -> int:
        """Hash embedded images as they are stored, which is quicker than decoding the rows."""
        if not self.embeds:
            return super().rows_digest(span)
        self._prefetch(span, self._types)
        return self._hash(span)

    def image_hashes(self, span: Span) -> Iterator[int]:
        if not (self.embeds and self.options.images):
            yield from repeat(0)
        for group in self._groups(span):
            if rows := self._metadata.row_group(group).num_rows:
                yield from repeat(self._hash((0, rows, group, 0)), rows)

    def _hash(self, span: Span) -> int:
        hasher = xxhash.xxh3_64()
        with inputs.open_file(self.path) as file:
            for name, chunk in self._chunks(span):
                hasher.update(name.encode())
                start, end = _byte_range(chunk)
                file.seek(start)
                while start < end and (block := file.read(min(end - start, 1 << 20))):
                    hasher.update(block)
                    start += len(block)
        return hasher.intdigest()

    def _prefetch(self, span: Span, names: Collection[str]) -> None:
        """Fetch these columns, or all columns if the images are hashed."""
        is_all, starts = self.embeds and self.options.images, tuple(f"{name}." for name in names)
        chunks = (chunk for path, chunk in self._chunks(span) if is_all or f"{path}.".startswith(starts))
        inputs.prefetch(self.path, map(_byte_range, chunks))

    def _groups(self, span: Span) -> Iterator[int]:
        _, count, group, skip = span
        left = skip + count
        while left > 0:
            yield group
            left -= self._metadata.row_group(group).num_rows
            group += 1

    def _chunks(self, span: Span) -> Iterator[tuple[str, Any]]:
        """Each column's name, and its part of each row group."""
        for group in map(self._metadata.row_group, self._groups(span)):
            yield from zip(self._column_paths, map(group.column, range(group.num_columns)), strict=False)

    def _batches(self, groups: Iterable[int], names: list[str], rows: int) -> Iterator[Any]:
        with self._opened() as file:
            for group in groups:
                if (size := self._metadata.row_group(group).total_byte_size) > MAX_ROW_GROUP_BYTES:
                    raise BadItem(
                        f"row group {group} unpacks to {size_text(size)}, over the limit of 2 GiB; "
                        "write the file with a smaller row_group_size"
                    )
                fitting = max(1, _BATCH_BYTES // self._most_text_in_a_row(group, names, _BATCH_BYTES // rows))
                yield from file.iter_batches(min(rows, fitting), [group], names, use_threads=False)

    def _most_text_in_a_row(self, number: int, names: list[str], harmless: int) -> int:
        """A dictionary stores a repeated text once, so the footer's sizes do not show what the rows take."""
        group, total = self._metadata.row_group(number), 1
        starts = tuple(f"{name}." for name in names if not _holds_bytes(self._types.get(name, pa.binary())))
        for path, chunk in zip(self._column_paths, map(group.column, range(group.num_columns)), strict=False):
            if (
                f"{path}.".startswith(starts)
                and chunk.physical_type == "BYTE_ARRAY"
                and chunk.has_dictionary_page
            ):
                each_row, longest = (
                    -(-chunk.num_values // max(group.num_rows, 1)),
                    chunk.total_uncompressed_size,
                )
                if longest * each_row > harmless:
                    with self._opened(read_dictionary=[path]) as file:
                        first = next(file.iter_batches(1, [number], [path], use_threads=False), None)
                    longest = _longest_entry(first.column(0)) if first else 0
                if (
                    longest * each_row > MAX_ROW_CHARACTERS
                    and longest * chunk.num_values > MAX_ROW_GROUP_BYTES
                ):
                    raise BadItem(
                        f'"{path}" has a text of {size_text(longest)}, so row group {number} may unpack to '
                        "more than the limit of 2 GiB; shorten that text"
                    )
                total += longest * each_row
        return total

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        with inputs.open_file(self.path) as raw:
            try:
                yield pq.ParquetFile(
                    raw, metadata=self._metadata, buffer_size=1 << 20, pre_buffer=False, **options
                )
            except MemoryError:
                raise
            except (pa.ArrowException, OSError, UnicodeError) as error:
                if getattr(error, "filename", None):  # This is an error of the server, not of the file.
                    raise
                raise BadItem(f"the parquet file is damaged or cut short ({cause_of(error)})") from None


def _partition(path: str) -> dict[str, Any]:
    """Hive, Spark and pandas store a partition's column only in the names of folders, such as label=3."""
    folders = re.search(r"((?:/[^/=]+=[^/]*)*)/[^/]*$", path)
    pairs = (unquote(folder).split("=", 1) for folder in folders[1].split("/")[1:]) if folders else ()
    nulls = {"__HIVE_DEFAULT_PARTITION__": None}
    return {
        name: int(text) if re.fullmatch(r"-?\d{1,18}", text) else nulls.get(text, text)
        for name, text in pairs
    }


def _longest_entry(column: Any) -> int:
    """The longest text in the dictionary of a column, which may lie within lists and structs."""
    while not pa.types.is_dictionary(column.type):
        if not column.type.num_fields:
            return 0
        column = column.field(0) if pa.types.is_struct(column.type) else column.values
    return pc.max(pc.binary_length(column.dictionary)).as_py() or 0


def _byte_range(chunk: Any) -> tuple[int, int]:
    """Where a column's part of a row group starts and ends in the file."""
    start = max(0, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _as_rows(batch: Any) -> list[dict[str, Any]]:
    columns = {
        name: _values_of(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }
    return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]


def _values_of(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return list(map(_value, column))


def _value(cell: Any) -> Any:
    """A cell that Python cannot hold, such as a date past 9999, counts as empty. Invalid text stays so."""
    try:
        return cell.as_py()
    except (ValueError, OverflowError):
        is_text = "String" in type(cell).__name__
        return bytes(cell.as_buffer()).decode(errors="surrogateescape") if is_text else None


def _is_file(kind: Any) -> bool:
    """Whether this type is bytes, or Hugging Face's {bytes, path}."""
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return "binary" in str(kind) and not kind.num_fields


def _holds_bytes(kind: Any) -> bool:
    return _is_file(kind) or any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))
