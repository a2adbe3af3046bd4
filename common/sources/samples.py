"""What tars, trees and tables share: a sample as it was read, and the source that makes a task of it."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ..atomic import is_url
from ..errors import BadItem, cause_of
from ..folders.names import IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, VIDEO_EXTENSIONS
from ..hashes import MAX_INPUT_BYTES, Identity, combine, hash_bytes, hash_text, read_file
from ..items import Excerpt, FilePart, Item, RowId, Source, Task
from ..lists.json_rows import encoding_of
from ..loop.counters import NO_CAPTION, NO_LABEL
from .inputs import listed, open_file, suffix_of

VIDEO_WEIGHT = 32  # In a shard, a video counts as this many images, so a few hundred keep many ranks busy.
CAPTION_NAMES = ("text", "caption", "prompt")
MAX_CAPTION_BYTES = 1 << 20
# Every record of a shard's sample table is as wide as the widest, so one sample could make the table huge.
MAX_MEMBERS = 100
MAX_NAME_BYTES = 2048  # of a sample's key and suffixes together

_OF_EVERY_CLIP = ("txt", "cls", "json", ".npy", ".safetensors", *CAPTION_NAMES)
_LARGE_BYTES = 16 << 10  # A writer reads a larger member from the input file.
_CAPTION_TOO_LONG = "its caption is larger than the limit of 1 MiB"
_SEVERAL_LINES = "Captions of several lines, each taken whole (--caption-column txt.2 takes the second line)"
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'’\s]\d{3})+")


class ReadOptions(NamedTuple):
    """What a run asks of its source. Column names are in lower case."""

    image_column: str = ""
    caption_column: str = ""
    label_column: str = ""
    prompts: bool = False  # The model reads captions, so a sample needs no image.
    videos: bool = False
    images: bool = True  # If False, images and videos are not kept, and only a glimpse of each is read.
    caption: str | None = None  # for each sample that has none
    shard_size: int = 1000
    image_root: str = ""  # where a table's paths start, if not in its own folder
    sees: str = ""  # What a prompt's model sees too: a video's first "frame", or the "source" of an edit.

    @property
    def reads_frames(self) -> bool:
        return self.videos and (bool(self.sees) or not self.prompts)

    @property
    def keeps_images(self) -> bool:
        """Whether the output holds the images and videos."""
        return self.prompts and self.images and not self.sees

    @property
    def needs_captions(self) -> bool:
        return self.prompts and self.caption is None

    @property
    def extensions(self) -> tuple[str, ...]:
        """The best comes first: a .jpg beside a video is its thumbnail, and a .png beside a .jpg its mask."""
        return VIDEO_EXTENSIONS + IMAGE_EXTENSIONS if self.videos else IMAGE_EXTENSIONS

    @property
    def caption_names(self) -> tuple[str, ...]:
        """What the caption may be called as a column, or as a field of a .json. text.2 is in `text`."""
        flag = self.caption_column
        return (flag, re.sub(r"\.[1-9]\d{0,3}$", "", flag)) if flag else CAPTION_NAMES

    def captions_among(self, names: Iterable[str]) -> list[str]:
        found = [name for name in names if name.strip().lower() in self.caption_names]
        return [name for name in found if name.strip().lower() == self.caption_column] or found

    def caption_number(self, column: str) -> int:
        """The 2 of --caption-column text.2, or 0 if the flag chooses none of this column's captions."""
        return int(self.caption_column[len(column.strip()) + 1 :] or 0)

    def hashed_with(self, identity: int, *added: object) -> int:
        """Make a stamp or digest cover the column flags and `added`. Without either, it stays the same."""
        added += (self.label_column,) if self.label_column else ()
        if self.image_column or self.caption_column or added:
            return combine(identity, self.image_column, self.caption_column, *added)
        return identity


@dataclass(slots=True)
class RawSample:
    """One sample of a shard, before it is decoded."""

    key: str
    members: dict[str, bytes] = field(
        default_factory=dict
    )  # by suffix; "txt" is the caption, "cls" the label
    image: str = ""  # the suffix of the image or video, if there is one
    video_path: str = ""  # A video in a file of its own is not among the members, as it is not read whole.
    excerpt: Excerpt | None = None  # of the video, if its row gives a span
    parts: dict[str, FilePart] = field(default_factory=dict)  # where the large members lie in the input
    row_id: RowId | None = None  # It is None if the key alone identifies the sample, as in a folder.
    file: int = 0  # This and the next are as in a RowId.
    glimpse: int = 0
    notes: tuple[str, ...] = ()  # for the summary to count
    problem: str = ""  # why it cannot be used
    in_shard: int = 0  # about how many samples its shard has, for the progress

    @classmethod
    def failed(cls, key: str, error: Exception) -> "RawSample":
        return cls(key if len(key) <= 300 else f"{key[:60]}...{key[-20:]}", problem=cause_of(error))

    def put(self, suffix: str, data: bytes) -> None:
        self.members[suffix] = data
        self.parts.pop(suffix, None)

    def put_caption(self, cell: object, column: str, options: ReadOptions) -> None:
        """Take the caption from a table's cell, or from a field of a .json. Either may hold a list."""
        captions, number = cell if isinstance(cell, list) else [cell], options.caption_number(column)
        if len(captions) < (number or 1):
            raise BadItem(f'its "{column}" has no caption number {number or 1}')
        caption = captions[(number or 1) - 1]
        if not isinstance(caption, str):
            raise BadItem(f'its caption "{column}" is {json.dumps(cell, default=str)[:40]}, not text')
        if len(captions) > 1 and not number:
            self.notes += (
                "Lists of captions, of which the first is taken (--caption-column NAME.2 takes the second)",
            )
        self.put("txt", caption.encode(errors="surrogatepass"))  # Invalid text stays so, and fails later.

    def put_caption_file(self, suffix: str, options: ReadOptions) -> None:
        """Take the caption from this member: all of it, or the line that --caption-column txt.2 chooses."""
        self.put("txt", self.members[suffix])
        lines = [line for line in self.caption_text().splitlines() if line.strip()]
        if options.caption_column.rpartition(".")[0] == suffix:
            self.put_caption(lines, suffix, options)
        elif len(lines) > 1:
            self.notes += (_SEVERAL_LINES,)

    def put_caption_from_json(self, options: ReadOptions) -> None:
        fields = self.json_fields()
        found = options.captions_among(fields)
        # --caption must not hide that there are several caption files, and that no flag chooses one.
        has_files = any(suffix.endswith((".txt", *CAPTION_NAMES)) for suffix in self.members)
        may_lack_caption = options.caption is not None and (options.caption_column or not has_files)
        if may_lack_caption and all(fields[name] is None for name in found):
            self.put("txt", b"")
        elif len(found) == 1:
            self.put_caption(fields[found[0]], found[0], options)
        else:
            caption = (
                f'the caption "{options.caption_column}"' if options.caption_column else "a .txt caption"
            )
            within = f"; fields of its .json: {listed(fields)}" if fields else ""
            raise BadItem(
                f"the sample lacks {caption} (its members: {listed(self.members)}{within}; "
                "--caption-column names one)"
            )

    def json_fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(self.members.get("json", b"{}"))
        except (ValueError, RecursionError) as error:
            raise BadItem(f"its .json is not valid JSON ({error})") from None
        if not isinstance(fields, dict):
            raise BadItem("its .json is not an object with fields")
        return fields

    def caption_text(self) -> str:
        caption = self.members.get("txt", b"")
        if len(caption) > MAX_CAPTION_BYTES:
            raise BadItem(_CAPTION_TOO_LONG)
        with suppress(UnicodeError):
            if "\0" not in (text := caption.decode(encoding_of(caption))):
                return text.strip()
        raise BadItem("its caption is not UTF-8, or UTF-16 with a byte-order mark; save it as UTF-8")


# From a shard to its tasks


@dataclass(frozen=True, kw_only=True)
class ShardSource(Source, ABC):
    """Each item with a path is a shard of many samples. One without, such as the null prompt, is not.

    A subclass reads one kind of input. This class adds what --caption and --no-images do.
    """

    options: ReadOptions
    facts: dict[str, Any] = field(default_factory=dict)  # from the indexes of input shards; see `tars.facts`
    cut: Callable[[Item, bytes], dict[int, Item]] | None = None  # a video into clips, by their first frames

    holds_shards = True

    @abstractmethod
    def read(self, shard: Item) -> Iterator[RawSample]:
        """The samples, always in one order. BadItem or OSError fails the whole shard."""

    @abstractmethod
    def shard_stamp(self, shard: Item) -> int: ...

    @abstractmethod
    def shard_digest(self, shard: Item) -> int: ...

    @property
    def choices(self) -> dict[str, Any]:
        column = {"image_column": self.options.image_column} if self.options.image_column else {}
        return {"images": self.options.images and not self.options.sees, **column}

    def tasks(self, item: Item) -> Iterator[Task]:
        return self._shard_tasks(item) if item.path else super().tasks(item)

    def stamp(self, item: Item) -> int:
        if not item.path:
            return super().stamp(item)
        stamp, images, caption = self.shard_stamp(item), self.options.images, self.options.caption
        return stamp if images and caption is None else combine(stamp, images, repr(caption))

    def digest(self, item: Item) -> int:
        if not item.path:
            return super().digest(item)
        if not self.options.images:
            return self._digests_without_images(item)[0]
        digest = self.shard_digest(item)
        return digest if self.options.caption is None else combine(digest, self.options.caption)

    def has_digest(self, item: Item, recorded: int) -> bool:
        if item.path and not self.options.images:
            return recorded in self._digests_without_images(item)
        return super().has_digest(item, recorded)

    def _digests_without_images(self, shard: Item) -> tuple[int, int]:
        """They cover only what is read. The second is that of a shard whose table has no glimpses."""
        samples = [(_sample_digest(sample), sample.glimpse) for sample in self._captioned(shard)]
        digest, glimpses = combine(*(each for each, _ in samples)), [each for _, each in samples]
        return combine(digest, *glimpses) if any(glimpses) else digest, digest

    def identity(self, item: Item, when_read: Identity) -> Identity:
        if not item.path or is_url(item.path):
            return when_read
        now = Identity(self.digest(item), self.stamp(item))
        if now.stamp != when_read.stamp:
            raise BadItem("it changed while it was being read")
        return now

    def _captioned(self, shard: Item) -> Iterator[RawSample]:
        for sample in self.read(shard):
            own = sample.members.get("txt", b"")
            if self.options.caption is not None and not own.decode(encoding_of(own), "replace").strip():
                sample.put("txt", os.fsencode(self.options.caption))
                sample.notes += ("Samples without a caption, which got --caption",)
            yield sample

    def _shard_tasks(self, shard: Item) -> Iterator[Task]:
        """Each task waits until the next is read, because the last task must say that it is the last."""
        task, position = None, 0
        try:
            # Only the reader has a copy of a remote file. A local file is hashed later, by a writer.
            identity = Identity(stamp=self.stamp(shard), digest=is_url(shard.path) and self.digest(shard))
            for sample in self._captioned(shard):
                for clip in (clips := self._clips(self._task(shard, sample))):
                    if task:
                        yield task
                        position += 1
                    task, in_shard = clip, sample.in_shard * len(clips)
                    task.position, task.identity, task.in_shard = position, identity, in_shard
            if task is None:
                raise BadItem("it holds no samples")
        except (BadItem, OSError) as error:
            problem = cause_of(error).removeprefix(f"{shard.path}: ")
            task = Task(shard._replace(problem=problem), shard.key, position=position)
        task.last_of = shard
        yield task

    def _clips(self, task: Task) -> list[Task]:
        """With --clips, each clip is a sample. Its key is the video's, then @ and its first frame."""
        if not self.cut or task.item.problem:
            return [task]
        try:
            clips = self.cut(task.item, bytes(task.data or b""))
        except (BadItem, OSError, ValueError, ArithmeticError) as error:
            problem = cause_of(error).removeprefix(f"{task.item.path}: ")
            return [Task(task.item._replace(problem=problem), task.output, name=task.name)]
        kept = {suffix: data for suffix, data in task.kept.items() if suffix.endswith(_OF_EVERY_CLIP)}
        if len(kept) < len(task.kept):
            task.kept, task.notes = (
                kept,
                (*task.notes, "Clips without their video's other files, such as audio"),
            )
        return [
            replace(
                task, item=item._replace(origin=f"{item.origin}@{first:05d}"), name=f"{task.name}@{first:05d}"
            )
            for first, item in clips.items()
        ]

    def _task(self, shard: Item, sample: RawSample) -> Task:
        """Take out of the sample what the model reads. The output keeps the other members."""
        origin = os.path.join(shard.path, sample.key) if shard.members else f"{shard.path}: {sample.key}"
        try:
            if sample.problem:
                raise BadItem(sample.problem)
            item, data = Item("", origin=origin), b""
            if self.options.sees or not self.options.prompts:
                item = item._replace(path=sample.video_path, excerpt=sample.excerpt)
                data = _take_image(sample, self.options)
            if self.options.prompts:
                item = item._replace(text=_take_caption(sample, self.options))
        except (BadItem, OSError) as error:
            return Task(Item("", origin=origin, problem=cause_of(error)), shard.key, name=sample.key)
        if sample.members.get("cls", b"").strip() == b"-1":  # A trainer would take it for the last class.
            del sample.members["cls"]
        if not sample.members.get("txt", b"").strip():
            sample.notes += (NO_CAPTION,)
        if (label := class_number(sample.members.get("cls"))) is None:
            sample.notes += (NO_LABEL,)
        task = Task(item, shard.key, name=sample.key, data=data, kept={**sample.members, **sample.parts})
        task.notes, task.label = sample.notes, label
        row_id = sample.row_id or RowId(hash_text(sample.key), hash_text(sample.key))
        task.row_id = row_id._replace(file=sample.file, glimpse=sample.glimpse)
        return task


def _take_image(sample: RawSample, options: ReadOptions) -> bytes:
    if not sample.image:
        has_video = any(f".{suffix}".endswith(VIDEO_EXTENSIONS) for suffix in sample.members)
        advice = "a video needs --frames" if has_video else "--image-column names one"
        advice = "give the original data, and join the caches" if "latent.npy" in sample.members else advice
        raise BadItem(f"the sample lacks an image (its members: {listed(sample.members)}; {advice})")
    sample.caption_text()  # This run does not need the caption, but a trainer must be able to read it.
    sample.parts.pop(sample.image, None)
    image = sample.members.pop(sample.image, b"")
    others = [suffix for suffix in sample.members if _is_media(suffix)]
    if others and options.sees == "source" and not options.image_column:
        raise BadItem(
            f"it has several images ({listed([sample.image, *others])}); --image-column names the source"
        )
    if others and not options.sees:
        sample.notes += ("Samples with a second image or video, which gets no latent",)
    for suffix in others if options.sees else ():  # Shards of text hold no images.
        del sample.members[suffix]
        sample.parts.pop(suffix, None)
    return image


def _take_caption(sample: RawSample, options: ReadOptions) -> str:
    """With --images, the image stays in the sample, so that the latents script can run on the output."""
    if "txt" not in sample.members:
        sample.put_caption_from_json(options)
    if sample.video_path and options.keeps_images:
        with open_file(sample.video_path) as file:  # An unreadable video then fails only its sample.
            sample.parts[sample.image] = FilePart(sample.video_path, 0, file.seek(0, os.SEEK_END))
        if sample.parts[sample.image].size > MAX_INPUT_BYTES:
            raise BadItem("the file is larger than the limit of 1 GiB")
    return sample.caption_text()


def _sample_digest(sample: RawSample) -> int:
    members = sample.members
    return combine(sample.key, *(sample.row_id or ())[:4], *members, *map(hash_bytes, members.values()))


# From files to a sample


class SampleFile(NamedTuple):
    """One file of a sample, in a folder or an archive. It has not been read yet."""

    suffix: str
    size: int
    read: Callable[[], bytes]
    path: str = ""  # It is empty inside an archive.
    part: FilePart | None = None  # where it lies, unless it is compressed or on a server

    @classmethod
    def at(cls, path: str) -> "SampleFile":
        size = os.path.getsize(path)
        return cls(suffix_of(path), size, partial(read_file, path), path, FilePart(path, 0, size))


def read_sample(key: str, files: Sequence[SampleFile], options: ReadOptions, tar: str = "") -> RawSample:
    """Read a sample's files in their order, or raise BadItem. `tar` names the tar that holds them."""
    suffixes = tuple(file.suffix for file in files)
    check_names(key, suffixes)
    if len(set(suffixes)) < len(suffixes):
        raise BadItem(f"two samples have this key (its members: {listed(suffixes)})")
    image, caption = image_and_caption(suffixes, options)
    sample, to_read = RawSample(key), dict(zip(suffixes, files, strict=True))
    if options.images:
        sample.image = image
    else:
        to_read = {
            suffix: file for suffix, file in to_read.items() if suffix != image and not _is_media(suffix)
        }
    if options.videos and f".{sample.image}" in VIDEO_EXTENSIONS and to_read[image].path:
        sample.video_path = to_read.pop(image).path
    if caption and to_read[caption].size > MAX_CAPTION_BYTES:
        raise BadItem(_CAPTION_TOO_LONG)
    if sum(file.size for file in to_read.values()) > MAX_INPUT_BYTES:
        raise BadItem("the sample is larger than the limit of 1 GiB")
    sample.members = {suffix: file.read() for suffix, file in to_read.items()}
    sample.parts = {
        suffix: file.part for suffix, file in to_read.items() if file.part and file.size >= _LARGE_BYTES
    }
    if tar:
        sample.row_id = _row_in_tar(combine(tar, key), files, sample.members, options)
    if caption:
        sample.put_caption_file(caption, options)
    elif options.caption_column or options.caption is not None:
        sample.put_caption_from_json(options)
    return sample


def check_names(key: str, suffixes: Collection[str] = ()) -> None:
    if len(suffixes) > MAX_MEMBERS:
        raise BadItem(f"it has {len(suffixes):,} members, and the limit is {MAX_MEMBERS}")
    if len("".join([key, *suffixes]).encode(errors="replace")) > MAX_NAME_BYTES:
        raise BadItem(f"its key and suffixes are longer than the limit of {MAX_NAME_BYTES:,} bytes")


@lru_cache(maxsize=256)  # Most samples of a data set have the same suffixes.
def image_and_caption(
    suffixes: tuple[str, ...], options: ReadOptions, caption_suffixes: tuple[str, ...] = CAPTION_NAMES
) -> tuple[str, str]:
    """The suffixes of a sample's image and caption. Each is "" if it is missing or ambiguous."""

    def choose(flag: str, flagged: Iterable[str], usual: Iterable[str], others: list[str]) -> str:
        """The first of the usual suffixes that is there, or else the only other one."""
        if flag:  # "input" also chooses "input.jpg".
            usual, others = flagged, [suffix for suffix in suffixes if suffix.rpartition(".")[0] == flag]
        return next((suffix for suffix in usual if suffix in suffixes), others[0] if len(others) == 1 else "")

    images = [suffix for suffix in suffixes if suffix.endswith(options.extensions)]
    captions = [suffix for suffix in suffixes if suffix.endswith(".txt") or suffix in caption_suffixes]
    return (
        choose(
            options.image_column,
            [options.image_column],
            (ending[1:] for ending in options.extensions),
            images,
        ),
        choose(options.caption_column, options.caption_names, ["txt"], captions),
    )


def _row_in_tar(
    place: int, files: Sequence[SampleFile], members: dict[str, bytes], options: ReadOptions
) -> RowId:
    """The sizes of the images count as cells, since they are known without reading."""
    hashes = {suffix: hash_bytes(data) for suffix, data in members.items()}
    texts = [hashes[suffix] for suffix in hashes if suffix.endswith(("txt", "json", "cls", *CAPTION_NAMES))]
    cells = combine(*((file.suffix, file.size) for file in files), *texts)
    return RowId(place, cells, combine(*hashes.values()) if options.images else 0, key_column=0)


def _is_media(suffix: str) -> bool:
    return f".{suffix}".endswith(MEDIA_EXTENSIONS)


# Labels


def class_number(value: object) -> int | None:
    """A negative number stands for no label."""
    number = whole_number(value.decode(errors="replace") if isinstance(value, bytes) else value)
    return number if number is not None and number >= 0 else None


def whole_number(value: object) -> int | None:
    """It also reads a cell's text, and the floats that pandas makes of a column with gaps."""
    text = str(int(value) if isinstance(value, bool) else value).strip().replace(",", ".")
    is_number = re.fullmatch(r"-?\d{1,18}(\.0+)?|-?\d(\.\d{1,9})?[eE]\+?0?\d", text)
    is_whole = is_number and not is_unclear_number(text) and Decimal(text) == int(Decimal(text))
    return int(Decimal(text)) if is_whole else None


def is_unclear_number(value: object) -> bool:
    """1,000 is a thousand in English, and one in German."""
    return isinstance(value, str) and bool(_GROUPED_DIGITS.fullmatch(value.strip()))
