"""Find the samples that several caches have in common, or refuse if they could be paired wrongly.

Caches of one table, or of the same tars, join by row. Others join by key, where keys are names of files.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from ._shard_cache import ShardCache

_FOLDER, _SUFFIXED = 1, 2  # the `key_column` in a folder or a zip, and of an image's second row in a table
_RERUN = "Run the command that made {} again: it encodes only what has changed."


def join(caches: Sequence[ShardCache], extras: int) -> list[np.ndarray]:
    """For each cache, its numbers of the common samples. The last `extras` have a prefix."""
    numbers = [np.arange(len(caches[0]))]
    for place, cache in enumerate(caches[1:], 1):
        partner = max(range(place), key=lambda number: _closeness(caches[number], cache)) if place > 1 else 0
        found = _matching(caches[partner], cache, is_extra=place >= len(caches) - extras)
        numbers.append(np.where(numbers[partner] >= 0, found[numbers[partner]], -1))
    is_common = np.all([each >= 0 for each in numbers], axis=0)
    roots = " and ".join(cache.root for cache in caches)
    if not (count := int(is_common.sum())):
        raise ValueError(f"{roots} have no sample in common. Folders join by their files' names.")
    if lost := [f"{len(cache) - count:,} of {cache.root}" for cache in caches if len(cache) > count]:
        warnings.warn(
            f"{count:,} samples are in every cache. The others are left out: {', '.join(lost)}.", stacklevel=3
        )
    return [each[is_common].astype(np.min_scalar_type(len(cache))) for cache, each in zip(caches, numbers)]


def _closeness(one: ShardCache, other: ShardCache) -> tuple[bool, bool]:
    """Caches of one table join each other first. Only those that read its images see them change."""
    share_rows = bool((_find(one.row_ids["place"], other.row_ids["place"]) >= 0).any())
    return share_rows, share_rows and bool(one.row_ids["images"].any())


def _matching(one: ShardCache, other: ShardCache, *, is_extra: bool) -> np.ndarray:
    """For each sample of `one`, its number in `other`, or -1."""
    has_folder = {_FOLDER} in (one.key_columns, other.key_columns)
    if not (one.has_tables and other.has_tables):
        return _by_key(one, other) if has_folder else _by_key_and_caption(one, other)
    columns = one.key_columns | other.key_columns
    if has_folder and len(columns) > 1:
        return _by_key(one, other)
    if len(columns) == 1 and 0 not in columns:  # the keys are the names of files
        # The folder of an extra cache may have a metadata table of its own.
        has_own_table = is_extra and not np.array_equal(one.row_ids["cells"], other.row_ids["cells"])
        if (has_own_table and not has_folder) or not _closeness(one, other)[0]:
            return _by_key(one, other)
    found = _by(lambda cache: cache.row_ids["place"], one, other)
    if not (is_found := found >= 0).any():
        raise ValueError(
            f"{one.root} and {other.root} are not from the same table or tars, so their samples cannot be "
            "paired. Make each straight from the same data."
        )
    differs = one.row_ids["cells"] != other.row_ids["cells"][found]
    images, other_images = one.row_ids["images"], other.row_ids["images"][found]
    differs = is_found & (differs | ((images != other_images) & (images != 0) & (other_images != 0)))
    if differs.any():
        first = int(differs.argmax())
        older = one if one.shard_of(first).written < other.shard_of(found[first]).written else other
        raise ValueError(
            f"{one.root} and {other.root} were made from different rows: {differs.sum():,} differ, first at "
            f"{one.load(first)[0]['key']}. If the data has changed, {older.root} is the older "
            f"cache. {_RERUN.format('it')} If they are from two tables, give those different names."
        )
    return found


def _by_key(one: ShardCache, other: ShardCache) -> np.ndarray:
    for cache in (cache for cache in (one, other) if _SUFFIXED in cache.key_columns):
        raise ValueError(f"{cache.root} has several rows for an image, so it joins only with its own table.")
    return _by(ShardCache.key_hashes, one, other)


def _by_key_and_caption(one: ShardCache, other: ShardCache) -> np.ndarray:
    """Without tables, the rows are not known. But text features fit any sample that has their caption."""
    found = _by(ShardCache.key_hashes, one, other)
    pairs = (
        (one.load(ours), other.load(theirs)) for ours, theirs in enumerate(found.tolist()) if theirs >= 0
    )
    if not all(bool(a[1].tensors) != bool(b[1].tensors) and a[0]["txt"] == b[0]["txt"] for a, b in pairs):
        without = other if one.has_tables else one
        raise ValueError(f"A join needs the sample tables, which {without.root} lacks. {_RERUN.format('it')}")
    return found


def _by(ids_of: Callable[[ShardCache], np.ndarray], one: ShardCache, other: ShardCache) -> np.ndarray:
    ids = {cache: ids_of(cache) for cache in (one, other)}
    for cache, own in ids.items():
        in_order = np.sort(own)
        if len(repeated := in_order[1:][in_order[1:] == in_order[:-1]]):
            key = cache.load(int((own == repeated[0]).argmax()))[0]["key"]
            raise ValueError(
                f"{cache.root} has the key {key} more than once, so it joins only with a finished cache of "
                f"the same table or tars. {_RERUN.format('it') if not cache.has_tables else ''}"
            )
    return _find(ids[one], ids[other])


def _find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """A position of each wanted value, or -1."""
    if np.array_equal(wanted, among):
        return np.arange(len(wanted))
    # A search for sorted values is several times faster.
    order, other_order, found = wanted.argsort(), among.argsort(), np.empty(len(wanted), np.int64)
    found[order] = other_order[among[other_order].searchsorted(wanted[order]) % len(among)]
    return np.where(among[found] == wanted, found, -1)
