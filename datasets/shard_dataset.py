"""A map-style data set that joins the caches that `--layout webdataset` writes."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from ._collate import Batch, Item, Rules, collate, require_same_models
from ._files import StrPath
from ._join import Join
from ._prompts import Prompt, read_null_prompt
from ._shard_cache import Sample, ShardCache

_NOISE, _DRAW = torch.Generator(), torch.empty((), dtype=torch.int64)  # made once, as that is slow


class ShardDataset(Dataset[Item]):
    """Each item holds one sample's features from all the caches in `roots`. A DataLoader batches them.

    extra:               more caches, by a prefix for their names. {"source": path} gives `source_latent`.
    sample:              draw each latent, with noise that follows torch's seed. False gives its mean.
    max_length:          what a batch pads or cuts `t5` to. None pads to the batch's longest caption.
    members:             suffixes, such as "json", whose bytes an item gets too.
    null_prompt:         the file that --null-prompt wrote.
    caption_dropout:     the probability that an item has the null prompt's features, and the `txt` "".
    allow_partial:       open caches that are not ready, and leave out the samples that any cache lacks.
    allow_other_models:  `extra`, `null_prompt` and added data sets may come from other models.
    """

    is_validation = False  # whether it is the second part of a `split`

    def __init__(
        self,
        roots: StrPath | Sequence[StrPath],
        *,
        extra: Mapping[str, StrPath] | None = None,
        sample: bool = True,
        max_length: int | Literal["cache"] | None = "cache",
        members: Sequence[str] = (),
        null_prompt: StrPath | None = None,
        caption_dropout: float = 0.0,
        allow_partial: bool = False,
        allow_other_models: bool = False,
    ) -> None:
        if not 0 <= caption_dropout <= 1 or (caption_dropout and null_prompt is None):
            raise ValueError(
                "caption_dropout must be from 0 to 1, and needs null_prompt, a file of --null-prompt"
            )
        if isinstance(roots, Dataset):
            raise TypeError(
                "Give the caches' paths. ShardReader also takes one ShardDataset, without other options."
            )
        named = [("", root) for root in ([roots] if isinstance(roots, (str, os.PathLike)) else roots)]
        if not named:
            raise ValueError("roots must name at least one cache")
        named += [(f"{name}_", root) for name, root in (extra or {}).items()]
        options = {"joining": len(named) > 1, "allow_partial": allow_partial}
        self.caches = [
            ShardCache(os.path.abspath(root), prefix, tuple(members), **options) for prefix, root in named
        ]
        self._sample, self._dropout = sample, caption_dropout
        _require_seen_images(self.caches)
        self._join = Join(self.caches, allow_partial)
        self._numbers = self._join.numbers

        padding: dict[str, int | str] = {}
        text = Prompt({}, {})
        first_samples = [cache.load(0) for cache in self.caches]
        for cache, (values, own, _) in zip(self.caches, first_samples):
            if "latent" in values:
                _require_posterior(cache, values["latent"])
                padding[f"{cache.prefix}latent"] = "stack"
            if "t5" in own.tensors:
                length = cache.index.max_length if max_length == "cache" else max_length or "longest"
                own.padding.update(t5=length, mask=length)
            padding |= {cache.prefix + name: rule for name, rule in own.padding.items()}
            text = text if cache.prefix or not own.tensors else own
        self._null, null_models = ({}, {}) if null_prompt is None else read_null_prompt(null_prompt, text)
        made = [*((cache.index.models, cache.root) for cache in self.caches), (null_models, str(null_prompt))]
        models = tuple(
            (role, each[role], path) for each, path in made for role in each if not allow_other_models
        )
        require_same_models([models])
        self.rules = Rules(padding, max_length != "cache", models)
        self._item(first_samples, None)  # A clash of names then shows before the training starts.

    def __len__(self) -> int:
        return len(self._numbers[0])

    def __getitem__(self, index: int) -> Item:
        if not (self._sample or self._dropout):
            return self.read(index, None)
        # Ranks often share torch's seed. They read different samples, so the index makes them independent.
        return self.read(index, _NOISE.manual_seed(hash((_DRAW.random_().item(), int(index)))))

    def __add__(self, other: Dataset[Any]) -> ShardSum:
        return ShardSum([self, other])

    def read(self, index: int, noise: torch.Generator | None, *, front_to_back: bool = False) -> Item:
        """An item whose latents and dropout come from `noise`. Without that, it has neither."""
        pairs = zip(self.caches, self._numbers)
        samples = [cache.load(int(numbers[index]), front_to_back=front_to_back) for cache, numbers in pairs]
        if len(samples) > 1:
            self._join.check_captions(self._numbers, index, [each.values["txt"] for each in samples])
        item = self._item(samples, noise if self._sample else None)
        if self._dropout and noise and torch.rand((), generator=noise) < self._dropout:
            item |= {name: tensor.clone() for name, tensor in self._null.items()} | {"txt": item["txt"][:0]}
        return item

    def collate(self, items: Sequence[Batch]) -> Batch:
        """What a DataLoader does by default. Pass it as `collate_fn` if you copy items into other dicts."""
        return collate(items, self.rules)

    def unscale(self, latents: torch.Tensor) -> torch.Tensor:
        """What `vae.decode` takes, from one scaled latent or a batch. It keeps their device and type."""
        for cache in self.caches:
            if cache.index.scale and cache.latent_axes:
                return cache.index.scale.unscaled(latents, -cache.latent_axes)
        raise ValueError(f"{self.caches[0].root} holds no latents")

    def split(self, validation: float, *, seed: int = 0) -> tuple[ShardDataset, ShardDataset]:
        """A training set, and about this fraction as a validation set, which has neither noise nor dropout.

        Only a sample's key and the seed decide. So all ranks agree, and so do all caches of the same photos.
        All clips of a video fall on one side.
        """
        is_held_out = self.caches[0].key_hashes(seed)[self._numbers[0]] / 2.0**64 < validation
        if is_held_out.all() or not is_held_out.any():
            raise ValueError(
                f"split({validation}) holds out {is_held_out.sum()} of {len(self)} samples. "
                "Give another fraction between 0 and 1, or another seed."
            )
        rest, held_out = copy.copy(self), copy.copy(self)
        for part, is_taken in ((rest, ~is_held_out), (held_out, is_held_out)):
            part._numbers = [numbers[is_taken] for numbers in self._numbers]
        held_out._sample, held_out._dropout, held_out.is_validation = False, 0, True
        return rest, held_out

    def indices_by_shape(self) -> dict[Hashable, np.ndarray]:
        """The groups of items that can share a batch. Equal shapes have equal keys in all data sets."""
        parts = list(zip(self.caches, self._numbers))
        sizes = [len(cache.shape_names) for cache in self.caches]
        codes = np.ravel_multi_index([cache.shapes[numbers] for cache, numbers in parts], sizes)
        order = codes.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        return {
            frozenset(
                (cache.prefix, cache.shape_names[cache.shapes[each[group[0]]]]) for cache, each in parts
            ): group
            for group in groups
        }

    def indices_by_shard(self) -> list[np.ndarray]:
        """The items of each shard of the first cache, in the order of the disk."""
        return np.split(np.arange(len(self)), self._numbers[0].searchsorted(self.caches[0].firsts[1:-1]))

    def _item(self, samples: list[Sample], noise: torch.Generator | None) -> Item:
        """The first cache that has a value gives it, but text features bring their own caption."""
        item = Item()
        others: dict[str, tuple[torch.Tensor, str, str]] = {}
        item.rules = self.rules
        for cache, (values, text, arrays) in zip(self.caches, samples):
            if cache.index.scale and "latent" in values:
                values["latent"] = cache.index.scale.latent_of(values["latent"], noise)
            if text.tensors or not (cache.prefix or item.get("txt")):
                item.pop(f"{cache.prefix}txt", None)
            if not item:  # The first cache has no prefix, and this is quicker.
                item.update(values, **text.tensors)
            else:
                named = ((cache.prefix + name, value) for name, value in (values | text.tensors).items())
                item.update([(name, value) for name, value in named if item.get(name) is None])
            if cache.index.clips and not cache.prefix:
                item["key"] = values["key"]
            for name, array in arrays.items():
                others.setdefault(cache.prefix + name, (array, name, cache.root))
        for name, (array, suffix, root) in others.items():
            if name == "image_embeds" and suffix == name:  # A clip's own are of its cropped first frame.
                item[name] = array
            elif item.setdefault(name, array) is not array:
                raise ValueError(
                    f"{item['key']}.{suffix}.npy in {root} and another value would both be called {name}. "
                    f'Pass members=["{suffix}.npy"], which gives its bytes under that name.'
                )
        for cache in self.caches:
            if cache.has_labels and f"{cache.prefix}label" not in item:
                item[f"{cache.prefix}label"] = torch.tensor(-1)
        return item


class ShardSum(ConcatDataset[Item]):
    """The result of `+`, which has the methods of its first data set."""

    def __init__(self, datasets: Sequence[Dataset[Any]]) -> None:
        super().__init__(datasets)
        parts = parts_of(self)
        self.collate, self.unscale = parts[0].collate, parts[0].unscale

    def __add__(self, other: Dataset[Any]) -> ShardSum:
        return ShardSum([self, other])


def parts_of(dataset: Any) -> list[ShardDataset]:
    """The ShardDatasets inside any ConcatDataset or Subset. They must come from the same models."""
    if isinstance(dataset, Subset):
        return parts_of(dataset.dataset)
    if not isinstance(dataset, ConcatDataset):
        return [dataset] if isinstance(dataset, ShardDataset) else []
    parts = [part for each in dataset.datasets for part in parts_of(each)]
    require_same_models(part.rules.models for part in parts)
    return parts


def _require_seen_images(caches: list[ShardCache]) -> None:
    """Text features that have seen an image fit neither its mirror image, nor a later clip of its video."""
    has_own = any("image_embeds.npy" in cache.features for cache in caches)
    for text in (cache for cache in caches if cache.index.prompts_see):
        is_frame = text.index.prompts_see == "frame"
        for cache in () if is_frame and has_own else caches:
            if cache.index.clips or cache.settings.get("flip"):
                step = "with --image-to-video and the whole pipeline as --vae" if is_frame else "without them"
                raise ValueError(
                    f"The features in {text.root} have seen each image or first frame as it is, and "
                    f"{cache.root} was made with --flip or --clips. Make the latents again, {step}."
                )


def _require_posterior(cache: ShardCache, stored: np.ndarray) -> None:
    if cache.index.scale is None:
        raise ValueError(f"{cache.root} holds latents, but its index.json has no scaling_factor")
    stds = stored.ravel()[stored.size // 2 :: 1 + stored.size // 10_000]
    if stored.ndim not in (3, 4) or len(stored) % 2 or stds.min() < 0:
        raise ValueError(
            f"The latent.npy in {cache.root}, of shape {stored.shape}, is not a mean and then a std: "
            "(2C, h, w), or (2C, t, h, w) for a clip. Store it under another name, such as views.npy, "
            "and an item has it unchanged."
        )
