"""Large models on a small GPU."""

from unittest.mock import Mock

import pytest
import torch

from common import autoencoders
from common.devices import Compute
from examples import stand_ins
from tests.gpu.harness import DEVICE, warnings
from tests.simulated_cuda import driver
from tests.support import put, run, tar_members


@pytest.fixture
def flux_2(tmp_path, stand_in):
    model = stand_in("Flux2")
    prompts = put(tmp_path / "prompts.txt", "a cat\nthe red dog\na bird\n")

    def flux_2(output, *arguments, **flags):
        flags |= {"layout": "webdataset", "data_path": prompts, "device": DEVICE, "max_length": 48}
        return run(
            "extract_text_features",
            "--pipeline",
            *arguments,
            model_path=model,
            output=tmp_path / output,
            **flags,
        )

    return flux_2


def test_layers_in_host_memory_give_the_same_bytes(tmp_path, monkeypatch, flux_2):
    assert "host memory" not in flux_2("large")
    monkeypatch.setattr("common.devices.Compute.memory", 60_000)  # The 30 layers take 140 kB.
    output = flux_2("small")
    assert "its layers stay in host memory" in output and "from here on" not in output
    small, large = (tar_members(next(tmp_path.glob(f"{side}/*.tar"))) for side in ("small", "large"))
    assert small == large
    assert "host memory" in flux_2("stock", "--no-fast")


def test_each_rank_needs_host_memory_for_the_weights_that_it_converts(monkeypatch, flux_2):
    import psutil

    from common.distributed import Ranks

    host = psutil.virtual_memory()._replace(total=400_000)
    monkeypatch.setattr("common.devices.Compute.memory", 60_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(
        "common.pipelines.text_side.Ranks", Mock(from_environment=lambda: Ranks(local_count=4))
    )
    assert "GB of the host's 0.0004 GB" in flux_2("out", status=2)
    assert "host memory" in flux_2("out", dtype="fp32")  # as the stand-in is stored


@torch.no_grad()
def test_only_a_few_layers_are_on_the_gpu_at_once_also_after_an_error():
    import transformers

    from common.pipelines.language_model import move_all_but_layers

    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 10, "vocab_size": 8}
    model = transformers.MistralModel(transformers.MistralConfig(**shape, use_cache=False)).eval()
    ids = torch.tensor([[1, 2, 3]])
    expected, layer_bytes = model(ids)[0], sum(weight.nbytes for weight in model.layers[0].parameters())
    torch.ones(8, 8, device=DEVICE) @ torch.ones(8, 8, device=DEVICE)  # cuBLAS takes its work space.
    before, held = torch.cuda.memory_allocated(DEVICE), []
    move_all_but_layers(model, torch.device(DEVICE))
    for layer in model.layers:
        layer.mlp.register_forward_hook(lambda *_: held.append(torch.cuda.memory_allocated(DEVICE) - before))
    with model.layers[4].mlp.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids.to(DEVICE))
    assert {weight.device.type for weight in model.layers.parameters()} == {"cpu"}
    torch.testing.assert_close(model(ids.to(DEVICE))[0].cpu(), expected, atol=1e-3, rtol=1e-3)
    assert layer_bytes < max(held) - min(held) + layer_bytes < 2.5 * layer_bytes


def encode_clip(folder, shape):
    """Gives the memory that this was counted to need."""
    compute, vae = Compute(torch.device(DEVICE), torch.half, True, torch.half), autoencoders.describe(folder)
    model = compute.accelerate_vae(vae.load(compute.device, compute.dtype))
    frames = torch.randint(256, (1, shape[0] * shape[1], shape[2], 3), dtype=torch.uint8)
    with torch.no_grad():
        mean, _ = autoencoders.posterior(model, compute.pixels(frames).unflatten(2, shape[:2]))
    assert mean.isfinite().all()
    return vae.peak_bytes(shape, compute)


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["cogvideox", "ltx"])
def test_the_count_is_just_under_what_the_device_is_asked_for(tmp_path, kind):
    before = driver.machine.used
    counted = encode_clip(stand_ins.vae(tmp_path, kind), (17, 96, 128))
    assert 0.7 < counted / (driver.machine.peak - before) <= 1.001


@pytest.mark.real_gpu
@pytest.mark.parametrize(("kind", "frames"), [("hunyuan", 129), ("hunyuan1.5", 121)])
def test_hunyuans_standard_clips_fit_20_gib(tmp_path, caplog, kind, frames):
    if (total := torch.cuda.get_device_properties(DEVICE).total_memory) < 22 * 2**30:
        pytest.skip("needs a GPU of 24 GB")
    torch.cuda.set_per_process_memory_fraction(20 * 2**30 / total, DEVICE)
    encode_clip(stand_ins.vae(tmp_path, kind, size="real", device=DEVICE), (frames, 720, 1280))
    assert not warnings(caplog)
