"""The cache of kohya-ss/musubi-tuner: its architectures, buckets, clip windows, file names and tensor names.

Its trainer reads every matching file of a folder, and takes a bucket from the size in the file's name.
Each [[datasets]] entry is one cache of latents and one of text, which share that folder.
sources/musubi.py lists and decodes their inputs.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, repeat
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from .. import formats, models
from ..errors import BadItem, UsageError
from ..items import Item, Tensors
from ..messages import log
from . import Files

if TYPE_CHECKING:
    from torch import Tensor

    from ..autoencoders import Autoencoder
    from ..lists.musubi import Dataset

Size = tuple[int, int]  # width and height, in musubi-tuner's order
Kind = Literal["latents", "text"]

_STEP = 16  # A bucket's sides are multiples of this.
FRAME_STEP, _WAN_FPS = 4, 16
_SEEN_AREA = 384 * 384  # of a control image, for Qwen-Image-Edit's text encoder
_FORMAT_VERSION = "1.0.1"


# Architectures


class Architecture(NamedTuple):
    name: str  # ends the files' names
    long_name: str
    pipelines: str  # a pattern for the names of diffusers' classes
    autoencoder: tuple[str, int]  # its class, and its latents' channels
    latent_dtype: str
    text: str  # the tensor's name. With "varlen", it has no padding.
    tokens: int | None = 512
    takes_controls: bool = False
    text_width: int = 0  # of the text encoder, where only that tells it from another architecture

    def scaling(self, vae: Autoencoder) -> dict[str, Any]:
        """How the stored latents are scaled. Z-Image's are not, as its trainer does that."""
        unscaled = {"shift_factor": 0.0, "scaling_factor": 1.0, "latent_patch": 1}
        return unscaled if self.name == "zi" else vae.scaling()


_WAN, _QWEN, _FLUX2 = ("AutoencoderKLWan", 16), ("AutoencoderKLQwenImage", 16), ("AutoencoderKLFlux2", 32)
ARCHITECTURES = (
    Architecture("wan", "wan", "Wan(ImageToVideo)?", _WAN, "bfloat16", "varlen_t5"),
    Architecture("qi", "qwen_image", "QwenImage", _QWEN, "bfloat16", "varlen_vl_embed", 1024),
    Architecture(
        "qie", "qwen_image", "QwenImageEdit(Plus)?", _QWEN, "bfloat16", "varlen_vl_embed", None, True
    ),
    Architecture("zi", "z_image", "ZImage", ("AutoencoderKL", 16), "float32", "varlen_llm_embed"),
    Architecture("f2d", "flux_2_dev", "Flux2", _FLUX2, "float32", "ctx_vec", 512, True),
    Architecture("f2k4b", "flux_2_klein_4b", "Flux2Klein", _FLUX2, "float32", "ctx_vec", 512, True, 2560),
    Architecture("f2k9b", "flux_2_klein_9b", "Flux2Klein", _FLUX2, "float32", "ctx_vec", 512, True, 4096),
)
_COVERED = "--layout musubi covers Wan (not its 5B model), Qwen-Image and its Edit, Z-Image and FLUX.2."


def architecture_of_vae(
    vae: Autoencoder, source: str, given: str | None, revision: str | None
) -> Architecture:
    """`given` is --architecture. It may name any that uses this autoencoder."""
    kinds = {(vae.class_name, vae.channels)}
    kinds |= {_QWEN} if _WAN in kinds and not vae.files.config else set()  # Their single files look the same.
    served = [each for each in ARCHITECTURES if each.autoencoder in kinds]
    if vae.class_name == "AutoencoderKL" and vae.files.config.get("scaling_factor", 0.3611) != 0.3611:
        served = []  # Z-Image has the autoencoder of FLUX.1. That of SD3 differs only in its values.
    if not given and pipeline_in(source, revision):
        served = [each for each in served if each in _of_pipeline(source, revision)]
    return _chosen(served, given, source)


def architecture_of_text(source: str, given: str | None, revision: str | None) -> Architecture:
    if not pipeline_in(source, revision):
        raise UsageError(
            f"{source} is no diffusers pipeline. For --layout musubi, the text encoder comes from one, not "
            "from a single file. Give --model-path its folder or hub id, such as Qwen/Qwen-Image or "
            "Wan-AI/Wan2.1-T2V-1.3B-Diffusers. Only the text encoder is fetched."
        )
    return _chosen(_of_pipeline(source, revision), given, source)


def pipeline_in(source: str, revision: str | None) -> str:
    return "" if models.finding.is_single_file(source) else models.pipeline_class(source, revision)


def _of_pipeline(source: str, revision: str | None) -> list[Architecture]:
    name = pipeline_in(source, revision)
    found = [each for each in ARCHITECTURES if re.fullmatch(f"{each.pipelines}Pipeline", name)]
    if len(found) < 2:
        return found
    config = models.locate(source, ["text_encoder"], kind="config", revision=revision).config
    return [each for each in found if each.text_width == config.get("hidden_size")] or found


def _chosen(served: list[Architecture], given: str | None, source: str) -> Architecture:
    names = " or ".join(f"{each.name} ({each.long_name}{' edit' * (each.name == 'qie')})" for each in served)
    if not served:
        raise UsageError(f"{source} is of another kind of model. {_COVERED}")
    if len(chosen := [each for each in served if given in (None, each.name)]) != 1:
        problem = f"is not for --architecture {given}" if given else "serves several architectures"
        raise UsageError(f"{source} {problem}. Give --architecture {names}.")
    log.info(f"musubi-tuner's architecture: {chosen[0].name}.")
    return chosen[0]


# Buckets and clip windows


def bucket(dataset: Dataset, size: Size) -> Size:
    """The size to which an image or a video is resized and cropped. Videos always have buckets."""
    area = math.prod(dataset.resolution)
    if not dataset.has_videos and not dataset.enable_bucket:
        return dataset.resolution
    if not dataset.has_videos and dataset.bucket_no_upscale and math.prod(size) <= area:
        return _own_size(size)
    return _nearest(_buckets(area), size)


def control_bucket(dataset: Dataset, size: Size, target: Size) -> Size:
    """The same for a control image, whose image has the bucket `target`."""
    area = math.prod(dataset.control_resolution) if dataset.control_resolution else math.inf
    if dataset.no_resize_control and math.prod(size) <= area:
        return _own_size(size)
    return _of_area(int(area), size) if dataset.control_resolution else target


def seen_size(size: Size) -> Size:
    """The size at which Qwen-Image-Edit's text encoder sees a control image's crop."""
    return _of_area(_SEEN_AREA, size)


def clip_lengths(dataset: Dataset) -> list[int]:
    return [] if dataset.frame_extraction == "full" else sorted(set(map(_clip_length, dataset.target_frames)))


def windows(dataset: Dataset, frames: int) -> list[tuple[int, int]]:
    """The first frame and the length of each clip, in a video that has so many `frames`."""
    if dataset.frame_extraction == "full":
        return [(0, _clip_length(min(frames, dataset.max_frames)))]
    found: list[tuple[int, int]] = []
    for length in (each for each in clip_lengths(dataset) if each <= frames):
        last = frames - length
        starts = {
            "head": [0],
            "chunk": range(0, last + 1, length),
            "slide": range(0, last + 1, dataset.frame_stride),
            "uniform": np.linspace(0, last, min(dataset.frame_sample, 2 * last + 1), dtype=int).tolist(),
        }
        found += ((start, length) for start in dict.fromkeys(starts[dataset.frame_extraction]))
    return found


def kept_frames(source_fps: float | None) -> Iterator[int]:
    """The numbers of the stored frames that count. The sum is of floats, as its rounding decides some."""
    previous = -1
    for number, counter in enumerate(accumulate(repeat(_WAN_FPS / (source_fps or _WAN_FPS)), initial=0.0)):
        if int(counter) != previous:
            yield number
        previous = int(counter)


def _clip_length(frames: int) -> int:
    return frames - (frames - 1) % FRAME_STEP


def _down(side: float) -> int:
    return int(side) // _STEP * _STEP


def _own_size(size: Size) -> Size:
    if min(size) < _STEP:
        raise BadItem(f"{size[0]} x {size[1]} pixels has a side under {_STEP} px")
    return _down(size[0]), _down(size[1])


@cache
def _buckets(area: int) -> list[Size]:
    root = math.isqrt(area)
    sides = [(side, _down(area // side)) for side in range(_down(root // 2), root + _STEP, _STEP)]
    return sorted({*sides, *((height, width) for width, height in sides)})


def _of_area(area: int, size: Size) -> Size:
    middle = _down(math.sqrt(area * (size[0] / size[1])))
    widths = range(max(_STEP, middle - 2 * _STEP), middle + 3 * _STEP, _STEP)
    return _nearest([(width, max(_STEP, _down(area // width))) for width in widths], size)


def _nearest(sizes: Sequence[Size], size: Size) -> Size:
    return min(sizes, key=lambda each: abs(each[0] / each[1] - size[0] / size[1]))


# Files


class Span(NamedTuple):
    """The numbers in a latent's file name. An image has its own size there, and a clip that of its bucket."""

    width: int
    height: int
    start: int = 0
    frames: int = 0  # of a clip; 0 for an image


def latent_name(architecture: Architecture, stem: str, span: Span) -> str:
    window = f"_{span.start:05d}-{span.frames:03d}" if span.frames else ""
    return f"{stem}{window}_{span.width:04d}x{span.height:04d}{_ending(architecture, 'latents')}"


def text_name(architecture: Architecture, stem: str) -> str:
    return stem + _ending(architecture, "text")


def outputs(dataset: Dataset, architecture: Architecture, kind: Kind) -> list[str]:
    """The names of the files that the trainer would find."""
    names = os.listdir(dataset.cache) if os.path.isdir(dataset.cache) else ()
    return [name for name in names if name.endswith(_ending(architecture, kind)) and name[0] != "."]


def latent_files(
    dataset: Dataset, architecture: Architecture, scaling: Callable[[], dict[str, Any]]
) -> Files:
    """A feature holds the posterior's "mean", those of "control_0" and so on, and any of `FirstFrames`."""
    name, dtype = architecture.name, architecture.latent_dtype

    def save(item: Item, feature: Tensors) -> bytes:
        import torch

        tensors, span = {}, Span(*item.span)
        for part, value in feature.items():
            if part == "image_embeds":  # It is float16, although its name has the latents' type.
                tensors[f"clip_{dtype}"] = value
                continue
            value = value if part == "condition" else _scaled(value.float(), **scaling())
            value = value[:, None] if name.startswith("qi") else value
            sizes = (1, *value.shape[1:]) if name == "zi" else value.shape[1:]
            prefix = {"mean": "latents", "condition": "latents_image"}.get(part, f"latents_{part}")
            tensors[f"{prefix}_{'x'.join(map(str, sizes))}_{dtype}"] = value.to(getattr(torch, dtype))
        metadata = {"architecture": architecture.long_name, "width": span.width, "height": span.height}
        metadata |= {"frame_count": span.frames} if span.frames else {}
        return formats.safetensors(tensors, metadata | {"format_version": _FORMAT_VERSION})

    return _files(dataset, architecture, "latents", save)


def stored_mean(architecture: Architecture, vae: Autoencoder, stored: Tensors) -> Tensor:
    """The posterior's mean, from the tensors of a latent's file."""
    [latent] = (value.float() for name, value in stored.items() if re.match(r"latents_\d", name))
    mean = _unscaled(latent, **architecture.scaling(vae))
    return mean[:, 0] if architecture.name.startswith("qi") else mean


def text_files(dataset: Dataset, architecture: Architecture, embeds: Callable[..., Tensor]) -> Files:
    """`embeds(feature, padded=...)` gives a caption's rows."""

    def save(item: Item, feature: Tensors) -> bytes:
        rows = embeds(feature, padded=not architecture.text.startswith("varlen")).bfloat16()
        metadata = {
            "architecture": architecture.long_name,
            "caption1": item.text,
            "format_version": _FORMAT_VERSION,
        }
        return formats.safetensors({f"{architecture.text}_bfloat16": rows}, metadata)

    return _files(dataset, architecture, "text", save)


def _ending(architecture: Architecture, kind: Kind) -> str:
    return f"_{architecture.name}{'_te' if kind == 'text' else ''}.safetensors"


def _files(
    dataset: Dataset, architecture: Architecture, kind: Kind, save: Callable[[Item, Tensors], bytes]
) -> Files:
    return Files(
        dataset.cache,
        f"musubi-{architecture.name}-{kind}",
        save,
        listing=lambda _root: outputs(dataset, architecture, kind),
        shares_root=True,
    )


def _scaled(mean: Tensor, *, shift_factor: Any, scaling_factor: Any, latent_patch: int) -> Tensor:
    import torch

    channels_last = torch.pixel_unshuffle(mean, latent_patch).movedim(0, -1)
    return ((channels_last - torch.tensor(shift_factor)) * torch.tensor(scaling_factor)).movedim(-1, 0)


def _unscaled(latent: Tensor, *, shift_factor: Any, scaling_factor: Any, latent_patch: int) -> Tensor:
    import torch

    channels_last = latent.movedim(0, -1) / torch.tensor(scaling_factor) + torch.tensor(shift_factor)
    return torch.pixel_shuffle(channels_last.movedim(-1, 0), latent_patch)
