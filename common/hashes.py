"""Telling whether a file is still the same.

A *digest* covers content, so it survives copying. A *stamp* covers sizes and times: while it holds
the content need not be read, and when it differs the digest decides. Both are stored in records.
"""

import ast
import errno
import os
import stat
from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

from .errors import BadItem

MAX_INPUT_BYTES = 1 << 30

_script_hashes: dict[str, str] = {}
_LFS = b"version https://git-lfs"


class Identity(NamedTuple):
    digest: int = 0
    stamp: int = 0


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode("utf-8", "surrogatepass"))


def hash_bytes(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def hash_file(path: str) -> int:
    with open(path, "rb", buffering=0, opener=_open_regular) as file:
        return hash_content(file)


def hash_content(file: IO[bytes]) -> int:
    hasher = xxhash.xxh3_64()
    while block := file.read(1 << 20):
        hasher.update(block)
    return hasher.intdigest()


def combine(*parts: object) -> int:
    return hash_text("\0".join(map(str, parts)))


def output_digest(paths: Iterable[str]) -> int:
    return combine(*map(hash_file, paths))


def output_stamp(stats: Iterable[os.stat_result]) -> int:
    return combine(*(f"{each.st_size} {each.st_mtime_ns}" for each in stats))


def open_input(path: str) -> BufferedReader:
    file = open(path, "rb", opener=_open_regular)  # noqa: SIM115
    if os.pread(file.fileno(), len(_LFS), 0) == _LFS:
        file.close()
        raise OSError(errno.EINVAL, "it is a Git LFS pointer; run `git lfs pull` there", path)
    return file


def _open_regular(path: str, flags: int) -> int:
    """Opening a named pipe would wait for ever."""
    if not stat.S_ISREG(mode := os.stat(path).st_mode) and not stat.S_ISDIR(mode):
        raise OSError(errno.EINVAL, "it is a pipe or a device, not a file", path)
    return os.open(path, flags)


def read_file(path: str) -> bytes:
    if os.stat(path).st_size > MAX_INPUT_BYTES:
        raise BadItem("the file is larger than the limit of 1 GiB")
    with open_input(path) as file:
        return file.read()


def stamp_file(path: str) -> str:
    status = os.stat(path)
    # The change time moves even when a tool puts the modification time back.
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


# One unreadable member is a failed sample; the item that holds it still has an identity.
def stamp_member(path: str) -> str:
    try:
        return stamp_file(path)
    except OSError:
        return path


def hash_member(path: str, *, any_size: bool = False) -> int:
    """0 for a file that is unreadable or too large."""
    try:
        return hash_file(path) if any_size or os.path.getsize(path) <= MAX_INPUT_BYTES else 0
    except OSError:
        return 0


def script_hash(script: str, *, starting: bool = False) -> str:
    """A hash of the script without its comments, docstrings and layout, and of the files of common/.

    It is taken when the script is `starting`, as the files may be edited while a model is being fetched.
    """
    if script in _script_hashes and not starting:
        return _script_hashes[script]
    tree = ast.parse(Path(script).read_bytes() if Path(script).is_file() else "")  # A notebook has no file.
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = (line for line in body if not _is_docstring(line))
    shared = filter(Path.is_file, sorted(Path(__file__).parent.rglob("[!.]*.py")))
    _script_hashes[script] = (
        f"{combine(ast.unparse(tree), *(hash_bytes(path.read_bytes()) for path in shared)):016x}"
    )
    return _script_hashes[script]


def _is_docstring(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
