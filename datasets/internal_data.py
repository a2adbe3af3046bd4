"""Drop-in replacements for PixArt's InternalData and InternalDataSigma."""

from __future__ import annotations

import os
import random
from operator import itemgetter, methodcaller
from typing import Any

import torch

from ._feature_names import Naming, alpha_name, naming_in, sigma_name
from ._files import StrPath
from ._packed import Column
from ._pixart_base import Item, Lists, PixArtData, Transform
from ._pixart_list import refuse_shared_names


class InternalData(PixArtData):
    """PixArt-α's layout. An item is (image or latent, T5 features, mask, data_info)."""

    _max_ratio = 4

    def __init__(
        self,
        root: StrPath,
        image_list_json: Lists = "data_info.json",
        transform: Transform | None = None,
        resolution: int = 256,
        sample_subset: float | None = None,
        load_vae_feat: bool = False,
        input_size: int = 32,
        patch_size: int = 2,
        mask_ratio: float = 0.0,
        load_mask_index: bool = False,
        max_length: int = 120,
        config: Any = None,
        *,
        image_root: StrPath | None = None,
        strict: bool = False,
        allow_partial: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            root, transform, resolution, load_vae_feat, input_size // patch_size,
            mask_ratio, load_mask_index, max_length, image_root, strict, allow_partial,
        )  # fmt: skip
        rows = self._read_lists(os.path.join(self.root, "partition"), image_list_json)
        refuse_shared_names(self.meta_data_clean, alpha_name)
        latents = f"img_vae_features_{resolution}resolution/noflip"
        for folder in ["caption_feature_wmask", *[latents] * load_vae_feat]:
            self._require_ready(folder)
        self.vae_feat_samples = self._feature_paths(rows, latents, alpha_name, ".npy")
        self.txt_feat_samples = self._feature_paths(rows, "caption_feature_wmask", alpha_name, ".npz")
        self.prompt_samples: Any = Column(rows, itemgetter("prompt"))
        if sample_subset is not None:
            self.sample_subset(sample_subset)

    def getdata(self, index: int) -> Item:
        image = self._image_or_latent(index)
        features, mask = self._text_features(self.txt_feat_samples[index])
        if mask is None:
            mask = torch.ones(1, 1, features.shape[1])
        features, mask = self._padded(features, mask)
        return image, features, mask, self._size_info(index) | {"prompt": self._prompt(index)}

    def _prompt(self, index: int) -> str:
        prompts = getattr(self, "prompt_samples", None)  # PixArt's multi-scale subclass has none
        return self.meta_data_clean[index]["prompt"] if prompts is None else prompts[index]


class InternalDataSigma(PixArtData):
    """PixArt-Σ's layout. An item is (image or latent, caption or T5 features, mask, data_info).

    The caption is the item's `prompt` with probability `real_prompt_ratio`, else its `sharegpt4v`.
    """

    _max_ratio = 4.5
    _latent_folder = "img_sdxl_vae_features_{}resolution_new"
    _pixarts_naming = staticmethod(sigma_name)

    def __init__(
        self,
        root: StrPath,
        image_list_json: Lists = "data_info.json",
        transform: Transform | None = None,
        resolution: int = 256,
        sample_subset: float | None = None,
        load_vae_feat: bool = False,
        load_t5_feat: bool = False,
        input_size: int = 32,
        patch_size: int = 2,
        mask_ratio: float = 0.0,
        mask_type: str = "null",
        load_mask_index: bool = False,
        real_prompt_ratio: float = 1.0,
        max_length: int = 300,
        config: Any = None,
        *,
        image_root: StrPath | None = None,
        strict: bool = False,
        allow_partial: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            root, transform, resolution, load_vae_feat, input_size // patch_size,
            mask_ratio, load_mask_index, max_length, image_root, strict, allow_partial,
        )  # fmt: skip
        self.load_t5_feat, self.mask_type = load_t5_feat, mask_type
        self.real_prompt_ratio = real_prompt_ratio
        self.weight_dtype = torch.float16 if real_prompt_ratio > 0 else torch.float32

        rows = self._read_lists(self.root, image_list_json)
        latents, captions = self._latent_folder.format(resolution), "caption_features_new"
        namings = {
            folder: self._naming_in(folder)
            for folder, is_read in ((latents, load_vae_feat), (captions, load_t5_feat))
            if is_read
        }
        for folder in namings:
            self._require_ready(folder)
        for naming in set(namings.values()):
            refuse_shared_names(self.meta_data_clean, naming)
        latent_name, text_name = (namings.get(folder, self._pixarts_naming) for folder in (latents, captions))
        self.vae_feat_samples = self._feature_paths(rows, latents, latent_name, ".npy")
        self.txt_feat_samples = self._feature_paths(rows, captions, text_name, ".npz")
        self.gpt4v_txt_feat_samples = self._feature_paths(rows, f"sharegpt4v_{captions}", text_name, ".npz")
        self.txt_samples: Any = Column(rows, itemgetter("prompt"))
        self.sharegpt4v_txt_samples: Any = Column(rows, methodcaller("get", "sharegpt4v", ""))
        if sample_subset is not None:
            self.sample_subset(sample_subset)

    def _naming_in(self, folder: str) -> Naming:
        paths = (row["path"] for row in self.meta_data_clean)
        return naming_in(os.path.join(self.root, folder), paths, self._pixarts_naming)

    def getdata(self, index: int) -> Item:
        if random.random() < self.real_prompt_ratio or not self.sharegpt4v_txt_samples[index].strip():
            captions, feature_paths = self.txt_samples, self.txt_feat_samples
        else:
            captions, feature_paths = self.sharegpt4v_txt_samples, self.gpt4v_txt_feat_samples
        image = self._image_or_latent(index)
        mask = torch.ones(1, 1, self.max_lenth)
        if self.load_t5_feat:
            features, stored_mask = self._text_features(feature_paths[index])
            text, mask = self._padded(features, mask if stored_mask is None else stored_mask)
        else:
            text = captions[index]
        return image, text, mask.to(torch.int16), self._size_info(index) | {"mask_type": self.mask_type}
