"""Computing stored outputs again, to learn whether this run would write the same.

That is asked of outputs that have no record, such as an original script's, and after a script is edited.
A finished shard that lacks its sample table is read again too, but needs no model.
"""

import heapq
import os
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import atomic
from ..cache import Cache
from ..cache.plan import State, examine
from ..errors import UsageError, cause_of
from ..hashes import output_digest, output_stamp
from ..items import Item, Sample, Task, Tensors
from ..layouts import Contents, FileStore, Sink, Written
from ..layouts.sample_table import path_of
from ..layouts.webdataset import ShardStore
from ..messages import counted, log
from ..models.tokenizers import OTHER_TOKENS, UNKNOWN_TOKENS
from ..workers import Workers
from .batch import batches
from .encode import Encoder
from .model import Model

_COMPARED = 8  # samples
_UNEQUAL_CODES = 0.1  # TF32 and fp16 each change about one code in a hundred; another model changes all
_FAR = 5  # one row or one sample may differ by this many tolerances
_SCRIPT_TOLERANCE = 0.02
_UNMEASURED_ROUNDING = 0.1  # where float32 does not fit on the device
_MOST_ROUNDING = 0.25  # that of an unmasked T5 in bf16

_Errors = dict[str, dict[Task, float]]  # by the name of a tensor, then by sample


def adopt(cache: Cache, task: Task, sink: Sink) -> Written | None:
    """The existing output, if it is what the sink would write. One that loads and differs is set aside."""
    store, paths = cache.store, cache.store.paths(task.output)
    if cache.entries.get(task.output):  # then it is known to be out of date
        return None
    try:
        stamp, theirs = output_stamp(map(os.stat, paths)), _read(store, task.item)
    except Exception:  # there is none, or it is half-written, which can raise anything
        return None
    if task.unlike_original or _difference(theirs, store.parse(sink.contents), cache.recipe.tolerance):
        store.set_aside(task.output)
        return None
    atomic.flush(paths)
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
                if not all(tensor.isfinite().all() for tensor in _read(store, item).values()):
                    raise ValueError("it holds NaN or Inf")
            except Exception as error:  # a half-written file can raise anything
                problems.append(f"{store.paths(item.key)[0]}: {cause_of(error)}")
                continue
            task = Task(item, item.key)
            sample = task.prepared(cache.recipe.prepare)
            if isinstance(sample, str):
                problems.append(f"{item.name}: {sample}")
            elif sample.unlike_original:
                problems.append(f"{item.name}: the original saw other pixels; see --raw-pixels")
            else:
                yield task, sample

    if not (samples := list(islice(comparable(), _COMPARED))):
        return f"none of them could be compared ({problems[0]})"
    differences = []
    for task, ours in _computed(cache, encoder, samples).items():
        tolerance, theirs = cache.recipe.tolerance, _read(store, task.item)
        if difference := ours if isinstance(ours, str) else _difference(theirs, store.parse(ours), tolerance):
            differences.append(f"{store.paths(task.output)[0]} is not what this run computes: {difference}")
    return differences[0] if 2 * len(differences) > len(samples) else ""


def add_tables(cache: Cache, shards: list[Item]) -> Iterator[tuple[Item, str]]:
    """Write the sample tables of finished shards, from their inputs.

    Gives each shard that got one with "", and each that must be redone instead with the cause.
    For --check it only looks for those.
    """
    store, reads_only = cache.store, cache.options.reads_only
    assert isinstance(store, ShardStore)

    def prepared(shard: Item) -> Iterator[tuple[Task, Contents]]:
        for task, stored in cache.finished_samples(shard):
            is_needed = store.reads == "text" or not reads_only  # decoding images is slow
            if cause := _misreading(
                cache, task, task.prepared(cache.recipe.prepare) if is_needed else "", stored
            ):
                raise _Differs(cause)
            yield task, stored

    def add(shard: Item) -> str | None:
        entry = cache.entries.get(shard.key)
        assert entry
        try:
            table = store.table_for(shard.key, prepared(shard), entry.output_digest)
        except Exception as error:  # a damaged tar can raise anything; --check names it
            return str(error) if isinstance(error, _Differs) else None
        # The input may have changed meanwhile.
        if not table or reads_only or examine(cache, shard).state != State.DONE:
            return None
        atomic.write(Path(path_of(cache.store.paths(shard.key)[0])), table)
        return ""

    log.info(f"Reading the inputs of {counted(len(shards), 'finished shard')} without a sample table.")
    with Workers(add, count := min(cache.audit_workers, len(shards)), "worker that adds tables") as pool:
        yield from (result for result in pool.map(shards, ahead=4 * count) if result[1] is not None)


def _misreading(cache: Cache, task: Task, sample: Sample | str, stored: Contents) -> str:
    """What an older featcache stored wrongly for a sample of a shard, or "". It noted no version."""
    libraries, t5 = cache.header.libraries, cache.recipe.models.get("t5")
    if "featcache" in libraries or task.is_whole_item:
        return ""
    if any(bytes(task.kept.get(each, b"")) != stored.get(each, b"") for each in ("txt", "cls", "json")):
        return "an older featcache misread some captions, labels or columns"
    if isinstance(sample, str) or libraries.get("transformers", "").startswith("4."):
        return ""
    is_unknown_to_umt5 = t5 and UNKNOWN_TOKENS in sample.notes and t5.config["model_type"] == "umt5"
    is_wrong = OTHER_TOKENS in sample.notes or is_unknown_to_umt5
    return "transformers 5 gave some captions wrong tokens" if is_wrong else ""


def compare_edited_script(cache: Cache, model: Model) -> bool:
    """True if a few finished samples come out the same, False if the cache may begin again. Or it refuses."""
    changed = f"The script or common/ has changed since {cache.store.root} was begun, and"
    if_sure = f"If you are sure that the features are the same, remove {cache.scripts.folder}."
    if not (stored := _some_finished(cache, cache.data.listed)):
        if _would_lose_outputs(cache):
            raise UsageError(
                f"{changed} its outputs cannot be compared, as this run does not have their inputs.\n"
                "First run the list or pattern that made them, or use another output folder. "
                f"If they are all of this data set, --overwrite gives them up. {if_sure}"
            )
        return False
    log.info("The script or common/ has changed. A few finished items are computed again, to compare.")
    stored |= _some_finished(cache, cache.data.extras)
    try:
        _compare(stored, cache, model.encoder(cache.header.settings["dtype"]))
    except _Differs as difference:
        if cache.options.overwrite:
            return False
        raise UsageError(
            f"{changed} {difference}.\n"
            f"Undo the change, use another output folder, or pass --overwrite to redo everything. {if_sure}"
        ) from None
    return True


def _some_finished(cache: Cache, indices: np.ndarray) -> dict[Task, Contents]:
    """A few samples of these items, each with what is stored of it."""
    recorded = indices[cache.entries.counted(cache.data.items.key_hashes[indices])]
    stored: dict[Task, Contents] = {}
    for item in cache.data.items.at(np.random.default_rng(0).permutation(recorded)):
        if examine(cache, item).state == State.DONE:
            stored.update(islice(cache.finished_samples(item), _COMPARED // 2))
        if len(stored) >= _COMPARED:
            break
    return stored


def _would_lose_outputs(cache: Cache) -> bool:
    """Whether any output counts that this job cannot redo. --overwrite gives up only its own data set's."""
    items, entries = cache.data.items, cache.entries
    valid = entries.key_hashes[entries.counted(entries.key_hashes)]
    if (entries.column("source", valid) != np.uint64(cache.data.id)).any():
        return True
    if cache.options.overwrite:
        return False
    covered = items.at(cache.covered[np.isin(items.key_hashes[cache.covered], valid)])
    return sum(examine(cache, item).state != State.NO_INPUT for item in covered) < len(valid)


class _Differs(Exception):
    """Says how an edited script's outputs differ from the stored ones."""


def _compare(stored: dict[Task, Contents], cache: Cache, encoder: Encoder) -> None:
    samples = []
    for task in stored:
        if isinstance(sample := task.prepared(cache.recipe.prepare), str):
            raise _Differs(f"{task.item.name} now fails: {sample}")
        if not _misreading(cache, task, sample, stored[task]):  # `add_tables` finds all such
            samples.append((task, sample))
    computed = _computed(cache, encoder, samples)
    stored = {task: stored[task] for task, _ in samples}
    errors = _errors(cache, stored, computed)
    # An adopted output was allowed to differ from this model's by the recipe's tolerance.
    allowed = max(_SCRIPT_TOLERANCE, cache.recipe.tolerance if cache.header.adoption else 0)
    find_differing = partial(_differing, samples=len(stored), allowed=allowed)
    differing = find_differing(errors, rounding={})
    if differing and cache.header.settings["dtype"] != "fp32":
        # 16-bit results vary with the device and the batch. float32 shows by how much, for this model.
        if find_differing(_errors(cache, computed, _computed(cache, encoder, samples)), rounding={}):
            raise _Differs("its features are now random")
        exact = _computed(cache, encoder, samples, in_float32=True)
        encoder.unload_float32()
        rounding = dict.fromkeys(errors, _UNMEASURED_ROUNDING)
        if not any(isinstance(each, str) for each in exact.values()):
            rounding = {name: max(each.values()) for name, each in _errors(cache, computed, exact).items()}
        differing = find_differing(errors, rounding)
    if differing:
        raise _Differs(f"the script now computes other values for {differing.item.name}")


def _differing(errors: _Errors, rounding: dict[str, float], *, samples: int, allowed: float) -> Task | None:
    """The worst sample, if most samples differ by more than rounding explains, or one by far more."""
    for name, each in errors.items():
        tolerance = allowed + 3 * min(rounding.get(name, 0), _MOST_ROUNDING)
        worst = max(each, key=each.__getitem__)
        if 2 * sum(error > tolerance for error in each.values()) > samples or each[worst] > _FAR * tolerance:
            return worst
    return None


def _errors(
    cache: Cache, ones: Mapping[Task, Contents | str], others: Mapping[Task, Contents | str]
) -> _Errors:
    """The relative errors of the tensors in those files or members whose bytes differ."""
    errors: _Errors = defaultdict(dict)
    for task, one in ones.items():
        if isinstance(one, str) or isinstance(other := others[task], str):
            raise _Differs(f"{task.item.name} now fails: {others[task]}")
        if one.keys() != other.keys():
            raise _Differs(f"{task.item.name} is stored as {list(one)}, not {list(other)}")
        for file in (file for file in one if one[file] != other[file]):
            try:
                before, now = (dict(_flattened(cache.store.load(each[file]))) for each in (one, other))
            except Exception as error:  # a script may write any format
                raise _Differs(f"{task.item.name} gives other bytes, of an unknown format") from error
            if other_form := _other_form(before, now):
                raise _Differs(f"the output of {task.item.name} differs: {other_form}")
            for name in (name for name in before if isinstance(before[name], torch.Tensor)):
                errors[f"{file} {name}"][task] = _error(before[name], now[name])
    return errors


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A .pt file may hold its tensors in lists and dicts."""
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(part, f"{name} {key}".strip())
    else:
        yield name, value


def _error(before: torch.Tensor, now: torch.Tensor) -> float:
    if before.is_floating_point() or before.dtype == torch.uint8:  # uint8 is for pixels
        return float((before.double() - now).norm() / before.double().norm().clamp(min=1e-12))
    unequal = float((before != now).sum()) / max(before.numel(), 1)
    return unequal / _UNEQUAL_CODES * _SCRIPT_TOLERANCE  # scaled, so that one tolerance serves for both


def _computed(
    cache: Cache, encoder: Encoder, samples: list[tuple[Task, Sample]], *, in_float32: bool = False
) -> dict[Task, Contents | str]:
    """What would be stored of each sample, or the cause of its failure."""
    return {
        task: feature if isinstance(feature, str) else cache.store.serialise(task, feature.tensors())
        for batch in batches(samples, encoder.size, pin=False)
        for task, feature in (
            encoder.in_float32(batch) if in_float32 else encoder.finish(encoder.start(batch))
        )
    }


def _read(store: FileStore, item: Item) -> Tensors:
    return store.parse(next(store.read(item))[1])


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

    def form(value: object) -> str:
        return (
            f"{str(value.dtype)[6:]} {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
        )

    before, now = ({name: form(value) for name, value in each.items()} for each in (theirs, ours))
    return "" if before == now else f"it holds {before}, not {now}"
