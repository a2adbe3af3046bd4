"""What a rerun skips, redoes and refuses, in each kind of layout."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.support import ROOT, finish, image_bytes, noise, put, put_tar, snapshot, visible_files

pytestmark = pytest.mark.usefixtures("no_workers")

LAYOUTS = pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])


def an_output(toy):
    paths = toy.output.rglob("*.tar" if toy.layout == "shards" else "*")
    return min(path for path in paths if path.suffix in (".npy", ".tar") or len(path.stem) == 32)


def is_ready(toy):
    return json.loads((toy.record / "record.json").read_text())["ready"]


def rewrite_in_place(path, content):
    """The sort of change that sizes and modification times do not show."""
    before = path.stat()
    assert len(content) == before.st_size
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@LAYOUTS
def test_a_rerun_decodes_nothing_and_loads_no_model(toy, layout):
    toy.fill(7, layout).run(limit=2, num_workers=2)
    toy.run(batch_size=2, num_workers=0)
    toy.assert_right()
    assert "0 done" in toy.run()
    assert not toy.trace.exists()


@LAYOUTS
def test_copying_the_data_the_model_and_the_cache_invalidates_nothing(toy, layout):
    toy.fill(5, layout).run()
    for name in ("data", "output"):
        old = getattr(toy, name)
        setattr(toy, name, shutil.copytree(old, old.with_name(f"new-{name}"), copy_function=shutil.copyfile))
        shutil.rmtree(old)
    toy.weights = put(toy.folder / "elsewhere.txt", "2")
    assert "0 done" in toy.run() and not toy.trace.exists()
    toy.run("--check")
    toy.assert_right()


@pytest.mark.parametrize("layout", ["files", "hdf5"])
def test_a_changed_image_is_redone_even_with_its_old_size_and_date(toy, layout):
    path = put(toy.fill(3, layout).data / "c0/x.bmp", image_bytes(noise(50), "BMP"))
    toy.run()
    rewrite_in_place(path, image_bytes(noise(51), "BMP"))
    assert "stale: c0/x.bmp: the input has changed" in toy.run("--check", status=1)
    assert "1 done, 3 skipped" in toy.run()
    assert toy.decoded() == ["x.bmp"]
    toy.assert_right()


@LAYOUTS
def test_other_settings_or_weights_stop_the_run_until_overwrite(toy, layout):
    toy.fill(4, layout).run()
    before = toy.stored()
    output = toy.run("--raw-pixels", size=4, status=2)
    assert "size: 8 in the cache, 4 now" in output and "raw_pixels" in output and "--overwrite" in output
    toy.weights.write_text("3")
    assert "weights: " in toy.run(status=2) and "weights: " in toy.run("--check", status=2)
    np.testing.assert_equal(toy.stored(), before)
    toy.run("--overwrite")
    assert not list(toy.output.rglob("*.stale"))
    toy.assert_right()


@LAYOUTS
def test_a_partial_overwrite_with_another_model_leaves_none_of_the_old_in_sight(toy, layout):
    toy.fill(9, layout).run()
    toy.weights.write_text("3")
    assert "not ready" in toy.run("--overwrite", shard="1/2") and not is_ready(toy)
    toy.assert_right(complete=False)
    assert any(name.endswith(".old.stale") for name in visible_files(toy.output))
    toy.run("--overwrite", shard="0/2", num_workers=2)  # The second job leaves the first one's work alone.
    assert is_ready(toy) and not list(toy.output.rglob("*.stale"))
    assert "0 done" in toy.run()
    toy.assert_right()


def test_a_partial_overwrite_with_the_same_model_keeps_the_rest(toy):
    toy.fill(5).run()
    assert "2 done" in toy.run("--overwrite", shard="1/2") and is_ready(toy)
    assert "0 done, 5 skipped" in toy.run()


def test_an_overwrite_with_a_model_that_does_not_load_costs_nothing(toy):
    toy.fill(3).run()
    toy.run("--overwrite", weights=put(toy.folder / "broken", "no number"), status=2)
    assert "0 done, 3 skipped" in toy.run()


@pytest.mark.parametrize("layout", ["files", "hdf5"])
def test_a_trainer_that_goes_by_name_has_no_strays(toy, layout):
    toy.fill(3, layout).run()
    (toy.data / "c0/002.png").unlink()
    toy.run(), toy.run("--check"), toy.run("--repair")
    assert len(toy.stored()) == 3 and is_ready(toy)


@LAYOUTS
def test_check_finds_silent_damage_changes_nothing_and_repair_mends_it(toy, layout):
    toy.fill(7, layout).run()
    victim = an_output(toy)
    content = victim.read_bytes()
    rewrite_in_place(victim, content[:700] + bytes([content[700] ^ 1]) + content[701:])
    before = snapshot(toy.output)
    output = toy.run("--check", status=1, num_workers=2)
    assert "damaged: " in output and "0 missing, 0 stale, 1 damaged" in output
    assert snapshot(toy.output) == before and not toy.traced("load")
    assert "1 done" in toy.run("--repair", num_workers=2)
    toy.run("--check")
    toy.assert_right()


@LAYOUTS
@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)], ids=["name", "content"])
def test_an_output_lost_in_a_power_cut_is_not_counted_as_done(toy, layout, lose):
    toy.fill(4, layout).run()
    lose(an_output(toy))
    toy.run("--check", status=1)
    assert "1 done" in toy.run()
    toy.assert_right()


def test_lost_or_damaged_rank_files_are_rebuilt_without_encoding(toy):
    toy.fill(4, "hdf5").run()
    os.truncate(toy.output / "rank_0.h5", 500)
    assert "no rank file links to it" in toy.run("--check", status=1)
    assert "0 done" in toy.run()
    toy.assert_right()


def test_a_map_whose_image_went_bad_is_unlinked(toy):
    toy.fill(3, "hdf5").run()
    put(toy.data / "c1/001.png", b"junk")
    toy.run(shard="2/3", status=1)
    assert sorted(toy.stored()) == ["c0/000.png", "c0/002.png"]


def test_dry_run_counts_and_writes_nothing(toy):
    toy.fill(5)
    assert "5 to do (0 stale), 0 done" in toy.run("--dry-run")
    assert not toy.output.exists()
    toy.run(limit=3)
    put(toy.data / "c0/000.png", image_bytes(noise(99)))
    before = snapshot(toy.output)
    output = toy.run("--dry-run", feature_bytes=10**15)
    assert (
        "3 to do (1 stale), 2 done" in output
        and "About 3.00PB in 3 files" in output
        and "may be too small" in output
    )
    assert snapshot(toy.output) == before


def test_a_run_warns_of_too_few_inodes(toy, monkeypatch):
    real = list(os.statvfs(toy.folder))
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result([*real[:5], 100, 2, 2, *real[8:]]))
    assert "3 files to write, and 2 inodes free" in toy.fill(3).run()


def test_outputs_without_a_record_are_all_redone_if_most_agree(toy):
    toy.fill(8).run()
    shutil.rmtree(toy.output / ".featcache")
    os.truncate(toy.output / "c0/000.png.npy", 200)
    np.save(toy.output / "c0/002.png.npy", np.load(toy.output / "c0/002.png.npy") * np.nan)
    put(toy.data / "c0/004.png", image_bytes(noise(99)))
    assert "no record" in toy.run("--check", status=1)
    assert "8 done, 0 skipped" in toy.run()
    toy.assert_right()


@LAYOUTS
def test_outputs_without_a_record_stop_another_model_and_lend_nothing(toy, layout):
    toy.fill(6, layout).run()
    shutil.rmtree(toy.output / ".featcache")
    before = toy.stored()
    assert "no record" in toy.run(weights=put(toy.folder / "other", "3"), limit=1, status=2)
    np.testing.assert_equal(toy.stored(), before)
    toy.run()
    assert len(toy.decoded()) == 6 == sum(int(line.split()[1]) for line in toy.traced("encode"))
    toy.assert_right()


@LAYOUTS
def test_an_overwrite_without_a_record_sets_all_aside_and_reuses_the_space(toy, layout):
    toy.fill(6, layout).run()
    shutil.rmtree(toy.output / ".featcache")
    before = visible_files(toy.output)
    toy.weights.write_text("3")
    toy.run("--overwrite", limit=1)
    toy.assert_right(complete=False)
    toy.run()
    toy.assert_right()
    assert visible_files(toy.output) == before


@LAYOUTS
def test_a_cache_is_ready_once_every_item_has_been_tried(toy, layout):
    toy.fill(9, layout)
    put(toy.data / ("zz.tar" if layout == "shards" else "c1/zz.png"), b"junk")
    toy.run(limit=1)
    assert not is_ready(toy)
    toy.run(shard="1/2", allow_failures=1)
    assert not is_ready(toy)
    toy.run(shard="0/2", allow_failures=1)
    assert is_ready(toy)
    changed = toy.data / ("003.tar" if layout == "shards" else "c0/004.png")
    put(changed, b"junk")
    toy.run(limit=1)
    assert not is_ready(toy)


def test_the_check_fails_on_a_record_that_a_kill_has_left_not_ready(toy):
    toy.fill(2).run()
    path = toy.record / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ready": False, "a_later_key": 1}))
    assert "does not say that the cache is ready" in toy.run("--check", status=1)
    assert "0 done" in toy.run() and is_ready(toy)


def test_the_record_holds_the_command_without_the_flags_of_one_run(toy):
    toy.fill(2).run("--raw-pixels", limit=1, batch_size=1, dtype="bf16")
    record = json.loads((toy.record / "record.json").read_text())
    given = f"--data-path={toy.data} --output={toy.output} --weights={toy.weights} --trace={toy.trace}"
    assert record["command"] == f"toy_extractor.py {given} --raw-pixels --dtype=bf16"
    assert record["directory"] == os.getcwd()


@pytest.mark.parametrize("flags", [[], ["--check"], ["--repair"], ["--overwrite"]], ids=str)
def test_another_layout_is_refused_and_the_caches_own_is_named(toy, flags):
    toy.fill(2).run(layout="shards")
    before = snapshot(toy.output)
    output = toy.run(*flags, status=2)
    assert "holds a cache of webdataset" in output and "--layout=shards" in output
    assert snapshot(toy.output) == before


def test_outputs_without_a_record_are_never_unpickled(toy):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(toy.folder / "unpickled"),)

    import torch

    toy.fill(2)
    np.save(put(toy.output / "c0/000.png.npy", b""), np.array([Bomb()]))
    torch.save({"mean": Bomb()}, put(toy.output / "c1/001.png.npy", b""))
    assert "cannot be read" in toy.run(status=2)
    assert not (toy.folder / "unpickled").exists()


def test_a_damaged_or_newer_record_stops_the_run(toy):
    toy.fill(2).run()
    path = toy.record / "record.json"
    whole = path.read_text()
    path.write_text(json.dumps(json.loads(whole) | {"format_version": 3}))
    assert "newer featcache" in toy.run("--overwrite", status=2)
    path.write_text(whole[:50])
    assert "record.json is damaged" in toy.run(status=2)
    assert "2 done" in toy.run("--overwrite")


def test_the_journal_does_not_grow_without_end(toy):
    toy.fill(10)
    for _ in range(12):
        toy.run("--overwrite", num_workers=0)
    assert toy.recorded() <= 60
    assert "0 done, 10 skipped" in toy.run()


@LAYOUTS
def test_a_cache_in_format_1_still_opens(toy, layout):
    """Never make tests/data/format_1 again: it is what users have on their disks."""
    shutil.copytree(ROOT / "tests/data/format_1" / layout, toy.folder, dirs_exist_ok=True)
    toy.layout = layout
    assert visible_files(toy.output)
    toy.run("--check")
    assert "0 done" in toy.run() and not toy.traced("load")
    toy.assert_right()


def test_a_file_that_the_cache_did_not_write_is_not_lost(toy):
    toy.fill(3).run(limit=2)
    np.save(theirs := put(toy.output / "c1/001.png.npy", b""), np.ones((24, 8), np.float32))
    content = theirs.read_bytes()
    assert "--repair" in toy.run(status=2) and theirs.read_bytes() == content
    toy.run("--repair"), toy.assert_right()
    assert (toy.output / "c1/001.png.npy.stale").read_bytes() == content


def test_shards_without_a_record_lend_nothing_to_a_later_job(toy):
    toy.fill(6, "shards").run()
    shutil.rmtree(toy.record)
    toy.run(limit=1)
    assert "3 encoded, 0 reused" in toy.run() and not list(toy.output.glob("*.stale"))


def test_a_job_that_ends_during_anothers_audit_stays_in_the_index(toy, monkeypatch):
    from common.loop.job import Job

    toy.fill(6, "shards").run()
    for name in ("000", "003"):
        put_tar(toy.data / f"{name}.tar", {f"{name}.png": image_bytes(noise(50))})
    audit = Job.outdated

    def audit_slowly(job):
        found = audit(job)
        finish(toy.start(shard="1/2"))
        return found

    monkeypatch.setattr(Job, "outdated", audit_slowly)
    toy.run(shard="0/2", num_workers=0)
    assert is_ready(toy) and json.loads((toy.output / "index.json").read_text())["complete"]


def test_a_dry_run_refuses_what_a_run_refuses_and_no_more(toy):
    toy.fill(3, "shards")
    theirs = put(toy.output / "theirs.tar", b"")
    assert "theirs.tar" in toy.run("--dry-run", status=2)
    theirs.unlink()
    toy.run(weights=put(toy.folder / "broken", "no number"), status=2)
    assert "1 to do" in toy.run("--dry-run")
