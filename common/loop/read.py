"""The first stage: reader processes turn items into tasks, and put these in shared slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from itertools import chain, cycle
from typing import NamedTuple

import numpy as np

from .. import atomic
from ..cache.item_list import ItemList
from ..items import FilePart, Kept, Task
from ..workers import Blob, Parcel, Slot, Workers

READ_BYTES = 16 << 20  # of input in one chunk
_SPILLED_BYTES = 4 << 20


class Chunk(NamedTuple):
    """Some tasks, in a shared slot."""

    slot: int
    parcel: Parcel
    reader: int
    is_continued: bool  # as the last task is, by that reader's next chunk


class _Reader(Workers):
    """One process. It reads one shard, or any number of plain items, a chunk at a time."""

    def __init__(self, items: ItemList, slots: list[Slot], folder: str, fork: bool) -> None:
        super().__init__(self._serve, int(fork), "reader")
        self._items, self._slots, self._folder = items, slots, folder

    def begin(self, indices: np.ndarray) -> _Reader:
        """Returns at once, as opening a large tar takes seconds."""
        self.opened = self.threads.submit(self.call, indices)
        return self

    def read(self, slot: int, count: int) -> tuple[Chunk, bool]:
        """Up to `count` tasks, in that slot, and whether more follow."""
        self.opened.result()
        return self.threads.submit(self.call, (slot, count)).result()

    def _serve(self, request: np.ndarray | tuple[int, int]) -> tuple[Chunk, bool] | None:
        """Runs in the process."""
        if isinstance(request, np.ndarray):
            self._tasks = chain.from_iterable(map(self._items.source.tasks, self._items.at(request)))
            self._next = next(self._tasks, None)
            return None
        slot, count = request
        chunk: list[Task] = []
        size = 0
        while (task := self._next) and len(chunk) < count and size < READ_BYTES:
            task.data = task.data and Blob(task.data)
            task.kept = {suffix: self._for_writer(data) for suffix, data in task.kept.items()}
            task.held_bytes = task.bytes_in_memory
            size += len(task.data or b"") + task.bytes_in_memory
            chunk.append(task)
            self._next = next(self._tasks, None)
        is_continued = any(task.is_continued for task in chunk[-1:])
        return Chunk(slot, self._slots[slot].pack(chunk), id(self), is_continued), self._next is not None

    def _for_writer(self, data: Kept) -> Kept:
        """A large member waits on the disk, or each stage on its way would hold copies of it."""
        if not isinstance(data, bytes) or len(data) < _SPILLED_BYTES:
            return Blob(data) if isinstance(data, bytes) else data
        with atomic.naming(self._folder), atomic.PendingFile(f"{self._folder}/").file as file:
            file.write(data)
        return FilePart(file.name, 0, len(data), is_spilled=True)


class Readers(ExitStack):
    """`at_once` readers take turns, so that as many writers have work. As many more open the next shards."""

    def __init__(
        self, items: ItemList, to_do: np.ndarray, slots: list[Slot], at_once: int, folder: str, fork: bool
    ) -> None:
        super().__init__()
        self.callback(atomic.sweep, [folder], [atomic.TOKEN])  # spilled members that reach no writer
        self._portions = list(to_do[:, None]) if items.source.holds_shards else [to_do]
        self._at_once, self._slot_count = at_once, len(slots)
        self._readers = [
            self.enter_context(_Reader(items, slots, folder, fork)) for _ in self._portions[: 2 * at_once]
        ]

    def begin(self) -> None:
        """Open or fetch the first inputs, while the model loads. Call it once all workers are forked."""
        for reader, portion in zip(self._readers, self._portions, strict=False):
            reader.begin(portion)

    def chunks(self, chunk_size: Callable[[], int]) -> Iterator[Chunk]:
        """The slots are used in turn."""
        readers, turn = list(self._readers), 0
        portions, slots = iter(self._portions[len(readers) :]), cycle(range(self._slot_count))
        while readers:
            # A shard that a server is slow to send must not hold up the others.
            opened = wait([reader.opened for reader in readers], return_when=FIRST_COMPLETED).done
            readers = sorted(readers, key=lambda reader: reader.opened not in opened)
            turn %= min(self._at_once, len(opened))
            chunk, more = readers[turn].read(next(slots), chunk_size())
            if more:
                turn += 1
            elif (portion := next(portions, None)) is not None:
                readers.append(readers.pop(turn).begin(portion))
            else:
                del readers[turn]
            yield chunk
