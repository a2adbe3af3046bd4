"""What a file's name says: whether it is an image, a video, an archive or a system's own file."""

import os
import posixpath
import re
import unicodedata

from PIL import Image

from ..decoding import FORMATS

# Where a sample has several images, the first of these is taken.
FIRST_CHOICES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".avif")
_PILLOWS = sorted(ending for ending, format in Image.registered_extensions().items() if format in FORMATS)
IMAGE_EXTENSIONS = tuple(dict.fromkeys([*FIRST_CHOICES, ".jfif", ".heic", ".heif", ".hif", *_PILLOWS]))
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
