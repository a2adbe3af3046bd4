"""What the webdataset layout reads: tars, or a folder of images with captions, cut into shards."""

import glob
import os
import posixpath
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from . import _shard_index, folders
from ._messages import remarks
from .errors import UsageError
from .items import Item, Source

SAMPLES_PER_SHARD = 1000


def _find_tars(data_path: str) -> list[Path]:
    """The tars in a folder, glob or brace pattern. None for a folder without tars."""
    if os.path.isdir(data_path):
        return sorted(path for path in Path(data_path).glob("*.tar") if not path.name.startswith("."))
    try:
        patterns = [data_path] if os.path.exists(data_path) else list(braceexpand(data_path))
    except ValueError:
        raise UsageError(f"--data-path {data_path}: its braces do not match.") from None
    tars: list[Path] = []
    for pattern in patterns:
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))
        # A shard that a brace pattern names but that is not there fails by name, like a damaged one.
        tars += map(Path, matches if glob.has_magic(pattern) else [pattern])
    if not any(tar.is_file() for tar in tars):
        raise UsageError(f"No tar matches {data_path}. Give a folder, or a quoted glob or brace pattern.")
    return tars


def shards(data_path: str) -> Source:
    """One item a shard."""
    if tars := _find_tars(data_path):
        return Source([Item(tar.name, os.path.abspath(tar)) for tar in tars], tars)
    return Source(_folder_shards(data_path), [Path(data_path)])


def facts_of(data_path: str) -> dict[str, Any]:
    """What the index of these tars says that stays true of shards made from them."""
    tars = _find_tars(data_path)
    index = _shard_index.read(tars[0].parent) if tars else {}
    if index.get("complete") is False:
        remarks.append(f"Warning: the shards in {tars[0].parent} are not complete, so neither are these.")
    return {
        name: index[name]
        for name in ("scaling_factor", "shift_factor", "latent_patch", "complete")
        if name in index
    }


def _folder_shards(data_path: str) -> Iterator[Item]:
    samples = _folder_samples(Path(data_path))
    for number, group in enumerate(iter(lambda: list(islice(samples, SAMPLES_PER_SHARD)), [])):
        members = tuple(name for names in group for name in names)
        yield Item(f"{number:05d}.tar", os.path.abspath(data_path), members=members)


def _sample_key(name: str) -> str:
    """WebDataset ends a key at the first dot."""
    return posixpath.splitext(name)[0].replace(".", "_")


def _folder_samples(root: Path) -> Iterator[list[str]]:
    """For each image: its name, and those of the .txt and .json beside it."""
    seen: set[int] = set()
    for image in folders.all_images(root, companions=(".txt", ".json")):
        key = _sample_key(image.key)
        if hash(key) in seen:
            twins = [other.path for other in folders.all_images(root) if _sample_key(other.key) == key]
            if len(twins) > 1:
                raise UsageError(
                    f"{twins[0]} and {twins[1]} would both get the key {key}. Rename one of them."
                )
        seen.add(hash(key))
        beside = (posixpath.splitext(image.key)[0] + suffix for suffix in (".txt", ".json"))
        yield [image.key, *(name for name in beside if os.path.isfile(os.path.join(root, name)))]
