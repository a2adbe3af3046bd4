"""Read the members of a batch's samples, and make the dict that a trainer takes."""

from __future__ import annotations

import codecs
import io
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from . import _prompts
from ._files import reading
from ._shard_index import LatentScale
from ._shard_samples import FEATURES, Member, Sample, opened, read_array, read_bytes

_CLASS_NUMBER = re.compile(rb"\s*-?[0-9]{1,18}\s*")


class _Loaded(NamedTuple):
    sample: Sample
    caption: str
    features: dict[str, Any]
    raw: dict[str, bytes]


@dataclass(frozen=True)
class BatchLoader:
    root: str
    scale: LatentScale | None
    max_length: int | None
    members: tuple[str, ...]

    def __call__(self, samples: list[Sample], noise: torch.Generator) -> dict[str, Any]:
        rows = self._load_all(samples)
        batch: dict[str, Any] = {
            "key": [row.sample.key for row in rows],
            "txt": [row.caption for row in rows],
        }
        if labels := self._labels(rows):
            batch["label"] = torch.tensor(labels)
        batch.update({suffix: [row.raw.get(suffix) for row in rows] for suffix in self.members})
        if latents := _feature(rows, "latent"):
            if self.scale is None:
                raise ValueError(f"{self.root} holds latents, but its index.json has no scaling_factor")
            mean, std = torch.from_numpy(np.stack(latents)).float().chunk(2, dim=1)
            batch["latent"] = self.scale.apply(torch.randn(mean.shape, generator=noise).mul_(std).add_(mean))
        if captions := _feature(rows, "t5"):
            batch["t5"], batch["mask"] = _padded(captions, self.max_length)
        if pooled := _feature(rows, "pooled"):
            batch["pooled"] = torch.from_numpy(np.stack(pooled))
        if prompts := _feature(rows, "prompt"):
            batch.update(_prompts.collate(prompts))
        return batch

    def _load_all(self, samples: list[Sample]) -> list[_Loaded]:
        """Each shard is opened once, and read from front to back."""
        rows = {}
        in_disk_order = sorted(enumerate(samples), key=lambda pair: (pair[1].shard.path, pair[1].offset))
        for shard, group in groupby(in_disk_order, key=lambda pair: pair[1].shard):
            with opened(shard) as file:
                rows.update({place: self._load(file, sample) for place, sample in group})
        return [rows[place] for place in range(len(samples))]

    def _load(self, file: io.BufferedReader, sample: Sample) -> _Loaded:
        features = {
            name: (_read_prompt if name == "prompt" else read_array)(file, member)
            for name, suffix in FEATURES.items()
            if (member := sample.members.get(suffix))
        }
        raw = {
            suffix: read_bytes(file, member)
            for suffix in ("cls", *self.members)
            if (member := sample.members.get(suffix) or sample.members.get(suffix.lower()))
        }
        has_caption = "txt" in sample.members and "txt" not in self.members
        return _Loaded(
            sample, _read_caption(file, sample.members["txt"]) if has_caption else "", features, raw
        )

    def _labels(self, rows: list[_Loaded]) -> list[int]:
        """The class numbers, or [] unless every sample has one."""
        lacking = [row for row in rows if not _CLASS_NUMBER.fullmatch(row.raw.get("cls", b""))]
        if lacking and "cls" not in self.members and any("cls" in row.raw for row in rows):
            warnings.warn(
                f"Some samples in {lacking[0].sample.shard.path} have no number in their .cls, so their "
                'batches have no label. members=["cls"] gives those members as they are.',
                stacklevel=1,
            )
        return [] if lacking else [int(row.raw["cls"]) for row in rows]


def _read_prompt(file: io.BufferedReader, member: Member) -> _prompts.Prompt:
    with reading(member.name):
        return _prompts.load(read_bytes(file, member))


def _read_caption(file: io.BufferedReader, member: Member) -> str:
    data = read_bytes(file, member)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with suppress(UnicodeError):
        caption = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        if "\0" not in caption:  # UTF-16 without a byte-order mark decodes as UTF-8, with NULs in it
            return caption.strip()
    raise ValueError(
        f"the caption {member.name} is neither UTF-8 nor UTF-16 with a byte-order mark. "
        'members=["txt"] gives captions as bytes.'
    )


def _feature(rows: list[_Loaded], name: str) -> list[Any]:
    """This feature of every sample, or [] if none has it."""
    lacking = [row.sample for row in rows if name not in row.features]
    if 0 < len(lacking) < len(rows):
        raise ValueError(f"{lacking[0].shard.path} has no {lacking[0].key}.{FEATURES[name]}, unlike others")
    return [] if lacking else [row.features[name] for row in rows]


def _padded(captions: list[np.ndarray], length: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.tensor([len(caption) for caption in captions])
    if length is None:
        length = int(tokens.max())
    elif tokens.max() > length:
        warnings.warn(f"Some captions have more tokens than max_length={length}, and are cut.", stacklevel=1)
    features = np.zeros((len(captions), length, captions[0].shape[-1]), captions[0].dtype)
    for row, caption in zip(features, captions):
        row[: len(caption)] = caption[:length]
    return torch.from_numpy(features), (torch.arange(length) < tokens[:, None]).long()
