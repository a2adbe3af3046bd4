"""Write tokenizers with small vocabularies, in the files and with the class names of the published ones.

transformers does not save them, as its current version would tidy away the quirks that we must handle.
"""

import json
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content[0].text }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LETTERS = "▁" + string.ascii_letters + string.digits + string.punctuation
_QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_QWEN = {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "eos_token": "<|im_end|>"}
# Two byte-level vocabularies name Llama's class, which is for SentencePiece's.
_LLAMA = {
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "add_bos_token": True,
    "legacy": True,
}
_BYTE_LEVEL: dict[str, dict[str, Any]] = {
    "llama": _LLAMA | {"tokenizer_class": "LlamaTokenizer", "padding_side": "right"},
    "mistral3": _LLAMA | {"tokenizer_class": "LlamaTokenizerFast", "processor_class": "PixtralProcessor"},
    "qwen3_vl": _QWEN | {"processor_class": "Qwen3VLProcessor"},
}


def t5(folder: Path, kind: str, words: Sequence[str]) -> None:
    """UMT5 has one more special token before its unknown token, and does not strip a caption."""
    special = ["<pad>", "</s>", *["<s>"] * (kind == "umt5"), "<unk>"]
    pieces = [(token, 0.0) for token in special] + [(f"▁{word}", -1.0) for word in words]
    tokenizer = Tokenizer(models.Unigram(pieces + [(each, -10.0) for each in _LETTERS], len(special) - 1))
    spaces = Regex(" {2,}")
    steps = [normalizers.Nmt(), normalizers.Strip(left=False), normalizers.Replace(spaces, "▁")]
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace(spaces, " ")] if kind == "umt5" else steps
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.add_special_tokens(special)
    named = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    _write(folder, tokenizer, tokenizer_class="T5Tokenizer", extra_ids=0, model_max_length=512, **named)


def gemma(folder: Path, words: Sequence[str]) -> int:
    """Returns the size of the vocabulary."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>"]
    merges = list(dict.fromkeys((f"▁{word[:end]}", word[end]) for word in words for end in range(len(word))))
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS, *map("".join, merges)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_special_tokens(special)
    return _write(folder, tokenizer, tokenizer_class="GemmaTokenizer", add_bos_token=True)


def byte_level(folder: Path, model_type: str, texts: Sequence[str]) -> int:
    """Llama 3's, Mistral's or Qwen's, with a token for each word of `texts`. Returns its size."""
    settings = _BYTE_LEVEL.get(model_type, _QWEN)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    special = [
        "<pad>",
        "<s>",
        "</s>",
        "<unk>",
        "<|im_start|>",
        "<|im_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
        *["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"] * (model_type == "llama"),
    ]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(show_progress=False, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts, trainer)
    folder.mkdir(parents=True, exist_ok=True)
    if "bos_token" not in settings:
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.model.save(str(folder))  # vocab.json and merges.txt
    else:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    return _write(folder, tokenizer, pad_token="<pad>", **settings)


def _write(folder: Path, tokenizer: Tokenizer, **settings: Any) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    return int(tokenizer.get_vocab_size())
