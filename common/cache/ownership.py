"""Which data set each output belongs to. One data set's item never replaces another's of the same name.

A data set's id is a hash of its location. A file `moves/<old>-<new>` in the record says that it has moved.
"""

import os
from collections.abc import Iterator
from os.path import basename

import numpy as np

from ..errors import UsageError
from ..hashes import hash_text
from ..items import Item
from . import Cache
from .journal import Entry
from .plan import INPUT_CHANGED, Audit, State, examine

UNKNOWN = 0  # the data set of an entry of format 1
_EXAMPLES = 64  # items looked at, to tell whether a data set has moved


def find_own_ids(cache: Cache) -> set[int]:
    """The ids that this data set has had. It has moved if an input that left its old path is here."""
    data = cache.data
    own = _with_earlier_ids(cache, data.id)
    indices, sources = _recorded(cache, data.listed)
    for source in set(np.unique(sources).tolist()) - own:
        theirs = indices[sources == source]
        examples = list(data.items.at(theirs[:: -(-len(theirs) // _EXAMPLES)]))
        if source == UNKNOWN:  # no path is known, so any unchanged input counts; one output shows nothing
            moved = len(theirs) == 1 or any(examine(cache, item) is not INPUT_CHANGED for item in examples)
        else:
            entries = cache.journal.newest({hash_text(item.key) for item in examples})
            lost = data.gone_from_server(entry.input for entry in entries.values())
            moved = any(
                (path := entries[item.key].input) != data.input_name(item)
                and (path in lost or (os.path.isabs(path) and not os.path.lexists(path)))
                and examine(cache, item).state == State.DONE
                for item in examples
            )
        if moved:
            own |= _with_earlier_ids(cache, source)
    return own


def note_moves(cache: Cache) -> None:
    for old in cache.own_ids - {cache.data.id}:
        (cache.record_folder / "moves").mkdir(exist_ok=True)
        (cache.record_folder / "moves" / f"{old}-{cache.data.id}").touch()


def take_over(cache: Cache) -> Iterator[Entry]:
    """New entries for the items that another data set lists too. Refuses if their inputs differ."""
    recorded, sources = _recorded(cache, cache.covered)
    changed = set()
    for item, finding in Audit(cache, recorded[~np.isin(sources, np.array([*cache.own_ids], np.uint64))]):
        if finding.entry:
            yield finding.entry
        elif finding == INPUT_CHANGED:
            changed.add(hash_text(item.key))
    entries, input_name = cache.journal.newest(changed), cache.data.input_name

    def is_other_input(item: Item) -> bool:
        entry = entries[item.key]
        return entry.source == UNKNOWN or os.path.realpath(entry.input) != os.path.realpath(input_name(item))

    items = (item for item in cache.data.items.at(recorded if entries else ()) if item.key in entries)
    clashes = filter(is_other_input, items)
    if first := next(clashes, None):
        more = f" (and {count:,} more)" if (count := sum(1 for _ in clashes)) else ""
        raise UsageError(
            f"{cache.store.paths(first.key)[0]} was made from {entries[first.key].input or 'another input'}, "
            f"and {input_name(first) or first.name} would replace it{more}. "
            "Give each data set its own output. If they are one data set, remove what they would replace, "
            "or pass --overwrite to redo everything."
        )


def made_from_other_inputs(cache: Cache, unreadable: np.ndarray, *, others_are_read: bool) -> Iterator[Item]:
    """Of items whose inputs cannot be read, those whose outputs are another input's, as when rows shift."""
    entries = cache.journal.newest(set(cache.data.items.key_hashes[unreadable].tolist()))
    for item in cache.data.items.at(unreadable):
        before, now = entries[item.key].input, cache.data.input_name(item)
        # The same name in another folder may be the same file, moved to a disk that is not mounted.
        may_have_moved = entries[item.key].source != cache.data.id or not others_are_read
        if before not in ("", now) and not (may_have_moved and basename(before) == basename(now)):
            yield item


def _with_earlier_ids(cache: Cache, source: int) -> set[int]:
    moves = cache.record_folder.glob(f"moves/[0-9]*-{source}")
    return {source, *(int(path.name.partition("-")[0]) for path in moves)}


def _recorded(cache: Cache, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the items whose entries count, and the data set of each."""
    keys = cache.data.items.key_hashes[indices]
    counted = cache.entries.counted(keys)
    return indices[counted], cache.entries.column("source", keys[counted])
