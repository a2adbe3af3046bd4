"""Finding a sample's image and caption, among its files or a table's columns, and reading them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

from ..errors import BadItem, UsageError
from ..hashes import MAX_INPUT_BYTES, combine, hash_bytes
from ..items import FilePart, Item, RowId
from ..messages import remarks
from . import inputs
from .names import IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, VIDEO_EXTENSIONS, extension, is_video, listed

VIDEO_WEIGHT = 32  # in a shard, a video counts as this many images, so a few hundred keep many ranks busy
CAPTION_NAMES = ("text", "caption", "prompt")
MAX_CAPTION_BYTES = 1 << 20
CAPTION_TOO_LONG = "its caption is larger than the limit of 1 MiB"
CAPTION_LEFT_OUT = "Warning: captions left out, as they are not UTF-8 text of at most 1 MiB"
NONE = "none"  # as --image-column or --label-column

_LARGE_BYTES = 16 << 10


class Wanted(NamedTuple):
    """What a run asks of its source. Column names are in lower case."""

    image_column: str = ""
    caption_column: str = ""
    prompts: bool = False
    videos: bool = False
    images: bool = True  # False: images and videos are neither read nor kept
    caption: str | None = None  # for each sample that has none
    label_column: str = ""

    @property
    def needs_captions(self) -> bool:
        return self.prompts and self.caption is None

    @property
    def extensions(self) -> tuple[str, ...]:
        """Best first: a .jpg beside a video is its thumbnail, and a .png beside a .jpg is its mask."""
        return VIDEO_EXTENSIONS + IMAGE_EXTENSIONS if self.videos else IMAGE_EXTENSIONS

    @property
    def caption_names(self) -> tuple[str, ...]:
        """What the caption may be called as a column, or as a field of a .json. text.2 is in `text`."""
        flag = self.caption_column
        return (flag, re.sub(r"\.[1-9]\d{0,3}$", "", flag)) if flag else CAPTION_NAMES

    def captions_among(self, names: Iterable[str]) -> list[str]:
        found = [name for name in names if name.strip().lower() in self.caption_names]
        return [name for name in found if name.strip().lower() == self.caption_column] or found

    def place_in(self, name: str) -> int:
        """Which of the captions in that column or field is asked for, from 1. It is 0 if none is."""
        return int(self.caption_column[len(name.strip()) + 1 :] or 0)

    def hashed_with(self, identity: int, *added: object) -> int:
        """Make a stamp or digest cover the column flags and `added`. Without either, it stays the same."""
        added += (self.label_column,) * bool(self.label_column)
        if self.image_column or self.caption_column or added:
            return combine(identity, self.image_column, self.caption_column, *added)
        return identity


class Packed(NamedTuple):
    """One input inside a shard."""

    key: str
    members: Mapping[str, bytes]  # by suffix: "jpg", "txt" for the caption, "cls" for the label, "json"
    image: str = ""  # the suffix of the image or video among them, if there is one
    path: str = ""  # that member's own file, for a video, which is not read whole
    problem: str = ""  # why it cannot be used
    row_id: RowId | None = None  # None if the key alone tells the sample, as in a folder
    notes: tuple[str, ...] = ()  # for the summary to count


class Unpacker(Protocol):
    """Reads items that hold many inputs. It runs in worker processes."""

    def unpack(self, shard: Item) -> Iterator[Packed]:
        """The inputs, always in one order. BadItem or OSError fails the whole shard."""

    def stamp(self, shard: Item) -> int:
        """A hash of paths, sizes and times, which changes whenever the content may have."""

    def digest(self, shard: Item) -> int:
        """A hash of the content, wherever it lies."""


# Samples made of files


class SampleFile(NamedTuple):
    """One file of a sample, in a folder or an archive. It has not been read yet."""

    suffix: str
    size: int
    read: Callable[[], bytes]
    path: str = ""  # empty inside an archive
    part: FilePart | None = None  # if it can be read from a file as it is

    @classmethod
    def at(cls, path: str) -> "SampleFile":
        size = inputs.size(path)
        return cls(extension(path)[1:], size, partial(inputs.read, path), path, FilePart(path, 0, size))


class Members(dict[str, bytes]):
    """A sample's members by suffix. `parts` holds the large ones as they were read, and where they lie."""

    parts: dict[str, tuple[bytes, FilePart]]


@lru_cache(maxsize=256)  # most samples of a data set have the same suffixes
def image_and_caption(
    suffixes: tuple[str, ...], wanted: Wanted, caption_suffixes: tuple[str, ...] = CAPTION_NAMES
) -> tuple[str, str]:
    """The suffixes of a sample's image and caption. Each is "" if it is missing or ambiguous."""

    def choose(flag: str, usual: Iterable[str], others: list[str]) -> str:
        """The first of the usual suffixes that is there, or else the only other one."""
        if flag:  # "input" also chooses "input.jpg"
            usual, others = [flag], [suffix for suffix in suffixes if suffix.rpartition(".")[0] == flag]
        return next((suffix for suffix in usual if suffix in suffixes), others[0] if len(others) == 1 else "")

    images = [suffix for suffix in suffixes if suffix.endswith(wanted.extensions)]
    captions = [suffix for suffix in suffixes if suffix.endswith(".txt") or suffix in caption_suffixes]
    return (
        choose(wanted.image_column, (ending[1:] for ending in wanted.extensions), images),
        choose(wanted.caption_column, ["txt"], captions),
    )


def pack(key: str, files: Sequence[SampleFile], wanted: Wanted, tar: str = "") -> Packed:
    """Read a sample's files in their order, or raise BadItem. Its caption becomes the member "txt".

    `tar` names the tar that holds them, if one does.
    """
    by_suffix = {file.suffix: file for file in files}
    if len(by_suffix) < len(files):
        raise BadItem(f"two samples have this key (its members: {listed([file.suffix for file in files])})")
    image, caption = image_and_caption(tuple(by_suffix), wanted)
    if not wanted.images:
        others = (
            file
            for file in files
            if not f".{file.suffix}".endswith(MEDIA_EXTENSIONS) and file.suffix != image
        )
        by_suffix, image = {file.suffix: file for file in others}, ""
    if video_path := by_suffix[image].path if f".{image}" in VIDEO_EXTENSIONS else "":
        del by_suffix[image]  # the decoder reads only the part that it needs
    if is_too_long := bool(caption) and by_suffix[caption].size > MAX_CAPTION_BYTES:
        if wanted.prompts:
            raise BadItem(CAPTION_TOO_LONG)
        del by_suffix[caption]
        caption = ""
    if sum(file.size for file in by_suffix.values()) > MAX_INPUT_BYTES:
        raise BadItem("the sample is larger than the limit of 1 GiB")
    members = Members({suffix: file.read() for suffix, file in by_suffix.items()})
    large = (file for file in by_suffix.values() if file.size >= _LARGE_BYTES)
    members.parts = {file.suffix: (members[file.suffix], file.part) for file in large if file.part}
    row_id = _row_in_tar(combine(tar, key), files, members, wanted) if tar else None
    if caption or wanted.caption_column or wanted.caption is not None:
        members["txt"] = members[caption] if caption else caption_in_json(members, wanted)
    return Packed(key, members, image, video_path, row_id=row_id, notes=(CAPTION_LEFT_OUT,) * is_too_long)


def _row_in_tar(place: int, files: Sequence[SampleFile], members: Members, wanted: Wanted) -> RowId:
    """The sizes of the images count as cells, since they are known without reading."""
    hashes = {suffix: hash_bytes(data) for suffix, data in members.items()}
    texts = [hashes[suffix] for suffix in hashes if suffix.endswith(("txt", "json", "cls", *CAPTION_NAMES))]
    cells = combine(*((file.suffix, file.size) for file in files), *texts)
    return RowId(place, cells, combine(*hashes.values()) if wanted.images else 0, key_column=0)


def with_members(packed: Packed, added: dict[str, bytes]) -> Packed:
    members = Members({**packed.members, **added})
    members.parts = getattr(packed.members, "parts", {})
    return packed._replace(members=members)


def caption_in_json(members: Mapping[str, bytes], wanted: Wanted) -> bytes:
    """The caption of a sample that has no file for it."""
    fields = json_fields(members)
    found = wanted.captions_among(fields)
    if wanted.caption is not None and all(fields[name] is None for name in found):
        is_unclear = not wanted.caption_column and any(s.endswith((".txt", *CAPTION_NAMES)) for s in members)
        if not is_unclear:
            return b""
    if len(found) != 1:
        caption = f'the caption "{wanted.caption_column}"' if wanted.caption_column else "a .txt caption"
        within = f"; fields of its .json: {listed(fields)}" if fields else ""
        raise BadItem(
            f"the sample lacks {caption} (its members: {listed(members)}{within}; --caption-column names one)"
        )
    return caption_bytes(fields[found[0]], found[0], wanted)


def json_fields(members: Mapping[str, bytes]) -> dict[str, Any]:
    try:
        fields = json.loads(members.get("json", b"{}"))
    except (ValueError, RecursionError) as error:
        raise BadItem(f"its .json is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise BadItem("its .json is not an object with fields")
    return fields


class FirstOfSeveral(bytes):
    """A caption from a list, which the user did not choose."""


def caption_bytes(cell: object, name: str, wanted: Wanted) -> bytes:
    """A caption from a table's column, or from a field of a .json. Either may hold a list of them."""
    captions, place = cell if isinstance(cell, list) else [cell], wanted.place_in(name)
    if len(captions) < (place or 1):
        raise BadItem(f'its "{name}" has no caption number {place or 1}')
    if not isinstance(caption := captions[(place or 1) - 1], str):
        raise BadItem(f'its caption "{name}" is {json.dumps(cell, default=str)[:40]}, not text')
    kind = FirstOfSeveral if len(captions) > 1 and not place else bytes
    return kind(caption.encode(errors="surrogatepass"))  # invalid text stays invalid, so `split` refuses it


def encoding_of(start: bytes) -> str:
    """The encoding that a text's byte-order mark names, or UTF-8 if it has no mark."""
    encoding = json.detect_encoding(start)
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding  # these two are guesses without a mark


# Samples made of a table's rows

TableRow = dict[str, Any] | BadItem  # an unreadable row stays in the table, as its error


class NoSuchColumn(UsageError):
    """A table lacks a column that the run needs."""


class Columns(NamedTuple):
    """Which columns hold what. Names are as the table spells them, or "" for none."""

    image: str
    caption: str
    label: str
    unread: tuple[str, ...]  # other columns of bytes, which a .json cannot hold
    videos: bool  # whether the image column seems to hold videos

    @property
    def identity(self) -> str:
        """Stored stamps and digests cover this text. Any change to it makes every table's cache stale."""
        roles = {"images": self.image, "captions": self.caption, "labels": self.label}
        text = ", ".join(f'{role} from "{name}"' if name else f"no {role}" for role, name in roles.items())
        unread = ", ".join(name[:40] for name in self.unread[:20])
        more = f" and {len(self.unread) - 20:,} more" if len(self.unread) > 20 else ""
        return f"{text}; not read: {unread or 'none'}{more}" if self.unread else text

    def __str__(self) -> str:
        """For the summary."""
        roles = {"images": self.image, "captions": self.caption, "labels": self.label}
        text = ", ".join(f'{role} from "{name}"' if name else f"no {role}" for role, name in roles.items())
        return f"{text}; not read: {listed(self.unread)}" if self.unread else text


def choose_columns(
    path: str,
    names: Sequence[str],
    wanted: Wanted,
    examples: Callable[[str], list[Any]],
    embedded: Collection[str] = (),
    binary: Collection[str] = (),
) -> Columns:
    """`examples` gives a column's first values. `embedded` columns hold files, and `binary` any bytes."""

    def called(*choices: str) -> list[str]:
        return [name for name in names if name.strip().lower() in choices]

    def only(found: list[str], role: str, flag: str, required: bool) -> str:
        advice = f"Its columns: {listed(names)}. Name one with --{role}-column."
        if len(found) > 1:
            raise UsageError(f"{path} has more than one {role} column ({listed(found)}). {advice}")
        if not found and (flag or required):
            raise NoSuchColumn(f"{path} has no {role} column{flag and f' named {flag}'}. {advice}")
        return found[0] if found else ""

    def example(name: str) -> Any:
        return next(iter(examples(name)), None)

    def holds_numbers(name: str) -> bool:
        return any(whole_number(value) is not None for value in examples(name))

    def holds_paths(name: str) -> bool:
        cell = example(name)
        return (
            isinstance(cell, str) and "://" not in cell and cell.strip().lower().endswith(wanted.extensions)
        )

    captions = wanted.captions_among(names)
    if wanted.image_column:
        images = called(wanted.image_column)
    else:
        others = (name for name in names if name not in captions and name not in binary)
        images = list(embedded) or called("file_name") or list(filter(holds_paths, others))
    image_flag = "" if wanted.image_column == NONE else wanted.image_column
    image = only(images, "image", image_flag, required=not wanted.prompts)
    if len(captions) > 1 and not (wanted.prompts or wanted.caption_column):
        remarks.append(
            f"Warning: {path} has several caption columns. Without --caption-column, all go to .json."
        )
        captions = []
    caption = only(captions, "caption", wanted.caption_column, required=wanted.needs_captions)
    label = next(filter(holds_numbers, called("label")), "")
    if flag := wanted.label_column:
        label = "" if flag == NONE else only(called(flag), "label", flag, required=True)
        if label and examples(label) and not holds_numbers(label):
            raise UsageError(f'The column "{label}" of {path} holds no class numbers. Name one that does.')
    videos = "video" in image.lower() if image in embedded else bool(image) and is_video(str(example(image)))
    return Columns(image, caption, label, tuple(name for name in binary if name != image), videos)


def class_number(value: object) -> int | None:
    """A negative number stands for no label."""
    number = whole_number(value.decode(errors="replace") if isinstance(value, bytes) else value)
    return number if number is not None and number >= 0 else None


def whole_number(value: object) -> int | None:
    """Also reads a cell's text, and the floats that pandas makes of a column with gaps."""
    text = str(int(value) if isinstance(value, bool) else value).strip().replace(",", ".")
    is_number = re.fullmatch(r"-?\d{1,18}(\.0+)?|-?\d(\.\d{1,9})?[eE]\+?0?\d", text)
    return int(number) if is_number and (number := Decimal(text)) == int(number) else None
