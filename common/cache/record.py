"""The record's header: the settings and the weights that a cache was made with."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import atomic
from ..atomic import read_shared
from ..errors import UsageError, cause_of
from ..hashes import hash_text
from ..models import ModelFiles
from ..models.fingerprint import fingerprint, signature

VERSION = "0.2.0"  # of featcache, as in pyproject.toml. A pasted copy has no package to ask.
FORMAT_VERSION = 2
# A setting that holds the hash of the script that began the cache again. So no older entry counts.
BEGUN_AGAIN_BY = "begun_again_by_script"
_LIBRARIES = ("torch", "triton", "diffusers", "transformers", "tokenizers", "ftfy", "pillow", "numpy", "h5py")


@dataclass(frozen=True, kw_only=True)
class Header:
    """The content of record.json."""

    format_version: int = FORMAT_VERSION
    cache_id: str = field(default_factory=lambda: secrets.token_hex(8))
    settings: dict[str, Any]
    models: dict[str, dict[str, str]]
    libraries: dict[str, str]  # for the reader; a new version invalidates nothing
    facts: dict[str, Any] = field(default_factory=dict)  # the store's, such as what its inputs were made from
    # True if the cache began with outputs that had no record. They are compared, not replaced.
    adoption: Any = None

    @classmethod
    def of_run(
        cls,
        settings: Mapping[str, Any],
        models: Mapping[str, ModelFiles],
        facts: dict[str, Any],
        stored: "Header | None",
    ) -> "Header":
        known = (
            {model["signature"]: model["fingerprint"] for model in stored.models.values()} if stored else {}
        )
        described = {}
        for role, files in models.items():
            seen = signature(files)
            content = known.get(seen) or fingerprint(files)
            described[role] = {"name": files.name, "fingerprint": content, "signature": seen}
        return cls(
            settings=json.loads(json.dumps(settings)), models=described, libraries=_versions(), facts=facts
        )

    @classmethod
    def read(cls, folder: Path, *, even_if_damaged: bool = False) -> "Header | None":
        path = folder / "record.json"
        try:
            fields = json.loads(read_shared(path))
            if fields["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path} was written by a newer featcache. Update featcache to use this cache."
                )
            return cls(**fields)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError, KeyError) as error:
            if even_if_damaged:
                return None
            raise UsageError(
                f"{path} is damaged ({cause_of(error)}). Restore it from a copy, remove it to have the "
                "outputs compared and adopted, or pass --overwrite to redo everything."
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

    def is_same(self, wanted: "Header") -> bool:
        return self.generation == wanted.generation and not self.other_facts(wanted)

    def require_same(self, wanted: "Header", root: Path) -> None:
        """Refuse a run that would mix other values into the cache."""
        if self.is_same(wanted):
            return
        before, now = self._described(), wanted._described()
        differences = [
            f"  {name}: {before.get(name, (0, 'not set'))[1]} in the cache, "
            f"{now.get(name, (0, 'not set'))[1]} now"
            for name in {**before, **now}
            if before.get(name, (None,))[0] != now.get(name, (None,))[0]
        ] or self.other_facts(wanted)
        raise UsageError(
            "\n".join([f"The cache in {root} was made with other settings:", *differences])
            + "\nUse those settings or another output folder, or pass --overwrite to redo everything."
        )

    def other_facts(self, wanted: "Header") -> list[str]:
        return [
            f"  its input's {name}: {json.dumps(value):.200} in the cache, {json.dumps(now):.200} now"
            for name, value in self.facts.items()
            if value != (now := wanted.facts.get(name))
        ]

    def _described(self) -> dict[str, tuple[str, str]]:
        """For each setting and model: what is compared, and what is shown."""
        described = {name: (json.dumps(value), json.dumps(value)) for name, value in self.settings.items()}
        for role, model in self.models.items():
            described[role] = (
                model["fingerprint"],
                f"{model['name']} (fingerprint {model['fingerprint'][:8]})",
            )
        return described


def _versions() -> dict[str, str]:
    versions = {"featcache": VERSION}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
