"""The inputs of --layout musubi: each data set's items and samples. layouts/musubi.py has the format."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, Any, ClassVar

from PIL import Image

from .. import autoencoders, transforms
from ..distributed import Ranks
from ..distributed.team import from_leader
from ..errors import BadItem, UsageError, cause_of
from ..hashes import Identity, combine, hash_file, open_input, read_file, stamp_file
from ..images import Decoder
from ..items import MAX_CLIP_BYTES, Item, Sample, Source, Task, Tensors
from ..layouts import musubi
from ..layouts.musubi import Architecture, Kind, Size, Span, bucket, control_bucket, kept_frames, windows
from ..lists.musubi import Dataset, Media, datasets, stem
from ..messages import NAMES_SHOWN, remarks, some
from ..options import ImageOptions, Options
from ..workers import Workers

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from ..autoencoders import Autoencoder
    from ..devices import Compute
    from ..pipelines import TextPipeline
    from ..recipe import Cached, Encode
    from ..video import FirstFrames


def refuse_flags(given: dict[str, Any], *names: str) -> None:
    """`given` holds a script's arguments, and `names` those that this layout does not take."""
    if name := next((name for name in names if given[name]), ""):
        raise UsageError(
            f"--layout musubi takes no --{name.replace('_', '-')}. The TOML and the model decide what is "
            "stored, and where."
        )


def first_frames(
    architecture: Architecture, vae: Autoencoder, source: str, revision: str | None, *, asked: bool
) -> FirstFrames | None:
    """What adds the tensors of image to video, if --image-to-video has `asked` or the pipeline needs it."""
    if asked and architecture.name != "wan":
        raise UsageError("For --layout musubi, --image-to-video is for Wan alone. Leave it out.")
    is_made_for_it = musubi.pipeline_in(source, revision) == "WanImageToVideoPipeline"
    if not (asked or is_made_for_it):
        return None
    from ..video import FirstFrames

    if not is_made_for_it:
        remarks.append(
            "These files have no CLIP features. Wan 2.2 needs none. For Wan 2.1, give --vae its whole "
            "image-to-video pipeline."
        )
    return FirstFrames(vae, source, revision, as_wan=True)


class _Source(Source):
    """An item may have control images, and many may be clips of one video. So `prepare` reads the files.

    An item's `span` holds the numbers of a `Span`.
    """

    def tasks(self, item: Item) -> Iterator[Task]:
        identity = Identity()
        try:
            stamp = self.stamp(item)  # first, so that a later change shows in the next run
            identity = Identity(self.digest(item), stamp)
        except OSError as error:
            item = item._replace(problem=item.problem or cause_of(error))
        yield Task(item, item.key, last_of=item, data=b"", identity=identity)

    def stamp(self, item: Item) -> int:
        return combine(item.text, item.span, *map(stamp_file, _inputs(item)))

    def digest(self, item: Item) -> int:
        hashes = (_hash_of(path, stamp_file(path)) for path in _inputs(item))
        return combine(item.text, item.span, *hashes)


def _inputs(item: Item) -> list[str]:
    return [path for path in (item.path, *item.members) if path]


@lru_cache(maxsize=64)
def _hash_of(path: str, _stamp: str) -> int:
    return hash_file(path)


@contextmanager
def _naming_control(path: str) -> Iterator[None]:
    try:
        yield
    except (BadItem, OSError) as error:
        raise BadItem(f"its control image {path}: {cause_of(error).removeprefix(f'{path}: ')}") from None


@dataclass(frozen=True)
class _Part:
    """What one data set's latents and its text have in common."""

    dataset: Dataset
    architecture: Architecture
    decoder: Decoder
    fast: bool = False
    items: Sequence[Item] = ()
    reachable: Mapping[str, bool] = field(default_factory=dict)  # as in Source

    kind: ClassVar[Kind]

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
        parts = [
            replace(part, items=items, reachable=reachable)
            for part, (items, reachable) in zip(parts, listed, strict=True)
        ]
        if not any(part.items for part in parts):
            raise UsageError(f"Every video of {config} is too short for its target_frames.")
        return [part for part in parts if part.items]

    @property
    def source(self) -> Source:
        return _Source(self.items, location=self.dataset.location, reachable=self.reachable)

    def _list(self, cores: int) -> tuple[list[Item], dict[str, bool]]:
        dataset, media = self.dataset, self.dataset.media()
        self._require_support(has_controls=any(each.controls for each in media))
        size = 1 if dataset.has_videos else 32
        chunks = (media[start : start + size] for start in range(0, len(media), size))
        workers = min(cores, len(media) // size)
        with Workers(lambda chunk: list(map(self._checked, chunk)), workers, "worker that lists") as pool:
            results = [each for _, chunk in pool.map(chunks, ahead=4 * cores + 1) for each in chunk]
        listed = [items for items, _ in results]
        self._report(media, listed)
        items = list(chain(*listed))
        if items and all(item.problem for item in items):
            raise UsageError(
                f"{dataset.name} has no usable input. The first: {items[0].name}: {items[0].problem}."
            )
        if not items and musubi.outputs(dataset, self.architecture, self.kind):
            raise UsageError(
                f"{dataset.name}: every video is too short for its target_frames, but the trainer would read "
                f"the earlier clips in {dataset.cache}. Fix or remove that entry."
            )
        return items, {
            each.path: reached for each, (_, reached) in zip(media, results, strict=True) if each.path
        }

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

    def _checked(self, media: Media) -> tuple[list[Item], bool]:
        """An input's items, and whether it is within reach. An input that fails is one item without a key."""
        try:
            if media.problem:
                raise BadItem(media.problem)
            if self.architecture.name == "qie" and not media.controls:
                raise BadItem("it has no control_path, which Qwen-Image-Edit needs here")
            items = self._items_of(media)
            for path in (path for item in items for path in item.members):
                with _naming_control(path):  # The rest is within reach, and may have changed.
                    open_input(path).close()
            return items, True
        except (BadItem, OSError) as error:
            cause = cause_of(error).removeprefix(f"{media.path}: ")
            return [Item("", media.path, origin=media.origin, problem=cause)], isinstance(error, BadItem)

    def _items_of(self, media: Media) -> list[Item]:
        raise NotImplementedError

    def _report(self, media: list[Media], listed: list[list[Item]]) -> None:
        """Add to the summary what the listing has left out."""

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
            target = bucket(self.dataset, Span(*item.span)[:2])
            with _naming_control(path):
                control = self._cropped(path, partial(control_bucket, self.dataset, target=target))
            yield control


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
        span = Span(*item.span)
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
            return self._clip(item.path, Span(*item.span))
        *frames, height, width = self.shape(item)
        sample = self._cropped(item.path, lambda _size: (width, height))
        sample.arrays["pixels"] = sample.arrays["pixels"].reshape(*frames, height, width, 3)
        for number, control in enumerate(self._controls(item)):
            sample.arrays[f"control_{number}"] = control.arrays["pixels"]
            sample.notes += [note for note in control.notes if note not in sample.notes]
        return sample

    def preview(self, vae: Autoencoder, cached: Iterator[Cached], compute: Compute) -> Figure:
        from .. import preview

        model = vae.load(compute.device, compute.dtype)

        def decode(row: Cached) -> Tensor:
            return autoencoders.decode(model, musubi.stored_mean(self.architecture, vae, row.stored)[None])[0]

        if self.architecture.name == "wan":
            return preview.strips(cached, decode)
        rows = (row._replace(data=read_file(row.item.path)) for row in cached)
        return preview.reconstructions(
            rows, self.decoder.image, lambda row: (row.sample.arrays["pixels"], decode(row))
        )

    def _items_of(self, media: Media) -> list[Item]:
        def item(span: Span) -> Item:
            key = musubi.latent_name(self.architecture, stem(media.path), span)
            # A message names a clip by its video, and an item with controls by its key. This adds the rest.
            clip = f"{span.frames} frames from frame {span.start}" if span.frames else ""
            origin = media.origin or (media.path if media.controls else clip)
            return Item(key, media.path, members=media.controls, origin=origin, span=tuple(span))

        if not self.dataset.has_videos:
            size = self.decoder.size(media.path)
            bucket(self.dataset, size)  # It fails an image that is too small.
            return [item(Span(*size))]
        from .. import video

        if os.path.isdir(media.path):
            raise BadItem("it is a folder of frames, which featcache does not read; make it a video file")
        stored, height, width = video.measure(media.path, is_raw=self.decoder.options.raw_pixels)
        frames = sum(1 for _ in takewhile(lambda kept: kept < stored, kept_frames(self.dataset.source_fps)))
        size = bucket(self.dataset, (width, height))
        return [item(Span(*size, *window)) for window in windows(self.dataset, frames)]

    def _report(self, media: list[Media], listed: list[list[Item]]) -> None:
        for length in musubi.clip_lengths(self.dataset) if self.dataset.has_videos else ():
            short = [
                each.path
                for each, items in zip(media, listed, strict=True)
                if not any(item.problem or Span(*item.span).frames == length for item in items)
            ]
            if short:
                names = some(short[:NAMES_SHOWN], len(short))
                remarks.append(f"Videos too short for a clip of {length} frames: {len(short):,} ({names})")

    def _clip(self, path: str, span: Span) -> Sample:
        from .. import video

        reader = video.ClipReader(
            span.frames,
            musubi.FRAME_STEP,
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
        seen = [transforms.area_crop(crop, musubi.seen_size(crop.size)[::-1]) for crop in crops]
        sample = pipeline.prepare_with_images(item.text, seen)
        return replace(
            sample, notes=sample.notes + sorted({note for each in controls for note in each.notes})
        )

    def _items_of(self, media: Media) -> list[Item]:
        key = musubi.text_name(self.architecture, stem(media.path))
        origin = media.origin or self.dataset.caption_file(media.path)
        item = Item(key, text=self.dataset.caption(media), origin=origin, subject=media.path)
        if self.architecture.name == "qie":
            return [item._replace(members=media.controls, span=self.decoder.size(media.path))]
        return [item]
