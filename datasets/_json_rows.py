"""Stream the rows of a JSON array or a JSON Lines file, whatever its extension and Unicode encoding."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from ._files import StrPath

MAX_ROW_LENGTH = 4 * 2**20
MAX_NESTING = 100

Row = dict[str, Any]
_Parsed = TypeVar("_Parsed")
# Joined files have a byte-order mark before each part, and DOS tools end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile("[\\s,\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


def read_rows(path: StrPath, parse: Callable[[Row], _Parsed]) -> Iterator[_Parsed]:
    """Yield `parse(row)` for each row. A ValueError, `parse`'s too, gains the file, the line and the row."""
    with open(path, "rb") as file:
        scanner = _Scanner(file)
        try:
            yield from map(parse, scanner.rows())
        except UnicodeDecodeError as error:
            line = scanner.last_line() + error.object[: error.start].count(b"\n")
            raise ValueError(f"{path}, line {line}: not {error.encoding} text. Save it as UTF-8.") from error
        except ValueError as error:
            raise ValueError(f"{path}, line {scanner.line} (row {scanner.row}): {error}") from error


def text_field(row: Row, name: str) -> str:
    if name not in row:
        raise ValueError(f'"{name}" is missing; the row has {list(row)}')
    if not isinstance(row[name], str):
        raise ValueError(f'"{name}" must be text, not {json.dumps(row[name]):.60}')
    return row[name]


def path_field(row: Row, name: str) -> str:
    path = text_field(row, name)
    if not path.strip() or "\0" in path:
        raise ValueError(f'"{name}" must name a file, not {path!r:.60}')
    return path.replace("\\", "/")


class _Scanner:
    """A window on the file that always reaches further ahead than the longest row allowed."""

    def __init__(self, file: IO[bytes]) -> None:
        self.line = 1
        self.row = 0
        self._file = file
        self._text = ""
        self._place = 0
        self._ended = False
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)

    def rows(self) -> Iterator[Row]:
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

    def last_line(self) -> int:
        return self._line_at(len(self._text))

    def _line_at(self, place: int) -> int:
        return self.line + self._text.count("\n", self._place, place)

    def _advance(self, place: int) -> None:
        self.line, self._place = self._line_at(place), place

    def _next_character(self) -> str:
        """Move to the next row or bracket and return its first character, or "" at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._place)
            self._advance(gap.end() if gap else self._place)
            if self._ended or len(self._text) - self._place > MAX_ROW_LENGTH:
                return self._text[self._place : self._place + 1]
            chunk = self._file.read(MAX_ROW_LENGTH)
            self._ended = not chunk
            self._text = self._text[self._place :] + self._decoder.decode(chunk, final=self._ended)
            self._place = 0

    def _decode_row(self) -> tuple[Row, int]:
        too_long = f"a row may be at most {MAX_ROW_LENGTH // 2**20} MiB long"
        too_deep = f"a row may be nested at most {MAX_NESTING} levels deep"
        try:
            row, end = _DECODER.raw_decode(self._text, self._place)
        except RecursionError:
            raise ValueError(too_deep) from None
        except json.JSONDecodeError as error:
            reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self._place > MAX_ROW_LENGTH:
                raise ValueError(too_long) from None
            cause = error.msg.removesuffix(" at")
            raise ValueError(f"not valid JSON: {cause} at line {self._line_at(error.pos)}") from None
        if end - self._place > MAX_ROW_LENGTH:
            raise ValueError(too_long)
        if not isinstance(row, dict):
            raise ValueError(f"a row must be a JSON object, not {self._text[self._place : end]:.60}")
        brackets = self._text.count("[", self._place, end) + self._text.count("{", self._place, end)
        if brackets > MAX_NESTING and _is_deeper(row, MAX_NESTING):
            raise ValueError(too_deep)
        return row, end


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
