"""Two data sets, or two models, that meet in one cache."""

import json
import shutil

import pytest

from tests.support import ROOT, image_bytes, noise, put, put_lines, put_tar, run, snapshot, visible_files
from tests.whole_cache.histories import change
from tests.whole_cache.worlds import World

pytestmark = pytest.mark.usefixtures("no_workers")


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
    for flags in ([], ["--dry-run"], ["--limit=1"]):
        output = shards.run(*flags, data_path=second.parent, status=2)
        assert str(first) in output and str(second) in output and "--repair" in output
    assert "stale: 0.tar" in shards.run("--check", data_path=second.parent, status=1)
    assert outputs(shards.output) == before
    assert "2 done" in shards.run("--repair", data_path=second.parent)
    assert (shards.output / "0.tar.stale").read_bytes() == before[shards.output / "0.tar"][1]


def test_a_second_pattern_is_refused_and_one_for_both_goes_on(shards):
    for number in range(12):
        tar(shards.data / f"{number}.tar", number)
    shards.run(data_path=shards.data / "0.tar")
    assert "neither lists nor made: 0.tar" in shards.run(data_path=shards.data / "{1..11}.tar", status=2)
    tar(shards.data / "0.tar", 50)  # It is the very same file, so the wider pattern may replace its output.
    assert "12 done" in shards.run(data_path=shards.data / "{0..11}.tar")
    assert "made: 11.tar" in shards.run(data_path=shards.data / "{0..10}.tar", status=2)
    shards.assert_right()


def test_a_lot_of_tars_that_is_deleted_once_it_is_encoded_stops_the_next_run(shards):
    tar(shards.data / "0.tar", 0, 1), shards.run()
    (shards.data / "0.tar").unlink(), tar(shards.data / "1.tar", 2)
    before = outputs(shards.output)
    assert "2 of the 2 samples" in shards.run(status=2) and outputs(shards.output) == before


@pytest.mark.parametrize("flags", [{}, {"limit": 1}, {"shard": "1/2"}], ids=str)
def test_a_tenth_of_the_samples_is_set_aside_and_lends_when_it_comes_back(shards, flags):
    tar(shards.data / "a.tar", *range(8)), tar(shards.data / "b.tar", 8)
    few = tar(shards.data / "few.tar", 9)
    shards.run()
    few.unlink()
    assert "set aside as *.stale: 1 (few.tar)" in shards.run(**flags) and indexed(shards) == [
        "a.tar",
        "b.tar",
    ]
    shards.assert_right(), shards.run("--check")
    (shards.data / "b.tar").rename(shards.folder / "b.tar")
    assert "1 of the 9 samples" in shards.run(status=2, **flags)
    (shards.folder / "b.tar").rename(shards.data / "b.tar"), tar(few, 9)
    assert "0 encoded, 1 reused" in shards.run()
    shards.assert_right()


def test_the_latent_of_an_image_that_becomes_empty_is_kept_aside_and_reused(shards):
    images = [put(shards.data / f"{number}.png", image_bytes(noise(number))) for number in range(3)]
    shards.run()
    whole, _ = images[1].read_bytes(), put(images[1], b"")
    assert "0 encoded, 2 reused" in shards.run(status=1) and len(shards.stored()) == 2
    put(images[0], image_bytes(noise(9))), shards.run(status=1)
    put(images[1], whole)
    assert "0 encoded, 3 reused" in shards.run()
    assert [name for name in visible_files(shards.output) if ".tar" in name] == [
        "00000.tar",
        "00000.tar.stale",
    ]


def test_a_removed_image_and_a_renamed_class_stop_the_run_of_a_ddt_cache(tmp_path, models):
    world = World(tmp_path, models, "Ddt")
    world.run()
    before = outputs(world.cache)
    change(world, "remove", 5, 0), change(world, "rename class", 0, 1)
    status, output = world.run()
    assert status == 2 and "3 of the 6 samples" in output and outputs(world.cache) == before
    assert (world.run("--repair")[0], world.read()) == world.fresh()


def test_a_class_on_a_disk_that_is_not_mounted_stops_the_run(toy):
    (toy.fill(2).data / "c2").symlink_to(toy.folder / "nowhere")
    assert "c2: No such file" in toy.run("--repair", status=2)


def test_a_renamed_tar_comes_once(shards):
    shards.fill(6, "shards").run()
    (shards.data / "000.tar").rename(shards.data / "x.tar")
    shards.run(status=2), shards.run("--repair")
    assert indexed(shards) == ["003.tar", "x.tar"]


def test_data_that_has_moved_may_also_have_changed(toy):
    toy.fill(4).run()
    toy.data = shutil.move(toy.data, toy.folder / "moved")
    put(toy.data / "c1/003.png", image_bytes(noise(99)))
    assert "0 done, 3 skipped" in toy.run(limit=3)
    assert "would replace it" in toy.run(status=2) and "1 done, 3 skipped" in toy.run("--repair")
    toy.assert_right()


def test_a_limited_run_does_not_index_the_shards_that_it_leaves_out_of_date(shards):
    shards.fill(9, "shards").run()
    tar(shards.data / "006.tar", 50)
    assert "not ready" in shards.run(limit=1)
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
    extract("c.jsonl", ["1.pt", "2.pt"], "--overwrite", max_length=12)
    assert "2 skipped" in extract("c.jsonl", ["1.pt", "2.pt"], max_length=12)
    assert "1 skipped" in extract("b.jsonl", ["2.pt"], max_length=12)


def test_codes_without_a_record_whose_numbers_have_shifted_are_redone(tmp_path, models):
    world = World(tmp_path, models, "Codes")
    world.run()
    shutil.rmtree(world.cache / ".featcache")
    del world.photos["h/h0"]
    world.save()
    assert "5.npy" in world.run()[1] and "5 done" in world.run("--repair")[1]
    assert (0, world.read()) == world.fresh()


def test_repair_moves_nothing_of_the_users_out_of_a_ddt_cache(tmp_path, models):
    world = World(tmp_path, models, "Ddt")
    world.run()
    theirs = [put(world.cache / name, "weights") for name in ("models/vae.pt", "b/last.pt")]
    assert "models/vae.pt. Move that folder away" in world.run("--repair")[1] and world.run("--check")[0] == 1
    assert world.run("--overwrite")[0] == 2 and not list(world.cache.rglob("*.stale"))
    assert all(path.exists() for path in theirs)


def test_a_trial_on_one_tar_after_a_move_keeps_the_others(shards):
    shards.fill(6, "shards").run()
    shards.data = shutil.move(shards.data, shards.folder / "moved")
    assert "003.tar" in shards.run(data_path=shards.data / "000.tar", status=2)
    assert indexed(shards) == ["000.tar", "003.tar"]


def test_an_overwrite_leaves_no_stray(shards):
    shards.fill(6, "shards").run()
    (shards.data / "003.tar").unlink()
    shards.data = shutil.move(shards.data, shards.folder / "moved")
    shards.run("--overwrite"), shards.run("--check")
    assert indexed(shards) == ["000.tar"] and (shards.output / "003.tar.stale").exists()


def test_a_link_to_the_data_is_the_same_data_set(toy):
    toy.fill(2).run()
    put(toy.data / "c0/000.png", image_bytes(noise(9)))
    (toy.folder / "link").symlink_to(toy.data)
    assert "1 done, 1 skipped" in toy.run(data_path=toy.folder / "link")


def test_a_shard_of_format_1_that_no_pattern_claims_fails_the_check(shards):
    shutil.copytree(ROOT / "tests/data/format_1/shards", shards.folder, dirs_exist_ok=True)
    away = shutil.move(shards.data / "000.tar", shards.folder)
    tar(shards.data / "new.tar", 5)
    assert "neither lists nor made: 000.tar" in shards.run(status=2)
    assert "stale: 000.tar" in shards.run("--check", status=1)
    shutil.move(away, shards.data)
    assert "1 done, 1 skipped" in shards.run()
    shards.run("--check")


def test_a_list_that_is_moved_and_shortened_loses_its_last_shard(tmp_path, models, monkeypatch):
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 2)
    text = {"layout": "webdataset", "model_path": models.t5, "output": tmp_path / "text", "device": "cpu"}
    run("extract_text_features", data_path=put(tmp_path / "old/p.txt", "a\nb\nc\n"), **text)
    shutil.rmtree(tmp_path / "old")
    run("extract_text_features", "--repair", data_path=put(tmp_path / "new/p.txt", "a\nb\n"), **text)
    shards = ["p-00000.table.npy", "p-00000.tar", "p-00001.table.npy.stale", "p-00001.tar.stale"]
    assert visible_files(tmp_path / "text") == ["index.json", *shards]
