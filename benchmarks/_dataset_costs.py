"""Open two joined shard caches, read from them, and print the time and the memory as JSON."""

import json
import os
import sys
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from datasets import BucketBatchSampler, ShardDataset, ShardReader

_BATCH, _BATCHES, _ROUNDS = 50, 100, 5


def _seconds_to_read(batches: Iterable[Any]) -> float:
    started = time.perf_counter()
    for _ in islice(batches, _BATCHES):
        pass
    return time.perf_counter() - started


def _own_memory(_items: object) -> int:
    return int(psutil.Process().memory_full_info().uss)


def _set_page_cache(roots: tuple[str, str], pattern: str, state: str) -> None:
    for path in (path for root in roots for path in Path(root).glob(pattern)):
        with path.open("rb") as file:
            if state == "warm":
                file.read()
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(latents: str, text: str, state: str) -> None:
    """`state` is that of the page cache, "warm" or "cold"."""
    torch.set_num_threads(1)
    _set_page_cache((latents, text), "*.npy", state)
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    joined = ShardDataset([latents, text])
    opening, added = time.perf_counter() - started, psutil.Process().memory_info().rss - before
    sampler = BucketBatchSampler(joined, _BATCH)
    workers = DataLoader(
        joined, batch_sampler=sampler, collate_fn=_own_memory, num_workers=1, multiprocessing_context="fork"
    )
    found = {"opening": opening, "added": added, "worker": max(islice(workers, _BATCHES))}

    single = ShardDataset(latents)
    sides = {
        "reader": iter(ShardReader(latents, _BATCH)),
        "single": iter(DataLoader(single, _BATCH, shuffle=True)),
        "joined": iter(DataLoader(joined, _BATCH, shuffle=True)),
    }
    _set_page_cache((latents, text), "*.tar", state)
    rounds = [[_seconds_to_read(side) for side in sides.values()] for _ in range(_ROUNDS)]
    rates = _BATCH * _BATCHES / torch.tensor(rounds).median(0).values
    print("Measured:", json.dumps(found | dict(zip(sides, rates.tolist(), strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
