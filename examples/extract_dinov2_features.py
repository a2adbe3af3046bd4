"""A fifth extractor: DINOv2's patch features, which REPA-style training aligns to."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import normalize
from transformers import Dinov2Model

if TYPE_CHECKING or not find_spec("featcache"):
    import common  # of a checkout, or a copy beside this file
else:
    from featcache import common


def main(
    *,
    data_path: str,
    output: Path,
    model: str = "facebook/dinov2-small",
    flip: bool = False,
    split: common.options.Split = None,
    image_column: str | None = None,
    images: common.options.ImageOptions,
    options: common.options.Options,
) -> None:
    """Write shards with <key>.patches.npy, float16 (256, width), of the latents script's centre square."""
    weights = common.models.locate(model, revision=options.revision)
    decoder = common.images.Decoder(images, default_icc="apply")
    source = common.sources.shards(
        data_path, image_column=image_column, split=split, output=output, run=options
    )

    def crop(image: Image.Image) -> Image.Image:
        square = common.transforms.adm_crop(image, 224)
        return common.transforms.mirror(square) if flip else square

    def load(compute: common.devices.Compute) -> common.recipe.Encode:
        dinov2 = common.models.load(Dinov2Model, weights, compute.device, compute.dtype)

        def encode(batch: common.items.Tensors) -> common.items.Tensors:
            pixels = compute.upload(batch["pixels"]).permute(0, 3, 1, 2) / 255
            pixels = normalize(pixels, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
            return {"patches": dinov2(pixels.to(compute.dtype)).last_hidden_state[:, 1:].to(torch.float16)}

        return encode

    recipe = common.recipe.Recipe(
        source=source,
        # It has no metadata, so a join gives the size and the corner of the latents' crop.
        prepare=lambda _item, data: common.items.Sample({"pixels": np.asarray(crop(decoder.image(data)))}),
        load=load,
        layout=common.layouts.webdataset.TarShards(
            output,
            members=lambda feature: {"patches.npy": common.formats.npy(feature["patches"])},
            facts=source.facts,
        ),
        settings={"image_size": 224, "flip": flip, **decoder.settings},
        models={"dinov2": weights},
    )
    common.loop.run(recipe, options)


if __name__ == "__main__":
    common.cli.app(main)()
