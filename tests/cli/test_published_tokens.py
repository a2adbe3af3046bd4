"""Tokens are those of the model's own files, whatever transformers builds. tests/old compares version 4."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from common import models as model_files
from datasets import ShardDataset
from examples import stand_in_pipelines
from tests import published_tokens
from tests.published_tokens import CAPTIONS
from tests.support import put, put_lines, run

OTHER_TOKENS = "which the installed pipeline would not give"


def assert_as_the_file(tokenizer, folder):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer(CAPTIONS).input_ids == [each.ids for each in reference.encode_batch(CAPTIONS)]


@pytest.mark.parametrize(
    "kind", [kind for kind in stand_in_pipelines.KINDS if kind[:15] != "StableDiffusion"]
)
def test_a_pipelines_tokens_are_those_of_its_file(stand_in, kind):
    tokenizers = published_tokens.loaded(stand_in(kind))
    [part] = (part for part in tokenizers if (stand_in(kind) / part / "tokenizer.json").exists())
    assert_as_the_file(tokenizers[part], stand_in(kind) / part)
    assert tokenizers[part].padding_side == ("left" if kind in ("Flux2", "Sana", "Lumina2") else "right")


def test_a_plain_t5s_and_umt5s_tokens_are_those_of_their_files(stand_in):
    for source in ("google/flan-t5-small", stand_in("Wan") / "tokenizer"):
        files = model_files.locate(source, kind="tokenizer")
        assert_as_the_file(model_files.tokenizers.load(files), files.path)


def test_a_pipeline_with_only_spiece_model_gets_sentencepieces_tokens(tmp_path, stand_in):
    """As PixArt, CogVideoX and LTX-Video are published. This is T5's real vocabulary."""
    import sentencepiece

    model = shutil.copytree(
        stand_in("CogVideoX"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer")
    )
    for name in ("spiece.model", "tokenizer_config.json", "special_tokens_map.json"):
        hf_hub_download("google/flan-t5-small", name, local_dir=model / "tokenizer")
    reference = sentencepiece.SentencePieceProcessor(str(model / "tokenizer/spiece.model"))
    tokens = published_tokens.loaded(model)["tokenizer"](CAPTIONS).input_ids
    assert tokens == reference.encode(CAPTIONS, add_eos=True)


def test_settings_that_overrule_the_file_in_transformers_4_still_do(tmp_path, stand_in):
    model = shutil.copytree(stand_in("HunyuanVideo"), tmp_path / "model")
    file, settings, index = (
        model / name
        for name in ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json", "model_index.json")
    )
    put(file, json.dumps(json.loads(file.read_text()) | {"post_processor": None}))
    put(settings, settings.read_text().replace("padding_side", "unused"))
    tokenizer = published_tokens.loaded(model)["tokenizer"]
    assert (tokenizer("a").input_ids[0], tokenizer.padding_side) == (1, "left")
    put(index, index.read_text().replace("LlamaTokenizerFast", "PreTrainedTokenizerFast"))
    tokenizer = published_tokens.loaded(model)["tokenizer"]
    assert (len(tokenizer("a").input_ids), tokenizer.padding_side) == (1, "right")


@pytest.fixture
def extract(tmp_path, stand_in):
    def extract(kind, captions, *arguments):
        data = put_lines(tmp_path / "prompts.jsonl", [{"text": caption} for caption in captions])
        flags = {"layout": "webdataset", "data_path": data, "model_path": stand_in(kind), "device": "cpu"}
        output = run("extract_text_features", "--pipeline", *arguments, output=tmp_path / "out", **flags)
        return output, list(ShardDataset(tmp_path / "out"))

    return extract


@pytest.mark.parametrize("flags", [[], ["--no-fast"]], ids=str)
def test_hunyuan_video_keeps_its_spaces_and_its_chinese(extract, flags):
    output, items = extract("HunyuanVideo", ["一只猫", "两只狗", "a red cat", "aredcat"], *flags)
    assert f"{OTHER_TOKENS}: 4" in output
    assert len({repr(item["prompt_embeds"].tolist()) for item in items}) == 4


def test_clip_reads_curly_quotation_marks_as_straight_ones(extract):
    output, (curly, straight, bare) = extract("StableDiffusion", ["a “cat”", 'a "cat"', "a cat"])
    assert f"{OTHER_TOKENS}: 1" in output and "`pipe(prompt)` is wrong" not in output
    torch.testing.assert_close(curly["prompt_embeds"], straight["prompt_embeds"])
    assert not torch.allclose(curly["prompt_embeds"], bare["prompt_embeds"], atol=0.01)


def test_quoted_text_that_is_too_long_for_the_second_encoder_is_counted(extract):
    output, items = extract("HunyuanVideo15", ['a "' + "cat " * 70 + '" sign', "a cat"])
    assert "Captions truncated: 1" in output and len(items[1]["prompt_embeds"]) < 40


def test_wan_gets_umt5s_unknown_token_and_counts_it(extract, stand_in):
    output, (item, _) = extract("Wan", ["猫", "a cat"])
    assert "does not know: 1" in output and f"{OTHER_TOKENS}: 1" in output
    space = Tokenizer.from_file(str(stand_in("Wan") / "tokenizer/tokenizer.json")).token_to_id("▁")
    encoder = transformers.UMT5EncoderModel.from_pretrained(stand_in("Wan") / "text_encoder")
    expected = encoder(torch.tensor([[space, 3, 1]])).last_hidden_state[0].detach()
    torch.testing.assert_close(item["prompt_embeds"], expected, atol=1e-4, rtol=0)
