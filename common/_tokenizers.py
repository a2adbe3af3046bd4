"""Make a tokenizer give the tokens that its model was published with.

Those are what its tokenizer.json and transformers 4 give. transformers 5 keeps only the vocabulary, and
builds the rest from the class. So HunyuanVideo's loses all spaces, and UMT5's has the wrong unknown token.
"""

from typing import Any

from . import _libraries
from ._weights.finding import ModelFiles

# A sample's note. It also marks the captions that an older featcache stored with the wrong tokens.
OTHER_TOKENS = (
    "Captions stored with the model's published tokens, which the installed pipeline would not give"
)


def follow_files(tokenizer: Any, files: ModelFiles) -> None:
    """Change a loaded tokenizer in place. It keeps its class and its special tokens."""
    import transformers
    from tokenizers import Tokenizer

    if _libraries.is_older("transformers", "5") or (path := files.path / "tokenizer.json") not in files.files:
        return
    published = Tokenizer.from_file(str(path))
    for step in ("model", "normalizer", "pre_tokenizer"):
        setattr(tokenizer.backend_tokenizer, step, getattr(published, step))
    # A processor may load another class than the named one, whose default is the published side.
    named = getattr(transformers, str(files.config.get("tokenizer_class")), None)
    if named and not published.padding and "padding_side" not in files.config:
        tokenizer.padding_side = named.padding_side


def fix_clips_text(tokenizer: Any) -> None:
    """CLIP was trained on ftfy's text, with straight quotation marks. transformers 5 does not apply ftfy."""
    import ftfy

    tokenize = type(tokenizer).__call__

    def fixing(tokenizer: Any, text: str | list[str], **options: Any) -> Any:
        fixed = ftfy.fix_text(text) if isinstance(text, str) else list(map(ftfy.fix_text, text))
        return tokenize(tokenizer, fixed, **options)

    tokenizer.__class__ = type(type(tokenizer).__name__, (type(tokenizer),), {"__call__": fixing})
