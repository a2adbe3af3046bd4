"""What a rerun skips, redoes and refuses, in each kind of layout."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.support import ROOT, image_bytes, noise, put, snapshot, visible_files

LAYOUTS = pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])


def an_output(toy):
    paths = toy.output.rglob("*.tar" if toy.layout == "shards" else "*")
    return min(path for path in paths if path.suffix in (".npy", ".tar") or len(path.stem) == 32)


def rewrite_in_place(path, content):
    """The sort of change that sizes and modification times do not show."""
    before = path.stat()
    assert len(content) == before.st_size
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@LAYOUTS
def test_a_rerun_decodes_nothing_and_loads_no_model(toy, layout):
    toy.fill(7, layout).run(limit=2)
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
    assert "Warning" not in toy.run("--overwrite")
    toy.assert_right()


@pytest.mark.parametrize("gain", ["2", "3"])
def test_a_partial_overwrite_counts_no_old_item_as_new(toy, gain):
    toy.fill(5).run()
    toy.weights.write_text(gain)
    assert ("3 outputs left from before an --overwrite" in toy.run("--overwrite", shard="1/2")) == (
        gain == "3"
    )
    assert "3 stale" in toy.run("--check", status=1) if gain == "3" else "0 stale" in toy.run("--check")
    toy.run("--overwrite", shard="0/2")  # and the second share leaves the first one's work alone
    assert "0 done, 5 skipped" in toy.run()
    toy.assert_right()


def test_an_overwrite_with_a_model_that_does_not_load_costs_nothing(toy):
    toy.fill(3).run()
    toy.run("--overwrite", weights=put(toy.folder / "broken", "no number"), status=2)
    assert "0 done, 3 skipped" in toy.run()


def test_outputs_of_inputs_that_are_gone_are_reported_and_kept(toy):
    toy.fill(3).run()
    (toy.data / "c0/002.png").unlink()
    for arguments in ([], ["--check"], ["--dry-run"]):
        assert "1 output kept whose input is no longer listed: c0/002.png" in toy.run(*arguments)
    assert len(toy.stored()) == 3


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
    assert "1 done" in toy.run("--repair")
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
    assert "Run once without --shard" in toy.run(shard="2/3", status=1)
    toy.run(status=1)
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


def test_adoption_takes_only_what_is_whole_finite_and_the_same_to_us(toy):
    toy.fill(12).run()
    shutil.rmtree(toy.output / ".featcache")
    feature = np.load(toy.output / "c0/000.png.npy")
    os.truncate(toy.output / "c0/000.png.npy", 200)
    np.save(toy.output / "c0/002.png.npy", feature * np.nan)
    see_through = np.dstack([noise(4), np.zeros((8, 8), np.uint8)])
    put(toy.data / "c0/004.png", image_bytes(see_through))
    assert "no record" in toy.run("--check", status=1)
    assert "3 done, 9 skipped" in toy.run()
    assert (toy.stored()["c0/004.png"] == 2).all()
    put(toy.data / "c0/004.png", image_bytes(noise(4)))
    toy.run()
    toy.assert_right()


def test_adoption_redoes_an_image_that_is_newer_than_its_output(toy):
    toy.fill(40).run()
    shutil.rmtree(toy.output / ".featcache")
    os.utime(put(toy.data / "c0/000.png", image_bytes(noise(99))), (4e9, 4e9))
    assert "1 done, 39 skipped" in toy.run()
    toy.assert_right()


@pytest.mark.parametrize("layout", ["files", "hdf5"])
def test_an_overwrite_without_a_record_reuses_the_space_and_tells_what_is_left(toy, layout):
    toy.fill(3, layout).run()
    shutil.rmtree(toy.output / ".featcache")
    before = visible_files(toy.output)
    assert "2 outputs left from before" in toy.run("--overwrite", limit=1)
    assert visible_files(toy.output) == before


def test_adoption_never_unpickles(toy):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(toy.folder / "unpickled"),)

    import torch

    toy.fill(2)
    np.save(put(toy.output / "c0/000.png.npy", b""), np.array([Bomb()]))
    torch.save({"mean": Bomb()}, put(toy.output / "c1/001.png.npy", b""))
    assert "none of them could be compared" in toy.run(status=2)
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
