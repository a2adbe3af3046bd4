"""Computes a few stored samples again, to learn whether this run would write the same.

That one comparison notices an edited script, a changed module or checkpoint, and a new library.
"""

import math
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from ..cache.journal import hash_keys
from ..cache.migrate import NOW_TREATED
from ..cache.plan import Plan
from ..cache.record import Record
from ..errors import UsageError
from ..images import SWAPPED_SIDES
from ..items import Item, Sample, Task
from ..layouts import Contents, Files
from ..messages import log, remarks
from .batch import batches
from .job import Job, shuffled
from .tables import misreading

_SAMPLES = 8
_LOOKED_AT = 64  # items, or samples of a shard, in search of those
_OTHER_BYTES = "now gets other bytes, and their values cannot be read"
_TOLERANCE = 0.02  # of the relative error
_UNEQUAL_CODES = 0.1  # TF32 and fp16 each change about one code in a hundred. Another model changes all.
_FAR = 5  # One sample may differ by this many tolerances.
_UNMEASURED_ROUNDING = 0.1  # where float32 does not fit on the device
_MOST_ROUNDING = 0.25  # that of an unmasked T5 in bf16
_FRESH_RESULTS = 32  # So many equal ones show that a recipe is not random, even if it only flips a coin.

_Samples = dict[Task, Contents]  # each sample's input, and what is stored of it
_Results = Mapping[Task, Contents | str]  # or the cause of its failure


def require_same_features(
    job: Job, stored: Record, plan: Plan, before_comparing: Callable[[int], None]
) -> None:
    """Refuse a run that computes other features than the cache holds, or than its old shards would lend."""
    root, is_edited = job.layout.root, job.has_other_script(stored)
    changed = (
        "The script or common/ has changed" if is_edited else "A module, a file or a library has changed"
    )
    if_sure = f'If the features are surely the same, set "script" to "" in {job.cache.folder}/record.json.'
    done = job.items.at(shuffled(np.setdiff1d(plan.done, job.items.extras)))
    samples = _stored_samples(job, chain(done, _some_done(job, job.uncovered))) or _lent_samples(job, plan)
    if samples := samples | _stored_samples(job, job.done_among(job.items.extras)):
        log.info("Computing a few stored samples again, to compare.")
        before_comparing(len(plan.to_do))
        if difference := _Comparison(job, stored).difference(samples):
            way_out = f" {if_sure}" if difference.endswith(_OTHER_BYTES) else ""
            raise UsageError(
                f"{changed}, so this run computes other features than {root} holds: {difference}.",
                f"Undo the change, use another output folder, or pass --overwrite to redo "
                f"everything.{way_out}",
            )
    elif is_edited and (_leaves_outputs(job, plan) or job.cache.claim.sees_other_script()):
        raise UsageError(
            f"{changed} since {root} was begun, and its outputs cannot be compared, as this run does not "
            "have their inputs.",
            "First run the command that made them, use another output folder, or pass "
            f"--overwrite to redo everything. {if_sure}",
        )
    elif is_edited or any(_can_be_read(job, shard) for shard in job.items.at(plan.to_do)):
        job.layout.prevent_reuse(item.key for item in job.items.at(plan.to_do))  # They could not be compared.
        job.layout.prevent_reuse(None)


def require_same_unrecorded(job: Job, items: Iterable[Item], way_out: str) -> None:
    """These items' outputs have no record. They may be redone only if they are what this run computes."""
    log.info(f"{job.layout.root} holds outputs with no record. If a few agree with this run, all are redone.")
    samples = _stored_samples(job, islice(items, _LOOKED_AT))
    if reason := _Comparison(job, None).difference(samples) if samples else "none of them can be compared":
        raise UsageError(
            f"{job.layout.root} holds outputs with no record, and {reason}.",
            "Use the model and the flags "
            "that made them (--raw-pixels gives an original script's pixels), use another output folder, "
            f"or pass {way_out}.",
        )


def may_differ(job: Job, stored: Record) -> bool:
    """Whether this run may compute other features than the cache holds."""
    samples = _stored_samples(job, _some_done(job, job.items.listed))
    samples |= _stored_samples(job, job.done_among(job.items.extras))
    if not samples:
        return job.has_other_script(stored)
    comparison = _Comparison(job, stored)
    if comparison.difference(samples):
        return True
    # A random recipe shows little. But each job of an array must not undo the work of the others.
    return comparison.is_random and (job.options.subset[1] == 1 or job.has_other_script(stored))


def _leaves_outputs(job: Job, plan: Plan) -> bool:
    """Whether any output would stay in place beside those of this run."""
    entries = job.cache.journal.load()
    leaving = np.concatenate([job.items.key_hashes[plan.to_do], hash_keys(plan.strays)])
    is_finished = entries.are_finished(np.setdiff1d(entries.key_hashes, leaving))
    return bool(is_finished.any()) or any(job.layout.with_outputs(job.items.at(job.uncovered)))


def _some_done(job: Job, indices: np.ndarray) -> Iterator[Item]:
    return job.done_among(shuffled(job.recorded(indices))[:_LOOKED_AT])


def _stored_samples(job: Job, items: Iterable[Item]) -> _Samples:
    """A few samples of these items' outputs. One that is only half written is passed over."""
    samples: _Samples = {}
    for item in items:
        with suppress(OSError, tarfile.TarError):
            samples.update(islice(job.cache.finished_samples(item), _SAMPLES - len(samples)))
        if len(samples) >= _SAMPLES:
            break
    return samples


def _lent_samples(job: Job, plan: Plan) -> _Samples:
    """A few samples that the shards to do would reuse."""
    samples: _Samples = {}
    lenders = (shard for shard in job.items.at(plan.to_do) if job.layout.can_lend(shard.key))
    for shard in islice(lenders, _SAMPLES):
        for task in islice(job.items.source.tasks(shard), _LOOKED_AT):
            if not isinstance(task.prepared(job.recipe.prepare), str) and (lent := job.layout.reusable(task)):
                samples[task] = job.layout.serialise(replace(task, reused=lent), {})
            if len(samples) == _SAMPLES:
                return samples
    return samples


def _can_be_read(job: Job, item: Item) -> bool:
    """A run that can read no shard writes nothing, so the old ones may go on lending."""
    first = next(job.items.source.tasks(item))
    return not (first.is_whole_item and first.item.problem)


class _Comparison:
    """Without a `stored` record, only most samples must agree, as an original saw some images otherwise."""

    def __init__(self, job: Job, stored: Record | None) -> None:
        self._job, self._is_recorded = job, stored is not None
        self._encoder = job.model.encoder(job.cache.record.settings["dtype"])
        # Rounding changes bytes too, so files of an unknown format count only where there is reason to doubt.
        self._needs_equal_bytes = stored is None or job.has_other_script(stored)
        self._spread: dict[str, float] = {}  # for each tensor, the error that rounding or chance makes
        self.is_random = False
        has_our_rounding = stored and not stored.adoption
        self._tolerance = _TOLERANCE if has_our_rounding else max(_TOLERANCE, job.recipe.tolerance)

    def difference(self, stored: _Samples) -> str:
        """How this run's results differ from the stored ones, or "" if rounding or chance explains that."""
        fresh = self._compute(stored)
        if self._worst(stored, fresh) and self._job.cache.record.settings["dtype"] != "fp32":
            self._allow_for_rounding(stored, fresh)
        for _ in range(_FRESH_RESULTS // len(stored)):
            if not self._worst(stored, fresh):
                break
            for task, again in self._compute(stored).items():
                errors = self._errors(fresh[task], again) if fresh[task] != again else {}
                if isinstance(errors, str):  # Even the form is random.
                    self.is_random = True
                    return ""
                self.is_random |= max(errors.values(), default=0) > self._tolerance
                self._allow(errors)
        return self._worst(stored, fresh)

    def _compute(self, stored: _Samples, *, in_float32: bool = False) -> _Results:
        """What would be stored of each sample. One that an older featcache misread is redone anyway."""
        results: dict[Task, Contents | str] = {}
        samples: list[tuple[Task, Sample]] = []
        for task, contents in stored.items():
            if isinstance(sample := task.prepared(self._job.recipe.prepare), str):
                if sample == NOW_TREATED or (sample == SWAPPED_SIDES and self._job.options.clean_list):
                    remarks.append(f"Warning: {task.item.name} is stored wrongly, as {sample}.")
                else:
                    results[task] = sample
            elif not misreading(self._job, task, sample, contents):
                samples.append((task, sample))
        encoder, serialise = self._encoder, self._job.layout.serialise
        for batch in batches(samples, encoder.size, pin=False):
            for task, feature in (
                encoder.in_float32(batch) if in_float32 else encoder.finish(encoder.start(batch))
            ):
                results[task] = feature if isinstance(feature, str) else serialise(task, feature.tensors())
        return results

    def _allow(self, errors: dict[str, float]) -> None:
        for name, error in errors.items():
            self._spread[name] = max(self._spread.get(name, 0), error)

    def _allow_for_rounding(self, stored: _Samples, fresh: _Results) -> None:
        """16-bit results vary with the device and the batch. float32 shows by how much, for each tensor."""
        exact = self._compute(stored, in_float32=True)
        self._encoder.unload_float32()
        for task in fresh:
            is_measured = not isinstance(exact[task], str)
            errors = self._errors(fresh[task], exact[task] if is_measured else stored[task])
            if isinstance(errors, dict):
                measured = {name: min(error, _MOST_ROUNDING) for name, error in errors.items()}
                self._allow(measured if is_measured else dict.fromkeys(errors, _UNMEASURED_ROUNDING))

    def _worst(self, stored: _Samples, fresh: _Results) -> str:
        """Describe the worst sample, if most differ by more than rounding explains, or one by far more."""
        judged = [(0.0, "")]  # each sample's error in tolerances, and in words
        for task in fresh:
            if isinstance(errors := self._errors(stored[task], fresh[task]), str):
                judged.append((math.inf, f"{task.item.name} {errors}"))
            elif errors:
                excess = max(
                    error / (self._tolerance + 3 * self._spread.get(name, 0))
                    for name, error in errors.items()
                )
                judged.append((excess, f"{task.item.name} now gets other values"))
        most_differ = 2 * sum(excess > 1 for excess, _ in judged) > len(fresh)
        excess, words = max(judged)
        is_far = self._is_recorded and (excess == math.inf if self.is_random else excess > _FAR)
        return words if most_differ or is_far else ""

    def _errors(self, before: Contents | str, now: Contents | str) -> dict[str, float] | str:
        """The relative error of each tensor in the files that differ, or else how their form differs."""
        if isinstance(before, str) or isinstance(now, str):
            return f"now fails: {now}"
        if before.keys() != now.keys():
            return f"is stored as {list(before)}, and would now be {list(now)}"
        errors: dict[str, float] = {}
        for file in (file for file in before if before[file] != now[file]):
            old, new = _values(self._job.layout, before[file]), _values(self._job.layout, now[file])
            if (old is None) != (new is None) or (new is None and self._needs_equal_bytes):
                return _OTHER_BYTES
            if old is None or new is None:
                continue
            if _form(old) != _form(new):
                return f"holds {_form(old)}, and would now hold {_form(new)}"
            errors |= {
                f"{file} {name}": _error(old[name], new[name]) for name in old if torch.is_tensor(old[name])
            }
        return errors


def _values(layout: Files, data: bytes) -> dict[str, Any] | None:
    try:
        return dict(_flattened(layout.load(data)))
    except Exception:  # A script may write any format.
        return None


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A .pt file may hold its tensors in lists and dicts."""
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(part, f"{name} {key}".strip())
    else:
        yield name, value


def _form(values: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{str(value.dtype)[6:]} {list(value.shape)}" if torch.is_tensor(value) else repr(value)
        for name, value in values.items()
    }


def _error(before: torch.Tensor, now: torch.Tensor) -> float:
    if before.is_floating_point() or before.dtype == torch.uint8:  # uint8 is for pixels.
        error = (before.double() - now).norm() / before.double().norm().clamp(min=1e-12)
        return float(error.nan_to_num(math.inf))
    unequal = float((before != now).sum()) / max(before.numel(), 1)
    return unequal / _UNEQUAL_CODES * _TOLERANCE  # scaled, so that one tolerance serves for both
