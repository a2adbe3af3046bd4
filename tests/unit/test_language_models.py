"""A shortened language model and our causal mask, against the whole model with transformers' own mask."""

import pytest
import torch
import transformers

from common import models
from common.pipelines.language_model import causal_mask, hidden_states, shortened

SHAPE = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "vocab_size": 50, "pad_token_id": 0}
HEADS = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize("model_type", ["gemma", "gemma2", "llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_the_states_that_are_left_are_the_whole_models(tmp_path, model_type, tied):
    options = {"tie_word_embeddings": tied, "initializer_range": 0.2, "use_cache": False}
    config = transformers.AutoConfig.for_model(model_type, **SHAPE, **HEADS, **options)
    whole = transformers.AutoModelForCausalLM.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    short = models.load(shortened(type(whole), 2), models.locate(tmp_path), "cpu", torch.float32)
    ids, mask = torch.randint(1, 50, (2, 6)), torch.tensor([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1]])
    expected = whole(ids, mask, output_hidden_states=True).hidden_states
    states = short(ids, causal_mask(short, mask), output_hidden_states=True).hidden_states
    torch.testing.assert_close(states[:3], expected[:3])
    assert states[3:] == (None, None) and not any("layers.2" in name for name in short.state_dict())


@pytest.mark.parametrize("model_type", ["gemma", "gemma2", "llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("captions", "rows"),
    [
        ([[7, 8, 9, 1, 2, 3], [7, 8, 9, 4], [7, 8, 9, 5, 6]], 3 + 3 + 1 + 2),
        ([[1, 2], [3, 4, 5]], 5),
        ([[7, 8], [7, 8, 9]], 1 + 1 + 2),
        ([[0, 7, 8, 1], [0, 7, 8, 2, 3]], 3 + 1 + 2),
        ([[1, 2, 3]], 3),
    ],
    ids=["a template", "none", "one caption begins another", "left padding", "one caption"],
)
@torch.no_grad()
def test_each_distinct_row_is_computed_once_and_keeps_its_value(model_type, captions, rows):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE, **HEADS, initializer_range=0.2)
    model, computed = transformers.AutoModel.from_config(config).eval(), []
    model.embed_tokens.weight[0] = 1
    ids = torch.tensor([caption + [0] * (8 - len(caption)) for caption in captions])
    expected = model(ids, ids > 0, output_hidden_states=True, use_cache=False).hidden_states
    model.layers[0].mlp.register_forward_pre_hook(
        lambda _, inputs: computed.append(inputs[0].shape[:2].numel())
    )
    model.config.use_cache = False
    lengths = torch.tensor(list(map(len, captions)))
    states = hidden_states(model, ids, (ids > 0).long(), [0, 2, 4, "last_hidden_state"], lengths)
    assert computed == [rows]
    needed = torch.arange(8) < lengths[:, None]
    if (
        model_type == "gemma2"
    ):  # Its attention gives left padding the mean of all rows. No pipeline reads that.
        needed &= ids > 0
    for name, number in ((0, 0), (2, 2), (4, 4), ("last_hidden_state", 4)):
        torch.testing.assert_close(states[name][needed], expected[number][needed])
    torch.testing.assert_close(model(ids, ids > 0).last_hidden_state, expected[4])  # It is left as it was.


def test_a_window_shorter_than_the_caption_is_left_to_transformers():
    config = transformers.MistralConfig(**SHAPE, **HEADS, sliding_window=4)
    model, mask = transformers.MistralModel(config), torch.ones(1, 5)
    assert causal_mask(model, mask) is mask
