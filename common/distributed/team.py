"""How ranks talk: each posts notes that a background thread carries through a torch.distributed store.

There is no process group and no collective, so nothing times out while a rank is merely slow.

A launcher's store outlives its ranks, and nodes count restarts differently. So rank 0, the leader, gives
each run a new name. A follower says hello under that name, and only a living leader answers with a welcome.
"""

import io
import json
import logging
import os
import pickle
import secrets
import sys
import threading
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from ..errors import RunError, UsageError, cause_of
from ..items import Source
from ..messages import log, some
from . import Process, Ranks, signals

_Result = TypeVar("_Result")

LATE_RANK_SECONDS = 120  # how long a refusal waits for a rank that is still starting
_PART_BYTES = 4 << 20  # of a large note; the store takes no value over 8 MiB
_BEAT_SECONDS = 0.25
_SILENCE_SECONDS = 300  # a rank on another machine whose heartbeat stops this long is dead
_CONNECT_SECONDS = 900
_ARRIVAL_SECONDS = 3600  # for a rank that has not been heard from at all
_FIRST_REPORT_SECONDS = 30  # a longer wait says which ranks it is waiting for
_REPORT_SECONDS = 300


class Team:
    """This rank's connection to the others. `counters` gives its progress, which travels with its notes.

    `data` names the input, if the team meets to share its list.
    """

    def __init__(self, ranks: Ranks, data: str = "") -> None:
        self.ranks = ranks
        self.counters: Callable[[], dict[str, Any]] = dict
        self._posted: dict[str, Any] = {"process": Process.this(), "data": data}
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
        while not self._has_note(rank, name):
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

    def _has_note(self, rank: int, name: str) -> bool:
        if (notes := self.notes(rank)) and notes.get("data") != self._posted["data"]:
            raise RunError(
                f"Ranks {self.ranks.rank} and {rank} differ in their data. Give all the same flags."
            )
        return name in notes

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
            store = _store(self.ranks)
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


@cache  # Rank 0's may be the server, which must outlive a team, as a process may be in another later.
def _store(ranks: Ranks) -> Any:
    from torch.distributed import PrefixStore, TCPStore

    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = TCPStore(
        ranks.host,
        ranks.port,
        is_master=ranks.leads and not launcher_serves,
        timeout=timedelta(seconds=_CONNECT_SECONDS),
        wait_for_workers=False,
    )
    return PrefixStore("featcache", store)


# Work that rank 0 does for all


def from_leader(data: str, work: Callable[[], _Result], *, alone: bool) -> _Result:
    """Every rank gets the result of rank 0. The others exit if that fails, or if it will go on `alone`."""
    ranks = Ranks.from_environment()
    if ranks.leads and (alone or ranks.count == 1):
        return work()
    if alone:
        raise SystemExit(0)
    with Team(ranks, data) as team:
        if not ranks.leads:
            status, result = _receive(team)
            if status:
                time.sleep(3)  # Rank 0 has not yet printed why.
                raise SystemExit(status)
            return result
        try:
            result = work()
        except Exception as error:
            with suppress(RunError):
                _send(team, (2 if isinstance(error, UsageError) else 1, None), LATE_RANK_SECONDS)
            raise
        _send(team, (0, result), float("inf"))
        return result


def _send(team: Team, value: object, seconds: float) -> None:
    text, deadline = b64encode(zlib.compress(pickle.dumps(value), 1)).decode(), time.monotonic() + seconds
    for number, start in enumerate(range(0, len(text), _PART_BYTES)):
        team.post(f"part {number}", [text[start : start + _PART_BYTES], start + _PART_BYTES < len(text)])
        for rank in range(1, team.ranks.count):
            team.wait_for(rank, f"has part {number}", seconds=deadline - time.monotonic())
        team.post(f"part {number}", None)


def _receive(team: Team) -> Any:
    parts: list[str] = []
    more = True
    while more:
        part, more = team.wait_for(0, f"part {len(parts)}")
        team.post(f"has part {len(parts)}", True)
        parts.append(part)
    return _Unpickler(io.BytesIO(zlib.decompress(b64decode("".join(parts))))).load()


class _Unpickler(pickle.Unpickler):
    """Anyone who reaches the store can write to it, so only our own plain data and OSErrors are built."""

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        is_own = getattr(found, "__module__", "").startswith(__name__.removesuffix("distributed.team"))
        if not (isinstance(found, type) and issubclass(found, (tuple, Source) if is_own else OSError)):
            raise RunError(f"Rank 0 has sent a {name}. Give all ranks the same script and common/.")
        return found
