"""Decide which samples a worker reads in an epoch, and which of them share a batch."""

from __future__ import annotations

import random
import warnings
from array import array
from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from tarfile import BLOCKSIZE

import numpy as np

from ._shard_index import Shard
from ._shard_samples import Sample, ShardFile, samples_between, samples_from

Batch = list[Sample]


def run_of(shards: Iterable[Shard], start: int, stop: int) -> Iterator[Sample]:
    """Samples `start` up to `stop`, counted through all the shards in order."""
    for shard in shards:
        if max(start, 0) < min(stop, shard.samples):
            yield from samples_between(shard, start, stop)
        start, stop = start - shard.samples, stop - shard.samples


class Survey:
    """Every sample's position and shape, in eight bytes, so that all batches can be planned in advance."""

    def __init__(self, shards: Sequence[Shard], batch_size: int) -> None:
        self._batch_size = batch_size
        self._blocks: dict[Shard, array[int]] = {shard: array("I") for shard in shards}
        self._shapes: dict[Shard, array[int]] = {shard: array("I") for shard in shards}
        numbers: dict[Hashable, int] = {}
        for shard in shards:
            for sample in samples_between(shard, 0, shard.samples):
                self._blocks[shard].append(sample.offset // BLOCKSIZE)
                self._shapes[shard].append(numbers.setdefault(sample.shape, len(numbers)))
        self._counts = sum(np.bincount(self._shapes[shard], minlength=len(numbers)) for shard in shards)
        self.batches = int(np.ceil(self._counts / batch_size).sum())

    def samples_of(self, shards: Sequence[Shard], turn: int, batches: range) -> Iterator[Sample]:
        """The samples of these batches. The sequence of samples starts at `turn`, and wraps around."""
        ends = np.cumsum([shard.samples for shard in shards])
        places = (self._places(shards, turn, batches) + turn) % ends[-1]
        for number, group in groupby(places, key=lambda place: ends.searchsorted(place, "right")):
            shard = shards[number]
            with ShardFile(shard) as file:
                for place in group:
                    offset = self._blocks[shard][place - ends[number] + shard.samples] * BLOCKSIZE
                    yield next(samples_from(file, offset))

    def _places(self, shards: Sequence[Shard], turn: int, batches: range) -> np.ndarray:
        """The positions of these batches' samples in the sequence.

        A batch is the next `batch_size` samples of one shape. Batches are numbered by their first samples,
        so that consecutive batches are close together on the disk. Numbers past the last batch wrap around.
        """
        size = self._batch_size
        shapes = np.roll(np.concatenate([self._shapes[shard] for shard in shards]), -turn)
        by_shape = np.split(np.argsort(shapes, kind="stable"), np.cumsum(self._counts)[:-1])
        firsts = np.sort(np.concatenate([places[::size] for places in by_shape]))
        wanted = firsts.take(np.arange(batches.start, batches.stop), mode="wrap")
        chosen = [places[np.isin(places[::size], wanted).repeat(size)[: len(places)]] for places in by_shape]
        return np.sort(np.concatenate(chosen))


def shuffled(samples: Iterable[Sample], buffer_size: int, rng: random.Random) -> Iterator[Sample]:
    buffer: list[Sample] = []
    for sample in samples:
        buffer.append(sample)
        if len(buffer) >= buffer_size:
            yield buffer.pop(rng.randrange(len(buffer)))
    rng.shuffle(buffer)
    yield from buffer


class ClassMixing:
    """Warns if shuffled neighbours have the same label far more often than two samples taken at random."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._counts: Counter[int] = Counter()
        self._last: int | None = None
        self._seen = self._equal_neighbours = self._equal_pairs = 0

    def watch(self, labels: list[int]) -> None:
        for label in labels:
            self._equal_neighbours += label == self._last
            self._equal_pairs += self._counts[label]
            self._counts[label] += 1
            self._last, self._seen = label, self._seen + 1
        excess = self._equal_neighbours / self._seen - 2 * self._equal_pairs / self._seen**2
        if self._root and excess > 0.1 + 3 / self._seen**0.5:  # the second term is room for chance
            warnings.warn(
                f"The samples of {self._root} are sorted by class, and the shuffle buffer is too small to "
                "mix them. Use ShardDataset, or raise shuffle_buffer.",
                stacklevel=1,
            )
            self._root = ""  # once is enough


def full_batches(samples: Iterable[Sample], size: int) -> Generator[Batch, None, tuple[int, list[Batch]]]:
    """Yields full batches of one shape each. Returns their number, and the short batches, largest first."""
    waiting: dict[Hashable, Batch] = defaultdict(list)
    count = 0
    for sample in samples:
        waiting[sample.shape].append(sample)
        if len(waiting[sample.shape]) == size:
            yield waiting.pop(sample.shape)
            count += 1
    return count, sorted(waiting.values(), key=len, reverse=True)
