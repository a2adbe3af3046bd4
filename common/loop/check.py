"""--check, --dry-run and --preview look at a cache without changing it. Each gives the exit status."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from .. import atomic
from ..cache import NO_ITEMS
from ..cache.journal import hash_keys
from ..cache.plan import Plan, State, refuse_harm
from ..cache.record import Record
from ..errors import UsageError
from ..items import Item, Tensors
from ..lists.json_rows import encoding_of
from ..messages import NAMES_SHOWN, counted, remarks, say, some
from ..recipe import Cached
from .job import Job, shuffled
from .report import estimate_space
from .tables import add_tables

_WORDS = {State.MISSING: "missing", State.STALE: "stale", State.DAMAGED: "damaged", State.NO_INPUT: "stale"}
_SPREAD = 4  # as many samples as a preview draws
_Fault = tuple[str, str, str]  # one of those words, what it is said of, and the cause


def check(job: Job) -> int:
    stored = _open(job)
    plan = job.plan()
    counts: Counter[str] = Counter()
    for word, name, cause in chain(
        _faults_of_items(job, plan), _faults_of_the_whole(job, plan) if stored else ()
    ):
        counts[word] += 1
        say(f"{word}: {name}: {cause}")
    if stored and stored.ready is False and not (counts or len(job.uncovered)):
        counts["missing"] += 1
        say("missing: the record: it does not say that the cache is ready, as the last run did not end")
    totals = ", ".join(f"{counts[word]:,} {word}" for word in ("missing", "stale", "damaged"))
    checked = counted(len(job.items.counted(job.covered)), job.layout.unit)
    say(f"Checked {checked} in {job.layout.root}: {totals}.", *dict.fromkeys(remarks))
    if counts:
        say("Run with --repair instead of --check to redo them, and to set aside what does not belong.")
    return 1 if counts else 0


def _faults_of_items(job: Job, plan: Plan) -> Iterator[_Fault]:
    named, without_table = set(), []
    for item, finding in plan.findings():
        if finding.state != State.DONE:
            yield _WORDS[finding.state], item.key, finding.cause
            named.add(hash(item.key))
        elif finding.unlinked:
            yield "missing", item.key, "no rank file links to it"
        elif finding.table_fault == "damaged":
            yield "damaged", item.key, "its sample table is damaged, or is another tar's"
        elif finding.table_fault and "featcache" in job.cache.record.libraries:  # An older one wrote none.
            yield "missing", item.key, "it is without a sample table"
        elif finding.table_fault:
            without_table.append(item)
        yield from (("missing", name, cause) for name, cause in finding.left_out)
    for item in job.items.at(plan.to_do):
        if hash(item.key) not in named:
            yield "missing", item.key or item.name, item.problem or "no output is recorded"
    if without_table:
        yield from (("stale", item.key, cause) for item, cause in add_tables(job, without_table))
        names = some([item.key for item in islice(without_table, NAMES_SHOWN)], len(without_table))
        remarks.append(
            f"Warning: shards without a sample table, which any run adds for ShardDataset: {names}."
        )


def _faults_of_the_whole(job: Job, plan: Plan) -> Iterator[_Fault]:
    for key in [*plan.strays, *(f"{name}/" for name in plan.stray_classes)]:
        yield "stale", key, "a trainer would read it, but its input is not in the data set"
    for name in job.layout.lacking():
        yield "missing", name, "a trainer needs it to find and label the outputs"
    for name, content in job.cache.index(job.outdated(), finished=True).items():
        if not job.layout.index_says(name, content):
            yield "stale", name, "it is missing, or does not list what is on the disk"
    if job.layout.input_is_incomplete:
        yield "missing", "the input", "it is a cache that is not complete; finish its job, then this one"


def dry_run(job: Job) -> int:
    _open(job)
    plan = job.plan()
    if not (job.options.repair or job.options.overwrite):
        refuse_harm(plan, job.layout, job.cache.journal)
    is_listed = np.isin(plan.indices, job.items.listed)
    states, to_do = plan.states[is_listed], plan.indices[is_listed & (plan.states != State.DONE)]
    stale, total = np.count_nonzero(states > State.MISSING), counted(len(states), job.layout.unit)
    say(f"{total}: {len(to_do):,} to do ({stale:,} stale), {len(states) - len(to_do):,} done.")
    if len(to_do):
        say(estimate_space(job, job.items[int(to_do[0])], len(to_do)))
    if plan.strays:
        remarks.append(
            f"To be set aside, as not of this data set: {some(plan.strays[:NAMES_SHOWN], len(plan.strays))}."
        )
    for remark in dict.fromkeys(remarks):
        say(remark)
    return 0


def preview(job: Job, path: Path) -> int:
    recipe, has_record = job.recipe, _open(job)
    if recipe.preview is None:
        raise UsageError("This extractor draws no preview.")
    if path.suffix.lower() != ".png":
        raise UsageError(f"--preview {path}: give a name that ends in .png.")

    found = _spread_out(
        job, shuffled(np.setdiff1d(job.covered, job.items.extras) if has_record else NO_ITEMS)
    )
    if (first := next(found, None)) is None:
        raise UsageError(f"{job.layout.root} has no finished item to draw. Run without --preview first.")
    figure, buffer = recipe.preview(chain([first], found), job.model.compute("fp32")), io.BytesIO()
    if job.stand_ins:
        title = f"STAND-IN, NOT A REAL RESULT. Random weights in:\n{job.stand_ins}"
        figure.suptitle(title, color="white", backgroundcolor="darkred", fontweight="bold")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # for names in a script that the font lacks
        figure.savefig(buffer, format="png", dpi=100)
    atomic.write(path.absolute(), buffer.getvalue())
    say(f"Wrote {path}.")
    return 0


def _spread_out(job: Job, indices: np.ndarray) -> Iterator[Cached]:
    """The finished samples. The first few are from as many shards as can be, and from all over each."""

    def samples(item: Item, is_taken: Callable[[int], bool]) -> Iterator[Cached]:
        for place, (task, stored) in enumerate(job.cache.finished_samples(item)):
            if is_taken(place) and not isinstance(sample := task.prepared(job.recipe.prepare), str):
                text = stored.get("txt", b"")
                caption = task.item.text or text.decode(encoding_of(text), "replace")
                yield Cached(task.item, bytes(task.data or b""), sample, job.layout.parse(stored), caption)

    done = job.done_among(indices)
    first = list(islice(done, _SPREAD))
    counts = job.cache.journal.load().column("samples", hash_keys(item.key for item in first))
    shown: dict[str, set[int]] = {}
    for item, count in zip(first, counts, strict=True):
        shown[item.key] = set(shuffled(np.arange(count))[: -(-_SPREAD // len(first))].tolist())
        yield from samples(item, shown[item.key].__contains__)
    for item in chain(first, done):
        yield from samples(item, lambda place: place not in shown.get(item.key, ()))  # noqa: B023


def stored_features(job: Job) -> Iterator[tuple[Item, Tensors]]:
    _open(job)
    plan = job.plan()
    done, covered = (np.setdiff1d(indices, job.items.extras) for indices in (plan.done, plan.indices))
    if len(done) < len(covered):
        say(f"Warning: only {len(done):,} of {counted(len(covered), job.layout.unit)} are finished.")
    for item in job.items.at(done):
        for name, stored in job.layout.read(item):
            yield Item("", origin=f"{item.key}: {name}") if name else item, job.layout.parse(stored)


def _open(job: Job) -> Record | None:
    """The record whose outputs count, if there is one. It refuses what a run refuses, but loads no model."""
    if not job.options.check:  # --check names a stray folder among the other faults.
        job.cache.refuse_stray_folders()
    job.cache.refuse_other_layouts()
    if job.options.overwrite:
        job.layout.attach("", "", 0)
        return None
    if not (stored := job.cache.read_record(even_if_damaged=False)):
        if job.layout.has_outputs(job.items):
            remarks.append(
                f"{job.layout.root} holds outputs with no record. An ordinary run computes a few again, and "
                "redoes all if they agree."
            )
        return None
    job.attach(stored)
    if job.script and job.has_other_script(stored):
        remarks.append(
            "Warning: the script or common/ has changed since this cache was made, and may now compute other "
            "features. An ordinary run compares a few finished items, and stops if they differ."
        )
    return stored
