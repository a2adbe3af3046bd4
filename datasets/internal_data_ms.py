"""A replacement for PixArt-Σ's multi-scale loader."""

from __future__ import annotations

import random
from array import array
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

from ._buckets import bucket_table
from ._feature_names import alpha_name
from ._json_rows import Row
from .internal_data import InternalDataSigma

_MAX_RESIZED_PIXELS = 200_000_000


class InternalDataMSSigma(InternalDataSigma):
    """InternalDataSigma with each item in the bucket nearest its height / width. Use with BucketBatchSampler.

    It takes InternalDataSigma's arguments, and `aspect_ratio_type`, by default `ASPECT_RATIO_<resolution>`.
    Images are resized to their bucket and normalised here, so `transform` is not used.
    """

    _latent_folder = "img_sdxl_vae_features_{}resolution_ms_new"
    _needs_sides = True
    _pixarts_naming = staticmethod(alpha_name)

    def __init__(self, *args: Any, aspect_ratio_type: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base_size = (aspect_ratio_type or str(self.resolution)).removeprefix("ASPECT_RATIO_")
        if not base_size.isdecimal():
            raise ValueError(f"aspect_ratio_type must be like 'ASPECT_RATIO_512', not {aspect_ratio_type!r}")
        self.base_size = int(base_size)
        self.aspect_ratio = bucket_table(self.base_size)
        large = self.base_size >= 2048
        self.interpolate_model = InterpolationMode.LANCZOS if large else InterpolationMode.BICUBIC
        self._ratios = np.array([float(ratio) for ratio in self.aspect_ratio])
        self._sort_into_buckets()

    def sample_subset(self, ratio: float) -> None:
        super().sample_subset(ratio)
        if hasattr(self, "ratio_index"):  # not yet set when the constructor takes the subset
            self._sort_into_buckets()

    def _sort_into_buckets(self) -> None:
        self.ratio_index = {ratio: array("q") for ratio in self._ratios.tolist()}
        for index, row in enumerate(self.meta_data_clean):
            self.ratio_index[self._nearest_ratio(row)].append(index)
        self.ratio_nums = {ratio: len(members) for ratio, members in self.ratio_index.items()}

    def _nearest_ratio(self, row: Row) -> float:
        ratio = row["height"] / row["width"] if "height" in row and "width" in row else row["ratio"]
        return float(self._ratios[np.abs(self._ratios - ratio).argmin()])

    def _substitute(self, index: int) -> int:
        return random.choice(self.ratio_index[self._nearest_ratio(self.meta_data_clean[index])])

    def _size_info(self, index: int) -> dict[str, Any]:
        row = self.meta_data_clean[index]
        ratio = self._nearest_ratio(row)
        known = "height" in row and "width" in row
        size = [row["height"], row["width"]] if known else self.aspect_ratio[str(ratio)]
        return {"img_hw": torch.tensor(size, dtype=torch.float32), "aspect_ratio": ratio}

    def _image_or_latent(self, index: int) -> torch.Tensor:
        if self.load_vae_feat:
            return self.loader(self.vae_feat_samples[index])
        path = self.img_samples[index]
        image = self.loader(path)
        bucket = self.aspect_ratio[str(self._nearest_ratio(self.meta_data_clean[index]))]
        height, width = _covering_size(image, *bucket)
        if height * width > _MAX_RESIZED_PIXELS:
            raise ValueError(f"{path} is too narrow to resize: {image.width} × {image.height} px")
        resized = TF.resize(image, [height, width], self.interpolate_model)
        return TF.normalize(TF.to_tensor(TF.center_crop(resized, bucket)), [0.5], [0.5])


def _covering_size(image: Image.Image, height: int, width: int) -> tuple[int, int]:
    """The smallest (height, width) of the image's proportions that covers the bucket, rounded down."""
    return max(height, image.height * width // image.width), max(width, image.width * height // image.height)
