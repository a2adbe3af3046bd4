"""How ranks talk: each posts notes that a background thread carries through a torch.distributed store.

There is no process group and no collective, so nothing times out while a rank is merely slow.

A launcher's store outlives its ranks, and nodes count restarts differently. So rank 0, the leader, gives
each run a new name. A follower says hello under that name, and only a living leader answers with a welcome.
"""

import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ..errors import RunError, cause_of
from ..messages import log, some
from . import Process, Ranks, signals

_BEAT_SECONDS = 0.25
_SILENCE_SECONDS = 300  # a rank on another machine whose heartbeat stops this long is dead
_CONNECT_SECONDS = 900
_ARRIVAL_SECONDS = 3600  # for a rank that has not been heard from at all
_FIRST_REPORT_SECONDS = 30  # a longer wait says which ranks it is waiting for
_REPORT_SECONDS = 300


class Team:
    """This rank's connection to the others. `counters` gives its progress, which travels with its notes."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.counters: Callable[[], dict[str, Any]] = dict
        self._posted: dict[str, Any] = {"process": Process.this()}
        self._heard: dict[int, tuple[float, dict[str, Any]]] = {}
        self._started = time.monotonic()
        self._reported = float("-inf")
        self._broken = ""  # why the store cannot be used
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)

    def __enter__(self) -> "Team":
        if self.ranks.count > 1:
            # Not in the thread: a fork in the middle of an import breaks the child.
            import torch.distributed  # noqa: F401

            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def post(self, name: str, value: Any) -> None:
        """Add a note, which must suit JSON, to those that this rank shows."""
        self._posted = {**self._posted, name: value}

    def notes(self, rank: int) -> dict[str, Any]:
        """A rank's latest notes, or {}. The leader hears everyone; the others hear the leader."""
        if rank == self.ranks.rank:
            return {**self._posted, "counters": self.counters()}
        return self._heard.get(rank, (0, {}))[1]

    def wait_for(self, rank: int, name: str, *, seconds: float = float("inf")) -> Any:
        """Wait for a note as long as its rank lives, or for so many seconds."""
        began = time.monotonic()
        while name not in self.notes(rank):
            if signals.seconds_since_signal() > 6 or time.monotonic() > began + seconds:
                raise RunError(f"Rank {rank} has not finished.")
            if reason := self._why_lost(rank):
                time.sleep(4 * _BEAT_SECONDS)  # its last notes may still be on their way
                if name not in self.notes(rank):
                    raise RunError(f"Rank {rank} {reason}. Run the same command again to finish.")
            if time.monotonic() > max(began + _FIRST_REPORT_SECONDS, self._reported + _REPORT_SECONDS):
                self._report_wait(name)
            time.sleep(0.02)
        return self.notes(rank)[name]

    def _report_wait(self, name: str) -> None:
        """The leader speaks for the job, and a follower only if it has not found the leader."""
        self._reported = time.monotonic()
        others = range(1, self.ranks.count) if self.ranks.leads else [0]
        absent = [str(rank) for rank in others if rank not in self._heard]
        busy = [str(rank) for rank in others if rank in self._heard and name not in self.notes(rank)]
        text = f"Rank {self.ranks.rank} is waiting for other ranks."
        if busy:
            text += f" Those still at work: {some(busy[:8], len(busy))}."
        if absent:
            text += (
                f" Those not started: {some(absent[:8], len(absent))}. The environment says that "
                f"{self.ranks.count} ranks meet at {self.ranks.host}:{self.ranks.port}; "
                "to run one alone, set RANK=0 WORLD_SIZE=1."
            )
        if absent or self.ranks.leads:
            log.log(logging.ERROR if absent else logging.INFO, text)  # followers show errors only

    def _why_lost(self, rank: int) -> str:
        if self._broken:
            return f"cannot be reached at {self.ranks.host}:{self.ranks.port} ({self._broken})"
        if rank not in self._heard:
            return "never started" if time.monotonic() - self._started > _ARRIVAL_SECONDS else ""
        when, notes = self._heard[rank]
        process = Process(*notes["process"])
        alive = process.is_alive()
        if alive is False or (alive is None and time.monotonic() - when > _SILENCE_SECONDS):
            return f"(process {process.pid} on {process.host}) died"
        return ""

    def _exchange(self) -> None:
        try:
            store = self._store = self._connect()  # kept: the leader's may be the server
            if self.ranks.leads:
                self._exchange_as_leader(store)
            else:
                self._exchange_as_follower(store)
        except Exception as error:
            self._broken = cause_of(error)[:120]

    def _exchange_as_leader(self, store: Any) -> None:
        run = secrets.token_hex(8)
        store.set("run", run)
        followers = range(1, self.ranks.count)
        while self._publish(store, run):
            for rank in followers:
                if rank not in self._heard and store.check([f"{run}/hello/{rank}"]):
                    token, notes = json.loads(store.get(f"{run}/hello/{rank}"))
                    store.set(f"{run}/{rank}", json.dumps(notes))  # so that no read blocks
                    self._heard[rank] = (time.monotonic(), notes)
                    store.set(f"welcome/{token}", run)
            self._listen(store, run, list(self._heard))

    def _exchange_as_follower(self, store: Any) -> None:
        token, greeted = secrets.token_hex(8), ""
        while not store.check([f"welcome/{token}"]):
            if store.check(["run"]) and (run := store.get("run").decode()) != greeted:
                store.set(f"{run}/hello/{self.ranks.rank}", json.dumps([token, self.notes(self.ranks.rank)]))
                greeted = run
            if self._leaving.wait(_BEAT_SECONDS / 2):
                return
        run = store.get(f"welcome/{token}").decode()
        while self._publish(store, run):
            self._listen(store, run, [0])

    def _publish(self, store: Any, run: str) -> bool:
        """Store this rank's notes, with the time as a heartbeat. False once they were its last."""
        leaving = self._leaving.is_set()
        notes = {**self.notes(self.ranks.rank), "at": time.time()}
        if self.ranks.leads and all("has order" in self.notes(rank) for rank in range(1, self.ranks.count)):
            notes.pop("order", None)  # It may be large.
        store.set(f"{run}/{self.ranks.rank}", json.dumps(notes))
        return not leaving

    def _listen(self, store: Any, run: str, ranks: list[int]) -> None:
        texts = store.multi_get([f"{run}/{rank}" for rank in ranks]) if ranks else []
        for rank, text in zip(ranks, texts, strict=True):
            if (notes := json.loads(text)) != self.notes(rank):
                self._heard[rank] = (time.monotonic(), notes)
        self._leaving.wait(_BEAT_SECONDS)

    def _connect(self) -> Any:
        from torch.distributed import PrefixStore, TCPStore

        launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store = TCPStore(
            self.ranks.host,
            self.ranks.port,
            is_master=self.ranks.leads and not launcher_serves,
            timeout=timedelta(seconds=_CONNECT_SECONDS),
            wait_for_workers=False,
        )
        return PrefixStore("featcache", store)
