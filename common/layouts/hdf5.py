"""The layout for large arrays, which plain h5py reads as `File("rank_0.h5")[name][()]`.

A kill during an append can ruin a whole HDF5 file. So each array is sealed in a part file of its
own, and `rank_<r>.h5` holds only relative links to parts, and is replaced whole.
"""

import hashlib
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .. import atomic
from ..errors import BadItem
from ..hashes import hash_text
from ..items import Item, Task, Tensors
from ..messages import log
from . import Contents, Files

_DATASET = "map"
_CHUNK_BYTES = 1 << 20  # h5py's chunk cache holds one
_PROBE_BYTES = 1 << 14
_WORTHWHILE = 0.9  # compress a chunk if a probe of it shrinks below this


class LinkedHdf5(Files):
    """Stores each item's `feature["map"]`, a matrix, under its key. Its trainer goes by name."""

    def __init__(self, root: Path, name: str, *, compress: bool) -> None:
        super().__init__(
            root, name, lambda _, feature: part_file(feature[_DATASET].numpy(), compress), self._part_name
        )
        self._cache_id, self._number = "", 0
        self._linked: set[int] = set()

    def serialise(self, task: Task, feature: Tensors) -> Contents:
        try:
            task.output.encode()
        except UnicodeEncodeError:
            raise BadItem("its name is not UTF-8, which HDF5 needs; rename it") from None
        return super().serialise(task, feature)

    def load(self, data: bytes) -> Tensors:
        import torch

        with h5py.File(io.BytesIO(data), "r") as part:
            return {_DATASET: torch.from_numpy(part[_DATASET][()])}

    def listing(self) -> Iterable[str]:
        return (name for path in self._rank_files() for name in self._links_in(path) or ())

    def has_outputs(self, items: Iterable[Item]) -> bool:
        return bool(self._rank_files())

    def set_up(self, subset: tuple[int, int]) -> None:
        for path in self._rank_files(subset):
            if self._links_in(path) is None:
                atomic.set_aside([str(path)], keep=True)
                log.warning(f"{path} is damaged or not this cache's. It is set aside as *{atomic.STALE}.")

    def lacking(self) -> list[str]:
        return [f"an undamaged {path.name}" for path in self._rank_files() if self._links_in(path) is None]

    def attach(self, cache_id: str, generation: str, writer: int) -> None:
        self._cache_id, self._number = cache_id, writer
        self._linked = set(map(hash_text, self.listing()))

    def cache_id_on_disk(self) -> str:
        return min((folder.name for folder in self.root.glob("parts/[!.]*") if folder.is_dir()), default="")

    def is_linked(self, key: str) -> bool:
        return hash_text(key) in self._linked

    def link(self, keys: Sequence[str]) -> None:
        # A part keeps its name when it is redone, so a link in another rank's file stays right.
        if new := [key for key in keys if not self.is_linked(key)]:
            self._edit(self.root / f"rank_{self._number}.h5", add=new)
            self._linked.update(map(hash_text, new))

    def unlink(self, keys: Iterable[str], subset: tuple[int, int]) -> None:
        """It edits only the files of this `subset`, as another job may be writing its own."""
        gone = {key for key in keys if self.is_linked(key) and not Path(self.paths(key)[0]).exists()}
        for path in self._rank_files(subset) if gone else ():
            if dangling := gone.intersection(self._links_in(path) or ()):
                self._edit(path, remove=dangling)
                self._linked.difference_update(map(hash_text, dangling))

    def _part_name(self, key: str) -> list[str]:
        # HDF5 looks for a missing target in the working directory too, so no other cache has this name.
        name = hashlib.sha256(f"{self._cache_id}:{key}".encode(errors="surrogatepass")).hexdigest()[:32]
        return [f"parts/{self._cache_id}/{name[:2]}/{name}.h5"]

    def _edit(self, path: Path, *, add: Iterable[str] = (), remove: Iterable[str] = ()) -> None:
        buffer = io.BytesIO(path.read_bytes() if path.exists() else b"")
        with h5py.File(buffer, "r+" if buffer.getvalue() else "w") as file:
            if "cache_id" not in file.attrs:
                file.attrs["cache_id"] = self._cache_id
            for key in add:
                file[key] = h5py.ExternalLink(self._part_name(key)[0], _DATASET)
            for key in remove:
                del file[key]
        atomic.write_together([str(path)], [buffer.getvalue()])

    def _rank_files(self, subset: tuple[int, int] = (0, 1)) -> list[Path]:
        """Job I/N alone writes the files whose number is I modulo N."""
        matches = (re.fullmatch(r"rank_(\d+)\.h5", path.name) for path in self.root.glob("rank_*.h5"))
        return [self.root / match[0] for match in matches if match and int(match[1]) % subset[1] == subset[0]]

    def _links_in(self, path: Path) -> list[str] | None:
        """None if the file is damaged or another cache's."""
        try:
            if path.stat().st_size > 1 << 32:  # links alone never come to this
                return None
            content = atomic.read_shared(path)
        except FileNotFoundError:
            return []
        try:
            with h5py.File(io.BytesIO(content), "r") as file:
                return _link_names(file) if file.attrs.get("cache_id") == self._cache_id else None
        except (OSError, RuntimeError, KeyError, ValueError):
            return None


def _link_names(file: h5py.File) -> list[str]:
    names: list[str] = []

    def visit(name: bytes, link: Any) -> None:
        if link.type == h5py.h5l.TYPE_EXTERNAL:
            names.append(name.decode())

    file.id.links.visit(visit, info=True)  # the high-level way takes seconds for COCO
    return names


def part_file(matrix: np.ndarray, compress: bool) -> bytes:
    """One matrix as the bytes of an HDF5 file that plain h5py reads."""
    matrix = np.ascontiguousarray(matrix)
    rows = min(len(matrix), max(1, _CHUNK_BYTES // matrix[0].nbytes))
    # Not by h5py's own filter, which spends as long on a chunk that will not shrink.
    chunks = [(top, *_lzf(matrix[top : top + rows], rows)) for top in range(0, len(matrix), rows) if compress]
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        if compress:
            shape = (rows, matrix.shape[1])
            dataset = file.create_dataset(
                _DATASET, matrix.shape, matrix.dtype, chunks=shape, compression="lzf"
            )
            for top, data, is_raw in chunks:
                dataset.id.write_direct_chunk((top, 0), data, filter_mask=int(is_raw))
        else:
            file.create_dataset(_DATASET, data=matrix)
    return buffer.getvalue()


def _lzf(chunk: np.ndarray, rows: int) -> tuple[bytes | memoryview, bool]:
    """A chunk's bytes, and whether they were left raw."""
    from imagecodecs import lzf_encode

    if len(chunk) < rows:
        chunk = np.pad(chunk, ((0, rows - len(chunk)), (0, 0)))
    raw: Any = chunk.data.cast("B")
    probe = raw[len(raw) // 2 :][:_PROBE_BYTES]
    if len(lzf_encode(probe)) < _WORTHWHILE * len(probe) and len(packed := lzf_encode(raw)) < len(raw):
        return bytes(packed), False
    return raw, True
