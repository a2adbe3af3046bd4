"""The record's entries: which input each output was made from, and what that output holds.

Every process appends to a file of its own, so nothing is shared between writers. A line carries
its own checksum, so a torn or garbled one costs only its item. The newest entry for a key wins.
"""

import json
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..atomic import TOKEN, PendingFile
from ..hashes import hash_text

_USUAL_LINE_BYTES = 160
_decode = json.JSONDecoder().raw_decode


class Entry(NamedTuple):
    """What one output was made from. A cancelled entry has only its key, and no output counts for it.

    The entry of an item that has failed is a cancelled one with `left_out` 1.
    """

    key: str
    input_digest: int = 0
    input_stamp: int = 0
    output_digest: int = 0
    output_stamp: int = 0
    samples: int = 0
    left_out: int = 0  # samples that failed, in a shard that holds the rest
    source: int = 0  # the data set that listed it; unknown in format 1, which ends before this field
    input: str = ""  # its path, or what its list calls it
    failures: Sequence[Sequence[str]] = ()  # the name and the cause of each sample left out


class Entries:
    """The newest entry for each key, as a table of numbers that forked workers share."""

    def __init__(self) -> None:
        self._line_hashes, self._numbers = np.zeros(0, np.uint64), np.zeros((0, 8), np.uint64)
        self._failures: dict[int, Sequence[Sequence[str]]] = {}
        self.extend(())

    def extend(self, entries: Iterable[Entry]) -> None:
        hashes, numbers = array("Q"), array("Q")
        for entry in entries:
            if entry.failures:
                self._failures[len(self._line_hashes) + len(hashes)] = entry.failures
            hashes.append(hash_text(entry.key))
            numbers.extend((*entry[1:8], hash_text(entry.input)))  # The seven numbers follow the key.
        self._line_hashes = np.concatenate([self._line_hashes, np.frombuffer(hashes, np.uint64)])
        self._numbers = np.concatenate([self._numbers, np.frombuffer(numbers, np.uint64).reshape(-1, 8)])
        self.lines = len(self._line_hashes)
        self.key_hashes, from_the_end = np.unique(self._line_hashes[::-1], return_index=True)
        self._rows = self.lines - 1 - from_the_end
        self._by_input: tuple[np.ndarray, np.ndarray] | None = None

    def get(self, key: str, input_name: str = "") -> Entry | None:
        """The table holds only a hash of `input`. So that field is `input_name` if it fits, or else empty."""
        wanted = np.uint64(hash_text(key))
        position = self.key_hashes.searchsorted(wanted)
        if position == len(self.key_hashes) or self.key_hashes[position] != wanted:
            return None
        row = self._rows.item(position)
        *numbers, input_hash = self._numbers[row].tolist()
        known_input = input_name if input_hash == hash_text(input_name) else ""
        return Entry._make((key, *numbers, known_input, self._failures.get(row, ())))

    def column(self, field: str, key_hashes: np.ndarray) -> np.ndarray:
        """One number of each of these keys' entries, and 0 for a key that has none."""
        if not self.lines:
            return np.zeros(len(key_hashes), np.uint64)
        positions = self.key_hashes.searchsorted(key_hashes) % len(self.key_hashes)
        values = self._numbers[self._rows[positions], Entry._fields.index(field) - 1]
        return values * (self.key_hashes[positions] == key_hashes)

    def are_finished(self, key_hashes: np.ndarray) -> np.ndarray:
        """For each of these keys, whether it has an entry that is not cancelled."""
        return self.column("output_digest", key_hashes) != 0

    def were_tried(self, key_hashes: np.ndarray) -> np.ndarray:
        """For each of these keys, whether its item is finished or has failed."""
        return self.are_finished(key_hashes) | (self.column("left_out", key_hashes) != 0)

    def counts(self, key_hashes: np.ndarray) -> dict[str, int]:
        """The record's `counts` for the items with these keys."""
        is_finished, left_out = self.are_finished(key_hashes), self.column("left_out", key_hashes)
        return {
            "items": len(key_hashes),
            "finished": int(is_finished.sum()),
            "failed": int(left_out[~is_finished].sum()),
            "samples": int(self.column("samples", key_hashes).sum()),
            "failed_samples": int(left_out[is_finished].sum()),
        }

    def holds(self, input_digest: int, output_digest: int) -> bool:
        """Whether that output was recorded for that input under any key."""
        if self._by_input is None:
            rows = self._rows[np.argsort(self._numbers[self._rows, 0])]
            self._by_input = self._numbers[rows, 0], self._numbers[rows, 2]
        inputs, outputs = self._by_input
        wanted = np.uint64(input_digest)
        matching = outputs[inputs.searchsorted(wanted) : inputs.searchsorted(wanted, "right")]
        return bool((matching == np.uint64(output_digest)).any())

    def newest_lines(self) -> np.ndarray:
        newest = np.zeros(self.lines, dtype=bool)
        newest[self._rows] = True
        return newest


class Journal:
    """A record's entries on the disk. Those of another `generation` (other settings) read as cancelled."""

    def __init__(self, record_folder: Path, generation: str) -> None:
        self.folder = record_folder / "journal"
        self._generation = generation
        self._own: Path | None = None
        self.entries = Entries()  # as they were at the last `load`
        self._loaded: dict[Path, int] = {}  # how many bytes of each file those hold

    def __iter__(self) -> Iterator[Entry]:
        return self._read({})

    def load(self) -> Entries:
        """Reads only the lines that are new, as other jobs keep adding to a journal of millions."""
        sizes = {path: path.stat().st_size for path in self._files()}
        if not sizes.keys() >= self._loaded.keys():  # It has been compacted.
            self.entries, self._loaded = Entries(), {}
        if sizes != self._loaded:
            self.entries.extend(self._read(self._loaded))
        return self.entries

    def _read(self, offsets: dict[Path, int]) -> Iterator[Entry]:
        """Each file's entries from its offset, which moves on to the end of the last whole line."""
        for path in self._files():
            is_current, offset = path.name.split("-")[1] == self._generation, offsets.get(path, 0)
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(offset)
                for line in takewhile(lambda line: line.endswith(b"\n"), file):
                    offset += len(line)
                    if entry := _parse(line):
                        yield entry if is_current else Entry(entry.key)
            offsets[path] = offset

    def append(self, entries: list[Entry]) -> None:
        if not entries:
            return
        if self._own is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._own = self._next_file()
        with self._own.open("ab") as file:
            file.writelines(map(_line, entries))
            file.flush()
            os.fsync(file.fileno())

    def add_at_once(self, entries: Iterable[Entry]) -> None:
        """Add all the entries or, if interrupted, none."""
        with PendingFile(self._next_file()) as pending:
            pending.file.writelines(map(_line, entries))
            if pending.file.tell():
                pending.seal()
                self._own = None  # later entries must lie in a later file

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._files())

    def compact(self, live: int) -> None:
        """Drop superseded lines, if the journal has far more than `live` keys need. No job may be writing."""
        old = self._files()
        if self.size() > 3 * _USUAL_LINE_BYTES * live:
            newest = self.load().newest_lines()
            if 2 * newest.sum() < len(newest):
                self.add_at_once(entry for entry, keep in zip(self, newest, strict=True) if keep)
                for path in old:
                    path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*-*-*.log"))

    def _next_file(self) -> Path:
        # Numbered, not dated: the clocks of two nodes need not agree.
        number = 1 + max((int(path.name.split("-")[0]) for path in self._files()), default=0)
        return self.folder / f"{number:08d}-{self._generation}-{TOKEN}.log"


def _line(entry: Entry) -> bytes:
    body = json.dumps(entry, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(body), body)


def _parse(line: bytes) -> Entry | None:
    body = line[9:-1]
    if not body or line[:8] != b"%08x" % zlib.crc32(body):
        return None
    return Entry(*_decode(body.decode())[0])


def hash_keys(keys: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(hash_text, keys), np.uint64)
