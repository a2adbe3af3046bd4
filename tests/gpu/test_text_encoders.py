"""What the simulated device shows of loading and running text encoders."""

from types import MethodType

import pytest
import torch
import transformers

from common import models as loading
from common.errors import UsageError
from common.fast_t5 import FastT5
from examples import stand_in_pipelines, stand_ins
from tests.gpu.harness import DEVICE, error
from tests.simulated_cuda import driver, tensors
from tests.support import put, put_lines, run

pytestmark = pytest.mark.simulated


def run_pipeline(folder, model):
    prompts = put(folder / "prompts.txt", "a cat\na red bird\n" + "a dog runs " * 9)
    flags = {"layout": "webdataset", "data_path": prompts, "output": folder / "out", "device": DEVICE}
    output = run("extract_text_features", "--pipeline", model_path=model, max_length=64, **flags)
    assert "from here on" not in output


def test_the_hubs_kernels_would_fail_offline(models):
    with pytest.raises(UsageError, match="Cannot load"):
        options = {"use_kernels": True, "tie_word_embeddings": True}
        loading.load(
            transformers.T5EncoderModel, loading.locate(models.t5), DEVICE, torch.bfloat16, **options
        )


def test_a_t5_that_was_loaded_with_the_hubs_kernels_takes_the_fast_path(models, monkeypatch, caplog):
    class Gelu(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.gelu(x, approximate="tanh")

    monkeypatch.setattr("kernels._internals.layer.layer._get_layer_memoize", lambda *_: Gelu)
    model = transformers.T5EncoderModel.from_pretrained(models.t5, device_map=DEVICE, use_kernels=True)
    activation = model.encoder.block[0].layer[1].DenseReluDense.act
    assert activation.forward == MethodType(Gelu.forward, activation)
    ids = torch.tensor([[5, 9, 1, 0]])
    with caplog.at_level("INFO", "featcache"):
        result = FastT5(model)(ids, ids > 0)
    assert caplog.messages == ["T5: fast path (packed tokens)."]
    assert error(result.cpu(), transformers.T5EncoderModel.from_pretrained(models.t5)(ids, ids > 0)[0]) < 1e-5


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_gpu_without_bf16_gets_fp16(tmp_path, models, capability, dtype):
    driver.machine.capability = capability
    anno_file = put_lines(tmp_path / "a.jsonl", [{"text": "a cat", "text_fea": "a.pt"}])
    run(
        "extract_text_features",
        anno_file=anno_file,
        output=tmp_path,
        model_path=models.pyramid,
        device=DEVICE,
    )
    assert torch.load(tmp_path / "a.pt")["prompt_embed"].dtype == dtype


@pytest.mark.parametrize(
    "kind", ["Wan", "PixArtSigma"]
)  # PixArt asks for the model's type, and so for a weight's
def test_the_check_leaves_t5s_embedding_table_in_16_bits(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(stand_ins._T5_SHAPES["tiny"], "vocab_size", 256_384)  # Wan's
    model, before = stand_in_pipelines.pipeline(tmp_path / "model", kind), driver.machine.used
    run_pipeline(tmp_path, model)
    table = 2 * 256_384 * 32
    assert table < driver.machine.peak - before < 2.5 * table


def test_no_batch_of_captions_gets_cudnns_attention(tmp_path, stand_in):
    run_pipeline(tmp_path, stand_in("ZImage"))
    assert not tensors.cudnn_plans
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8, device=DEVICE).bfloat16())
    assert tensors.cudnn_plans
