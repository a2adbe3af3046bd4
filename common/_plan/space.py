"""Whether the disk has room for the work ahead."""

import os
from pathlib import Path

from .._messages import counted, log, size
from ..items import Item
from .cache import Cache


def estimate_space(cache: Cache, example: Item, count: int) -> str:
    """Say what `count` items like this one will take, and warn if the disk lacks the space or the inodes."""
    recipe, paths = cache.recipe, cache.store.paths(example.key) or [f"{cache.store.root}/output"]
    disk = os.statvfs(next(folder for folder in Path(paths[0]).parents if os.path.isdir(folder)))
    each = len(paths) * min(disk.f_frsize, 4096)  # headers, and the unused end of a block
    for task in cache.data.inputs.tasks(example):  # a tar adds about 1,024 bytes to each member
        each += recipe.feature_bytes + 1024 * bool(task.name) + sum(1024 + len(d) for d in task.kept.values())
    needed, files, free = each * count, len(paths) * count, disk.f_bavail * disk.f_frsize
    advice = f" To store less: {recipe.disk_advice}." if recipe.disk_advice else ""
    if needed > free:
        log.warning(
            f"The disk may be too small: about {size(needed)} to write, and {size(free)} free.{advice}"
        )
    if disk.f_files and files > disk.f_favail:  # some file systems do not count inodes
        log.warning(
            f"The disk has too few inodes: {counted(files, 'file')} to write, and "
            f"{disk.f_favail:,} inodes free.{advice}"
        )
    return f"About {size(needed)} in {counted(files, 'file')} under {cache.store.root}; {size(free)} free."
