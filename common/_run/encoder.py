"""The loop's device side: encode a batch, copy it out without waiting, and store nothing non-finite."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import devices
from .._messages import log
from ..devices import Compute
from ..errors import RunError
from ..items import Tensors
from ..layouts import _Task
from ..recipe import Encode
from .feed import Batch, BatchSize


class InFlight(NamedTuple):
    """A batch's results in host memory, valid once `copied` has happened."""

    batch: Batch
    features: Tensors
    finite: torch.Tensor
    copied: torch.cuda.Event | None
    dtype: torch.dtype


class Encoder:
    def __init__(
        self, load: Callable[[Compute], Encode], compute: Compute, batch_size: int | None, batch_values: int
    ) -> None:
        self._load = load
        self._compute = compute
        self._models: dict[torch.dtype, Encode] = {}
        self._model(compute.dtype)
        self._overflows = 0
        self._copies = torch.cuda.Stream(compute.device) if compute.device.type == "cuda" else None
        most_values = float("inf") if batch_size else batch_values * devices._capacity(compute)
        self.size = BatchSize(batch_size, most_values)

    def start(self, batch: Batch, dtype: torch.dtype | None = None) -> list[InFlight]:
        """Queue a batch on the device, in pieces if it does not fit."""
        dtype = dtype or self._compute.dtype
        values = next(iter(batch.tensors.values()))[0].numel()
        started, first = [], 0
        while first < len(batch.tasks):
            piece = batch.rows(slice(first, first + self.size.of(values)))
            if flight := self._try(piece, dtype):
                started.append(flight)
                first += len(piece.tasks)
            else:
                self._halve(piece, values)
        return started

    def finish(self, flight: InFlight) -> Iterator[tuple[list[_Task], Tensors | None]]:
        """Each row's tasks with their feature, or with None if even float32 gives NaN or Inf."""
        if flight.copied:
            flight.copied.synchronize()
        overflowed = []
        for row, is_finite in enumerate(flight.finite.tolist()):
            if is_finite:
                yield flight.batch.tasks[row], {name: tensor[row] for name, tensor in flight.features.items()}
            elif flight.dtype == torch.float32:
                yield flight.batch.tasks[row], None
            else:
                overflowed.append(row)
        if overflowed:
            self._note_overflow(flight.dtype)
            for retry in self.start(flight.batch.rows(overflowed), torch.float32):
                yield from self.finish(retry)

    def _model(self, dtype: torch.dtype) -> Encode:
        if dtype not in self._models:
            try:
                with torch.no_grad():
                    self._models[dtype] = self._load(replace(self._compute, dtype=dtype))
            except (RuntimeError, MemoryError) as error:
                if not devices._is_out_of_memory(error):
                    raise
                raise RunError(
                    f"The model does not fit on {self._compute.device} in {_name(dtype)}. "
                    "Free that device, use a larger one, or try --dtype bf16."
                ) from None
        return self._models[dtype]

    def _try(self, batch: Batch, dtype: torch.dtype) -> InFlight | None:
        encode = self._model(dtype)
        try:
            with torch.no_grad():
                features = {name: tensor.contiguous() for name, tensor in encode(batch.tensors).items()}
                finite = torch.ones(len(batch.tasks), dtype=torch.bool, device=self._compute.device)
                for tensor in filter(torch.is_floating_point, features.values()):
                    finite &= tensor.isfinite().reshape(len(finite), -1).all(1).to(finite.device)
        except (RuntimeError, MemoryError) as error:
            if devices._is_out_of_memory(error):
                return None
            raise
        if self._copies is None:
            return InFlight(
                batch, {name: tensor.cpu() for name, tensor in features.items()}, finite.cpu(), None, dtype
            )
        # On a stream of their own, so that the next batch computes meanwhile.
        self._copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copies):
            features = {name: self._to_host(tensor) for name, tensor in features.items()}
            return InFlight(batch, features, self._to_host(finite), self._copies.record_event(), dtype)

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cuda:
            return tensor
        tensor.record_stream(torch.cuda.current_stream())  # or its memory is reused under the copy
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    def _halve(self, batch: Batch, values: int) -> None:
        if len(batch.tasks) == 1:
            raise RunError(
                f"One item alone ({batch.tasks[0][0].item.name}) does not fit on {self._compute.device}. "
                "Free that device, or use a smaller size or a narrower --dtype."
            )
        self.size.most_values = len(batch.tasks) // 2 * values
        log.warning(
            f"Out of memory with {len(batch.tasks)} items in a batch. Going on with {self.size.of(values)}."
        )
        gc.collect()
        torch.cuda.empty_cache()

    def _note_overflow(self, dtype: torch.dtype) -> None:
        self._overflows += 1
        if self._overflows == 1:
            log.warning(
                f"A batch gave NaN or Inf in {_name(dtype)}. Redoing it in float32, and staying there "
                "if that recurs."
            )
        elif self._compute.dtype != torch.float32:
            self._compute = replace(self._compute, dtype=torch.float32)
            del self._models[dtype]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
