"""Several shards are read and written at once."""

import os
import shutil
from concurrent.futures import ALL_COMPLETED
from dataclasses import replace

import numpy as np
import pytest

from common import sources
from common.errors import BadItem
from common.layouts.webdataset import _TarSink
from common.workers import Slot
from tests.support import image_bytes, noise, put, put_lines, put_tar, run, shard_files, tar_members

WORKERS = {"num_workers": 6, "feature_bytes": 4 << 20, "batch_size": 5}  # three writers; chunks of eight


def fill(toy, sizes):
    """Each sample also has a member that its output keeps."""
    toy.layout, numbers = "shards", iter(range(sum(sizes)))
    for shard, size in enumerate(sizes):
        members = {}
        for _, n in zip(range(size), numbers, strict=False):
            members |= {f"{n:03d}.png": image_bytes(noise(n)), f"{n:03d}.bin": bytes([n]) * 97 * n}
        put_tar(toy.data / f"{shard}.tar", members)
    return toy


def tars(toy):
    return {path.name: path.read_bytes() for path in toy.output.glob("*.tar")}


@pytest.mark.parametrize(("feature_bytes", "writers"), [(4 << 20, 3), (1000, 2)])
def test_large_features_give_every_writer_a_shard_at_once(toy, monkeypatch, feature_bytes, writers):
    add = _TarSink.add

    def noting(sink, task, feature):
        with toy.trace.open("a") as file:
            file.write(f"write {os.getpid()} {task.output}\n")
        return add(sink, task, feature)

    monkeypatch.setattr(_TarSink, "add", noting)
    monkeypatch.setattr("common.loop.prepare._MOST_CAPTIONS", 8)
    monkeypatch.setattr("common.loop.read.FIRST_COMPLETED", ALL_COMPLETED)  # A busy machine opens some late.
    fill(toy, [60] * 4).run(**WORKERS | {"feature_bytes": feature_bytes}, delay=0.02)
    before_any_tar_ends = [line.split() for line in toy.traced("write")[:59]]
    assert [len(set(column)) for column in zip(*before_any_tar_ends, strict=True)] == [writers, writers]


def test_the_tars_are_those_of_one_process_that_takes_one_sample_at_a_time(toy):
    fill(toy, [30, 1, 17, 8, 9, 2, 40]).run(num_workers=0, batch_size=1)
    expected = tars(toy)
    toy.run("--overwrite", **WORKERS)
    assert tars(toy) == expected and len(expected) == 7
    given, stored = tar_members(toy.data / "6.tar"), tar_members(toy.output / "6.tar")
    assert [name for name in stored if name.endswith(".bin")] == [
        name for name in given if name.endswith(".bin")
    ]
    assert all(stored[name] == data for name, data in given.items() if name.endswith(".bin"))


@pytest.mark.parametrize("good", [0, 1, 20])
def test_a_shard_that_fails_part_way_is_not_written_and_the_others_are(toy, monkeypatch, good):
    kind = type(sources.shards(str(fill(toy, [25, 25, 25]).data)))
    read = kind.read

    def failing(source, shard):
        for number, sample in enumerate(read(source, shard)):
            if shard.key == "1.tar" and number == good:
                raise BadItem("the disk went away")
            yield sample

    monkeypatch.setattr(kind, "read", failing)
    output = toy.run(status=1, **WORKERS)
    assert "2 done, 0 skipped, 1 failed" in output and "1.tar: the disk went away" in output
    assert sorted(os.listdir(toy.output)) == shard_files("0", "2")


def test_samples_that_fail_or_overflow_keep_the_others_in_order(toy):
    white = image_bytes(np.full((8, 8, 3), 255, np.uint8))
    kinds = {0: b"junk", 5: white, 19: b"junk"}
    members = {f"{n:02d}.png": kinds.get(n) or image_bytes(noise(n)) for n in range(20)}
    for name in "ab":
        put_tar(toy.data / f"{name}.tar", members)
    output = toy.run(layout="shards", overflow="narrow", dtype="fp16", status=1, **WORKERS)
    assert "2 done, 0 skipped, 4 failed" in output
    for name in "ab":
        assert list(tar_members(toy.output / f"{name}.tar")) == [f"{n:02d}.toy.npy" for n in range(1, 19)]


@pytest.mark.parametrize("form", ["folder", "table", "data.tar", "data.tar.gz", "data.zip"])
def test_large_members_are_copied_and_from_a_plain_file_they_avoid_the_rank(
    tmp_path, models, monkeypatch, form
):
    images = {f"{'ab'[n % 2]}/{n}.png": image_bytes(noise(n, 200, 200)) for n in range(6)}
    for name, image in images.items():
        put(tmp_path / "folder" / name, image)
        put((tmp_path / "folder" / name).with_suffix(".txt"), f"caption {name}")
    data = tmp_path / "folder"
    if form == "table":
        data = put_lines(data / "list.jsonl", [{"file_name": name, "text": name} for name in images])
    elif form != "folder":
        kind = {"data.tar": "tar", "data.tar.gz": "gztar", "data.zip": "zip"}[form]
        data = shutil.make_archive(tmp_path / "data", kind, data)
    crossed, unpack = [], Slot.unpack

    def noting(slot, parcel):  # only this process's list is seen
        crossed.append(len(parcel.pickled) + sum(end - start for start, end in parcel.spans))
        return unpack(slot, parcel)

    monkeypatch.setattr(Slot, "unpack", noting)
    flags = {"data_path": data, "output": tmp_path / "out", "model_path": models.t5, "num_workers": 1}
    run("extract_text_features", "--images", layout="webdataset", device="cpu", **flags)
    [tar] = (tmp_path / "out").glob("*.tar")
    stored = {name.removeprefix("./"): member for name, member in tar_members(tar).items()}
    assert {name: stored[name] for name in images} == images
    assert (sum(crossed) < 100_000) == (form in ("folder", "table", "data.tar"))


def test_a_large_member_that_is_replaced_is_not_copied_from_the_input(tmp_path, models):
    members = {"0.png": image_bytes(noise(0)), "0.txt": b"old " * 9000, "0.short.txt": b"a cat"}
    flags = {"data_path": put_tar(tmp_path / "0.tar", members), "output": tmp_path / "out", "device": "cpu"}
    run(
        "extract_vae_latents",
        layout="webdataset",
        vae=models.vae,
        image_size=8,
        caption_column="short",
        **flags,
    )
    assert tar_members(tmp_path / "out/0.tar")["0.txt"] == b"a cat"


def test_a_tar_that_goes_away_before_its_large_members_are_copied_fails_once(toy, monkeypatch):
    members = {}
    for n in range(4):
        members |= {f"{n}.png": image_bytes(noise(n)), f"{n}.bin": bytes(100_000)}
    for name in "ab":
        put_tar(toy.data / f"{name}.tar", members)
    add, tar = _TarSink.add, toy.data / "a.tar"

    def away_for_a_moment(sink, task, feature):
        if task.output == "a.tar" and task.position in (1, 2):
            task.kept["bin"] = replace(task.kept["bin"], path=f"{tar}.gone")
        return add(sink, task, feature)

    monkeypatch.setattr(_TarSink, "add", away_for_a_moment)
    output = toy.run(layout="shards", status=1)
    assert "1 done, 0 skipped, 1 failed" in output and "No such file" in output
    assert sorted(os.listdir(toy.output)) == shard_files("b")
