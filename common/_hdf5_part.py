"""One matrix as the bytes of an HDF5 file that plain h5py reads."""

import io
from typing import Any

import h5py
import numpy as np

DATASET = "map"
_CHUNK_BYTES = 1 << 20  # h5py's chunk cache holds one
_PROBE_BYTES = 1 << 14
_WORTHWHILE = 0.9  # compress a chunk if a probe of it shrinks below this


class _Buffer(io.RawIOBase):
    """A BytesIO that is quick to fill: numpy asks for huge pages, and copies without the GIL.

    That counts, as h5py admits one thread at a time.
    """

    def __init__(self, capacity: int) -> None:
        self._bytes = np.zeros(capacity, np.uint8)
        self._at = self._size = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, target: Any) -> int:
        data = self._bytes[self._at : self._at + len(target)]
        np.frombuffer(target, np.uint8)[: len(data)] = data
        self._at += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        self._bytes[self._at : self._at + len(data)] = np.frombuffer(data, np.uint8)
        self._at += len(data)
        self._size = max(self._size, self._at)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._at if size is None else size
        return self._size

    def content(self) -> memoryview:
        return self._bytes[: self._size].data


def part_file(matrix: np.ndarray, compress: bool) -> Any:
    matrix = np.ascontiguousarray(matrix)
    rows = min(len(matrix), max(1, _CHUNK_BYTES // matrix[0].nbytes))
    # Compressed before h5py is entered: its own filter would hold the GIL, and one lock for all threads.
    chunks = [(top, *_lzf(matrix[top : top + rows], rows)) for top in range(0, len(matrix), rows) if compress]
    buffer = _Buffer(matrix.nbytes + 4 * _CHUNK_BYTES)  # room for headers, and a padded last chunk
    with h5py.File(buffer, "w") as file:
        if compress:
            shape = (rows, matrix.shape[1])
            dataset = file.create_dataset(
                DATASET, matrix.shape, matrix.dtype, chunks=shape, compression="lzf"
            )
            for top, data, is_raw in chunks:
                dataset.id.write_direct_chunk((top, 0), data, filter_mask=int(is_raw))
        else:
            file.create_dataset(DATASET, data=matrix)
    return buffer.content()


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
