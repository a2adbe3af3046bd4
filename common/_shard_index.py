"""index.json: the list of finished shards that readers go by. It is derived from the record."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import atomic
from ._record.journal import Journal
from .items import Item

_NAME = "index.json"
_FORMAT_VERSION = 1


def read(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(atomic._read(folder / _NAME)))
    return {}


def derive(root: Path, shards: Iterable[Item], journal: Journal, facts: dict[str, Any]) -> dict[str, Any]:
    entries = {entry.key: entry for entry in journal}
    done = {key for key, entry in entries.items() if entry.output_digest and (root / key).exists()}
    wanted, numbered = set(), False
    for shard in shards:
        wanted.add(shard.key)
        numbered = bool(shard.members)
    # Tars from an earlier pattern belong to the set. A folder's surplus tars repeat samples of the others.
    listed = done & wanted if numbered else {key for key in done if key in wanted or key.endswith(".tar")}
    return {
        "format_version": _FORMAT_VERSION,
        **facts,
        "complete": wanted <= done and facts.get("complete", True),
        "shards": [{"name": key, "samples": entries[key].samples} for key in sorted(listed)],
    }


def write(root: Path, index: dict[str, Any]) -> None:
    atomic.write(root / _NAME, json.dumps(index, indent=1).encode())
