"""A job that cannot fit its device is refused from the model's config, before the weights are fetched."""

import json

import pytest

from benchmarks import _inputs
from examples import stand_ins
from tests.support import put, run, visible_files
from tests.unit.test_hub import NEW, REPO, hub  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def refused(tmp_path, monkeypatch, hub):  # noqa: F811
    def refused(script, model, *arguments, gib, **flags):
        hub.commits[NEW] = {name: (model / name).read_bytes() for name in visible_files(model)}
        monkeypatch.setattr("common.devices.Compute.memory", gib << 30)
        flags |= {"layout": "webdataset", "output": tmp_path / "out", "device": "cpu", "dtype": "bf16"}
        output = run(script, *arguments, status=2, **flags)
        assert hub.downloads and not [name for name in hub.downloads if name.endswith(".safetensors")]
        assert not list(tmp_path.glob("out/**/record.json"))
        return output

    return refused


@pytest.mark.parametrize(
    ("kind", "flags", "words"),
    [
        ("hunyuan1.5", "--frames 33 --size 720x1280 --no-fast", "33×720×1280, and cpu has 16 GiB"),
        ("ltx2", "--frames 121 --size 1088x1920", "fewer --frames"),  # whose scale lies among its weights
        ("sd", "--image-size 4096", "one input of 4096×4096"),
    ],
)
def test_an_autoencoder(tmp_path, refused, kind, flags, words):
    data = put(tmp_path / "data/a.jpg", _inputs.photo(0)).parent
    model = stand_ins.vae_config(tmp_path / "model", kind)
    output = refused("extract_vae_latents", model, *flags.split(), vae=REPO, data_path=data, gib=16)
    assert words in output and ("--no-fast" in output) == ("--no-fast" in flags)


def test_flux_2s_text_encoder(tmp_path, refused):
    from examples import stand_in_pipelines

    model = stand_in_pipelines.pipeline(tmp_path / "model", "Flux2")
    config = json.loads((model / "text_encoder/config.json").read_text())
    published = {"hidden_size": 5120, "intermediate_size": 32768, "vocab_size": 131072, "head_dim": 128}
    config["text_config"] |= published | {"num_attention_heads": 32, "num_key_value_heads": 8}
    put(model / "text_encoder/config.json", json.dumps(config))
    prompts = put(tmp_path / "prompts.txt", "a cat")
    output = refused("extract_text_features", model, "--pipeline", model_path=REPO, data_path=prompts, gib=24)
    assert "need 34.7 GB on every rank, and cpu has 25.8 GB" in output


def test_a_begun_cache_can_be_checked_and_run_again_on_a_small_machine(shards, monkeypatch):
    shards.photos(range(2))
    shards.latents("photos")
    monkeypatch.setattr("common.devices.Compute.memory", 1000)
    assert "0 done, 1 skipped" in shards.latents("photos")
    shards.latents("photos", "latents", "--check")
    assert "needs at least" in shards.latents("photos", "latents", "--overwrite", status=2)
    shards.latents("photos", "latents", "--check")
