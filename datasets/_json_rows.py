"""Streams a JSON array or JSON Lines. `common/` and `datasets/` hold equal copies of this file.

A file that cannot be read raises ValueError, which names the line. A bad line of JSON Lines fails alone.
"""

from __future__ import annotations

import io
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

MAX_ROW_CHARACTERS = 4 << 20

Row = dict[str, Any]
_Parsed = TypeVar("_Parsed")
_WINDOW = MAX_ROW_CHARACTERS + 1024  # This much of an array is read ahead, so the next row is whole.
_TOO_LONG = "the row is longer than the limit of 4 MiB"
_ARRAY_START = re.compile(r"\s*\[\s*")
_AFTER_ROW = re.compile(r"\s*(,(?!\s*\])\s*|(?=\]))")  # a comma before another row, or the array's end
_DECODER = json.JSONDecoder()


# From bytes to text


def encoding_of(start: bytes) -> str:
    """The encoding that a text's byte-order mark names, or UTF-8 if it has no mark."""
    encoding = json.detect_encoding(start)
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding  # These are guesses without a mark.


@contextmanager
def as_text(file: io.BufferedReader, path: str | os.PathLike[str]) -> Iterator[TextFile]:
    """Bytes that are not UTF-8 become surrogates, so that only their row fails."""
    try:
        yield TextFile(io.TextIOWrapper(file, encoding_of(file.peek(4)[:4]), "surrogateescape"), path)
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None


class TextFile:
    """An open file that counts its lines. `line` is the number of the last line that was read."""

    def __init__(self, file: io.TextIOWrapper, path: str | os.PathLike[str]) -> None:
        self.file, self.path, self.line = file, os.fspath(path), 0

    def __iter__(self) -> Iterator[str]:
        # Iterating over the file itself would disable `tell`, and would not limit a line's length.
        while text := self.file.readline(MAX_ROW_CHARACTERS + 1):
            self.line += 1
            if len(text) > MAX_ROW_CHARACTERS:
                raise ValueError(f"{self.origin}: {_TOO_LONG}.")
            if "\0" in text:
                raise ValueError(
                    f"{self.origin}: this is not UTF-8, as it has a zero byte. Save it as UTF-8."
                )
            # Joined files have a byte-order mark before each part, and DOS tools end a file with Ctrl-Z.
            yield text.lstrip("\ufeff").rstrip("\x1a")

    @property
    def origin(self) -> str:
        return f"{self.path}, line {self.line}"


# From text to rows


class ListedRow(NamedTuple):
    value: Any
    origin: str  # the file and the line, for messages
    problem: str = ""  # why it has no value


def rows(path: str | os.PathLike[str]) -> Iterator[ListedRow]:
    """The rows of a list. Its content, and not its name, tells whether it is an array."""
    with open(path, "rb") as file, as_text(file, path) as text:
        is_array = _ARRAY_START.match(text.file.read(1 << 16))
        text.file.seek(0)
        yield from array_rows(text) if is_array else line_rows(text)


def line_rows(text: TextFile) -> Iterator[ListedRow]:
    for line in filter(str.strip, text):
        if line.strip() == "[":  # Otherwise every line of that array would fail.
            raise ValueError(f"{text.origin}: an array starts here, but it must start a .json file.")
        try:
            yield ListedRow(_DECODER.decode(line), text.origin)
        except (ValueError, RecursionError) as error:
            yield ListedRow(None, text.origin, f"not valid JSON ({getattr(error, 'msg', error)})")


def array_rows(text: TextFile) -> Iterator[ListedRow]:
    """It holds only a window of the file, so an array may have ten million rows."""
    window = more = text.file.read(_WINDOW)
    opening = _ARRAY_START.match(window)
    if not opening:
        raise ValueError(
            f"{text.path}, line 1: this is not a JSON array. If it is JSON Lines, name it .jsonl."
        )
    text.line, number, start = 1 + opening[0].count("\n"), 1, opening.end()
    while not window.startswith("]", start):
        if more and len(window) - start < _WINDOW:
            more = text.file.read(_WINDOW)
            window, start = window[start:] + more, 0
        origin = f"{text.origin}, row {number}"
        try:
            value, end = _array_row(window, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{origin}: {invalid_json(error)}. Fix the list there.") from None
        yield ListedRow(value, origin)
        text.line += window.count("\n", start, end)
        number, start = number + 1, end
    if window[start + 1 :].rstrip("\x1a").strip():
        raise ValueError(f"{text.origin}: more text follows the array. Put all the rows into one array.")


def _array_row(window: str, start: int) -> tuple[Any, int]:
    """The row that starts here, and where the next row starts."""
    try:
        value, end = _DECODER.raw_decode(window, start)
    except json.JSONDecodeError as error:
        end = len(window) if error.msg.startswith("Unterminated") else error.pos
        if end - start <= MAX_ROW_CHARACTERS:
            raise
    if end - start > MAX_ROW_CHARACTERS:
        raise ValueError(_TOO_LONG)
    if comma := _AFTER_ROW.match(window, end):
        return value, comma.end()
    raise json.JSONDecodeError("Expecting another row or ']'", window, end)


def invalid_json(error: Exception) -> str:
    """The parser's error and the text where it stopped, which shows a comment or an extra comma."""
    if isinstance(error, RecursionError):
        return "the JSON is nested deeper than Python can read"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    found = error.doc[error.pos : error.pos + 80].strip().partition("\n")[0][:20]
    place = ascii(found) if found else "the end, so the file may be cut short"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {place})"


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


# The fields of a row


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
