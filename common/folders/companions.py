"""Images that only accompany another: masks, depth maps, thumbnails, and copies in a second format."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from .names import FIRST_CHOICES, VIDEO_EXTENSIONS, composed, ends_with, extension, is_video, stem

_WORD = r"(?<![a-z])(?:{})(?![a-z])"
_COMPANION_WORDS = (
    "masks?|(mask|cond) ?label|mattes?|trimaps?|seg|segmentations?|labels|annotations|depth|thumb(nail)?s?"
)
_ANY_COMPANION = re.compile(_COMPANION_WORDS)  # Without the word boundaries, it is several times as fast.
_COMPANION = re.compile(_WORD.format(_COMPANION_WORDS))
_COMPANION_OR_IMAGE = re.compile(_WORD.format(f"{_COMPANION_WORDS}|(jpeg)?images?|imgs?|photos?|rgb"))


def find(paths: Callable[[], Iterable[str]], extensions: tuple[str, ...]) -> dict[str, str]:
    """The images that only accompany another, each with that other. `paths` lists all files, on each call.

    They are masks, depth maps and thumbnails, such as 1-masklabel.png for 1.jpg, or masks/1.png for
    images/1.jpg, unless they have a caption. So is the 1.HEIC that a phone exports beside 1.JPG.
    """
    reads_videos = ".mp4" in extensions
    first_choice = FIRST_CHOICES + VIDEO_EXTENSIONS[:-1] * reads_videos

    def ranks(path: str) -> list[tuple[object, int]]:
        """What it shares with its copies, and with its masks. Of those, the lowest rank is the image."""
        as_copy = (stem(path), reads_videos and is_video(path)), not path.lower().endswith(first_choice)
        *folders, name = (words := _spaced(stem(path))).split("/")
        plain = [*(each for each in folders if not _COMPANION_OR_IMAGE.search(each)), name]
        return [
            as_copy,
            *((_subject(each), len(_COMPANION.findall(words))) for each in {words, "/".join(plain)}),
        ]

    def images() -> Iterator[str]:
        return (path for path in paths() if ends_with(path, extensions))

    suspects: dict[object, list[tuple[int, str]]] = {}
    in_folder: Counter[str] = Counter()
    for path in paths():
        if (not path.lower().endswith(first_choice) or has_word(path)) and ends_with(path, extensions):
            in_folder[posixpath.dirname(path)] += 1
            for shared, rank in ranks(path):
                suspects.setdefault(shared, []).append((rank, path))
    found: dict[str, str] = {}
    for path in images() if suspects else ():
        for shared, rank in ranks(path):
            found.update((other, path) for higher, other in suspects.get(shared, ()) if higher > rank)
    if not found:
        return found
    # A folder's name counts only if it fits most files. A folder of masks may hold some without an image.
    by_folder = {path for path in found if posixpath.dirname(path) != posixpath.dirname(found[path])}
    matched = Counter(map(posixpath.dirname, by_folder))
    folders = {
        folder for folder in matched if has_word(folder) and matched[folder] > 0.75 * in_folder[folder]
    }
    found = {path: "" for path in images() if posixpath.dirname(path) in folders} | {
        path: image
        for path, image in found.items()
        if path not in by_folder or has_word(posixpath.basename(path)) or posixpath.dirname(path) in folders
    }
    captioned = {stem(path) for path in paths() if extension(path) in (".txt", ".caption")}
    return {
        path: image
        for path, image in found.items()
        if stem(path) == stem(image) or captioned.isdisjoint([stem(path), composed(path)])
    }


def has_word(path: str) -> bool:
    """Whether it has a word such as "mask"."""
    return bool(_ANY_COMPANION.search(path.lower()) and _COMPANION.search(_spaced(path)))


def _spaced(path: str) -> str:
    """SegmentationClass gives "segmentation class"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", path).lower()


def _subject(words: str) -> str:
    """The words and numbers of a path, without those that only say what kind of picture it is."""
    return " ".join(re.findall(r"[^\W_]+", _COMPANION_OR_IMAGE.sub(" ", words)))
