"""--pipeline on a GPU, against the pipeline's own code on single captions, in float32 on the CPU."""

import pytest
import torch

from datasets import ShardReader
from examples import stand_in_pipelines
from tests.gpu.harness import error, run_on_cpu, run_on_last_gpu, text_dtype
from tests.support import put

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
