"""Which versions of a script may write to a cache: the one that began it, and those that agreed with it."""

import ast
from pathlib import Path

from ..hashes import combine, hash_bytes
from .record import BEGUN_AGAIN_BY, Header

_hashes: dict[str, str] = {}


def code_hash(script: str, *, starting: bool = False) -> str:
    """Of the script without its comments, docstrings and layout, and of the files of common/.

    It is taken when the script is `starting`, as the files may be edited while a model is being fetched.
    """
    if starting or script not in _hashes:
        # A notebook has no file.
        tree = ast.parse(Path(script).read_bytes() if Path(script).is_file() else "")
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = (line for line in body if not _is_docstring(line))
        shared = filter(Path.is_file, sorted(Path(__file__).parents[1].rglob("[!.]*.py")))
        _hashes[script] = (
            f"{combine(ast.unparse(tree), *(hash_bytes(path.read_bytes()) for path in shared)):016x}"
        )
    return _hashes[script]


def _is_docstring(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


class Scripts:
    """An empty file for each version, so that shares can add theirs at the same time.

    A version is trusted only with the settings that it was compared under: it may differ with others.
    """

    def __init__(self, record_folder: Path, code: str) -> None:
        self.folder, self.code = record_folder / "scripts", code

    def is_edited(self, header: Header) -> bool:
        """False for a cache that notes no script, as older ones do: it is trusted."""
        is_known = header.settings.get(BEGUN_AGAIN_BY) == self.code or self._file(header).exists()
        return not is_known and any(self.folder.glob("*-*"))

    def add_this(self, header: Header) -> None:
        if not self._file(header).exists():
            self.folder.mkdir(exist_ok=True)
            self._file(header).touch()

    def _file(self, header: Header) -> Path:
        return self.folder / f"{header.generation}-{self.code}"
