"""--check, --dry-run and --preview: looking at a cache without changing it. Each gives the exit status."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from .. import atomic
from ..cache import leftovers
from ..cache.plan import Audit, State, examine
from ..errors import UsageError
from ..items import Item, Tensors
from ..messages import counted, remarks, say
from ..recipe import Cached
from .job import Job
from .report import estimate_space

_WORDS = {State.MISSING: "missing", State.STALE: "stale", State.DAMAGED: "damaged", State.NO_INPUT: "stale"}
_WRONG_TO_KEEP = {
    leftovers.Kind.STRAY: "a trainer would read it, but its input is not in the data set",
    leftovers.Kind.UNMOUNTED: "its input is on a disk that is not mounted",
    leftovers.Kind.UNREACHABLE: "its input cannot be read on its server",
    leftovers.Kind.UNKNOWN_INPUT: "the record does not tell whether its input is still there",
}


def check(job: Job) -> int:
    cache, store = job.cache, job.cache.store
    found = job.open_to_read()
    counts: Counter[str] = Counter()

    def report(word: str, name: str, cause: str) -> None:
        counts[word] += 1
        say(f"{word}: {name}: {cause}")

    audit, named = Audit(cache, cache.covered, deep=True), set()
    without_table = []
    for item, finding in audit:
        if finding.state != State.DONE:
            report(_WORDS[finding.state], item.key, finding.cause)
            named.add(hash(item.key))
        elif finding.unlinked:
            report("missing", item.key, "no rank file links to it")
        elif finding.table_fault == "damaged":
            report("damaged", item.key, "its sample table is damaged, or is another tar's")
        elif finding.table_fault and "featcache" in cache.header.libraries:  # an older one wrote none
            report("missing", item.key, "it is without a sample table")
        elif finding.table_fault:
            without_table.append(item)
        for name, cause in finding.left_out:
            report("missing", name, cause)
    for item in cache.data.items.at(cache.covered[audit.states == State.MISSING]):
        if hash(item.key) not in named:
            report("missing", item.key or item.name, item.problem or "no output is recorded")
    if without_table:
        from .compare import add_tables

        for item, cause in add_tables(cache, without_table):
            report("stale", item.key, cause)
    for leftover in found:
        if leftover.kind in _WRONG_TO_KEEP:
            report("stale", leftover.key, _WRONG_TO_KEEP[leftover.kind])
    for name in store.lacking() if cache.entries.lines else ():
        report("missing", name, "a trainer needs it to find and label the outputs")
    if cache.entries.lines and store.has_index:
        for name, content in leftovers.index_files(cache, found, leftovers.find_outdated(cache)).items():
            if not store.index_says(name, content):
                report("stale", name, "it is missing, or does not list what is on the disk")
    if store.input_is_incomplete:
        report("missing", "the input", "it is a cache that is not complete; finish its job, then this one")
    advice = "without a sample table: {}. ShardDataset needs it to open quickly; any run adds it."
    leftovers.remark((item.key for item in without_table), len(without_table), advice)
    leftovers.remark_on([each for each in found if each.kind != leftovers.Kind.STRAY])
    totals = ", ".join(f"{counts[word]:,} {word}" for word in ("missing", "stale", "damaged"))
    checked = counted(cache.data.count(cache.covered), store.unit)
    say("\n".join([f"Checked {checked} in {store.root}: {totals}.", *remarks]))
    if counts:
        say("Run with --repair instead of --check to redo them, and to set aside what does not belong.")
    return 1 if counts else 0


def dry_run(job: Job) -> int:
    cache, options = job.cache, job.cache.options
    found = job.open_to_read()
    indices = cache.data.taken(options.share, options.limit)
    audit = Audit(cache, indices, deep=options.repair)
    to_do = audit.where(*set(State) - {State.DONE})
    stale, total = np.count_nonzero(audit.states > State.MISSING), counted(len(indices), cache.store.unit)
    say(f"{total}: {len(to_do):,} to do ({stale:,} stale), {len(indices) - len(to_do):,} done.")
    if len(to_do):
        say(estimate_space(cache, cache.data.items[int(to_do[0])], len(to_do)))
    leftovers.remark_on(found)
    for remark in remarks:
        say(remark)
    return 0


def preview(job: Job, path: Path) -> int:
    cache, recipe = job.cache, job.cache.recipe
    job.open_to_read()
    if recipe.preview is None:
        raise UsageError("This extractor draws no preview.")
    if path.suffix.lower() != ".png":
        raise UsageError(f"--preview {path}: give a name that ends in .png.")

    def finished() -> Iterator[Cached]:
        indices = cache.data.taken(cache.options.share, cache.options.limit)
        for item in cache.data.items.at(np.random.default_rng(0).permutation(indices)):
            if examine(cache, item).state == State.DONE:
                for task, stored in cache.finished_samples(item):
                    if not isinstance(sample := task.prepared(recipe.prepare), str):
                        yield Cached(task.item, bytes(task.data or b""), sample, cache.store.parse(stored))

    found = finished()
    if (first := next(found, None)) is None:
        raise UsageError(f"{cache.store.root} has no finished item to draw. Run without --preview first.")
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


def stored_features(job: Job) -> Iterator[tuple[Item, Tensors]]:
    cache = job.cache
    job.open_to_read()
    indices = cache.data.taken(cache.options.share, cache.options.limit)
    if len(finished := Audit(cache, indices).where(State.DONE)) < len(indices):
        say(f"Warning: only {len(finished):,} of {counted(len(indices), cache.store.unit)} are finished.")
    for item in cache.data.items.at(finished):
        for name, stored in cache.store.read(item):
            yield Item("", origin=f"{item.key}: {name}") if name else item, cache.store.parse(stored)
