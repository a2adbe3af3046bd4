"""A faster forward pass for T5 and UMT5 encoders, over the model's own weights.

    t5 = FastT5(model)
    features = t5(tokens.input_ids, tokens.attention_mask)

The rows to compute are packed into one matrix for the linear layers, and padded only for attention.
"""

import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .devices import attention_for_any_shape, upload_together
from .kernels import log_path, why_not_covered
from .kernels.self_check import SelfCheck

_NAME = "T5"
_MAX_BIAS = 2**27  # The attention bias, (captions, heads, queries, keys), may have this many entries.
_ALIGNMENT = 16  # The memory-efficient attention kernel copies a bias whose rows are not aligned.

_PLAIN_PARTS = (nn.Embedding, nn.Dropout, nn.ModuleList)
_COVERED = re.compile(
    r"(UM)?T5(EncoderModel|Stack|Block|LayerSelfAttention|Attention|LayerFF|LayerNorm|Dense(Gated)?ActDense)"
)


class FastT5:
    """Gives `last_hidden_state` of a `T5EncoderModel` or `UMT5EncoderModel`, without gradients.

    Build it once the model is on its device and in its type. `fast=False` keeps the stock forward pass.
    """

    def __init__(self, model: Any, fast: bool = True) -> None:
        self._model = model
        reason = _why_stock(model) if fast else "the fast path is turned off"
        self._check = None if reason else SelfCheck(_NAME)
        self._bias_range = 0 if reason else _bias_range(model.encoder)
        log_path(_NAME, reason, "packed tokens")

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, attention_mask: Tensor, encode_padding: bool = True) -> Tensor:
        """Encode (B, T) tokens as (B, T, D), on the model's device. Padding rows are the model's, or zeros.

        Pass the tokens on the CPU: their lengths are needed there, and fetching them waits for the device.
        """
        ids, mask = input_ids.cpu(), attention_mask.cpu().bool()
        device = self._model.device
        gpu = device.index if device.type == "cuda" else -1
        with torch.cuda.device(gpu), torch.autocast(device.type, enabled=False):
            if self._check is None or not _is_right_padded(mask):
                return self._stock(ids, mask, encode_padding)
            return self._check.run(
                fast=lambda: self._packed(ids, mask, encode_padding),
                stock=lambda items: self._stock(ids[items], mask[items], encode_padding),
                items=len(ids),
                # The longest captions come first, and have no padding.
                mode=(encode_padding, bool(mask.all())),
                device=device,
            )

    def _stock(self, ids: Tensor, mask: Tensor, encode_padding: bool) -> Tensor:
        ids, mask = upload_together([ids, mask], self._model.device)
        out = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
        return out if encode_padding else out.masked_fill(mask[..., None] == 0, 0)

    def _packed(self, ids: Tensor, mask: Tensor, encode_padding: bool) -> Tensor:
        lengths = mask.sum(1)
        rows = _distinct_rows(ids, lengths, self._bias_range) if encode_padding else lengths
        biases = 1 if _all_equal(lengths) else len(ids)
        bias_entries = biases * self._model.config.num_heads * int(rows.max()) * _key_slots(lengths)
        if bias_entries > _MAX_BIAS and biases > 1:
            halves = zip(ids.chunk(2), mask.chunk(2), strict=True)
            return torch.cat([self._packed(*half, encode_padding) for half in halves])
        packing = _pack(ids, lengths, rows, self._model.device)
        out = F.embedding(packing.output, _encode(self._model.encoder, packing))
        return out if encode_padding else out.masked_fill_(packing.mask[..., None] == 0, 0)


def _why_stock(model: Any) -> str | None:
    """Say why this model must take the stock pass, or return None."""
    if reason := why_not_covered(model, _is_covered):
        return reason
    for name, module in model.named_modules():
        if type(module) is nn.Dropout and module.training and module.p:
            return "the model is in training mode, with dropout"
        if name.endswith(".wo") and module.weight.dtype == torch.float16:
            return "its wo layers are float16, which overflows; load it with from_pretrained(dtype=...)"
    return None


def _is_covered(name: str, module: Any) -> bool:
    """Whether `_encode` computes what this module does."""
    kind = type(module)
    if not name and kind.__name__ not in ("T5EncoderModel", "UMT5EncoderModel"):
        return False
    of_t5 = _COVERED.fullmatch(kind.__name__) and kind.__module__.startswith("transformers.")
    linear = kind is nn.Linear and module.bias is None
    return bool(of_t5 or linear or kind in _PLAIN_PARTS or name.endswith(".act"))


def _is_right_padded(mask: Tensor) -> bool:
    return bool(mask.numel() and mask[:, 0].all() and (mask[:, 1:] <= mask[:, :-1]).all())


@torch.no_grad()
def _bias_range(encoder: Any) -> int:
    """The distance from which a query's position bias for an earlier key no longer changes: 91 in T5."""
    distances = encoder.config.relative_attention_max_distance + 1
    attentions = [block.layer[0].SelfAttention for block in encoder.block]
    biases = [layer.compute_bias(distances, 1) for layer in attentions if layer.has_relative_attention_bias]
    by_distance = torch.cat(biases).flatten(0, 1)[..., 0].cpu()
    changes = (by_distance != by_distance[:, -1:]).any(0).nonzero()
    return int(changes.max()) + 1 if len(changes) else 1


def _distinct_rows(ids: Tensor, lengths: Tensor, bias_range: int) -> Tensor:
    """Count the rows of each caption that can differ.

    No row attends to padding. So padding rows that hold the same token, and lie `bias_range` or more past
    the last real one, see the same keys under the same bias in every layer: they are equal.
    """
    rows = (lengths + bias_range).clamp(max=ids.shape[1])
    repeats = torch.arange(ids.shape[1]) >= rows[:, None]
    same_token = ids == ids.gather(1, rows[:, None] - 1)
    return rows.where((same_token | ~repeats).all(1), ids.shape[1])


def _all_equal(lengths: Tensor) -> bool:
    """Captions of one length share one attention bias, as when FLUX gives no mask."""
    return bool((lengths == lengths[0]).all())


def _key_slots(lengths: Tensor) -> int:
    return -(-int(lengths.max()) // _ALIGNMENT) * _ALIGNMENT


class _Packing(NamedTuple):
    """A batch as one list of rows, with all real tokens first, and the indices to pack and unpack it."""

    real_rows: int
    ids: Tensor  # (rows,)
    slots: Tensor  # (rows,): each row's place among the padded queries
    queries: Tensor  # (B, queries): each slot's row
    keys: Tensor  # (B, keys): each slot's row
    key_mask: Tensor  # (B, keys), or (1, keys) for all
    output: Tensor  # (B, T): each position's row
    mask: Tensor  # (B, T)


def _pack(ids: Tensor, lengths: Tensor, rows: Tensor, device: torch.device) -> _Packing:
    """Work out the indices on the CPU. A slot past its caption's end repeats that caption's last row."""
    lengths, rows = lengths[:, None], rows[:, None]
    query, key, position = (torch.arange(n) for n in (int(rows.max()), _key_slots(lengths), ids.shape[1]))
    real, padding = query < lengths, (query >= lengths) & (query < rows)
    slots = torch.cat([real.flatten().nonzero(), padding.flatten().nonzero()])[:, 0]
    row_of = torch.zeros(real.shape, dtype=torch.long).put_(slots, torch.arange(len(slots)))
    output = row_of.gather(1, position.minimum(rows - 1))
    plan = [
        ids[:, : len(query)].take(slots),
        slots,
        output[:, : len(query)],
        row_of.gather(1, key.minimum(lengths - 1)),
        key < (lengths[:1] if _all_equal(lengths) else lengths),
        output,
        position < lengths,
    ]
    return _Packing(int(lengths.sum()), *upload_together(plan, device))


def _encode(encoder: Any, packing: _Packing) -> Tensor:
    """Run the encoder's layers on the packed rows."""
    # In fp16 the `wo` layers are float32, and so is the residual stream that they write to.
    hidden = encoder.embed_tokens(packing.ids).to(encoder.block[0].layer[-1].DenseReluDense.wo.weight.dtype)
    tanh_gelu = encoder.config.dense_act_fn == "gelu_new"
    with attention_for_any_shape():
        for block in encoder.block:
            first, second = block.layer
            attention, dense = first.SelfAttention, second.DenseReluDense
            if attention.has_relative_attention_bias:  # T5's first layer, and each of UMT5's
                bias = _bias(attention, packing)
            mixed = _attend(_norm(hidden, first.layer_norm), attention, bias, packing)
            _add_linear(hidden, mixed, attention.o)
            _add_linear(hidden, _expand(_norm(hidden, second.layer_norm), dense, tanh_gelu), dense.wo)
    return _norm(hidden, encoder.final_layer_norm)


def _norm(x: Tensor, norm: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon).to(norm.weight.dtype)


def _add_linear(hidden: Tensor, x: Tensor, linear: nn.Linear) -> None:
    x = x.to(linear.weight.dtype)
    if x.dtype == hidden.dtype:
        hidden.addmm_(x, linear.weight.T)
    else:
        hidden.add_(linear(x))


def _bias(attention: Any, packing: _Packing) -> Tensor:
    """The position bias and the padding mask in one contiguous (B or 1, heads, queries, keys) tensor."""
    by_position = attention.compute_bias(packing.queries.shape[1], packing.keys.shape[1]).contiguous()
    return by_position.where(packing.key_mask[:, None, None, :] == 1, -torch.inf).contiguous()


def _attend(x: Tensor, attention: Any, bias: Tensor, packing: _Packing) -> Tensor:
    is_dense = packing.real_rows == packing.queries.numel() == packing.keys.numel()  # There is no padding.

    def padded(rows: Tensor, index: Tensor) -> Tensor:
        slots = rows.unflatten(0, index.shape) if is_dense else F.embedding(index, rows)
        return slots.unflatten(2, (attention.n_heads, -1)).transpose(1, 2)

    real = x[: packing.real_rows]  # Padding is never attended to, so it needs no keys or values.
    query = padded(attention.q(x), packing.queries)
    key, value = padded(attention.k(real), packing.keys), padded(attention.v(real), packing.keys)
    mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=1.0)
    mixed = mixed.transpose(1, 2).reshape(-1, attention.inner_dim)
    return mixed if is_dense else F.embedding(packing.slots, mixed)


def _expand(x: Tensor, dense: Any, tanh_gelu: bool) -> Tensor:
    """The feed-forward layer up to `wo`."""
    gated = hasattr(dense, "wi_0")
    inner = dense.wi_0(x) if gated else dense.wi(x)
    # transformers computes this GELU in several passes over the tensor.
    inner = F.gelu(inner, approximate="tanh") if tanh_gelu else dense.act(inner)
    return inner.mul_(dense.wi_1(x)) if gated else inner
