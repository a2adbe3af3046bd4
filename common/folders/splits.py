"""A data set's splits, as folders, files or a column name them, and the choice that --split makes."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable

from ..errors import UsageError
from ..messages import remarks, some

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["eval", "evaluation"], "eval"),
    **{word: word for word in ("dev", "trainval", "holdout", "extra", "unlabeled", "unsupervised")},
}
_FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs", "of", "public", "private"}
_MAY_NAME_ONE = re.compile("(?i)" + "|".join(_SPLIT_OF_WORD))


def parse(name: str) -> tuple[str, str]:
    """The split that a name holds, or "", and its other words: cars_train2017 gives ("train", "cars")."""
    if not _MAY_NAME_ONE.search(name):
        return "", name
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|(set|data)\b)|\b[0-9a-f]{8,}\b", " ", name)
    words = [word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if word not in _FILLERS]
    found = next((word for word in words if word in _SPLIT_OF_WORD), "")
    return (_SPLIT_OF_WORD[found], "_".join(each for each in words if each != found)) if found else ("", name)


def is_named_in(path: str) -> bool:
    return any(parse(name)[0] for name in path.split("/"))


def part_of(path: str, depth: int) -> str:
    return "".join(path.split("/")[depth : depth + 1])


def depth_among(paths: Iterable[str]) -> int | None:
    """Which part of these paths names their splits, if there are several.

    Names are splits if they differ in nothing else, so bullet_train and test_tube are classes.
    """
    found: dict[tuple[int, str | None], set[str]] = {}
    for path in filter(_MAY_NAME_ONE.search, paths):
        for depth, (split, rest) in enumerate(map(parse, path.split("/"))):
            if split:
                found.setdefault((depth, rest), set()).add(split)
            if split in ("train", "val"):  # No two classes are called so, whatever their other words.
                found.setdefault((depth, None), set()).add(split)
    return min((depth for (depth, _), splits in found.items() if len(splits) > 1), default=None)


def of_cell(cell: object) -> str:
    """For `Choice.among_rows`: a row's value in a column of splits."""
    return "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().lower().rstrip("/")


def of_image(path: str) -> str:
    """For `Choice.among_rows`: the folder of a row's image, if that may name a split. It ends in "/"."""
    folder = posixpath.normpath(path).rpartition("/")[0]
    return f"{folder}/" if _MAY_NAME_ONE.search(folder) else "/"


class Choice:
    """The value of --split. Data may name its splits at several levels, and each asks this for its part."""

    def __init__(self, flag: str | None) -> None:
        self._flag = (flag or "").strip().lower()
        self.name = "" if self._flag == "all" else self._flag  # It is empty unless one split is taken.
        self.takes_all, self.is_found = self._flag == "all", False

    def depth_in(self, where: str, paths: Collection[str]) -> int | None:
        """Which part of these paths names their splits. The one that is asked for needs no known partner."""
        if (depth := depth_among(paths)) is not None or not self.name or self._has_found(where):
            return depth
        parts = [path.split("/") for path in paths]
        depth = min((n for each in parts for n, name in enumerate(each) if self._is_in(name)), default=None)
        return None if depth is None or all(self._is_in(part_of(path, depth)) for path in paths) else depth

    def notice(self, paths: Collection[str]) -> None:
        """These paths have no splits among them, but they may all be of the one that is asked for."""
        self.is_found |= bool(self.name and paths) and all(map(self._is_in, paths))

    def among_paths(self, where: str, paths: Collection[str]) -> list[str]:
        """Those of these files or folders that the run takes."""
        if (depth := self.depth_in(where, paths)) is None:
            self.notice(paths)
            return list(paths)
        names = {path: part_of(path, depth) for path in paths}
        splits = {parse(name)[0] for name in names.values()} - {""}
        taken = self._take(where, set(names.values()), sorted(splits))
        return [path for path in paths if names[path] in taken]

    def among_rows(self, where: str, found: set[str]) -> set[str]:
        """Of what `of_cell` and `of_image` gave for the rows of tables, those that the run takes."""
        folders = {each for each in found if each.endswith("/")}
        cells, named = found - folders, sorted(found - folders - {""})
        if named and (len(cells) > 1 or (self.name and not self.is_found)):
            cells = self._take(where, cells, named)
        return cells.union(self.among_paths(where, folders))

    def require_found(self, where: str) -> None:
        """Refuse a --split that has chosen nothing, unless the data's own path names that split."""
        if self.name and not self._has_found(where):
            raise UsageError(f"{where} has no split {self.name}, nor any other. Leave out --split.")

    def _has_found(self, where: str) -> bool:
        *_, folder, name = f"/{where}".split("/")
        return self.is_found or self._is_in(f"{folder}/{name}" if "." in name else name)

    def _take(self, where: str, names: set[str], splits: list[str]) -> set[str]:
        shown = some(splits[:5], len(splits))
        if not self._flag:
            raise UsageError(
                f"{where} holds the splits {shown}. Take one with --split "
                f"{'train' if 'train' in splits else splits[0]}, or all together with --split all."
            )
        if not self.name:
            return names
        spellings = {name for name in names if parse(name) == (_SPLIT_OF_WORD.get(self.name), "")}
        taken = {name for name in names if name.lower() == self.name} | spellings
        taken = taken or set(filter(self._is_in, names))  # cars_train counts only if there is no plain train.
        if not taken:
            raise UsageError(f"{where} has no split {self.name}. Give --split one of: {shown}.")
        self.is_found = True
        remarks.append(f"Taken from {where} for --split {self.name}: {some(sorted(taken)[:3], len(taken))}")
        return taken

    def _is_in(self, path: str) -> bool:
        wanted = _SPLIT_OF_WORD.get(self.name)
        return any(
            parse(name)[0] == wanted if wanted else self.name in re.split(r"[\W_]", name.lower())
            for name in path.split("/")
        )
