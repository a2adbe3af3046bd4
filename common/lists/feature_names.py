"""PixArt's rules for naming a row's features. `common/` and `datasets/` hold equal copies of this file."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

Naming = Callable[[str, str], str]
"""From a row's path and a suffix to a file's name."""

_FILES_SAMPLED = 1000
_CLEAR_LEAD = 200  # stop once one rule matches this many more files than the other


def alpha_name(path: str, suffix: str) -> str:
    """`part0/cats/1.jpg` gives `part0/cats_1<suffix>`. Sigma's multi-scale loader has this rule too."""
    return _file_name("_".join(normal_path(path).rsplit("/", 1)), suffix)


def sigma_name(path: str, suffix: str) -> str:
    """`part0/cats/1.jpg` gives `1<suffix>`."""
    return _file_name(posixpath.basename(normal_path(path)), suffix)


def default_image_root(root: str | os.PathLike[str]) -> str:
    """`root` with InternData changed to InternImgs, in the last part of the path that has it."""
    parts = os.fspath(root).split(os.sep)
    for place in reversed(range(len(parts))):
        if "InternData" in parts[place]:
            parts[place] = parts[place].replace("InternData", "InternImgs")
            break
    return os.sep.join(parts)


def normal_path(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def naming_in(folder: str | os.PathLike[str], paths: Iterable[str], default: Naming) -> Naming:
    """The naming rule that matches more of a folder's files, given the rows' paths.

    One rule is chosen for the whole folder. Row by row, another row's `1` could replace a missing `a_1`.
    """
    sample = set(islice(feature_stems(folder), _FILES_SAMPLED))
    other = sigma_name if default is alpha_name else alpha_name
    found: dict[Naming, set[str]] = {default: set(), other: set()}
    for path in paths if sample else ():
        for naming, names in found.items():
            if (name := naming(path, "")) in sample:
                names.add(name)
        if abs(len(found[default]) - len(found[other])) >= _CLEAR_LEAD:
            break
    return other if len(found[other]) > len(found[default]) else default


def feature_stems(folder: str | os.PathLike[str]) -> Iterator[str]:
    """The features under a folder, without their suffixes. Unlike os.walk, it lists them lazily."""
    if not os.path.isdir(folder):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".npy", ".npz")):
                yield posixpath.splitext(entry.name)[0]
            elif entry.is_dir():
                yield from (f"{entry.name}/{stem}" for stem in feature_stems(entry.path))


def _file_name(name: str, suffix: str) -> str:
    """Change the extension, and keep the name from leading out of its folder."""
    parts = (posixpath.splitext(name)[0] + suffix).lstrip("/").split("/")
    return "/".join(["__" if part == ".." else part for part in parts])
