"""Keeps two jobs off the same items, without file locks, which NFS and Lustre may not honour.

Each rank keeps a claim file that it alone writes. A claim holds while its process lives or, seen
from another machine, while the file grows.
"""

import json
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path

from ..atomic import TOKEN, read_shared, sweep
from ..distributed import Process
from ..errors import RunError, UsageError
from ..messages import log

_BEAT_SECONDS = 2.0
_SILENCE_SECONDS = 20.0
_ATTEMPTS = 3


class Taken(UsageError):
    """Another job is writing these items."""


class Claim(AbstractContextManager["Claim"]):
    """This rank's hold on a subset of the items, which is (I, N) for --shard I/N. `script` is a hash."""

    def __init__(self, record_folder: Path, script: str) -> None:
        self._folder, self._script = record_folder / "claims", script
        self._path = self._folder / "0-0-none"
        self.dead: set[Path] = set()  # the claims that killed processes left on this subset
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with suppress(OSError):
            self._path.unlink()

    def join(self, subset: tuple[int, int]) -> None:
        """Add this rank to a subset that rank 0 holds. It leaves any other subset."""
        earlier, self._path = self._path, self._folder / f"{subset[0]}-{subset[1]}-{TOKEN}.claim"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path.write_text(f"{json.dumps(Process.this())}\n{self._script}\n")
        if earlier != self._path:
            earlier.unlink(missing_ok=True)
        if not self._heart.is_alive():
            self._heart.start()

    def acquire(self, subset: tuple[int, int], waits_for: Callable[[tuple[int, int]], bool]) -> None:
        """Take the subset. If a living job's overlaps it, raise Taken, unless `waits_for` that one."""
        for attempt in count(1):
            self.join(subset)
            others = (path for path in self._folder.glob("[0-9]*.claim") if path != self._path)
            rivals = [path for path in others if _overlap(_subset_of(path), subset)]
            if (living := _first_living(rivals)) is None:
                self.dead.update(rivals)
                return
            # Two jobs that start together see each other. Both step back, and one returns first.
            self._path.unlink(missing_ok=True)
            owner = _owner(_content(living))
            who = f"Another job (process {owner.pid} on {owner.host})" if owner else "Another job"
            if attempt >= _ATTEMPTS and not waits_for(_subset_of(living)):
                raise Taken(
                    f"{who} is writing these items of this cache: see {living}. "
                    "Wait for it or stop it, or give each job its own --shard I/N."
                )
            if attempt == _ATTEMPTS:
                log.info(f"{who} is at work on this cache. --overwrite waits for it.")
            time.sleep(random.SystemRandom().uniform(0.1, 0.7) * min(attempt / _ATTEMPTS + 0.5, 20))

    def is_alone(self) -> bool:
        """Whether no job is at work on any other subset."""
        claims = set(self._folder.glob("[0-9]*.claim")) - self.dead
        return all(_subset_of(path) == _subset_of(self._path) for path in claims)

    def sees_other_script(self) -> bool:
        """Whether a job that runs another version of the script is at work on any subset."""
        claims = self._folder.glob("*.claim")
        return bool(_first_living([path for path in claims if self._script.encode() not in _content(path)]))

    def remove_dead(self, folders: Iterable[str]) -> None:
        """Remove the dead claims, and their processes' temporary files in these folders."""
        sweep(folders, [claim.stem.split("-")[2] for claim in self.dead])
        for path in self.dead:
            path.unlink(missing_ok=True)

    def verify(self) -> None:
        if not self._path.exists():
            raise RunError(
                f"{self._path} is gone: the cache was removed, or another job took this one for dead."
            )

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError), open(self._path, "r+b") as file:  # never brings a removed claim back
                file.seek(0, os.SEEK_END)
                file.write(b".")


def _subset_of(claim: Path) -> tuple[int, int]:
    index, jobs, _token = claim.name.split("-")
    return int(index), int(jobs)


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return (one[0] - other[0]) % math.gcd(one[1], other[1]) == 0


def _first_living(claims: list[Path]) -> Path | None:
    elsewhere = {}
    for path in claims:
        content = _content(path)
        owner = _owner(content)
        alive = owner.is_alive() if owner else None
        if alive:
            return path
        if alive is None and path.exists():
            elsewhere[path] = content
    if elsewhere:
        log.info("A job on another machine has claimed these items. Listening for its heartbeat.")
    deadline = time.monotonic() + _SILENCE_SECONDS
    while any(map(Path.exists, elsewhere)) and time.monotonic() < deadline:
        time.sleep(0.5)
        for path, before in elsewhere.items():
            if len(_content(path)) > len(before):  # opening a file makes NFS fetch it afresh
                return path
    return None


def _content(claim: Path) -> bytes:
    try:
        return read_shared(claim)
    except FileNotFoundError:
        return b""


def _owner(content: bytes) -> Process | None:
    try:
        return Process(*json.loads(content.partition(b"\n")[0]))
    except (ValueError, TypeError):
        return None
