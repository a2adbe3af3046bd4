"""Caches that earlier releases wrote stay finished, sound and readable, wherever they are moved."""

import json
import re
import shutil
import tarfile

import numpy as np
import pytest
import torch

import datasets
from tests.released import caches, format_2, noted_scripts, reading, sample_tables
from tests.support import image_bytes, noise, put, run, tar_members, visible_files

pytestmark = pytest.mark.usefixtures("no_workers")

JOBS = caches.JOBS | format_2.JOBS | noted_scripts.JOBS | sample_tables.JOBS


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    archives = (format_2.ARCHIVE, noted_scripts.ARCHIVE, sample_tables.ARCHIVE)
    return caches.unpack(tmp_path_factory.mktemp("released"), *archives)


@pytest.fixture
def folder(unpacked, tmp_path, monkeypatch, request):
    """A copy of the inputs and the caches. A test of one job gets only that job's caches."""
    command = JOBS[request.getfixturevalue("job")][1] if "job" in request.fixturenames else ""
    for part in ("data", *(set(re.findall(r"caches/[\w-]+", command)) or ["caches"])):
        shutil.copytree(unpacked / part, tmp_path / part)
    (tmp_path / "models").symlink_to(unpacked / "models")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "caches"


def features(folder):
    """Not the tables of contents, which a newer release may bring up to date."""
    names = (
        name for name in visible_files(folder) if not name.endswith(("index.json", "rank_0.h5", ".table.npy"))
    )
    return {name: ((folder / name).stat().st_mtime_ns, (folder / name).read_bytes()) for name in names}


@pytest.mark.parametrize("job", [job for job in JOBS if job not in format_2.WITH_A_FAILURE])
def test_a_rerun_skips_everything_and_the_check_passes(folder, job):
    count, command = JOBS[job]
    before = features(folder)
    run(*command.split(), "--check")
    assert f"0 done, {count} skipped, 0 failed" in run(*command.split(), device="cpu")
    run(*command.split(), "--check")
    assert features(folder) == before


@pytest.mark.filterwarnings("ignore:.*are cut")
@pytest.mark.parametrize("job", format_2.SHARD_JOBS)
def test_a_shard_dataset_reads_them_without_their_tables_and_with_those_that_a_rerun_adds(folder, job):
    reading.shard_dataset(folder / job)
    run(*JOBS[job][1].split(), device="cpu", num_workers=0)
    assert len(list((folder / job).glob("*.table.npy"))) == JOBS[job][0]
    reading.shard_dataset(folder / job)


def test_released_latents_and_text_join_by_key_if_their_captions_agree(folder):
    data = datasets.ShardDataset([folder / "from-folder", folder / "text-from-folder"])
    assert [(item["key"], item["txt"][:5]) for item in data] == [
        ("cat/a", "A cat"), ("cat/b", "a red"), ("dog/c", "the d")
    ]  # fmt: skip
    for first, second in (("classes", "text-from-folder"), ("from-folder", "pipeline-flux")):
        with pytest.raises(ValueError, match=f"sample tables, which .*{first} lacks. Run the command"):
            datasets.ShardDataset([folder / first, folder / second])


@pytest.mark.parametrize("join", sample_tables.JOINS)
def test_caches_with_tables_join_into_the_released_batches(unpacked, monkeypatch, join):
    monkeypatch.chdir(unpacked)
    released = json.loads((unpacked / "caches/joined-batches.json").read_text())[join]
    for batch, old in zip(sample_tables.batches_of(join), released, strict=True):
        assert (batch["key"], batch["txt"]) == (old["key"], old["txt"])
        for name, values in old.items():
            if batch[name] != values:
                torch.testing.assert_close(batch[name], values, rtol=0, atol=1e-5)


def test_a_chain_of_reruns_leaves_the_text_over_its_latents_finished(folder):
    run(*JOBS["from-tars"][1].split(), device="cpu")
    assert "0 done, 2 skipped" in run(*JOBS["text-shards"][1].split(), device="cpu")


def test_the_check_still_finds_a_flipped_byte(folder):
    path = folder / "ddt/cat/a.png.pt"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "a.png" in run(*JOBS["ddt"][1].split(), "--check", status=1)


@pytest.mark.parametrize("read", reading.READERS + reading.FORMAT_2_READERS)
def test_our_loaders_read_them(folder, read):
    read(folder)


@pytest.mark.parametrize("job", [*format_2.SHARD_JOBS, *sample_tables.JOBS])
def test_the_shard_reader_reads_them(unpacked, job):
    reading.shard_cache(unpacked / "caches" / job)


@pytest.mark.parametrize("job", sample_tables.JOBS)
def test_a_shard_dataset_reads_them_with_their_released_tables(unpacked, job):
    reading.shard_dataset(unpacked / "caches" / job)


@pytest.mark.parametrize(("job", "failure"), format_2.WITH_A_FAILURE.items())
def test_a_rerun_skips_all_but_a_failure_and_the_check_names_it(folder, job, failure):
    count, command = JOBS[job]
    before = features(folder)
    report = run(*command.split(), "--check", status=1)
    assert failure in report and "1 missing, 0 stale, 0 damaged" in report
    assert f"0 done, {count} skipped" in run(*command.split(), device="cpu")
    assert failure in run(*command.split(), device="cpu", allow_failures=0, status=1)
    assert features(folder) == before


def test_an_image_that_has_moved_and_changed_is_redone_by_repair(folder):
    put(folder / "../data/moved/cat/b.png", image_bytes(noise(7, 40, 40)))
    command = JOBS["ddt-moved"][1].split()
    assert "would replace it" in run(*command, device="cpu", status=2)
    assert "1 done, 1 skipped, 0 failed" in run(*command, "--repair", device="cpu")
    assert not (folder / "ddt-moved/.featcache/ddt/moves").exists()


def headers(path):
    with tarfile.open(path) as tar:
        return [(member.offset, member.get_info()) for member in tar]


@pytest.mark.parametrize("job", [*format_2.SHARD_JOBS, *sample_tables.JOBS])
def test_shards_made_today_are_the_released_ones(folder, job):
    """Byte for byte, but for the rounding of the features."""
    new = folder / job
    old = new.rename(folder / "released")
    run(
        *JOBS[job][1].split(),
        *caches.released_defaults(JOBS[job][1]),
        device="cpu",
        num_workers=0,
    )
    assert features(new).keys() == features(old).keys()
    index, old_index = (json.loads((cache / "index.json").read_text()) for cache in (new, old))
    newer = {"digests": None, "max_length": None}
    assert index | newer == old_index | newer
    for table in old.glob("*.table.npy"):
        assert_same_records(np.load(new / table.name), np.load(table))
    for shard in old.glob("*.tar"):
        assert headers(new / shard.name) == headers(shard)
        made = tar_members(new / shard.name)
        for name, data in tar_members(shard).items():
            if made[name] != data:
                assert_same_but_for_rounding(name.split(".", 1)[-1], made[name], data)
    for null_prompt in old.glob("*.pt"):
        assert_close(torch.load(new / null_prompt.name), torch.load(null_prompt))


def assert_same_records(made, released):
    """Other hashes would keep a released cache from joining a new one, or its features from being reused."""
    for field in released.dtype.names:
        if field != "checksum":  # of the features, with their rounding
            assert made[field].tolist() == released[field].tolist(), field


def assert_same_but_for_rounding(suffix, made, released):
    tensors = reading.features_in(suffix, released)
    assert tensors, f"a .{suffix} differs"
    header_size = len(released) - sum(tensor.nbytes for tensor in tensors.values())
    assert made[:header_size] == released[:header_size]
    assert_close(reading.features_in(suffix, made), tensors)


def assert_close(made, released):
    torch.testing.assert_close(made, released, rtol=5e-3, atol=2e-3)
