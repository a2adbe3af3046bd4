"""Read a run of samples from WebDataset tars, passing over the others without reading their data."""

import io
import json
import posixpath
import tarfile
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from ._files import load_npy, reading
from ._shard_index import Shard

Sample = dict[str, Any]
FEATURES = {"latent": "latent.npy", "t5": "t5.npy", "pooled": "pooled.npy"}


def read_run(shards: Iterable[Shard], start: int, stop: int, members: Collection[str]) -> Iterator[Sample]:
    """Samples `start` up to `stop` of the shards laid end to end."""
    for shard in shards:
        if max(start, 0) < min(stop, shard.samples):
            with reading(shard.path):
                yield from _read_shard(shard, start, stop, members)
        start, stop = start - shard.samples, stop - shard.samples


def _read_shard(shard: Shard, start: int, stop: int, members: Collection[str]) -> Iterator[Sample]:
    count = 0
    with tarfile.open(shard.path) as tar:
        for key, files in _grouped_by_key(tar):
            if start <= count < min(stop, shard.samples):
                yield {"shard": shard.path, "key": key, **_contents(tar, files, members)}
            count += 1
            if count == stop < shard.samples:
                return
    # Going on with a wrong count would leave the ranks with unequal numbers of batches.
    if count != shard.samples:
        raise ValueError(f"it has {count} samples, but index.json says {shard.samples}")


def _grouped_by_key(tar: tarfile.TarFile) -> Iterator[tuple[str, dict[str, tarfile.TarInfo]]]:
    for key, group in groupby(_files(tar), key=lambda file: _key(file.name)):
        files = {file.name[len(key) + 1 :]: file for file in group}
        if not files.keys().isdisjoint(FEATURES.values()):
            yield key, files


def _files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while file := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header that it has read
        if file.isfile() and not posixpath.basename(file.name).startswith("."):
            yield file


def _key(name: str) -> str:
    """WebDataset's rule: the path up to the first dot of its base name."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _contents(tar: tarfile.TarFile, files: dict[str, tarfile.TarInfo], members: Collection[str]) -> Sample:
    data = {
        suffix: stream.read()
        for suffix, file in files.items()
        if suffix in (*FEATURES.values(), "txt", *members) and (stream := tar.extractfile(file))
    }
    caption = data.get("txt", b"")
    sample: Sample = {
        "txt": caption.decode(json.detect_encoding(caption), errors="replace").strip(),
        "members": {suffix: data.get(suffix) for suffix in members},
    }
    for feature, suffix in FEATURES.items():
        if suffix in data:
            with reading(files[suffix].name):
                sample[feature] = load_npy(io.BytesIO(data[suffix]))
    return sample
