"""A fifth extractor: DINOv2's patch features, which REPA-style training aligns to."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torchvision.transforms.functional import normalize
from transformers import Dinov2Model

import common
from common.items import Item, Source, Tensors
from common.options import ImageOptions, Options


def main(
    *,
    data_path: Path,
    output: Path,
    model: str = "facebook/dinov2-small",
    split: common.options.Split = None,
    images: ImageOptions,
    options: Options,
) -> None:
    """Write OUTPUT/<image path>.npy, float16 (256 patches, width), and OUTPUT/labels.json."""
    weights = common.models.locate(model, revision=options.revision)
    decoder = common.images.Decoder(images)

    def load(compute: common.devices.Compute) -> common.recipe.Encode:
        dinov2 = common.models.load(Dinov2Model, weights, compute.device, compute.dtype)

        def encode(batch: Tensors) -> Tensors:
            pixels = compute.upload(batch["pixels"]).permute(0, 3, 1, 2) / 255
            pixels = normalize(pixels, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
            return {"patches": dinov2(pixels.to(compute.dtype)).last_hidden_state[:, 1:].to(torch.float16)}

        return encode

    def labels(finished: Iterable[Item]) -> dict[str, bytes]:
        return {"labels.json": json.dumps({item.key: item.label for item in finished}).encode()}

    items = (
        image._replace(key=f"{image.key}.npy") for image in common.folders.image_folder(data_path, split)
    )
    recipe = common.recipe.Recipe(
        source=Source(items, inputs=[data_path], split=split),
        prepare=decoder.prepare(lambda image: common.transforms.adm_crop(image, 224)),
        load=load,
        layout=common.layouts.Files(
            output,
            "dinov2",
            lambda _, feature: common.formats.npy(feature["patches"]),
            listing=lambda root: common.layouts.files_under(root, ".npy"),
            summary=labels,
        ),
        settings={"image_size": 224, **decoder.settings},
        models={"dinov2": weights},
    )
    common.loop.run(recipe, options)


if __name__ == "__main__":
    common.cli.app(main)()
