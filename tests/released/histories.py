"""Small caches with a history, as commit 7879fd5 writes them: from a server, from two patterns, and so on.

histories.tar.xz is what users have on their disks: never make it again with newer code. It was made by
`python -m tests.released.histories CHECKOUT`, with a checkout of that commit. It is unpacked over
caches.tar.xz and format_2.tar.xz, whose models and data it uses too.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from benchmarks._server import serving
from tests.released import caches, format_2

ARCHIVE = Path(__file__).with_name("histories.tar.xz")
PORT = 18417  # A record holds the URL, so the server must have the same one again.
URL = f"http://127.0.0.1:{PORT}"

_FILES = "extract_vae_latents --vae models/sd/vae --image-size 32"
_SHARDS = f"{_FILES} --layout webdataset --data-path"
_TEXT = "extract_text_features --model-path models/t5 --max-length 16 --layout webdataset --data-path"
_ATTENTION = "extract_sd_attention --sd-version models/sd --image-size 64 --image-root data/InternImgs"

_COMMANDS = {
    "url-tars": f"{_SHARDS} {URL}/three-tars/{{0..2}}.tar --output",
    "url-parquet": f"{_SHARDS} {URL}/images.parquet --output",
    "url-zip": f"{_TEXT} {URL}/classes.zip --no-images --output",
    "two-patterns": f"{_SHARDS} data/three-tars/{{0,1}}.tar --output",  # and then 2.tar
    "two-lists": f"{_ATTENTION} --cache-dir",  # after coco.json
    "begun-again": f"{_FILES} --data-path data/classes --output",  # by an edited script, with --overwrite
    "adopted": f"{_FILES} --data-path data/classes --output",  # from a copy without its record
    "half-overwritten": f"{_FILES} --data-path data/classes --flip --output",  # with --overwrite --limit 1
    "text-with-photos": f"{_TEXT} data/three-tars --output",
}
COMMANDS = {
    name: f"{command} caches/{name} --device cpu --num-workers 0".split()
    for name, command in _COMMANDS.items()
}


@contextmanager
def served(data):
    """The server takes a file's version from its date."""
    for path in data.rglob("*"):
        os.utime(path, ns=(10**18, 10**18))
    with serving(data, port=PORT) as server:
        yield server


def make(checkout):
    with caches.making(ARCHIVE, checkout) as folder:
        from tests.support import run

        import_module("examples.stand_ins")  # `making` checks where it came from
        os.chdir(caches.unpack(folder, format_2.ARCHIVE))
        shutil.rmtree("caches")
        run(*COMMANDS["two-lists"], annotations="data/coco.json")
        run(*(word for word in COMMANDS["half-overwritten"] if word != "--flip"))
        edited = (checkout / "extract_vae_latents.py").read_text().replace("mean.half()", "2 * mean.half()")
        Path("edited.py").write_text(edited)
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        subprocess.run(
            [sys.executable, "edited.py", *COMMANDS["begun-again"][1:]], env=environment, check=True
        )
        more = {"begun-again": ["--overwrite"], "half-overwritten": ["--overwrite", "--limit=1"]}
        with served(folder / "data"):
            for name, command in COMMANDS.items():
                print(run(*command, *more.get(name, ())))
        print(run(*COMMANDS["two-patterns"], data_path="data/three-tars/2.tar"))
        shutil.rmtree("caches/adopted/.featcache")
        print(run(*COMMANDS["adopted"]))
        for part in ("data", "models"):
            shutil.rmtree(part)
            os.mkdir(part)


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
