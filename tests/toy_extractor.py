"""An extractor with a trivial model and faults on demand, for testing the machinery.

The feature is the 8 x 8 crop, in [-1, 1], times the gain in the weights file.
"""

import os
import sys
import time
import traceback
import weakref
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import common
from common.options import ImageOptions, Options


def main(
    *,
    data_path: str,
    output: Path,
    weights: Path,
    layout: str = "files",
    size: int = 8,
    trace: Path | None = None,
    delay: float = 0.0,
    hold: Path | None = None,
    hold_rank: int = -1,
    hold_after: int = 0,
    fits: int = 10**6,
    overflow: str = "",
    feature_bytes: int = 1000,
    images: ImageOptions,
    options: Options,
):
    """`trace` logs what is decoded and encoded. A rank stalls while the file `hold` exists."""
    decoder = common.images.Decoder(images)
    rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))

    def is_comparing():
        return any(
            frame.f_code.co_filename.endswith("loop/compare.py") for frame, _ in traceback.walk_stack(None)
        )

    def note(line):
        line = f"compare: {line}" if line.startswith(("decode", "encode")) and is_comparing() else line
        if trace:
            with trace.open("a", errors="replace") as file:
                file.write(line + "\n")

    def prepare(item, data):
        note(f"decode {item.name}")
        return decoder.sample(data, lambda image: common.transforms.adm_crop(image, size))

    def load(compute):
        import torch

        note(f"load {compute.dtype}")
        if overflow == "narrow, no room" and compute.dtype == torch.float32:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
        try:
            gain = float(weights.read_text())
        except ValueError:
            raise common.errors.UsageError(f"{weights} holds no gain") from None
        encoded = 0

        def encode(batch):
            nonlocal encoded
            if len(batch["pixels"]) > (fits if compute.dtype == torch.float32 else 10**6):
                raise torch.OutOfMemoryError("CUDA out of memory")
            is_work = not is_comparing()
            while is_work and hold and hold_rank in (-1, rank) and encoded >= hold_after and hold.exists():
                note(f"held {rank}")
                time.sleep(0.1)
            time.sleep(delay)
            encoded += len(batch["pixels"]) * is_work
            note(f"encode {compute.dtype} {len(batch['pixels'])}")
            feature = compute.pixels(batch["pixels"]).float().flatten(1, 2) * gain
            if overflow == "always" or (overflow.startswith("narrow") and compute.dtype != torch.float32):
                feature[(batch["pixels"] == 255).flatten(1).all(1)] = torch.inf  # white images
            return {"map": feature}

        if overflow:
            encode.itself = encode  # as in a model with hooks, which only a collection frees
            weakref.finalize(encode, note, f"free {compute.dtype}").atexit = False
        return encode

    def npy(feature):
        return common.formats.npy(feature["map"])

    if layout == "shards":
        source = common.sources.shards(data_path, run=options)
        files = common.layouts.webdataset.TarShards(
            output,
            members=lambda f: {"toy.npy": npy(f)},
            facts=source.facts,
        )
    else:
        listed = common.folders.image_folder(Path(data_path))
        source = common.items.Source((item._replace(label=0) for item in listed), [Path(data_path)])
        files = common.layouts.Files(
            output, "toy", lambda _, feature: npy(feature), lambda key: [f"{key}.npy"]
        )
        if layout == "hdf5":
            files = common.layouts.hdf5.LinkedHdf5(output, "toy", compress=True)
    recipe = common.recipe.Recipe(
        source=source,
        prepare=prepare,
        load=load,
        layout=files,
        settings={"size": size, **decoder.settings},
        models={"weights": common.models.ModelFiles(str(weights), weights, (weights,))},
        feature_bytes=feature_bytes,
    )
    common.loop.run(recipe, options)


app = common.cli.app(main)

if __name__ == "__main__":
    app()
