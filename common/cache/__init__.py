"""A cache on the disk: a layout's outputs, and the record that says what they were made from.

One rule keeps it right at every moment: an output is set aside before it is redone.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from .. import atomic
from ..errors import UsageError
from ..hashes import hash_bytes, hash_text
from ..items import Item, Task
from ..layouts import Contents, Files, files_under
from . import migrate
from .claims import Claim
from .item_list import ItemList
from .journal import Entry, Journal
from .record import RECORDS, Record

NO_ITEMS = np.zeros(0, np.int64)
_ROUNDS = 3  # Jobs that end together all write the index, each again if the journal has grown meanwhile.


class Cache:
    """The cache of these items, as one rank sees it. `record` is there after `attach`."""

    record: Record

    def __init__(self, layout: Files, items: ItemList, subset: tuple[int, int], script: str) -> None:
        self.layout, self.items, self._subset = layout, items, subset
        self.folder = layout.root / RECORDS / layout.name
        self._merged: list[Path] = []  # the records of other lists that this one includes
        if layout.per_list:
            self.folder = self._folder_of_list(self.folder)
        self.out_of_reach: list[str] = []  # from the plan; the index lists them too
        self.claim, self.journal = Claim(self.folder, script), Journal(self.folder, "")

    def attach(self, record: Record, rank: int = 0) -> None:
        """See the outputs and the journal as those of this record. It writes nothing."""
        self.record, self.journal = record, Journal(self.folder, record.generation)
        self.layout.fingerprints = record.fingerprints
        self.layout.attach(record.cache_id, record.generation, self._subset[0] + self._subset[1] * rank)

    def refuse_other_layouts(self) -> None:
        """A new cache must not begin in the folder of another, unless both are made to share one."""
        root, is_new = self.layout.root, not (self.folder / "record.json").exists()
        for folder in sorted(set(self.folder.parent.glob("*")) - {self.folder}) if is_new else ():
            other = Record.read(folder, even_if_damaged=True)
            if other and not (other.shares_root and self.layout.shares_root) and _has_finished(folder, other):
                name = f"--layout {other.settings['layout']}" if "layout" in other.settings else folder.name
                made_by = f" It was made by: {other.command}" if other.command else ""
                raise UsageError(
                    f"{root} holds a cache of {name}, and this run would write {self.layout.name}. "
                    f"Use that cache's layout, or another output folder.{made_by}"
                )

    def refuse_stray_folders(self) -> None:
        """A folder that a trainer would take for a class cannot be set aside if it holds the user's files."""
        root = self.layout.root
        files = {
            f"{name}/{path}" for name in self.layout.stray_classes() for path in files_under(root / name, "")
        }
        if files and (others := files.difference(self.layout.listing())):
            raise UsageError(
                f"A trainer would take a folder in {root} for a class, although it holds files that are not "
                f"this cache's, such as {min(others)}. Move that folder away."
            )

    def read_record(self, *, even_if_damaged: bool) -> Record | None:
        """A run that wrote nothing, as with a wrong checkpoint, binds no other. So its record gives None."""
        stored = Record.read(self.folder, even_if_damaged=even_if_damaged)
        self.layout.attach(stored.cache_id if stored else self.layout.cache_id_on_disk(), "", 0)
        if stored and (
            _has_finished(self.folder, stored)
            or self.layout.has_outputs(self.items)
            or not self.claim.is_alone()
        ):
            self.attach(stored)
            return stored
        return None

    def finished_samples(self, item: Item) -> Iterator[tuple[Task, Contents]]:
        """Each sample of an output: its input, and what is stored of it. It ends if an input is lacking."""
        tasks = self.items.source.tasks(item)
        for name, stored in self.layout.read(item):
            if not (task := next((task for task in tasks if task.name == name), None)):
                return
            yield task, stored

    # Changing it

    def commit(self, entries: list[Entry]) -> None:
        """Record finished items, if this job may still write to the cache."""
        self.claim.verify()
        self.layout.link([entry.key for entry in entries if entry.output_digest])
        self.journal.append(entries)

    def withdraw(self, to_do: np.ndarray, replaced: list[str], kept: list[str]) -> None:
        """Before the items `to_do` are written: say that the cache is not ready, and set outputs aside.

        The outputs with the keys `replaced` go when their new ones are in place. Those `kept` stay aside.
        """
        self._publish(to_do, finished=False)
        self._set_aside(replaced, kept, self._subset)
        if replaced:  # A job that ended meanwhile may have counted them.
            self._publish(to_do, finished=False)

    def begin_again(self, stored: Record | None, wanted: Record) -> None:
        """Set all outputs aside, and only then give the cache its new record. No other job may be at work."""
        if stored:
            replace(stored, ready=False).write(self.folder)
        self.attach(wanted)
        self._write_index(self.items.listed, finished=False)
        keys = {item.key for item in self.layout.with_outputs(self.items)}
        keys.update(self.layout.listing(), (entry.key for entry in self.journal))
        self._set_aside(sorted(keys), [], (0, 1))
        self.layout.prevent_reuse(None)
        wanted.write(self.folder)

    def _set_aside(self, replaced: list[str], kept: list[str], subset: tuple[int, int]) -> None:
        for keys, keep in ((replaced, False), (kept, True)):
            for key in keys:
                self.layout.set_aside(key, keep=keep)
        self.layout.unlink(chain(replaced, kept), subset)
        self.journal.add_at_once(map(Entry, chain(replaced, kept)))

    def tidy_up(self) -> None:
        """Remove what killed jobs have left, and bring a cache of an older featcache up to today's rules."""
        if self.claim.dead:
            paths = (path for item in self.items for path in self.layout.paths(item.key))
            index = (self.layout.root / name for name in self.index(NO_ITEMS, finished=False))
            folders = {str(self.layout.root), str(self.folder), str(self.journal.folder)}
            self.claim.remove_dead(folders.union(map(os.path.dirname, chain(paths, map(str, index)))))
        self.layout.set_up(self._subset)
        if (stored := Record.read(self.folder)) and stored.ready is None:
            self._set_aside(migrate.outdated_keys(self.journal), [], self._subset)
            self.layout.prevent_reuse(None)
        migrate.remove_old_folders(self.folder)
        for folder in self._merged:  # From now on, only this record answers for these outputs.
            Journal(folder, "").add_at_once(Entry(item.key) for item in self.items)
        if self._subset[1] == 1:
            self.journal.compact(len(self.items))

    def close(self, outdated: np.ndarray, *, finished: bool) -> None:
        """Write the index, and say whether the cache is ready. `outdated` items have wrong outputs."""
        keys = self.items.key_hashes[outdated]
        stamps = self.journal.entries.column("output_stamp", keys)
        for _ in range(_ROUNDS):
            size, entries = self.journal.size(), self.journal.load()
            # Another job may have redone some of them meanwhile.
            self._publish(outdated[entries.column("output_stamp", keys) == stamps], finished=finished)
            if size == self.journal.size():
                break

    def _publish(self, outdated: np.ndarray, *, finished: bool) -> None:
        ready = finished and self._is_whole(outdated)
        # The index must be there first. When the cache is not ready, the record says so first.
        indexes = self._write_index(outdated, finished=finished) if ready else {}
        counts = self.journal.load().counts(self.items.key_hashes[self.items.listed])
        self.record = replace(self.record, ready=ready, counts=counts, indexes=indexes)
        if self.record != Record.read(self.folder, even_if_damaged=True):
            self.record.write(self.folder)
        if not ready:
            self._write_index(outdated, finished=finished)

    def _is_whole(self, outdated: np.ndarray) -> bool:
        entries, keys = self.journal.load(), self.items.key_hashes
        is_tried = entries.were_tried(keys).all() and entries.are_finished(keys).any()
        return bool(is_tried and not len(outdated) and not self.layout.input_is_incomplete)

    def _write_index(self, outdated: np.ndarray, *, finished: bool) -> dict[str, str]:
        """Gives a checksum of each file."""
        for name, content in (files := self.index(outdated, finished=finished)).items():
            if not content:
                (self.layout.root / name).unlink(missing_ok=True)
            elif not (self.layout.root / name).is_file() or (self.layout.root / name).read_bytes() != content:
                atomic.write(self.layout.root / name, content)
        return {name: f"{hash_bytes(content):016x}" for name, content in files.items() if content}

    def index(self, outdated: np.ndarray, *, finished: bool) -> dict[str, bytes]:
        """What the layout's index or summary should hold."""

        def outputs() -> Iterator[tuple[Item, int, int]]:
            entries = self.journal.load()
            listed = self.items.at(np.setdiff1d(self.items.listed, outdated))
            for item in chain(listed, map(Item, self.out_of_reach)):
                entry = entries.get(item.key)
                if entry and entry.output_digest and all(map(os.path.exists, self.layout.paths(item.key))):
                    yield item, entry.samples, entry.output_digest

        expected = len(self.items.listed) + len(self.out_of_reach) if finished else None
        return self.layout.index(outputs(), expected, ready=finished and self._is_whole(outdated))

    def _folder_of_list(self, first: Path) -> Path:
        """Among the records under one root, the one that knows any of these outputs, or else a new one."""
        keys = self.items.key_hashes[self.items.listed]
        found = {
            folder: Record.read(folder, even_if_damaged=True)
            for folder in sorted(first.parent.glob(f"{first.name}*"))
        }
        journals = {
            folder: Journal(folder, record.generation if record else "").load()
            for folder, record in found.items()
        }
        known = [folder for folder, entries in journals.items() if entries.are_finished(keys).any()]
        records = [record for folder in known if (record := found[folder])]
        if any(records[0].differences(other) for other in records[1:]):
            raise UsageError(
                f"This list names outputs of caches with different settings: see {known[0]} and {known[1]}. "
                "Split the list, or give its rows new outputs."
            )
        self._merged = known[1:]
        named = keys[keys != hash_text("")]
        if known := known or [
            folder for folder, entries in journals.items() if np.isin(named, entries.key_hashes).any()
        ]:
            return known[0]
        # Keys that are whole paths change when the cache moves, and only their checksums then find them.
        outputs = (Path(entry.key) for entry in Journal(first, "") if entry.key)
        is_taken = any(not path.is_absolute() or path.exists() for path in outputs)
        return first.with_name(f"{first.name}-{self.items.source_id:016x}") if is_taken else first


def _has_finished(folder: Path, record: Record) -> bool:
    return any(entry.output_digest for entry in Journal(folder, record.generation))
