"""--clips and a table's spans, from the command line to a joined batch."""

import os
import re

import pytest
import torch

import datasets
from tests import clips
from tests.cli.test_video import LOSSLESS, assert_encodes, latents, stock, stored
from tests.support import image_bytes, noise, put, put_tar, run, tar_members

pytest.importorskip("av")
from common import video


@pytest.fixture
def wan(models):
    return models.make("vae", "wan", "wan")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frames, caption in [("a", 27, "a red cat"), ("b", 11, "a dog")]:
        clips.make(
            tmp_path / f"data/{name}.mkv", f"-vf hue=h={frames}0 {LOSSLESS}", frames=frames, size="64x32"
        )
        put(tmp_path / f"data/{name}.txt", caption)
    return tmp_path / "data"


def text(models, data_path, *arguments, **flags):
    flags = {"layout": "webdataset", "output": "text", "device": "cpu", "num_workers": 0} | flags
    return run("extract_text_features", *arguments, model_path=models.t5, data_path=data_path, **flags)


def test_all_clips_join_their_videos_one_caption(tmp_path, data, wan, models):
    put(data / "still.png", image_bytes(noise(0, 32, 64)))
    put(data / "still.txt", "a bird")
    flags = {"data_path": data, "vae": wan, "frames": 5, "output": "latents"}
    assert "hold 26.3% of their videos' frames. --clips all" in latents(**flags | {"output": "first"})
    assert "hold" not in latents(clips="all", **flags)
    found, frames = stored(tmp_path / "latents"), clips.shown(data / "a.mkv", 32, 64)
    assert list(found) == [*(f"a@{5 * n:05d}" for n in range(5)), "b@00000", "b@00005", "still@00000"]
    assert_encodes(found["a@00015"], stock(wan), frames[15:20])
    assert "3 encoded" in text(models, data)

    captions = {item["key"]: item for item in datasets.ShardDataset("text")}
    for roots in (["latents", "text"], ["text", "latents"]):
        items = list(datasets.ShardDataset(roots, sample=False))
        assert len({item["latent"].sum().item() for item in items}) == len(items) == 8
        assert [item["key"] for item in items] == list(found)
        assert all(torch.equal(item["t5"], captions[item["key"][:-6]]["t5"]) for item in items)
        assert sum(len(batch["key"]) for batch in datasets.ShardReader(roots, 2, drop_last=False)) == 8
    train, held_out = datasets.ShardDataset(["latents", "text"]).split(0.5)
    assert not {item["txt"] for item in train} & {item["txt"] for item in held_out}

    assert 'clips: "all" in the cache, "2" now' in latents(clips=2, status=2, **flags)
    put(data / "b.txt", "a boat")
    assert "0 encoded, 8 reused" in latents(clips="all", **flags)
    latents("--check", clips="all", **flags)
    latents(clips="all", preview="sheet.png", **flags)
    put(data / "more.mkv", (data / "b.mkv").read_bytes())
    put(data / "more.txt", "a car")
    text(models, data)
    with pytest.raises(ValueError, match="no recorded failures explain"):
        datasets.ShardDataset(["latents", "text"])


@pytest.mark.parametrize("workers", [0, 3])
def test_each_frame_is_decoded_once_whatever_the_workers(tmp_path, monkeypatch, wan, workers):
    """Each video has one keyframe, and each clip is a call of its own to a worker."""
    for number in range(3):
        made = clips.make(tmp_path / "a.mp4", f"{clips.H264} -sc_threshold 0", frames=20, rate=10 + number)
        put_tar(
            tmp_path / f"in/{number}.tar", {f"{number}.mp4": made.read_bytes(), f"{number}.wav": b"sound"}
        )
    decoded, log = video.frames.decoded, os.open(tmp_path / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    monkeypatch.setattr("common.loop.prepare._CHUNK_BYTES", 1)
    monkeypatch.setattr(
        video.frames,
        "decoded",
        lambda *given, **more: (os.write(log, b".") and each for each in decoded(*given, **more)),
    )
    latents(
        data_path=tmp_path / "in", output=tmp_path / "out", vae=wan, frames=5, clips=6, num_workers=workers
    )
    assert len(stored(tmp_path / "out")) == 18 and (tmp_path / "log").stat().st_size == 60
    assert all(name.endswith(".latent.npy") for name in tar_members(tmp_path / "out/0.tar"))


def test_each_row_gets_its_own_span_and_a_bad_span_fails_its_row(tmp_path, data, wan, models):
    rows = [
        "a.mkv;0.5;1.4;a cat",
        "a.mkv;0:01.5;;a dog",
        "a.mkv;9;12;a car",
        "b.mkv;x;1;a cup",
        "b.mkv;;;a sun",
    ]
    table = put(data / "spans.csv", "\n".join(["video;Start Time;End Time;text", *rows]))
    flags = {"data_path": table, "vae": wan, "frames": 13, "status": 1}
    output = latents(output="latents", **flags)
    assert re.search(r"a_2.*reaches 12 s, and the video is 2.7 s long", output)
    assert re.search(r'b: its "Start Time" is x', output)
    assert "Rows with a span of their video, from Start Time, End Time: 2" in output
    found, frames = stored(tmp_path / "latents"), clips.shown(data / "a.mkv", 32, 64)
    assert_encodes(found["a"], stock(wan), frames[5:14])
    assert_encodes(found["a_1"], stock(wan), frames[15:24])
    latents(output="clips", clips="all", **flags | {"frames": 5})
    assert_encodes(stored(tmp_path / "clips")["a_1@00005"], stock(wan), frames[20:25])

    text(models, table)
    for cache, counts in {"latents": (1, 1, 1), "clips": (1, 2, 2)}.items():
        with pytest.warns(UserWarning, match="left out"):
            captions = [item["txt"] for item in datasets.ShardDataset([cache, "text"])]
        assert tuple(map(captions.count, ["a cat", "a dog", "a sun"])) == counts
    assert "would lose its span" in text(models, table, "--images", output="kept", status=1)


def test_a_column_that_may_be_a_span_stops_the_run(data, wan):
    flags = {"output": "latents", "vae": wan, "frames": 5}
    for columns, cells in {"from_sec,to_sec": "1,2", "start_x,end_x": "1,2", "cut": '"[0, 9]"'}.items():
        table = put(data / "t.csv", f"video,{columns}\na.mkv,{cells}\n")
        assert f'"{columns.split(",")[0]}", which may give a span' in latents(
            data_path=table, status=2, **flags
        )
    table = put(
        data / "t.csv", "video,f_stop,start_year,from,timestamp\na.mkv,2.8,2020,web,20240101-120000\n"
    )
    assert "span" not in latents(data_path=table, **flags).replace(str(data.parent), "")


def test_rows_that_repeat_a_video_without_a_span_are_counted(data, wan):
    table = put(data / "t.csv", "video,text\na.mkv,a cat\na.mkv,a dog\n")
    assert "so get the same frames: 1" in latents(data_path=table, output="latents", vae=wan, frames=5)


def test_clips_of_two_videos_are_paired_by_their_first_frame(tmp_path, data, wan):
    for name, frames in [("a", 27), ("b", 11)]:
        clips.make(tmp_path / f"depth/{name}.mkv", f"-vf negate {LOSSLESS}", frames=frames, size="64x32")
    for name in ("data", "depth"):
        latents(data_path=name, output=f"{name}-clips", vae=wan, frames=5, clips=3)
    items = list(datasets.ShardDataset("data-clips", extra={"source": "depth-clips"}))
    assert len(items) == 6 and all(item["key"] == item["source_key"] for item in items)

    clips.make(tmp_path / "depth/b.mkv", LOSSLESS, frames=15, size="64x32")
    latents(data_path="depth", output="depth-clips", vae=wan, frames=5, clips=3)
    with pytest.raises(ValueError, match="no recorded failures explain"):
        datasets.ShardDataset("data-clips", extra={"source": "depth-clips"})
    latents(data_path="depth", output="slow", vae=wan, frames=5, clips=3, fps=5)
    with pytest.raises(ValueError, match="differ in --fps"):
        datasets.ShardDataset("data-clips", extra={"source": "slow"})
    latents(data_path="depth", output="first", vae=wan, frames=5)
    with pytest.raises(ValueError, match="first only the first"):
        datasets.ShardDataset("data-clips", extra={"source": "first"})


def test_a_damaged_clip_fails_alone(tmp_path, data, wan, models):
    path = clips.make(data / "c.mov", "-c:v png", frames=15, size="64x32")
    put(data / "c.txt", "a car")
    content = bytearray(path.read_bytes())
    at = [found.start() for found in re.finditer(b"\x89PNG", content)][7]
    content[at : at + 40] = bytes(40)
    put(path, bytes(content))
    flags = {"data_path": data, "output": "latents", "vae": wan, "frames": 5, "clips": "all", "status": 1}
    assert "c@00005" in latents(**flags) and "c@00005" in latents("--check", **flags)
    text(models, data)
    keys = [item["key"] for item in datasets.ShardDataset(["latents", "text"])]
    assert keys[-2:] == ["c@00000", "c@00010"] and len(keys) == 9
    put(data / "d.mkv", (data / "b.mkv").read_bytes())
    put(data / "d.txt", "a cup")
    text(models, data)
    with pytest.raises(ValueError, match="no recorded failures explain"):
        datasets.ShardDataset(["latents", "text"])
    put(
        path, bytes(content).replace(b"\x89PNG", b"....").replace(b"....", b"\x89PNG", 1)
    )  # Every clip fails.
    latents(**flags)
    with pytest.warns(UserWarning, match="left out"):
        assert len(datasets.ShardDataset(["latents", "text"])) == 9
