"""The labels of a tree's images: those of edm2's dataset.json, or else the numbers of the class folders."""

import json
import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import BadItem, UsageError, cause_of
from ..messages import counted, some
from . import names, splits
from .tree import Tree

_MOST_CLASSES = 1_000_000


class Labels(NamedTuple):
    """It has no `classes` if the folders are known to be none."""

    classes: list[str]  # in the order of their labels
    origin: str  # for the summary
    of_folder: Mapping[str, int] = {}
    of_file: Mapping[str, int] = {}

    def of(self, path: str) -> int | None:
        if self.of_file:
            return self.of_file.get(names.composed(path))
        return self.of_folder.get(path.rpartition("/")[0])

    def __str__(self) -> str:
        if not self.classes:
            return f"No classes, as {self.origin}"
        first = [name if self.of_file else f"{label} {name}" for label, name in enumerate(self.classes[:3])]
        return f"{counted(len(self.classes), 'class')}, from {self.origin}: {some(first, len(self.classes))}"


def labels_of(tree: Tree, extensions: tuple[str, ...], *, below_shared: bool) -> Labels:
    """Number the classes as ImageFolder does, so an empty folder counts. A split's folder is no class.

    The classes are the top folders or, with `below_shared`, lie below the folders that all images share.
    """
    if stated := _stated_labels(tree):
        if stated.of_file and all(stated.of(path) is None for path in tree.paths(extensions)):
            raise UsageError(f"{tree.root}/{stated.origin} names none of the images there. Fix or remove it.")
        return stated
    with_images = tree.folders_with(extensions)
    if _are_numbered_parts(tree, with_images, extensions):
        return Labels([], "the numbered folders only cut the data into parts")
    if not (class_of := class_of_folders(tree, extensions, below_shared=below_shared)):
        return Labels([], "no subfolders divide the images")
    _refuse_other_classes(tree, {folder: class_of[folder] for folder in with_images if folder in class_of})
    # A small split may lack some classes, and its labels must not shift.
    is_part = set(class_of.values()) < set(tree.train_classes)
    classes = list(tree.train_classes) if is_part else sorted(set(class_of.values()))
    numbers = {name: label for label, name in enumerate(classes)}
    return Labels(classes, "the folders", {folder: numbers[name] for folder, name in class_of.items()})


def class_of_folders(tree: Tree, extensions: tuple[str, ...], *, below_shared: bool) -> dict[str, str]:
    """The name of each folder's class. It is empty if no image lies in one."""
    plain = {folder: _without_split(folder, tree.split_depth) for folder in tree.folders}
    places = {plain[folder] for folder in tree.folders_with(extensions)}
    is_below = (below_shared and len(places) > 1) or tree.split_depth is not None
    shared = posixpath.commonpath(places) if is_below and places else ""
    if posixpath.basename(shared) in tree.train_classes:  # This split has only one class.
        shared = posixpath.dirname(shared)
    prefix, has_classes = shared and f"{shared}/", bool(places - {shared})
    below = {
        folder: path[len(prefix) :] for folder, path in plain.items() if path and path.startswith(prefix)
    }
    return {folder: path.partition("/")[0] for folder, path in below.items() if has_classes}


def _refuse_other_classes(tree: Tree, class_of: dict[str, str]) -> None:
    """Stop if a split's own classes would shift those of train, or if its only class is just a wrapper."""
    by_split: dict[str, set[str]] = {}
    for folder, name in class_of.items():
        split = "" if tree.split_depth is None else splits.part_of(folder, tree.split_depth)
        by_split.setdefault(split, set()).add(name)
    for own in by_split.values() if tree.train_classes else ():
        other = own.difference(tree.train_classes)
        if other and (other != own if len(by_split) == 1 else len(own) == 1):
            raise UsageError(
                f"In {tree.root}, a split has the class {min(other)}, which the split train lacks, so their "
                "labels would not agree. Give --data-path the folder or zip of one split."
            )


def _without_split(folder: str, depth: int | None) -> str:
    """train/cat gives cat, and trainA gives a."""
    parts = enumerate(folder.split("/"))
    return "/".join(
        filter(None, (splits.parse(name)[1] if place == depth else name for place, name in parts))
    )


def _are_numbered_parts(tree: Tree, folders: list[str], extensions: tuple[str, ...]) -> bool:
    """In img2dataset, edm2 and FFHQ, an image's number starts with that of its folder, or lies just above."""
    by_parent: dict[str, list[str]] = {}
    for folder in folders:
        parent, number = posixpath.split(folder)
        if not re.fullmatch(r"\d{5,}", number):
            return False
        images = [path for path in tree.files(folder) if names.ends_with(path, extensions)]
        ends = [re.search(rf"/\D*(\d{{{len(number)}}})\d*\.\w+$", path) for path in (images[0], images[-1])]
        if not all(ends):
            return False
        by_parent.setdefault(parent, []).extend([number, *(match[1] for match in ends if match)])
    return bool(folders) and all(numbers == sorted(numbers) for numbers in by_parent.values())


def _stated_labels(tree: Tree) -> Labels | None:
    """Read each {"labels": [[path, label], ...]}. Its "labels" are null if the data set has none."""
    of_file: dict[str, int] = {}
    origin = ""
    for path in tree.paths(("dataset.json", "dataset.json.partial")):
        if not posixpath.basename(path).lower().startswith("dataset."):
            continue
        if path.endswith(".partial"):
            raise UsageError(f"{tree.root}/{path} is of a cache that is not ready. Finish its job.")
        try:
            content = json.loads(tree.read(f"{tree.root}/{path}"))
        except (BadItem, OSError, ValueError, RecursionError) as error:
            raise UsageError(
                f"Cannot read {tree.root}/{path}: {cause_of(error)}. Fix or remove it."
            ) from None
        rows = content.get("labels", False) if isinstance(content, dict) else False
        if rows is None or (isinstance(rows, list) and all(isinstance(row, list) for row in rows[:1])):
            origin = origin or path
            of_file.update(_pair(tree, path, row) for row in rows or ())
    if not of_file:
        return Labels([], f"{origin} has no labels") if origin else None
    last = max(of_file.values())
    return Labels([f"{label:0{len(str(last))}d}" for label in range(last + 1)], origin, of_file=of_file)


def _pair(tree: Tree, listed_in: str, row: object) -> tuple[str, int]:
    match row:
        case [str(path), int(label)] if 0 <= label < _MOST_CLASSES:
            whole = posixpath.join(posixpath.dirname(listed_in), path.replace("\\", "/"))
            return names.composed(posixpath.normpath(whole)), label
    raise UsageError(
        f"{tree.root}/{listed_in} has the row {json.dumps(row):.100}, which is not a path and a class number "
        f"under {_MOST_CLASSES:,}. Fix or remove that file. For shards, --label-column none leaves it unread."
    )
