"""The benchmarks run and their arithmetic is right. Nothing here depends on how fast anything is."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from benchmarks import _inputs, _outputs, clips, decoding, memory, rows, speed, unread_layers
from benchmarks._clock import Clock
from benchmarks._costs import costs
from benchmarks._jobs import JOBS
from benchmarks._processes import ROOT
from benchmarks._scripts import LATENTS, path_flags
from tests.fork_server import Fork

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc"),
]


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)  # It would wait for the writes of all other tests.


@pytest.fixture
def forked(monkeypatch):
    """The benchmark's programs come from the fork server."""

    @contextlib.contextmanager
    def start(command, cwd, env, stdout, stderr):
        yield Fork(command, env, cwd, [stdout.fileno(), stderr.fileno()])

    module = SimpleNamespace(Popen=start, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setattr("benchmarks._processes.subprocess", module)


def test_speed_runs_both_sides_finds_them_equal_and_cleans_up(tmp_path, capsys, forked):
    speed.main(["t5-zero"], "tiny", model_alone=True, folder=tmp_path)
    printed = capsys.readouterr().out
    lines = [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("|")]
    [row] = [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]
    ours, baseline, alone = (
        float(row[key].replace(",", "")) for key in ("ours", "baseline", "our model alone")
    )
    assert float(row["ratio"][:-1]) == pytest.approx(ours / baseline, rel=0.02, abs=0.01)
    assert float(row["of the model's rate"][:-1]) == pytest.approx(100 * ours / alone, rel=0.02, abs=1)
    assert float(row["difference"]) < 1e-5
    assert not list(tmp_path.iterdir())


def test_clips_times_every_side(capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.clips._CASES", [(1, 48, 64, 10)])
    monkeypatch.setattr("benchmarks.clips._CLIP", (5, 16, 16))
    clips.main(rounds=1)
    [row] = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if "48p" in line]
    assert float(row[-1][:-1]) == pytest.approx(float(row[3]) / float(row[2]), rel=0.03)


def test_decoding_times_both_resizes(capsys, monkeypatch):
    monkeypatch.setattr(decoding, "_CASES", [((200, 150), 64)])
    decoding.main(rounds=1)
    table = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if "200 × 150" in line]
    assert [row[1] for row in table] == ["square, 64", "bucket, 64", "64", "64"]
    for _, _, bucket, area, share in table[2:]:
        assert float(share[:-1]) == pytest.approx(float(area) / float(bucket), rel=0.03)
    for _, _, plain, _, _, fast, ratio, *_ in table[:2]:
        assert float(ratio[:-1]) == pytest.approx(float(plain) / float(fast), rel=0.03)


def test_unread_layers_are_a_quarter_of_the_layers_memory(capsys):
    unread_layers.main("tiny", rounds=1)
    table = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if "| Flux2" in line]
    assert [row[1] for row in table] == ["30 of 40", "27 of 36"]
    for *_, sizes in table:
        kept, whole = map(float, sizes.split(" of "))
        assert kept / whole == pytest.approx(0.75, abs=0.01)


def test_memory_is_counted_for_both_passes_and_a_still_is_cheaper(capsys):
    memory.main(["hunyuan"])
    clip, still = (
        line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if "| Hunyuan" in line
    )
    assert float(clip[2]) < 20 < float(clip[3]) and float(still[3][:-1]) > 2.5


def test_rows_compares_what_the_transformer_reads(tmp_path, capsys, forked):
    rows.main(ROOT, ["HunyuanImage"], "tiny", rounds=1, folder=tmp_path)
    [row] = (line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if "| Hunyuan" in line)
    assert float(row[4]) < 1e-5 and not list(tmp_path.iterdir())


def test_a_model_that_costs_nothing_runs_through_the_other_checkout_s_script_and_layout(tmp_path, models):
    other, cache = tmp_path / "other", tmp_path / "cache"
    shutil.copytree(ROOT / "common", other / "common")
    shutil.copy(ROOT / f"{LATENTS}.py", other / "extract_elsewhere.py")
    images = _inputs.write_folder(tmp_path / "images", ".JPEG", 7, _inputs.plain_image)
    flags = [*path_flags(LATENTS, models.vae, images, cache), "--image-size=8"]
    runs = costs(other, "extract_elsewhere", {"mean": (4, 9, 9)}, 4, [[*flags, "--limit=2"], flags, flags])
    assert [run.items for run in runs] == [2, 2 + 5, 0]  # The second run compares the first two again.
    assert [torch.load(path)["mean"].shape for path in cache.glob("*/*.pt")] == [(4, 9, 9)] * 7


@pytest.mark.parametrize(("batch", "untimed"), [(1, 16), (4, 16), (7, 21), (40, 40)])
def test_the_clock_starts_at_the_first_whole_batch_after_the_warm_up(batch, untimed, capsys, monkeypatch):
    clock = Clock(warm_up=16)
    for done in range(0, 100, batch):
        monkeypatch.setattr("benchmarks._clock.now", lambda done=done: done)
        clock.before_batch(batch)
    clock.report()
    assert f'"started": {untimed}, "untimed": {untimed},' in capsys.readouterr().out


def test_captions_are_distinct_and_sorting_by_length_keeps_the_warm_up_first():
    warm_up, timed = JOBS["t5-zero"].gpu.ours
    captions = [_inputs.caption(index, warm_up) for index in range(warm_up + timed)]
    assert len(set(captions)) == len(captions)
    assert min(map(len, captions[:warm_up])) > max(map(len, captions[warm_up:]))
    assert sum(len(caption.split()) + 1 for caption in captions[warm_up:]) / timed == pytest.approx(32, abs=1)


def test_plain_images_decode_to_distinct_pixels():
    files = [_inputs.plain_image(index, file_bytes=2000) for index in range(300)]
    assert {len(data) for data in files} == {2000}
    assert len({Image.open(io.BytesIO(data)).tobytes() for data in files}) == 300


@pytest.mark.parametrize("setting", ["gpu", "cpu", "tiny"])
def test_ours_covers_the_baseline_s_items(setting):
    sizes = [getattr(job, setting) for job in JOBS.values()]
    assert all(sum(size.ours) >= sum(size.baseline) for size in sizes)


def test_difference_is_the_worst_tensor_s():
    reference = {"values": torch.tensor([3.0, 4.0]), "codes": torch.arange(4)}
    assert _outputs.difference(reference | {"values": torch.tensor([3.0, 4.5])}, reference) == 0.1
    assert _outputs.difference(reference | {"codes": torch.tensor([0, 1, 2, 9])}, reference) == 0.25
