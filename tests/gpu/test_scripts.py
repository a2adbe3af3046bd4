"""Whole runs on a GPU, in its default types, against float32 on the CPU."""

import io
import json
from functools import partial

import diffusers
import numpy as np
import pytest
import torch

from benchmarks import _inputs
from benchmarks._server import serving
from common import libraries
from common.models import llamagen
from tests.gpu import harness
from tests.support import PHOTO_NAMES, PHOTOS, ROOT, put, put_lines, put_tar, read_maps, tar_members

real_gpu = pytest.mark.real_gpu


def error(ours, exact):
    return harness.error(torch.as_tensor(ours), torch.as_tensor(exact))


def on_both(script, tmp_path, output_flag, *arguments, fast=True, **flags):
    harness.run_on_cpu(script, *arguments, **{output_flag: tmp_path / "cpu"}, **flags)
    flags = {"batch_size": 2, output_flag: tmp_path / "gpu"} | flags
    output = harness.run_on_last_gpu(script, *arguments, **flags)
    assert not fast or ("fast path (" in output and "plain PyTorch" not in output), output
    return output


def vae(models, kind, size):
    """The interpreter runs a program for each group of a norm, so a tiny model has only two."""
    groups = {"norm_num_groups": 2} if size == "tiny" and kind in ("sd", "flux", "flux2") else {}
    return models.make("vae", f"{size}-{kind}-for-a-gpu", kind, size=size, **groups)


def shard_arrays(cache, suffix=".latent.npy"):
    members = sorted(pair for tar in cache.glob("*.tar") for pair in tar_members(tar).items())
    return np.concatenate([np.load(io.BytesIO(data)) for name, data in members if name.endswith(suffix)])


@pytest.mark.parametrize(("size", "side"), [("tiny", 16), pytest.param("real", 128, marks=real_gpu)])
def test_latents(tmp_path, models, size, side):
    flags = {"data_path": PHOTOS, "vae": vae(models, "sd", size), "image_size": side}
    assert " in fp16" in on_both("extract_vae_latents", tmp_path, "output", **flags)
    for name in PHOTO_NAMES:
        assert error(*(torch.load(tmp_path / side / f"{name}.pt")["mean"] for side in ("gpu", "cpu"))) < 1e-2


def test_repa_stores_a_feature_from_the_host_beside_one_from_the_gpu(tmp_path, models):
    flags = {"data_path": PHOTOS, "vae": models.make("vae", "dc", "dc"), "image_size": 16, "layout": "repa"}
    on_both("extract_vae_latents", tmp_path, "output", fast=False, **flags)
    ours, exact = ([*sorted((tmp_path / side).glob("[iv]*/*/*"))] for side in ("gpu", "cpu"))
    assert len(ours) == 8
    assert [path.read_bytes() for path in ours[:4]] == [path.read_bytes() for path in exact[:4]]
    assert error(*(np.stack(list(map(np.load, paths[4:]))) for paths in (ours, exact))) < 1e-2


@pytest.mark.exhaustive(but=["dc", "qwen-tiny"])
@pytest.mark.parametrize(
    ("kind", "size", "side", "dtype", "fast"),
    [
        ("flux", "tiny", 8, "fp16", True),
        ("flux2", "tiny", 16, "fp16", True),
        ("dc", "tiny", 16, "fp32", False),
        ("qwen", "tiny", 16, "fp16", True),
        ("qwen2.1", "tiny", 32, "fp16", False),
        ("hunyuan-image", "tiny", 64, "fp16", False),
        pytest.param("qwen", "real", 64, "fp16", True, marks=real_gpu),
    ],
)
def test_every_family_for_images(tmp_path, models, kind, size, side, dtype, fast):
    for name in ("chelsea", "coffee"):
        put(tmp_path / f"photos/{name}.png", next(PHOTOS.glob(f"*/{name}.png")).read_bytes())
    flags = {"vae": vae(models, kind, size), "layout": "webdataset"}
    flags |= {"data_path": tmp_path / "photos", "image_size": side, "batch_size": 1}
    output = on_both("extract_vae_latents", tmp_path, "output", fast=fast, **flags)
    assert f" in {dtype}" in output
    assert error(shard_arrays(tmp_path / "gpu"), shard_arrays(tmp_path / "cpu")) < 2e-2


@pytest.mark.exhaustive(but=["wan", "hunyuan", "cogvideox"])
@pytest.mark.parametrize(
    ("kind", "side", "fast"),
    [
        ("wan", 16, True),
        ("wan2.2", 16, True),
        ("hunyuan", 16, True),
        ("cogvideox", 16, False),
        ("ltx", 32, False),
        ("ltx2", 32, False),
        ("hunyuan1.5", 32, True),
    ],
)
def test_every_family_for_clips(tmp_path, models, kind, side, fast):
    pytest.importorskip("av")
    for number in range(2):
        put(tmp_path / f"clips/{number}.mp4", _inputs.clip(number, (9, 32, 32)))
    flags = {"vae": models.make("vae", f"tiny-{kind}", kind), "layout": "webdataset", "batch_size": 1}
    flags |= {"data_path": tmp_path / "clips", "frames": 9, "image_size": side}
    on_both("extract_vae_latents", tmp_path, "output", fast=fast, **flags)
    assert error(shard_arrays(tmp_path / "gpu"), shard_arrays(tmp_path / "cpu")) < 2e-2


@pytest.mark.exhaustive(but=["Wan2.1-I2V"])
@pytest.mark.parametrize("kind", ["Wan2.1-I2V", "Wan2.2-TI2V", "HunyuanVideo15-I2V", "CogVideoX1.5-I2V"])
def test_the_conditions_of_several_clips(tmp_path, stand_in, kind):
    pytest.importorskip("av")
    put(tmp_path / "clips/0.mp4", _inputs.clip(0, (12, 32, 32)))
    flags = {"vae": stand_in(kind), "layout": "webdataset", "batch_size": 1, "clips": 2, "image_size": 16}
    flags |= {"data_path": tmp_path / "clips", "frames": 9 if "Cog" in kind else 5}
    on_both("extract_vae_latents", tmp_path, "output", "--image-to-video", fast="Cog" not in kind, **flags)
    for name in ["latent", "condition", *["image_embeds"] * kind.startswith(("Wan2.1", "Hunyuan"))]:
        assert error(*(shard_arrays(tmp_path / side, f".{name}.npy") for side in ("gpu", "cpu"))) < 2e-2


def test_tars_from_a_server(tmp_path, models):
    for number in range(3):
        put_tar(tmp_path / f"data/{number}.tar", {f"{number}.jpg": _inputs.photo(number)})
    flags = {"vae": models.make("vae", "dc", "dc"), "layout": "webdataset", "image_size": 16, "batch_size": 1}
    with serving(tmp_path / "data") as server:
        on_both(
            "extract_vae_latents", tmp_path, "output", fast=False, data_path=f"{server.url}/*.tar", **flags
        )
    assert len(list(tmp_path.glob("gpu/*.tar"))) == 3
    assert error(shard_arrays(tmp_path / "gpu"), shard_arrays(tmp_path / "cpu")) < 1e-2


def codes(folder):
    return np.stack([np.load(path) for path in sorted(folder.glob("*_codes/*.npy"))])


def test_codes_of_a_shallow_tokenizer(tmp_path, monkeypatch):
    """LlamaGen's own would take Triton's interpreter minutes, as it runs a program for each of 32 groups."""
    monkeypatch.setattr(diffusers, "VQModel", partial(diffusers.VQModel, norm_num_groups=2))
    monkeypatch.setitem(llamagen._WIDTHS, "VQ-16", (128, 128))
    torch.manual_seed(0)
    weights = llamagen._build((128, 128), 64, 8).state_dict()
    renamed = {name.replace("down_blocks", "conv_blocks"): weight for name, weight in weights.items()}
    torch.save({"model": renamed}, tmp_path / "vq.pt")
    flags = {
        "vq_ckpt": tmp_path / "vq.pt",
        "codebook_size": 64,
        "image_size": 16,
        "limit": 2,
        "batch_size": 1,
    }
    output = on_both("extract_vq_codes", tmp_path, "code_path", data_path=PHOTOS, **flags)
    is_hopper = torch.cuda.get_device_capability(harness.DEVICE) == (9, 0)
    assert ("fused convolutions" in output) == (is_hopper and not libraries.is_older("triton", "3.6"))
    assert len(np.unique(codes(tmp_path / "cpu"))) > 8
    assert (codes(tmp_path / "gpu") == codes(tmp_path / "cpu")).mean() > 0.95


@real_gpu
def test_codes_equal_llamagens(tmp_path, models):
    flags = {"data_path": PHOTOS, "code_path": tmp_path, "vq_ckpt": models.vq16, "batch_size": 2}
    assert "plain PyTorch" not in harness.run_on_last_gpu("extract_vq_codes", **flags)
    assert (codes(tmp_path) == np.load(ROOT / "tests/data/llamagen_codes.npz")["vq16_flip"]).mean() > 0.98


CAPTIONS = [*(f"a cat sat {number}" for number in range(4)), *("a dog runs " * n for n in (9, 20, 60, 70))]


@pytest.mark.parametrize(("name", "padding"), [("pyramid_flux", "encode"), ("pyramid_mmdit", "zero")])
def test_pyramid_text(tmp_path, models, name, padding):
    rows = [{"text": text, "text_fea": f"{n}.pt"} for n, text in enumerate(CAPTIONS)]
    flags = {"model_path": models.make("pyramid", name, name), "model_name": name, "padding": padding}
    on_both(
        "extract_text_features", tmp_path, "output", anno_file=put_lines(tmp_path / "a.jsonl", rows), **flags
    )
    for n in range(len(rows)):
        ours, exact = (torch.load(tmp_path / side / f"{n}.pt") for side in ("gpu", "cpu"))
        assert ours["prompt_embed"].dtype == harness.text_dtype()
        assert all(error(ours[key], exact[key]) < 0.08 for key in exact)


def test_sigma_text_in_fp16(tmp_path, models):
    rows = [{"path": f"{n}.png", "prompt": text, "ratio": 1} for n, text in enumerate(CAPTIONS)]
    data = put(tmp_path / "InternData/data_info.json", json.dumps(rows)).parent
    flags = {"layout": "pixart-sigma", "data_path": data, "model_path": models.t5}
    assert " in fp16" in on_both("extract_text_features", tmp_path, "output", **flags)
    for n in range(len(rows)):
        ours, exact = (np.load(tmp_path / side / f"caption_features_new/{n}.npz") for side in ("gpu", "cpu"))
        assert error(ours["caption_feature"], exact["caption_feature"]) < 1e-2


@pytest.mark.parametrize("side", [64, pytest.param(256, marks=real_gpu)])
def test_attention(tmp_path, models, side):
    flags = {"image_root": PHOTOS, "sd_version": models.sd, "image_size": side, "limit": 2, "batch_size": 1}
    assert "Attention maps: fast path" in on_both("extract_sd_attention", tmp_path, "cache_dir", **flags)
    ours, exact = read_maps(tmp_path / "gpu"), read_maps(tmp_path / "cpu")
    assert len(exact) == 2 and max(error(ours[name], exact[name]) for name in exact) < 0.05
