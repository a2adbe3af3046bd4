"""Find and load a pipeline's text side: its tokenizers, and the layers of its text encoders that it reads."""

import inspect
import math
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .. import _libraries, _tokenizers, models
from .._weights import checkpoints, finding
from ..devices import Compute
from ..errors import RunError, UsageError
from ..models import ModelFiles

_VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *_VOCABULARY_FILES,
)
# Causal decoders whose last hidden state is their last layer's output, after a norm.
_LANGUAGE_MODELS = (
    "gemma",
    "gemma2",
    "llama",
    "mistral",
    "qwen2",
    "qwen2_5_vl_text",
    "qwen3",
    "qwen3_vl_text",
)


class TextSide:
    """`encoders` and `tokenizers` (processors too) give each part's files, under its name in the pipeline."""

    def __init__(self, source: str, index: dict[str, Any], revision: str | None) -> None:
        self.name = str(index["_class_name"])
        self.pipeline_class = _class_named("diffusers", self.name, source)
        self._index, self._source, self._revision = index, source, revision
        self._parts = {
            part: entry
            for part, entry in index.items()
            if isinstance(entry, list) and len(entry) == 2 and not any(isinstance(n, int) for n in entry)
        }
        self._classes: dict[str, Any] = {}
        self.encoders: dict[str, ModelFiles] = {}
        self._configs: dict[str, ModelFiles] = {}
        self.tokenizers: dict[str, ModelFiles] = {}

    def fetch_weights(self, *, lazy: bool) -> None:
        """They can be tens of gigabytes, so they are fetched last, after all other checks."""
        for part in self._configs:
            self.encoders[part] = models.locate(self._source, [part], revision=self._revision, lazy=lazy)

    def fetch_all_but_weights(self) -> None:
        for part, (library, class_name) in sorted(self._parts.items()):
            if not class_name or not part.startswith(("text_encoder", "tokenizer", "processor")):
                continue
            if library != "transformers":
                raise UsageError(
                    f"--pipeline does not support {self.name}: its {part} is not a class of transformers."
                )
            self._classes[part] = _class_named("transformers", class_name, self._source)
            if part.startswith("text_encoder"):
                self._configs[part] = models.locate(
                    self._source, [part], kind="config", revision=self._revision
                )
                continue
            names = [f"{part}/{name}" for name in _TOKENIZER_FILES]
            files = finding.locate_optional(self._source, names, self._revision)
            # Without a vocabulary, transformers would build an empty one. ByT5 alone needs none.
            if not files or not (class_name == "ByT5Tokenizer" or files[-1].name in _VOCABULARY_FILES):
                raise UsageError(f"{self._source}/{part} has no vocabulary. Give a complete pipeline.")
            self.tokenizers[part] = ModelFiles(f"{self._source}/{part}", files[0].parent, files)

    def build(self, parts: Mapping[str, Any]) -> Any:
        """Build the pipeline with these parts, and None for all others."""
        arguments = {}
        for name, parameter in inspect.signature(self.pipeline_class).parameters.items():
            if name in self._index and name not in self._parts:
                arguments[name] = self._index[name]
            elif name in self._parts or parameter.default is parameter.empty:
                arguments[name] = parts.get(name)
        if self.name == "HunyuanVideo15Pipeline":  # it cannot be built without one
            with torch.device("meta"):
                arguments["vae"] = import_module("diffusers").AutoencoderKLHunyuanVideo15(layers_per_block=1)
        return self.pipeline_class(**arguments)

    def load_tokenizers(self, *, as_published: bool = True) -> dict[str, Any]:
        """Without `as_published`, they are as the installed pipeline loads them."""
        parts = {
            part: _from_pretrained(self._classes[part], files) for part, files in self.tokenizers.items()
        }
        for part in parts if as_published else ():
            _tokenizers.follow_files(parts[part], self.tokenizers[part])
            if is_clip(parts[part]):
                _tokenizers.fix_clips_text(parts[part])
        return parts

    def configs(self) -> dict[str, tuple[Any, Any]]:
        """Each encoder's class and config."""
        import transformers

        return {
            part: (self._classes[part], _from_pretrained(transformers.AutoConfig, files))
            for part, files in self._configs.items()
        }

    def load_encoders(self, compute: Compute, layers: Mapping[str, int]) -> dict[str, Any]:
        """`layers` says how many layers to load of each language model. Other encoders load whole."""
        classes = self._classes | {part: shortened(self._classes[part], layers[part]) for part in layers}
        self._require_memory(compute, sum(self._count_weights(part, classes[part]) for part in self.encoders))
        encoders = {}
        for part, files in self.encoders.items():
            if classes[part].__name__.endswith("T5EncoderModel"):
                encoders[part] = models.load_t5(files, compute.device, compute.dtype)
                continue
            model = encoders[part] = models.load(classes[part], files, compute.device, compute.dtype)
            # Only hidden states are used. A batch's logits and its key-value cache would take gigabytes.
            model.config.get_text_config().use_cache = False
            if hasattr(model, "lm_head"):
                model.lm_head = nn.Identity()
        return encoders

    def _count_weights(self, part: str, cls: Any) -> int:
        """How many values of this part go to the device."""
        if cls is not self._classes[part]:
            with torch.device("meta"):
                return cls(self.configs()[part][1]).num_parameters()
        paths = (path for path in self.encoders[part].files if path.suffix in (".safetensors", ".bin"))
        return sum(math.prod(shape) for path in paths for shape in checkpoints.read_shapes(path).values())

    def _require_memory(self, compute: Compute, weights: int) -> None:
        """Check before loading: a process that runs out of host memory is killed with no message."""
        needed = compute.dtype.itemsize * weights
        if needed <= compute.memory:
            return
        if compute.dtype != compute.run_dtype:  # the float32 retry, which is optional
            raise MemoryError
        advice = "Pass --dtype bf16, which halves that, or use" if compute.dtype.itemsize > 2 else "Use"
        other = "" if compute.device.type == "cpu" else ", such as --device cpu --dtype bf16"
        raise RunError(
            f"The text encoders of {self.name} need {needed / 1e9:.3g} GB on every rank, and "
            f"{compute.device} has {compute.memory / 1e9:.3g} GB. "
            f"{advice} a device with more memory{other}."
        )


def is_clip(tokenizer: Any) -> bool:
    return type(tokenizer).__name__.startswith("CLIP")


def _from_pretrained(cls: Any, files: ModelFiles) -> Any:
    with _libraries.loading(files.name, "transformers", files.config):
        return cls.from_pretrained(files.path, local_files_only=True, trust_remote_code=False)


def _class_named(library: str, name: str, source: str) -> Any:
    _libraries.require(library)
    module = import_module(library)
    import_module(f"{library}.utils.logging").set_verbosity_error()  # they warn of every long caption
    if not hasattr(module, name):
        raise UsageError(
            f"{source} needs {name}, which {library} {_libraries.installed(library)} lacks. "
            f"If a later version has it, run `pip install -U {library}`."
        )
    return getattr(module, name)


def is_language_model(config: Any) -> bool:
    return config.get_text_config().model_type in _LANGUAGE_MODELS


def shortened(model_class: Any, layers: int) -> Any:
    """A subclass with the first `layers` layers, and no head or vision tower. No other weights are read.

    Its hidden states keep their numbers. The missing ones are None, so that reading one is an error.
    """

    def __init__(self: Any, config: Any, **options: Any) -> None:
        model_class.__init__(self, config, **options)
        path, decoder = next(entry for entry in self.named_modules() if hasattr(entry[1], "embed_tokens"))
        unread = [f"layers.{number}" for number in range(layers, len(decoder.layers))]
        if unread:
            del decoder.layers[layers:]
            decoder.norm = nn.Identity()  # or it would be applied to what is now the last hidden state
            unread.append("norm")
        for parent, name in _modules_outside(self, path):
            if name != "lm_head" or not config.tie_word_embeddings:  # a tied head has no weights of its own
                setattr(parent, name, nn.Identity())
                unread.append(name)
        # Older releases of transformers read a list from the class, and newer ones a set from the model.
        patterns = [rf"(^|\.){name}\." for name in unread]
        patterns += model_class._keys_to_ignore_on_load_unexpected or []
        type(self)._keys_to_ignore_on_load_unexpected = patterns
        vars(self).get("_keys_to_ignore_on_load_unexpected", set()).update(patterns)

    def forward(self: Any, *inputs: Any, **options: Any) -> Any:
        output = model_class.forward(self, *inputs, **options)
        if layers == (whole := self.config.get_text_config().num_hidden_layers):
            return output
        return type(output)(hidden_states=(*output.hidden_states, *[None] * (whole - layers)))

    # transformers looks up many settings by a model's class name and module.
    members = {"__init__": __init__, "forward": forward, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def _modules_outside(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
    """The parent and the name of each module that is neither above nor below the one at `path`."""
    for step in filter(None, path.split(".")):
        yield from [(module, name) for name, _ in module.named_children() if name != step]
        module = getattr(module, step)
