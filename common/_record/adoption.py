"""Caches that an original script made have no record. They are adopted if a sample computes the same."""

import heapq
import os
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch

from .._messages import log
from .._run.encoder import Encoder
from .._run.feed import batches, prepare_one
from ..errors import UsageError, cause_of
from ..items import Item, Sample, Tensors
from ..layouts import Files, _Task
from ..recipe import Recipe
from .audit import entry_from_disk
from .journal import Entry

SAMPLE_SIZE = 8
_EQUAL_CODES = 0.9  # TF32 and fp16 each change about one code in a hundred; another model changes all


class Form(NamedTuple):
    """What the sample's files looked like. The others must look the same."""

    dtypes: dict[str, str]
    shapes: list[dict[str, list[int]]]
    dates_tell: bool  # most inputs are older than their outputs, so a newer one has been replaced

    def fits(self, stored: Tensors) -> bool:
        dtypes, shapes = _dtypes(stored), _shapes(stored)
        finite = all(bool(tensor.isfinite().all()) for tensor in stored.values())
        return finite and dtypes == self.dtypes and (len(self.shapes) > 1 or shapes in self.shapes)


def compare_sample(recipe: Recipe, existing: Iterable[Item], encoder: Encoder) -> Form:
    layout = recipe.layout
    candidates = _spread(existing, 8 * SAMPLE_SIZE)
    older = [item for item in candidates if not _is_newer(item, layout)]
    form = Form({}, [], dates_tell=2 * len(older) > len(candidates))
    if not form.dates_tell or not candidates[0].path:
        log.warning(
            "Beyond the sample, nothing shows whether an input has changed since its output was made."
        )
    problems: list[str] = []
    chosen = list(
        islice(_comparable(recipe, older if form.dates_tell else candidates, problems), SAMPLE_SIZE)
    )
    samples = ((_Task(item, place=stored), sample, row) for row, (item, sample, stored) in enumerate(chosen))
    for batch in batches(samples, encoder.size, pin=False):
        for (task,), feature in (row for flight in encoder.start(batch) for row in encoder.finish(flight)):
            if isinstance(feature, str):
                raise refusal(layout, f"{task.item.name} gives NaN or Inf now")
            ours = layout._load(layout._contents(task.item, feature))
            if difference := _difference(task.place, ours, recipe.tolerance):
                raise refusal(
                    layout, f"{layout._paths(task.item.key)[0]} is not what this run computes: {difference}"
                )
            form.dtypes.update(_dtypes(ours))
            if _shapes(ours) not in form.shapes:
                form.shapes.append(_shapes(ours))
    if not chosen:
        raise refusal(layout, f"none of them could be compared ({problems[0]})")
    return form


def refusal(layout: Files, reason: str) -> UsageError:
    return UsageError(
        f"{layout.root} holds outputs with no record, and {reason}.\n"
        "Use the model and flags that made them, or another output folder, or pass --overwrite to "
        "redo everything."
    )


def adopt(recipe: Recipe, form: Form, before: int, item: Item) -> Entry | None:
    """An entry for the item's output, if that is old enough to be the original's and loads whole."""
    paths = recipe.layout._paths(item.key)
    try:
        if item in recipe.extras or any(os.stat(path).st_mtime_ns >= before for path in paths):
            return None
        if form.dates_tell and _is_newer(item, recipe.layout):
            return None
        entry = entry_from_disk(item, paths)
    except OSError:
        return None
    usable = next(_comparable(recipe, [item], []), None)
    return entry if usable and form.fits(usable[2]) else None


def _is_newer(item: Item, layout: Files) -> bool:
    try:
        return os.stat(item.path).st_mtime_ns > os.stat(layout._paths(item.key)[0]).st_mtime_ns
    except OSError:
        return False


def _comparable(
    recipe: Recipe, items: Iterable[Item], problems: list[str]
) -> Iterator[tuple[Item, Sample, Tensors]]:
    for item in items:
        try:
            _, stored = next(recipe.layout._read(item))
            if not all(tensor.isfinite().all() for tensor in stored.values()):
                raise ValueError("it holds NaN or Inf")
        except Exception as error:  # a half-written file can raise anything
            problems.append(f"{recipe.layout._paths(item.key)[0]}: {cause_of(error)}")
            continue
        prepared = prepare_one(recipe.prepare, item, None)
        if prepared.sample is None or prepared.sample.unlike_original:
            problems.append(
                f"{item.name}: {prepared.cause or 'the original saw other pixels; see --raw-pixels'}"
            )
        else:
            yield item, prepared.sample, stored


def _spread(items: Iterable[Item], count: int) -> list[Item]:
    """A sample from the whole list, in one pass."""
    draw = random.Random(0).random
    return heapq.nsmallest(count, items, key=lambda _: draw())


def _difference(theirs: Tensors, ours: Tensors, tolerance: float) -> str:
    if _dtypes(theirs) != _dtypes(ours):
        return f"it holds {_dtypes(theirs)}, not {_dtypes(ours)}"
    if _shapes(theirs) != _shapes(ours):
        return f"its shapes are {_shapes(theirs)}, not {_shapes(ours)}"
    for name, tensor in ours.items():
        if tensor.is_floating_point():
            error = torch.dist(theirs[name].double(), tensor.double()) / tensor.double().norm().clamp(
                min=1e-12
            )
            if error > tolerance:
                return f"its values differ by {error:.0%}"
        elif (equal := (theirs[name] == tensor).double().mean()) < _EQUAL_CODES:
            return f"only {equal:.0%} of its integers are equal"
    return ""


def _dtypes(tensors: Tensors) -> dict[str, str]:
    return {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}


def _shapes(tensors: Tensors) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}
