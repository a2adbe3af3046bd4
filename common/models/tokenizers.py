"""Load tokenizers so that they give the tokens that their models were published with.

Those tokens are what tokenizer.json and transformers 4 give. transformers 5 keeps only the vocabulary, and
builds the rest from the class. There, HunyuanVideo loses all spaces, and UMT5 has the wrong unknown token.
"""

from importlib import import_module
from typing import Any

from .. import libraries
from ..errors import UsageError
from .finding import ModelFiles

# These notes on samples also mark the captions that an older featcache stored with the wrong tokens.
OTHER_TOKENS = (
    "Captions stored with the model's published tokens, which the installed pipeline would not give"
)
UNKNOWN_TOKENS = "Captions with characters that the tokenizer does not know"


def load(files: ModelFiles) -> Any:
    """Load a T5, UMT5 or CLIP tokenizer that pads and truncates on the right."""
    import transformers

    libraries.require("transformers")
    vocabulary = files.files[-1].name
    if vocabulary == "spiece.model":
        try:
            import_module("sentencepiece")
            import_module("google.protobuf")
        except ImportError:
            raise UsageError(
                f"{files.name} has only spiece.model. Run `pip install sentencepiece protobuf`."
            ) from None
    implied = {"spiece.model": "T5Tokenizer", "merges.txt": "CLIPTokenizer"}.get(vocabulary, "AutoTokenizer")
    name = str(files.config.get("tokenizer_class") or implied).removesuffix("Fast")
    options: dict[str, Any] = {"truncation_side": "right"}
    if name == "CLIPTokenizer" and "model_max_length" not in files.config:
        options["model_max_length"] = 77  # CLIP's number of positions
    if name not in ("T5Tokenizer", "CLIPTokenizer"):
        name = "AutoTokenizer"
    elif libraries.is_older("transformers", "5.0"):
        name += "Fast"  # In version 4, the plain name is a Python tokenizer that cannot read tokenizer.json.
    with libraries.loading(f"the tokenizer of {files.name}", "transformers", files.config):
        tokenizer = getattr(transformers, name).from_pretrained(
            files.path, local_files_only=True, trust_remote_code=False, **options
        )
        follow_files(tokenizer, files)
    tokenizer.padding_side = "right"
    return tokenizer


def follow_files(part: Any, files: ModelFiles) -> None:
    """Make a tokenizer, or a processor's, follow tokenizer.json. It keeps its class and special tokens."""
    import transformers
    from tokenizers import Tokenizer

    if libraries.is_older("transformers", "5") or (path := files.path / "tokenizer.json") not in files.files:
        return
    tokenizer, published, config = tokenizer_of(part), Tokenizer.from_file(str(path)), files.config
    for step in ("model", "normalizer", "pre_tokenizer"):
        setattr(tokenizer.backend_tokenizer, step, getattr(published, step))
    # Version 4 lets the class and two settings overrule the file. In 5, a processor may load another class.
    named = getattr(transformers, str(config.get("tokenizer_class")), None) if part is not tokenizer else None
    if named and not published.padding and "padding_side" not in config:
        tokenizer.padding_side = named.padding_side
    if config.get("add_bos_token") and (named or type(tokenizer)).__name__.startswith(("Llama", "Gemma")):
        tokenizer.add_bos_token, tokenizer.add_eos_token = True, bool(config.get("add_eos_token"))
    if config.get("add_prefix_space") and hasattr(published.pre_tokenizer, "add_prefix_space"):
        tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True


def tokenizer_of(part: Any) -> Any:
    """The part itself if it is a tokenizer, or the tokenizer inside it if it is a processor."""
    return getattr(part, "tokenizer", part)


def clean_text_for_clip(tokenizer: Any) -> None:
    """CLIP was trained on ftfy's text, with straight quotation marks. transformers 5 does not apply ftfy."""
    import ftfy

    tokenize = type(tokenizer).__call__

    def fixing(tokenizer: Any, text: str | list[str], **options: Any) -> Any:
        fixed = ftfy.fix_text(text) if isinstance(text, str) else list(map(ftfy.fix_text, text))
        return tokenize(tokenizer, fixed, **options)

    tokenizer.__class__ = type(type(tokenizer).__name__, (type(tokenizer),), {"__call__": fixing})
