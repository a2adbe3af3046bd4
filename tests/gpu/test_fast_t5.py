"""What only CUDA can show of T5's fast path: the attention kernel that it gets, and that it never waits."""

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs CUDA", allow_module_level=True)

from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import T5Config, T5EncoderModel

from common import fast_t5
from tests.gpu.harness import DEVICE, without_waiting


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-4), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)]
)
@pytest.mark.parametrize("encode_padding", [True, False])
def test_memory_efficient_attention_on_the_last_gpu(
    monkeypatch, caplog, tmp_path, dtype, bound, encode_padding
):
    monkeypatch.setattr(
        fast_t5, "attention_for_any_shape", lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)
    )
    torch.manual_seed(0)
    config = T5Config(vocab_size=100, d_model=256, d_ff=512, num_layers=3, feed_forward_proj="gated-gelu")
    reference = T5EncoderModel(config).eval()
    reference.save_pretrained(tmp_path)
    mask = torch.arange(300) < torch.tensor([[1], [37], [251]])
    ids = torch.randint(1, 100, mask.shape) * mask
    expected = reference(ids, mask.long()).last_hidden_state.detach() * (mask[..., None] | encode_padding)
    device = torch.device(DEVICE)
    t5 = fast_t5.FastT5(T5EncoderModel.from_pretrained(tmp_path, dtype=dtype).to(device))

    t5(ids, mask, encode_padding)
    result = without_waiting(lambda: t5(ids, mask, encode_padding))

    assert (result.device, result.dtype) == (device, dtype)
    assert (result.cpu() - expected).norm() / expected.norm() < bound
    assert "plain PyTorch" not in caplog.text
