"""What every format of table shares: the choice of its image, caption and label columns."""

import json
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NamedTuple

import xxhash

from ..errors import BadItem, UsageError
from ..folders import splits
from ..folders.names import is_video
from ..messages import remarks
from .inputs import listed
from .samples import ReadOptions, is_unclear_number, whole_number

_MAY_HOLD_SPLITS = re.compile(r"(data|dataset|image|sub)?[ _]?(set|split)([ _]name)?|partition|usage|phase")

_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no")
_SPLIT_FLAG = re.compile(r"is[ _]?(train(ing)?|test|val(idation)?)")  # is_valid may mean "not damaged".

TableRow = dict[str, Any] | BadItem  # An unreadable row stays in the table, as its error.
Span = tuple[int, ...]  # where a shard's rows lie in their table; it starts with the number of the first row


class NoSuchColumn(UsageError):
    """A table lacks a column that the run needs. `names` are those that it has."""

    def __init__(self, message: str, names: Sequence[str]) -> None:
        super().__init__(message)
        self.names = {name.strip().lower() for name in names}


class Columns(NamedTuple):
    """Which columns hold what. Names are as the table spells them, or "" for none."""

    image: str
    caption: str
    label: str
    unread: tuple[str, ...]  # other columns of bytes, which a .json cannot hold

    @property
    def identity(self) -> str:
        """Stored stamps and digests cover this text. Any change to it makes every table's cache stale."""
        roles = {"images": self.image, "captions": self.caption, "labels": self.label}
        text = ", ".join(f'{role} from "{name}"' if name else f"no {role}" for role, name in roles.items())
        unread = ", ".join(name[:40] for name in self.unread[:20])
        more = f" and {len(self.unread) - 20:,} more" if len(self.unread) > 20 else ""
        return f"{text}; not read: {unread or 'none'}{more}" if self.unread else text


class Table(ABC):
    """One file of rows. `embedded` names its columns that hold files, and `binary` those with any bytes."""

    partition: Mapping[str, Any] = {}  # cells that all rows share, and that only the file's folders name

    def __init__(
        self,
        path: str,
        options: ReadOptions,
        names: Sequence[str],
        embedded: Collection[str] = (),
        binary: Collection[str] = (),
    ) -> None:
        self.path, self.folder = path, posixpath.normpath(options.image_root or os.path.dirname(path))
        self.options, self.names = options, names
        image = self._image_column(embedded, binary)
        unread = tuple(name for name in binary if name != image)
        self.columns = Columns(image, self._caption_column(), self._label_column(), unread)
        self.embeds = image in embedded  # whether the image column holds the images themselves
        # Later rows may have labels. The flag then changes the samples, though it changes no column.
        self.drops_late_labels = options.label_column == "none" and not self._usual_label_column()
        self.split_column = next(chain(self._called("split"), filter(self._holds_splits, self.names)), "")
        paths = map(str, self.examples(image)) if image and not self.embeds else ()
        self._splits_by_name = splits.are_by_name(path, paths)

    @abstractmethod
    def examples(self, name: str) -> list[Any]:
        """The first values of a column, without the empty ones."""

    @abstractmethod
    def surveyed(self, size: int, names: list[str]) -> Iterator[tuple[Span, list[list[Any]]]]:
        """Cut the table into shards of about `size` rows, each with the values of these columns in it."""

    @abstractmethod
    def rows(self, span: Span) -> Iterator[TableRow]: ...

    def split_of(self, row: dict[str, Any]) -> str:
        """What says which split a row is of: its cell, or else its image's path, if that may name one."""
        return self.splits_of([row.get(self.split_column or self.columns.image)]).pop()

    def splits_of(self, cells: list[Any]) -> set[str]:
        """That for each of these cells, which are of the split column or else of the image column."""
        if flag := _SPLIT_FLAG.fullmatch(self.split_column.strip().lower()):
            other = "test" if flag[1].startswith("train") else "train"
            meanings = dict.fromkeys(_YES, flag[1]) | dict.fromkeys(_NO, other)
            return {meanings.get(cell, cell) for cell in map(splits.of_cell, cells)}
        if self.split_column:
            return set(map(splits.of_cell, cells))
        paths = (cell.strip().replace("\\", "/") if isinstance(cell, str) else "" for cell in cells)
        return {
            splits.of_image(f"{place}/x")
            for place in {splits.place_of(path, self._splits_by_name) for path in paths}
        }

    def holds_videos(self) -> bool:
        image = self.columns.image
        return "video" in image.lower() if self.embeds else bool(image) and is_video(self._first_text(image))

    def rows_digest(self, span: Span) -> int:
        hasher = xxhash.xxh3_64()
        for row in self.rows(span):
            hasher.update(json.dumps(row, default=str).encode())
        return hasher.intdigest()

    def image_hashes(self, span: Span) -> Iterator[int]:
        """For each row, a hash that covers its embedded images in every column. It is 0 if none are read."""
        return repeat(0)

    def may_name_files(self, span: Span) -> bool:
        """If not, the rows need not be read to find the files of their images."""
        return bool(self.columns.image)

    def image_cell(self, row: TableRow) -> Any:
        """A row's image: its file's name or its bytes, or whatever else the cell holds."""
        cell = row.get(self.columns.image) if self.columns.image and isinstance(row, dict) else None
        return (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell

    def image_name(self, row: TableRow) -> str:
        """The file that a row names, or "" if it names none."""
        cell = self.image_cell(row)
        with suppress(UnicodeError):
            if isinstance(cell, str) and b"\0" not in os.fsencode(cell):
                # The table may come from Windows. Flickr8k numbers an image's rows, as in 1.jpg#0.
                return re.sub(r"#\d+$", "", cell.strip().replace("\\", "/"))
        return ""

    def image_names(self, span: Span) -> list[str]:
        rows = self.rows(span) if self.may_name_files(span) else ()
        return list(filter(None, map(self.image_name, rows)))

    def path_of(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    def _image_column(self, embedded: Collection[str], binary: Collection[str]) -> str:
        flag, captions = self.options.image_column, self.options.captions_among(self.names)
        if flag:
            found = self._called(flag)
        else:
            others = (name for name in self.names if name not in captions and name not in binary)
            paths = filter(self._holds_paths, others)
            found = [*embedded, *paths] if self.options.sees == "source" else []  # The target is no default.
            found = found or list(embedded) or self._called("file_name") or list(paths)
        is_needed = bool(self.options.sees) or not self.options.prompts
        return self._only(found, "image", "" if flag == "none" else flag, required=is_needed)

    def _caption_column(self) -> str:
        flag, found = self.options.caption_column, self.options.captions_among(self.names)
        if len(found) > 1 and not (self.options.prompts or flag):
            remarks.append(
                f"{self.path} has several caption columns. Without --caption-column, all go to .json."
            )
            return ""
        return self._only(found, "caption", flag, required=self.options.needs_captions)

    def _label_column(self) -> str:
        flag = self.options.label_column
        if flag in ("", "none"):
            return "" if flag else self._usual_label_column()
        label = self._only(self._called(flag), "label", flag, required=True)
        if self.examples(label) and not self._holds_numbers(label):
            raise UsageError(
                f'The column "{label}" of {self.path} holds no class numbers. Name one that does.'
            )
        return label

    def _usual_label_column(self) -> str:
        return next(filter(self._holds_numbers, self._called("label")), "")

    def _only(self, found: list[str], role: str, flag: str, *, required: bool) -> str:
        advice = f"Its columns: {listed(self.names)}. Name one with --{role}-column."
        if self.options.sees and role == "image":
            advice += (
                " This pipeline sees each image. Without images, give its family's pipeline for text alone."
            )
        if len(found) > 1:
            raise UsageError(f"{self.path} has more than one {role} column ({listed(found)}). {advice}")
        if not found and (flag or required):
            raise NoSuchColumn(
                f"{self.path} has no {role} column{flag and f' named {flag}'}. {advice}", self.names
            )
        return found[0] if found else ""

    def _called(self, choice: str) -> list[str]:
        return [name for name in self.names if name.strip().lower() == choice]

    def _holds_numbers(self, name: str) -> bool:
        values = self.examples(name)
        return any(whole_number(value) is not None or is_unclear_number(value) for value in values)

    def _holds_splits(self, name: str) -> bool:
        plain = name.strip().lower()
        cells = set(map(str, self.examples(name))) if _MAY_HOLD_SPLITS.fullmatch(plain) else set()
        is_numbered = plain == "partition" and cells and cells <= set("012")  # as in CelebA
        return bool(_SPLIT_FLAG.fullmatch(plain) or is_numbered) or any(
            not splits.parse(cell)[1] for cell in cells
        )

    def _holds_paths(self, name: str) -> bool:
        cell = self._first_text(name)
        return "://" not in cell and cell.strip().lower().endswith(self.options.extensions)

    def _first_text(self, name: str) -> str:
        return next((cell for cell in self.examples(name)[:1] if isinstance(cell, str)), "")
