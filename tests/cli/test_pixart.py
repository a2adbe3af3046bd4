"""Both scripts write PixArt's layouts, and the loaders read them back."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import datasets
from tests import reference
from tests.support import PHOTOS, ROOT, put, run, visible_files

pytestmark = pytest.mark.usefixtures("no_workers")

PATHS = {
    "part0/cats/v1.2.final.png": "animals/chelsea.png",
    "part1/rocket.jpg": "things/rocket.jpg",
    "top.PNG": "people/astronaut.png",
}
ALPHA_NAMES = ["part0/cats_v1.2.final", "part1_rocket", "top"]
SIGMA_NAMES = ["v1.2.final", "rocket", "top"]
PROMPTS = ["  A <b>Tabby</b> CAT   its toy, see https://example.com/cat ", "a rocket " * 200, ""]


@pytest.fixture
def data(tmp_path):
    rows = []
    for (path, photo), prompt in zip(PATHS.items(), PROMPTS, strict=True):
        width, height = Image.open(put(tmp_path / "InternImgs" / path, (PHOTOS / photo).read_bytes())).size
        rows.append(
            {"path": path, "prompt": prompt, "height": height, "width": width, "ratio": height / width}
        )
    rows[0]["sharegpt4v"] = "A longer text about the cat."
    rows.append({"path": "tall.png", "prompt": "dropped", "height": 500, "width": 100, "ratio": 5})
    for name in ("data_info.json", "partition/data_info.json"):
        put(tmp_path / "InternData" / name, json.dumps(rows))
    return tmp_path / "InternData"


def latents(data, models, layout, *arguments, **flags):
    flags = {"image_size": 32, "device": "cpu"} | flags
    return run("extract_vae_latents", *arguments, data_path=data, vae=models.vae, layout=layout, **flags)


def text(data, model, layout, *arguments, **flags):
    return run(
        "extract_text_features",
        *arguments,
        data_path=data,
        model_path=model,
        layout=layout,
        device="cpu",
        **flags,
    )


def assert_latents(folder, names, vae, transform):
    assert visible_files(folder) == sorted(f"{name}.npy" for name in names)
    for name, photo in zip(names, PATHS.values(), strict=True):
        stored = np.load(folder / f"{name}.npy")
        assert stored.dtype == np.float32 and stored.flags.c_contiguous
        np.testing.assert_allclose(
            stored, reference.mean_and_std(vae, transform(Image.open(PHOTOS / photo))), atol=2e-5
        )


def test_alpha(data, models, flan_t5):
    assert "ratios above 4: 1 row" in latents(data, models, "pixart-alpha")
    folder = data / "img_vae_features_32resolution"
    assert_latents(folder / "noflip", ALPHA_NAMES, models.vae, lambda image: reference.pixart(image, 32))
    latents(data, models, "pixart-alpha", "--flip")
    assert_latents(
        folder / "flip", ALPHA_NAMES, models.vae, lambda image: ImageOps.mirror(reference.pixart(image, 32))
    )

    assert "Captions truncated: 1" in text(data, flan_t5, "pixart-alpha", null_prompt=data / "null.pth")
    expected = reference.t5_features(flan_t5, ["a tabby cat its toy, see", PROMPTS[1].strip(), ""], 120)
    loader = datasets.InternalData(str(data), resolution=32, load_vae_feat=True, strict=True)
    assert len(loader) == 3
    for index, (features, mask) in enumerate(expected):
        stored = np.load(data / "caption_feature_wmask" / f"{ALPHA_NAMES[index]}.npz")
        assert (stored["caption_feature"].dtype, stored["attention_mask"].dtype) == (np.float32, np.int64)
        latent, loaded, loaded_mask, info = loader[index]
        torch.testing.assert_close(loaded, features, atol=1e-4, rtol=0)
        assert (
            torch.equal(loaded_mask, mask[None])
            and latent.shape == (4, 4, 4)
            and info["prompt"] == PROMPTS[index]
        )
    null = torch.load(data / "null.pth", weights_only=True)
    torch.testing.assert_close(null["uncond_prompt_embeds"], expected[2][0], atol=1e-4, rtol=0)
    assert torch.equal(null["uncond_prompt_attention_mask"], expected[2][1])


@pytest.mark.parametrize("padding", ["encode", "zero"])
def test_sigma(data, models, flan_t5, padding):
    latents(data, models, "pixart-sigma")
    folder = data / "img_sdxl_vae_features_32resolution_new"
    assert_latents(folder, SIGMA_NAMES, models.vae, lambda image: reference.pixart(image, 32))

    text(
        data,
        flan_t5,
        "pixart-sigma",
        *["--compress"] * (padding == "zero"),
        padding=padding,
        null_prompt=data / "null.pth",
    )
    assert visible_files(data / "sharegpt4v_caption_features_new") == ["v1.2.final.npz"]
    *plain, long = reference.t5_features(
        flan_t5, [*map(str.strip, PROMPTS), "A longer text about the cat."], 300
    )
    for real_prompt_ratio, expected in ((1, plain), (0, [long, *plain[1:]])):
        flags = {
            "load_vae_feat": True,
            "load_t5_feat": True,
            "real_prompt_ratio": real_prompt_ratio,
            "strict": True,
        }
        loader = DataLoader(
            datasets.InternalDataSigma(str(data), resolution=32, **flags), batch_size=3, num_workers=1
        )
        _, loaded, masks, _ = next(iter(loader))
        for index, (features, mask) in enumerate(expected):
            features = features * mask[..., None] if padding == "zero" else features
            torch.testing.assert_close(loaded[index], features.half(), atol=1e-4, rtol=1e-3)
            assert torch.equal(masks[index], mask[None].short())
    assert np.load(data / "caption_features_new" / "top.npz")["attention_mask"].dtype == np.int16
    null = torch.load(data / "null.pth", weights_only=True)  # its padding is encoded either way
    torch.testing.assert_close(null["uncond_prompt_embeds"], plain[2][0].half(), atol=1e-4, rtol=1e-3)
    assert torch.equal(null["uncond_prompt_embeds_mask"], plain[2][1])


def test_multi_scale(data, models):
    table = json.loads((ROOT / "tests/data/pixart_buckets.json").read_text())["256"]

    def crop(image):
        return reference.bucket(
            image, *table[min(table, key=lambda key: abs(float(key) - image.height / image.width))]
        )

    latents(data, models, "pixart-sigma", "--multi-scale", image_size=256)
    assert_latents(data / "img_sdxl_vae_features_256resolution_ms_new", ALPHA_NAMES, models.vae, crop)
    loader = datasets.InternalDataMSSigma(str(data), resolution=256, load_vae_feat=True, strict=True)
    batches = DataLoader(loader, batch_sampler=datasets.BucketBatchSampler(loader, 2))
    assert sorted(tuple(batch[0].shape) for batch in batches) == [(1, 4, 32, 32), (2, 4, 26, 38)]


def test_two_images_with_one_name_are_refused_and_a_repeat_is_not(data, models):
    row = {"path": "part1/rocket.jpg", "prompt": "again", "ratio": 1}
    put(data / "repeat.json", json.dumps([row]))
    put(data / "twin.json", json.dumps([row | {"path": "other/rocket.png"}]))
    output = latents(
        data, models, "pixart-sigma", "--image-list-json=twin.json", image_list_json="repeat.json", status=2
    )
    assert "other/rocket.png" in output and "part1/rocket.jpg" in output
    assert not (data / ".featcache").exists()
    assert "3 done" in latents(
        data, models, "pixart-sigma", "--image-list-json=repeat.json", image_list_json="data_info.json"
    )


def test_a_clean_list_lets_training_start(data, models):
    (data.parent / "InternImgs" / "top.PNG").write_bytes(b"")
    output = latents(data, models, "pixart-sigma", clean_list=data / "clean.json", status=1)
    assert "top.PNG" in output and "row 3" in output and "empty" in output
    loader = datasets.InternalDataSigma(
        str(data), "clean.json", resolution=32, load_vae_feat=True, strict=True
    )
    assert [loader[index][1] for index in range(len(loader))] == PROMPTS[:2]
    assert "is, or lies inside, the input" in latents(
        data, models, "pixart-sigma", clean_list=data / "data_info.json", status=2
    )


def test_an_image_that_is_gone_fails_but_keeps_its_latent(data, models):
    latents(data, models, "pixart-sigma")
    shutil.rmtree(data.parent / "InternImgs" / "part1")
    assert "rocket.jpg" in latents(data, models, "pixart-sigma", status=1)
    assert (data / "img_sdxl_vae_features_32resolution_new" / "rocket.npy").exists()
