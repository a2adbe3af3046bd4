"""What a rank has done so far, and what has failed. Rank 0 adds these up for the bar and the summary."""

import json
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .. import atomic
from ..items import Item
from ..messages import NAMES_SHOWN, log

_FAILURES_PRINTED = 20
NO_CAPTION, NO_LABEL = "Samples without a caption", "Samples without a label"


@dataclass
class Counters:
    to_do: int = 0  # of the whole job; only rank 0 counts them
    done: int = 0
    samples: int = 0  # in the items done; more than one for a shard
    encoded: int = 0  # samples handed to the writers
    opened: int = 0  # shards whose first sample has been read
    in_opened: int = 0  # the samples that those have in all
    reused: int = 0  # of `samples`: their features came from the shards that they replace
    frames: int = 0  # of the videos that gave only their first clip
    frames_used: int = 0
    skipped: int = 0
    skipped_samples: int = 0
    failed: int = 0  # items, or samples of a shard
    failed_items: int = 0  # of those to do
    bytes: int = 0
    encoding: int = 0  # ranks whose model is loaded
    working_seconds: float = 0.0
    longest_seconds: float = 0.0  # the same, but of the slowest rank once added up
    device_seconds: float = 0.0  # by the device's own clock
    input_seconds: float = 0.0  # waiting for a batch
    disk_seconds: float = 0.0  # waiting for the writers
    device_bytes: int = 0  # at the peak
    labels: list[int] = field(
        default_factory=list
    )  # the distinct ones in this run's shards, once it has ended
    notes: dict[str, tuple[int, list[str]]] = field(default_factory=dict)  # how often, and the first names

    def note(self, text: str, names: list[str], count: int = 1) -> None:
        before, known = self.notes.get(text, (0, []))
        self.notes[text] = before + count, (known + names)[:NAMES_SHOWN]

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            setattr(self, name, getattr(self, name) + time.perf_counter() - start)

    @property
    def samples_to_do(self) -> int:
        """It assumes that the shards to come are as large as those so far."""
        return round(self.in_opened * max(1, self.to_do / self.opened)) if self.opened else 0

    def snapshot(self) -> dict[str, Any]:
        return {**vars(self), "notes": dict(self.notes)}

    @classmethod
    def total(cls, snapshots: Iterable[dict[str, Any]]) -> "Counters":
        total = cls()
        for snapshot in snapshots:
            for name in (each.name for each in fields(cls) if each.name not in ("notes", "labels")):
                merge = max if name in ("device_bytes", "longest_seconds") else sum
                setattr(total, name, merge([getattr(total, name), snapshot[name]]))
            total.labels = sorted({*total.labels, *snapshot["labels"]})
            for text, (count, names) in snapshot["notes"].items():
                total.note(text, names, count)
        return total


class Failures:
    """Reports and counts what fails in one rank. It lists that in a file, and rank 0 joins the files."""

    def __init__(self, record_folder: Path, subset: tuple[int, int], rank: int, counters: Counters) -> None:
        stem = "failures" if subset[1] == 1 else f"failures.{subset[0]}-of-{subset[1]}"
        self.path = record_folder / f"{stem}.jsonl"
        self._own = record_folder / f"{stem}.rank-{rank}.jsonl"
        self._whole_job = subset[1] == 1
        self._counters = counters
        self._lock = threading.Lock()

    def clear(self) -> None:
        """They are all tried again, so an earlier run's list says nothing of this one."""
        earlier = self.path.parent.glob("failures*.jsonl") if self._whole_job else [self.path, *self._parts()]
        for path in earlier:
            path.unlink(missing_ok=True)

    def add(self, item: Item, cause: str) -> None:
        line = json.dumps({"key": item.key, "input": item.name, "row": item.row, "cause": cause})
        with self._lock:
            self._counters.failed += 1
            if self._counters.failed <= _FAILURES_PRINTED:
                log.error(f"Failed: {item.name}: {cause}")
            with self._own.open("a") as file:
                file.write(line + "\n")

    def join(self) -> None:
        if parts := self._parts():
            atomic.write(self.path, b"".join(path.read_bytes() for path in parts))
            for path in parts:
                path.unlink()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), self.path.open() as file:
            for line in file:
                with suppress(ValueError):  # cut short by a kill
                    yield json.loads(line)

    def _parts(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{self.path.stem}.rank-*.jsonl"))
