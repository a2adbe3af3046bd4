"""Which versions of a script may write to a cache: the one that began it, and those that agreed with it."""

import ast
from pathlib import Path

from .._disk.identity import combine, hash_bytes

_sources: dict[str, bytes] = {}


def remember(script: str) -> None:
    """Read a script as it starts. It may be edited again while a model is being fetched."""
    _sources[script] = Path(script).read_bytes() if Path(script).is_file() else b""  # none in a notebook


def code_hash(script: str) -> int:
    """Of the script without its comments, docstrings and layout, and of the files of common/."""
    if script not in _sources:
        remember(script)
    tree = ast.parse(_sources[script])
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = (line for line in body if not _is_docstring(line))
    shared = sorted(Path(__file__).parents[1].rglob("[!.]*.py"))
    return combine(ast.unparse(tree), *(hash_bytes(path.read_bytes()) for path in shared if path.is_file()))


def _is_docstring(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


class Scripts:
    """An empty file for each version, so that shares can add theirs at the same time."""

    def __init__(self, record_folder: Path, generation: str, code: int) -> None:
        self.folder = record_folder / "scripts"
        self._this = self.folder / f"{generation}-{code:016x}"

    def has_this(self) -> bool:
        return self._this.exists()

    def is_edited(self) -> bool:
        """False for a cache that notes no script, as older ones do: it is trusted."""
        return not self.has_this() and any(self.folder.glob("*-*"))

    def add_this(self, *, alone: bool) -> None:
        """`alone` removes the other versions, which this one was not found to agree with."""
        self.folder.mkdir(exist_ok=True)
        for path in set(self.folder.glob("*-*")) - {self._this} if alone else ():
            path.unlink(missing_ok=True)
        if not self.has_this():
            self._this.touch()
