"""The fourth stage: encode a batch, copy it out without waiting, and let no NaN or Inf through."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..devices import Compute
from ..errors import RunError, WrongOutputs, is_out_of_memory
from ..items import Task, Tensors
from ..messages import late_faults, log
from ..recipe import Encode, Recipe
from .batch import Batch, BatchSize

_NOT_FINITE = "its feature holds NaN or Inf, even when computed in float32"
_NO_ROOM = "its feature holds NaN or Inf, and float32 does not fit on the device; try --dtype bf16"
_LARGE_GPU_BYTES = 24 << 30  # free memory from which a recipe's full batch is used


class Feature(NamedTuple):
    """One sample's tensors as arrays of bytes, which cross to a writer without being pickled."""

    forms: list[tuple[str, torch.dtype, tuple[int, ...]]]
    arrays: tuple[np.ndarray, ...]

    @classmethod
    def each_of(cls, batch: Tensors) -> list[Feature]:
        forms = [(name, tensor.dtype, tuple(tensor.shape[1:])) for name, tensor in batch.items()]
        tables = [
            tensor.flatten().view(torch.uint8).numpy().reshape(len(tensor), -1) for tensor in batch.values()
        ]
        return [cls(forms, arrays) for arrays in zip(*tables, strict=True)]

    @property
    def size(self) -> int:
        return sum(map(len, self.arrays))

    def tensors(self) -> Tensors:
        return {
            name: torch.from_numpy(array).view(dtype).view(shape)
            if len(array)
            else torch.empty(shape, dtype=dtype)
            for (name, dtype, shape), array in zip(self.forms, self.arrays, strict=True)
        }


Result = tuple[Task, Feature | str]  # a task with its feature, or with the cause of its failure


class _DoesNotFit(RunError):
    """The device has no room even for a batch of one."""


class InFlight(NamedTuple):
    """A batch's results in host memory, valid once `copied` has happened."""

    batch: Batch
    features: Tensors
    finite: torch.Tensor
    copied: torch.cuda.Event | None
    dtype: torch.dtype
    seconds: Callable[[], float]  # that the device took for it


class Encoder:
    """Runs a recipe's model, with smaller batches if memory runs out and in float32 if a type overflows."""

    def __init__(self, recipe: Recipe, compute: Compute, batch_size: int | None) -> None:
        self._load, self._compute = recipe.load, compute
        self._models: dict[torch.dtype, Encode | None] = {}
        if not self._model(compute.dtype):
            narrower = ", or --dtype bf16" if compute.dtype == torch.float32 else ""
            raise RunError(
                f"The model does not fit on {compute.device}. Free it, or use a larger device{narrower}."
            )
        self._fixed = 0  # batches that overflowed, and were finite in float32
        self._warned = False
        self.device_seconds = 0.0
        self._copies = torch.cuda.Stream(compute.device) if compute.device.type == "cuda" else None
        most_values = float("inf") if batch_size else recipe.batch_values * _capacity(compute)
        self.size = BatchSize(batch_size, most_values)
        self._retry_size = BatchSize(batch_size, self.size.most_values / 2)

    def start(self, batch: Batch, *, retry: bool = False) -> list[InFlight]:
        """Queue a batch on the device, in pieces if it does not fit."""
        dtype, size = (torch.float32, self._retry_size) if retry else (self._compute.dtype, self.size)
        values = next(iter(batch.tensors.values()))[0].numel()
        started, first = [], 0
        while first < len(batch.tasks):
            piece = batch.rows(slice(first, first + size.of(values)))
            if flight := self._try(piece, dtype):
                started.append(flight)
                first += len(piece.tasks)
            else:
                self._halve(size, piece, values)
        return started

    def finish(self, flights: list[InFlight]) -> list[Result]:
        """Wait for the results."""
        rows: list[Result] = []
        for flight in flights:
            if flight.copied:
                flight.copied.synchronize()
            self.device_seconds += flight.seconds()
            overflowed = []
            features = zip(Feature.each_of(flight.features), flight.finite.tolist(), strict=True)
            for row, (feature, is_finite) in enumerate(features):
                if is_finite or flight.dtype == torch.float32:
                    rows += [
                        (task, feature if is_finite else _NOT_FINITE) for task in flight.batch.tasks[row]
                    ]
                else:
                    overflowed.append(row)
            if overflowed:
                rows += self._redo_in_float32(flight.batch.rows(overflowed))
        return rows

    def in_float32(self, batch: Batch) -> list[Result]:
        """The results of a second copy of the model, which stays loaded."""
        if self._model(torch.float32):
            with suppress(_DoesNotFit):
                return self.finish(self.start(batch, retry=True))
        return [(task, _NO_ROOM) for tasks in batch.tasks for task in tasks]

    def unload_float32(self) -> None:
        if self._compute.dtype != torch.float32:
            del self._models[torch.float32]
            gc.collect()

    def _redo_in_float32(self, batch: Batch) -> list[Result]:
        if not self._warned:
            log.warning("A batch gave NaN or Inf. Redoing it in float32, and staying there if that recurs.")
            self._warned = True
        rows = self.in_float32(batch)
        self._fixed += any(not isinstance(outcome, str) for _, outcome in rows)
        if self._fixed > 1 and self._compute.dtype != torch.float32:
            del self._models[self._compute.dtype]
            self._compute = replace(self._compute, dtype=torch.float32)
            self.size.most_values /= 2
        return rows

    def _model(self, dtype: torch.dtype) -> Encode | None:
        """None if it does not fit."""
        if dtype not in self._models:
            try:
                with torch.no_grad():
                    self._models[dtype] = self._load(replace(self._compute, dtype=dtype))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._models[dtype] = None
        return self._models[dtype]

    def _try(self, batch: Batch, dtype: torch.dtype) -> InFlight | None:
        encode = self._models[dtype]
        assert encode
        started, gpu_started = time.perf_counter(), _gpu_time() if self._copies is not None else None
        try:
            with torch.no_grad():
                features = {name: tensor.contiguous() for name, tensor in encode(batch.tensors).items()}
                finite = torch.ones(len(batch.tasks), dtype=torch.bool, device=self._compute.device)
                for tensor in features.values():
                    if tensor.is_floating_point() and tensor.numel():
                        rows = tensor.view(len(finite), -1)  # a NaN reaches both ends, and nothing is copied
                        finite &= (rows.amax(1).isfinite() & rows.amin(1).isfinite()).to(finite.device)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return None
            raise
        finally:
            if late_faults:  # also if the stock pass then did not fit
                raise WrongOutputs(
                    "A fast path was right at first, and is wrong now, so earlier outputs may be wrong too. "
                    + late_faults.pop()
                )
        if self._copies is None or gpu_started is None:
            features, finite = {name: tensor.cpu() for name, tensor in features.items()}, finite.cpu()
            seconds = time.perf_counter() - started
            return InFlight(batch, features, finite, None, dtype, lambda: seconds)
        gpu_ended = _gpu_time()
        # On a stream of their own, so that the next batch computes meanwhile.
        self._copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copies):
            features, finite = {name: _to_host(tensor) for name, tensor in features.items()}, _to_host(finite)
            copied = torch.cuda.Event(blocking=True)  # waiting sleeps, and leaves the core to the decoders
            copied.record()
        return InFlight(
            batch, features, finite, copied, dtype, lambda: gpu_started.elapsed_time(gpu_ended) / 1000
        )

    def _halve(self, size: BatchSize, batch: Batch, values: int) -> None:
        if len(batch.tasks) == 1:
            raise _DoesNotFit(
                f"One item alone ({batch.tasks[0][0].item.name}) does not fit on {self._compute.device}. "
                "Free that device, or use a smaller size or a narrower --dtype."
            )
        size.most_values = len(batch.tasks) // 2 * values
        log.warning(
            f"Out of memory with {len(batch.tasks)} items in a batch. Going on with {size.of(values)}."
        )
        gc.unfreeze()  # a model that was replaced by its float32 copy may be among the frozen objects
        gc.collect()
        torch.cuda.empty_cache()


def _capacity(compute: Compute) -> float:
    """The part of a large GPU's batch that suits this device, with the model already on it."""
    if compute.device.type != "cuda":
        return 1 / 8 if compute.device.type == "mps" else 1 / 32
    free, _total = torch.cuda.mem_get_info(compute.device)
    return min(1.0, free / _LARGE_GPU_BYTES * 2 / compute.dtype.itemsize)


def _gpu_time() -> torch.cuda.Event:
    """An event that tells when the GPU reaches this point of its queue."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cuda:
        return tensor
    tensor.record_stream(torch.cuda.current_stream())  # or its memory is reused under the copy
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return host.copy_(tensor, non_blocking=True)
