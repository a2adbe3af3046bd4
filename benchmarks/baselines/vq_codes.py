"""LlamaGen's recipe: TF32, one image's crops a batch, 24 workers, and np.save in the loop."""

from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch.nn.functional import normalize
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import ten_crop

from common.models import locate_file
from common.models.llamagen import load_tokenizer

from .images import adm_crop, normalised
from .plan import Plan, run


@torch.no_grad()
def extract(plan: Plan) -> None:
    size = plan.shape[0]
    tokenizer = load_tokenizer(locate_file(plan.model), device=plan.device, dtype=torch.float32)
    codebook = normalize(tokenizer.quantize.embedding.weight, dim=1)
    codes_folder, labels_folder = (Path(plan.output, f"imagenet{size}_{end}") for end in ("codes", "labels"))
    for folder in (codes_folder, labels_folder):
        folder.mkdir(parents=True)

    def transform(image: Image) -> torch.Tensor:
        if plan.ten_crop:
            return torch.stack(
                [normalised(crop) for crop in ten_crop(adm_crop(image, int(1.1 * size)), size)]
            )
        return normalised(adm_crop(image, size))

    loader = plan.loader(ImageFolder(plan.data, transform), batch_size=1, workers=24, pin=True)
    for index, (image, label) in enumerate(loader, plan.first):
        image = image.to(plan.device)
        crops = image[0] if plan.ten_crop else torch.cat([image, image.flip(-1)])
        vectors = normalize(tokenizer.encode(crops).latents.permute(0, 2, 3, 1).flatten(0, 2), dim=1)
        distances = (
            vectors.square().sum(1, keepdim=True) + codebook.square().sum(1) - 2 * vectors @ codebook.T
        )
        np.save(codes_folder / f"{index}.npy", distances.argmin(1).view(1, len(crops), -1).cpu().numpy())
        np.save(labels_folder / f"{index}.npy", label.numpy())


if __name__ == "__main__":
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    run(extract)
