"""--layout repa, read by a loader that shares no code with ours and pairs files by position."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress

import numpy as np
import pytest
from diffusers import AutoencoderKL
from PIL import Image
from torchvision.datasets import ImageFolder

from tests import reference
from tests.support import PHOTOS, ROOT, image_bytes, noise, put, run, start, visible_files, wait_until, words

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def flags(tmp_path, models):
    for number in range(5):
        put(tmp_path / "data" / "abc"[number % 3] / f"{number}.png", image_bytes(noise(number, 20, 24)))
    places = {"data_path": tmp_path / "data", "output": tmp_path / "cache", "vae": models.vae}
    return places | {"layout": "repa", "image_size": 16, "device": "cpu", "num_workers": 1}


def latents(*arguments, **flags):
    return run("extract_vae_latents", *arguments, **flags)


def load(cache):
    """(pixels, latent, label) for each item, found as REPA's trainer finds them."""
    endings = {".npy", *Image.registered_extensions()}
    images, features = (
        sorted(path for path in (cache / top).rglob("*") if path.suffix.lower() in endings)
        for top in ("images", "vae-sd")
    )
    labels = dict(json.loads((cache / "vae-sd/dataset.json").read_text())["labels"])
    return [
        (np.array(Image.open(image)), np.load(feature), labels[str(feature.relative_to(cache / "vae-sd"))])
        for image, feature in zip(images, features, strict=True)
    ]


def assert_holds_the_data_set(flags, without=""):
    samples = [sample for sample in ImageFolder(flags["data_path"]).samples if sample[0] != str(without)]
    vae = AutoencoderKL.from_pretrained(flags["vae"]).requires_grad_(False)
    for (pixels, latent, label), (path, expected) in zip(load(flags["output"]), samples, strict=True):
        crop = reference.adm(Image.open(path), 16)
        assert label == expected and latent.dtype == np.float32 and np.array_equal(pixels, crop)
        posterior = vae.encode(reference.tensor(crop)).latent_dist
        np.testing.assert_allclose(latent, np.concatenate([posterior.mean[0], posterior.std[0]]), atol=1e-5)


def test_files_check_and_preview(flags, tmp_path):
    cache = flags["output"]
    latents(**flags)
    assert_holds_the_data_set(flags)
    assert visible_files(cache) == [
        *(f"images/00000/img0000000{number}.png" for number in range(5)),
        "images/dataset.json",
        *(f"vae-sd/00000/img-mean-std-0000000{number}.npy" for number in range(5)),
        "vae-sd/dataset.json",
    ]
    assert json.loads((cache / "images/dataset.json").read_text())["labels"][4] == [
        "00000/img00000004.png",
        2,
    ]
    latents("--check", **flags)
    latents(preview=tmp_path / "sheet.png", **flags)
    assert Image.open(tmp_path / "sheet.png").size == (900, 1300)

    crop = cache / "images/00000/img00000001.png"
    crop.write_bytes(crop.read_bytes()[:100] + bytes(8) + crop.read_bytes()[108:])
    assert "1 damaged" in latents("--check", status=1, **flags)
    latents("--repair", **flags)
    assert_holds_the_data_set(flags)


@pytest.mark.parametrize(("given", "side"), [({}, 256), ({"image_size": 512}, 512)])
def test_the_default_size_and_folder_are_its_own(tmp_path, models, given, side):
    data = shutil.copytree(PHOTOS, tmp_path / "train")
    assert f"train_{side}_repa" in latents(
        "--dry-run", data_path=data, vae=models.vae, layout="repa", **given
    )


def test_an_image_that_fails_has_neither_file(flags):
    latents(**flags)
    spoilt = put(flags["data_path"] / "a/3.png", "no longer an image")
    assert "3.png" in latents(status=1, **flags)
    assert_holds_the_data_set(flags, without=spoilt)


def test_what_would_shift_the_pairs_fails_the_check_and_is_set_aside(flags):
    latents(**flags)
    shutil.rmtree(flags["data_path"] / "a")
    assert "--repair" in latents(status=2, **flags)
    strays = ["images/00000/._img00000000.png", "images/.ipynb_checkpoints/a.JPG", "vae-sd/mean.npy"]
    for name in strays:
        put(flags["output"] / name, "stray")
    (flags["output"] / "vae-sd/00000/img-mean-std-00000004.npy").unlink()  # leaves its image alone
    output = latents("--check", status=1, **flags)
    assert all(name in output for name in [*strays, "00000003", "00000004"])
    latents("--repair", **flags)
    latents("--check", **flags)
    assert_holds_the_data_set(flags)


def test_a_cache_made_elsewhere_is_redone_although_one_crop_is_wrong(flags):
    latents(**flags)
    shutil.rmtree(flags["output"] / ".featcache")
    for path in flags["output"].glob("images/*/*.png"):
        path.write_bytes(image_bytes(Image.open(path), compress_level=9))
    put(flags["output"] / "images/00000/img00000002.png", image_bytes(noise(9, 16, 16)))
    assert "5 done" in latents(**flags)
    assert_holds_the_data_set(flags)


def test_a_killed_run_is_unreadable_until_it_is_finished(flags):
    latents(**flags)
    for number in range(40):  # before all the others, so every old position gets another image and label
        put(flags["data_path"] / "_new" / f"{number}.png", image_bytes(noise(10 + number, 16, 16)))
    command = [sys.executable, ROOT / "extract_vae_latents.py", *words(batch_size=1, **flags)]
    process = start(*command)
    wait_until((flags["output"] / "vae-sd/00000/img-mean-std-00000006.npy").exists)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    with suppress(FileNotFoundError):  # no labels, unless the run was quicker than the kill
        assert_holds_the_data_set(flags)
    (flags["output"] / "images/00000/img00000001.png").unlink(missing_ok=True)  # as between two renames
    latents(**flags)
    assert_holds_the_data_set(flags)
