"""The rows of PixArt's data_info.json: `{path, prompt, height, width, ratio, sharegpt4v?}`."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from ._files import StrPath
from ._json_rows import Row, number_field, path_field, read_rows, text_field


def read_pixart_list(path: StrPath, max_ratio: float, needs_sides: bool) -> Iterator[Row]:
    """Yield each row with `/` in its path, numbers as numbers, and a `ratio`. Other fields are kept."""
    return read_rows(path, partial(_clean, max_ratio=max_ratio, needs_sides=needs_sides))


def refuse_shared_names(rows: Sequence[Row], name_of: Callable[[str, str], str]) -> None:
    """Raise if two different images would be given the same features."""
    # Sorted hashes take 8 bytes an item. A dictionary of names would take as much memory as the list.
    hashes = np.fromiter((hash(name_of(row["path"], "")) for row in rows), np.int64, len(rows))
    order = np.argsort(hashes, kind="stable")
    repeats = np.flatnonzero(np.diff(hashes[order]) == 0)
    for _, suspects in groupby(order[np.union1d(repeats, repeats + 1)], key=hashes.__getitem__):
        owners: dict[str, str] = {}
        for index in suspects:
            path = posixpath.normpath(rows[index]["path"])
            name = name_of(path, "")
            if owners.setdefault(name, path) != path:
                raise ValueError(
                    f"{owners[name]} and {path} would share the features named {name!r}. "
                    "Rename one, or take it off the list."
                )


def _clean(row: Row, max_ratio: float, needs_sides: bool) -> Row:
    """Check and convert a row. As in the extractors, only the fields that will be used are required."""
    for name in ("ratio", "height", "width"):
        try:
            number = number_field(row, name)
        except ValueError:
            if name == "ratio" or "ratio" not in row or (needs_sides and row["ratio"] <= max_ratio):
                raise
            continue
        if number is None:
            row.pop(name, None)
        else:
            row[name] = int(number) if name != "ratio" and number.is_integer() else number
    if "ratio" not in row:
        if "height" not in row or "width" not in row:
            raise ValueError('the row has neither "ratio" nor "height" and "width"')
        row["ratio"] = row["height"] / row["width"]
    if row["ratio"] > max_ratio:
        return row
    row["path"] = path_field(row, "path")
    text_field(row, "prompt")
    if "sharegpt4v" in row:
        row["sharegpt4v"] = text_field(row, "sharegpt4v") if row["sharegpt4v"] else ""
    return row
