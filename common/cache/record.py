"""record.json: the command, the settings and the models of a cache, and whether it is ready."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import atomic
from ..errors import UsageError, cause_of
from ..hashes import hash_text
from ..models import ModelFiles
from ..models.fingerprint import fingerprint, signature
from ..options import Options

VERSION = "0.2.0"  # of featcache, as in pyproject.toml. A pasted copy has no package to ask.
FORMAT_VERSION = 2
RECORDS = ".featcache"  # the folder, in a cache's root, that holds a folder for each record
_LIBRARIES = ("torch", "triton", "diffusers", "transformers", "tokenizers", "ftfy", "pillow", "numpy", "h5py")


@cache
def _versions() -> dict[str, str]:
    versions = {"featcache": VERSION}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@dataclass(frozen=True, kw_only=True)
class Record:
    """docs/cache.md describes each key."""

    format_version: int = FORMAT_VERSION
    cache_id: str = field(default_factory=lambda: secrets.token_hex(8))
    command: str = ""
    directory: str = ""  # where the command ran
    ready: bool | None = False  # None in a cache from before this key
    counts: dict[str, int] = field(default_factory=dict)  # as they were when a job last began or ended
    indexes: dict[str, str] = field(default_factory=dict)  # a checksum of each, once the cache is ready
    classes: Sequence[str] | None = None  # the subfolders that a trainer numbers for labels
    settings: dict[str, Any]
    choices: dict[str, Any] = field(default_factory=dict)
    models: dict[str, dict[str, str]]
    facts: dict[str, Any] = field(
        default_factory=dict
    )  # the layout's, such as what its inputs were made from
    libraries: dict[str, str] = field(default_factory=lambda: _versions())
    script: str = ""  # the hash of the last script that agreed with the outputs; empty: any is trusted
    shares_root: bool = False
    adoption: Any = None  # true if an older featcache kept an original script's outputs

    @classmethod
    def read(cls, folder: Path, *, even_if_damaged: bool = False) -> Record | None:
        from .migrate import upgraded

        path = folder / "record.json"
        try:
            stored = json.loads(atomic.read_shared(path))
            if stored["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path} was written by a newer featcache. Update featcache to use this cache."
                )
            stored = upgraded(stored, folder)
            return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError, KeyError) as error:
            if even_if_damaged:
                return None
            raise UsageError(
                f"{path} is damaged ({cause_of(error)}). Restore it from a copy, remove it to have the "
                "outputs compared, or pass --overwrite to redo everything."
            ) from None

    def write(self, folder: Path, *, replace: bool = True) -> None:
        atomic.write(folder / "record.json", json.dumps(asdict(self), indent=2).encode(), replace=replace)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {role: model["fingerprint"] for role, model in self.models.items()}

    @property
    def generation(self) -> str:
        """A hash of the settings and the weights, which together decide the values."""
        return f"{hash_text(json.dumps([self.settings, self.fingerprints], sort_keys=True)):016x}"

    def differences(self, wanted: Record) -> list[str]:
        """How a run with the `wanted` record would mix other values into this cache."""
        before, now, absent = self._described(), wanted._described(), ("", "not set")
        pairs = ((name, before.get(name, absent), now.get(name, absent)) for name in {**before, **now})
        return [
            f"{name}: {old[1]} in the cache, {new[1]} now" for name, old, new in pairs if old[0] != new[0]
        ] or [
            f"its input's {name}: {json.dumps(value):.200} in the cache, {json.dumps(other):.200} now"
            for name, value in self.facts.items()
            if value != (other := wanted.facts.get(name))
        ]

    def _described(self) -> dict[str, tuple[str, str]]:
        """For each setting and model: what is compared, and what is shown."""
        described = {name: (json.dumps(value, sort_keys=True),) * 2 for name, value in self.settings.items()}
        for role, model in self.models.items():
            described[role] = (
                model["fingerprint"],
                f"{model['name']} (fingerprint {model['fingerprint'][:8]})",
            )
        return described


def describe_models(models: Mapping[str, ModelFiles], stored: Record | None) -> dict[str, dict[str, str]]:
    """A record's `models`. Files that the `stored` record has seen, and that are untouched, are not read."""
    known = {model["signature"]: model["fingerprint"] for model in stored.models.values()} if stored else {}
    described = {}
    for role, files in models.items():
        seen = signature(files)
        content = known.get(seen) or fingerprint(files)
        described[role] = {"name": files.name, "fingerprint": content, "signature": seen}
    return described


def begun(root: Path, name: str, options: Options) -> Record | None:
    """The record of the cache that this run goes on with, so that a script can keep that cache's settings.

    It is None for a new cache. An --overwrite of all items begins a new one.
    """
    if options.overwrite and options.is_whole_run:
        return None
    return Record.read(root / RECORDS / name, even_if_damaged=True)
