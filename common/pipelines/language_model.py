"""Run a causal language model cheaply: without its unread layers, and with each distinct row computed once.

A row depends only on the tokens up to it, so a template that all captions start with has the same rows in
each. The template and the captions' own rows are packed into one sequence. Only attention unpacks them.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import libraries
from ..devices import upload_together

Output = str | int  # "last_hidden_state", or a hidden state's number
_PACKED = "featcache_packed"  # the name of `_attend` among transformers' attention functions
# These are causal decoders whose last hidden state is their last layer's output, after a norm.
_LANGUAGE_MODELS = (
    "gemma",
    "gemma2",
    "llama",
    "mistral",
    "qwen2",
    "qwen2_5_vl_text",
    "qwen3",
    "qwen3_vl_text",
)


def is_language_model(config: Any) -> bool:
    return config.get_text_config().model_type in _LANGUAGE_MODELS


def decoder_in(model: nn.Module) -> tuple[str, Any]:
    """Find the module that has a language model's embedding and layers, and its name."""
    return next(entry for entry in model.named_modules() if hasattr(entry[1], "embed_tokens"))


def shortened(model_class: Any, layers: int) -> Any:
    """Make a subclass with the first `layers` layers, and no head or vision tower. No other weights are read.

    Its hidden states keep their numbers. The missing ones are None, so that reading one is an error.
    """

    def __init__(self: Any, config: Any, **options: Any) -> None:
        model_class.__init__(self, config, **options)
        path, decoder = decoder_in(self)
        unread = [f"layers.{number}" for number in range(layers, len(decoder.layers))]
        if unread:
            del decoder.layers[layers:]
            decoder.norm = nn.Identity()  # The last hidden state is now an inner one, which has no norm.
            unread.append("norm")
        for parent, name in _modules_outside(self, path):
            if name != "lm_head" or not config.tie_word_embeddings:  # A tied head has no weights of its own.
                setattr(parent, name, nn.Identity())
                unread.append(name)
        # Older releases of transformers read a list from the class, and newer ones a set from the model.
        patterns = [rf"(^|\.){name}\." for name in unread]
        patterns += model_class._keys_to_ignore_on_load_unexpected or []
        type(self)._keys_to_ignore_on_load_unexpected = patterns
        vars(self).get("_keys_to_ignore_on_load_unexpected", set()).update(patterns)

    def forward(self: Any, *inputs: Any, **options: Any) -> Any:
        output = model_class.forward(self, *inputs, **options)
        if layers == (whole := self.config.get_text_config().num_hidden_layers) or not output.hidden_states:
            return output
        return type(output)(hidden_states=(*output.hidden_states, *[None] * (whole - layers)))

    # transformers looks up many settings by a model's class name and module.
    members = {"__init__": __init__, "forward": forward, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def _modules_outside(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
    """The parent and the name of each module that is neither above nor below the one at `path`."""
    for step in filter(None, path.split(".")):
        yield from [(module, name) for name, _ in module.named_children() if name != step]
        module = getattr(module, step)


def move_all_but_layers(model: nn.Module, device: torch.device) -> None:
    """Move a model from the CPU to a GPU. Its layers stay on the host, and are uploaded at each call.

    The host only queues a layer's kernels. So it goes on to upload the next layer while that one computes.
    """
    _, decoder = decoder_in(model)
    layers, decoder.layers = decoder.layers, nn.ModuleList()
    model.to(device)
    decoder.layers = layers
    on_host = {part: dict(part.named_parameters(recurse=False)) for part in layers.modules()}
    uploads = torch.cuda.Stream(device)
    computing: deque[tuple[torch.cuda.Event, list[torch.Tensor]]] = deque()

    def upload(layer: nn.Module, _inputs: Any) -> None:
        while len(computing) > 1:  # A layer's weights are freed only once the GPU has used them.
            computing[0][0].synchronize()
            computing.popleft()
        with torch.cuda.stream(uploads):  # The host waits for these copies, but not for the earlier layer.
            for part in layer.modules():
                part._parameters |= {name: weight.cuda(device) for name, weight in on_host[part].items()}

    def release(layer: nn.Module, _inputs: Any, _output: Any) -> None:
        used = torch.cuda.Event(blocking=True)
        used.record(torch.cuda.current_stream(device))
        computing.append((used, list(layer.parameters())))
        for part in layer.modules():
            part._parameters |= on_host[part]

    for layer in layers:
        layer.register_forward_pre_hook(upload)
        layer.register_forward_hook(release, always_call=True)


class _Packing(NamedTuple):
    rows: Tensor  # (captions, tokens): each token's row in the packed sequence
    shared: int  # the template's tokens, whose rows come first
    slots: Tensor  # for each later row, its place among the captions' tokens after the template
    mask: Tensor  # as the model's own attention takes it
    attention: str  # the name of that attention


def hidden_states(
    model: Any, ids: Tensor, mask: Tensor, wanted: Collection[Output], lengths: Tensor | None = None
) -> dict[Output, Tensor]:
    """Compute the wanted outputs, each (captions, tokens, width). The inputs are on the CPU.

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
    return {output: nn.functional.embedding(rows, state[0]) for output, state in states.items()}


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
    """Run the model's own attention, once for the template and once for the captions' own rows."""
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
