"""Read files of weights safely, and put their tensors into a diffusers model."""

from __future__ import annotations

import argparse
import contextlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from .. import libraries
from ..errors import UsageError, cause_of

if TYPE_CHECKING:
    import torch

SAFETENSORS = (".safetensors", ".sft")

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

Shapes = dict[str, tuple[int, ...]]


def check_complete(path: Path) -> None:
    """Refuse a file of weights that is truncated, or only a Git LFS pointer. Reads only its start and end."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if path.suffix in SAFETENSORS:
            with safe_open(path, "numpy"):
                return
        if not start or (start.startswith(b"PK") and not zipfile.is_zipfile(path)):
            raise _damaged(path)
    except SafetensorError as error:
        if "InvalidHeaderDeserialization" in str(error) or "unknown variant" in str(error):
            raise UsageError(
                f"safetensors {libraries.installed('safetensors')} cannot read the header of {path}. "
                "Run `pip install -U safetensors` if its tensors are of a new type; else fetch it again."
            ) from error
        raise _damaged(path) from error
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({cause_of(error)}). Check its permissions.") from error


def _damaged(path: Path) -> UsageError:
    real = path.resolve()  # in the hub cache, deleting only the link would leave the damaged file
    where = f"Delete {real} and fetch" if real != path.absolute() else "Fetch"
    return UsageError(f"{path} is truncated or damaged. {where} it again.")


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Every tensor of a checkpoint by name, memory-mapped if the format allows."""
    import torch
    from safetensors.torch import load_file

    libraries.require("torch")
    if path.suffix in SAFETENSORS:
        return load_file(path)
    try:
        with _allow_training_objects():
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a file of another kind can fail in any way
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


@contextlib.contextmanager
def _allow_training_objects() -> Iterator[None]:
    """Let torch.load accept the harmless objects that training checkpoints hold beside their tensors."""
    from torch import serialization

    # Stable Diffusion's checkpoints name this class of Lightning's. An empty class replaces it.
    callback = type("ModelCheckpoint", (), {"__module__": "pytorch_lightning.callbacks.model_checkpoint"})
    harmless: list[Any] = [argparse.Namespace, callback]
    with warnings.catch_warnings(), contextlib.ExitStack() as scope:
        warnings.simplefilter("ignore")
        if libraries.is_older("torch", "2.5"):
            serialization.add_safe_globals(harmless)
        else:
            scope.enter_context(serialization.safe_globals(harmless))
        yield


def read_shapes(path: Path) -> Shapes:
    """Every tensor's shape by name. For safetensors this needs no torch."""
    if path.suffix not in SAFETENSORS:
        return {name: tuple(tensor.shape) for name, tensor in read_tensors(path).items()}
    with safe_open(path, "numpy") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_vector(path: Path, name: str) -> list[float]:
    """One small floating-point tensor. It needs torch only for a pickle, or for bfloat16."""
    if path.suffix in SAFETENSORS:
        with safe_open(path, "numpy") as file:
            stored = file.get_slice(name).get_dtype()
            if stored in ("F64", "F32", "F16"):
                return file.get_tensor(name).tolist()
        if stored != "BF16":
            raise UsageError(f"{path} is quantised ({stored}). Use the unquantised weights.")
    return read_tensors(path)[name].tolist()


def rename(name: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply (pattern, replacement) rules in turn, then those for the layers inside taming-style blocks."""
    for pattern, replacement in (*rules, *_TAMING_LAYERS):
        name = re.sub(pattern, replacement, name)
    return name


def with_linear_attention(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn attention's 1×1 convolutions into the linear layers that diffusers has."""
    return {
        name: tensor.flatten(1) if ".attentions." in name and tensor.shape[2:] == (1, 1) else tensor
        for name, tensor in tensors.items()
    }


def mismatch(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> str | None:
    """Say how the tensors fail to fit the model, or None if they fit."""
    wanted = model.state_dict()
    if missing := wanted.keys() - tensors.keys():
        return f"it lacks {first_and_count(missing)}"
    for name, tensor in tensors.items():
        if name not in wanted:
            return f"the model has no place for {first_and_count(tensors.keys() - wanted.keys())}"
        if tensor.shape != wanted[name].shape:
            return f"{name} has shape {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}"
    return None


def first_and_count(names: Iterable[str]) -> str:
    """For messages: name the first tensor, and count the rest."""
    first, *rest = sorted(names)
    return f"{first} and {len(rest)} more tensors" if rest else first


def assign_weights(
    model: Any, tensors: Mapping[str, torch.Tensor], device: torch.device | str, dtype: torch.dtype
) -> Any:
    """Give a model that was built on the meta device its weights, ready for inference."""
    placed = {
        name: tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in tensors.items()
    }
    model.load_state_dict(placed, assign=True)
    return model.eval().requires_grad_(False)
