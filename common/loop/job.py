"""One command's view of its cache: the items that it covers, the record that it would write, and its plan."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cache import NO_ITEMS, Cache, migrate
from ..cache.item_list import ItemList, refuse_clashes
from ..cache.plan import Audit, Plan, State, plan
from ..cache.record import FORMAT_VERSION, Record, describe_models
from ..distributed import Ranks
from ..errors import UsageError
from ..items import Item
from ..messages import counted, log, remarks
from ..models.finding import NotYetFetched
from ..options import Options
from ..recipe import Recipe
from .counters import Counters, Failures

if TYPE_CHECKING:
    from .encode import Encoder
    from .model import Model

MOST_FETCHED = 8  # inputs from a server that a rank's workers hold at once, on the temporary disk
_LOOKED_AT = 16  # of the other jobs' items, by a job of an array


class Job:
    """`script` is the hash of the running script. The `first` job of the same command lends its models."""

    def __init__(
        self, recipe: Recipe, options: Options, ranks: Ranks, script: str, first: Job | None = None
    ) -> None:
        if options.clean_list and not recipe.source.copy_without:
            raise UsageError("--clean-list needs a list as input, not a folder, tars or a TOML.")
        self.recipe, self.options, self.ranks, self.script = recipe, options, ranks, script
        self.layout, self.items = recipe.layout, ItemList(recipe.source, recipe.extras)
        fetched = (model for model in recipe.models.values() if not isinstance(model, NotYetFetched))
        inputs = [*recipe.source.inputs, *(path for model in fetched for path in model.files)]
        refuse_clashes(
            self.items, self.layout, inputs, [*filter(None, (options.clean_list, options.preview))]
        )
        self.cache = Cache(self.layout, self.items, options.subset, script)
        self.covered = self.items.of_job(options.subset, options.limit)
        self.uncovered = np.setdiff1d(self.items.listed, self.covered, assume_unique=True)
        self.counters = Counters()
        self.failures = Failures(self.cache.folder, options.subset, ranks.rank, self.counters)
        cores = ranks.workers_for_leader(options.num_workers)
        self.audit_workers = min(cores, MOST_FETCHED) if self.items.is_remote else cores
        self._models: dict[str, dict[str, str]] = first._models if first else {}
        self._loaded: dict[str, Encoder] = first._loaded if first else {}
        weights = (role for role in recipe.models if "tokenizer" not in role and role != "scheduler")
        self.stand_ins = ", ".join(role for role in weights if recipe.models[role].stand_in)
        if self.stand_ins and not first:
            log.warning(f"Stand-ins with random weights, whose features mean nothing: {self.stand_ins}.")

    @cached_property
    def model(self) -> Model:
        from .model import Model  # It imports torch, which a run with nothing to do does not wait for.

        return Model(self.recipe, self.options, self.ranks, self._loaded)

    def wanted_record(self, stored: Record | None, *, anew: bool = False) -> Record:
        """What this run would record. Without --dtype, a begun cache keeps its own type on any device."""
        recipe, options = self.recipe, self.options
        before = stored.settings if stored and not anew else {}
        dtype = options.dtype or (not options.overwrite and before.get("dtype")) or self.model.default_dtype()
        if not self._models:
            self._models |= describe_models(recipe.models, stored)  # in place, as other jobs share it
        fields: dict[str, Any] = {
            "format_version": FORMAT_VERSION,  # This upgrades an older record.
            "command": options.command,
            "directory": os.getcwd(),
            "settings": json.loads(
                json.dumps({**recipe.settings, "dtype": dtype, **migrate.markers(before)})
            ),
            "choices": recipe.source.choices,
            "models": self._models,
            "facts": self.layout.facts(),
            "script": self.script,
            "classes": self.layout.classes and list(self.layout.classes),
            "shares_root": self.layout.shares_root,
        }
        if stored and not anew:
            return replace(stored, **fields)
        record = Record(**fields)
        return replace(
            record, cache_id=stored.cache_id if stored else self.layout.cache_id_on_disk() or record.cache_id
        )

    def attach(self, stored: Record | None) -> None:
        """Give the cache the record that this run would write, or refuse a run that would mix the cache."""
        wanted = self.wanted_record(stored)
        if stored and (differences := stored.differences(wanted)):
            raise UsageError(
                f"The cache in {self.layout.root} was made with other settings:",
                *(f"  {difference}" for difference in differences),
                "Use those settings or another output folder, or pass --overwrite to redo everything.",
            )
        self.cache.attach(wanted)

    def has_other_script(self, stored: Record) -> bool:
        return stored.script not in ("", self.script)

    def plan(self) -> Plan:
        """Only --repair fetches a shard from a server to try its failed samples again."""
        options = self.options
        retries = options.repair or (options.check and not self.items.is_remote)
        found = plan(
            self.items,
            self.layout,
            self.cache.journal,
            self.covered,
            deep=options.check or options.repair,
            retry=self.recipe.prepare if retries else None,
            workers=self.audit_workers,
        )
        self.cache.out_of_reach = found.out_of_reach
        if self.recipe.needs_captions and not (len(found.done) or options.check):
            self._refuse_blank_captions()
        return found

    def _refuse_blank_captions(self) -> None:
        """It reads up to the first caption that is not blank, or up to many rows that fail."""
        blank = ""
        tasks = chain.from_iterable(map(self.items.source.tasks, self.items.at(self.items.listed)))
        for number, task in enumerate(tasks):
            if task.item.text.strip() or (number > 100 and not blank):
                return
            blank = blank or ("" if task.item.problem else task.item.name)
        if blank:
            raise UsageError(
                f"Every caption is blank, such as that of {blank}. --caption TEXT gives one to all samples, "
                "and --caption '' encodes the blanks. For shards, --caption-column names other captions."
            )

    def recorded(self, indices: np.ndarray) -> np.ndarray:
        """Those of these items that the journal calls finished."""
        return indices[self.cache.journal.load().are_finished(self.items.key_hashes[indices])]

    def done_among(self, indices: np.ndarray) -> Iterator[Item]:
        """Those of these items whose outputs are right. Each is examined only when it is asked for."""
        audit, entries = Audit(self.items, self.layout, self.cache.journal), self.cache.journal.load()
        for item in self.items.at(indices):
            if audit.examine(item, entries.get(item.key, item.input_name)).state == State.DONE:
                yield item

    def outdated(self) -> np.ndarray:
        """The items outside this job that the journal calls finished, although their outputs are wrong."""
        if not len(self.uncovered):
            return NO_ITEMS

        def wrong(indices: np.ndarray) -> np.ndarray:
            states, _ = Audit(self.items, self.layout, self.cache.journal).run(indices, self.audit_workers)
            return indices[~np.isin(states, (State.DONE, State.NO_INPUT))]

        finished = self.recorded(self.uncovered)
        # A job of an array looks at all only if a few show a change, or each job would read the whole set.
        if self.options.subset[1] > 1 and not len(wrong(finished[:: 1 + len(finished) // _LOOKED_AT])):
            return NO_ITEMS
        return wrong(finished)

    def close(self, *, finished: bool) -> None:
        """After all ranks have ended: list the failures, write the index, and say if the cache is ready."""
        options = self.options
        self.failures.join()
        failed = {failure["key"] for failure in self.failures} - {""}
        if self.cache.claim.is_alone():  # The last job of an array also does this for the others.
            lacking = self.items.at(np.setdiff1d(self.items.listed, self.recorded(self.items.listed)))
            self.layout.unlink((item.key for item in lacking), (0, 1))
        else:
            self.layout.unlink(failed, options.subset)
        if finished and options.clean_list and (copy_without := self.recipe.source.copy_without):
            rows = {item.row for item in self.items if item.problem or item.key in failed}
            copy_without(rows, options.clean_list)
            remarks.append(f"The list without the failed items is {options.clean_list}.")
        self.cache.close(self.outdated() if finished else NO_ITEMS, finished=finished)
        if finished and len(self.uncovered):
            listed = len(self.items.listed)
            remarks.append(
                f"This job covers {listed - len(self.uncovered):,} of {counted(listed, self.layout.unit)}."
            )
            if not self.cache.record.ready:
                remarks.append(
                    "The cache is not ready for training. Let all its jobs end, or run the same command "
                    "without --limit, --shard and --overwrite."
                )


def shuffled(indices: np.ndarray) -> np.ndarray:
    """The order is random, but the same in every run."""
    return np.random.default_rng(0).permutation(indices)
