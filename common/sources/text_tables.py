"""Tables in text files: CSV and TSV as spreadsheets save them, JSON, and lists of prompts."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

from ..errors import BadItem, UsageError
from ..folders.names import MEDIA_EXTENSIONS, extension
from ..lists import json_rows
from ..lists.json_rows import TextFile
from ..messages import remarks
from .columns import Span, Table, TableRow
from .inputs import open_file
from .samples import ReadOptions

MAX_ARRAY_BYTES = 256 << 20

_HEADER_WITHIN = 20  # lines
_MOST_LINES = 10  # of one caption, where more could as well be rows
_ROWS_LOOKED_AT = 100  # for the columns' names and first values


class TextTable(Table):
    """Each line is one prompt. The other formats replace `_header` and `_rows`.

    A span is (first row, rows, position in the file, line number there).
    """

    def __init__(self, path: str, options: ReadOptions) -> None:
        with _opened(path) as text:
            names = self._header(text, options)
            self._start = text.file.tell(), text.line
            self._head = [row for row in islice(self._rows(text), _ROWS_LOOKED_AT) if isinstance(row, dict)]
        names = names or list(dict.fromkeys(name for row in self._head for name in row))
        if not names:
            raise UsageError(
                f"{path} has no row that can be read. A .jsonl has one JSON object on each line, and a "
                ".json has an array of them."
            )
        super().__init__(path, options, names)

    def examples(self, name: str) -> list[Any]:
        return [row[name] for row in self._head if row.get(name) not in (None, "")]

    def surveyed(self, size: int, names: list[str]) -> Iterator[tuple[Span, list[list[Any]]]]:
        with _opened(self.path, *self._start) as text:
            rows, first, place = self._rows(text), 0, self._start
            while True:
                count, cells = _counted_cells(islice(rows, size), names)
                if not count:
                    return
                yield (first, count, *place), cells
                first, place = first + count, (text.file.tell(), text.line)

    def rows(self, span: Span) -> Iterator[TableRow]:
        _, count, position, line = span
        with _opened(self.path, position, line) as text:
            yield from islice(self._rows(text), count)

    def _header(self, text: TextFile, options: ReadOptions) -> list[str]:
        """Read up to the first row, and give the columns' names. If it gives none, the rows name them."""
        return ["prompt"]

    def _rows(self, text: TextFile) -> Iterator[TableRow]:
        return ({"prompt": line.strip()} for line in text if line.strip())


class JsonLines(TextTable):
    def _header(self, text: TextFile, options: ReadOptions) -> list[str]:
        return []

    def _rows(self, text: TextFile) -> Iterator[TableRow]:
        for value, _, problem in json_rows.line_rows(text):
            is_row = isinstance(value, dict)
            yield value if is_row else BadItem(f"line {text.line} is {problem or 'not a JSON object'}")


class JsonArray(JsonLines):
    """It is held in memory, as reading cannot start in its middle. A span is (first row, rows)."""

    def __init__(self, path: str, options: ReadOptions) -> None:
        if os.path.getsize(path) > MAX_ARRAY_BYTES:
            raise UsageError(f"{path} is larger than the limit of 256 MiB. Save it as .jsonl or .parquet.")
        with _opened(path) as text:
            self._all: list[TableRow] = [
                row.value if isinstance(row.value, dict) else BadItem("its row is not a JSON object")
                for row in json_rows.array_rows(text)
            ]
        super().__init__(path, options)

    def _rows(self, text: TextFile) -> Iterator[TableRow]:
        return iter(self._all)

    def surveyed(self, size: int, names: list[str]) -> Iterator[tuple[Span, list[list[Any]]]]:
        for first in range(0, len(self._all), size):
            yield (first, size), _counted_cells(self.rows((first, size)), names)[1]

    def rows(self, span: Span) -> Iterator[TableRow]:
        return iter(self._all[span[0] : span[0] + span[1]])


class _Header(NamedTuple):
    """A line that may be a CSV's header, if it is split at this delimiter."""

    names: list[str]
    delimiter: str
    position: int  # of the next line in the file
    line: int
    is_known: bool  # whether it has a name that the run looks for
    cell_count: int
    is_spaced: bool  # whether a space follows the delimiter

    @property
    def rank(self) -> tuple[int, ...]:
        has_several = sum(map(bool, self.names)) > 1
        return self.is_known, self.is_known or has_several, -self.line, self.cell_count


class Csv(TextTable):
    def surveyed(self, size: int, names: list[str]) -> Iterator[tuple[Span, list[list[Any]]]]:
        if self._start[1] > 1:
            remarks.append(f"The header of {self.path} is on line {self._start[1]}; the title is not read.")
        yield from super().surveyed(size, names)

    def _header(self, text: TextFile, options: ReadOptions) -> list[str]:
        """It is the first line with a known name, or else with several cells. A title may be above it."""
        csv.field_size_limit(max(csv.field_size_limit(), json_rows.MAX_ROW_CHARACTERS))
        candidates = _header_candidates(text, options)
        if not candidates:
            raise UsageError(f"{text.path} has no header in its first {_HEADER_WITHIN} lines.")
        header = max(candidates, key=lambda each: each.rank)
        # A header with a known name may also have a column such as image.jpg.
        last_line = header.line - 1 if header.is_known else header.line
        for other in candidates:
            if other.delimiter == header.delimiter and other.line <= last_line and _names_a_file(other.names):
                raise UsageError(
                    f"{text.path}, line {other.line}: this is a row, and no header is above it. "
                    f"Add a line that names the columns, such as file_name{header.delimiter}text"
                )
        text.file.seek(header.position)
        text.line, self._header_cells, self._delimiter = header.line, header.names, header.delimiter
        self._separator = re.compile(re.escape(header.delimiter) + ("" if header.is_spaced else "(?! )"))
        named = list(filter(None, header.names))  # pandas leaves its index without a name.
        if len(set(named)) < len(named):
            raise UsageError(f"{text.origin}: two columns have one name. Rename one of them.")
        return named

    def _rows(self, text: TextFile) -> Iterator[TableRow]:
        pending: list[str] = []
        one_line = _reader(iter(pending.pop, None), self._delimiter, strict=True)
        for line in text:
            first = text.line
            pending.append(line)
            try:
                try:
                    cells = next(one_line)
                except (IndexError, csv.Error):  # The row goes on, or has a stray mark.
                    cells = self._quoted_cells(line, text)
            except csv.Error as error:
                yield BadItem(f"line {first} has a stray quotation mark ({error})")
                continue
            filled = _trimmed([cell.strip() for cell in cells])
            if len(filled) > len(self._header_cells):
                yield BadItem(
                    f"line {first} has {len(filled)} cells, and the header {len(self._header_cells)}; "
                    f"put a cell that holds {self._delimiter!r} in quotation marks"
                )
            elif filled and filled != self._header_cells:  # Joined files repeat their header.
                yield {
                    name: cell.strip() for name, cell in zip(self._header_cells, cells, strict=False) if name
                }

    def _quoted_cells(self, line: str, text: TextFile) -> list[str]:
        """The cells of the row that starts with this line. Marks that quote no cell are plain text."""
        lines, first, second = [line], text.line, 0

        def later_lines() -> Iterator[str]:
            nonlocal second
            second = text.file.tell()
            for later in text:
                lines.append(later)
                yield later

        try:
            cells = next(_reader(chain([line], later_lines()), self._delimiter, strict=True))
        except csv.Error as error:
            as_written = [cell.strip() for cell in line.split(self._delimiter)]
            is_plain = self._delimiter == "\t" or not any(re.fullmatch(r'".*"', cell) for cell in as_written)
            if len(lines) > 1 and not (
                self._delimiter == "\t" and 1 < len(as_written) <= len(self._header_cells)
            ):
                raise UsageError(
                    f"{text.path}, line {first}: a quotation mark is not closed ({error}). Fix it there."
                ) from None
            if not is_plain or len(_trimmed(as_written)) > len(self._header_cells):
                raise
            if second:
                text.file.seek(second)
                text.line = first
            return as_written
        if len(lines) > 1 and self._may_be_rows(lines):
            raise UsageError(
                f"{text.path}, line {first}: a quotation mark opens a cell that ends on line {text.line}, "
                'but these lines could be rows too. If they are, write a caption\'s own mark as "" inside a '
                "quoted cell. If they are one caption, save the table as .jsonl or .parquet."
            )
        return cells

    def _may_be_rows(self, lines: list[str]) -> bool:
        """Whether the lines of one row would each be a row, if quotation marks were plain text."""
        rows = [
            self._separator.split(line) for line in lines if line.strip()
        ]  # A comma in prose has a space.
        if len(rows) < 2 or any(map(_names_a_file, rows)):
            return len(rows) > 1 and all(map(_names_a_file, rows))
        if len(self._header_cells) == 1:  # A row of one column could not hold the delimiter.
            return len(rows) > _MOST_LINES or not all(
                self._delimiter in line for line in lines[1:] if line.strip()
            )
        return all(len(cells) == len(self._header_cells) for cells in rows)


def open_table(path: str, options: ReadOptions) -> TextTable:
    """A .txt is a list of prompts, unless most of its first lines name an image, as in Flickr8k's."""
    kinds = {".csv": Csv, ".tsv": Csv, ".jsonl": JsonLines, ".json": JsonArray}
    if extension(path) in kinds:
        return kinds[extension(path)](path, options)
    with _opened(path) as text:
        lines = list(islice(filter(None, (line.replace('"', "").strip() for line in text)), _HEADER_WITHIN))
    cells = ([line.split()[0], *re.split(r"[,;\t|]", line)] for line in lines)
    if 2 * sum(map(_names_a_file, cells)) >= len(lines) > 0:
        return Csv(path, options)
    header = re.split(r"[,;|](?! )|\t", lines[0].lower()) if lines else []
    known = set(header).intersection(options.caption_names)
    if len(header) > 1 and known and (known != {"text"} or len(header) < 4):  # "text" is also a common tag.
        raise UsageError(
            f"{path} starts with a table's header, but a .txt has one prompt on each line. Name it .csv or "
            ".tsv. If that line is a prompt, move it down."
        )
    return TextTable(path, options)


def _counted_cells(rows: Iterable[TableRow], names: list[str]) -> tuple[int, list[list[Any]]]:
    """How many rows there are, and the cells of these columns. A column without a name gives none."""
    cells = [[row.get(name) for name in names] if isinstance(row, dict) else None for row in rows]
    return len(cells), [[row[n] for row in cells if row and name] for n, name in enumerate(names)]


@contextmanager
def _opened(path: str, position: int = 0, line: int = 0) -> Iterator[TextFile]:
    try:
        with open_file(path) as file, json_rows.as_text(file, path) as text:
            text.file.seek(position)
            text.line = line
            yield text
    except ValueError as error:
        raise UsageError(str(error)) from None


def _header_candidates(text: TextFile, options: ReadOptions) -> list[_Header]:
    known = {options.image_column or "file_name", options.label_column or "label", *options.caption_names}
    candidates: list[_Header] = []
    for line in islice(text, _HEADER_WITHIN):
        readings = []
        for delimiter in "\t,;|" if extension(text.path) == ".tsv" else ",;\t|":
            cells = [cell.strip() for cell in next(_reader([line], delimiter, strict=False), [])]
            names, is_known = _trimmed(cells), any(cell.lower() in known for cell in cells)
            if any(one.delimiter == delimiter and len(one.names) == len(names) > 1 for one in candidates):
                return candidates  # This is a row under an earlier header, even if a cell says "text".
            if names:
                is_spaced = delimiter == "\t" or f"{delimiter} " in line
                readings.append(
                    _Header(names, delimiter, text.file.tell(), text.line, is_known, len(cells), is_spaced)
                )
        candidates += readings
    return candidates


def _names_a_file(cells: list[str]) -> bool:
    """Flickr8k numbers an image's captions, as in 1.jpg#0."""
    return any(re.sub(r"#\d+$", "", cell.strip().lower()).endswith(MEDIA_EXTENSIONS) for cell in cells)


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells that a spreadsheet adds at the end of a row."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
