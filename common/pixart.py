"""PixArt's InternData folder: its lists, and the names under which its loaders look for features.

`datasets/pixart_names.py` holds the same naming rule, as neither folder imports the other.
"""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from . import folders, lists
from ._messages import counted, remarks
from .errors import BadItem
from .items import Item, Source


class InternData:
    """`list_names` are relative to the folder (to its `partition` for alpha)."""

    def __init__(self, root: Path, *, sigma: bool, list_names: Sequence[str] | None = None) -> None:
        folders.require_folder(root)
        self._lists = [
            (root if sigma else root / "partition") / name for name in list_names or ["data_info.json"]
        ]
        self.name = sigma_name if sigma else alpha_name
        self._max_ratio = 4.5 if sigma else 4

    def source(self, make: Callable[[lists.Row], Iterable[Item]]) -> Source:
        """What `make` gives for each row that the loader keeps."""
        dropped = 0

        def unless_dropped(row: lists.Row) -> Iterable[Item]:
            nonlocal dropped
            if (row.number("ratio") or shape_ratio(row)) <= self._max_ratio:
                return make(row)
            dropped += 1
            return ()

        listed = lists.source(self._lists, unless_dropped)

        def items() -> Iterator[Item]:
            yield from listed.items
            if dropped:
                remarks.append(
                    f"Left out, as the loader drops ratios above {self._max_ratio}: {counted(dropped, 'row')}"
                )

        return replace(listed, items=items())


def shape_ratio(row: lists.Row) -> float:
    """Height / width, as the multi-scale loader takes it."""
    height, width = row.number("height"), row.number("width")
    if ratio := height / width if height and width else row.number("ratio"):
        return ratio
    raise BadItem('the row has neither "ratio" nor "height" and "width"')


def alpha_name(path: str, suffix: str) -> str:
    return _inside("_".join(_normal(path).rsplit("/", 1)), suffix)


def sigma_name(path: str, suffix: str) -> str:
    return _inside(posixpath.basename(_normal(path)), suffix)


def default_image_root(root: str) -> str:
    parts = root.split("/")
    for index in reversed(range(len(parts))):
        if "InternData" in parts[index]:
            parts[index] = parts[index].replace("InternData", "InternImgs")
            break
    return "/".join(parts)


def _normal(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _inside(name: str, suffix: str) -> str:
    """Change the extension, and keep the name from leading out of its folder."""
    parts = (posixpath.splitext(name)[0] + suffix).lstrip("/").split("/")
    return "/".join("__" if part == ".." else part for part in parts)
