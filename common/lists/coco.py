"""Items from COCO-style annotations: instances, captions, panoptic or LVIS."""

import io
import json
import os
import posixpath
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from .. import atomic, lists
from ..errors import BadItem, UsageError
from ..folders.names import as_on_disk
from ..items import Item, Source
from .json_rows import as_text, invalid_json


def source(annotations: Path, image_root: Path, categories: Sequence[str] = ()) -> Source:
    """The listed images, keyed by name. With `categories`, those that show any of them."""
    if not annotations.is_file():
        raise UsageError(f"{annotations} is not a file. Give COCO's annotations, or leave --annotations out.")
    items = _images(annotations, image_root, categories)
    return Source(items, [annotations, image_root], partial(_copy_without, annotations))


def _images(annotations: Path, image_root: Path, categories: Sequence[str]) -> Iterator[Item]:
    dataset = _read(annotations, slim=True)
    wanted = _images_with(dataset, categories, annotations) if categories else None
    for index, image in enumerate(dataset["images"]):
        row = lists.Row(image, index, f"{annotations}, image {index + 1}")
        try:
            if wanted is None or str(row.get("id")) in wanted:
                name = _name(row, image_root)
                path = as_on_disk(os.path.abspath(image_root / name))
                yield Item(name.lstrip("/"), path, origin=row.origin, row=index)
        except BadItem as error:
            yield Item("", origin=row.origin, row=index, problem=str(error))


def _copy_without(annotations: Path, rows: Collection[int], destination: Path) -> None:
    """Write the annotations again, without some images and their annotations."""
    dataset = _read(annotations, slim=False)
    dataset["images"] = [image for index, image in enumerate(dataset["images"]) if index not in rows]
    ids = {str(image.get("id")) for image in dataset["images"] if isinstance(image, dict)}
    if "annotations" in dataset:
        dataset["annotations"] = [
            entry for entry in dataset["annotations"] if str(entry.get("image_id")) in ids
        ]
    atomic.write(destination.absolute(), json.dumps(dataset).encode())


def _name(row: lists.Row, image_root: Path) -> str:
    """The image's path from the root. LVIS v1 has only a URL, which ends in the folder and the name."""
    url = row.get("coco_url")
    if row.get("file_name") is None and url is not None:
        return "/".join(row.path("coco_url").split("/")[-2:])
    name = posixpath.normpath(row.path("file_name"))
    # LVIS v0.5 uses COCO 2014's names for the files of 2017: COCO_val2014_<the name in the URL>.
    if isinstance(url, str) and name.endswith(f"_{posixpath.basename(url)}"):
        names = (name, posixpath.basename(url), "/".join(url.split("/")[-2:]))
        return next((found for found in names if (image_root / found).exists()), name)
    return name


def _read(path: Path, *, slim: bool) -> dict[str, Any]:
    def without_masks(fields: dict[str, Any]) -> dict[str, Any]:
        fields.pop("segmentation", None)  # The masks would take gigabytes once parsed.
        return fields

    try:
        with path.open("rb") as file, as_text(file, path) as text:
            dataset = json.load(text.file, object_hook=without_masks if slim else None)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: {invalid_json(error)}. Fix it there.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {invalid_json(error)}") from None
    if not isinstance(dataset, dict) or not isinstance(dataset.get("images"), list):
        raise UsageError(f'{path} has no "images" list. Give a COCO or LVIS annotation file.')
    return dataset


def _images_with(dataset: dict[str, Any], categories: Sequence[str], path: Path) -> set[str]:
    from pycocotools.coco import COCO

    coco = COCO()
    try:
        # Panoptic files keep their categories in segments_info, where pycocotools does not look.
        shown = [
            (str(entry["image_id"]), str(part["category_id"]))
            for entry in dataset.get("annotations", [])
            for part in entry.get("segments_info", [entry])
            if "category_id" in part
        ]
        coco.dataset = {
            "annotations": [
                {"id": n, "image_id": pair[0], "category_id": pair[1]} for n, pair in enumerate(shown)
            ],
            "categories": [
                {"id": str(kind["id"]), "name": kind["name"]} for kind in dataset.get("categories", [])
            ],
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path}: --category cannot read its annotations or categories ({error!r})."
        ) from None
    with redirect_stdout(io.StringIO()):
        coco.createIndex()
    wanted: set[str] = set()
    for name in categories:
        if not (ids := coco.getCatIds(catNms=[name])):
            known = ", ".join(str(kind["name"]) for kind in coco.dataset["categories"][:8]) or "none"
            raise UsageError(f"{path} has no category {name!r}. Its first categories: {known}.")
        for category_id in ids:
            wanted.update(coco.getImgIds(catIds=[category_id]))
    return wanted
