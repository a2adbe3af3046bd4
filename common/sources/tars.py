"""WebDataset tars, each of which is one shard, and the index.json that our own caches keep beside them."""

import bz2
import gzip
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
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import BadItem, UsageError, cause_of
from ..hashes import hash_text
from ..items import FilePart, Item
from ..messages import counted, remarks, some
from . import inputs
from .names import prefixes
from .samples import Packed, SampleFile, Wanted, pack

COMPRESSIONS: dict[str, Any] = {".tar.gz": gzip, ".tgz": gzip, ".tar.bz2": bz2, ".tar.xz": lzma}

_NOT_SAMPLES = re.compile(r"__[^/]*__(/|$)|(.*/)?__MACOSX/")
_MAX_HEADER_BYTES = 1 << 20
_RECORD = ".featcache/webdataset/record.json"
_SCALING = ("scaling_factor", "shift_factor", "latent_patch")


# Which tars to read


def in_folder(folder: str) -> list[str]:
    """Its plain tars. Those that its index.json lists are included, so that a lost one is reported."""
    names = set(inputs.names_in(folder, "*.[tT][aA][rR]"))
    if names:
        names |= {name for name, samples in index_of(folder).get("shards", {}).items() if samples}
    return [os.path.join(folder, name) for name in sorted(names)]


def items(paths: list[str]) -> list[Item]:
    """One item for each tar. In one of our caches, a tar is left out unless the index lists samples in it."""
    indexes = _indexes(paths)
    found: list[Item] = []
    left_out: list[str] = []
    for path, prefix in zip(paths, prefixes(paths), strict=True):
        folder, name = os.path.split(path)
        if indexes[folder] and not indexes[folder]["shards"].get(name) and inputs.exists(path):
            left_out.append(path)
        else:
            name = name[: -len(ending)] + ".tar" if (ending := _compression(path)) else name
            found.append(Item(prefix + name, path))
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
    """Its index.json, with `shards` as {name: samples}. Empty if the folder is not one of our caches."""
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


def facts(paths: list[str]) -> dict[str, Any]:
    """What the indexes beside these tars say about their samples. The indexes must agree."""
    merged: dict[str, Any] = {}
    first: dict[str, tuple[str, Any]] = {}
    for folder, index in _indexes(paths).items():
        if not index:
            continue
        models = index.get("made_from") or _recorded_models(folder)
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


def lacks_labels(cache: str) -> bool:
    """Whether an older featcache began this cache, and stored samples of class folders without labels."""
    if "featcache" in _record_of(cache).get("libraries", ()):
        return False
    for name in inputs.names_in(cache, "[0-9]*.tar"):
        with suppress(BadItem, OSError), _opened(f"{cache}/{name}") as file:
            for key, headers in groupby(_headers(file), key=lambda header: header.key):
                return all(header.suffix != "cls" for header in list(headers)) and "/" in key
    return False


def _indexes(paths: list[str]) -> dict[str, dict[str, Any]]:
    return {folder: index_of(folder) for folder in dict.fromkeys(map(os.path.dirname, paths))}


def _recorded_models(folder: str) -> dict[str, str]:
    """For an older index, which has no `made_from`."""
    with suppress(TypeError, KeyError, AttributeError):
        return {role: model["fingerprint"] for role, model in _record_of(folder)["models"].items()}
    return {}


def _record_of(folder: str) -> dict[str, Any]:
    return _json_in(f"{folder}/{_RECORD}")


def _json_in(path: str) -> dict[str, Any]:
    """Empty if the file is missing or damaged. A server that gives no answer shows neither."""
    try:
        with inputs.open_file(path) as file:
            return dict(json.load(file))
    except ConnectionError:
        raise
    except PermissionError:  # which a bucket may also say of a file that it lacks
        lost = f"Warning: {path} is refused. If featcache made these tars, their scale and models are lost."
        remarks.extend([lost] if path.endswith("index.json") and lost not in remarks else [])
        return {}
    except (OSError, ValueError, TypeError):
        return {}


# Reading a tar


class TarUnpacker(NamedTuple):
    """Members with one key are one sample, wherever in the tar they are."""

    wanted: Wanted

    def unpack(self, shard: Item) -> Iterator[Packed]:
        inputs.fetch_ahead(shard.path)
        with ExitStack() as stack:
            file = stack.enter_context(_opened(shard.path))
            headers, in_order = _grouped_by_key(_headers(file))
            if _compression(shard.path) and not in_order:
                # Each step back in a compressed stream would decompress it again from the start.
                plain = stack.enter_context(tempfile.TemporaryFile())
                file.seek(0)
                shutil.copyfileobj(file, plain)
                file = plain
            for key, group in groupby(headers, key=lambda header: header.key):
                read = (each for each in group if each.suffix != "cls" or not self.wanted.label_column)
                files = [_sample_file(shard.path, file, header) for header in read]
                try:
                    yield pack(key, files, self.wanted, shard.key)
                except BadItem as error:
                    yield Packed(key, {}, problem=str(error))

    def stamp(self, shard: Item) -> int:
        return self.wanted.hashed_with(inputs.stamp(shard))

    def digest(self, shard: Item) -> int:
        return self.wanted.hashed_with(inputs.digest(shard))


class _TarHeader(NamedTuple):
    key: str
    suffix: str
    offset: int
    size: int


def _grouped_by_key(headers: Iterable[_TarHeader]) -> tuple[Iterator[_TarHeader], bool]:
    """Move each header up to the first one with its key. Also tells whether none had to move."""
    stored, ends, hashes = bytearray(), array("Q", [0]), array("Q")  # compact, since there may be millions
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
            if type(error).__name__ == "EOFHeaderError":  # the zeros that end every whole tar
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        # These types hold long names, which tarfile reads into memory whole.
        if self.size < 0 or (self.size > _MAX_HEADER_BYTES and self.type in b"xXgLK"):
            raise tarfile.ReadError(f"a header claims {self.size} bytes at byte {tar.offset}")
        return super()._proc_member(tar)  # type: ignore[misc]


@lru_cache(maxsize=16)
def _compression(path: str) -> str:
    return next((ending for ending in COMPRESSIONS if path.lower().endswith(ending)), "")


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    ending = _compression(path)
    with (
        inputs.open_file(path) as raw,
        COMPRESSIONS[ending].open(raw) if ending else nullcontext(raw) as file,
    ):
        try:
            yield file
        except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # an error of the disk, not of the tar
                raise
            raise BadItem(
                f"the tar is damaged, or is not a {ending or 'plain tar'} ({cause_of(error)})"
            ) from None


def _headers(file: IO[bytes]) -> Iterator[_TarHeader]:
    """Names are split as in the webdataset library: a key ends at the first dot; a suffix is lower case."""
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictTarInfo) as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            if info.islnk() or info.issym():
                raise BadItem(f"{info.name} is a link; pack the tar with --dereference --hard-dereference")
            folder, name = posixpath.split(info.name)
            stem, _, suffix = name.partition(".")
            if not stem or not suffix or _NOT_SAMPLES.match(info.name):
                continue
            if info.issparse():
                raise BadItem(f"{info.name} is stored with holes; pack the tar without --sparse")
            if info.isfile():
                yield _TarHeader(posixpath.join(folder, stem), suffix.lower(), info.offset_data, info.size)
        while rest := file.read(1 << 16):
            if rest.strip(b"\0"):
                raise tarfile.ReadError(f"zeros instead of a header at byte {tar.offset}")


def _sample_file(path: str, file: IO[bytes], header: _TarHeader) -> SampleFile:
    part = None if _compression(path) or inputs.is_url(path) else FilePart(path, header.offset, header.size)
    return SampleFile(header.suffix, header.size, partial(_read, file, header), part=part)


def _read(file: IO[bytes], header: _TarHeader) -> bytes:
    file.seek(header.offset)
    if len(data := file.read(header.size)) < header.size:
        raise tarfile.ReadError("unexpected end of data")
    return data
