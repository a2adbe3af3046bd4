"""DeCLIP's recipe: fp16, one image a batch, 4 workers, the prompt and the whole UNet for each image,
the maps' product in float32, the cast in numpy, and h5py's LZF into one file.
"""

import hashlib
import os
from functools import reduce
from pathlib import Path
from typing import Any

import h5py
import torch
from diffusers import AutoencoderKL, PNDMScheduler, UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor
from torchvision.datasets import ImageFolder
from transformers import AutoTokenizer, CLIPTextModel

from .images import normalised, resize_longest
from .plan import Plan, run


@torch.no_grad()
def extract(plan: Plan) -> None:
    root, device, dtype = plan.model, plan.device, plan.compute_type(torch.float16)
    vae = AutoencoderKL.from_pretrained(f"{root}/vae", torch_dtype=dtype).to(device)
    unet = UNet2DConditionModel.from_pretrained(f"{root}/unet", torch_dtype=dtype).to(device)
    clip = CLIPTextModel.from_pretrained(f"{root}/text_encoder", dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(f"{root}/tokenizer")
    scheduler = PNDMScheduler.from_pretrained(f"{root}/scheduler")
    scheduler.set_timesteps(50)
    timestep = scheduler.timesteps[45].to(device)
    scores = [_keep_scores(layer) for layer in chosen_layers(unet)]

    folder = ImageFolder(plan.data, lambda image: normalised(resize_longest(image, plan.shape[0])))
    names = (os.path.relpath(path, plan.data) for path, _ in folder.samples[plan.first : plan.count])
    Path(plan.output).mkdir(parents=True)
    with h5py.File(f"{plan.output}/rank_0.h5", "w") as file:
        for name, (image, _) in zip(names, plan.loader(folder, batch_size=1, workers=4), strict=True):
            prompt = tokenizer("", padding="max_length", return_tensors="pt").input_ids.to(device)
            latent = vae.encode(image.to(device, dtype)).latent_dist.mean * vae.config.scaling_factor
            noisy = scheduler.add_noise(latent, _noise(name, latent.shape).to(latent), timestep)
            unet(noisy, timestep, encoder_hidden_states=clip(prompt).last_hidden_state)
            product = _product(torch.cat([kept.pop() for kept in scores]).float())
            array = product.cpu().numpy().astype("float32" if plan.reference else "float16")
            file.create_dataset(name, data=array, compression=None if plan.reference else "lzf")
            file.flush()


def chosen_layers(unet: Any) -> list[Any]:
    """Layers -4 and -6."""
    return [unet.up_blocks[3].attentions[number].transformer_blocks[0].attn1 for number in (1, 0)]


def _keep_scores(layer: Any) -> list[torch.Tensor]:
    """Make this layer keep its softmax in the list returned. The other layers still use the fused kernel."""
    kept, compute = [], layer.get_attention_scores

    def compute_and_keep(*arguments: Any) -> torch.Tensor:
        kept.append(compute(*arguments))
        return kept[-1]

    layer.set_processor(AttnProcessor())
    layer.get_attention_scores = compute_and_keep
    return kept


def _noise(name: str, shape: torch.Size) -> torch.Tensor:
    """featcache's seeded noise, so that the outputs can be compared. The original's noise is unseeded."""
    seed = int.from_bytes(hashlib.sha256(f"0:{name}".encode()).digest()[:4], "big")
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _product(maps: torch.Tensor) -> torch.Tensor:
    maps.div_(maps.amax(1, keepdim=True) + 1e-5).masked_fill_(maps < 0.1, 0)
    return reduce(torch.matmul, maps.div_(maps.sum(2, keepdim=True) + 1e-5))


if __name__ == "__main__":
    run(extract)
