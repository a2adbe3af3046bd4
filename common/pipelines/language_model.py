"""Make a language model smaller on its device: without its unread layers, or with its layers on the host."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

# Causal decoders whose last hidden state is their last layer's output, after a norm.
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
    """The module that has a language model's embedding and layers, and its name."""
    return next(entry for entry in model.named_modules() if hasattr(entry[1], "embed_tokens"))


def shortened(model_class: Any, layers: int) -> Any:
    """A subclass with the first `layers` layers, and no head or vision tower. No other weights are read.

    Its hidden states keep their numbers. The missing ones are None, so that reading one is an error.
    """

    def __init__(self: Any, config: Any, **options: Any) -> None:
        model_class.__init__(self, config, **options)
        path, decoder = decoder_in(self)
        unread = [f"layers.{number}" for number in range(layers, len(decoder.layers))]
        if unread:
            del decoder.layers[layers:]
            decoder.norm = nn.Identity()  # or it would be applied to what is now the last hidden state
            unread.append("norm")
        for parent, name in _modules_outside(self, path):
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
