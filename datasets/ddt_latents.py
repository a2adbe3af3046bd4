"""Read the `ddt` layout: `<class>/<image name>.pt`."""

import os
from collections.abc import Iterator

import torch
from torch.utils.data import Dataset

from ._files import StrPath, is_litter, load_pt
from ._packed import Column, PackedRows
from ._record import require_ready


class DDTLatents(Dataset[tuple[torch.Tensor, int]]):
    """An item is a newly sampled, unscaled float32 latent (C, h, w) and its label, in ImageFolder's order."""

    def __init__(self, root: StrPath, *, allow_partial: bool = False) -> None:
        self.root = os.path.abspath(root)
        require_ready(self.root, "ddt", allow_partial)
        with os.scandir(self.root) as entries:
            self.classes = sorted(e.name for e in entries if e.is_dir() and not is_litter(e.name))
        if os.path.exists(os.path.join(self.root, "no_classes.txt")):  # as in img2dataset's numbered folders
            self.classes = []
        folders = [os.path.join(self.root, name) for name in self.classes] or [self.root]
        found = ((path, label) for label, folder in enumerate(folders) for path in _latent_files(folder))
        self.samples = Column(PackedRows(found))
        if not self.samples:
            raise FileNotFoundError(f"{self.root} has no latents named <class>/<image name>.pt")

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        mean, logvar = (tensor.float() for tensor in load_pt(path, "mean", "logvar").values())
        return mean + torch.exp(logvar / 2) * torch.randn(mean.shape), label


def _latent_files(top: str) -> Iterator[str]:
    images_in = {}
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in subfolders if not is_litter(name)]
        images_in[folder] = [name[:-3] for name in names if name.endswith(".pt") and not is_litter(name)]
    # Sorted by the image's name: with ".pt" on the end, "a.png" would come after "a.png-2.png".
    for folder in sorted(images_in):
        yield from (os.path.join(folder, f"{image}.pt") for image in sorted(images_in[folder]))
