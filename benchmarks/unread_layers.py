"""What leaving out a language model's unread layers saves, in time and in memory."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from common.pipelines import TextPipeline
from common.pipelines.language_model import shortened
from examples import stand_in_pipelines

from ._machine import describe
from ._tables import Table, figure


def main(
    size: Annotated[str, typer.Option(help="Of the stand-ins: tiny, small (512 wide) or real.")] = "small",
    rounds: Annotated[int, typer.Option(min=1, help="Take the median of this many.")] = 15,
) -> None:
    """Encode one caption with stand-ins for FLUX.2's encoders, on the CPU. Whole and shortened take turns.

    python -m benchmarks.unread_layers
    """
    transformers.utils.logging.disable_progress_bar()
    print(describe("cpu", Path.cwd()))
    table = Table()
    for kind in ("Flux2", "Flux2Klein"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = stand_in_pipelines.pipeline(scratch, kind, size=size)
            pipeline, encoder = TextPipeline(scratch), folder / "text_encoder"
            whole = getattr(transformers, transformers.AutoConfig.from_pretrained(encoder).architectures[0])
            classes = whole, shortened(whole, pipeline._layers["text_encoder"])
            models = [each.from_pretrained(encoder) for each in classes]
            turns = [[_seconds(model, pipeline.max_length) for model in models] for _ in range(rounds)]
        times = [1000 * statistics.median(side) for side in zip(*turns, strict=True)]
        layers = [model.get_decoder().layers for model in models]
        memory = [sum(weight.nbytes for weight in each.parameters()) / 1e6 for each in layers]
        table.add(
            {
                "pipeline": kind,
                "layers": f"{len(layers[1])} of {len(layers[0])}",
                "all, ms": figure(times[0]),
                "shortened, ms": figure(times[1]),
                "ratio": f"{times[0] / times[1]:.2f}×",
                "the layers' MB": f"{figure(memory[1])} of {figure(memory[0])}",
            }
        )


@torch.inference_mode()
def _seconds(model: Any, tokens: int) -> float:
    """Of the decoder alone: a head's logits are never computed."""
    started = time.perf_counter()
    model.get_decoder()(torch.ones(1, tokens, dtype=torch.long), use_cache=False, output_hidden_states=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    typer.run(main)
