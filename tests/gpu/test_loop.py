"""The loop on the simulated device: its memory and types, and that the simulation notices planted faults."""

import numpy as np
import pytest
import torch

from common.loop import encode
from tests.gpu.harness import DEVICE, run_on_last_gpu
from tests.simulated_cuda import driver
from tests.support import image_bytes, noise, put, tar_members

pytestmark = pytest.mark.simulated


def run_toy(toy, **flags):
    return run_on_last_gpu("tests.toy_extractor", *toy.words(**{"device": "cuda", "batch_size": 2} | flags))


@pytest.mark.parametrize("layout", ["files", "shards", "hdf5"])
def test_every_store_gets_the_downloaded_values(toy, layout):
    run_toy(toy.fill(12, layout), num_workers=2)
    toy.assert_right(tolerance=2e-3)


def test_reused_samples_pass_the_device_by(toy):
    toy.layout = "shards"
    for number in range(9):
        put(toy.data / f"{number}.png", image_bytes(noise(number)))
    run_toy(toy, num_workers=2)
    for number in (0, 4, 8):
        put(toy.data / f"{number}.png", image_bytes(noise(100 + number)))
    assert "3 encoded, 6 reused" in run_toy(toy, num_workers=2, batch_size=1)
    run_toy(toy, output=toy.folder / "fresh")
    assert tar_members(toy.output / "00000.tar") == tar_members(toy.folder / "fresh/00000.tar")


def test_running_out_of_memory_halves_the_batch_until_one_item_does_not_fit(toy):
    machine, flags = driver.machine, {"device": DEVICE, "size": 64, "batch_size": 8}
    toy.fill(16).run(**flags)
    expected, needed = toy.stored(), machine.peak - machine.used
    machine.limit = machine.used + needed // 3
    assert "Out of memory with 8 items in a batch" in toy.run("--overwrite", **flags)
    np.testing.assert_equal(toy.stored(), expected)
    machine.limit = machine.used + needed // 40
    assert f"does not fit on {DEVICE}" in toy.run("--overwrite", status=1, **flags)


def test_an_overflow_is_redone_in_float32(toy):
    put(toy.fill(6).data / "c0/white.png", image_bytes(np.full((8, 8, 3), 255, np.uint8)))
    assert "Redoing it in float32" in toy.run(device=DEVICE, overflow="narrow", batch_size=2)
    assert toy.traced("load") == ["torch.float16", "torch.float32"]
    assert toy.traced("encode").count("torch.float32 1") == 1
    toy.assert_right(tolerance=2e-3)


def test_a_download_that_is_not_awaited_is_wrong(toy, monkeypatch):
    monkeypatch.setattr(driver.Event, "synchronize", lambda event: None)
    monkeypatch.setattr(driver.Event, "elapsed_time", lambda start, end: 0)
    assert "NaN or Inf" in toy.fill(4).run(device=DEVICE, status=1)


@pytest.mark.parametrize("missing", ["wait_stream", "record_stream"])
def test_a_broken_rule_of_streams_is_noticed(toy, monkeypatch, missing):
    owner = driver.Stream if missing == "wait_stream" else type(torch.empty(0, device=DEVICE))
    monkeypatch.setattr(owner, missing, lambda *_: None)
    monkeypatch.setattr(driver.Event, "elapsed_time", lambda start, end: 0)
    run_toy(toy.fill(4))
    assert driver.take_faults() == {f"a side stream reads without {missing}"}


def test_pinned_memory_that_is_reused_too_soon_is_noticed(toy, monkeypatch):
    start = encode.Encoder.start

    def start_and_overwrite(encoder, batch):
        flights = start(encoder, batch)
        batch.tensors["pixels"].zero_()
        return flights

    monkeypatch.setattr(encode.Encoder, "start", start_and_overwrite)
    run_toy(toy.fill(4))
    assert driver.take_faults() == {"pinned memory changes before its upload ends"}


def test_a_worker_that_uses_the_gpu_is_noticed(toy, monkeypatch):
    monkeypatch.setattr("common.transforms.adm_crop", lambda image, size: torch.ones(1, device=DEVICE))
    toy.fill(2).run(device=DEVICE, num_workers=1, status=1)
    assert driver.take_faults() == {"CUDA is used in a forked child"}


def test_a_thread_that_pins_through_the_first_gpu_is_noticed(toy, monkeypatch):
    from common.loop import work

    ahead = work.Prefetcher
    monkeypatch.setattr(work, "Prefetcher", lambda batches, choose_gpu: ahead(batches, lambda: None))
    run_toy(toy.fill(4))
    assert driver.machine.touched == {0, 3}
    driver.machine.touched.clear()


@pytest.mark.parametrize(
    ("upload", "complaint"),
    [
        (lambda compute, tensor: tensor.to(compute.device), "synchronizing CUDA operation"),
        (lambda compute, tensor: tensor.to(compute.device, non_blocking=True) + tensor, "same device"),
    ],
    ids=["a wait", "mixed devices"],
)
def test_a_wrong_upload_is_noticed(toy, monkeypatch, upload, complaint):
    monkeypatch.setattr("common.devices.Compute.upload", upload)
    with pytest.raises(RuntimeError, match=complaint):
        run_toy(toy.fill(4))
