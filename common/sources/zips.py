"""Zips, whose files are listed and read like those of a folder."""

import lzma
import posixpath
import re
import threading
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial

from ..errors import BadItem, cause_of
from ..folders import names
from ..folders.tree import Tree
from ..hashes import combine
from ..items import Item
from . import inputs
from .samples import SampleFile

_MAX_TABLE_BYTES = 256 << 20
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


def open_zip(path: str) -> "Zip":
    return _opened(path, inputs.stamp(Item("", path)))


@lru_cache(maxsize=4)  # Otherwise each of a zip's shards would parse its directory again.
def _opened(path: str, _stamp: int) -> "Zip":
    return Zip(path)


class Zip:
    """A zip's directory, without hidden files. It may hold one name several times, and keeps no file open."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with inputs.open_file(path) as file:
                self._archive = zipfile.ZipFile(file)
        except (*_ZIP_DAMAGE, NotImplementedError) as error:
            raise BadItem(f"the zip is damaged or cut short ({cause_of(error)})") from None
        self._lock = threading.Lock()  # Without workers, threads share the archive.
        self._table = "", b""
        self._infos: dict[str, list[zipfile.ZipInfo]] = {}
        has_slashes = any("/" in name for name in self._archive.namelist())
        for info in self._archive.infolist():
            *folders, file_name = _path_in_zip(info, has_slashes).split("/")
            name = "/".join([*(folder for folder in folders if folder not in ("", ".", "..")), file_name])
            if not names.is_system(name):
                self._infos.setdefault(name, []).append(info)

    def tree(self) -> Tree:
        folders: dict[str, list[str]] = {}
        for path, (info, *_) in self._infos.items():
            folder, name = posixpath.split(path)
            is_listed = "." in name or (name and self._is_image(info))
            folders.setdefault(folder, []).extend([name] if is_listed else [])
        joined = {folder: "/".join(sorted(folders[folder])) for folder in sorted(folders)}
        return Tree(self.path, joined, lambda path: self.table(path[len(self.path) + 1 :]))

    def byte_ranges(self, members: Iterable[str]) -> Iterator[tuple[int, int]]:
        """Where these files start and end, with room for their headers."""
        infos = (info for name in members for info in self._named(name))
        return ((info.header_offset, info.header_offset + 1024 + info.compress_size) for info in infos)

    def files(self, name: str) -> list[SampleFile]:
        suffix = inputs.suffix_of(name)
        return [SampleFile(suffix, info.file_size, partial(self._read, info)) for info in self._named(name)]

    def table(self, name: str) -> bytes:
        """A file of captions or labels. The last one is kept, as each of its shards reads it again."""
        if (table := self._table)[0] != name:
            if (info := self._infos[name][-1]).file_size > _MAX_TABLE_BYTES:
                raise BadItem("it is larger than the limit of 256 MiB for a table in a zip; unpack the zip")
            table = self._table = name, self._read(info)
        return table[1]

    def digest(self, members: Iterable[str]) -> int:
        """It comes from the zip's own checksums, which reading verifies."""
        return combine(*((name, one.CRC, one.file_size) for name in members for one in self._named(name)))

    def _named(self, name: str) -> list[zipfile.ZipInfo]:
        spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        return self._infos.get(name) or next(filter(None, map(self._infos.get, spellings)), [])

    def _is_image(self, info: zipfile.ZipInfo) -> bool:
        with suppress(BadItem):
            return bool(names.STILL.match(self._read(info, 32)))
        return False

    def _read(self, info: zipfile.ZipInfo, count: int = 0) -> bytes:
        if info.flag_bits & 1:
            raise BadItem("it has a password; unpack the zip first")
        try:
            with (
                self._lock,
                inputs.open_file(self.path) as self._archive.fp,
                self._archive.open(info) as file,
            ):
                return file.read(count or info.file_size + 1)  # A false size must not fill the memory.
        except NotImplementedError:
            raise BadItem("Python cannot read its kind of compression; unpack the zip first") from None
        except _ZIP_DAMAGE as error:
            raise BadItem(f"its part of the zip is damaged ({cause_of(error)})") from None


def _path_in_zip(info: zipfile.ZipInfo, has_slashes: bool) -> str:
    """Without a flag for UTF-8, zipfile reads a name as CP437. macOS writes UTF-8 without that flag."""
    with suppress(UnicodeError):
        name = info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
        return name.replace("\\", "/")
    # In Shift-JIS and others, the byte of a backslash may end a character.
    if has_slashes or "\ufffd" not in info.filename.encode("cp437", "replace").decode("cp932", "replace"):
        return re.sub(r"(?<![^\0-\x7f])\\", "/", info.filename)
    return info.filename.replace("\\", "/")
