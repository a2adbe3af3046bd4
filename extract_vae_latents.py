"""VAE latents of images or videos, in the files of DDT, REPA, PixArt or musubi-tuner, or in shards.

Each layout is one function. `main`, at the end, reads the flags and calls one of them.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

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
    from common.items import Item, Sample, Source, Tensors
    from common.layouts import Files
    from common.options import ImageOptions, Options
    from common.recipe import Cached, Encode, Recipe
    from common.sources import ShardSource
    from common.video import ClipReader, FirstFrames

__all__ = ["app", "main"]  # the rest is the recipe: to read and to copy, not to import


def ddt(root: Path, split: str | None, output: Path, cropper: Cropper, vae: Autoencoder) -> Recipe:
    """DDT's files: OUTPUT/<image path>.pt holds {"mean", "logvar"}, float16 (C, h, w)."""

    def crop(image: Image, _item: Item) -> Image:
        return common.transforms.adm_crop(image, cropper.size, fast=cropper.fast)

    def encode(model: Any, pixels: Tensor, _crops: Tensor) -> Tensors:
        mean, logvar = common.autoencoders.posterior(model, pixels)
        # A deterministic autoencoder has no logvar. -30 is the lowest that diffusers' clamp allows.
        logvar = mean.new_full(mean.shape, -30) if logvar is None else logvar
        return {"mean": mean.half(), "logvar": logvar.half()}

    def save(_item: Item, feature: Tensors) -> bytes:
        return common.formats.pt(feature)

    def summary(_finished: object) -> dict[str, bytes]:
        return {"no_classes.txt": b"Every label is 0.\n" if images.top_folders != images.classes else b""}

    # The label is not stored, so adding a class makes no file stale.
    images = common.folders.ImageFolder(root, split)
    items = (image._replace(key=f"{image.key}.pt", label=0) for image in images)
    endings = tuple(f"{extension}.pt" for extension in common.folders.IMAGE_EXTENSIONS)
    listing = partial(common.layouts.files_under, suffix=endings)
    return latents_recipe(
        cropper,
        vae,
        source=common.items.Source(items, inputs=[root], split=split),
        crop=crop,
        encode=encode,
        layout=common.layouts.Files(
            output, "ddt", save, listing=listing, summary=summary, classes=images.top_folders
        ),
        settings={"layout": "ddt"},  # A new choice of yours goes here, so that another value is refused.
        feature_bytes=2 * latent_values(cropper, vae),
    )


def latents_recipe(
    cropper: Cropper,
    vae: Autoencoder,
    *,
    source: Source,
    crop: Callable[[Image, Item], Image],
    encode: Callable[[Any, Tensor, Tensor], Tensors],
    layout: Files,
    settings: dict[str, Any],
    feature_bytes: int,
    gpu_dtype: Literal["fp16", "fp32"] = "fp16",
    disk_advice: str = "a smaller --image-size",
    first_frames: FirstFrames | None = None,
) -> Recipe:
    """A layout's choices, together with what all layouts have in common."""
    shape = (cropper.clips.frames, *cropper.largest) if cropper.clips else cropper.largest
    return common.recipe.Recipe(
        source=source,
        prepare=partial(cropper.prepare, crop),
        load=partial(load_encoder, vae, encode, first_frames),
        layout=layout,
        settings={**cropper.settings, **vae.settings, **settings},
        models={"vae": vae.files} | (first_frames.models if first_frames else {}),
        gpu_dtype=gpu_dtype if vae.takes_fp16 else "fp32",
        feature_bytes=feature_bytes,
        sample_bytes=3 * math.prod(shape),
        disk_advice=disk_advice,
        input_advice=cropper.input_advice,
        require_room=partial(vae.require_room, shape),
        order=(lambda item: round(100 * item.ratio)) if len(cropper.buckets) > 1 else None,  # fills batches
        preview=partial(draw_preview, cropper, vae),
    )


def load_encoder(
    vae: Autoencoder,
    encode: Callable[[Any, Tensor, Tensor], Tensors],
    first_frames: FirstFrames | None,
    compute: Compute,
) -> Encode:
    """Load the model. A layout's `encode` gets it, a batch of pixels in [-1, 1], and the same as uint8."""
    model = compute.accelerate_vae(vae.load(compute.device, compute.dtype))
    conditions = first_frames.load(model, compute) if first_frames else None

    def encode_batch(batch: Tensors) -> Tensors:
        pixels = compute.pixels(crops := batch["pixels"])  # Crops are (B, H, W, 3), or (B, T, H, W, 3).
        return encode(model, pixels, crops) | (conditions(pixels, crops) if conditions else {})

    return encode_batch


# The other layouts. To drop one from your copy, delete its function and its branch in `main`.


def repa(root: Path, split: str | None, output: Path, cropper: Cropper, vae: Autoencoder) -> Recipe:
    """REPA's files: the latents in OUTPUT/vae-sd, and the crops in OUTPUT/images."""

    def crop(image: Image, _item: Item) -> Image:
        return common.transforms.adm_crop(image, cropper.size, fast=cropper.fast)

    def encode(model: Any, pixels: Tensor, crops: Tensor) -> Tensors:
        return {"latent": mean_then_std(model, pixels), "crop": crops}

    images = enumerate(common.folders.image_folder(root, split))
    items = (image._replace(key=common.layouts.repa.key(number)) for number, image in images)
    return latents_recipe(
        cropper,
        vae,
        source=common.items.Source(items, inputs=[root], split=split),
        crop=crop,
        encode=encode,
        layout=common.layouts.repa.files(output),
        settings={"layout": "repa"},
        feature_bytes=4 * latent_values(cropper, vae) + 3 * math.prod(cropper.largest),
    )


def pixart(
    root: Path,
    output: Path,
    cropper: Cropper,
    vae: Autoencoder,
    sigma: bool,
    lists: list[str] | None,
    image_root: Path | None,
) -> Recipe:
    """PixArt's files, alpha's or Sigma's: one .npy for each row of data_info.json."""
    size, buckets, flip = cropper.size, cropper.buckets, cropper.flip
    if sigma:
        folder = f"img_sdxl_vae_features_{size}resolution{'_ms' if buckets else ''}_new{'_flip' * flip}"
    else:
        folder = f"img_vae_features_{size}resolution/{'flip' if flip else 'noflip'}"
    data = common.lists.pixart.InternData(
        root, sigma=sigma, list_names=lists, multi_scale=bool(buckets), features=output / folder
    )
    images = Path(image_root or common.lists.pixart.default_image_root(os.path.abspath(root)))
    common.folders.require_folder(images, flag="--image-root")

    def items(row: common.lists.Row) -> list[Item]:
        path = row.path("path")
        ratio = (
            common.transforms.nearest_bucket(buckets, common.lists.pixart.shape_ratio(row))
            if buckets
            else 0.0
        )
        key = f"{folder}/{data.name(path, '.npy')}"
        return [common.items.Item(key, os.path.abspath(images / path), ratio=ratio)]

    def crop(image: Image, _item: Item) -> Image:
        return common.transforms.pixart_crop(image, size, fast=cropper.fast)

    def encode(model: Any, pixels: Tensor, _crops: Tensor) -> Tensors:
        return {"latent": mean_then_std(model, pixels)}

    def save(_item: Item, feature: Tensors) -> bytes:
        return common.formats.npy(feature["latent"])

    return latents_recipe(
        cropper,
        vae,
        source=data.source(
            items, image_size=(lambda path: cropper.decoder.size(images / path)) if buckets else None
        ),
        crop=cropper.to_bucket if buckets else crop,
        encode=encode,
        layout=common.layouts.Files(output, folder.replace("/", "-"), save, shares_root=True),
        settings={"layout": "pixart-sigma" if sigma else "pixart-alpha", **data.settings},
        gpu_dtype="fp16" if sigma else "fp32",
        feature_bytes=4 * latent_values(cropper, vae),
        disk_advice="--layout webdataset, which is float16",
    )


def webdataset(
    source: ShardSource, output: Path, cropper: Cropper, vae: Autoencoder, first_frames: FirstFrames | None
) -> Recipe:
    """Tars with <key>.latent.npy added to each sample, and for --image-to-video <key>.condition.npy."""

    def crop(image: Image, _item: Item) -> Image:  # With `cropper.reduces`, a large JPEG has already shrunk.
        return common.transforms.adm_crop(image, cropper.size, fast=cropper.fast)

    def encode(model: Any, pixels: Tensor, _crops: Tensor) -> Tensors:
        return {"latent": mean_then_std(model, pixels).half()}

    def members(feature: Tensors) -> dict[str, bytes]:
        return {f"{name}.npy": common.formats.npy(tensor) for name, tensor in feature.items()}

    return latents_recipe(
        cropper,
        vae,
        source=source,
        crop=cropper.to_bucket if cropper.buckets else crop,
        encode=encode,
        layout=common.layouts.webdataset.TarShards(
            output, members=members, facts=source.facts, scaling=vae.scaling
        ),
        settings={"layout": "webdataset"} | ({"image_to_video": True} if first_frames else {}),
        first_frames=first_frames,
        feature_bytes=(3 if first_frames else 2) * latent_values(cropper, vae),
        disk_advice="a smaller --size, or fewer --frames" if cropper.clips else "a smaller --image-size",
    )


def musubi(
    toml: str, vae: Autoencoder, source: str, name: str | None, image_to_video: bool,
    images: ImageOptions, options: Options,
) -> list[Recipe]:  # fmt: skip
    """musubi-tuner's files, which hold the mean alone. Each [[datasets]] entry of its TOML is one cache."""
    layout, inputs = common.layouts.musubi, common.sources.musubi
    architecture = layout.architecture_of_vae(vae, source, name, options.revision)
    first_frames = inputs.first_frames(architecture, vae, source, options.revision, asked=image_to_video)
    scaling = cache(partial(architecture.scaling, vae))

    def encode(model: Any, pixels: Tensor, _crops: Tensor) -> Tensors:
        return {"mean": common.autoencoders.posterior(model, pixels)[0]}

    return [
        common.recipe.Recipe(
            source=data.source,
            prepare=data.prepare,
            get_ready=scaling,
            load=lambda compute: inputs.with_controls(load_encoder(vae, encode, first_frames, compute)),
            layout=layout.latent_files(data.dataset, architecture, scaling),
            settings=data.settings | {"image_to_video": bool(first_frames)},
            models={"vae": vae.files} | (first_frames.models if first_frames else {}),
            sample_bytes=3 * math.prod(shape := data.largest(vae)),
            feature_bytes=math.prod(shape) // (1 if len(shape) == 2 else 3),  # roughly; clips shrink more
            require_room=partial(vae.require_room, shape),
            order=data.order,
            tolerance=0.05,  # musubi-tuner computes in bf16
            preview=partial(data.preview, vae),
        )
        for data in inputs.Latents.each_of(toml, architecture, images, options)
    ]


# What the layouts share.


@dataclass(frozen=True)
class Cropper:
    """Decodes an image or a video, applies a layout's crop, and mirrors the result for --flip."""

    decoder: common.images.Decoder
    size: int  # the side of a square, or the base size of the buckets
    buckets: dict[float, tuple[int, int]]  # from height / width to (height, width); empty for squares
    flip: bool
    fast: bool  # resize with torch instead of Pillow
    reduces: bool  # decode a large JPEG at the smallest scale that still covers its crop
    clips: ClipReader | None  # reads videos, for --frames
    settings: dict[str, Any]  # these choices, as the cache records them
    input_advice: str  # the flag that would decode faster

    def prepare(self, crop: Callable[[Image, Item], Image], item: Item, data: bytes) -> Sample:
        if self.clips and not common.video.is_still(data):
            return self.clips.sample(item, data)

        def transform(image: Image) -> Image:
            return common.transforms.mirror(crop(image, item)) if self.flip else crop(image, item)

        shape_for = self.shape_for if self.reduces else None
        sample = self.decoder.sample(data, transform, listed_ratio=item.ratio, shape_for=shape_for)
        if self.clips:  # An image is a clip of one frame.
            sample.arrays["pixels"] = sample.arrays["pixels"][None]
        return sample

    def to_bucket(self, image: Image, item: Item) -> Image:
        """Resize and crop to the nearest aspect bucket."""
        width, height = common.images.full_size(image)
        shape = self.shape_for(item.ratio or height / width)
        return common.transforms.bucket_crop(image, shape, self.size, fast=self.fast)

    def shape_for(self, ratio: float) -> tuple[int, int]:
        return common.transforms.bucket_shape(self.buckets, ratio) if self.buckets else self.largest

    @property
    def largest(self) -> tuple[int, int]:
        return max(self.buckets.values(), key=math.prod, default=(self.size, self.size))


def latent_values(cropper: Cropper, vae: Autoencoder) -> int:
    """How many numbers the largest crop's posterior has."""
    frames = 1 + (cropper.clips.frames - 1) // vae.frame_step if cropper.clips else 1
    return 2 * vae.channels * frames * math.prod(cropper.largest) // vae.downscale**2


def mean_then_std(model: Any, pixels: Tensor) -> Tensor:
    """The posterior as float32 (B, 2C, h, w). A deterministic autoencoder gets a std of 0."""
    import torch

    mean, logvar = common.autoencoders.posterior(model, pixels)
    std = torch.zeros_like(mean) if logvar is None else torch.exp(0.5 * logvar.float())
    return torch.cat([mean.float(), std.float()], dim=1)


def stored_posterior(stored: Tensors) -> tuple[Tensor, Tensor]:
    """One item's mean and std in float64, from any layout's files. For --stats and --preview."""
    if "mean" in stored:
        return stored["mean"].double(), (0.5 * stored["logvar"].double()).exp()
    mean, std = stored["latent" if "latent" in stored else "array"].double().chunk(2)
    return mean, std


def draw_preview(cropper: Cropper, vae: Autoencoder, cached: Iterator[Cached], compute: Compute) -> Figure:
    model = vae.load(compute.device, compute.dtype)

    def decode(row: Cached) -> tuple[Any, Tensor]:
        mean, _ = stored_posterior(row.stored)
        return row.sample.arrays["pixels"], common.autoencoders.decode(model, mean[None])[0]

    if cropper.clips:
        return common.preview.strips(cached, lambda row: decode(row)[1])
    return common.preview.reconstructions(cached, cropper.decoder.image, decode)


# The command line.

LayoutName = Literal["ddt", "repa", "pixart-alpha", "pixart-sigma", "webdataset", "musubi"]
DEFAULT_VAES = {"repa": "stabilityai/sd-vae-ft-mse", "pixart-sigma": "madebyollin/sdxl-vae-fp16-fix"}
ONLY_FOR = {  # the flags that only some layouts take
    "multi-scale": ["pixart-sigma", "webdataset"],
    "size": ["webdataset"],
    "frames": ["webdataset"],
    "full-jpegs": ["webdataset"],
    "image-column": ["webdataset"],
    "caption-column": ["webdataset"],
    "label-column": ["webdataset"],
    "image-list-json": ["pixart-alpha", "pixart-sigma"],
    "image-root": ["pixart-alpha", "pixart-sigma", "webdataset"],
    "split": ["ddt", "repa", "webdataset"],
    "architecture": ["musubi"],
}


def default_image_size(context: Context, size: int) -> int | None:
    """REPA trains at 256 px, and musubi-tuner's sizes are in its TOML."""
    source = context.get_parameter_source("image_size")
    is_given = source is not None and source.name == "COMMANDLINE"
    return size if is_given else {"repa": 256, "musubi": None}.get(context.params.get("layout", ""), size)


def main(
    *,
    data_path: Annotated[
        str,
        Option(
            help="An image folder, PixArt's InternData, or musubi's dataset.toml. For webdataset also tars, "
            "zips, parquet, a URL."
        ),
    ],
    split: common.options.Split = None,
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
            min=1,
            max=8192,
            callback=default_image_size,
            help="The crop's side. For repa, the default is 256.",
        ),
    ] = 512,
    layout: Annotated[LayoutName, Option(help="The format to write, named after its trainer.")] = "ddt",
    architecture: common.options.Architecture = None,
    flip: Annotated[bool, Option("--flip", help="Encode the mirrored image.")] = False,
    multi_scale: Annotated[
        bool, Option("--multi-scale", help="Aspect buckets (pixart-sigma, webdataset).")
    ] = False,
    size: Annotated[
        str | None, Option(metavar="HxW", help="webdataset: crop to this height and width.")
    ] = None,
    frames: Annotated[
        int | None, Option(min=1, help="webdataset: read videos too, and encode clips of N frames.")
    ] = None,
    fps: Annotated[float | None, Option(help="Resample videos to this rate. Default: every frame.")] = None,
    clips: Annotated[
        str | None,
        Option(metavar="N|all", help="Take N evenly spaced clips of each video, or all consecutive ones."),
    ] = None,
    image_to_video: Annotated[
        bool, Option("--image-to-video", help="Add the condition that each clip's first frame gives.")
    ] = False,
    full_jpegs: Annotated[
        bool, Option("--full-jpegs", help="webdataset: decode large JPEGs at full size. Slower.")
    ] = False,
    image_column: Annotated[str | None, Option(help="The table's column of images or videos.")] = None,
    caption_column: Annotated[
        str | None, Option(help="The captions' table column, .json field, or suffix in a tar.")
    ] = None,
    label_column: Annotated[str | None, Option(help="The table's column of class numbers, or none.")] = None,
    image_list_json: Annotated[
        list[str] | None, Option(help="PixArt's lists; repeatable. Default: data_info.json.")
    ] = None,
    image_root: Annotated[
        Path | None,
        Option(
            help="Where the paths of a table or a list start. Default: beside it; for PixArt, InternImgs."
        ),
    ] = None,
    stats: Annotated[
        Path | None,
        Option(metavar="FILE.json", help="Write each channel's mean and std over the cache, and stop."),
    ] = None,
    images: common.options.ImageOptions,
    options: common.options.Options,
) -> None:
    """Cache each image's or video's VAE posterior, unscaled and unsampled.

    ddt:          OUTPUT/<image path>.pt, {"mean", "logvar"}, float16 (C, h, w)
    pixart-*:     one .npy per image, float32 (2C, h, w), mean then std
    repa:         the same .npy in OUTPUT/vae-sd, and the crop in OUTPUT/images
    webdataset:   tars with <key>.latent.npy added, the same array in float16;
                  with --frames, (2C, t, h, w)
    musubi:       its .safetensors files, which hold the mean as it scales it

    torchrun --nproc-per-node 8 extract_vae_latents.py --data-path imagenet/train
    """
    check_flags(locals())
    vae = vae or DEFAULT_VAES.get(layout, "stabilityai/sd-vae-ft-ema")
    model = common.autoencoders.describe(vae, config=vae_config, revision=options.revision, lazy=True)
    if layout == "musubi":
        return common.loop.run(
            musubi(data_path, model, vae, architecture, image_to_video, images, options), options
        )
    is_shards = layout == "webdataset"  # they need not match an original script's pixels or buckets
    side, buckets = crop_shapes(model, image_size, size, frames, multi_scale, any_size=is_shards)
    size_name = "{}x{}".format(*common.transforms.parse_size(size)) if size else image_size
    output = output or default_output(
        data_path, layout, f"{frames}x{size_name}" if frames else size_name, flip, split
    )
    begun = common.cache.record.begun(output, "webdataset", options)  # Such a cache keeps its own settings.
    defaults = (begun.settings if begun else ("icc", "reduced_jpegs")) if is_shards else ()
    decoder = common.images.Decoder(
        images,
        default_exif="ignore" if layout == "ddt" else "apply",
        default_icc="apply" if "icc" in defaults else "ignore",
    )
    reduces = "reduced_jpegs" in defaults and not (full_jpegs or images.raw_pixels)
    settings = {"image_size": size_name, "flip": flip, "multi_scale": multi_scale, **decoder.settings}
    settings |= {"reduced_jpegs": True} if reduces else {}
    reader = None
    if frames:
        is_new = "treated_frames" in defaults or "frames" not in defaults
        model.check_frames(frames, step := model.clip_step if is_new else model.frame_step)
        reader = common.video.ClipReader(
            frames,
            step,
            fps,
            partial(common.transforms.bucket_shape, buckets),
            flip,
            is_raw=images.raw_pixels,
            converts_colours=is_new and "icc" in settings,
            in_old_cache=not is_new,
            clips=clips and clips.strip().lower(),
        )
        settings |= reader.settings
    fast = images.resizes_fast(options, by_default=is_shards)
    advice = images.input_advice(options, by_default=is_shards)
    cropper = Cropper(decoder, side, buckets, flip, fast, reduces, reader, settings, advice)

    if layout == "ddt":
        recipe = ddt(Path(data_path), split, output, cropper, model)
    elif layout == "repa":
        recipe = repa(Path(data_path), split, output, cropper, model)
    elif layout == "webdataset":
        source = common.sources.shards(
            data_path,
            image_column=image_column,
            caption_column=caption_column,
            label_column=label_column,
            image_root=image_root,
            split=split,
            output=output,
            videos=bool(frames),
            clips=reader if clips else None,
            run=replace(options, single_process=bool(stats)),
        )
        first_frames = common.video.FirstFrames(model, vae, options.revision) if image_to_video else None
        recipe = webdataset(source, output, cropper, model, first_frames)
    else:
        sigma = layout == "pixart-sigma"
        recipe = pixart(Path(data_path), output, cropper, model, sigma, image_list_json, image_root)

    if stats:
        common.latent_stats.write(stats, recipe, options, stored_posterior)
    else:
        common.loop.run(recipe, options)


def check_flags(given: dict[str, Any]) -> None:
    """Refuse a wrong command before a model is downloaded. `given` holds the arguments of `main`."""
    for flag, layouts in ONLY_FOR.items():
        if given[flag.replace("-", "_")] and given["layout"] not in layouts:
            raise common.errors.UsageError(f"--{flag} needs --layout {' or '.join(layouts)}.")
    if is_musubi := given["layout"] == "musubi":
        common.sources.musubi.refuse_flags(given, "image_size", "output", "flip", "stats")
    needs_frames = given["fps"] is not None or given["clips"] or (given["image_to_video"] and not is_musubi)
    if needs_frames and not given["frames"]:
        raise common.errors.UsageError(
            "--fps, --clips and --image-to-video are for videos. Give --frames too."
        )
    if (given["frames"] or is_musubi) and not given["vae"]:
        flag = "--layout musubi" if is_musubi else "--frames"
        raise common.errors.UsageError(f"{flag} needs --vae: the autoencoder of the model that you train.")
    if given["size"] and given["multi_scale"]:
        raise common.errors.UsageError("--size is one shape. For buckets, give --image-size in its place.")
    if given["layout"] not in ("webdataset", "musubi"):
        common.folders.require_folder(Path(given["data_path"]))


def crop_shapes(
    vae: Autoencoder, side: int, size: str | None, frames: int | None, multi_scale: bool, *, any_size: bool
) -> tuple[int, dict[float, tuple[int, int]]]:
    """The `size` and `buckets` of a Cropper. Without `any_size`, only PixArt's bucket tables are allowed."""
    buckets = {}
    if multi_scale:  # a transformer cuts latents into 2×2 patches
        multiple = 2 * vae.downscale if any_size else None
        buckets = common.transforms.bucket_table(side, multiple=multiple, side_step=vae.side_step)
    elif size or frames:
        height, width = common.transforms.parse_size(size) if size else (side, side)
        side, buckets = min(height, width), {height / width: (height, width)}
    for height, width in buckets.values() or [(side, side)]:
        vae.check_size(height, width)
    return side, buckets


def default_output(data_path: str, layout: str, size: str | int, flip: bool, split: str | None) -> Path:
    if not os.path.isdir(data_path):
        raise common.errors.UsageError(
            "--data-path is not a folder, so there is no default output. Give --output."
        )
    words = [split, str(size), "repa" if layout == "repa" else "latent", "flip" * flip]
    return Path(
        os.path.abspath(data_path)
        + ("" if layout.startswith("pixart") else "_" + "_".join(filter(None, words)))
    )


app = common.cli.app(main)

if __name__ == "__main__":
    app()
