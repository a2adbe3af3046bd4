"""What a cache's record says: whether the cache is ready, and what has failed. docs/cache.md describes it."""

from __future__ import annotations

import glob
import json
import os
from contextlib import suppress
from typing import Any

from ._files import reading

Record = dict[str, Any]


def read_record(root: str, name: str) -> Record:
    """It is empty for a cache without a record, such as an original script's."""
    path = os.path.join(root, ".featcache", name, "record.json")
    with reading(path), suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return dict(json.load(file))
    return {}


def require_ready(root: str, name: str, allow_partial: bool) -> None:
    """A cache that does not say whether it is ready is trusted."""
    if not allow_partial and (record := read_record(root, name)).get("ready") is False:
        raise not_ready(root, record)


def not_ready(root: str, record: Record) -> ValueError:
    return ValueError(
        f"The cache in {root} is not ready: its job has not ended, or it covered only a part of the data. "
        f"To train on what is there, pass allow_partial=True. To finish it, run {command_of(record)}"
    )


def command_of(record: Record) -> str:
    """The end of a sentence that tells the user what to run."""
    if not record.get("command"):
        return "the command that made it, without --limit."
    return f"this in {record['directory']}:\n  {record['command']}"


def journal(root: str, name: str) -> dict[str, tuple[bool, list[Any]]]:
    """For each item's key: whether it is finished, and a name for each of its samples that has failed."""
    entries = {}
    for path in sorted(glob.glob(glob.escape(os.path.join(root, ".featcache", name)) + "/journal/*.log")):
        with open(path, "rb") as file:
            for line in file:
                with suppress(ValueError):  # A kill may have torn the line.
                    key, _, _, output_digest, _, _, left_out, *rest = json.loads(line[9:])
                    names = (
                        [name for name, _ in rest[2]] if rest else []
                    )  # An older line has only their count.
                    entries[key] = bool(output_digest), names or [(root, n) for n in range(left_out)]
    return entries
