"""What computing a language model's repeated rows once saves: `--pipeline` here and in another checkout."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from ._costs import checkouts
from ._jobs import JOBS, Device, Setting, Size
from ._machine import Folder, workspace
from ._outputs import Features
from ._sides import Bench
from ._tables import Table, choose, figure, size

# The timed captions for this checkout and for the other. On a CPU, each side takes about a minute.
_CAPTIONS = {
    "Flux2": (500, 48),
    "HunyuanVideo": (2400, 800),
    "HunyuanVideo15": (2400, 800),
    "HunyuanImage": (2400, 100),
    "QwenImage": (2400, 1400),
    "Sana": (1600, 140),
}
_WARM_UP = 8


def main(
    against: Annotated[Path, typer.Option(exists=True, file_okay=False, help="The other checkout.")],
    pipelines: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(_CAPTIONS)}.")] = None,
    setting: Annotated[Setting, typer.Option(help="The models are 512 wide for cpu.")] = "cpu",
    rounds: Annotated[
        int, typer.Option(min=1, help="Take the median of this many. Checkouts take turns.")
    ] = 3,
    folder: Folder = None,
) -> None:
    """Run the text script of both checkouts, from disk to disk, on stand-ins with templates of real lengths.

    python -m benchmarks.rows --against ../featcache-before
    """
    other, table = checkouts(against)["other"], Table()
    device: Device = "cuda" if setting == "gpu" else "cpu"
    with workspace(folder, device) as work:
        bench = Bench(work, setting, device)
        for kind in choose(pipelines, _CAPTIONS):
            ours, others = ((_WARM_UP, count) for count in _CAPTIONS[kind])
            job = JOBS["z-image"]._replace(
                model=kind, cpu=Size("small", (), ours, others), gpu=Size("real", (), ours, others)
            )
            turns = [
                (bench.in_checkout(job, other), bench.ours(job, model_alone=False)) for _ in range(rounds)
            ]
            rates = [statistics.median(side.rate for side in sides) for sides in zip(*turns, strict=True)]
            ratios, (before, now) = [new.rate / old.rate for old, new in turns], turns[0]
            if "from here on" in before.printed + now.printed:
                raise SystemExit(f"A fast path was given up:\n{before.printed}{now.printed}")
            ratio, lowest, highest = (figure(pick(ratios)) for pick in (statistics.median, min, max))
            table.add(
                {
                    "pipeline": kind,
                    "other, captions/s": figure(rates[0]),
                    "this, captions/s": figure(rates[1]),
                    "ratio": f"{ratio}× ({lowest} to {highest})",
                    "worst row's error": f"{_worst_row(now.features, before.features):.1e}",
                    "a caption on disk": f"{size(before.item_bytes)}, {size(now.item_bytes)}",
                }
            )


def _worst_row(features: Features, reference: Features) -> float:
    rows = reference["prompt_embeds"].double()
    return float(((features["prompt_embeds"] - rows).norm(dim=-1) / rows.norm(dim=-1)).max())


if __name__ == "__main__":
    typer.run(main)
