"""Trees of images, in a folder or a zip: pairs each image with its caption, labels it, and cuts shards."""

import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..errors import BadItem, UsageError
from ..folders import names, splits
from ..folders.choosing import are_few, classes_in, report_left_out
from ..folders.labels import Labels, labels_of
from ..folders.names import extension, is_video
from ..folders.tree import Tree
from ..hashes import combine, hash_text
from ..items import Item, RowId, input_digest
from ..messages import remarks
from . import inputs
from .inputs import sample_key
from .samples import (
    VIDEO_WEIGHT,
    RawSample,
    ReadOptions,
    SampleFile,
    ShardSource,
    image_and_caption,
    read_sample,
)
from .zips import open_zip

_CAPTION_SUFFIXES = ("caption",)  # beside "txt". An image's .text or .prompt file is not read.
_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_.")  # 10_dog: a repeat count and a name


# From names to shards


def items(tree: Tree, options: ReadOptions, extensions: tuple[str, ...], prefix: str = "") -> Iterator[Item]:
    """Each file with one of the `extensions` is a sample. A shard's members are its samples' files."""
    unread: list[str] = []
    members: list[str] = []
    number = weight = 0
    for sample in _samples(tree, options, extensions, unread):
        if weight >= options.shard_size:
            yield Item(f"{prefix}{number:05d}.tar", tree.root, members=tuple(members))
            members, number, weight = [], number + 1, 0
        members += sample
        weight += VIDEO_WEIGHT if options.videos and any(map(is_video, sample)) else 1
    # A zip that is damaged or has no images gives one shard without members, which fails.
    yield Item(f"{prefix}{number:05d}.tar", tree.root, members=tuple(members))
    report_left_out(unread, f"the samples in {tree.root} and their captions")


def image_extensions(options: ReadOptions) -> tuple[str, ...]:
    return (f".{options.image_column}",) if options.image_column else options.extensions


def has_captions(tree: Tree, videos: bool) -> bool:
    """Whether any image has a caption file. A README.txt is no caption, since no image has its name."""
    options = ReadOptions(videos=videos)
    found = (sample for _, files in tree for sample in _paired(files, options, options.extensions, []))
    return any(extension(name)[1:] in ("txt", *_CAPTION_SUFFIXES) for sample in found for name in sample)


def _samples(
    tree: Tree, options: ReadOptions, extensions: tuple[str, ...], unread: list[str]
) -> Iterator[list[str]]:
    """The file names of each sample. Two samples with one key are refused."""
    # Keys in two folders can be equal only if the folders differ as a.b and a_b do.
    spellings = Counter(folder.replace(".", "_") for folder in tree.folders)
    skips_videos = options.needs_captions or (not options.videos and any(tree.paths((".txt", ".caption"))))
    across_folders: dict[str, str] = {}
    for folder, files in tree:
        taken = across_folders if spellings[folder.replace(".", "_")] > 1 else {}
        for sample in _paired(files, options, extensions, unread, skips_videos):
            key = names.composed(sample_key(sample[0]))
            if (other := taken.setdefault(key, sample[0])) != sample[0]:
                raise UsageError(
                    f"{other} and {sample[0]} in {tree.root} would both get the key {key}. Rename one, "
                    "or choose the images' extension with --image-column."
                )
            yield sample


def _paired(
    paths: list[str],
    options: ReadOptions,
    extensions: tuple[str, ...],
    unread: list[str],
    skips_videos: bool = False,
) -> Iterator[list[str]]:
    """Each image of one folder, with the caption and the .json that have its name."""
    by_stem: dict[str, list[str]] = {}
    for path in paths:
        by_stem.setdefault(names.stem(path), []).append(path)
    image_suffixes = [ending[1:] for ending in extensions]
    used: set[str] = set()
    for path in paths:
        if path in used or not names.ends_with(path, extensions):
            continue
        # Of 1.TXT and 1.txt, the lower case comes last and is taken.
        longer = by_stem.get(names.composed(path), [])  # 1.jpg.txt, unless it is that of 1.jpg.png
        own = longer if all(extension(one) == ".txt" for one in longer) else []
        beside = {inputs.suffix_of(one): one for one in own + by_stem[names.stem(path)] if one not in used}
        _, caption = image_and_caption(tuple(beside), options, _CAPTION_SUFFIXES)
        if skips_videos and is_video(path) and not caption:
            continue  # This is a stray video or GIF among captioned photographs.
        # A video and its thumbnail are one sample.
        media = filter(beside.get, image_suffixes)
        partner = next((suffix for suffix in media if is_video(beside[suffix]) != is_video(path)), "")
        others = (beside[suffix] for suffix in (partner, caption, "json") if suffix and suffix in beside)
        sample = list(dict.fromkeys([path, *others]))
        used.update(sample)
        yield sample
    unread += (path for path in paths if path not in used)


def shared_classes(train: list[Tree], taken: list[Tree], extensions: tuple[str, ...]) -> tuple[str, ...]:
    """The classes of several zips. Their folders are classes only if one of them lies in two zips."""
    own = [classes_in(tree, extensions) for tree in train + taken] if len(train + taken) > 1 else []
    classes = [name for name in set().union(*own[: len(train) or None]) if not splits.is_held_out(name)]
    is_shared = len(set().union(*own)) < sum(map(len, own))
    return tuple(sorted(classes)) if is_shared and len(classes) > 1 else ()


def labels(
    tree: Tree, options: ReadOptions, extensions: tuple[str, ...], *, own_classes: bool = True
) -> Labels | None:
    """Folders give labels only if nearly every image lies in one. The few others get none.

    Without `own_classes`, as for one of several zips, they must be among the tree's `train_classes`.
    """
    if options.label_column:
        return None
    found = labels_of(tree, extensions, below_shared=True)
    if found.of_folder and not (own_classes or tuple(found.classes) == tree.train_classes):
        found = Labels([], "a zip's folders may only hold parts of the data")
    if found.of_folder and not all(map(found.of_folder.__contains__, tree.folders_with(extensions))):
        is_outside = Counter(found.of(path) is None for path in tree.paths(extensions))
        if len(found.classes) < 2 or not are_few(is_outside[True], is_outside[False]):
            found = Labels([], "images lie outside the class folders")
    remarks.append(f"{found}{' (--label-column none stores none)' if found.classes else ''}.")
    return found if found.classes else None


def has_repeats(tree: Tree, extensions: tuple[str, ...]) -> bool:
    return all(_KOHYA_FOLDER.match(posixpath.basename(folder)) for folder in tree.folders_with(extensions))


# From a shard to its samples


@dataclass(frozen=True, kw_only=True)
class FolderSource(ShardSource):
    labels: dict[str, Labels] = field(default_factory=dict)  # by the path of the folder or the zip
    repeats: bool = False  # whether the folders' names start with kohya's repeat count

    def read(self, shard: Item) -> Iterator[RawSample]:
        for members in (groups := list(_grouped(shard.members))):
            try:
                sample = self._with_label(self._sample(shard, members), shard, members[0])
            except (BadItem, OSError) as error:
                if isinstance(self, ZipSource) and isinstance(error, OSError):
                    raise  # This is an error of the zip's disk or server.
                sample = RawSample.failed(sample_key(members[0]), error)
            sample.in_shard = len(groups)
            yield sample

    def shard_stamp(self, shard: Item) -> int:
        return self._with_flags_and_labels(inputs.stamp(shard), shard)

    def shard_digest(self, shard: Item) -> int:
        return self._with_flags_and_labels(input_digest(shard, map(inputs.content_hash, shard.files)), shard)

    def _sample(self, shard: Item, members: list[str]) -> RawSample:
        paths = [os.path.join(shard.path, name) for name in members]
        sample = read_sample(sample_key(members[0]), list(map(SampleFile.at, paths)), self.options)
        if extension(paths[0]) != ".txt":
            sample.file, sample.glimpse = hash_text(paths[0]), inputs.glimpse(paths[0])
        return sample

    def _with_label(self, sample: RawSample, shard: Item, image: str) -> RawSample:
        label, repeats = self._label_and_repeats(shard, image)
        if label is not None:
            sample.put("cls", str(label).encode())
        if repeats:
            sample.put("json", json.dumps(sample.json_fields() | {"repeats": repeats}).encode())
        return sample

    def _label_and_repeats(self, shard: Item, name: str) -> tuple[int | None, int]:
        if not (labels := self.labels.get(shard.path)):
            return None, 0
        return labels.of(name), int(name.split("/")[-2].partition("_")[0]) if self.repeats else 0

    def _with_flags_and_labels(self, identity: int, shard: Item) -> int:
        labels = self.labels.get(shard.path)
        each = [self._label_and_repeats(shard, name) for name in shard.members] if labels else []
        return self.options.hashed_with(
            identity, *(each if labels and labels.of_file else dict.fromkeys(each))
        )


class ZipSource(FolderSource):
    def read(self, shard: Item) -> Iterator[RawSample]:
        archive = open_zip(shard.path)
        if not shard.members:
            raise BadItem("the zip holds no images (videos need --frames)")
        skipped = () if self.options.images else names.MEDIA_EXTENSIONS
        wanted = (name for name in shard.members if not names.ends_with(name, skipped))
        inputs.prefetch(shard.path, archive.byte_ranges(wanted))
        yield from super().read(shard)

    def shard_stamp(self, shard: Item) -> int:
        return self._with_flags_and_labels(combine(inputs.stamp(Item("", shard.path)), *shard.members), shard)

    def shard_digest(self, shard: Item) -> int:
        return self._with_flags_and_labels(open_zip(shard.path).digest(shard.members), shard)

    def _sample(self, shard: Item, members: list[str]) -> RawSample:
        archive = open_zip(shard.path)
        files = [file for name in members for file in archive.files(name)]
        sample = read_sample(sample_key(members[0]), files, self.options)
        place = combine(shard.key.rpartition("-")[0], sample.key)  # Two zips may have the same keys.
        sample.row_id = RowId(place, place)
        sample.file, sample.glimpse = hash_text(f"{shard.path}/{members[0]}"), archive.digest(members[:1])
        return sample


def _grouped(members: tuple[str, ...]) -> Iterator[list[str]]:
    """A shard's names by sample. Each sample's first name is its image."""
    group = [members[0]]
    for name in members[1:]:
        own, first = names.composed(name), names.composed(group[0])
        if sample_key(own) != sample_key(first) and own.lower() != f"{first}.txt".lower():
            yield group
            group = []
        group.append(name)
    yield group
