"""The cache of kohya-ss/musubi-tuner: its architectures, buckets, clip windows, file names and tensor names.

Its trainer reads every matching file of a folder, and takes a bucket from the size in the file's name.
Each [[datasets]] entry is one cache of latents and one of text, which share that folder.
"""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate, chain, islice, repeat, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from .. import autoencoders, formats, models, transforms
from ..distributed import Ranks
from ..distributed.team import from_leader
from ..errors import BadItem, UsageError, cause_of
from ..hashes import Identity, combine, hash_file, read_file, stamp_file
from ..images import Decoder
from ..items import MAX_CLIP_BYTES, Item, Sample, Source, Task, Tensors
from ..lists.musubi import Dataset, Media, datasets, stem
from ..messages import NAMES_SHOWN, log, remarks, some
from ..options import ImageOptions, Options
from ..workers import Workers
from . import Files

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from ..autoencoders import Autoencoder
    from ..devices import Compute
    from ..pipelines import TextPipeline
    from ..recipe import Cached, Encode
    from ..video import FirstFrames

Size = tuple[int, int]  # width and height, in musubi-tuner's order

_STEP = 16  # A bucket's sides are multiples of this.
_FRAME_STEP, _WAN_FPS = 4, 16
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
    if not given and _pipeline_in(source, revision):
        served = [each for each in served if each in _of_pipeline(source, revision)]
    return _chosen(served, given, source)


def architecture_of_text(source: str, given: str | None, revision: str | None) -> Architecture:
    if not _pipeline_in(source, revision):
        raise UsageError(
            f"{source} is no diffusers pipeline. For --layout musubi, the text encoder comes from one, not "
            "from a single file. Give --model-path its folder or hub id, such as Qwen/Qwen-Image or "
            "Wan-AI/Wan2.1-T2V-1.3B-Diffusers. Only the text encoder is fetched."
        )
    return _chosen(_of_pipeline(source, revision), given, source)


def _pipeline_in(source: str, revision: str | None) -> str:
    return "" if models.finding.is_single_file(source) else models.pipeline_class(source, revision)


def _of_pipeline(source: str, revision: str | None) -> list[Architecture]:
    name = _pipeline_in(source, revision)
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


def first_frames(
    architecture: Architecture, vae: Autoencoder, source: str, revision: str | None, *, asked: bool
) -> FirstFrames | None:
    """What adds the tensors of image to video, if --image-to-video has `asked` or the pipeline needs it."""
    if asked and architecture.name != "wan":
        raise UsageError("For --layout musubi, --image-to-video is for Wan alone. Leave it out.")
    is_made_for_it = _pipeline_in(source, revision) == "WanImageToVideoPipeline"
    if not (asked or is_made_for_it):
        return None
    from ..video import FirstFrames

    if not is_made_for_it:
        remarks.append(
            "These files have no CLIP features. Wan 2.2 needs none. For Wan 2.1, give --vae its whole "
            "image-to-video pipeline."
        )
    return FirstFrames(vae, source, revision, as_wan=True)


def refuse_flags(given: dict[str, Any], *names: str) -> None:
    """`given` holds a script's arguments, and `names` those that this layout does not take."""
    if name := next((name for name in names if given[name]), ""):
        raise UsageError(
            f"--layout musubi takes no --{name.replace('_', '-')}. The TOML and the model decide what is "
            "stored, and where."
        )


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


def windows(dataset: Dataset, frames: int) -> list[tuple[int, int]]:
    """The first frame and the length of each clip, in a video that has so many `frames`."""
    if dataset.frame_extraction == "full":
        return [(0, _clip_length(min(frames, dataset.max_frames)))]
    found: list[tuple[int, int]] = []
    for length in sorted(each for each in set(map(_clip_length, dataset.target_frames)) if each <= frames):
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
    return frames - (frames - 1) % _FRAME_STEP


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


# The caches


class _Span(NamedTuple):
    """The numbers in a latent's file name."""

    width: int
    height: int
    start: int = 0
    frames: int = 0  # of a clip; 0 for an image


class _Source(Source):
    """An item may have control images, and many may be clips of one video. So `prepare` reads the files.

    An item's `span` holds the numbers of a `_Span`.
    """

    renames = True

    def tasks(self, item: Item) -> Iterator[Task]:
        identity = Identity()
        try:
            stamp = self.stamp(item)  # first, so that a later change shows in the next run
            identity = Identity(self.digest(item), stamp)
        except OSError as error:
            item = item._replace(problem=item.problem or cause_of(error))
        yield Task(item, item.key, last_of=item, data=b"", identity=identity)

    def stamp(self, item: Item) -> int:
        return combine(item.text, item.problem, item.span, *map(stamp_file, _inputs(item)))

    def digest(self, item: Item) -> int:
        hashes = (_hash_of(path, stamp_file(path)) for path in _inputs(item))
        return combine(item.text, item.problem, item.span, *hashes)


def _inputs(item: Item) -> list[str]:
    return [path for path in (item.path, *item.members) if path]


@lru_cache(maxsize=64)
def _hash_of(path: str, _stamp: str) -> int:
    return hash_file(path)


@dataclass(frozen=True)
class _Part:
    """What one data set's latents and its text have in common."""

    dataset: Dataset
    architecture: Architecture
    decoder: Decoder
    fast: bool = False
    items: Sequence[Item] = ()

    kind: ClassVar[str]  # ends the record's name

    @classmethod
    def each_of(
        cls, config: str, architecture: Architecture, images: ImageOptions, options: Options
    ) -> list[Any]:
        """One for each [[datasets]] entry. Rank 0 lists them all, as names hold sizes and frame numbers."""
        decoder, fast = Decoder(images, default_icc="apply"), images.resizes_fast(options)
        if (
            architecture.name == "qie"
            and decoder.settings != replace(decoder, options=ImageOptions()).settings
        ):
            raise UsageError(
                "Qwen-Image-Edit's text encoder must see the same control images, and its script has no "
                "flags for them. Leave out --raw-pixels, --exif and --icc."
            )
        parts = [cls(dataset, architecture, decoder, fast) for dataset in datasets(config)]
        cores = Ranks.from_environment().workers_for_leader(options.num_workers)
        listed = from_leader(
            repr(parts), lambda: [part._list(cores) for part in parts], alone=options.needs_one_rank
        )
        if not any(listed):
            raise UsageError(f"Every video of {config} is too short for its target_frames.")
        return [replace(part, items=items) for part, items in zip(parts, listed, strict=True) if items]

    @property
    def source(self) -> Source:
        return _Source(self.items, location=self.dataset.location)

    def _list(self, cores: int) -> list[Item]:
        dataset, media = self.dataset, self.dataset.media()
        self._require_support(has_controls=any(each.controls for each in media))
        size = 1 if dataset.has_videos else 32
        chunks = (media[start : start + size] for start in range(0, len(media), size))
        workers = min(cores, len(media) // size)
        with Workers(lambda chunk: list(map(self._checked, chunk)), workers, "worker that lists") as pool:
            listed = list(chain.from_iterable(each for _, each in pool.map(chunks, ahead=4 * cores + 1)))
        self._report(media, listed)
        items = list(chain(*listed))
        if items and all(item.problem for item in items):
            raise UsageError(
                f"{dataset.name} has no usable input. The first: {items[0].name}: {items[0].problem}."
            )
        if not items and self._outputs(Path(dataset.cache)):
            raise UsageError(
                f"{dataset.name}: every video is too short for its target_frames, but the trainer would read "
                f"the earlier clips in {dataset.cache}. Fix or remove that entry."
            )
        return items

    def _require_support(self, *, has_controls: bool) -> None:
        dataset, name = self.dataset, self.architecture.name
        key = "control_directory" if dataset.folder else "control_path"
        if dataset.has_videos and name != "wan":
            raise UsageError(f"{dataset.name} lists videos, and the architecture {name} is for images.")
        if (has_controls or dataset.control_directory) and not self.architecture.takes_controls:
            raise UsageError(
                f"{dataset.name}: featcache does not support {key} for the architecture {name}, but only for "
                "Qwen-Image-Edit (qie) and FLUX.2. Remove it, or use musubi-tuner's own scripts."
            )
        if name == "qie" and not (has_controls or dataset.control_directory):
            raise UsageError(f"{dataset.name} has no {key}, which Qwen-Image-Edit needs here.")

    def _checked(self, media: Media) -> list[Item]:
        """An input that fails gets the names of its earlier outputs. They stay if it is only out of reach."""
        try:
            if media.problem:
                raise BadItem(media.problem)
            if self.architecture.name == "qie" and not media.controls:
                raise BadItem("it has no control_path, which Qwen-Image-Edit needs here")
            return self._items_of(media)
        except (BadItem, OSError) as error:
            cause = cause_of(error).removeprefix(f"{media.path}: ")
            path = getattr(error, "filename", None) or media.path  # It may be the caption's.
            failed = Item("", path, origin=media.origin, problem=cause, subject=media.path)
            return [failed._replace(key=key) for key in self._outputs_by_stem[stem(media.path)]] or [failed]

    def _items_of(self, media: Media) -> list[Item]:
        raise NotImplementedError

    def _report(self, media: list[Media], listed: list[list[Item]]) -> None:
        """Add to the summary what the listing has left out."""

    @property
    def _ending(self) -> str:
        return f"_{self.architecture.name}{'_te' if self.kind == 'text' else ''}.safetensors"

    def _outputs(self, root: Path) -> list[str]:
        """The files that the trainer would find."""
        names = os.listdir(root) if root.is_dir() else ()
        return sorted(name for name in names if name.endswith(self._ending) and name[0] != ".")

    @cached_property
    def _outputs_by_stem(self) -> dict[str, list[str]]:
        found, window = defaultdict(list), r"_\d+-\d+" if self.dataset.has_videos else ""
        numbers = "" if self.kind == "text" else rf"{window}_\d+x\d+$"
        for name in self._outputs(Path(self.dataset.cache)):
            found[re.sub(numbers, "", name.removesuffix(self._ending))].append(name)
        return found

    def _layout(self, save: Callable[[Item, Tensors], bytes]) -> Files:
        name = f"musubi-{self.architecture.name}-{self.kind}"
        return Files(self.dataset.cache, name, save, listing=self._outputs, shares_root=True)

    @property
    def _pixel_settings(self) -> dict[str, Any]:
        """The keys that change the values under one file name. The others only decide which files exist."""
        dataset, keys = self.dataset, ["resolution"]
        if dataset.has_videos:
            keys += ["source_fps"]
        else:
            keys += ["enable_bucket", "bucket_no_upscale"] if dataset.enable_bucket else ["enable_bucket"]
        if self.architecture.takes_controls:
            keys += ["control_resolution", "no_resize_control"]
        return {key: getattr(dataset, key) for key in keys} | self.decoder.settings

    def _cropped(self, path: str, size_for: Callable[[Size], Size]) -> Sample:
        def crop(image: Image.Image) -> Image.Image:
            return transforms.area_crop(image, size_for(image.size)[::-1], fast=self.fast)

        return self.decoder.sample(read_file(path), crop)

    def _controls(self, item: Item) -> Iterator[Sample]:
        for path in item.members:
            target = bucket(self.dataset, _Span(*item.span)[:2])
            try:
                yield self._cropped(path, partial(control_bucket, self.dataset, target=target))
            except BadItem as error:
                raise BadItem(f"its control image {path}: {error}") from None


class Latents(_Part):
    """A data set's latents. A sample has the arrays "pixels", and "control_0" and so on."""

    kind = "latents"

    @property
    def settings(self) -> dict[str, Any]:
        return {"layout": "musubi", "architecture": self.architecture.name, **self._pixel_settings}

    def shape(self, item: Item) -> tuple[int, ...]:
        """([frames,] height, width) of the item's pixels. For Wan, an image is a clip of one frame."""
        if item.problem:
            return ()
        span = _Span(*item.span)
        width, height = span[:2] if span.frames else bucket(self.dataset, span[:2])
        return (span.frames or 1, height, width) if self.architecture.name == "wan" else (height, width)

    def order(self, item: Item) -> int:
        """Equal for items that can share a batch."""
        return hash(self.shape(item))

    def largest(self, vae: Autoencoder) -> tuple[int, ...]:
        """The largest `shape`. It refuses one that the autoencoder or the video reader cannot take."""
        shape = max(map(self.shape, self.items), key=math.prod)
        if any(side % vae.side_step for side in shape[-2:]):
            raise UsageError(
                f"{self.dataset.name}: without enable_bucket, each side of the resolution must be a multiple "
                f"of {vae.side_step}. It is {list(self.dataset.resolution)}."
            )
        if 3 * math.prod(shape) > MAX_CLIP_BYTES:
            raise UsageError(
                f"{self.dataset.name}: a clip of {'×'.join(map(str, shape))} is more than the limit of "
                f"{MAX_CLIP_BYTES >> 30} GiB of pixels. Choose fewer frames, or a smaller resolution."
            )
        return shape

    def prepare(self, item: Item, _data: bytes) -> Sample:
        if self.dataset.has_videos:
            return self._clip(item.path, _Span(*item.span))
        *frames, height, width = self.shape(item)
        sample = self._cropped(item.path, lambda _size: (width, height))
        sample.arrays["pixels"] = sample.arrays["pixels"].reshape(*frames, height, width, 3)
        for number, control in enumerate(self._controls(item)):
            sample.arrays[f"control_{number}"] = control.arrays["pixels"]
            sample.notes += [note for note in control.notes if note not in sample.notes]
        return sample

    def files(self, scaling: Callable[[], dict[str, Any]]) -> Files:
        """A feature holds the posterior's "mean", that of each control, and the tensors of `FirstFrames`."""
        return self._layout(partial(self._save, scaling))

    def _save(self, scaling: Callable[[], dict[str, Any]], item: Item, feature: Tensors) -> bytes:
        import torch

        name, dtype, tensors = self.architecture.name, self.architecture.latent_dtype, {}
        for part, value in feature.items():
            if part == "image_embeds":  # It is float16, although its name has the latents' type.
                tensors[f"clip_{dtype}"] = value
                continue
            value = value if part == "condition" else _scaled(value.float(), **scaling())
            value = value[:, None] if name.startswith("qi") else value
            sizes = (1, *value.shape[1:]) if name == "zi" else value.shape[1:]
            prefix = {"mean": "latents", "condition": "latents_image"}.get(part, f"latents_{part}")
            tensors[f"{prefix}_{'x'.join(map(str, sizes))}_{dtype}"] = value.to(getattr(torch, dtype))
        span = _Span(*item.span)
        metadata = {"architecture": self.architecture.long_name, "width": span.width, "height": span.height}
        metadata |= {"frame_count": span.frames} if span.frames else {}
        return formats.safetensors(tensors, metadata | {"format_version": _FORMAT_VERSION})

    def preview(self, vae: Autoencoder, cached: Iterator[Cached], compute: Compute) -> Figure:
        from .. import preview

        name, model = self.architecture.name, vae.load(compute.device, compute.dtype)

        def decode(row: Cached) -> Tensor:
            [latent] = (value.float() for key, value in row.stored.items() if re.match(r"latents_\d", key))
            mean = _unscaled(latent, **self.architecture.scaling(vae))
            return autoencoders.decode(model, mean[None, :, 0] if name.startswith("qi") else mean[None])[0]

        if name == "wan":
            return preview.strips(cached, decode)
        rows = (row._replace(data=read_file(row.item.path)) for row in cached)
        return preview.reconstructions(
            rows, self.decoder.image, lambda row: (row.sample.arrays["pixels"], decode(row))
        )

    def _items_of(self, media: Media) -> list[Item]:
        def item(span: _Span) -> Item:
            window = f"_{span.start:05d}-{span.frames:03d}" if span.frames else ""
            key = f"{stem(media.path)}{window}_{span.width:04d}x{span.height:04d}{self._ending}"
            # A message names an item with controls by its key, and a clip by its video.
            origin = media.origin or (media.path if media.controls else window and f"clip {window[1:]}")
            return Item(key, media.path, members=media.controls, origin=origin, span=tuple(span))

        if not self.dataset.has_videos:
            size = self.decoder.size(media.path)
            bucket(self.dataset, size)  # It fails an image that is too small.
            return [item(_Span(*size))]
        from .. import video

        if os.path.isdir(media.path):
            raise BadItem("it is a folder of frames, which featcache does not read; make it a video file")
        stored, height, width = video.measure(media.path, is_raw=self.decoder.options.raw_pixels)
        frames = sum(1 for _ in takewhile(lambda kept: kept < stored, kept_frames(self.dataset.source_fps)))
        size = bucket(self.dataset, (width, height))
        return [item(_Span(*size, *window)) for window in windows(self.dataset, frames)]

    def _report(self, media: list[Media], listed: list[list[Item]]) -> None:
        has_lengths = self.dataset.has_videos and self.dataset.frame_extraction != "full"
        for length in sorted(set(map(_clip_length, self.dataset.target_frames))) if has_lengths else ():
            short = [
                each.path
                for each, items in zip(media, listed, strict=True)
                if not any(item.problem or _Span(*item.span).frames == length for item in items)
            ]
            if short:
                names = some(short[:NAMES_SHOWN], len(short))
                remarks.append(f"Videos too short for a clip of {length} frames: {len(short):,} ({names})")

    def _clip(self, path: str, span: _Span) -> Sample:
        from .. import video

        reader = video.ClipReader(
            span.frames,
            _FRAME_STEP,
            None,
            lambda _ratio: (span.height, span.width),
            is_raw=self.decoder.options.raw_pixels,
            converts_colours="icc" in self.decoder.settings,
            crop=partial(transforms.area_crop, fast=self.fast),
        )
        numbers = islice(kept_frames(self.dataset.source_fps), span.start, span.start + span.frames)
        return reader.at_numbers(path, list(numbers))


def with_controls(encode: Encode) -> Encode:
    """Extend the encoding of "pixels" to the control images. They go one at a time, as they may be large."""
    import torch

    def encode_all(batch: Tensors) -> Tensors:
        features = encode(batch)
        for name in (name for name in batch if name != "pixels"):
            features[name] = torch.cat([encode({"pixels": one})["mean"] for one in batch[name].split(1)])
        return features

    return encode_all


def _scaled(mean: Tensor, *, shift_factor: Any, scaling_factor: Any, latent_patch: int) -> Tensor:
    import torch

    channels_last = torch.pixel_unshuffle(mean, latent_patch).movedim(0, -1)
    return ((channels_last - torch.tensor(shift_factor)) * torch.tensor(scaling_factor)).movedim(-1, 0)


def _unscaled(latent: Tensor, *, shift_factor: Any, scaling_factor: Any, latent_patch: int) -> Tensor:
    import torch

    channels_last = latent.movedim(0, -1) / torch.tensor(scaling_factor) + torch.tensor(shift_factor)
    return torch.pixel_shuffle(channels_last.movedim(-1, 0), latent_patch)


class Texts(_Part):
    """A data set's text features. The clips of one video share a file."""

    kind = "text"

    @property
    def settings(self) -> dict[str, Any]:
        seen = self._pixel_settings if self.architecture.name == "qie" else {}
        return {"layout": "musubi", "architecture": self.architecture.name, **seen}

    def prepare(self, pipeline: TextPipeline, item: Item, _data: bytes) -> Sample:
        """Qwen-Image-Edit's text encoder also sees each control image's crop, resized and cropped again."""
        controls = list(self._controls(item))
        crops = (Image.fromarray(control.arrays["pixels"]) for control in controls)
        seen = [transforms.area_crop(crop, _of_area(_SEEN_AREA, crop.size)[::-1]) for crop in crops]
        sample = pipeline.prepare_with_images(item.text, seen)
        return replace(
            sample, notes=sample.notes + sorted({note for each in controls for note in each.notes})
        )

    def files(self, pipeline: TextPipeline) -> Files:
        def save(item: Item, feature: Tensors) -> bytes:
            name, long_name = self.architecture.text, self.architecture.long_name
            embeds = pipeline.embeds(feature, padded=not name.startswith("varlen"))
            metadata = {"architecture": long_name, "caption1": item.text, "format_version": _FORMAT_VERSION}
            return formats.safetensors({f"{name}_bfloat16": embeds.bfloat16()}, metadata)

        return self._layout(save)

    def _items_of(self, media: Media) -> list[Item]:
        key = stem(media.path) + self._ending
        origin = media.origin or self.dataset.caption_file(media.path)
        item = Item(key, text=self.dataset.caption(media), origin=origin, subject=media.path)
        if self.architecture.name == "qie":
            return [item._replace(members=media.controls, span=self.decoder.size(media.path))]
        return [item]
