"""--layout musubi through both command lines, against musubi-tuner's names and plain diffusers."""

import shlex
import shutil
import signal
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional as F

from common import messages
from common.cache import info
from common.cache.claims import Claim
from common.cache.record import Record
from common.distributed import signals
from common.loop import work
from tests import clips
from tests.cli.test_seeing import pass_token_types
from tests.cli.test_video import LOSSLESS
from tests.musubi_runs import REFERENCE, error, latents, names, photo, read, text, write_toml
from tests.support import ROOT, TORCHRUN, execute, image_bytes, noise, put, put_lines, run, snapshot

pytestmark = pytest.mark.usefixtures("no_workers")
BF16 = 0.004  # the relative error of storing in bfloat16


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


def scaled_mean(vae, pixels):
    """The latent of uint8 ([T,] H, W, 3), as each model's trainer wants it."""
    inputs = pixels if torch.is_tensor(pixels) else torch.tensor(pixels).movedim(-1, 0) / 127.5 - 1
    if "latents_std" in vae.config and vae.config.latents_std:
        mean = vae.encode(inputs.reshape(1, 3, -1, *inputs.shape[-2:])).latent_dist.mean[0]
        shift, std = (
            torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
        )
        return (mean - shift) / std
    mean = vae.encode(inputs[None]).latent_dist.mean
    return vae.bn(F.pixel_unshuffle(mean, 2))[0] if hasattr(vae, "bn") else mean[0]


def vae_of(pipeline):
    return diffusers.AutoModel.from_pretrained(f"{pipeline}/vae").eval()


@pytest.mark.exhaustive(but=["Wan", "QwenImage", "ZImage", "Flux2"])
@pytest.mark.parametrize(
    ("kind", "name", "long_name", "latent", "embeds"),
    [
        ("Wan", "wan", "wan", "latents_1x8x12_bfloat16", "varlen_t5_bfloat16"),
        ("QwenImage", "qi", "qwen_image", "latents_1x8x12_bfloat16", "varlen_vl_embed_bfloat16"),
        ("ZImage", "zi", "z_image", "latents_1x8x12_float32", "varlen_llm_embed_bfloat16"),
        ("Flux2", "f2d", "flux_2_dev", "latents_4x6_float32", "ctx_vec_bfloat16"),
        ("Flux2Klein", "f2k9b", "flux_2_klein_9b", "latents_4x6_float32", "ctx_vec_bfloat16"),
    ],
)
def test_each_architecture(stand_in, kind, name, long_name, latent, embeds):
    model, captions = stand_in(kind), {"short": "a cat", "long": "a dog runs " * 400}
    pixels = photo("data/short.png", 0, (101, 64), captions["short"])
    photo("data/long.png", 1, (96, 64), captions["long"])
    write_toml({"image_directory": "data", "resolution": [96, 64]})
    flags = {"architecture": name} if kind == "Flux2Klein" else {}  # The stand-in has neither model's width.
    latents(model, **flags)
    assert "Captions truncated: 1" in text(model, **flags)
    assert names("data") == [
        f"{start}_{name}{end}.safetensors"
        for start, end in [("long_0096x0064", ""), ("long", "_te"), ("short_0101x0064", ""), ("short", "_te")]
    ]
    tensors, metadata = read(f"data/short_0101x0064_{name}.safetensors")
    assert metadata == {"architecture": long_name, "width": "101", "height": "64", "format_version": "1.0.1"}
    assert list(tensors) == [latent] and latent.endswith(str(tensors[latent].dtype).replace("torch.", "_"))
    assert error(tensors[latent], scaled_mean(vae_of(model), pixels[:, 2:98])) < BF16

    pipe = diffusers.DiffusionPipeline.from_pretrained(model)
    if kind == "Flux2":
        pipe.tokenizer.tokenizer.padding_side = "left"  # as published
    for stem, caption in captions.items():
        tensors, metadata = read(f"data/{stem}_{name}_te.safetensors")
        assert metadata == {"architecture": long_name, "caption1": caption.strip(), "format_version": "1.0.1"}
        options = {"do_classifier_free_guidance": False} if kind in ("Wan", "ZImage") else {}
        length = 1024 if kind == "QwenImage" else 512
        expected = pipe.encode_prompt(caption.strip(), max_sequence_length=length, **options)[0][0]
        expected = expected[expected.any(1)] if kind == "Wan" else expected
        assert list(tensors) == [embeds] and error(tensors[embeds], expected) < BF16
        assert (len(expected) == length) == (stem == "long" or "Flux2" in kind)
    latents(model, "--check", **flags)
    text(model, "--check", **flags)
    assert info.report(Path("data"), verify=True) == 0


@pytest.mark.exhaustive(but=["Flux2"])
@pytest.mark.parametrize("kind", ["Wan", "QwenImage", "ZImage", "Flux2"])
def test_a_preview_decodes_the_unscaled_mean(stand_in, monkeypatch, kind):
    pixels, decoded = photo("data/a.png"), []
    write_toml({"image_directory": "data"})
    latents(stand_in(kind))
    monkeypatch.setattr("common.preview._show_decoded", lambda _axes, image, _crop: decoded.append(image))
    latents(stand_in(kind), preview="sheet.png")
    vae, inputs = vae_of(stand_in(kind)), torch.tensor(pixels).movedim(-1, 0)[None] / 127.5 - 1
    mean = vae.encode(inputs[:, :, None] if kind in ("Wan", "QwenImage") else inputs).latent_dist.mean
    assert error(decoded[0], vae.decode(mean).sample.clamp(-1, 1).view(3, 64, 64)) < 0.02


def test_clips_have_musubis_names(stand_in):
    clips.make(Path("videos/clip.mp4"), frames=50, size="160x96")
    put(Path("videos/clip.txt"), "a card")
    cases = REFERENCE["windows"]["cases"]
    entries = (
        {"video_directory": "videos", "cache_directory": f"c{n}"} | case for n, case in enumerate(cases)
    )
    write_toml(*(entry | {"files": None} for entry in entries))
    assert "too short for a clip of 81 frames: 1 (" in latents(stand_in("Wan"))
    assert [names(f"c{n}") for n in range(len(cases))] == [case["files"] for case in cases]
    text(stand_in("Wan"))
    assert all("clip_wan_te.safetensors" in names(f"c{n}") for n in range(len(cases)))


@pytest.mark.parametrize("kind", ["Wan2.1-I2V", "Wan2.2-I2V"])
def test_image_to_video_at_another_rate(stand_in, kind):
    video = clips.make(Path("videos/a.mkv"), LOSSLESS, frames=20, size="128x128")
    frames = clips.shown(video, 128, 128).reshape(20, 64, 2, 64, 2, 3).mean((2, 4))
    put_lines(Path("videos.jsonl"), [{"video_path": "videos/a.mkv", "caption": "a card"}])
    keys = {"target_frames": [6], "frame_extraction": "chunk", "source_fps": 30.0}
    write_toml({"video_jsonl_file": "videos.jsonl", "cache_directory": "cache"} | keys)
    latents(model := stand_in(kind))
    assert names("cache") == [f"a_{start:05d}-005_0064x0064_wan.safetensors" for start in (0, 5)]
    tensors, metadata = read("cache/a_00005-005_0064x0064_wan.safetensors")
    assert (metadata["frame_count"], metadata["width"]) == ("5", "64")

    # 15 × 16/30 is 8, but the sum of floats stays below that, so frame 16 is kept.
    clip = torch.tensor(np.floor(frames[[10, 12, 14, 16, 17]] + 0.5)).float().movedim(-1, 0) / 127.5 - 1
    assert error(tensors.pop("latents_2x8x8_bfloat16"), scaled_mean(vae := vae_of(model), clip)) < BF16
    mask, condition = tensors.pop("latents_image_2x8x8_bfloat16").split([4, 16])
    assert mask[:, 0].eq(1).all() and not mask[:, 1].any()
    assert error(condition, scaled_mean(vae, torch.cat([clip[:, :1], 0 * clip[:, 1:]], 1))) < BF16
    if kind == "Wan2.1-I2V":
        square = F.interpolate(clip[None, :, 0], (28, 28), mode="bicubic") / 2 + 0.5
        mean, std = torch.tensor([[0.48145, 0.45783, 0.40821], [0.26863, 0.2613, 0.27578]])[..., None, None]
        encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(model / "image_encoder")
        states = encoder((square - mean) / std, output_hidden_states=True).hidden_states
        assert error(tensors.pop("clip_bfloat16"), states[-2][0]) < BF16
    assert not tensors
    text(model)
    assert list(read("cache/a_wan_te.safetensors")[0]) == ["varlen_t5_bfloat16"]
    assert "source_fps: 30.0 in the cache, 24.0 now" in latents(
        model,
        status=2,
        data_path=put(Path("other.toml"), Path("dataset.toml").read_text().replace("30.0", "24.0")),
    )


@pytest.mark.exhaustive(but=["QwenImageEditPlus"])
@pytest.mark.parametrize("kind", ["QwenImageEdit", "QwenImageEditPlus"])
def test_an_editors_control_images(stand_in, kind):
    photo("targets/a.png")
    controls = [photo(f"sources/a_{n}.png", n + 1, size, None) for n, size in enumerate([(64, 64), (96, 64)])]
    write_toml({"image_directory": "targets", "control_directory": "sources", "no_resize_control": True})
    model = stand_in(kind)
    pipe = pass_token_types(diffusers.DiffusionPipeline.from_pretrained(model))
    for _ in range(2):
        assert "1 done" in latents(model) and "1 done" in text(model)
        tensors, metadata = read("targets/a_0064x0064_qie.safetensors")
        assert len(tensors) == 3 and metadata["architecture"] == "qwen_image"
        for name, control in zip(["0_1x8x8", "1_1x8x12"], controls, strict=True):
            assert error(tensors[f"latents_control_{name}_bfloat16"], scaled_mean(pipe.vae, control)) < BF16
        square, wide = (Image.fromarray(control) for control in controls)
        seen = [
            square.resize((384, 384), Image.LANCZOS),
            wide.resize((464, 309), Image.LANCZOS).crop((0, 2, 464, 306)),
        ]
        expected = pipe.encode_prompt("a cat", image=seen if "Plus" in kind else seen[0])[0][0]
        assert error(read("targets/a_qie_te.safetensors")[0]["varlen_vl_embed_bfloat16"], expected) < BF16
        controls[0] = photo("sources/a_0.png", 9, caption=None)  # Both caches must notice that.
    assert "Leave out --raw-pixels" in latents(model, "--raw-pixels", status=2)
    put(Path("sources/a_1.png"), "junk")
    assert "its control image" in latents(model, status=1) and "its control image" in text(model, status=1)
    assert not names("targets")


def test_flux2_takes_control_images_too(stand_in):
    photo("a.png"), photo("b.png")
    control = photo("c.png", 1)
    rows = [{"image_path": "a.png", "control_path": "c.png"}, {"image_path": "b.png"}]
    put_lines(Path("rows.jsonl"), [row | {"caption": "a cat"} for row in rows])
    write_toml({"image_jsonl_file": "rows.jsonl", "cache_directory": "cache"})
    latents(stand_in("Flux2"))
    a, b = (read(f"cache/{stem}_0064x0064_f2d.safetensors")[0] for stem in "ab")
    assert error(a["latents_control_0_4x4_float32"], scaled_mean(vae_of(stand_in("Flux2")), control)) < 1e-4
    assert list(b) == ["latents_4x4_float32"]
    Path("c.png").unlink()
    assert "c.png: No such file" in latents(stand_in("Flux2"), status=1)
    assert names("cache") == ["b_0064x0064_f2d.safetensors"]


def test_the_architecture_comes_from_the_model_or_is_asked_for(stand_in, models):
    pixels, wan, qwen = photo("data/a.png"), stand_in("Wan"), stand_in("QwenImage")
    write_toml({"image_directory": "data"})
    single = shutil.copy(qwen / "vae/diffusion_pytorch_model.safetensors", "qwen_image_vae.safetensors")
    sd3 = models.make("vae", "sd3", "flux", scaling_factor=1.5305)
    for vae, flags, message in [
        (single, {}, "serves several architectures. Give --architecture wan (wan) or qi (qwen_image) or qie"),
        (qwen / "vae", {}, "Give --architecture qi (qwen_image) or qie"),
        (stand_in("Flux2") / "vae", {}, "Give --architecture f2d (flux_2_dev) or f2k4b"),
        (wan, {"architecture": "zi"}, "is not for --architecture zi. Give --architecture wan"),
        (qwen, {"architecture": "qie"}, "has no control_directory"),
        *((other, {}, "another kind of model") for other in (models.vae, sd3, stand_in("Wan2.2-TI2V"))),
    ]:
        assert message in latents(vae, status=2, **flags)
    assert "is no diffusers pipeline" in text(single, status=2)
    assert "another kind of model" in text(stand_in("Flux"), status=2)
    assert "is not for --architecture qie" in text(qwen, status=2, architecture="qie")
    assert "Give --architecture f2k4b" in text(stand_in("Flux2Klein"), status=2)
    config = shutil.copytree(stand_in("Flux2Klein"), Path("klein")) / "text_encoder/config.json"
    put(config, config.read_text().replace('"hidden_size": 16', '"hidden_size": 2560'))
    assert "architecture: f2k4b" in latents("klein", "--dry-run")
    assert not Path("data/.featcache").exists()

    latents(single, architecture="qi")
    assert "no CLIP features" in latents(single, "--image-to-video", architecture="wan")
    for name in ("qi", "wan"):
        ours = read(f"data/a_0064x0064_{name}.safetensors")[0]["latents_1x8x8_bfloat16"]
        assert error(ours, scaled_mean(vae_of(qwen), pixels)) < BF16


def test_what_cannot_be_cached_stops_before_any_data_set_is_begun(stand_in):
    photo("data/a.png"), photo("bare/a.png", caption=None), put(Path("videos/a.mp4"), "junk")
    first, model = {"image_directory": "data", "cache_directory": "first"}, stand_in("QwenImage")
    for second, message in [
        ({"image_directory": "data", "control_directory": "bare"}, "does not support control_directory"),
        ({"video_directory": "videos"}, "data set 2 lists videos, and the architecture qi is for images"),
        ({"image_directory": "bare"}, "has no images with a .txt file"),
        ({"image_directory": "data", "resolution": [100, 64]}, "must be a multiple of 8. It is [100, 64]"),
    ]:
        write_toml(first, second)
        assert message in latents(model, status=2)
    write_toml(first)
    for flag in (
        "--output=x",
        "--image-size=512",
        "--flip",
        "--stats=x.json",
        "--frames=5",
        "--image-to-video",
    ):
        assert flag.partition("=")[0] in latents(model, flag, status=2)
    for flag in ("--output=x", "--max-length=9", "--null-prompt=x.pt"):
        assert flag.partition("=")[0] in text(model, flag, status=2)
    assert not Path("first").exists()


def test_the_folder_holds_what_the_toml_lists_and_nothing_else(stand_in):
    model = stand_in("ZImage")
    for number in range(24):
        photo(f"data/{number}.png", number, caption=f"cat {number}")
    write_toml({"image_directory": "data", "cache_directory": "cache"})
    latents(model), text(model)

    pixels = photo("data/0.png", 99, caption="cat 0")  # musubi-tuner would keep the old latent.
    photo("data/1.png", 1, (70, 64), "cat 1")
    put(Path("data/2.txt"), "a café")
    Path("data/3.txt").unlink()
    summary = latents(model)
    assert "2 done, 21 skipped" in summary and "Left out: 1 file" in summary and "*.stale: 2 (" in summary
    assert "1 done, 22 skipped" in text(model)
    assert len(names("cache")) == 46 and not {"1_0064x0064_zi.safetensors", "3_zi_te.safetensors"} & {
        *names("cache")
    }
    assert (
        error(*read("cache/0_0064x0064_zi.safetensors")[0].values(), scaled_mean(vae_of(model), pixels))
        < 1e-4
    )
    assert read("cache/2_zi_te.safetensors")[1]["caption1"] == "a café"

    shutil.move("data", "moved")
    write_toml({"image_directory": "moved", "cache_directory": "cache"})
    assert "0 done, 23 skipped" in latents(model) and "0 done, 23 skipped" in text(model)
    write_toml({"image_directory": "moved", "cache_directory": "cache"}, resolution=96)
    assert "resolution: [64, 64] in the cache, [96, 96] now" in latents(model, status=2)
    assert "23 done" in latents(model, "--overwrite") and "0 done" in text(model)


def test_a_cache_that_musubi_began(stand_in):
    model, pixels = stand_in("ZImage"), photo("data/a.png")
    write_toml({"image_directory": "data"})
    mean, path = scaled_mean(vae_of(model), pixels).contiguous(), "data/a_0064x0064_zi.safetensors"
    save_file({"latents_1x8x8_float32": -mean}, path)
    before = snapshot(Path("data"))[Path(path)]
    assert "holds outputs with no record" in latents(model, status=2)
    assert snapshot(Path("data"))[Path(path)] == before
    save_file({"latents_1x8x8_float32": 1.01 * mean}, path)
    stray = Path(shutil.copy(path, "data/gone_0064x0064_zi.safetensors"))
    assert stray.name in latents(model, status=2)
    latents(model, "--repair")
    assert names("data") == [Path(path).name] and Path(f"{stray}.stale").exists()
    assert error(*read(path)[0].values(), mean) < 1e-4


def test_a_turned_photo_has_its_upright_size_in_its_name(stand_in):
    exif = Image.Exif()
    exif[0x0112] = 6
    put(Path("data/a.png"), image_bytes(pixels := noise(0, 64, 96), exif=exif))
    put(Path("data/a.txt"), "a cat")
    write_toml(
        {"image_directory": "data", "enable_bucket": True, "bucket_no_upscale": True, "resolution": 128}
    )
    latents(stand_in("ZImage"))
    [ours] = read("data/a_0064x0096_zi.safetensors")[0].values()
    assert error(ours, scaled_mean(vae_of(stand_in("ZImage")), np.rot90(pixels, -1).copy())) < 1e-4


def test_bad_inputs_fail_alone_and_later_data_sets_go_on(stand_in):
    for name in ("good", "cut", "bare"):
        clips.make(Path(f"videos/{name}.mp4"), frames=5, size="64x64")
    put(Path("videos/cut.mp4"), Path("videos/cut.mp4").read_bytes()[:900])
    put(Path("videos/good.txt"), "a card"), put(Path("videos/cut.txt"), "a card"), photo("images/a.png")
    write_toml({"video_directory": "videos", "target_frames": [5]}, {"image_directory": "images"})
    summary = latents(stand_in("Wan"), status=1)
    assert "cut.mp4: the file is cut short" in summary and "bare.txt is missing" in summary
    assert f"missing in 1 of 2 caches: {Path('videos').absolute()}" in summary
    assert summary.count("Causal encoder") == 1  # The model is loaded once.
    assert names("videos") + names("images") == [
        "good_00000-005_0064x0064_wan.safetensors",
        "a_0064x0064_wan.safetensors",
    ]
    latents(stand_in("Wan"), allow_failures=2)


def test_a_small_data_set_may_lose_an_image_or_rename_its_files(stand_in):
    model = stand_in("ZImage")
    for name in "abcd":
        photo(f"data/{name}.png", ord(name))
    write_toml({"image_directory": "data", "cache_directory": "cache"})
    latents(model), text(model)
    for name in ("a.png", "a.txt"):  # as on a disk that is not mounted
        Path("data", name).rename(name)
        Path("data", name).symlink_to("../away")
    put(Path("data/b.png"), "junk"), photo("data/c.png", size=(80, 64)), put(Path("data/d.txt"), b"caf\xe9")
    summary = latents(model, allow_failures=2) + text(model, allow_failures=2)
    assert all(cause in summary for cause in ("No such file", "b.png: not an image", "d.txt is not UTF-8"))
    stems = ["a_0064x0064_zi", "a_zi_te", "b_zi_te", "c_0080x0064_zi", "c_zi_te", "d_0064x0064_zi"]
    assert names("cache") == [f"{stem}.safetensors" for stem in stems]
    for name in ("a.png", "a.txt"):
        Path(name).replace(f"data/{name}")
    assert "0 done, 3 skipped" in latents(model, status=1) and "0 done, 3 skipped" in text(model, status=1)


def test_other_windows_replace_the_clips(stand_in):
    clips.make(Path("videos/a.mp4"), frames=9, size="64x64"), put(Path("videos/a.txt"), "a card")
    entry = {"video_directory": "videos", "cache_directory": "cache"}
    for frames in (5, 9):
        write_toml(
            entry | {"target_frames": [frames]}, entry | {"target_frames": [81], "cache_directory": "long"}
        )
        latents(stand_in("Wan"))
        assert names("cache") + names("long") == [f"a_00000-{frames:03d}_0064x0064_wan.safetensors"]
    write_toml(entry | {"target_frames": [81]})
    assert "the trainer would read the earlier clips" in latents(stand_in("Wan"), status=2)
    write_toml(entry | {"frame_extraction": "full", "target_frames": [], "resolution": 8192})
    assert "more than the limit of 1 GiB" in latents(stand_in("Wan"), status=2)
    put_lines(Path("rows.jsonl"), [{"video_path": "videos", "caption": ""}])
    write_toml({"video_jsonl_file": "rows.jsonl", "cache_directory": "frames"})
    assert "a folder of frames" in latents(stand_in("Wan"), status=2)


def test_a_video_that_goes_bad_or_is_too_short_shifts_no_job_of_an_array(stand_in):
    for name, frames in {"a": 10, "b": 10, "c": 5}.items():
        clips.make(Path(f"videos/{name}.mp4"), frames=frames), put(Path(f"videos/{name}.txt"), "a card")
    write_toml({"video_directory": "videos", "target_frames": [5], "frame_extraction": "chunk"})
    latents(model := stand_in("Wan"))
    put(Path("videos/a.mp4"), "junk")
    clips.make(Path("videos/b.mp4"), frames=15), clips.make(Path("videos/c.mp4"), frames=3)
    for job in range(2):
        assert "of 4 items" in latents(model, shard=f"{job}/2", allow_failures=1)
    assert [name[:7] for name in names("videos")] == ["b_00000", "b_00005", "b_00010"]
    assert "0 done, 3 skipped, 1 failed" in latents(model, status=1)


@pytest.fixture
def two_data_sets(models):
    """Gives two autoencoders."""
    photo("a/0.png"), photo("a/1.png", 1), photo("b/0.png", 2), photo("b/1.png", 3)
    write_toml({"image_directory": "a"}, {"image_directory": "b"})
    return [models.make("vae", f"flux-{seed}", "flux", seed) for seed in (0, 1)]


def before_data_set(monkeypatch, name, act):
    def work_through(job, to_do, stock=work.work_through):
        if job.layout.root.name == name:
            act()
        stock(job, to_do)

    monkeypatch.setattr(work, "work_through", work_through)


def test_a_refusal_comes_before_any_work(two_data_sets):
    first, second = two_data_sets
    latents(first, data_path=write_toml({"image_directory": "b"}, path="b.toml"))
    assert "made with other settings" in latents(second, status=2) and not names("a")
    assert "not ready" in latents(first, shard="0/2") and len(names("a")) == 1
    latents(first, shard="1/2")
    record = Record.read(Path("a/.featcache/musubi-zi-latents"))
    assert record.ready and "2 skipped" in run("extract_vae_latents", *shlex.split(record.command)[1:])


def test_a_refusal_sets_nothing_aside_in_an_earlier_data_set(two_data_sets):
    latents(vae := two_data_sets[0])
    photo("a/0.png", 9)
    write_toml({"image_directory": "a"}, {"image_directory": "b", "resolution": 96})
    assert "made with other settings" in latents(vae, status=2) and len(names("a")) == 2
    with Claim(Path("b/.featcache/musubi-zi-latents"), "") as other_job:
        other_job.join((0, 1))
        other_job._path = other_job._path.rename(other_job._path.with_name("0-1-other.claim"))
        assert "Another job" in latents(vae, "--overwrite", status=2) and len(names("a")) == 2


def test_a_stopped_overwrite_leaves_no_earlier_output_in_any_data_set(two_data_sets, monkeypatch):
    first, second = two_data_sets
    latents(first)

    def stop():
        raise signals.Stopped(signal.SIGTERM)

    with monkeypatch.context() as patch:
        before_data_set(patch, "a", stop)
        latents(second, "--overwrite", status=128 + signal.SIGTERM)
    assert not names("a") + names("b")
    assert latents(second).count("2 done") == 2


def test_a_late_fault_withdraws_the_earlier_data_sets_too(two_data_sets, monkeypatch):
    before_data_set(monkeypatch, "b", lambda: messages.late_faults.append("Pass --no-fast."))
    assert "is wrong now" in latents(two_data_sets[0], status=1)
    assert not names("a") + names("b")


def test_two_ranks_write_every_data_set(stand_in):
    for number in range(70):  # So many are listed by workers.
        photo(f"many/{number}.png", number)
    photo("few/a.png"), photo("few/b.png", 1), put(Path("few/b.png"), "junk")
    write_toml({"image_directory": "few"}, {"image_directory": "many"})
    script = [ROOT / "extract_vae_latents.py", "--layout=musubi", "--data-path=dataset.toml"]
    output = execute(
        *TORCHRUN, "--standalone", "--nproc-per-node=2", *script, "--vae", stand_in("ZImage"), status=1
    )
    assert "1 done, 0 skipped, 1 failed" in output and "70 done" in output
    [ours] = read("many/69_0064x0064_zi.safetensors")[0].values()
    assert (
        len(names("many")) == 70
        and error(ours, scaled_mean(vae_of(stand_in("ZImage")), noise(69, 64, 64))) < 1e-4
    )
