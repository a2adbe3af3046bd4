"""What a file's name says: whether it is an image, a system's own file, or a companion of another image."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial

from PIL import Image

from ..decoding import FORMATS

# Where a sample has several images, the first of these is taken.
_USUAL = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".avif")
_PILLOWS = sorted(ending for ending, format in Image.registered_extensions().items() if format in FORMATS)
IMAGE_EXTENSIONS = tuple(dict.fromkeys([*_USUAL, ".jfif", ".heic", ".heif", ".hif", *_PILLOWS]))
VIDEO_EXTENSIONS = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif", ".m4v")
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS + VIDEO_EXTENSIONS
TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVE_EXTENSIONS = (*TAR_EXTENSIONS, ".zip")
METADATA_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
# JPEG, PNG, WebP, AVIF, HEIC, BMP, TIFF, PPM and JPEG 2000 files start with these bytes.
STILL = re.compile(
    rb"(?s)\xff\xd8|\x89PNG|RIFF....WEBP|....ftyp(avi[fs]|mif1|hei[cx])|BM....\0\0|II[*+]\0|MM\0[*+]|P[1-6]\s"
    rb"|....jP  |\xff\x4f\xff\x51"
)

_SYSTEM = re.compile(
    r"(?i)(^|/)(\.[^./]|\.\.[^/]|(__MACOSX|__pycache__|@eaDir|@__thumb|[@#]recycle|[#~]snapshot|lost\+found"
    r"|@Recently-Snapshot|\$RECYCLE\.BIN|System Volume Information|Thumbs\.db|desktop\.ini)(/|$))"
)
_WORD = r"(?<![a-z])(?:{})(?![a-z])"
_COMPANION_WORDS = (
    "masks?|(mask|cond)label|mattes?|trimaps?|seg|segmentations?|labels|annotations|depth|thumb(nail)?s?"
)
_ANY_COMPANION = re.compile(_COMPANION_WORDS)  # Without the word boundaries, it is several times as fast.
_COMPANION = re.compile(_WORD.format(_COMPANION_WORDS))
_COMPANION_OR_IMAGE = re.compile(_WORD.format(f"{_COMPANION_WORDS}|(jpeg)?images?|imgs?|photos?|rgb"))


def extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def ends_with(name: str, extensions: tuple[str, ...]) -> bool:
    """A file without an extension counts as a .jpg. A listing holds it only if its content is an image's."""
    return name.lower().endswith(extensions) or ("." not in name.rpartition("/")[2] and ".jpg" in extensions)


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_EXTENSIONS)


def is_system(path: str) -> bool:
    """Whether this is, or lies in, something hidden, or what an operating system or a NAS has added."""
    return bool(_SYSTEM.search(path))


def composed(name: str) -> str:
    """macOS writes é as two characters, and most tables as one. This gives one spelling for both."""
    return unicodedata.normalize("NFC", name)


def stem(name: str) -> str:
    return composed(posixpath.splitext(name)[0])


def as_on_disk(path: str) -> str:
    """The path, with each part's accents spelled as the disk spells them."""
    if path.isascii() or os.path.exists(path):
        return path
    folder, name = os.path.split(path)
    spellings = (
        os.path.join(as_on_disk(folder), unicodedata.normalize(form, name)) for form in ("NFC", "NFD")
    )
    return next(filter(os.path.exists, spellings), path)


def companions(paths: Callable[[], Iterable[str]], extensions: tuple[str, ...]) -> dict[str, str]:
    """The images that only accompany another, each with that other. `paths` lists all files, on each call.

    They are masks, depth maps and thumbnails, such as 1-masklabel.png for 1.jpg, or masks/1.png for
    images/1.jpg, unless they have a caption. So is the 1.HEIC that a phone exports beside 1.JPG.
    """
    reads_videos = ".mp4" in extensions
    first_choice = _USUAL + VIDEO_EXTENSIONS[:-1] * reads_videos
    images = partial(filter, partial(ends_with, extensions=extensions))

    def ranks(path: str) -> list[tuple[object, int]]:
        """What it shares with its copies, and with its masks. Of those, the lowest rank is the image."""
        as_copy = (stem(path), reads_videos and is_video(path)), not path.lower().endswith(first_choice)
        return [as_copy, (_subject(path), len(_COMPANION.findall(path.lower())))]

    suspects: dict[object, list[tuple[int, str]]] = {}
    for path in images(
        each for each in paths() if not each.lower().endswith(first_choice) or names_companions(each)
    ):
        for shared, rank in ranks(path):
            suspects.setdefault(shared, []).append((rank, path))
    found: dict[str, str] = {}
    for path in images(paths()) if suspects else ():
        for shared, rank in ranks(path):
            found.update((other, path) for higher, other in suspects.get(shared, ()) if higher > rank)
    captioned = (
        {stem(path) for path in paths() if extension(path) in (".txt", ".caption")} if found else set()
    )
    return {
        path: image
        for path, image in found.items()
        if stem(path) == stem(image) or captioned.isdisjoint([stem(path), composed(path)])
    }


def names_companions(path: str) -> bool:
    """Whether it has a word such as "mask"."""
    return bool(_ANY_COMPANION.search(lower := path.lower()) and _COMPANION.search(lower))


def _subject(path: str) -> str:
    """The words and numbers of a path, without those that only say what kind of picture it is."""
    return " ".join(re.findall(r"[^\W_]+", _COMPANION_OR_IMAGE.sub(" ", stem(path).lower())))
