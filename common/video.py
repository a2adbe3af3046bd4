"""What --frames adds to the recipe for latents. A job on images never imports this, so it needs no PyAV."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from . import autoencoders
from ._video_frames import ClipReader, is_still
from .items import Item, Sample
from .recipe import Cached, Recipe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .devices import Compute


def for_clips(
    recipe: Recipe,
    autoencoder: autoencoders.Autoencoder,
    *,
    frames: int,
    fps: float | None,
    shape_for: Callable[[float], tuple[int, int]],
    flip: bool,
) -> Recipe:
    """A recipe for shards of image latents, changed so that a sample's "pixels" are uint8 (T, H, W, 3).

    `shape_for` maps a video's height / width to the (height, width) to resize and crop it to.
    """
    autoencoder.check_frames(frames)
    reader = ClipReader(frames, autoencoder.frame_step, fps, shape_for)

    def prepare(item: Item, data: bytes) -> Sample:
        if is_still(data):  # a clip of one frame
            sample = recipe.prepare(item, data)
            sample.arrays["pixels"] = sample.arrays["pixels"][None]
        else:
            sample = reader.sample(item, data)
            if not autoencoder.is_trained_on(len(sample.arrays["pixels"])):
                sample.notes.append("Clips with a number of frames that the model is not trained on")
            if flip:
                sample.arrays["pixels"] = sample.arrays["pixels"][:, :, ::-1].copy()
        return sample

    def draw_strips(cached: Iterator[Cached], compute: Compute) -> Figure:
        from . import preview

        vae = autoencoder.load(compute.device, compute.dtype)
        return preview.strips(
            cached,
            lambda row: autoencoders.decode(vae, row.stored["latent"][None, : autoencoder.channels])[0],
        )

    return replace(
        recipe,
        prepare=prepare,
        settings={**recipe.settings, "frames": frames, "fps": fps},
        feature_bytes=recipe.feature_bytes * (1 + (frames - 1) // autoencoder.frame_step),
        sample_bytes=recipe.sample_bytes * frames,
        disk_advice="a smaller --size, or fewer --frames",
        preview=draw_strips,
    )
