"""How ranks talk: each posts notes that a background thread carries through a torch.distributed store.

There is no process group and no collective, so nothing times out while a rank is merely slow.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ..errors import RunError, cause_of
from . import signals
from .environment import Ranks
from .liveness import Process

_BEAT_SECONDS = 0.25
_SILENCE_SECONDS = 300  # a rank on another machine whose heartbeat stops this long is dead
_CONNECT_SECONDS = 900
_ARRIVAL_SECONDS = 3600  # for a rank that has not been heard from at all


class Team:
    def __init__(self, ranks: Ranks, tally: Callable[[], dict[str, Any]]) -> None:
        self.ranks = ranks
        self._tally = tally
        self._posted: dict[str, Any] = {"process": Process.this()}
        self._heard: dict[int, tuple[float, dict[str, Any]]] = {}
        self._started = time.monotonic()
        self._broken = ""
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)

    def __enter__(self) -> "Team":
        if self.ranks.count > 1:
            import torch.distributed  # noqa: F401  here, since a fork during a thread's import breaks it

            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def post(self, name: str, value: Any) -> None:
        self._posted = {**self._posted, name: value}

    def notes(self, rank: int) -> dict[str, Any]:
        """The latest from a rank. The leader hears everyone; the others hear the leader."""
        if rank == self.ranks.rank:
            return {**self._posted, "tally": self._tally()}
        return self._heard.get(rank, (0, {}))[1]

    def wait_for(self, rank: int, name: str, *, seconds: float = float("inf")) -> Any:
        """Wait for a note as long as its rank lives, or for so many seconds."""
        until = time.monotonic() + seconds
        while name not in self.notes(rank):
            if signals.seconds_since_signal() > 6 or time.monotonic() > until:
                raise RunError(f"Rank {rank} has not finished.")
            if reason := self._why_lost(rank):
                time.sleep(4 * _BEAT_SECONDS)  # its last words may still be on their way
                if name not in self.notes(rank):
                    raise RunError(f"Rank {rank} {reason}. Run the same command again to finish.")
            time.sleep(0.02)
        return self.notes(rank)[name]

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
        others = range(1, self.ranks.count) if self.ranks.leads else [0]
        try:
            store = self._store = self._connect()  # kept: the leader's may be the server
            while True:
                leaving = self._leaving.is_set()
                store.set(
                    str(self.ranks.rank), json.dumps({**self.notes(self.ranks.rank), "at": time.time()})
                )
                if leaving:
                    return
                arrived = [rank for rank in others if rank in self._heard or store.check([str(rank)])]
                for rank, text in zip(arrived, store.multi_get([*map(str, arrived)]), strict=True):
                    if (notes := json.loads(text)) != self.notes(rank):
                        self._heard[rank] = (time.monotonic(), notes)
                self._leaving.wait(_BEAT_SECONDS)
        except Exception as error:
            self._broken = cause_of(error)[:120]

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
        # A launcher's store outlives its ranks. Each rank counts its own arrivals, so those of a
        # restart, or of a second run in one launch, agree on keys that hold no old notes.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        arrival = store.add(f"featcache/{attempt}/arrivals/{self.ranks.rank}", 1)
        return PrefixStore(f"featcache/{attempt}/{arrival}", store)
