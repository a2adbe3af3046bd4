"""The package, copy and paste, and the examples."""

import os
import re
import shutil
import sys
import sysconfig
import venv
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import datasets
from common.cache.record import VERSION
from examples.extract_own_latents import Encoder
from tests import reference
from tests.support import (
    PHOTO_NAMES,
    PHOTOS,
    ROOT,
    TORCHRUN,
    execute,
    put,
    put_lines,
    run,
    words,
)

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]


def build(source, folder):
    execute(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source)
    return next(folder.glob("featcache-*.whl"))


def tops(wheel):
    return {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}


@pytest.mark.exhaustive(but=["python"])
@pytest.mark.parametrize("launcher", ["python", "torchrun"])
def test_the_installed_package_works_beside_hugging_faces_datasets(tmp_path, models, launcher):
    wheel = build(ROOT, tmp_path)
    assert tops(wheel) == {"featcache"}
    assert (
        zipfile.ZipFile(wheel).read("featcache/extract_vq_codes.py")
        == (ROOT / "extract_vq_codes.py").read_bytes()
    )
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    put(next(tmp_path.glob("env/lib/*/site-packages")) / "libraries.pth", sysconfig.get_path("purelib"))
    execute(*PIP, "--python", python, "install", *OFFLINE, "--ignore-installed", wheel)

    for command in ("sd-attention", "vq-codes", "vae-latents", "text-features"):
        assert f"-m featcache {command}" in execute(
            tmp_path / "env/bin/featcache", command, "--help", cwd=tmp_path
        )
    assert execute(tmp_path / "env/bin/featcache", "--version", cwd=tmp_path) == f"featcache {VERSION}\n"
    flags = words("--image_size=32", data_path=PHOTOS, output="cache", vae=models.vae, device="cpu")
    # This launcher and its ranks are new interpreters, where most tests take forks.
    torchrun = [*TORCHRUN[1:], "--standalone", "--nproc-per-node=2"] * (launcher == "torchrun")
    assert "4 done" in execute(python, *torchrun, "-m", "featcache", "vae-latents", *flags, cwd=tmp_path)
    program = """
import importlib.util, datasets
from featcache.datasets import DDTLatents, InternalData
assert datasets.Dataset.from_dict({"a": [1]})[0] == {"a": 1} and not importlib.util.find_spec("common")
print(len(DDTLatents("cache")), "latents")
"""
    assert "4 latents" in execute(python, "-c", program, cwd=tmp_path)
    assert "0 faults" in execute(tmp_path / "env/bin/featcache", "info", "cache", "--verify", cwd=tmp_path)
    if launcher == "python":
        script = shutil.copy(ROOT / "examples/extract_dinov2_features.py", tmp_path)
        put(tmp_path / "common/__init__.py", "")  # Another project may have that name.
        assert "4 samples" in execute(python, script, *words(data_path=PHOTOS, output="dino"), cwd=tmp_path)


@pytest.mark.exhaustive
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_git_url_gives_the_same_package(tmp_path):
    wheel = build(f"git+file://{ROOT}", tmp_path)
    assert (
        tops(wheel) == {"featcache"} and "featcache/datasets/__init__.py" in zipfile.ZipFile(wheel).namelist()
    )


@pytest.mark.exhaustive(but=["extract_vae_latents.py"])
@pytest.mark.parametrize(
    ("script", "unwanted"),
    [
        (
            "extract_text_features.py",
            ["diffusers", "h5py", "pycocotools", "imagecodecs", "matplotlib", "braceexpand"],
        ),
        (
            "extract_vae_latents.py",
            ["transformers", "ftfy", "h5py", "pycocotools", "imagecodecs", "matplotlib"],
        ),
    ],
)
def test_a_script_with_common_runs_alone_without_the_other_scripts_libraries(
    tmp_path, models, script, unwanted
):
    shutil.copy(ROOT / script, tmp_path)
    shutil.copytree(ROOT / "common", tmp_path / "common")
    shutil.copytree(ROOT / "datasets", tmp_path / "elsewhere" / "my_loaders")
    put(tmp_path / "hide/sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({unwanted}))")
    if "text" in script:
        anno_file = put_lines(tmp_path / "a.jsonl", [{"text": "a cat", "text_fea": "cache/a.pt"}])
        flags, loader = (
            words(anno_file=anno_file, model_path=models.pyramid),
            "PyramidText('../a.jsonl', '..')",
        )
    else:
        flags = words(data_path=PHOTOS, output="cache", vae=models.vae, image_size=32, limit=1)
        loader = "DDTLatents('../cache', allow_partial=True)"
    hidden = os.environ | {"PYTHONPATH": str(tmp_path / "hide")}
    assert "1 done" in execute(sys.executable, script, *flags, cwd=tmp_path, env=hidden)
    program = f"""
import sys
sys.modules.update((name, None) for name in [*{unwanted}, *sys.modules] if name.split(".")[0] in {unwanted})
import my_loaders
data = my_loaders.{loader}
data[0]
print(len(data), "read")
"""
    assert "1 read" in execute(sys.executable, "-c", program, cwd=tmp_path / "elsewhere", fresh=False)


def example(name, status=0, **flags):
    return execute(
        sys.executable, "-m", f"examples.{name}", *words(device="cpu", **flags), cwd=ROOT, status=status
    )


def test_the_dinov2_example_joins_with_latents(tmp_path, models):
    from transformers import AutoImageProcessor, AutoModel

    assert "4 samples" in example("extract_dinov2_features", data_path=PHOTOS, output=tmp_path / "dino")
    flags = {"layout": "webdataset", "vae": models.vae, "image_size": 32, "device": "cpu", "num_workers": 0}
    run("extract_vae_latents", data_path=PHOTOS, output=tmp_path / "latents", **flags)
    data = datasets.ShardDataset([tmp_path / "dino", tmp_path / "latents"])
    batch = data.collate(list(data))
    assert batch["latent"].shape == (4, 4, 4, 4) and batch["label"].tolist() == [0, 1, 2, 2]
    assert batch["crop_top_left"][0].tolist() == [0, 8]  # of the latents, and not at 224 px
    run("extract_vae_latents", "--flip", data_path=PHOTOS, output=tmp_path / "flipped", **flags)
    with pytest.raises(ValueError, match="flipped was made with --flip"):
        datasets.ShardDataset([tmp_path / "dino", tmp_path / "flipped"])
    crop = reference.adm(Image.open(PHOTOS / PHOTO_NAMES[1]), 224)
    processor = AutoImageProcessor.from_pretrained(
        "facebook/dinov2-small", do_resize=False, do_center_crop=False
    )
    with torch.no_grad():
        states = AutoModel.from_pretrained("facebook/dinov2-small")(**processor(crop, return_tensors="pt"))[0]
    np.testing.assert_allclose(batch["patches"][1], states[0, 1:], atol=0.02, rtol=1e-3)


def test_the_example_of_ones_own_model(tmp_path):
    torch.manual_seed(0)
    torch.save((model := Encoder()).state_dict(), tmp_path / "own.pt")
    flags = {
        "data_path": PHOTOS,
        "checkpoint": tmp_path / "own.pt",
        "scale": 2.5,
        "shift": 0.25,
        "image_size": 64,
    }

    def made(name, **more):
        example("extract_own_latents", output=tmp_path / name, **flags | more)
        data = datasets.ShardDataset(tmp_path / name, sample=False)
        return data.collate(list(data))

    batch = made("first")
    top, left = batch["crop_top_left"][0].tolist()
    crop = np.array(Image.open(PHOTOS / PHOTO_NAMES[0]).resize((108, 72), Image.Resampling.BILINEAR))
    pixels = torch.tensor(crop[top : top + 64, left : left + 64]).permute(2, 0, 1)[None] / 127.5 - 1
    torch.testing.assert_close(
        batch["latent"][:1], (model(pixels)[0].detach() - 0.25) * 2.5, atol=2e-3, rtol=0
    )
    torch.testing.assert_close(batch["colour"][:1], pixels.mean((2, 3)))
    assert torch.equal(made("again", num_workers=2, batch_size=1)["crop_top_left"], batch["crop_top_left"])
    assert not torch.equal(made("other", seed=1)["crop_top_left"], batch["crop_top_left"])

    flags["output"] = tmp_path / "first"
    assert "scaling_factor: 2.5 in the cache, 3.0 now" in example(
        "extract_own_latents", 2, **flags | {"scale": 3}
    )
    torch.save(Encoder().state_dict(), tmp_path / "own.pt")
    assert re.search(r"vae: .*own.pt \(fingerprint", example("extract_own_latents", 2, **flags))


def test_the_training_example_learns_on_two_ranks(tmp_path, models):
    data = put(tmp_path / "data_info.json", (ROOT / "examples/captions.json").read_bytes()).parent
    flags = {"layout": "pixart-sigma", "data_path": data, "device": "cpu"}
    run("extract_vae_latents", vae=models.vae, image_root=PHOTOS, image_size=64, **flags)
    run("extract_text_features", model_path=models.t5, **flags)
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
    output = execute(
        *torchrun, "-m", "examples.train_pixart", data, "--resolution=64", "--steps=20", cwd=ROOT
    )
    for rank in "01":
        losses = [float(loss) for loss in re.findall(rf"rank {rank} step \d+ loss (\S+)", output)]
        assert len(losses) == 20 and np.mean(losses[-5:]) < 0.8 * np.mean(losses[:3])
