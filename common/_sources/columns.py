"""Which of a table's columns hold the image, the caption and the label."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError
from .samples import CAPTION_NAMES, Wanted, is_video, listed

FILE_NAME, LABEL = "file_name", "label"
NO_IMAGES = "none"  # as --image-column, for prompts whose table names images that are not at hand


class NoSuchColumn(UsageError):
    pass


@dataclass(frozen=True)
class Columns:
    """Names as the table spells them, or "" for none."""

    image: str
    caption: str
    label: str
    unread: tuple[str, ...]  # bytes other than the image's, which a .json cannot hold
    videos: bool  # whether its images seem to be videos

    @property
    def identity(self) -> str:
        """Stored stamps and digests cover this text. Any change to it makes every table's cache stale."""
        roles = {"images": self.image, "captions": self.caption, "labels": self.label}
        text = ", ".join(f'{role} from "{name}"' if name else f"no {role}" for role, name in roles.items())
        unread = ", ".join(name[:40] for name in self.unread[:20])
        more = f" and {len(self.unread) - 20:,} more" if len(self.unread) > 20 else ""
        return f"{text}; not read: {unread or 'none'}{more}" if self.unread else text

    def __str__(self) -> str:
        """For the summary."""
        roles = {"images": self.image, "captions": self.caption, "labels": self.label}
        text = ", ".join(f'{role} from "{name}"' if name else f"no {role}" for role, name in roles.items())
        return f"{text}; not read: {listed(self.unread)}" if self.unread else text


def choose(
    path: str,
    names: Sequence[str],
    wanted: Wanted,
    example: Callable[[str], Any],
    embedded: Collection[str] = (),
    binary: Collection[str] = (),
) -> Columns:
    """`example` gives a column's first value. `embedded` columns hold files, and `binary` ones any bytes."""

    def called(*choices: str) -> list[str]:
        return [name for name in names if name.strip().lower() in choices]

    def one(found: list[str], role: str, flag_value: str, required: bool) -> str:
        advice = f"Its columns: {listed(names)}. Name one with --{role}-column."
        if len(found) > 1:
            raise UsageError(f"{path} has more than one {role} column ({listed(found)}). {advice}")
        if not found and (flag_value or required):
            raise NoSuchColumn(
                f"{path} has no {role} column{flag_value and f' named {flag_value}'}. {advice}"
            )
        return found[0] if found else ""

    def names_files(name: str) -> bool:
        value = example(name)
        return (
            isinstance(value, str)
            and "://" not in value
            and value.strip().lower().endswith(wanted.extensions)
        )

    captions = called(wanted.caption_column) if wanted.caption_column else called(*CAPTION_NAMES)
    if wanted.image_column:
        images = called(wanted.image_column)
    else:
        others = (name for name in names if name not in captions and name not in binary)
        images = list(embedded) or called(FILE_NAME) or list(filter(names_files, others))
    flag_value = "" if wanted.image_column == NO_IMAGES else wanted.image_column
    image = one(images, "image", flag_value, required=not wanted.prompts)
    caption = one(captions, "caption", wanted.caption_column, required=wanted.prompts)
    label = next((name for name in called(LABEL) if whole_number(example(name)) is not None), "")
    videos = "video" in image.lower() if image in embedded else bool(image) and is_video(str(example(image)))
    return Columns(image, caption, label, tuple(name for name in binary if name != image), videos)


def whole_number(value: object) -> int | None:
    """Also from a cell's text, and from the floats that pandas makes of a column with gaps."""
    match = re.fullmatch(
        r"(-?\d{1,18})([.,]0+)?", str(int(value) if isinstance(value, bool) else value).strip()
    )
    return int(match[1]) if match else None
