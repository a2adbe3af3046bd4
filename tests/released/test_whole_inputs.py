"""A released cache goes on with its own settings and values, where a new cache would get others."""

import shutil
from pathlib import Path

import pytest

from datasets import ShardDataset
from tests.released import test_caches, whole_inputs
from tests.support import run, tar_members


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return whole_inputs.unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture
def cache(unpacked, tmp_path, monkeypatch, job):
    for part in ("data", "models"):
        (tmp_path / part).symlink_to(unpacked / part)
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(unpacked / "caches" / job, f"caches/{job}"))


def assert_is_released(shard, released):
    made = tar_members(shard)
    assert made.keys() == released.keys()
    for name, data in released.items():
        if made[name] != data:
            test_caches.assert_same_but_for_rounding(name.split(".", 1)[1], made[name], data)


@pytest.mark.parametrize("job", whole_inputs.JOBS)
def test_it_resumes_with_the_released_values(cache, job):
    command, released = whole_inputs.JOBS[job].split(), tar_members(cache / "1.tar")
    for path in cache.glob("1.*"):
        path.unlink()
    output = run(*command)
    assert "1 done, 1 skipped" in output and "from here on" not in output
    assert_is_released(cache / "1.tar", released)
    run(*command, "--check")
    data = ShardDataset(cache)
    assert len(data.collate([data[0], data[len(data) - 1 - ("hunyuan" in job)]])["key"]) == 2


@pytest.mark.parametrize("job", ["sd", "Sana"])
def test_overwriting_a_part_of_it_leaves_the_rest_finished(cache, job):
    command, released = whole_inputs.JOBS[job].split(), tar_members(cache / "0.tar")
    run(*command, "--overwrite", limit=1)
    assert_is_released(cache / "0.tar", released)
    assert "0 done, 2 skipped" in run(*command)
