"""The machinery that the extractors share. docs/architecture.md says what each part does.

Modules load on first use, as in `common.transforms.adm_crop`. So `--help` does not wait for torch, and a
script imports only the libraries that its job needs.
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
        cache,
        cli,
        devices,
        errors,
        fast_causal,
        fast_conv,
        fast_hunyuan,
        fast_t5,
        folders,
        formats,
        images,
        items,
        kernels,
        latent_stats,
        layouts,
        lists,
        loop,
        models,
        options,
        pipelines,
        preview,
        recipe,
        sources,
        transforms,
        video,
    )  # fmt: skip


def submodule(package: str, name: str) -> ModuleType:
    """Import a module of a package. A package that sets this as its `__getattr__` loads them on first use."""
    if find_spec(f"{package}.{name}") is None:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return import_module(f"{package}.{name}")


def __getattr__(name: str) -> ModuleType:
    return submodule(__name__, name)
