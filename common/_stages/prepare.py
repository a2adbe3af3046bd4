"""The first stage: worker processes read each input and make a sample of it, in shared slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, groupby, islice
from typing import NamedTuple

import numpy as np

from .._disk.identity import Identity, combine, hash_bytes, read_input
from .._workers import Parcel, Slot, WorkerDied, Workers
from ..errors import RunError, cause_of
from ..items import Item, Sample
from .task import Task

Prepare = Callable[[Item, bytes], Sample]
ReadShard = Callable[[Item, int, int], "tuple[list[Task], Parcel | None, bool]"]
"""A shard's next samples, up to a count: their tasks, their bytes in a slot, and whether more follow."""

_CHUNK_BYTES = 8 << 20  # of samples in one call to a worker
_MOST_IMAGES, _MOST_CAPTIONS = 32, 128  # in one call
_BYTES_AHEAD = 2 << 30


class Prepared(NamedTuple):
    """A sample, or the cause for which there is none."""

    sample: Sample | None
    identity: Identity = Identity()
    content_hash: int = 0  # equal samples are encoded once
    cause: str = ""


def prepare_one(prepare: Prepare, item: Item, data: bytes | None) -> Prepared:
    """Without `data`, the item's file is read."""
    if item.problem:
        return Prepared(None, cause=item.problem)
    try:
        identity = Identity()
        if data is None:
            data, identity = read_input(item)
        sample = prepare(item, data)
    except Exception as error:  # decoders raise all kinds for a bad file
        return Prepared(None, cause=cause_of(error).removeprefix(f"{item.path}: "))
    sample.arrays = {name: np.asarray(array, order="C") for name, array in sample.arrays.items()}
    contents = (array.reshape(-1).view(np.uint8).data for array in sample.arrays.values())
    return Prepared(sample, identity, combine(*map(hash_bytes, contents)))


def make_slots(workers: int, sample_bytes: int, input_bytes: int) -> list[Slot]:
    """One for each call that may be under way, with room for its samples, or for a shard's inputs."""
    size = max(sample_bytes, _CHUNK_BYTES)
    return [Slot(max(size, input_bytes)) for _ in range(max(2, min(3 * workers, _BYTES_AHEAD // size)))]


class Decoders(Workers):
    """The workers that run a recipe's `prepare`."""

    def __init__(self, prepare: Prepare, count: int, slots: list[Slot], sample_bytes: int) -> None:
        super().__init__(self._prepare_chunk, min(count, len(slots)))
        self._prepare, self._slots = prepare, slots
        self._largest = sample_bytes  # of the samples so far

    def prepared(
        self, items: Iterable[Item], is_shard: Callable[[Item], bool], read_shard: ReadShard
    ) -> Iterator[tuple[Task, Prepared]]:
        """In order. A sample's arrays are valid until the next is asked for."""
        try:
            for (tasks, slot), parcel in self.map(self._jobs(items, is_shard, read_shard), len(self._slots)):
                results = self._slots[slot].unpack(parcel)
                size = len(parcel.pickled) + sum(end - start for start, end in parcel.spans)
                if any(result.sample for result in results):
                    self._largest = max(self._largest, size // len(results))
                yield from zip(tasks, results, strict=True)
        except WorkerDied as death:
            names = ", ".join(item.name for item in death.args[0][1][:4])
            raise RunError(
                f"A decode worker died, perhaps for lack of memory, on or after one of: {names}. "
                "Run again, with fewer --num-workers if it recurs."
            ) from None

    def _jobs(
        self, items: Iterable[Item], is_shard: Callable[[Item], bool], read_shard: ReadShard
    ) -> Iterator[tuple[tuple[list[Task], int], tuple[int, list[Item], Parcel | None]]]:
        slots = cycle(range(len(self._slots)))
        slot = next(slots)
        for are_shards, group in groupby(items, is_shard):
            for first in group:
                more = True
                while more:
                    if are_shards:
                        tasks, parcel, more = read_shard(first, self._chunk_size(), slot)
                    else:
                        chunk = [first, *islice(group, self._chunk_size() - 1)]  # noqa: B031
                        tasks, parcel, more = list(map(Task, chunk)), None, False
                    if tasks:
                        yield (tasks, slot), (slot, [task.item for task in tasks], parcel)
                        slot = next(slots)

    def _chunk_size(self) -> int:
        if not self._largest:
            return 4
        most = _MOST_CAPTIONS if self._largest < 1 << 15 else _MOST_IMAGES
        return max(1, min(most, _CHUNK_BYTES // self._largest))

    def _prepare_chunk(self, job: tuple[int, list[Item], Parcel | None]) -> Parcel:
        """Runs in a worker."""
        slot, items, parcel = self._slots[job[0]], job[1], job[2]
        inputs = [array.tobytes() for array in slot.unpack(parcel)] if parcel else [None] * len(items)
        return slot.pack([prepare_one(self._prepare, *pair) for pair in zip(items, inputs, strict=True)])
