"""A shortened language model and our causal mask, against the whole model with transformers' own mask."""

import pytest
import torch
import transformers

from common import models
from common._pipelines.replay import causal_mask
from common._pipelines.text_side import shortened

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


def test_a_window_shorter_than_the_caption_is_left_to_transformers():
    config = transformers.MistralConfig(**SHAPE, **HEADS, sliding_window=4)
    model, mask = transformers.MistralModel(config), torch.ones(1, 5)
    assert causal_mask(model, mask) is mask
