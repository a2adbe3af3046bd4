"""Reading a shard as tasks, one for each sample: what the model reads, and what the output keeps."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from .._disk.identity import Identity
from .._tasks import Inputs, Task
from ..errors import BadItem, cause_of
from ..items import Item, Packed, Unpacker
from . import inputs, samples, tars, trees
from .names import listed


class ShardInputs(Inputs):
    """An item without a path, such as the null prompt, is not a shard."""

    are_shards = True

    def __init__(
        self, unpacker: Unpacker | None, reads: Literal["image", "text"], feature_bytes: int
    ) -> None:
        self._given, self._reads = unpacker, reads
        # A tar is written in order, so a feature may wait in memory. Several writers share that load.
        self._waiting_bytes = feature_bytes // 4

    def tasks(self, item: Item) -> Iterator[Task]:
        return self._unpacked(item) if item.path else super().tasks(item)

    def stamp(self, item: Item) -> int:
        return self._unpacker(item).stamp(item) if item.path else super().stamp(item)

    def digest(self, item: Item) -> int:
        return self._unpacker(item).digest(item) if item.path else super().digest(item)

    def identity(self, item: Item, when_read: Identity) -> Identity:
        now = Identity(self.digest(item), self.stamp(item))
        if now.stamp != when_read.stamp:
            raise BadItem("it changed while it was being read")
        return now

    def _unpacker(self, shard: Item) -> Unpacker:
        """In a Source without an unpacker, an item with members lies in a folder, and any other is a tar."""
        if self._given is not None:
            return self._given
        wanted = samples.Wanted()
        return trees.TreeUnpacker(trees.FolderTree, wanted) if shard.members else tars.TarUnpacker(wanted)

    def _unpacked(self, shard: Item) -> Iterator[Task]:
        """Each task waits until the next is read, as the last one must say that it is the last."""
        task, position = None, 0
        try:
            identity = Identity(stamp=self.stamp(shard))
            for packed in self._unpacker(shard).unpack(shard):
                if task:
                    yield task
                    position += 1
                item, data, kept = split(shard, packed, self._reads)
                held = self._waiting_bytes + sum(map(len, kept.values()))
                task = Task(item, shard.key, None, position, packed.key, data, dict(kept), held, identity)
            if task is None:
                raise BadItem("it holds no samples")
        except (BadItem, OSError) as error:
            problem = cause_of(error).removeprefix(f"{shard.path}: ")
            task = Task(shard._replace(problem=problem), shard.key, position=position)
        task.ends = shard
        yield task


def split(
    shard: Item, packed: Packed, reads: Literal["image", "text"]
) -> tuple[Item, bytes, dict[str, bytes]]:
    """The item and the bytes for `prepare`, and the members that the output keeps."""
    origin = os.path.join(shard.path, packed.key) if shard.members else f"{shard.path}: {packed.key}"
    if packed.problem:
        return Item("", origin=origin, problem=packed.problem), b"", {}
    kept = dict(packed.members)
    try:
        if reads == "text":
            return Item("", text=_take_caption(packed, kept), origin=origin), b"", kept
        return Item("", packed.path, origin=origin), _take_image(packed, kept), kept
    except (BadItem, OSError) as error:
        return Item("", origin=origin, problem=cause_of(error)), b"", {}


def _take_image(packed: Packed, kept: dict[str, bytes]) -> bytes:
    if not packed.image:
        raise BadItem(f"the sample lacks an image (its members: {listed(kept)}; --image-column names one)")
    _decoded(kept.get("txt", b""))  # fail now, and not when the trainer reads the caption
    return kept.pop(packed.image, b"")


def _take_caption(packed: Packed, kept: dict[str, bytes]) -> str:
    """The image is kept, so that the latents and text scripts can run in either order."""
    if "txt" not in kept:
        kept["txt"] = samples.caption_in_json(kept, samples.Wanted())
    caption = _decoded(kept["txt"])
    if packed.path:
        kept[packed.image] = inputs.read(packed.path)
    kept.pop("pooled.npy", None)  # it came from another text model
    return caption


def _decoded(caption: bytes) -> str:
    if len(caption) > samples.MAX_CAPTION_BYTES:
        raise BadItem(samples.CAPTION_TOO_LONG)
    with suppress(UnicodeError):
        if "\0" not in (text := caption.decode(samples.encoding_of(caption))):
            return text.strip()
    raise BadItem("its caption is not UTF-8, or UTF-16 with a byte-order mark; save it as UTF-8")
