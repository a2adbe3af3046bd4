"""--layout musubi on a GPU, in its default types, against float32 on the CPU."""

from functools import partial
from pathlib import Path

import pytest

from tests import clips
from tests.gpu.harness import DEVICE, run_on_cpu, run_on_last_gpu
from tests.musubi_runs import error, names, photo, read, write_toml
from tests.support import put, run


def assert_alike(script, on_gpu, dataset, limit, *arguments, **flags):
    flags |= {"layout": "musubi", "data_path": "dataset.toml", "batch_size": 1}
    for side, runner in {"cpu": run_on_cpu, "gpu": on_gpu}.items():
        write_toml(*(dataset | {"cache_directory": f"{side}/{number}"} for number in range(2)))
        runner(script, *arguments, **flags)
    assert names("gpu/1") == names("cpu/1") != []
    for name in names("cpu/1"):
        (ours, _), (exact, _) = (read(f"{side}/1/{name}") for side in ("gpu", "cpu"))
        assert ours.keys() == exact.keys()
        assert max(error(ours[key], exact[key]) for key in exact) < limit


@pytest.mark.exhaustive(but=["Wan2.1-I2V"])
@pytest.mark.parametrize("kind", ["Wan2.1-I2V", "QwenImageEditPlus", "Flux2", "ZImage"])
def test_both_scripts(tmp_path, monkeypatch, stand_in, kind):
    monkeypatch.chdir(tmp_path)
    dataset = {"image_directory": "data", "enable_bucket": True, "bucket_no_upscale": True}
    if kind.startswith("Wan"):
        clips.make(Path("data/a.mp4"), frames=5), put(Path("data/a.txt"), "a cat")
        dataset = {"video_directory": "data", "target_frames": [5]}
    else:
        photo("data/a.png", 0, (16, 16)), photo("controls/a.png", 1, (32, 16), None)
        dataset |= {} if kind == "ZImage" else {"control_directory": "controls", "no_resize_control": True}
    # The kernels have their own tests, and would take the simulation long here.
    assert_alike("extract_vae_latents", run_on_last_gpu, dataset, 0.02, "--no-fast", vae=stand_in(kind))
    # An editor runs the pipeline's own encode_prompt, which waits for the device.
    on_gpu = partial(run, device=DEVICE) if "Edit" in kind else run_on_last_gpu
    rounding = 0.15 if kind == "Flux2" else 0.05  # Its random weights magnify it, over 30 layers.
    assert_alike("extract_text_features", on_gpu, dataset, rounding, model_path=stand_in(kind))
