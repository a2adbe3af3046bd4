"""PixArt's InternData folder: its lists, and the names under which its loaders look for features."""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from .. import folders, lists
from ..atomic import read_shared
from ..errors import BadItem
from ..items import Item, Source
from ..messages import counted, remarks
from .feature_names import (
    Naming,
    alpha_name,
    default_image_root,
    feature_stems,
    naming_in,
    normal_path,
    sigma_name,
)

__all__ = ["InternData", "alpha_name", "default_image_root", "shape_ratio", "sigma_name"]

_ImageSize = Callable[[str], tuple[int, int]]


class InternData:
    """The rows of PixArt's lists. `name(path, suffix)` names a row's features; `settings` go in the recipe.

    `list_names` are relative to `root` (to its `partition` for alpha). `features` is the folder to be
    written. An existing Sigma folder keeps its file names. A new one gets those of PixArt's own loader,
    which depend on `multi_scale`.
    """

    def __init__(
        self,
        root: Path,
        *,
        sigma: bool,
        list_names: Sequence[str] | None = None,
        multi_scale: bool = False,
        features: Path | None = None,
    ) -> None:
        folders.require_folder(root)
        self._lists = [
            (root if sigma else root / "partition") / name for name in list_names or ["data_info.json"]
        ]
        self._max_ratio = 4.5 if sigma else 4
        self._multi_scale = multi_scale
        self._loaders_naming = sigma_name if sigma and not multi_scale else alpha_name
        self.name = self._naming_in(features) if sigma and features else self._loaders_naming
        self.settings = {"names": "joined"} if sigma and self.name is alpha_name else {}

    def source(
        self, make: Callable[[lists.Row], Iterable[Item]], *, image_size: _ImageSize | None = None
    ) -> Source:
        """What `make` gives for each row that the loader keeps.

        With `image_size`, from a row's path to (width, height), --clean-list fixes swapped sides.
        """
        dropped, not_found, example = 0, 0, ""

        def unless_dropped(row: lists.Row) -> Iterable[Item]:
            nonlocal dropped, not_found, example
            if (row.number("ratio") or shape_ratio(row)) > self._max_ratio:
                dropped += 1
                return ()
            path = normal_path(row.path("path"))
            if not self._pixart_finds(path):
                not_found, example = not_found + 1, example or path
            return [item._replace(subject=path) for item in make(row)]

        def items() -> Iterator[Item]:
            yield from listed.items
            if dropped:
                remarks.append(
                    f"Left out, as the loader drops ratios above {self._max_ratio}: {counted(dropped, 'row')}"
                )
            if not_found:
                remarks.append(self._not_found_warning(not_found, example))

        fix = (lambda row: _fix_sides(row, image_size)) if image_size else None
        listed = lists.source(self._lists, unless_dropped, fix=fix)
        return replace(listed, items=items())

    def _naming_in(self, features: Path) -> Naming:
        if not any(feature_stems(features)):
            return self._loaders_naming
        # The record says which names are used, even for another list. The loop reports a damaged record.
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(read_shared(features.parent / ".featcache" / features.name / "record.json"))
            return alpha_name if "names" in record["settings"] else sigma_name
        return naming_in(features, self._paths(), self._loaders_naming)

    def _paths(self) -> Iterator[str]:
        for row in chain.from_iterable(map(lists.rows, self._lists)):
            with suppress(BadItem):
                yield row.path("path")

    def _pixart_finds(self, path: str) -> bool:
        if self.name is not self._loaders_naming and "/" in path:
            return False
        name = posixpath.basename(path)
        return self._multi_scale or (name.endswith(".png") and name.count(".png") == 1)

    def _not_found_warning(self, count: int, example: str) -> str:
        if self.name is self._loaders_naming or "/" not in example:
            cause = "It expects every path to end in .png."
        else:
            cause = (
                f"It looks for {self._loaders_naming(example, '.*')}, and this cache keeps the names that it "
                f"began with, {self.name(example, '.*')}. A new --output would get the others."
            )
        kind = "multi-scale" if self._multi_scale else "single-scale"
        return (
            f"Warning: PixArt's own {kind} loader will not find the features of {counted(count, 'row')}, "
            f"such as {example}. {cause} The loaders in featcache's datasets/ do find them."
        )


def shape_ratio(row: lists.Row) -> float:
    """Height / width, as the multi-scale loader computes it."""
    height, width = row.number("height"), row.number("width")
    if ratio := height / width if height and width else row.number("ratio"):
        return ratio
    raise BadItem('the row has neither "ratio" nor "height" and "width"')


def _fix_sides(row: lists.Row, image_size: _ImageSize) -> str:
    """Swap the sides of a row that lists a portrait as a landscape, or the reverse."""
    try:
        width, height = image_size(row.path("path"))
        if (shape_ratio(row) - 1) * (height - width) >= 0:
            return ""
    except (BadItem, OSError):  # A row that the loader drops may have no image.
        return ""
    if row.number("height") and row.number("width"):
        row.value["height"], row.value["width"] = row.value["width"], row.value["height"]
        row.value["ratio"] = shape_ratio(row)
    else:
        row.value["ratio"] = 1 / shape_ratio(row)
    return "Height and width swapped"
