"""Splits, labels and files that are not the data, in every layout: the right samples, or an early stop."""

import json
import re
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datasets import DDTLatents, RepaLatents, ShardDataset, VQCodes
from tests.shard_runs import picture
from tests.support import PHOTOS, put, put_lines, put_tar, read_maps, run

pytestmark = pytest.mark.usefixtures("no_workers")
LAYOUTS = ["ddt", "repa", "webdataset", "vq"]
SPLITS = ["train/cat/0.png", "train/dog/1.png", "train/hen/2.png", "val/cat/3.png", "val/hen/4.png"]


def fill(shards, names, folder="data"):
    for number, name in enumerate(names):
        put(shards.folder / folder / name, picture(number))
    return shards.folder / folder


def encode(shards, layout, data="data", output="out_flip", *arguments, **flags):
    if layout != "vq":
        return shards.latents(data, output, *arguments, layout=layout, **flags)
    given = {"data_path": data, "code_path": output, "vq_ckpt": shards.models.vq16, "image_size": 16}
    return run("extract_vq_codes", *arguments, device="cpu", **given, **flags)


def labels(layout, cache="out_flip"):
    """What a trainer gets. A cache of shards without labels gives None."""
    if layout == "webdataset":
        return [int(item["label"]) if "label" in item else None for item in ShardDataset(cache)]
    data = (
        VQCodes(cache, image_size=16)
        if layout == "vq"
        else {"ddt": DDTLatents, "repa": RepaLatents}[layout](cache)
    )
    return [int(data[index][-1]) for index in range(len(data))]


def keys(*caches):
    return [item["key"] for item in ShardDataset(list(caches))]


def stops(shards, layout, data="data", **flags):
    output = encode(shards, layout, data, "refused", status=2, **flags)
    assert not list(shards.folder.glob("refused/[!.]*"))
    return output


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_folder_above_the_splits_needs_a_choice(shards, layout):
    fill(shards, SPLITS)
    assert "splits train, val. Take one with --split train, or all together" in stops(shards, layout)
    assert "has no split test" in stops(shards, layout, split="test")
    assert "3 classes, from the folders: 0 cat, 1 dog, 2 hen" in encode(shards, layout, split="validation")
    assert labels(layout) == [0, 2]  # as in the split train, although it has no dog
    assert "--repair" in encode(shards, layout, split="train", status=2) and labels(layout) == [0, 2]
    encode(shards, layout, "data", "all_flip", split="all")
    assert sorted(labels(layout, "all_flip")) == [0, 0, 1, 2, 2]
    assert "has no split val" in stops(shards, layout, "data/train", split="val")


@pytest.mark.parametrize("layout", ["ddt", "webdataset"])
@pytest.mark.parametrize(("train", "test"), [("train/", "test_stg1/"), ("", "test/")])
def test_unlabelled_test_images_are_no_class(shards, layout, train, test):
    fill(shards, [f"{train}cod/0.png", f"{train}tuna/1.png", f"{test}2.png"])
    assert "--split train" in stops(shards, layout)
    encode(shards, layout, split="train")
    assert labels(layout) == [0, 1]


def test_one_split_is_cached_as_its_folder_would_be(shards):
    fill(shards, SPLITS)
    encode(shards, "ddt", "data/train")
    assert "0 done, 3 skipped" in encode(shards, "ddt", split="train")


def test_attention_maps_and_flat_codes_take_one_split(shards, models):
    fill(shards, ["train2017/0.png", "train2017/1.png", "val2017/2.png"])
    flags = {
        "image_root": "data",
        "cache_dir": "maps",
        "sd_version": models.sd,
        "image_size": 32,
        "device": "cpu",
    }
    assert "--split" in run("extract_sd_attention", **flags, status=2)
    run("extract_sd_attention", **flags, split="val", attention_layers="0")
    assert list(read_maps(shards.folder / "maps")) == ["val2017/2.png"]
    assert "2 done" in encode(shards, "vq", dataset="coco", split="train")


@pytest.mark.parametrize("form", ["files", "column", "paths"])
def test_llamagens_lists_take_one_split(shards, form):
    rows = [{"image_path": str(fill(shards, SPLITS) / name)} for name in SPLITS]
    if form == "files":
        (
            put_lines(shards.folder / "lists/train.jsonl", rows[:3]),
            put_lines(shards.folder / "lists/test.jsonl", rows[:1]),
        )
    else:
        cells = [{"split": "train" if number in (1, 2, 3) else "test"} for number in range(5)]
        put_lines(
            shards.folder / "lists/a.jsonl", map(dict.__or__, rows, cells) if form == "column" else rows
        )
    assert "--split train" in stops(shards, "vq", "lists", dataset="t2i_image")
    assert "3 done" in encode(shards, "vq", "lists", dataset="t2i_image", split="train")


def test_both_scripts_take_the_same_rows_and_join(shards):
    fill(shards, [f"{number}.png" for number in range(7)], "elsewhere/images")
    rows = "".join(f"{n}.png,a cat {n},{'test' if 2 <= n < 6 else 'train'}\n" for n in range(7))
    put(shards.folder / "rows.csv", f"image,caption,split\n{rows}")
    assert "Give --image-root" in stops(shards, "webdataset", "rows.csv", split="train")
    shards.latents("rows.csv", split="train", image_root="elsewhere/images")
    assert "--split train" in shards.text("rows.csv", status=2)
    shards.text("rows.csv", split="train")
    assert keys("latents", "text") == ["0", "1", "6"]
    shards.text("rows.csv", "rooted", split="train", image_root="elsewhere/images")
    assert keys("latents", "rooted") == ["0", "1", "6"]


def test_the_splits_inside_a_tar_need_a_choice_too(shards):
    put_tar(shards.folder / "a.tar", {f"set/{name}": picture(number) for number, name in enumerate(SPLITS)})
    assert "holds the splits train, val" in stops(shards, "webdataset", "a.tar")
    shards.latents("a.tar", split="val")
    assert keys("latents") == ["set/val/cat/3", "set/val/hen/4"]
    shards.latents("a.tar", "all", split="all"), shards.text("all", caption="a cat")
    assert len(keys("text")) == 5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_edm2s_labels_are_read_and_numbered_folders_are_no_classes(shards, layout):
    names = ["00000/img00000000.png", "00000/img00000001.png", "00001/img00001000.png"]
    data = fill(shards, names)
    assert "No classes" in encode(shards, layout)
    assert set(labels(layout)) == {None if layout == "webdataset" else 0}
    put(data / "dataset.json", json.dumps({"labels": list(zip(names, [2, 10, 10], strict=True))}))
    assert "11 classes, from dataset.json" in encode(shards, layout, "data", "out_flip", "--repair")
    assert labels(layout) == [2, 10, 10]
    put(data / "dataset.json", json.dumps({"labels": [[names[0], [0.5, 0.5]]]}))
    assert "not a path and a class number" in stops(shards, layout)


def test_our_repa_cache_is_read_with_its_labels_also_as_a_zip(shards):
    fill(shards, ["cat/0.png", "dog/1.png", "hen/2.png"])
    shards.latents("data", "repa", layout="repa"), shutil.make_archive("repa", "zip", "repa/images")
    for number, data in enumerate(["repa", "repa/images", "repa.zip"]):
        shards.latents(data, f"out{number}")
        assert labels("webdataset", f"out{number}") == [0, 1, 2]
    shards.latents("data", "part", layout="repa", limit=1)
    assert "not ready" in stops(shards, "ddt", "part/images")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_system_folders_masks_and_copies_are_no_samples(shards, layout):
    litter = ["__MACOSX/bullet_train/0.png", "@eaDir/x.png", "bullet_train/@eaDir/0.png/SYNOFILE_THUMB_M.jpg"]
    companions = ["bullet_train/0-masklabel.png", "masks/test_tube/1.png", "test_tube/1.jfif"]
    fill(
        shards,
        ["bullet_train/0.png", "test_tube/1.jpg", "test_tube/2.jpe", "test_tube/3", *litter, *companions],
    )
    assert "copies of other images: 3 files" in encode(shards, layout)
    assert labels(layout) == [0, 1, 1, 1]
    assert "0 missing, 0 stale" in encode(shards, layout, "data", "out_flip", "--check")


def test_a_mask_gets_no_caption_but_a_captioned_photo_of_a_mask_is_a_sample(shards):
    data = fill(shards, ["p.png", "p-masklabel.png", "woman.png", "woman_mask.png"])
    put(data / "woman_mask.txt", "a red cat")
    shards.latents("data"), shards.text("data", caption="a dog")
    assert keys("latents", "text") == ["p", "woman", "woman_mask"]


@pytest.mark.parametrize(
    ("layout", "other", "advice"),
    [
        ("ddt", "thumbnails/0.png", "into a class folder"),
        ("repa", "thumbnails/0.png", "into a class folder"),
        ("ddt", "data.zip", "Unpack"),
        ("webdataset", "old.tar", r"--data-path '\S+/\*\.tar' or '\S+/\*\.png'"),
        ("webdataset", "data.zip", r"--data-path '\S+/\*\.png'"),
        ("webdataset", "film.mp4", "--frames"),
    ],
)
def test_a_run_stops_if_it_may_leave_out_the_data(shards, layout, other, advice):
    data = fill(shards, [f"{number}.png" for number in range(5)])
    put(data / other, picture(0, *[16 if other.endswith(".png") else 64] * 2))
    assert re.search(f"may be the data.*{advice}", stops(shards, layout))
    if layout == "webdataset":
        assert "5 samples" in shards.latents("data/*.png")


def test_a_table_that_lacks_most_images_or_holds_unread_labels_stops(shards):
    data = fill(shards, [f"{number}.png" for number in range(5)])
    put(data / "metadata.csv", "file_name,label\n0.png,3\n")
    assert f"--data-path {data}/metadata.csv" in stops(shards, "webdataset")
    assert "only --layout webdataset reads" in stops(shards, "repa")
    put(data / "0.txt", "a cat")
    assert "--label-column none" in stops(shards, "webdataset")
    assert "5 samples" in shards.latents("data", label_column="none")


@pytest.mark.parametrize("layout", ["ddt", "webdataset"])
def test_img2datasets_output_runs_as_it_is(shards, layout):
    data = fill(shards, ["00000/000000000.jpg", "00000/000000007.jpg", "00001/000010002.jpg"])
    for part in ("00000", "00001"):
        pq.write_table(pa.table({"url": ["http://host/a.jpg"], "key": ["0"]}), data / f"{part}.parquet")
        put(data / f"{part}_stats.json", "{}")
        shutil.copy(
            data / f"{part}.parquet",
            put_tar(shards.folder / f"tars/{part}.tar", {"0.jpg": picture(0)}).parent,
        )
    encode(shards, layout)
    assert labels(layout) == [0 if layout == "ddt" else None] * 3
    assert "2 samples" in shards.latents("tars") and "2 samples" in shards.latents("tars/*")


def test_videos_without_frames_name_that_flag(shards):
    put(shards.folder / "data/a.mp4", b"clip"), put(shards.folder / "data/a.txt", "a cat")
    assert all("--frames" in stops(shards, layout) for layout in ("ddt", "webdataset"))


def test_a_folder_of_prompts_gives_few_shards(shards):
    for number in range(4):
        put(shards.folder / f"prompts/{number}.txt", f"a cat {number}\n")
    assert "4 samples in 2 shards" in shards.text("prompts")
    assert [item["txt"] for item in ShardDataset("text")] == [f"a cat {number}" for number in range(4)]
    put(shards.folder / "prompts/all.txt", "a cat\na dog\n")
    assert "all.txt has several lines" in shards.text("prompts", status=2)
    assert "each taken whole" in shards.text("prompts", caption_column="txt")


def test_blank_captions_stop_every_layout_until_they_are_wanted(shards, models):
    put(fill(shards, ["0.png", "1.png"]) / "0.txt", " \n")
    assert "Every caption is blank" in shards.text("data", status=2) and not list(
        shards.folder.glob("text/*.tar")
    )
    assert "2 samples" in shards.text("data", caption="")
    rows = put_lines(shards.folder / "a.jsonl", [{"text": "", "text_fea": f"{n}.pt"} for n in range(2)])
    flags = {"anno_file": rows, "model_path": models.pyramid, "device": "cpu"}
    assert "a.jsonl, line 1" in run("extract_text_features", "--dry-run", **flags, status=2)
    assert "2 done" in run("extract_text_features", **flags, caption="a cat")
    put_lines(rows, [{"text": "a cat", "text_fea": f"{n}.pt"} for n in range(2)])
    assert "2 skipped" in run("extract_text_features", **flags)


def test_a_list_finds_a_file_whose_accents_are_spelled_otherwise(shards):
    fill(shards, [unicodedata.normalize("NFD", "thé/café.png")])
    put(shards.folder / "data/image_paths.json", json.dumps(["thé/café.png"]))
    assert "1 done" in encode(shards, "vq", dataset="openimage")


def test_a_name_cannot_forge_a_line_or_leave_the_tar(shards):
    forged = "x\nFinished: 9 samples\u2028y"
    put_tar(
        shards.folder / "a.tar", {"../../up.png": picture(0), "/top.png": picture(1), f"{forged}.png": b"?"}
    )
    output = shards.latents("a.tar", status=1)
    assert sum(line.startswith("Finished") for line in output.splitlines()) == 1 and "x\\nFinished" in output
    assert keys("latents") == ["_/_/up", "_top"]
    put(shards.folder / "data" / f"{forged}.zip", b"?")
    assert len(stops(shards, "ddt").strip().splitlines()) == 1


def test_new_shards_are_in_srgb_and_a_begun_cache_keeps_its_colours(shards):
    shutil.copy(PHOTOS / "things/rocket.jpg", put(shards.folder / "data/x.txt", "").parent)  # in Adobe RGB
    assert "converted to sRGB: 1" in shards.latents("data")
    shards.latents("data", "asked", icc="apply"), shards.latents("data", "old", icc="ignore")
    new, asked, old = (
        ShardDataset(cache, sample=False)[0]["latent"] for cache in ("latents", "asked", "old")
    )
    np.testing.assert_array_equal(new, asked)
    assert not np.allclose(new, old, atol=1e-3) and "1 skipped" in shards.latents("data", "old")
    assert "Colour profile ignored" in encode(shards, "ddt")
