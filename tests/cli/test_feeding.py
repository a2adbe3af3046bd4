"""Feeding a GPU: large JPEGs at a reduced scale, full batches, and the number of workers."""

import io
import json
import re

import numpy as np
import pytest
from PIL import Image, ImageOps, JpegImagePlugin

from benchmarks import _inputs
from common.loop import encode, prepare
from datasets import ShardDataset
from tests import reference
from tests.support import PHOTOS, image_bytes, put, run

PHOTO = Image.open(PHOTOS / "people/astronaut.png").convert("RGB")


@pytest.fixture
def batches(monkeypatch):
    """Lists what the model is given."""
    seen, start = [], encode.Encoder.start
    monkeypatch.setattr(encode.Encoder, "start", lambda self, batch: seen.append(batch) or start(self, batch))
    return seen


@pytest.fixture
def decoded(monkeypatch):
    """Lists the sizes at which JPEGs are decoded."""
    sizes, prepare_load = [], JpegImagePlugin.JpegImageFile.load_prepare
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile,
        "load_prepare",
        lambda jpeg: sizes.append(jpeg.size) or prepare_load(jpeg),
    )
    return sizes


def jpeg(size, orientation=1, mode="RGB"):
    exif = Image.Exif()
    exif[274] = orientation
    return image_bytes(PHOTO.resize(size).convert(mode), "JPEG", quality=95, exif=exif)


def decibels(one, other):
    return 10 * np.log10(255**2 / np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2))


@pytest.mark.parametrize("flags", ["", "--multi-scale", "--size 48x80 --flip --no-fast"])
@pytest.mark.parametrize(
    ("size", "orientation", "mode"),
    [
        ((400, 300), 1, "RGB"),
        ((1025, 777), 1, "RGB"),
        ((419, 633), 1, "L"),
        ((800, 600), 6, "CMYK"),
        ((810, 602), 3, "RGB"),
    ],
)
def test_a_reduced_jpeg_gives_the_same_crop(shards, batches, decoded, flags, size, orientation, mode):
    data = put(shards.folder / "photos/a.jpg", jpeg(size, orientation, mode)).read_bytes()
    shards.latents("photos", "reduced", *flags.split(), image_size=64)
    assert len(decoded) == 1 and decoded[0][0] <= (size[0] + 1) // 2
    shards.latents("photos", "full", "--full-jpegs", *flags.split(), image_size=64)
    assert decoded[1:] == [size]
    reduced, full = (ShardDataset(name)[0] for name in ("reduced", "full"))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert reduced["original_size"].tolist() == [upright.height, upright.width]
    assert reduced["crop_top_left"].tolist() == full["crop_top_left"].tolist()
    ours, exact = (batch.tensors["pixels"][0] for batch in batches)
    assert decibels(ours, exact) > 30 > decibels(ours[1:], exact[:-1]) + 5
    if not flags:
        assert decibels(exact, reference.adm(upright, 64)) > 50


@pytest.mark.parametrize("flags", [[], ["--no-fast"]], ids=["torch", "Pillow"])
def test_a_partial_last_pixel_does_not_stretch_the_picture(shards, batches, flags):
    """At an eighth, the last of 65 columns stands for just one of the photo's 513."""
    put(shards.folder / "photos/a.jpg", data := jpeg((513, 513)))
    shards.latents("photos", "latents", *flags, size="48x48")
    exact, small = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
    small.draft(None, (64, 64))
    exact, stretched = (each.resize((48, 48), Image.Resampling.BICUBIC) for each in (exact, small))
    assert decibels(batches[0].tensors["pixels"][0], exact) > decibels(stretched, exact) + 10


@pytest.mark.parametrize(
    ("size", "flags"),
    [((127, 300), []), ((300, 300), ["--raw-pixels"]), ((300, 300), ["--layout=ddt"])],
    ids=str,
)
def test_small_jpegs_and_an_originals_pixels_are_decoded_whole(shards, decoded, size, flags):
    put(shards.folder / "photos/a.jpg", jpeg(size))
    layout = {"layout": "ddt"} if "--layout=ddt" in flags else {}
    shards.latents("photos", "out", *flags, image_size=64, **layout)
    assert decoded == [size]


def test_a_truncated_jpeg_still_fails(shards):
    put(shards.folder / "photos/a.jpg", jpeg((400, 400))[:-3000])
    assert "cannot be decoded" in shards.latents("photos", status=1)


def test_a_cache_keeps_its_way_until_it_is_overwritten_whole(shards, decoded):
    def recorded():
        return json.loads((shards.folder / "latents/.featcache/webdataset/record.json").read_text())[
            "settings"
        ]

    put(shards.folder / "photos/a.jpg", jpeg((64, 64)))
    shards.latents("photos", "latents", "--full-jpegs")
    put(shards.folder / "photos/b.jpg", jpeg((64, 66)))
    shards.latents("photos")
    assert set(decoded) == {(64, 64), (64, 66)} and "reduced_jpegs" not in recorded()
    shards.latents("photos", "latents", "--overwrite")
    assert decoded[-2:] == [(16, 16), (16, 17)] and recorded()["reduced_jpegs"]
    assert "reduced_jpegs: true in the cache" in shards.latents("photos", "latents", "--full-jpegs", status=2)


def test_large_photos_that_stay_on_the_disk_do_not_break_batches_up(shards, batches, monkeypatch):
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 1000)
    monkeypatch.setattr("common.loop.batch._PATIENCE", 64)  # 16 photos of 1 MB
    for number in range(48):
        put(shards.folder / f"photos/{number:02d}.jpg", _inputs.plain_image(number, file_bytes=1 << 20))
        put(
            shards.folder / f"photos/{number:02d}.txt",
            "cat " * (16 * (number % 4)) + "dog " * (number // 4) + "a",
        )
    shards.text("photos", batch_size=12)
    assert [len(batch.tasks) for batch in batches] == [12] * 4


@pytest.mark.parametrize(("given", "expected"), [({"num_workers": 5}, 5), ({}, 3)])
def test_the_workers_that_the_log_names_do_run_for_large_clips(shards, monkeypatch, given, expected):
    started, enter = [], prepare.Decoders.__enter__
    monkeypatch.setattr(prepare.Decoders, "__enter__", lambda self: started.append(self) or enter(self))
    monkeypatch.setattr(prepare, "_BYTES_AHEAD", 3 * prepare._CHUNK_BYTES)  # as with clips of 700 MB
    monkeypatch.setattr("common.distributed.Ranks.cores", 256)
    shards.photos(range(2))
    flags = {
        "layout": "webdataset",
        "data_path": "photos",
        "output": "out",
        "device": "cpu",
        "image_size": 16,
    }
    output = run("extract_vae_latents", vae=shards.models.vae, **flags, **given)
    [decoders] = started
    assert int(re.search(r"(\d+) decode workers", output)[1]) == len(decoders._processes) == expected
    assert len(decoders._slots) > expected
