"""A language model as a text encoder: only the layers that its pipeline reads, and no wait for the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _libraries

# Causal decoders whose last hidden state is their last layer's output under a norm.
_MODEL_TYPES = ("gemma", "gemma2", "llama", "mistral", "qwen2", "qwen2_5_vl_text", "qwen3")


def is_language_model(config: Any) -> bool:
    return config.get_text_config().model_type in _MODEL_TYPES


def shortened(model_class: Any, layers: int) -> Any:
    """A subclass with the first `layers` layers, and no head or vision tower. No other weights are read.

    Its hidden states keep their numbers. Those that it lacks are None, so that reading one is an error.
    """

    def __init__(self: Any, config: Any, **options: Any) -> None:
        model_class.__init__(self, config, **options)
        path, decoder = next(entry for entry in self.named_modules() if hasattr(entry[1], "embed_tokens"))
        unread = [f"layers.{number}" for number in range(layers, len(decoder.layers))]
        if unread:
            del decoder.layers[layers:]
            decoder.norm = nn.Identity()  # or it would be applied to what is now the last hidden state
            unread.append("norm")
        for parent, name in _beside(self, path):
            if name != "lm_head" or not config.tie_word_embeddings:  # a tied head has no weights of its own
                setattr(parent, name, nn.Identity())
                unread.append(name)
        # Older releases of transformers read a list from the class, and newer ones a set from the model.
        patterns = [rf"(^|\.){name}\." for name in unread]
        patterns += model_class._keys_to_ignore_on_load_unexpected or []
        type(self)._keys_to_ignore_on_load_unexpected = patterns
        vars(self).get("_keys_to_ignore_on_load_unexpected", set()).update(patterns)

    def forward(self: Any, *inputs: Any, **options: Any) -> Any:
        output = model_class.forward(self, *inputs, **options)
        if layers == (whole := self.config.get_text_config().num_hidden_layers):
            return output
        return type(output)(hidden_states=(*output.hidden_states, *[None] * (whole - layers)))

    # transformers looks up much by a model's name and module.
    members = {"__init__": __init__, "forward": forward, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def _beside(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
    """The parent and the name of each module that neither holds the one at `path` nor lies in it."""
    for step in filter(None, path.split(".")):
        yield from [(module, name) for name, _ in module.named_children() if name != step]
        module = getattr(module, step)


def causal_mask(model: Any, padding_mask: Tensor) -> Tensor:
    """The mask that transformers would build, which first waits for the device to see if it needs one."""
    config, tokens = model.config.get_text_config(), padding_mask.shape[1]
    if tokens > (getattr(config, "sliding_window", None) or tokens) or _libraries.is_older(
        "transformers", "5"
    ):
        return padding_mask
    positions = torch.arange(tokens, device=padding_mask.device)
    allowed = (positions <= positions[:, None]) & padding_mask.bool()[:, None, None]
    if config._attn_implementation == "sdpa":
        return allowed
    return torch.zeros_like(allowed, dtype=model.dtype).masked_fill_(~allowed, torch.finfo(model.dtype).min)
