"""Shard caches of commit 7879fd5, which decoded JPEGs at their full size and stored every padding row.

whole_inputs.tar.xz is what users have on their disks: never make it again with newer code. It was made by
`python -m tests.released.whole_inputs CHECKOUT`, with a checkout of that commit.
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from tests.released import caches

ARCHIVE = Path(__file__).with_name("whole_inputs.tar.xz")

_TEXT = "extract_text_features --pipeline --data-path data/captions"
_LATENTS = "extract_vae_latents --image-size 32 --data-path"
_JOBS = {
    "Flux2": f"{_TEXT} --max-length 256 --model-path",
    "HunyuanImage": f"{_TEXT} --model-path",
    "LTX": f"{_TEXT} --max-length 24 --model-path",
    "PixArtSigma": f"{_TEXT} --max-length 24 --model-path",
    "Sana": f"{_TEXT} --max-length 24 --model-path",
    "sd": f"{_LATENTS} data/photos --vae",
    "hunyuan": f"{_LATENTS} data/clips --frames 21 --vae",
    "hunyuan1.5": f"{_LATENTS} data/clips --frames 9 --vae",
}
# Each cache has the shards 0.tar and 1.tar.
JOBS = {
    name: f"{start} models/{name} --layout webdataset --output caches/{name} --device cpu --num-workers 0"
    for name, start in _JOBS.items()
}


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    caches.fill_weights(folder / "models")
    return folder


def make(checkout):
    with caches.making(ARCHIVE, checkout) as folder:
        from benchmarks import _inputs
        from examples import stand_in_pipelines, stand_ins
        from tests.support import put_tar, run

        os.chdir(folder)
        for name in JOBS:
            if name in stand_in_pipelines.KINDS:
                model = stand_in_pipelines.pipeline(f"models/{name}", name)
                for part in ("transformer", "vae", "scheduler"):
                    shutil.rmtree(model / part)
            else:
                stand_ins.vae(f"models/{name}", name)
        caches.fill_weights(folder / "models")
        for number, captions in enumerate([["a dog"], ["a red cat", 'a "blue" boat on the sea']]):
            photo = _inputs.camera_photo((161 + number, 130))
            texts = {f"{number}{n}.txt": caption.encode() for n, caption in enumerate(captions)}
            put_tar(folder / f"data/captions/{number}.tar", texts)
            put_tar(folder / f"data/photos/{number}.tar", {f"{number}.jpg": photo})
            clip = {f"{number}0.mp4": _inputs.clip(number, (21, 32, 32)), f"{number}1.jpg": photo}
            put_tar(folder / f"data/clips/{number}.tar", clip)
        for command in JOBS.values():
            print(run(*command.split()))


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
