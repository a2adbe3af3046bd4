"""The webdataset layout: a tar and its sample table for each shard, and the index.json that readers go by."""

import json
import os
import posixpath
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import xxhash

from .. import atomic, formats
from ..errors import UsageError
from ..hashes import combine, output_stamp
from ..items import FilePart, Item, Kept, Task, Tensors
from . import Contents, Files, Finished, Sink, Written, sample_table
from .sample_table import TEXT_FEATURES, EarlierTable, NewTable

_INDEX = "index.json"
_INDEX_VERSION = 1
_BINDING_FACTS = ("made_from", "scaling_factor", "shift_factor", "latent_patch")


class TarShards(Files):
    """Stores each shard of the source as a tar, whose samples gain their features as members.

    members:  gives what a sample gains, by suffix. It runs in a worker process.
    facts:    go into index.json. Give those of the source.
    scaling:  gives more facts. It is called late, as it may need the model's weights.
    save:     stores a recipe's extras, which are ordinary files.
    """

    unit = "shard"

    def __init__(
        self,
        root: Path,
        *,
        members: Callable[[Tensors], dict[str, bytes]],
        facts: dict[str, Any],
        scaling: Callable[[], dict[str, Any]] = dict,
        save: Callable[[Item, Tensors], bytes] = lambda _, feature: formats.pt(feature),
    ) -> None:
        super().__init__(
            root, "webdataset", save, listing=lambda top: (tar.name for tar in top.glob("[!.]*.[tT][aA][rR]"))
        )
        self.members, self._given_facts, self._scaling = members, facts, scaling
        self.input_is_incomplete = facts.get("complete") is False

    def attach(self, cache_id: str, generation: str, writer: int) -> None:
        self.generation = generation
        self._earlier_tables = lru_cache(maxsize=32)(self._tables_of)  # for more shards than are read at once

    def all_paths(self, key: str) -> list[str]:
        """The table comes first, so that a tar is never set aside without it."""
        return [*map(sample_table.path_of, self.paths(key)), *self.paths(key)]

    def set_aside(self, key: str, *, keep: bool) -> None:
        super().set_aside(key, keep=keep)
        self._earlier_tables.cache_clear()

    @cached_property
    def _facts(self) -> dict[str, Any]:
        return self._given_facts | self._scaling()

    def sink(self, task: Task) -> Sink:
        return super().sink(task) if _is_extra(task.item) else _TarSink(self, task.output)

    def serialise(self, task: Task, feature: Tensors) -> Contents:
        if _is_extra(task.item):
            files = super().serialise(task, feature)
            return {number: formats.with_comment(data, self.fingerprints) for number, data in files.items()}
        return _with_kept(task, task.reused or self.members(feature))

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

    def _tables_of(self, key: str) -> list[EarlierTable]:
        """Those of the shard, and of its copies that were set aside."""
        tar = self.paths(key)[0]
        kept = takewhile(lambda ending: os.path.exists(tar + ending), atomic.kept_endings())
        return [EarlierTable(tar, ending, self.generation) for ending in ("", atomic.OLD_COPY, *kept)]

    def can_lend(self, key: str) -> bool:
        return bool(key) and any(table.keys for table in self._earlier_tables(key))

    def reusable(self, task: Task) -> Contents:
        return next(
            filter(None, (table.features_for(task) for table in self._earlier_tables(task.output))), {}
        )

    def prevent_reuse(self, keys: Iterable[str] | None) -> None:
        names = {sample_table.path_of(key) for key in keys or ()}
        for table in self.root.glob(f"*{sample_table.SUFFIX}*") if names or keys is None else ():
            name, _, ending = table.name.rpartition(sample_table.SUFFIX)
            if name + sample_table.SUFFIX in names or (keys is None and ending):
                table.unlink(missing_ok=True)
        self._earlier_tables.cache_clear()

    def table_fault(self, item: Item, digest: int, *, deep: bool) -> str:
        return "" if _is_extra(item) else sample_table.fault(self.paths(item.key)[0], digest, deep=deep)

    def table_for(self, samples: Iterable[tuple[Task, Contents]], digest: int) -> bytes | None:
        """The table of a finished tar, from its samples. None if they do not give that digest."""
        tar = _Tar(self.generation, lambda piece: None)
        for task, members in samples:
            # A feature that replaced the input's cannot be told from one that was kept.
            is_unclear = not (task.data or task.item.path) and task.kept.keys() & TEXT_FEATURES
            tar.add(task, members, [] if is_unclear else [each for each in members if each not in task.kept])
        found, table = tar.end()
        return table if found == digest else None

    def index(self, finished: Finished, expected: int | None, *, ready: bool) -> dict[str, bytes]:
        shards = sorted((item.key, samples, digest) for item, samples, digest in finished)
        index = {
            "format_version": _INDEX_VERSION,
            **self._facts,
            "made_from": self._facts.get("made_from", {}) | self.fingerprints,
            "complete": len(shards) == expected and not self.input_is_incomplete,
            "shards": [{"name": name, "samples": samples} for name, samples, _ in shards],
            "digests": {name: f"{digest:016x}" for name, _, digest in shards},  # ties each table to its tar
        }
        return {_INDEX: json.dumps(index, indent=1).encode()}

    def index_says(self, name: str, content: bytes) -> bool:
        index, stored = json.loads(content), self._stored_index()
        # An index from before a key was added is still right.
        return all(stored.get(key) == index.get(key) for key in {*stored, "complete", "shards"})

    def facts(self) -> dict[str, Any]:
        return json.loads(json.dumps({name: self._facts.get(name) or None for name in _BINDING_FACTS}))

    def _stored_index(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(atomic.read_shared(self.root / _INDEX)))
        return {}


class _Tar:
    """Turns samples into the bytes of a tar, which go to `write`, and into its sample table."""

    def __init__(self, generation: str, write: Callable[[bytes], object]) -> None:
        self._table, self._write = NewTable(generation), write
        self._hasher, self._size = xxhash.xxh3_64(), 0

    def add(self, task: Task, members: Contents, made: Collection[str]) -> None:
        offsets = {}
        for suffix, data in members.items():
            header = tarfile.TarInfo(f"{task.name}.{suffix}")
            header.size = len(data)
            self._append(header.tobuf())
            offsets[suffix] = self._size
            self._append(data, bytes(-len(data) % tarfile.BLOCKSIZE))
        self._table.add(task, members, offsets, made)

    def end(self) -> tuple[int, bytes]:
        """The tar's digest, and its table."""
        self._append(bytes(2 * tarfile.BLOCKSIZE))
        self._append(bytes(-self._size % tarfile.RECORDSIZE))
        digest = combine(self._hasher.intdigest())
        return digest, self._table.content(self._size, digest)

    def _append(self, *pieces: bytes) -> None:
        for piece in pieces:
            self._hasher.update(piece)
            self._write(piece)
            self._size += len(piece)


class _TarSink(Sink):
    """One tar. Features arrive in any order, and samples are written in the order of the input."""

    def __init__(self, layout: TarShards, key: str) -> None:
        super().__init__(layout, key)
        self._path, self._members = layout.paths(key)[0], layout.members
        self._tar = _Tar(layout.generation, self._write)
        self._waiting: dict[int, tuple[Task, Contents] | None] = {}  # by position
        self._next = 0
        self._left_out: set[str] = set()
        self._pending: atomic.PendingFile | None = None

    def add(self, task: Task, feature: Tensors) -> None:
        made = {suffix: bytes(data) for suffix, data in (task.reused or self._members(feature)).items()}
        # The slot's memory is used again, so its bytes are copied. A file's are read only when they are due.
        task.kept = {
            name: data if isinstance(data, FilePart) else bytes(data) for name, data in task.kept.items()
        }
        self._waiting[task.position], task.reused = (task, made), None
        self._write_waiting()

    def skip(self, task: Task) -> None:
        self._waiting[task.position] = None
        self._left_out.add(task.name)
        self._write_waiting()

    def seal(self) -> Written:
        """A kill may leave the new table beside the old tar. No index lists the shard at that time."""
        assert self._pending
        with atomic.naming(self._path):
            digest, table = self._tar.end()
            stat = self._pending.flush()
            atomic.write_together([sample_table.path_of(self._path)], [table])
            self._pending.rename()
        return Written(digest, output_stamp([stat]), stat.st_size)

    def remove_old_copy(self) -> None:
        """It is kept if it holds a sample that has now failed, whose features may be needed again."""
        if self._left_out and self._left_out & EarlierTable(self._path, atomic.OLD_COPY, "").keys:
            atomic.set_aside(self._layout.all_paths(self._key), keep=True, now_ending=atomic.OLD_COPY)
        super().remove_old_copy()

    def discard(self) -> None:
        if self._pending:
            self._pending.discard()

    def _write_waiting(self) -> None:
        with atomic.naming(self._path):
            while self._next in self._waiting:
                if sample := self._waiting.pop(self._next):
                    task, made = sample
                    self._tar.add(task, _with_kept(task, made), made)
                self._next += 1

    def _write(self, piece: bytes) -> None:
        self._pending = self._pending or atomic.PendingFile(self._path)
        self._pending.file.write(piece)


def _with_kept(task: Task, made: Mapping[str, Kept]) -> Contents:
    """All of a sample's members. New text features take the place of another model's, and nothing else."""
    replaced = TEXT_FEATURES if made.keys() & TEXT_FEATURES else ()
    kept = {suffix: data for suffix, data in task.kept.items() if suffix not in replaced}
    if clash := kept.keys() & made.keys():
        raise UsageError(
            f"{task.item.name} already has a .{min(clash)}, which this run would replace. Run it on the "
            "original data, and join the two caches: ShardDataset(first, extra={'source': second})."
        )
    return {suffix: bytes(data) for suffix, data in {**kept, **made}.items()}


def _sample_name(member: str) -> str:
    folder, base = posixpath.split(member)
    return posixpath.join(folder, base.partition(".")[0])


def _is_extra(item: Item) -> bool:
    """An item with a key and no path, such as the null prompt, is stored as an ordinary file."""
    return bool(item.key) and not item.path
