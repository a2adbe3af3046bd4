"""Items from folders of images. Each item's key is its path under the folder."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from .atomic import is_url
from .errors import UsageError
from .items import Item
from .messages import counted, log, remarks, some

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".avif")


def image_folder(root: Path) -> Iterator[Item]:
    """The images, in the order and with the labels of torchvision's ImageFolder. Without classes, label 0."""
    scan = _Scan(root)
    subfolders, loose = scan.contents("")
    class_names = [name for name in subfolders if not name.startswith(".")]
    empty = []
    for label, name in enumerate(class_names):
        before = scan.image_count
        yield from scan.images_under(name, label)
        if scan.image_count == before:
            empty.append(name)
    if not scan.image_count:
        yield from scan.images_among("", loose)
    else:
        if outside := [name for name in loose if _is_image(name)]:
            _warn(
                f"{counted(len(outside), 'image')} outside the class folders left out, as ImageFolder "
                f"does: {some(outside[:3], len(outside))}"
            )
        if hidden := [name for name in subfolders if name.startswith(".") and name < class_names[-1]]:
            _warn(
                f"The hidden folder {hidden[0]} is left out. ImageFolder counts it as a class, which "
                "shifts its labels, so they differ from ours."
            )
        if empty:
            _warn(f"Class folders without images still take a label: {some(empty[:3], len(empty))}")
        scan.other_files.update(os.path.splitext(name)[1] for name in loose if not _is_image(name))
    scan.report()


def classes(root: Path) -> list[str]:
    """The class folders, empty ones too, in the order of their labels; [] if `root` has no classes."""
    scan = _Scan(root)
    names = [name for name in scan.contents("")[0] if not name.startswith(".")]
    return names if any(next(scan.images_under(name, 0), None) for name in names) else []


def flat_folder(root: Path) -> Iterator[Item]:
    """The images directly in a folder, sorted."""
    scan = _Scan(root)
    yield from scan.images_among("", scan.contents("")[1])
    scan.report()


def all_images(root: Path) -> Iterator[Item]:
    """Every image under a folder, sorted."""
    scan = _Scan(root)
    yield from scan.images_under("", 0)
    scan.report()


def walk(root: Path) -> list[tuple[str, list[str]]]:
    """Each visible folder's path under `root`, with its visible files' names, in ImageFolder's order."""
    return sorted(_Scan(root).folders_under("", ()))


def refuse_url(path: str | Path, flag: str = "--data-path") -> None:
    """Stop if this file or folder, which must be on a disk, is a URL."""
    if is_url(path):
        raise UsageError(
            f"{flag} must be on a disk, not a URL. Download an input first, and upload an output afterwards. "
            "Only --layout webdataset reads from a server, and only its --data-path."
        )


def require_folder(folder: Path, flag: str = "--data-path") -> None:
    refuse_url(folder, flag)
    if not folder.is_dir():
        state = "is not a folder" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {state}. Give {flag} the folder that holds the data.")


class _Scan:
    """Lists the images under a folder, and counts the other files."""

    def __init__(self, root: Path) -> None:
        require_folder(root)
        self._root = os.path.abspath(root)
        self.image_count = 0
        self.other_files: Counter[str] = Counter()

    def contents(self, folder: str) -> tuple[list[str], list[str]]:
        """Its subfolders and visible files. Skipping an unreadable folder would shift every later index."""
        subfolders: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(os.path.join(self._root, folder)) as entries:
                for entry in entries:
                    if entry.is_dir():
                        subfolders.append(entry.name)
                    elif not entry.name.startswith("."):
                        if "." not in entry.name and entry.is_symlink():
                            entry.stat()  # A broken link may be a class on a disk that is not mounted.
                        files.append(entry.name)
        except OSError as error:
            raise UsageError(
                f"Cannot list {error.filename}: {error.strerror}. Fix it, or move it away."
            ) from None
        return sorted(subfolders), sorted(files)

    def images_under(self, top: str, label: int) -> Iterator[Item]:
        # ImageFolder sorts folders by their whole path, which is not the order of a walk.
        for folder, files in sorted(self.folders_under(top, (os.path.realpath(self._root),) if top else ())):
            yield from self.images_among(folder, files, label)

    def images_among(self, folder: str, files: list[str], label: int = 0) -> Iterator[Item]:
        prefix = f"{folder}/" if folder else ""
        for name in files:
            if _is_image(name):
                self.image_count += 1
                yield Item(prefix + name, f"{self._root}/{prefix}{name}", label=label)
            else:
                self.other_files[os.path.splitext(name)[1]] += 1

    def report(self) -> None:
        if not self.image_count:
            raise UsageError(f"No images in {self._root}. Looked for {' '.join(IMAGE_EXTENSIONS)}.")
        if total := self.other_files.total():
            kinds = ", ".join(kind or "no extension" for kind, _ in self.other_files.most_common(4))
            remarks.append(f"Not listed as images: {counted(total, 'file')} ({kinds})")

    def folders_under(self, folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
        real = os.path.realpath(os.path.join(self._root, folder))
        if real in above:  # A link to a parent folder would loop for ever.
            return
        subfolders, files = self.contents(folder)
        yield folder, files
        for name in subfolders:
            if not name.startswith("."):
                yield from self.folders_under(os.path.join(folder, name), (*above, real))


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def _warn(text: str) -> None:
    log.warning(text)
    remarks.append(f"Warning: {text}")
