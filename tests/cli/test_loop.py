"""Bad items, overflow, lack of memory and write errors."""

import errno
import json
import mmap
import os
import re
import time
from types import SimpleNamespace

import numpy as np
import pytest

from common.layouts import Sink
from common.loop import report as summary
from common.loop.counters import Counters
from common.loop.prepare import make_slots
from common.workers import Slot
from tests.support import finish, image_bytes, noise, put, run

WHITE = image_bytes(np.full((8, 8, 3), 255, np.uint8))


def test_bad_items_are_named_listed_and_tried_again(toy):
    toy.fill(3)
    jpeg = image_bytes(noise(0, 64, 64), "JPEG")
    for name, content in {"cut.jpg": jpeg[: len(jpeg) // 2], "empty.png": b"", "page.jpg": b"<html>"}.items():
        put(toy.data / "c0" / name, content)
    (toy.data / "c0/link.png").symlink_to("nowhere")
    put(toy.data / "c0/notes.txt", "x")
    output = toy.run(status=1)
    assert "3 done, 0 skipped, 4 failed" in output and "Left out: 1 file (c0/notes.txt)" in output
    listed = {row["key"]: row["cause"] for row in map(json.loads, (toy.record / "failures.jsonl").open())}
    for name, cause in {
        "cut.jpg": "truncated",
        "empty.png": "empty",
        "page.jpg": "not an image",
        "link.png": "No such file",
    }.items():
        assert cause in listed[f"c0/{name}"] and name in output
    toy.run(allow_failures=3, status=1)
    toy.run(allow_failures=4)
    for name in ("notes.txt", "link.png", "page.jpg", "empty.png"):
        (toy.data / "c0" / name).unlink()
    put(toy.data / "c0/cut.jpg", image_bytes(noise(9)))
    assert "1 done, 3 skipped, 0 failed" in toy.run()
    assert not (toy.record / "failures.jsonl").exists()
    toy.assert_right()


def test_an_overflow_is_redone_in_float32_and_stays_there_if_it_recurs(toy):
    toy.fill(6)
    for name in ("c0/001.png", "c0/003.png"):
        put(toy.data / name, WHITE)
    output = toy.run(overflow="narrow", dtype="fp16", batch_size=1)
    assert output.count("NaN or Inf") == 1
    assert [line.split()[0][-2:] for line in toy.traced("encode")] == [
        "16",
        "16",
        "32",
        "16",
        "16",
        "32",
        *["32"] * 4,
    ]
    toy.assert_right(tolerance=2e-3)


def test_a_replaced_model_is_freed_when_memory_runs_out(toy):
    toy.fill(12)
    for name in ("c0/001.png", "c0/009.png"):
        put(toy.data / name, WHITE)
    assert "Going on with 2" in finish(toy.start(overflow="narrow", dtype="fp16", batch_size=4, fits=2))
    assert "encode torch.float32 2" in toy.trace.read_text().partition("free torch.float16")[2]
    toy.assert_right(tolerance=2e-3)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_what_stays_infinite_fails_and_is_not_stored(toy, dtype):
    put(toy.fill(3).data / "c0/white.png", WHITE)
    assert "white.png: its feature holds NaN or Inf" in toy.run(overflow="always", dtype=dtype, status=1)
    assert len(toy.stored()) == 3


def test_without_room_for_float32_only_the_overflowing_item_fails(toy):
    put(toy.fill(3).data / "c0/white.png", WHITE)
    assert "3 done, 0 skipped, 1 failed" in toy.run(overflow="narrow, no room", dtype="fp16", status=1)
    assert "try --dtype bf16" in toy.run(overflow="narrow", fits=0, status=1)
    assert "The model does not fit" in toy.run(
        "--overwrite", overflow="narrow, no room", dtype="fp32", status=1
    )


def test_running_out_of_memory_halves_the_batch(toy):
    output = toy.fill(20).run(batch_size=16, fits=5)
    assert "Going on with 8" in output and "Going on with 4" in output
    assert toy.traced("encode") == ["torch.float32 4"] * 5
    toy.assert_right()
    assert "does not fit" in toy.run("--overwrite", fits=0, status=1)


@pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])
@pytest.mark.parametrize(("code", "message"), [(errno.ENOSPC, "disk is full"), (errno.EROFS, "read-only")])
def test_a_writers_error_stops_the_run_and_keeps_what_is_finished(toy, monkeypatch, layout, code, message):
    toy.fill(9, layout).run(limit=1)

    def fail(_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        output = toy.run(status=1)
    assert message in output and str(toy.output) in output and not list(toy.output.rglob("*.tmp"))
    assert "1 skipped" in toy.run()
    toy.assert_right()


def test_a_stalled_disk_holds_decoding_back_and_the_summary_says_so(toy, monkeypatch):
    monkeypatch.setattr("common.loop.write._MOST_TASKS", 4)
    monkeypatch.setattr(summary, "_SHORT_RUN_SECONDS", 1)
    seal, ahead = Sink.seal, toy.folder / "ahead"

    def stalled_seal(sink):
        if sink._key == "c0/000.png":
            time.sleep(4)
            ahead.write_text(str(len(toy.traced("decode"))))
        return seal(sink)

    monkeypatch.setattr(Sink, "seal", stalled_seal)
    output = toy.fill(400).run(batch_size=20, num_workers=1)
    assert 20 < int(ahead.read_text()) < 400  # writing overlaps decoding, within bounds
    assert "Writing is the limit" in output and "400 done" in output


@pytest.mark.parametrize(
    ("seconds", "limit"),
    [
        ({"device_seconds": 9, "input_seconds": 5}, "The model"),
        ({"device_seconds": 4, "input_seconds": 5, "disk_seconds": 1}, "Input"),
        ({"device_seconds": 4, "input_seconds": 1, "disk_seconds": 5}, "Writing"),
        ({"device_seconds": 4, "input_seconds": 0.5, "disk_seconds": 0.4}, "The launching process"),
    ],
)
def test_the_summary_names_the_limit_by_the_devices_own_time(seconds, limit):
    recipe = SimpleNamespace(input_advice="", disk_advice="")
    times, advice = summary._limit(Counters(working_seconds=10, **seconds), recipe, 1)
    assert f"computed for {seconds['device_seconds']}0%" in times and advice.startswith(
        f"{limit} is the limit"
    )


def test_failures_are_not_to_be_accepted_if_all_have_one_cause(toy):
    for name in ("a/1.png", "a/2.png"):
        put(toy.data / name, b"junk")
    output = toy.run(status=1)
    assert "Every input failed" in output and "--allow-failures" not in output
    assert "--allow-failures 2" in toy.fill(1).run(status=1)


def test_arrays_too_large_for_a_slot_still_arrive(toy, monkeypatch):
    toy.fill(9).run(size=64)
    expected = toy.stored()
    make = Slot.__init__
    monkeypatch.setattr("common.workers._ALIGNMENT_ROOM", 0)
    room = 30_000  # for two samples, and no feature
    monkeypatch.setattr(Slot, "__init__", lambda slot, size: make(slot, room))
    assert "9 done" in toy.run("--overwrite", size=64)
    np.testing.assert_equal(toy.stored(), expected)


def test_a_large_clip_crosses_in_its_slot():
    clip = np.ones((121, 704, 1280, 3), np.uint8)  # Wan 2.2's, of 312 MiB
    slot = make_slots(8, clip.nbytes, 0)[0]
    parcel = slot.pack([clip])
    assert len(parcel.pickled) < 1000 and np.array_equal(slot.unpack(parcel)[0], clip)


def test_many_workers_take_few_addresses(toy, monkeypatch):
    sizes, allocate = [], mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda file, size: sizes.append(size) or allocate(file, size))
    toy.fill(64).run(num_workers=32)
    assert len(sizes) > 32 and sum(sizes) < 2 << 30


@pytest.mark.parametrize("layout", ["files", "shards"])
def test_slots_are_not_reused_under_a_slow_reader(toy, layout):
    """Against a run in one process, with one item at a time."""
    toy.fill(150, layout).run(size=64, num_workers=0, batch_size=1)
    expected = toy.stored()
    toy.run("--overwrite", size=64, num_workers=3, batch_size=7, delay=0.01)
    np.testing.assert_equal(toy.stored(), expected)


def test_a_gpu_that_torch_cannot_use_is_named(toy, monkeypatch):
    monkeypatch.setattr("common.loop.model.glob", SimpleNamespace(glob=lambda _: ["/dev/nvidia0"]))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "GPU that torch cannot use" not in toy.fill(2).run(limit=1)
    words = [word for word in toy.words() if not word.startswith("--device")]
    assert "GPU that torch cannot use" in run("tests.toy_extractor", *words)


def test_a_gpu_run_says_that_it_goes_on_in_a_cpus_type(toy, monkeypatch):
    assert "begun in fp32" not in toy.fill(3).run(limit=1)
    monkeypatch.setattr("common.loop.model.Model.default_dtype", lambda _: "fp16")
    assert "begun in fp32" in toy.run(limit=2) and "begun in fp32" not in toy.run(dtype="fp32")
    assert "in fp16" in toy.run("--overwrite")


def test_progress_is_plain_lines_without_a_terminal(toy, monkeypatch):
    monkeypatch.setattr("common.loop.report._FIRST_LINE_SECONDS", 0.5)
    output = toy.fill(6).run(delay=0.4, batch_size=1)
    assert "/6 items, " in output and " left, 0 failed" in output and "\r" not in output
    toy.output, toy.data = toy.folder / "shards", toy.folder / "tars"
    monkeypatch.setattr("common.loop.report._SHORT_RUN_SECONDS", 0)
    monkeypatch.setattr("common.loop.report._BUSY", 0)
    output = toy.fill(3, "shards").run(delay=0.6, batch_size=1)
    assert re.search(r"\d/3 samples, [\d.]+/s, .* left, 0/1 shards", output)
    assert "The model is the limit" in output and "add ranks" not in output


def test_a_device_that_works_ahead_gets_its_next_batch_before_it_is_awaited(toy, monkeypatch):
    """CUDA's order of events, with a mock for the event that ends a copy."""
    from common.loop.encode import Encoder

    happened, queue = [], Encoder._try

    def queue_with_event(self, batch, dtype):
        number = happened.count("queued")
        happened.append("queued")
        copied = SimpleNamespace(synchronize=lambda: happened.append(number))
        return queue(self, batch, dtype)._replace(copied=copied)

    monkeypatch.setattr(Encoder, "_try", queue_with_event)
    monkeypatch.setattr("common.loop.batch.Prefetcher.is_ready", lambda self: True)
    toy.fill(5).run(batch_size=2)
    assert happened == ["queued", "queued", 0, "queued", 1, 2]
    toy.assert_right()


@pytest.mark.parametrize("layout", ["files", "shards", "hdf5"])
def test_a_late_fault_cancels_this_runs_outputs_and_keeps_earlier_ones(toy, monkeypatch, layout):
    from common import messages
    from common.loop.encode import Encoder

    toy.fill(12, layout).run(limit=1)
    starts, start = [], Encoder.start

    def start_until_a_fault(encoder, batch):
        starts.append(batch)
        messages.late_faults.extend(["A planted fault."] * (len(starts) == 8))
        return start(encoder, batch)

    monkeypatch.setattr(Encoder, "start", start_until_a_fault)
    assert "A planted fault." in toy.run(batch_size=1, status=1)
    toy.run("--check", status=1)
    assert ", 1 skipped" in toy.run()
    toy.run("--check")
    toy.assert_right()
