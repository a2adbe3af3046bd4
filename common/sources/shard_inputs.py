"""Reading a shard as tasks, one for each sample: what the model reads, and what the output keeps."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..errors import BadItem, cause_of
from ..hashes import MAX_INPUT_BYTES, Identity, combine, hash_bytes, hash_text
from ..items import FilePart, Item, Kept, RowId, Source, Task
from ..loop.counters import NO_CAPTION, NO_LABEL
from . import inputs, samples, tables
from .names import MEDIA_EXTENSIONS, listed
from .samples import Packed, Unpacker


class CaptionUnpacker(NamedTuple):
    """Another unpacker's samples, for --caption and --no-images."""

    source: Unpacker
    wanted: samples.Wanted

    def unpack(self, shard: Item) -> Iterator[Packed]:
        for packed in self.source.unpack(shard):
            own = packed.members.get("txt", b"")
            if self.wanted.caption is None or own.decode(samples.encoding_of(own), "replace").strip():
                yield packed
            else:
                packed = samples.with_members(packed, {"txt": os.fsencode(self.wanted.caption)})
                yield packed._replace(notes=("Samples without a caption, which got --caption",))

    def stamp(self, shard: Item) -> int:
        return combine(self.source.stamp(shard), self.wanted.images, repr(self.wanted.caption))

    def digest(self, shard: Item) -> int:
        """Without images it covers just what is read, so another photo changes nothing."""
        if self.wanted.images:
            return combine(self.source.digest(shard), self.wanted.caption)
        read = ((each.key, each.row_id or (), each.members) for each in self.unpack(shard))
        return combine(*(combine(key, *row, *own, *map(hash_bytes, own.values())) for key, row, own in read))


@dataclass(frozen=True, kw_only=True)
class ShardSource(Source):
    """An item without a path, such as the null prompt, is not a shard."""

    unpacker: Unpacker
    reads: Literal["image", "text"] = "image"
    facts: dict[str, Any] = field(default_factory=dict)  # from the indexes of input shards; see `tars.facts`
    # Where threads replace processes, they must not share an unpacker.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    holds_shards = True

    @property
    def choices(self) -> dict[str, Any]:
        return {"images": not isinstance(self.unpacker, CaptionUnpacker) or self.unpacker.wanted.images}

    def tasks(self, item: Item) -> Iterator[Task]:
        return self._unpacked(item) if item.path else super().tasks(item)

    def stamp(self, item: Item) -> int:
        with self._lock:
            return self.unpacker.stamp(item) if item.path else super().stamp(item)

    def digest(self, item: Item) -> int:
        with self._lock:
            return self.unpacker.digest(item) if item.path else super().digest(item)

    def is_unmounted(self, item: Item) -> bool:
        unpacker = self.unpacker
        if isinstance(unpacker, CaptionUnpacker) and unpacker.wanted.images:
            unpacker = unpacker.source
        return bool(item.path) and isinstance(unpacker, tables.TableUnpacker) and unpacker.is_unmounted(item)

    def identity(self, item: Item, when_read: Identity) -> Identity:
        if inputs.is_url(item.path):
            return when_read
        now = Identity(self.digest(item), self.stamp(item))
        if now.stamp != when_read.stamp:
            raise BadItem("it changed while it was being read")
        return now

    def _one_at_a_time(self, shard: Item) -> Iterator[Packed]:
        remaining = None
        while True:
            with self._lock:
                remaining = remaining or iter(self.unpacker.unpack(shard))
                packed = next(remaining, None)
            if packed is None:
                return
            yield packed

    def _unpacked(self, shard: Item) -> Iterator[Task]:
        """Each task waits until the next is read, as the last one must say that it is the last."""
        task, position = None, 0
        try:
            # Only the reader has a copy of a remote file. For a local one, a writer has more time.
            identity = Identity(
                stamp=self.stamp(shard), digest=inputs.is_url(shard.path) and self.digest(shard)
            )
            for packed in self._one_at_a_time(shard):
                if task:
                    yield task
                    position += 1
                item, data, kept = split(shard, packed, self.reads)
                task = Task(item, shard.key, None, position, packed.key, data, kept, identity=identity)
                task.held_bytes = task.bytes_in_memory
                task.row_id = packed.row_id or RowId(hash_text(packed.key), hash_text(packed.key))
                task.notes = (*packed.notes, *_notes(packed, kept, self.reads))
            if task is None:
                raise BadItem("it holds no samples")
        except (BadItem, OSError) as error:
            problem = cause_of(error).removeprefix(f"{shard.path}: ")
            task = Task(shard._replace(problem=problem), shard.key, position=position)
        task.last_of = shard
        yield task


def split(
    shard: Item, packed: Packed, reads: Literal["image", "text"]
) -> tuple[Item, bytes, dict[str, Kept]]:
    """The item and the bytes for `prepare`, and the members that the output keeps."""
    origin = os.path.join(shard.path, packed.key) if shard.members else f"{shard.path}: {packed.key}"
    members, parts = packed.members, getattr(packed.members, "parts", {})
    unchanged = {suffix: part for suffix, (data, part) in parts.items() if members.get(suffix) is data}
    kept: dict[str, Kept] = {**members, **unchanged}
    if members.get("cls", b"").strip() == b"-1":  # a trainer would take it for the last class
        del kept["cls"]
    try:
        if packed.problem:
            raise BadItem(packed.problem)
        if reads == "text":
            return Item("", text=_take_caption(packed, kept), origin=origin), b"", kept
        if not packed.image:
            raise BadItem(
                f"the sample lacks an image (its members: {listed(kept)}; --image-column names one)"
            )
        try:
            _decoded(members.get("txt", b""))
        except BadItem:  # this run does not need it, and a trainer could not read it
            del kept["txt"]
        kept.pop(packed.image, None)
        return Item("", packed.path, origin=origin), members.get(packed.image, b""), kept
    except (BadItem, OSError) as error:
        return Item("", origin=origin, problem=cause_of(error)), b"", {}


def _notes(packed: Packed, kept: dict[str, Kept], reads: str) -> Iterator[str]:
    """What a sample lacks, and what is left out of it."""
    if "txt" in packed.members and "txt" not in kept:
        yield samples.CAPTION_LEFT_OUT
    if not isinstance(caption := kept.get("txt", b""), FilePart) and not caption.strip():
        yield NO_CAPTION
    if isinstance(caption, samples.FirstOfSeveral):
        yield "Lists of captions, of which the first is taken (--caption-column NAME.2 takes the second)"
    if samples.class_number(kept.get("cls")) is None:
        yield NO_LABEL
    if reads == "image" and any(f".{suffix}".endswith(MEDIA_EXTENSIONS) for suffix in kept):
        yield "Warning: samples with a second image or video, which gets no latent"


def _take_caption(packed: Packed, kept: dict[str, Kept]) -> str:
    """The image is kept, so that the latents and text scripts can run in either order."""
    members = packed.members
    kept["txt"] = caption = (
        members["txt"] if "txt" in members else samples.caption_in_json(members, samples.Wanted())
    )
    text = _decoded(caption)
    if packed.path:
        with inputs.open_file(packed.path) as file:  # so that an unreadable video fails only its sample
            kept[packed.image] = video = FilePart(packed.path, 0, file.seek(0, os.SEEK_END))
        if video.size > MAX_INPUT_BYTES:
            raise BadItem("the file is larger than the limit of 1 GiB")
    return text


def _decoded(caption: bytes) -> str:
    if len(caption) > samples.MAX_CAPTION_BYTES:
        raise BadItem(samples.CAPTION_TOO_LONG)
    with suppress(UnicodeError):
        if "\0" not in (text := caption.decode(samples.encoding_of(caption))):
            return text.strip()
    raise BadItem("its caption is not UTF-8, or UTF-16 with a byte-order mark; save it as UTF-8")
