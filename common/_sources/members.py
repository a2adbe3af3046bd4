"""Dividing a sample's members into what the model reads and what the output keeps."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from ..errors import BadItem, cause_of
from ..items import Item, Packed, Unpacker
from . import inputs, samples, tars, trees
from .names import listed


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


class _TarsOrFolders:
    """For a Source without an unpacker: an item with members lies in a folder, and any other is a tar."""

    def unpack(self, shard: Item) -> Iterator[Packed]:
        return self._unpacker(shard).unpack(shard)

    def stamp(self, shard: Item) -> int:
        return self._unpacker(shard).stamp(shard)

    def digest(self, shard: Item) -> int:
        return self._unpacker(shard).digest(shard)

    def _unpacker(self, shard: Item) -> Unpacker:
        wanted = samples.Wanted()
        return trees.TreeUnpacker(trees.FolderTree, wanted) if shard.members else tars.TarUnpacker(wanted)


DEFAULT: Unpacker = _TarsOrFolders()
