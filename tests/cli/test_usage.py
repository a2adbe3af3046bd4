"""Help, wrong usage and previews, for all four scripts."""

import os
import sys

import numpy as np
import pytest
from PIL import Image

from tests.shard_runs import caption
from tests.support import PHOTOS, ROOT, execute, put, put_lines, read_maps, run, snapshot

pytestmark = pytest.mark.usefixtures("no_workers")

SCRIPTS = ["extract_vae_latents", "extract_vq_codes", "extract_text_features", "extract_sd_attention"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_shows_a_command_and_imports_nothing_heavy(tmp_path, script):
    output = execute(sys.executable, "-X", "importtime", ROOT / f"{script}.py", "--help", cwd=tmp_path)
    imported = {
        line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")
    }
    assert "typer" in imported and not imported & {"torch", "numpy", "diffusers", "transformers"}
    assert f"{script}.py \\" in output or f"{script}.py --" in output
    assert "<bool>" not in output and "|pixart" not in output


@pytest.mark.parametrize(
    ("script", "command", "message"),
    [
        (0, "--data-path nowhere", "nowhere does not exist"),
        (0, "--data-path empty --vae {vae}", "No images in"),
        (0, "--data-path {photos} --vae ./nowhere", "does not exist"),
        (0, "--data-path {photos} --vae {vae} --image-size 100", "multiple of 8"),
        (0, "--data-path {photos} --vae {t5}", "Give one of: AutoencoderKL"),
        (0, "--data-path {photos} --vae {vae} --output {photos}/cache", "lies inside, the input"),
        (0, "--data-path {photos} --vae {vae} --output junk.jsonl", "is a file"),
        (0, "--data-path {photos} --vae {vae} --output out --device tpu", "not a device"),
        (0, "--data-path {photos} --vae {vae} --output out --device cuda:99", "no such device"),
        (0, "--data-path {photos} --vae {vae} --output out --preview a.png", "no finished item"),
        (0, "--data-path {photos} --vae {vae} --output out --clean-list a.json", "needs a list"),
        (0, "--data-path {photos} --multi-scale", "--multi-scale needs"),
        (
            0,
            "--data-path empty --vae {vae} --multi-scale --layout pixart-sigma --image-size 64",
            "no buckets",
        ),
        (0, "--data-path {photos} --shard 2/2", "count from 0"),
        (0, "--data-path {photos} --shard half", "I/N"),
        (0, "--data-path {photos} --check --overwrite", "do not go together"),
        (0, "--data-path empty --vae {vae} --layout pixart-sigma", "data_info.json"),
        (0, "--data-path no*.tar --output out --vae {vae} --layout webdataset", "No file matches"),
        (1, "--data-path empty --code-path flip --dataset t2i_image", "No .jsonl files"),
        (1, "--data-path {photos} --code-path flip --vq-ckpt none.pt", "none.pt does not exist"),
        (1, "--data-path {photos} --code-path flip --image-size 100", "multiple of 16"),
        (2, "--model-path {t5}", "needs --anno-file"),
        (2, "--model-path {t5} --anno-file none.jsonl", "Cannot read the list none.jsonl"),
        (2, "--model-path {t5} --anno-file junk.jsonl", "has no weights in text_encoder_2"),
        (2, "--model-path {pyramid} --anno-file junk.jsonl", "No row can be used"),
        (3, "--image-root nowhere", "--image-root"),
        (3, "--image-root {photos} --annotations junk.jsonl --sd-version {sd}", "line 1: not valid JSON"),
    ],
)
def test_wrong_usage_gets_a_line_or_two(tmp_path, monkeypatch, models, script, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    put(tmp_path / "junk.jsonl", "path,caption\n")
    places = {name: getattr(models, name) for name in ("vae", "t5", "pyramid", "sd") if name in command}
    output = run(
        SCRIPTS[script], *(word.format(photos=PHOTOS, **places) for word in command.split()), status=2
    )
    assert message in output and len(output.splitlines()) <= 2


def test_a_model_that_cannot_be_fetched(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    output = execute(
        sys.executable, ROOT / "extract_vae_latents.py", "--data-path", PHOTOS, env=offline, status=2
    )
    assert "stabilityai/sd-vae-ft-ema" in output and len(output.splitlines()) <= 2


@pytest.fixture
def drawn(monkeypatch):
    """The figures that are saved."""
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or save(self, *a, **k))
    return figures


@pytest.mark.parametrize("kind", ["ddt", "webdataset", "codes", "attention", "text"])
def test_previews_are_drawn_from_the_disk_and_own_up_to_stand_ins(tmp_path, models, drawn, kind):
    cache, images = tmp_path / "cache", {"image_size": 64, "limit": 2}
    if kind == "codes":
        script, flags = 1, {"data_path": PHOTOS, "code_path": cache, "vq_ckpt": models.vq16, **images}
    elif kind == "attention":
        script, flags = 3, {"image_root": PHOTOS, "cache_dir": cache, "sd_version": models.sd, **images}
    elif kind == "text":
        rows = [{"text": "cat " * words, "text_fea": f"{words}.pt"} for words in (1, 2, 3, 50)]
        script, flags = (
            2,
            {
                "anno_file": put_lines(tmp_path / "a.jsonl", rows),
                "model_path": models.pyramid,
                "output": cache,
                "max_length": 32,
            },
        )
    else:
        script, flags = 0, {"data_path": PHOTOS, "output": cache, "vae": models.vae, "layout": kind, **images}
    run(SCRIPTS[script], **flags)
    before = snapshot(cache)
    run(SCRIPTS[script], preview=tmp_path / "sheet.png", **flags)
    assert snapshot(cache) == before and Image.open(tmp_path / "sheet.png").width >= 900
    (figure,) = drawn
    assert "STAND-IN" in figure.get_suptitle()
    titles = [axes.get_title() for axes in figure.axes]
    if kind == "text":
        assert "4 cached captions" in titles[0] and "25.0% truncated" in titles[0]
    elif kind == "attention":
        stored = read_maps(cache)[titles[0]]
        assert any(np.array_equal(figure.axes[1].images[1].get_array().ravel(), row) for row in stored)
    else:
        crop, decoded = (axes.images[0].get_array().astype(float) for axes in figure.axes[1:3])
        assert (
            crop.shape == (64, 64, 3)
            and f"PSNR {20 * np.log10(255 / np.sqrt(np.mean((crop - decoded) ** 2))):.1f} dB" in titles[2]
        )


def test_a_preview_of_one_shard_shows_samples_from_all_over_with_their_captions(shards, drawn, monkeypatch):
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 1000)
    shards.photos(range(20)), shards.latents("photos"), shards.text("photos")
    shards.latents("photos", preview="a.png"), shards.text("photos", preview="b.png")
    shown = [axes.get_title().splitlines()[:2] for axes in drawn[0].axes[::3]]
    numbers = [int(name[-4:]) for name, _ in shown]
    assert [text for _, text in shown] == list(map(caption, numbers)) and max(numbers) - min(numbers) > 10
    assert drawn[1].get_supxlabel().splitlines() == list(map(caption, numbers))
    assert "20 cached captions" in drawn[1].axes[0].get_title()
