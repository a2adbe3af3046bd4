"""Trees of images, in a folder or a zip: pairs each image with its caption, labels it, and cuts shards."""

import json
import lzma
import os
import posixpath
import re
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from ..errors import BadItem, UsageError, cause_of
from ..hashes import combine
from ..items import Item, RowId
from ..messages import remarks, some
from . import inputs
from .names import (
    MEDIA_EXTENSIONS,
    extension,
    is_video,
    report_unread,
    sample_key,
    splits_among,
    warn_of_splits,
)
from .samples import (
    VIDEO_WEIGHT,
    Packed,
    SampleFile,
    Wanted,
    image_and_caption,
    json_fields,
    pack,
    with_members,
)

Listing = list[tuple[str, list[str]]]  # each folder's path under the root, with its files' names; all sorted

_CAPTION_SUFFIXES = ("caption",)  # beside "txt". An image's .text or .prompt file is not read.
_METADATA_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_SECOND_CHOICE = (".jfif", ".heic", ".heif", ".m4v")  # phones export 1.HEIC and 1.JPG of one photo
_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_.")  # 10_dog: a repeat count and a name
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


# From names to shards


def items(root: str, listing: Listing, wanted: Wanted, size: int, prefix: str = "") -> Iterator[Item]:
    """Shards of `size` samples. A shard's members are the names of its samples' files."""
    warn_of_splits(root, image_folders(listing, wanted))
    unread: list[str] = []
    members: list[str] = []
    number = weight = 0
    for sample in _samples(root, listing, wanted, unread):
        if weight >= size:
            yield Item(f"{prefix}{number:05d}.tar", root, members=tuple(members))
            members, number, weight = [], number + 1, 0
        members += sample
        weight += VIDEO_WEIGHT if wanted.videos and any(map(is_video, sample)) else 1
    if members:
        yield Item(f"{prefix}{number:05d}.tar", root, members=tuple(members))
    report_unread(unread, f"the images in {root} and their captions")


def paths_in(listing: Listing) -> Iterator[str]:
    return (f"{folder}/{name}" if folder else name for folder, files in listing for name in files)


def metadata_tables(listing: Listing) -> list[str]:
    return [name for name in paths_in(listing) if posixpath.basename(name).lower() in _METADATA_TABLES]


def image_extensions(wanted: Wanted) -> tuple[str, ...]:
    return (f".{wanted.image_column}",) if wanted.image_column else wanted.extensions


def image_folders(listing: Listing, wanted: Wanted) -> list[str]:
    extensions = image_extensions(wanted)
    return [folder for folder, files in listing if any(name.lower().endswith(extensions) for name in files)]


def has_captions(listing: Listing, videos: bool) -> bool:
    """Whether any image has a caption file. A README.txt is no caption, since no image has its name."""
    found = (sample for _, files in listing for sample in _paired(files, Wanted(videos=videos), []))
    return any(extension(name)[1:] in ("txt", *_CAPTION_SUFFIXES) for sample in found for name in sample)


def unzipped(root: str, listing: Listing, zips: list[str]) -> tuple[Listing, dict[str, str]]:
    """For a table beside zips: the listing with each zip as a folder, and where the table's paths lead.

    A path starts at the zip's top, or has the zip's name before it. It leads to "" if two zips hold it.
    """
    merged = [
        (folder, [name for name in files if folder or f"{root}/{name}" not in zips])
        for folder, files in listing
    ]
    zipped: dict[str, str] = {}
    for path in zips:
        inside = ZipTree(path).listing()
        merged += ((f"{os.path.basename(path)}/{folder}".rstrip("/"), files) for folder, files in inside)
        for name in paths_in(inside):
            for spelling in (f"{root}/{name}", f"{path[:-4]}/{name}"):
                zipped[spelling] = "" if spelling in zipped else f"{path}/{name}"
    return merged, zipped


def in_zip(path: str) -> tuple[str, str]:
    """The zip in such a path, and the name inside it."""
    archive = next(
        path[: each.end()]
        for each in re.finditer(r"(?i)\.zip(?=/)", path)
        if not inputs.is_folder(path[: each.end()])
    )
    return archive, path[len(archive) + 1 :]


def _samples(root: str, listing: Listing, wanted: Wanted, unread: list[str]) -> Iterator[list[str]]:
    """The file names of each sample. Two samples with one key are refused."""
    # Keys in two folders can be equal only if the folders differ as a.b and a_b do.
    spellings = Counter(folder.replace(".", "_") for folder, _ in listing)
    across_folders: dict[str, str] = {}
    for folder, files in listing:
        taken = across_folders if spellings[folder.replace(".", "_")] > 1 else {}
        for sample in _paired(list(paths_in([(folder, files)])), wanted, unread):
            key = sample_key(sample[0])
            if (other := taken.setdefault(key, sample[0])) != sample[0]:
                raise UsageError(
                    f"{root}/{other} and {root}/{sample[0]} would both get the key {key}. Rename one of them."
                )
            yield sample


def _paired(names: list[str], wanted: Wanted, unread: list[str]) -> Iterator[list[str]]:
    """Each image of one folder, with the caption and the .json that have its name."""
    extensions, by_stem = image_extensions(wanted), _by_stem(names)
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
        _, caption = image_and_caption(tuple(beside), wanted, _CAPTION_SUFFIXES)
        if wanted.needs_captions and is_video(name) and not caption:
            continue  # a stray video among photographs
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

    def added_to(self, packed: Packed, name: str) -> Packed:
        label, repeats = self.of(name)
        members = {"cls": str(label).encode()}
        if repeats:
            members["json"] = json.dumps(json_fields(packed.members) | {"repeats": repeats}).encode()
        return with_members(packed, members)

    def report(self) -> None:
        first = [f"{label} {name}" for name, label in list(self.classes.items())[:3]]
        remarks.append(
            f"Labels, from the folders: {some(first, len(self.classes))} (--label-column none stores none)"
        )


def labels_of(listing: Listing, wanted: Wanted) -> Labels | None:
    """Numbered as ImageFolder does, so an empty folder counts. None unless every image is in a class.

    The classes lie below the folders that all the images share.
    """
    folders = [] if wanted.label_column else image_folders(listing, wanted)
    shared = posixpath.commonpath(folders) if len(folders) > 1 else ""
    if shared in folders and len(folders) > 1:
        remarks.append("No labels are stored, as some images lie outside the class folders.")
    if shared in folders or not folders or splits_among(folders):
        return None
    prefix = shared and f"{shared}/"
    depth = prefix.count("/")
    names = sorted({path.split("/")[depth] for path, _ in listing if path and path.startswith(prefix)})
    repeats = all(_KOHYA_FOLDER.match(posixpath.basename(folder)) for folder in folders)
    return Labels({name: label for label, name in enumerate(names)}, depth, repeats)


# From a shard to its samples


class FolderTree:
    sample_errors = (BadItem, OSError)  # any other error fails the whole shard

    def __init__(self, path: str) -> None:
        self._path = path

    def files(self, name: str) -> list[SampleFile]:
        return [SampleFile.at(os.path.join(self._path, name))]

    @staticmethod
    def stamp(shard: Item) -> int:
        return inputs.stamp(shard)

    def digest(self, shard: Item) -> int:
        return inputs.digest(shard, map(inputs.content_hash, shard.files))


class ZipTree:
    sample_errors = (BadItem,)

    def __init__(self, path: str) -> None:
        # A forked process would share the file's position, so each process opens the zip itself.
        self._archive, self._infos = _opened_zip(path, inputs.stamp(Item("", path)), os.getpid())

    def listing(self) -> Listing:
        folders: dict[str, list[str]] = {}
        for folder, file in map(posixpath.split, self._infos):
            folders.setdefault(folder, []).extend([file] if file else [])
        return sorted((folder, sorted(files)) for folder, files in folders.items())

    def places(self, names: Iterable[str]) -> Iterator[tuple[int, int]]:
        """Where these files start and end, with room for their headers."""
        for info in (info for name in names for info in self._infos.get(name, [])):
            yield info.header_offset, info.header_offset + 1024 + info.compress_size

    def files(self, name: str) -> list[SampleFile]:
        """A zip can hold one name several times."""
        infos = self._infos.get(name, [])
        return [SampleFile(extension(name)[1:], info.file_size, partial(self._read, info)) for info in infos]

    @staticmethod
    def stamp(shard: Item) -> int:
        return combine(inputs.stamp(Item("", shard.path)), *shard.members)

    def digest(self, shard: Item) -> int:
        """From the zip's own checksums, which reading verifies."""
        sums = ((name, one.CRC, one.file_size) for name in shard.members for one in self._infos.get(name, []))
        return combine(*sums)

    def _read(self, info: zipfile.ZipInfo) -> bytes:
        if info.flag_bits & 1:
            raise BadItem("it has a password; unpack the zip first")
        try:
            with self._archive.open(info) as file:
                return file.read(info.file_size + 1)  # without a limit, a false size could fill the memory
        except NotImplementedError:
            raise BadItem("Python cannot read its kind of compression; unpack the zip first") from None
        except _ZIP_DAMAGE as error:
            raise BadItem(f"its part of the zip is damaged ({cause_of(error)})") from None


@lru_cache(maxsize=4)  # otherwise each of a zip's shards would parse its directory again
def _opened_zip(
    path: str, _stamp: int, _process: int
) -> tuple[zipfile.ZipFile, dict[str, list[zipfile.ZipInfo]]]:
    """The zip, and its visible files and folders by name."""
    raw = inputs.open_file(path)
    try:
        archive = zipfile.ZipFile(raw)
    except (*_ZIP_DAMAGE, NotImplementedError) as error:
        raw.close()
        raise BadItem(f"the zip is damaged or cut short ({cause_of(error)})") from None
    weakref.finalize(archive, raw.close)
    infos: dict[str, list[zipfile.ZipInfo]] = {}
    has_slashes = any("/" in name for name in archive.namelist())
    for info in archive.infolist():
        *folders, file = _path_in_zip(info, has_slashes).split("/")
        parts = [*(folder for folder in folders if folder not in ("", ".", "..")), file]
        if not any(part.startswith(".") or part == "__MACOSX" for part in parts):
            infos.setdefault("/".join(parts), []).append(info)
    return archive, infos


def _path_in_zip(info: zipfile.ZipInfo, has_slashes: bool) -> str:
    """Without a flag for UTF-8, zipfile reads a name as CP437. macOS writes UTF-8 without that flag."""
    with suppress(UnicodeError):
        name = info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
        return name.replace("\\", "/")
    # In Shift-JIS and others, the byte of a backslash may end a character.
    if has_slashes or "\ufffd" not in info.filename.encode("cp437", "replace").decode("cp932", "replace"):
        return re.sub(r"(?<![^\0-\x7f])\\", "/", info.filename)
    return info.filename.replace("\\", "/")


def _grouped(members: tuple[str, ...]) -> Iterator[list[str]]:
    """A shard's names by sample. Each sample's first is its image."""
    names: list[str] = []
    for name in members:
        is_own = names and (
            sample_key(name) == sample_key(names[0]) or name.lower() == f"{names[0]}.txt".lower()
        )
        if names and not is_own:
            yield names
        names = [*names, name] if is_own else [name]
    yield names


class TreeUnpacker(NamedTuple):
    tree_type: type[FolderTree] | type[ZipTree]
    wanted: Wanted
    labels: Labels | None = None

    def unpack(self, shard: Item) -> Iterator[Packed]:
        tree = self.tree_type(shard.path)
        if not shard.members:
            raise BadItem("the zip holds no images")
        if isinstance(tree, ZipTree):
            read = (
                name
                for name in shard.members
                if self.wanted.images or extension(name) not in MEDIA_EXTENSIONS
            )
            inputs.fetch_ahead(shard.path, tree.places(read))
        for names in _grouped(shard.members):
            key = sample_key(names[0])
            try:
                packed = pack(key, [file for name in names for file in tree.files(name)], self.wanted)
                if isinstance(tree, ZipTree):  # several zips may have the same keys
                    place = combine(shard.key.rpartition("-")[0], key)
                    packed = packed._replace(row_id=RowId(place, place))
                yield self.labels.added_to(packed, names[0]) if self.labels else packed
            except tree.sample_errors as error:
                yield Packed(key, {}, problem=cause_of(error))

    def stamp(self, shard: Item) -> int:
        return self._with_flags_and_labels(self.tree_type.stamp(shard), shard)

    def digest(self, shard: Item) -> int:
        return self._with_flags_and_labels(self.tree_type(shard.path).digest(shard), shard)

    def _with_flags_and_labels(self, identity: int, shard: Item) -> int:
        labels = dict.fromkeys(map(self.labels.of, shard.members)) if self.labels else {}
        return self.wanted.hashed_with(identity, *labels)
