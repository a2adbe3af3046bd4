"""Lists of inputs as a source: a JSON array or JSON Lines, told apart by the file's content."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .. import submodule
from ..atomic import PendingFile
from ..errors import BadItem, UsageError
from ..folders import splits
from ..folders.names import as_on_disk
from ..items import Item, Source
from ..messages import counted, remarks
from . import json_rows

if TYPE_CHECKING:
    from . import coco, musubi, pixart  # noqa: F401

__getattr__ = partial(submodule, __name__)

_Value = TypeVar("_Value")


@dataclass(slots=True)
class Row:
    """One row of a list. Its methods raise BadItem, naming the field, for a value that cannot be used."""

    value: Any
    index: int  # among the rows of its file, from 0
    origin: str
    problem: str = ""

    def get(self, field: str) -> Any:
        return _checked(json_rows.as_object, self.value).get(field)

    def text(self, field: str | None) -> str:
        """With no field, the row itself is the text."""
        return _checked(json_rows.text_field, self.value, field)

    def path(self, field: str | None) -> str:
        path = _checked(json_rows.path_field, self.value, field)
        try:
            os.fsencode(path)
        except UnicodeEncodeError:
            raise BadItem(f"this locale cannot name the file {json.dumps(path)}; set PYTHONUTF8=1") from None
        return path

    def number(self, field: str) -> float | None:
        """A positive number, or None if the row has none."""
        return _checked(json_rows.number_field, self.value, field)


def _checked(read: Callable[..., _Value], *arguments: Any) -> _Value:
    try:
        return read(*arguments)
    except ValueError as error:
        raise BadItem(str(error)) from None


def rows(path: Path) -> Iterator[Row]:
    """A file's rows, as they are read. A broken line has a `problem`; a broken array is a UsageError."""
    try:
        for index, row in enumerate(json_rows.rows(path)):
            yield Row(row.value, index, row.origin, row.problem)
    except OSError as error:
        raise UsageError(f"Cannot read the list {path}: {error.strerror}. Check its path.") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def source(
    lists: Sequence[Path], make: Callable[[Row], Iterable[Item]], *, fix: Callable[[Row], str] | None = None
) -> Source:
    """The items that `make` gives for each row. A bad row becomes an item that fails, and names its line.

    `fix` may change a row's value before --clean-list writes it. It returns what it did, for the summary.
    """
    for path in lists:  # A wrong path is reported now, before any model is downloaded.
        if next(rows(path), None) is None:
            remarks.append(f"{path} has no rows.")
    return Source(_items(lists, make), lists, partial(_copy_without, lists, fix))


def of_split(
    lists: Sequence[Path], make: Callable[[Row], Iterable[Item]], field: str | None, split: str | None
) -> Source:
    """A `source` for a trainer that reads every output, so that --split must choose among lists and rows.

    A row's split is its "split", or else the folder of the path in its `field`.
    """

    def split_of(row: Row) -> str:
        with suppress(BadItem):
            if field and row.get("split") is not None:
                return splits.of_cell(row.get("split"))
            return splits.of_image(row.path(field))
        return "/"

    choice, where = splits.Choice(split), str(lists[0].parent)
    chosen = [lists[0].parent / name for name in choice.among_paths(where, [path.name for path in lists])]
    taken = choice.among_rows(where, {split_of(row) for path in chosen for row in rows(path)})
    choice.require_found(where)
    return source(chosen, lambda row: make(row) if split_of(row) in taken else ())


def with_caption(listed: Source, caption: str) -> Source:
    """For --caption: the same source, with this text in place of each blank one."""
    return replace(
        listed, items=(item if item.text.strip() else item._replace(text=caption) for item in listed.items)
    )


def _items(lists: Sequence[Path], make: Callable[[Row], Iterable[Item]]) -> Iterator[Item]:
    for number, row in enumerate(row for path in lists for row in rows(path)):
        try:
            if row.problem:
                raise BadItem(row.problem)
            made = list(make(row))
        except BadItem as error:
            made = [Item("", problem=str(error))]
        for item in made:
            yield item._replace(path=as_on_disk(item.path), origin=row.origin, row=number)


def _copy_without(
    lists: Sequence[Path], fix: Callable[[Row], str] | None, left_out: Collection[int], destination: Path
) -> None:
    """Join the lists without some rows: as JSON Lines if the name ends in .jsonl, otherwise as an array."""
    changes: Counter[str] = Counter()

    def is_fixed(row: Row) -> bool:
        """A row that has failed stays if it is fixed."""
        if change := fix(row) if fix else "":
            changes[change] += 1
        return bool(change)

    every = enumerate(row for path in lists for row in rows(path))
    kept = (
        json.dumps(row.value).encode() for number, row in every if is_fixed(row) or number not in left_out
    )
    with PendingFile(destination.absolute()) as pending:
        if destination.suffix == ".jsonl":
            pending.file.writelines(line + b"\n" for line in kept)
        else:
            pending.file.write(b"[")
            pending.file.writelines((b",\n" if number else b"\n") + line for number, line in enumerate(kept))
            pending.file.write(b"\n]\n")
        pending.seal()
    remarks.extend(f"{change} in {destination}: {counted(count, 'row')}" for change, count in changes.items())
