import io
import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import datasets
from common import transforms
from tests import reference
from tests.support import (
    PHOTO_NAMES,
    PHOTOS,
    ROOT,
    TORCHRUN,
    execute,
    free_port,
    image_bytes,
    noise,
    put,
    run,
    tar_members,
    visible_files,
    words,
)

pytestmark = pytest.mark.usefixtures("no_workers")


def latents(*arguments, **flags):
    return run("extract_vae_latents", *arguments, **({"image_size": 32, "device": "cpu"} | flags))


def assert_ddt_file(path, vae, image):
    stored, expected = torch.load(path, weights_only=True), reference.posterior(vae, image)
    assert list(stored) == ["mean", "logvar"]
    torch.testing.assert_close(stored["mean"], expected.mean[0].half())
    torch.testing.assert_close(stored["logvar"], expected.logvar[0].half())
    assert all(value.untyped_storage().nbytes() == value.nbytes for value in stored.values())


@pytest.mark.parametrize("flip", [False, True])
def test_ddt_equals_the_stock_model_in_the_default_folder(tmp_path, models, flip):
    data = shutil.copytree(PHOTOS, tmp_path / "train")
    output = latents(*["--flip"] * flip, data_path=f"{data}/", vae=models.vae, batch_size=3)
    cache = tmp_path / ("train_32_latent_flip" if flip else "train_32_latent")
    assert (
        "4 done, 0 skipped, 0 failed" in output and "random weights" in output and "plain PyTorch" in output
    )
    assert visible_files(cache) == [f"{name}.pt" for name in PHOTO_NAMES]
    for name in PHOTO_NAMES:
        crop = reference.adm(Image.open(data / name), 32)
        assert_ddt_file(cache / f"{name}.pt", models.vae, ImageOps.mirror(crop) if flip else crop)
    batch, labels = next(iter(DataLoader(datasets.DDTLatents(cache), batch_size=4, num_workers=1)))
    assert batch.shape == (4, 4, 4, 4) and labels.tolist() == [0, 1, 2, 2]


def test_ddt_ignores_exif_with_a_warning_unless_told(tmp_path, models):
    exif = Image.Exif()
    exif[0x0112] = 6
    put(tmp_path / "data" / "turned.png", image_bytes(noise(0, 32, 32), exif=exif))
    output = latents(data_path=tmp_path / "data", output=tmp_path / "a", vae=models.vae)
    assert "turned.png" in output and "--exif apply" in output
    assert_ddt_file(tmp_path / "a" / "turned.png.pt", models.vae, Image.fromarray(noise(0, 32, 32)))
    latents(data_path=tmp_path / "data", output=tmp_path / "b", vae=models.vae, exif="apply")
    assert_ddt_file(
        tmp_path / "b" / "turned.png.pt", models.vae, Image.fromarray(np.rot90(noise(0, 32, 32), -1))
    )


@pytest.mark.parametrize(
    ("kind", "name", "channels"),
    [
        ("flux", "AutoencoderKL", 16),
        ("flux2", "AutoencoderKLFlux2", None),
        ("dc", "AutoencoderDC", None),
        ("qwen", "AutoencoderKLQwenImage", None),
    ],
)
def test_current_autoencoders_from_shards_to_scaled_batches(tmp_path, models, kind, name, channels):
    import diffusers

    vae = models.make("vae", kind, kind)
    latents("--raw-pixels", data_path=PHOTOS, output=tmp_path, vae=vae, layout="webdataset", limit=1)
    model = getattr(diffusers, name).from_pretrained(vae)
    pixels = reference.tensor(reference.adm(Image.open(PHOTOS / PHOTO_NAMES[0]), 32))
    with torch.no_grad():
        encoded = model.encode(pixels[:, :, None] if kind == "qwen" else pixels)
    parts = (
        (encoded.latent, 0 * encoded.latent)
        if kind == "dc"
        else (encoded.latent_dist.mean, encoded.latent_dist.std)
    )
    expected = torch.cat(parts, dim=1).squeeze()
    stored = np.load(io.BytesIO(tar_members(tmp_path / "00000.tar")["animals/chelsea.latent.npy"]))
    torch.testing.assert_close(torch.from_numpy(stored), expected.half(), atol=1e-4, rtol=2e-3)
    batch = next(iter(datasets.ShardReader(tmp_path, 4, shuffle=False)))
    assert batch["latent"].shape == (4, channels or len(expected) // 2, 4, 4)
    if kind == "dc":  # deterministic, so the scale shows exactly
        torch.testing.assert_close(
            batch["latent"][0], parts[0][0] * model.config.scaling_factor, atol=1e-4, rtol=2e-3
        )


def test_dc_ae_refuses_fp16(tmp_path, models):
    flags = {"data_path": PHOTOS, "vae": models.make("vae", "dc", "dc"), "limit": 1}
    assert "not made for fp16" in latents(output=tmp_path / "a", dtype="fp16", status=2, **flags)
    assert "not made for fp16" not in latents(output=tmp_path / "b", dtype="bf16", **flags)


def test_every_launcher_gives_the_same_items(tmp_path, models):
    data = shutil.copytree(PHOTOS, tmp_path / "data")
    put(data / "things" / "fifth.png", image_bytes(noise(0, 40, 50)))
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launchers = {
        "python": [sys.executable],
        "torchrun": [*TORCHRUN, "--standalone", "--nproc-per-node=2"],
        "accelerate": [*accelerate, f"--main_process_port={free_port()}"],
    }
    for name, launcher in launchers.items():
        flags = words(data_path="data", output=name, vae=models.vae, image_size=32, device="cpu")
        output = execute(*launcher, ROOT / "extract_vae_latents.py", *flags, cwd=tmp_path)
        assert output.count("5 done, 0 skipped, 0 failed") == 1
        assert ("1 rank," if name == "python" else "2 ranks,") in output
        assert visible_files(tmp_path / name) == [f"{image}.pt" for image in visible_files(data)]
        for image in visible_files(data):
            assert_ddt_file(
                tmp_path / name / f"{image}.pt", models.vae, reference.adm(Image.open(data / image), 32)
            )


@pytest.mark.exhaustive
def test_the_triton_path_runs_end_to_end_under_the_interpreter(tmp_path, models):
    pytest.importorskip("triton")
    flags = words(data_path=PHOTOS, output=tmp_path, vae=models.vae, image_size=16, limit=1, device="cpu")
    output = execute(
        sys.executable, ROOT / "extract_vae_latents.py", *flags, env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert "fast path" in output and "plain PyTorch" not in output
    assert_ddt_file(
        tmp_path / f"{PHOTO_NAMES[0]}.pt", models.vae, reference.adm(Image.open(PHOTOS / PHOTO_NAMES[0]), 16)
    )


def test_a_cache_of_the_original_script_is_redone_only_by_its_own_model(tmp_path, models):
    for name in PHOTO_NAMES:
        latent = reference.posterior(models.vae, reference.adm(Image.open(PHOTOS / name), 32))
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(
            {"mean": latent.mean[0].half(), "logvar": latent.logvar[0].half()}, tmp_path / f"{name}.pt"
        )
    cut = tmp_path / f"{PHOTO_NAMES[1]}.pt"
    cut.write_bytes(cut.read_bytes()[:900])
    other = models.make("vae", "other-vae", seed=1)
    assert "no record" in latents(data_path=PHOTOS, output=tmp_path, vae=other, status=2)
    assert "4 done" in latents(data_path=PHOTOS, output=tmp_path, vae=models.vae)
    assert_ddt_file(cut, models.vae, reference.adm(Image.open(PHOTOS / PHOTO_NAMES[1]), 32))


def test_a_moved_model_is_the_same_model_and_another_is_not(tmp_path, models):
    flags = {"data_path": PHOTOS, "output": tmp_path / "cache", "limit": 1}
    latents(vae=models.vae, **flags)
    assert "0 done, 1 skipped" in latents(vae=shutil.copytree(models.vae, tmp_path / "moved"), **flags)
    output = latents(vae=models.make("vae", "other-vae", seed=1), status=2, **flags)
    assert "vae: " in output and "fingerprint" in output and "--overwrite" in output
    record = json.loads((tmp_path / "cache/.featcache/ddt/record.json").read_text())
    assert torch.__version__.startswith(record["libraries"]["torch"])


@pytest.mark.parametrize(("size", "multiple"), [(768, 16), (1328, 16), (632, 16), (960, 64)])
def test_buckets_at_other_sizes_keep_the_area_and_suit_the_patches(size, multiple):
    table = transforms.bucket_table(size, multiple=multiple)
    for ratio, (height, width) in table.items():
        assert ratio == height / width and height % multiple == width % multiple == 0
        assert abs(height * width / size**2 - 1) < 1.3 * multiple / size and (width, height) in table.values()
    for ratio in np.geomspace(0.25, 4, 200):  # no image loses much to the crop
        assert abs(np.log(transforms.nearest_bucket(table, ratio) / ratio)) < 0.13
    assert transforms.bucket_table(1328, multiple=16)[1] == (1328, 1328)
    assert transforms.bucket_table(512, multiple=multiple) == transforms.bucket_table(512)


def test_pixarts_table_gives_way_where_the_autoencoder_cannot_take_it(tmp_path, models):
    put(tmp_path / "data/wide.png", image_bytes(noise(0, 90, 160)))
    ltx = models.make("vae", "ltx", "ltx")  # it downscales by 32, and the table has 192 x 336
    latents("--multi-scale", data_path=tmp_path / "data", vae=ltx, layout="webdataset", image_size=256)
    [stored] = tar_members(tmp_path / "data_256_latent/00000.tar").values()
    assert np.load(io.BytesIO(stored)).shape[1:] == (192 // 32, 320 // 32)


def test_shards_take_buckets_of_any_size_and_any_one_shape(tmp_path, models):
    image = Image.fromarray(noise(0, 90, 200))
    put(tmp_path / "data" / "wide.png", image_bytes(image))
    flags = {"data_path": tmp_path / "data", "vae": models.vae, "layout": "webdataset"}
    latents("--multi-scale", image_size=96, **flags)
    latents(size="24x40", **flags)
    for name, shape in {"data_96_latent": (64, 144), "data_24x40_latent": (24, 40)}.items():
        stored = np.load(io.BytesIO(tar_members(tmp_path / name / "00000.tar")["wide.latent.npy"]))
        expected = reference.mean_and_std(models.vae, reference.bucket(image, *shape))
        np.testing.assert_allclose(stored, expected, atol=reference.RESIZE_ROUNDING)


def test_ddt_follows_a_class_that_is_renamed_and_one_that_is_empty(tmp_path, models):
    data = shutil.copytree(PHOTOS, tmp_path / "data")
    flags = {"data_path": data, "output": tmp_path / "cache", "vae": models.vae}
    latents(**flags)
    (data / "animals").rename(data / "zoo")
    (data / "empty").mkdir()
    assert "--repair" in latents(status=2, **flags)
    assert "animals/chelsea.png.pt" in latents("--check", status=1, **flags)
    latents("--repair", **flags)
    latents("--check", **flags)
    assert [label for _, label in datasets.DDTLatents(tmp_path / "cache")] == [1, 2, 2, 3]
