"""A shard folder's index.json: the shards, their sample counts, and how to scale their latents."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import dataclass

import numpy as np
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
    digest: int | None = None  # as the index has it


@dataclass(frozen=True)
class LatentScale:
    """`scale` and `shift` are (1, 1, 1), or (C, 1, 1) for the channels after pixel_unshuffle by `patch`."""

    scale: np.ndarray
    shift: np.ndarray
    patch: int

    def latents_of(self, posteriors: np.ndarray, noise: torch.Generator | None) -> np.ndarray:
        """Scaled samples from a batch of means and stds, (B, 2C, h, w) or (B, 2C, t, h, w).

        Without `noise`, the scaled means. numpy does the arithmetic, as it is faster on one small latent.
        """
        is_small = posteriors.size < 4096  # torch converts float16 faster, but each call costs more
        values = posteriors.astype(np.float32) if is_small else torch.from_numpy(posteriors).float().numpy()
        channels = values.shape[1] // 2
        mean, std = values[:, :channels], values[:, channels:]
        if noise is None:
            latents = mean.copy()
        else:
            latents = torch.randn(mean.shape, generator=noise, dtype=torch.float32).numpy()
            latents *= std
            latents += mean
        frames = latents.swapaxes(1, -3)
        if self.patch == 1:
            frames -= self.shift
            frames *= self.scale
        else:
            folded = (pixel_unshuffle(torch.from_numpy(frames), self.patch).numpy() - self.shift) * self.scale
            frames[...] = pixel_shuffle(torch.from_numpy(folded), self.patch).numpy()
        return latents


def read_index(root: str) -> tuple[list[Shard], LatentScale | None]:
    """The shards that have samples, and the latents' scale. Shards with only text have no scale."""
    path = os.path.join(root, "index.json")
    with reading(path), open(path, "rb") as file:
        index = json.load(file)
        version = int(index["format_version"])
    if version > _FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}, newer than this reader: update featcache.")
    with reading(path):
        digests = {name: int(digest, 16) for name, digest in index.get("digests", {}).items()}
        listed = [(shard["name"], int(shard["samples"])) for shard in index["shards"]]
        scale = None
        if "scaling_factor" in index:
            factor, shift = _column(index["scaling_factor"]), _column(index.get("shift_factor") or 0)
            scale = LatentScale(factor, shift, int(index.get("latent_patch", 1)))
    if not index.get("complete", True):
        warnings.warn(f"{path} is not complete: only the {len(listed)} shards listed are read.", stacklevel=3)
    return [_shard(os.path.join(root, tar), n, digests.get(tar)) for tar, n in listed if n > 0], scale


def _shard(path: str, samples: int, digest: int | None) -> Shard:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is missing, but index.json lists it")
    stat = os.stat(path)
    return Shard(path, samples, stat.st_size, stat.st_mtime_ns, digest)


def _column(value: float | list[float]) -> np.ndarray:
    return np.array(value, np.float32).reshape(-1, 1, 1)
