"""The memory that each video autoencoder needs for its own standard clip, and what a still costs."""

import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch.utils.flop_counter import FlopCounterMode

from common import autoencoders
from common.devices import Compute
from examples import stand_ins

from ._tables import Table, choose, figure

# A model's name, its kind of stand-in, and the frames, height and width that its makers use.
CLIPS = {
    "wan-480p": ("Wan 2.1", "wan", (81, 480, 832)),
    "wan-720p": ("Wan 2.1", "wan", (81, 720, 1280)),
    "wan2.2": ("Wan 2.2's 5B model", "wan2.2", (121, 704, 1280)),
    "hunyuan": ("HunyuanVideo", "hunyuan", (129, 720, 1280)),
    "hunyuan1.5-480p": ("HunyuanVideo 1.5", "hunyuan1.5", (121, 480, 848)),
    "hunyuan1.5-720p": ("HunyuanVideo 1.5", "hunyuan1.5", (121, 720, 1280)),
    "cogvideox": ("CogVideoX", "cogvideox", (49, 480, 720)),
    "cogvideox1.5": ("CogVideoX 1.5", "cogvideox", (81, 768, 1360)),
    "ltx": ("LTX-Video", "ltx", (121, 704, 1216)),
    "ltx2": ("LTX-2", "ltx2", (121, 1088, 1920)),
}
_STILL = (1, 3, 1024, 1024)
_STOCK, _FAST = (Compute(torch.device("meta"), torch.half, fast, torch.half) for fast in (False, True))


def main(clips: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(CLIPS)}.")] = None) -> None:
    """Count on the meta device, in 16 bits, with the published settings. Needs no GPU and no weights.

    A peak includes the weights and the clip, but not the work space of cuDNN or the start-up check.

    python -m benchmarks.memory
    """
    table, described = Table(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, kind, shape in map(CLIPS.__getitem__, choose(clips, CLIPS)):
            vae = described[name] = autoencoders.describe(stand_ins.vae_config(Path(scratch, kind), kind))
            stock, fast = (f"{vae.peak_bytes(shape, each) / 2**30:.1f}" for each in (_STOCK, _FAST))
            table.add(
                {"model": name, "clip": "×".join(map(str, shape)), "GiB": fast, "with --no-fast": stock}
            )
        for name in filter(lambda name: name.startswith("Hunyuan"), described):
            before, now = (_still_flops(described[name], each) / 1e12 for each in (_STOCK, _FAST))
            cells = {"TFLOP": figure(now), "with --no-fast": figure(before), "ratio": f"{before / now:.2f}×"}
            table.add({"a still of 1024 px": name, **cells})


@torch.no_grad()
def _still_flops(vae: autoencoders.Autoencoder, compute: Compute) -> int:
    model = compute.accelerate_vae(vae.load(compute.device, compute.dtype))
    with FlopCounterMode(display=False) as counter:
        autoencoders.posterior(model, torch.empty(_STILL, device=compute.device, dtype=compute.dtype))
    return counter.get_total_flops()


if __name__ == "__main__":
    typer.run(main)
