"""Outputs that a job does not cover: those that a trainer would wrongly read, and those that may stay."""

import os
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..atomic import has_entries, is_url
from ..hashes import hash_text
from ..items import Item
from ..messages import NAMES_SHOWN, counted, remarks, some
from . import Cache
from .journal import Entry
from .ownership import UNKNOWN
from .plan import Audit, State

_EXAMPLES = 16  # of the other shares' items, that a share looks at


class Kind(Enum):
    """The most serious comes last. The value completes "3 outputs …", and {} stands for their names."""

    OTHERS = "kept from other lists or patterns, whose own --check audits them: {}"
    UNLISTED = "kept whose input is no longer listed: {}"
    OTHERS_UNSEEN = (
        "kept from other lists or patterns whose folders are not there: {}. Remove any that are outdated."
    )
    OUTDATED = "left from before an --overwrite: {}. The cache is mixed until they are redone or removed."
    UNKNOWN_INPUT = (
        "made by an older featcache that did not record input paths: {}. "
        "Rerun the command that made them, or delete them."
    )
    UNMOUNTED = "whose input is on a disk that is not mounted: {}. Mount it, or remove them."
    UNREACHABLE = "kept whose input cannot be read on its server: {}. Run again when it can, or remove them."
    STRAY = (
        "that a trainer would read, though not of this data set: {}. "
        "Run the same command with --repair, and without --shard, to set them aside."
    )


class Leftover(NamedTuple):
    """An output that is not one of the data set's items."""

    key: str
    kind: Kind
    samples: int = 0  # what an index says of it; 0 if it is not to be in one


def find_leftovers(cache: Cache) -> list[Leftover]:
    data, entries, listing = cache.data, cache.entries, cache.store.listing()
    if listing is None:  # the trainer goes by a list, so it reads no other file
        unlisted = cache.journal.newest(set(np.setdiff1d(entries.key_hashes, data.items.key_hashes).tolist()))
        return [
            Leftover(key, Kind.UNLISTED if entry.output_digest else Kind.OUTDATED)
            for key, entry in unlisted.items()
            if os.path.exists(cache.store.paths(key)[0])
        ]
    keys = sorted(set(_absent(listing, data.items.key_hashes)))
    if not data.partial or not keys:
        return [Leftover(key, Kind.STRAY) for key in keys]
    recorded = cache.journal.newest(set(map(hash_text, keys)))
    digests = set(entries.column("input_digest", data.items.key_hashes).tolist())
    # Files of many samples. One may be cut into several items, and no other data set reads it too.
    archives = {item.path for item in data.items if item.path} if data.inputs.holds_shards else set()
    archive_folders, archive_names = set(map(os.path.dirname, archives)), set(map(os.path.basename, archives))

    def places_of(entry: Entry) -> list[str]:
        """Where its input would be now."""
        if entry.source == data.id or entry.source not in cache.own_ids:
            return [entry.input]
        return [os.path.join(folder, os.path.basename(entry.input)) for folder in archive_folders]

    lost = data.gone_from_server(place for entry in recorded.values() for place in places_of(entry))

    def may_exist(path: str) -> bool:
        return path not in lost if is_url(path) else os.path.lexists(path)

    def repeats_an_item(entry: Entry) -> bool:
        if archives:
            moved_here = entry.source in cache.own_ids and os.path.basename(entry.input) in archive_names
            return entry.input_digest in digests or entry.input in archives or moved_here
        return entry.input_digest in digests and not os.path.lexists(entry.input)  # else it is just a copy

    def kind_of(entry: Entry) -> Kind:
        if entry.source == UNKNOWN:
            return Kind.UNKNOWN_INPUT
        if entry.source == data.id and data.is_remote:
            return Kind.STRAY if entry.input in lost else Kind.UNREACHABLE
        if entry.source == data.id:
            return Kind.UNMOUNTED if _is_unmounted(entry.input) else Kind.STRAY
        if entry.source in cache.own_ids:  # the data has moved, and this pattern may take only part of it
            return Kind.OTHERS if any(map(may_exist, places_of(entry))) else Kind.STRAY
        if may_exist(entry.input):
            return Kind.OTHERS
        folder = os.path.dirname(entry.input)
        is_seen = folder in archive_folders if is_url(folder) else has_entries(folder)
        return Kind.STRAY if is_seen else Kind.OTHERS_UNSEEN

    def judged(entry: Entry) -> Leftover:
        is_valid = entry.output_digest and os.path.exists(cache.store.paths(entry.key)[0])
        # Which shards a file gives is not known while it cannot be read.
        if is_valid and entry.input in archives and data.is_unreachable(entry.input):
            return Leftover(entry.key, Kind.UNREACHABLE, entry.samples)
        kind = kind_of(entry) if is_valid and not repeats_an_item(entry) else Kind.STRAY
        return Leftover(entry.key, kind, 0 if kind == Kind.STRAY else entry.samples)

    return [judged(recorded.get(key) or Entry(key)) for key in keys]


def find_outdated(cache: Cache) -> np.ndarray:
    """The data set's items that the job does not cover, and whose outputs are there but wrong."""
    others = np.setdiff1d(cache.data.listed, cache.covered, assume_unique=True)
    keys = cache.data.items.key_hashes[others]
    counts = cache.entries.counted(keys)
    valid, cancelled = others[counts], others[~counts & np.isin(keys, cache.entries.key_hashes)]

    def wrong(indices: np.ndarray) -> np.ndarray:
        return Audit(cache, indices).where(State.STALE, State.DAMAGED)

    # A share looks at all the others' items only if a few show a change, or each would read the whole set.
    if cache.options.share[1] > 1 and not len(wrong(valid[:: 1 + len(valid) // _EXAMPLES])):
        return wrong(cancelled)
    return wrong(np.union1d(valid, cancelled))


def index_files(cache: Cache, leftovers: list[Leftover], outdated: np.ndarray | None) -> dict[str, bytes]:
    """What the store's index should hold. `outdated` is None if it is not known, as after a stop."""
    data = cache.data
    samples = cache.entries.column("samples", data.items.key_hashes)
    if outdated is not None:
        samples[outdated] = 0
    for index in data.listed[samples[data.listed] > 0].tolist():
        if not all(map(os.path.exists, cache.store.paths(data.items[index].key))):
            samples[index] = 0
    done = data.listed[samples[data.listed] > 0]
    others = [each for each in leftovers if each.samples]
    keys = np.append(
        data.items.key_hashes[done], np.array([hash_text(each.key) for each in others], np.uint64)
    )
    items = chain(data.items.at(done), (Item(each.key) for each in others))
    counts = chain(map(int, samples[done]), (each.samples for each in others))
    finished = zip(items, counts, map(int, cache.entries.column("output_digest", keys)), strict=True)
    complete = outdated is not None and len(done) == len(data.listed)
    return cache.store.index(finished, complete, cache.header.fingerprints)


def set_strays_aside(cache: Cache, leftovers: list[Leftover]) -> list[Leftover]:
    """Gives the other leftovers."""
    strays = sorted((each.key for each in leftovers if each.kind == Kind.STRAY), reverse=True)  # folders last
    staying = [key for key in strays if not cache.store.set_aside(key) and key.endswith("/")]
    cache.store.unlink(strays, (0, 1))
    moved = sorted(set(strays).difference(staying))
    remark(moved, len(moved), "not of this data set, and now set aside as *.stale: {}", warn=False)
    advice = "that a trainer would take for classes, though they hold other files: {}. Move them away."
    remark(staying, len(staying), advice)
    return [each for each in leftovers if each.kind != Kind.STRAY]


def remark_on(leftovers: list[Leftover]) -> None:
    for kind in Kind:
        keys = [each.key for each in leftovers if each.kind == kind]
        remark(keys, len(keys), kind.value, warn=kind != Kind.OTHERS)


def remark(keys: Iterable[str], count: int, text: str, *, warn: bool = True) -> None:
    if count:
        names = some(list(islice(keys, NAMES_SHOWN)), count)
        remarks.append(f"{'Warning: ' * warn}{counted(count, 'output')} {text.format(names)}")


def _absent(keys: Iterable[str], key_hashes: np.ndarray) -> Iterator[str]:
    known, remaining = np.sort(key_hashes), iter(keys)
    while block := list(islice(remaining, 1 << 16)):
        hashes = np.fromiter(map(hash_text, block), np.uint64, len(block))
        yield from (
            block[n] for n in np.flatnonzero(known[known.searchsorted(hashes) % len(known)] != hashes)
        )


def _is_unmounted(path: str) -> bool:
    """Whether the way to an input's folder ends at an empty mount point, or at a link that leads nowhere."""
    nearest = next((folder for folder in Path(path).parents if os.path.lexists(folder)), None)
    return nearest is not None and not os.path.isdir(os.path.dirname(path)) and not has_entries(str(nearest))
