"""Two data sets, or two models, that meet in one cache."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.support import ROOT, image_bytes, noise, put, put_lines, put_tar, run, snapshot, visible_files
from tests.whole_cache.worlds import World


def tar(path, *seeds):
    return put_tar(path, {f"{seed}.png": image_bytes(noise(seed)) for seed in seeds})


def indexed(toy):
    return [shard["name"] for shard in json.loads((toy.output / "index.json").read_text())["shards"]]


def outputs(root):
    return {path: state for path, state in snapshot(root).items() if ".featcache" not in path.parts}


@pytest.fixture
def shards(toy):
    toy.layout = "shards"
    return toy


@pytest.mark.parametrize("first_is_still_there", [True, False])
def test_another_data_sets_shard_does_not_replace_the_firsts(shards, first_is_still_there):
    first, second = tar(shards.folder / "cc3m/0.tar", 1), tar(shards.folder / "cc12m/0.tar", 2)
    tar(shards.folder / "cc12m/1.tar", 3)
    shards.run(data_path=first.parent)
    if not first_is_still_there:
        shutil.rmtree(first.parent)
    before = outputs(shards.output)
    for flags in ([], ["--repair"], ["--check"]):
        output = shards.run(*flags, data_path=second.parent, status=2)
        assert str(first) in output and str(second) in output
    assert outputs(shards.output) == before
    assert "2 done" in shards.run("--overwrite", data_path=second.parent)


def test_a_second_pattern_joins_the_first_until_an_input_is_gone(shards):
    for number in range(3):
        tar(shards.data / f"{number}.tar", number)
    shards.run(data_path=shards.data / "{0..1}.tar")
    second = {"data_path": shards.data / "2.tar"}
    assert "Warning" not in shards.run(**second) + shards.run("--check", **second)
    assert indexed(shards) == ["0.tar", "1.tar", "2.tar"]
    (shards.data / "0.tar").unlink()
    assert "with --repair" in shards.run(**second).splitlines()[-1]
    assert "stale: 0.tar" in shards.run("--check", status=1, **second)
    shards.run("--repair", **second)
    assert indexed(shards) == ["1.tar", "2.tar"] and (shards.output / "0.tar.stale").exists()
    shards.run("--check", **second)


def test_an_input_on_a_disk_that_is_not_mounted_is_not_gone(shards):
    for disk in "ab":
        tar(shards.folder / "mnt" / disk / "data" / f"{disk}.tar", ord(disk))
    pattern = {"data_path": shards.folder / "mnt/*/data/*.tar"}
    shards.run(**pattern)
    away = shutil.move(shards.folder / "mnt/b/data", shards.folder / "away")
    assert "is not mounted" in shards.run("--repair", **pattern) and indexed(shards) == ["a.tar", "b.tar"]
    assert "b.tar: its input is on a disk that is not mounted" in shards.run("--check", status=1, **pattern)
    shutil.move(away, shards.folder / "mnt/b/data")
    shards.run("--check", **pattern)


def test_a_class_on_a_disk_that_is_not_mounted_stops_the_run(toy):
    (toy.fill(2).data / "c2").symlink_to(toy.folder / "nowhere")
    assert "c2: No such file" in toy.run("--repair", status=2)


def test_a_renamed_tar_comes_once(shards):
    shards.fill(6, "shards").run()
    (shards.data / "000.tar").rename(shards.data / "x.tar")
    assert "with --repair" in shards.run() and indexed(shards) == ["003.tar", "x.tar"]


def test_data_that_has_moved_may_also_have_changed(toy):
    toy.fill(4).run()
    toy.data = shutil.move(toy.data, toy.folder / "moved")
    put(toy.data / "c1/003.png", image_bytes(noise(99)))
    assert "0 done, 3 skipped" in toy.run(limit=3)
    assert "1 done, 3 skipped" in toy.run()
    toy.assert_right()


def test_a_limited_run_does_not_index_the_shards_that_it_leaves_out_of_date(shards):
    shards.fill(9, "shards").run()
    tar(shards.data / "006.tar", 50)
    assert "1 output left from before an --overwrite or a change of input: 006.tar" in shards.run(limit=1)
    assert indexed(shards) == ["000.tar", "003.tar"]
    assert not json.loads((shards.output / "index.json").read_text())["complete"]


def test_failed_samples_stay_failures_and_a_rerun_does_not_read_for_them(shards):
    put_tar(shards.data / "0.tar", {"a.png": image_bytes(noise(0)), "b.png": b"junk"})
    put_tar(shards.data / "1.tar", {"c.png": b"junk"})
    assert "1 done, 0 skipped, 2 failed" in shards.run(status=1)
    assert visible_files(shards.output) == ["0.table.npy", "0.tar", "index.json"]
    (shards.data / "1.tar").unlink()
    assert "0.tar: b: not an image" in shards.run(status=1) and not shards.traced("decode")
    assert "missing: " in shards.run("--check", status=1) and len(shards.traced("decode")) == 1


def test_sigma_lists_whose_images_share_a_name_are_refused_by_both_scripts(tmp_path, models):
    world = World(tmp_path, models, "Sigma")
    assert world.run()[0] == 0
    before = outputs(world.cache)
    put(world.data / "images/val/b0.png", image_bytes(noise(77, 16, 16)))
    put_lines(world.data / "lists/val.json", [{"path": "val/b0.png", "prompt": "another", "ratio": 1}])
    status, output = world.run("--image-list-json=val.json")
    assert status == 2 and output.count("made from b/b0.png, and val/b0.png would replace it") == 2
    assert outputs(world.cache) == before


def test_text_over_the_latents_of_two_autoencoders_is_refused(tmp_path, models):
    world = World(tmp_path, models, "TarShards")
    for world.model, name in enumerate("bd"):
        world.run(cache=tmp_path / "latents" / name)
    text = {"layout": "webdataset", "model_path": models.t5, "output": tmp_path / "text", "device": "cpu"}
    assert "latents/d" in run(
        "extract_text_features", data_path=tmp_path / "latents/*/b.tar", status=2, **text
    )
    run("extract_text_features", data_path=tmp_path / "latents/b/b.tar", **text)
    assert "made_from" in run(
        "extract_text_features", data_path=tmp_path / "latents/d/d.tar", status=2, **text
    )
    run("extract_text_features", "--overwrite", data_path=tmp_path / "latents/d/d.tar", **text)
    assert [shard["name"] for shard in json.loads((tmp_path / "text/index.json").read_text())["shards"]] == [
        "d.tar"
    ]


def test_pyramid_lists_in_one_folder_are_one_cache_only_if_they_share_an_output(tmp_path, models):
    def extract(name, outputs, *words, status=0, **flags):
        rows = [{"text": "a cat", "text_fea": str(tmp_path / "features" / each)} for each in outputs]
        anno_file = put_lines(tmp_path / name, rows)
        flags |= {"anno_file": anno_file, "model_path": models.pyramid}
        return run("extract_text_features", *words, status=status, **flags)

    assert f"to {tmp_path / 'features'} at" in extract("a.jsonl", ["1.pt"], max_length=8)
    assert "1 done" in extract("b.jsonl", ["2.pt"], max_length=16)
    assert "1 skipped" in extract("b.jsonl", ["2.pt"], max_length=16)
    assert "other settings" in extract("c.jsonl", ["1.pt", "3.pt"], max_length=16, status=2)
    assert "different settings" in extract("c.jsonl", ["1.pt", "2.pt"], max_length=8, status=2)
    extract("b.jsonl", ["2.pt"], "--overwrite", max_length=8)
    assert "0 failed" in extract("c.jsonl", ["1.pt", "2.pt"], max_length=8)


def test_adoption_vouches_for_no_file_that_it_has_not_compared(toy):
    toy.fill(60).run()
    shutil.rmtree(toy.record)
    toy.run(limit=30)
    names = [name for name in visible_files(toy.output) if name.startswith("c1/")][:3]
    for name in names:  # another model's, moved in with their old dates
        np.save(toy.output / name, np.load(toy.output / name) * 1.5)
        os.utime(toy.output / name, (1e9, 1e9))
    untouched = (toy.output / "c1/059.png.npy").stat().st_mtime_ns
    assert "3 done, 57 skipped" in toy.run()
    assert (toy.output / "c1/059.png.npy").stat().st_mtime_ns == untouched
    assert all((toy.output / f"{name}.stale").exists() for name in names)
    toy.assert_right()


def test_adoption_redoes_codes_whose_numbers_have_shifted(tmp_path, models):
    world = World(tmp_path, models, "Codes")
    world.run()
    shutil.rmtree(world.cache / ".featcache")
    del world.photos["h/h0"]
    world.save()
    assert "1 done, 4 skipped" in world.run("--repair")[1]
    assert (0, world.read()) == world.fresh()


def test_repair_moves_nothing_of_the_users_out_of_a_ddt_cache(tmp_path, models):
    world = World(tmp_path, models, "Ddt")
    world.run()
    theirs = [put(world.cache / name, "weights") for name in ("models/vae.pt", "b/last.pt")]
    assert "models/. Move them away" in world.run("--repair")[1] and world.run("--check")[0] == 1
    assert all(path.exists() for path in theirs)


def test_a_tar_renamed_in_a_copy_of_the_data_comes_once(shards):
    shards.fill(6, "shards").run()
    shards.data = shutil.copytree(shards.data, shards.folder / "copy")
    (shards.data / "000.tar").rename(shards.data / "x.tar")
    assert "with --repair" in shards.run() and indexed(shards) == ["003.tar", "x.tar"]


def test_a_trial_on_one_tar_after_a_move_keeps_the_others(shards):
    shards.fill(6, "shards").run()
    shards.data = shutil.move(shards.data, shards.folder / "moved")
    assert "Warning" not in shards.run("--repair", data_path=shards.data / "000.tar")
    assert indexed(shards) == ["000.tar", "003.tar"]


def test_a_move_is_noticed_by_a_run_with_overwrite(shards):
    shards.fill(6, "shards").run()
    (shards.data / "003.tar").unlink()
    shards.data = shutil.move(shards.data, shards.folder / "moved")
    assert "with --repair" in shards.run("--overwrite")
    assert "stale: 003.tar" in shards.run("--check", status=1)
    assert "set aside" in shards.run("--repair") and indexed(shards) == ["000.tar"]


def test_a_link_to_the_data_is_the_same_data_set(toy):
    toy.fill(2).run()
    put(toy.data / "c0/000.png", image_bytes(noise(9)))
    (toy.folder / "link").symlink_to(toy.data)
    assert "1 done, 1 skipped" in toy.run(data_path=toy.folder / "link")


def test_a_shard_of_format_1_that_no_pattern_claims_fails_the_check(shards):
    shutil.copytree(ROOT / "tests/data/format_1/shards", shards.folder, dirs_exist_ok=True)
    away = shutil.move(shards.data / "000.tar", shards.folder)
    tar(shards.data / "new.tar", 5)
    assert "Rerun the command that made them" in shards.run("--repair")
    assert "stale: 000.tar" in shards.run("--check", status=1) and indexed(shards) == ["000.tar", "new.tar"]
    assert "0 done, 1 skipped" in shards.run(data_path=away)
    shards.run("--check")


def test_a_list_that_is_moved_and_shortened_loses_its_last_shard(tmp_path, models, monkeypatch):
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 2)
    text = {"layout": "webdataset", "model_path": models.t5, "output": tmp_path / "text", "device": "cpu"}
    run("extract_text_features", data_path=put(tmp_path / "old/p.txt", "a\nb\nc\n"), **text)
    shutil.rmtree(tmp_path / "old")
    run("extract_text_features", "--repair", data_path=put(tmp_path / "new/p.txt", "a\nb\n"), **text)
    shards = ["p-00000.table.npy", "p-00000.tar", "p-00001.table.npy.stale", "p-00001.tar.stale"]
    assert visible_files(tmp_path / "text") == ["index.json", *shards]


def test_an_earlier_patterns_folder_may_be_away(shards):
    shards.run(data_path=tar(shards.folder / "first/a.tar", 1))
    shutil.rmtree(shards.folder / "first")
    tar(shards.data / "b.tar", 2)
    assert "folders are not there" in shards.run("--repair") and indexed(shards) == ["a.tar", "b.tar"]
    shards.run("--check")
