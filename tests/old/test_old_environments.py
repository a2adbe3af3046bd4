"""The scripts and loaders on the oldest Python and libraries that they support. Run `make test-old`."""

import argparse
import contextlib
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from examples import stand_in_pipelines
from tests import clips, published_tokens, servers
from tests.musubi_runs import photo, write_toml
from tests.released import caches
from tests.support import ROOT, execute, put, read_maps, run, tar_members, visible_files

pytestmark = pytest.mark.skipif("OLD_ENVS" not in os.environ, reason="run `make test-old`")

SCRIPTS, LOADERS = (
    Path(os.environ.get("OLD_ENVS", ""), name, "bin/python") for name in ("scripts", "loaders")
)
FOUND = os.environ | {"PYTHONPATH": str(ROOT)}

_IMAGES = "extract_vae_latents --data-path data/InternImgs --image-size 32"
_SHARDS = "extract_vae_latents --layout webdataset --vae models/sd/vae --image-size 32"
JOBS = {name: command for name, (_, command) in caches.JOBS.items()} | {
    "single-file": f"{_IMAGES} --vae extra/vae.ckpt --vae-config models/sd/vae --output caches/single-file",
    "published-t5": "extract_text_features --layout webdataset --data-path data/tars"
    " --model-path google/flan-t5-small --output caches/published-t5",
    "repa": f"{_IMAGES} --layout repa --vae models/sd/vae --output caches/repa",
    "parquet": f"{_SHARDS} --data-path extra/table.parquet --output caches/parquet",
    "video": "extract_vae_latents --layout webdataset --data-path extra/clips --vae extra/cogvideox"
    " --frames 9 --size 32x64 --output caches/video",
    "pipeline": "extract_text_features --layout webdataset --data-path data/tars --model-path extra/flux"
    " --pipeline --output caches/pipeline",
    "musubi": "extract_vae_latents --layout musubi --data-path extra/dataset.toml --vae extra/flux/vae",
}
REFUSALS = {
    f"{_IMAGES} --vae extra/flux2 --output refused/flux2": "needs diffusers 0.36 or later, and this is 0.31",
    f"{_IMAGES} --vae extra/gap --output refused/gap": "decoder.conv_in.bias",
    f"{_IMAGES} --vae extra/cut.ckpt --output refused/cut": "truncated or damaged",
    f"{_IMAGES} --vae models/sd/vae --layout dit": "'dit' is not one of",
    "extract_text_features --layout webdataset --data-path data/tars --model-path extra/t5-gap"
    " --output refused/t5-gap": "weights lack",
    JOBS["pyramid"]
    .replace("models/flux", "extra/new-clip")
    .replace("caches", "refused"): "too old to read it",
}
PREVIEWS = [f"{JOBS[job]} --preview {job}.png" for job in ("ddt", "pyramid", "vq", "attention")]
STATISTICS = f"{JOBS['ddt']} --stats stats.json"


def write_extra_inputs(folder, models):
    weights = safetensors.torch.load_file(folder / "models/sd/vae/diffusion_pytorch_model.safetensors")
    shutil.copytree(models.make("vae", "flux2", "flux2"), folder / "extra/flux2")
    torch.save({"state_dict": weights, "args": argparse.Namespace(rate=1)}, folder / "extra/vae.ckpt")
    put(folder / "extra/cut.ckpt", (folder / "extra/vae.ckpt").read_bytes()[:5000])
    for name, model in (("gap", "sd/vae"), ("t5-gap", "t5")):
        [path] = shutil.copytree(folder / "models" / model, folder / "extra" / name).glob("*.safetensors")
        tensors = sorted(safetensors.torch.load(path.read_bytes()).items())
        safetensors.torch.save_file(dict(tensors[1:]), path, {"format": "pt"})
    image = (folder / "data/InternImgs/cat/a.png").read_bytes()
    pq.write_table(
        pa.table({"image": [{"bytes": image, "path": "a.png"}], "text": ["a cat"]}),
        folder / "extra/table.parquet",
    )
    (folder / "extra/clips").mkdir()
    clips.make(folder / "extra/clips/a.mkv", "-c:v ffv1 -pix_fmt bgr0", frames=9, size="64x32")
    shutil.copytree(models.make("vae", "cogvideox", "cogvideox"), folder / "extra/cogvideox")
    stand_in_pipelines.pipeline(folder / "extra/flux", "Flux")
    photo(folder / "extra/captioned/a.png", size=(100, 70))
    dataset = {"image_directory": "extra/captioned", "cache_directory": "caches/musubi"}
    write_toml(dataset, path=folder / "extra/dataset.toml")
    shutil.copytree(folder / "models/flux", folder / "extra/new-clip")
    for model in ("models/sd", "models/flux", "extra/flux"):
        name_as_published(folder / model / "text_encoder/model.safetensors")


def name_as_published(clip):
    """transformers 5 saves a CLIP without the prefix that version 4 needs, and that published ones have."""
    tensors = safetensors.torch.load(clip.read_bytes())
    renamed = {f"text_model.{name.removeprefix('text_model.')}": value for name, value in tensors.items()}
    safetensors.torch.save_file(renamed, clip, {"format": "pt"})


def run_old(folder, commands):
    put(folder / "commands.json", json.dumps(commands))
    subprocess.run(
        [SCRIPTS, ROOT / "tests/old/run_commands.py"], cwd=folder, env=FOUND, check=True, timeout=900
    )
    return json.loads((folder / "results.json").read_text())


@contextlib.contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


@pytest.fixture(scope="module")
def sides(tmp_path_factory, models):
    """Every job, done from nothing in this environment and in the old one."""
    new = caches.unpack(tmp_path_factory.mktemp("new"))
    shutil.rmtree(new / "caches")
    write_extra_inputs(new, models)
    old = shutil.copytree(new, tmp_path_factory.mktemp("old"), dirs_exist_ok=True)
    results = run_old(old, [*JOBS.values(), *REFUSALS, *PREVIEWS, STATISTICS])
    with inside(new):
        for command in JOBS.values():
            run(*command.split(), device="cpu")
    return SimpleNamespace(new=new, old=old, results=results)


def arrays(name, content):
    if name.endswith((".pt", ".pth")):
        return {f"{name} {key}": value.numpy() for key, value in torch.load(io.BytesIO(content)).items()}
    if name.endswith(".safetensors"):
        return {f"{name} {key}": value.numpy() for key, value in safetensors.torch.load(content).items()}
    if name.endswith(".npz"):
        return {f"{name} {key}": value for key, value in np.load(io.BytesIO(content)).items()}
    return {name: np.load(io.BytesIO(content))} if name.endswith(".npy") else {}


def features(cache):
    found = read_maps(cache)
    for name in (name for name in visible_files(cache) if not name.endswith(".table.npy")):
        files = tar_members(cache / name) if name.endswith(".tar") else {name: (cache / name).read_bytes()}
        for member, content in files.items():
            found |= arrays(member, content)
    return found


@pytest.mark.parametrize(
    ("python", "versions"),
    [(SCRIPTS, "3.10 2.4 1."), (LOADERS, "3.9 2.0 1.")],
    ids=["scripts", "loaders"],
)
def test_the_environments_are_old(python, versions):
    program = "import sys, torch, numpy; print(sys.version.split()[0], torch.__version__, numpy.__version__)"
    assert all(map(str.startswith, execute(python, "-c", program).split(), versions.split()))


@pytest.mark.parametrize("job", JOBS)
def test_each_job_gives_the_new_environments_features(sides, job):
    status, output = sides.results[JOBS[job]]
    assert status == 0 and "0 skipped, 0 failed" in output, output
    words = JOBS[job].split()
    flags = (flag for flag in ("--output", "--code-path", "--cache-dir") if flag in words)
    cache = "caches/musubi" if job == "musubi" else words[words.index(next(flags)) + 1]
    old, new = features(sides.old / cache), features(sides.new / cache)
    assert old and old.keys() == new.keys()
    for name, expected in new.items():
        assert (old[name].dtype, old[name].shape) == (expected.dtype, expected.shape), name
        error = np.linalg.norm(old[name].astype(float) - expected)
        assert error <= 2e-3 * np.linalg.norm(expected.astype(float)), name


@pytest.mark.parametrize("job", JOBS)
def test_a_cache_from_the_old_environment_is_finished_in_the_new(sides, job):
    with inside(sides.old):
        assert re.search(r"\b0 done", run(*JOBS[job].split(), device="cpu"))


@pytest.mark.parametrize("command", REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_names_its_real_cause(sides, command):
    status, output = sides.results[command]
    assert status == 2 and REFUSALS[command] in " ".join(output.split()), output


def test_previews_are_drawn(sides):
    for command in PREVIEWS:
        assert sides.results[command][0] == 0, sides.results[command][1]
        assert (sides.old / command.split()[-1]).read_bytes().startswith(b"\x89PNG")


def test_statistics_equal_the_new_environments(sides):
    with inside(sides.new):
        run(*STATISTICS.split(), device="cpu")
    old, new = (json.loads((side / "stats.json").read_text()) for side in (sides.old, sides.new))
    assert old["count"] == 3 and old["std"] == pytest.approx(new["std"], rel=1e-3)


def test_the_released_caches_are_finished_there_too(tmp_path):
    commands = [command for _, command in caches.JOBS.values()]
    results = run_old(caches.unpack(tmp_path), [*commands, *(f"{command} --check" for command in commands)])
    assert {command: output for command, (status, output) in results.items() if status} == {}
    assert all(re.search(r"\b0 done", results[command][1]) for command in commands)


def test_tokens_and_padding_are_those_of_transformers_4(stand_in):
    """It loads the class that the pipeline names, or for a processor the class that its files name."""
    program = """
import json, pathlib, sys, transformers
captions, options, folders = json.loads(sys.argv[1])
found = {}
for folder in map(pathlib.Path, folders):
    name = json.loads((folder.parent / "model_index.json").read_text())[folder.name][1]
    name = "AutoTokenizer" if "Processor" in name else name
    tokenizer = getattr(transformers, name).from_pretrained(folder)
    found[str(folder)] = tokenizer(captions, **options).input_ids
print(json.dumps(found))
"""
    given = published_tokens.CAPTIONS, published_tokens.PADDING
    ours = {
        str(stand_in(kind) / part): tokenizer(given[0], **given[1]).input_ids
        for kind in stand_in_pipelines.KINDS
        for part, tokenizer in published_tokens.loaded(stand_in(kind)).items()
        if type(tokenizer).__name__ != "T5Tokenizer" or kind in ("Flux", "StableDiffusion3", "Wan")
    }  # the others name a class that needs spiece.model there
    theirs = json.loads(execute(SCRIPTS, "-c", program, json.dumps([*given, list(ours)])).splitlines()[-1])
    assert len(theirs) == 22 and ours == theirs


def test_help_and_two_ranks(tmp_path):
    for script in ROOT.glob("extract_*.py"):
        assert "--dry-run" in execute(SCRIPTS, script, "--help")
    script, *arguments = JOBS["ddt"].replace("caches/", "fresh/").split()
    torchrun = [SCRIPTS, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    output = execute(*torchrun, ROOT / f"{script}.py", *arguments, cwd=caches.unpack(tmp_path))
    assert "2 ranks" in output and "3 done" in output


@pytest.mark.parametrize(
    ("python", "options", "files"),
    [
        # That one builds a stand-in, which takes current libraries.
        (SCRIPTS, ["-k", "not pipelines_text_side"], ["images", "lists", "hub", "hdf5"]),
        (LOADERS, ["--noconftest"], ["datasets_caches", "datasets_lists", "datasets_pixart"]),
    ],
    ids=["scripts", "loaders"],
)
def test_the_unit_tests_that_need_no_stand_in_pass_there(tmp_path, python, options, files):
    paths = [f"tests/unit/test_{name}.py" for name in files]
    options = [*options, "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    assert " passed" in execute(python, "-m", "pytest", *options, *paths, cwd=ROOT)


def test_the_scripts_refuse_an_older_python():
    assert "need Python 3.10 or later" in execute(LOADERS, "-c", "import common", cwd=ROOT, status=1)


def test_the_loaders_read_old_and_new_caches_on_python_3_9(sides, tmp_path):
    program = """
import pathlib, sys
from tests.released.reading import READERS
print("read", len([read(pathlib.Path(folder)) for folder in sys.argv[1:] for read in READERS]))
"""
    folders = [caches.unpack(tmp_path) / "caches", sides.new / "caches"]
    assert "read 12" in execute(LOADERS, "-c", program, *folders, cwd=ROOT)


def test_the_hub_is_read_whole_although_a_page_of_its_listing_fails_once(toy, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with servers.hub(toy.fill(18, "shards").data, monkeypatch) as hub:
        hub.fault = lambda _: 503 * (len(hub.requests) == 3)
        command = toy.words(data_path=f"{hub.url}/*.tar")
        execute(
            SCRIPTS, ROOT / "tests/toy_extractor.py", *command, env=os.environ | {"PYTHONPATH": str(ROOT)}
        )
    toy.assert_right()
