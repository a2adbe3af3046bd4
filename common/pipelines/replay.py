"""The fast path of a pipeline: compute a batch's stored tensors from its captions' traces.

It is for pipelines whose `encode_prompt` only picks rows of its encoders' outputs and joins them. Only the
encoders run here. `encode_prompt` would leave a GPU idle, as it tokenises and waits for the device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..devices import Compute
from ..fast_t5 import FastT5
from ..items import Tensors
from .language_model import Output, hidden_states, is_language_model
from .tracing import Trace, origin_of, output_of, row_of

LENGTH_STEP = 16  # Lengths are rounded up to this, so that more captions can share a batch.


class _Piece(NamedTuple):
    """A block of a stored tensor that comes from one output of an encoder."""

    call: int
    output: Output  # its name, or a hidden state's number
    rows: slice
    columns: slice


class Replay:
    """Repeats what `encode_prompt` did in a labelled, full-width `trace`. `stored` holds its results."""

    def __init__(self, trace: Trace, stored: Tensors, is_trimmed: Callable[[str], bool]) -> None:
        self._parts, self._is_trimmed = [call.part for call in trace.calls], is_trimmed
        features = {name: tensor for name, tensor in stored.items() if "mask" not in name}
        self._widths = {name: tensor.shape[-1] for name, tensor in features.items()}
        self._pieces = {name: _pieces(tensor, is_trimmed(name)) for name, tensor in features.items()}
        self._names = list(stored)

    def arrays(self, trace: Trace, stored: Tensors, skipped: int) -> dict[str, np.ndarray]:
        """Collect a caption's tokens, and the rows that each stored tensor takes. Masks are only copied.

        The first `skipped` tokens and rows are left out. Rotary embeddings see only distances between tokens,
        so the other rows keep their values.
        """
        tensors = {}
        for number, call in enumerate(trace.calls):
            tensors[f"ids {number}"] = call.ids
            if call.mask is not None:
                tensors[f"mask {number}"] = call.mask
        for name, tensor in stored.items():
            if tensor.ndim == 2 or name not in self._pieces:
                tensors[name] = row_of(tensor[:, 0]) - skipped if name in self._pieces else tensor
        arrays = {name: tensor.numpy()[skipped:] for name, tensor in tensors.items()}
        counts = {f"{name} rows": np.array(len(arrays[name])) for name in stored if name in arrays}
        if trimmed := list(filter(self._is_trimmed, stored)):
            rows, widths = len(arrays["prompt_embeds"]), dict.fromkeys(trimmed, len(arrays["ids 0"]))
            if "mask 0" in arrays:  # No real row depends on the padding after the last token.
                tokens = 1 + max(arrays["mask 0"].nonzero()[0].max(initial=0), arrays["prompt_embeds"].max())
                spare = -rows % LENGTH_STEP
                widths = dict.fromkeys(trimmed, rows + spare) | dict.fromkeys(
                    ["ids 0", "mask 0"], tokens + spare
                )
            for name, width in widths.items():
                arrays[name] = np.pad(arrays[name][:width], (0, max(0, width - len(arrays[name]))))
        return arrays | counts

    def run(self, encoders: dict[str, Any], compute: Compute, batch: Tensors) -> Tensors:
        """Compute the padded tensors to store, and their true lengths, from a batch of `arrays`."""
        outputs = [
            self._encode(encoders[part], call, compute, batch) for call, part in enumerate(self._parts)
        ]
        features = {
            name: compute.upload(tensor).to(compute.run_dtype) if tensor.is_floating_point() else tensor
            for name, tensor in batch.items()
            if name.removesuffix(" rows") in self._names
        }
        return features | {name: self._assemble(name, outputs, compute, batch) for name in self._pieces}

    def _encode(self, encoder: Any, call: int, compute: Compute, batch: Tensors) -> dict[Output, Tensor]:
        ids, mask = batch[f"ids {call}"], batch.get(f"mask {call}")
        if isinstance(encoder, FastT5Module):  # It wants its tokens on the CPU.
            return dict(encoder(ids, mask))
        if mask is not None and is_language_model(encoder.config):
            wanted = {piece.output for each in self._pieces.values() for piece in each if piece.call == call}
            if call or not self._is_trimmed("prompt_embeds"):
                return hidden_states(encoder, ids, mask, wanted)
            last = (mask * torch.arange(mask.shape[1])).amax(1).maximum(batch["prompt_embeds"].amax(1))
            return hidden_states(encoder, ids, mask, wanted, lengths=last + 1)
        mask = None if mask is None else compute.upload(mask)
        output = encoder(input_ids=compute.upload(ids), attention_mask=mask, output_hidden_states=True)
        return dict(output) | dict(enumerate(output.hidden_states))

    def _assemble(self, name: str, outputs: list[Any], compute: Compute, batch: Tensors) -> Tensor:
        pieces = self._pieces[name]
        values = [outputs[piece.call][piece.output] for piece in pieces]
        if name not in batch:  # It is pooled, so it has no rows to pick.
            return torch.cat(values, dim=-1).to(compute.run_dtype)
        taken = compute.upload(batch[name])[:, : int(batch[f"{name} rows"].max()), None]
        out = taken.new_zeros((*taken.shape[:2], self._widths[name]), dtype=compute.run_dtype)
        for piece, value in zip(pieces, values, strict=True):
            out[:, piece.rows, piece.columns] = value.gather(
                1, taken[:, piece.rows].expand(-1, -1, value.shape[2])
            )
        return out


def _pieces(tensor: Tensor, is_trimmed: bool) -> list[_Piece]:
    """Find the blocks of a labelled tensor, from left to right. Zeros belong to no block."""

    def span(flags: Tensor) -> slice:
        return slice(int(flags.nonzero().min()), int(flags.nonzero().max()) + 1)

    origins, pieces = origin_of(torch.atleast_2d(tensor)), []
    for origin in dict.fromkeys(origins[origins > 0].unique_consecutive().tolist()):
        block = origins == origin
        rows = slice(None) if is_trimmed else span(block.any(1))
        pieces.append(_Piece(*output_of(origin), rows, span(block.any(0))))
    return pieces


class FastT5Module(torch.nn.Module):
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
