"""The third stage: samples of equal shape are stacked into batches, in a thread ahead of the device."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..items import Sample, Task, Tensors

_BATCHES_AHEAD = 2
_MOST_IN_BATCH = 2048
_MOST_FILLING_BYTES = 2 << 30
# A part-filled batch waits for this many later samples. That bounds the memory of those that wait for it.
_PATIENCE = 4096
_BYTES_PER_SAMPLE = 1 << 18  # a sample that holds more counts for several
_MOST_OPEN_SHARDS = 128  # A shard's file stays open while one of its samples waits.


class Batch(NamedTuple):
    """Stacked samples of one shape."""

    tasks: list[list[Task]]  # for each row, all that wait for its feature
    tensors: Tensors

    def rows(self, rows: slice | list[int]) -> Batch:
        tasks = self.tasks[rows] if isinstance(rows, slice) else [self.tasks[row] for row in rows]
        return Batch(tasks, {name: tensor[rows] for name, tensor in self.tensors.items()})


@dataclass
class BatchSize:
    """Shared with the encoder, which lowers `most_values` when memory runs out."""

    fixed: int | None
    most_values: float

    def of(self, values_per_sample: int) -> int:
        fitting = self.most_values / max(values_per_sample, 1)
        return max(1, int(min(fitting, self.fixed or _MOST_IN_BATCH)))


class _Filling:
    """A batch that has room for more samples like `first`."""

    def __init__(self, first: Sample, size: BatchSize, opened: int, pin: bool) -> None:
        self.opened = opened  # the count of samples when it began
        self.tasks: dict[int, list[Task]] = {}  # by content
        self._rows = size.of(next(iter(first.arrays.values())).size)
        self._tensors = {
            name: torch.empty((self._rows, *array.shape), dtype=_torch_type(array), pin_memory=pin)
            for name, array in first.arrays.items()
        }
        self._arrays = {name: tensor.numpy() for name, tensor in self._tensors.items()}
        self.bytes = sum(array.nbytes for array in self._arrays.values())

    @property
    def is_full(self) -> bool:
        return len(self.tasks) == self._rows

    def add(self, task: Task, sample: Sample) -> None:
        if task.content_hash not in self.tasks:
            for name, array in sample.arrays.items():
                self._arrays[name][len(self.tasks)] = array
        self.tasks.setdefault(task.content_hash, []).append(task)

    def batch(self) -> Batch:
        return Batch(list(self.tasks.values()), self._tensors).rows(slice(len(self.tasks)))


def _torch_type(array: np.ndarray) -> torch.dtype:
    return torch.from_numpy(np.empty(0, array.dtype)).dtype


def batches(samples: Iterable[tuple[Task, Sample]], size: BatchSize, pin: bool) -> Iterator[Batch]:
    """A full batch stays open until a new sample comes, so that repeats can join it.

    A sample without arrays joins no batch. It is counted, as it waits in a writer for the samples before it.
    """
    filling: dict[tuple, _Filling] = {}
    clock, last = 0, ()
    for task, sample in samples:
        clock += 1 + task.held_bytes // _BYTES_PER_SAMPLE
        if task.name and task.last_of:
            clock += _PATIENCE // _MOST_OPEN_SHARDS
        shapes: tuple = tuple(array.shape for array in sample.arrays.values())
        if (
            last in filling
            and filling[last].is_full
            and (shapes != last or task.content_hash not in filling[last].tasks)
        ):
            yield filling.pop(last).batch()
        if shapes and shapes not in filling:
            while filling and sum(each.bytes for each in filling.values()) > _MOST_FILLING_BYTES:
                yield filling.pop(next(iter(filling))).batch()
            filling[shapes] = _Filling(sample, size, clock, pin)
        if shapes:
            filling[shapes].add(task, sample)
        last, oldest = shapes, next(iter(filling), ())
        if oldest and clock - filling[oldest].opened >= _PATIENCE:
            yield filling.pop(oldest).batch()
    for each in filling.values():
        yield each.batch()


class Prefetcher(AbstractContextManager["Prefetcher"]):
    """Runs an iterator of batches in a thread, a few batches ahead of its reader."""

    def __init__(self, source: Iterator[Batch], on_start: Callable[[], None]) -> None:
        self._queue: queue.Queue[Batch | Exception | None] = queue.Queue(_BATCHES_AHEAD)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=(source, on_start), daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join(0.5)  # a thread that frees tensors while Python exits aborts the process

    def is_ready(self) -> bool:
        return not self._queue.empty()

    def next(self) -> Batch | None:
        while True:
            with suppress(queue.Empty):  # wake now and then, for a signal that another thread received
                if isinstance(batch := self._queue.get(timeout=0.2), Exception):
                    raise batch
                return batch

    def _fill(self, source: Iterator[Batch], on_start: Callable[[], None]) -> None:
        try:
            on_start()
            if all(map(self._put, source)):
                self._put(None)
        except Exception as error:
            self._put(error)

    def _put(self, batch: Batch | Exception | None) -> bool:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._queue.put(batch, timeout=0.2)
                return True
        return False
