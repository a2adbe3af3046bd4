"""Pair the samples of several caches exactly, or stop and name the cache to run again.

Caches of the same table or tars are paired by row, and others by their files' names. Every sample must be in
every cache, unless it failed there. A pair must come from the same row and the same photo, but text features
fit any photo that has their caption. Each clip of a video is paired with what the others hold of that video.
"""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations, permutations
from typing import Any

import numpy as np

from ._record import command_of, journal
from ._sample_tables import open_table
from ._shard_cache import ShardCache
from ._shard_file import Shard

_FOLDER, _SUFFIXED = 1, 2  # the `key_column` in a folder or a zip, and of an image's second row in a table
# What the tables say about text features and their photo. Unless it is the same, the captions decide.
_SAME, _UNKNOWN, _OTHER_PHOTO = range(3)
_CLIP = re.compile(r"@\d{5,}\)?$")  # ends the name of a clip that has failed
_SOURCE = re.compile("source|src|control|cond|input|ref|before|orig")  # in the name of an extra cache
_CAPTIONS_READ = 256  # when the caches are opened. The others are compared when their samples are read.


class Join:
    """`numbers` holds, for each cache, its numbers of the common samples."""

    def __init__(self, caches: Sequence[ShardCache], allow_partial: bool) -> None:
        self._caches, self.numbers = caches, _common_samples(caches)
        self._doubts: dict[int, np.ndarray] = {}  # for each cache of text, by its own numbers
        self._main = next((place for place, cache in enumerate(caches) if not cache.is_text), 0)
        if len(caches) == 1:
            return
        for place, cache in enumerate(caches):
            if cache.is_text and place != self._main:
                self._doubts[place] = np.full(len(cache), _UNKNOWN, np.uint8)
        for one, other in permutations(range(len(caches)), 2):
            self._compare(one, other)
        for place, doubts in self._doubts.items():
            order = np.random.default_rng(0).permutation(np.flatnonzero(doubts[self.numbers[place]]))
            worst_first = order[np.argsort(doubts[self.numbers[place][order]] == _UNKNOWN, kind="stable")]
            for index in worst_first[:_CAPTIONS_READ]:
                pairs = zip(caches, self.numbers)
                self.check_captions(
                    self.numbers, index, [cache.key_and_caption(int(each[index]))[1] for cache, each in pairs]
                )
        if any(
            np.bincount(each, minlength=len(cache)).min() == 0 for cache, each in zip(caches, self.numbers)
        ):
            self._check_lacking(allow_partial)
        for cache in caches:
            cache.ids.clear()

    def check_captions(self, numbers: Sequence[np.ndarray], index: int, captions: Sequence[str]) -> None:
        """Text features fit a photo that has their caption, whatever else has changed."""
        for place, doubts in self._doubts.items():
            doubt, of_photo = doubts[numbers[place][index]], captions[self._main]
            if doubt != _SAME and captions[place] != of_photo and (of_photo or doubt == _OTHER_PHOTO):
                pair = [(self._caches[each], int(numbers[each][index])) for each in (self._main, place)]
                if doubt == _OTHER_PHOTO:
                    raise _outdated(pair, "was made from different photos")
                raise _outdated(
                    pair,
                    "has different captions, and nothing shows that it is one photo",
                    " If they differ on purpose, delete each cache's *.table.npy, and run both again.",
                )

    def _compare(self, one: int, other: int) -> None:
        ours, theirs = self._caches[one], self._caches[other]

        def agree(name: str) -> tuple[np.ndarray, np.ndarray]:
            """Where this id is known to be equal, and where it is known to differ."""
            a, b = ours.ids[name][self.numbers[one]], theirs.ids[name][self.numbers[other]]
            return (a == b) & (a != 0), (a != b) & (a != 0) & (b != 0)

        def refuse(differs: np.ndarray, what: str, advice: str = "") -> None:
            if differs.any():
                pair = [
                    (self._caches[each], int(self.numbers[each][differs.argmax()])) for each in (one, other)
                ]
                raise _outdated(pair, f"was made from different {what}: {differs.sum():,} differ", advice)

        is_one_row = ours.key_columns != {_FOLDER} and _share_rows(ours, theirs)
        if is_one_row:
            refuse(
                agree("cells")[1] | agree("images")[1],
                "rows",
                " Two different data sets need different names.",
            )
        same_photo, other_photo = agree("glimpse")
        is_comparable = agree("file")[0]
        is_edit = "source" in (ours.index.prompts_see, theirs.index.prompts_see)
        if other_photo.any() and not (theirs.prefix or is_edit) and (ours.is_text or not ours.prefix):
            # The data may have moved between the runs. Then the photo shows up under another name.
            is_comparable |= _find(ours.ids["glimpse"][self.numbers[one]], theirs.ids["glimpse"]) >= 0
        other_photo &= is_comparable
        if ours.index.prompts_see == "source" and not (ours.prefix or theirs.prefix):
            columns = {cache.index.record.get("choices", {}).get("image_column") for cache in (ours, theirs)}
            saw_theirs = same_photo.all() or (is_one_row and len(columns) == 1 and None not in columns)
            if saw_theirs and (sources := [cache for cache in self._caches if _SOURCE.search(cache.prefix)]):
                raise ValueError(
                    f"The prompts in {ours.root} have seen the images of {theirs.root}. If the sources are "
                    f"in {sources[0].root}, as its name in extra= says, make the text from those."
                )
        if one not in self._doubts:
            refuse(other_photo & (other not in self._doubts), "photos")
        elif other not in self._doubts:
            doubts, numbers = self._doubts[one], self.numbers[one]
            doubts[numbers[other_photo & (doubts[numbers] != _SAME)]] = _OTHER_PHOTO
            doubts[numbers[same_photo | is_one_row]] = _SAME

    def _check_lacking(self, allow_partial: bool) -> None:
        """Only failures may be lacking. Then all the caches were given equally many samples."""
        caches, count = self._caches, len(self.numbers[0])
        journals = [journal(cache.root, "webdataset") for cache in caches]
        # A shard that has failed as a whole does not know how many samples it had.
        failed = {name for each in journals for name, (is_done, lost) in each.items() if lost and not is_done}
        given: list[int] = []  # It counts a video once, however many clips it has.
        failures: Counter[Any] = Counter()
        inputs, failed_clips = [cache.inputs() for cache in caches], 0
        for cache, entries, own in zip(caches, journals, inputs):
            given.append(0)
            for shard, held in zip(cache.index.shards, np.diff(own[cache.firsts[:-1]], append=own[-1] + 1)):
                if (name := os.path.relpath(shard.path, cache.root)) not in failed:
                    lost = entries.get(name, (True, []))[1]
                    if lost and cache.index.clips:
                        failed_clips, lost = failed_clips + len(lost), _lost_videos(shard, lost)
                    given[-1] += held + len(lost)
                    # A sample that failed in several caches is lacking only once.
                    for each, times in Counter(lost).items():
                        failures[name, each] = max(failures[name, each], times)
        paired = len(np.unique(inputs[0][self.numbers[0]]))
        of_paired = max(np.isin(own, own[numbers]).sum() for own, numbers in zip(inputs, self.numbers))
        is_lacking = paired + sum(failures.values()) < given[0] or count + failed_clips < of_paired
        sizes = " and ".join(f"{cache.root} has {len(cache):,}" for cache in caches)
        if not allow_partial and (len(set(given)) > 1 or is_lacking):
            by_age = sorted(caches, key=lambda cache: max(shard.written for shard in cache.index.shards))
            raise ValueError(
                f"Only {count:,} samples are in every cache, but {sizes}, and no recorded failures "
                "explain that. If their inputs differ on purpose, as when only one reads videos, "
                "pass allow_partial=True. " + _run_again(by_age)
            )
        warnings.warn(
            f"{count:,} samples are in every cache, and the others are left out: {sizes}.",
            stacklevel=4,
        )


def _lost_videos(shard: Shard, failures: list[str]) -> list[str]:
    """The videos of which this shard has no clip. A failure's name ends with its sample's key."""
    keys = {key.rpartition(b"@")[0].decode(errors="surrogateescape") for key in open_table(shard)[1]["key"]}
    endings = tuple(before + key for key in keys for before in ("/", ": "))
    videos = {_CLIP.sub("", name) for name in failures if _CLIP.search(name)}
    whole = [name for name in failures if not _CLIP.search(name)]
    return whole + [video for video in videos if not video.endswith(endings)]


def _outdated(pair: list[tuple[ShardCache, int]], what: str, advice: str = "") -> ValueError:
    (one, number), (other, _) = pair
    by_age = [cache for cache, _ in sorted(pair, key=lambda each: each[0].shard_of(each[1]).written)]
    return ValueError(
        f"In {one.root} and {other.root}, the sample {one.key_and_caption(number)[0]} {what}.{advice} "
        + _run_again(by_age)
    )


def _run_again(by_age: list[ShardCache]) -> str:
    """A copy has new times, so the other commands are given too."""
    commands = "".join(f"\nFor {cache.root}, run {command_of(cache.index.record)}" for cache in by_age)
    return (
        f"If the data has changed, {by_age[0].root} is the older cache, by its files' times. "
        f"A run encodes only what has changed, so if in doubt, run each.{commands}"
    )


def _common_samples(caches: Sequence[ShardCache]) -> list[np.ndarray]:
    for one, other in combinations(caches, 2):
        if one.prefix == other.prefix and (shared := one.features & other.features):
            raise ValueError(
                f"{one.root} and {other.root} both hold {min(shared)}. For pairs, name one of them: "
                "extra={'source': path}. To train on the samples of both, add two ShardDatasets with +."
            )
    for one, other in permutations(caches, 2):
        if one.index.clips and not other.index.clips and "frames" in other.settings:
            raise ValueError(
                f"{one.root} has several clips of each video, and {other.root} only the first. Give both the "
                "same --clips. For one image that all clips share, cache images without --frames."
            )
        if one.prefix == other.prefix and one.settings.get("flip") and other.settings.get("flip") is False:
            raise ValueError(f"{one.root} was made with --flip, and {other.root} without. Make both alike.")
    order = sorted(range(len(caches)), key=lambda place: not caches[place].index.clips)
    if order != sorted(order):  # Many clips find one video, so their caches go first.
        by_place = dict(zip(order, _common_samples([caches[place] for place in order])))
        rising = by_place[0].argsort(kind="stable")
        return [by_place[place][rising] for place in sorted(order)]
    numbers, has_one_photo = [np.arange(len(caches[0]))], sum(not cache.is_text for cache in caches) == 1
    for place, cache in enumerate(caches[1:], 1):
        partner = next((each for each in range(place) if _share_rows(caches[each], cache)), None)
        found = (
            _by_name(caches[0], cache, has_one_photo)
            if partner is None
            else _by(_places, caches[partner], cache)
        )
        numbers.append(np.where(numbers[partner or 0] >= 0, found[numbers[partner or 0]], -1))
    if not (is_common := np.all([each >= 0 for each in numbers], axis=0)).any():
        roots = " and ".join(cache.root for cache in caches)
        raise ValueError(f"{roots} have no sample in common. Folders join by their files' names.")
    return [each[is_common].astype(np.min_scalar_type(len(cache))) for cache, each in zip(caches, numbers)]


def _places(cache: ShardCache) -> np.ndarray:
    return cache.ids["place"]


def _name_files_alike(one: ShardCache, other: ShardCache) -> bool:
    """Whether both caches' keys are paths from one column of a table, or from a folder."""
    return len(columns := one.key_columns | other.key_columns) == 1 and 0 not in columns


def _share_rows(one: ShardCache, other: ShardCache) -> bool:
    """Whether they are from the same tables, tars or zips. Two folders may each have a metadata.csv."""
    if not (one.has_tables and other.has_tables and (_find(_places(one), _places(other)) >= 0).any()):
        return False
    if not _name_files_alike(one, other) or np.array_equal(one.ids["cells"], other.ids["cells"]):
        return True
    if one.ids["file"].any() and other.ids["file"].any():
        return bool((_find(one.ids["file"], other.ids["file"])[one.ids["file"] != 0] >= 0).any())
    # Older sample tables do not name the files. Only an extra cache of photos may then have its own table.
    return not any(cache.prefix and not cache.is_text for cache in (one, other))


def _by_name(one: ShardCache, other: ShardCache, has_one_photo: bool) -> np.ndarray:
    """For each sample of `one`, its number in `other`, or -1. Equal captions cannot pair two photos."""
    has_folder = {_FOLDER} in (one.key_columns, other.key_columns)
    for cache in (one, other):
        if not (cache.has_tables or has_folder or (has_one_photo and _has_text_for_captions(one, other))):
            command = command_of(cache.index.record)
            raise ValueError(f"A join needs the sample tables, which {cache.root} lacks. Run {command}")
    if one.has_tables and other.has_tables and not (has_folder or _name_files_alike(one, other)):
        raise ValueError(
            f"{one.root} and {other.root} are not from the same table or tars, so their samples cannot be "
            "paired. Make each straight from the same data."
        )
    if suffixed := [cache.root for cache in (one, other) if _SUFFIXED in cache.key_columns]:
        raise ValueError(f"{suffixed[0]} has several rows for an image, so it joins only with its own table.")
    return _by(ShardCache.key_hashes, one, other)


def _has_text_for_captions(one: ShardCache, other: ShardCache) -> bool:
    """Without tables, the rows are not known. But text features fit any sample that has their caption."""
    if one.is_text == other.is_text:
        return False
    pairs = enumerate(_by(ShardCache.key_hashes, one, other).tolist())
    return all(one.key_and_caption(a) == other.key_and_caption(b) for a, b in pairs if b >= 0)


def _by(ids_of: Callable[[ShardCache], np.ndarray], one: ShardCache, other: ShardCache) -> np.ndarray:
    ids = {cache: ids_of(cache) for cache in (one, other)}
    if other.index.clips:
        if one.index.clips != other.index.clips:
            raise ValueError(f"The clips in {one.root} and {other.root} differ in --fps. Make both alike.")
        ids = {cache: own + cache.first_frames() for cache, own in ids.items()}
    for cache, own in ids.items():
        is_by_video = cache.index.clips and not other.index.clips
        in_order = np.sort(own[np.diff(cache.inputs(), prepend=-1) > 0] if is_by_video else own)
        if len(repeated := in_order[1:][in_order[1:] == in_order[:-1]]):
            key = cache.key_and_caption(int((own == repeated[0]).argmax()))[0]
            advice = (
                "" if cache.has_tables else f" To add its sample tables, run {command_of(cache.index.record)}"
            )
            raise ValueError(
                f"{cache.root} has the key {key} more than once, so it joins only with a finished cache of "
                f"the same table or tars.{advice}"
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
