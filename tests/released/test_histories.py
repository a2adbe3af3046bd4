"""Released caches with a history go on under today's rules."""

import json
import shutil
from pathlib import Path

import pytest

from datasets import DDTLatents, ShardDataset
from tests.released import caches, format_2, histories
from tests.released.histories import COMMANDS
from tests.released.test_caches import features
from tests.support import image_bytes, noise, put, put_tar, run, tar_members, visible_files


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return caches.unpack(tmp_path_factory.mktemp("released"), format_2.ARCHIVE, histories.ARCHIVE)


@pytest.fixture
def cache_of(unpacked, tmp_path, monkeypatch):
    shutil.copytree(unpacked / "data", tmp_path / "data")
    (tmp_path / "models").symlink_to(unpacked / "models")
    monkeypatch.chdir(tmp_path)
    return lambda name: Path(shutil.copytree(unpacked / "caches" / name, f"caches/{name}"))


def test_caches_from_a_server_are_finished_and_fetch_no_tar_to_know_it(cache_of, monkeypatch):
    """One test has them all, as they need the same port."""
    with histories.served(Path("data").absolute()):
        for name, shards in (("url-tars", 3), ("url-parquet", 1), ("url-zip", 1)):
            before = features(cache := cache_of(name))
            with monkeypatch.context() as patches:
                patches.setattr("common.sources.remote.fetch_ahead", None)
                run(*COMMANDS[name], "--check")
            assert f"0 done, {shards} skipped" in run(*COMMANDS[name]) and features(cache) == before


def test_a_cache_of_two_patterns_goes_on_with_one_pattern_for_both(cache_of):
    before = features(cache := cache_of("two-patterns"))
    assert len(ShardDataset(cache)) == 12
    assert "2.tar" in run(*COMMANDS["two-patterns"], status=2) and len(ShardDataset(cache)) == 12
    both = {"data_path": "data/three-tars/{0..2}.tar"}
    assert "0 done, 3 skipped" in run(*COMMANDS["two-patterns"], **both)
    run(*COMMANDS["two-patterns"], "--check", **both)
    assert features(cache) == before


def test_two_lists_still_share_a_cache_of_attention_maps(cache_of):
    before = features(cache := cache_of("two-lists"))
    assert "0 done, 2 skipped" in run(*COMMANDS["two-lists"], annotations="data/coco.json")
    assert "0 done, 3 skipped" in run(*COMMANDS["two-lists"]) and features(cache) == before


@pytest.mark.parametrize("name", ["begun-again", "adopted"])
def test_a_cache_that_was_begun_again_or_adopted_is_added_to(cache_of, name):
    cache = cache_of(name)
    run(*COMMANDS[name], "--check")
    assert "0 done, 3 skipped" in run(*COMMANDS[name])
    put(Path("data/classes/dog/d.png"), image_bytes(noise(0, 40, 40)))
    assert "1 done, 3 skipped" in run(*COMMANDS[name])
    [record] = cache.glob(".featcache/*")
    assert json.loads((record / "record.json").read_text())["ready"] and not (record / "scripts").exists()


def test_the_first_run_sets_aside_what_a_partial_overwrite_had_left(cache_of):
    cache = cache_of("half-overwritten")
    assert len(DDTLatents(cache)) == 3
    run(*COMMANDS["half-overwritten"], limit=1)
    assert visible_files(cache) == ["cat/a.png.pt", "cat/b.v2.png.pt.old.stale", "dog/c.png.pt.old.stale"]
    assert "2 done, 1 skipped" in run(*COMMANDS["half-overwritten"]) and len(visible_files(cache)) == 3


def test_text_shards_keep_their_photos_only_if_they_began_with_them(cache_of):
    def holds_photos(shard):
        return any(name.endswith(".png") for name in tar_members(cache / shard))

    cache, command = cache_of("text-with-photos"), COMMANDS["text-with-photos"]
    assert "0 done, 3 skipped" in run(*command)
    put_tar(Path("data/three-tars/3.tar"), {"x.png": image_bytes(noise(0)), "x.txt": b"a cat"})
    assert "1 done, 3 skipped" in run(*command) and holds_photos("3.tar")
    assert "0 encoded, 13 reused" in run(*command, "--no-images") and not holds_photos("0.tar")
    assert "0 done, 4 skipped" in run(*command)
    run(*command, "--overwrite", "--images")
    assert "0 done, 4 skipped" in run(*command) and holds_photos("0.tar")
    run(*command, "--overwrite")
    assert not holds_photos("0.tar")
