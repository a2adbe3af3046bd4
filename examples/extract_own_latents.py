"""Latents of your own autoencoder: a plain nn.Module and its checkpoint. Replace `Encoder` with yours."""

import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torchvision.transforms.functional import resize

if TYPE_CHECKING or not find_spec("featcache"):
    import common  # of a checkout, or a copy beside this file
else:
    from featcache import common


class Encoder(nn.Module):
    """From pixels in [-1, 1] to the mean and the log-variance of a latent with four channels."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 32, 8, stride=8), nn.SiLU(), nn.Conv2d(32, 8, 1))

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.layers(pixels).chunk(2, dim=1)


def main(
    *,
    data_path: str,
    output: Path,
    checkpoint: str,
    scale: float,
    shift: float = 0.0,
    image_size: int = 256,
    seed: int = 0,
    split: common.options.Split = None,
    images: common.options.ImageOptions,
    options: common.options.Options,
) -> None:
    """Write shards with a random crop's latent and mean colour. Loaders give (latent - shift) * scale."""
    weights = common.models.locate_file(checkpoint, options.revision)
    decoder = common.images.Decoder(images, default_icc="apply")
    source = common.sources.shards(data_path, split=split, output=output, run=options)

    def prepare(_item: common.items.Item, data: bytes) -> common.items.Sample:
        # The file's bytes are part of the seed, so the crop is the same on any rank and in any run.
        random = np.random.default_rng([seed, zlib.crc32(data)])
        pixels = np.asarray(resize(decoder.image(data), image_size * 9 // 8))
        top, left = (int(random.integers(side - image_size + 1)) for side in pixels.shape[:2])
        crop = pixels[top : top + image_size, left : left + image_size]
        return common.items.Sample({"pixels": crop}, metadata={"crop_top_left": [top, left]})

    def load(compute: common.devices.Compute) -> common.recipe.Encode:
        model = Encoder()
        model.load_state_dict(torch.load(weights.path, map_location="cpu", weights_only=True))
        model.to(compute.device, compute.dtype).eval()

        def encode(batch: common.items.Tensors) -> common.items.Tensors:
            pixels = compute.pixels(batch["pixels"])
            mean, logvar = model(pixels)
            latent = torch.cat([mean.float(), torch.exp(0.5 * logvar.float())], dim=1)
            return {"latent": latent.half(), "colour": pixels.float().mean((2, 3))}

        return encode

    recipe = common.recipe.Recipe(
        source=source,
        prepare=prepare,
        load=load,
        layout=common.layouts.webdataset.TarShards(
            output,
            members=lambda feature: {f"{name}.npy": common.formats.npy(feature[name]) for name in feature},
            facts=source.facts | {"scaling_factor": scale, "shift_factor": shift},
        ),
        settings={"image_size": image_size, "seed": seed, **decoder.settings},
        models={"vae": weights},
    )
    common.loop.run(recipe, options)


if __name__ == "__main__":
    common.cli.app(main)()
