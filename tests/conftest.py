import contextlib
import ctypes
import functools
import gc
import os
import tempfile

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side

import psutil
import pytest
import typer.testing

from tests import fork_server, shard_runs, support


def pytest_configure(config):
    typer.testing._get_command = functools.cache(typer.main.get_command)  # Each run would build it again.
    if not hasattr(config, "workerinput"):  # The workers of pytest-xdist share their controller's server.
        cleanup = contextlib.ExitStack()
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="forks-"))
        cleanup.enter_context(fork_server.offered(folder))
        config.add_cleanup(cleanup.close)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """`exhaustive(but=["wan"])` leaves the case [wan], or [wan-16], to `make test`."""
    for item in items:
        mark = item.get_closest_marker("exhaustive")
        if mark and any(f"{item.callspec.id}-".startswith(f"{case}-") for case in mark.kwargs.get("but", ())):
            item.own_markers.remove(mark)


def pytest_collection_finish():
    gc.freeze()  # or every collection walks through all of torch, transformers and diffusers
    # A worker must not free this process's garbage: PyAV's would wait for threads that the fork has lost.
    os.register_at_fork(after_in_child=gc.freeze)
    gc.freeze = gc.unfreeze = lambda: None  # a run inside this process would undo that


@pytest.fixture(autouse=True)
def return_freed_memory():
    """A run on the CPU makes glibc keep freed memory, and every later fork would pay for those pages."""
    before = psutil.Process().memory_info().rss
    yield
    if psutil.Process().memory_info().rss > before + (16 << 20) and hasattr(ctypes.CDLL(None), "malloc_trim"):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="session")
def models(request, tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    return support.Models((own.parent if hasattr(request.config, "workerinput") else own) / "stand-ins")


@pytest.fixture(scope="session")
def flan_t5():
    """The folder of the published model. It is fetched file by file, which mirrors of the hub serve too."""
    from huggingface_hub import hf_hub_download

    tokenizer = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    for name in ["config.json", "model.safetensors", *tokenizer]:
        path = hf_hub_download("google/flan-t5-small", name)
    return os.path.dirname(path)


@pytest.fixture
def no_workers(monkeypatch):
    """For tests that are not about worker processes. Forking them costs more than a small run."""
    monkeypatch.setattr(support, "DEFAULT_FLAGS", ["--num-workers=0"])


@pytest.fixture
def quick_16_bit_layers(monkeypatch):
    """Linear layers sum in float32 and then round, as on a GPU. A CPU's own 16-bit code is much slower."""
    import torch.nn.functional as F

    def linear(x, weight, bias=None, stock=F.linear):
        if x.dtype != weight.dtype or x.itemsize != 2:
            return stock(x, weight, bias)
        return stock(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    monkeypatch.setattr(F, "linear", linear)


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
def stand_in(models):
    return lambda kind: models.make("pipeline", f"pipelines/{kind}", kind)
