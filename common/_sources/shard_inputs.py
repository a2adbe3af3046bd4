"""Reading a shard as tasks, one for each of its samples."""

from collections.abc import Iterator
from typing import Literal

from .._disk.identity import Identity
from .._tasks import Inputs, Task
from ..errors import BadItem, cause_of
from ..items import Item, Unpacker
from .members import DEFAULT, split


class ShardInputs(Inputs):
    """An item without a path, such as the null prompt, is not a shard."""

    are_shards = True

    def __init__(
        self, unpacker: Unpacker | None, reads: Literal["image", "text"], feature_bytes: int
    ) -> None:
        self._unpacker, self._reads = unpacker or DEFAULT, reads
        # A tar is written in order, so a feature may wait in memory. Several writers share that load.
        self._waiting_bytes = feature_bytes // 4

    def tasks(self, item: Item) -> Iterator[Task]:
        return self._unpacked(item) if item.path else super().tasks(item)

    def stamp(self, item: Item) -> int:
        return self._unpacker.stamp(item) if item.path else super().stamp(item)

    def digest(self, item: Item) -> int:
        return self._unpacker.digest(item) if item.path else super().digest(item)

    def identity(self, item: Item, when_read: Identity) -> Identity:
        now = Identity(self.digest(item), self.stamp(item))
        if now.stamp != when_read.stamp:
            raise BadItem("it changed while it was being read")
        return now

    def _unpacked(self, shard: Item) -> Iterator[Task]:
        """Each task waits until the next is read, as the last one must say that it is the last."""
        task, position = None, 0
        try:
            identity = Identity(stamp=self.stamp(shard))
            for packed in self._unpacker.unpack(shard):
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
