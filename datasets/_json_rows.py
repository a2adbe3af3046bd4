"""Stream the rows of a JSON array or a JSON Lines file, whatever its extension and Unicode encoding."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO, TypeVar

from ._files import StrPath

MAX_ROW_LENGTH = 4 * 2**20
MAX_NESTING = 100
_WINDOW = 2**16
_TOO_LONG = f"a row may be at most {MAX_ROW_LENGTH // 2**20} MiB long"
_TOO_DEEP = f"a row may be nested at most {MAX_NESTING} levels deep"

Row = dict[str, Any]
_Parsed = TypeVar("_Parsed")
# Joined files have a byte-order mark before each part, and DOS tools end a file with Ctrl-Z.
_ROW_START = re.compile("[^\\s,\ufeff\x1a]")
_DECODER = json.JSONDecoder()


def read_rows(path: StrPath, parse: Callable[[Row], _Parsed]) -> Iterator[_Parsed]:
    """Yield `parse(row)` for each row. A ValueError, `parse`'s too, gains the file, the line and the row."""
    with open(path, "rb") as file:
        # Bytes that are not UTF-8 become surrogates, which text_field refuses with their line.
        encoding = json.detect_encoding(file.peek(4)[:4])
        scanner = _Scanner(io.TextIOWrapper(file, encoding, errors="surrogateescape"))
        try:
            yield from map(parse, scanner.rows())
        except ValueError as error:
            row = f" (row {scanner.row})" if scanner.row else ""
            raise ValueError(f"{path}, line {scanner.line}{row}: {error}") from error


def text_field(row: Row, name: str) -> str:
    if name not in row:
        raise ValueError(f'"{name}" is missing; the row has {list(row)}')
    if not isinstance(row[name], str):
        raise ValueError(f'"{name}" must be text, not {json.dumps(row[name]):.60}')
    try:
        row[name].encode()
    except UnicodeEncodeError:
        raise ValueError(f'"{name}" is not valid Unicode. Save the list as UTF-8.') from None
    return row[name]


def path_field(row: Row, name: str) -> str:
    path = text_field(row, name)
    if not path.strip() or "\0" in path:
        raise ValueError(f'"{name}" must name a file, not {path!r:.60}')
    return path.replace("\\", "/")


class _Scanner:
    """A window on the file that grows only for a long row, and the line and row that it has reached."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self.row = 0
        self._file = file
        self._text = ""
        self._place = 0

    def rows(self) -> Iterator[Row]:
        if not self._next_character():
            raise ValueError("the file is empty")
        in_array = False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._place += 1
                continue
            self.row += 1
            row, end = self._decode_row()
            yield row
            self._advance(end)
        if in_array:
            raise ValueError('the file ends before its closing "]": it may have been cut short')

    def _line_at(self, place: int) -> int:
        return self.line + self._text.count("\n", self._place, place)

    def _advance(self, place: int) -> None:
        self.line, self._place = self._line_at(place), place

    def _read_more(self) -> bool:
        """Drop what is done and at least double what is ahead. False at the end of the file."""
        ahead = self._text[self._place :]
        more = self._file.read(max(_WINDOW, len(ahead)))
        self._text, self._place = ahead + more, 0
        return bool(more)

    def _next_character(self) -> str:
        """Move to the next row or bracket and return its first character, or "" at the end of the file."""
        while not (found := _ROW_START.search(self._text, self._place)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _decode_value(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._place)
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
                if reached - self._place > MAX_ROW_LENGTH:
                    raise ValueError(_TOO_LONG) from None
                line = self._line_at(error.pos)
                # The row may only be cut by the window's edge.
                if len(self._text) - self._place > 2 * MAX_ROW_LENGTH or not self._read_more():
                    raise ValueError(
                        f"not valid JSON: {error.msg.removesuffix(' at')} at line {line}"
                    ) from None

    def _decode_row(self) -> tuple[Row, int]:
        row, end = self._decode_value()
        if end - self._place > MAX_ROW_LENGTH:
            raise ValueError(_TOO_LONG)
        if not isinstance(row, dict):
            raise ValueError(f"a row must be a JSON object, not {self._text[self._place : end]:.60}")
        brackets = self._text.count("[", self._place, end) + self._text.count("{", self._place, end)
        if brackets > MAX_NESTING and _is_deeper(row, MAX_NESTING):
            raise ValueError(_TOO_DEEP)
        return row, end


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
