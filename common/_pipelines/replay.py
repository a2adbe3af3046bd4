"""The fast path of a pipeline: compute a batch's stored tensors from its captions' traces.

It is for pipelines whose `encode_prompt` only picks rows of its encoders' outputs and joins them. Only the
encoders run here. `encode_prompt` would leave a GPU idle, as it tokenises and waits for the device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _libraries
from ..devices import Compute
from ..fast_t5 import FastT5
from ..items import Tensors
from .text_side import is_language_model
from .tracing import Trace, origin_of, output_of, row_of

LENGTH_STEP = 16  # lengths are rounded up to this, so that more captions can share a batch


class _Piece(NamedTuple):
    """A block of a stored tensor that comes from one output of an encoder."""

    call: int
    output: str | int  # its name, or a hidden state's number
    rows: slice
    columns: slice

    def read(self, outputs: list[Any]) -> Tensor:
        output = outputs[self.call]
        return output.hidden_states[self.output] if isinstance(self.output, int) else output[self.output]


class Replay:
    """Repeats what `encode_prompt` did in a labelled, full-width `trace`. `stored` holds its results."""

    def __init__(self, trace: Trace, stored: Tensors, is_trimmed: Callable[[str], bool]) -> None:
        self._parts, self._is_trimmed = [call.part for call in trace.calls], is_trimmed
        features = {name: tensor for name, tensor in stored.items() if "mask" not in name}
        self._widths = {name: tensor.shape[-1] for name, tensor in features.items()}
        self._pieces = {name: _pieces(tensor, is_trimmed(name)) for name, tensor in features.items()}
        self._names = list(stored)

    def arrays(self, trace: Trace, stored: Tensors) -> dict[str, np.ndarray]:
        """A caption's tokens, and the rows that each stored tensor takes. Masks are copied as they are."""
        tensors = {}
        for number, call in enumerate(trace.calls):
            tensors[f"ids {number}"] = call.ids
            if call.mask is not None:
                tensors[f"mask {number}"] = call.mask
        for name, tensor in stored.items():
            if tensor.ndim == 2 or name not in self._pieces:
                tensors[name] = row_of(tensor[:, 0]) if name in self._pieces else tensor
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        trimmed = list(filter(self._is_trimmed, stored))
        if trimmed and "mask 0" in arrays:  # no real row depends on the masked tokens after the last
            last = max(arrays["mask 0"].nonzero()[0].max(initial=0), arrays["prompt_embeds"].max())
            width = (last // LENGTH_STEP + 1) * LENGTH_STEP
            for name in ("ids 0", "mask 0", *trimmed):
                arrays[name] = np.pad(arrays[name][:width], (0, max(0, width - len(arrays[name]))))
        return arrays | {f"{name} rows": np.array(len(stored[name])) for name in stored if name in arrays}

    def run(self, encoders: dict[str, Any], compute: Compute, batch: Tensors) -> Tensors:
        """From stacked `arrays` to the stored tensors, padded, with each one's true number of rows."""
        outputs = [
            _encode(encoders[part], compute, batch[f"ids {number}"], batch.get(f"mask {number}"))
            for number, part in enumerate(self._parts)
        ]
        features = {
            name: compute.upload(tensor).to(compute.run_dtype) if tensor.is_floating_point() else tensor
            for name, tensor in batch.items()
            if name.removesuffix(" rows") in self._names
        }
        return features | {name: self._assemble(name, outputs, compute, batch) for name in self._pieces}

    def _assemble(self, name: str, outputs: list[Any], compute: Compute, batch: Tensors) -> Tensor:
        pieces = self._pieces[name]
        values = [piece.read(outputs) for piece in pieces]
        if name not in batch:  # pooled, so it has no rows to pick
            return torch.cat(values, dim=-1).to(compute.run_dtype)
        taken = compute.upload(batch[name])[:, : int(batch[f"{name} rows"].max()), None]
        out = taken.new_zeros((*taken.shape[:2], self._widths[name]), dtype=compute.run_dtype)
        for piece, value in zip(pieces, values, strict=True):
            out[:, piece.rows, piece.columns] = value.gather(
                1, taken[:, piece.rows].expand(-1, -1, value.shape[2])
            )
        return out


def _pieces(tensor: Tensor, is_trimmed: bool) -> list[_Piece]:
    """The blocks of a labelled tensor, from left to right. Zeros belong to no block."""

    def span(flags: Tensor) -> slice:
        return slice(int(flags.nonzero().min()), int(flags.nonzero().max()) + 1)

    origins, pieces = origin_of(torch.atleast_2d(tensor)), []
    for origin in dict.fromkeys(origins[origins > 0].unique_consecutive().tolist()):
        block = origins == origin
        rows = slice(None) if is_trimmed else span(block.any(1))
        pieces.append(_Piece(*output_of(origin), rows, span(block.any(0))))
    return pieces


def _encode(encoder: Any, compute: Compute, ids: Tensor, mask: Tensor | None) -> Any:
    if isinstance(encoder, _FastT5Module):  # It wants its tokens on the CPU.
        return encoder(ids, mask)
    if mask is not None:
        mask = compute.upload(mask)
        mask = causal_mask(encoder, mask) if is_language_model(encoder.config) else mask
    return encoder(input_ids=compute.upload(ids), attention_mask=mask, output_hidden_states=True)


def causal_mask(model: Any, padding_mask: Tensor) -> Tensor:
    """Build a language model's attention mask. transformers would wait for the device to do that."""
    config, tokens = model.config.get_text_config(), padding_mask.shape[1]
    window = getattr(config, "sliding_window", None) or tokens
    if tokens > window or _libraries.is_older("transformers", "5"):
        return padding_mask
    positions = torch.arange(tokens, device=padding_mask.device)
    allowed = (positions <= positions[:, None]) & padding_mask.bool()[:, None, None]
    if config._attn_implementation == "sdpa":
        return allowed
    return torch.zeros_like(allowed, dtype=model.dtype).masked_fill_(~allowed, torch.finfo(model.dtype).min)


def with_fast_t5(encoders: dict[str, Any]) -> dict[str, Any]:
    return {
        part: _FastT5Module(model) if type(model).__name__.endswith("T5EncoderModel") else model
        for part, model in encoders.items()
    }


class _FastT5Module(torch.nn.Module):
    """Wraps FastT5, so that a pipeline can call it as it calls the model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._fast = model, FastT5(model)
        self.config, self.device, self.dtype = model.config, model.device, model.dtype

    def forward(self, input_ids: Tensor, attention_mask: Any = None, **options: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        if any(options.values()):
            return self.model(input_ids, attention_mask, **options)
        mask = torch.ones(input_ids.shape, dtype=torch.bool) if attention_mask is None else attention_mask
        return BaseModelOutput(last_hidden_state=self._fast(input_ids, mask))
