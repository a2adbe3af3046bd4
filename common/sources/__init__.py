"""The input of the webdataset layout: finds what --data-path holds, and chooses the source that reads it."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import folders
from ..atomic import is_url
from ..cache import migrate
from ..distributed.team import from_leader
from ..errors import BadItem, UsageError
from ..folders import choosing, companions, names, splits
from ..folders.choosing import report_left_out
from ..folders.labels import Labels
from ..folders.names import ARCHIVE_EXTENSIONS
from ..folders.tree import Tree, walk
from ..items import Item
from ..layouts import sample_table
from ..messages import remarks, without_secrets
from ..options import Options
from . import inputs, kinds, musubi, remote, tables, tars, trees  # noqa: F401
from .rows import TableSource, Zipped
from .samples import ReadOptions, ShardSource
from .zips import open_zip

if TYPE_CHECKING:
    from ..video import ClipReader

SAMPLES_PER_SHARD = 1000


def shards(
    data_path: str,
    *,
    image_column: str | None = None,
    caption_column: str | None = None,
    label_column: str | None = None,
    image_root: Path | None = None,
    split: str | None = None,
    output: Path | None = None,
    prompts: bool = False,
    videos: bool = False,
    images: bool = True,
    caption: str | None = None,
    sees: str = "",
    clips: "ClipReader | None" = None,
    run: Options | None = None,
) -> ShardSource:
    """A source with one item for each shard.

    `prompts` also accepts captions without images, and `videos` accepts videos as well as images.
    Without `images`, neither is kept. `caption` is for each sample that has none. Class folders give labels
    only if `output` names the cache, since an old cache without labels gets none until --overwrite.
    With `clips`, each clip that this reader cuts from a video is a sample.
    With `sees`, as in `TextPipeline`, the model reads each image beside its caption, and none is kept.
    With the options of the `run`, every rank must call this, and only rank 0 lists what is on a server.
    """
    flags = image_column, caption_column, label_column
    image, text, label = ((name or "").strip().lower().lstrip(".") for name in flags)
    if sees and (images or image == "none"):
        raise UsageError(
            "This pipeline sees each sample's image, and its shards keep none. Leave out --images and "
            "--image-column none, and join the cache with the latents."
        )
    if image_root:
        folders.require_folder(image_root, "--image-root")
    root = os.path.abspath(image_root) if image_root else ""
    options = ReadOptions(
        image, text, label, prompts, videos, images or bool(sees), caption, SAMPLES_PER_SHARD, root, sees
    )
    path = str(data_path)
    location = without_secrets(path) if is_url(path) else os.path.abspath(path)
    finder = _Finder(location, options, splits.Choice(split), output, bool(run and run.overwrite))
    if is_url(path):
        remote.begin(inputs.without_braces(path))
    if is_url(path) and run:
        source, listing = from_leader(
            f"{location} {split}", lambda: (finder.source(path), remote.listing), alone=run.needs_one_rank
        )
        remote.listing.update(listing)
    else:
        source = finder.source(path)
    # The new fact tells a loader at which rate the keys count frames.
    return (
        replace(source, cut=clips.cut, facts=source.facts | {"clips": {"fps": clips.fps}})
        if clips
        else source
    )


def _is_of_train(path: str) -> bool:
    return any(splits.parse(name)[0] == "train" for name in path.split("/"))


@dataclass
class _Finder:
    location: str
    options: ReadOptions
    choice: splits.Choice
    output: Path | None
    overwrite: bool

    def source(self, path: str) -> ShardSource:
        source = self.in_folder() if os.path.isdir(path) else self.by_pattern(path)
        if not isinstance(source, tars.TarSource):  # A tar's splits may lie inside it.
            self.choice.require_found(self.location)
        root, label = self.options.image_root, self.options.label_column
        if not isinstance(source, TableSource) and (root or label not in ("", "none")):
            what = f"it has no column {label}. --label-column can be none"
            what = "--image-root is for a table's paths" if root else what
            raise UsageError(f"{self.location} is no table, so {what}.")
        if name := self.choice.name:  # Another split of the same folder or table is another input.
            items = [item._replace(subject=f"{item.path} ({name})") for item in source.items]
            source = replace(source, items=items)
        return source

    def by_pattern(self, pattern: str) -> ShardSource:
        paths = inputs.matching(pattern)
        if is_url(pattern) and not any(path.lower().endswith(kinds.PACKED) for path in paths):
            raise UsageError(
                f"{self.location}: only tars, zips and parquet files are read from a server. "
                "Give a pattern for them, such as 's3://bucket/data/*.tar', or download the data."
            )
        kind, chosen = kinds.first_kind(paths)
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        if kind != "images":
            if kind == "zips" and (beside := [*Path(root).glob("metadata.*")]):
                remarks.append(f"{beside[0].name} is not read. For its captions, give --data-path {root}.")
            return self._from_files(root, kind, chosen, paths)
        matched = {path[len(root.rstrip("/")) + 1 :] for path in chosen}
        data = (*names.MEDIA_EXTENSIONS, *kinds.PACKED)
        tree = walk(root).only(lambda path: path in matched or not names.ends_with(path, data))
        if table := tables.metadata_in(tree):
            raise UsageError(f"{root}/{table[0]} lists these images. Give it as --data-path, not a pattern.")
        return self._from_tree(*self._of_split([tree]), is_chosen=True)

    def in_folder(self) -> ShardSource:
        root = self.location
        tree = walk(root)
        found = (f"{root}/{path}" for path in tree.paths())
        if tars.index_of(root):
            if not (paths := tars.in_folder(root)):
                raise UsageError(f"{root} is a cache without a finished shard. Finish the job that made it.")
            others = [path for path in found if not path.endswith(("/index.json", sample_table.SUFFIX))]
            return self._from_files(root, "tars", paths, others)
        if not (packed := kinds.packed_samples(tree, self.options)):
            [tree] = self._of_split([tree])
            return self._from_metadata(tree, {}) or self._from_tree(tree, is_chosen=False)
        kind, paths = kinds.first_kind([f"{root}/{path}" for path in packed])
        if kind == "zips" and tables.metadata_in(tree):
            with suppress(BadItem, OSError):  # A damaged zip fails later, as a shard.
                unzipped, zipped = tables.unzipped(tree, paths)
                if source := self._from_metadata(self._of_split([unzipped])[0], zipped):
                    if splits.depth_among(packed) is not None and not (
                        self.choice.is_found or self.choice.takes_all
                    ):
                        raise UsageError(
                            f"The zips in {root} are of several splits, and its table does not say "
                            "which row is of which. Add a column named split, or pass --split all."
                        )
                    return source
        return self._from_files(root, kind, paths, list(found))

    def _of_split(self, found: list[Tree]) -> list[Tree]:
        """If a table lies above the splits' folders, its rows say which are taken."""
        extensions = trees.image_extensions(self.options)
        if not any(tree.folders_with(extensions) for tree in found):
            extensions = (".txt",)
        if above := [table.count("/") for tree in found for table in tables.metadata_in(tree)]:
            depth = splits.depth_among([folder for tree in found for folder in tree.folders_with(extensions)])
            if depth is None or min(above) <= depth:
                return found
        return choosing.of_split(self.location, found, self.choice, extensions)

    def _from_metadata(self, tree: Tree, zipped: Zipped) -> ShardSource | None:
        cuts = tables.metadata_cuts(tree, self.options, self.choice, zipped)
        return self._from_cuts(cuts, [tree.root], zipped) if cuts else None

    def _from_cuts(self, cuts: list[tables.Cut], paths: list[str], zipped: Zipped) -> ShardSource:
        items, taken = tables.of_split(self.location, cuts, self.choice)
        if self.options.images and not (zipped or self._has_begun()):  # Later, a disk may just be unmounted.
            with suppress(BadItem, OSError):  # A damaged table fails later, as a shard.
                tables.require_images(items, self.options)
        return TableSource(items, zipped=zipped, taken=taken, **self._shared(paths))

    def _from_tree(self, tree: Tree, *, is_chosen: bool) -> ShardSource:
        """With `is_chosen`, a pattern has said which images are the data."""
        options, extensions = self.options, trees.image_extensions(self.options)
        if not tree.folders_with(extensions):
            tree, extensions = kinds.prompt_files(tree, options), (".txt",)
        tree = self._without_tables(tree, extensions)
        if not (is_chosen or options.image_column):
            kinds.refuse_other_data(tree, extensions)
        labels = None
        if self.output and not self.overwrite and migrate.lacks_labels(str(self.output)):
            remarks.append(
                f"No labels are stored, as {self.output} was made without them. --overwrite adds them."
            )
        elif self.output:
            labels = trees.labels(tree, options, extensions)
        return trees.FolderSource(
            trees.items(tree, options, extensions),
            labels={tree.root: labels} if labels else {},
            repeats=trees.has_repeats(tree, extensions),
            **self._shared([tree.root]),
        )

    def _from_files(self, root: str, kind: str, paths: list[str], found: list[str]) -> ShardSource:
        """Read these `paths` of one kind, and account for the other files that were `found` with them."""
        short = {path: posixpath.normpath(path).removeprefix(f"{root}/") for path in (*found, *paths)}
        others = set(found) - set(paths)
        taken = set(self.choice.among_paths(self.location, [short[path] for path in paths]))
        choosing.report_companions(masks := companions.find(lambda: taken, ARCHIVE_EXTENSIONS))
        train = [path for path in paths if short[path] not in taken and _is_of_train(short[path])]
        paths = [path for path in paths if short[path] in taken and short[path] not in masks]
        kinds.refuse_other_kinds(root, paths, sorted(others), short)
        if is_url(self.location):
            remote.require_access(paths)
        read = f"the {len(paths):,} {kind}" if len(paths) > 1 else f"the samples in {paths[0]}"
        report_left_out(sorted(map(short.__getitem__, others)), read)
        if kind == "zips":
            return self._from_zips(paths, train)
        if kind != "tars":
            return self._from_cuts(tables.cuts_of(paths, self.options), paths, {})
        places = list(dict.fromkeys(map(os.path.dirname, paths)))
        indexes = dict(zip(places, inputs.map_files(tars.index_of, places), strict=True))
        items, facts = tars.items(paths, indexes), tars.facts(indexes)
        inside = "all" if self.choice.is_found or self.choice.takes_all else self.choice.name
        if inside != "all" and not (facts or is_url(self.location)):
            tars.refuse_splits(self.location, paths, splits.Choice(inside))
        return tars.TarSource(items, facts=facts, split_inside=inside, **self._shared(paths))

    def _from_zips(self, paths: list[str], train: list[str]) -> ShardSource:
        """If another split is taken, the zips of `train` number its classes."""

        def tree_of(path: str) -> Tree:
            with suppress(BadItem, OSError):  # A damaged zip fails later, as a shard.
                return open_zip(path).tree()
            return Tree(path, {})

        options, extensions = self.options, trees.image_extensions(self.options)
        items: list[Item] = []
        cuts: list[tables.Cut] = []
        labels: dict[str, Labels] = {}
        whole, repeats = list(inputs.map_files(tree_of, paths)), False
        chosen = self._of_split(whole)
        classes = () if self.choice.takes_all else chosen[0].train_classes
        classes = classes or trees.shared_classes([*map(tree_of, train)], chosen, extensions)
        for tree, before, name in zip(chosen, whole, inputs.unique_names(paths), strict=True):
            if before.folders_with(extensions) and not tree.folders_with(extensions):
                continue  # It holds only other splits.
            prefix = f"{os.path.splitext(name)[0]}-"
            if own := tables.metadata_cuts(tree, options, self.choice, {}, prefix):
                cuts += own
                continue
            tree = self._without_tables(tree, extensions)
            if not options.image_column:
                kinds.refuse_other_data(tree, extensions)
            tree = replace(tree, train_classes=classes or tree.train_classes)
            has_classes = len(paths) == 1 and len(tree.folders_with(extensions)) > 1
            if found := trees.labels(tree, options, extensions, own_classes=has_classes):
                labels[tree.root] = found
                repeats = has_classes and trees.has_repeats(tree, extensions)
            items += trees.items(tree, options, extensions, prefix)
        if cuts and (plain := next((item.path for item in items if item.members), "")):
            raise UsageError(
                f"{cuts[0].shard.path} has a table, and {plain} has none. Give each its own cache."
            )
        if cuts:
            return self._from_cuts([*cuts, *(tables.Cut(item, set()) for item in items)], paths, {})
        return trees.ZipSource(items, labels=labels, repeats=repeats, **self._shared(paths))

    def _without_tables(self, tree: Tree, extensions: tuple[str, ...]) -> Tree:
        """The samples of a tree whose tables, if it has any, are of no use. So they have chosen no split."""
        if tree.split_depth is None and tables.metadata_in(tree):
            [tree] = choosing.of_split(tree.root, [tree], self.choice, extensions)
        return choosing.without_companions(tree, extensions)

    def _has_begun(self) -> bool:
        return bool(self.output and any(Path(self.output).glob("*.tar")))

    def _shared(self, paths: list[str]) -> dict[str, Any]:
        on_disk = [Path(path) for path in paths if not is_url(path)]
        lacks_versions = any(
            not remote.version(path).mark for path in paths if is_url(path) and inputs.exists(path)
        )
        if lacks_versions:
            remarks.append(
                "The server gives no version or date, so each run fetches the finished inputs too."
            )
        return {
            "inputs": on_disk,
            "has_stamps": not lacks_versions,
            "location": self.location,
            "split": self.choice.name,
            "options": self.options,
        }
