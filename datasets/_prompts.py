"""Read the `<key>.prompt.safetensors` members that `--pipeline` writes.

A member's metadata has one entry, "padding": JSON that says, for each tensor stored without its padding
rows, how to batch it. A number pads with zeros to that many rows, "longest" pads to the batch's longest,
and "list" leaves the tensors in a list. Every other tensor is stacked.

A tensor named `<name>.tail` is padded on the left instead, with copies of its first row. It is read as
`<name>`, at its full length.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Prompt:
    """One caption's tensors. A pipeline's have the names that its `__call__` takes."""

    tensors: dict[str, torch.Tensor]
    padding: dict[str, int | str]

    @property
    def shape(self) -> tuple[Any, ...]:
        """Equal for prompts that can share a batch. A few pipelines give varying lengths and no mask."""
        return tuple(
            (name, self.padding[name], *tensor.shape[1:]) if name in self.padding else (name, *tensor.shape)
            for name, tensor in self.tensors.items()
        )


def load(data: bytes) -> Prompt:
    import safetensors.torch

    try:
        tensors = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is not a complete safetensors file ({error})") from error
    header = json.loads(
        data[8 : 8 + int.from_bytes(data[:8], "little")]
    )  # the library reads it only from disk
    padding = json.loads(header.get("__metadata__", {}).get("padding", "{}"))
    for name in [name for name in tensors if name.endswith(".tail")]:
        tail = tensors.pop(name)
        repeats = tail[:1].expand(padding.pop(name) - len(tail), -1)
        tensors[name.removesuffix(".tail")] = torch.cat([repeats, tail])
    return Prompt(dict(sorted(tensors.items())), padding)
