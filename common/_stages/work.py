"""One rank's items, from disk to disk: prepare, batch, encode, write."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch

from .._messages import counted, log
from .._plan.cache import Cache
from .._ranks import signals
from .._ranks.environment import Ranks
from .._record.failures import Failures
from .._record.journal import Entry
from .._stores.files import FileStore
from .._tally import Tally
from ..items import Sample
from ..options import Options
from ..recipe import Recipe
from . import adoption
from .batch import Ahead, batches
from .encode import Encoder, InFlight
from .model import Model
from .prepare import Decoders, Prepared, make_slots
from .task import Task
from .write import CHUNK_BYTES, Writers
from .writer_process import NO_SAMPLE_LEFT, READ_BYTES, Outcome, WriterProcess


def work_through(
    to_do: np.ndarray,
    recipe: Recipe,
    options: Options,
    ranks: Ranks,
    cache: Cache,
    model: Model,
    commit: Callable[[list[Entry]], None],
    failures: Failures,
    tally: Tally,
) -> None:
    """Encode and store the items at these indices."""
    store, data, dtype = cache.store, cache.data, cache.header.settings["dtype"]
    if recipe.order:
        order = np.fromiter(map(recipe.order, data.items.at(to_do)), np.int64, len(to_do))
        to_do = to_do[np.argsort(order, kind="stable")]
    device = model.compute(dtype).device
    on_gpu = device.type == "cuda"
    count = _decoder_count(device, ranks.cores) if options.num_workers is None else options.num_workers
    writer_count = min(-(-count // 2), len(to_do), 16)
    if ranks.leads:
        model.warn_if_slower_than_need_be(dtype)
        log.info(
            f"Encoding on {device} in {dtype}: {counted(ranks.count, 'rank')}, each with "
            f"{counted(count, 'decode worker')} and {counted(writer_count, 'writer')}."
        )
    # A call to a writer ends with the input or the feature that passes its limit, so a slot needs more.
    input_bytes = 2 * (READ_BYTES + recipe.sample_bytes) if store.unit == "shard" else 0
    slots = make_slots(count, recipe.sample_bytes, input_bytes)
    written_bytes = CHUNK_BYTES + min(2 * recipe.feature_bytes, 2 << 30)  # the estimate may be far too high
    adopt = (
        partial(adoption.adopt, store, cache.journal.load(), recipe.tolerance)
        if cache.header.adoption
        else None
    )
    writer = partial(WriterProcess, store, data, slots, written_bytes, adopt)
    uncounted = {item.key for item in recipe.extras if store.unit == "shard"}

    def count_finished(outcome: Outcome) -> None:
        if outcome.entry and outcome.key not in uncounted:
            tally.count(outcome.key, outcome.entry.samples, outcome.size)

    # The workers are forked before the model is loaded, so that none keeps a copy of it alive.
    with (
        Decoders(recipe.prepare, count, slots, recipe.sample_bytes) as decoders,
        Writers(
            store, writer, writer_count, count_finished, commit, partial(_report, store, failures, tally)
        ) as writers,
    ):
        encoder = model.encoder(dtype)
        tally.encoding, started = 1, time.perf_counter()
        try:
            items = writers.opening_ahead(data.items.at(to_do), data.is_shard)
            prepared = decoders.prepared(items, data.is_shard, writers.read_shard)
            samples = _usable(prepared, writers, tally, recipe.feature_bytes)
            # A new thread would pin its memory through GPU 0, and take a context there.
            choose_gpu = partial(torch.cuda.set_device, device) if on_gpu else lambda: None
            with Ahead(batches(samples, encoder.size, pin=on_gpu), choose_gpu) as ahead:
                _keep_device_busy(ahead, encoder, writers, tally)
            with tally.timing("disk_seconds"):
                writers.drain()
        finally:
            tally.working_seconds = tally.longest_seconds = time.perf_counter() - started
            tally.device_seconds = encoder.device_seconds
            tally.device_bytes = torch.cuda.max_memory_allocated(device) if on_gpu else 0


def _keep_device_busy(ahead: Ahead, encoder: Encoder, writers: Writers, tally: Tally) -> None:
    """A GPU gets its next batch before the last one's results are awaited."""

    def hand_over(flights: list[InFlight]) -> None:
        rows = encoder.finish(flights)
        tally.encoded += len(rows)
        with tally.timing("disk_seconds"):
            writers.write(rows)

    flights: list[InFlight] = []
    while True:
        signals.check()
        if flights and not (flights[0].copied and ahead.is_ready()):
            hand_over(flights)
            flights = []
        with tally.timing("input_seconds"):
            batch = ahead.next()
        previous, flights = flights, encoder.start(batch) if batch else []
        hand_over(previous)
        if batch is None:
            return


def _usable(
    prepared: Iterable[tuple[Task, Prepared]], writers: Writers, tally: Tally, feature_bytes: int
) -> Iterator[tuple[Task, Sample, int]]:
    for task, (sample, identity, content_hash, cause) in prepared:
        if sample is None:
            writers.write([(task, cause)])
            continue
        task.identity, task.unlike_original = identity, sample.unlike_original
        if task.shard:  # its feature may wait too, for an earlier sample's. Writers share that load.
            task.held_bytes += feature_bytes // 4
        for note in sample.notes:
            tally.note(note, [task.item.path or task.item.name])
        yield task, sample, content_hash


def _report(store: FileStore, failures: Failures, tally: Tally, task: Task, cause: str) -> None:
    """Note a failure. An output from another input, model or index must not stay where a trainer reads."""
    moved = store.set_aside(task.item.key) if task.item.key else []
    if cause != NO_SAMPLE_LEFT:
        cause += "".join(f"; its old output is now {path}" for path in moved)
        failures.add(task.item, cause, was_to_do=not task.shard)
    else:  # each of them has been counted
        tally.failed_items += 1


def _decoder_count(device: torch.device, cores: int) -> int:
    if device.type == "cpu":  # the model needs the cores
        return max(1, cores // 8)
    return cores if cores <= 4 else min(cores - 1, 32)  # one drives the GPU, where one can be spared
