"""Gives finished shards their sample tables, if those are lost or were never written. It needs no model."""

from collections.abc import Iterator

from .. import atomic
from ..cache import migrate
from ..cache.plan import Audit, State
from ..items import Item, Sample, Task
from ..layouts import Contents
from ..messages import counted, log
from ..workers import Workers
from .job import Job


class _Misread(Exception):
    """Says what an older featcache stored wrongly."""


def misreading(job: Job, task: Task, sample: Sample | str, stored: Contents) -> str:
    t5 = job.recipe.models["t5"].config["model_type"] if "t5" in job.recipe.models else ""
    return migrate.misreading(job.cache.record.libraries, task, sample, stored, t5)


def add_tables(job: Job, shards: list[Item]) -> Iterator[tuple[Item, str]]:
    """Gives each shard that got its table with "", and each that must be redone instead with the cause.

    For --check, it only looks for the latter.
    """
    if not shards:
        return
    from ..layouts.webdataset import TarShards

    cache, layout, write = job.cache, job.layout, not job.options.reads_only
    assert isinstance(layout, TarShards)
    audit, entries = Audit(job.items, layout, cache.journal), cache.journal.load()

    def prepared(shard: Item) -> Iterator[tuple[Task, Contents]]:
        for task, stored in cache.finished_samples(shard):
            is_needed = write or task.item.text  # Decoding images is slow, and shows no misreading.
            sample = task.prepared(job.recipe.prepare) if is_needed else ""
            if cause := misreading(job, task, sample, stored):
                raise _Misread(cause)
            yield task, stored

    def add(shard: Item) -> str | None:
        entry = entries.get(shard.key, shard.input_name)
        assert entry
        try:
            table = layout.table_for(prepared(shard), entry.output_digest)
        except Exception as error:  # A damaged tar can raise anything. --check names it.
            return str(error) if isinstance(error, _Misread) else None
        # The input may have changed meanwhile.
        if not (table and write and audit.examine(shard, entry).state == State.DONE):
            return None
        atomic.write(layout.all_paths(shard.key)[0], table)
        return ""

    log.info(f"Reading the inputs of {counted(len(shards), 'finished shard')} without a sample table.")
    with Workers(add, count := min(job.audit_workers, len(shards)), "worker that adds tables") as pool:
        yield from (result for result in pool.map(shards, ahead=4 * count) if result[1] is not None)
