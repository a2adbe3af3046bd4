"""The store of WebDataset tars, and the index.json that readers go by."""

import json
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import xxhash

from .._disk import files
from .._disk.identity import combine, output_stamp
from .._tasks import Task
from ..items import Item, Tensors
from .files import Contents, FileStore, Save, Sink, Written

_INDEX = "index.json"
_INDEX_VERSION = 1
_BINDING_FACTS = ("made_from", "scaling_factor", "shift_factor", "latent_patch")


class ShardStore(FileStore):
    """See `TarShards` for the arguments."""

    unit = "shard"
    adoptable = False

    def __init__(
        self,
        root: Path,
        save: Save,
        reads: Literal["image", "text"],
        members: Callable[[Tensors], dict[str, bytes]],
        facts: dict[str, Any],
    ) -> None:
        super().__init__(root, save)
        self.reads, self._members, self._facts = reads, members, facts
        self.has_index = True

    def sink(self, task: Task) -> Sink:
        return super().sink(task) if _is_extra(task.item) else _TarSink(self, task.output)

    def serialise(self, task: Task, feature: Tensors) -> Contents:
        if _is_extra(task.item):
            return super().serialise(task, feature)
        return {suffix: bytes(data) for suffix, data in task.kept.items()} | self._members(feature)

    def read(self, item: Item) -> Iterator[tuple[str, Contents]]:
        return super().read(item) if _is_extra(item) else self._samples_in(item.key)

    def _samples_in(self, key: str) -> Iterator[tuple[str, Contents]]:
        with tarfile.open(self.paths(key)[0]) as tar:
            for name, headers in groupby(tar, key=lambda header: _sample_name(header.name)):
                members = ((header.name[len(name) + 1 :], tar.extractfile(header)) for header in headers)
                yield name, {suffix: file.read() for suffix, file in members if file}

    def parse(self, contents: Contents) -> Tensors:
        """The tensor of a .npy is named after its suffix."""
        return {
            suffix.removesuffix(".npy") if suffix.endswith(".npy") else name: tensor
            for suffix, data in contents.items()
            if suffix.endswith((".npy", ".safetensors"))
            for name, tensor in self.load(data).items()
        }

    def listing(self) -> Iterable[str]:
        return [path.name for path in self.root.glob("[!.]*.tar")]

    def index(
        self, finished: Iterable[tuple[Item, int]], complete: bool, models: dict[str, str]
    ) -> dict[str, bytes]:
        shards = sorted((item.key, samples) for item, samples in finished)
        index = {
            "format_version": _INDEX_VERSION,
            **self._facts,
            "made_from": self._facts.get("made_from", {}) | models,
            "complete": complete and self._facts.get("complete", True),
            "shards": [{"name": name, "samples": samples} for name, samples in shards],
        }
        return {_INDEX: json.dumps(index, indent=1).encode()}

    def index_says(self, name: str, content: bytes) -> bool:
        index, stored = json.loads(content), self._stored_index()
        # An index from before a key was added is still right.
        return all(stored.get(key) == index.get(key) for key in {*stored, "complete", "shards"})

    def facts(self) -> dict[str, Any]:
        return json.loads(json.dumps({name: self._facts.get(name) or None for name in _BINDING_FACTS}))

    def facts_on_disk(self) -> dict[str, Any]:
        return {
            name: value or None for name, value in self._stored_index().items() if name in _BINDING_FACTS[1:]
        }

    def _stored_index(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(files.read_shared(self.root / _INDEX)))
        return {}


class _TarSink(Sink):
    """One tar. Features arrive in any order, and samples are written in the order of the input."""

    def __init__(self, store: ShardStore, key: str) -> None:
        super().__init__(store, key)
        self._hasher = xxhash.xxh3_64()
        self._waiting: dict[int, tuple[str, Contents]] = {}  # by position
        self._next = 0
        self._pending: files.PendingFile | None = None

    def add(self, task: Task, feature: Tensors) -> None:
        self._take(task, self._store.serialise(task, feature))

    def skip(self, task: Task) -> None:
        self._take(task, {})

    def seal(self) -> Written:
        assert self._pending
        end = self._pending.file.tell() + 2 * tarfile.BLOCKSIZE
        self._append(bytes(2 * tarfile.BLOCKSIZE + -end % tarfile.RECORDSIZE))
        with files.naming(self._pending.path):
            stat = self._pending.seal()
        return Written(combine(self._hasher.intdigest()), output_stamp([stat]), stat.st_size)

    def discard(self) -> None:
        if self._pending:
            self._pending.discard()

    def _take(self, task: Task, members: Contents) -> None:
        self._waiting[task.position] = task.name, members
        while self._next in self._waiting:
            name, members = self._waiting.pop(self._next)
            for suffix, data in members.items():
                header = tarfile.TarInfo(f"{name}.{suffix}")
                header.size = len(data)
                self._append(header.tobuf(), data, bytes(-len(data) % tarfile.BLOCKSIZE))
            self._next += 1

    def _append(self, *pieces: bytes) -> None:
        with files.naming(path := self._store.paths(self._key)[0]):
            self._pending = self._pending or files.PendingFile(path)
            for piece in pieces:
                self._hasher.update(piece)
                self._pending.file.write(piece)


def _sample_name(member: str) -> str:
    folder, base = posixpath.split(member)
    return posixpath.join(folder, base.partition(".")[0])


def _is_extra(item: Item) -> bool:
    """An item with a key and no path, such as the null prompt, is stored as an ordinary file."""
    return bool(item.key) and not item.path
