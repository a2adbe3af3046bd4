"""A faster forward pass for the causal encoder of the Wan 2.1, Wan 2.2 and Qwen-Image autoencoders.

    vae.encoder = accelerate_encoder(vae.encoder)

diffusers gives the encoder a clip's first frame, then four frames at a time, with a cache of the frames that
each convolution saw last. This pass keeps that cache as the stock one does, so either can continue a clip.
Inside, activations are shaped (clips, frames, height, width, channels).
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .kernels import FastEncoder, layer_kind, log_path, pointwise, why_no_triton, why_not_covered
from .kernels.self_check import Items, SelfCheck

_NAME = "Causal encoder"
_HISTORY = 2  # earlier frames that a convolution sees
_kind = partial(layer_kind, {"autoencoder_kl_wan": "Wan", "autoencoder_kl_qwenimage": "QwenImage"})
_PLAIN_PARTS = (nn.Conv2d, nn.Identity, nn.ModuleList, nn.Sequential, nn.SiLU, nn.ZeroPad2d)
_BLOCKS = ("Encoder3d", "MidBlock", "ResidualBlock", "ResidualDownBlock", "AttentionBlock", "AvgDown3D")
# Kernel, stride, and the padding that the layer adds itself: left, right, top, bottom, before, after.
_CONVOLUTIONS = [
    ((3, 3, 3), (1, 1, 1), (1, 1, 1, 1, _HISTORY, 0)),
    ((1, 1, 1), (1, 1, 1), (0,) * 6),
    ((3, 1, 1), (2, 1, 1), (0,) * 6),
]


def accelerate_encoder(encoder: nn.Module) -> nn.Module:
    """Return a faster encoder that shares this one's weights, or this one if nothing is faster.

    Call it once the model is on its device and in its type. Calls that need gradients take the stock path.
    """
    if isinstance(encoder, FastEncoder):
        return encoder
    reason = why_not_covered(encoder, _is_covered)
    no_triton = reason or why_no_triton(next(encoder.parameters()).device)
    how = f"for still images only, since {no_triton}" if no_triton else "channels-last, with Triton kernels"
    log_path(_NAME, reason, how)
    return encoder if reason else _FastEncoder(encoder, triton=not no_triton)


class _Encoded(NamedTuple):
    features: Tensor
    cache: list[Tensor | None] | None
    position: int  # in the cache

    def tensors(self) -> list[Tensor]:
        """The cache is compared too: the next call's stock pass reads it, and so repeats any fault in it."""
        return [_channels_last(each) for each in (self.features, *(self.cache or ())) if each is not None]


class _FastEncoder(FastEncoder):
    def __init__(self, encoder: nn.Module, *, triton: bool) -> None:
        super().__init__(encoder)
        self._triton = triton
        self._check = SelfCheck(_NAME, triton=triton, takes_pieces=True)

    def forward(
        self, x: Tensor, feat_cache: list[Tensor | None] | None = None, feat_idx: list[int] | None = None
    ) -> Tensor:
        feat_idx = feat_idx or [0]
        past = None if feat_cache is None else feat_cache[feat_idx[0]]
        is_first_frame = x.dim() == 5 and x.shape[2] == 1 and past is None
        if self.needs_stock(x) or not (is_first_frame or self._triton):
            return self.stock_forward(self, x, feat_cache, feat_idx)

        def stock(clips: Items) -> _Encoded:
            cache = feat_cache and [frames if frames is None else frames[clips] for frames in feat_cache]
            position = feat_idx.copy()
            return _Encoded(
                self.stock_forward(self, x[clips].contiguous(), cache, position), cache, position[0]
            )

        encoded = self._check.run(
            fast=lambda: _Pass(feat_cache, feat_idx[0], triton=self._triton).encode(self, x),
            stock=stock,
            items=len(x),
            mode=(self.number_types(x), is_first_frame, 0 if past is None else past.shape[2]),
            device=x.device,
            compared=_Encoded.tensors,
        )
        if feat_cache and encoded.cache:
            feat_cache[:], feat_idx[0] = encoded.cache, encoded.position
        return encoded.features


def _is_covered(name: str, m: Any) -> bool:
    """Whether `_Pass` computes what this module does. Types are exact: a subclass may do anything."""
    kind = _kind(m)
    if not name:
        return kind == "Encoder3d"
    if kind == "CausalConv3d":
        return m.bias is not None and (m.kernel_size, m.stride, getattr(m, "_padding", ())) in _CONVOLUTIONS
    if kind == "RMS_norm":
        return m.channel_first and not isinstance(m.bias, Tensor)
    if kind == "Resample":
        return m.mode in ("downsample2d", "downsample3d")
    if type(m) is nn.Dropout:
        return m.p == 0
    return kind in _BLOCKS or type(m) in _PLAIN_PARTS


class _Sum(NamedTuple):
    """An activation, `values + bias + residual`. The next kernel that reads it does the additions."""

    values: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None


class _Pass:
    """One call of the encoder. It fills a copy of the cache, so that the stock pass can redo the call."""

    def __init__(self, cache: list[Tensor | None] | None, position: int, *, triton: bool) -> None:
        self.cache = cache and cache.copy()
        self.position = position
        self.add_and_activate = kernels.layers.add_and_activate if triton else _add_and_activate
        self.attend = kernels.layers.attend if triton else _attend

    def encode(self, encoder: Any, frames: Tensor) -> _Encoded:
        x = _Sum(
            self.convolve(_Sum(_channels_last(frames)), None, encoder.conv_in).add_(encoder.conv_in.bias)
        )
        first, *others = encoder.mid_block.resnets
        middle = [layer for pair in zip(encoder.mid_block.attentions, others, strict=True) for layer in pair]
        for layer in (*encoder.down_blocks, first, *middle):
            x = self.layer(x, layer)
        out = self.convolve(x, encoder.norm_out, encoder.conv_out).add_(encoder.conv_out.bias)
        return _Encoded(_channels_first(out).contiguous(), self.cache, self.position)

    def layer(self, x: _Sum, layer: Any) -> _Sum:
        kind = _kind(layer)
        if kind == "ResidualBlock":
            return self.residual_block(x, layer)
        methods = {
            "AttentionBlock": self.attention,
            "Resample": self.downsample,
            "ResidualDownBlock": self.level,
        }
        return _Sum(methods[str(kind)](self.total(x), layer))

    def residual_block(self, x: _Sum, block: Any) -> _Sum:
        hidden = self.convolve(x, block.norm1, block.conv1)  # This leaves the whole sum in `x.values`.
        shortcut = block.conv_shortcut
        residual = x.values if type(shortcut) is nn.Identity else pointwise(x.values, shortcut)
        hidden = self.convolve(_Sum(hidden, block.conv1.bias), block.norm2, block.conv2)
        return _Sum(hidden, block.conv2.bias, residual)

    def level(self, x: Tensor, block: Any) -> Tensor:
        """Wan 2.2's block for one resolution, with a shortcut around it that averages."""
        hidden = _Sum(x)
        for layer in filter(None, (*block.resnets, block.downsampler)):
            hidden = self.layer(hidden, layer)
        return self.total(hidden).add_(_channels_last(block.avg_shortcut(_channels_first(x))))

    def attention(self, x: Tensor, layer: Any) -> Tensor:
        """Attention within each frame."""
        tokens = _rms_norm(x, layer.norm.gamma).to(x.dtype).flatten(0, 1).flatten(1, 2)
        query, key, value = pointwise(tokens, layer.to_qkv).chunk(3, -1)
        mixed = self.attend(query, key, value, x.shape[-1] ** -0.5)
        return x + pointwise(mixed, layer.proj).view_as(x)

    def downsample(self, x: Tensor, layer: Any) -> Tensor:
        smaller = layer.resample(x.flatten(0, 1).permute(0, 3, 1, 2))
        x = smaller.permute(0, 2, 3, 1).contiguous().unflatten(0, x.shape[:2])
        if layer.mode == "downsample3d":
            past = self.read_cache()
            self.write_cache(x[:, -1:].clone())
            if past is not None:  # A clip's first frame is not downsampled in time.
                x = _channels_last(layer.time_conv(_channels_first(torch.cat([past[:, -1:], x], 1))))
        return x.contiguous()

    def convolve(self, x: _Sum, norm: Any, conv: nn.Conv3d) -> Tensor:
        """Apply the norm and SiLU, if there is a norm, and then a causal convolution without its bias."""
        past = self.read_cache()
        clips, frames, *frame = x.values.shape
        history = 0 if past is None and frames == 1 else _HISTORY
        window = x.values.new_empty((clips, history + frames, *frame))
        if norm is None:
            window[:, history:] = x.values
        else:
            self.add_and_activate(*x, norm.gamma, window[:, history:])
        if not history:  # Two of the kernel's three time slices would only multiply zeros.
            self.write_cache(window)
            weight = conv.weight[:, :, -1].contiguous(memory_format=torch.channels_last)
            out = F.conv2d(window[:, 0].permute(0, 3, 1, 2), weight, None, 1, 1)
            return out.permute(0, 2, 3, 1).contiguous().unsqueeze(1)
        before_clip = history if past is None else history - past.shape[1]
        window[:, :before_clip] = 0
        if past is not None:
            window[:, before_clip:history] = past
        self.write_cache(window[:, -history:].clone())
        weight = conv.weight.contiguous(memory_format=torch.channels_last_3d)
        return _channels_last(F.conv3d(_channels_first(window), weight, None, 1, (0, 1, 1))).contiguous()

    def total(self, x: _Sum) -> Tensor:
        if x.residual is not None:
            self.add_and_activate(*x, None, None)
        return x.values

    def read_cache(self) -> Tensor | None:
        """The frames that the next layer was last given."""
        frames = self.cache[self.position] if self.cache else None
        return None if frames is None else _channels_last(frames)

    def write_cache(self, frames: Tensor) -> None:
        if self.cache:
            self.cache[self.position] = _channels_first(frames)
            self.position += 1


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 4, 1)


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 4, 1, 2, 3)


def _rms_norm(x: Tensor, gamma: Tensor) -> Tensor:
    return F.normalize(x.float(), dim=-1).mul_(gamma.flatten().float() * x.shape[-1] ** 0.5)


def _add_and_activate(
    values: Tensor, bias: Tensor | None, residual: Tensor | None, gamma: Tensor | None, out: Tensor | None
) -> None:
    """`kernels.layers.add_and_activate`, without Triton."""
    for term in (bias, residual):
        if term is not None:
            values += term
    if gamma is not None and out is not None:
        out.copy_(F.silu(_rms_norm(values, gamma), inplace=True))


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """`kernels.layers.attend`, without Triton."""
    return F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None], scale=scale)[:, 0]
