import json
import shutil

import h5py
import numpy as np
import pytest
from torch.utils.data import DataLoader

import datasets
from tests import reference
from tests.support import PHOTO_NAMES, PHOTOS, image_bytes, noise, put, read_maps, run

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def attention(tmp_path, models):
    def attention(*arguments, **flags):
        usual = {
            "image_root": PHOTOS,
            "cache_dir": tmp_path / "cache",
            "sd_version": models.sd,
            "image_size": 64,
            "device": "cpu",
        }
        return run("extract_sd_attention", *arguments, **(usual | flags))

    return attention


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ({}, {}),
        (
            {
                "attention_layers": "-6,0,-2",
                "time_step": 30,
                "thr": 0.3,
                "prompt": "a cat",
                "seed": 7,
                "compression": "none",
            },
            {"layers": (-6, 0, -2), "step": 30, "thr": 0.3, "prompt": "a cat", "seed": 7},
        ),
    ],
)
def test_maps_equal_a_plain_computation_also_after_a_move(tmp_path, models, attention, flags, settings):
    attention(batch_size=3, **flags)
    cache = shutil.move(tmp_path / "cache", tmp_path / "moved")
    maps = read_maps(cache)
    assert sorted(maps) == PHOTO_NAMES
    for name in PHOTO_NAMES[::3]:
        expected = reference.attention(models.sd, PHOTOS / name, name, size=64, **settings)
        assert maps[name].dtype == np.float16 and expected.max() > 2 * expected.mean()
        np.testing.assert_allclose(maps[name], expected, rtol=2e-3, atol=1e-6)
    with h5py.File(cache / "rank_0.h5") as file:
        assert file[PHOTO_NAMES[0]].compression == (None if flags else "lzf")
    names, batch = next(iter(DataLoader(datasets.AttentionMaps(cache), batch_size=4, num_workers=1)))
    assert list(names) == PHOTO_NAMES and np.array_equal(batch[3], maps[PHOTO_NAMES[3]])


def test_the_unet_stops_at_the_last_layer_needed(monkeypatch, attention):
    from diffusers.models.attention_processor import Attention

    calls = []
    original = Attention.forward
    monkeypatch.setattr(
        Attention,
        "forward",
        lambda self, *a, **k: calls.append(self.group_norm is None) or original(self, *a, **k),
    )
    attention(batch_size=4)
    assert sum(calls) == 29  # of the UNet's 32, once for the whole batch


CATEGORIES = [{"id": 1, "name": "cat"}, {"id": 2, "name": "cup"}, {"id": 3, "name": "rocket"}]
NAMED = [{"id": n, "file_name": name} for n, name in enumerate(PHOTO_NAMES)]
INSTANCES = [{"id": 9 + n, "image_id": image, "category_id": n + 1} for n, image in enumerate((0, 2, 3))]


@pytest.mark.parametrize(
    ("images", "annotations"),
    [
        (NAMED, INSTANCES),
        (NAMED, [{"image_id": note["image_id"], "segments_info": [note]} for note in INSTANCES]),
        (
            [
                {"id": str(n), "coco_url": f"http://images.example/{name}"}
                for n, name in enumerate(PHOTO_NAMES)
            ],
            INSTANCES,
        ),
    ],
    ids=["instances", "panoptic", "lvis"],
)
def test_annotations_and_categories(tmp_path, attention, images, annotations):
    path = put(
        tmp_path / "coco.json",
        json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES}),
    )
    attention("--category=cat", "--category=rocket", annotations=path)
    assert sorted(read_maps(tmp_path / "cache")) == PHOTO_NAMES[::3]
    assert "2 done, 2 skipped" in attention(annotations=path)
    assert "no category 'dog'" in attention(annotations=path, category="dog", status=2)


def test_a_tiny_image_fails_and_is_left_out_of_the_clean_annotations(tmp_path, attention):
    for name, side in (("good.png", 10), ("tiny.png", 9)):
        put(tmp_path / "images" / name, image_bytes(noise(0, side, 40)))
    images = [{"id": 1, "file_name": "good.png"}, {"id": 2, "file_name": "tiny.png"}]
    captions = [{"id": n, "image_id": n, "caption": "x"} for n in (1, 2)]
    path = put(tmp_path / "coco.json", json.dumps({"images": images, "annotations": captions}))
    output = attention(
        image_root=tmp_path / "images", annotations=path, clean_list=tmp_path / "clean.json", status=1
    )
    assert "tiny.png" in output and "under 10 px" in output
    assert json.loads((tmp_path / "clean.json").read_text()) == {
        "images": images[:1],
        "annotations": captions[:1],
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"attention_layers": "-3"}, "cross-attention"),
        ({"attention_layers": "-4,-10"}, "differ in resolution"),
        ({"attention_layers": "40"}, "has 32"),
        ({"attention_layers": "last"}, "integers"),
        ({"time_step": 101}, "not a timestep"),
        ({"image_size": 4096}, "Lower --image-size"),
        ({"image_size": 100}, "multiple of 8"),
    ],
)
@pytest.mark.parametrize("mode", [[], ["--dry-run"]], ids=["run", "dry run"])
def test_impossible_settings_are_refused(attention, mode, flags, message):
    assert message in attention(*mode, status=2, **flags)


def test_a_dry_run_sizes_the_maps_of_the_chosen_layers(attention):
    # 4096 px is too much for the outer layers. The middle block sees 64 x 64 tokens: 32 MiB a map.
    assert "134MB" in attention("--dry-run", image_size=4096, attention_layers="12")


def test_a_map_that_the_device_cannot_hold_is_refused(monkeypatch, attention):
    monkeypatch.setattr("common.devices.Compute.memory", 5 * 4 * 64**2 - 1)
    assert "to compute" in attention(status=2)


def test_the_originals_cache_is_refused_and_never_lost(tmp_path, attention):
    (tmp_path / "cache").mkdir()
    with h5py.File(tmp_path / "cache/rank_3.h5", "w") as file:
        file[PHOTO_NAMES[0]] = np.ones((2, 2))
    assert "no record" in attention(status=2)
    output = attention("--overwrite")
    assert "rank_3.h5" in output and ".stale" in output
    assert read_maps(tmp_path / "cache")[PHOTO_NAMES[0]].shape == (64, 64)
    with h5py.File(tmp_path / "cache/rank_3.h5.stale") as file:
        assert file[PHOTO_NAMES[0]].shape == (2, 2)
