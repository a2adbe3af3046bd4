"""Find a model's files, and load them with diffusers or transformers. No weight is ever left random."""

from __future__ import annotations

import importlib.util
import json
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import libraries, submodule
from ..errors import UsageError
from . import checkpoints, tokenizers
from .finding import ModelFiles, locate, locate_file, pipeline_index

if TYPE_CHECKING:
    import torch

    from . import llamagen

__getattr__ = partial(submodule, __name__)

__all__ = [
    "ModelFiles",
    "llamagen",
    "load",
    "load_t5",
    "load_tokenizer",
    "locate",
    "locate_file",
    "pipeline_index",
]

_T5_ENCODERS = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel", "mt5": "MT5EncoderModel"}


def load(cls: Any, files: ModelFiles, device: torch.device | str, dtype: torch.dtype, **options: Any) -> Any:
    """Load a diffusers or transformers model for inference. `options` go to from_pretrained.

    Do not cast the result: in fp16, from_pretrained keeps the layers that would overflow in float32.
    """
    library = "transformers" if hasattr(cls, "config_class") else "diffusers"
    libraries.require("torch")
    libraries.require(library)
    _check_class(cls, library, files)
    if library == "transformers" and "rope_parameters" in json.dumps(files.config):
        libraries.require(library, "5.0", files.name)  # version 4 ignores that key, and gives other values
    parts = files.files[1].name.split(".")
    dtype_key = "torch_dtype" if library == "diffusers" or libraries.is_older(library, "4.56") else "dtype"
    options[dtype_key] = dtype
    if library == "transformers":
        options["device_map"] = {"": device}
        if not libraries.is_older(library, "4.53"):  # or a GPU would fetch and run binaries from the hub
            options.setdefault("use_kernels", False)
    with libraries.loading(f"{files.name} as {cls.__name__}", library, files.config):
        model, report = cls.from_pretrained(
            files.path,
            use_safetensors="safetensors" in parts,
            variant=next((part for part in parts if part in ("fp16", "bf16")), None),
            local_files_only=True,
            ignore_mismatched_sizes=True,  # _check_report refuses them, with a better message
            output_loading_info=True,
            **options,
        )
        _check_report(model, library, report, files)
        return model.to(device).eval().requires_grad_(False)


def load_t5(files: ModelFiles, device: torch.device | str, dtype: torch.dtype) -> Any:
    """Load the encoder of a T5, UMT5 or mT5, whichever its config names."""
    name = _T5_ENCODERS.get(files.config.get("model_type", ""))
    if name is None:
        raise UsageError(
            f"{files.name} holds {_describe_class(files)}, not a T5. Give a T5, UMT5 or mT5 model."
        )
    import transformers

    # Checkpoints store the embedding once. Untied, the encoder's copy of it would be left without weights.
    return load(getattr(transformers, name), files, device, dtype, tie_word_embeddings=True)


def load_tokenizer(files: ModelFiles) -> Any:
    """Load a T5, UMT5 or CLIP tokenizer that pads and truncates on the right."""
    import transformers

    libraries.require("transformers")
    vocabulary = files.files[-1].name
    if vocabulary == "spiece.model" and not _importable("sentencepiece", "google.protobuf"):
        raise UsageError(f"{files.name} has only spiece.model. Run `pip install sentencepiece protobuf`.")
    implied = {"spiece.model": "T5Tokenizer", "merges.txt": "CLIPTokenizer"}.get(vocabulary, "AutoTokenizer")
    name = str(files.config.get("tokenizer_class") or implied).removesuffix("Fast")
    options: dict[str, Any] = {"truncation_side": "right", "local_files_only": True}
    if name == "CLIPTokenizer" and "model_max_length" not in files.config:
        options["model_max_length"] = 77  # CLIP's number of positions
    if name not in ("T5Tokenizer", "CLIPTokenizer"):
        name = "AutoTokenizer"
    elif libraries.is_older("transformers", "5.0"):
        name += "Fast"  # there, the plain name is a Python tokenizer that cannot read tokenizer.json
    with libraries.loading(f"the tokenizer of {files.name}", "transformers", files.config):
        tokenizer = getattr(transformers, name).from_pretrained(
            files.path, trust_remote_code=False, **options
        )
        tokenizers.follow_files(tokenizer, files)
    tokenizer.padding_side = "right"
    return tokenizer


def _importable(*modules: str) -> bool:
    try:
        return all(importlib.util.find_spec(module) for module in modules)
    except ModuleNotFoundError:
        return False


def _describe_class(files: ModelFiles) -> str:
    config = files.config
    name = config.get("_class_name") or config.get("model_type")
    return f"a model of type {name}" if name else "a model of no stated class"


def _check_class(cls: Any, library: str, files: ModelFiles) -> None:
    config = files.config
    if library == "diffusers":
        fits = "model_type" not in config and config.get("_class_name", cls.__name__) == cls.__name__
    else:  # a whole CLIP holds its text model as a part
        kinds = {config.get("model_type"), config.get("text_config", {}).get("model_type")}
        fits = cls.config_class.model_type in kinds
    if not fits:
        raise UsageError(
            f"{files.name} holds {_describe_class(files)}. Give a model of class {cls.__name__}."
        )


def _check_report(model: Any, library: str, report: dict[str, Any], files: ModelFiles) -> None:
    """The libraries only warn of these problems, and continue with random weights or with layers left out."""
    # Whole parts that the class does not use, such as T5's decoder, are fine.
    unused = [
        name
        for name in report["unexpected_keys"]
        if hasattr(model, name.removeprefix("text_model.").split(".")[0]) and "position_ids" not in name
    ]
    problems = {
        "lack": report["missing_keys"],
        "have another shape for": [entry[0] for entry in report["mismatched_keys"]],
        "also hold": unused,
    }
    for problem, names in problems.items():
        if names:
            advice = (
                libraries.upgrade_advice(library, files.config)
                or "Give the right model, with its own config.json."
            )
            raise UsageError(
                f"Cannot load {files.name} as {type(model).__name__}: its weights {problem} "
                f"{checkpoints.first_and_count(names)}. {advice}"
            )
