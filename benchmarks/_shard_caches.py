"""Shard caches with made-up features, written by the extractors' own layout."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np

from common.hashes import hash_text
from common.items import Item, RowId, Task
from common.layouts.webdataset import TarShards

SCALE = 0.18215


def write_cache(root: Path, count: int, per_shard: int, members: Callable[[int], dict[str, bytes]]) -> None:
    """As from a folder of `count` images. `members` gives a sample's, by its number."""
    layout = TarShards(root, members=lambda _: {}, facts={"scaling_factor": SCALE})
    layout.attach("", "", 0)
    finished = []
    for first in range(0, count, per_shard):
        shard, numbers = f"{first // per_shard:05}.tar", range(first, min(first + per_shard, count))
        sink = layout.sink(Task(Item(""), shard))
        for position, number in enumerate(numbers):
            key = f"n{number // 1000:08}/{number:09}"
            task = Task(Item(""), shard, position=position, name=key, row_id=RowId(*[hash_text(key)] * 2))
            given = members(number).items()
            task.kept = {suffix: data for suffix, data in given if not suffix.endswith(".npy")}
            task.reused = {suffix: data for suffix, data in given if suffix.endswith(".npy")}
            task.metadata = {"original_size": (375, 500), "crop_top_left": (0, 42)}
            sink.add(task, {})
        finished.append((Item(shard), len(numbers), sink.seal().digest))
    for name, content in layout.index(finished, len(finished), ready=True).items():
        (root / name).write_bytes(content)


def npy(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, values.astype(np.float16))
    return file.getvalue()
