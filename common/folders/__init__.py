"""Items from folders of images. Each item's key is its path under the folder, and `split` is --split."""

import csv
import json
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..atomic import refuse_url
from ..errors import UsageError
from ..hashes import open_input
from ..items import Item
from ..messages import remarks
from . import choosing, names, splits
from .choosing import counted_files, refuse_left_out, report_left_out
from .labels import Labels, labels_of
from .names import IMAGE_EXTENSIONS
from .tree import Tree, walk

_IN_CLASSES = "Move them into a class folder or away, or give --data-path the folder that holds the data."


class ImageFolder:
    """The images, in the order and with the labels of torchvision's ImageFolder. Without classes, label 0.

    A key starts with its class, which is put before the path where that has another first folder.
    """

    def __init__(self, root: Path, split: str | None = None) -> None:
        whole = _of_split(root, split)
        if "" in (places := whole.folders_with(IMAGE_EXTENSIONS)) and len(places) > 1:
            _outside(whole, _labels_of(whole))  # ImageFolder takes even thumbnails/ for the only class.
        self._tree, self._labels = _below_wrapper(choosing.without_companions(whole, IMAGE_EXTENSIONS), split)
        tree, self.classes = self._tree, self._labels.classes
        first = {folder.partition("/")[0] for folder in tree.folders_with(IMAGE_EXTENSIONS)}
        self.top_folders = self.classes or sorted(first - {""})  # of the keys
        self._left_out = set(_outside(tree, self._labels))
        # A table's words may only repeat the names of the class folders.
        _refuse_table_with("label", whole, only_numbers=len(self.classes) > 1)
        _report(tree, self._left_out)
        remarks.append(f"{self._labels}{'' if self.classes else ', so every label is 0'}.")

    def __iter__(self) -> Iterator[Item]:
        tree, labels = self._tree, self._labels
        # ImageFolder goes class by class, and sorts a class's folders by their whole path.
        for folder in sorted(tree.folders, key=lambda each: labels.of_folder.get(each, 0)):
            for path in tree.files(folder):
                if names.ends_with(path, IMAGE_EXTENSIONS) and path not in self._left_out:
                    label = labels.of(path)
                    key = path if "." in path.rpartition("/")[2] else f"{path}.jpg"
                    if label is not None and not key.startswith(f"{self.classes[label]}/"):
                        key = f"{self.classes[label]}/{key}"
                    problem = f"{labels.origin} has no label for it" if label is None and self.classes else ""
                    yield Item(key, f"{tree.root}/{path}", label=label or 0, problem=problem)


def image_folder(root: Path, split: str | None = None) -> Iterator[Item]:
    return iter(ImageFolder(root, split))


def all_images(root: Path, split: str | None = None) -> Iterator[Item]:
    """Every image under a folder, sorted."""
    tree = choosing.without_companions(_of_split(root, split), IMAGE_EXTENSIONS)
    _report(tree, set())
    return (Item(path, f"{tree.root}/{path}") for path in tree.paths(IMAGE_EXTENSIONS))


def flat_folder(root: Path, split: str | None = None) -> Iterator[Item]:
    """The images of one folder, sorted: the given one, or that of the split."""
    images = list(all_images(root, split))
    if splits.Choice(split).takes_all:
        return iter(images)
    top = min((item.key.rpartition("/")[0] for item in images), key=len) if split else ""
    read = [item for item in images if item.key.rpartition("/")[0] == top]
    below = [item.key for item in images if item.key.rpartition("/")[0] != top]
    refuse_left_out(
        str(root), below, [item.key for item in read], "Give --data-path the folder with the data."
    )
    report_left_out(below, f"the images directly in {root / top}")
    return iter(read)


def require_folder(folder: Path, flag: str = "--data-path") -> None:
    refuse_url(folder, flag)
    if not folder.is_dir():
        state = "is not a folder" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {state}. Give {flag} the folder that holds the data.")


def no_images(tree: Tree, advice: str) -> UsageError:
    has_videos = any(tree.paths(names.VIDEO_EXTENSIONS))
    advice = "For videos, give the latents script --layout webdataset and --frames." if has_videos else advice
    return UsageError(f"No images in {tree.root}, which holds {counted_files(list(tree.paths()))}. {advice}")


def _of_split(root: Path, split: str | None) -> Tree:
    require_folder(root)
    choice = splits.Choice(split)
    [tree] = choosing.of_split(str(root.absolute()), [walk(root)], choice, IMAGE_EXTENSIONS)
    if not tree.folders_with(IMAGE_EXTENSIONS):
        raise no_images(tree, "Archives and tables need --layout webdataset.")
    if not (choice.takes_all or choice.is_found):
        _refuse_table_with("split", tree, ", or pass --split all")
    choice.require_found(tree.root)
    return tree


def _labels_of(tree: Tree) -> Labels:
    return labels_of(tree, IMAGE_EXTENSIONS, below_shared=False)


def _below_wrapper(tree: Tree, split: str | None) -> tuple[Tree, Labels]:
    """A folder that holds all images is no class if it is a split's, or if its subfolders divide them."""
    places, depth = tree.folders_with(IMAGE_EXTENSIONS), tree.split_depth
    shared = posixpath.commonpath(places)
    divides = shared not in places and posixpath.basename(shared) not in tree.train_classes
    if shared and depth is not None and shared.count("/") >= depth:
        tree = tree.under(shared if divides or shared.count("/") == depth else posixpath.dirname(shared))
        return tree, _labels_of(tree)
    labels = _labels_of(tree)
    if not (shared and divides and labels.of_folder) or depth is not None or splits.Choice(split).takes_all:
        return tree, labels
    if not split:
        raise UsageError(
            f"All images in {tree.root} lie below {shared}/, so they would be one class. For its subfolders "
            f"as classes, give --data-path {tree.root}/{shared}. For one class, pass --split all."
        )
    return tree.under(shared), _labels_of(tree.under(shared))


def _outside(tree: Tree, labels: Labels) -> list[str]:
    """The images beside the class folders, which ImageFolder leaves out. Many of them stop the run."""
    folders = (folder for folder in tree.folders if labels.of_folder and folder not in labels.of_folder)
    outside = [
        path for folder in folders for path in tree.files(folder) if names.ends_with(path, IMAGE_EXTENSIONS)
    ]
    if outside:
        read = [path for path in tree.paths(IMAGE_EXTENSIONS) if labels.of(path) is not None]
        refuse_left_out(tree.root, outside, read, _IN_CLASSES)
    return outside


def _report(tree: Tree, outside: set[str]) -> None:
    """Count the files that are not read, and stop if they may be the data."""
    if others := choosing.unreadable_data(tree, IMAGE_EXTENSIONS):
        advice = "Unpack or convert those files, or move them away."
        refuse_left_out(tree.root, others, list(tree.paths(IMAGE_EXTENSIONS)), advice)
    left_out = [
        path for path in tree.paths() if path in outside or not names.ends_with(path, IMAGE_EXTENSIONS)
    ]
    report_left_out(left_out, f"the images {'in class folders' if outside else f'in {tree.root}'}")


def _refuse_table_with(column: str, tree: Tree, way_out: str = "", *, only_numbers: bool = False) -> None:
    for path in tree.paths(names.METADATA_TABLES):
        row = _first_row(f"{tree.root}/{path}")
        if column in row and (str(row[column]).strip()[:1].isdigit() or not only_numbers):
            raise UsageError(
                f"{tree.root}/{path} has the column {column}, which only --layout webdataset reads. Use that "
                f"layout{way_out}, or move the table away."
            )


def _first_row(path: str) -> dict[str, object]:
    """In lower case, and without what is not ASCII. Only the optional sources/ reads whole tables."""
    if names.extension(path) == ".parquet":
        with suppress(ImportError, LookupError, ValueError, StopIteration), open_input(path) as file:
            from pyarrow.parquet import ParquetFile

            row = next(ParquetFile(file).iter_batches(1)).to_pylist()[0]
            return {name.strip().lower(): cell for name, cell in row.items()}
        return {}
    with open_input(path) as file:
        lines = file.read(1 << 20).lower().replace(b"\0", b"").decode("ascii", "ignore").strip().splitlines()
    with suppress(LookupError, ValueError, TypeError, StopIteration, csv.Error):
        if names.extension(path) == ".jsonl":
            return dict(json.loads(lines[0]))
        row = next(csv.DictReader(lines, delimiter=max(",;\t|", key=lines[0].count), skipinitialspace=True))
        return {str(name).strip(): cell for name, cell in row.items()}
    return {}
