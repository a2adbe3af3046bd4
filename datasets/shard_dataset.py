"""A map-style data set that joins the caches that `--layout webdataset` writes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations

import numpy as np
import torch
from torch.utils.data import Dataset

from ._files import StrPath, reading
from ._join import join
from ._prompts import Prompt
from ._shard_batches import Item, collate
from ._shard_cache import ShardCache

_DISAGREE = (
    "{} has other captions or labels than the caches before it. If the data has changed, their samples may "
    "be paired wrongly: run each cache's command again."
)


class ShardDataset(Dataset[Item]):
    """Each item holds one sample's features from all the caches in `roots`. Pass `collate` to a DataLoader.

    An item has the names of a ShardReader's batch, without the batch axis and without padding. It also has
    `original_size`, `crop_top_left` and `fps` where they are known.

    extra:            more caches, by a prefix for their names. {"source": path} gives `source_latent`.
    sample:           draw each latent with torch's noise. False gives its mean. Both are scaled.
    max_length:       what `collate` pads `t5` to. None pads to the batch's longest caption.
    members:          suffixes, such as "json", whose bytes an item gets too.
    null_prompt:      the file that --null-prompt wrote.
    caption_dropout:  the probability that an item has the null prompt's features, and the `txt` "".
    """

    def __init__(
        self,
        roots: StrPath | Sequence[StrPath],
        *,
        extra: Mapping[str, StrPath] | None = None,
        sample: bool = True,
        max_length: int | None = 300,
        members: Sequence[str] = (),
        null_prompt: StrPath | None = None,
        caption_dropout: float = 0.0,
    ) -> None:
        if not 0 <= caption_dropout <= 1 or (caption_dropout and null_prompt is None):
            raise ValueError(
                "caption_dropout must be from 0 to 1, and needs null_prompt, a file of --null-prompt"
            )
        named = [("", root) for root in ([roots] if isinstance(roots, (str, os.PathLike)) else roots)]
        if not named:
            raise ValueError("roots must name at least one cache")
        named += [(f"{name}_", root) for name, root in (extra or {}).items()]
        self._sample, self._dropout = sample, caption_dropout
        self._prefixes = [prefix for prefix, _ in named]
        self._caches = [
            ShardCache(
                os.path.abspath(root), max_length, () if prefix else tuple(members), joining=len(named) > 1
            )
            for prefix, root in named
        ]
        self._require_distinct_features()
        self._numbers = (
            join(self._caches, len(extra or ())) if len(named) > 1 else [np.arange(len(self._caches[0]))]
        )
        for cache in self._caches:
            cache.row_ids.clear()
        self._padding: dict[str, int | str] = {}
        text = Prompt({}, {})
        for prefix, cache in zip(self._prefixes, self._caches):
            own = cache.load(0)[1]
            self._padding |= {prefix + name: rule for name, rule in own.padding.items()}
            text = text if prefix or not own.tensors else own
        self._null = {} if null_prompt is None else _read_null_prompt(null_prompt, text)

    def __len__(self) -> int:
        return len(self._numbers[0])

    def __getitem__(self, index: int) -> Item:
        item: Item = {}
        for prefix, cache, numbers in zip(self._prefixes, self._caches, self._numbers):
            part, text = cache.load(int(numbers[index]))
            if "latent" in part:
                noise = torch.default_generator if self._sample else None
                part["latent"] = torch.from_numpy(cache.loader.latents(part["latent"][None], noise)[0])
            if isinstance(part.get("label"), int):
                part["label"] = torch.from_numpy(np.array(part["label"]))
            if item and not prefix and _disagree(item, part):
                warnings.warn(_DISAGREE.format(cache.root), stacklevel=1)
            # The first cache that has a value gives it, but text features bring their own caption.
            own = text.tensors | ({"txt": part["txt"]} if text.tensors or not item.get("txt") else {})
            for name, value in (part | own).items():
                if name in own or item.get(prefix + name) is None:
                    item[prefix + name] = value
        if self._dropout and torch.rand(()) < self._dropout:
            item |= {name: tensor.clone() for name, tensor in self._null.items()} | {"txt": item["txt"][:0]}
        return item

    def collate(self, items: Sequence[Item]) -> Item:
        """A batch, padded as a ShardReader's is. It also takes the items of other ShardDatasets."""
        batch = collate(items, self._padding)
        if any(isinstance(batch.get(f"{prefix}latent"), list) for prefix in self._prefixes):
            raise ValueError("The latents of a batch differ in shape. Use a BucketBatchSampler.")
        if lacking := {name for item in items for name in item} - batch.keys():
            warnings.warn(
                f"Only some items have {', '.join(sorted(lacking))}, so their batch has not.", stacklevel=1
            )
        return batch

    def indices_by_shape(self) -> dict[Hashable, np.ndarray]:
        """The groups of items that can share a batch. With sample tables, equal shapes have equal keys."""
        parts = list(zip(self._prefixes, self._caches, self._numbers))
        sizes = [len(cache.shape_names) for cache in self._caches]
        codes = np.ravel_multi_index([cache.shapes[numbers] for _, cache, numbers in parts], sizes)
        order = codes.argsort(kind="stable")

        def shape_of(index: int) -> Hashable:
            return frozenset(
                (p, cache.shape_names[cache.shapes[numbers[index]]]) for p, cache, numbers in parts
            )

        return {
            shape_of(group[0]): group for group in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        }

    def _require_distinct_features(self) -> None:
        if empty := [cache.root for cache in self._caches if not len(cache)]:
            raise ValueError(f"{empty[0]} has 0 samples")
        for (prefix, one), (other_prefix, other) in combinations(zip(self._prefixes, self._caches), 2):
            if prefix == other_prefix and (shared := one.features & other.features):
                raise ValueError(
                    f"{one.root} and {other.root} both hold {min(shared)}. For pairs, name one of them: "
                    "extra={'source': path}. To train on the samples of both, add two ShardDatasets with +."
                )


def _disagree(one: Item, other: Item) -> bool:
    if one["txt"] and other["txt"] and one["txt"] != other["txt"]:
        return True
    return "label" in one and "label" in other and one["label"].tolist() != other["label"].tolist()


def _read_null_prompt(path: StrPath, example: Prompt) -> dict[str, torch.Tensor]:
    """Its tensors without the batch axis, under the names that `example` has."""
    with reading(path):
        stored = torch.load(path, map_location="cpu", weights_only=True)
        null = {name: stored[name][0] for name in sorted(stored)}
        if "prompt_embed" in null:  # T5's, under Pyramid Flow's names
            mask = null.pop("prompt_attention_mask").bool()
            null |= {"t5": null.pop("prompt_embed")[mask], "mask": mask[mask].long()}
            null |= {"pooled": null.pop("pooled_prompt_embed")} if "pooled_prompt_embed" in null else {}
    if set(shape := Prompt(null, example.padding).shape) != set(example.shape):
        raise ValueError(
            f"{path} does not fit the text features: it has {shape}, and they have {example.shape}. "
            "Give --null-prompt to the command that made them."
        )
    return null
