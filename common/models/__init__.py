"""Find a model's files, and load them with diffusers or transformers. No weight is ever left random."""

from __future__ import annotations

import json
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import libraries, submodule
from ..errors import UsageError
from .finding import ModelFiles, locate, locate_file, pipeline_class, pipeline_index  # noqa: F401

if TYPE_CHECKING:
    import torch

    from . import checkpoints, finding, image_encoder, llamagen, single_file, tokenizers  # noqa: F401

__getattr__ = partial(submodule, __name__)


def load(cls: Any, files: ModelFiles, device: torch.device | str, dtype: torch.dtype, **options: Any) -> Any:
    """Load a diffusers or transformers model for inference. `options` go to from_pretrained.

    Do not cast the result: in fp16, from_pretrained keeps the layers that would overflow in float32.
    """
    library = "transformers" if hasattr(cls, "config_class") else "diffusers"
    libraries.require("torch")
    libraries.require(library)
    _check_class(cls, library, files)
    options["torch_dtype" if library == "diffusers" or libraries.is_older(library, "4.56") else "dtype"] = (
        dtype
    )
    if library == "transformers":
        options["device_map"] = {"": device}
        if "rope_parameters" in json.dumps(files.config):
            libraries.require(library, "5.0", files.name)  # Version 4 ignores that key, and computes wrongly.
        if not libraries.is_older(library, "4.53"):  # On a GPU, it would fetch and run binaries from the hub.
            options.setdefault("use_kernels", False)
    name_parts = files.files[1].name.split(".")
    with libraries.loading(f"{files.name} as {cls.__name__}", library, files.config):
        model, report = cls.from_pretrained(
            files.path,
            use_safetensors="safetensors" in name_parts,
            variant=next((part for part in name_parts if part in ("fp16", "bf16")), None),
            local_files_only=True,
            ignore_mismatched_sizes=True,  # _check_report refuses them, with a better message.
            output_loading_info=True,
            **options,
        )
        _check_report(model, library, report, files)
        return model.to(device).eval().requires_grad_(False)


def load_t5(files: ModelFiles, device: torch.device | str, dtype: torch.dtype) -> Any:
    """Load the encoder of a T5, UMT5 or mT5, whichever its config names."""
    import transformers

    others = {"umt5": "UMT5EncoderModel", "mt5": "MT5EncoderModel"}
    cls = getattr(transformers, others.get(files.config.get("model_type", ""), "T5EncoderModel"))
    # Checkpoints store the embedding once. Untied, the encoder's copy of it would be left without weights.
    return load(cls, files, device, dtype, tie_word_embeddings=True)


def describe_mismatch(missing: Collection[str], misshapen: Collection[str], unused: Collection[str]) -> str:
    """Say how stored weights fail to fit a model, given the tensors' names. Return "" if they fit."""
    for problem, names in {"lack": missing, "have another shape for": misshapen, "also hold": unused}.items():
        if names:
            others = f" and {len(names) - 1} more tensors" if len(names) > 1 else ""
            return f"its weights {problem} {min(names)}{others}"
    return ""


def _check_class(cls: Any, library: str, files: ModelFiles) -> None:
    config = files.config
    if library == "diffusers":
        fits = "model_type" not in config and config.get("_class_name", cls.__name__) == cls.__name__
    else:  # A whole CLIP holds its text model as a part.
        kinds = {config.get("model_type"), config.get("text_config", {}).get("model_type")}
        fits = cls.config_class.model_type in kinds
    if not fits:
        kind = config.get("_class_name") or config.get("model_type") or "unknown"
        raise UsageError(f"{files.name} holds a model of type {kind}. Give a model of class {cls.__name__}.")


def _check_report(model: Any, library: str, report: dict[str, Any], files: ModelFiles) -> None:
    """The libraries only warn of these problems, and continue with random weights or with layers left out."""
    # The weights may hold whole parts that the class does not use, such as T5's decoder.
    unused = [
        name
        for name in report["unexpected_keys"]
        if hasattr(model, name.removeprefix("text_model.").split(".")[0]) and "position_ids" not in name
    ]
    misshapen = [entry[0] for entry in report["mismatched_keys"]]
    if problem := describe_mismatch(report["missing_keys"], misshapen, unused):
        advice = (
            libraries.upgrade_advice(library, files.config) or "Give the right model, with its own config."
        )
        raise UsageError(f"Cannot load {files.name} as {type(model).__name__}: {problem}. {advice}")
