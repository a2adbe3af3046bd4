"""Where PixArt's layouts keep an image and its features. The extractors hold the same rule."""

import os
import posixpath


def alpha_name(path: str, suffix: str) -> str:
    """`part0/cats/1.jpg` gives `part0/cats_1<suffix>`."""
    return _feature_name("_".join(_normalised(path).rsplit("/", 1)), suffix)


def sigma_name(path: str, suffix: str) -> str:
    """`part0/cats/1.jpg` gives `1<suffix>`."""
    return _feature_name(posixpath.basename(_normalised(path)), suffix)


def default_image_root(root: str | os.PathLike[str]) -> str:
    """`root` with InternData changed to InternImgs, in the last part of the path that has it."""
    parts = os.fspath(root).split(os.sep)
    for place in reversed(range(len(parts))):
        if "InternData" in parts[place]:
            parts[place] = parts[place].replace("InternData", "InternImgs")
            break
    return os.sep.join(parts)


def _normalised(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _feature_name(name: str, suffix: str) -> str:
    """Swap the extension, and make sure that the name cannot lead out of its folder."""
    parts = (posixpath.splitext(name)[0] + suffix).lstrip("/").split("/")
    return "/".join(["__" if part == ".." else part for part in parts])
