"""Run a causal language model on a batch of captions, and compute each distinct row once.

A row depends only on the tokens up to it, so a template that all captions start with has the same rows in
each. The template and the captions' own rows are packed into one sequence. Only attention unpacks them.
"""

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import libraries
from ..devices import upload_together
from .language_model import decoder_in

Output = str | int  # "last_hidden_state", or a hidden state's number
_PACKED = "featcache_packed"  # the name of `_attend` among transformers' attention functions


class _Packing(NamedTuple):
    rows: Tensor  # (captions, tokens): each token's row in the packed sequence
    shared: int  # the template's tokens, whose rows come first
    slots: Tensor  # for each later row, its place among the captions' tokens after the template
    mask: Tensor  # as the model's own attention takes it
    attention: str  # the name of that attention


def hidden_states(
    model: Any, ids: Tensor, mask: Tensor, wanted: Collection[Output], lengths: Tensor | None = None
) -> dict[Output, Tensor]:
    """The wanted outputs, each (captions, tokens, width). The inputs are on the CPU.

    With `lengths`, only so many of each caption's rows are needed. Its later rows may hold anything.
    """
    device, config = model.device, model.config.get_text_config()
    if lengths is None or not _takes_our_mask(model, ids.shape[1]):
        ids, mask = upload_together([ids, mask], device)
        return _run(model, wanted, input_ids=ids, attention_mask=causal_mask(model, mask))

    from transformers import AttentionInterface

    positions = torch.arange(ids.shape[1]).expand_as(ids)
    are_equal = ((ids == ids[0]) & (mask == mask[0])).all(0)
    shared = min(int(are_equal.cumprod(0).sum()), int(lengths.min()) - 1)
    own = (positions >= shared) & (positions < lengths[:, None])
    rows = (shared - 1 + own.flatten().cumsum(0).view_as(own)).where(positions >= shared, positions)
    packed = [torch.cat([each[0, :shared], each[own]])[None] for each in (ids, positions)]
    slots = own[:, shared:].flatten().nonzero()[:, 0]
    ids, positions, rows, slots, mask = upload_together([*packed, rows, slots, mask], device)
    packing = _Packing(rows, shared, slots, causal_mask(model, mask), config._attn_implementation)

    AttentionInterface.register(_PACKED, _attend)
    config._attn_implementation = _PACKED
    try:
        states = _run(model, wanted, input_ids=ids, position_ids=positions, packing=packing)
    finally:
        config._attn_implementation = packing.attention  # The stock pass uses the same model.
    return {output: F.embedding(rows, state[0]) for output, state in states.items()}


def causal_mask(model: Any, padding_mask: Tensor) -> Tensor:
    """Build a language model's attention mask. transformers would wait for the device to do that."""
    if not _takes_our_mask(model, padding_mask.shape[1]):
        return padding_mask
    positions = torch.arange(padding_mask.shape[1], device=padding_mask.device)
    allowed = (positions <= positions[:, None]) & padding_mask.bool()[:, None, None]
    if model.config.get_text_config()._attn_implementation == "sdpa":
        return allowed
    return torch.zeros_like(allowed, dtype=model.dtype).masked_fill_(~allowed, torch.finfo(model.dtype).min)


def _takes_our_mask(model: Any, tokens: int) -> bool:
    window = getattr(model.config.get_text_config(), "sliding_window", None) or tokens
    return tokens <= window and not libraries.is_older("transformers", "5")


def _run(model: Any, wanted: Collection[Output], **inputs: Any) -> dict[Output, Tensor]:
    """Keep only the wanted hidden states. All of them would take gigabytes."""
    _, decoder = decoder_in(model)
    states: dict[Output, Tensor] = {}

    def keep(output: Output, module: Any, arguments: tuple[Tensor, ...], result: Any) -> None:
        states[output] = result if module is decoder.norm else arguments[0]

    with ExitStack() as hooks:
        for output in wanted:
            is_inner = isinstance(output, int) and output < len(decoder.layers)
            module = decoder.layers[output] if is_inner else decoder.norm
            hooks.enter_context(module.register_forward_hook(partial(keep, output)))
        model(**inputs)
    return states


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packing: _Packing, **options: Any
) -> tuple[Tensor, None]:
    """The model's own attention, once for the template and once for the captions' own rows."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    rows, shared, slots, mask, name = packing
    eager = sys.modules[type(module).__module__].eager_attention_forward
    attend: Callable[..., Any] = partial(ALL_ATTENTION_FUNCTIONS.get(name, eager), module, **options)

    def unpacked(packed: Tensor, some: Tensor) -> Tensor:
        """From (1, heads, rows, width) to (captions, heads, tokens, width)."""
        return packed[0].transpose(0, 1)[some].transpose(1, 2)

    own = unpacked(query, rows[:, shared:]), unpacked(key, rows), unpacked(value, rows), mask[:, :, shared:]
    mixed = attend(*own)[0].flatten(0, 1)[slots][None]
    if shared:
        template = (each[:, :, :shared] for each in (query, key, value))
        mixed = torch.cat([attend(*template, mask[:1, :, :shared, :shared])[0], mixed], 1)
    return mixed, None
