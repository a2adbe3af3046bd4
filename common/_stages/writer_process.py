"""What a writer does, in its own process: serialise features, write them, and describe what it wrote.

A shard's writer also reads its input, so the members that a sample keeps never leave the process.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._disk.identity import Identity
from .._plan.dataset import DataSet, ShardSample, input_name
from .._record.journal import Entry
from .._stores.files import FileStore, Written
from .._stores.shards import ShardStore
from .._stores.tar_writer import TarWriter
from .._workers import Parcel, Slot
from ..errors import BadItem, cause_of
from ..items import Item
from .task import Feature, Task

Adopt = Callable[[Task, "list[bytes]"], "Written | None"]
NO_SAMPLE_LEFT = "all of its samples have failed"
_THREADS = 8  # they wait in fsync, which a file system can serve for many at once
READ_BYTES = 16 << 20  # of a shard's inputs in one call


class Outcome(NamedTuple):
    """How an item has ended: with its entry, with a failure of its own, or with an error of the disk."""

    key: str
    entry: Entry | None = None
    size: int = 0  # bytes written; none for an output that was adopted
    failure: tuple[Item, str] | None = None
    error: OSError | None = None


@dataclass
class _OpenShard:
    item: Item
    stamp: int
    samples: Iterator[ShardSample]
    following: ShardSample | None  # read ahead, to know which is the last
    tar: TarWriter
    failures: list[list[str]] = field(default_factory=list)


class WriterProcess:
    """Its methods run in the worker. `adopt` may give an existing output in place of a new one."""

    def __init__(
        self, store: FileStore, data: DataSet, slots: list[Slot], written_bytes: int, adopt: Adopt | None
    ) -> None:
        self._store, self._data, self._sample_slots, self._adopt = store, data, slots, adopt
        self.slot = Slot(written_bytes)
        self._shards: dict[str, _OpenShard] = {}

    def __call__(self, call: tuple) -> object:
        return getattr(self, call[0])(*call[1:])

    def open(self, item: Item) -> Outcome | None:
        """Begin a shard. Gives its failure, if it cannot be read."""
        assert isinstance(self._store, ShardStore)
        try:
            stamp, samples = self._data.stamp(item), self._data.samples(item)
            if (first := next(samples, None)) is None:
                raise BadItem("it holds no samples")
        except (BadItem, OSError) as error:
            return self._give_up(item, error)
        self._shards[item.key] = _OpenShard(item, stamp, samples, first, self._store.begin(item.key))
        return None

    def read(self, key: str, count: int, slot: int) -> tuple[list[Task], Parcel | None, bool] | Outcome:
        """See `ReadShard`."""
        if (shard := self._shards.get(key)) is None:  # it has failed
            return [], None, False
        tasks: list[Task] = []
        inputs, size = [], 0
        while shard.following and len(tasks) < count and size < READ_BYTES:
            name, sample, data, kept = shard.following
            held = sum(map(len, kept.values()))
            tasks.append(Task(sample, key, shard.tar.reserve(name, kept), held))
            inputs.append(np.frombuffer(data, np.uint8))
            size += len(data) + held
            try:
                shard.following = next(shard.samples, None)
            except (BadItem, OSError) as error:
                return self._give_up(shard.item, error)
        return tasks, self._sample_slots[slot].pack(inputs), shard.following is not None

    def write(self, parcel: Parcel) -> list[Outcome]:
        """The parcel holds tasks, each with its feature or with the cause of its failure."""
        rows = self.slot.unpack(parcel)
        # A recipe's `save` runs in one thread, and only the waiting for the disk in several.
        files = [self._serialise(*row) for row in rows if not row[0].shard]
        shards = [self._add_to_shard(*row) for row in rows if row[0].shard]
        return [*self._threads.map(self._write_files, files), *filter(None, shards)]

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS)

    def _serialise(self, task: Task, feature: Feature) -> tuple[Task, list[bytes] | BadItem]:
        try:
            return task, self._store.serialise(task.item, feature.tensors())
        except BadItem as error:
            return task, error

    def _write_files(self, job: tuple[Task, list[bytes] | BadItem]) -> Outcome:
        task, contents = job
        item = task.item
        if isinstance(contents, BadItem):
            return Outcome(item.key, failure=(item, str(contents)))
        try:
            written = (self._adopt and self._adopt(task, contents)) or self._store.write(item.key, contents)
        except OSError as error:
            if error.errno in (errno.ENAMETOOLONG, errno.EILSEQ):  # the item's fault, not the disk's
                return Outcome(item.key, failure=(item, f"its output cannot be named ({error.strerror})"))
            return Outcome(item.key, error=error)
        return self._finished(item, task.identity, written, [])

    def _add_to_shard(self, task: Task, feature: Feature | str) -> Outcome | None:
        assert isinstance(self._store, ShardStore)
        if (shard := self._shards.get(task.shard)) is None:  # it has failed further on
            return None
        try:
            if isinstance(feature, str):
                shard.failures.append([task.item.name, feature])
            shard.tar.fill(
                task.position, None if isinstance(feature, str) else self._store.members(feature.tensors())
            )
            return None if shard.following or shard.tar.waiting else self._seal(shard)
        except BadItem as error:
            return self._give_up(shard.item, error)
        except OSError as error:
            self._shards.pop(task.shard, None)
            error.filename = self._store.paths(task.shard)[0]
            return Outcome(task.shard, error=error)

    def _seal(self, shard: _OpenShard) -> Outcome:
        if not shard.tar.samples:
            return self._give_up(shard.item, BadItem(NO_SAMPLE_LEFT))
        try:
            digest, stamp = self._data.digest(shard.item), self._data.stamp(shard.item)
        except (BadItem, OSError) as error:  # of the input: it fails the shard, and not the run
            return self._give_up(shard.item, error)
        if stamp != shard.stamp:
            return self._give_up(shard.item, BadItem("it changed while it was being read"))
        del self._shards[shard.item.key]
        return self._finished(shard.item, Identity(digest, stamp), shard.tar.seal(), shard.failures)

    def _give_up(self, shard: Item, error: Exception) -> Outcome:
        if opened := self._shards.pop(shard.key, None):
            opened.tar.discard()
        return Outcome(shard.key, failure=(shard, cause_of(error).removeprefix(f"{shard.path}: ")))

    def _finished(self, item: Item, read: Identity, written: Written, failures: list[list[str]]) -> Outcome:
        output = written.digest, written.stamp, written.samples, len(failures)
        entry = Entry(item.key, *read, *output, self._data.id, input_name(item), failures)
        return Outcome(item.key, entry, written.size)
