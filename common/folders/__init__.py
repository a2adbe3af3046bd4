"""Items from folders of images. Each item's key is its path under the folder, and `split` is --split."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..atomic import refuse_url
from ..errors import UsageError
from ..hashes import open_input
from ..items import Item
from ..messages import remarks
from . import names, splits
from .labels import labels_of
from .names import IMAGE_EXTENSIONS
from .tree import Tree, counted_files, refuse_left_out, report_left_out, walk

_IN_CLASSES = "Move them into a class folder or away, or give --data-path the folder that holds the data."


class ImageFolder:
    """The images, in the order and with the labels of torchvision's ImageFolder. Without classes, label 0.

    A key starts with its class, which is put before the path where that has another first folder.
    """

    def __init__(self, root: Path, split: str | None = None) -> None:
        tree = _inside_split(_of_split(root, split), split)
        self._outside(tree)  # ImageFolder would take a folder of masks or thumbnails for the only class.
        self._tree = tree = tree.without_companions(IMAGE_EXTENSIONS)
        self._labels = labels_of(tree, IMAGE_EXTENSIONS, below_shared=False)
        self.classes = self._labels.classes
        first = {folder.partition("/")[0] for folder in tree.folders_with(IMAGE_EXTENSIONS)}
        self.top_folders = self.classes or sorted(first - {""})  # of the keys
        self._left_out = set(self._outside(tree))
        if not self.classes:
            _refuse_table_of_labels(tree)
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

    @staticmethod
    def _outside(tree: Tree) -> list[str]:
        """The images beside the class folders, which ImageFolder leaves out. Many of them stop the run."""
        classes = labels_of(tree, IMAGE_EXTENSIONS, below_shared=False).of_folder
        outside = [
            path
            for folder in (tree.folders if classes else ())
            if folder not in classes
            for path in tree.files(folder)
            if names.ends_with(path, IMAGE_EXTENSIONS)
        ]
        if outside:
            read = [path for path in tree.paths(IMAGE_EXTENSIONS) if path.rpartition("/")[0] in classes]
            refuse_left_out(tree.root, outside, read, _IN_CLASSES)
        return outside


def image_folder(root: Path, split: str | None = None) -> Iterator[Item]:
    return iter(ImageFolder(root, split))


def all_images(root: Path, split: str | None = None) -> Iterator[Item]:
    """Every image under a folder, sorted."""
    tree = _of_split(root, split).without_companions(IMAGE_EXTENSIONS)
    _report(tree, set())
    return (Item(path, f"{tree.root}/{path}") for path in tree.paths(IMAGE_EXTENSIONS))


def flat_folder(root: Path, split: str | None = None) -> Iterator[Item]:
    """The images of one folder, sorted: the given one, or that of the split."""
    images = list(all_images(root, split))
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
    tree = walk(root).of_split(choice, IMAGE_EXTENSIONS)
    if not tree.folders_with(IMAGE_EXTENSIONS):
        raise no_images(tree, "Archives and tables need --layout webdataset.")
    choice.require_found(tree.root)
    return tree


def _inside_split(tree: Tree, split: str | None) -> Tree:
    """If all images lie in the folder of one split, read that folder as if it had been given."""
    places, depth = tree.folders_with(IMAGE_EXTENSIONS), tree.split_depth
    tops = {"/".join(folder.split("/")[: (depth or 0) + 1]) for folder in places}
    if len(tops) > 1 or (top := tops.pop()).count("/") != (depth or 0) or not top:
        return tree
    if depth is None:  # No other split lies beside it.
        if len(places) == 1 or splits.parse(top)[1]:
            return tree
        if not split:
            raise UsageError(f"{tree.root} holds only {top}/, which would be one class. Pass --split {top}.")
    return tree.under(top)


def _report(tree: Tree, outside: set[str]) -> None:
    """Count the files that are not read, and stop if they may be the data."""
    if others := tree.unreadable_data(IMAGE_EXTENSIONS):
        advice = "Unpack or convert those files, or move them away."
        refuse_left_out(tree.root, others, list(tree.paths(IMAGE_EXTENSIONS)), advice)
    left_out = [
        path for path in tree.paths() if path in outside or not names.ends_with(path, IMAGE_EXTENSIONS)
    ]
    report_left_out(left_out, f"the images {'in class folders' if outside else f'in {tree.root}'}")


def _refuse_table_of_labels(tree: Tree) -> None:
    """Without this, every image would get label 0."""
    for path in tree.paths(names.METADATA_TABLES[:3]):
        with open_input(f"{tree.root}/{path}") as file:
            if re.search(
                rb"""(?i)(^\W*|[,;\t|{]\s*["']?)label["']?\s*([,;:\t|]|$)""", file.readline(1 << 16)
            ):
                raise UsageError(
                    f"{tree.root}/{path} has labels, which only --layout webdataset reads. Use that layout, "
                    "or sort the images into class folders, or move the table away."
                )
