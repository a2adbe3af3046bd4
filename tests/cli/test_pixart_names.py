"""Which names a Sigma cache gets, who finds them, and lists whose sides are swapped."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import datasets
from tests.support import image_bytes, noise, put, run, visible_files

pytestmark = pytest.mark.usefixtures("no_workers")

LATENTS, CAPTIONS = "img_sdxl_vae_features_256resolution_ms_new", "caption_features_new"
WARNING = "loader will not find"


def put_list(root, paths, name="data_info.json"):
    rows = [{"path": path, "prompt": path, "height": 8, "width": 8, "ratio": 1} for path in paths]
    put(root / name, json.dumps(rows))
    for seed, path in enumerate(paths):
        put(root.parent / "InternImgs" / path, image_bytes(noise(seed)))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "InternData"


@pytest.fixture
def latents(root, models):
    flags = {
        "data_path": root,
        "layout": "pixart-sigma",
        "device": "cpu",
        "vae": models.vae,
        "image_size": 256,
    }
    return lambda *words, **more: run("extract_vae_latents", "--multi-scale", *words, **flags, **more)


@pytest.fixture
def text(root, models):
    flags = {"data_path": root, "layout": "pixart-sigma", "device": "cpu", "model_path": models.t5}
    return lambda *words, **more: run("extract_text_features", *words, max_length=16, **flags, **more)


def loader(root, *lists):
    flags = {"load_vae_feat": True, "load_t5_feat": True, "max_length": 16, "strict": True}
    return datasets.InternalDataMSSigma(root, *lists, **flags)


def test_a_new_multi_scale_cache_has_the_names_that_pixart_builds(root, latents, text):
    put_list(root, ["part0/img0.png", "a/b/img0.jpg"])
    assert WARNING not in latents() + text("--multi-scale")
    assert visible_files(root / LATENTS) == ["a/b_img0.npy", "part0_img0.npy"]
    assert visible_files(root / CAPTIONS) == ["a/b_img0.npz", "part0_img0.npz"]
    stored = np.load(root / CAPTIONS / "a/b_img0.npz")["caption_feature"]
    assert torch.equal(loader(root)[1][1], torch.from_numpy(stored))
    assert "0 done, 2 skipped" in latents() and "0 done, 2 skipped" in text()


def test_a_cache_keeps_its_names_for_a_second_list_and_the_loader_reads_one_of_each(root, latents, text):
    put_list(root, ["part0/img0.png"])
    put_list(root, ["part1/img1.png"], "val.json")
    assert WARNING not in text()
    output = text("--multi-scale", image_list_json="val.json")
    assert WARNING in output and "part1_img1.*" in output
    assert visible_files(root / CAPTIONS) == ["img0.npz", "img1.npz"]
    latents(image_list_json="val.json")
    data = loader(root, "val.json")
    assert data.vae_feat_samples[0].endswith("/part1_img1.npy") and data[0][0].shape == (4, 32, 32)


def test_features_without_a_record_keep_their_names(root, text):
    put_list(root, ["part0/img0.png", "part0/img1.png"])
    text(limit=1)
    shutil.rmtree(root / ".featcache")
    assert "2 done" in text("--multi-scale")
    assert visible_files(root / CAPTIONS) == ["img0.npz", "img1.npz"]


@pytest.mark.parametrize(
    ("paths", "files", "expected"),
    [
        (["a/b.png", "a_b.png"], ["b", "a_b"], ["b", "a_b"]),
        (["a/1.png", "1.png"], ["1"], ["a_1", "1"]),  # the first is missing, and must not get the second's
    ],
)
def test_the_loader_never_gives_a_row_anothers_features(root, paths, files, expected):
    put_list(root, paths)
    for name in files:
        put(root / LATENTS / f"{name}.npy", b"")
    data = datasets.InternalDataMSSigma(root, load_vae_feat=True)
    assert data.vae_feat_samples == [str(root / LATENTS / f"{name}.npy") for name in expected]


def test_paths_that_pixarts_single_scale_loader_misses_are_told(root, text):
    put_list(root, ["0.png", "1.jpg"])
    output = text()
    assert f"{WARNING} the features of 1 row, such as 1.jpg" in output and "datasets/" in output


def test_swapped_sides_fail_and_a_clean_list_puts_them_right(root, latents):
    exif = Image.Exif()
    exif[0x0112] = 6
    rows = [
        {"path": name, "prompt": "", "height": 8, "width": 16, "ratio": 0.5} for name in ("0.jpg", "1.jpg")
    ]
    put(root / "data_info.json", json.dumps(rows))
    put(root.parent / "InternImgs/0.jpg", image_bytes(noise(0, 8, 16), "JPEG", exif=exif))
    put(root.parent / "InternImgs/1.jpg", image_bytes(noise(1, 8, 16), "JPEG"))
    (warning,) = (line for line in latents(status=1).splitlines() if line.startswith("Failed: "))
    assert "0.jpg" in warning and "width swapped" in warning and not (root / LATENTS / "0.npy").exists()

    assert "0 done" in latents(clean_list=root / "clean.json", status=1)
    mended = [rows[0] | {"height": 16, "width": 8, "ratio": 2}, rows[1]]
    assert json.loads((root / "clean.json").read_text()) == mended
    output = latents("--repair", image_list_json="clean.json")
    assert "1 done" in output and "width swapped" not in output
    assert np.load(root / LATENTS / "0.npy").shape == (8, 352 // 8, 176 // 8)
