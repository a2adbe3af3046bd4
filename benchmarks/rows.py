"""What computing a language model's repeated rows once saves: `--pipeline` here and in another checkout."""

from pathlib import Path
from typing import Annotated

import typer

from ._costs import checkouts
from ._jobs import JOBS, Device, Setting, Size
from ._machine import Folder, workspace
from ._outputs import Features
from ._sides import Bench
from ._tables import Table, choose, figure, size

# The timed captions for this checkout and for the other, which may be far slower.
_CAPTIONS = {
    "Flux2": (500, 40),
    "HunyuanVideo": (800, 800),
    "HunyuanVideo15": (800, 800),
    "HunyuanImage": (1500, 100),
    "QwenImage": (800, 800),
    "Sana": (800, 100),
}
_WARM_UP = 8


def main(
    against: Annotated[Path, typer.Option(exists=True, file_okay=False, help="The other checkout.")],
    pipelines: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(_CAPTIONS)}.")] = None,
    setting: Annotated[Setting, typer.Option(help="The models are 512 wide for cpu.")] = "cpu",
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
            before, now = bench.in_checkout(job, other), bench.ours(job, model_alone=False)
            if "from here on" in before.printed + now.printed:
                raise SystemExit(f"A fast path was given up:\n{before.printed}{now.printed}")
            table.add(
                {
                    "pipeline": kind,
                    "other, captions/s": figure(before.rate),
                    "this, captions/s": figure(now.rate),
                    "ratio": f"{now.rate / before.rate:.2f}×",
                    "worst row's error": f"{_worst_row(now.features, before.features):.1e}",
                    "a caption on disk": f"{size(before.item_bytes)}, {size(now.item_bytes)}",
                }
            )


def _worst_row(features: Features, reference: Features) -> float:
    rows = reference["prompt_embeds"].double()
    return float(((features["prompt_embeds"] - rows).norm(dim=-1) / rows.norm(dim=-1)).max())


if __name__ == "__main__":
    typer.run(main)
