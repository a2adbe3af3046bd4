"""WebDataset tars, each of which is one shard, and the index.json that our own caches keep beside them."""

import glob
import json
import lzma
import marshal
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..atomic import is_url
from ..cache import migrate
from ..errors import BadItem, UsageError
from ..hashes import hash_content, hash_file, hash_text
from ..items import FilePart, Item, input_digest
from ..messages import counted, remarks, some
from . import inputs
from .samples import RawSample, SampleFile, ShardSource, read_sample

Indexes = dict[str, dict[str, Any]]  # what `index_of` gives for each folder

_COMPRESSED = re.compile(r"\.(tar\.(gz|bz2|xz)|tgz)$", re.IGNORECASE)
_NOT_SAMPLES = re.compile(r"__[^/]*__(/|$)|(.*/)?__MACOSX/")
_MAX_HEADER_BYTES = 1 << 20
_RECORD = ".featcache/webdataset/record.json"
_SCALING = ("scaling_factor", "shift_factor", "latent_patch")


# Which tars to read


def in_folder(folder: str) -> list[str]:
    """Its plain tars. Those that its index.json lists are included, so that a lost one is reported."""
    names = set(glob.glob("*.[tT][aA][rR]", root_dir=folder))
    if names:
        names |= {name for name, samples in index_of(folder).get("shards", {}).items() if samples}
    return [os.path.join(folder, name) for name in sorted(names)]


def items(paths: list[str], indexes: Indexes) -> list[Item]:
    """One item for each tar. In one of our caches, a tar is left out unless the index lists samples in it."""
    found: list[Item] = []
    left_out: list[str] = []
    for path, unique_name in zip(paths, inputs.unique_names(paths), strict=True):
        folder, name = os.path.split(path)
        if indexes[folder] and not indexes[folder]["shards"].get(name) and inputs.exists(path):
            left_out.append(path)
        else:
            found.append(Item(_COMPRESSED.sub(".tar", unique_name), path))
    names = some(left_out[:3], len(left_out))
    if not found:
        raise UsageError(f"The cache's index.json lists no samples in {names}. Finish the job that made it.")
    if left_out:
        remarks.append(
            f"Left out, as index.json lists no samples in them: {counted(len(left_out), 'tar')} ({names})"
        )
    return found


# What our own caches say about themselves


def index_of(folder: str) -> dict[str, Any]:
    """Its index.json, with `shards` as {name: samples}. It is empty unless the folder is a cache."""
    with suppress(ValueError, TypeError, KeyError):
        index = _json_in(f"{folder}/index.json")
        if index["format_version"] > 1:
            raise UsageError(f"{folder}/index.json is from a newer featcache. Update this featcache.")
        return {**index, "shards": {shard["name"]: shard["samples"] for shard in index["shards"]}}
    if inputs.exists(f"{folder}/{_RECORD}"):
        raise UsageError(
            f"{folder} is a cache whose index.json is missing or damaged. Finish the job that made it."
        )
    return {}


def facts(indexes: Indexes) -> dict[str, Any]:
    """What the indexes beside the tars say about their samples. The indexes must agree."""
    merged: dict[str, Any] = {}
    first: dict[str, tuple[str, Any]] = {}
    for folder, index in indexes.items():
        if not index:
            continue
        models = index.get("made_from") or migrate.models_in(_json_in(f"{folder}/{_RECORD}"))
        must_agree = {f"model ({role})": fingerprint for role, fingerprint in models.items()}
        if "scaling_factor" in index:
            must_agree["autoencoder's scaling"] = [index.get(name) for name in _SCALING]
        for what, value in must_agree.items():
            other, expected = first.setdefault(what, (folder, value))
            if value != expected:
                raise UsageError(
                    f"The shards in {other} and in {folder} differ in their {what}, so they cannot go into "
                    "one cache. Give each its own --output."
                )
        if index.get("complete") is False:
            remarks.append(f"Warning: the shards in {folder} are not complete, so neither are these.")
        merged |= {
            name: value
            for name, value in index.items()
            if name not in (*merged, "format_version", "shards", "digests")
        }
        merged["complete"] = merged.get("complete", True) and index.get("complete", True)
        if models:
            merged["made_from"] = merged.get("made_from", {}) | models
    return merged


def _json_in(path: str) -> dict[str, Any]:
    """It is empty if the file is missing or damaged. A server that gives no answer shows neither."""
    try:
        with inputs.open_file(path) as file:
            return dict(json.load(file))
    except ConnectionError:
        raise
    except (OSError, ValueError, TypeError) as error:
        # A bucket may also refuse a file that it lacks.
        lost = f"Warning: {path} is refused. If featcache made these tars, their scale and models are lost."
        if isinstance(error, PermissionError) and path.endswith("index.json") and lost not in remarks:
            remarks.append(lost)
        return {}


# Reading a tar


class TarSource(ShardSource):
    """Members with one key are one sample, wherever in the tar they are."""

    def read(self, shard: Item) -> Iterator[RawSample]:
        inputs.prefetch(shard.path)
        with inputs.open_file(shard.path) as raw:
            try:
                yield from self._samples(shard, raw)
            except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if getattr(error, "errno", None):  # This is an error of the disk, not of the tar.
                    raise
                cause = str(error).partition(":\n")[0]  # tarfile goes on to list each kind that it tried.
                raise BadItem(f"the tar is damaged, or is not a tar ({cause})") from None

    def shard_stamp(self, shard: Item) -> int:
        return self.options.hashed_with(inputs.stamp(shard))

    def shard_digest(self, shard: Item) -> int:
        inputs.prefetch(shard.path)
        content = hash_content(inputs.open_file(shard.path)) if is_url(shard.path) else hash_file(shard.path)
        return self.options.hashed_with(input_digest(shard, [content]))

    def _samples(self, shard: Item, raw: Any) -> Iterator[RawSample]:
        with tarfile.open(fileobj=raw, tarinfo=_StrictTarInfo) as tar, ExitStack() as stack:
            headers, in_order = _grouped_by_key(_headers(tar))
            file: Any = tar.fileobj
            if file is not raw and not in_order:
                # Each step back in a compressed stream would decompress it again from the start.
                plain = stack.enter_context(tempfile.TemporaryFile())
                file.seek(0)
                shutil.copyfileobj(file, plain)
                file = plain
            plain_path = shard.path if file is raw and not is_url(shard.path) else ""
            for key, group in groupby(headers, key=lambda header: header.key):
                wanted = (each for each in group if each.suffix != "cls" or not self.options.label_column)
                files = [_sample_file(file, header, plain_path) for header in wanted]
                try:
                    yield read_sample(key, files, self.options, shard.key)
                except BadItem as error:
                    yield RawSample.failed(key, error)


class _TarHeader(NamedTuple):
    key: str
    suffix: str
    offset: int
    size: int


def _grouped_by_key(headers: Iterable[_TarHeader]) -> tuple[Iterator[_TarHeader], bool]:
    """Move each header up to the first one with its key. Also tell whether none had to move."""
    stored, ends, hashes = bytearray(), array("Q", [0]), array("Q")  # There may be millions.
    for header in headers:
        stored += marshal.dumps(tuple(header))
        ends.append(len(stored))
        hashes.append(hash_text(header.key))
    if not hashes:
        raise BadItem("the tar holds no samples")
    _, first, sample = np.unique(np.array(hashes), return_index=True, return_inverse=True)
    order = np.argsort(first[sample], kind="stable")
    grouped = (_TarHeader(*marshal.loads(stored[ends[index] : ends[index + 1]])) for index in order)
    return grouped, bool((np.diff(order) == 1).all())


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a cut or garbled header for the end of the tar. Here that is an error."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # These are the zeros that end every whole tar.
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        # These types hold long names, which tarfile reads into memory whole.
        if self.size < 0 or (self.size > _MAX_HEADER_BYTES and self.type in b"xXgLK"):
            raise tarfile.ReadError(f"a header claims {self.size} bytes at byte {tar.offset}")
        return super()._proc_member(tar)  # type: ignore[misc]


def _headers(tar: Any) -> Iterator[_TarHeader]:
    """Names are split as in the webdataset library: a key ends at the first dot; a suffix is lower case."""
    while info := tar.next():
        tar.members.clear()  # tarfile would keep every header.
        if info.islnk() or info.issym():
            raise BadItem(f"{info.name:.300} is a link; pack the tar with --dereference --hard-dereference")
        folder, name = posixpath.split(info.name)
        stem, _, suffix = name.partition(".")
        if not stem or not suffix or _NOT_SAMPLES.match(info.name):
            continue
        if info.issparse():
            raise BadItem(f"{info.name:.300} is stored with holes; pack the tar without --sparse")
        if info.isfile():
            yield _TarHeader(posixpath.join(folder, stem), suffix.lower(), info.offset_data, info.size)
    while rest := tar.fileobj.read(1 << 16):  # Reading to the end also verifies a compression's checksum.
        if rest.strip(b"\0"):
            raise tarfile.ReadError(f"zeros instead of a header at byte {tar.offset}")


def _sample_file(file: Any, header: _TarHeader, plain_path: str) -> SampleFile:
    """`plain_path` is the tar's path, if it is on a disk and is not compressed."""
    part = FilePart(plain_path, header.offset, header.size) if plain_path else None
    return SampleFile(header.suffix, header.size, partial(_read, file, header), part=part)


def _read(file: Any, header: _TarHeader) -> bytes:
    file.seek(header.offset)
    if len(data := file.read(header.size)) < header.size:
        raise tarfile.ReadError("unexpected end of data")
    return data
