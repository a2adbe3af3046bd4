"""Each script beside a plain program that follows the original's recipe, from disk to disk."""

import re
import traceback
from typing import Annotated

import torch
import typer

from ._jobs import JOBS, Device, Job, Setting
from ._machine import Folder, disk_rate, workspace
from ._outputs import Features, difference
from ._processes import Failed
from ._sides import Bench, Side
from ._tables import Table, choose, figure, note, size

_DISK_TEST_BYTES = {"gpu": 2 << 30, "cpu": 512 << 20, "tiny": 16 << 20}
_LEGEND = """
- Weights are random. Rates are items a second, from the end of the warm-up to the last file.
- A cell with two figures gives the baseline's, then ours.
- Start-up is the time by which a run is longer than its items at that rate.
- Memory is at its peak: the PSS of all processes on the host, and PyTorch's tensors on the device.
- A difference or error is relative, in the L2 norm. For VQ codes it is the share that differ."""


def main(
    jobs: Annotated[
        list[str] | None, typer.Argument(help=f"Some of {', '.join(JOBS)}. Default: all.")
    ] = None,
    setting: Annotated[Setting | None, typer.Option(help="Default: gpu if there is one, else cpu.")] = None,
    baseline: Annotated[bool, typer.Option(help="Without it, our outputs are compared with float32.")] = True,
    reference: Annotated[bool, typer.Option("--reference", help="Compare both sides with float32.")] = False,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Also run the SD VAE's baseline under torch.compile.")
    ] = False,
    model_alone: Annotated[
        bool | None, typer.Option(help="Also time our model without input or output. Default: on a GPU.")
    ] = None,
    folder: Folder = None,
    device: Annotated[
        Device | None, typer.Option(help="Default: cuda for the gpu setting, else cpu.")
    ] = None,
) -> None:
    """Time each script beside a baseline, on real architectures with random weights. Needs no network.

    It exits with 1 if a job fails, gives up a fast path, or has outputs that rounding does not explain.

    python -m benchmarks.speed vae t5 --setting cpu
    """
    names = list(JOBS) if jobs == ["all"] else choose(jobs, JOBS)
    setting = setting or ("gpu" if torch.cuda.is_available() else "cpu")
    device = device or ("cuda" if setting == "gpu" else "cpu")
    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise typer.BadParameter("PyTorch finds no GPU here. Use --setting cpu.")
    table, remarks, failed = Table(), [], []
    with workspace(folder, device) as work:
        disk = disk_rate(work, _DISK_TEST_BYTES[setting])
        print(f"The disk takes {size(disk)}/s.", flush=True)
        bench = Bench(work, setting, device)
        try:
            for name in names:
                job = JOBS[name]
                try:
                    ours = bench.ours(job, model_alone=on_gpu if model_alone is None else model_alone)
                    remarks += [f"- {name}: {line}" for line in _notable(ours.printed, on_gpu)]
                    theirs = [bench.baseline(job)] if baseline and job.baseline else []
                    agree = theirs and difference(ours.features, theirs[0].features) <= job.limit
                    exact = bench.reference(job) if job.baseline and (reference or not agree) else None
                    if exact and not theirs and not difference(ours.features, exact) <= job.limit:
                        theirs = [bench.baseline(job)]  # to see how badly this model rounds
                    table.add(_row(name, [*theirs, ours], exact, disk, on_gpu))
                    _require_right(job, ours, theirs, exact)
                    if compiled and job.baseline == "vae_latents":
                        sides = [bench.baseline(job, compiled=True), ours]
                        table.add(_row(f"{name}, torch.compile", sides, exact, disk, on_gpu))
                except Exception:  # the other jobs' figures are still worth having
                    note(f"{name} FAILED. {traceback.format_exc()}")
                    failed.append(name)
        finally:  # also when a time limit interrupts it
            print("\n".join([_LEGEND, *remarks]))
    if failed:
        note(f"Failed: {', '.join(failed)}.")
        raise typer.Exit(1)


def _require_right(job: Job, ours: Side, baselines: list[Side], exact: Features | None) -> None:
    """Some models round badly, so ours may be a few times as far from float32 as the baseline is."""
    if "from here on" in ours.printed:
        raise Failed(f"A fast path was given up:\n{ours.printed}")
    if exact:
        allowed = max([job.limit, *(3 * difference(side.features, exact) for side in baselines)])
        if not (error := difference(ours.features, exact)) <= allowed:  # NaN fails too
            raise Failed(f"Our outputs differ from float32 by {error:.1e}, and the limit is {allowed:.1e}.")


def _row(name: str, sides: list[Side], exact: Features | None, disk: float, on_gpu: bool) -> dict[str, str]:
    """`sides` are the baseline, if it was run, and ours."""
    baseline, ours = sides[0] if len(sides) > 1 else None, sides[-1]
    row = {
        "job": name,
        "baseline": figure(baseline.rate) if baseline else "",
        "ours": figure(ours.rate),
        "ratio": f"{ours.rate / baseline.rate:.2f}×" if baseline else "",
    }
    if on_gpu:
        row["GPU busy"] = ", ".join("?" if s.gpu_busy is None else f"{s.gpu_busy:.0%}" for s in sides)
    if ours.model_rate:
        row["our model alone"] = figure(ours.model_rate)
        row["of the model's rate"] = f"{ours.rate / ours.model_rate:.0%}"
    row["of the disk's rate"] = f"{ours.rate * ours.item_bytes / disk:.0%}"
    row["start-up"] = ", ".join(f"{side.start_up:.0f} s" for side in sides)
    row["host memory"] = ", ".join(size(side.host_bytes) for side in sides)
    if on_gpu:
        row["device memory"] = ", ".join(size(side.device_bytes) for side in sides)
    row["difference"] = f"{difference(ours.features, baseline.features):.1e}" if baseline else ""
    row["error to float32"] = ", ".join(f"{difference(side.features, exact):.1e}" for side in sides if exact)
    return row


def _notable(printed: str, on_gpu: bool) -> list[str]:
    """What explains a low figure: the run's limit, a batch that did not fit, a fast path not taken."""
    pattern = r"^The device computed .*|^Warning: (?!Stand-ins).*" + (
        "|^.*: plain PyTorch.*" if on_gpu else ""
    )
    return re.findall(pattern, printed, re.MULTILINE)


if __name__ == "__main__":
    typer.run(main)
