"""musubi-tuner's dataset.toml: its [[datasets]] entries, and the images or videos that each one lists.

As in musubi-tuner, a relative path starts at the working directory.
"""

import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..atomic import refuse_url
from ..errors import BadItem, UsageError, cause_of
from ..folders import names
from ..folders.choosing import report_left_out
from ..hashes import read_file
from . import Row, json_rows, rows

if sys.version_info < (3, 11):
    import tomli as tomllib
else:
    import tomllib

_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif")
_VIDEOS = (".mp4", ".webm", ".avi", ".mkv", ".mov", ".flv", ".wmv", ".m4v", ".mpg", ".mpeg")
_INPUTS = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
_EXTRACTIONS = ("head", "chunk", "slide", "uniform", "full")
_FOR_TRAINER = ("batch_size", "num_repeats", "fp_latent_window_size")
_OFF_BY_DEFAULT = ("multiple_target", "fp_1f_no_post")  # They are not supported, but may be set to false.
_OLD_NAMES = re.compile("^(flux_kontext|qwen_image_edit)_")
_RELATIVE = "As in musubi-tuner, a relative path starts at the working directory."


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_size(value: Any) -> bool:
    sides = value if isinstance(value, list) else [value, value]
    return len(sides) == 2 and all(_is_count(side) and 64 <= side <= 8192 for side in sides)


_VALUES: list[tuple[tuple[str, ...], str, Callable[[Any], object]]] = [  # keys, what they hold, and its test
    (
        (*_INPUTS, "cache_directory", "control_directory", "caption_extension"),
        "text",
        lambda value: isinstance(value, str) and value and "\0" not in value,
    ),
    (("resolution", "control_resolution"), "[width, height], each from 64 to 8192", _is_size),
    (("enable_bucket", "bucket_no_upscale", "no_resize_control"), "true or false", lambda v: type(v) is bool),
    (("frame_stride", "frame_sample", "max_frames"), "a whole number from 1 on", _is_count),
    (
        ("target_frames",),
        "a list of whole numbers from 1 on",
        lambda value: isinstance(value, list) and all(map(_is_count, value)),
    ),
    (("frame_extraction",), f"one of {', '.join(_EXTRACTIONS)}", lambda value: value in _EXTRACTIONS),
    (("source_fps",), "a number from 1 to 1000", lambda v: type(v) in (int, float) and 1 <= v <= 1000),
]


class Media(NamedTuple):
    """One image or video of a data set."""

    path: str
    controls: tuple[str, ...] = ()  # the source images of an editing model
    caption: str | None = None  # None: it is in the file beside this one
    origin: str = ""  # its list and line
    problem: str = ""


@dataclass(frozen=True)
class Dataset:
    """One [[datasets]] entry. Apart from `name`, the fields are musubi-tuner's keys, with its defaults."""

    name: str  # for messages
    image_directory: str = ""
    image_jsonl_file: str = ""
    video_directory: str = ""
    video_jsonl_file: str = ""
    cache_directory: str = ""
    caption_extension: str = ""
    resolution: tuple[int, int] = (960, 544)
    enable_bucket: bool = False
    bucket_no_upscale: bool = False
    control_directory: str = ""
    control_resolution: tuple[int, int] | None = None
    no_resize_control: bool = False
    target_frames: list[int] = field(default_factory=lambda: [1])
    frame_extraction: str = "head"
    frame_stride: int = 1
    frame_sample: int = 1
    max_frames: int = 129
    source_fps: float | None = None

    @property
    def has_videos(self) -> bool:
        return bool(self.video_directory or self.video_jsonl_file)

    @property
    def folder(self) -> str:
        return self.image_directory or self.video_directory

    @property
    def location(self) -> str:
        """The folder or the list that holds the data."""
        return os.path.abspath(self.folder or self.image_jsonl_file or self.video_jsonl_file)

    @property
    def cache(self) -> str:
        return os.path.abspath(self.cache_directory or self.folder)

    def media(self) -> list[Media]:
        """The images or videos, without exact repeats. No two have the same stem."""
        listed = self._in_folder() if self.folder else map(self._in_row, rows(Path(self.location)))
        found: dict[object, Media] = {}
        for number, each in enumerate(listed):
            first = found.setdefault(stem(each.path) or number, each)
            if first != each._replace(origin=first.origin):
                one, other = (f"{m.path} ({m.origin})".removesuffix(" ()") for m in (first, each))
                raise UsageError(
                    f"{one} and {other} would share one text file, as musubi-tuner names it after the file "
                    "without its folder and extension. Rename or remove one of them."
                )
        if not found:
            kind = "videos" if self.has_videos else f"images with a {self.caption_extension} file beside them"
            what = f"{kind}. Subfolders are not searched" if self.folder else "rows"
            raise UsageError(f"{self.name}: {self.location} has no {what}. Fix or remove that entry.")
        return list(found.values())

    def caption_file(self, path: str) -> str:
        return os.path.splitext(path)[0] + self.caption_extension

    def caption(self, media: Media) -> str:
        if media.caption is not None:
            return media.caption
        data = read_file(path := self.caption_file(media.path))
        try:
            text = data.decode(json_rows.encoding_of(data[:4]))
        except UnicodeError:
            text = "\0"
        if "\0" in text:
            raise BadItem(f"{path} is not UTF-8; save it as UTF-8")
        return re.sub("\r\n?", "\n", text).strip()

    def _in_folder(self) -> Iterator[Media]:
        """musubi-tuner leaves out an image without a caption, but needs the caption of every video."""
        files = self._files_in(self.location)
        paths = [path for path in files if path.lower().endswith(_VIDEOS if self.has_videos else _IMAGES)]
        captioned = {path for path in paths if os.path.lexists(self.caption_file(path))}
        taken = paths if self.has_videos else sorted(captioned)
        others = {path for path in files if path.lower().endswith(names.MEDIA_EXTENSIONS)}.difference(taken)
        kind = "videos" if self.has_videos else f"images with a {self.caption_extension} caption"
        report_left_out(sorted(others), f"{kind}, in the formats that musubi-tuner takes,")
        controls = self._controls({stem(path) for path in taken})
        for path in taken:
            problem = "" if path in captioned else f"it has no caption: {self.caption_file(path)} is missing"
            if self.control_directory and not controls[stem(path)]:
                problem = f"{self.control_directory} has no image named {stem(path)} or {stem(path)}_0"
            yield Media(path, tuple(control for _, control in sorted(controls[stem(path)])), problem=problem)

    def _controls(self, stems: set[str]) -> dict[str, list[tuple[int, str]]]:
        """For each stem, its control images with their numbers: first `a`, then `a_0`, `a_1` and so on."""
        found, others = defaultdict(list), []
        for path in self._files_in(self.control_directory) if self.control_directory else ():
            start, _, number = stem(path).rpartition("_")
            while start and start not in stems:  # Words may stand before the number.
                start = start.rpartition("_")[0]
            if path.lower().endswith(_IMAGES) and stem(path) in stems:
                found[stem(path)].append((-1, path))
            elif path.lower().endswith(_IMAGES) and start in stems and number.isdecimal():
                found[start].append((int(number), path))
            elif path.lower().endswith(names.MEDIA_EXTENSIONS):
                others.append(path)
        report_left_out(others, "control images that are named after an image, as in a.png or a_0.png,")
        return found

    def _files_in(self, folder: str) -> list[str]:
        try:
            with os.scandir(os.path.abspath(folder)) as entries:
                return sorted(each.path for each in entries if each.name[0] != "." and not each.is_dir())
        except OSError as error:
            raise UsageError(f"{self.name}: cannot list {cause_of(error)}. {_RELATIVE}") from None

    def _in_row(self, row: Row) -> Media:
        try:
            if row.problem:
                raise BadItem(row.problem)
            key = "image_path_0" if row.get("image_path_0") and not row.get("image_path") else "image_path"
            numbered = filter(None, (re.fullmatch(r"control_path(?:_(\d+))?", name) for name in row.value))
            keys = [match[0] for match in sorted(numbered, key=lambda match: int(match[1] or -1))]
            path, *controls = (
                os.path.abspath(row.path(each)) for each in ("video_path" if self.has_videos else key, *keys)
            )
            return Media(path, tuple(controls), row.text("caption"), row.origin)
        except BadItem as error:
            return Media("", origin=row.origin, problem=str(error))


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def datasets(path: str) -> list[Dataset]:
    """Read the TOML, or the same as JSON. Anything that may change the cache, and is not known, stops it."""
    refuse_url(path)
    try:
        data = read_file(path)
        parse = json.loads if path.lower().endswith(".json") else tomllib.loads
        config = parse(data.decode(json_rows.encoding_of(data[:4])))
    except (OSError, BadItem, ValueError, RecursionError) as error:
        cause = cause_of(error).removeprefix(f"{path}: ")
        raise UsageError(f"Cannot read {path} as musubi-tuner's dataset.toml: {cause}.") from None
    general, entries = (
        (config.pop("general", {}), config.pop("datasets", ())) if type(config) is dict else ({}, ())
    )
    if not (entries and type(entries) is list and all(type(each) is dict for each in (general, *entries))):
        raise UsageError(f"{path} has no [[datasets]], in double brackets. Give musubi-tuner's dataset.toml.")
    if config:
        raise UsageError(
            f"{path} has {next(iter(config))} outside [general] and [[datasets]]. Move it there."
        )
    found: dict[str, Dataset] = {}
    for number, entry in enumerate(entries, 1):
        dataset = _dataset(f"{path}, data set {number}", general | entry)
        if (first := found.setdefault(os.path.realpath(dataset.cache), dataset)) is not dataset:
            raise UsageError(
                f"{first.name} and {number} both have their cache in {dataset.cache}. "
                "Give each its own cache_directory."
            )
    return list(found.values())


def _dataset(name: str, entry: dict[str, Any]) -> Dataset:
    values: dict[str, Any] = {}
    for given, value in sorted(entry.items(), key=lambda pair: not _OLD_NAMES.match(pair[0])):
        key = _OLD_NAMES.sub("", given)
        if key in _FOR_TRAINER or value is None or (key in _OFF_BY_DEFAULT and value is False):
            continue
        if not (rule := next((rule for rule in _VALUES if key in rule[0]), None)):
            raise UsageError(
                f"{name}: featcache does not support the key {given}, which may change the cache. "
                "Remove it, or use musubi-tuner's own scripts."
            )
        if not rule[2](value):
            raise UsageError(f"{name}: {given} must be {rule[1]}, not {value!r:.60}.")
        if isinstance(value, str) and not value.isascii() and sys.getfilesystemencoding() != "utf-8":
            raise UsageError(f"{name}: this locale cannot name {given} {value!a}. Set PYTHONUTF8=1.")
        if key.endswith("resolution"):
            value = tuple(value) if isinstance(value, list) else (value, value)
        values[key] = float(value) if key == "source_fps" else value
    if sum(key in values for key in _INPUTS) != 1:
        raise UsageError(f"{name} needs exactly one of {', '.join(_INPUTS)}.")
    dataset = Dataset(name, **values)
    if not dataset.target_frames and dataset.frame_extraction != "full":
        raise UsageError(f"{name}: target_frames is empty. Give the lengths of the clips.")
    if not os.path.exists(dataset.location):
        raise UsageError(f"{name}: {dataset.location} does not exist. {_RELATIVE}")
    if (needed := "caption_extension" if dataset.folder else "cache_directory") not in values:
        raise UsageError(f"{name} needs the key {needed}, as it does for musubi-tuner.")
    return dataset
