"""Read the null prompt, and the `<key>.prompt.safetensors` members that `--pipeline` writes.

A member's metadata has one entry, "padding": JSON that says, for each tensor stored without its padding
rows, how to batch it. A number pads with zeros to that many rows, "longest" pads to the batch's longest,
and "list" leaves the tensors in a list. Every other tensor is stacked.

A tensor named `<name>.tail` is padded on the left instead, with copies of its first row. It is read as
`<name>`, at its full length.
"""

from __future__ import annotations

import json
import zipfile
from typing import Any, NamedTuple

import torch

from ._files import StrPath, reading


class Prompt(NamedTuple):
    """One caption's tensors. A pipeline's have the names that its `__call__` takes."""

    tensors: dict[str, torch.Tensor]
    padding: dict[str, int | str]


def read_into(prompt: Prompt, data: bytes) -> None:
    import safetensors.torch

    tensors = safetensors.torch.load(data)
    _, padding = _parse_header(data[8 : 8 + int.from_bytes(data[:8], "little")])
    for name in [name for name in tensors if name.endswith(".tail")]:
        tail = tensors.pop(name)
        repeats = tail[:1].expand(padding.pop(name) - len(tail), -1)
        tensors[name.removesuffix(".tail")] = torch.cat([repeats, tail])
    prompt.tensors.update(sorted(tensors.items()))
    prompt.padding.update(padding)


def shapes_in(header: bytes) -> list[list[Any]]:
    """Equal for prompts that can share a batch. A few pipelines give varying lengths and no mask."""
    shapes, padding = _parse_header(header)
    return [
        [padding[name], *shape[1:]] if name in padding else shape for name, shape in sorted(shapes.items())
    ]


def _parse_header(header: bytes) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The tensors' shapes, and their padding. The library reads these only from a file of its own."""
    entries = json.loads(header)
    padding = json.loads(entries.pop("__metadata__", {}).get("padding", "{}"))
    return {name: entry["shape"] for name, entry in entries.items()}, padding


def read_null_prompt(path: StrPath, example: Prompt) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Its tensors, as `example` has them, and the fingerprints of its models if it notes them."""
    with reading(path), zipfile.ZipFile(path) as archive:
        models = json.loads(archive.comment or "{}").get("made_from", {})
        stored = torch.load(path, map_location="cpu", weights_only=True)
        null = {name: stored[name][0] for name in sorted(stored)}
        if "prompt_embed" in null:  # T5's, under Pyramid Flow's names
            mask = null.pop("prompt_attention_mask").bool()
            null |= {"t5": null.pop("prompt_embed")[mask], "mask": mask[mask].long()}
            null |= {"pooled": null.pop("pooled_prompt_embed")} if "pooled_prompt_embed" in null else {}
    of_text = {name: tensor for name, tensor in example.tensors.items() if name != "image_embeds"}
    ours, theirs = (
        {name: tuple(tensor.shape[name in example.padding :]) for name, tensor in tensors.items()}
        for tensors in (null, of_text)
    )
    if ours != theirs:
        raise ValueError(
            f"{path} does not fit the text features: it has {ours}, and they have {theirs}. "
            "Give --null-prompt to the command that made them."
        )
    return null, models
