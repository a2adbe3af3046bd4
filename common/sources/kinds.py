"""Which kind of input a folder or a pattern gives. A run stops if another kind there may be the data."""

import posixpath
from contextlib import suppress
from itertools import islice

from .. import folders
from ..errors import BadItem, UsageError
from ..folders import choosing, names
from ..folders.choosing import refuse_left_out
from ..folders.names import ARCHIVE_EXTENSIONS, extension
from ..folders.tree import Tree
from ..hashes import read_file
from .samples import RawSample, ReadOptions

_KINDS = {  # If a folder or a pattern has several kinds, the first is read.
    "tars": names.TAR_EXTENSIONS,
    "zips": (".zip",),
    "parquet files": (".parquet",),
    "images": names.MEDIA_EXTENSIONS,
    "tables": (".csv", ".tsv", ".jsonl"),
    "lists": (".txt",),
    "JSON arrays": (".json",),
    "others": (".arrow", ".xlsx", ".xls", ".ods", ".gz", ".zst", ".7z", ".rar"),
}
PACKED = (*ARCHIVE_EXTENSIONS, ".parquet")


def first_kind(paths: list[str]) -> tuple[str, list[str]]:
    """The kind to read, and its files. Files of no known kind are read as tars."""
    for kind, endings in _KINDS.items():
        if chosen := [path for path in paths if path.lower().endswith(endings)]:
            if kind == "others":
                raise UsageError(
                    f"{chosen[0]}: shards are not made from {extension(chosen[0])} files. "
                    "Save it as .parquet, .csv or .jsonl, or unpack it."
                )
            return kind, chosen
    return "tars", paths


def packed_samples(tree: Tree, options: ReadOptions) -> list[str]:
    """The archives or parquet files to read in place of a folder's images, if any."""
    archives, parquet = list(tree.paths(ARCHIVE_EXTENSIONS)), list(tree.paths((".parquet",)))
    at_top = [path for path in archives if "/" not in path]
    if not tree.folders_with(options.extensions):
        return at_top or parquet or archives
    return [path for path in at_top if extension(path) == ".tar"] or (
        parquet if any(_holds_samples(f"{tree.root}/{path}") for path in parquet) else []
    )


def _holds_samples(parquet: str) -> bool:
    with suppress(UsageError):  # A folder of images needs no pyarrow.
        from .parquet import holds_samples

        return holds_samples(parquet)
    return False


def refuse_other_kinds(root: str, read: list[str], others: list[str], short: dict[str, str]) -> None:
    """Stop if archives or parquet files are read, and other archives or many images would be left out."""
    stems = set(map(names.stem, read))  # img2dataset puts a parquet file of URLs beside each tar.
    packed = [
        short[path]
        for path in others
        if path.lower().endswith(ARCHIVE_EXTENSIONS)
        or (extension(path) == ".parquet" and names.stem(path) not in stems and _holds_samples(path))
    ]
    pictures = [short[path] for path in others if names.ends_with(path, names.MEDIA_EXTENSIONS)]
    if packed or pictures:
        taken = [short[path] for path in read]
        one, other = (
            f"'{root}/{'**/' * ('/' in path)}*{extension(path)}'"
            for path in (taken[0], (packed or pictures)[0])
        )
        advice = f"Choose with a pattern, such as --data-path {one} or {other}."
        refuse_left_out(root, packed or pictures, taken, advice, tolerant=not packed)


def refuse_other_data(tree: Tree, extensions: tuple[str, ...]) -> None:
    """Stop if the images that are read may only be the logos or thumbnails beside the data."""
    videos = [path for path in tree.paths(names.VIDEO_EXTENSIONS) if not names.ends_with(path, extensions)]
    stems = set(map(names.stem, tree.paths(extensions))) if videos else set()
    # A Live Photo has a .mov of its name.
    videos = [path for path in videos if extension(path) != ".mov" or names.stem(path) not in stems]
    if others := choosing.unreadable_data(tree, extensions) + videos:
        read = list(tree.paths(extensions))
        advice = (
            f"Choose with a pattern, such as --data-path '{tree.root}/**/*{extension(read[0])}'."
            if read
            else ""
        )
        refuse_left_out(tree.root, others, read, "Videos need --frames. " * bool(videos) + advice)


def prompt_files(tree: Tree, options: ReadOptions) -> Tree:
    """A folder without images is read only by the text script, which takes each .txt for one prompt."""
    prompts = tree.only(lambda path: posixpath.basename(path).lower() not in ("readme.txt", "license.txt"))
    if not (options.prompts and any(prompts.paths((".txt",)))):
        raise folders.no_images(tree, "Give a table or a list by its own name.")
    for path in () if options.caption_column else islice(prompts.paths((".txt",)), 100):
        with suppress(BadItem, OSError):
            if "\n" in RawSample("", {"txt": read_file(f"{tree.root}/{path}")}).caption_text():
                raise UsageError(
                    f"{tree.root}/{path} has several lines. For a prompt from each line, give --data-path "
                    f"'{tree.root}/**/*.txt'. For one from each file, pass --caption-column txt."
                )
    return prompts
