"""What the PixArt loaders share: the per-item lists, replacing bad items, and reading features."""

from __future__ import annotations

import logging
import os
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Union

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision.transforms import functional as TF

from ._files import StrPath, load_npy, reading
from ._images import load_image
from ._json_rows import Row
from ._packed import Column, PackedRows, take
from ._pixart_list import read_pixart_list
from ._record import require_ready
from .data_root import get_data_path
from .pixart_names import default_image_root

Item = tuple[Any, Any, torch.Tensor, dict[str, Any]]
Lists = Union[StrPath, Sequence[StrPath]]
Transform = Callable[[Any], Any]

_ATTEMPTS = 20
_PER_ITEM_LISTS = (
    "meta_data_clean",
    "img_samples",
    "prompt_samples",
    "txt_samples",
    "sharegpt4v_txt_samples",
    "txt_feat_samples",
    "gpt4v_txt_feat_samples",
    "vae_feat_samples",
    "mask_index_samples",
)


class _CaptionTooLong(ValueError):
    """Every item would have this fault, so none can take another's place."""


class PixArtData(Dataset[Item]):
    """The base of the PixArt loaders.

    PixArt's own subclasses skip `__init__`, and set some of the lists as plain lists. So the public
    methods use only the original's attributes, and those that have a default here.
    """

    strict = allow_partial = False
    _reads = 0
    _needs_sides = False
    _max_ratio: float
    max_lenth: int  # PixArt's spelling
    meta_data_clean: Any
    img_samples: Any
    vae_feat_samples: Any

    def __init__(
        self,
        root: StrPath,
        transform: Transform | None,
        resolution: int,
        load_vae_feat: bool,
        patches_a_side: int,
        mask_ratio: float,
        load_mask_index: bool,
        max_length: int,
        image_root: StrPath | None,
        strict: bool,
        allow_partial: bool,
    ) -> None:
        self.root = get_data_path(root)
        self.image_root = default_image_root(self.root) if image_root is None else get_data_path(image_root)
        self.resolution = resolution
        self.N = int(resolution // patches_a_side)
        self.load_vae_feat = load_vae_feat
        self.loader: Callable[[str], Any] = self.vae_feat_loader if load_vae_feat else load_image
        self.transform = None if load_vae_feat else transform
        self.mask_ratio, self.load_mask_index = mask_ratio, load_mask_index
        self.mask_index_samples: list[str] = []
        self.max_length = max_length
        self.strict, self.allow_partial = strict, allow_partial
        logging.getLogger("featcache").info("Captions are padded to %d tokens", max_length)

    @property
    def max_length(self) -> int:
        return self.max_lenth

    @max_length.setter
    def max_length(self, tokens: int) -> None:
        self.max_lenth = tokens

    def __len__(self) -> int:
        return len(self.img_samples)

    def __getitem__(self, idx: int) -> Item:
        """`getdata(idx)`, or another item in place of a rare bad one, unless the data set is strict."""
        if not -len(self) <= idx < len(self):
            raise IndexError(f"item {idx} of a data set of {len(self)}")
        for _ in range(_ATTEMPTS):
            self._reads += 1
            try:
                return self.getdata(idx)
            except Exception as error:
                if self.strict or isinstance(error, _CaptionTooLong):
                    raise
                cause = error
                self._count_bad_item(idx, error)
                warnings.warn(f"Using another item for {self.img_samples[idx]}: {error}", stacklevel=2)
                idx = self._substitute(idx)
        raise RuntimeError(f"Too many bad data: {_ATTEMPTS} items in a row. The last: {cause}") from cause

    def getdata(self, index: int) -> Item:
        raise NotImplementedError

    def get_data_info(self, idx: int) -> dict[str, int]:
        row = self.meta_data_clean[idx]
        return {side: row[side] for side in ("height", "width")}

    def sample_subset(self, ratio: float) -> None:
        """Keep a random share of the items."""
        kept = np.array(random.sample(range(len(self)), int(len(self) * ratio)), dtype=np.int64)
        for name in _PER_ITEM_LISTS:
            if len(values := getattr(self, name, ())):
                setattr(self, name, take(values, kept))

    def set_epoch(self, epoch: int) -> None:
        """Does nothing. It exists for trainers that call it."""

    @staticmethod
    def vae_feat_loader(path: StrPath) -> torch.Tensor:
        """Draw an unscaled latent from a file of means and standard deviations."""
        with reading(path):
            mean, std = load_npy(path).unflatten(0, (2, -1))
        return mean + std * torch.randn(mean.shape, dtype=mean.dtype)

    def load_ori_img(self, img_path: StrPath) -> torch.Tensor:
        """A 256 px centre crop, with values from 0 to 1."""
        return TF.to_tensor(TF.center_crop(TF.resize(load_image(img_path), 256), 256))

    def load_json(self, file_path: StrPath) -> list[Row]:
        return list(read_pixart_list(file_path, self._max_ratio, self._needs_sides))

    def _count_bad_item(self, index: int, error: Exception) -> None:
        """Stop if over a tenth are bad. One is always allowed, and ten more are room for chance."""
        bad_items = vars(self).setdefault("_bad_items", set())
        bad_items.add(index % len(self))
        count = len(bad_items)
        if count > max(1, min(len(self), self._reads + 100) / 10) and not self.allow_partial:
            raise RuntimeError(
                f"Too many bad data: {count} items in {self._reads} reads. Run the extractors for this list, "
                f"or pass allow_partial=True. The last: {error}"
            ) from error

    def _require_ready(self, folder: str) -> None:
        require_ready(self.root, folder.replace("/", "-"), self.allow_partial)

    def _substitute(self, index: int) -> int:
        return random.randrange(len(self))

    def _read_lists(self, folder: str, lists: Lists) -> PackedRows:
        """Set the attributes that every layout has, and return the rows for the layout's own columns."""
        names = [lists] if isinstance(lists, (str, os.PathLike)) else lists
        self.ori_imgs_nums = 0
        rows = PackedRows(self._kept_rows([os.path.join(folder, name) for name in names]))
        self.meta_data_clean = Column(rows)
        self.img_samples = Column(rows, partial(_image_path, self.image_root))
        return rows

    def _kept_rows(self, paths: list[str]) -> Iterator[Row]:
        # load_json holds a whole list in memory, so it is called only if a subclass overrides it.
        overridden = type(self).load_json is not PixArtData.load_json
        for path in paths:
            streamed = read_pixart_list(path, self._max_ratio, self._needs_sides)
            for row in self.load_json(path) if overridden else streamed:
                self.ori_imgs_nums += 1
                if row["ratio"] <= self._max_ratio:
                    yield row

    def _feature_paths(
        self, rows: PackedRows, folder: str, name_of: Callable[[str, str], str], suffix: str
    ) -> Any:
        return Column(rows, partial(_feature_path, os.path.join(self.root, folder), name_of, suffix))

    def _image_or_latent(self, index: int) -> Any:
        paths = self.vae_feat_samples if self.load_vae_feat else self.img_samples
        loaded = self.loader(paths[index])
        return self.transform(loaded) if self.transform else loaded

    def _size_info(self, index: int) -> dict[str, Any]:
        size = torch.full((2,), self.resolution, dtype=torch.float32)
        return {"img_hw": size, "aspect_ratio": torch.tensor(1.0)}

    def _text_features(self, path: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Features (1, T, D), and the mask (1, 1, T) if the file has one."""
        with reading(path), np.load(path, allow_pickle=False) as stored:
            features = torch.from_numpy(stored["caption_feature"])
            mask = torch.from_numpy(stored["attention_mask"])[None] if "attention_mask" in stored else None
        if (length := features.shape[1]) > self.max_lenth:
            raise _CaptionTooLong(
                f"{path} has {length} tokens, but max_length is {self.max_lenth}. Pass max_length={length}, "
                f"or make the text features with --max-length {self.max_lenth}."
            )
        return features, mask

    def _padded(self, features: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Repeat the last row up to the maximum length. A padded mask becomes float32, as PixArt's does."""
        missing = self.max_lenth - features.shape[1]
        if missing:
            features = torch.cat([features, features[:, -1:].expand(-1, missing, -1)], dim=1)
            mask = torch.nn.functional.pad(mask.float(), (0, self.max_lenth - mask.shape[-1]))
        return features, mask


def _image_path(image_root: str, row: Row) -> str:
    return os.path.join(image_root, row["path"])


def _feature_path(folder: str, name_of: Callable[[str, str], str], suffix: str, row: Row) -> str:
    return os.path.join(folder, name_of(row["path"], suffix))
