"""PyTorch data sets that read featcache's caches. The folder works alone, under any name."""

from .attention_maps import AttentionMaps
from .bucket_sampler import BucketBatchSampler
from .data_root import get_data_path, set_data_root
from .ddt_latents import DDTLatents
from .internal_data import InternalData, InternalDataSigma
from .internal_data_ms import InternalDataMSSigma
from .pyramid_text import PyramidText
from .repa_latents import RepaLatents
from .shard_dataset import ShardDataset
from .shard_reader import ShardReader
from .vq_codes import VQCodes

__all__ = [
    "AttentionMaps",
    "BucketBatchSampler",
    "DDTLatents",
    "InternalData",
    "InternalDataMSSigma",
    "InternalDataSigma",
    "PyramidText",
    "RepaLatents",
    "ShardDataset",
    "ShardReader",
    "VQCodes",
    "get_data_path",
    "set_data_root",
]


class IterableDataset:
    """Not for use. Accelerate takes any `datasets` package for Hugging Face's, and imports this name."""
