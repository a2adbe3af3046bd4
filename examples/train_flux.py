"""Fine-tune a tiny FLUX for a few steps: captioned photos, through the two scripts, into ShardDataset.

python -m examples.train_flux demo_output/flux
"""

import json
import shlex
import shutil
from importlib import import_module
from itertools import chain, islice, repeat
from pathlib import Path

import torch
import typer
from diffusers import FluxTransformer2DModel
from torch.nn.functional import mse_loss, pixel_unshuffle
from torch.utils.data import DataLoader

from datasets import BucketBatchSampler, ShardDataset
from examples import stand_in_pipelines

HERE = Path(__file__).parent


def main(
    output: Path,
    photos: Path | None = None,
    model: str | None = None,
    image_size: int = 64,
    steps: int = 20,
    batch_size: int = 2,
    learning_rate: float = 3e-3,
    caption_dropout: float = 0.1,
) -> None:
    """--photos is a folder with a .txt beside each image, and --model a FLUX pipeline.

    Each photo is trained on at two sizes: --image-size, and half of it.
    """
    if model is None:
        print("No --model: training a STAND-IN with random weights.")
        model = str(stand_in_pipelines.pipeline(output / "stand_in", "Flux"))
    photos = photos or captioned_photos(output / "photos")
    text, null = output / "text", output / "null.pt"
    extract(
        "text_features",
        photos,
        text,
        "--model-path",
        model,
        "--pipeline",
        "--no-images",
        "--null-prompt",
        null,
    )
    sizes = []
    for size in (image_size, max(16, image_size // 32 * 16)):  # FLUX needs a multiple of 16
        latents = output / f"latents_{size}"
        extract("vae_latents", photos, latents, "--vae", model, "--image-size", size)
        sizes.append(ShardDataset([latents, text], null_prompt=null, caption_dropout=caption_dropout))
    data = sizes[0] + sizes[1]

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformer = FluxTransformer2DModel.from_pretrained(model, subfolder="transformer").to(device).train()
    optimizer = torch.optim.AdamW(transformer.parameters(), lr=learning_rate)
    loader = DataLoader(data, batch_sampler=BucketBatchSampler(data, batch_size))
    epochs = chain.from_iterable(repeat(loader))  # Each pass has a new order.
    for step, batch in enumerate(islice(epochs, steps), 1):
        names = ("latent", "prompt_embeds", "pooled_prompt_embeds")
        loss = flow_loss(transformer, *(batch[name].to(device, torch.float32) for name in names))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}")
    transformer.save_pretrained(output / "transformer")


def flow_loss(
    transformer: FluxTransformer2DModel, latent: torch.Tensor, text: torch.Tensor, pooled: torch.Tensor
) -> torch.Tensor:
    """Predict the velocity from the latent to the noise, at a random time between them."""
    patches = pixel_unshuffle(latent, 2)  # FLUX's tokens are 2 x 2 patches
    places = torch.cartesian_prod(torch.zeros(1), *(torch.arange(float(n)) for n in patches.shape[2:]))
    clean = patches.flatten(2).transpose(1, 2)
    noise, time = torch.randn_like(clean), torch.randn(len(clean), device=clean.device).sigmoid()
    velocity = transformer(
        hidden_states=clean.lerp(noise, time[:, None, None]),
        timestep=time,
        guidance=torch.ones_like(time) if transformer.config.guidance_embeds else None,
        encoder_hidden_states=text,
        pooled_projections=pooled,
        img_ids=places.to(clean.device),
        txt_ids=text.new_zeros(text.shape[1], 3),
    ).sample
    return mse_loss(velocity, noise - clean)


def extract(what: str, data_path: Path, output: Path, *more: object) -> None:
    words = [
        "--layout",
        "webdataset",
        "--data-path",
        str(data_path),
        "--output",
        str(output),
        *map(str, more),
    ]
    print(f"$ python extract_{what}.py {shlex.join(words)}")
    if status := import_module(f"extract_{what}").app(words, standalone_mode=False):
        raise SystemExit(status)


def captioned_photos(folder: Path) -> Path:
    shutil.copytree(HERE / "photos", folder, dirs_exist_ok=True)
    for row in json.loads((HERE / "captions.json").read_text()):
        (folder / row["path"]).with_suffix(".txt").write_text(row["prompt"])
    return folder


if __name__ == "__main__":
    typer.run(main)
