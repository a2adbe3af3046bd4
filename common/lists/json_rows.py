"""Streams the rows of a JSON list. `common/` and `datasets/` hold equal copies of this file.

A list is any sequence of JSON arrays and bare rows, which covers JSON Lines and files that were joined.
"""

from __future__ import annotations

import io
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

MAX_ROW_CHARACTERS = 4 << 20
_WINDOW = 1 << 16
_TOO_LONG = "the row is longer than the limit of 4 MiB"

Row = dict[str, Any]
_Parsed = TypeVar("_Parsed")
# Joined files have a byte-order mark before each part, and DOS tools end a file with Ctrl-Z.
_ROW_START = re.compile(r"[^\s,\ufeff\x1a]")
_ROW_END = re.compile(r"[\s,\ufeff\x1a]*?([\n{\[]|\Z)")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*[{\]]")
_DECODER = json.JSONDecoder()


class ListedRow(NamedTuple):
    value: Any
    origin: str  # the file and the line, for messages
    problem: str = ""  # why it has no value


def rows(path: str | os.PathLike[str]) -> Iterator[ListedRow]:
    """Every row. A broken line is a row with a problem; a broken array raises ValueError, with the line."""
    with open_text(path) as file:
        try:
            yield from _Scanner(file, os.fspath(path)).rows()
        except UnicodeError as error:
            raise ValueError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None


def read_rows(path: str | os.PathLike[str], parse: Callable[[Row], _Parsed]) -> Iterator[_Parsed]:
    """`parse(row)` for each row, which must be an object. A ValueError stops it, and names the line."""
    row = None
    for row in rows(path):
        try:
            if row.problem:
                raise ValueError(row.problem)
            yield parse(as_object(row.value))
        except ValueError as error:
            raise ValueError(f"{row.origin}: {error}") from error
    if row is None:
        warnings.warn(f"{path} has no rows", stacklevel=2)


def open_text(path: str | os.PathLike[str]) -> IO[str]:
    """Bytes that are not UTF-8 pass as surrogates, so that `text_field` fails their row and not the list."""
    file = open(path, "rb")  # noqa: SIM115
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def invalid_json(cause: str, text: str, place: int) -> str:
    """The parser's error and the text where it stopped, which shows a comment or an extra comma."""
    found = text[place : place + 20].partition("\n")[0]
    return f"not valid JSON ({cause.removesuffix(' at')} at {ascii(found) if found else 'the end'})"


def as_object(value: Any) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f"the row should be an object, not {json.dumps(value):.40}")
    return value


def text_field(row: Any, name: str | None) -> str:
    """With no name, the row itself is the text."""
    if name is not None and name not in as_object(row):
        raise ValueError(f'"{name}" is missing; the row has {json.dumps(list(row)):.200}')
    value, what = (row, "the row") if name is None else (row[name], f'"{name}"')
    if not isinstance(value, str):
        raise ValueError(f"{what} is {json.dumps(value):.40}, not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} is not valid Unicode; save the list as UTF-8") from None
    return value


def path_field(row: Any, name: str | None) -> str:
    path = text_field(row, name).replace("\\", "/")
    if "\0" in path or path.strip().rpartition("/")[2] in ("", ".", ".."):
        raise ValueError(f"{json.dumps(path):.200} is not a file's path")
    return path


def number_field(row: Any, name: str) -> float | None:
    """A positive number, or None if the row has none."""
    value = as_object(row).get(name)
    if value is None or value == "":
        return None
    try:
        if not isinstance(value, bool) and 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f'"{name}" is {json.dumps(value):.40}, not a positive number')


class _Scanner:
    """A window on the file, which grows only for a long row, so ten million rows need not be in memory."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self._ended = False

    def rows(self) -> Iterator[ListedRow]:
        count, in_array, has_bare_rows = 0, False, False
        while character := self._next_character():
            # Among bare rows, "[" is as likely to begin a stray line of a log.
            opens = character == "[" and (not has_bare_rows or _ARRAY_OF_OBJECTS.match(self._text, self._at))
            if character == "]" if in_array else opens:
                in_array = not in_array
                self._at += 1
                continue
            count += 1
            has_bare_rows |= not in_array
            origin = f"{self._name}, line {self._line}" + (f", row {count}" if in_array else "")
            value, end, problem = self._decode()
            if not (problem or in_array or _ROW_END.match(self._text, end)):
                problem = invalid_json("Extra data", self._text, end)
            if problem == _TOO_LONG or (problem and in_array):
                raise ValueError(f"{origin}: {problem}. Fix the list there.")
            if problem:
                self._skip_line()
                yield ListedRow(None, origin, problem)
            else:
                self._advance(end)
                yield ListedRow(value, origin)
        if in_array:
            raise ValueError(f"{self._name}, line {self._line}: the array has no end. Is the list cut short?")

    def _decode(self) -> tuple[Any, int, str]:
        """The value that starts here and where it ends, or else the problem."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end < len(self._text) or self._ended:  # else a number may go on past the window
                    return value, end, _TOO_LONG if end - self._at > MAX_ROW_CHARACTERS else ""
            except json.JSONDecodeError as error:
                reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
                if reached - self._at > MAX_ROW_CHARACTERS:
                    return None, 0, _TOO_LONG
                # No token spans lines, so the window's edge can be the cause only on its last line.
                may_be_cut = self._text.find("\n", error.pos) < 0 and len(self._text) - reached < _WINDOW
                if self._ended or not may_be_cut:
                    return None, 0, invalid_json(error.msg, self._text, error.pos)
            except RecursionError:
                return None, 0, "the row is nested deeper than Python can read"
            except ValueError:
                return None, 0, "a number in the row has more digits than Python reads"
            self._read_more()

    def _next_character(self) -> str:
        """Move to the next row or bracket and return its first character, or "" at the end of the file."""
        while True:
            found = _ROW_START.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if self._ended or len(self._text) - self._at >= _WINDOW:
                return found[0] if found else ""
            self._read_more()

    def _skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0 and not self._ended:
            self._at = len(self._text)
            self._read_more()
        self._at = len(self._text) if end < 0 else end

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> None:
        """Drop what is done, and at least double what is ahead."""
        ahead = self._text[self._at :]
        more = self._file.read(max(2 * _WINDOW, len(ahead)))
        self._text, self._at, self._ended = ahead + more, 0, not more
