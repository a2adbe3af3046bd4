"""What the record and its safeguards cost: hashes of input and output, stats, flush, rename, journal."""

import os
import shutil
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from common._record.journal import Journal
from common._run import feed
from common._run.tally import Tally
from common._run.writer import Writer
from common.items import Item
from common.layouts import Files, _Task

from . import _machine
from ._inputs import write_jpeg
from ._settings import SETTINGS, SettingName
from ._sides import Bench
from ._tables import figure, note, print_table, size
from ._without_record import without_record

_MOST_ITEMS = 2000
_BUDGET = 0.03
_LAYOUTS = {  # whether an item has an input file, and the sizes of its outputs
    "ddt, 512 px": (True, [2 * 4 * 64 * 64 * 2]),
    "PixArt latents, 512 px": (True, [8 * 64 * 64 * 4]),
    "VQ codes, 256 px flip": (True, [2 * 256 * 8 + 128, 8 + 128]),
    "VQ codes, 384 px ten-crop": (True, [10 * 576 * 8 + 128, 8 + 128]),
    "pyramid text": (False, [128 * 4096 * 2]),
    "pixart-alpha text": (False, [120 * 4096 * 4]),
    "pixart-sigma text": (False, [300 * 4096 * 2]),
    "attention map, uncompressed": (True, [4096 * 4096 * 2]),
    "a tar shard of 1,000 latents": (False, [1000 * 8 * 64 * 64 * 2]),
}
_LEGEND = f"""\
- Times are an item's: medians of rounds that take turns, through the loop's writer threads.
- Plain writes end in the page cache. The kernel's later work on them is not in their CPU time, and is
  in their wall time only "once synced".
- The writers work beside the model. So the record costs a run its CPU time, where no core is idle, and
  its wall time only as the run nears the rate that the writers can keep up.
- The last column is the rate at which the added CPU time is {_BUDGET:.0%} of one core.
- The shard's row is for its output alone, written in one piece."""


class Cost(NamedTuple):
    """Seconds an item."""

    cpu: float
    wall: float
    synced: float


def main(
    job: Annotated[
        str, typer.Option(help="The job to run whole, of benchmarks.speed's; or none.")
    ] = "t5-zero",
    setting: Annotated[SettingName, typer.Option(help="That job's size.")] = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="Times to measure each side.")] = 5,
    folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Work on this disk. Default: TMPDIR.")
    ] = None,
) -> None:
    """Read and write each layout's files with and without the record; then run a script both ways.

    python -m benchmarks.bookkeeping
    """
    chosen = SETTINGS[setting]
    if job not in (*chosen.jobs, "none"):
        raise typer.BadParameter(f"There is no job {job}. Choose from {', '.join(chosen.jobs)}, none.")
    with tempfile.TemporaryDirectory(prefix="featcache-bookkeeping-", dir=folder) as scratch:
        work = Path(scratch).resolve()
        print(f"{_machine.describe(chosen.device, work)}\n")
        budget = chosen.disk_test_bytes // 2
        print_table([_layout_row(work, name, budget, rounds) for name in _LAYOUTS])
        print(f"{_LEGEND}\n", flush=True)
        if job != "none":
            _compare_runs(Bench(work, chosen), setting, job, rounds)


def _layout_row(work: Path, name: str, budget: int, rounds: int) -> dict[str, str]:
    note(name)
    has_input, sizes = _LAYOUTS[name]
    count = max(1, min(budget // sum(sizes), budget >> 17, _MOST_ITEMS))
    items = [_item(work, index, has_input) for index in range(count)]
    contents = [os.urandom(each) for each in sizes]
    costs: dict[bool, list[Cost]] = {False: [], True: []}
    for recorded in _turns(rounds):
        with nullcontext() if recorded else without_record():
            costs[recorded].append(_read_and_write(items, contents, work / "output"))
    plain, safe = (Cost(*map(statistics.median, zip(*each, strict=True))) for each in costs.values())
    added = safe.cpu - plain.cpu
    return {
        "layout": name,
        "files": " + ".join(map(size, sizes)),
        "CPU, plain": _milliseconds(plain.cpu),
        "CPU, recorded": _milliseconds(safe.cpu),
        "wall, plain": _milliseconds(plain.wall),
        "wall, plain once synced": _milliseconds(plain.synced),
        "wall, recorded": _milliseconds(safe.wall),
        "items/s the writers keep up": figure(1 / safe.wall),
        f"items/s at {_BUDGET:.0%} of a core": figure(_BUDGET / added) if added > 0 else "any",
    }


def _turns(rounds: int) -> list[bool]:
    """Without, with, with, without and so on, so that a drift in the machine's speed favours neither."""
    return ([False, True, True, False] * rounds)[: 2 * rounds]


def _item(work: Path, index: int, has_input: bool) -> Item:
    if not has_input:
        return Item(str(index), text=f"caption {index}")
    path = work / f"images/{index}.JPEG"
    if not path.exists():
        write_jpeg(path, index)
    return Item(str(index), str(path))


def _read_and_write(items: list[Item], contents: list[bytes], output: Path) -> Cost:
    """The loop's own reader, writer and journal, with nothing decoded or encoded between them."""
    layout = Files(
        output, "cost", lambda *_: contents, lambda key: [f"{n}/{key}" for n in range(len(contents))]
    )
    journal, tally = Journal(layout.record_folder, "0"), Tally()
    os.sync()
    cpu_started, started = time.process_time(), time.perf_counter()
    with layout._flusher, Writer(layout, tally, journal.append, lambda *_: None) as writer:
        for item in items:
            writer.write(_Task(item, identity=feed.read_input(item)[1]), {})
    cpu, wall = time.process_time() - cpu_started, time.perf_counter() - started
    os.sync()
    synced = time.perf_counter() - started
    shutil.rmtree(output)
    return Cost(cpu / tally.done, wall / tally.done, synced / tally.done)


def _compare_runs(bench: Bench, setting: SettingName, name: str, rounds: int) -> None:
    job = SETTINGS[setting].jobs[name]
    rates: dict[bool, list[float]] = {False: [], True: []}
    for recorded in _turns(rounds):
        note(f"{name}, {'with' if recorded else 'without'} the record")
        rates[recorded].append(bench.ours(job, [] if recorded else ["-m", "benchmarks._without_record"]).rate)
    plain, safe = map(statistics.median, rates.values())
    print_table(
        [
            {
                f"{name}, {setting} setting ({job.model})": "recorded" if recorded else "plain",
                "items/s, median": figure(statistics.median(each)),
                "each run": ", ".join(map(figure, each)),
            }
            for recorded, each in rates.items()
        ]
    )
    print(f"By the medians, the record changes the throughput by {safe / plain - 1:+.1%}.")


def _milliseconds(seconds: float) -> str:
    return f"{figure(1000 * seconds)} ms"


if __name__ == "__main__":
    typer.run(main)
