"""A forward pass for the encoders of HunyuanVideo and HunyuanVideo 1.5 that needs far less memory.

    vae.encoder = accelerate_encoder(vae.encoder)

Both are causal. So a convolution takes four frames at a time and keeps the last two, and a frame attends to
the earlier ones without a mask. The norms of version 1.5 see one pixel, so its whole encoder takes four
frames at a time. Those of HunyuanVideo see all frames. Activations are (clips, channels, frames, h, w).
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels import FastEncoder, layer_kind, log_path, pointwise, why_not_covered
from .kernels.self_check import SelfCheck

_NAME = "Hunyuan encoder"
_STEP = 4  # A convolution takes this many frames at a time.
_CORNER_FRAMES, _CORNER_SIDE = 1 + 2 * _STEP, 256
_MOST_COMPARED = 2**21  # A clip of this many pixels is compared whole. Its stock pass needs up to 5 GiB.
_kind = partial(
    layer_kind,
    {"autoencoder_kl_hunyuan_video": "HunyuanVideo", "autoencoder_kl_hunyuanvideo15": "HunyuanVideo15"},
)
_PLAIN_PARTS = (nn.Conv3d, nn.GroupNorm, nn.Linear, nn.ModuleList, nn.SiLU)


def accelerate_encoder(encoder: nn.Module) -> nn.Module:
    """Return a leaner encoder that shares this one's weights, or this one if it is not covered.

    Call it once the model is on its device and in its type. Calls that need gradients take the stock path.
    """
    if isinstance(encoder, FastEncoder):
        return encoder
    reason = why_not_covered(encoder, _is_covered)
    log_path(_NAME, reason, "four frames at a time")
    return encoder if reason else _FastEncoder(encoder)


class _FastEncoder(FastEncoder):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__(encoder)
        self._check = SelfCheck(_NAME, takes_pieces=True)

    def forward(self, x: Tensor) -> Tensor:
        if self.needs_stock(x) or x.dim() != 5 or x.shape[2] % _STEP != 1:
            return self.stock_forward(self, x)
        # The stock pass may not fit a large clip. Then both paths get a corner of its first frames.
        is_small = x.shape[2:].numel() <= _MOST_COMPARED
        part = x if is_small else x[:, :, :_CORNER_FRAMES, :_CORNER_SIDE, :_CORNER_SIDE]

        def stock(clips: list[int]) -> list[Tensor]:
            return [torch.cat([self.stock_forward(self, part[clip, None]) for clip in clips]).movedim(1, -1)]

        def compare(result: Tensor, clips: list[int]) -> bool:
            ours = result[clips] if is_small else _encode(self, part[clips])
            return self._check.compare([ours.movedim(1, -1)], stock, clips)

        return self._check.run_comparing(
            fast=lambda: _encode(self, x),
            compare=compare,
            fallback=lambda: self.stock_forward(self, x),
            items=len(x),
            mode=(self.number_types(x), min(x.shape[2], _CORNER_FRAMES), is_small),
            device=x.device,
            compared=lambda latents: [latents],
            fallback_fits=is_small,
        )


def _is_covered(name: str, m: Any) -> bool:
    """Whether `_Pass` computes what this module does. Types are exact: a subclass may do anything."""
    kind = _kind(m)
    if not name:
        return kind == "Encoder3D"
    if kind == "CausalConv3d":
        simple = m.pad_mode == "replicate" and m.conv.padding == (0, 0, 0) and m.conv.dilation == (1, 1, 1)
        return simple and m.conv.kernel_size in ((3, 3, 3), (1, 1, 1))
    if type(m).__name__ == "Attention":
        return m.heads == 1 and type(m.processor).__name__ == "AttnProcessor2_0"
    if type(m) is nn.Dropout:
        return m.p == 0
    return bool(kind) or type(m) in _PLAIN_PARTS


def _encode(encoder: Any, clips: Tensor) -> Tensor:
    streams = hasattr(encoder, "group_size")  # Only version 1.5 has this.
    state = _Pass(streams, is_still=clips.shape[2] == 1)
    if not streams:
        return state.convolve(state.blocks(encoder, clips), encoder.conv_norm_out, encoder.conv_out)
    latents = []
    for frames in _steps(clips):
        x = state.blocks(encoder, frames)
        shortcut = x.unflatten(1, (-1, encoder.group_size)).mean(2)
        latents.append(state.convolve(x, encoder.norm_out, encoder.conv_out) + shortcut)
    return torch.cat(latents, 2).contiguous()


class _Pass:
    """One call of the encoder. If it `streams`, each layer gets a clip in steps, and otherwise whole."""

    def __init__(self, streams: bool, *, is_still: bool) -> None:
        self.streams, self.is_still = streams, is_still
        self.past: dict[nn.Module, Tensor] = {}  # what each layer keeps of the frames so far

    def blocks(self, encoder: Any, x: Tensor) -> Tensor:
        is_first = not self.past
        x = self.convolve(x, None, encoder.conv_in)
        for block in encoder.down_blocks:
            for resnet in block.resnets:
                x = self.resnet(x, resnet)
            for layer in block.downsamplers or ():
                x = self.fold(x, layer, is_first) if self.streams else self.convolve(x, None, layer.conv)
        x = self.resnet(x, encoder.mid_block.resnets[0])
        for layer, resnet in zip(encoder.mid_block.attentions, encoder.mid_block.resnets[1:], strict=True):
            x = self.resnet(x if layer is None else x + self.attention(x, layer), resnet)
        return x

    def resnet(self, x: Tensor, block: Any) -> Tensor:
        hidden = self.convolve(self.convolve(x, block.norm1, block.conv1), block.norm2, block.conv2)
        return hidden.add_(x if block.conv_shortcut is None else block.conv_shortcut(x))

    def fold(self, x: Tensor, layer: Any, is_first: bool) -> Tensor:
        """Version 1.5 downsamples by moving pixels into channels. A clip's first frame counts twice."""
        frames = 2 if layer.add_temporal_downsample else 1
        convolved, x = (
            layer._dcae_downsample_rearrange(each, 1 if is_first else frames)
            for each in (self.convolve(x, None, layer.conv), x)
        )
        convolved = convolved.repeat(1, frames, 1, 1, 1) if is_first else convolved
        return convolved + x.unflatten(1, (convolved.shape[1], -1)).mean(2)

    def attention(self, x: Tensor, layer: Any) -> Tensor:
        norm, out = (layer.norm, layer.proj_out) if _kind(layer) else (layer.group_norm, layer.to_out[0])
        mixed = []
        for frame in norm(x).flatten(3).permute(2, 0, 3, 1):  # (clips, pixels, channels)
            query, *own = (pointwise(frame, each)[:, None] for each in (layer.to_q, layer.to_k, layer.to_v))
            seen = [self.past[layer]] if layer in self.past else []
            key, value = self.past[layer] = torch.cat([*seen, torch.stack(own)], 3)
            mixed.append(pointwise(F.scaled_dot_product_attention(query, key, value), out))
        return torch.cat(mixed, 1).permute(0, 3, 1, 2).unflatten(3, x.shape[3:])

    def convolve(self, x: Tensor, norm: nn.Module | None, layer: Any) -> Tensor:
        """Apply the norm and SiLU, if there is a norm, and then a causal convolution."""
        if norm is not None:
            x = F.silu(norm(x), inplace=True)
        conv, stride = layer.conv, layer.conv.stride[0]
        if self.streams or self.is_still:
            return self.convolve_step(x, conv)
        first, *later = _steps(x)
        start = self.convolve_step(first, conv)
        out = start.new_empty((*start.shape[:2], 1 + (x.shape[2] - 1) // stride, *start.shape[3:]))
        out[:, :, :1] = start
        for frames, target in zip(later, out[:, :, 1:].split(_STEP // stride, 2), strict=True):
            target.copy_(self.convolve_step(frames, conv))
        del self.past[conv]
        return out

    def convolve_step(self, frames: Tensor, conv: nn.Conv3d) -> Tensor:
        if conv not in self.past:  # The first frame is repeated, so it meets all three slices of the kernel.
            if not self.is_still:
                self.past[conv] = frames.expand(-1, -1, 2, -1, -1)
            padded = F.pad(frames[:, :, 0], (1, 1, 1, 1), mode="replicate")
            return F.conv2d(padded, conv.weight.sum(2), conv.bias, conv.stride[1:])[:, :, None]
        window = torch.cat([self.past[conv][:, :, conv.stride[0] - 1 :], frames], 2)
        self.past[conv] = window[:, :, -2:].clone()
        window = F.pad(window, (1, 1, 1, 1, 0, 0), mode="replicate")
        # cuDNN would make this copy anyway, and torch 2.9 uses cuDNN for no other layout.
        window = window.contiguous(memory_format=torch.channels_last_3d)
        return conv(window)


def _steps(x: Tensor) -> list[Tensor]:
    """Split a clip into its first frame, and then four frames at a time."""
    return [x[:, :, :1], *(x[:, :, start : start + _STEP] for start in range(1, x.shape[2], _STEP))]
