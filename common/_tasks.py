"""The record that goes through the stages, one for each sample, and how an item becomes such records."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._disk.identity import Identity, combine, hash_bytes, input_digest, input_stamp, read_input
from .errors import RunError, UsageError, cause_of
from .items import Item, RowId, Sample

_UNREAD, _NO_ROW = Identity(), RowId(0, 0)


class InputLost(RunError):
    """An input file was read once, and cannot be read again. Its whole item fails."""


@dataclass(frozen=True)
class FilePart:
    """Bytes of an input file. A writer reads them from there, so they need not pass through the rank."""

    path: str
    offset: int
    size: int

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
    content_hash: int = 0  # of the sample: equal samples are encoded once
    unlike_original: bool = False
    metadata: dict[str, Any] | None = None  # the sample's
    reused: Mapping[str, Kept] | None = None  # its features, if the shard that is redone already has them

    @property
    def is_whole_item(self) -> bool:
        """False for a sample of a shard, whose `item` has no key. True for a shard that cannot be read."""
        return bool(self.item.key)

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
        self.unlike_original, self.metadata = sample.unlike_original, sample.metadata or None
        return sample


class Inputs:
    """Reads items that are one sample each: a file, a caption, or both. A subclass reads shards."""

    are_shards = False

    def tasks(self, item: Item) -> Iterator[Task]:
        """At least one. An input that cannot be read gives a task whose item has a `problem`."""
        yield Task(item, item.key, last_of=item)  # the decode workers read the files, side by side

    def stamp(self, item: Item) -> int:
        return input_stamp(item)

    def digest(self, item: Item) -> int:
        return input_digest(item)

    def is_unmounted(self, item: Item) -> bool:
        """For an item whose digest has changed: whether that is because its files cannot be seen now."""
        return False

    def identity(self, item: Item, when_read: Identity) -> Identity:
        """What to record of an input whose samples are all encoded. `when_read` is its last task's."""
        return when_read
