"""A few training steps of a tiny PixArt transformer, fed by InternalDataSigma from cached features.

torchrun --standalone --nproc-per-node 2 -m examples.train_pixart demo_output/InternData --resolution 128
"""

import os
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import torch
import torch.distributed as dist
import typer
from diffusers import DDPMScheduler, PixArtTransformer2DModel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from datasets import InternalDataSigma


def main(
    data_path: Path,
    resolution: int = 512,
    steps: int = 10,
    batch_size: int = 2,
    scaling_factor: float = 0.13025,
) -> None:
    """The cache is unscaled. The default --scaling-factor is that of SDXL's VAE."""
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(dist.get_rank())

    data = InternalDataSigma(
        data_path, resolution=resolution, load_vae_feat=True, load_t5_feat=True, strict=True
    )
    sampler: DistributedSampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=batch_size, sampler=sampler, num_workers=1, persistent_workers=True)
    latent, text, _, _ = data[0]
    transformer = PixArtTransformer2DModel(
        sample_size=latent.shape[-1],
        in_channels=len(latent),
        out_channels=len(latent),
        caption_channels=text.shape[-1],
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        cross_attention_dim=64,
        use_additional_conditions=False,
    )
    model = DistributedDataParallel(transformer.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = DDPMScheduler()

    def epochs() -> Iterator[list]:
        for epoch in count():
            sampler.set_epoch(epoch)
            yield from loader

    for step, (latents, text, mask, _) in enumerate(islice(epochs(), steps), 1):
        latents = latents.to(device) * scaling_factor
        noise = torch.randn_like(latents)
        timesteps = torch.randint(1000, (len(latents),), device=device)
        predicted = model(
            schedule.add_noise(latents, noise, timesteps),
            encoder_hidden_states=text[:, 0].to(device, torch.float32),
            encoder_attention_mask=mask.flatten(1).to(device),
            timestep=timesteps,
            added_cond_kwargs={"resolution": None, "aspect_ratio": None},
        ).sample
        loss = torch.nn.functional.mse_loss(predicted, noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"rank {dist.get_rank()} step {step} loss {loss.item():.4f}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
