"""The second stage: decode workers make a sample of each task, in the slot that the task came in."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from ..errors import RunError
from ..items import Sample, Task
from ..recipe import Recipe
from ..workers import Blob, Parcel, Slot, WorkerDied, Workers
from .read import Chunk

_CHUNK_BYTES = 8 << 20  # of samples in one call to a worker
_MOST_IMAGES, _MOST_CAPTIONS = 32, 128  # in one call
_BYTES_AHEAD = 2 << 30


def default_workers(wanted: int, sample_bytes: int) -> int:
    """Each worker holds a chunk, so large clips get fewer of them."""
    return min(wanted, max(2, _BYTES_AHEAD // max(sample_bytes, _CHUNK_BYTES)))


def make_slots(workers: int, sample_bytes: int, input_bytes: int) -> list[Slot]:
    """One for each chunk that may be under way, with room for its samples and its inputs."""
    size = max(sample_bytes, _CHUNK_BYTES)
    count = max(2, workers + 1, min(3 * workers, _BYTES_AHEAD // size))  # The rank reads one meanwhile.
    return [Slot(size + input_bytes) for _ in range(count)]


class Decoders(Workers):
    """The workers that run a recipe's `prepare`. A sample whose features are reused loses its arrays."""

    def __init__(self, recipe: Recipe, count: int, slots: list[Slot]) -> None:
        super().__init__(self._prepare_chunk, count, "decode worker")
        self._prepare, self._reusable, self._slots = recipe.prepare, recipe.layout.reusable, slots
        self._largest = recipe.sample_bytes  # of the samples so far

    def chunk_size(self) -> int:
        """How many samples suit one call."""
        if not self._largest:
            return 4
        most = _MOST_CAPTIONS if self._largest < 1 << 15 else _MOST_IMAGES
        return max(1, min(most, _CHUNK_BYTES // self._largest))

    def samples(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Task, Sample | str]]:
        """In order. A sample's arrays are valid until the next is asked for."""
        try:
            for chunk, parcel in self.map(chunks, len(self._slots), attrgetter("reader", "is_continued")):
                results = self._slots[chunk.slot].unpack(parcel)
                if first := next((sample for _, sample in results if not isinstance(sample, str)), None):
                    self._largest = max(self._largest, sum(array.nbytes for array in first.arrays.values()))
                yield from results
        except WorkerDied as death:
            if death.workers is not self:
                raise
            slot, parcel, *_ = death.argument
            names = ", ".join(task.item.name for task in self._slots[slot].unpack(parcel)[:4])
            raise RunError(f"{death} It stopped at or after one of: {names}.") from None

    def _prepare_chunk(self, chunk: Chunk) -> Parcel:
        """Runs in a worker."""
        slot, results = self._slots[chunk.slot], []
        for task in slot.unpack(chunk.parcel):
            sample = task.prepared(self._prepare)
            if not isinstance(sample, str) and (found := self._reusable(task)):
                task.reused, sample.arrays = {suffix: Blob(data) for suffix, data in found.items()}, {}
                task.held_bytes += sum(map(len, found.values()))
            results.append((task, sample))
            task.data = None
        return slot.pack(results)
