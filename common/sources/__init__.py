"""The input of the webdataset layout: finds what --data-path holds, and hands it to the right reader."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import BadItem, UsageError
from ..items import Item
from ..layouts import sample_table
from ..messages import remarks, without_secrets
from . import inputs, names, remote, tables, tars, trees
from .samples import NONE, Unpacker, Wanted
from .shard_inputs import CaptionUnpacker, ShardSource

SAMPLES_PER_SHARD = 1000

_KINDS = {  # if a folder or a pattern has several kinds, the first is read
    "tars": (".tar", *tars.COMPRESSIONS),
    "zips": (".zip",),
    "parquet files": (".parquet",),
    "images": names.MEDIA_EXTENSIONS,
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
    """One item for each shard, and the unpacker that reads them.

    `prompts` also accepts captions without images, and `videos` accepts videos as well as images.
    Without `images`, neither is read. `caption` is for each sample that has none. Class folders give labels
    only if `output` names the cache, since an old cache without labels gets none until an `overwrite`.
    """
    flags = image_column, caption_column, label_column
    image, text, label = ((name or "").strip().lower().lstrip(".") for name in flags)
    wanted = Wanted(image, text, prompts, videos, images, caption, label)
    source = _source(data_path, wanted, output, overwrite)
    if label not in ("", NONE) and not isinstance(source.unpacker, tables.TableUnpacker):
        raise UsageError(
            f"{source.location} is no table, so it has no column {label}. --label-column can be none."
        )
    source = replace(source, reads="text" if prompts else "image", facts=_facts_of(data_path))
    if caption is not None or not images:
        return replace(source, unpacker=CaptionUnpacker(source.unpacker, wanted))
    return source


def _source(data_path: str, wanted: Wanted, output: Path | None, overwrite: bool) -> ShardSource:
    if inputs.is_url(data_path):
        remote.forget()
        paths, location = inputs.matching(data_path), without_secrets(data_path)
        if not any(path.lower().endswith(_ARCHIVES + _KINDS["parquet files"]) for path in paths):
            raise UsageError(
                f"{location}: only tars, zips and parquet files are read from a server. "
                "Give a pattern for them, such as 's3://bucket/data/*.tar', or download the data."
            )
        return replace(_from_files(location, paths, paths, wanted), inputs=())
    location = os.path.abspath(data_path)
    if not inputs.is_folder(data_path):
        paths = inputs.matching(str(data_path))
        folder = os.path.dirname(paths[0])
        if names.extension(paths[0]) == ".zip" and (beside := inputs.names_in(folder, "metadata.*")):
            remarks.append(f"Warning: {beside[0]} is not read. For its captions, give --data-path {folder}.")
        return _from_files(location, paths, paths, wanted)
    if paths := tars.in_folder(location):
        return _from_files(location, paths, _data_files(location), wanted)
    listing = inputs.listing(Path(location))
    if paths := _archives_or_parquet(location, listing, wanted):
        if trees.metadata_tables(listing) and all(names.extension(path) == ".zip" for path in paths):
            with suppress(BadItem, OSError):  # a damaged zip fails as a shard
                listing, zipped = trees.unzipped(location, listing, paths)
                if found := tables.metadata_items(location, listing, wanted, SAMPLES_PER_SHARD, zipped):
                    unpacker = tables.TableUnpacker(wanted, zipped)
                    return ShardSource(found, [Path(location)], unpacker=unpacker, location=location)
        return _from_files(location, paths, _data_files(location), wanted)
    items, own = _read_folder(location, listing, wanted, output, overwrite)
    return ShardSource(items, [Path(location)], unpacker=own, location=location)


def _facts_of(data_path: str) -> dict[str, Any]:
    """The facts in these tars' indexes that also hold for shards made from them."""
    if inputs.is_folder(data_path):
        return tars.facts(tars.in_folder(os.path.abspath(data_path)))
    kind, paths = _first_kind(inputs.matching(str(data_path)))
    return tars.facts(paths) if kind == "tars" else {}


def _from_files(location: str, candidates: list[str], found: Iterable[str], wanted: Wanted) -> ShardSource:
    """Read one kind of the `candidates`, and report the other files that were `found` at the location."""
    kind, paths = _first_kind(candidates)
    chosen = set(paths)
    names.report_unread(
        [path.removeprefix(f"{location}/") for path in found if path not in chosen],
        f"the {len(paths):,} {kind}" if len(paths) > 1 else f"the samples in {paths[0]}",
    )
    names.warn_of_splits(location, paths)
    unpacker: Unpacker
    labels = None
    if kind == "tars":
        items, unpacker = tars.items(paths), tars.TarUnpacker(wanted)
    elif kind == "zips":
        items, labels = _read_zips(paths, wanted)
        unpacker = trees.TreeUnpacker(trees.ZipTree, wanted, labels)
    else:
        items, unpacker = tables.items(paths, wanted, SAMPLES_PER_SHARD), tables.TableUnpacker(wanted)
    return ShardSource(items, list(map(Path, paths)), unpacker=unpacker, location=location)


def _read_zips(paths: list[str], wanted: Wanted) -> tuple[list[Item], trees.Labels | None]:
    items: list[Item] = []
    labels = None

    def listing_of(path: str) -> trees.Listing:
        with suppress(BadItem, OSError):
            return trees.ZipTree(path).listing()
        return []

    listings = inputs.each(listing_of, paths)
    for path, folder, listing in zip(paths, names.prefixes(paths), listings, strict=True):
        # Several zips would each number their own classes, and a zip of one folder may be one of several.
        has_classes = len(paths) == 1 and len(trees.image_folders(listing, wanted)) > 1
        if has_classes and (labels := trees.labels_of(listing, wanted)):
            labels.report()
        if unread := trees.metadata_tables(listing):
            remarks.append(
                f"Warning: {unread[0]} in {path} is not read. Unpack the zip for its captions and labels."
            )
        prefix = f"{folder}{names.stem(path)}-"
        failing = Item(f"{prefix}00000.tar", path)  # for a zip that is damaged or has no images
        items += list(trees.items(path, listing, wanted, SAMPLES_PER_SHARD, prefix)) or [failing]
    return items, labels


def _read_folder(
    root: str, listing: trees.Listing, wanted: Wanted, output: Path | None, overwrite: bool
) -> tuple[Iterable[Item], Unpacker]:
    if items := tables.metadata_items(root, listing, wanted, SAMPLES_PER_SHARD, {}):
        return items, tables.TableUnpacker(wanted)
    if not trees.image_folders(listing, wanted):
        raise UsageError(
            f"No images in {root}. Looked for {' '.join(trees.image_extensions(wanted))}, and found "
            f"{names.counted_files(list(trees.paths_in(listing)))}. "
            f"Give a table or a list by its own name, and archives in subfolders as '{root}/**/*.tar'."
        )
    labels = trees.labels_of(listing, wanted) if output else None
    if labels and not overwrite and tars.lacks_labels(str(output)):
        remarks.append(f"No labels are stored, as {output} was made without them. --overwrite adds them.")
        labels = None
    elif labels:
        labels.report()
    unpacker = trees.TreeUnpacker(trees.FolderTree, wanted, labels)
    return trees.items(root, listing, wanted, SAMPLES_PER_SHARD), unpacker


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
                    f"{chosen[0]}: shards are not made from {names.extension(chosen[0])} files. "
                    "Save it as .parquet, .csv or .jsonl, or unpack it."
                )
            return kind, chosen
    return "tars", paths


def _archives_or_parquet(root: str, listing: trees.Listing, wanted: Wanted) -> list[str]:
    """The files to read in place of a folder's images. Images give way only to parquet that embeds images."""
    has_images = trees.image_folders(listing, Wanted(videos=wanted.videos))
    archives = [name for name in listing[0][1] if name.lower().endswith(_ARCHIVES)]
    if archives and not has_images:
        return [os.path.join(root, name) for name in archives]
    parquet = [name for name in trees.paths_in(listing) if names.extension(name) == ".parquet"]
    if parquet and has_images:
        try:
            from .parquet import embeds_files
        except UsageError:  # a folder of images needs no pyarrow
            return []
        if not any(embeds_files(os.path.join(root, name)) for name in parquet):
            return []
    names.refuse_splits(root, parquet)
    return [os.path.join(root, name) for name in parquet]


def _data_files(folder: str) -> Iterator[str]:
    """The files under a folder, without the index and the sample tables of one of our caches."""
    ours = ("/index.json", sample_table.SUFFIX) if tars.index_of(folder) else ()
    return (path for path in inputs.files_under(folder) if not path.endswith(ours))
