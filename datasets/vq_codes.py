"""Read LlamaGen's layout: `<dataset><size>_codes/<i>.npy` and `<dataset><size>_labels/<i>.npy`."""

import os
import re

import numpy as np
import torch
from torch.utils.data import Dataset

from ._files import StrPath, load_npy, reading
from ._record import require_ready

_NUMBERED_FILE = re.compile(r"(0|[1-9][0-9]{0,17})\.npy")


class VQCodes(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """An item is the int64 codes (1, tokens) of one random augmentation and the label (1,), as in LlamaGen.

    With `all_augmentations` the codes are (1, augmentations, tokens). `indices` holds the file numbers:
    a number that lacks its codes or its label is left out.
    """

    def __init__(
        self,
        code_path: StrPath,
        dataset: str = "imagenet",
        image_size: int = 256,
        *,
        all_augmentations: bool = False,
        allow_partial: bool = False,
    ) -> None:
        require_ready(os.path.abspath(code_path), f"{dataset}{image_size}", allow_partial)
        prefix = os.path.join(os.path.abspath(code_path), f"{dataset}{image_size}")
        self._codes, self._labels = f"{prefix}_codes", f"{prefix}_labels"
        self._all_augmentations = all_augmentations
        self.indices = np.intersect1d(_file_numbers(self._codes), _file_numbers(self._labels))
        if not len(self.indices):
            raise FileNotFoundError(f"No <number>.npy is in both {self._codes} and {self._labels}")

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        name = f"{self.indices[index]}.npy"
        with reading(path := os.path.join(self._codes, name)):
            codes = load_npy(path)
            if not self._all_augmentations:
                codes = codes[:, int(torch.randint(codes.shape[1], ())), :]
        with reading(path := os.path.join(self._labels, name)):
            return codes, load_npy(path)


def _file_numbers(folder: str) -> np.ndarray:
    with os.scandir(folder) as entries:
        matches = (_NUMBERED_FILE.fullmatch(entry.name) for entry in entries)
        return np.fromiter((int(match[1]) for match in matches if match), np.int64)
