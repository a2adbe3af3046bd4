"""Fetching from a mock hub on loopback, which counts what it serves."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, file_download, utils
from safetensors.numpy import save

from common import autoencoders, models
from common.errors import UsageError
from common.models import finding
from common.models.fingerprint import fingerprint

ROOT = Path(__file__).parents[2]
REPO = "lab/pipe"
OLD, NEW = "a" * 40, "b" * 40
VAE_CONFIG = {
    "_class_name": "AutoencoderKL",
    "latent_channels": 4,
    "block_out_channels": [32, 32],
    "scaling_factor": 0.5,
}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def weights(value):
    return save({"encoder.weight": np.full(8, value, np.float32)})


PIPELINE = {
    "model_index.json": b"{}",
    "whole.safetensors": weights(1),
    "vae/config.json": json.dumps(VAE_CONFIG).encode(),
    "vae/diffusion_pytorch_model.bin": b"bin",
    "vae/diffusion_pytorch_model.fp16.safetensors": weights(2),
    "vae/diffusion_pytorch_model.safetensors": weights(3),
    "unet/config.json": b'{"unet": 1}',
    "unet/diffusion_pytorch_model.fp16.safetensors": weights(4),
    "text_encoder/config.json": b'{"model_type": "t5"}',
    "text_encoder/model.fp16.safetensors": weights(5),
    "text_encoder/model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode(),
    f"text_encoder/{SHARDS[0]}": weights(6),
    f"text_encoder/{SHARDS[1]}": weights(7),
    "tokenizer/tokenizer_config.json": b'{"model_max_length": 77}',
    "tokenizer/special_tokens_map.json": b'{"pad_token": "!"}',
    "tokenizer/vocab.json": b'{"a": 0}',
    "tokenizer/merges.txt": b"#version: 0.2\n",
    "scheduler/scheduler_config.json": b'{"steps_offset": 1}',
}
VAE_FILES = ["vae/config.json", "vae/diffusion_pytorch_model.safetensors"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.fault == "silent":
            hub.finished.wait(60)
            return
        if hub.fault == "down":
            return self.answer(503)
        if hub.fault == "withdrawn" or f"/{REPO}" not in self.path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/"):
            return self.listing(self.path.partition("/revision/")[2] or "main")
        revision, name = self.path.partition("/resolve/")[2].split("/", 1)
        commit = hub.refs.get(revision, revision)
        if hub.fault == "gated":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if hub.fault == name:
            return self.answer(403, {"X-Error-Message": "Enable access to gated repositories in your token."})
        body = hub.commits[commit][name]
        if self.command == "GET":
            hub.downloads.append(name)
            time.sleep(hub.delay)
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    do_HEAD = do_GET

    def listing(self, revision):
        commit = self.server.refs.get(revision, revision)
        if commit not in self.server.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if self.server.start_together:
            self.server.start_together.wait(60)
        siblings = [{"rfilename": name} for name in self.server.commits[commit]]
        self.answer(200, body=json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def new_run():
    finding._open_repository.cache_clear()
    if hasattr(utils, "reset_sessions"):  # older versions read HF_HUB_OFFLINE once for each session
        utils.reset_sessions()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits = {NEW: PIPELINE, OLD: PIPELINE | {VAE_FILES[1]: weights(9)}}
    server.refs = {"main": NEW, "v1": OLD}
    server.requests, server.downloads, server.fault, server.delay = 0, [], None, 0
    server.finished, server.start_together = threading.Event(), None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    url = f"http://127.0.0.1:{server.server_port}"
    settings = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    for name, value in (settings | {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "no_proxy": "*"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for module in (constants, file_download):  # older versions keep a copy in the second
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    new_run()
    yield server
    new_run()
    server.finished.set()
    server.shutdown()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    new_run()


@pytest.mark.parametrize(
    ("subfolder", "kind", "names"),
    [
        ("vae", "weights", ["config.json", "diffusion_pytorch_model.safetensors"]),
        ("unet", "weights", ["config.json", "diffusion_pytorch_model.fp16.safetensors"]),
        ("text_encoder", "weights", ["config.json", "model.safetensors.index.json", *SHARDS]),
        (
            "tokenizer",
            "tokenizer",
            ["tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"],
        ),
        ("scheduler", "scheduler", ["scheduler_config.json"]),
    ],
)
def test_only_the_needed_files_are_fetched_and_only_once(hub, subfolder, kind, names):
    files = models.locate(REPO, ("absent", subfolder, ""), kind=kind)
    new_run()
    assert models.locate(REPO, (subfolder,), kind=kind) == files
    assert hub.downloads == [f"{subfolder}/{name}" for name in names]
    assert files.files == tuple(files.path / name for name in names)
    assert files.config == json.loads(PIPELINE[f"{subfolder}/{names[0]}"])


def test_ranks_that_start_together_download_once_quietly_and_without_torch(hub):
    hub.start_together, hub.delay = threading.Barrier(3), 0.3
    code = (
        "import sys; from common import autoencoders; from common.models.fingerprint import fingerprint;"
        f"print(fingerprint(autoencoders.describe('{REPO}').files), 'torch' in sys.modules)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) for _ in range(3)]
    outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    hub.start_together = None
    assert outputs == [f"{fingerprint(models.locate(REPO, ['vae']))} False\n"] * 3
    assert hub.downloads == VAE_FILES


@pytest.mark.parametrize("revision", [None, "v1", OLD])
def test_a_revision_is_pinned_and_found_again_offline(hub, monkeypatch, revision):
    online = models.locate(REPO, ["vae"], revision=revision)
    assert online.files[1].read_bytes() == weights(9 if revision else 3)
    go_offline(monkeypatch)
    hub.requests = 0
    assert models.locate(REPO, ["vae"], revision=revision) == online
    assert hub.requests == 0


@pytest.mark.parametrize("fault", ["down", "silent", "withdrawn"])
def test_the_cache_serves_when_the_hub_does_not(hub, monkeypatch, fault):
    online = [models.locate(REPO, [part]) for part in ("vae", "unet")]
    new_run()
    monkeypatch.setattr(finding, "_WAIT_SECONDS", 0.2)
    hub.fault, hub.requests = fault, 0
    assert [models.locate(REPO, [part]) for part in ("vae", "unet")] == online
    assert hub.requests == 1


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        ("weights", VAE_FILES[1]),
        ("weights", f"text_encoder/{SHARDS[1]}"),
        ("tokenizer", "tokenizer/special_tokens_map.json"),
        ("tokenizer", "tokenizer/merges.txt"),
    ],
)
def test_a_download_that_was_cut_short_is_refused_offline(hub, monkeypatch, kind, lost):
    models.locate(REPO, ["unet"])
    subfolders = (lost.split("/")[0], "")
    hub.fault = lost
    with pytest.raises(UsageError, match=f"The hub refuses {lost}.*Enable access to gated.*login"):
        models.locate(REPO, subfolders, kind=kind)
    go_offline(monkeypatch)
    with pytest.raises(UsageError, match="not in the local hub cache"):
        models.locate(REPO, subfolders, kind=kind)


@pytest.mark.parametrize(
    ("repo", "revision", "fault", "message"),
    [
        ("lab/typo", None, None, "lab/typo is neither a folder here nor a model on the hub"),
        (REPO, "v7", None, "no revision 'v7'"),
        (REPO, None, "gated", "is gated.*(hf auth|huggingface-cli) login"),
        (REPO, None, "down", "Cannot fetch lab/pipe.*503.*local path"),
    ],
)
def test_a_model_that_cannot_be_fetched_says_why(hub, repo, revision, fault, message):
    hub.fault = fault
    with pytest.raises(UsageError, match=message):
        models.locate(repo, ["vae"], revision=revision)


def test_offline_with_an_empty_cache_names_the_setting(hub, monkeypatch):
    go_offline(monkeypatch)
    with pytest.raises(UsageError, match="HF_HUB_OFFLINE is set"):
        models.locate(REPO)


def test_a_cache_that_cannot_be_written_names_the_setting(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    with pytest.raises(UsageError, match="Set HF_HOME"):
        models.locate(REPO, ["vae"])


@pytest.mark.parametrize("source", ["./lab/pipe", "/nowhere/pipe", "tests/unit/vae", "my models", ""])
def test_what_can_only_be_a_path_is_not_asked_of_the_hub(hub, monkeypatch, source):
    monkeypatch.chdir(ROOT)
    with pytest.raises(UsageError, match="does not exist"):
        models.locate(source)
    assert hub.requests == 0


@pytest.mark.parametrize("source", [f"{REPO}/vae", f"{REPO}/vae/"])
def test_a_subfolder_of_a_repository_is_a_model(hub, monkeypatch, source):
    vae = autoencoders.describe(source)
    assert hub.downloads == VAE_FILES
    assert vae.files.files[1].read_bytes() == weights(3)
    with pytest.raises(UsageError, match="lab/pipe/vea has no weights"):
        models.locate(f"{REPO}/vea")
    go_offline(monkeypatch)
    assert autoencoders.describe(source) == vae


def test_a_branch_that_has_moved_is_found_offline_at_its_new_commit(hub, monkeypatch):
    hub.refs["main"] = OLD
    models.locate(REPO, ["vae"])
    hub.refs["main"] = NEW
    new_run()
    models.locate(REPO, ["vae"])
    go_offline(monkeypatch)
    assert models.locate(REPO, ["vae"]).files[1].read_bytes() == weights(3)


def test_a_single_file(hub, monkeypatch, tmp_path):
    files = models.locate_file(f"{REPO}/whole.safetensors")
    assert hub.downloads == ["whole.safetensors"]
    with pytest.raises(UsageError, match="lacks other.pt"):
        models.locate_file(f"{REPO}/other.pt")
    go_offline(monkeypatch)
    assert models.locate_file(f"{REPO}/whole.safetensors") == files
    (tmp_path / "copy.safetensors").write_bytes(weights(1))
    assert fingerprint(models.locate_file(tmp_path / "copy.safetensors")) == fingerprint(files)


@pytest.mark.parametrize(("name", "config"), [("whole.safetensors", REPO), (VAE_FILES[1], None)])
def test_a_single_files_config_comes_from_the_hub_without_other_weights(hub, name, config):
    assert autoencoders.describe(f"{REPO}/{name}", config=config).scaling()["scaling_factor"] == 0.5
    assert hub.downloads == [name, "vae/config.json"]


def test_a_damaged_download_names_the_file_to_delete(hub):
    blob = models.locate(REPO, ["vae"]).files[1].resolve()
    os.truncate(blob, 70)
    with pytest.raises(UsageError, match=f"truncated or damaged. Delete {blob}"):
        models.locate(REPO, ["vae"])
    blob.unlink()
    assert models.locate(REPO, ["vae"]).files[1].read_bytes() == weights(3)


def test_a_pipelines_text_side_is_fetched_alone_and_its_weights_last(hub, tmp_path):
    from common.pipelines import TextPipeline
    from examples import stand_in_pipelines

    folder = stand_in_pipelines.pipeline(tmp_path / "flux", "Flux")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    index = json.loads(files["model_index.json"]) | {"tokenizer_2": ["transformers", "T5TokenizerFast"]}
    files |= {"model_index.json": json.dumps(index).encode(), "text_encoder/model.fp16.safetensors": b"spare"}
    unusable = json.dumps(index | {"text_encoder_2": [None, None]}).encode()
    hub.commits = {NEW: files, OLD: files | {"model_index.json": unusable}}

    with pytest.raises(UsageError, match="does not support FluxPipeline"):
        TextPipeline(REPO, revision="v1")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    parts = TextPipeline(REPO).models.keys()
    assert parts == {"tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2"}
    assert {name.split("/")[0] for name in hub.downloads} == {*parts, "model_index.json"}
    assert not [name for name in hub.downloads if "fp16" in name]


def serve(hub, folder):
    hub.commits = {NEW: {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}}


def fetched_weights(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_transformer_in_place_of_an_autoencoder_is_refused_from_its_config(hub):
    files = {"config.json": b'{"_class_name": "WanModel"}', "diffusion_pytorch_model.safetensors": weights(1)}
    hub.commits = {NEW: files}
    with pytest.raises(UsageError, match="class WanModel.*try --vae lab/pipe-Diffusers"):
        autoencoders.describe(REPO)
    assert hub.downloads == ["config.json"]


def test_an_offline_pipeline_of_which_only_the_autoencoder_is_cached(hub, monkeypatch):
    from common.pipelines import TextPipeline

    autoencoders.describe(REPO)
    go_offline(monkeypatch)
    with pytest.raises(
        UsageError, match="model_index.json. It is not in the local hub cache.*HF_HUB_OFFLINE"
    ):
        TextPipeline(REPO)


@pytest.mark.parametrize("flags", [["--pipeline"], []], ids=str)
def test_a_pipelines_text_side_costs_no_weights_in_a_dry_run(hub, tmp_path, stand_in, flags):
    from tests.support import put, run

    serve(hub, stand_in("Flux"))
    own = {"data_path": put(tmp_path / "a.txt", "a cat"), "output": tmp_path / "out", "device": "cpu"}
    command = ["extract_text_features", "--layout=webdataset", f"--model-path={REPO}", *flags]
    assert "1 to do" in run(*command, "--dry-run", **own) and not fetched_weights(hub)
    run(*command, **own)
    assert len(fetched_weights(hub)) == 2 and "1 done" in run(*command, "--dry-run", **own)


def test_a_pipelines_text_side_or_unet_of_the_wrong_kind_is_refused_before_its_weights(
    hub, tmp_path, stand_in
):
    from tests.support import put, run

    serve(hub, stand_in("StableDiffusionXL"))
    own = {"data_path": put(tmp_path / "a.txt", "a cat"), "output": tmp_path / "out", "layout": "webdataset"}
    assert "not a T5" in run("extract_text_features", "--no-pipeline", model_path=REPO, status=2, **own)
    own["data_path"] = put(tmp_path / "photos/0.png", b"").parent
    assert "more than a prompt" in run("extract_sd_attention", image_root=tmp_path, sd_version=REPO, status=2)
    assert "is for images" in run("extract_vae_latents", vae=REPO, frames=9, status=2, **own)
    assert not fetched_weights(hub)
