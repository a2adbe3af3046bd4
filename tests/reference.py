"""Plain, unbatched computations with the stock libraries, which share no code with the product."""

import hashlib
from functools import reduce

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as vision

RESIZE_ROUNDING = 5e-3  # the most by which torch's resize, which shards take, moves a stand-in's latent


def adm(image, size):
    image = image.convert("RGB")
    while min(image.size) // 2 >= size:
        image = vision.resize(image, [image.height // 2, image.width // 2], InterpolationMode.BOX)
    factor = size / min(image.size)
    shape = [round(image.height * factor), round(image.width * factor)]
    image = vision.resize(image, shape, InterpolationMode.BICUBIC)
    return vision.crop(image, (shape[0] - size) // 2, (shape[1] - size) // 2, size, size)


def pixart(image, size, mode=InterpolationMode.BILINEAR):
    return vision.center_crop(vision.resize(image.convert("RGB"), size, mode), size)


def longest(image, size):
    factor = size / max(image.size)
    height, width = round(image.height * factor), round(image.width * factor)
    image = vision.resize(image, [height, width], InterpolationMode.BICUBIC)
    return vision.pad(image, [0, 0, size - width, size - height], fill=0).convert("RGB")


def bucket(image, height, width):
    tall = height / image.height > width / image.width
    shape = (
        [height, int(image.width * height / image.height)]
        if tall
        else [int(image.height * width / image.width), width]
    )
    return vision.center_crop(
        vision.resize(image.convert("RGB"), shape, InterpolationMode.BICUBIC), [height, width]
    )


def tensor(image):
    return vision.normalize(vision.to_tensor(image), [0.5], [0.5])[None]


@torch.no_grad()
def posterior(vae_folder, image):
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(vae_folder).encode(tensor(image)).latent_dist


def mean_and_std(vae_folder, image):
    latent = posterior(vae_folder, image)
    return torch.cat([latent.mean[0], latent.std[0]]).numpy()


@torch.no_grad()
def t5_features(folder, captions, length):
    from transformers import AutoModelForTextEncoding, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForTextEncoding.from_pretrained(folder)
    features = []
    for caption in captions:
        tokens = tokenizer(
            caption, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        features.append(
            (model(tokens.input_ids, attention_mask=tokens.attention_mask)[0], tokens.attention_mask)
        )
    return features


@torch.no_grad()
def clip_output(pipeline, suffix, caption, projected):
    from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

    tokenizer = CLIPTokenizer.from_pretrained(pipeline / f"tokenizer{suffix}")
    kind = CLIPTextModelWithProjection if projected else CLIPTextModel
    ids = tokenizer(
        caption, padding="max_length", max_length=77, truncation=True, return_tensors="pt"
    ).input_ids
    return kind.from_pretrained(pipeline / f"text_encoder{suffix}")(ids)


@torch.no_grad()
def attention(pipeline, path, name, *, size, layers=(-4, -6), step=45, thr=0.1, prompt="", seed=0):
    """The whole UNet runs, and every attention layer's own softmax is kept in the order of the calls."""
    from diffusers import PNDMScheduler, UNet2DConditionModel
    from diffusers.models.attention_processor import Attention, AttnProcessor

    unet = UNet2DConditionModel.from_pretrained(pipeline / "unet")
    unet.set_attn_processor(AttnProcessor())
    maps = []
    for layer in (module for module in unet.modules() if isinstance(module, Attention)):

        def keep(*arguments, layer=layer):
            maps.append(Attention.get_attention_scores(layer, *arguments))
            return maps[-1]

        layer.get_attention_scores = keep
    scheduler = PNDMScheduler.from_pretrained(pipeline / "scheduler")
    scheduler.set_timesteps(50)
    t = scheduler.timesteps[step]
    latent = posterior(pipeline / "vae", longest(Image.open(path), size)).mean * 0.18215
    number = int(hashlib.sha256(f"{seed}:{name}".encode()).hexdigest()[:8], 16)
    noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(number))
    unet(scheduler.add_noise(latent, noise, t), t, clip_output(pipeline, "", prompt, False)[0])
    assert len(maps) == 32
    stack = np.concatenate([maps[index].double().numpy() for index in layers])
    stack = stack / (stack.max(axis=1, keepdims=True) + 1e-5)
    stack = stack * (stack >= thr)
    return reduce(np.matmul, stack / (stack.sum(axis=2, keepdims=True) + 1e-5))
