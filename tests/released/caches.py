"""Small caches of every layout, with their inputs and models, as the first release wrote them.

caches.tar.xz is what users have on their disks: never make it again with newer code. It was made by
`python -m tests.released.caches CHECKOUT`, with a checkout of commit 74b635f.
"""

import json
import math
import os
import shutil
import sys
import tarfile
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).with_name("caches.tar.xz")

_LATENTS = "extract_vae_latents --vae models/sd/vae"
_TEXT = "extract_text_features --model-path models/t5"
_PYRAMID = "extract_text_features --anno-file data/captions.jsonl"
_CODES = "extract_vq_codes --vq-ckpt models/vq16.pt --codebook-size 64 --image-size 32"
_ATTENTION = "extract_sd_attention --sd-version models/sd --image-size 64 --image-root data/InternImgs"
_FOLDER = "--data-path data/InternImgs"
_ALPHA = "--layout pixart-alpha --data-path data/InternData --output caches/alpha"
_SIGMA = "--layout pixart-sigma --data-path data/InternData --output caches/sigma"
_SHARDS = "--layout webdataset --data-path"

# Each job's number of items, and its command, to be run in the unpacked folder.
JOBS = {
    "ddt": (3, f"{_LATENTS} {_FOLDER} --image-size 32 --output caches/ddt"),
    "ddt-flip": (3, f"{_LATENTS} {_FOLDER} --image-size 32 --flip --raw-pixels --output caches/ddt-flip"),
    "alpha-latents": (3, f"{_LATENTS} {_ALPHA} --image-size 32"),
    "alpha-text": (3, f"{_TEXT} {_ALPHA}"),
    "sigma-latents": (3, f"{_LATENTS} {_SIGMA} --image-size 32"),
    "sigma-multi-scale": (3, f"{_LATENTS} {_SIGMA} --image-size 256 --multi-scale"),
    "sigma-text": (5, f"{_TEXT} {_SIGMA} --padding zero --null-prompt caches/sigma/null.pth"),
    "from-tars": (2, f"{_LATENTS} {_SHARDS} data/tars --image-size 32 --output caches/from-tars"),
    "from-folder": (1, f"{_LATENTS} {_SHARDS} data/InternImgs --image-size 32 --output caches/from-folder"),
    "text-shards": (2, f"{_TEXT} {_SHARDS} caches/from-tars --output caches/text-shards"),
    "text-from-folder": (1, f"{_TEXT} {_SHARDS} data/InternImgs --output caches/text-from-folder"),
    "pyramid": (3, f"{_PYRAMID} --model-path models/flux --output caches/pyramid"),
    "mmdit": (
        3,
        f"{_PYRAMID} --model-path models/mmdit --model-name pyramid_mmdit --max-length 16"
        " --output caches/mmdit",
    ),
    "vq": (3, f"{_CODES} {_FOLDER} --code-path caches/vq_flip"),
    "vq-list": (
        3,
        f"{_CODES} --dataset t2i_image --data-path data/t2i --ten-crop --code-path caches/vq_flip",
    ),
    "attention": (3, f"{_ATTENTION} --cache-dir caches/attention"),
    "attention-coco": (2, f"{_ATTENTION} --annotations data/coco.json --cache-dir caches/attention-coco"),
}


def released_defaults(command):
    """The flags with which a new cache of shards gets what were the defaults."""
    if "webdataset" not in command or "--no-images" in command:
        return []
    return ["--full-jpegs", "--icc=ignore"] if "vae_latents" in command else ["--images"]


def unpack(folder, *more_archives):
    """Gives `folder` the three folders data, models and caches."""
    for path in (ARCHIVE, *more_archives):
        with tarfile.open(path) as archive:
            archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    fill_weights(folder / "models")
    return folder


def fill_weights(models):
    """The archive has only each safetensors file's header. Its numbers are the same on every machine."""
    for path in models.rglob("*.safetensors"):
        header = header_of(path)
        tensors = json.loads(header[8:])
        tensors.pop("__metadata__", None)
        names = sorted(tensors, key=lambda name: tensors[name]["data_offsets"])
        path.write_bytes(header + b"".join(numbers(name, tensors[name]["shape"]).tobytes() for name in names))


def header_of(path):
    content = path.read_bytes()
    return content[: 8 + int.from_bytes(content[:8], "little")]


def numbers(name, shape):
    """No release of numpy changes RandomState's integers, and nothing here is rounded."""
    values = np.random.RandomState(zlib.crc32(name.encode())).randint(-1024, 1024, shape, np.int32) / 1024
    if len(shape) > 1:
        values /= 2 ** (math.prod(shape[1:]).bit_length() // 2 - 1)
    else:
        values = values / 8 + name.endswith("weight")  # a bias, or a norm's gain
    return values.astype("<f4")


def write_models(models):
    import torch

    from examples import stand_ins

    stand_ins.stable_diffusion(models / "sd")
    stand_ins.t5(models / "t5")
    for name, last in (("flux", 2), ("mmdit", 3)):
        stand_ins.pyramid(models / name, f"pyramid_{name}", t5=models / "t5")
        for part in ("text_encoder", "tokenizer"):
            (models / name / f"{part}_{last}").unlink()
            shutil.copytree(models / "t5", models / name / f"{part}_{last}")
    fill_weights(models)

    # LlamaGen's 72 million weights fit a small file as overlapping views of a few thousand numbers.
    shapes = json.loads(Path("examples/llamagen_shapes.json").read_text())["VQ-16"]
    shapes["quantize.embedding.weight"] = [64, 8]
    del shapes["quantize.codebook_used"]
    pool = torch.from_numpy(numbers("pool", [5, 1024])).flatten() / 2
    gains = torch.from_numpy(numbers("weight", [512]))

    def view(name, shape):
        if len(shape) == 1:
            return (gains if name.endswith("weight") else pool)[: shape[0]]
        return pool.as_strided(shape, (5, 3, 211, 97)[: len(shape)], zlib.crc32(name.encode()) % 256)

    torch.save({"model": {name: view(name, shape) for name, shape in shapes.items()}}, models / "vq16.pt")


def write_data(data):
    from tests.support import image_bytes, noise, put, put_lines, put_tar

    rows = [
        {"path": "cat/a.png", "height": 40, "width": 60, "prompt": "A cat sleeps.", "sharegpt4v": "a cat"},
        {"path": "cat/b.png", "height": 36, "width": 36, "prompt": " a red cup <b>on</b> the table "},
        {"path": "dog/c.png", "height": 48, "width": 32, "prompt": "the dog runs by a café"},
    ]
    samples = []
    for number, row in enumerate(rows):
        row["ratio"] = round(row["height"] / row["width"], 2)
        blocks = noise(number, row["height"] // 4, row["width"] // 4)
        image = put(data / "InternImgs" / row["path"], image_bytes(blocks.repeat(4, 0).repeat(4, 1)))
        caption = put(image.with_suffix(".txt"), row["prompt"])
        samples.append({path.name: path.read_bytes() for path in (image, caption)})
    put_tar(data / "tars/0.tar", samples[0] | {"a.cls": b"7"} | samples[1])
    put_tar(data / "tars/1.tar", samples[2])
    for name in ("data_info.json", "partition/data_info.json"):
        put(data / "InternData" / name, json.dumps(rows))
    captions = [{"text": row["prompt"], "text_fea": f"{number}.pt"} for number, row in enumerate(rows)]
    put_lines(data / "captions.jsonl", captions)
    put_lines(data / "t2i/list.jsonl", [{"image_path": f"data/InternImgs/{row['path']}"} for row in rows])
    images = [{"id": number, "file_name": row["path"], **row} for number, row in enumerate(rows[:2])]
    put(data / "coco.json", json.dumps({"images": images, "annotations": [], "categories": []}))


@contextmanager
def making(path, checkout):
    """Gives an empty folder, with the code of `checkout` to import. What is left there is packed."""
    sys.path.insert(0, str(checkout))
    del sys.modules["tests"]
    os.chdir(checkout)
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
        for module in ("common", "extract_vae_latents", "extract_text_features", "examples.stand_ins"):
            assert Path(sys.modules[module].__file__).is_relative_to(checkout)
        for weights in Path(name, "models").rglob("*.safetensors"):
            weights.write_bytes(header_of(weights))
        with tarfile.open(path, "w:xz") as archive:
            for part in ("models", "data", "caches"):
                archive.add(Path(name, part), part)


def make(checkout):
    with making(ARCHIVE, checkout) as folder:
        from tests.support import run

        write_models(folder / "models")
        write_data(folder / "data")
        os.chdir(folder)
        for _, command in JOBS.values():
            print(run(*command.split(), device="cpu", num_workers=0))


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
