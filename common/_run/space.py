"""Whether the disk has room for the work ahead."""

import os
from pathlib import Path
from typing import NamedTuple

from .._messages import counted, log, size
from ..items import Item
from .job import Job


class Space(NamedTuple):
    bytes: int
    files: int
    free_bytes: int
    free_files: int | None  # some file systems do not count inodes

    @classmethod
    def needed(cls, job: Job, example: Item, count: int) -> "Space":
        path = Path(job.layout._paths(example.key)[0])
        disk = os.statvfs(next(folder for folder in path.parents if os.path.isdir(folder)))
        each, files = job.layout._estimate(example, job.recipe.feature_bytes)
        each += files * min(disk.f_frsize, 4096)  # headers, and the unused end of a block
        return cls(
            each * count,
            files * count,
            disk.f_bavail * disk.f_frsize,
            disk.f_favail if disk.f_files else None,
        )

    def warn_if_short(self) -> None:
        if self.bytes > self.free_bytes:
            log.warning(
                f"The disk may not suffice: about {size(self.bytes)} to write, and "
                f"{size(self.free_bytes)} free."
            )
        if self.free_files is not None and self.files > self.free_files:
            log.warning(
                f"The disk's inodes will not suffice: {counted(self.files, 'file')} to write, and "
                f"{self.free_files:,} "
                "inodes free. For latents and text, --layout webdataset needs few."
            )
