"""Text features, in the files of Pyramid Flow, PixArt or musubi-tuner, or in shards for a diffusers pipeline.

Each layout is one function. `main`, at the end, reads the flags and calls one of them.
"""

from __future__ import annotations

import logging
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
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

    from common.devices import Compute
    from common.items import Item, Sample, Source, Tensors
    from common.layouts import Files
    from common.lists.pixart import InternData
    from common.models import ModelFiles
    from common.options import Options
    from common.pipelines import TextPipeline
    from common.recipe import Cached, Encode, Recipe
    from common.sources import ShardSource

__all__ = ["app", "main"]  # the rest is the recipe: to read and to copy, not to import


def pyramid(
    anno_file: Path, output: Path | None, root: Path, model_path: str, model_name: str,
    padding: Padding, options: Options,
) -> Recipe:  # fmt: skip
    """Pyramid Flow's files: each row's text_fea holds the three tensors of `encode`, with a batch axis."""

    def items(row: common.lists.Row) -> list[Item]:
        common.folders.refuse_url(row.path("text_fea"), "text_fea")
        path = os.path.join(output or "", row.path("text_fea"))
        return [common.items.Item(key_under(root, path), text=row.text("text"))]

    def save(item: Item, feature: Tensors) -> bytes:
        return common.formats.pt(padding.batch_of_one(item, feature))

    source = common.lists.source([anno_file], items)
    files = common.layouts.Files(root, "pyramid", save, per_list=True)
    models = locate_models(model_path, model_name, options)
    return t5_recipe(source, files, models, padding, options, settings={"layout": "pyramid"})


def t5_recipe(
    source: Source,
    files: Files,
    models: dict[str, ModelFiles],
    padding: Padding,
    options: Options,
    *,
    settings: dict[str, Any],
    clean: Callable[[str], str] = str,
    stored_dtype: str | None = None,
    gpu_dtype: Literal["fp16", "bf16"] = "bf16",
    stored_tokens: int | None = None,
    disk_advice: str = "a smaller --max-length",
) -> Recipe:
    """Tokenize and encode with T5, and with the CLIPs if there are any. All T5 layouts use this.

    `stored_tokens` estimates a caption's length, for a layout that stores no padding.
    """
    clips = [name for name in ("clip_1", "clip_2") if name in models]
    # Loaded on first use, so that a run with nothing to do does not wait for transformers.
    tokenizer = cache(lambda name: common.models.tokenizers.load(models[f"{name}_tokenizer"]))

    def tokenize(item: Item, _data: bytes) -> Sample:
        import ftfy
        import numpy as np

        sample = padding.tokenize(tokenizer("t5"), clean(item.text), item)
        for name in clips:  # CLIP was trained on ftfy's text. transformers 4 applied ftfy, and 5 does not.
            tokens = tokenizer(name)(ftfy.fix_text(item.text), padding="max_length", truncation=True)
            sample.arrays[name] = np.array(tokens.input_ids, np.int64)
        return sample

    get_ready = partial(tokenize, common.items.Item(""), b"")

    def load(compute: Compute) -> Encode:
        import torch
        import transformers

        get_ready()
        device, dtype = compute.device, compute.dtype
        t5 = common.fast_t5.FastT5(common.models.load_t5(models["t5"], device, dtype), fast=compute.fast)
        kind = "CLIPTextModelWithProjection" if len(clips) == 2 else "CLIPTextModel"  # SD3's, or FLUX's
        encoders = [common.models.load(getattr(transformers, kind), models[n], device, dtype) for n in clips]
        stored = getattr(torch, stored_dtype) if stored_dtype else compute.run_dtype
        # In fp16, T5's `wo` layers stay float32 for its range, not its precision, so TF32 is enough.
        use_tf32 = device.type == "cuda" and dtype == torch.float16

        def encode(batch: Tensors) -> Tensors:
            outputs = [clip(compute.upload(batch[name])) for name, clip in zip(clips, encoders, strict=True)]
            pooled = [output.text_embeds if len(clips) == 2 else output.pooler_output for output in outputs]
            with common.devices.matmul_precision("high" if use_tf32 else "highest"):
                embed = t5(batch["input_ids"], batch["attention_mask"], bool(batch["encode_padding"].any()))
            features = {"prompt_embed": embed.to(stored), "prompt_attention_mask": batch["attention_mask"]}
            return features | ({"pooled_prompt_embed": torch.cat(pooled, 1).to(stored)} if pooled else {})

        return encode

    value_bytes = 4 if (stored_dtype or options.dtype) in ("float32", "fp32") else 2
    return common.recipe.Recipe(
        source=source,
        prepare=tokenize,
        get_ready=get_ready,
        load=load,
        layout=files,
        # A new choice of yours goes here, so that a run with another value is refused.
        settings={"max_length": padding.length, "padding": padding.mode, **settings},
        models=models,
        extras=null_prompt_items(padding.null_key),
        gpu_dtype=gpu_dtype,
        batch_values=16384,
        feature_bytes=(stored_tokens or padding.length) * models["t5"].config.get("d_model", 0) * value_bytes,
        disk_advice=disk_advice,
        tolerance=0.08,  # the originals compute in bf16
        # Longest first. Equal captions end up side by side, where the loop encodes them once.
        order=lambda item: (-len(item.text) << 32) + zlib.crc32(item.text.encode()),
        preview=partial(draw_preview, padding.length),
    )


# The other layouts. To drop one from your copy, delete its function and its branch in `main`.


def pixart(
    data: InternData,
    root: Path,
    sigma: bool,
    compress: bool,
    model_path: str,
    padding: Padding,
    options: Options,
) -> Recipe:
    """PixArt's files, alpha's or Sigma's: one .npz for each caption of data_info.json."""
    folder = pixart_folder(sigma)

    def items(row: common.lists.Row) -> Iterator[Item]:
        name = data.name(row.path("path"), ".npz")
        yield common.items.Item(f"{folder}/{name}", text=row.text("prompt"))
        if sigma and row.get("sharegpt4v"):
            yield common.items.Item(f"sharegpt4v_{folder}/{name}", text=row.text("sharegpt4v"))

    def save(item: Item, feature: Tensors) -> bytes:
        full = padding.batch_of_one(item, feature)
        embed, mask = full["prompt_embed"], full["prompt_attention_mask"]
        if item.key == padding.null_key:
            mask_name = "uncond_prompt_embeds_mask" if sigma else "uncond_prompt_attention_mask"
            return common.formats.pt({"uncond_prompt_embeds": embed, mask_name: mask})
        arrays = {"caption_feature": embed, "attention_mask": mask.short() if sigma else mask}
        return common.formats.npz(arrays, compress=compress)

    source, files = data.source(items), common.layouts.Files(root, folder, save, shares_root=True)
    models = locate_models(model_path, None, options, made_for=("PixArt",))
    return t5_recipe(
        source,
        files,
        models,
        padding,
        options,
        settings={"layout": "pixart-sigma" if sigma else "pixart-alpha", **data.settings},
        clean=str.strip if sigma else clean_for_alpha,
        stored_dtype="float16" if sigma else "float32",
        gpu_dtype="fp16" if sigma else "bf16",
        disk_advice="--padding zero --compress",
    )


def pixart_folder(sigma: bool) -> str:
    return "caption_features_new" if sigma else "caption_feature_wmask"


def clean_for_alpha(caption: str) -> str:
    from diffusers import PixArtAlphaPipeline as Pipeline
    from diffusers.utils import is_bs4_available, is_ftfy_available

    if not (is_bs4_available() and is_ftfy_available()):
        raise common.errors.UsageError(
            "Cleaning PixArt-alpha's captions needs `pip install ftfy beautifulsoup4`."
        )
    warnings.filterwarnings("ignore", message="The input .*looks more like")  # for captions that are URLs
    # PixArt cleans each caption twice. diffusers has the routine as a method, which needs only its class.
    return Pipeline._clean_caption(Pipeline, Pipeline._clean_caption(Pipeline, caption))


def t5_shards(
    source: ShardSource,
    root: Path,
    model_path: str,
    model_name: str | None,
    padding: Padding,
    options: Options,
    made_for: tuple[str, ...],
) -> Recipe:
    """Tars with <key>.t5.npy added to each sample, unpadded, and <key>.pooled.npy if there are CLIPs."""

    def members(feature: Tensors) -> dict[str, bytes]:
        arrays = {"t5.npy": feature["prompt_embed"][: int(feature["prompt_attention_mask"].sum())]}
        if "pooled_prompt_embed" in feature:
            arrays["pooled.npy"] = feature["pooled_prompt_embed"]
        return {name: common.formats.npy(array) for name, array in arrays.items()}

    def save(item: Item, null_prompt: Tensors) -> bytes:
        return common.formats.pt(padding.batch_of_one(item, null_prompt))

    if not model_name:  # a pipeline's last text encoder shows which kind it is
        folders = ["text_encoder_3", "text_encoder_2", "text_encoder", ""]
        last = common.models.locate(model_path, folders, kind="config", revision=options.revision).name
        kinds = (name for name, row in SUFFIXES.items() if last == f"{model_path}/text_encoder{row['t5']}")
        model_name = next(kinds, None)
    facts = source.facts | {"max_length": padding.length}
    files = common.layouts.webdataset.TarShards(root, members=members, facts=facts, save=save)
    models, settings = locate_models(model_path, model_name, options, made_for), {"layout": "webdataset"}
    return t5_recipe(
        source, files, models, padding, options, settings=settings, stored_dtype="float16", stored_tokens=64
    )


def pipeline_shards(
    source: ShardSource, root: Path, pipeline: TextPipeline, null_key: str | None, options: Options
) -> Recipe:
    """Tars with <key>.prompt.safetensors added to each sample: what the pipeline itself computes."""
    return common.recipe.Recipe(
        source=source,
        prepare=pipeline.prepare,
        require_room=pipeline.require_room,
        load=pipeline.load,
        layout=common.layouts.webdataset.TarShards(
            root, members=pipeline.members, facts=source.facts | pipeline.facts, save=pipeline.save
        ),
        settings={"layout": "webdataset", **pipeline.settings},
        models=pipeline.models,
        extras=null_prompt_items(null_key),
        gpu_dtype="bf16",
        batch_values=1024 if pipeline.sees else 16384,  # An image costs far more than a caption.
        feature_bytes=pipeline.feature_values * (4 if options.dtype == "fp32" else 2),
        disk_advice="a smaller --max-length",
        preview=pipeline.preview,
    )


def musubi(toml: str, model_path: str, name: str | None, options: Options) -> list[Recipe]:
    """musubi-tuner's files, from a diffusers pipeline. Each [[datasets]] entry of its TOML is one cache."""
    layout, revision = common.layouts.musubi, options.revision
    architecture = layout.architecture_of_text(model_path, name, revision)
    datasets = common.sources.musubi.Texts.each_of(toml, architecture, common.options.ImageOptions(), options)
    pipeline = common.pipelines.TextPipeline(
        model_path, revision=revision, max_length=architecture.tokens, lazy=True,
        trimmed_padding=True, first_frames=False,
    )  # fmt: skip
    return [
        common.recipe.Recipe(
            source=data.source,
            prepare=partial(data.prepare, pipeline),
            require_room=pipeline.require_room,
            load=pipeline.load,
            layout=layout.text_files(data.dataset, architecture, pipeline.embeds),
            settings=data.settings | pipeline.settings,
            models=pipeline.models,
            gpu_dtype="bf16",
            batch_values=1024 if pipeline.sees else 16384,
            feature_bytes=2 * pipeline.feature_values,
            tolerance=0.08,  # musubi-tuner computes in bf16
            preview=pipeline.preview,
        )
        for data in datasets
    ]


# What the layouts share.

TRUNCATED = "Captions truncated"
UNKNOWN_TOKENS = "Captions with characters that the tokenizer does not know"
SUFFIXES: dict[str | None, dict[str, str]] = {  # of each encoder's `text_encoder` and `tokenizer` folders
    "pyramid_flux": {"t5": "_2", "clip_1": ""},
    "pyramid_mmdit": {"t5": "_3", "clip_1": "", "clip_2": "_2"},
    None: {"t5": ""},  # a T5 on its own, or as a pipeline's only encoder
}


@dataclass(frozen=True)
class Padding:
    """Truncates and pads T5's tokens before the model, and its features after it."""

    length: int
    mode: str  # "encode": T5 computes the padding rows. "zero": they hold zeros.
    null_key: str | None  # of the --null-prompt item

    def is_encoded(self, item: Item) -> bool:
        # Sigma reads the null prompt's padding rows, under the real caption's mask.
        return self.mode == "encode" or item.key == self.null_key

    def tokenize(self, tokenizer: Any, caption: str, item: Item) -> Sample:
        import numpy as np

        ids = tokenizer(caption, truncation=True, max_length=self.length + 1).input_ids
        notes = [TRUNCATED] if len(ids) > self.length else []
        ids = ids[:-1][: self.length - 1] + ids[-1:]  # a truncated caption keeps its end token
        notes += [UNKNOWN_TOKENS] if tokenizer.unk_token_id in ids else []
        # With zero padding, round up to a multiple of 16, so that captions of similar length share batches.
        width = self.length if self.is_encoded(item) else min(self.length, -(-len(ids) // 16) * 16)
        arrays = {
            "input_ids": np.array(ids + [tokenizer.pad_token_id] * (width - len(ids)), np.int64),
            "attention_mask": (np.arange(width) < len(ids)).astype(np.int64),
            "encode_padding": np.array(self.is_encoded(item)),
        }
        return common.items.Sample(arrays, notes)

    def batch_of_one(self, item: Item, feature: Tensors) -> Tensors:
        """A feature at its full length, with the batch axis that the originals' files have."""
        from torch.nn.functional import pad

        if not self.is_encoded(item):
            mask = feature["prompt_attention_mask"]
            embed = feature["prompt_embed"][: int(mask.sum())]
            feature = feature | {
                "prompt_embed": pad(embed, (0, 0, 0, self.length - len(embed))),
                "prompt_attention_mask": pad(mask, (0, self.length - len(mask))),
            }
        return {name: value[None] for name, value in feature.items()}


def locate_models(
    path: str, model_name: str | None, options: Options, made_for: tuple[str, ...] = ()
) -> dict[str, ModelFiles]:
    """The files of each encoder and its tokenizer. `made_for` names the pipelines that this layout suits."""
    locate = partial(common.models.locate, path, revision=options.revision, lazy=options.dry_run)
    suffixes, top = SUFFIXES[model_name], [] if model_name else [""]
    t5 = locate([f"text_encoder{suffixes['t5']}", *top], lazy=True)  # a wrong model costs no download
    advice = "For a diffusers pipeline's own features, use --layout webdataset --pipeline in a new cache."
    if (kind := t5.config.get("model_type")) not in ("t5", "umt5", "mt5"):
        sd3 = " Pyramid Flow's SD3 encoders need --model-name pyramid_mmdit." * (model_name == "pyramid_flux")
        raise common.errors.UsageError(f"{t5.name} holds a model of type {kind}, not a T5.{sd3} {advice}")
    if (pipeline := common.models.pipeline_class(path, options.revision)) and not pipeline.startswith(
        made_for
    ):
        logging.getLogger("featcache").warning(
            f"{path} is a {pipeline}, which wants other features than this run stores. {advice}"
        )
    models = {}
    for name, suffix in suffixes.items():
        models[f"{name}_tokenizer"] = locate([f"tokenizer{suffix}", *top], kind="tokenizer")
        models[name] = locate([f"text_encoder{suffix}", *top])
    return models


def null_prompt_items(key: str | None) -> list[Item]:
    return [common.items.Item(key)] if key else []


def key_under(root: Path, path: str | Path) -> str:
    """A file's path relative to the cache's root, or its absolute path if it is outside the root."""
    return os.path.abspath(path).removeprefix(f"{root}/")


def draw_preview(max_length: int, cached: Iterator[Cached], _compute: Compute) -> Figure:
    def tokens(stored: Tensors) -> int:
        masks = [value for name, value in stored.items() if name.endswith("attention_mask")]
        return int(masks[0].sum()) if masks else len(stored["t5"])

    return common.preview.token_lengths(
        cached, lambda row: (tokens(row.stored), TRUNCATED in row.sample.notes), max_length
    )


# The command line.

LayoutName = Literal["pyramid", "pixart-alpha", "pixart-sigma", "webdataset", "musubi"]
ModelName = Literal["pyramid_flux", "pyramid_mmdit"]
DEFAULT_LENGTHS = {"pyramid": 128, "pixart-alpha": 120}  # and otherwise 300
ONLY_FOR = {  # the flags that only some layouts take
    "anno-file": ["pyramid"],
    "caption-column": ["webdataset"],
    "compress": ["pixart-alpha", "pixart-sigma"],
    "data-path": ["pixart-alpha", "pixart-sigma", "webdataset", "musubi"],
    "image-column": ["webdataset"],
    "image-root": ["webdataset"],
    "label-column": ["webdataset"],
    "image-list-json": ["pixart-alpha", "pixart-sigma"],
    "model-name": ["pyramid", "webdataset"],
    "multi-scale": ["pixart-sigma"],
    "no-images": ["webdataset"],
    "pipeline": ["webdataset"],
    "split": ["webdataset"],
    "architecture": ["musubi"],
}


def main(
    *,
    model_path: Annotated[
        str, Option(help="Hub id or folder: Pyramid Flow's, a T5, or a diffusers pipeline.")
    ],
    anno_file: Annotated[Path | None, Option(help="pyramid: JSON Lines of {text, text_fea}.")] = None,
    data_path: Annotated[
        str | None,
        Option(
            help="PixArt's InternData; musubi's dataset.toml; or tars, captioned images, a table, prompts or "
            "a URL."
        ),
    ] = None,
    split: common.options.Split = None,
    output: Annotated[
        Path | None, Option(help="Output folder. For pyramid, relative text_fea paths start here.")
    ] = None,
    layout: Annotated[LayoutName, Option(help="The format to write, named after its trainer.")] = "pyramid",
    architecture: common.options.Architecture = None,
    pipeline: Annotated[
        bool | None,
        Option(
            "--pipeline/--no-pipeline",
            help="webdataset: store what a pipeline computes (the default for one), or plain T5 features.",
        ),
    ] = None,
    model_name: Annotated[
        ModelName | None, Option(help="Pyramid Flow's encoders. Default: pyramid_flux.")
    ] = None,
    max_length: Annotated[
        int | None,
        Option(
            min=2,
            max=4096,
            help="Tokens. Default: 300; pyramid 128; pixart-alpha 120; a pipeline's own.",
        ),
    ] = None,
    padding: Annotated[
        Literal["encode", "zero"],
        Option(help="encode: T5 computes the padding rows, as in the originals. zero: much faster."),
    ] = "encode",
    null_prompt: Annotated[Path | None, Option(help="Also write the empty caption's features here.")] = None,
    image_list_json: Annotated[
        list[str] | None, Option(help="PixArt's lists; repeatable. Default: data_info.json.")
    ] = None,
    compress: Annotated[bool, Option("--compress", help="Compress PixArt's .npz files. Slow.")] = False,
    multi_scale: Annotated[
        bool, Option("--multi-scale", help="pixart-sigma: name the files as the multi-scale loader does.")
    ] = False,
    image_column: Annotated[str | None, Option(help="webdataset: a table's column of images.")] = None,
    caption_column: Annotated[
        str | None, Option(help="webdataset: the captions' table column, .json field or suffix.")
    ] = None,
    label_column: Annotated[
        str | None, Option(help="webdataset: a table's column of labels, or none.")
    ] = None,
    image_root: Annotated[Path | None, Option(help="webdataset: where a table's paths start.")] = None,
    caption: Annotated[
        str | None, Option(metavar="TEXT", help="The caption of each sample that has none.")
    ] = None,
    no_images: Annotated[
        bool | None,
        Option(
            "--no-images/--images",
            help="webdataset: --images copies images and videos too. A begun cache keeps its choice.",
        ),
    ] = None,
    options: common.options.Options,
) -> None:
    """Cache each caption's text-encoder features.

    pyramid:      at text_fea, {"prompt_embed", "prompt_attention_mask",
                  "pooled_prompt_embed"}
    pixart-*:     one .npz per caption, with caption_feature and attention_mask
    webdataset:   tars with <key>.t5.npy added, which has no padding,
                  or for a pipeline <key>.prompt.safetensors
    musubi:       its _te.safetensors files, from a diffusers pipeline's encoder

    torchrun --nproc-per-node 8 extract_text_features.py \\
        --anno_file video_text.jsonl --model_path rain1011/pyramid-flow-miniflux
    """
    check_flags(locals())
    root = Path(os.path.abspath(output or (anno_file.parent if anno_file else str(data_path))))
    null_key = key_under(root, null_prompt) if null_prompt else None
    mode = "zero" if layout == "webdataset" else padding  # shards store no padding rows
    pad = Padding(max_length or DEFAULT_LENGTHS.get(layout, 300), mode, null_key)

    if anno_file:  # only the pyramid layout takes one
        recipes = [pyramid(anno_file, output, root, model_path, model_name or "pyramid_flux", pad, options)]
    elif layout == "musubi":
        recipes = musubi(str(data_path), model_path, architecture, options)
    elif layout == "webdataset":
        # Where no flag is given, a begun cache keeps its own choices. Older ones do not say, and hold images.
        begun = common.cache.record.begun(root, "webdataset", options)
        if no_images is None:
            no_images = not (begun and begun.choices.get("images", True))
        made_for = ("",) if pipeline is False else ()  # With --no-pipeline, any pipeline's T5 is wanted.
        if pipeline is None:
            pipeline = (
                "pipeline" in begun.settings
                if begun
                else not model_name and bool(common.models.pipeline_class(model_path, options.revision))
            )
        if pipeline and (model_name or padding != "encode"):
            raise common.errors.UsageError(
                "A pipeline chooses its encoders and padding. Drop --model-name and --padding, or pass "
                "--no-pipeline."
            )
        encoders = (
            common.pipelines.TextPipeline(
                model_path,
                revision=options.revision,
                max_length=max_length,
                null_prompt=bool(null_prompt),
                lazy=True,
                trimmed_padding=not begun or "trimmed_padding" in begun.settings,
            )
            if pipeline
            else None
        )
        source = common.sources.shards(
            str(data_path),
            image_column=image_column,
            caption_column=caption_column,
            label_column=label_column,
            image_root=image_root,
            split=split,
            output=output,
            prompts=True,
            videos=True,
            images=not no_images,
            caption=caption,
            sees=encoders.sees if encoders else "",
            run=options,
        )
        if encoders:
            recipes = [pipeline_shards(source, root, encoders, null_key, options)]
        else:
            recipes = [t5_shards(source, root, model_path, model_name, pad, options, made_for)]
    else:
        sigma = layout == "pixart-sigma"
        data = common.lists.pixart.InternData(
            Path(str(data_path)),
            sigma=sigma,
            list_names=image_list_json,
            multi_scale=multi_scale,
            features=root / pixart_folder(sigma),
        )
        recipes = [pixart(data, root, sigma, compress, model_path, pad, options)]

    if caption and layout != "webdataset":
        recipes = [replace(each, source=common.lists.with_caption(each.source, caption)) for each in recipes]
    common.loop.run([replace(each, needs_captions=caption is None) for each in recipes], options)


def check_flags(given: dict[str, Any]) -> None:
    """Refuse a wrong command before a model is downloaded. `given` holds the arguments of `main`."""
    layout = given["layout"]
    needed = {"pyramid": ["anno-file"], "webdataset": ["data-path", "output"]}.get(layout, ["data-path"])
    for flag, layouts in ONLY_FOR.items():
        if given[flag.replace("-", "_")] and layout not in layouts:
            raise common.errors.UsageError(
                f"--layout {layout} reads --{needed[0]}, and takes no --{flag}. "
                f"That flag is for --layout {' or '.join(layouts)}."
            )
    if missing := [f"--{flag}" for flag in needed if not given[flag.replace("-", "_")]]:
        raise common.errors.UsageError(f"--layout {layout} needs {' and '.join(missing)}.")
    if layout == "musubi":
        common.sources.musubi.refuse_flags(given, "output", "max_length", "null_prompt")
    if layout.startswith("pixart"):
        common.folders.refuse_url(given["data_path"])


app = common.cli.app(main, aliases={"--dtype": "--model-dtype"})

if __name__ == "__main__":
    app()
