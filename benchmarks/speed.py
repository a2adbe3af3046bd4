"""Each script beside a plain program that follows the original's recipe, from disk to disk."""

import tempfile
import time
import traceback
from pathlib import Path
from typing import Annotated

import torch
import typer

from . import _flops, _machine
from ._processes import Failed
from ._settings import SETTINGS, Setting, SettingName
from ._sides import Bench
from ._speed_report import Result, print_report
from ._tables import note

_JOBS = list(SETTINGS["gpu"].jobs)


def main(
    jobs: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(_JOBS)}. Default: all.")] = None,
    setting: Annotated[
        SettingName | None, typer.Option(help="Default: gpu if there is one, else cpu.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Work on this disk. Default: TMPDIR.")
    ] = None,
) -> None:
    """Time each script beside a baseline, on real architectures with random weights. Needs no network.

    python -m benchmarks.speed vae t5 --setting cpu
    """
    if unknown := [name for name in jobs or () if name not in _JOBS]:
        raise typer.BadParameter(f"There is no job {unknown[0]}. Choose from {', '.join(_JOBS)}.")
    if setting == "gpu" and not torch.cuda.is_available():
        raise typer.BadParameter("PyTorch finds no GPU here. Use --setting cpu.")
    chosen = SETTINGS[setting or ("gpu" if torch.cuda.is_available() else "cpu")]
    started, results, failures = time.monotonic(), [], list[str]()
    with tempfile.TemporaryDirectory(prefix="featcache-speed-", dir=folder) as scratch:
        work = Path(scratch).resolve()
        ceiling = _machine.matmul_rate(chosen.device)
        disk = _machine.disk_rate(work, chosen.disk_test_bytes)
        bench = Bench(work, chosen)
        for name in jobs or _JOBS:
            try:
                results.append(_compare(name, bench, chosen, failures))
            except Exception:  # the other jobs' figures are still worth having
                failures.append(f"{name} failed. {traceback.format_exc()}")
        print(_machine.describe(chosen.device, work))
    print_report(results, chosen, ceiling, disk)
    note("\n".join([*failures, f"The benchmark took {time.monotonic() - started:.0f} s."]))
    if failures:
        raise typer.Exit(1)


def _compare(name: str, bench: Bench, setting: Setting, failures: list[str]) -> Result:
    job = setting.jobs[name]
    note(f"{name}: baseline")
    baselines = {"baseline": bench.baseline(job)}
    note(f"{name}: ours")
    ours = bench.ours(job)
    if job.kind == "vae_latents" and setting.compiles:
        note(f"{name}: baseline under torch.compile")
        try:
            baselines["torch.compile"] = bench.baseline(job, compiled=True)
        except Failed as failure:  # it needs a compiler, which the rest does not
            failures.append(f"{name} under torch.compile failed. {failure}")
    reference = bench.reference(job) if setting.has_reference else None
    return Result(name, job, _flops.per_item(job, bench.inputs.model(job)), ours, baselines, reference)


if __name__ == "__main__":
    typer.run(main)
