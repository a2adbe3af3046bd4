"""Read files of weights safely, and put their tensors into a diffusers model."""

import argparse
import contextlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .. import libraries
from ..errors import UsageError, cause_of
from . import describe_mismatch
from .finding import SAFETENSORS

# Training checkpoints hold these harmless objects beside their tensors. An empty class replaces Lightning's.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    type("ModelCheckpoint", (), {"__module__": "pytorch_lightning.callbacks.model_checkpoint"}),
]

# Latent Diffusion's autoencoder and LlamaGen's both come from taming-transformers, and use its layer names.
_TAMING_LAYERS = [
    (r"\.downsample\.", ".downsamplers.0."),
    (r"\.upsample\.", ".upsamplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"^(..coder)\.norm_out\.", r"\1.conv_norm_out."),
    (r"(\.attentions\.\d+)\.norm\.", r"\1.group_norm."),
    (r"(\.attentions\.\d+)\.([qkv])\.", r"\1.to_\2."),
    (r"(\.attentions\.\d+)\.proj_out\.", r"\1.to_out.0."),
]


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Read every tensor of a checkpoint. They are memory-mapped if the format allows it."""
    libraries.require("torch")
    if path.suffix in SAFETENSORS:
        return load_file(path)
    # torch 2.4 can only allow them for the whole process.
    allow = getattr(torch.serialization, "safe_globals", torch.serialization.add_safe_globals)
    try:
        with warnings.catch_warnings(), allow(_HARMLESS) or contextlib.nullcontext():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A file of another kind can fail in any way.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UsageError(
                f"{path} holds Python objects beside its weights, and loading those could run code. "
                "Use a copy with the tensors alone, such as a .safetensors file."
            ) from error
        raise UsageError(
            f"torch {torch.__version__} cannot read {path} ({cause_of(error)}). "
            "It is damaged or not a PyTorch checkpoint, or it needs a newer torch."
        ) from error
    for key in ("model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    entries = content.items() if isinstance(content, Mapping) else ()
    return {str(name): value for name, value in entries if isinstance(value, torch.Tensor)}


def rename(name: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply (pattern, replacement) rules in turn, then those for the layers inside taming-style blocks."""
    for pattern, replacement in (*rules, *_TAMING_LAYERS):
        name = re.sub(pattern, replacement, name)
    return name


def assign_weights(
    model: Any, tensors: Mapping[str, torch.Tensor], device: torch.device | str, dtype: torch.dtype
) -> Any:
    """Give its weights to a model that was built on the meta device. Raise ValueError unless they fit."""
    wanted, placed = model.state_dict(), {}
    for name in wanted.keys() & tensors.keys():
        tensor = tensors[name]
        if wanted[name].ndim == 2 and tensor.shape[2:] == (1, 1):
            tensor = tensor.flatten(1)  # diffusers' attention has linear layers in place of 1×1 convolutions.
        placed[name] = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
    misshapen = [name for name, tensor in placed.items() if tensor.shape != wanted[name].shape]
    if problem := describe_mismatch(wanted.keys() - placed.keys(), misshapen, tensors.keys() - placed.keys()):
        raise ValueError(problem)
    model.load_state_dict(placed, assign=True)
    return model.eval().requires_grad_(False)
