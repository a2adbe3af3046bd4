"""VQ codes, in the files that LlamaGen trains from."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

if TYPE_CHECKING or not __package__:
    import common
else:  # installed, as part of the package featcache
    from . import common
if not hasattr(common, "recipe"):
    raise SystemExit("`common` is not featcache's. Put this script and its common/ in a folder of their own.")

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from common.devices import Compute
    from common.items import Item, Source, Tensors
    from common.layouts import Files
    from common.lists import Row
    from common.recipe import Cached, Encode

__all__ = ["app", "main"]  # the rest is the recipe: to read and to copy, not to import

Dataset = Literal["imagenet", "pexels", "coco", "openimage", "t2i_image"]
DOWNSCALE = {"VQ-16": 16, "VQ-8": 8}
VECTORS_AT_ONCE = 8192  # their distances to 16,384 codes take 0.5 GB
GAP_WARNING = (
    "each failed item leaves a gap in the numbering, and LlamaGen's loader expects every index "
    "from 0 to 1,281,166. Fix or remove those images, and run again."
)


def main(
    *,
    data_path: Annotated[Path, Option(help="The data set's folder.")],
    code_path: Annotated[Path, Option(help="Output folder. LlamaGen's loader needs 'flip' in its name.")],
    split: common.options.Split = None,
    vq_model: Annotated[Literal["VQ-16", "VQ-8"], Option(help="The tokenizer's architecture.")] = "VQ-16",
    vq_ckpt: Annotated[
        str | None, Option(help="A file, or owner/repo/file on the hub. Default: LlamaGen's.")
    ] = None,
    codebook_size: Annotated[int, Option(min=1, help="Entries in the codebook.")] = 16384,
    codebook_embed_dim: Annotated[int, Option(min=1, help="Width of a codebook entry.")] = 8,
    dataset: Annotated[Dataset, Option(help="How the images are listed.")] = "imagenet",
    image_size: Annotated[int, Option(min=1, max=8192, help="LlamaGen uses 256, 384, 448 and 512.")] = 256,
    ten_crop: Annotated[
        bool, Option("--ten-crop", help="Ten crops, instead of one and its mirror image.")
    ] = False,
    crop_range: Annotated[
        float, Option(min=1, max=8, help="Ten crops come from an image this much larger.")
    ] = 1.1,
    global_seed: Annotated[int, Option(help="Has no effect, as nothing here is random.")] = 0,
    debug: Annotated[bool, Option("--debug", help="One process, and no workers.")] = False,
    images: common.options.ImageOptions,
    options: common.options.Options,
) -> None:
    """Cache each image's codes from LlamaGen's tokenizer.

    CODE/<dataset><size>_codes/<i>.npy    int64 (1, augmentations, tokens)
    CODE/<dataset><size>_labels/<i>.npy   int64 (1,)

    torchrun --nproc-per-node 8 extract_vq_codes.py \\
        --data-path imagenet/train --code-path imagenet_code_c2i_flip
    """
    downscale = DOWNSCALE[vq_model]
    if image_size % downscale:
        raise common.errors.UsageError(f"{vq_model} needs an --image-size that is a multiple of {downscale}.")
    if "flip" not in str(code_path):
        logging.getLogger("featcache").warning(
            "--code-path lacks the word 'flip'. Without it LlamaGen's loader does not pick one "
            "augmentation, and its model fails on all of them joined. Our VQCodes loader needs no such name."
        )

    common.folders.require_folder(data_path)
    source = DATASETS[dataset](data_path, split)
    numbered = (item._replace(key=f"{index}.npy") for index, item in enumerate(source.items))
    source = replace(source, items=numbered, split=split)
    decoder = common.images.Decoder(images)
    crop_size = int(image_size * crop_range) if ten_crop else image_size
    crop = partial(common.transforms.adm_crop, size=crop_size, fast=images.resizes_fast(options))
    augmentations = 10 if ten_crop else 2

    checkpoint = common.models.locate_file(
        vq_ckpt or f"FoundationVision/LlamaGen/vq_ds{downscale}_c2i.pt", options.revision
    )

    def load_tokenizer(compute: Compute) -> Any:
        return common.models.llamagen.load_tokenizer(
            checkpoint,
            vq_model=vq_model,
            codebook_size=codebook_size,
            codebook_embed_dim=codebook_embed_dim,
            device=compute.device,
            dtype=compute.dtype,
        )

    recipe = common.recipe.Recipe(
        source=source,
        prepare=decoder.prepare(crop),
        load=lambda compute: make_encoder(load_tokenizer(compute), image_size, ten_crop, compute),
        layout=llamagen_files(code_path, f"{dataset}{image_size}"),
        settings={
            "vq_model": vq_model,
            "image_size": image_size,
            "ten_crop": ten_crop,
            "crop_size": crop_size,
            **decoder.settings,
        },
        models={"vq_ckpt": checkpoint},
        batch_values=128 * 3 * 256 * 256 // augmentations,
        feature_bytes=8 * augmentations * (image_size // downscale) ** 2,
        sample_bytes=3 * crop_size**2,
        input_advice=images.input_advice(options),
        gap_warning=GAP_WARNING,
        preview=partial(draw_preview, load_tokenizer, decoder, image_size),
    )
    common.loop.run(recipe, replace(options, single_process=True, num_workers=0) if debug else options)


def class_folders(data_path: Path, split: str | None) -> Source:
    return common.items.Source(common.folders.image_folder(data_path, split), inputs=[data_path])


def flat_folder(data_path: Path, split: str | None) -> Source:
    return common.items.Source(common.folders.flat_folder(data_path, split), inputs=[data_path])


def list_of_paths(data_path: Path, split: str | None) -> Source:
    def item(row: Row) -> list[Item]:
        return [common.items.Item("", os.path.abspath(data_path / row.path(None)))]

    return common.lists.of_split([data_path / "image_paths.json"], item, None, split)


def lists_of_rows(data_path: Path, split: str | None) -> Source:
    def item(row: Row) -> list[Item]:
        path = row.path("image_path")  # LlamaGen reads a relative one from the working directory
        found = path if os.path.isabs(path) or os.path.exists(path) else data_path / path
        return [common.items.Item("", os.path.abspath(found), label=row.index)]

    if lists := sorted(data_path.glob("[!.]*.jsonl")):
        return common.lists.of_split(lists, item, "image_path", split)
    raise common.errors.UsageError(
        f"No .jsonl files in {data_path}. Give the folder that holds t2i_image's lists."
    )


DATASETS: dict[Dataset, Callable[[Path, str | None], Source]] = {
    "imagenet": class_folders,
    "pexels": class_folders,
    "coco": flat_folder,
    "openimage": list_of_paths,
    "t2i_image": lists_of_rows,
}


def llamagen_files(code_path: Path, name: str) -> Files:
    import numpy as np

    folders = [f"{name}_codes", f"{name}_labels"]

    def save(item: Item, feature: Tensors) -> list[bytes]:
        label = np.array([item.label], np.int64)
        return [common.formats.npy(feature["codes"][None]), common.formats.npy(label)]

    def paths(key: str) -> list[str]:
        return [f"{folder}/{key}" for folder in folders]

    def listing(root: Path) -> set[str]:
        return {key for folder in folders for key in common.layouts.files_under(root / folder, ".npy")}

    return common.layouts.Files(code_path, name, save, paths, listing=listing, shares_root=True)


def augment(images: Tensor, size: int, ten_crop: bool) -> Tensor:
    """(B, H, W, 3) to (B, augmentations, size, size, 3), in the order of torchvision's TenCrop."""
    import torch

    edge = images.shape[1] - size
    centre = round(edge / 2)
    corners = [(0, 0), (0, edge), (edge, 0), (edge, edge), (centre, centre)] if ten_crop else [(0, 0)]
    views = (images, images.flip(2))
    return torch.stack([view[:, y : y + size, x : x + size] for view in views for y, x in corners], dim=1)


def make_encoder(tokenizer: Any, size: int, ten_crop: bool, compute: Compute) -> Encode:
    import torch
    from torch.nn.functional import normalize

    encoder = compute.accelerate(tokenizer.encoder)
    codebook = normalize(tokenizer.quantize.embedding.weight.float(), dim=1)

    def encode(batch: Tensors) -> Tensors:
        crops = augment(compute.upload(batch["pixels"]), size, ten_crop)
        latents = tokenizer.quant_conv(encoder(compute.pixels(crops.flatten(0, 1))))
        vectors = normalize(latents.float().permute(0, 2, 3, 1).flatten(0, 2), dim=1)
        # Among unit vectors, the nearest is the one with the largest dot product.
        with common.devices.matmul_precision("highest"):
            codes = torch.cat([(some @ codebook.T).argmax(dim=1) for some in vectors.split(VECTORS_AT_ONCE)])
        # A code cannot be NaN, so the loop also gets its vector to check.
        return {
            "codes": codes.view(*crops.shape[:2], -1),
            "check": vectors.reshape(len(crops), -1).sum(dim=1),
        }

    return encode


def draw_preview(
    load_tokenizer: Callable[[Compute], Any],
    decoder: common.images.Decoder,
    size: int,
    cached: Iterator[Cached],
    compute: Compute,
) -> Figure:
    from torch.nn.functional import normalize

    tokenizer = load_tokenizer(compute)

    def decode(row: Cached) -> tuple[Any, Any]:
        codes = compute.upload(row.stored["array"][0, 0])  # the first crop is the top left one
        latent = normalize(tokenizer.quantize.embedding(codes), dim=1).T.unflatten(
            1, (round(len(codes) ** 0.5), -1)
        )
        pixels = tokenizer.decode(latent[None], force_not_quantize=True).sample[0]
        return row.sample.arrays["pixels"][:size, :size], pixels

    return common.preview.reconstructions(cached, decoder.image, decode)


app = common.cli.app(main)

if __name__ == "__main__":
    app()
