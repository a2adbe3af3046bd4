import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import webdataset
from PIL import Image

import datasets
from tests import reference
from tests.released import caches
from tests.support import (
    PHOTOS,
    image_bytes,
    noise,
    put,
    put_tar,
    run,
    shard_files,
    tar_members,
    visible_files,
)

pytestmark = pytest.mark.usefixtures("no_workers")

CAPTIONS = {"00": "a cat", "01": "a dog on a red car", "10": "a hen"}


def latents(models, *arguments, **flags):
    return run(
        "extract_vae_latents",
        *arguments,
        layout="webdataset",
        vae=models.vae,
        device="cpu",
        **({"image_size": 32} | flags),
    )


def text(model, *arguments, **flags):
    return run(
        "extract_text_features", *arguments, layout="webdataset", model_path=model, device="cpu", **flags
    )


def read(folder):
    tars = sorted(map(str, folder.glob("*.tar")))
    return {sample["__key__"]: sample for sample in webdataset.WebDataset(tars, shardshuffle=False).decode()}


@pytest.fixture
def tars(tmp_path):
    for shard in "01":
        members = {}
        for key in (key for key in CAPTIONS if key[0] == shard):
            image = image_bytes(noise(int(key), 40, 48))
            members |= {
                f"{key}.jpg": image,
                f"{key}.json": b'{"url": "x"}',
                f"{key}.txt": CAPTIONS[key].encode(),
            }
        put_tar(tmp_path / "in" / f"0{shard}.tar", members)
    return tmp_path / "in"


@pytest.mark.parametrize("text_first", [False, True])
def test_one_script_on_the_others_output_gives_training_shards(tmp_path, tars, models, text_first):
    umt5 = models.make("t5", "umt5", "umt5")
    steps = [
        lambda **flags: latents(models, **flags),
        lambda **flags: text(umt5, *["--images"] * text_first, **flags),
    ]
    first, second = steps[::-1] if text_first else steps
    first(data_path=f"{tars}/{{00..01}}.tar", output=tmp_path / "half")
    assert "2 shards of 3 samples" in second(data_path=f"{tmp_path}/half/*.tar", output=tmp_path / "out")
    samples = read(tmp_path / "out")
    assert list(samples) == list(CAPTIONS)
    for (key, sample), (embed, mask) in zip(
        samples.items(), reference.t5_features(umt5, CAPTIONS.values(), 300), strict=True
    ):
        assert {name for name in sample if not name.startswith("__")} == {
            "json",
            "txt",
            "latent.npy",
            "t5.npy",
        }
        assert (sample["txt"], sample["json"]) == (CAPTIONS[key], {"url": "x"})
        assert sample["latent.npy"].dtype == sample["t5.npy"].dtype == np.float16
        latent = reference.mean_and_std(
            models.vae, reference.adm(Image.fromarray(noise(int(key), 40, 48)), 32)
        )
        np.testing.assert_allclose(sample["latent.npy"], latent, atol=reference.RESIZE_ROUNDING)
        np.testing.assert_allclose(sample["t5.npy"], embed[0, : mask.sum()], atol=1e-4, rtol=1e-3)
    index = json.loads((tmp_path / "out/index.json").read_text())
    assert index["shards"] == [{"name": "00.tar", "samples": 2}, {"name": "01.tar", "samples": 1}]
    assert (index["scaling_factor"], index["shift_factor"], index["complete"]) == (0.18215, 0, True)
    (batch,) = datasets.ShardReader(tmp_path / "out", 3, max_length=16, shuffle=False)
    assert batch["latent"].shape == (3, 4, 4, 4) and batch["mask"].sum(1).tolist() == [
        len(s["t5.npy"]) for s in samples.values()
    ]


def test_a_pipeline_with_clip_adds_the_pooled_vector(tmp_path, tars, models):
    text(models.pyramid, data_path=tars, output=tmp_path / "out", null_prompt=tmp_path / "null.pt")
    expected = reference.clip_output(models.pyramid, "", "a hen", False).pooler_output[0]
    np.testing.assert_allclose(read(tmp_path / "out")["10"]["pooled.npy"], expected, atol=1e-4, rtol=1e-3)
    assert (tmp_path / "null.pt").exists() and json.loads((tmp_path / "out/index.json").read_text())[
        "complete"
    ]


def test_a_captioned_folder_in_buckets(tmp_path, models, monkeypatch):
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 3)
    data = shutil.copytree(PHOTOS, tmp_path / "data")
    (data / "things/coffee.png").rename(data / "things/coffee.v2.png")
    put(data / "things/coffee.v2.txt", "\ufeffa cup\r\n".encode("utf-16"))
    flags = {"data_path": data, "output": tmp_path / "out", "image_size": 256}
    latents(models, "--multi-scale", "--full-jpegs", "--icc=ignore", **flags)
    assert visible_files(tmp_path / "out") == shard_files("00000", "00001")[1:]
    names = [
        "animals/chelsea.cls",
        "animals/chelsea.latent.npy",
        "people/astronaut.cls",
        "people/astronaut.latent.npy",
        "things/coffee_v2.txt",
        "things/coffee_v2.cls",
        "things/coffee_v2.latent.npy",
    ]
    assert list(tar_members(tmp_path / "out/00000.tar")) == names
    expected = reference.mean_and_std(
        models.vae, reference.bucket(Image.open(data / "things/rocket.jpg"), 208, 304)
    )
    stored = next(iter(webdataset.WebDataset(str(tmp_path / "out/00001.tar"), shardshuffle=False).decode()))
    np.testing.assert_allclose(stored["latent.npy"], expected, atol=reference.RESIZE_ROUNDING)
    put(data / "things/coffee.v2.txt", "another cup")
    assert "1 done, 1 skipped" in latents(models, "--multi-scale", **flags)
    assert "0 missing, 0 stale, 0 damaged" in latents(models, "--multi-scale", "--check", **flags)
    output = text(models.t5, data_path=tmp_path / "out", output=tmp_path / "text", status=1)
    assert "animals/chelsea: the sample lacks a .txt caption" in output
    shutil.copy(data / "things/rocket.jpg", data / "things/rocket.png")
    assert "would both get the key things/rocket" in latents(models, "--multi-scale", status=2, **flags)


DAMAGE = {
    "cut in a member": lambda tar: tar[:1700],
    "cut at a header": lambda tar: tar[:1024],
    "garbled header": lambda tar: tar[:1024] + b"x" * 512 + tar[1536:],
    "zeroed header": lambda tar: tar[:1024] + bytes(512) + tar[1536:],
    "empty": lambda tar: b"",
    "no samples": lambda tar: bytes(10240),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tar_fails_by_name_and_the_others_finish(toy, damage):
    toy.fill(9, "shards")
    whole = (toy.data / "003.tar").read_bytes()
    put(toy.data / "003.tar", DAMAGE[damage](whole))
    output = toy.run(status=1)
    assert "003.tar: " in output and "2 done" in output
    assert sorted(path.name for path in toy.output.iterdir()) == shard_files("000", "006")
    assert not json.loads((toy.output / "index.json").read_text())["complete"]
    put(toy.data / "003.tar", whole)
    assert "1 done, 2 skipped" in toy.run()
    toy.assert_right()


def test_a_bad_sample_is_left_out_and_stays_a_failure_without_redoing_its_shard(toy):
    toy.layout = "shards"
    put_tar(
        toy.data / "a.tar", {"0.png": image_bytes(noise(0)), "1.png": b"junk", "2.png": image_bytes(noise(2))}
    )
    assert "a.tar: 1: not an image" in toy.run(status=1)
    assert list(tar_members(toy.output / "a.tar")) == ["0.toy.npy", "2.toy.npy"]
    assert "0 done, 1 skipped, 1 failed" in toy.run(allow_failures=1)
    assert not toy.decoded() and not toy.traced("load")
    assert "a.tar: 1" in toy.run("--check", status=1) and toy.decoded() == ["a.tar: 1"]


def test_the_input_tars_are_never_the_output(toy):
    toy.fill(3, "shards")
    assert "which is an input" in toy.run("--overwrite", output=toy.data, status=2)


def index_of(folder):
    index = json.loads((folder / "index.json").read_text())
    return [shard["name"] for shard in index["shards"]], index["complete"]


def test_the_index_follows_a_wider_pattern_and_is_audited(toy):
    toy.fill(9, "shards").run(data_path=toy.data / "000.tar")
    toy.run(data_path=f"{toy.data}/{{000,003,006}}.tar")
    assert index_of(toy.output) == (["000.tar", "003.tar", "006.tar"], True)
    (toy.output / "index.json").unlink()
    assert "stale: index.json" in toy.run("--check", status=1)
    toy.run()
    toy.run("--check")


def test_shards_made_from_an_incomplete_set_are_incomplete(tmp_path, tars, models):
    latents(models, data_path=tars, output=tmp_path / "half", limit=1)
    assert "not complete" in text(models.t5, data_path=tmp_path / "half", output=tmp_path / "out")
    assert index_of(tmp_path / "out") == (["00.tar"], False)


def test_a_second_image_in_a_sample_is_kept(toy):
    toy.layout = "shards"
    put_tar(toy.data / "a.tar", {"0.png": b"a mask", "0.JPG": image_bytes(noise(0))})
    toy.run()
    assert list(tar_members(toy.output / "a.tar")) == ["0.png", "0.toy.npy"]


def test_parquet_goes_through_both_scripts_to_the_reader(tmp_path, models, monkeypatch):
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 2)
    pixels = [noise(n, 40, 48) for n in range(3)]
    frame = pd.DataFrame({"photo": map(image_bytes, pixels), "mask": b"x", "Alt": CAPTIONS.values()})
    table = put(tmp_path / "set/data/train.parquet", b"")
    frame.assign(label=[5, 0, 2]).to_parquet(table, row_group_size=2)
    flags = {"data_path": tmp_path / "set", "output": tmp_path / "latents"}
    assert "Its columns: photo, mask, Alt, label" in latents(models, status=2, **flags)
    flags |= {"image_column": "photo", "caption_column": "alt"}
    assert "2 shards of 3 samples" in latents(models, **flags)
    text(models.t5, data_path=tmp_path / "latents", output=tmp_path / "out")
    for sample, image in zip(read(tmp_path / "out").values(), pixels, strict=True):
        expected = reference.mean_and_std(models.vae, reference.adm(Image.fromarray(image), 32))
        np.testing.assert_allclose(sample["latent.npy"], expected, atol=reference.RESIZE_ROUNDING)
    (batch,) = datasets.ShardReader(tmp_path / "out", 3, shuffle=False)
    assert (batch["txt"], batch["label"].tolist()) == (list(CAPTIONS.values()), [5, 0, 2])
    frame.assign(label=[5, 0, 7]).to_parquet(table, row_group_size=2)
    assert "1 done, 1 skipped" in latents(models, **flags)
    latents(models, "--check", **flags)


def test_a_list_of_prompts_gives_text_shards(tmp_path, models):
    prompts = put(tmp_path / "prompts.txt", "\r\n\r\n".join(CAPTIONS.values()))
    text(models.t5, data_path=prompts, output=tmp_path / "out")
    samples = read(tmp_path / "out")
    assert list(samples) == [f"prompts_00000000{n}" for n in range(3)]
    expected = reference.t5_features(models.t5, CAPTIONS.values(), 300)
    for sample, (embed, mask) in zip(samples.values(), expected, strict=True):
        np.testing.assert_allclose(sample["t5.npy"], embed[0, : mask.sum()], atol=1e-4, rtol=1e-3)


def test_a_metadata_row_fails_until_its_image_is_there(toy):
    toy.layout = "shards"
    put(toy.data / "metadata.csv", "file_name;text\n0.png;a cat\n1.png;a dog\n")
    for name in ("0.png", "rowless.png"):
        put(toy.data / name, image_bytes(noise(0)))
    output = toy.run(status=1)
    assert "1.png: No such file" in output and "Left out: 1 file (rowless.png)" in output
    assert "1.png: No such file" in toy.run(status=1)
    put(toy.data / "1.png", image_bytes(noise(1)))
    toy.run()
    assert [sample["txt"] for sample in read(toy.output).values()] == ["a cat", "a dog"]


@pytest.mark.parametrize("kind", ["zip", "parquet"])
def test_a_cut_zip_or_parquet_fails_by_name_and_the_others_finish(toy, kind):
    toy.layout = "shards"
    good, image = put(toy.data / f"good.{kind}", b""), image_bytes(noise(0))
    if kind == "zip":
        with zipfile.ZipFile(good, "w") as archive:
            archive.writestr("0.png", image)
    else:
        pd.DataFrame({"image": [image]}).to_parquet(good)
    put(toy.data / f"cut.{kind}", good.read_bytes()[:-20])
    output = toy.run(status=1)
    assert f"cut.{kind}: the {kind}" in output and "damaged or cut short" in output
    assert index_of(toy.output) == (["good-00000.tar"], False)
    shutil.copy(good, toy.data / f"cut.{kind}")
    assert "1 done, 1 skipped" in toy.run()


def test_an_unsorted_tar_keeps_each_caption_with_its_image(toy):
    toy.layout = "shards"
    images = {f"{n}.png": image_bytes(noise(n)) for n in range(2)}
    put_tar(toy.data / "a.tar", images | {"1.TXT": b"one", "0.txt": b"zero"})
    toy.run()
    assert {key: sample["txt"] for key, sample in read(toy.output).items()} == {"0": "zero", "1": "one"}


def test_a_released_cache_of_class_folders_is_extended_without_labels(tmp_path, monkeypatch):
    caches.unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "data/InternImgs/zebra/0.png", image_bytes(noise(0, 40, 48)))
    output = run(*caches.JOBS["from-folder"][1].split(), "--repair", device="cpu")
    samples = read(tmp_path / "caches/from-folder")
    assert "zebra/0" in samples and not any("cls" in sample for sample in samples.values())
    assert "No labels are stored" in output


def test_text_over_the_latents_of_two_autoencoders_is_refused(tmp_path, tars, models):
    for shard, gain in (("00", "2"), ("01", "3")):
        weights = put(tmp_path / shard / "gain.txt", gain)
        flags = {
            "data_path": tars / f"{shard}.tar",
            "output": tmp_path / "latents" / shard,
            "weights": weights,
        }
        run("tests.toy_extractor", layout="shards", device="cpu", **flags)
    output = text(models.t5, data_path=f"{tmp_path}/latents/*/*.tar", output=tmp_path / "out", status=2)
    assert "latents/00 and in" in output and "latents/01 differ in their model" in output


def test_text_shards_hold_no_photos_by_default_and_keep_their_choice_of_a_pipeline(tmp_path, stand_in):
    put(tmp_path / "data/0.png", image_bytes(noise(0))), put(tmp_path / "data/0.txt", "a cat")
    flags = {"data_path": tmp_path / "data", "output": tmp_path / "out", "max_length": 16, "num_workers": 0}
    text(stand_in("Wan"), "--pipeline", **flags)
    assert tar_members(tmp_path / "out/00000.tar").keys() == {"0.txt", "0.prompt.safetensors"}
    assert "0 done, 1 skipped" in text(stand_in("Wan"), **flags)
    assert "other settings" in text(stand_in("Wan"), "--no-pipeline", status=2, **flags)
