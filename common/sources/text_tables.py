"""Tables in text files: CSV and TSV as spreadsheets save them, JSON, and lists of prompts."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from typing import Any, TextIO

from ..errors import BadItem, UsageError
from ..messages import remarks
from . import inputs
from .names import MEDIA_EXTENSIONS, extension
from .samples import TableRow, Wanted, choose_columns, encoding_of

MAX_LINE_CHARACTERS = 4 << 20
MAX_ARRAY_BYTES = 256 << 20

_HEADER_WITHIN = 20  # lines
_ROWS_LOOKED_AT = 100  # for the columns' names and first values


class _Lines:
    """A text's lines, with their numbers. Iterating over the file itself would disable `tell`."""

    def __init__(self, path: str, file: TextIO, number: int) -> None:
        self.path, self.file, self.number = path, file, number

    def __iter__(self) -> Iterator[str]:
        while line := self.file.readline(MAX_LINE_CHARACTERS + 1):
            self.number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise UsageError(f"{self.path}, line {self.number}: it is longer than the limit of 4 MiB.")
            if "\0" in line:
                raise UsageError(
                    f"{self.path}, line {self.number}: this is not UTF-8 text. Save it as UTF-8."
                )
            yield line.lstrip("\ufeff").rstrip("\x1a")  # joined files have these marks in the middle too

    @property
    def place(self) -> tuple[int, int]:
        return self.file.tell(), self.number


class PromptList:
    """One prompt on each line. The other text tables replace `_header` and `_rows`.

    A span is (first row, rows, position in the file, line number there).
    """

    embeds = False

    def __init__(self, path: str, wanted: Wanted) -> None:
        self.path = path
        with self._lines(0, 0) as lines:
            names = self._header(lines, wanted)
            self._start = lines.place
            head = [row for row in islice(self._rows(lines), _ROWS_LOOKED_AT) if isinstance(row, dict)]

        self._choose_columns(names, head, wanted)

    def _choose_columns(self, names: list[str], head: list[dict[str, Any]], wanted: Wanted) -> None:
        def examples(name: str) -> list[Any]:
            return [row[name] for row in head if row.get(name) not in (None, "")]

        names = names or list(dict.fromkeys(name for row in head for name in row))
        if not names:
            raise UsageError(
                f"{self.path} has no row that can be read. A .jsonl has one JSON object on each line, and a "
                ".json has an array of them."
            )
        self.columns = choose_columns(self.path, names, wanted, examples)

    def spans(self, size: int) -> Iterator[tuple[int, ...]]:
        with self._lines(*self._start) as lines:
            if lines.number > 1:
                remarks.append(f"The header of {self.path} is on line {lines.number}; the title is not read.")
            rows, first, place = self._rows(lines), 0, self._start
            while count := sum(1 for _ in islice(rows, size)):
                yield first, count, *place
                first, place = first + count, lines.place

    def rows(self, span: tuple[int, ...]) -> Iterator[TableRow]:
        _, count, *place = span
        with self._lines(*place) as lines:
            yield from islice(self._rows(lines), count)

    def may_name_files(self, span: tuple[int, ...]) -> bool:
        return bool(self.columns.image)

    def stored_hash(self, span: tuple[int, ...]) -> int | None:
        return None

    def image_hashes(self, span: tuple[int, ...]) -> Iterator[int]:
        return repeat(0)

    def _header(self, lines: _Lines, wanted: Wanted) -> list[str]:
        return ["prompt"]

    def _rows(self, lines: _Lines) -> Iterator[TableRow]:
        return ({"prompt": line.strip()} for line in lines if line.strip())

    @contextmanager
    def _lines(self, position: int, number: int) -> Iterator[_Lines]:
        """Bytes that are not UTF-8 become surrogates, so that only their row fails."""
        with inputs.open_file(self.path) as raw:
            file = io.TextIOWrapper(raw, encoding_of(raw.peek(4)[:4]), errors="surrogateescape")
            file.seek(position)
            try:
                yield _Lines(self.path, file, number)
            except UnicodeError as error:
                raise UsageError(f"{self.path} is not valid text ({error}). Save it as UTF-8.") from None


class JsonLines(PromptList):
    def _header(self, lines: _Lines, wanted: Wanted) -> list[str]:
        return []

    def _rows(self, lines: _Lines) -> Iterator[TableRow]:
        for line in filter(str.strip, lines):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                yield BadItem(f"line {lines.number} is not valid JSON ({getattr(error, 'msg', error)})")
            else:
                yield row if isinstance(row, dict) else BadItem(f"line {lines.number} is not a JSON object")


class JsonArray(PromptList):
    """It is held in memory. A span is (first row, rows)."""

    def __init__(self, path: str, wanted: Wanted) -> None:
        if inputs.size(path) > MAX_ARRAY_BYTES:
            raise UsageError(f"{path} is larger than the limit of 256 MiB. Save it as .jsonl or .parquet.")
        try:
            rows = json.loads(inputs.read(path))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON ({error}). Name JSON Lines .jsonl.") from None
        self.path, self._all = path, rows if isinstance(rows, list) else []
        self._choose_columns(
            [], [row for row in self._all[:_ROWS_LOOKED_AT] if isinstance(row, dict)], wanted
        )

    def spans(self, size: int) -> Iterator[tuple[int, ...]]:
        return ((first, min(size, len(self._all) - first)) for first in range(0, len(self._all), size))

    def rows(self, span: tuple[int, ...]) -> Iterator[TableRow]:
        rows = self._all[span[0] : span[0] + span[1]]
        return (row if isinstance(row, dict) else BadItem("its row is not a JSON object") for row in rows)


class Csv(PromptList):
    _long_row = 0  # the line of the first row that spans several

    def spans(self, size: int) -> Iterator[tuple[int, ...]]:
        yield from super().spans(size)
        if self._long_row:
            remarks.append(
                f"Warning: quoted cells of {self.path} span lines, first at line {self._long_row}."
            )

    def _header(self, lines: _Lines, wanted: Wanted) -> list[str]:
        """The first line that has a known column name, or else several cells. A title may be above it."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        known = {wanted.image_column or "file_name", wanted.label_column or "label", *wanted.caption_names}
        candidates: list[tuple[Any, list[str], str, tuple[int, int]]] = []
        for line in islice(lines, _HEADER_WITHIN):
            by_delimiter = {
                delimiter: [cell.strip() for cell in next(_reader([line], delimiter, strict=False), [])]
                for delimiter in ("\t,;|" if extension(self.path) == ".tsv" else ",;\t|")
            }
            if any(
                len(_trimmed(by_delimiter[delimiter])) == len(names) > 1
                for _, names, delimiter, _ in candidates
            ):
                break  # a row under an earlier header, even if one of its cells says "text"
            for delimiter, cells in by_delimiter.items():
                if names := _trimmed(cells):
                    is_known = any(name.lower() in known for name in names)
                    rank = is_known, is_known or sum(map(bool, names)) > 1, -lines.number, len(cells)
                    candidates.append((rank, names, delimiter, lines.place))
        if not candidates:
            raise UsageError(f"{self.path} has no header in its first {_HEADER_WITHIN} lines.")
        rank, self._names, self._delimiter, (position, lines.number) = max(candidates, key=lambda one: one[0])
        lines.file.seek(position)
        named = list(filter(None, self._names))  # pandas leaves its index without a name
        for _, cells, delimiter, (_, number) in candidates:
            # A header with a known name may also have a column such as image.jpg.
            if delimiter == self._delimiter and number <= lines.number - rank[0] and _names_a_file(cells):
                raise UsageError(
                    f"{self.path}, line {number}: this is a row, and no header is above it. "
                    f"Add a line that names the columns, such as file_name{delimiter}text"
                )
        if len(set(named)) < len(named):
            raise UsageError(
                f"{self.path}, line {lines.number}: two columns have one name. Rename one of them."
            )
        return named

    def _rows(self, lines: _Lines) -> Iterator[TableRow]:
        own: list[str] = []  # the lines of the current row

        def noted() -> Iterator[str]:
            for line in lines:
                own.append(line)
                yield line

        reader = _reader(noted(), self._delimiter, strict=True)
        while True:
            own.clear()
            first = lines.number + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if lines.number > first:  # the cell has taken in later rows
                    raise UsageError(
                        f"{self.path}, line {first}: a quotation mark is not closed ({error}). Fix it there."
                    ) from None
                yield BadItem(f"line {first} has a stray quotation mark ({error})")
                continue
            if lines.number > first:
                self._long_row = self._long_row or first
                if self._may_be_rows(own):
                    raise UsageError(
                        f"{self.path}, line {first}: a quotation mark opens a cell that takes in the rows up "
                        f'to line {lines.number}. Write a caption\'s own mark as "" inside a quoted cell.'
                    )
            filled = _trimmed([cell.strip() for cell in cells])
            if len(filled) > len(self._names):
                yield BadItem(
                    f"line {first} has {len(filled)} cells, and the header {len(self._names)}; "
                    f"put a cell that holds {self._delimiter!r} in quotation marks"
                )
            elif filled and filled != self._names:  # joined files repeat their header
                yield {name: cell.strip() for name, cell in zip(self._names, cells, strict=False) if name}

    def _may_be_rows(self, lines: list[str]) -> bool:
        """Whether the lines of one row would each be a row, if quotation marks were plain text."""
        rows = [line.split(self._delimiter) for line in lines if line.strip()]
        if any(map(_names_a_file, rows)):
            return len(rows) > 1 and all(map(_names_a_file, rows))
        is_enough = len(rows) > (1 if self._delimiter == "\t" else 2)  # commas are common in captions
        return is_enough and all(len(cells) == len(self._names) > 1 for cells in rows)


def _names_a_file(cells: list[str]) -> bool:
    return any(cell.strip().lower().endswith(MEDIA_EXTENSIONS) for cell in cells)


def _reader(lines: Any, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells that a spreadsheet adds at the end of a row."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
