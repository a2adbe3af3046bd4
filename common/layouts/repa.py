"""REPA's files. Its loader sorts every image and .npy in two folders, and pairs the lists by position."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from .. import formats
from ..items import Item, Tensors
from . import Files

_FOLDERS = ("vae-sd", "images")


def key(number: int) -> str:
    """The key of the item at this position in the data set."""
    return _pair(number)[0]


def files(root: Path) -> Files:
    """Stores a feature's "latent" and its "crop", which is uint8 (H, W, 3)."""
    return Files(root, "repa", _save, _paths, listing=_listing, summary=_label_files)


def _save(_item: Item, feature: Tensors) -> list[bytes]:
    return [formats.npy(feature["latent"]), formats.png(feature["crop"])]


def _pair(number: int) -> list[str]:
    digits = f"{number:08d}"
    return [f"vae-sd/{digits[:5]}/img-mean-std-{digits}.npy", f"images/{digits[:5]}/img{digits}.png"]


def _paths(path: str) -> list[str]:
    """The latent and the image that a file belongs to. A file with any other name has no partner."""
    digits = re.search(r"(\d{8})\.\w+$", path)
    pair = _pair(int(digits[1])) if digits else []
    return pair if path in pair else [path]


def _listing(root: Path) -> Iterator[str]:
    """Lists hidden files too: the loader reads them, and each would shift every later pair."""
    taken = {".npy", *Image.registered_extensions()}
    for top in _FOLDERS:
        for folder, _, names in os.walk(root / top):
            inside = Path(folder).relative_to(root).as_posix()
            for path in (f"{inside}/{name}" for name in names if os.path.splitext(name)[1].lower() in taken):
                first = _paths(path)[0]
                if first == path or not os.path.exists(root / first):  # list each pair once
                    yield first


def _label_files(finished: Iterable[Item]) -> dict[str, bytes]:
    labels: dict[str, list[tuple[str, int]]] = {top: [] for top in _FOLDERS}
    for item in finished:
        for path in _paths(item.key):
            top, name = path.split("/", 1)
            labels[top].append((name, item.label))
    return {f"{top}/dataset.json": json.dumps({"labels": rows}).encode() for top, rows in labels.items()}
