"""What goes through the loop: an item, the sample made from it, and the feature computed from that."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from .errors import RunError, UsageError, cause_of
from .hashes import Identity, combine, hash_bytes, hash_file, hash_member, read_file, stamp_file, stamp_member

if TYPE_CHECKING:
    import numpy as np
    import torch

Tensors: TypeAlias = dict[str, "torch.Tensor"]
"""Named tensors: a batch, with items along the first axis, or one item's feature."""

MAX_CLIP_BYTES = 1 << 30  # in all the frames of one sample


class Excerpt(NamedTuple):
    """The part of a video that a sample shows. A table's row may give its span, and --clips cuts that."""

    start: Fraction | int | None = None  # in seconds, or a frame's number
    end: Fraction | int | None = None  # It is left out itself.
    in_frames: bool = False
    clips: tuple[float, ...] = ()  # when this clip starts, and each later one that the same decode will give


class Item(NamedTuple):
    """One input and its key. A change in its file, text, label or ratio makes its output stale."""

    key: str  # names the output; in most layouts it is the path under the cache's root
    path: str = ""  # the input file, if there is one
    text: str = ""
    label: int = 0
    ratio: float = 0.0  # height / width of the bucket that a list puts it in
    members: tuple[str, ...] = ()  # for an item made of many files: their names under `path`
    origin: str = ""  # the list and line that it came from
    row: int = -1  # which row of the lists that is
    problem: str = ""  # why that row cannot be used
    subject: str = ""  # what its list calls it, where the key drops part of that; default: `path`
    span: tuple[int, ...] = ()  # its source's note, such as where a shard lies in a larger file
    excerpt: Excerpt | None = None  # for a sample that is a part of a video

    @property
    def files(self) -> list[str]:
        if self.members:
            return [os.path.join(self.path, member) for member in self.members]
        return [self.path] if self.path else []

    @property
    def input_name(self) -> str:
        """What tells this input from another that gets the same key."""
        return self.subject or self.path

    @property
    def name(self) -> str:
        """What a message calls it."""
        name = self.key if self.members else self.path or self.key
        return f"{name} ({self.origin})" if name and self.origin else name or self.origin


class RowId(NamedTuple):
    """Shows whether samples of two caches are one row of the data. Each number is a hash."""

    place: int  # the table or archive, and the row's number or key there
    cells: int  # the row without its images, whichever columns a run reads
    images: int = 0  # the images that lie inside the table or tar; 0 if they were not read
    # The column whose path gave the key. 1 in a folder or a zip; 0 if it is no path; 2 if it has a suffix.
    key_column: int = 1
    file: int = 0  # the whole path of the image, if that is a file of its own or lies in a zip
    glimpse: int = 0  # that file's size and a few of its bytes, which even a run without images can afford


@dataclass
class Sample:
    """An item made ready for the model. Samples whose arrays have equal shapes are batched together."""

    arrays: dict[str, np.ndarray]  # all that the feature depends on, the model's main input first
    notes: list[str] = field(default_factory=list)  # the summary counts each, and names some items
    metadata: dict[str, Any] = field(default_factory=dict)  # numbers for a trainer, kept in a shard's table
    frames: tuple[int, int] = (0, 0)  # for the summary: how many it takes of a video, and how many there are


_UNREAD, _NO_ROW = Identity(), RowId(0, 0)


class InputLost(RunError):
    """An input file was read once, and cannot be read again. Its whole item fails."""


@dataclass(frozen=True)
class FilePart:
    """Bytes of an input file. A writer reads them from there, so they need not pass through the rank."""

    path: str
    offset: int
    size: int
    is_spilled: bool = False  # A reader has written the file for this one member, and a writer removes it.

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                return file.read(self.size)  # if the file has changed, its stamp fails the whole item
        except OSError as error:
            raise InputLost(cause_of(error)) from None


Kept = bytes | bytearray | FilePart


@dataclass(eq=False)
class Task:
    """One sample on its way from an item's input to that item's output."""

    item: Item  # what `prepare` gets
    output: str  # the key of the output
    last_of: Item | None = None  # on an output's last task: the item that the output is made from
    position: int = 0  # among the output's tasks
    name: str = ""  # the sample's key inside the output, if that holds many
    data: bytes | bytearray | None = None  # None: the item's file has not been read yet
    kept: dict[str, Kept] = field(default_factory=dict)  # members to store unchanged, beside the feature
    held_bytes: int = 0  # memory in use until the sample is written
    identity: Identity = _UNREAD  # of the input, when it was read
    row_id: RowId = _NO_ROW  # of a sample in a shard
    notes: tuple[str, ...] = ()  # the source's, for the summary
    label: int | None = None  # of a sample in a shard, for the summary
    in_shard: int = 0  # about how many samples its shard has, for the progress
    content_hash: int = 0  # of the sample: equal samples are encoded once
    metadata: dict[str, Any] | None = None  # the sample's
    reused: Mapping[str, Kept] | None = None  # its features, if the shard that is redone already has them

    @property
    def is_whole_item(self) -> bool:
        """False for a sample of a shard, whose `item` has no key. True for a shard that cannot be read."""
        return bool(self.item.key)

    @property
    def is_continued(self) -> bool:
        """Whether its output's next task is a clip of the same decode, and so needs the same worker."""
        return bool(self.item.excerpt and self.item.excerpt.clips[1:])

    @property
    def member_bytes(self) -> int:
        """The size of what is stored for the sample without being computed."""
        return sum(map(len, self.kept.values())) + sum(map(len, (self.reused or {}).values()))

    @property
    def bytes_in_memory(self) -> int:
        """The size of the kept members, apart from those that stay in their file."""
        return sum(len(data) for data in self.kept.values() if not isinstance(data, FilePart))

    def prepared(self, prepare: Callable[[Item, bytes], Sample]) -> Sample | str:
        """The sample, or the cause of its failure."""
        import numpy as np  # Late, so that --help does not wait for it.

        if self.item.problem:
            return self.item.problem
        try:
            if self.data is None:
                self.data, self.identity = read_input(self.item)
            sample = prepare(self.item, bytes(self.data))
        except (AttributeError, NameError, TypeError, ImportError, UsageError):
            raise  # a mistake in the script or its setup, which every item would repeat
        except Exception as error:  # decoders raise all kinds for a bad file
            return cause_of(error).removeprefix(f"{self.item.path}: ")
        sample.arrays = {name: np.asarray(array, order="C") for name, array in sample.arrays.items()}
        contents = (array.reshape(-1).view(np.uint8).data for array in sample.arrays.values())
        shapes = (array.shape for array in sample.arrays.values())
        self.content_hash = combine(*map(hash_bytes, contents), *shapes)
        self.metadata = sample.metadata or None
        return sample


def input_digest(item: Item, file_hashes: Iterable[int] | None = None) -> int:
    if file_hashes is None:
        file_hashes = map(hash_member if item.members else hash_file, item.files)
    return combine(item.text, item.label, item.ratio, *item.members, *file_hashes)


def input_stamp(item: Item) -> int:
    stamps = map(stamp_member if item.members else stamp_file, item.files)
    return combine(item.text, item.label, item.ratio, *stamps)


def read_input(item: Item) -> tuple[bytes, Identity]:
    """The bytes of an item's file, if it has one, and the identity of exactly those bytes."""
    stamp = input_stamp(item)  # first, so that a change during the read shows next time
    data = read_file(item.path) if item.path else b""
    return data, Identity(input_digest(item, [hash_bytes(data)] if item.path else []), stamp)


@dataclass(frozen=True)
class Source:
    """Where items come from, and how they are read. Here an item is one sample: a file, a caption, or both.

    The subclasses in sources/ read shards. The methods run in worker processes.
    """

    items: Iterable[Item]  # the same, in the same order, on every rank
    inputs: Sequence[Path] = ()  # lists, tars and image folders, which no output may replace or enter
    copy_without: Callable[[Collection[int], Path], None] | None = None  # writes a list less some rows
    location: str = ""  # the absolute pattern or the URL that names the data set; default: `inputs`
    partial: bool = False  # other lists or patterns may add their items to the same cache
    split: str | None = None  # the value of --split, which is a part of the data path
    has_stamps: bool = True  # False if a change may leave a stamp as it was, so that only digests tell
    # Where the outputs' names depend on an input's content: each input, and whether it is within reach.
    reachable: Mapping[str, bool] = field(default_factory=dict, kw_only=True)

    holds_shards: ClassVar[bool] = False

    @property
    def choices(self) -> dict[str, Any]:
        """How it reads, for the record, so that a later run can read in the same way without a flag."""
        return {}

    def tasks(self, item: Item) -> Iterator[Task]:
        """At least one, always in one order. An unreadable input gives a task whose item has a `problem`."""
        yield Task(item, item.key, last_of=item)  # The decode workers read the files, side by side.

    def stamp(self, item: Item) -> int:
        """A hash of paths, sizes and times, which changes whenever the content may have changed."""
        return input_stamp(item)

    def digest(self, item: Item) -> int:
        """A hash of the content, wherever it lies. Raises OSError or BadItem if the input is out of reach."""
        return input_digest(item)

    def has_digest(self, item: Item, recorded: int) -> bool:
        return self.digest(item) == recorded

    def identity(self, item: Item, when_read: Identity) -> Identity:
        """What to record of an input whose samples are all encoded. `when_read` is that of its last task."""
        return when_read
