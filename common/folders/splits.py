"""A data set's splits, as folders, files or a column name them, and the choice that --split makes."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice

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


def is_held_out(name: str) -> bool:
    """A class is seldom called just "test" or "val", unless it has kohya's count, as in 5_test."""
    return parse(name) in (("test", ""), ("val", "")) and not name[0].isdigit()


def depth_among(paths: Collection[str]) -> int | None:
    """Which part of these paths names their splits, if there are several, or one is held out of the rest."""
    named = (path.split("/") for path in paths if _MAY_NAME_ONE.search(path))
    depths = sorted({depth for parts in named for depth, name in enumerate(parts) if parse(name)[0]})
    names = {depth: {part_of(path, depth) for path in paths} for depth in depths}
    found = (depth for rule in (_are_splits, _hold_one_out) for depth in depths if rule(names[depth]))
    return next(found, None)


def are_alike(names: Iterable[str]) -> bool:
    """Whether two names differ only in their splits, which bullet_train and test_tube do not."""
    found = {(split, rest) for split, rest in map(parse, names) if split}
    return len({rest for _, rest in found}) < len(found)


def _are_splits(names: set[str]) -> bool:
    found = {(split, frozenset(rest.split("_")) - {""}) for split, rest in map(parse, names - {""})}
    splits = {split for split, _ in found}
    if are_alike(names) or {"train", "val"} <= splits:
        return True
    # Where there are no other names, one may add words to another, as test_seen does to train.
    first, fewest = min(found, key=lambda each: (len(each[1]), sorted(each[1])))
    return all(splits) and any(split != first and fewest < rest for split, rest in found)


def _hold_one_out(names: set[str]) -> bool:
    return any(map(is_held_out, names)) and len({parse(name)[0] for name in names}) > 1


def of_names(names: Collection[str]) -> dict[str, str]:
    """The split of each, or "". Beside a folder such as test/, the rest is train unless one is called so."""
    found = {name: parse(name)[0] for name in names}
    rest = "train" if "train" not in found.values() and any(map(is_held_out, names)) else ""
    return {name: split or rest for name, split in found.items()}


def are_by_name(holder: str, files: Iterable[str]) -> bool:
    """Whether most of the first files have their split in their own name, as train_0001.png has.

    The name of their folder, tar or table comes first: Karpathy's train split has files of COCO's val2014.
    """
    if parse(posixpath.basename(holder))[0]:
        return False
    named = [bool(parse(posixpath.basename(path))[0]) for path in islice(files, 100)]
    return 2 * sum(named) > len(named)


def place_of(path: str, by_name: bool) -> str:
    """The part of a file's path that may name its split: its folder, or all but the number in its name."""
    return re.sub(r"\d+(?=[^/]*$)", "", path) if by_name else posixpath.dirname(path)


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
        split_of = of_names(set(names.values()))
        taken = self._take(where, split_of, sorted(set(split_of.values()) - {""}))
        return [path for path in paths if names[path] in taken]

    def among_rows(self, where: str, found: set[str]) -> set[str]:
        """Of what `of_cell` and `of_image` gave for the rows of tables, those that the run takes."""
        folders = {each for each in found if each.endswith("/")}
        cells, named = found - folders, sorted(found - folders - {""})
        if named and (len(cells) > 1 or (self.name and not self.is_found)):
            cells = self._take(where, {cell: parse(cell)[0] for cell in cells}, named)
        return cells.union(self.among_paths(where, folders))

    def require_found(self, where: str) -> None:
        """Refuse a --split that has chosen nothing, unless the data's own path names that split."""
        if self.name and not self._has_found(where):
            raise UsageError(f"{where} has no split {self.name}, nor any other. Leave out --split.")

    def _has_found(self, where: str) -> bool:
        *_, folder, name = f"/{where}".split("/")
        return self.is_found or self._is_in(f"{folder}/{name}" if "." in name else name)

    def _take(self, where: str, names: dict[str, str], splits: list[str]) -> set[str]:
        shown = some(splits[:5], len(splits))
        if not self._flag:
            raise UsageError(
                f"{where} holds the splits {shown}. Take one with --split "
                f"{'train' if 'train' in splits else splits[0]}, or all together with --split all."
            )
        if not self.name:
            return set(names)
        wanted = _SPLIT_OF_WORD.get(self.name)
        taken = {name for name in names if name.lower() == self.name or parse(name) == (wanted, "")}
        # cars_train counts only if there is no plain train.
        taken = taken or {name for name in names if names[name] == wanted or self._is_in(name)}
        if not taken:
            raise UsageError(f"{where} has no split {self.name}. Give --split one of: {shown}.")
        self.is_found = True
        first = [name or "the other files" for name in sorted(taken)[:3]]
        remarks.append(f"Taken from {where} for --split {self.name}: {some(first, len(taken))}")
        return taken

    def _is_in(self, path: str) -> bool:
        wanted = _SPLIT_OF_WORD.get(self.name)
        return any(
            parse(name)[0] == wanted if wanted else self.name in re.split(r"[\W_]", name.lower())
            for name in path.split("/")
        )
