"""--pipeline, against the whole diffusers pipeline with a tiny transformer."""

import functools
import inspect
import json
import re
import shutil

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load
from torch.utils.data import DataLoader

import datasets
from examples import stand_in_pipelines, train_flux
from tests.support import put, put_tar, run, tar_members

FLAN = "google/flan-t5-small"
# Three of about one length, which share a batch even where batches are trimmed.
CAPTIONS = [
    '<b>A &amp; "dog"',
    "a red bird",
    "a small horse in the field",
    "",
    "a cat runs near the sea " * 190 + "too",
]
MISREAD = ("HunyuanVideoPipeline", "Flux2Pipeline")  # by transformers 5
CANVAS = {"height": 32, "width": 32, "num_frames": 1, "use_resolution_binning": False}
ONE_STEP = {"num_inference_steps": 1, "guidance_scale": 0.0, "output_type": "latent", "return_dict": False}


@pytest.fixture
def extract(tmp_path):
    put_tar(tmp_path / "in/0.tar", {f"{n}.txt": caption.encode() for n, caption in enumerate(CAPTIONS)})

    def extract(model, *arguments, **flags):
        own = {"data_path": tmp_path / "in", "output": tmp_path / "out", "device": "cpu", "batch_size": 4}
        flags = own | {"layout": "webdataset", "model_path": model, "num_workers": 0} | flags
        return run("extract_text_features", "--pipeline", *arguments, **flags)

    return extract


def whole(folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    if (name := type(pipe).__name__) in MISREAD:  # this class takes tokenizer.json as it is
        side = "left" if name == "Flux2Pipeline" else "right"
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            folder / "tokenizer", padding_side=side
        )
        (pipe.tokenizer if name == "Flux2Pipeline" else pipe).tokenizer = tokenizer
    return pipe


def picture(pipe, count=1, **inputs):
    """Every picture starts from the same noise."""
    taken = inspect.signature(pipe.__call__).parameters
    options = {name: value for name, value in (CANVAS | ONE_STEP).items() if name in taken}
    return pipe(**inputs, **options, generator=[torch.Generator().manual_seed(0) for _ in range(count)])[0]


def batches(root, size):
    for batch in DataLoader(datasets.ShardReader(root, size, shuffle=False), batch_size=None):
        yield {name: value for name, value in batch.items() if "prompt" in name}


def stored(root):
    members = tar_members(root / "0.tar")
    return [load(members[f"{n}.prompt.safetensors"]) for n in range(len(CAPTIONS))]


@pytest.mark.exhaustive(but=["Flux", "Wan", "QwenImage", "HunyuanImage", "StableDiffusionXL", "Sana"])
@pytest.mark.parametrize("kind", stand_in_pipelines.KINDS)
def test_the_stored_tensors_give_the_prompts_picture(tmp_path, stand_in, extract, kind):
    output = extract(stand_in(kind), null_prompt=tmp_path / "null.pt")
    assert bool(re.search(r"Captions truncated: 1\b", output)) == (kind != "QwenImage21"), output
    assert ("`pipe(prompt)` is wrong" in output) == (f"{kind}Pipeline" in MISREAD)
    assert not re.search(f"Warning: ({kind}|T5)", output), output  # no fast path was dropped
    pipe = whole(stand_in(kind))
    expected = torch.cat([picture(pipe, prompt=[caption]) for caption in CAPTIONS])
    tolerance = float((expected[0] - expected[1]).abs().max()) / 50  # another caption could not pass
    assert tolerance > 0

    alone = torch.cat([picture(pipe, **batch) for batch in batches(tmp_path / "out", 1)])
    torch.testing.assert_close(alone, expected, atol=tolerance, rtol=0)
    [mixed] = batches(tmp_path / "out", len(CAPTIONS))
    # Qwen-Image 2.1's pictures depend on the batch's longest caption, in the pipeline too.
    together = picture(pipe, len(CAPTIONS), prompt=CAPTIONS) if kind == "QwenImage21" else expected
    torch.testing.assert_close(picture(pipe, len(CAPTIONS), **mixed), together, atol=tolerance, rtol=0)
    null = picture(pipe, **torch.load(tmp_path / "null.pt", weights_only=True))
    torch.testing.assert_close(null[0], expected[CAPTIONS.index("")], atol=tolerance, rtol=0)


def test_the_fast_path_changes_no_tensor_and_padding_is_not_stored(tmp_path, monkeypatch, stand_in, extract):
    from common.fast_t5 import FastT5

    shapes, packed = [], FastT5._packed
    monkeypatch.setattr(
        FastT5, "_packed", lambda t5, ids, *a: shapes.append(ids.shape) or packed(t5, ids, *a)
    )
    extract(stand_in("Wan"))
    assert set(shapes) == {(1, 512), (4, 16), (2, 16)}  # the last is the check
    count = len(shapes)
    assert "one caption at a time" in extract(stand_in("Wan"), "--no-fast", output=tmp_path / "stock")
    assert len(shapes) == count
    torch.testing.assert_close(stored(tmp_path / "out"), stored(tmp_path / "stock"), atol=1e-4, rtol=0)
    assert [len(tensors["prompt_embeds"]) for tensors in stored(tmp_path / "out")[1:]] == [4, 7, 1, 512]


def test_a_fast_path_that_is_wrong_is_dropped(tmp_path, monkeypatch, stand_in, extract):
    monkeypatch.setattr("common.pipelines.replay.row_of", lambda labels: torch.arange(len(labels)))
    assert "differs from the pipeline's own result" in extract(stand_in("Sana"))  # it skips an instruction
    pipe = whole(stand_in("Sana"))
    instruction = inspect.signature(pipe.__call__).parameters["complex_human_instruction"].default
    for caption, tensors in zip(CAPTIONS, stored(tmp_path / "out"), strict=True):
        embeds, mask, *_ = pipe.encode_prompt(caption, False, complex_human_instruction=instruction)
        torch.testing.assert_close(tensors["prompt_embeds"], embeds[mask.bool()].detach())


def test_the_launching_process_tokenises_only_for_the_check(tmp_path, monkeypatch, stand_in, extract):
    from common.pipelines.call import PromptCall

    calls, call = [], PromptCall.__call__
    monkeypatch.setattr(
        PromptCall, "__call__", lambda *given, **more: calls.extend(given[2]) or call(*given, **more)
    )
    captions = [f"a cat {number:02d}" for number in range(40)]
    extract(stand_in("ZImage"), data_path=put(tmp_path / "prompts.txt", "\n".join(captions)), num_workers=1)
    assert len([caption for caption in calls if caption in captions]) == 2


@pytest.mark.exhaustive(but=["ZImage", "HunyuanVideo"])
@pytest.mark.parametrize(
    ("kind", "loaded", "of"),
    [
        ("Flux2", 30, 40),
        ("Flux2Klein", 27, 36),
        ("ZImage", 2, 3),
        ("HunyuanVideo", 1, 3),
        ("QwenImage", 3, 3),
        ("QwenImage21", 3, 3),
        ("HunyuanImage", 1, 3),
        ("HunyuanVideo15", 1, 3),
    ],
)
def test_only_the_layers_that_are_read_are_loaded(tmp_path, monkeypatch, stand_in, extract, kind, loaded, of):
    from common import models

    weights, load_model = [], models.load

    def noting_weights(*arguments, **options):
        model = load_model(*arguments, **options)
        weights.append(" ".join(model.state_dict()))
        return model

    def layers(names):
        return len(set(re.findall(r"layers\.(\d+)\.self_attn", names)))

    monkeypatch.setattr(models, "load", noting_weights)
    extract(stand_in(kind))
    short = weights[0]
    weights.clear()
    extract(stand_in(kind), "--no-fast", output=tmp_path / "stock")
    assert (layers(short), layers(weights[0])) == (loaded, of)
    assert not re.search("visual|vision", short)
    torch.testing.assert_close(stored(tmp_path / "out"), stored(tmp_path / "stock"), atol=2e-4, rtol=2e-4)


def test_outside_the_table_unread_layers_stay_behind_too(tmp_path, monkeypatch, stand_in, extract):
    model = renamed(stand_in("HunyuanVideo"), tmp_path / "model", "HunyuanVideoFramepackPipeline")
    pipe = whole(stand_in("HunyuanVideo"))  # which has the same encode_prompt
    weights = pipe.text_encoder.num_parameters() + pipe.text_encoder_2.num_parameters()
    monkeypatch.setattr("common.devices.Compute.memory", 4 * weights - 1)
    assert "text encoders of HunyuanVideoFramepackPipeline need" in extract(model, "--no-fast", status=2)
    assert "from here on" not in extract(model)
    embeds, *_ = pipe.encode_prompt([CAPTIONS[1]])
    torch.testing.assert_close(stored(tmp_path / "out")[1]["prompt_embeds"], embeds[0].detach())


def test_bf16_keeps_the_fast_path_of_a_real_unmasked_t5(tmp_path, stand_in, extract, quick_16_bit_layers):
    """Its rounding grows to a quarter of these captions' features."""
    model = shutil.copytree(stand_in("CogVideoX"), tmp_path / "model")
    shutil.rmtree(model / "text_encoder")
    transformers.T5EncoderModel.from_pretrained(FLAN).save_pretrained(model / "text_encoder")
    transformers.AutoTokenizer.from_pretrained(FLAN).save_pretrained(model / "tokenizer")
    output = extract(
        model, data_path=put(tmp_path / "prompts.txt", "a </s> b\nTwo cats sleep\n"), dtype="bf16"
    )
    assert "T5: fast path" in output and "from here on" not in output


def test_a_t5_loop_that_is_wrong_in_bf16_alone_is_dropped(monkeypatch, stand_in, extract):
    from common.fast_t5 import FastT5

    packed = FastT5._packed
    monkeypatch.setattr(
        FastT5, "_packed", lambda *given: (out := packed(*given)) * (out.dtype == torch.float32)
    )
    assert "T5: the fast path differs from float32" in extract(stand_in("Wan"), dtype="bf16")


@pytest.mark.parametrize("kind", ["Flux", "QwenImage", "Lumina2"])
@pytest.mark.parametrize("error", [0, 0.03])
def test_bf16_hides_no_small_error_in_a_fast_path(tmp_path, monkeypatch, stand_in, extract, kind, error):
    from common.pipelines.replay import Replay

    assemble = Replay._assemble
    monkeypatch.setattr(Replay, "_assemble", lambda *arguments: assemble(*arguments) * (1 + error))
    prompts = put(tmp_path / "prompts.txt", "a cat\na red dog\n")
    output = extract(stand_in(kind), data_path=prompts, dtype="bf16", max_length=64)
    assert ("from here on" in output) == ("differs from the pipeline's own result" in output) == bool(error)


def test_only_the_text_side_is_read_and_the_record_guards_it(tmp_path, monkeypatch, stand_in, extract):
    model = shutil.copytree(stand_in("ZImage"), tmp_path / "model")
    for part in ("transformer", "vae", "scheduler"):
        shutil.rmtree(model / part)
    extract(model, num_workers=2)
    first = (tmp_path / "out/0.tar").read_bytes()
    assert "1 skipped" in extract(model)
    extract(model, "--check")
    extract(model, preview=tmp_path / "lengths.png")
    assert (tmp_path / "lengths.png").read_bytes().startswith(b"\x89PNG")
    extract(model, "--overwrite")
    assert (tmp_path / "out/0.tar").read_bytes() == first

    assert "max_sequence_length: 512 in the cache, 64 now" in extract(model, max_length=64, status=2)
    template = model / "tokenizer/chat_template.jinja"
    put(template, template.read_text() + "{# edited #}")
    assert "tokenizer" in extract(model, status=2)


def test_a_default_or_template_that_changes_with_diffusers_is_refused(monkeypatch, stand_in, extract):
    extract(stand_in("Lumina2"))
    call, build = inspect.unwrap(diffusers.Lumina2Pipeline.__call__), diffusers.Lumina2Pipeline.__init__
    with monkeypatch.context() as patch:
        patch.setattr(call, "__defaults__", tuple(128 if n == 256 else n for n in call.__defaults__))
        assert "max_sequence_length: 256 in the cache, 128 now" in extract(stand_in("Lumina2"), status=2)

    @functools.wraps(build)
    def with_another_instruction(pipe, **parts):
        build(pipe, **parts)
        pipe.system_prompt = "Paint."

    monkeypatch.setattr(diffusers.Lumina2Pipeline, "__init__", with_another_instruction)
    assert "prompt_handling" in extract(stand_in("Lumina2"), status=2)


def test_max_length_and_the_compute_type_are_followed(tmp_path, stand_in, extract):
    extract(stand_in("Flux"), max_length=24, dtype="bf16")
    pipe = diffusers.FluxPipeline.from_pretrained(stand_in("Flux")).to(torch.bfloat16)
    embeds, pooled, _ = pipe.encode_prompt(CAPTIONS[1], max_sequence_length=24)
    expected = {"prompt_embeds": embeds[0].detach(), "pooled_prompt_embeds": pooled[0].detach()}
    torch.testing.assert_close(stored(tmp_path / "out")[1], expected, atol=0.1, rtol=0.05)
    assert "fixed number of tokens" in extract(stand_in("StableDiffusionXL"), max_length=24, status=2)


def test_a_dry_run_sizes_flux_2_without_loading_it(tmp_path, stand_in, extract):
    model = shutil.copytree(stand_in("Flux2"), tmp_path / "model")
    config = json.loads((model / "text_encoder/config.json").read_text())
    config["text_config"]["hidden_size"] = 5120  # FLUX.2 dev's, which the weights here do not fit
    put(model / "text_encoder/config.json", json.dumps(config))
    # 5 captions of about 64 rows of 15,360 values, and the tar's own bytes
    assert "9.85MB" in extract(model, "--dry-run", dtype="bf16")


def language_model_rows(monkeypatch):
    """Lists how many rows each call of a language model's first layer computes."""
    from common import models

    rows, load_model = [], models.load

    def counting(*arguments, **options):
        model = load_model(*arguments, **options)
        for name, module in model.named_modules():
            if name.endswith("layers.0.mlp.down_proj"):
                module.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2].numel()))
        return model

    monkeypatch.setattr(models, "load", counting)
    return rows


@pytest.mark.exhaustive(but=["Flux2", "QwenImage"])
@pytest.mark.parametrize(
    ("kind", "template"),
    [
        ("Flux2", 36),
        ("HunyuanVideo", 95),
        ("HunyuanVideo15", 108),
        ("HunyuanImage", 34),
        ("QwenImage", 34),
        ("Sana", 208),
    ],
)
def test_templates_and_padding_are_computed_once(tmp_path, monkeypatch, stand_in, extract, kind, template):
    """`template` is about its length with the published tokenizer."""
    captions = [
        f"the {noun} on a {place}" for noun in ("cat", "dog", "bird") for place in ("boat", "car", "tree")
    ]
    rows = language_model_rows(monkeypatch)
    output = extract(
        stand_in(kind), data_path=put(tmp_path / "prompts.txt", "\n".join(captions)), batch_size=9
    )
    assert "from here on" not in output
    assert template + 9 * 4 <= rows[0] <= 1.15 * template + 9 * 10  # The later calls are the check's.
    pipe, data = whole(stand_in(kind)), datasets.ShardDataset(tmp_path / "out")
    arguments = inspect.signature(pipe.__call__).parameters
    more = {name: arguments[name].default for name in ["complex_human_instruction"] if name in arguments}
    for caption, item in zip(captions, data, strict=True):
        embeds = pipe.encode_prompt(caption, **more)[0][0].detach()
        assert len(item["prompt_embeds"]) == 512 if kind == "Flux2" else 5 <= len(item["prompt_embeds"]) < 16
        rows_read = embeds[: len(item["prompt_embeds"])]
        assert ((item["prompt_embeds"] - rows_read).norm(dim=1) / rows_read.norm(dim=1)).max() < 1e-3


def test_flux_2_stores_its_left_padding_once_and_both_readers_repeat_it(tmp_path, stand_in, extract):
    extract(stand_in("Flux2"), null_prompt=tmp_path / "null.pt")
    tails = [tensors.pop("prompt_embeds.tail") for tensors in stored(tmp_path / "out")]
    assert max(map(len, tails[:-1])) < 512 / 3 and len(tails[-1]) == 512
    expected = whole(stand_in("Flux2")).encode_prompt(CAPTIONS)[0].detach()
    assert expected[0, 0].any()
    data = datasets.ShardDataset(tmp_path / "out")
    [indices] = datasets.BucketBatchSampler(data, len(CAPTIONS), shuffle=False)
    for batch in (
        data.collate([data[index] for index in indices]),
        *batches(tmp_path / "out", len(CAPTIONS)),
    ):
        torch.testing.assert_close(batch["prompt_embeds"], expected, atol=2e-3, rtol=1e-3)
    dropped = datasets.ShardDataset(tmp_path / "out", null_prompt=tmp_path / "null.pt", caption_dropout=1)
    torch.testing.assert_close(
        dropped[0]["prompt_embeds"], expected[CAPTIONS.index("")], atol=2e-3, rtol=1e-3
    )


def test_left_padding_whose_rows_differ_is_stored_whole(tmp_path, monkeypatch, stand_in, extract):
    """In old libraries, a row that may attend to nothing attends to everything."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def as_of_old(*tensors, attn_mask, **options):
        if attn_mask is not None:
            attn_mask = attn_mask | ~attn_mask.any(-1, keepdim=True)
        return attend(*tensors, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", as_of_old)
    assert "from here on" in extract(stand_in("Flux2"), data_path=put(tmp_path / "prompts.txt", "a cat"))
    expected = whole(stand_in("Flux2")).encode_prompt("a cat")[0][0].detach()
    torch.testing.assert_close(datasets.ShardDataset(tmp_path / "out")[0]["prompt_embeds"], expected)


def test_a_fault_that_only_a_large_batch_has_is_found(monkeypatch, stand_in, extract):
    from common.pipelines.replay import Replay

    assemble = Replay._assemble
    monkeypatch.setattr(Replay, "_assemble", lambda *given: (out := assemble(*given)) * (len(out) < 4))
    assert "differs from the pipeline's own result" in extract(stand_in("Wan"), dtype="bf16")


def test_encoders_that_do_not_fit_are_refused_with_advice(monkeypatch, stand_in, extract):
    monkeypatch.setattr("common.devices.Compute.memory", 100_000)
    output = extract(stand_in("Flux"), status=2)
    assert "text encoders of FluxPipeline need" in output and "--dtype bf16" in output


def renamed(folder, target, name, **settings):
    index = json.loads((shutil.copytree(folder, target) / "model_index.json").read_text())
    return put(target / "model_index.json", json.dumps(index | {"_class_name": name} | settings)).parent


def test_outside_the_table_a_result_does_not_depend_on_its_batch(tmp_path, stand_in, extract):
    """CogView4 pads to its batch's longest caption, and gives no mask."""
    model = renamed(stand_in("LTX"), tmp_path / "model", "CogView4Pipeline")
    assert "Warning: CogView4" not in extract(model)
    pipe = diffusers.CogView4Pipeline.from_pretrained(model, transformer=None, vae=None)
    for caption, tensors in zip(CAPTIONS, stored(tmp_path / "out"), strict=True):
        embeds, _ = pipe.encode_prompt([caption], do_classifier_free_guidance=False)
        torch.testing.assert_close(tensors["prompt_embeds"], embeds[0].detach(), atol=1e-4, rtol=0)


def test_outside_the_table_a_later_batch_is_not_trusted_either(tmp_path, stand_in, extract):
    """With this setting, Mochi blanks a whole batch whose last caption is empty."""
    model = renamed(stand_in("LTX"), tmp_path / "model", "MochiPipeline", force_zeros_for_empty_prompt=True)
    extract(model, batch_size=2)
    pipe = diffusers.MochiPipeline.from_pretrained(model, transformer=None, vae=None)
    for caption, tensors in zip(CAPTIONS, stored(tmp_path / "out"), strict=True):
        embeds, *_ = pipe.encode_prompt([caption], do_classifier_free_guidance=False)
        torch.testing.assert_close(tensors["prompt_embeds"], embeds[0].detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("HunyuanDiTPipeline", "calls encode_prompt 2 times"),
        ("KandinskyPipeline", "has no encode_prompt"),
        ("PRXPipeline", "under their names"),
        ("GlmImagePipeline", "another use for it"),
        ("LattePipeline", "does not give them back"),
        ("LTX2Pipeline", "385 MB a caption"),
        ("NextYearsPipeline", "pip install -U diffusers"),
    ],
)
def test_an_uncertain_pipeline_is_refused_by_name(tmp_path, stand_in, extract, name, cause):
    output = extract(renamed(stand_in("LTX"), tmp_path / "model", name), status=2)
    assert name in output and cause in output
    assert not (tmp_path / "out").exists()


def test_a_pipeline_gets_its_own_features_by_default(tmp_path, models, stand_in, extract):
    def plain(model, status=0, *switches, **flags):
        flags = flags or {"layout": "webdataset", "data_path": tmp_path / "in"}
        output = tmp_path / f"out-{model.name}"
        return run(
            "extract_text_features", *switches, model_path=model, output=output, status=status, **flags
        )

    plain(flux := stand_in("Flux"))
    assert datasets.ShardDataset(tmp_path / "out-Flux")[0]["prompt_embeds"].shape[0] == 512
    plain(flux, 0, "--no-pipeline", "--overwrite")
    assert "0 done" in plain(flux) and "t5" in datasets.ShardDataset(tmp_path / "out-Flux")[0]
    assert "--no-pipeline" in plain(stand_in("StableDiffusion3"), 2, "--padding=zero")
    assert "--pipeline" not in plain(models.pyramid, 0, "--dry-run") + plain(models.t5, 0, "--dry-run")
    assert re.search("not a T5.*--pipeline", plain(stand_in("QwenImage"), 2, "--no-pipeline"))
    anno_file = put(tmp_path / "anno.jsonl", '{"text": "a", "text_fea": "a.pt"}')
    assert "--model-name pyramid_mmdit" in plain(stand_in("StableDiffusion3"), 2, anno_file=anno_file)
    assert "no model_index.json" in extract(models.t5, status=2)
    assert "is for --layout webdataset" in extract(models.t5, layout="pixart-sigma", status=2)


def test_unknown_tokens_are_counted_in_a_list_of_prompts(tmp_path, stand_in, extract):
    prompts = put(tmp_path / "prompts.txt", "a cat\n一只猫\na dog\n")
    assert "does not know: 1" in extract(stand_in("Flux"), data_path=prompts, max_length=16)
    [batch] = datasets.ShardReader(tmp_path / "out", 3, shuffle=False)
    assert batch["txt"] == ["a cat", "一只猫", "a dog"] and batch["prompt_embeds"].shape == (3, 16, 32)


def test_a_caption_is_too_long_for_a_pipeline_that_never_truncates(tmp_path, stand_in, extract):
    prompts = put(tmp_path / "prompts.txt", "a cat\n" + "a cat " * 5000)
    assert "tokens, and the limit is 8,192" in extract(stand_in("QwenImage21"), data_path=prompts, status=1)
    assert [item["txt"] for item in datasets.ShardDataset(tmp_path / "out")] == ["a cat"]


def test_truncation_is_t5s_even_below_clips_77_tokens(tmp_path, stand_in, extract):
    prompts = put(tmp_path / "prompts.txt", "a cat\n" + "a cat " * 10)
    assert "Captions truncated: 1" in extract(stand_in("Flux"), data_path=prompts, max_length=16)


def test_the_flux_example_learns(tmp_path, stand_in, capsys):
    train_flux.main(tmp_path, model=str(stand_in("Flux")), image_size=32, steps=12, learning_rate=1e-2)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 12 and sum(losses[-3:]) < 0.8 * sum(losses[:3])
    assert (tmp_path / "transformer/config.json").exists()
