"""Which files of a tree are the data: those of one split, without masks. It accounts for all the others."""

import os
import posixpath
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from ..errors import UsageError
from ..messages import counted, remarks, some
from . import companions, names, splits
from .labels import class_of_folders
from .tree import Tree

_LISTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet")
_OTHER_IMAGES = (".jxl", ".psd", ".exr", ".tga", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf")


def of_split(where: str, trees: list[Tree], choice: splits.Choice, extensions: tuple[str, ...]) -> list[Tree]:
    """Keep the chosen split of a folder, or of several zips, whose folders count together."""
    counts = +Counter(dict(place for tree in trees for place in _places(tree, extensions)))
    in_splits = sum(count for place, count in counts.items() if splits.is_named_in(place))
    depth = choice.depth_in(where, counts)
    parts = {} if depth is None else {place: splits.part_of(place, depth) for place in counts}
    are_strays = 10 * in_splits < counts.total()  # Such a few are plots, or a class of trains.
    if depth is None or (are_strays and not any(map(splits.is_held_out, parts.values()))):
        choice.notice(counts)
        is_one_split = not splits.parse(posixpath.basename(where))[1]  # such as ImageNet's train
        if are_strays and not (choice.takes_all or is_one_split):
            _refuse_lists_of_splits(trees, extensions)
        return trees
    taken = set(choice.among_paths(where, counts))
    split_of = splits.of_names(set(parts.values()))
    below = {splits.part_of(place, depth + 1) for place in counts} - {""}
    has_train = any(splits.parse(name)[0] == "train" for name in split_of)
    may_be_classes = not below if has_train else below.isdisjoint(split_of)
    if choice.takes_all and may_be_classes and in_splits < counts.total() and len(split_of) > 2:
        return trees  # car/, test/ and train/ are classes, and so are Ann/, Bob/ and Val/.
    if left_out := counts.total() - sum(map(counts.__getitem__, taken)):
        remarks.append(f"Left out, as not of the split {choice.name}: {counted(left_out, 'file')}")
    train = {place for place in counts if split_of[parts[place]] == "train"}
    known = {
        name
        for tree in trees
        for name in classes_in(_only_places(tree, train, depth, extensions), extensions)
    }
    return [
        replace(_only_places(tree, taken, depth, extensions), train_classes=tuple(sorted(known)))
        for tree in trees
    ]


def classes_in(tree: Tree, extensions: tuple[str, ...]) -> set[str]:
    images = _without(tree, companions.find(tree.paths, extensions), extensions)
    return set(class_of_folders(images, extensions, below_shared=True).values())


def _refuse_lists_of_splits(trees: list[Tree], extensions: tuple[str, ...]) -> None:
    """Stop if only lists, such as train.csv and test.csv, say which image is of which split."""
    for tree in trees:
        lists = [path for path in tree.paths(_LISTS) if splits.parse(posixpath.basename(path))[0]]
        images = set(map(names.composed, tree.paths(extensions))) if lists else set()
        captioned = images.union(map(names.stem, images))
        lists = [path for path in lists if names.stem(path) not in captioned]
        if splits.are_alike(map(posixpath.basename, lists)):
            raise UsageError(
                f"{tree.root} has lists of several splits: {some(lists[:3], len(lists))}. Take every image "
                "with --split all. For one split, give --data-path a folder of its images, or with --layout "
                "webdataset a table of their paths that has a header."
            )


def _places(tree: Tree, extensions: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """Each folder with its count of images. If their names hold the splits, each image is a place itself."""
    for folder, files in tree:
        images = [path for path in files if names.ends_with(path, extensions)]
        by_name = splits.are_by_name(folder, images)
        yield from dict.fromkeys(images, 1).items() if by_name else [(folder, len(images))]


def _only_places(tree: Tree, places: set[str], depth: int, extensions: tuple[str, ...]) -> Tree:
    tops = {tuple(place.split("/")[: depth + 1]) for place in places}
    folders = {
        folder: joined
        for folder, joined in tree.folders.items()
        if not folder or folder.count("/") < depth or tuple(folder.split("/")[: depth + 1]) in tops
    }
    return replace(tree, folders=folders, split_depth=depth).only(
        lambda path: (
            path.rpartition("/")[0] in places or path in places or not names.ends_with(path, extensions)
        )
    )


def without_companions(tree: Tree, extensions: tuple[str, ...]) -> Tree:
    found = companions.find(tree.paths, extensions)
    if doubtful := next((path for path in found if companions.may_be_a_class(path, found[path])), ""):
        raise UsageError(
            f"In {tree.root}, {doubtful} may be the mask of {found[doubtful]}, or an image of another class. "
            "If its folder holds masks, move it away or give --data-path the images' folder. If it is a "
            "class, join the words of its name, as in facemask."
        )
    report_companions(found)
    return _without(tree, found, extensions)


def _without(tree: Tree, found: Collection[str], extensions: tuple[str, ...]) -> Tree:
    if not found:
        return tree
    kept = tree.only(lambda path: path not in found)
    # A folder that held only masks is no class, and nor are those above it.
    before, after = (
        {
            above
            for folder in each.folders_with(extensions)
            for above in accumulate(folder.split("/"), posixpath.join)
        }
        for each in (tree, kept)
    )
    return replace(
        kept,
        folders={each: kept.folders[each] for each in kept.folders if each in after or each not in before},
    )


def unreadable_data(tree: Tree, extensions: tuple[str, ...]) -> list[str]:
    """Archives and pictures that are not of these kinds, unless they are there in another form too."""
    kinds = (*_OTHER_IMAGES, *names.ARCHIVE_EXTENSIONS)
    others = [path for path in tree.paths(kinds) if not names.ends_with(path, extensions)]
    stems = {*tree.folders, *map(names.stem, tree.paths(extensions))} if others else set()
    others = [path for path in others if names.stem(path).removesuffix(".tar") not in stems]
    return [path for path in others if not _is_unpacked(f"{tree.root}/{path}")]


def _is_unpacked(path: str) -> bool:
    """Whether this is a zip whose last file lies beside it."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # A damaged zip can raise anything.
        last = [name for name in archive.namelist() if not names.is_system(name)][-1]
        return os.path.exists(os.path.join(os.path.dirname(path), last))
    return False


def are_few(left_out: int, read: int) -> bool:
    """So few may be a logo and a figure beside the data."""
    return left_out <= min(100, max(2, read // 10))


def refuse_left_out(
    root: str, left_out: Collection[str], read: Collection[str], advice: str, *, tolerant: bool = True
) -> None:
    """Stop if the files that a run would leave out may be the data, as they are many or large."""

    def size(path: str) -> int:
        with suppress(OSError):
            return os.path.getsize(os.path.join(root, path))
        return 0

    if tolerant and are_few(len(left_out), len(read)):
        lost = sum(map(size, left_out))
        if not lost or any(total > lost for total in accumulate(map(size, read))):
            return
    raise UsageError(
        f"In {root}, this run would read {counted_files(read)}, and leave out {counted_files(left_out)}, "
        f"which may be the data. {advice}"
    )


def report_left_out(paths: Collection[str], what_is_read: str) -> None:
    if paths:
        remarks.append(f"Only {what_is_read} are read. Left out: {counted_files(paths)}")


def report_companions(paths: Collection[str]) -> None:
    if paths:
        remarks.append(
            f"Left out, as masks, thumbnails or copies of other images: {counted_files(sorted(paths))}"
        )


def counted_files(paths: Collection[str]) -> str:
    """The count, with examples. One example of each extension comes before a second of any."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(names.extension(path), []).append(path)
    examples = [path for turn in range(3) for group in groups.values() for path in group[turn : turn + 1]]
    return f"{counted(len(paths), 'file')} ({some(examples[:5], len(paths))})" if paths else "no files"
