"""A shard folder's index.json: the shards, their sample counts, and how to scale their latents."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import dataclass

import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from ._files import reading

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Shard:
    path: str
    samples: int
    size: int
    written: int  # the time, in nanoseconds. With the size, it shows that the file has been replaced.


@dataclass(frozen=True)
class LatentScale:
    """`scale` and `shift` are (1, 1, 1), or (C, 1, 1) for the channels after pixel_unshuffle by `patch`."""

    scale: torch.Tensor
    shift: torch.Tensor
    patch: int

    def latents_of(self, posteriors: torch.Tensor, noise: torch.Generator | None) -> torch.Tensor:
        """Scaled samples from a batch of means and stds. Without `noise`, the scaled means."""
        mean, std = posteriors.float().chunk(2, dim=1)
        if noise is None:
            return self._scaled(mean.clone())
        return self._scaled(torch.randn(mean.shape, generator=noise).mul_(std).add_(mean))

    def _scaled(self, latents: torch.Tensor) -> torch.Tensor:
        """Scale a batch of images (B, C, h, w) or of clips (B, C, t, h, w). It may be changed in place."""
        frames = latents.movedim(1, -3)
        if self.patch == 1:
            frames.sub_(self.shift).mul_(self.scale)
            return latents
        folded = (pixel_unshuffle(frames, self.patch) - self.shift) * self.scale
        return pixel_shuffle(folded, self.patch).movedim(-3, 1).contiguous()


def read_index(root: str) -> tuple[list[Shard], LatentScale | None]:
    """The shards that have samples, and the latents' scale. Shards with only text have no scale."""
    path = os.path.join(root, "index.json")
    with reading(path), open(path, "rb") as file:
        index = json.load(file)
        version = int(index["format_version"])
    if version > _FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}, newer than this reader: update featcache.")
    with reading(path):
        listed = [(os.path.join(root, shard["name"]), int(shard["samples"])) for shard in index["shards"]]
        scale = None
        if "scaling_factor" in index:
            factor, shift = _column(index["scaling_factor"]), _column(index.get("shift_factor") or 0)
            scale = LatentScale(factor, shift, int(index.get("latent_patch", 1)))
    if not index.get("complete", True):
        warnings.warn(f"{path} is not complete: only the {len(listed)} shards listed are read.", stacklevel=3)
    return [_shard(tar, samples) for tar, samples in listed if samples > 0], scale


def _shard(path: str, samples: int) -> Shard:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is missing, but index.json lists it")
    stat = os.stat(path)
    return Shard(path, samples, stat.st_size, stat.st_mtime_ns)


def _column(value: float | list[float]) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32).view(-1, 1, 1)
