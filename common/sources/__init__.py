"""The input of the webdataset layout: finds what --data-path holds, and chooses the source that reads it."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import folders
from ..atomic import is_url
from ..cache import migrate
from ..errors import BadItem, UsageError
from ..items import Item
from ..layouts import sample_table
from ..messages import remarks, without_secrets
from . import inputs, tables, tars, trees
from .inputs import extension
from .samples import ReadOptions, ShardSource

SAMPLES_PER_SHARD = 1000

_KINDS = {  # If a folder or a pattern has several kinds, the first is read.
    "tars": (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"),
    "zips": (".zip",),
    "parquet files": (".parquet",),
    "images": inputs.MEDIA_EXTENSIONS,
    "tables": (".csv", ".tsv", ".jsonl"),
    "lists": (".txt",),
    "JSON arrays": (".json",),
    "others": (".arrow", ".xlsx", ".xls", ".ods", ".gz", ".zst", ".7z", ".rar"),
}
_ARCHIVES = _KINDS["tars"] + _KINDS["zips"]


def shards(
    data_path: str,
    *,
    image_column: str | None = None,
    caption_column: str | None = None,
    label_column: str | None = None,
    output: Path | None = None,
    prompts: bool = False,
    videos: bool = False,
    images: bool = True,
    caption: str | None = None,
    overwrite: bool = False,
) -> ShardSource:
    """A source with one item for each shard.

    `prompts` also accepts captions without images, and `videos` accepts videos as well as images.
    Without `images`, neither is kept. `caption` is for each sample that has none. Class folders give labels
    only if `output` names the cache, since an old cache without labels gets none until an `overwrite`.
    """
    flags = image_column, caption_column, label_column
    image, text, label = ((name or "").strip().lower().lstrip(".") for name in flags)
    options = ReadOptions(image, text, label, prompts, videos, images, caption, SAMPLES_PER_SHARD)
    if os.path.isdir(data_path):
        source = _from_folder(os.path.abspath(data_path), options, output, overwrite)
    else:
        source = _from_pattern(str(data_path), options)
    if label not in ("", "none") and not isinstance(source, tables.TableSource):
        raise UsageError(
            f"{source.location} is no table, so it has no column {label}. --label-column can be none."
        )
    return source


def _from_pattern(pattern: str, options: ReadOptions) -> ShardSource:
    paths = inputs.matching(pattern)
    location = without_secrets(pattern) if is_url(pattern) else os.path.abspath(pattern)
    if is_url(pattern) and not any(path.lower().endswith((*_ARCHIVES, ".parquet")) for path in paths):
        raise UsageError(
            f"{location}: only tars, zips and parquet files are read from a server. "
            "Give a pattern for them, such as 's3://bucket/data/*.tar', or download the data."
        )
    folder = os.path.dirname(paths[0])
    if extension(paths[0]) == ".zip" and (beside := glob.glob("metadata.*", root_dir=folder)):
        remarks.append(f"Warning: {min(beside)} is not read. For its captions, give --data-path {folder}.")
    return _from_files(location, paths, paths, options)


def _from_folder(root: str, options: ReadOptions, output: Path | None, overwrite: bool) -> ShardSource:
    if paths := tars.in_folder(root):
        return _from_files(root, paths, list(_data_files(root)), options)
    if tars.index_of(root):
        raise UsageError(f"{root} is a cache without a finished shard. Finish the job that made it.")
    listing = folders.walk(Path(root))
    shared: dict[str, Any] = {"inputs": [Path(root)], "location": root, "options": options}
    if paths := _archives_or_parquet(root, listing, options):
        if trees.metadata_tables(listing) and all(extension(path) == ".zip" for path in paths):
            with suppress(BadItem, OSError):  # A damaged zip fails later, as a shard.
                listing, zipped = trees.unzipped(root, listing, paths)
                if items := tables.metadata_items(root, listing, options, zipped):
                    return tables.TableSource(items, zipped=zipped, **shared)
        return _from_files(root, paths, list(_data_files(root)), options)
    if items := tables.metadata_items(root, listing, options, {}):
        return tables.TableSource(items, **shared)
    extensions = trees.image_extensions(options)
    if not trees.image_folders(listing, extensions):
        raise UsageError(
            f"No images in {root}. Looked for {' '.join(extensions)}, and found "
            f"{inputs.counted_files(list(trees.paths_in(listing)))}. "
            f"Give a table or a list by its own name, and archives in subfolders as '{root}/**/*.tar'."
        )
    labels = trees.labels_of(listing, options) if output else None
    if labels and not overwrite and migrate.lacks_labels(str(output)):
        remarks.append(f"No labels are stored, as {output} was made without them. --overwrite adds them.")
        labels = None
    elif labels:
        labels.report()
    return trees.FolderSource(trees.items(root, listing, options), labels=labels, **shared)


def _from_files(location: str, candidates: list[str], found: list[str], options: ReadOptions) -> ShardSource:
    """Read one kind of the `candidates`, and report the other files that were `found` at the location."""
    kind, paths = _first_kind(candidates)
    chosen = set(paths)
    inputs.report_unread(
        [path.removeprefix(f"{location}/") for path in found if path not in chosen],
        f"the {len(paths):,} {kind}" if len(paths) > 1 else f"the samples in {paths[0]}",
    )
    inputs.warn_of_splits(location, paths)
    on_disk = () if is_url(location) else list(map(Path, paths))
    shared: dict[str, Any] = {"inputs": on_disk, "location": location, "options": options}
    if kind == "tars":
        indexes = {folder: tars.index_of(folder) for folder in dict.fromkeys(map(os.path.dirname, paths))}
        return tars.TarSource(tars.items(paths, indexes), facts=tars.facts(indexes), **shared)
    if kind == "zips":
        items, labels = _zip_items(paths, options)
        return trees.ZipSource(items, labels=labels, **shared)
    return tables.TableSource(tables.items(paths, options), **shared)


def _zip_items(paths: list[str], options: ReadOptions) -> tuple[list[Item], trees.Labels | None]:
    def listing_of(path: str) -> trees.Listing:
        with suppress(BadItem, OSError):  # A damaged zip fails later, as a shard.
            return trees.open_zip(path).listing()
        return []

    items: list[Item] = []
    labels = None
    listings = inputs.map_files(listing_of, paths)
    for path, name, listing in zip(paths, inputs.unique_names(paths), listings, strict=True):
        # Several zips would each number their own classes, and a zip of one folder may be one of several.
        has_classes = (
            len(paths) == 1 and len(trees.image_folders(listing, trees.image_extensions(options))) > 1
        )
        if has_classes and (labels := trees.labels_of(listing, options)):
            labels.report()
        if unread := trees.metadata_tables(listing):
            remarks.append(
                f"Warning: {unread[0]} in {path} is not read. Unpack the zip for its captions and labels."
            )
        items += trees.items(path, listing, options, prefix=f"{os.path.splitext(name)[0]}-")
    return items, labels


def _first_kind(paths: list[str]) -> tuple[str, list[str]]:
    """The kind to read, and its files. Files of no known kind are read as tars."""
    for kind, endings in _KINDS.items():
        if chosen := [path for path in paths if path.lower().endswith(endings)]:
            if kind == "images":
                raise UsageError(
                    f"{chosen[0]} is one image or video. Give --data-path the folder that holds them."
                )
            if kind == "others":
                raise UsageError(
                    f"{chosen[0]}: shards are not made from {extension(chosen[0])} files. "
                    "Save it as .parquet, .csv or .jsonl, or unpack it."
                )
            return kind, chosen
    return "tars", paths


def _archives_or_parquet(root: str, listing: trees.Listing, options: ReadOptions) -> list[str]:
    """The files to read in place of a folder's images. Images give way only to parquet that embeds images."""
    has_images = trees.image_folders(listing, options.extensions)
    archives = [name for name in listing[0][1] if name.lower().endswith(_ARCHIVES)]
    if archives and not has_images:
        return [os.path.join(root, name) for name in archives]
    parquet = [name for name in trees.paths_in(listing) if extension(name) == ".parquet"]
    if parquet and has_images:
        try:
            from .parquet import embeds_files
        except UsageError:  # A folder of images needs no pyarrow.
            return []
        if not any(embeds_files(os.path.join(root, name)) for name in parquet):
            return []
    inputs.refuse_splits(root, parquet)
    return [os.path.join(root, name) for name in parquet]


def _data_files(root: str) -> Iterator[str]:
    """The visible files, for a message. It skips our caches in subfolders, and a cache's index and tables."""
    ours = ("/index.json", sample_table.SUFFIX) if tars.index_of(root) else ()
    for parent, subfolders, names in os.walk(root):
        visible = (name for name in sorted(subfolders) if not name.startswith("."))
        subfolders[:] = [name for name in visible if not os.path.isdir(f"{parent}/{name}/.featcache")]
        paths = (os.path.join(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if not path.endswith(ours))
