"""A plain diffusers loop for causal models: fp16, 4 images or one clip a batch, and a file for each."""

import json
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from .images import adm_crop, normalised
from .plan import Plan, run


class _Inputs(Dataset):
    """Each is (3, frames, height, width) in [-1, 1], with its name."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._paths = plan, sorted(Path(plan.data).glob("*/*"))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        path = self._paths[index]
        if path.suffix == ".mp4":
            import av

            with av.open(path) as file:  # the clips have the size and the length that are wanted
                frames = [frame.to_image() for frame in file.decode(video=0)]
        else:
            frames = [adm_crop(Image.open(path).convert("RGB"), self._plan.shape[0])]
        return torch.stack([normalised(frame) for frame in frames], 1), str(path.relative_to(self._plan.data))


@torch.no_grad()
def extract(plan: Plan) -> None:
    is_video, dtype = len(plan.shape) == 3, plan.compute_type(torch.float16)
    stored = torch.float32 if plan.reference else torch.float16
    model_class = getattr(diffusers, json.loads(Path(plan.model, "config.json").read_text())["_class_name"])
    vae = model_class.from_pretrained(plan.model, torch_dtype=dtype).to(plan.device)

    for pixels, names in plan.loader(_Inputs(plan), batch_size=1 if is_video else 4, workers=4, pin=True):
        posterior = vae.encode(pixels.to(plan.device).to(dtype)).latent_dist
        for row, name in enumerate(names):
            path = Path(plan.output, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_video:
                latent = torch.cat([posterior.mean[row], posterior.std[row]]).to("cpu", stored)
                np.save(path.with_suffix(".latent.npy"), latent.numpy())
            else:
                still = {"mean": posterior.mean[row, :, 0], "logvar": posterior.logvar[row, :, 0]}
                torch.save({key: value.to("cpu", stored) for key, value in still.items()}, f"{path}.pt")


if __name__ == "__main__":
    run(extract)
