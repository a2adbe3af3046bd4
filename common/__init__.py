"""The machinery that the extractors share.

Modules load on first use, as in `common.transforms.adm_crop`, so `--help` does not wait for torch
and a script imports only the libraries that its job needs.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if sys.version_info < (3, 10):  # noqa: UP036
    raise SystemExit(
        f"featcache's extractors need Python 3.10 or later, and this is {sys.version.split()[0]}."
    )

if TYPE_CHECKING:
    from . import (  # noqa: F401
        atomic,
        autoencoders,
        buckets,
        cli,
        coco,
        devices,
        errors,
        fast_attention,
        fast_causal,
        fast_conv,
        fast_hunyuan,
        fast_t5,
        folders,
        formats,
        hdf5,
        images,
        items,
        latent_stats,
        layouts,
        lists,
        llamagen,
        loop,
        models,
        options,
        pipelines,
        pixart,
        preview,
        recipe,
        repa,
        shard_sources,
        shards,
        transforms,
        video,
    )


def __getattr__(name: str) -> ModuleType:
    if find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
