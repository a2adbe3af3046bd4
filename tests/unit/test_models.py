import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, CLIPTextModel, CLIPTextModelWithProjection, T5EncoderModel

from common import models
from common.errors import UsageError
from common.models.fingerprint import fingerprint
from examples import stand_ins

CPU = {"device": torch.device("cpu"), "dtype": torch.float32}
CAPTIONS = ["A red rocket, at night.", "the cat's café", ""]
PARTS = {"vae": AutoencoderKL, "text_encoder": CLIPTextModel}


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    return stand_ins.stable_diffusion(tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="module")
def mmdit(tmp_path_factory):
    return stand_ins.pyramid(tmp_path_factory.mktemp("mmdit"), "pyramid_mmdit")


@pytest.fixture(scope="module")
def flan():
    return models.locate("google/flan-t5-small", ("tokenizer", ""), kind="tokenizer")


@pytest.fixture(params=PARTS)
def part(request, sd, tmp_path):
    """A copy, free to damage, of a model from each library."""
    return PARTS[request.param], shutil.copytree(sd / request.param, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    [path] = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def assert_same_weights(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_whole_sharded_and_variant_weights_load(part, tmp_path, variant, shard_size):
    cls, folder = part
    reference = cls.from_pretrained(folder)
    reference.save_pretrained(tmp_path / "saved", variant=variant, max_shard_size=shard_size)
    files = models.locate(tmp_path / "saved")
    assert set(files.files) == set((tmp_path / "saved").iterdir())
    assert (len(files.files) > 3) == (shard_size == "100KB")
    model = models.load(cls, files, **CPU)
    assert_same_weights(model, reference)
    assert not model.training
    assert not any(weight.requires_grad for weight in model.parameters())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bin_weights_load_and_run_no_code(part, tmp_path):
    cls, folder = part
    [safe] = folder.glob("*.safetensors")
    reference = cls.from_pretrained(folder)
    path = folder / ("diffusion_pytorch_model.bin" if cls is AutoencoderKL else "pytorch_model.bin")
    torch.save(load_file(safe), path)
    assert models.locate(folder).files[1] == safe
    safe.unlink()
    assert_same_weights(models.load(cls, models.locate(folder), **CPU), reference)

    torch.save({"weight": Trap(tmp_path / "ran")}, path)
    with pytest.raises(UsageError, match="Cannot load"):
        models.load(cls, models.locate(folder), **CPU)
    assert not (tmp_path / "ran").exists()
    os.truncate(path, 200)
    with pytest.raises(UsageError, match="truncated"):
        models.locate(folder)


def test_a_missing_tensor_is_not_filled_in(part):
    cls, folder = part
    edit_weights(folder, lambda tensors: dict(sorted(tensors.items())[:-1]))
    with pytest.raises(UsageError, match="weights lack"):
        models.load(cls, models.locate(folder), **CPU)


def test_a_tensor_of_another_shape_is_refused(part):
    cls, folder = part
    edit_weights(folder, lambda tensors: tensors | {max(tensors): torch.zeros(3)})
    with pytest.raises(UsageError, match="another shape"):
        models.load(cls, models.locate(folder), **CPU)


def test_a_config_that_leaves_layers_out_is_refused(part):
    cls, folder = part
    edit_config(folder, **({"use_quant_conv": False} if cls is AutoencoderKL else {"num_hidden_layers": 1}))
    with pytest.raises(UsageError, match="weights also hold"):
        models.load(cls, models.locate(folder), **CPU)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "has no weights in vae/ or its top folder"),
        ("model.safetensors", lambda data: data[:-4], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", None, "lacks config.json"),
        ("config.json", lambda data: data[:-9], "Cannot read .*config.json"),
        ("config.json", lambda data: b"[]", "not a JSON object"),
    ],
)
def test_a_damaged_folder_is_named(sd, tmp_path, name, content, message):
    path = shutil.copytree(sd / "text_encoder", tmp_path / "model") / name
    if content:
        path.write_bytes(content(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(UsageError, match=message):
        models.load(CLIPTextModel, models.locate(path.parent, ("vae", "")), **CPU)


def test_a_model_that_a_newer_library_saved_is_not_blamed(part):
    cls, folder = part
    edit_weights(folder, lambda tensors: {f"renamed.{name}": tensor for name, tensor in tensors.items()})
    with pytest.raises(UsageError, match="Give the right model"):
        models.load(cls, models.locate(folder), **CPU)
    edit_config(
        folder, **{"_diffusers_version" if cls is AutoencoderKL else "transformers_version": "99.1.0"}
    )
    with pytest.raises(UsageError, match="saved by .* 99.1.0, and this is .*pip install -U"):
        models.load(cls, models.locate(folder), **CPU)


@pytest.mark.parametrize(
    ("library", "installed", "config", "needed"),
    [
        ("torch", "2.1.2+cu118", {}, "2.4"),
        ("transformers", "4.39.3", {}, "4.46"),
        ("transformers", "4.57.1", {"rope_parameters": {"rope_theta": 1e6}}, "5.0"),
    ],
)
def test_a_library_that_is_too_old_is_named(sd, tmp_path, monkeypatch, library, installed, config, needed):
    folder = shutil.copytree(sd / "text_encoder", tmp_path / "model")
    edit_config(folder, **config)
    monkeypatch.setattr(sys.modules[library], "__version__", installed)
    with pytest.raises(UsageError, match=f"needs {library} {needed} or later, and this is {installed[:5]}"):
        models.load(CLIPTextModel, models.locate(folder), **CPU)


def test_wrong_paths(sd):
    with pytest.raises(UsageError, match="is a file"):
        models.locate(sd / "model_index.json")
    with pytest.raises(UsageError, match="is a folder"):
        models.locate_file(sd)
    with pytest.raises(UsageError, match="does not exist"):
        models.locate_file(sd / "vq.pt")
    with pytest.raises(UsageError, match="has no tokenizer in tokenizer_2/"):
        models.locate(sd, ["tokenizer_2"], kind="tokenizer")
    with pytest.raises(UsageError, match="--revision"):
        models.locate(sd, ["vae"], revision="v1")


@pytest.mark.parametrize(
    ("cls", "subfolder", "message"),
    [
        (UNet2DConditionModel, "vae", "AutoencoderKL.*class UNet2DConditionModel"),
        (AutoencoderKL, "text_encoder", "clip_text_model.*Give a model of class AutoencoderKL"),
        (CLIPTextModel, "unet", "UNet2DConditionModel.*class CLIPTextModel"),
        (CLIPTextModelWithProjection, "text_encoder", "as CLIPTextModelWithProjection.*weights lack"),
    ],
)
def test_another_class_is_refused(sd, cls, subfolder, message):
    with pytest.raises(UsageError, match=message):
        models.load(cls, models.locate(sd, [subfolder]), **CPU)


def test_clip_loads_from_a_folder_with_a_projection_or_with_old_names(mmdit, tmp_path):
    folder = shutil.copytree(mmdit / "text_encoder", tmp_path / "clip")
    edit_weights(
        folder, lambda tensors: tensors | {"text_model.embeddings.position_ids": torch.arange(77)[None]}
    )
    ids = torch.arange(10)[None]
    plain = models.load(CLIPTextModel, models.locate(folder), **CPU)
    projecting = models.load(CLIPTextModelWithProjection, models.locate(folder), **CPU)
    assert torch.equal(plain(ids).last_hidden_state, projecting(ids).last_hidden_state)


@pytest.mark.parametrize(
    ("kind", "name"), [("t5", "T5EncoderModel"), ("umt5", "UMT5EncoderModel"), ("mt5", "MT5EncoderModel")]
)
def test_t5_is_chosen_by_its_config_and_keeps_wo_in_float32(tmp_path, kind, name):
    folder = stand_ins.t5(tmp_path, kind)
    edit_config(folder, tie_word_embeddings=False)  # as published, with the embedding stored once
    stored = load_file(folder / "model.safetensors")
    assert "encoder.embed_tokens.weight" not in stored
    model = models.load_t5(models.locate(folder), "cpu", torch.float16)
    assert type(model).__name__ == name
    assert torch.equal(model.encoder.embed_tokens.weight, stored["shared.weight"].half())
    layer = model.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi_0.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


def test_load_t5_refuses_other_models(sd):
    with pytest.raises(UsageError, match="clip_text_model.*class T5EncoderModel"):
        models.load_t5(models.locate(sd, ["text_encoder"]), **CPU)


def test_the_published_flan_t5_loads_quietly_as_the_stock_library_loads_it(capfd, recwarn):
    files = models.locate("google/flan-t5-small", ("text_encoder", ""))
    assert [path.name for path in files.files] == ["config.json", "model.safetensors"]
    assert not files.stand_in
    model = models.load_t5(files, **CPU)
    assert (capfd.readouterr(), len(recwarn)) == (("", ""), 0)
    assert_same_weights(model, T5EncoderModel.from_pretrained("google/flan-t5-small"))


def test_the_listed_files_are_all_that_a_tokenizer_needs(flan, tmp_path):
    for path in flan.files:
        shutil.copy(path, tmp_path)
    (tmp_path / "spiece.model").write_text("not listed, so not read")
    copy = models.locate(tmp_path, kind="tokenizer")
    assert fingerprint(copy) == fingerprint(flan)
    assert models.tokenizers.load(copy)(CAPTIONS) == AutoTokenizer.from_pretrained("google/flan-t5-small")(
        CAPTIONS
    )


@pytest.mark.parametrize("with_config", [True, False])
def test_a_t5_tokenizer_with_only_spiece_model(flan, tmp_path, with_config):
    spiece = shutil.copy(hf_hub_download("google/flan-t5-small", "spiece.model"), tmp_path)
    if with_config:
        shutil.copy(flan.files[0], tmp_path)
    ids = models.tokenizers.load(models.locate(tmp_path, kind="tokenizer"))(CAPTIONS).input_ids
    assert ids == sentencepiece.SentencePieceProcessor(model_file=spiece).encode(CAPTIONS, add_eos=True)


def test_a_clip_tokenizer_with_only_vocabulary_and_merges(sd, tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(sd / "tokenizer" / name, tmp_path)
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    tokens = ["<|startoftext|>", "a</w>", "cat</w>", *["<|endoftext|>"] * 74]
    tokenizer = models.tokenizers.load(models.locate(tmp_path, kind="tokenizer"))
    assert tokenizer("A cat", padding="max_length").input_ids == [vocabulary[token] for token in tokens]

    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "!"}')  # where SD 2 sets it
    assert models.tokenizers.load(models.locate(tmp_path, kind="tokenizer")).pad_token_id == vocabulary["!"]
    (tmp_path / "vocab.json").write_text("{")
    with pytest.raises(UsageError, match="Cannot load the tokenizer"):
        models.tokenizers.load(models.locate(tmp_path, kind="tokenizer"))


def test_padding_and_truncation_are_on_the_right_whatever_the_config_says(mmdit, tmp_path):
    path = shutil.copytree(mmdit / "tokenizer_3", tmp_path / "t5") / "tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"padding_side": "left", "truncation_side": "left"})
    )
    tokenizer = models.tokenizers.load(models.locate(path.parent, kind="tokenizer"))
    ids = tokenizer(["cat", "a red boat"], max_length=3, padding="max_length", truncation=True).input_ids
    assert list(map(tokenizer.convert_ids_to_tokens, ids)) == [
        ["▁cat", "</s>", "<pad>"],
        ["▁a", "▁red", "</s>"],
    ]


def test_finding_a_model_imports_no_heavy_library(sd):
    code = f"""
import sys
from common import autoencoders, models
from common.models import fingerprint, tokenizers
fingerprint.fingerprint(models.locate({str(sd)!r}, ["tokenizer"], kind="tokenizer"))
autoencoders.describe({str(sd)!r}).scaling()
print(sorted({{"torch", "diffusers", "transformers", "common.models.checkpoints"}} & sys.modules.keys()))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert output == "[]\n"


def test_stand_ins_are_marked_and_their_neighbours_are_not(sd, tmp_path):
    assert models.locate(sd, ["unet"]).stand_in
    assert models.locate_file(sd / "vae/diffusion_pytorch_model.safetensors").stand_in
    shutil.copy(sd / "STAND_IN.txt", tmp_path)
    assert not models.locate(shutil.copytree(sd / "unet", tmp_path / "unet")).stand_in


def test_stand_ins_depend_on_their_seed_alone(tmp_path):
    state = torch.get_rng_state()
    prints = [fingerprint(models.locate(stand_ins.vae(tmp_path / str(i), seed=i // 2))) for i in range(3)]
    assert prints[0] == prints[1] != prints[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_each_word_is_one_token_for_the_t5_stand_in(mmdit):
    tokenizer = models.tokenizers.load(models.locate(mmdit, ["tokenizer_3"], kind="tokenizer"))
    assert tokenizer.tokenize(" ".join(stand_ins.WORDS)) == [f"▁{word}" for word in stand_ins.WORDS]


def test_the_unet_stand_in_has_sds_layers_and_peaked_attention(sd):
    unet = models.load(UNet2DConditionModel, models.locate(sd, ["unet"]), **CPU)
    assert len(unet.attn_processors) == 32
    layer, inputs = unet.up_blocks[3].attentions[1].transformer_blocks[0].attn1, []
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    unet(torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0)), 101, torch.zeros(1, 77, 32))
    query, key = (layer.head_to_batch_dim(project(inputs[0])) for project in (layer.to_q, layer.to_k))
    assert layer.get_attention_scores(query, key).amax(-1).median() > 20 / 256
