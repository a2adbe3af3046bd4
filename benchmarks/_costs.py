"""What a script costs, in this checkout or another, when its model costs nothing."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from ._processes import ROOT, run_python

Against = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="Another checkout, to measure beside this.")
]


class Cost(NamedTuple):
    """The cost of one run, without Python's start and the import of torch."""

    items: int  # that reached the model
    seconds: float
    cpu_seconds: float  # of the launching process, with its threads and without its children
    peak: int  # resident bytes of that process
    worker_peak: int  # of its largest child
    open_tars: int  # the most that were being written at one time
    temporary_bytes: int  # the most that files without a name took on the disk


def checkouts(against: Path | None) -> dict[str, Path]:
    """The checkouts to measure, by their names in a table."""
    if against and not (against / "common/recipe.py").is_file():
        raise typer.BadParameter(f"{against} is not a checkout of featcache: it has no common/recipe.py.")
    return ({"other": against.resolve()} if against else {}) | {"this": ROOT}


def costs(
    checkout: Path,
    script: str,
    shapes: Mapping[str, Sequence[int]],
    batch_size: int,
    runs: Sequence[Sequence[str]],
    rate: float = 0,
) -> list[Cost]:
    """Run the script with each list of flags in turn. `shapes` are those of an item's 16-bit feature.

    With a `rate`, in items a second, the model sleeps as if a GPU were computing.
    """
    order = {"script": script, "shapes": shapes, "batch_size": batch_size, "runs": runs, "rate": rate}
    driver = Path(__file__).with_name("_free_model.py")
    # One thread, as under torchrun: idle ones would spin, and count as work.
    variables = {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    return [Cost(**each) for each in run_python([driver, json.dumps(order)], variables).measured]
