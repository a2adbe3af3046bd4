"""Videos to shards of latents, against diffusers' `encode` of the frames that ffmpeg shows."""

import io
import json
import re
import shutil
import sys
import zipfile

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import common
import datasets
from common.workers import Slot
from examples import stand_in_pipelines
from tests import clips
from tests.support import (
    ROOT,
    TORCHRUN,
    execute,
    finish,
    image_bytes,
    noise,
    put,
    put_tar,
    run,
    start,
    tar_members,
    words,
)

pytest.importorskip("av")
LOSSLESS = "-c:v ffv1 -pix_fmt bgr0"  # so that no release of FFmpeg rounds otherwise


def latents(*arguments, **flags):
    defaults = {"layout": "webdataset", "size": "32x64", "device": "cpu", "num_workers": 1}
    flags = {name: value for name, value in (defaults | flags).items() if value is not None}
    return run("extract_vae_latents", *arguments, **flags)


def stored(cache):
    members = (pair for tar in cache.glob("*.tar") for pair in tar_members(tar).items())
    return {
        name.removesuffix(".latent.npy"): torch.from_numpy(np.load(io.BytesIO(data)))
        for name, data in members
        if name.endswith(".latent.npy")
    }


def stock(folder):
    name = json.loads((folder / "config.json").read_text())["_class_name"]
    return getattr(diffusers, name).from_pretrained(folder).requires_grad_(False)


def assert_encodes(latent, model, frames):
    pixels = torch.tensor(frames.copy()).permute(3, 0, 1, 2)[None] / 127.5 - 1
    expected = model.encode(pixels).latent_dist
    torch.testing.assert_close(
        latent, torch.cat([expected.mean[0], expected.std[0]]).half(), atol=1e-4, rtol=2e-3
    )


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = clips.make(tmp_path_factory.mktemp("clips") / "clip.mkv", LOSSLESS, frames=27, size="64x32")
    put(path.with_suffix(".txt"), "a red cat")
    return path


@pytest.fixture(scope="module")
def frames(clip):
    return clips.shown(clip, 32, 64)


@pytest.fixture
def wan(models):
    return models.make("vae", "wan", "wan")


def test_slots_grow_to_hold_a_clip_and_its_latent(tmp_path, monkeypatch, clip, wan):
    """What does not fit would cross by a pipe, and stall the launching thread."""
    for least in ("prepare._CHUNK_BYTES", "write.CHUNK_BYTES", "work.READ_BYTES"):
        monkeypatch.setattr(f"common.loop.{least}", 1)
    monkeypatch.setattr("common.workers._ALIGNMENT_ROOM", 64)
    unpack = Slot.unpack

    def noting(slot, parcel):
        with open(tmp_path / "arrays", "a") as notes:  # the workers write here too
            notes.writelines(f"{end - start}\n" for start, end in parcel.spans)
        return unpack(slot, parcel)

    monkeypatch.setattr(Slot, "unpack", noting)
    latents(data_path=clip.parent, output=tmp_path / "cache", vae=wan, frames=25)
    [latent] = stored(tmp_path / "cache").values()
    assert {25 * 32 * 64 * 3, latent.nbytes} <= set(map(int, (tmp_path / "arrays").read_text().split()))


def as_the_pipeline_decodes(kind, model, scaled):
    if kind.startswith("ltx"):
        pipeline = diffusers.LTX2Pipeline if kind == "ltx2" else diffusers.LTXPipeline
        return pipeline._denormalize_latents(scaled, model.latents_mean, model.latents_std)
    if kind.startswith("wan"):
        mean, std = (
            torch.tensor(model.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
        )
        return scaled * std + mean
    return scaled / model.config.scaling_factor


@pytest.mark.exhaustive(but=["wan", "hunyuan", "cogvideox", "ltx"])
@pytest.mark.parametrize(
    ("kind", "count"),
    [
        ("wan", 9),
        ("wan2.2", 9),
        ("hunyuan", 21),
        ("cogvideox", 17),
        ("ltx", 17),
        ("ltx2", 17),
        ("hunyuan1.5", 9),
    ],
)
def test_latents_equal_the_librarys_and_are_scaled_as_its_pipeline_does(
    tmp_path, models, clip, frames, kind, count
):
    vae = models.make("vae", kind, kind)
    latents(data_path=clip.parent, output=tmp_path, vae=vae, frames=count)
    model, latent = stock(vae), stored(tmp_path)["clip"]
    assert_encodes(latent, model, frames[:count])
    assert sorted(tar_members(tmp_path / "00000.tar")) == ["clip.latent.npy", "clip.txt"]

    # With no spread, the reader's sample is the mean, and the pipeline must get that back.
    mean = latent.chunk(2)[0]
    exact = common.formats.npy(torch.cat([mean, 0 * mean]))
    put_tar(tmp_path / "00000.tar", {"clip.latent.npy": exact})
    (tmp_path / "00000.table.npy").unlink()  # It has the checksum of the real latent.
    [batch] = datasets.ShardReader(tmp_path, 1)
    torch.testing.assert_close(as_the_pipeline_decodes(kind, model, batch["latent"])[0], mean.float())
    settings = json.loads((tmp_path / ".featcache/webdataset/record.json").read_text())["settings"]
    assert ("tiling" in settings) == (kind in ("hunyuan", "cogvideox"))


def test_cogvideox_gets_only_clips_that_it_decodes_to_their_length(tmp_path, models):
    short = clips.make(tmp_path / "short/a.mkv", LOSSLESS, frames=14, size="64x32").parent
    flags = {"data_path": short, "vae": (vae := models.make("vae", "cogvideox", "cogvideox"))}
    assert "Give --frames 9 or 17" in latents("--raw-pixels", frames=13, status=2, **flags)
    latents(output=tmp_path / "cut", frames=17, **flags)
    assert stock(vae).decode(stored(tmp_path / "cut")["a"][None, :4].float()).sample.shape[2] == 9
    later = models.make("vae", "cogvideox1.5", "cogvideox", invert_scale_latents=True)
    assert "must repeat the first" in latents(data_path=short, vae=later, frames=9)


def test_a_resumed_run_decodes_gifs_in_workers_after_it_has_compared_one(tmp_path, wan):
    flags = words(
        layout="webdataset", data_path=tmp_path / "in", vae=wan, frames=5, size="32x64", device="cpu"
    )
    for name in "ab":
        clips.make(tmp_path / f"in/{name}.gif", "-f gif", size="320x240", rate=ord(name))
        process = start(sys.executable, ROOT / "extract_vae_latents.py", *flags, "--num-workers=1")
        try:
            assert "0 failed" in finish(process, seconds=60)
        finally:
            process.kill()


def test_a_mixed_folder_through_failure_rerun_check_and_preview(tmp_path, wan, clip, frames):
    data, cache = shutil.copytree(clip.parent, tmp_path / "data"), tmp_path / "data_9x32x64_latent"
    short = clips.make(data / "short.avi", LOSSLESS, frames=7, size="64x32")
    put(data / "still.png", image_bytes(noise(0, 32, 64)))
    put(data / "cut.mkv", clip.read_bytes()[:-2000])
    flags = {"data_path": data, "vae": wan, "frames": 9}

    output = latents(status=1, **flags)
    assert re.search(r"cut.*the file is cut short", output) and re.search(
        r"Shorter than --frames.*short", output
    )
    found, model = stored(cache), stock(wan)
    assert sorted(found) == ["clip", "short", "still"]
    assert_encodes(found["short"], model, clips.shown(short, 32, 64)[:5])
    assert_encodes(found["still"], model, noise(0, 32, 64)[None])
    shapes = {tuple(batch["latent"].shape) for batch in datasets.ShardReader(cache, 1)}
    assert shapes == {(1, 16, length, 4, 8) for length in (1, 2, 3)}
    assert "cut short" in latents("--check", status=1, **flags)

    put(data / "cut.mkv", clip.read_bytes())
    latents(**flags)
    assert_encodes(stored(cache)["cut"], model, frames[:9])
    assert "0 done" in latents(**flags)
    latents("--check", **flags)
    assert "fps" in latents(fps=5, status=2, **flags)
    latents(preview=tmp_path / "strip.png", **flags)
    assert Image.open(tmp_path / "strip.png").size == (1500, 1300)


def test_a_video_in_a_tar_resampled_and_mirrored(tmp_path, wan, clip):
    put_tar(tmp_path / "in/0.tar", {"a.mkv": clip.read_bytes(), "a.txt": b"a cat"})
    latents("--flip", data_path=tmp_path / "in", output=tmp_path / "out", vae=wan, frames=5, fps=4)
    assert_encodes(stored(tmp_path / "out")["a"], stock(wan), clips.shown(clip, 32, 64, "fps=4,hflip")[:5])


@pytest.mark.parametrize("source", ["clips.zip", "clips.parquet", "listed"])
def test_videos_from_a_zip_or_a_table(tmp_path, wan, clip, frames, source):
    files = {"clip.mkv": clip.read_bytes(), "cut.mkv": clip.read_bytes()[:-2000]}
    files["still.png"] = image_bytes(noise(0, 32, 64))
    if source == "clips.zip":
        with zipfile.ZipFile(tmp_path / source, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
                archive.writestr(f"{name[:-4]}.txt", name)
    elif source == "clips.parquet":
        cells = [{"bytes": data, "path": None} for data in files.values()]
        table = pytest.importorskip("pyarrow").table({"video": cells, "text": list(files)})
        pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / source)
    else:
        put(tmp_path / source / "metadata.csv", "file_name,text\n" + "".join(f"{n},{n}\n" for n in files))
        for name, data in files.items():
            put(tmp_path / source / name, data)

    output = latents(data_path=tmp_path / source, output=tmp_path / "out", vae=wan, frames=5, status=1)
    assert "the file is cut short" in output
    [members] = map(tar_members, (tmp_path / "out").glob("*.tar"))
    found = {members[f"{key}.txt"].decode(): latent for key, latent in stored(tmp_path / "out").items()}
    assert sorted(found) == ["clip.mkv", "still.png"]
    assert not set(members.values()) & set(files.values())
    assert_encodes(found["clip.mkv"], stock(wan), frames[:5])
    assert_encodes(found["still.png"], stock(wan), noise(0, 32, 64)[None])


def test_a_few_dozen_videos_make_a_shard_for_each_of_two_ranks(tmp_path, wan, clip, frames):
    for number in range(33):
        put(tmp_path / f"in/{number:02d}.mkv", clip.read_bytes())
    other = clips.make(tmp_path / "in/33.mkv", f"-vf negate {LOSSLESS}", frames=5, size="64x32")
    flags = {"data_path": tmp_path / "in", "output": tmp_path / "out", "vae": wan, "frames": 5}
    script = [
        ROOT / "extract_vae_latents.py",
        *words(layout="webdataset", size="32x64", device="cpu", **flags),
    ]
    assert "2 ranks" in execute(*TORCHRUN, "--standalone", "--nproc-per-node=2", *script)
    assert [len(tar_members(tar)) for tar in sorted(tmp_path.glob("out/*.tar"))] == [32, 2]
    assert_encodes(stored(tmp_path / "out")["31"], stock(wan), frames[:5])
    assert_encodes(stored(tmp_path / "out")["33"], stock(wan), clips.shown(other, 32, 64))
    latents("--check", **flags)


def test_a_preview_pairs_each_frame_with_its_own_reconstruction(frames):
    """CogVideoX's decoder gives 16 frames for 13: four of the first."""
    cached = common.recipe.Cached(
        common.items.Item("a"), b"", common.items.Sample({"pixels": frames[:13]}), {}
    )
    decoded = torch.tensor(frames[[0, 0, 0, *range(13)]]).permute(3, 0, 1, 2) / 127.5 - 1
    shown = [axes.images[0].get_array() for axes in common.preview.strips([cached], lambda _: decoded).axes]
    assert np.array_equal(shown[:5], frames[:13:3]) and np.array_equal(shown[5:], frames[:13:3])


def test_with_a_size_the_image_size_changes_nothing(tmp_path, wan):
    put(tmp_path / "in/still.png", image_bytes(noise(0, 50, 100)))
    latents("--raw-pixels", data_path=tmp_path / "in", output=tmp_path / "out", vae=wan, image_size=2048)
    resized = np.asarray(Image.fromarray(noise(0, 50, 100)).resize((64, 32), Image.Resampling.BICUBIC))
    assert_encodes(stored(tmp_path / "out")["still"][:, None], stock(wan), resized[None])


def test_each_clip_takes_the_bucket_of_its_own_shape(tmp_path, wan):
    for name, size in {"wide": "128x32", "tall": "32x128"}.items():
        clips.make(tmp_path / "in" / f"{name}.mp4", frames=5, size=size)
    flags = {"data_path": tmp_path / "in", "output": tmp_path / "out", "vae": wan, "frames": 5}
    latents("--multi-scale", size=None, image_size=32, **flags)
    shapes = {name: latent.shape for name, latent in stored(tmp_path / "out").items()}
    assert shapes == {"wide": (32, 2, 2, 8), "tall": (32, 2, 8, 2)}


def test_a_dry_run_counts_the_latents_and_not_the_videos(tmp_path, wan, clip):
    output = latents("--dry-run", data_path=clip.parent, output=tmp_path, vae=wan, frames=81, size="480x832")
    assert "About 8.39MB" in output  # 32 x 21 x 60 x 104 values of two bytes


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("wan", {"frames": 80}, "4k + 1 frames, so not 80. Give --frames 77 or 81"),
        ("ltx", {"frames": 13}, "8k + 1 frames, so not 13. Give --frames 9 or 17"),
        ("qwen", {"frames": 5}, "is for images"),
        ("wan", {"frames": 5, "vae": None}, "--frames needs --vae"),
        ("wan", {"frames": 5, "layout": "ddt", "size": None}, "--frames needs --layout webdataset"),
        ("wan", {"fps": 16}, "Give --frames too"),
        ("wan", {"clips": "all"}, "Give --frames too"),
        ("wan", {"frames": 5, "clips": 0}, "give a number from 1 on, or all"),
        ("wan", {"frames": 5, "fps": 0}, "--fps 0 is not between"),
        ("wan", {"frames": 5, "fps": "nan"}, "--fps nan is not between"),
        ("wan", {"frames": 5, "size": "480p"}, "height x width"),
        ("wan2.2", {"frames": 5, "size": "40x64"}, "multiple of 16"),
        ("wan", {"frames": 100001, "size": "480x832"}, "limit of 1 GiB"),
    ],
)
def test_wrong_usage(tmp_path, models, clip, kind, flags, message):
    given = {"data_path": clip.parent, "output": tmp_path / "out", "vae": models.make("vae", kind, kind)}
    assert message in latents(status=2, **given | flags)
    assert not (tmp_path / "out").exists()


def test_only_video_needs_pyav(tmp_path, monkeypatch, wan):
    monkeypatch.setitem(sys.modules, "av", None)
    for name in [name for name in sys.modules if name.startswith("common.video")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(vars(common), "video", raising=False)
    put(tmp_path / "in/still.png", image_bytes(noise(0, 32, 64)))
    assert "pip install av" in latents(data_path=tmp_path / "in", vae=wan, frames=5, status=2)
    latents(data_path=tmp_path / "in", output=tmp_path / "out", vae=wan)
    assert_encodes(stored(tmp_path / "out")["still"][:, None], stock(wan), noise(0, 32, 64)[None])


def test_a_batch_with_its_pipelines_text_trains_a_wan_transformer(tmp_path):
    pipeline = stand_in_pipelines.pipeline(tmp_path / "wan", "Wan")
    for number, caption in enumerate(["a red cat", "a dog runs on the beach"]):
        path = clips.make(tmp_path / "clips" / f"{number}.mp4", frames=6, size=f"{64 + 32 * number}x32")
        put(path.with_suffix(".txt"), caption)
    latents(data_path=tmp_path / "clips", output=tmp_path / "latents", vae=pipeline, frames=5)
    shards = {"data_path": tmp_path / "latents", "output": tmp_path / "both", "layout": "webdataset"}
    run("extract_text_features", "--pipeline", model_path=pipeline, device="cpu", **shards)

    [batch] = datasets.ShardReader(tmp_path / "both", 2)
    clean, prompts = batch["latent"], batch["prompt_embeds"].float().requires_grad_()
    assert clean.shape == (2, 16, 2, 4, 8) and prompts.shape[:2] == (2, 512)
    transformer = diffusers.WanTransformer3DModel.from_pretrained(pipeline / "transformer").train()
    optimiser = torch.optim.Adam(transformer.parameters(), 1e-2)
    gaussian, losses = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)), []
    for _ in range(12):
        velocity = transformer((clean + gaussian) / 2, torch.full((2,), 500), prompts).sample
        loss = torch.nn.functional.mse_loss(velocity, gaussian - clean)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0] and prompts.grad.any()
