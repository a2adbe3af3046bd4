"""Find and load a pipeline's text side: its tokenizers, and the layers of its text encoders that it reads."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from typing import Any

import psutil
import torch
from torch import nn

from .. import libraries, models
from ..devices import Compute
from ..distributed import Ranks
from ..errors import UsageError
from ..messages import log
from ..models import ModelFiles, finding, tokenizers
from .language_model import decoder_in, is_language_model, move_all_but_layers, shortened

_VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *_VOCABULARY_FILES,
)
_WORKING_BYTES = 2 << 30  # A GPU needs this much beside the weights.


class TextSide:
    """A pipeline's tokenizers and text encoders. Each dict's keys are the pipeline's names for its parts."""

    def __init__(self, source: str, index: dict[str, Any], revision: str | None) -> None:
        self.name = str(index["_class_name"])
        self.pipeline_class = _class_named("diffusers", self.name, source)
        self._index, self._source, self._revision = index, source, revision
        self._parts = {
            part: entry
            for part, entry in index.items()
            if isinstance(entry, list) and len(entry) == 2 and not any(isinstance(n, int) for n in entry)
        }
        self.classes: dict[str, Any] = {}
        self.configs: dict[str, Any] = {}  # of the encoders
        self.tokenizers: dict[str, ModelFiles] = {}  # and processors

    def fetch_all_but_weights(self) -> None:
        """The weights can be tens of gigabytes, so they are fetched last, after all other checks."""
        for part, (library, class_name) in sorted(self._parts.items()):
            if not class_name or not part.startswith(("text_encoder", "tokenizer", "processor")):
                continue
            if library != "transformers":
                raise UsageError(
                    f"--pipeline does not support {self.name}: its {part} is not a class of transformers."
                )
            self.classes[part] = _class_named("transformers", class_name, self._source)
            if part.startswith("text_encoder"):
                config = models.locate(self._source, [part], kind="config", revision=self._revision)
                self.configs[part] = _from_pretrained(self.classes[part].config_class, config)
                continue
            folder = finding.open_folder(self._source, self._revision).under(part)
            files = folder.fetch_existing(_TOKENIZER_FILES)
            # Without a vocabulary, transformers would build an empty one. Only ByT5 needs none.
            if not files or not (class_name == "ByT5Tokenizer" or files[-1].name in _VOCABULARY_FILES):
                raise UsageError(f"{folder.name} has no vocabulary. Give a complete pipeline.")
            self.tokenizers[part] = ModelFiles(folder.name, files[0].parent, files)

    def build(self, parts: Mapping[str, Any]) -> Any:
        """Build the pipeline with these parts, and None for all others."""
        arguments = {}
        for name, parameter in inspect.signature(self.pipeline_class).parameters.items():
            if name in self._index and name not in self._parts:
                arguments[name] = self._index[name]
            elif name in self._parts or parameter.default is parameter.empty:
                arguments[name] = parts.get(name)
        if self.name == "HunyuanVideo15Pipeline":  # It cannot be built without an autoencoder.
            with torch.device("meta"):
                arguments["vae"] = import_module("diffusers").AutoencoderKLHunyuanVideo15(layers_per_block=1)
        return self.pipeline_class(**arguments)

    def load_tokenizers(self, *, as_published: bool = True) -> dict[str, Any]:
        """Load the tokenizers. Without `as_published`, they are as the installed pipeline loads them."""
        parts = {part: _from_pretrained(self.classes[part], files) for part, files in self.tokenizers.items()}
        for part in parts if as_published else ():
            tokenizers.follow_files(parts[part], self.tokenizers[part])
            if is_clip(parts[part]):
                tokenizers.clean_text_for_clip(parts[part])
        return parts

    def load_encoders(
        self, weights: Mapping[str, ModelFiles], compute: Compute, layers: Mapping[str, int]
    ) -> dict[str, Any]:
        """Load the encoders. `layers` says how many layers of each language model. Others load whole."""
        on_host, encoders = self.parts_on_host(compute, layers), {}
        for part, files in weights.items():
            if self.classes[part].__name__.endswith("T5EncoderModel"):
                encoders[part] = models.load_t5(files, compute.device, compute.dtype)
                continue
            device = "cpu" if part in on_host else compute.device
            model = encoders[part] = models.load(self._class_of(part, layers), files, device, compute.dtype)
            # Only hidden states are used. A batch's logits and its key-value cache would take gigabytes.
            model.config.get_text_config().use_cache = False
            if hasattr(model, "lm_head"):
                model.lm_head = nn.Identity()
            if part in on_host:
                log.info(
                    f"{files.name} is too large for {compute.device}, so its layers stay in host memory."
                )
                move_all_but_layers(model, compute.device)
        return encoders

    def parts_on_host(self, compute: Compute, layers: Mapping[str, int]) -> list[str]:
        """List the language models whose layers must stay in host memory. Refuse what cannot fit even so.

        This reads only the configs. A process that runs out of host memory would be killed with no message.
        """
        with torch.device("meta"), libraries.quiet("transformers"):
            empty = {part: self._empty(part, layers) for part in self.configs}
        stacks = {
            part: decoder_in(model)[1].layers
            for part, model in empty.items()
            if is_language_model(model.config)
        }
        whole, in_layers = (
            compute.dtype.itemsize
            * sum(weight.numel() for each in group.values() for weight in each.parameters())
            for group in (empty, stacks)
        )
        host, on_gpu = psutil.virtual_memory().total, compute.device.type == "cuda"
        # Ranks share the pages of the weights' files, but each has its own copy of converted weights.
        is_converted = any(
            getattr(empty[part].config, "torch_dtype", None) != compute.dtype for part in stacks
        )
        on_host = in_layers * (Ranks.from_environment().local_count if is_converted else 1)
        is_retry = (
            compute.dtype != compute.run_dtype
        )  # A batch is being redone in float32, which is optional.
        needs_host = whole + _WORKING_BYTES > compute.memory
        if needs_host and on_gpu and not is_retry and whole - in_layers < compute.memory and on_host < host:
            return list(stacks)
        if whole <= compute.memory:
            return []
        if is_retry:
            raise MemoryError
        advice = "Pass --dtype bf16, which halves that, or use" if compute.dtype.itemsize > 2 else "Use"
        other = ", such as --device cpu --dtype bf16" if on_gpu and whole < host else ""
        no_host = f" Their layers would take {on_host / 1e9:.3g} GB of the host's {host / 1e9:.3g} GB."
        raise UsageError(
            f"The text encoders of {self.name} need {whole / 1e9:.3g} GB on every rank, and "
            f"{compute.device} has {compute.memory / 1e9:.3g} GB.{no_host * (on_gpu and on_host >= host)} "
            f"{advice} a device with more memory{other}."
        )

    def _class_of(self, part: str, layers: Mapping[str, int]) -> Any:
        return shortened(self.classes[part], layers[part]) if part in layers else self.classes[part]

    def _empty(self, part: str, layers: Mapping[str, int]) -> Any:
        """Build an encoder without its weights."""
        cls, config = self._class_of(part, layers), deepcopy(self.configs[part])
        if cls.__name__.endswith("T5EncoderModel"):
            config.tie_word_embeddings = True  # as `load_t5` does
        return cls(config)


def is_clip(tokenizer: Any) -> bool:
    return type(tokenizer).__name__.startswith("CLIP")


def _from_pretrained(cls: Any, files: ModelFiles) -> Any:
    with libraries.loading(files.name, "transformers", files.config):
        return cls.from_pretrained(files.path, local_files_only=True, trust_remote_code=False)


def _class_named(library: str, name: str, source: str) -> Any:
    libraries.require(library)
    module = import_module(library)
    import_module(f"{library}.utils.logging").set_verbosity_error()  # They would warn of every long caption.
    if not hasattr(module, name):
        raise UsageError(
            f"{source} needs {name}, which {library} {libraries.installed(library)} lacks. "
            f"If a later version has it, run `pip install -U {library}`."
        )
    return getattr(module, name)
