"""The CPU time that an item costs the launching process, which must also keep a GPU supplied with kernels."""

import os
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from examples import stand_ins

from . import _inputs
from ._costs import Against, Cost, checkouts, costs
from ._machine import Folder, workspace
from ._scripts import ATTENTION, CODES, LATENTS, TEXT, path_flags
from ._tables import Table, choose, figure


class Job(NamedTuple):
    script: str
    shapes: dict[str, tuple[int, ...]]  # of the real model's feature, in 16-bit values
    batch_size: int  # the script's on a large GPU
    batches: int  # in the longer run; the shorter has a quarter of them
    image_size: int = 0
    in_tars: bool = False
    writers: int = 0  # at least; 0 leaves the workers as a run beside a GPU has them


_PYRAMID = {"prompt_embed": (128, 4096), "prompt_attention_mask": (128,), "pooled_prompt_embed": (768,)}
_FLUX = {"prompt_embed": (512, 4096), "prompt_attention_mask": (512,)}  # 4 MiB
_JOBS = {
    "latents-512": Job(LATENTS, {"mean": (4, 64, 64), "logvar": (4, 64, 64)}, 32, 64, 512),
    "latents-256": Job(LATENTS, {"mean": (4, 32, 32), "logvar": (4, 32, 32)}, 128, 32, 256),
    "codes": Job(CODES, {"codes": (2, 4 * 256)}, 64, 48, 256),
    "text": Job(TEXT, _PYRAMID, 128, 16),
    "shards": Job(LATENTS, {"latent": (8, 64, 64)}, 32, 64, 512, in_tars=True),
    "flux-shards": Job(TEXT, _FLUX, 25, 160, in_tars=True, writers=4),
    "attention": Job(ATTENTION, {"map": (4096, 4096)}, 8, 8, 512),
}
# The scripts only look at their files.
_MODELS: dict[str, Callable[[Path], Path]] = {
    LATENTS: stand_ins.vae,
    CODES: lambda folder: stand_ins.llamagen(folder / "vq.pt"),
    TEXT: stand_ins.pyramid,
    ATTENTION: stand_ins.stable_diffusion,
}


def main(
    jobs: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(_JOBS)}. Default: all.")] = None,
    against: Against = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="Take the median of this many. Checkouts take turns.")
    ] = 1,
    batches: Annotated[
        int | None, typer.Option(min=4, help="In the longer run. Default: a few seconds' worth.")
    ] = None,
    folder: Folder = None,
) -> None:
    """Run the scripts with a model that costs nothing, at a GPU's batch sizes. Needs no GPU.

    The figure is the CPU time that a run four times as long adds, over the items that it adds,
    so start-up is not in it. All of the process's threads count, and its children do not.
    `flux-shards` writes four tars of 1,000 features of 4 MiB, and needs 26 GB of disk.

    python -m benchmarks.launcher latents-512 text --against ../featcache-before
    """
    names, sides = choose(jobs, _JOBS), checkouts(against)
    table = Table()
    with workspace(folder, "cpu") as work:
        for name in names:
            job = _JOBS[name]._replace(batches=batches or _JOBS[name].batches)
            model, data = _MODELS[job.script](work / "model"), _write_data(job, work / "data")
            turns = [
                [_measure(job, checkout, model, data) for checkout in sides.values()] for _ in range(rounds)
            ]
            row, medians = {"job": name, "batch": str(job.batch_size)}, []
            for side, runs in zip(sides, zip(*turns, strict=True), strict=True):
                times = [milliseconds for milliseconds, _ in runs]
                medians.append(statistics.median(times))
                spread = f" ({figure(min(times))} to {figure(max(times))})" if rounds > 1 else ""
                row[f"ms an item, {side} checkout"] = figure(medians[-1]) + spread
                if job.writers:
                    row[f"items/s, {side}"] = figure(statistics.median(c.items / c.seconds for _, c in runs))
                    row[f"tars being written, {side}"] = str(max(cost.open_tars for _, cost in runs))
            table.add(row | ({"this ÷ other": f"{medians[1] / medians[0]:.2f}"} if against else {}))
            for made in ("model", "data"):
                shutil.rmtree(work / made)


def _write_data(job: Job, folder: Path) -> Path:
    folder.mkdir()
    count = job.batches * job.batch_size
    image = partial(_inputs.plain_image, side=job.image_size, file_bytes=_inputs.IMAGE_BYTES)
    if job.in_tars:
        suffix, content = ("txt", _caption) if job.script == TEXT else ("jpg", image)
        return _inputs.write_tars(folder, count, count // 4, lambda index: {suffix: content(index)})
    if job.script == TEXT:
        return _inputs.write_caption_list(folder / "captions.jsonl", count)
    return _inputs.write_folder(folder, ".JPEG", count, image)


def _caption(index: int) -> bytes:
    return _inputs.caption(index).encode()


def _measure(job: Job, checkout: Path, model: Path, data: Path) -> tuple[float, Cost]:
    """The milliseconds that an item costs the launching process, and what the longer run cost."""
    cores = len(os.sched_getaffinity(0))
    workers = max(2 * job.writers, cores if cores <= 4 else min(cores - 1, 15))  # as beside a GPU
    flags = [f"--num-workers={workers}"]
    flags += [f"--image-size={job.image_size}"] if job.image_size else []
    flags += ["--layout=webdataset"] if job.in_tars else []
    flags += ["--max-length=16"] if job.in_tars and job.script == TEXT else []  # one shape, as FLUX has
    quarter = 1 if job.in_tars else job.batches // 4 * job.batch_size
    limits = [["--limit=1"], [f"--limit={quarter}"], []]  # the first run does the imports
    outputs = model.parent / "outputs_flip"  # extract_vq_codes.py warns without that word
    runs = [
        [*path_flags(job.script, model, data, outputs / str(number)), *flags, *limit]
        for number, limit in enumerate(limits)
    ]
    _, short, long = costs(checkout, job.script, job.shapes, job.batch_size, runs)
    shutil.rmtree(outputs)
    return 1000 * (long.cpu_seconds - short.cpu_seconds) / (long.items - short.items), long


if __name__ == "__main__":
    typer.run(main)
