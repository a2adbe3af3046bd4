"""The arithmetic that one item needs, counted on the meta device.

Both sides are credited with this count. Work that the output does not need, such as the rest of
the UNet or padding that is stored as zeros, earns nothing.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from ._inputs import MAX_TOKENS, timed_lengths
from ._settings import Job

_T5_REACH = 91  # padding rows this far past the last token are all equal


@torch.no_grad()
def per_item(job: Job, model: Path) -> float:
    if job.kind == "text_features":
        return _text(job, model)
    if job.kind == "vq_codes":
        return _vq(job, model)
    if job.kind == "vae_latents":
        return _vae(job, model)
    return _vae(job, model / "vae") + _attention(job, model)


def _count(compute: Callable[[], Any]) -> int:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        compute()
    return counter.get_total_flops()


def _empty(model_class: Any, folder: Path) -> Any:
    with torch.device("meta"):
        if hasattr(model_class, "load_config"):
            model = model_class.from_config(model_class.load_config(folder))
        else:
            model = model_class(model_class.config_class.from_pretrained(folder))
    return model.eval().requires_grad_(False)


def _vae(job: Job, folder: Path) -> int:
    from diffusers import AutoencoderKL

    vae = _empty(AutoencoderKL, folder)
    return _count(lambda: vae.encode(torch.empty(1, 3, job.image_size, job.image_size)))


def _vq(job: Job, checkpoint: Path) -> int:
    from common.llamagen import load_tokenizer
    from common.models import locate_file

    tokenizer = load_tokenizer(locate_file(checkpoint), device="meta", dtype=torch.float32)
    crops = torch.empty(10 if job.ten_crop else 2, 3, job.image_size, job.image_size, device="meta")
    codebook = tokenizer.quantize.embedding.weight
    return _count(lambda: tokenizer.encode(crops).latents.movedim(1, -1) @ codebook.T)


def _text(job: Job, folder: Path) -> float:
    from transformers import CLIPTextModel, T5EncoderModel

    def encode(model: Any, rows: int) -> None:
        model(torch.zeros(1, rows, dtype=torch.long))

    t5, clip = (
        _empty(T5EncoderModel, folder / "text_encoder_2"),
        _empty(CLIPTextModel, folder / "text_encoder"),
    )
    rows = np.minimum(np.array(timed_lengths(job)) + (0 if job.zero_padding else _T5_REACH), MAX_TOKENS)
    points = [8, 64, MAX_TOKENS]  # the count is quadratic in the rows
    curve = np.polyfit(points, [_count(partial(encode, t5, point)) for point in points], 2)
    return float(np.polyval(curve, rows).mean()) + _count(partial(encode, clip, 77))


def _attention(job: Job, folder: Path) -> int:
    from diffusers import UNet2DConditionModel

    from .baselines.sd_attention import chosen_layers

    unet, side = _empty(UNet2DConditionModel, folder / "unet"), job.image_size // 8
    last, earlier = chosen_layers(unet)
    so_far = []
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        last.to_k.register_forward_hook(lambda *_: so_far.append(counter.get_total_flops()))
        unet(torch.empty(1, 4, side, side), 0, torch.empty(1, 77, unet.config.cross_attention_dim))
    tokens = side**2
    last_scores, products = 2 * tokens**2 * last.inner_dim, (last.heads + earlier.heads - 1) * 2 * tokens**3
    return so_far[0] + last_scores + products
