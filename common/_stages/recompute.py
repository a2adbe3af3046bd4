"""Computing stored outputs again, to learn whether this run would write the same.

That is asked of outputs that have no record, such as an original script's, and after a script is edited.
"""

from __future__ import annotations

import heapq
import os
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from statistics import median_low

import numpy as np
import torch

from .._disk import files
from .._disk.identity import output_digest, output_stamp
from .._messages import log
from .._plan.audit import State, examine
from .._plan.cache import Cache
from .._stores.files import Sink, Written
from .._tasks import Task
from ..errors import cause_of
from ..items import Sample, Tensors
from .batch import batches
from .encode import Encoder
from .model import Model

_COMPARED = 8  # samples
_UNEQUAL_CODES = 0.1  # TF32 and fp16 each change about one code in a hundred; another model changes all
_FAR = 5  # one row or one sample may differ by this many tolerances
_SCRIPT_TOLERANCE = 0.02
_UNMEASURED_ROUNDING = 0.1  # where float32 does not fit on the device

_Errors = dict[str, dict[Task, float]]  # by the name of a tensor, then by sample


def adopt(cache: Cache, task: Task, sink: Sink) -> Written | None:
    """The existing output, if it is what the sink would write. One that loads and differs is set aside."""
    store, paths = cache.store, cache.store.paths(task.output)
    if cache.entries.get(task.output):  # then it is known to be out of date
        return None
    try:
        stamp, theirs = output_stamp(map(os.stat, paths)), store.read(task.output)
    except Exception:  # there is none, or it is half-written, which can raise anything
        return None
    if task.unlike_original or _difference(theirs, store.parse(sink.contents), cache.recipe.tolerance):
        store.set_aside(task.output)
        return None
    files.flush(paths)
    return Written(output_digest(paths), stamp, size=0)


def why_not_adopted(cache: Cache, encoder: Encoder) -> str:
    """Why the outputs that have no record cannot be kept, or "" if most of a few agree with this run."""
    store, draw = cache.store, random.Random(0).random
    log.info(f"{store.root} holds outputs with no record. Each is computed again, and kept if it agrees.")
    existing = store.with_outputs(cache.data.items.at(cache.data.listed))
    problems: list[str] = []

    def comparable() -> Iterator[tuple[Task, Sample]]:
        for item in heapq.nsmallest(8 * _COMPARED, existing, key=lambda _: draw()):
            try:
                if not all(tensor.isfinite().all() for tensor in store.read(item.key).values()):
                    raise ValueError("it holds NaN or Inf")
            except Exception as error:  # a half-written file can raise anything
                problems.append(f"{store.paths(item.key)[0]}: {cause_of(error)}")
                continue
            sample = (task := Task(item, item.key)).prepared(cache.recipe.prepare)
            if isinstance(sample, str) or sample.unlike_original:
                cause = (
                    sample if isinstance(sample, str) else "the original saw other pixels; see --raw-pixels"
                )
                problems.append(f"{item.name}: {cause}")
            else:
                yield task, sample

    if not (samples := list(islice(comparable(), _COMPARED))):
        return f"none of them could be compared ({problems[0]})"
    differences = []
    for task, ours in _computed(cache, encoder, samples).items():
        tolerance, theirs = cache.recipe.tolerance, store.read(task.output)
        if difference := ours if isinstance(ours, str) else _difference(theirs, ours, tolerance):
            differences.append(f"{store.paths(task.output)[0]} is not what this run computes: {difference}")
    return differences[0] if 2 * len(differences) > len(samples) else ""


def effect_of_edit(cache: Cache, model: Model) -> str | None:
    """How an edited script's features differ from a few finished ones: "" if not, None if none exist."""
    listed = cache.data.listed
    recorded = listed[cache.entries.counted(cache.data.items.key_hashes[listed])]
    others = np.setdiff1d(cache.entries.key_hashes, cache.data.items.key_hashes[cache.data.extras])
    unknown = np.count_nonzero(cache.entries.counted(others))  # outputs that may be finished
    stored: dict[Task, Tensors] = {}
    try:
        for item in cache.data.items.at(np.random.default_rng(0).permutation(recorded)):
            if (state := examine(cache, item).state) == State.DONE:
                stored.update(islice(cache.finished_samples(item), _COMPARED // 2))
            unknown -= state != State.NO_INPUT
            if len(stored) >= _COMPARED:
                break
    except Exception as error:  # a script may write any format
        return f"its outputs cannot be read back to compare them ({cause_of(error)})"
    if not stored:
        cause = (
            "its outputs cannot be compared, as their inputs are of another list or pattern, or are missing"
        )
        return cause if unknown else None
    log.info("The script or common/ has changed. A few finished items are computed again, to compare.")
    return _effect_on(stored, cache, model.encoder(cache.header.settings["dtype"]))


def _effect_on(stored: dict[Task, Tensors], cache: Cache, encoder: Encoder) -> str:
    samples = []
    for task in stored:
        if isinstance(sample := task.prepared(cache.recipe.prepare), str):
            return f"{task.item.name} now fails: {sample}"
        samples.append((task, sample))
    computed = _computed(cache, encoder, samples)
    for task, ours in computed.items():
        if cause := ours if isinstance(ours, str) else _other_form(stored[task], ours):
            return f"the output of {task.item.name} is not what the script now computes: {cause}"
    errors = _errors(stored, computed)
    differing = _differing(errors, rounding={})
    if differing and cache.header.settings["dtype"] != "fp32":
        # 16-bit results vary with the device and the batch. float32 shows by how much, for this model.
        exact = _computed(cache, encoder, samples, in_float32=True)
        encoder.unload_float32()
        measured = {name: max(each.values()) for name, each in _errors(computed, exact).items()}
        differing = _differing(errors, dict.fromkeys(errors, _UNMEASURED_ROUNDING) | measured)
    return f"the script now computes other values for {differing.item.name}" if differing else ""


def _differing(errors: _Errors, rounding: dict[str, float]) -> Task | None:
    """The worst sample, if most samples differ by more than rounding explains, or one by far more."""
    for name, each in errors.items():
        tolerance = _SCRIPT_TOLERANCE + 3 * rounding.get(name, 0)
        worst = max(each, key=each.__getitem__)
        if median_low(each.values()) > tolerance or each[worst] > _FAR * tolerance:
            return worst
    return None


def _errors(ones: Mapping[Task, Tensors | str], others: Mapping[Task, Tensors | str]) -> _Errors:
    """Relative errors. A share of unequal codes counts as the error that does similar harm."""
    errors: _Errors = defaultdict(dict)
    for task, one in ones.items():
        if isinstance(one, str) or isinstance(other := others[task], str):
            continue
        for name, tensor in one.items():
            if tensor.is_floating_point() or tensor.dtype == torch.uint8:  # pixels are amounts too
                error = (tensor.double() - other[name]).norm() / tensor.double().norm().clamp(min=1e-12)
            else:
                error = (tensor != other[name]).double().mean() * _SCRIPT_TOLERANCE / _UNEQUAL_CODES
            errors[name][task] = float(error.nan_to_num())
    return errors


def _computed(
    cache: Cache, encoder: Encoder, samples: list[tuple[Task, Sample]], *, in_float32: bool = False
) -> dict[Task, Tensors | str]:
    """Each sample's feature as it would be read back from the disk, or the cause of its failure."""
    return {
        task: feature if isinstance(feature, str) else cache.store.as_stored(task, feature.tensors())
        for batch in batches(samples, encoder.size, pin=False)
        for task, feature in (
            encoder.in_float32(batch) if in_float32 else encoder.finish(encoder.start(batch))
        )
    }


def _difference(theirs: Tensors, ours: Tensors, tolerance: float) -> str:
    """How an output that may be adopted differs from ours, or "" if they agree."""
    if other_form := _other_form(theirs, ours):
        return other_form
    for name, tensor in ours.items():
        if not tensor.is_floating_point():
            if (equal := (theirs[name] == tensor).double().mean()) < 1 - _UNEQUAL_CODES:
                return f"only {equal:.0%} of its integers are equal"
            continue
        errors = torch.atleast_2d(theirs[name].double() - tensor.double()).norm(dim=-1)
        rows = torch.atleast_2d(tensor.double()).norm(dim=-1)
        if not (error := errors.norm() / rows.norm().clamp(min=1e-12)) <= tolerance:
            return f"its values differ by {error:.0%}"
        # A word changed in a long caption shows in its row alone.
        if (error := (errors / rows.clamp(min=float(rows.mean()) + 1e-12)).max()) > _FAR * tolerance:
            return f"one of its rows differs by {error:.0%}"
    return ""


def _other_form(theirs: Tensors, ours: Tensors) -> str:
    """How two features differ in their names, types or shapes, or ""."""
    before, now = (
        {
            name: f"{str(each.dtype).removeprefix('torch.')} {list(each.shape)}"
            for name, each in feature.items()
        }
        for feature in (theirs, ours)
    )
    return "" if before == now else f"it holds {before}, not {now}"
