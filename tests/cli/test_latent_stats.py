"""--stats, against latents that diffusers samples."""

import json
import shutil

import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from PIL import Image

from tests import clips, reference
from tests.support import image_bytes, noise, put, run, snapshot

pytestmark = pytest.mark.usefixtures("no_workers")

COUNT = 3


@pytest.fixture
def flags(tmp_path, models):
    for number in range(COUNT):
        put(tmp_path / f"InternImgs/a/{number}.png", image_bytes(noise(number, 16, 16) // (1 + 3 * number)))
    rows = [{"path": f"a/{number}.png", "prompt": "a cat", "ratio": 1} for number in range(COUNT)]
    put(tmp_path / "InternData/data_info.json", json.dumps(rows))
    places = {"data_path": tmp_path / "InternImgs", "output": tmp_path / "cache", "vae": models.vae}
    return places | {"image_size": 16, "device": "cpu", "num_workers": 0}


def latents(*arguments, **flags):
    return run("extract_vae_latents", *arguments, **flags)


def assert_describes(path, posteriors):
    generator = torch.Generator().manual_seed(0)
    draws = torch.cat(
        [each.sample(generator)[0].flatten(1) for each in posteriors for _ in range(4000)], dim=1
    )
    result = json.loads(path.read_text())
    assert list(result) == ["count", "mean", "std"] and result["count"] == len(posteriors)
    torch.testing.assert_close(torch.tensor(result["std"]), draws.std(1), atol=0, rtol=0.015)
    means = torch.cat([each.mean[0].flatten(1) for each in posteriors], dim=1).mean(1)
    torch.testing.assert_close(torch.tensor(result["mean"]), means, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", ["ddt", "repa", "pixart-sigma", "webdataset"])
def test_every_layout_gives_the_statistics_of_sampled_latents(tmp_path, flags, layout):
    images = [Image.open(path) for path in flags["data_path"].glob("a/*")]
    flags |= {"layout": layout} | ({"data_path": tmp_path / "InternData"} if "pixart" in layout else {})
    latents(**flags)
    before = snapshot(flags["output"])
    for _ in range(2):  # it may replace its own file
        assert "from 3 latents" in latents(stats=tmp_path / "stats.json", **flags)
    assert snapshot(flags["output"]) == before
    vae = AutoencoderKL.from_pretrained(flags["vae"]).requires_grad_(False)
    assert_describes(
        tmp_path / "stats.json", [vae.encode(reference.tensor(each)).latent_dist for each in images]
    )


def test_a_deterministic_autoencoder_has_the_spread_of_its_means(tmp_path, flags, models):
    flags["vae"] = models.make("vae", "dc", "dc")
    latents(**flags)
    latents(stats=tmp_path / "stats.json", **flags)
    means = torch.cat([torch.load(path)["mean"].flatten(1) for path in flags["output"].glob("a/*")], dim=1)
    result = torch.tensor(json.loads((tmp_path / "stats.json").read_text())["std"])
    torch.testing.assert_close(result, means.float().std(1, correction=0))


def test_a_clip_weighs_by_its_cells(tmp_path, flags, models):
    pytest.importorskip("av")
    shutil.rmtree(flags["data_path"])
    clip = clips.make(flags["data_path"] / "clip.mkv", "-c:v ffv1 -pix_fmt bgr0", frames=9, size="16x16")
    put(flags["data_path"] / "still.png", image_bytes(noise(0, 16, 16)))
    flags |= {"layout": "webdataset", "frames": 9, "vae": models.make("vae", "wan", "wan")}
    latents(**flags)
    latents(stats=tmp_path / "stats.json", **flags)
    vae = AutoencoderKLWan.from_pretrained(flags["vae"]).requires_grad_(False)
    pixels = [
        torch.tensor(frames) / 127.5 - 1 for frames in (clips.shown(clip, 16, 16), noise(0, 16, 16)[None])
    ]
    posteriors = [vae.encode(frames.permute(3, 0, 1, 2)[None]).latent_dist for frames in pixels]
    assert_describes(tmp_path / "stats.json", posteriors)


def test_wrong_usage_writes_nothing(tmp_path, flags):
    stats, a_list = tmp_path / "stats.json", tmp_path / "InternData/data_info.json"
    before = snapshot(tmp_path)
    assert "Run without --stats first" in latents(stats=stats, status=2, **flags)
    assert "reads the cache and stops" in latents("--overwrite", stats=stats, status=2, **flags)
    assert "ends in .json" in latents(stats=tmp_path / "stats.npy", status=2, **flags)
    assert "holds something else" in latents(stats=a_list, status=2, **flags)
    assert snapshot(tmp_path) == before
    latents(limit=2, **flags)
    output = latents(stats=stats, **flags)
    assert "only 2 of 3" in output and json.loads(stats.read_text())["count"] == 2
