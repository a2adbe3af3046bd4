"""Make a tokenizer give the tokens that its model was published with.

Those are what its tokenizer.json and transformers 4 give. transformers 5 keeps only the vocabulary, and
builds the rest from the class. So HunyuanVideo's loses all spaces, and UMT5's has the wrong unknown token.
"""

from typing import Any

from .. import libraries
from .finding import ModelFiles

# A sample's note. It also marks the captions that an older featcache stored with the wrong tokens.
OTHER_TOKENS = (
    "Captions stored with the model's published tokens, which the installed pipeline would not give"
)
UNKNOWN_TOKENS = "Captions with characters that the tokenizer does not know"


def follow_files(part: Any, files: ModelFiles) -> None:
    """Change a loaded tokenizer, or a processor's, in place. It keeps its class and its special tokens."""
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
    """A processor holds one."""
    return getattr(part, "tokenizer", part)


def fix_clips_text(tokenizer: Any) -> None:
    """CLIP was trained on ftfy's text, with straight quotation marks. transformers 5 does not apply ftfy."""
    import ftfy

    tokenize = type(tokenizer).__call__

    def fixing(tokenizer: Any, text: str | list[str], **options: Any) -> Any:
        fixed = ftfy.fix_text(text) if isinstance(text, str) else list(map(ftfy.fix_text, text))
        return tokenize(tokenizer, fixed, **options)

    tokenizer.__class__ = type(type(tokenizer).__name__, (type(tokenizer),), {"__call__": fixing})
