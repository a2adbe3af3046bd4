"""Read a sample's members into an item, and make the batch that a trainer takes of several items."""

from __future__ import annotations

import codecs
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from . import _prompts
from ._files import reading
from ._prompts import Prompt
from ._shard_index import LatentScale
from ._shard_samples import FEATURES, Member, Sample, ShardFile

Item = dict[str, Any]

_CLASS_NUMBER = re.compile(rb"\s*-?[0-9]{1,18}\s*")


@dataclass(frozen=True)
class SampleLoader:
    """Reads the samples of one cache."""

    root: str
    scale: LatentScale | None
    max_length: int | None
    members: tuple[str, ...]

    def load(self, file: ShardFile, sample: Sample) -> tuple[Item, Prompt]:
        """The item, whose `latent` is still a mean and a std, and apart from it the text features."""
        stored = sample.members
        item: Item = {"key": sample.key, "txt": ""}
        if "txt" in stored and "txt" not in self.members:
            item["txt"] = _read_caption(file, stored["txt"])
        if (member := stored.get("cls")) and _CLASS_NUMBER.fullmatch(
            label := file.read(member.offset, member.size)
        ):
            item["label"] = int(label)
        for suffix in self.members:
            member = stored.get(suffix) or stored.get(suffix.lower())
            item[suffix] = member and file.read(member.offset, member.size)
        for suffix, member in stored.items():
            if suffix == FEATURES["latent"]:
                item["latent"] = file.array(member)
            elif suffix.endswith(".npy") and suffix not in (*FEATURES.values(), *self.members):
                item = _read_other(file, member, suffix) | item
        return item, self._text(file, stored)

    def latents(self, posteriors: np.ndarray, noise: torch.Generator | None) -> np.ndarray:
        if self.scale is None:
            raise ValueError(f"{self.root} holds latents, but its index.json has no scaling_factor")
        return self.scale.latents_of(posteriors, noise)

    def batch(self, samples: list[Sample], noise: torch.Generator) -> Item:
        """Each shard is opened once, and read from front to back."""
        items: list[Item] = [{}] * len(samples)
        in_disk_order = sorted(enumerate(samples), key=lambda pair: (pair[1].shard.path, pair[1].offset))
        for shard, group in groupby(in_disk_order, key=lambda pair: pair[1].shard):
            with ShardFile(shard) as file:
                for place, sample in group:
                    item, text = self.load(file, sample)
                    items[place] = item | text.tensors
        self._check_alike(samples, items)
        batch = collate(items, text.padding)
        if "latent" in batch:
            batch["latent"] = torch.from_numpy(self.latents(np.stack(batch["latent"]), noise))
        return batch

    def _text(self, file: ShardFile, stored: dict[str, Member]) -> Prompt:
        text = Prompt({}, {})
        if member := stored.get(FEATURES["prompt"]):
            with reading(member.name):
                text = _prompts.load(file.read(member.offset, member.size))
        if member := stored.get(FEATURES["t5"]):
            t5 = file.array(member)
            text.tensors.update(t5=torch.from_numpy(t5), mask=torch.from_numpy(np.ones(len(t5), np.int64)))
            length: int | str = "longest" if self.max_length is None else self.max_length
            text.padding.update(t5=length, mask=length)
        if member := stored.get(FEATURES["pooled"]):
            text.tensors["pooled"] = torch.from_numpy(file.array(member))
        return text

    def _check_alike(self, samples: list[Sample], items: list[Item]) -> None:
        for suffix in FEATURES.values():
            lacking = [sample for sample in samples if suffix not in sample.members]
            if 0 < len(lacking) < len(samples):
                raise ValueError(f"{lacking[0].shard.path} has no {lacking[0].key}.{suffix}, unlike others")
        lacking = [sample for sample, item in zip(samples, items) if "label" not in item]
        if lacking and "cls" not in self.members and any("cls" in sample.members for sample in samples):
            warnings.warn(
                f"Some samples in {lacking[0].shard.path} have no number in their .cls, so their "
                'batches have no label. members=["cls"] gives those members as they are.',
                stacklevel=1,
            )


def collate(items: Sequence[Item], padding: Mapping[str, int | str]) -> Item:
    """A batch with the names that every item has. `padding` is as in `_prompts`."""
    shared = (name for name in items[0] if all(name in item for item in items))
    return {name: _batched([item[name] for item in items], padding.get(name)) for name in shared}


def _batched(values: list[Any], padding: int | str | None) -> Any:
    """Text, bytes, and tensors that do not fit together stay in a list."""
    if isinstance(values[0], (int, float)):
        return torch.tensor(values)
    if padding == "list" or not isinstance(values[0], torch.Tensor):
        return values
    if padding is not None:
        return _padded(values, max(map(len, values)) if padding == "longest" else int(padding))
    return torch.stack(values) if len({value.shape for value in values}) == 1 else values


def _padded(tensors: list[torch.Tensor], length: int) -> torch.Tensor:
    if max(each.shape[0] for each in tensors) > length:
        warnings.warn(f"Some captions have more tokens than max_length={length}, and are cut.", stacklevel=1)
    # numpy copies small arrays faster, and its zeros cost nothing until they are read. It lacks bfloat16.
    dtype = tensors[0].dtype
    arrays = [
        (each.to(dtype).view(torch.int16) if dtype == torch.bfloat16 else each).numpy() for each in tensors
    ]
    batch = np.zeros((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(batch, arrays):
        row[: len(array)] = array[:length]
    return torch.from_numpy(batch).view(dtype)


def _read_other(file: ShardFile, member: Member, suffix: str) -> Item:
    """A .npy that is none of our features may have come with the input, and may hold anything."""
    try:
        return {suffix.removesuffix(".npy"): torch.from_numpy(file.array(member))}
    except (ValueError, TypeError):
        warnings.warn(f'A .{suffix} is not a tensor. members=["{suffix}"] gives its bytes.', stacklevel=1)
        return {}


def _read_caption(file: ShardFile, member: Member) -> str:
    data = file.read(member.offset, member.size)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with suppress(UnicodeError):
        caption = data.decode("utf-16") if is_utf16 else data.removeprefix(codecs.BOM_UTF8).decode()
        if "\0" not in caption:  # UTF-16 without a byte-order mark decodes as UTF-8, with NULs in it
            return caption.strip()
    raise ValueError(
        f"the caption {member.name} is neither UTF-8 nor UTF-16 with a byte-order mark. "
        'members=["txt"] gives captions as bytes.'
    )
