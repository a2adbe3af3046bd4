"""WebDataset tars, each of which is one shard, and the index.json that our own caches keep beside them."""

import glob
import gzip
import io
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
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from ..atomic import is_url, naming_temporary_folder
from ..cache import migrate
from ..errors import BadItem, UsageError
from ..folders import companions, names, splits
from ..hashes import hash_content, hash_file, hash_text
from ..items import FilePart, Item, input_digest
from ..messages import counted, remarks, some
from . import inputs
from .samples import MAX_CAPTION_BYTES, RawSample, SampleFile, ShardSource, read_sample

Indexes = dict[str, dict[str, Any]]  # what `index_of` gives for each folder

_COMPRESSED = re.compile(r"\.(tar\.(gz|bz2|xz)|tgz)$", re.IGNORECASE)
_NOT_SAMPLES = re.compile(r"__[^/]*__(/|$)")
_TABLES = (*names.METADATA_TABLES, "dataset.json")
_PACKED_TEXTS = ("txt.gz", "json.gz", "cls.gz")  # The webdataset library unpacks these too.
_OUTWARD = re.compile(r"^/+|(?<![^/])\.\.(?=/)")  # Unpacking such a key would write outside its folder.
_MAX_HEADER_BYTES = 1 << 20
_RECORD = ".featcache/webdataset/record.json"
_SCALING = ("scaling_factor", "shift_factor", "latent_patch")


# Which tars to read


def in_folder(folder: str) -> list[str]:
    """Its plain tars. Those that its index.json lists are included, so that a lost one is reported."""
    found = set(glob.glob("*.[tT][aA][rR]", root_dir=folder))
    if found:
        found |= {name for name, samples in index_of(folder).get("shards", {}).items() if samples}
    return [os.path.join(folder, name) for name in sorted(found)]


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
    first = some(left_out[:3], len(left_out))
    if not found:
        raise UsageError(f"The cache's index.json lists no samples in {first}. Finish the job that made it.")
    if left_out:
        remarks.append(
            f"Left out, as index.json lists no samples in them: {counted(len(left_out), 'tar')} ({first})"
        )
    return found


def refuse_splits(where: str, paths: list[str], choice: splits.Choice) -> None:
    """Look for splits before any work: in all of a single tar, or else at the start of a few."""
    found: list[set[str]] = []
    for path in paths[:: 1 + len(paths) // 8] + paths[1:][-1:]:
        # A damaged tar fails later, as a shard.
        with suppress(Exception), inputs.open_file(path) as file, tarfile.open(fileobj=file) as tar:
            keys = (each.key for each in islice(_headers(tar), None if len(paths) == 1 else 100))
            by_name = splits.are_by_name(path, first := list(islice(keys, 100)))
            found.append({splits.place_of(key, by_name) for key in chain(first, keys)})
    places = set().union(*found)
    if len(paths) == 1 or all(splits.depth_among(each) is not None for each in found):
        choice.among_paths(where, places)
    elif splits.depth_among(places) is not None:
        raise UsageError(
            f"The tars of {where} hold different splits, such as {min(places)} and {max(places)}. Give a "
            "pattern for the tars of one split, or take all with --split all."
        )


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


@dataclass(frozen=True, kw_only=True)
class TarSource(ShardSource):
    """Members with one key are one sample, wherever in the tar they are."""

    split_inside: str = ""  # --split, for the splits that show only when a tar is read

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
        return self.options.hashed_with(inputs.stamp(shard), *self._split())

    def shard_digest(self, shard: Item) -> int:
        inputs.prefetch(shard.path)
        content = hash_content(inputs.open_file(shard.path)) if is_url(shard.path) else hash_file(shard.path)
        return self.options.hashed_with(input_digest(shard, [content]), *self._split())

    def _split(self) -> list[str]:
        return [] if self.split_inside in ("", "all") else [self.split_inside]

    def _samples(self, shard: Item, raw: Any) -> Iterator[RawSample]:
        with tarfile.open(fileobj=raw, tarinfo=_StrictTarInfo) as tar, ExitStack() as stack:
            headers = _Headers(shard.path, _headers(tar))
            left_out, masks = self._left_out(shard, headers)
            file: Any = tar.fileobj
            if file is not raw and not headers.are_in_order:
                # Each step back in a compressed stream would decompress it again from the start.
                with naming_temporary_folder():
                    plain = stack.enter_context(tempfile.TemporaryFile())
                    file.seek(0)
                    shutil.copyfileobj(file, plain)
                    plain.flush()
                file = plain
            plain_path = shard.path if file is raw and not is_url(shard.path) else ""
            accompanied = set(masks.values())
            for _, members in groupby(headers, key=lambda header: names.composed(header.key)):
                key = (group := list(members))[0].key
                if key in masks or splits.place_of(key, headers.splits_by_name) in left_out:
                    continue
                files = [_sample_file(file, header, plain_path) for header in group]
                files = [each for each in files if each.suffix != "cls" or not self.options.label_column]
                try:
                    sample = read_sample(key, files, self.options, shard.key)
                except BadItem as error:
                    sample = RawSample.failed(key, error)
                sample.key, sample.in_shard = _OUTWARD.sub("_", sample.key), headers.sample_count
                sample.notes += ("Samples whose mask or thumbnail is left out",) * (key in accompanied)
                yield sample

    def _left_out(self, shard: Item, headers: "_Headers") -> tuple[set[str], dict[str, str]]:
        """The places of the other splits, and the key of each mask with that of its image."""
        if "made_from" in self.facts:  # One of our own runs has chosen these samples.
            return set(), {}
        choice = splits.Choice(self.split_inside)
        try:
            left_out = headers.places - set(choice.among_paths("it", headers.places))
            choice.require_found(shard.path)
        except UsageError as error:
            raise BadItem(str(error).removesuffix(".")) from None
        found = {}
        if headers.may_have_masks:  # A key has no dot, so no suffix makes a mask of its image.
            paths = [f"{header.key}.{header.suffix.rpartition('.')[2]}" for header in headers]
            found = companions.find(lambda: paths, self.options.extensions)
        keys = ((mask.rpartition(".")[0], image.rpartition(".")[0]) for mask, image in found.items())
        return left_out, {mask: image for mask, image in keys if mask != image}


class _TarHeader(NamedTuple):
    key: str
    suffix: str
    offset: int
    size: int


class _Headers:
    """A tar's headers, each moved up to the first one with its key. There may be millions."""

    def __init__(self, path: str, headers: Iterable[_TarHeader]) -> None:
        self._stored, self._ends, hashes = bytearray(), array("Q", [0]), array("Q")
        self.places: set[str] = set()  # which may name the splits
        first_headers = list(islice(headers := iter(headers), 100))
        self.splits_by_name = splits.are_by_name(path, (header.key for header in first_headers))
        self.may_have_masks, table, is_described = False, "", False
        for header in chain(first_headers, headers):
            if (name := f"{posixpath.basename(header.key)}.{header.suffix}").lower() in _TABLES:
                table = name
                continue
            is_described |= header.suffix.startswith(("txt", "cls", "json"))
            self._stored += marshal.dumps(tuple(header))
            self._ends.append(len(self._stored))
            hashes.append(hash_text(names.composed(header.key)))
            self.places.add(splits.place_of(header.key, self.splits_by_name))
            self.may_have_masks |= companions.has_word(header.key)
        if table and not is_described:
            raise BadItem(f"its {table} is not read inside a tar; unpack the tar, or use a zip")
        if not hashes:
            raise BadItem("the tar holds no samples")
        _, first, sample = np.unique(np.array(hashes), return_index=True, return_inverse=True)
        self._order, self.sample_count = np.argsort(first[sample], kind="stable"), len(first)
        self.are_in_order = bool((np.diff(self._order) == 1).all())

    def __iter__(self) -> Iterator[_TarHeader]:
        packed = (self._stored[self._ends[index] : self._ends[index + 1]] for index in self._order)
        return (_TarHeader(*marshal.loads(each)) for each in packed)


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
        if not stem or _NOT_SAMPLES.match(info.name) or names.is_system(info.name):
            continue
        if not suffix and not (info.isreg() and names.STILL.match(tar.extractfile(info).read(32))):
            continue
        if info.issparse():
            raise BadItem(f"{info.name:.300} is stored with holes; pack the tar without --sparse")
        if info.isfile():
            yield _TarHeader(
                posixpath.join(folder, stem), suffix.lower() or "jpg", info.offset_data, info.size
            )
    while rest := tar.fileobj.read(1 << 16):  # Reading to the end also verifies a compression's checksum.
        if rest.strip(b"\0"):
            raise tarfile.ReadError(f"zeros instead of a header at byte {tar.offset}")


def _sample_file(file: Any, header: _TarHeader, plain_path: str) -> SampleFile:
    """`plain_path` is the tar's path, if it is on a disk and is not compressed."""
    if header.suffix.endswith(_PACKED_TEXTS):
        return SampleFile(header.suffix.removesuffix(".gz"), header.size, partial(_unpacked, file, header))
    part = FilePart(plain_path, header.offset, header.size) if plain_path else None
    return SampleFile(header.suffix, header.size, partial(_read, file, header), part=part)


def _unpacked(file: Any, header: _TarHeader) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(_read(file, header))).read(MAX_CAPTION_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadItem(f"its .{header.suffix} is damaged ({error})") from None
    if len(data) > MAX_CAPTION_BYTES:
        raise BadItem(f"its .{header.suffix} unpacks to more than the limit of 1 MiB")
    return data


def _read(file: Any, header: _TarHeader) -> bytes:
    file.seek(header.offset)
    if len(data := file.read(header.size)) < header.size:
        raise tarfile.ReadError("unexpected end of data")
    return data
