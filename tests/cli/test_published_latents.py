"""Image latents against diffusers, and their scale against each pipeline's own code."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from datasets import ShardDataset
from tests.support import ROOT, image_bytes, noise, put, run

pytestmark = pytest.mark.usefixtures("no_workers")


def scaled_mean(tmp_path, pipe_folder, image):
    put(tmp_path / "photos/0.png", image_bytes(image))
    flags = {
        "layout": "webdataset",
        "data_path": tmp_path / "photos",
        "output": tmp_path / "out",
        "size": "32x64",
    }
    run("extract_vae_latents", vae=pipe_folder, device="cpu", **flags)
    run("extract_vae_latents", vae=pipe_folder, device="cpu", preview=tmp_path / "sheet.png", **flags)
    return ShardDataset(tmp_path / "out", sample=False)[0]["latent"]


@torch.no_grad()
def test_qwen_image_2_1_gives_what_its_pipeline_makes_of_a_condition_image(tmp_path, stand_in):
    image, pipe = noise(0, 32, 64), diffusers.DiffusionPipeline.from_pretrained(stand_in("QwenImage21"))
    pixels = pipe.image_processor.preprocess(Image.fromarray(image).convert("RGBA"))
    expected = pipe._encode_vae_image(pixels.unsqueeze(2), generator=None)[0, :, 0]
    torch.testing.assert_close(
        scaled_mean(tmp_path, stand_in("QwenImage21"), image), expected, atol=3e-4, rtol=0
    )


@torch.no_grad()
def test_hunyuan_images_pipeline_gives_its_decoder_the_mean_back(tmp_path, stand_in):
    image, pipe = noise(0, 32, 64), diffusers.DiffusionPipeline.from_pretrained(stand_in("HunyuanImage"))
    latent = scaled_mean(tmp_path, stand_in("HunyuanImage"), image)[None]
    mean = pipe.vae.encode(pipe.image_processor.preprocess(Image.fromarray(image))).latent_dist.mean
    options = {"height": 32, "width": 64, "num_inference_steps": 1, "output_type": "pt"}
    decoded = pipe("a cat", callback_on_step_end=lambda *_: {"latents": latent}, **options).images
    torch.testing.assert_close(
        decoded, (pipe.vae.decode(mean).sample / 2 + 0.5).clamp(0, 1), atol=2e-3, rtol=0
    )


@torch.no_grad()
def test_repas_default_is_the_published_sd_vae_ft_mse(tmp_path):
    put(tmp_path / "photos/cat/0.png", (ROOT / "examples/photos/animals/chelsea.png").read_bytes())
    flags = {"data_path": tmp_path / "photos", "output": tmp_path / "out", "image_size": 64, "device": "cpu"}
    run("extract_vae_latents", layout="repa", **flags)
    [crop], [latent] = ((tmp_path / "out").rglob(pattern) for pattern in ("*.png", "*.npy"))
    pixels = torch.tensor(np.array(Image.open(crop))).permute(2, 0, 1)[None] / 127.5 - 1
    expected = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").encode(pixels).latent_dist
    expected = torch.cat([expected.mean, expected.std], dim=1).numpy()
    np.testing.assert_allclose(np.load(latent).reshape(expected.shape), expected, atol=1e-3)
