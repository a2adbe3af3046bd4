"""All that only the caches of an older featcache need. CHANGELOG.md says what their users see."""

import glob
import json
import shutil
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from ..items import Sample, Task
from ..layouts import Contents
from .journal import Entry, Journal

NOW_TREATED = (
    "it is HDR, interlaced, transparent or cropped, which the featcache that began this cache ignored; "
    "pass --overwrite"
)

_ALONE_IN_THEIR_ROOT = ("ddt", "repa", "webdataset", "sd-attention")


def upgraded(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of a record.json, with the keys that an older featcache did not write."""
    if "ready" in record:
        return record
    added: dict[str, Any] = {
        "ready": None,
        "script": "earlier" if any(folder.glob("scripts/*-*")) else "",
        "shares_root": folder.name not in _ALONE_IN_THEIR_ROOT,
    }
    if record["format_version"] == 1 and folder.name == "webdataset":  # Only the index held the facts.
        with suppress(OSError, ValueError, TypeError):
            index = dict(json.loads((folder.parents[1] / "index.json").read_bytes()))
            scaling = index.keys() & {"scaling_factor", "shift_factor", "latent_patch"}
            added["facts"] = {name: index[name] or None for name in scaling}
    return record | added


def markers(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that change no value. They stay in their record, as the journal's names depend on them."""
    return {name: value for name, value in settings.items() if name == "begun_again_by_script"}


def outdated_keys(journal: Journal) -> list[str]:
    """The keys whose entries are cancelled. Their outputs used to stay in place until they were redone."""
    entries = journal.load()
    if entries.are_finished(entries.key_hashes).all():
        return []
    is_finished = {entry.key: bool(entry.output_digest) for entry in journal}
    return [key for key in is_finished if not is_finished[key]]


def remove_old_folders(folder: Path) -> None:
    for name in ("moves", "scripts"):
        shutil.rmtree(folder / name, ignore_errors=True)


def misreading(libraries: dict[str, str], task: Task, sample: Sample | str, stored: Contents, t5: str) -> str:
    """What a featcache that noted no version stored wrongly for a sample of a shard, or "".

    `t5` is the type of the recipe's T5, if it has one.
    """
    if "featcache" in libraries or task.is_whole_item:
        return ""
    if any(bytes(task.kept.get(each, b"")) != stored.get(each, b"") for each in ("txt", "cls", "json")):
        return "an older featcache misread some captions, labels or columns"
    if isinstance(sample, str) or libraries.get("transformers", "").startswith("4."):
        return ""
    from ..models.tokenizers import OTHER_TOKENS, UNKNOWN_TOKENS

    is_wrong = OTHER_TOKENS in sample.notes or (t5 == "umt5" and UNKNOWN_TOKENS in sample.notes)
    return "transformers 5 gave some captions wrong tokens" if is_wrong else ""


def failures(entry: Entry) -> Sequence[Sequence[str]]:
    """The name and the cause of each sample that a shard lacks. Format 1 only counted them."""
    return entry.failures or [[entry.key, "a sample is left out, which --check names"]] * entry.left_out or ()


def lacks_labels(cache: str) -> bool:
    """Whether an older featcache began this cache, and stored samples of class folders without labels."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        if (
            "featcache"
            in json.loads(Path(cache, ".featcache/webdataset/record.json").read_bytes())["libraries"]
        ):
            return False
    for name in sorted(glob.glob("[0-9]*.tar", root_dir=cache)):
        with suppress(tarfile.TarError, OSError), tarfile.open(f"{cache}/{name}") as tar:
            for key, members in groupby(tar, key=lambda member: member.name.partition(".")[0]):
                return "/" in key and not any(member.name == f"{key}.cls" for member in members)
    return False


def models_in(record: dict[str, Any]) -> dict[str, str]:
    """The models' fingerprints in a cache's record. An older index lacks them, as it has no `made_from`."""
    with suppress(TypeError, KeyError, AttributeError):
        return {role: model["fingerprint"] for role, model in record["models"].items()}
    return {}
