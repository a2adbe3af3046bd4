"""A shard folder's index.json: the shards, the models that made them, and how to scale their latents."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from ._files import reading
from ._record import Record, not_ready, read_record
from ._shard_file import Shard

_FORMAT_VERSION = 1


class LatentScale(NamedTuple):
    """`scale` and `shift` are numbers, or (C, 1, 1) for the channels after pixel_unshuffle by `patch`."""

    scale: float | np.ndarray
    shift: float | np.ndarray
    patch: int

    def latent_of(self, posterior: np.ndarray, noise: torch.Generator | None) -> torch.Tensor:
        """A scaled sample from a mean and a std, (2C, h, w) or (2C, t, h, w). Without `noise`, the mean.

        numpy does the arithmetic, as it is faster on one small latent.
        """
        is_small = posterior.size < 4096  # torch converts float16 faster, but each call costs more
        values = posterior.astype(np.float32) if is_small else torch.from_numpy(posterior).float().numpy()
        mean, std = values[: len(values) // 2], values[len(values) // 2 :]
        result = torch.from_numpy(
            latent := mean.copy() if noise is None else np.empty(mean.shape, np.float32)
        )
        if noise is not None:
            result.normal_(generator=noise)
            latent *= std
            latent += mean
        frames = latent if latent.ndim == 3 else latent.swapaxes(0, 1)
        if self.patch == 1:
            if isinstance(self.shift, np.ndarray) or self.shift:
                frames -= self.shift
            frames *= self.scale
        else:
            folded = (pixel_unshuffle(torch.from_numpy(frames), self.patch).numpy() - self.shift) * self.scale
            frames[...] = pixel_shuffle(torch.from_numpy(folded), self.patch).numpy()
        return result

    def unscaled(self, latents: torch.Tensor, channel_axis: int) -> torch.Tensor:
        scale, shift = (torch.tensor(each, device=latents.device) for each in (self.scale, self.shift))
        folded = pixel_unshuffle(latents.float().movedim(channel_axis, -3), self.patch) / scale + shift
        return pixel_shuffle(folded, self.patch).movedim(-3, channel_axis).to(latents.dtype)


class Index(NamedTuple):
    shards: list[Shard]  # those that have samples
    scale: LatentScale | None  # Shards with only text have none.
    models: dict[str, str]  # their fingerprints, by role
    max_length: int  # of T5's captions
    record: Record
    clips: dict[str, Any] | None  # the `fps` at which the keys of --clips count frames
    prompts_see: str  # "frame" or "source", if the text features depend on the image


def read_index(root: str, allow_partial: bool) -> Index:
    path, record = os.path.join(root, "index.json"), read_record(root, "webdataset")
    if record.get("ready") is False and not allow_partial:
        raise not_ready(root, record)
    with reading(path), open(path, "rb") as file:
        index = json.load(file)
        version = int(index["format_version"])
    if version > _FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}, newer than this reader: update featcache.")
    if not (index.get("complete", True) or record.get("ready") or allow_partial):
        raise not_ready(root, record)
    with reading(path):
        digests = {name: int(digest, 16) for name, digest in index.get("digests", {}).items()}
        listed = [(shard["name"], int(shard["samples"])) for shard in index["shards"]]
        scale = _scale(index) if "scaling_factor" in index else None
    # An older index has neither the models nor the length, and then the record has them.
    models = {role: model["fingerprint"] for role, model in record.get("models", {}).items()}
    max_length = index.get("max_length") or record.get("settings", {}).get("max_length", 300)
    shards = [Shard.at(os.path.join(root, tar), n, digests.get(tar)) for tar, n in listed if n > 0]
    return Index(
        shards,
        scale,
        index.get("made_from") or models,
        max_length,
        record,
        index.get("clips"),
        index.get("prompts_see", ""),
    )


def _scale(index: dict[str, Any]) -> LatentScale:
    factors = index["scaling_factor"], index.get("shift_factor") or 0
    scale, shift = (
        np.array(each, np.float32).reshape(-1, 1, 1) if np.ndim(each) else float(each) for each in factors
    )
    return LatentScale(scale, shift, int(index.get("latent_patch", 1)))
