"""How the loop's time and memory, and the PixArt loader's memory, grow with the number of items."""

import json
import re
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, NamedTuple

import psutil
import typer
from PIL import Image

from . import _machine
from ._inputs import caption
from ._processes import Failed, Run, run_python, worker_memory
from ._tables import note, print_table, size

_SMALL = 5000  # enough to fill the loop's queues, whose memory does not grow with the items
_LEGEND = """\
- One rank on the CPU, default flags, 4 x 4 px PNG files that were just written.
- The times of the three runs are whole processes', with Python's start and the import of torch.
- Bytes an item are resident memory above the first row's, over the items above the first row's.
  Steady is the median while the workers run.
- A worker's memory is the most that any one shared with no other process (USS)."""


class Memory(NamedTuple):
    steady: float
    peak: int
    worker: int


class Measured(NamedTuple):
    items: int
    times: dict[str, str]
    first_run: Memory
    rerun: Memory
    loader: Memory
    row_bytes: float


def main(
    more: Annotated[list[int] | None, typer.Argument(hidden=True)] = None,  # --items takes several values
    items: Annotated[
        list[int] | None, typer.Option(metavar="N...", help="The counts. Default: 100000 1000000.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Work on this disk. Default: TMPDIR.")
    ] = None,
) -> None:
    """Run a trivial extractor over many tiny images. A million take two million inodes and 9 GB.

    python -m benchmarks.scale --items 100000 1000000
    """
    counts = sorted({*(items or ()), *(more or ())}) or [100_000, 1_000_000]
    if counts[0] < 4:
        raise typer.BadParameter("Give --items counts of 4 or more.")
    counts.insert(0, min(_SMALL, counts[0] // 4))
    results = []
    with tempfile.TemporaryDirectory(prefix="featcache-scale-", dir=folder) as scratch:
        work = Path(scratch).resolve()
        for before, count in zip([0, *counts], counts, strict=False):
            note(f"{count:,} items")
            _add_images(work / "images", range(before, count))
            results.append(_measure(work, count))
        print(f"{_machine.describe('cpu', work)}\n")
        _print_report(results)


def _add_images(folder: Path, indices: range) -> None:
    """With names as long as ImageNet's, and no two alike."""
    for index in indices:
        path = folder / _image_name(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (4, 4), index.to_bytes(48)).save(path)


def _image_name(index: int) -> str:
    return f"n{index // 1000:08d}/n{index // 1000:08d}_{index:07d}.png"


def _measure(work: Path, count: int) -> Measured:
    shutil.rmtree(work / "cache", ignore_errors=True)
    first = _extract(work, f"{count:,} done, 0 skipped, 0 failed")
    rerun = _extract(work, f"0 done, {count:,} skipped, 0 failed")
    check = _extract(work, "0 missing, 0 stale, 0 damaged", "--check")
    runs = {"first run": first, "rerun": rerun, "`--check`": check}
    times = {"listing": f"{_printed(first, 'Listing seconds'):.2f} s"}
    times |= {name: f"{run.seconds:.1f} s" for name, run in runs.items()}
    times["loaded the model"] = ", ".join(name for name, run in runs.items() if "Model loaded." in run.output)
    return Measured(count, times, _memory(first), _memory(rerun), *_measure_loader(work, count))


def _extract(work: Path, expected: str, *flags: str) -> Run[tuple[int, int]]:
    def read(process: psutil.Process) -> tuple[int, int]:
        return process.memory_info().rss, worker_memory(process)

    arguments = ["--data-path", work / "images", "--output", work / "cache", "--device", "cpu", *flags]
    run = run_python(["-m", "benchmarks._trivial_extractor", *arguments], read, every=0.2)
    if f": {expected}" not in run.output:
        raise Failed(f"Expected '{expected}' in:\n{run.output}")
    return run


def _printed(run: Run, name: str) -> float:
    [value] = re.findall(rf"^{name}: (.*)", run.output, re.MULTILINE)
    return float(value)


def _memory(run: Run[tuple[int, int]]) -> Memory:
    peak = int(_printed(run, "Peak memory"))
    working = [rank for rank, worker in run.readings if worker] or [peak]  # too short a run to be seen
    return Memory(statistics.median(working), peak, max(worker for _, worker in run.readings))


def _measure_loader(work: Path, count: int) -> tuple[Memory, float]:
    path = work / "InternData/data_info.json"
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        for index in range(count):
            row = {"path": _image_name(index), "prompt": caption(index), "height": 375, "width": 500}
            file.write(("," if index else "[") + json.dumps(row | {"ratio": 0.75}))
        file.write("]")
    run = run_python(["-m", "benchmarks._loader_memory", path.parent], lambda _: None, every=1)
    found = json.loads(run.output.splitlines()[-1])
    if found.pop("items") != count:
        raise Failed(f"InternalDataSigma did not list all {count:,} items.")
    return Memory(**found), path.stat().st_size / count


def _print_report(results: list[Measured]) -> None:
    small = results[0]

    def memory_row(result: Measured, what: str, field: str) -> dict[str, str]:
        memory, base = getattr(result, field), getattr(small, field)
        row = {"memory of": what, "items": f"{result.items:,}", "peak": size(memory.peak)}
        for name in ("steady", "peak"):
            more, items = getattr(memory, name) - getattr(base, name), result.items - small.items
            row[f"bytes an item, {name}"] = f"{more / items:,.0f}" if items else ""
        return row | {"a worker's own": size(memory.worker)}

    print_table([{"items": f"{result.items:,}", **result.times} for result in results])
    subjects = {"the first run": "first_run", "the rerun": "rerun", "InternalDataSigma": "loader"}
    print_table([memory_row(result, *subject) for subject in subjects.items() for result in results])
    print(_LEGEND)
    print(f"- The loader's list has {results[-1].row_bytes:.0f} bytes of JSON a row, most of it a caption.")


if __name__ == "__main__":
    typer.run(main)
