"""Caches of text features from commit 48de827, which took its tokens from transformers 5.

wrong_tokens.tar.xz is what users have on their disks: never make it again with newer code. It was made by
`python -m tests.released.wrong_tokens CHECKOUT`, with a checkout of that commit.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.released import caches

ARCHIVE = Path(__file__).with_name("wrong_tokens.tar.xz")
CAPTIONS = {"plain": ["a red cat", "a dog"], "odd": ["a cat", "a dog’s “boat” 猫"]}  # by tar


def command(kind, output="caches"):
    flags = f"--data-path data --model-path models/{kind} --output {output}/{kind}"
    flags += " --max-length 32" * (kind != "HunyuanImage")
    return (
        f"extract_text_features --layout webdataset --pipeline {flags} --device cpu --num-workers 0".split()
    )


def plain_umt5():
    return [word.replace("caches/Wan", "caches/umt5") for word in command("Wan") if word != "--pipeline"]


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    caches.fill_weights(folder / "models")


def make(checkout, folder):
    from examples import stand_in_pipelines
    from tests.support import put_tar

    for name, captions in CAPTIONS.items():
        put_tar(folder / f"data/{name}.tar", {f"{n}.txt": each.encode() for n, each in enumerate(captions)})
    for kind in (kinds := ("Flux", "Wan", "ZImage", "HunyuanImage", "HunyuanVideo")):
        model = stand_in_pipelines.pipeline(folder / "models" / kind, kind)
        for part in ("transformer", "vae", "scheduler"):
            shutil.rmtree(model / part)
        caches.fill_weights(model)
    for script, *arguments in (*map(command, kinds), plain_umt5()):
        subprocess.run([sys.executable, checkout / f"{script}.py", *arguments], cwd=folder, check=True)
    for path in folder.rglob("*.safetensors"):
        path.write_bytes(caches.header_of(path))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for part in ("data", "models", "caches"):
            archive.add(folder / part, part)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]).resolve(), Path(scratch))
