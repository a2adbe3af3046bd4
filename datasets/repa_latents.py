"""Read the `repa` layout: `images/` and `vae-sd/`, each listed by its dataset.json."""

from __future__ import annotations

import json
import os

import numpy as np
import torch
from torch.utils.data import Dataset

from ._files import StrPath, load_npy, reading
from ._images import load_image
from ._packed import Column, PackedRows
from ._record import require_ready


class RepaLatents(Dataset[tuple[torch.Tensor, torch.Tensor, int]]):
    """An item is a uint8 crop (3, H, W), its newly sampled, unscaled latent (C, h, w) and its label."""

    def __init__(self, root: StrPath, *, allow_partial: bool = False) -> None:
        self.root = os.path.abspath(root)
        require_ready(self.root, "repa", allow_partial)
        images, latents = (_listed(self.root, folder, allow_partial) for folder in ("images", "vae-sd"))
        if images.keys() != latents.keys():
            raise ValueError(
                f"The two dataset.json in {self.root} disagree: only one lists item "
                f"{min(images.keys() ^ latents.keys())}. Run the extractor again."
            )
        self._rows = Column(PackedRows((images[number][0], *latents[number]) for number in sorted(latents)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        image_name, latent_name, label = self._rows[index]
        pixels = np.array(load_image(os.path.join(self.root, "images", image_name)))
        with reading(path := os.path.join(self.root, "vae-sd", latent_name)):
            mean, std = load_npy(path).float().chunk(2)
        return torch.from_numpy(pixels).permute(2, 0, 1), mean + std * torch.randn(mean.shape), label


def _listed(root: str, folder: str, allow_partial: bool) -> dict[int, tuple[str, int]]:
    """Each file's path and label, by the item's number: the eight digits that end its name."""
    path = os.path.join(root, folder, "dataset.json")
    if allow_partial and os.path.isfile(f"{path}.partial"):
        path += ".partial"
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is missing. `--layout repa` writes it when all its jobs have ended.")
    with reading(path), open(path, "rb") as file:
        rows = json.load(file)["labels"]
        return {int(os.path.splitext(name)[0][-8:]): (name, int(label)) for name, label in rows}
