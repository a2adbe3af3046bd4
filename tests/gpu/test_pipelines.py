"""--pipeline on a GPU, against the pipeline's own code on single captions, in float32 on the CPU."""

from functools import partial

import pytest
import torch

from datasets import ShardReader
from examples import stand_in_pipelines
from tests.gpu.harness import DEVICE, error, run_on_cpu, run_on_last_gpu, text_dtype
from tests.support import image_bytes, noise, put, run

# Batches of two come out alike, and the last caption is cut.
CAPTIONS = (
    "".join(f'a {noun}\na "red" {noun}\n' for noun in ("cat", "dog", "boat", "car")) + "a dog runs " * 200
)


@pytest.mark.exhaustive(but=["Flux", "Wan", "QwenImage", "ZImage"])
@pytest.mark.parametrize("kind", stand_in_pipelines.KINDS)
def test_every_pipeline_of_the_table(tmp_path, stand_in, kind):
    flags = {
        "layout": "webdataset",
        "model_path": stand_in(kind),
        "data_path": put(tmp_path / "prompts.txt", CAPTIONS),
        "batch_size": 2,
    }
    if kind.startswith("Flux2"):  # Their dozens of layers would take the simulation long.
        flags["max_length"] = 64
    run_on_cpu("extract_text_features", "--pipeline", "--no-fast", output=tmp_path / "cpu", **flags)
    output = run_on_last_gpu("extract_text_features", "--pipeline", output=tmp_path / "gpu", **flags)
    assert "batches." in output and "plain PyTorch" not in output
    rounding = 0.15 if kind == "Flux2Klein" else 0.05  # its random weights magnify it, over 27 layers
    pairs = zip(*(ShardReader(tmp_path / side, 1, shuffle=False) for side in ("gpu", "cpu")), strict=True)
    for ours, exact in pairs:
        for name in (name for name in exact if "prompt" in name):
            if not exact[name][0].any():  # a Hunyuan caption without quoted text
                assert not ours[name][0].any()
            elif exact[name][0].is_floating_point():
                assert ours[name][0].dtype == text_dtype()
                assert error(ours[name][0], exact[name][0]) < rounding
            else:
                assert torch.equal(ours[name], exact[name])


@pytest.mark.parametrize("kind", ["Wan2.1-I2V", "QwenImageEditPlus"])
def test_prompts_that_see_the_image(tmp_path, stand_in, kind):
    for number in range(3):
        put(tmp_path / f"photos/{number}.png", image_bytes(noise(number, 32, 48)))
    flags = {"layout": "webdataset", "model_path": stand_in(kind), "data_path": tmp_path / "photos"}
    flags |= {"caption": "a cat", "batch_size": 1}
    run_on_cpu("extract_text_features", "--no-fast", output=tmp_path / "cpu", **flags)
    # An editor runs the pipeline's own encode_prompt, which waits for the device.
    on_gpu = run_on_last_gpu if "Wan" in kind else partial(run, device=DEVICE)
    on_gpu("extract_text_features", output=tmp_path / "gpu", **flags)
    pairs = zip(*(ShardReader(tmp_path / side, 1, shuffle=False) for side in ("gpu", "cpu")), strict=True)
    for ours, exact in pairs:
        for name in ["prompt_embeds", *["image_embeds"] * ("Wan" in kind)]:
            assert ours[name].dtype == text_dtype() and error(ours[name], exact[name]) < 0.05
