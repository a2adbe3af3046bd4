import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side

import pytest

from tests import shard_runs, support


def pytest_collection_finish():
    gc.freeze()  # or every collection walks through all of torch, transformers and diffusers
    gc.freeze = gc.unfreeze = lambda: None  # a run inside this process would undo that


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return support.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def flan_t5():
    """The folder of the published model. It is fetched file by file, which mirrors of the hub serve too."""
    from huggingface_hub import hf_hub_download

    tokenizer = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    for name in ["config.json", "model.safetensors", *tokenizer]:
        path = hf_hub_download("google/flan-t5-small", name)
    return os.path.dirname(path)


@pytest.fixture
def toy(tmp_path):
    toy = support.Toy(tmp_path)
    yield toy
    toy.kill_all()


@pytest.fixture
def shards(tmp_path, models, monkeypatch):
    """Three samples make a shard, and paths start from the test's folder."""
    monkeypatch.setattr("common.sources.SAMPLES_PER_SHARD", 3)
    monkeypatch.chdir(tmp_path)
    return shard_runs.Shards(tmp_path, models)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    from examples import stand_in_pipelines

    root = tmp_path_factory.mktemp("pipelines")
    return lambda kind: (
        root / kind if (root / kind).exists() else stand_in_pipelines.pipeline(root / kind, kind)
    )
