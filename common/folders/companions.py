"""Images that only accompany another: masks, depth maps, thumbnails, and copies in a second format."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from posixpath import basename, dirname

from . import splits
from .names import FIRST_CHOICES, VIDEO_EXTENSIONS, composed, ends_with, extension, is_video, stem

_WORD = r"(?<![a-z])(?:{})(?![a-z])"
_COMPANION_WORDS = (
    "masks?|(mask|cond) ?label|mattes?|trimaps?|seg|segmentations?|labels|annotations|depth|thumb(nail)?s?|"
    "panoptic|ground[ _-]?truth|(?<![^/])gt(?![^/])|gt ?(fine|coarse)[a-z_ ]*"  # as in Cityscapes
)
_ANY_COMPANION = re.compile(_COMPANION_WORDS)  # Without the word boundaries, it is several times as fast.
_COMPANION = re.compile(_WORD.format(_COMPANION_WORDS))
_ENDS_AS_COMPANION = re.compile(f"{_COMPANION.pattern}$")
_JPEG = (".jpg", ".jpeg")
_COMPANION_OR_IMAGE = re.compile(
    _WORD.format(f"{_COMPANION_WORDS}|(jpeg)?images?|imgs?|photos?|rgb|left img8bit")
)


def find(paths: Callable[[], Iterable[str]], extensions: tuple[str, ...]) -> dict[str, str]:
    """The images that only accompany another, each with that other. `paths` lists all files, on each call.

    They are masks, depth maps and thumbnails, such as 1-masklabel.png for 1.jpg, or masks/1.png for
    images/1.jpg, unless they have a caption. So is the 1.HEIC that a phone exports beside 1.JPG.
    """
    videos = VIDEO_EXTENSIONS[:-1] if ".mp4" in extensions else ()
    usual = FIRST_CHOICES + videos
    odd = (path for path in paths() if not path.lower().endswith(usual) or has_word(path))
    suspects = {path: _ranks(path, usual) for path in odd if ends_with(path, extensions)}
    lowest = {shared: (rank, path) for path, ranks in suspects.items() for shared, rank in ranks.items()}
    for path in (path for path in paths() if ends_with(path, extensions)) if suspects else ():
        for shared, rank in _ranks(path, usual).items():
            if shared in lowest:
                lowest[shared] = min(lowest[shared], (rank, path))
    found = {
        path: lowest[shared][1]
        for path, ranks in suspects.items()
        for shared, rank in ranks.items()
        if lowest[shared][0] < rank
    }
    # Where only its folder's name marks a file, that name must fit most files there. Then all of them go.
    marked = {
        path for path in found if dirname(path) != dirname(found[path]) and not has_word(basename(path))
    }
    fitting, sizes = Counter(map(dirname, marked)), Counter(map(dirname, suspects))
    left_out = {
        path: found.get(path, "") for path in suspects if fitting[dirname(path)] > 0.75 * sizes[dirname(path)]
    }
    left_out |= {path: image for path, image in found.items() if path not in marked}
    captioned = (
        {stem(path) for path in paths() if extension(path) in (".txt", ".caption")} if left_out else set()
    )
    return {
        path: image
        for path, image in left_out.items()
        if stem(path) == stem(image) or captioned.isdisjoint([stem(path), composed(path)])
    }


def _ranks(path: str, usual: tuple[str, ...]) -> dict[object, int]:
    """What an image shares with its masks, and with its copies. Of those, the lowest rank is the image."""
    words = _spaced(stem(path))
    if extension(path) not in _JPEG:  # An image's second mask may be 1_mask_2.png.
        words = re.sub(r"(\d\W?[ _-]mask)[ _-]\d$", r"\1", words)
    *folders, name = words.split("/")
    plain = "/".join([*(folder for folder in folders if not _COMPANION_OR_IMAGE.search(folder)), name])
    as_mask: dict[object, int] = dict.fromkeys(map(_subject, (plain, words)), len(_COMPANION.findall(words)))
    # The folders may have any names if a file's own name ends in such a word, and it is no photo's JPEG.
    count, subject = len(_COMPANION.findall(name)), _subject(name)
    is_marked = _ENDS_AS_COMPANION.search(name) and extension(path) not in _JPEG
    if subject.strip("0123456789 ") and (is_marked or not count):  # Bare numbers recur in every class.
        as_mask[subject,] = count
    return as_mask | {(stem(path), ".mp4" in usual and is_video(path)): not path.lower().endswith(usual)}


def may_be_a_class(path: str, image: str) -> bool:
    """face_mask/1.jpg need not be the mask of face/1.jpg."""
    own, other = (_spaced(basename(dirname(each))) for each in (path, image))
    is_named_so = _subject(other) and re.fullmatch(f"{re.escape(other)}[ _-]mask", own)
    return bool(is_named_so) and extension(path) == extension(image) and not splits.parse(own)[0]


def has_word(path: str) -> bool:
    """Whether it has a word such as "mask"."""
    return bool(_ANY_COMPANION.search(path.lower()) and _COMPANION.search(_spaced(path)))


def _spaced(path: str) -> str:
    """SegmentationClass gives "segmentation class"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", path).lower()


def _subject(words: str) -> str:
    """The words and numbers of a path, without those that only say what kind of picture it is."""
    return " ".join(re.findall(r"[^\W_]+", _COMPANION_OR_IMAGE.sub(" ", words)))
