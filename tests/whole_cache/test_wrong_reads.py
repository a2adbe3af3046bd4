"""Histories after which a trainer could read something else than a fresh cache gives."""

import json
import shutil
import sys

import numpy as np
import pytest

import common
from datasets import ShardDataset, ShardReader
from tests.released import caches
from tests.shard_runs import caption, picture
from tests.support import ROOT, put, put_lines, put_tar, run, tar_members, wait_until
from tests.whole_cache.worlds import World

pytestmark = pytest.mark.usefixtures("no_workers")

WITH_SMALL_SHARDS = """
import runpy, sys, common
common.sources.SAMPLES_PER_SHARD = 3
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def keys(cache):
    return [key for batch in ShardReader(cache, 1, shuffle=False) for key in batch["key"]]


def index_of(cache):
    return json.loads((cache / "index.json").read_text())


def test_no_index_lists_a_stray(shards):
    rows = [{"image": picture(n), "text": caption(n)} for n in range(4)]
    shards.parquet("data/train-0-of-1.parquet", rows)
    shards.latents("data/*.parquet"), shards.text("latents")
    (shards.folder / "data/train-0-of-1.parquet").unlink()
    rows[0]["text"] = "a hen"
    (
        shards.parquet("data/train-0-of-2.parquet", rows[:2]),
        shards.parquet("data/train-1-of-2.parquet", rows[2:]),
    )
    shards.latents("data/*.parquet", status=2), shards.latents("data/*.parquet", "latents", "--repair")
    assert "train-0-of-1-00000.tar" in shards.text("latents", "text", "--check", status=1)
    shards.text("latents", status=2), shards.text("latents", "text", "--repair")
    assert len(keys("latents")) == len(keys("text")) == 4


def test_the_index_is_incomplete_from_before_the_first_write(toy, shards):
    toy.layout = "shards"
    shards.photos(range(1, 7), "data")
    toy.run()
    shards.photos([0], "data")
    toy.start_held(
        after=1,
        num_workers=1,
        launcher=(sys.executable, "-c", WITH_SMALL_SHARDS),
        env={"PYTHONPATH": str(ROOT)},
    )
    wait_until(lambda: toy.traced("held"))
    toy.kill_all()
    assert (index_of(toy.output)["complete"], index_of(toy.output)["shards"]) == (False, [])
    with pytest.raises(ValueError, match="is not ready"):
        ShardDataset(toy.output)
    assert "Finish the job" in shards.text("cache", status=2)

    toy.run(limit=1)
    shards.text("cache")
    assert "it is a cache that is not complete" in shards.text("cache", "text", "--check", status=1)
    toy.run(), shards.text("cache"), shards.text("cache", "text", "--check")
    assert keys("text") == [f"{n:04d}" for n in range(7)]


def test_a_shard_of_the_same_size_that_is_replaced_under_a_reader_is_an_error(shards):
    shards.photos(range(1, 4))
    shards.latents("photos")
    data, batches = ShardDataset("latents"), iter(ShardReader("latents", 1))
    size, _ = (tar := shards.folder / "latents/00000.tar").stat().st_size, next(batches)
    (shards.folder / "photos/0003.png").rename("photos/0000.png")
    (shards.folder / "photos/0003.txt").rename("photos/0000.txt")
    shards.latents("photos")
    assert tar.stat().st_size == size
    for read in (lambda: data[0], lambda: next(batches)):
        with pytest.raises(OSError, match="00000.* has changed"):
            read()


def test_a_tar_of_another_cache_does_not_pass_for_its_table(shards):
    shards.photos([1]), shards.photos([2], "others")
    shards.latents("photos"), shards.latents("others", "other")
    shutil.copy("other/00000.tar", "latents/00000.tar")
    with pytest.raises(OSError, match="00000.tar.*does not match its checksum"):
        ShardDataset("latents")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_second_latent_does_not_replace_the_first(shards, workers):
    put_tar(shards.folder / "0.tar", {"0.target.png": picture(0), "0.source.png": picture(1)})
    shards.latents("0.tar", image_column="target")
    output = shards.latents("latents", "both", image_column="source", num_workers=workers, status=2)
    assert "already has a .latent.npy" in output and "extra=" in output
    assert not list(shards.folder.glob("both/*.tar"))


def own_text_feature(data, output):
    recipe = common.recipe.Recipe(
        source=common.sources.shards(data, prompts=True),
        prepare=lambda item, _: common.items.Sample({"letters": np.array([len(item.text), 1.0])}),
        load=lambda _: lambda batch: {"clip": batch["letters"]},
        layout=common.layouts.webdataset.TarShards(
            output,
            members=lambda feature: {"clip.npy": common.formats.npy(feature["clip"])},
            facts=common.sources.shards(data).facts,
        ),
        settings={},
        models={},
    )
    common.loop.run(recipe, common.options.Options(device="cpu", num_workers=0))


def test_a_feature_of_ones_own_is_kept_beside_the_text_and_read(shards):
    shards.photos([1, 12])
    shards.captions("photos")
    own_text_feature("text", "both"), own_text_feature("photos", "alone")
    expected = [[len(caption(n)), 1] for n in (1, 12)]
    [both], [alone], [text] = (ShardReader(name, 2, shuffle=False) for name in ("both", "alone", "text"))
    assert both["clip"].tolist() == alone["clip"].tolist() == expected and both["t5"].equal(text["t5"])
    assert [item["clip"].tolist() for item in ShardDataset(["text", "alone"])] == expected


def test_new_text_features_take_the_place_of_all_of_another_models(shards, models):
    shards.photos([1])
    (
        shards.captions("photos", model_path=models.pyramid),
        shards.text("text", "again"),
        shards.captions("photos", "t5"),
    )
    assert tar_members(shards.folder / "again/00000.tar") == tar_members(shards.folder / "t5/00000.tar")


@pytest.mark.parametrize(
    "names", [["a.png", "b.png", "gone.png"], ["a/0.png", "b/0.png", "gone/0.png"]], ids=str
)
def test_codes_of_another_row_are_set_aside_when_a_row_without_its_image_takes_their_number(
    tmp_path, models, names
):
    class Listed:
        def commands(world, cache):
            flags = {
                "dataset": "t2i_image",
                "data_path": tmp_path / "list",
                "code_path": cache,
                "image_size": 16,
            }
            flags["vq_ckpt"] = put(tmp_path / "vq.pt", "never loaded")
            return [("extract_vq_codes", lambda digits, _: {"codes": digits[:, None]}, flags)]

    def write_list(names):
        put_lines(
            tmp_path / "list/0.jsonl", [{"image_path": str(tmp_path / "pictures" / name)} for name in names]
        )

    world = World(tmp_path, models, Listed)
    for seed, name in enumerate(names[:2]):
        put(tmp_path / "pictures" / name, picture(seed))
    write_list(names[:2])
    assert world.run()[0] == 0
    codes = world.cache / "t2i_image16_codes"
    first = (codes / "0.npy").read_bytes()

    (tmp_path / "pictures").rename(tmp_path / "away")  # the same inputs, which cannot be read, keep theirs
    assert world.run()[0] == 1 and (codes / "0.npy").read_bytes() == first
    (tmp_path / "away").rename(tmp_path / "pictures")
    write_list([names[2], *names[:2]])
    assert world.run()[0] == 1
    assert not (codes / "0.npy").exists() and (codes / "0.npy.old.stale").read_bytes() == first
    assert (codes / "1.npy").read_bytes() == first


@pytest.mark.parametrize("mount_point_stays", [True, False])
def test_a_tables_shard_is_kept_while_its_images_are_not_mounted(shards, mount_point_stays):
    shards.photos(range(4), "disk")
    put_lines(shards.folder / "rows.jsonl", [{"file_name": f"disk/{n:04d}.png"} for n in range(4)])
    shards.latents("rows.jsonl")
    (shards.folder / "disk").rename("away")
    if mount_point_stays:
        (shards.folder / "disk").mkdir()
    assert "can be read" in shards.latents("rows.jsonl", status=1) and len(keys("latents")) == 4
    shards.latents("rows.jsonl", "latents", "--check", status=1)
    (shards.folder / "away").rename("disk")
    assert "0 done, 2 skipped" in shards.latents("rows.jsonl")


@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=str)
def test_labels_come_once_the_splits_are_gone(shards, flags):
    for number, name in enumerate(("train/cat", "train/dog", "val/cat")):
        shards.photos([number], f"photos/{name}")
    shards.latents("photos", split="all", label_column="none")
    shutil.rmtree("photos/val")
    shards.latents("photos", "latents", *flags)
    assert [int(item["label"]) for item in ShardDataset("latents")] == [0, 1]


def test_overwrite_gives_an_older_cache_its_labels_for_good(tmp_path, monkeypatch):
    monkeypatch.chdir(caches.unpack(tmp_path))
    command = caches.JOBS["from-folder"][1].split()
    run(*command, "--overwrite", device="cpu")
    assert "0 done, 1 skipped" in run(*command, device="cpu")
    assert [int(item["label"]) for item in ShardDataset("caches/from-folder")] == [0, 0, 1]


def test_a_file_that_a_row_with_empty_bytes_names_is_watched(shards):
    image = put(shards.folder / "images/0.png", picture(0))
    shards.parquet("rows.parquet", [{"image": {"bytes": b"", "path": "images/0.png"}, "text": "a cat"}])
    shards.latents("rows.parquet"), shards.captions("rows.parquet")
    assert ShardDataset("text")[0]["key"] == ShardDataset("latents")[0]["key"] == "images/0"
    put(image, picture(1))
    assert "1 stale" in shards.latents("rows.parquet", "latents", "--check", status=1)
    image.unlink()
    shards.latents("rows.parquet", "latents", "--check", status=1)
    assert "can be read" in shards.latents("rows.parquet", status=1) and len(keys("latents")) == 1
