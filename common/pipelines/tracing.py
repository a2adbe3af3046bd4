"""Trace `encode_prompt`: run it with the real tokenizers and fake encoders, which needs no weights.

A trace shows what the pipeline does with a caption, after its cleaning and templates: the tokens, whether
they were truncated, and the shapes of the results. The fake encoders can also output labels. Then each value
of a result says which output and which row it came from.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..models.tokenizers import tokenizer_of
from .call import PromptCall
from .language_model import is_language_model
from .text_side import TextSide, is_clip

# A label is ((call * _OUTPUTS + output) * MOST_TOKENS + row), with outputs from 1. It fits float32.
_OUTPUTS, MOST_TOKENS = 256, 8192
_NAMED = ("last_hidden_state", "pooler_output", "text_embeds")  # The hidden states follow.


def row_of(labels: torch.Tensor) -> torch.Tensor:
    return labels.long() % MOST_TOKENS


def origin_of(labels: torch.Tensor) -> torch.Tensor:
    """Number the call and the output that each value came from. A value from no encoder gets 0."""
    return labels.int() // MOST_TOKENS


def output_of(origin: int) -> tuple[int, str | int]:
    """The number of the encoder call, and its output's name or its hidden state's number."""
    call, output = divmod(origin - 1, _OUTPUTS)
    return call, _NAMED[output] if output < len(_NAMED) else output - len(_NAMED)


class EncoderCall(NamedTuple):
    """What an encoder was given for the first caption."""

    part: str
    ids: torch.Tensor
    mask: torch.Tensor | None


@dataclass
class Trace:
    """The first three fields tell the fake encoders what to output. Tracing fills in the others."""

    narrow: bool = False  # The encoders' rows are two values wide, which is faster.
    labelled: bool = False  # The encoders output labels.
    layers: Mapping[str, int] = field(default_factory=dict)  # how many to keep, for each shortened encoder
    results: dict[str, Any] = field(default_factory=dict)
    calls: list[EncoderCall] = field(default_factory=list)
    limit: int = 0  # the main tokenizer's maximum length
    tokens: int = 0  # the caption's length before that tokenizer truncates it
    truncated: bool = False  # A tokenizer truncated the caption. A CLIP beside another does not count.
    unknown: bool = False  # The caption has a token that the tokenizer does not know.
    other_tokens: bool = False  # The installed pipeline would tokenise or pad the caption differently.
    skips_norm: bool = False  # The pipeline takes the last hidden state from before the model's last norm.


class Tracer:
    """Runs a pipeline's `encode_prompt` with fake encoders."""

    def __init__(self, side: TextSide, call: PromptCall) -> None:
        self._call, self._trace, self._process = call, Trace(), os.getpid()
        tokenizers = side.load_tokenizers()
        has_only_clips = all(map(is_clip, tokenizers.values()))  # Beside another, CLIP is meant to truncate.
        for part, stock in side.load_tokenizers(as_published=False).items():
            ours = tokenizer_of(tokenizers[part])
            self._record_calls(ours, tokenizer_of(stock), is_main=has_only_clips or not is_clip(ours))
        self._encoders = {
            part: _FakeEncoder(part, side.classes[part], config, lambda: self._trace)
            for part, config in side.configs.items()
        }
        self._pipe = side.build(tokenizers | self._encoders)

    def __call__(self, captions: list[str], trace: Trace | None = None, **changes: Any) -> Trace:
        """Trace the first caption. Pass a new `trace` to choose what the fake encoders output."""
        if os.getpid() != self._process:
            torch.set_num_threads(1)  # A forked worker would wait for ever on its parent's threads.
        self._trace = trace or Trace()
        self._trace.results = self._call(self._pipe, captions, torch.device("cpu"), torch.float32, **changes)
        return self._trace

    def layers_read(self, caption: str) -> dict[str, int]:
        """Find, for each language model, the fewest layers that leave the results as they are."""

        expected = self([caption], Trace(narrow=True, labelled=True)).results

        def are_enough(part: str, layers: int) -> bool:
            try:
                trace = self([caption], Trace(narrow=True, labelled=True, layers={part: layers}))
                torch.testing.assert_close(trace.results, expected, rtol=0, atol=0)
            except Exception:  # A hidden state that is None can cause any error.
                return False
            return True

        read = {part: each.layers for part, each in self._encoders.items() if is_language_model(each.config)}
        for part in read:
            while read[part] > 1 and are_enough(part, read[part] - 1):
                read[part] -= 1
        return read

    def _record_calls(self, tokenizer: Any, stock: Any, *, is_main: bool) -> None:
        tokenize, pads_alike = type(tokenizer).__call__, tokenizer.padding_side == stock.padding_side
        # CLIP's unknown token is also its end token, and it has a token for every byte.
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id, tokenizer.pad_token_id}

        def recording(tokenizer: Any, text: Any, **options: Any) -> Any:
            result, trace = tokenize(tokenizer, text, **options), self._trace
            if options.get("truncation") and (limit := options.get("max_length")):
                first = text if isinstance(text, str) else text[0]
                special = {"add_special_tokens": options.get("add_special_tokens", True)}
                whole = tokenize(tokenizer, first, **special).input_ids
                trace.other_tokens |= (
                    not pads_alike or whole[:limit] != stock(first, **special).input_ids[:limit]
                )
                trace.unknown |= is_main and not unknown.isdisjoint(whole[:limit])
                trace.truncated |= is_main and len(whole) > limit
                if is_main and limit >= trace.limit:
                    trace.limit, trace.tokens = limit, len(whole)
            return result

        tokenizer.__class__ = type(type(tokenizer).__name__, (type(tokenizer),), {"__call__": recording})


class _Output(NamedTuple):
    """Stands for an encoder's output, which pipelines read by name or as `output[0]`."""

    first: Any = None
    last_hidden_state: Any = None
    hidden_states: Any = None
    pooler_output: Any = None
    text_embeds: Any = None


class _FakeEncoder(torch.nn.Module):
    """Has a real encoder's output shapes. Without labels, each hidden state holds its layer's number."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, part: str, cls: Any, config: Any, current_trace: Callable[[], Trace]) -> None:
        super().__init__()
        self.config, self._part, self._current_trace = config, part, current_trace
        self._projects = cls.__name__.endswith("WithProjection")
        self._text = config.get_text_config()
        self.layers = self._text.num_hidden_layers
        self.model = SimpleNamespace(norm=SimpleNamespace(register_forward_hook=self._skip_norm))

    def _skip_norm(self, _hook: Any) -> Any:
        """Qwen-Image 2.1 undoes the last norm with a hook."""
        self._current_trace().skips_norm = True
        return SimpleNamespace(remove=lambda: None)

    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None, *_: Any, **__: Any) -> _Output:
        trace = self._current_trace()
        if input_ids.shape[1] > MOST_TOKENS:
            raise ValueError(
                f"its caption has {input_ids.shape[1]:,} tokens, and the limit is {MOST_TOKENS:,}"
            )
        if trace.labelled:
            origins = len(trace.calls) * _OUTPUTS + torch.arange(1.0, len(_NAMED) + self.layers + 2)
            values = origins[:, None] * MOST_TOKENS + torch.arange(input_ids.shape[1])
        else:
            values = torch.tensor([self.layers + 1.0, 1, 1, *range(1, self.layers + 2)])[:, None]
        mask = None if attention_mask is None else attention_mask[0]
        trace.calls.append(EncoderCall(self._part, input_ids[0], mask))
        width = 2 if trace.narrow else self._text.hidden_size
        last, pooled, projected, *states = values[:, None, :, None].expand(-1, *input_ids.shape, width)
        if (kept := trace.layers.get(self._part, self.layers)) < self.layers:
            return _Output(hidden_states=(*states[: kept + 1], *[None] * (self.layers - kept)))
        pooled_width = self._text.projection_dim if self._projects else width
        pooled, projected = (each[:, 0, :1].repeat(1, pooled_width) for each in (pooled, projected))
        return _Output(projected if self._projects else last, last, tuple(states), pooled, projected)
