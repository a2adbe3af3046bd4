"""Trees of images, in a folder or a zip: pairs each image with its caption, labels it, and cuts shards."""

import json
import lzma
import os
import posixpath
import re
import threading
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from ..errors import BadItem, UsageError, cause_of
from ..hashes import combine, hash_text
from ..items import Item, RowId, input_digest
from ..messages import remarks, some
from . import inputs
from .inputs import extension, is_video, sample_key
from .samples import (
    VIDEO_WEIGHT,
    RawSample,
    ReadOptions,
    SampleFile,
    ShardSource,
    image_and_caption,
    read_sample,
)

Listing = list[tuple[str, list[str]]]  # each folder's path under the root, with its files' names; all sorted
Zipped = dict[str, tuple[str, ...]]  # a table's path -> (the zip, the name in it), or () if two zips hold it

_CAPTION_SUFFIXES = ("caption",)  # beside "txt". An image's .text or .prompt file is not read.
_METADATA_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_SECOND_CHOICE = (".jfif", ".heic", ".heif", ".m4v")  # Phones export 1.HEIC and 1.JPG of one photo.
_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_.")  # 10_dog: a repeat count and a name
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


# From names to shards


def items(root: str, listing: Listing, options: ReadOptions, prefix: str = "") -> Iterator[Item]:
    """A shard's members are the names of its samples' files."""
    inputs.warn_of_splits(root, image_folders(listing, image_extensions(options)))
    unread: list[str] = []
    members: list[str] = []
    number = weight = 0
    for sample in _samples(root, listing, options, unread):
        if weight >= options.shard_size:
            yield Item(f"{prefix}{number:05d}.tar", root, members=tuple(members))
            members, number, weight = [], number + 1, 0
        members += sample
        weight += VIDEO_WEIGHT if options.videos and any(map(is_video, sample)) else 1
    # A zip that is damaged or has no images gives one shard without members, which fails.
    yield Item(f"{prefix}{number:05d}.tar", root, members=tuple(members))
    inputs.report_unread(unread, f"the images in {root} and their captions")


def paths_in(listing: Listing) -> Iterator[str]:
    return (f"{folder}/{name}" if folder else name for folder, files in listing for name in files)


def metadata_tables(listing: Listing) -> list[str]:
    return [name for name in paths_in(listing) if posixpath.basename(name).lower() in _METADATA_TABLES]


def image_extensions(options: ReadOptions) -> tuple[str, ...]:
    return (f".{options.image_column}",) if options.image_column else options.extensions


def image_folders(listing: Listing, extensions: tuple[str, ...]) -> list[str]:
    return [folder for folder, files in listing if any(name.lower().endswith(extensions) for name in files)]


def has_captions(listing: Listing, videos: bool) -> bool:
    """Whether any image has a caption file. A README.txt is no caption, since no image has its name."""
    found = (sample for _, files in listing for sample in _paired(files, ReadOptions(videos=videos), []))
    return any(extension(name)[1:] in ("txt", *_CAPTION_SUFFIXES) for sample in found for name in sample)


def unzipped(root: str, listing: Listing, zips: list[str]) -> tuple[Listing, Zipped]:
    """For a table beside zips: the listing with each zip as a folder, and where the table's paths lead.

    A path starts at the zip's top, or has the zip's name before it.
    """
    merged = [
        (folder, [name for name in files if folder or f"{root}/{name}" not in zips])
        for folder, files in listing
    ]
    zipped: Zipped = {}
    for path in zips:
        inside = open_zip(path).listing()
        merged += ((f"{os.path.basename(path)}/{folder}".rstrip("/"), files) for folder, files in inside)
        for name in paths_in(inside):
            for spelling in (f"{root}/{name}", f"{path[:-4]}/{name}"):
                zipped[spelling] = () if spelling in zipped else (path, name)
    return merged, zipped


def _samples(root: str, listing: Listing, options: ReadOptions, unread: list[str]) -> Iterator[list[str]]:
    """The file names of each sample. Two samples with one key are refused."""
    # Keys in two folders can be equal only if the folders differ as a.b and a_b do.
    spellings = Counter(folder.replace(".", "_") for folder, _ in listing)
    across_folders: dict[str, str] = {}
    for folder, files in listing:
        taken = across_folders if spellings[folder.replace(".", "_")] > 1 else {}
        for sample in _paired(list(paths_in([(folder, files)])), options, unread):
            key = sample_key(sample[0])
            if (other := taken.setdefault(key, sample[0])) != sample[0]:
                raise UsageError(
                    f"{root}/{other} and {root}/{sample[0]} would both get the key {key}. Rename one of them."
                )
            yield sample


def _paired(names: list[str], options: ReadOptions, unread: list[str]) -> Iterator[list[str]]:
    """Each image of one folder, with the caption and the .json that have its name."""
    extensions, by_stem = image_extensions(options), _by_stem(names)
    image_suffixes = [ending[1:] for ending in extensions]
    used: set[str] = set()
    for name in names:
        if name in used or not name.lower().endswith(extensions):
            continue
        twins = (one for one in by_stem[posixpath.splitext(name)[0]] if one.lower().endswith(extensions))
        others = (
            one for one in twins if is_video(one) == is_video(name) and extension(one) not in _SECOND_CHOICE
        )
        if extension(name) in _SECOND_CHOICE and any(others):
            continue
        # Of 1.TXT and 1.txt, the lower case comes last and is taken.
        own = [one for one in by_stem.get(name, ()) if extension(one) == ".txt"]  # 1.jpg.txt
        own = own if len(own) == len(by_stem.get(name, ())) else []  # or it is that of 1.jpg.png
        beside = {
            extension(one)[1:]: one for one in own + by_stem[posixpath.splitext(name)[0]] if one not in used
        }
        _, caption = image_and_caption(tuple(beside), options, _CAPTION_SUFFIXES)
        if options.needs_captions and is_video(name) and not caption:
            continue  # This is a stray video among photographs.
        # A video and its thumbnail are one sample.
        media = filter(beside.get, image_suffixes)
        partner = next((suffix for suffix in media if is_video(beside[suffix]) != is_video(name)), "")
        others = (beside[suffix] for suffix in (partner, caption, "json") if suffix and suffix in beside)
        sample = list(dict.fromkeys([name, *others]))
        used.update(sample)
        yield sample
    unread += (name for name in names if name not in used)


def _by_stem(names: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(posixpath.splitext(name)[0], []).append(name)
    return groups


# Labels


class Labels(NamedTuple):
    """What the names of its folders say about a sample: its class, and kohya's repeat count."""

    classes: dict[str, int]  # by the name of the class folder
    depth: int  # how many folders lie above the class folders
    repeats: bool

    def of(self, name: str) -> tuple[int, int]:
        """A file's label, and its repeat count or 0."""
        parts = name.split("/")
        return self.classes[parts[self.depth]], int(parts[-2].partition("_")[0]) if self.repeats else 0

    def report(self) -> None:
        first = [f"{label} {name}" for name, label in list(self.classes.items())[:3]]
        remarks.append(
            f"Labels, from the folders: {some(first, len(self.classes))} (--label-column none stores none)"
        )


def labels_of(listing: Listing, options: ReadOptions) -> Labels | None:
    """Number the classes as ImageFolder does, so an empty folder counts. Every image must be in a class.

    The classes lie below the folders that all the images share.
    """
    folders = [] if options.label_column else image_folders(listing, image_extensions(options))
    shared = posixpath.commonpath(folders) if len(folders) > 1 else ""
    if shared in folders and len(folders) > 1:
        remarks.append("No labels are stored, as some images lie outside the class folders.")
    if shared in folders or not folders or inputs.splits_among(folders):
        return None
    prefix = shared and f"{shared}/"
    depth = prefix.count("/")
    names = sorted({path.split("/")[depth] for path, _ in listing if path and path.startswith(prefix)})
    repeats = all(_KOHYA_FOLDER.match(posixpath.basename(folder)) for folder in folders)
    return Labels({name: label for label, name in enumerate(names)}, depth, repeats)


# From a shard to its samples


@dataclass(frozen=True, kw_only=True)
class FolderSource(ShardSource):
    labels: Labels | None = None

    def read(self, shard: Item) -> Iterator[RawSample]:
        for names in _grouped(shard.members):
            try:
                paths = [os.path.join(shard.path, name) for name in names]
                sample = self._sample(names[0], list(map(SampleFile.at, paths)))
                image = paths[0]
                sample.file, sample.glimpse = hash_text(image), inputs.glimpse(image)
                yield sample
            except (BadItem, OSError) as error:
                yield RawSample.failed(sample_key(names[0]), error)

    def shard_stamp(self, shard: Item) -> int:
        return self._with_flags_and_labels(inputs.stamp(shard), shard)

    def shard_digest(self, shard: Item) -> int:
        return self._with_flags_and_labels(input_digest(shard, map(inputs.content_hash, shard.files)), shard)

    def _sample(self, image_name: str, files: list[SampleFile]) -> RawSample:
        sample = read_sample(sample_key(image_name), files, self.options)
        if self.labels:
            label, repeats = self.labels.of(image_name)
            sample.put("cls", str(label).encode())
            if repeats:
                sample.put("json", json.dumps(sample.json_fields() | {"repeats": repeats}).encode())
        return sample

    def _with_flags_and_labels(self, identity: int, shard: Item) -> int:
        labels = dict.fromkeys(map(self.labels.of, shard.members)) if self.labels else {}
        return self.options.hashed_with(identity, *labels)


class ZipSource(FolderSource):
    """A zip is read like a folder, but an error of its disk or its server fails the whole shard."""

    def read(self, shard: Item) -> Iterator[RawSample]:
        archive = open_zip(shard.path)
        if not shard.members:
            raise BadItem("the zip holds no images")
        skipped = () if self.options.images else inputs.MEDIA_EXTENSIONS
        wanted = (name for name in shard.members if extension(name) not in skipped)
        inputs.prefetch(shard.path, archive.byte_ranges(wanted))
        for names in _grouped(shard.members):
            try:
                sample = self._sample(names[0], [file for name in names for file in archive.files(name)])
                place = combine(shard.key.rpartition("-")[0], sample.key)  # Two zips may have the same keys.
                sample.row_id = RowId(place, place)
                sample.file, sample.glimpse = hash_text(f"{shard.path}/{names[0]}"), archive.digest(names[:1])
                yield sample
            except BadItem as error:
                yield RawSample.failed(sample_key(names[0]), error)

    def shard_stamp(self, shard: Item) -> int:
        return self._with_flags_and_labels(combine(inputs.stamp(Item("", shard.path)), *shard.members), shard)

    def shard_digest(self, shard: Item) -> int:
        return self._with_flags_and_labels(open_zip(shard.path).digest(shard.members), shard)


def _grouped(members: tuple[str, ...]) -> Iterator[list[str]]:
    """A shard's names by sample. Each sample's first name is its image."""
    names = [members[0]]
    for name in members[1:]:
        if sample_key(name) != sample_key(names[0]) and name.lower() != f"{names[0]}.txt".lower():
            yield names
            names = []
        names.append(name)
    yield names


# Zips


def open_zip(path: str) -> "Zip":
    # A forked process would share the file's position, so each process opens the zip itself.
    return _opened_zip(path, inputs.stamp(Item("", path)), os.getpid())


@lru_cache(maxsize=4)  # Otherwise each of a zip's shards would parse its directory again.
def _opened_zip(path: str, _stamp: int, _process: int) -> "Zip":
    return Zip(path)


class Zip:
    """An open zip, without its hidden files. It may hold one name several times."""

    def __init__(self, path: str) -> None:
        raw = inputs.open_file(path)
        weakref.finalize(self, raw.close)
        try:
            self._archive = zipfile.ZipFile(raw)
        except (*_ZIP_DAMAGE, NotImplementedError) as error:
            raise BadItem(f"the zip is damaged or cut short ({cause_of(error)})") from None
        self._lock = threading.Lock()  # Without workers, threads share the file's position.
        self._infos: dict[str, list[zipfile.ZipInfo]] = {}
        has_slashes = any("/" in name for name in self._archive.namelist())
        for info in self._archive.infolist():
            *folders, file = _path_in_zip(info, has_slashes).split("/")
            parts = [*(folder for folder in folders if folder not in ("", ".", "..")), file]
            if not any(part.startswith(".") or part == "__MACOSX" for part in parts):
                self._infos.setdefault("/".join(parts), []).append(info)

    def listing(self) -> Listing:
        folders: dict[str, list[str]] = {}
        for folder, file in map(posixpath.split, self._infos):
            folders.setdefault(folder, []).extend([file] if file else [])
        return sorted((folder, sorted(files)) for folder, files in folders.items())

    def byte_ranges(self, names: Iterable[str]) -> Iterator[tuple[int, int]]:
        """Where these files start and end, with room for their headers."""
        infos = (info for name in names for info in self._infos.get(name, []))
        return ((info.header_offset, info.header_offset + 1024 + info.compress_size) for info in infos)

    def files(self, name: str) -> list[SampleFile]:
        infos = self._infos.get(name, [])
        return [SampleFile(extension(name)[1:], info.file_size, partial(self._read, info)) for info in infos]

    def digest(self, names: Iterable[str]) -> int:
        """It comes from the zip's own checksums, which reading verifies."""
        return combine(
            *((name, one.CRC, one.file_size) for name in names for one in self._infos.get(name, []))
        )

    def _read(self, info: zipfile.ZipInfo) -> bytes:
        if info.flag_bits & 1:
            raise BadItem("it has a password; unpack the zip first")
        try:
            with self._lock, self._archive.open(info) as file:
                return file.read(info.file_size + 1)  # Without a limit, a false size could fill the memory.
        except NotImplementedError:
            raise BadItem("Python cannot read its kind of compression; unpack the zip first") from None
        except _ZIP_DAMAGE as error:
            raise BadItem(f"its part of the zip is damaged ({cause_of(error)})") from None


def _path_in_zip(info: zipfile.ZipInfo, has_slashes: bool) -> str:
    """Without a flag for UTF-8, zipfile reads a name as CP437. macOS writes UTF-8 without that flag."""
    with suppress(UnicodeError):
        name = info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
        return name.replace("\\", "/")
    # In Shift-JIS and others, the byte of a backslash may end a character.
    if has_slashes or "\ufffd" not in info.filename.encode("cp437", "replace").decode("cp932", "replace"):
        return re.sub(r"(?<![^\0-\x7f])\\", "/", info.filename)
    return info.filename.replace("\\", "/")
