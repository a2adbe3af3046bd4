"""Cuts tables into shards. A table is given by name, or is found as the metadata of a folder or a zip."""

import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..atomic import is_url
from ..errors import BadItem, UsageError, cause_of
from ..folders import companions, names, splits
from ..folders.choosing import refuse_left_out, report_left_out
from ..folders.tree import Tree
from ..items import Item
from ..messages import counted, remarks, some
from . import inputs, rows, samples, trees
from .columns import Columns, NoSuchColumn, Span, Table
from .rows import Zipped
from .samples import ReadOptions
from .spans import refuse_unclear
from .zips import open_zip


class Cut(NamedTuple):
    shard: Item
    splits: set[str]  # what `Table.split_of` gives for its rows


def cuts_of(paths: list[str], options: ReadOptions) -> list[Cut]:
    def cut(path: str) -> tuple[Columns | None, dict[Span, set[str]]]:
        with suppress(BadItem, OSError):
            table, spans = _cut(path, options)
            return table.columns, spans
        return None, {(): set()}  # A file that cannot be opened fails as one shard.

    found: list[Cut] = []
    first_paths: dict[Columns, str] = {}
    cuts = inputs.map_files(cut, paths)
    for path, name, (columns, spans) in zip(paths, inputs.unique_names(paths), cuts, strict=True):
        if columns:
            first_paths.setdefault(columns, path)
        if not spans:
            remarks.append(f"{path} has no rows.")
        stem = os.path.splitext(name)[0]
        found += (
            Cut(Item(f"{stem}-{n:05d}.tar", path, span=span), spans[span]) for n, span in enumerate(spans)
        )
    if not found:
        raise UsageError(f"{paths[0]} has no rows.")
    for columns, path in first_paths.items():
        keeps_images = options.keeps_images and columns.image
        advice = " (--image-column none reads the captions alone)" if keeps_images else ""
        remarks.append(f"Columns of {path}: {columns.identity}{advice}")
    return found


def of_split(where: str, cuts: list[Cut], choice: splits.Choice) -> tuple[list[Item], set[str] | None]:
    """The shards with rows of the chosen split, and `TableSource.taken`."""
    found = set().union(*(cut.splits for cut in cuts))
    taken = choice.among_rows(where, found)
    return [
        cut.shard for cut in cuts if cut.splits & taken or not cut.splits
    ], None if taken == found else taken


# The metadata of a folder or a zip


def metadata_in(tree: Tree) -> list[str]:
    paths = tree.paths(names.METADATA_TABLES)
    return [path for path in paths if posixpath.basename(path).lower() in names.METADATA_TABLES]


def metadata_cuts(
    tree: Tree, options: ReadOptions, choice: splits.Choice, zipped: Zipped, prefix: str = ""
) -> list[Cut]:
    """Shards from a tree's metadata tables. There are none if it has no table that is of use."""
    if not (tables := metadata_in(tree)):
        return []
    if len(set(map(os.path.dirname, tables))) < len(tables):
        raise UsageError(
            f"{tree.root} has two tables for one folder ({some(tables[:4], len(tables))}). Keep one."
        )
    choice.notice(tables)
    has_caption_files = trees.has_captions(tree, options.videos)
    named: set[str] = set()
    found: list[Cut] = []
    for name in tables:
        path = os.path.join(tree.root, name)
        try:
            table, spans = _cut(path, options)
            if not table.columns.image or not spans:
                raise NoSuchColumn(f"{path} names no images.", table.names if spans else ())
            if has_caption_files and not table.columns.caption:
                raise NoSuchColumn(f"{path} has no caption column, and the captions are files.", table.names)
            files = [file for span in spans for file in _files(tree, table, span, zipped)]
            if zipped and files and not any(".zip/" in file.lower() for file in files):
                raise NoSuchColumn(f"{path} names no images in the zips beside it.", table.names)
        except NoSuchColumn as error:
            _do_without(error, options, choice, has_caption_files)
            return []
        except (BadItem, OSError) as error:
            raise UsageError(f"Cannot read {path}: {cause_of(error)}. Fix it, or move it away.") from None
        named.update(files)
        for span in spans:
            found.append(
                Cut(Item(f"{prefix}{len(found):05d}.tar", tree.root, members=(name,), span=span), spans[span])
            )
    remarks.append(f"Columns of {path}: {table.columns.identity}")
    if len(tables) > 1:
        remarks.append(f"{counted(len(tables), 'table')} go into one cache: {some(tables[:3], len(tables))}")
    _account_for_the_rest(tree, options, named | set(tables), path)
    return found


def unzipped(tree: Tree, zips: list[str]) -> tuple[Tree, Zipped]:
    """For a table beside zips: the tree with each zip as a folder, and where the table's paths lead.

    A path starts at the zip's top, or has the zip's name before it.
    """
    folders = tree.only(lambda path: f"{tree.root}/{path}" not in zips).folders
    zipped: Zipped = {}
    for path in zips:
        inside = (archive := open_zip(path)).tree()
        top = path[len(tree.root) + 1 :]
        folders |= {f"{top}/{folder}".rstrip("/"): files for folder, files in inside.folders.items()}
        starts = tree.root, posixpath.dirname(path), path[:-4]
        for name in inside.paths():
            for spelling in {names.composed(f"{start}/{name}") for start in starts}:
                zipped[spelling] = None if spelling in zipped else archive, name
    return replace(tree, folders=folders), zipped


def _files(tree: Tree, table: Table, span: Span, zipped: Zipped) -> Iterator[str]:
    """The images that these rows name, as the tree calls them."""
    for name in table.image_names(span[1:]):
        archive, member = zipped.get(names.composed(table.path_of(name))) or (None, "")
        path = f"{archive.path}/{member}" if archive else table.path_of(name)
        yield names.composed(path.removeprefix(f"{posixpath.normpath(tree.root)}/"))


def _do_without(error: NoSuchColumn, options: ReadOptions, choice: splits.Choice, has_captions: bool) -> None:
    """Let the files be read without their table, unless the run needs its captions, labels or splits."""
    if (options.needs_captions or options.image_column or options.caption_column) and not has_captions:
        raise error
    if (options.label_column or "label") in error.names or ("split" in error.names and not choice.takes_all):
        raise UsageError(
            f"{error} So its labels and splits cannot be read. Fix the table, or read the files without "
            "the table: --label-column none --split all."
        )
    remarks.append(f"{error} The files are read without it.")


def _account_for_the_rest(tree: Tree, options: ReadOptions, named: set[str], table: str) -> None:
    """A table may choose among the images. But if it lacks most of them, it is probably out of date."""
    left_out = [path for path in tree.paths() if names.composed(path) not in named]
    masks = companions.find(tree.paths, options.extensions) if left_out else {}
    images = [
        path for path in left_out if names.ends_with(path, names.IMAGE_EXTENSIONS) and path not in masks
    ]
    is_large = len(images) > len(named) or tree.split_depth is not None  # A split may have no table.
    if is_large and images and not (options.image_column or options.image_root or inputs.in_zip(table)):
        advice = f"They have no row. Add their rows, or read only the table: --data-path {table}"
        refuse_left_out(tree.root, images, sorted(named), advice)
    report_left_out(left_out, f"the images with a row in {os.path.basename(table)}")


# One table


def _cut(path: str, options: ReadOptions) -> tuple[Table, dict[Span, set[str]]]:
    """The table, and each shard's `Item.span` with its splits. That span starts with the file's version."""
    version = inputs.version(path)
    table = rows.opened(path, options, version)
    if (has_videos := table.holds_videos()) and options.reads_frames:
        refuse_unclear(table)
    size = math.ceil(options.shard_size / (samples.VIDEO_WEIGHT if has_videos else 1))
    label, image = table.columns.label, table.columns.image
    has_paths = not table.embeds and (not is_url(path) or inputs.in_zip(path))
    has_text_labels = label and any(isinstance(value, str) for value in table.examples(label))
    columns = [table.split_column or (image if has_paths else ""), label if has_text_labels else ""]
    spans = {}
    for span, (places, labels) in table.surveyed(size, columns):
        if unclear := [each for each in labels if samples.is_unclear_number(each)]:
            raise UsageError(
                f'{path} has the label "{unclear[0]}", whose separator may stand for thousands or for '
                "decimals. Write the labels as plain numbers, or pass --label-column none."
            )
        spans[span] = table.splits_of(places) or {"/"}
    return table, {(version, *span): found for span, found in spans.items()}


def require_images(shards: list[Item], options: ReadOptions) -> None:
    """Stop if none of the image files that the first and the last shard name is there."""
    paths: list[str] = []
    for shard in (each for each in (shards[0], shards[-1]) if each.span):
        table = rows.opened(shard.files[0], options, shard.span[0])
        if not (table.embeds or is_url(table.path) or inputs.in_zip(table.path)):
            paths += map(table.path_of, table.image_names(shard.span[1:]))
    if paths and not any(map(os.path.exists, map(names.as_on_disk, paths))):
        raise UsageError(
            f"{table.path} names images that are not there, such as {paths[-1]:.300}. Give --image-root the "
            f"folder in which its paths start{', or pass --no-images' * options.keeps_images}."
        )
