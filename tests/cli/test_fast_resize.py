"""Which runs resize with torch, and that a cache does not mind."""

import pytest
import torch
from PIL import Image

from common.loop import report as summary
from tests.support import PHOTOS, put, run, snapshot

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="Pillow resizes on this CPU"
)


@pytest.fixture
def extract(tmp_path, models, monkeypatch):
    """Runs a job in this process. It gives what was printed, and whether Pillow resized."""
    for name in ("a", "b"):
        put(tmp_path / f"data/{name}.png", (PHOTOS / "people/astronaut.png").read_bytes())
    output, resize, calls = tmp_path / "out_flip", Image.Image.resize, []
    monkeypatch.setattr(Image.Image, "resize", lambda *given: calls.append(given) or resize(*given))

    def extract(job, *arguments, **flags):
        calls.clear()
        flags |= {"image_size": 16, "device": "cpu", "num_workers": 0}
        if job == "codes":
            script, flags = "extract_vq_codes", flags | {"vq_ckpt": models.vq16, "code_path": output}
        elif job == "attention":
            script, flags = "extract_sd_attention", flags | {"sd_version": models.sd, "cache_dir": output}
            flags["image_size"] = 64
        else:
            script, flags = (
                "extract_vae_latents",
                flags | {"vae": models.vae, "output": output, "layout": job},
            )
        flags["image_root" if job == "attention" else "data_path"] = tmp_path / "data"
        printed = run(script, *arguments, **flags)
        return printed, any(image.size != size for image, size, *_ in calls)

    return extract


@pytest.mark.parametrize("job", ["ddt", "codes", "attention"])
def test_a_layout_with_an_original_keeps_pillow_and_names_the_flag(extract, monkeypatch, job):
    limit = summary._limit
    monkeypatch.setattr(summary, "_SHORT_RUN_SECONDS", 0)
    waiting = summary.Counters(working_seconds=10, input_seconds=9)
    monkeypatch.setattr(summary, "_limit", lambda _, *more: limit(waiting, *more))
    printed, by_pillow = extract(job)
    assert by_pillow and "Input is the limit: pass --fast-resize" in printed
    printed, by_pillow = extract(job, "--overwrite", "--fast-resize")
    assert not by_pillow and "Input is the limit: raise" in printed


@pytest.mark.parametrize(
    ("flags", "by_pillow"),
    [("", False), ("--no-fast", True), ("--raw-pixels", True), ("--fast-resize --no-fast", True)],
)
def test_shards_take_torchs_unless_told(extract, flags, by_pillow):
    assert extract("webdataset", *flags.split())[1] == by_pillow


@pytest.mark.parametrize(
    ("job", "first", "then"), [("ddt", [], ["--fast-resize"]), ("webdataset", ["--no-fast"], [])]
)
def test_the_choice_invalidates_no_cache(tmp_path, extract, job, first, then):
    extract(job, *first)
    before = {path: state for path, state in snapshot(tmp_path).items() if path.suffix in (".pt", ".tar")}
    assert "0 done" in extract(job, *then)[0]
    extract(job, "--check", *then)
    assert before and before.items() <= snapshot(tmp_path).items()
