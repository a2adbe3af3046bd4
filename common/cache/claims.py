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
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from ..atomic import TOKEN, read_shared
from ..distributed import Process
from ..errors import RunError, UsageError
from ..messages import log

_BEAT_SECONDS = 2.0
_SILENCE_SECONDS = 20.0


class Claim(AbstractContextManager["Claim"]):
    """This rank's hold on a share of the items."""

    def __init__(self, record_folder: Path, share: tuple[int, int]) -> None:
        self._share = share
        self._path = record_folder / "claims" / f"{share[0]}-{share[1]}-{TOKEN}.claim"
        self._released = threading.Event()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with suppress(OSError):
            self._path.unlink()

    def join(self) -> None:
        """Add this rank to a share that rank 0 holds."""
        self._write()
        threading.Thread(target=self._beat, daemon=True).start()

    def acquire(self) -> list[Path]:
        """Take the share, and return the claims that dead processes left on it."""
        self.join()
        for _ in range(3):
            rivals = [path for path in self._path.parent.glob("*.claim") if self._overlaps(path)]
            if (found := _first_living(rivals)) is None:
                return rivals
            living = found
            # Two jobs that start together see each other. Both step back, and one returns first.
            self._path.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0.1, 0.7))
            self._write()
        owner = _owner(_content(living))
        who = f" (process {owner.pid} on {owner.host})" if owner else ""
        raise UsageError(
            f"Another job{who} is writing these items of this cache: see {living}. "
            "Wait for it or stop it, or give each job its own --shard I/N."
        )

    def is_alone(self, dead: list[Path]) -> bool:
        """Whether no job is at work on any other share."""
        return set(self._path.parent.glob("*.claim")) <= {self._path, *dead}

    @staticmethod
    def tokens_of(claims: list[Path]) -> list[str]:
        """What marks the temporary files of these claims' processes."""
        return [claim.stem.split("-")[2] for claim in claims]

    def verify(self) -> None:
        if not self._path.exists():
            raise RunError(
                f"{self._path} is gone: the cache was removed, or another job took this one for dead."
            )

    def _write(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(Process.this()) + "\n")

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError), open(self._path, "r+b") as file:  # never brings a removed claim back
                file.seek(0, os.SEEK_END)
                file.write(b".")

    def _overlaps(self, path: Path) -> bool:
        if path == self._path or path.name.startswith("."):
            return False
        index, count = map(int, path.name.split("-")[:2])
        return (index - self._share[0]) % math.gcd(count, self._share[1]) == 0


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
    while elsewhere and time.monotonic() < deadline:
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
