"""Identify a model by the content of its files, whatever their path.

Caches store fingerprints. If the computation changes, every existing cache seems to be from another model.
"""

import json
from pathlib import Path

import xxhash

from ..errors import UsageError, cause_of
from .finding import ModelFiles

# These JSON keys only say where, and by which version of a library, the model was saved.
_IGNORED_KEYS = {
    "_commit_hash",
    "_diffusers_version",
    "_name_or_path",
    "_use_default_values",
    "is_local",
    "local_files_only",
    "name_or_path",
    "special_tokens_map_file",
    "tokenizer_file",
    "transformers_version",
}


def fingerprint(files: ModelFiles) -> str:
    """Hash the files' content to 32 hex digits. This reads every byte."""
    try:
        return xxhash.xxh3_128_hexdigest(b"".join(_digest(path) for path in files.files))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {files.name} ({cause_of(error)}). Fetch it again.") from error


def signature(files: ModelFiles) -> str:
    """Hash the files' paths, sizes and times. While this hash is unchanged, so is the fingerprint."""
    facts = []
    for path in files.files:
        status = path.stat()
        facts.append((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        if path.suffix != ".json":
            hasher = xxhash.xxh3_128()
            while block := file.read(1 << 20):
                hasher.update(block)
            return hasher.digest()
        content = json.load(file)
    if isinstance(content, dict) and path.name != "vocab.json":  # In a vocabulary, every key is a token.
        content = {key: value for key, value in content.items() if key not in _IGNORED_KEYS}
    return xxhash.xxh3_128_digest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
