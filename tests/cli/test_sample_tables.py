"""Each shard's sample table, and the features that a shard keeps when it is redone."""

import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import common
from common.items import Item, Sample, Task
from common.loop import batch
from datasets import ShardDataset
from examples import stand_in_pipelines
from tests import clips
from tests.shard_runs import picture
from tests.support import image_bytes, noise, put, put_tar, tar_members

pytestmark = pytest.mark.usefixtures("no_workers")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def encoded(toy):
    return sum(int(line.split()[-1]) for line in toy.traced("encode"))


@pytest.fixture
def photos(toy):
    toy.layout = "shards"
    for number in range(0, 12, 2):
        put(toy.data / f"{number:04d}.png", image_bytes(noise(number)))
        put(toy.data / f"{number:04d}.txt", f"photo {number}")
    toy.run()
    return toy


def assert_as_fresh(toy):
    toy.run("--check")
    toy.run(output=toy.folder / "fresh")
    assert contents(toy.output) == contents(toy.folder / "fresh")


def test_the_table_says_where_each_member_lies(toy):
    names = ["a/0", "é/" + "long" * 40]
    members = {
        f"{name}.{suffix}": data for name in names for suffix, data in (("png", picture(0)), ("txt", b"x"))
    }
    put_tar(toy.data / "a.tar", members)
    toy.run(layout="shards")
    table = np.load(toy.output / "a.table.npy")
    with tarfile.open(toy.output / "a.tar") as tar:
        expected = {member.name: [member.offset_data, member.size] for member in tar}
    found = {
        f"{record['key'].decode()}.{suffix}": place
        for record in table
        for suffix, place in json.loads(record["details"])["members"].items()
    }
    assert found == expected and json.loads(table["shapes"][0]) == {"toy.npy": [24, 8]}
    assert [item["key"] for item in ShardDataset(toy.output)] == names


@pytest.mark.parametrize("flags", [[], ["--flip"], ["--size=16x32"], ["--size=16x32", "--flip"]], ids=str)
def test_sizes_and_corners_are_those_of_sdxls_trainer(shards, flags):
    """It resizes the upright picture, flips it, and crops it at that corner."""
    exif = Image.Exif()
    exif[0x0112] = 6
    put(shards.folder / "photos/turned.png", image_bytes(noise(0, 32, 70), exif=exif))
    put(shards.folder / "photos/wide.png", picture(1, 32, 74))
    shards.latents("photos", "latents", "--no-fast", *flags)
    data, width = ShardDataset("latents", sample=False), 32 if "--size=16x32" in flags else 16
    assert [item["original_size"].tolist() for item in data] == [[70, 32], [32, 74]]
    assert data[0]["crop_top_left"].tolist() == [27 if width == 32 else 9, 0]

    top, left = data[1]["crop_top_left"].tolist()
    resized = Image.open("photos/wide.png").resize((37, 16), Image.BOX if width == 16 else Image.BICUBIC)
    resized = ImageOps.mirror(resized) if "--flip" in flags else resized
    put(shards.folder / "cropped/0.png", image_bytes(resized.crop((left, top, left + width, top + 16))))
    shards.latents("cropped", "expected", size=f"16x{width}")
    torch.testing.assert_close(data[1]["latent"], ShardDataset("expected", sample=False)[0]["latent"])


def test_a_crop_of_ones_own_has_no_corner():
    decoder = common.images.Decoder(common.options.ImageOptions())
    sample = decoder.sample(
        picture(0, 32, 48), lambda image: common.transforms.adm_crop(image, 16).resize((8, 8))
    )
    assert sample.metadata == {"original_size": (32, 48)}


def test_a_clip_has_its_frame_rate_and_joins_with_its_first_frame(shards, tmp_path):
    vae = stand_in_pipelines.pipeline(tmp_path / "wan", "Wan")
    for name, rate in (("a.mp4", 12), ("b.mkv", "30000/1001"), ("c.avi", 25)):
        clips.make(tmp_path / "clips" / name, size="32x32", rate=rate)
    shards.latents("clips", "video", vae=vae, frames=5)
    shards.latents("clips", "first", vae=vae, frames=1, fps=8)
    data = ShardDataset("video", extra={"first": "first"}, sample=False)
    assert [float(item["fps"]) for item in data] == pytest.approx([12, 29.97, 25], abs=1e-3)
    assert float(data[0]["first_fps"]) == 8
    assert (data[0]["latent"].shape[1], data[0]["first_latent"].shape[1]) == (2, 1)


def test_an_edited_caption_costs_one_text_encoding_and_no_latent(shards):
    shards.photos(range(5))
    shards.latents("photos", num_workers=2), shards.captions("photos")
    put(shards.folder / "photos/0001.txt", "a red dog on a car")
    assert "Samples: 0 encoded, 3 reused, 2 in skipped shards." in shards.latents("photos", num_workers=2)
    assert "Samples: 1 encoded, 2 reused, 2 in skipped shards." in shards.captions("photos")
    shards.latents("photos", "fresh_latents"), shards.captions("photos", "fresh_text")
    ours, fresh = (ShardDataset([f"{name}latents", f"{name}text"], sample=False) for name in ("", "fresh_"))
    for item, expected in zip(ours, fresh, strict=True):
        assert item.pop("txt") == expected.pop("txt") and item.pop("key") == expected.pop("key")
        torch.testing.assert_close(item, expected, atol=2e-3, rtol=2e-3)


def test_three_new_photos_among_2100_cost_nine_encodings(toy):
    toy.layout = "shards"
    for number in range(3, 2103):
        put(toy.data / f"{number:04d}.png", image_bytes(noise(number)))
    toy.run()
    for number in range(3):
        put(toy.data / f"{number:04d}.png", image_bytes(noise(number)))
    assert "Samples: 9 encoded, 2,094 reused" in toy.run() and encoded(toy) == 9
    assert_as_fresh(toy)


def test_a_damaged_feature_is_not_reused(photos):
    tar = photos.output / "00000.tar"
    content, feature = tar.read_bytes(), tar_members(tar)["0004.toy.npy"]
    tar.write_bytes(content.replace(feature, feature[:-1] + bytes([feature[-1] ^ 1])))
    assert "1 encoded, 5 reused" in photos.run("--repair")
    assert_as_fresh(photos)


def test_overwrite_reuses_nothing_even_if_it_is_killed(photos):
    assert "6 encoded, 0 reused" in photos.run("--overwrite")
    photos.start_held("--overwrite")
    photos.kill_all()
    assert "6 encoded, 0 reused" in photos.run()


def test_another_models_features_are_not_reused(photos, monkeypatch):
    monkeypatch.setattr("common.layouts.webdataset.TarShards.prevent_reuse", lambda *_: None)
    put(photos.weights, "3")
    assert "6 encoded, 0 reused" in photos.run("--overwrite")


def test_equal_pixels_in_another_shape_are_another_sample(shards):
    put(shards.folder / "photos/0.png", image_bytes(np.zeros((64, 32, 3), np.uint8)))
    shards.latents("photos", "latents", "--multi-scale", image_size=64)
    before = ShardDataset("latents")[0]["latent"].shape
    put(shards.folder / "photos/0.png", image_bytes(np.zeros((32, 64, 3), np.uint8)))
    shards.latents("photos", "latents", "--multi-scale", image_size=64)
    assert ShardDataset("latents")[0]["latent"].mT.shape == before != before[::-1]


def test_reused_samples_do_not_wait_without_bound_for_a_batch_to_fill(monkeypatch):
    def samples():
        yield Task(Item(""), ""), Sample({"pixels": np.zeros(3)})
        for _ in range(10_000):
            seen.append(1)
            yield Task(Item(""), "", held_bytes=4 << 20), Sample({})

    seen = []
    next(batch.batches(samples(), batch.BatchSize(32, 10**6), pin=False))
    assert len(seen) * (4 << 20) <= 1 << 30


@pytest.mark.parametrize("damage", ["missing", "flipped", "cut", "another's"])
def test_a_run_makes_a_lost_table_again_and_loads_no_model(photos, damage):
    table, before = photos.output / "00000.table.npy", contents(photos.output)
    whole = table.read_bytes()
    table.unlink()
    if damage == "another's":
        put(photos.data / "0000.png", image_bytes(noise(99)))
        photos.run(output=photos.folder / "other")
        put(photos.data / "0000.png", image_bytes(noise(0)))
        shutil.copy(photos.folder / "other" / table.name, table)
    elif damage != "missing":
        put(table, whole[:-30] if damage == "cut" else whole.replace(b"0004", b"0005"))
    report = photos.run("--check", status=1)
    assert ("without a sample table" if damage == "missing" else "its sample table is damaged") in report
    output = photos.run(*["--repair"] * (damage == "flipped"))
    assert "got their sample table: 1" in output and not photos.traced("load")
    assert contents(photos.output) == before


def test_a_tar_that_has_rotted_unseen_gets_no_table_that_would_vouch_for_it(photos):
    (photos.output / "00000.table.npy").unlink()
    tar = photos.output / "00000.tar"
    stat, feature = tar.stat(), tar_members(tar)["0004.toy.npy"]
    tar.write_bytes(tar.read_bytes().replace(feature, feature[:-4] + bytes(4)))
    os.utime(tar, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "got their sample table" not in photos.run()
    assert "6 encoded" in photos.run("--repair")
    assert_as_fresh(photos)
