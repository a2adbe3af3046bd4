"""Compare a fast path with the stock forward pass, and fall back if it is wrong."""

import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import RunError, cause_of, is_out_of_memory, stop_if_crashed
from ..messages import late_faults, log
from . import compile_ahead

_16_BIT = (torch.float16, torch.bfloat16)
# These operations do not round. Converting their input would copy gigabytes of weights.
_EXACT_OPERATIONS = ("embedding", "cuda", "is_floating_point", "__get__")
# Each of these pairs holds one limit for a whole item, and one for its worst position.
_TIMES_TOLERANCE = (1, 5)
_TIMES_STOCK_ERROR = (5, 10)  # Two correct passes round differently, and one item can be unlucky.
_MAX_ERROR = (0.5, float("inf"))  # This holds however badly the stock pass rounds: zeros have an error of 1.
_COMPARE_EVERY = 300  # calls
_MOST_PIECES = 100  # One clip takes at most this many calls.
_ALLOWED_FAILURES = 2  # in a row, since one correct item in a few hundred rounds badly enough to fail
_Result = TypeVar("_Result")
Items = slice | list[int]


class InFloat32(TorchFunctionMode):
    """Runs a 16-bit model in float32. Each weight is converted as it is used, so the model still fits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _EXACT_OPERATIONS:
            return func(*args, **kwargs)
        func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
        return func(*map(_to_float32, args), **{name: _to_float32(value) for name, value in kwargs.items()})


def _to_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _16_BIT else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _16_BIT else value


class WrongResult(Exception):
    """A fast path failed its comparison. The message continues the words "the fast path"."""


class SelfCheck:
    """Runs a fast path until it fails or gives a wrong result. Then it warns, and stays on the fallback.

    `name`, `path` and `instead` are for the warning, and `flag` is the flag that turns this path off.
    With `takes_pieces`, consecutive calls may be pieces of one clip.
    """

    def __init__(
        self,
        name: str,
        *,
        triton: bool = False,
        path: str = "the fast path",
        instead: str = "plain PyTorch",
        flag: str = "--no-fast",
        tolerance: float = 2e-4,
        takes_pieces: bool = False,
    ) -> None:
        self._path, self._instead, self._flag, self._tolerance = f"{name}: {path}", instead, flag, tolerance
        self._needs_compiling = triton
        self._confirm_every = _MOST_PIECES if takes_pieces else 1
        self.failed = False
        self._passed: set[Hashable] = set()
        self._calls = self._failures = self._item = 0
        self._random = random.Random(0)

    def run(
        self,
        fast: Callable[[], _Result],
        stock: Callable[[Items], _Result],
        items: int,
        mode: Hashable,
        device: torch.device,
        *,
        fallback: Callable[[], _Result] | None = None,
        compared: Callable[[Any], Sequence[Tensor]] = lambda result: [result],
    ) -> _Result:
        """Return the result for a batch of `items`. `stock` computes it for some of them.

        `fallback` replaces a failed fast path; the default is `stock`. `compared` gives a result's tensors,
        each shaped (items, positions..., channels).
        """

        def compare(result: _Result, chosen: list[int]) -> bool:
            ours = [tensor[chosen] for tensor in compared(result)]
            return self.compare(ours, lambda some: compared(stock(some)), chosen)

        fallback = fallback or (lambda: stock(slice(None)))
        return self.run_comparing(fast, compare, fallback, items, mode, device, compared)

    def run_comparing(
        self,
        fast: Callable[[], _Result],
        compare: Callable[[_Result, list[int]], bool],
        fallback: Callable[[], _Result],
        items: int,
        mode: Hashable,
        device: torch.device,
        compared: Callable[[Any], Sequence[Tensor]],
        *,
        fallback_fits: bool = True,
    ) -> _Result:
        """Like `run`, with your own `compare`. It raises WrongResult, or returns False if it cannot tell.

        `compare` gets three items of the first call in each `mode`, and one item every few hundred calls.
        No other call waits for the device. If the fallback may not fit in memory, pass `fallback_fits=False`.
        It is then used only once the fast path has failed for good.
        """
        if self.failed:
            return fallback()
        mode = mode, torch.empty(0, dtype=torch.half).dtype  # A pass under `InFloat32` is a mode of its own.
        chosen, problem = self._items_to_compare(items, is_new=mode not in self._passed), ""
        try:
            if self._needs_compiling:
                self._needs_compiling = False
                compile_ahead(fast)
            result = fast()
            if not chosen or device.type == "meta":
                return result
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # Otherwise a crash would seem to come from the stock pass.
            if compare(result, chosen):
                self._passed.add(mode)
                self._failures = 0
                return result
        except WrongResult as error:
            if mode in self._passed and self._may_be_rounding(compared(result), compared(fast())):
                log.warning(
                    "%s %s, for one item. That may be rounding, so more are compared.", self._path, error
                )
            else:
                if mode in self._passed:
                    late_faults.append(f"{self._path} {error}. Run again with --overwrite and {self._flag}.")
                self._give_up(str(error))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            stop_if_crashed(device, f"{self._path} crashed the GPU", self._flag)
            problem = f"could not run ({cause_of(error)})"
        if not problem:
            return fallback() if fallback_fits or self.failed else result
        result = fallback()  # If this raises too, the input is at fault and the fast path stays.
        self._give_up(problem)
        return result

    def _give_up(self, problem: str) -> None:
        self.failed = True
        log.warning("%s %s. Using %s from here on.", self._path, problem, self._instead)

    def _items_to_compare(self, items: int, *, is_new: bool) -> list[int]:
        """Choose this call's items. After a failure, the same position is compared in a batch soon after."""
        self._calls += 1
        if not self._failures:
            self._item = self._random.randrange(items)
        if is_new:
            return sorted({0, self._item % items, items - 1})  # The last item has the largest offsets.
        every = self._confirm_every if self._failures else _COMPARE_EVERY
        return [] if self._calls % every else [self._item % items]

    def _may_be_rounding(self, result: Sequence[Tensor], again: Sequence[Tensor]) -> bool:
        """Whether rounding can explain a failure of a path that has passed. A race gives another result."""
        self._failures += 1
        pairs = zip(result, again, strict=True)
        repeats = all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in pairs)
        return repeats and self._failures <= _ALLOWED_FAILURES

    def compare(
        self, result: Sequence[Tensor], stock: Callable[[list[int]], Sequence[Tensor]], chosen: list[int]
    ) -> bool:
        """A result is right if it is close to the stock one, or about as close to float32 as that is."""
        expected, device = stock(chosen), result[0].device
        if not all(tensor.isfinite().all() for tensor in expected):
            return False  # The model overflows in this type.
        # On CUDA even float32 may mean TF32, which has float16's mantissa.
        tolerance = max(self._tolerance, 1e-2 if device.type == "cuda" else 0)
        is_close = errors(result, expected) <= tolerance * torch.tensor(_TIMES_TOLERANCE)
        if is_close.all():
            return True
        ours = stocks = torch.zeros(2)
        for row, item in enumerate(chosen):
            try:
                with InFloat32(), torch.autocast(device.type, enabled=False):
                    exact = stock([item])
            except (RuntimeError, MemoryError) as error:
                if len(chosen) > 1 or not is_out_of_memory(error):
                    raise
                raise RunError("to check it, one item in float32 is needed, which does not fit") from error
            ours = ours.maximum(errors([tensor[row, None] for tensor in result], exact))
            stocks = stocks.maximum(errors([tensor[row, None] for tensor in expected], exact))
        allowed = (stocks * torch.tensor(_TIMES_STOCK_ERROR)).minimum(torch.tensor(_MAX_ERROR))
        if not (is_close | (ours <= allowed)).all():  # NaN fails too.
            raise WrongResult(
                f"differs from float32 by {ours[0]:.1e} ({ours[1]:.1e} at the worst position), "
                f"and the stock one by {stocks[0]:.1e} ({stocks[1]:.1e})"
            )
        return True


def errors(results: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """Measure the largest relative L2 error of an item, and that of a position."""
    if [tensor.shape for tensor in results] != [tensor.shape for tensor in expected]:
        return torch.full((2,), float("inf"))
    found = []
    for ours, theirs in zip(results, expected, strict=True):
        gaps, sizes = (
            each.norm(dim=-1).reshape(len(each), -1) for each in (ours.float() - theirs, theirs.float())
        )
        # A position that is nearly zero is measured against a typical one.
        typical = sizes.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
        of_items = gaps.square().mean(1, keepdim=True).sqrt() / typical
        found.append(torch.stack([of_items.max(), (gaps / sizes.maximum(typical)).max()]))
    return torch.stack(found).amax(0).cpu()
