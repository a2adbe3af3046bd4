"""One rank's items, from disk to disk: read, prepare, batch, encode, write."""

import gc
import time
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch

from ..distributed import signals
from ..errors import stop_if_crashed
from ..items import Sample, Task
from ..messages import counted, log
from .batch import Prefetcher, batches
from .counters import Counters
from .encode import Encoder, Feature, InFlight
from .job import MOST_FETCHED, Job
from .prepare import Decoders, make_slots
from .read import READ_BYTES, Readers
from .write import CHUNK_BYTES, Writers

_FEATURE_BYTES_A_WRITER = 256 << 10  # one writer keeps up with a GPU while a sample's feature is this small


def work_through(job: Job, to_do: np.ndarray) -> None:
    """Encode and store the items at these indices."""
    recipe, ranks, model, counters = job.recipe, job.ranks, job.model, job.counters
    dtype = job.cache.record.settings["dtype"]
    if recipe.order:
        order = np.fromiter(map(recipe.order, job.items.at(to_do)), np.int64, len(to_do))
        to_do = to_do[np.argsort(order, kind="stable")]
    device = model.compute(dtype).device
    on_gpu = device.type == "cuda"
    workers = model.decode_workers()
    writer_count = min(-(-workers // 2), len(to_do), 16)
    if ranks.leads:
        model.warn_if_slow(dtype)
        log.info(
            f"Encoding on {device} in {dtype}: {counted(ranks.count, 'rank')}, each with "
            f"{counted(workers, 'decode worker')} and {counted(writer_count, 'writer')}."
        )
    # A kill loses the unfinished shards, so no more are open at once than the writers need.
    at_once = max(1, min(writer_count, 2 + recipe.feature_bytes // _FEATURE_BYTES_A_WRITER))
    at_once = min(at_once, MOST_FETCHED // 2) if job.items.is_remote else at_once
    # A chunk ends with the input that passes its limit, so a slot needs more than the limit.
    input_bytes = 2 * READ_BYTES + recipe.sample_bytes if recipe.source.holds_shards else 0
    slots = make_slots(workers, recipe.sample_bytes, input_bytes)
    # A chunk's features go to one writer. Small chunks let the writers work side by side.
    most_in_chunk = max(1, CHUNK_BYTES // max(recipe.feature_bytes, 1))

    recipe.get_ready()
    # Unless a comparison has needed the model, the workers are forked first, so that none keeps a copy alive.
    with (
        Readers(job.items, to_do, slots, at_once, str(job.cache.folder), fork=workers > 0) as readers,
        Decoders(recipe, workers, slots) as decoders,
        Writers(job, writer_count) as writers,
    ):
        readers.begin()
        encoder = model.encoder(dtype)
        encoder.device_seconds = 0  # The comparison does not count.
        gc.freeze()  # each full collection would visit all the libraries' objects, while the device waits
        counters.encoding, started = 1, time.perf_counter()
        try:
            chunks = readers.chunks(lambda: min(decoders.chunk_size(), most_in_chunk))
            samples = _usable(decoders.samples(chunks), writers, counters, recipe.feature_bytes)
            # A new thread would pin its memory through GPU 0, and take a context there.
            choose_gpu = partial(torch.cuda.set_device, device) if on_gpu else lambda: None
            with Prefetcher(batches(samples, encoder.size, pin=on_gpu), choose_gpu) as prefetcher:
                _keep_device_busy(prefetcher, encoder, writers, counters)
            with counters.timing("disk_seconds"):
                writers.drain()
        except RuntimeError:
            stop_if_crashed(device, "The GPU crashed", "--no-fused or, if it crashes again, --no-fast")
            raise
        finally:
            gc.unfreeze()
            counters.working_seconds = counters.longest_seconds = time.perf_counter() - started
            counters.device_seconds = encoder.device_seconds
            counters.device_bytes = torch.cuda.max_memory_allocated(device) if on_gpu else 0


def _usable(
    prepared: Iterable[tuple[Task, Sample | str]], writers: Writers, counters: Counters, feature_bytes: int
) -> Iterator[tuple[Task, Sample]]:
    """The samples for the model. A task that has failed, or needs no model, goes straight to the writers."""
    labels = set()
    for task, sample in prepared:
        if task.in_shard and not task.position:
            counters.opened, counters.in_opened = counters.opened + 1, counters.in_opened + task.in_shard
        if isinstance(sample, str):
            writers.write([(task, sample)])
            continue
        labels.add(task.label)
        counters.frames_used += sample.frames[0]
        counters.frames += sample.frames[1]
        for note in (*sample.notes, *task.notes):
            counters.note(note, [task.item.path or task.item.name])
        # A tar is written in order, so features wait in memory. Assume that a quarter of them are buffered.
        task.held_bytes += feature_bytes // 4 * bool(task.name)
        if task.reused:
            writers.write([(task, Feature([], ()))])
            counters.encoded += 1
        yield task, sample
    counters.labels = [label for label in labels if label is not None]


def _keep_device_busy(prefetcher: Prefetcher, encoder: Encoder, writers: Writers, counters: Counters) -> None:
    """A GPU gets its next batch before the rank waits for the last one's results."""

    def hand_over(flights: list[InFlight]) -> None:
        results = encoder.finish(flights)
        counters.encoded += len(results)
        with counters.timing("disk_seconds"):
            writers.write(results)

    flights: list[InFlight] = []
    while True:
        signals.check()
        if flights and not (flights[0].copied and prefetcher.is_ready()):
            hand_over(flights)
            flights = []
        with counters.timing("input_seconds"):
            batch = prefetcher.next()
        previous, flights = flights, encoder.start(batch) if batch else []
        hand_over(previous)
        if batch is None:
            return
