"""Find and load a diffusers pipeline's tokenizers and text encoders, and nothing else of it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from .. import _libraries, models
from .._weights import checkpoints, finding
from ..errors import RunError, UsageError
from ..models import ModelFiles
from .language_models import shortened

if TYPE_CHECKING:
    from ..devices import Compute

_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *_VOCABULARIES,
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
        self._configs: dict[str, ModelFiles] = {}
        self.tokenizers: dict[str, ModelFiles] = {}

    @cached_property
    def encoders(self) -> dict[str, ModelFiles]:
        """Tens of gigabytes, so they are fetched last, once nothing else can refuse the pipeline."""
        return {part: models.locate(self._source, [part], revision=self._revision) for part in self._configs}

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
            if not files or not (class_name == "ByT5Tokenizer" or files[-1].name in _VOCABULARIES):
                raise UsageError(f"{self._source}/{part} has no vocabulary. Give a complete pipeline.")
            self.tokenizers[part] = ModelFiles(f"{self._source}/{part}", files[0].parent, files)

    def build(self, parts: Mapping[str, Any]) -> Any:
        """The pipeline with these parts, and None for all others."""
        arguments = {}
        for name, parameter in inspect.signature(self.pipeline_class).parameters.items():
            if name in self._index and name not in self._parts:
                arguments[name] = self._index[name]
            elif name in self._parts or parameter.default is parameter.empty:
                arguments[name] = parts.get(name)
        return self.pipeline_class(**arguments)

    def load_tokenizers(self) -> dict[str, Any]:
        return {part: _from_pretrained(self._classes[part], files) for part, files in self.tokenizers.items()}

    def configs(self) -> dict[str, tuple[Any, Any]]:
        """Each encoder's class and config."""
        import transformers

        return {
            part: (self._classes[part], _from_pretrained(transformers.AutoConfig, files))
            for part, files in self._configs.items()
        }

    def load_encoders(self, compute: Compute, layers: Mapping[str, int]) -> dict[str, Any]:
        """`layers` says how many to load of each language model that is to be shortened."""
        classes = self._classes | {part: shortened(self._classes[part], layers[part]) for part in layers}
        self._require_room(compute, sum(self._weights(part, classes[part]) for part in self.encoders))
        encoders = {}
        for part, files in self.encoders.items():
            if classes[part].__name__.endswith("T5EncoderModel"):
                encoders[part] = models.load_t5(files, compute.device, compute.dtype)
                continue
            model = encoders[part] = models.load(classes[part], files, compute.device, compute.dtype)
            # Only hidden states are used. A batch's logits and its key-value cache would take gigabytes.
            model.config.get_text_config().use_cache = False
            if hasattr(model, "lm_head"):
                model.lm_head = torch.nn.Identity()
        return encoders

    def _weights(self, part: str, cls: Any) -> int:
        """How many values of this part go to the device."""
        if cls is not self._classes[part]:
            with torch.device("meta"):
                return cls(self.configs()[part][1]).num_parameters()
        paths = (path for path in self.encoders[part].files if path.suffix in (".safetensors", ".bin"))
        return sum(math.prod(shape) for path in paths for shape in checkpoints.read_shapes(path).values())

    def _require_room(self, compute: Compute, weights: int) -> None:
        """A CPU that runs out of memory kills the process without a word."""
        needed = compute.dtype.itemsize * weights
        if needed <= compute.memory:
            return
        if compute.dtype != compute.run_dtype:  # the float32 retry, which the loop can do without
            raise MemoryError
        narrower = "Pass --dtype bf16, which halves that, or use" if compute.dtype.itemsize > 2 else "Use"
        other = "" if compute.device.type == "cpu" else ", such as --device cpu --dtype bf16"
        raise RunError(
            f"The text encoders of {self.name} need {needed / 1e9:.3g} GB on every rank, and "
            f"{compute.device} has {compute.memory / 1e9:.3g} GB. "
            f"{narrower} a device with more memory{other}."
        )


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
