"""A faster forward pass for diffusers' convolutional `Encoder`, as in the SD, FLUX and VQ autoencoders.

    vae.encoder = accelerate_encoder(vae.encoder)

Activations stay channels-last. In `_encode`, cuDNN convolves and Triton kernels compute the layers between
the convolutions. In `_encode_fused`, for fp16 on sm_90, Triton convolutions compute most of them too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from diffusers.models.autoencoders.vae import Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_blocks import AttnDownEncoderBlock2D, DownEncoderBlock2D, UNetMidBlock2D
from torch import Tensor, nn

from . import kernels, libraries
from .kernels import FastEncoder, log_path, pointwise, why_no_triton, why_not_covered
from .kernels.self_check import Items, SelfCheck

if TYPE_CHECKING:
    from .kernels.layers import Measured

_NAME = "Image encoder"
_TILE_SPAN = 512  # the most pixels of an image that a tile spans
_CONVOLUTIONS = [((1, 1), (1, 1), (0, 0)), ((3, 3), (1, 1), (1, 1)), ((3, 3), (2, 2), (0, 0))]
_CONTAINERS = (Encoder, DownEncoderBlock2D, AttnDownEncoderBlock2D, UNetMidBlock2D, nn.ModuleList)


def accelerate_encoder(encoder: nn.Module, *, fused: bool = True) -> nn.Module:
    """Return a faster encoder that shares this one's weights, or this one if nothing is faster.

    Call it once the model is on its device and in its type. Calls that need gradients take the stock path.
    Without `fused`, cuDNN computes all the convolutions.
    """
    if isinstance(encoder, FastEncoder):
        return encoder
    # A CPU gets no channels-last path, as PyTorch's GroupNorm loses precision in that layout there.
    reason = why_not_covered(encoder, _is_covered) or why_no_triton(next(encoder.parameters()).device)
    fuses = fused and not reason and _can_fuse(encoder)
    log_path(_NAME, reason, "fused convolutions" if fuses else "channels-last, with Triton kernels")
    return encoder if reason else _FastEncoder(encoder, fused=fused)


class _FastEncoder(FastEncoder, Encoder):
    def __init__(self, encoder: Encoder, *, fused: bool) -> None:
        super().__init__(encoder)
        self._may_fuse = fused
        self._check = SelfCheck(_NAME, triton=True)
        self._fused_check = SelfCheck(
            _NAME, triton=True, path="the fused path", instead="cuDNN's convolutions", flag="--no-fused"
        )
        self._downscale = 2 ** sum(isinstance(layer, Downsample2D) for layer in _layers(encoder))

    def forward(self, sample: Tensor) -> Tensor:
        if sample.dim() != 4 or self.needs_stock(sample):
            return self.stock_forward(self, sample)
        types, sides = self.number_types(sample), sample.shape[2:]
        # The power of two in each side decides which layers get an odd side or a partial tile.
        mode = (types, *(math.gcd(side, _TILE_SPAN) for side in sides))

        def stock(items: Items) -> Tensor:
            return self.stock_forward(self, sample[items].contiguous())

        def run(check: SelfCheck, encode: Callable[[Encoder, Tensor], Tensor], **more: Any) -> Tensor:
            fast = partial(encode, self, sample)
            return check.run(fast, stock, len(sample), mode, sample.device, compared=_channels_last, **more)

        unfused = partial(run, self._check, _encode)
        has_fusable_shape = sample.shape[1] == 3 and not any(side % self._downscale for side in sides)
        if self._may_fuse and has_fusable_shape and set(types) == {torch.float16} and _can_fuse(self):
            return run(self._fused_check, _encode_fused, fallback=unfused)
        return unfused()


def _channels_last(latents: Tensor) -> list[Tensor]:
    return [latents.movedim(1, -1)]


def _can_fuse(encoder: Any) -> bool:
    """Whether the fused convolutions suit a covered encoder's widths, type and device."""
    weight = encoder.conv_in.weight
    widths = {layer.out_channels for layer in _layers(encoder) if isinstance(layer, ResnetBlock2D)}
    return (
        weight.dtype == torch.float16
        and encoder.conv_in.in_channels == 3
        and widths | {encoder.conv_in.out_channels}
        <= {128, 256, 512}  # The kernels' tiles need these widths.
        and not libraries.is_older("triton", "3.6")  # Before it, the kernels' matrix products do not overlap.
        and _runs_fused(weight.device)
    )


def _runs_fused(device: torch.device) -> bool:
    """True on sm_90, which the tiles are made for, and on a CPU, where Triton's interpreter runs them."""
    is_nvidia = torch.version.hip is None  # AMD has a capability of 9.0 too.
    return device.type != "cuda" or (is_nvidia and torch.cuda.get_device_capability(device) == (9, 0))


def _is_covered(name: str, m: Any) -> bool:
    """Whether `_encode` computes what this module does. Types are exact: a subclass may do anything."""
    kind = type(m)
    if not name:
        return kind is Encoder
    if kind is nn.Conv2d:
        simple = m.dilation == (1, 1) and m.groups == 1 and m.padding_mode == "zeros" and m.bias is not None
        return simple and (m.kernel_size, m.stride, m.padding) in _CONVOLUTIONS
    if kind is nn.Linear:
        return m.bias is not None
    if kind is nn.GroupNorm:  # A group's statistics must fit one program.
        return m.weight is not None and m.bias is not None and m.num_channels <= 64 * m.num_groups
    if kind is nn.Dropout:
        return m.p == 0
    if kind is Downsample2D:
        return m.use_conv and m.padding == 0 and m.norm is None and m.conv.stride == (2, 2)
    if kind is ResnetBlock2D:
        return m.output_scale_factor == 1 and m.time_emb_proj is None and not (m.up or m.down)
    if kind is Attention:
        ordinary = type(m.processor) in (AttnProcessor, AttnProcessor2_0) and m.scale_qk and m.heads == 1
        parts = {child for child, _ in m.named_children()} == {"group_norm", "to_q", "to_k", "to_v", "to_out"}
        return ordinary and parts and m.residual_connection and m.rescale_output_factor == 1
    return kind is nn.SiLU or kind in _CONTAINERS


def _encode(encoder: Encoder, images: Tensor) -> Tensor:
    """Compute `Encoder.forward` on (images, height, width, channels). `_downsample` says why it rotates."""
    rotated = images.flip(2, 3).permute(0, 2, 3, 1).contiguous()
    x = kernels.layers.measure(_convolve(rotated, encoder.conv_in), encoder.conv_in.bias)
    for layer in _layers(encoder):
        if isinstance(layer, ResnetBlock2D):
            x = _resnet(x, layer)
        elif isinstance(layer, Attention):
            x = _attention(x, layer)
        else:
            x = _downsample(x, layer)
    out = _convolve(kernels.layers.normalise(x, encoder.conv_norm_out, in_place=True), encoder.conv_out)
    return out.add_(encoder.conv_out.bias).flip(1, 2).permute(0, 3, 1, 2).contiguous()


def _encode_fused(encoder: Encoder, images: Tensor) -> Tensor:
    """Compute `Encoder.forward` for sides that stay even wherever they are halved. Nothing is rotated."""
    x = kernels.fused_conv.stem(images, encoder.conv_in)
    for layer in _layers(encoder):
        if isinstance(layer, ResnetBlock2D):
            x = _fused_resnet(x, layer)
        elif isinstance(layer, Attention):
            x = _attention(x, layer)
        else:
            x = kernels.fused_conv.convolve(x.values, layer.conv)
    activated = kernels.layers.normalise(x, encoder.conv_norm_out, in_place=True)
    return encoder.conv_out(activated.permute(0, 3, 1, 2)).contiguous()


def _layers(encoder: Encoder) -> list[Any]:
    """The residual, attention and downsampling layers, in the order that they run."""
    layers = []
    for block in (*encoder.down_blocks, encoder.mid_block):
        attentions = getattr(block, "attentions", ())
        for index, resnet in enumerate(block.resnets):
            layers.append(resnet)
            if index < len(attentions) and attentions[index] is not None:
                layers.append(attentions[index])
        layers.extend(getattr(block, "downsamplers", None) or ())
    return layers


def _convolve(x: Tensor, conv: nn.Conv2d, padding: tuple[int, int] | None = None) -> Tensor:
    """Convolve a rotated activation, leaving out the bias."""
    # Rotating the weights at each call is cheap, and leaves no copy that could go stale.
    weight = conv.weight.flip(2, 3).contiguous(memory_format=torch.channels_last)
    out = F.conv2d(x.permute(0, 3, 1, 2), weight, None, conv.stride, padding or conv.padding)
    return out.permute(0, 2, 3, 1).contiguous()  # This copies nothing if cuDNN kept the layout.


def _downsample(x: Measured, layer: Downsample2D) -> Measured:
    """The stock layer copies the tensor to pad its right and bottom, then convolves with stride 2.

    With the image and the weights rotated by 180 degrees, that padding is on the left and top, which is all
    that `padding=1` reads of an even side. On an odd side the stock layer never reaches its padding.
    """
    height, width = x.values.shape[1:3]
    padding = (1 - height % 2, 1 - width % 2)
    return kernels.layers.measure(_convolve(x.values, layer.conv, padding), layer.conv.bias)


def _resnet(x: Measured, block: ResnetBlock2D) -> Measured:
    hidden = _convolve(kernels.layers.normalise(x, block.norm1), block.conv1)
    hidden = kernels.layers.normalise(
        kernels.layers.measure(hidden, block.conv1.bias, store=False), block.norm2, in_place=True
    )
    hidden = _convolve(hidden, block.conv2)
    if block.conv_shortcut is None:
        return kernels.layers.measure(hidden, block.conv2.bias, x.values)
    bias = block.conv2.bias + block.conv_shortcut.bias
    return kernels.layers.measure(hidden, bias, _convolve(x.values, block.conv_shortcut))


def _fused_resnet(x: Measured, block: ResnetBlock2D) -> Measured:
    hidden = kernels.fused_conv.normalise_and_convolve(x, block.norm1, block.conv1)
    residual = x.values if block.conv_shortcut is None else pointwise(x.values, block.conv_shortcut)
    return kernels.fused_conv.normalise_and_convolve(hidden, block.norm2, block.conv2, residual, keep=False)


def _attention(x: Measured, layer: Attention) -> Measured:
    tokens = kernels.layers.normalise(x, layer.group_norm, silu=False).flatten(1, 2)
    mixed = kernels.layers.attend(layer.to_q(tokens), layer.to_k(tokens), layer.to_v(tokens), layer.scale)
    projection = layer.to_out[0]
    return kernels.layers.measure(
        F.linear(mixed, projection.weight).view_as(x.values), projection.bias, x.values
    )
