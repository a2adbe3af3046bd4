import logging

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, T5Config, T5EncoderModel, UMT5Config, UMT5EncoderModel

from common import fast_t5
from common.fast_t5 import FastT5

FLAN = "google/flan-t5-small"
CAPTIONS = ["A cat asleep on a windowsill.", "", "A rocket lifts off at dawn, seen across the water. " * 15]


@pytest.fixture(autouse=True)
def stays_on_the_fast_path(caplog, request):
    """The fall-back gives right answers too, so without this a broken loop would pass."""
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    fell_back = any("from here on" in record.getMessage() for record in caplog.get_records("call"))
    assert fell_back == ("sabotaged" in request.node.name)


@pytest.fixture(scope="module")
def flan():
    return T5EncoderModel.from_pretrained(FLAN)


def tokenised(captions, length):
    tokenizer = AutoTokenizer.from_pretrained(FLAN)
    tokens = tokenizer(
        captions, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return tokens.input_ids, tokens.attention_mask


def tiny(kind=T5EncoderModel, config=T5Config, **options):
    model = kind(config(vocab_size=50, d_model=24, d_kv=8, d_ff=40, num_layers=3, num_heads=2, **options))
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name or "layer_norm" in name:
            weight.add_(torch.randn_like(weight))
    return model.eval()


def random_tokens(lengths, length):
    mask = (torch.arange(length) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 50, mask.shape) * mask, mask


def stock(model, ids, mask, encode_padding=True):
    out = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return out if encode_padding else out * mask[..., None]


def worst_row(result, expected):
    return float(((result - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).max())


@pytest.mark.parametrize("length", [128, 300])
def test_flan_t5_with_and_without_padding_rows(flan, caplog, length):
    ids, mask = tokenised(CAPTIONS, length)
    expected = stock(flan, ids, mask)
    with caplog.at_level(logging.INFO, "featcache"):
        t5 = FastT5(flan)
    assert caplog.messages == ["T5: fast path (packed tokens)."]
    assert worst_row(t5(ids, mask), expected) < 2e-5
    assert worst_row(t5(ids, mask, encode_padding=False), expected * mask[..., None]) < 2e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_flan_t5_in_half_precision_is_as_accurate_as_stock(flan, quick_16_bit_layers, dtype):
    ids, mask = tokenised(CAPTIONS, 24)
    expected, model = stock(flan, ids, mask), T5EncoderModel.from_pretrained(FLAN, dtype=dtype)
    result = FastT5(model)(ids, mask)
    assert result.dtype == dtype
    assert (result - expected).norm() < 1.3 * (stock(model, ids, mask) - expected).norm()


def test_flan_t5_without_a_mask_keeps_the_fast_path_in_bf16(quick_16_bit_layers):
    """As FLUX calls it. Its rounding then grows large, in the stock pass too."""
    ids, _ = tokenised(["a </s> b", "Two cats sleep"], 226)
    model, mask = T5EncoderModel.from_pretrained(FLAN, dtype=torch.bfloat16), torch.ones_like(ids)
    gaps = (FastT5(model)(ids, mask) - (expected := stock(model, ids, mask))).float().flatten(1)
    assert (gaps.norm(dim=1) / expected.flatten(1).norm(dim=1)).max() > 0.02  # so float32 had to decide


@pytest.mark.parametrize(
    "options",
    [
        {"feed_forward_proj": "relu"},
        {"feed_forward_proj": "gated-gelu"},
        {"feed_forward_proj": "gated-silu", "relative_attention_max_distance": 200},
        {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20},
        {"kind": UMT5EncoderModel, "config": UMT5Config},
    ],
)
@pytest.mark.parametrize("encode_padding", [True, False])
def test_variants(options, encode_padding):
    model, (ids, mask) = tiny(**options), random_tokens([1, 170, 17, 90, 5], 170)
    assert (
        0
        < worst_row(FastT5(model)(ids, mask, encode_padding), stock(model, ids, mask, encode_padding))
        < 2e-5
    )


@pytest.mark.parametrize(("encode_padding", "rows"), [(False, 3 + 20), (True, 3 + 20 + 2 * 91)])
def test_only_distinct_rows_reach_the_linear_layers(encode_padding, rows):
    model, (ids, mask) = tiny(), random_tokens([3, 20], 300)
    t5, seen = FastT5(model), []
    t5(ids, mask, encode_padding)
    model.encoder.block[1].layer[1].DenseReluDense.wi.register_forward_hook(
        lambda *call: seen.append(call[2])
    )
    t5(ids, mask, encode_padding)
    assert [out.shape[:-1] for out in seen] == [(rows,)]


def test_padding_of_mixed_tokens_is_computed_in_full():
    model, (ids, mask) = tiny(), random_tokens([4, 6, 9], 140)
    ids[1, 120] = 7
    assert worst_row(FastT5(model)(ids, mask), stock(model, ids, mask)) < 2e-5


def test_the_bias_is_bounded_and_aligned(monkeypatch):
    model, (ids, mask) = tiny(), random_tokens([30, 21, 9, 7, 2], 30)
    t5, expected, biases, attend = FastT5(model), stock(model, ids, mask), [], F.scaled_dot_product_attention
    t5(ids, mask)

    def spy(*args, attn_mask, **options):
        biases.append(attn_mask)
        return attend(*args, attn_mask=attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(fast_t5, "_MAX_BIAS", 4000)
    assert worst_row(t5(ids, mask), expected) < 2e-5
    assert biases and all(b.numel() <= 4000 and b.is_contiguous() and b.shape[-1] % 16 == 0 for b in biases)


@pytest.mark.parametrize("row", [[0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]])
@pytest.mark.parametrize("encode_padding", [True, False])
def test_other_masks_take_the_stock_path(row, encode_padding):
    model, ids, mask = tiny(), torch.randint(1, 50, (2, 4)), torch.tensor([[1, 1, 1, 0], row])
    assert torch.equal(FastT5(model)(ids, mask, encode_padding), stock(model, ids, mask, encode_padding))


def with_adapter():
    model = tiny()
    attention = model.encoder.block[0].layer[0].SelfAttention
    attention.o = torch.nn.Sequential(attention.o, torch.nn.Tanh())
    return model


@pytest.mark.parametrize(
    ("build", "fast", "words"),
    [
        (tiny, False, "turned off"),
        (with_adapter, True, "Sequential"),
        (lambda: tiny().half(), True, "float16"),
    ],
)
def test_other_models_take_the_stock_path(caplog, build, fast, words):
    model, (ids, mask) = build(), random_tokens([3, 8], 8)
    with caplog.at_level(logging.INFO, "featcache"):
        assert torch.equal(FastT5(model, fast)(ids, mask), stock(model, ids, mask))
    [line] = caplog.messages
    assert "plain PyTorch" in line and words in line


def test_autocast_and_gradients_do_not_reach_the_result():
    model, (ids, mask) = tiny(), random_tokens([3, 8], 8)
    with torch.enable_grad(), torch.autocast("cpu"):
        result = FastT5(model)(ids, mask)
    assert not result.requires_grad
    assert worst_row(result, stock(model, ids, mask)) < 2e-5


def test_a_sabotaged_fast_path_is_given_up_though_the_first_batch_has_no_padding(monkeypatch):
    monkeypatch.setattr(fast_t5, "_bias_range", lambda encoder: 5)
    model, (ids, mask) = tiny(), random_tokens([9, 8, 4], 40)
    t5 = FastT5(model)
    t5(*random_tokens([40, 40], 40))
    assert torch.equal(t5(ids, mask), stock(model, ids, mask))
