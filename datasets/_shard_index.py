"""A shard folder's index.json: the shards, their sample counts, and how to scale their latents."""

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


@dataclass(frozen=True)
class LatentScale:
    """`scale` and `shift` hold one number, or one for each channel of the latent folded by `patch`."""

    scale: list[float]
    shift: list[float]
    patch: int

    def apply(self, latents: torch.Tensor) -> torch.Tensor:
        scale, shift = (torch.tensor(values).view(-1, 1, 1) for values in (self.scale, self.shift))
        return pixel_shuffle((pixel_unshuffle(latents, self.patch) - shift) * scale, self.patch)


def read_index(root: str) -> tuple[list[Shard], LatentScale | None]:
    """The shards that have samples, and the scale unless they hold only text."""
    path = os.path.join(root, "index.json")
    with reading(path), open(path, "rb") as file:
        index = json.load(file)
        version = int(index["format_version"])
    if version > _FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}, newer than this reader: update featcache.")
    with reading(path):
        listed = [
            Shard(os.path.join(root, shard["name"]), int(shard["samples"])) for shard in index["shards"]
        ]
        scale = None
        if "scaling_factor" in index:
            factor, shift = _as_list(index["scaling_factor"]), _as_list(index.get("shift_factor") or 0)
            scale = LatentScale(factor, shift, int(index.get("latent_patch", 1)))
    if not index.get("complete", True):
        warnings.warn(f"{path} is not complete: only the {len(listed)} shards listed are read.", stacklevel=3)
    shards = [shard for shard in listed if shard.samples > 0]
    for shard in shards:
        if not os.path.isfile(shard.path):
            raise FileNotFoundError(f"{shard.path} is missing, but index.json lists it")
    return shards, scale


def _as_list(value: float | list[float]) -> list[float]:
    return [float(number) for number in (value if isinstance(value, list) else [value])]
