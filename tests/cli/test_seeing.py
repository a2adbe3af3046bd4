"""--image-to-video, and prompts that see the image, against what a pipeline gives its transformer."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import datasets
from tests import clips
from tests.cli.test_pipelines import renamed
from tests.cli.test_video import LOSSLESS, latents
from tests.shard_runs import picture
from tests.support import image_bytes, noise, put, put_tar, run

pytest.importorskip("av")


class Reached(Exception):
    pass


def given_to_the_transformer(pipe, **inputs):
    def stop(_module, _arguments, named):
        raise Reached(named)

    pipe.set_progress_bar_config(disable=True)
    with (
        pipe.transformer.register_forward_pre_hook(stop, with_kwargs=True),
        pytest.raises(Reached) as reached,
    ):
        pipe(num_inference_steps=2, **inputs)
    return reached.value.args[0]


def assert_close(ours, theirs):
    """Within the rounding of float16."""
    torch.testing.assert_close(ours.float(), theirs, atol=1e-3 * float(theirs.abs().max()), rtol=0)


@pytest.fixture
def frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "data/a.txt", "a red cat")
    return clips.shown(clips.make(tmp_path / "data/a.mkv", LOSSLESS, frames=18, size="64x32"), 32, 64)


def text(model, data_path="data", *arguments, **flags):
    flags = {"layout": "webdataset", "output": "text", "device": "cpu", "num_workers": 0} | flags
    return run("extract_text_features", *arguments, model_path=model, data_path=data_path, **flags)


@pytest.mark.parametrize(
    "kind",
    ["Wan2.1-I2V", "Wan2.2-I2V", "Wan2.2-TI2V", "HunyuanVideo15-I2V", "CogVideoX-I2V", "CogVideoX1.5-I2V"],
)
def test_the_condition_is_the_pipelines_own(monkeypatch, stand_in, frames, kind):
    latents("--image-to-video", data_path="data", output="latents", vae=stand_in(kind), frames=9, clips="all")
    item = datasets.ShardDataset("latents")[1]
    pipe = diffusers.DiffusionPipeline.from_pretrained(stand_in(kind))
    inputs = {"height": 32, "width": 64, "guidance_scale": 1}
    if kind.startswith("Hunyuan"):  # It would choose a size of its own.
        inputs, pipe.video_processor.calculate_default_height_width = {}, lambda **_: (32, 64)
    # CogVideoX's pipeline draws from the posterior.
    monkeypatch.setattr(
        "diffusers.models.autoencoders.vae.DiagonalGaussianDistribution.sample", lambda self, _: self.mean
    )
    given = given_to_the_transformer(
        pipe, image=Image.fromarray(frames[9]), prompt="a", num_frames=9, **inputs
    )
    states = given["hidden_states"][0].transpose(0, 1) if "Cog" in kind else given["hidden_states"][0]
    assert_close(item["condition"], states[:, :1] if "TI2V" in kind else states[len(item["latent"]) :])
    embeds = given.get("encoder_hidden_states_image", given.get("image_embeds"))
    assert ("image_embeds" in item) == (embeds is not None)
    if embeds is not None:
        assert_close(item["image_embeds"], embeds[0])


@pytest.mark.parametrize(("kind", "name"), [("hunyuan", "AutoencoderKLHunyuanVideo."), ("ltx", "LTXVideo")])
def test_other_families_are_refused_by_name(models, frames, kind, name):
    assert name in latents(
        "--image-to-video", data_path="data", vae=models.make("vae", kind, kind), frames=9, status=2
    )


def test_wans_image_embeds_are_those_of_the_rows_first_frame(tmp_path, stand_in, frames):
    model, table = (
        stand_in("Wan2.1-I2V"),
        put(tmp_path / "data/t.csv", "video,start,text\na.mkv,0.4,a red cat\n"),
    )
    text(model, table, null_prompt="null.pt", num_workers=1)
    [batch] = datasets.ShardReader("text", 1)
    assert not datasets.ShardDataset("text", members=["mkv"])[0]["mkv"]
    pipe = diffusers.DiffusionPipeline.from_pretrained(model)
    inputs = {"height": 32, "width": 64, "num_frames": 1, "guidance_scale": 1}
    expected = given_to_the_transformer(pipe, image=Image.fromarray(frames[4]), prompt="a red cat", **inputs)
    pipe.check_inputs = lambda *_: None  # It refuses `image` beside `image_embeds`, although it needs both.
    stored = {name: batch[name] for name in ("prompt_embeds", "image_embeds")}
    given = given_to_the_transformer(pipe, image=Image.new("RGB", (64, 32)), **stored, **inputs)
    for name in ("encoder_hidden_states", "encoder_hidden_states_image"):
        assert_close(given[name], expected[name])
    dropped = datasets.ShardDataset("text", null_prompt="null.pt", caption_dropout=1)[0]
    assert torch.equal(dropped["image_embeds"], batch["image_embeds"][0]) and dropped["txt"] == ""

    flags = {"data_path": table, "frames": 5, "clips": "all"}
    latents("--image-to-video", output="bare", vae=model / "vae", **flags)
    with pytest.raises(ValueError, match="with --image-to-video and the whole pipeline"):
        datasets.ShardDataset(["bare", "text"])
    latents("--image-to-video", output="latents", vae=model, **flags)
    for roots in (["latents", "text"], ["text", "latents"]):
        own = pipe.encode_image(Image.fromarray(frames[9]))[0].detach()
        assert_close(datasets.ShardDataset(roots)[1]["image_embeds"], own)


def test_text_that_has_seen_another_video_does_not_join(tmp_path, stand_in, frames):
    text(model := stand_in("Wan2.1-I2V"))
    clips.make(tmp_path / "data/a.mkv", f"-vf negate {LOSSLESS}", frames=5, size="64x32")
    latents(data_path="data", output="latents", vae=model, frames=5)
    with pytest.raises(ValueError, match="different photos"):
        datasets.ShardDataset(["latents", "text"])
    before = datasets.ShardDataset("text")[0]["image_embeds"]
    assert "1 encoded" in text(model)
    assert not torch.allclose(
        datasets.ShardDataset(["latents", "text"])[0]["image_embeds"], before, atol=0.01
    )


def pass_token_types(pipe):
    """Give the text encoder all that its processor makes. diffusers drops the tokens' types."""
    made, process = {}, type(pipe.processor).__call__

    class Processor(type(pipe.processor)):
        def __call__(self, **inputs):
            result = process(self, **inputs)
            made["mm_token_type_ids"] = result["mm_token_type_ids"]
            return result

    pipe.processor.__class__ = Processor
    pipe.text_encoder.register_forward_pre_hook(
        lambda _, given, named: (given, named | made), with_kwargs=True
    )
    return pipe


@pytest.mark.exhaustive(but=["QwenImageEditPlus"])
@pytest.mark.parametrize("kind", ["QwenImageEdit", "QwenImageEditPlus"])
def test_an_editors_prompt_has_seen_its_source(tmp_path, monkeypatch, stand_in, kind):
    monkeypatch.chdir(tmp_path)
    sources = [noise(0, 40, 60), noise(1, 40, 60), noise(2, 50, 30)]
    put_tar(
        tmp_path / "in/0.tar",
        {
            f"{number}.{suffix}": data
            for number, source in enumerate(sources)
            for suffix, data in {
                "png": image_bytes(noise(9)),
                "source.png": image_bytes(source),
                "txt": b"a cat",
            }.items()
        },
    )
    assert "--image-column names the source" in text(stand_in(kind), "in", status=1)
    text(stand_in(kind), "in", image_column="source", num_workers=1)
    pipe = pass_token_types(diffusers.DiffusionPipeline.from_pretrained(stand_in(kind)))
    pipe._encode_vae_image = lambda image, generator: torch.zeros(1, 16, 1, 2, 2)  # It is slow at 1024 px.
    found = []
    for source, batch in zip(sources, datasets.ShardReader("text", 1, shuffle=False), strict=True):
        inputs = {"image": Image.fromarray(source), "height": 32, "width": 32}
        expected = given_to_the_transformer(pipe, prompt="a cat", **inputs)
        stored = {name: batch[name] for name in ("prompt_embeds", "prompt_embeds_mask")}
        found.append(given_to_the_transformer(pipe, **stored, **inputs)["encoder_hidden_states"])
        torch.testing.assert_close(found[-1], expected["encoder_hidden_states"])
    assert not np.allclose(found[0], found[1], atol=1e-3)
    text(stand_in(kind), "in", image_column="source", preview="sheet.png")


def test_an_editor_is_not_shown_the_target_by_mistake(shards, stand_in):
    model = stand_in("QwenImageEditPlus")
    shards.photos([1, 2], "target")
    for number in (1, 2):
        put(
            shards.folder / f"source/{number:04d}.png", image_bytes(noise(number - 1, 16, 16))
        )  # a chain of edits
    rows = "".join(f"target/{n:04d}.png,source/{n:04d}.png,a cat\n" for n in (1, 2))
    table = put(shards.folder / "edits.csv", f"file_name,control,text\n{rows}")
    assert "more than one image column" in text(model, table, status=2)
    shards.latents(table, "targets")
    shards.latents(table, "sources", image_column="control")
    text(model, table, image_column="file_name")
    with pytest.raises(ValueError, match="have seen the images of .*targets"):
        datasets.ShardDataset(["targets", "text"], extra={"source": "sources"})
    text(model, table, image_column="control")
    assert len(datasets.ShardDataset(["targets", "text"], extra={"source": "sources"})) == 2
    assert len(datasets.ShardDataset(["sources", "text"], extra={"edited": "targets"})) == 2
    shards.parquet("edits.parquet", [{"before": picture(1), "after": picture(2), "text": "a cat"}])
    for column in ("before", "after"):
        shards.latents("edits.parquet", column, image_column=column)
    text(model, "edits.parquet", image_column="after", output="leaked")
    with pytest.raises(ValueError, match="have seen the images of .*after"):
        datasets.ShardDataset(["after", "leaked"], extra={"source": "before"})
    shards.latents(table, "flipped", "--flip")
    with pytest.raises(ValueError, match="--flip"):
        datasets.ShardDataset(["flipped", "text"])
    for flag in ("--images", "--image-column=none", "--null-prompt=null.pt", "--max-length=9"):
        assert "Leave out" in text(model, table, "--image-column=control", flag, output="other", status=2)


def test_a_pipeline_never_gets_half_of_its_conditioning(tmp_path, stand_in, frames):
    wan, both_ends = stand_in("Wan2.1-I2V"), tmp_path / "both-ends"
    config = shutil.copytree(wan, both_ends) / "transformer/config.json"
    put(config, json.dumps(json.loads(config.read_text()) | {"pos_embed_seq_len": 514}))
    for model, step in {
        both_ends: "last frame too",
        stand_in("HunyuanVideo15-I2V"): "--image-to-video, which adds the image_embeds",
        renamed(wan, tmp_path / "sky", "SkyReelsV2ImageToVideoPipeline"): "encode the images in your trainer",
        renamed(wan, tmp_path / "llava", "HunyuanVideoImageToVideoPipeline"): "prompts in your trainer",
    }.items():
        assert step in text(model, status=2)
    assert "last frame too" in latents(
        "--image-to-video", data_path="data", vae=both_ends, frames=5, status=2
    )
    cosmos = renamed(wan, tmp_path / "cosmos", "Cosmos2VideoToWorldPipeline")  # It has Wan's autoencoder.
    assert "class Cosmos2" in latents("--image-to-video", data_path="data", vae=cosmos, frames=5, status=2)
    assert "pipeline for text alone" in text(wan, put(tmp_path / "prompts.txt", "a cat"), status=2)
    for kind in ("Wan2.2-I2V", "CogVideoX-I2V"):  # Their image goes only through the autoencoder.
        assert "batches" in text(stand_in(kind), output=kind)
        assert "image_embeds" not in datasets.ShardDataset(kind)[0]
