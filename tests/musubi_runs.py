"""Data sets for --layout musubi, and its files as a plain safetensors reader sees them."""

import json
from pathlib import Path

from safetensors import safe_open

from tests.support import ROOT, image_bytes, noise, put, run

REFERENCE = json.loads((ROOT / "tests/data/musubi.json").read_text())  # from musubi-tuner's own code


def write_toml(*datasets, path="dataset.toml", **general):
    general = {"resolution": [64, 64], "caption_extension": ".txt", "batch_size": 2} | general
    tables = [("[general]", general), *(("[[datasets]]", each) for each in datasets)]
    lines = (
        [head, *(f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None)]
        for head, table in tables
    )
    return put(Path(path), "\n".join(line for table in lines for line in table))


def photo(path, seed=0, size=(64, 64), caption="a cat"):
    """Gives its pixels. `size` is its width and height."""
    put(Path(path), image_bytes(pixels := noise(seed, *size[::-1])))
    if caption is not None:
        put(Path(path).with_suffix(".txt"), caption)
    return pixels


def latents(vae, *arguments, **flags):
    flags = {"layout": "musubi", "data_path": "dataset.toml", "vae": vae} | flags
    return run("extract_vae_latents", *arguments, **flags)


def text(model, *arguments, **flags):
    flags = {"layout": "musubi", "data_path": "dataset.toml", "model_path": model} | flags
    return run("extract_text_features", *arguments, **flags)


def names(folder):
    return sorted(path.name for path in Path(folder).glob("*.safetensors"))


def read(path):
    """The tensors and the metadata."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


def error(ours, expected):
    assert ours.shape == expected.shape
    return float((ours.double() - expected.double()).norm() / expected.double().norm())
