"""VAE latents of images or videos, in the files of DDT, REPA or PixArt, or in WebDataset shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Context, Option

if TYPE_CHECKING or not __package__:
    import common
else:  # installed, as part of the package featcache
    from . import common
if not hasattr(common, "recipe"):
    raise SystemExit("`common` is not featcache's. Put this script and its common/ in a folder of their own.")

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image
    from torch import Tensor

    from common.autoencoders import Autoencoder
    from common.devices import Compute
    from common.images import Decoder
    from common.items import Item, Sample, Source, Tensors
    from common.layouts import Files
    from common.lists import Row
    from common.recipe import Cached, Encode

__all__ = ["app", "main"]  # the rest is the recipe: to read and to copy, not to import

LayoutName = Literal["ddt", "repa", "pixart-alpha", "pixart-sigma", "webdataset"]


def layouts_own_size(context: Context, size: int) -> int:
    source = context.get_parameter_source("image_size")
    is_given = source is not None and source.name == "COMMANDLINE"
    return size if is_given else LAYOUTS[context.params.get("layout", "ddt")].image_size


def main(
    *,
    data_path: Annotated[
        str,
        Option(
            help="Image folder; PixArt's InternData folder; for shards also tars, zips, parquet or a pattern."
        ),
    ],
    output: Annotated[
        Path | None, Option(help="Default: DATA_<size>_latent or _repa; for PixArt, the data path.")
    ] = None,
    vae: Annotated[
        str | None, Option(help="Hub id, folder or file. Default: the one that the layout's trainer uses.")
    ] = None,
    vae_config: Annotated[str | None, Option(help="The diffusers config of a single-file --vae.")] = None,
    image_size: Annotated[
        int,
        Option(
            min=1, max=8192, callback=layouts_own_size, help="Side of the crop; for repa, 256 by default."
        ),
    ] = 512,
    layout: Annotated[LayoutName, Option(help="Whose files to write.")] = "ddt",
    flip: Annotated[bool, Option("--flip", help="Encode the mirrored image.")] = False,
    multi_scale: Annotated[
        bool, Option("--multi-scale", help="Aspect buckets (pixart-sigma, webdataset).")
    ] = False,
    size: Annotated[
        str | None, Option(metavar="HxW", help="A crop of this height and width, for shards.")
    ] = None,
    frames: Annotated[
        int | None, Option(min=1, help="Read videos too, and encode their first N frames, for shards.")
    ] = None,
    fps: Annotated[float | None, Option(help="Resample videos to this rate. Default: every frame.")] = None,
    image_column: Annotated[str | None, Option(help="The table's column of images or videos.")] = None,
    caption_column: Annotated[
        str | None, Option(help="The captions' column, field of the .json, or suffix in a tar.")
    ] = None,
    image_list_json: Annotated[
        list[str] | None, Option(help="PixArt's lists; repeatable. Default: data_info.json.")
    ] = None,
    image_root: Annotated[
        Path | None, Option(help="PixArt's images. Default: InternImgs beside InternData.")
    ] = None,
    stats: Annotated[
        Path | None,
        Option(metavar="FILE.json", help="Write each channel's mean and deviation over the cache, and stop."),
    ] = None,
    images: common.options.ImageOptions,
    options: common.options.Options,
) -> None:
    """Cache each image's or video's VAE posterior, unscaled and unsampled.

    ddt:          OUTPUT/<image path>.pt, {"mean", "logvar"}, float16 (C, h, w)
    pixart-*:     a .npy an image, float32 (2C, h, w), mean then std
    repa:         such a .npy in OUTPUT/vae-sd, and the crop in OUTPUT/images
    webdataset:   tars whose samples gain <key>.latent.npy, the same in float16;
                  with --frames, (2C, t, h, w)

    torchrun --nproc-per-node 8 extract_vae_latents.py --data-path imagenet/train
    """
    row = LAYOUTS[layout]
    refuse_other_layouts_flags(
        row,
        multi_scale=multi_scale,
        size=size,
        frames=frames,
        image_column=image_column,
        caption_column=caption_column,
        image_list_json=image_list_json,
        image_root=image_root,
    )
    if fps is not None and not frames:
        raise common.errors.UsageError("--fps is for videos. Give --frames too.")
    if frames and not vae:
        raise common.errors.UsageError("--frames needs --vae: the autoencoder of your video model.")
    if size and multi_scale:
        raise common.errors.UsageError("--size is one shape. For buckets, give --image-size in its place.")
    if row.reads_a_folder:  # before a model is fetched for nothing
        common.folders.require_folder(Path(data_path))

    autoencoder = common.autoencoders.describe(vae or row.vae, config=vae_config, revision=options.revision)
    is_shards = layout == "webdataset"  # which have no original whose exact pixels to keep
    make_crop = partial(Crop, flip=flip, fast=images.resizes_fast(options, by_default=is_shards))
    if multi_scale:  # a transformer cuts latents into 2×2 patches
        multiple = 2 * autoencoder.downscale if row.any_buckets else None
        crop = make_crop(image_size, buckets=common.buckets.table(image_size, multiple=multiple))
    elif size or frames:
        height, width = common.buckets.parse_size(size or f"{image_size}x{image_size}")
        crop = make_crop(min(height, width), buckets={height / width: (height, width)})
    else:
        crop = make_crop(image_size, square=row.square)
    for height, width in crop.shapes:
        autoencoder.check_size(height, width)
    size_name = "{}x{}".format(*crop.shapes[0]) if size else image_size

    decoder = common.images.Decoder(images, default_exif=row.exif)
    output = output or default_output(row, data_path, f"{frames}x{size_name}" if frames else size_name, flip)
    sources = {"image_column": image_column, "caption_column": caption_column, "videos": bool(frames)}
    job = Job(data_path, output, crop, decoder, autoencoder, image_list_json, image_root, sources)
    cache = row.open(job)

    pixels = max(height * width for height, width in crop.shapes)
    values = 2 * autoencoder.channels * pixels // autoencoder.downscale**2
    settings = {"layout": layout, "image_size": size_name, "flip": flip, "multi_scale": multi_scale}
    recipe = common.recipe.Recipe(
        source=cache.source,
        prepare=partial(prepare, job),
        load=partial(load_encoder, autoencoder, row.feature),
        layout=cache.files,
        settings={**settings, **decoder.settings, **autoencoder.settings, **cache.settings},
        models={"vae": autoencoder.files},
        gpu_dtype=row.gpu_dtype if autoencoder.takes_fp16 else "fp32",
        feature_bytes=row.value_bytes * values + row.pixel_bytes * pixels,
        sample_bytes=3 * pixels,
        disk_advice=row.disk_advice,
        input_advice=images.input_advice(options, by_default=is_shards),
        order=(lambda item: round(100 * item.ratio)) if multi_scale else None,  # so that batches fill
        preview=partial(draw_preview, job),
    )
    if frames:
        recipe = common.video.for_clips(
            recipe, autoencoder, frames=frames, fps=fps, shape_for=crop.shape_for, flip=flip
        )
    if stats:
        common.latent_stats.write(stats, recipe, options, stored_posterior)
    else:
        common.loop.run(recipe, options)


def refuse_other_layouts_flags(row: Layout, **flags: object) -> None:
    for flag, value in flags.items():
        if value and flag not in row.flags:
            takers = " or ".join(name for name, other in LAYOUTS.items() if flag in other.flags)
            raise common.errors.UsageError(f"--{flag.replace('_', '-')} needs --layout {takers}.")


def default_output(row: Layout, data_path: str, size: str | int, flip: bool) -> Path:
    if not os.path.isdir(data_path):
        raise common.errors.UsageError(
            f"{data_path} is not a folder, so there is no default output. Give --output."
        )
    return Path(row.output.format(data=os.path.abspath(data_path), size=size, flip="_flip" * flip))


# From a file to pixels.


@dataclass(frozen=True)
class Crop:
    """To cover the nearest bucket if there are any, else to a square in the layout's way."""

    size: int
    flip: bool
    fast: bool
    buckets: dict[float, tuple[int, int]] | None = None
    square: Literal["adm", "pixart"] = "adm"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return list(self.buckets.values()) if self.buckets else [(self.size, self.size)]

    def shape_for(self, ratio: float) -> tuple[int, int]:
        return self.buckets[common.buckets.nearest(self.buckets, ratio)] if self.buckets else self.shapes[0]

    def __call__(self, image: Image, ratio: float) -> Image:
        from PIL import ImageOps

        if self.buckets:
            shape = self.shape_for(ratio or image.height / image.width)
            image = common.transforms.bucket_crop(image, shape, self.size, fast=self.fast)
        elif self.square == "pixart":
            image = common.transforms.pixart_crop(image, self.size, fast=self.fast)
        else:
            image = common.transforms.adm_crop(image, self.size, fast=self.fast)
        return ImageOps.mirror(image) if self.flip else image


def prepare(job: Job, item: Item, data: bytes) -> Sample:
    return job.decoder.sample(data, partial(job.crop, ratio=item.ratio), listed_ratio=item.ratio)


# From pixels to what is stored.


def load_encoder(
    autoencoder: Autoencoder, feature: Callable[[Posterior], Tensors], compute: Compute
) -> Encode:
    vae = compute.accelerate_vae(autoencoder.load(compute.device, compute.dtype))

    def encode(batch: Tensors) -> Tensors:
        crops = batch["pixels"]  # (B, H, W, 3), or (B, T, H, W, 3)
        pixels = compute.pixels(crops.flatten(1, -3)).unflatten(2, crops.shape[1:-2])
        return feature(Posterior(*common.autoencoders.posterior(vae, pixels), crops))

    return encode


class Posterior(NamedTuple):
    """A batch's, in the forms that the layouts store."""

    mean: Tensor
    logvar: Tensor | None  # None from a deterministic autoencoder
    crops: Tensor

    def mean_and_logvar(self) -> Tensors:
        logvar = self.mean.new_full(self.mean.shape, -30) if self.logvar is None else self.logvar
        return {"mean": self.mean.half(), "logvar": logvar.half()}  # -30 is the least that the clamp allows

    def mean_then_std(self) -> Tensor:
        import torch

        std = torch.zeros_like(self.mean) if self.logvar is None else torch.exp(0.5 * self.logvar.float())
        return torch.cat([self.mean.float(), std.float()], dim=1)


def stored_posterior(stored: Tensors) -> tuple[Tensor, Tensor]:
    """One item's mean and std in float64, from any layout's files."""
    if "mean" in stored:
        return stored["mean"].double(), (0.5 * stored["logvar"].double()).exp()
    mean, std = stored["latent" if "latent" in stored else "array"].double().chunk(2)
    return mean, std


def draw_preview(job: Job, cached: Iterator[Cached], compute: Compute) -> Figure:
    vae = job.autoencoder.load(compute.device, compute.dtype)

    def decode(row: Cached) -> tuple[Any, Tensor]:
        mean, _ = stored_posterior(row.stored)
        return row.sample.arrays["pixels"], common.autoencoders.decode(vae, mean[None])[0]

    return common.preview.reconstructions(cached, job.decoder.image, decode)


# The layouts: for each a function that lists the items and names their files, and a row of LAYOUTS.


class Job(NamedTuple):
    data_path: str
    output: Path
    crop: Crop
    decoder: Decoder
    autoencoder: Autoencoder
    list_names: list[str] | None  # PixArt's
    image_root: Path | None  # PixArt's
    sources: dict[str, Any]  # how to read shards


class Cache(NamedTuple):
    source: Source
    files: Files
    settings: Mapping[str, Any] = {}  # what the record must hold of the files' names


def ddt_cache(job: Job) -> Cache:
    root = Path(job.data_path)
    # The label is not stored, so a new class makes nothing stale.
    items = (image._replace(key=f"{image.key}.pt", label=0) for image in common.folders.image_folder(root))
    endings = tuple(f"{extension}.pt" for extension in common.folders.IMAGE_EXTENSIONS)
    files = common.layouts.Files(
        job.output,
        "ddt",
        lambda _, feature: common.formats.pt(feature),
        listing=partial(common.layouts.files_under, suffix=endings),
        classes=common.folders.classes(root),
    )
    return Cache(common.items.Source(items, inputs=[root]), files)


def repa_cache(job: Job) -> Cache:
    root = Path(job.data_path)
    images = enumerate(common.folders.image_folder(root))
    items = (image._replace(key=common.repa.key(number)) for number, image in images)
    return Cache(common.items.Source(items, inputs=[root]), common.repa.files(job.output))


def pixart_cache(job: Job, *, sigma: bool) -> Cache:
    size, buckets, flip = job.crop.size, job.crop.buckets, job.crop.flip
    if sigma:
        folder = f"img_sdxl_vae_features_{size}resolution{'_ms' if buckets else ''}_new{'_flip' * flip}"
    else:
        folder = f"img_vae_features_{size}resolution/{'flip' if flip else 'noflip'}"
    data = common.pixart.InternData(
        Path(job.data_path),
        sigma=sigma,
        list_names=job.list_names,
        multi_scale=bool(buckets),
        features=job.output / folder,
    )
    root = Path(job.image_root or common.pixart.default_image_root(os.path.abspath(job.data_path)))
    common.folders.require_folder(root, flag="--image-root")

    def item(row: Row) -> list[Item]:
        path = row.path("path")
        ratio = common.buckets.nearest(buckets, common.pixart.shape_ratio(row)) if buckets else 0.0
        key = f"{folder}/{data.name(path, '.npy')}"
        return [common.items.Item(key, os.path.abspath(root / path), ratio=ratio)]

    def save(_item: Item, feature: Tensors) -> bytes:
        return common.formats.npy(feature["latent"])

    source = data.source(item, image_size=(lambda path: job.decoder.size(root / path)) if buckets else None)
    return Cache(source, common.layouts.Files(job.output, folder.replace("/", "-"), save), data.settings)


def shard_cache(job: Job) -> Cache:
    source = common.shard_sources.shards(job.data_path, output=job.output, **job.sources)
    files = common.shards.TarShards(
        job.output,
        reads="image",
        members=lambda feature: {"latent.npy": common.formats.npy(feature["latent"])},
        facts=common.shard_sources.facts_of(job.data_path) | job.autoencoder.scaling(),
    )
    return Cache(source, files)


@dataclass(frozen=True, kw_only=True)
class Layout:
    open: Callable[[Job], Cache]
    feature: Callable[[Posterior], Tensors] = lambda posterior: {"latent": posterior.mean_then_std()}
    square: Literal["adm", "pixart"] = "adm"  # the transform, without buckets
    value_bytes: int = 4  # on disk, for each value of the feature
    pixel_bytes: int = 0  # and for each pixel of the crop
    flags: tuple[str, ...] = ()  # which of those that only some layouts take
    vae: str = "stabilityai/sd-vae-ft-ema"
    image_size: int = 512
    exif: Literal["apply", "ignore"] = "apply"
    gpu_dtype: Literal["fp32", "fp16"] = "fp16"
    output: str = "{data}_{size}_latent{flip}"
    reads_a_folder: bool = True
    any_buckets: bool = False  # its loader is not bound to PixArt's five tables
    disk_advice: str = "a smaller --image-size"


LAYOUTS = {
    "ddt": Layout(open=ddt_cache, feature=Posterior.mean_and_logvar, value_bytes=2, exif="ignore"),
    "repa": Layout(
        open=repa_cache,
        feature=lambda posterior: {"latent": posterior.mean_then_std(), "crop": posterior.crops},
        pixel_bytes=3,
        vae="stabilityai/sd-vae-ft-mse",
        image_size=256,
        output="{data}_{size}_repa{flip}",
    ),
    "pixart-alpha": Layout(
        open=partial(pixart_cache, sigma=False),
        square="pixart",
        flags=("image_list_json", "image_root"),
        gpu_dtype="fp32",
        output="{data}",
        disk_advice="--layout webdataset, which is float16",
    ),
    "pixart-sigma": Layout(
        open=partial(pixart_cache, sigma=True),
        square="pixart",
        flags=("image_list_json", "image_root", "multi_scale"),
        vae="madebyollin/sdxl-vae-fp16-fix",
        output="{data}",
        disk_advice="--layout webdataset, which is float16",
    ),
    "webdataset": Layout(
        open=shard_cache,
        feature=lambda posterior: {"latent": posterior.mean_then_std().half()},
        value_bytes=2,
        flags=("multi_scale", "size", "frames", "image_column", "caption_column"),
        reads_a_folder=False,
        any_buckets=True,
    ),
}

app = common.cli.app(main)

if __name__ == "__main__":
    app()
