"""Small caches whose record notes the script that made them, as commit 48de827 writes it.

noted_scripts.tar.xz is what users have on their disks: never make it again with newer code. It was made by
`python -m tests.released.noted_scripts CHECKOUT`, with a checkout of that commit. It is unpacked over
the two earlier archives, whose models and data it uses.
"""

import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

from tests.released import caches, format_2

ARCHIVE = Path(__file__).with_name("noted_scripts.tar.xz")

JOBS = {
    f"noted-{name}": (count, command.replace("--output caches/", "--output caches/noted-"))
    for name, (count, command) in format_2.JOBS.items()
    if name in ("ddt-2", "buckets", "jsonl")
}


def make(checkout):
    with caches.making(ARCHIVE, checkout) as folder:
        from tests.support import run

        import_module("examples.stand_ins")  # `making` checks where it came from
        os.chdir(caches.unpack(folder, format_2.ARCHIVE))
        shutil.rmtree("caches")
        for _, command in JOBS.values():
            print(run(*command.split(), device="cpu", num_workers=0))
        for part in ("data", "models"):
            shutil.rmtree(part)
            os.mkdir(part)


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
