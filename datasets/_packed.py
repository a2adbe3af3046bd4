"""Per-item lists that stay small, and that forked DataLoader workers share.

Reading a Python object writes to its reference count, so each worker ends up with its own copy of a list
of strings. Here the rows are stored in one buffer, and a value is built when it is asked for.
"""

from __future__ import annotations

import marshal
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

_BLOCK = 16  # rows that are compressed together, since they repeat their field names and most of a path


class PackedRows:
    """Rows of built-in types, compressed into one buffer."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._buffer = bytearray()
        self._offsets = array("q", [0])
        self._count = 0
        self._opened: tuple[int, list[bytes]] = (-1, [])
        remaining = map(marshal.dumps, rows)
        while block := list(islice(remaining, _BLOCK)):
            self._buffer += zlib.compress(marshal.dumps(block), 1)
            self._offsets.append(len(self._buffer))
            self._count += len(block)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Any:
        wanted, place = divmod(number, _BLOCK)
        opened, block = self._opened
        if opened != wanted:
            packed = self._buffer[self._offsets[wanted] : self._offsets[wanted + 1]]
            block = marshal.loads(zlib.decompress(packed))
            self._opened = (wanted, block)
        return marshal.loads(block[place])


class Column(MutableSequence[Any]):
    """A list of `value_of(row)` for each packed row. Without `value_of`, it lists the rows themselves.

    Appended values are kept after the packed ones. Any other edit first unpacks this column.
    """

    def __init__(self, rows: PackedRows, value_of: Callable[[Any], Any] | None = None) -> None:
        self._rows = rows
        self._value_of = value_of
        self._packed: range | np.ndarray = range(len(rows))
        self._plain: list[Any] = []

    def __len__(self) -> int:
        return len(self._packed) + len(self._plain)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        place = range(len(self))[index]
        if place >= len(self._packed):
            return self._plain[place - len(self._packed)]
        return self._unpack(self._packed[place])

    def __iter__(self) -> Iterator[Any]:
        return chain(map(self._unpack, self._packed), self._plain)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._as_list()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._as_list()[index]

    def insert(self, index: int, value: Any) -> None:
        self._as_list().insert(index, value)

    def append(self, value: Any) -> None:
        self._plain.append(value)

    def sort(self, **options: Any) -> None:
        self._as_list().sort(**options)

    def copy(self) -> list[Any]:
        return list(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, Column)):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other))

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return list(self) * times

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 10 else f"{self[:3]} and {len(self) - 3} more"

    def _unpack(self, number: int) -> Any:
        row = self._rows[number]
        return row if self._value_of is None else self._value_of(row)

    def _as_list(self) -> list[Any]:
        if len(self._packed):
            self._plain, self._packed = list(self), range(0)
        return self._plain


def take(values: Sequence[Any], indices: np.ndarray) -> Sequence[Any]:
    """The values at `indices`. Packed values stay packed."""
    if not isinstance(values, Column) or values._plain:
        return [values[index] for index in indices]
    taken = Column(values._rows, values._value_of)
    taken._packed = indices if isinstance(values._packed, range) else values._packed[indices]
    return taken
