"""A data set, its store and its record, as one rank sees them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..distributed import Ranks
from ..errors import RunError, UsageError
from ..hashes import hash_text
from ..items import Item, Task
from ..layouts import Contents
from ..options import Options
from ..recipe import Recipe
from .claims import Claim
from .dataset import DataSet
from .journal import Entries, Entry, Journal
from .record import BEGUN_AGAIN_BY, FORMAT_VERSION, Header
from .scripts import Scripts

MOST_FETCHED = 8  # inputs from a server that a rank's workers hold at once, on the temporary disk


class Cache:
    """`header` is there after `attach`. `code` is the hash of the running script."""

    header: Header

    def __init__(self, recipe: Recipe, options: Options, ranks: Ranks, code: str) -> None:
        self.recipe, self.options, self.ranks = recipe, options, ranks
        self.store = recipe.layout.open()
        self.data = DataSet(recipe, self.store, [*filter(None, (options.clean_list, options.preview))])
        self.audit_workers = min(ranks.cores, 32) if options.num_workers is None else options.num_workers
        if self.data.is_remote:
            self.audit_workers = min(self.audit_workers, MOST_FETCHED)
        self.covered = self.data.indices(options.share, options.limit)  # by this job, over all its ranks
        self.own_ids = {self.data.id}  # with those that the data set had before it moved
        self.record_folder = recipe.layout.record_folder
        if recipe.layout.shares_root:
            self.record_folder = self._own_record(self.record_folder)
        self.claim = Claim(self.record_folder, options.share)
        self.journal, self.scripts = Journal(self.record_folder, ""), Scripts(self.record_folder, code)

    @property
    def entries(self) -> Entries:
        """The journal as it was at its last `load`."""
        return self.journal.entries

    def stored_header(self) -> Header | None:
        header = Header.read(self.record_folder, even_if_damaged=self.options.overwrite)
        if header and header.format_version < FORMAT_VERSION:  # format 1 kept its facts in the index alone
            return replace(header, facts=self.store.facts_on_disk())
        return header

    def attach(self, header: Header) -> None:
        self.header, self.journal = header, Journal(self.record_folder, header.generation)
        self.store.generation = header.generation
        self.store.attach(header.cache_id, self.ranks.stride(self.options.share)[0])

    def commit(self, entries: list[Entry]) -> None:
        """Record finished items, if this job may still write to the cache."""
        self.claim.verify()
        if (now := Header.read(self.record_folder)) and not now.is_same(self.header):
            raise RunError(f"Another job has changed the settings or the script of {self.store.root}.")
        self.store.link([entry.key for entry in entries if entry.output_digest])
        self.journal.append(entries)

    def finished_samples(self, item: Item) -> Iterator[tuple[Task, Contents]]:
        """Each sample of a finished item: its input, and what is stored of it."""
        tasks = self.data.inputs.tasks(item)
        for name, stored in self.store.read(item):
            yield next(task for task in tasks if task.name == name), stored

    def _own_record(self, first: Path) -> Path:
        """Among the records under one root, the one that knows any of these outputs, or else a new one."""
        keys = np.sort(self.data.items.key_hashes[self.data.listed])

        def knows_any(folder: Path) -> bool:
            hashes = (np.uint64(hash_text(entry.key)) for entry in Journal(folder, ""))
            return any(keys[keys.searchsorted(key) % len(keys)] == key for key in hashes)

        known = [folder for folder in sorted(first.parent.glob(f"{first.name}*")) if knows_any(folder)]
        headers = filter(None, (Header.read(folder, even_if_damaged=True) for folder in known))
        if (
            len({replace(each, settings=each.settings | {BEGUN_AGAIN_BY: ""}).generation for each in headers})
            > 1
        ):
            raise UsageError(
                f"This list names outputs of caches with different settings: see {known[0]} and {known[1]}. "
                "Split the list, or give its rows new outputs."
            )
        if known:
            return known[0]
        # Keys that are whole paths change when the cache moves, and only their checksums then find them.
        outputs = (Path(entry.key) for entry in Journal(first, ""))
        is_taken = any(not path.is_absolute() or path.exists() for path in outputs)
        return first.with_name(f"{first.name}-{self.data.id:016x}") if is_taken else first
