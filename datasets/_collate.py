"""Items of shards, and the batch that a trainer takes of several. A DataLoader needs no `collate_fn`."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

Batch = dict[str, Any]
Models = tuple[tuple[str, str, str], ...]  # each model's role, its fingerprint, and the cache that it made


class Rules(NamedTuple):
    """What a data set says about batches of its items."""

    padding: dict[str, int | str]  # as in `_prompts`; "stack" refuses tensors whose shapes differ
    cuts: bool  # whether a longer caption is cut to its padded length
    models: Models


class Item(dict[str, Any]):
    """A dict that brings its data set's rules along, also through a Subset or a ConcatDataset."""

    rules: Rules | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved without its rules, so that `torch.load` reads it anywhere."""
        return OrderedDict, (), None, None, iter(self.items())


def collate(items: Sequence[Batch], otherwise: Rules | None = None) -> Batch:
    """`otherwise` holds for an item that was copied into a plain dict."""
    found = (getattr(item, "rules", None) or otherwise for item in items)
    rules = list({id(each): each for each in found if each}.values())
    if len(rules) > 1:
        require_same_models(each.models for each in rules)
    batch, cuts = {}, all(each.cuts for each in rules)
    for name in dict.fromkeys(name for item in items for name in item):
        values = [item[name] for item in items if name in item]
        if len(values) == len(items):
            paddings = [each.padding[name] for each in rules if name in each.padding]
            batch[name] = _batched(values, max(paddings, key=_width, default=None), cuts)
        elif name == "label":
            batch[name] = torch.tensor([int(item.get(name, -1)) for item in items])
        else:
            warnings.warn(f"Only some items have {name}, so their batch has not.", stacklevel=1)
    return batch


def _by_default(items: Sequence[Item], **_: object) -> Batch:
    """What a user has added to the items is left to torch."""
    batch = collate(items)
    for name, values in batch.items():
        if isinstance(values, list) and not isinstance(values[0], (torch.Tensor, str, bytes, type(None))):
            batch[name] = default_collate(values)
    return batch


default_collate_fn_map[Item] = _by_default


def require_same_models(groups: Iterable[Models]) -> None:
    first: dict[str, tuple[str, str]] = {}
    for role, fingerprint, path in (model for group in groups for model in group):
        expected, other = first.setdefault(role, (fingerprint, path))
        if fingerprint != expected:
            raise ValueError(
                f"{other} and {path} are from different models: the fingerprints of their {role} differ. "
                "Make one of them again with the other's model, or pass allow_other_models=True."
            )


def _width(padding: int | str) -> int:
    return padding if isinstance(padding, int) else 0


def _batched(values: list[Any], padding: int | str | None, cuts: bool) -> Any:
    """Text, bytes, and tensors that do not fit together stay in a list."""
    if isinstance(values[0], (int, float)):
        return torch.tensor(values)
    if padding == "list" or not isinstance(values[0], torch.Tensor):
        return values
    if padding is None or padding == "stack":
        if len({value.shape for value in values}) == 1:
            return torch.stack(values) if len(values) > 1 else values[0][None]  # A clip is slow to copy.
        if padding:
            raise ValueError("The latents of a batch differ in shape. Use a BucketBatchSampler.")
        return values
    length, longest = _width(padding), max(each.shape[0] for each in values)
    if longest > length and cuts and length:
        warnings.warn(f"Some captions have more tokens than max_length={length}, and are cut.", stacklevel=1)
    else:
        length = max(length, longest)
    # numpy copies small arrays faster, and its zeros cost nothing until they are read. It lacks bfloat16.
    dtype = values[0].dtype
    arrays = [
        (each.to(dtype).view(torch.int16) if dtype == torch.bfloat16 else each).numpy() for each in values
    ]
    batch = np.zeros((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(batch, arrays):
        row[: len(array)] = array[:length]
    return torch.from_numpy(batch).view(dtype)
