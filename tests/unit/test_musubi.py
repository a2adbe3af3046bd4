"""Buckets, pixels and the TOML of --layout musubi. The expected values are from musubi-tuner's own code."""

import json
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from common import transforms, video
from common.errors import BadItem, UsageError
from common.layouts import musubi
from common.lists.musubi import Dataset, datasets
from tests import clips
from tests.musubi_runs import REFERENCE, photo, write_toml
from tests.support import PHOTOS, noise, put, put_lines


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dataset_of(case):
    keys = {key: value for key, value in case.items() if key not in ("images", "files")}
    return Dataset("", **keys | {"resolution": tuple(case["resolution"])})


def test_buckets():
    for case in REFERENCE["buckets"]:
        assert [[size, list(musubi.bucket(dataset_of(case), size))] for size, _ in case["images"]] == case[
            "images"
        ]


def test_pixels_have_musubis_checksums():
    for case in REFERENCE["photos"]:
        for name, expected in case["files"].items():
            [path] = PHOTOS.glob(f"*/{name.partition('_')[0]}.png")
            image = Image.open(path)
            pixels = np.asarray(
                transforms.area_crop(image, musubi.bucket(dataset_of(case), image.size)[::-1])
            )
            assert {"shape": list(pixels.shape), "crc32": zlib.crc32(pixels.tobytes())} == expected, name


@pytest.mark.parametrize(("old", "new"), [(32, 16), (48, 16), (17, 16), (250, 48), (33, 32)])
def test_shrinking_averages_areas(old, new):
    pixels = noise(old, old, old)
    fine = pixels.repeat(new, 0).reshape(new, old, old, 3).mean(1)  # Both grids fit this one.
    exact = fine.repeat(new, 1).reshape(new, new, old, 3).mean(2)
    ours = np.asarray(transforms.area_crop(Image.fromarray(pixels), (new, new)))
    assert np.abs(ours - exact).max() <= 0.501
    assert old != 2 * new or np.array_equal(ours, np.floor(exact + 0.5))  # There, OpenCV rounds halves up.


@pytest.mark.parametrize(
    ("keys", "size", "expected"),
    [
        ({}, (600, 400), (96, 64)),
        ({"control_resolution": (1024, 1024)}, (600, 400), (1248, 832)),
        ({"control_resolution": (384, 384)}, (1080, 1920), (288, 512)),
        ({"no_resize_control": True}, (601, 415), (592, 400)),
        ({"no_resize_control": True, "control_resolution": (1024, 1024)}, (640, 480), (640, 480)),
        ({"no_resize_control": True, "control_resolution": (1024, 1024)}, (3000, 2000), (1248, 832)),
    ],
)
def test_a_control_images_size(keys, size, expected):
    assert musubi.control_bucket(Dataset("", **keys), size, (96, 64)) == expected


def irregular_video(kind):
    if kind == "cut":  # The first packets of an open GOP cannot be decoded.
        whole = clips.make(
            Path("whole.mp4"), f"{clips.H264} -x264-params keyint=12:open-gop=1:b-adapt=0", frames=60
        )
        clips.ffmpeg("-ss", 1.35, "-i", whole, "-c", "copy", path := Path("cut.mkv"))
        return path
    if kind == "joined":
        return put(
            Path("joined.mpg"), 2 * clips.make(Path("part.mpg"), "-c:v mpeg2video -g 6", rate=25).read_bytes()
        )
    if kind == "repeated":
        return clips.make(
            Path("repeated.mkv"), "-vf setpts=PTS-eq(N\\,11) -vsync passthrough -c:v ffv1", frames=24
        )
    return clips.make(Path("unstamped.mpg"), f"{clips.H264} -g 12", frames=50, rate=25)


@pytest.mark.parametrize("kind", ["cut", "joined", "repeated", "unstamped"])
def test_frames_are_numbered_as_they_are_decoded(kind):
    with av.open(path := str(irregular_video(kind))) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(int)
    assert video.measure(path, is_raw=False) == frames.shape[:3]
    for start in (0, 7, 11, len(frames) - 5):
        clip = video.ClipReader(5, 4, None, None).at_numbers(path, list(range(start, start + 5)))
        assert np.abs(clip.arrays["pixels"] - frames[start : start + 5]).mean() < 1, start


def test_general_gives_defaults_and_the_trainers_keys_are_ignored():
    photo("a/0.png")
    first = {"image_directory": "a", "num_repeats": 3, "multiple_target": False, "fp_latent_window_size": 9}
    second = {"image_directory": "a", "cache_directory": "c", "resolution": 128, "caption_extension": ".cap"}
    path = write_toml(first, second | {"qwen_image_edit_control_resolution": [96, 64]}, enable_bucket=True)
    put(path, b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    one, two = datasets("dataset.toml")
    assert (one.cache, one.resolution, one.enable_bucket) == (str(Path("a").absolute()), (64, 64), True)
    assert (two.resolution, two.control_resolution, two.caption_extension) == ((128, 128), (96, 64), ".cap")
    put(Path("dataset.json"), json.dumps({"datasets": [second]}))
    assert datasets("dataset.json")[0].resolution == (128, 128)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"multiple_target": True}, "data set 1: featcache does not support the key multiple_target"),
        ({"fp_1f_clean_indices": [0]}, "the key fp_1f_clean_indices"),
        ({"resolutoin": 512}, "the key resolutoin"),
        ({"resolution": [512]}, r"resolution must be \[width, height\], each from 64 to 8192, not \[512\]"),
        ({"resolution": "512"}, "resolution must be"),
        ({"enable_bucket": "false"}, "enable_bucket must be true or false"),
        ({"target_frames": [0]}, "target_frames must be"),
        ({"frame_extraction": "tail"}, "one of head, chunk"),
        ({"video_directory": "a"}, "exactly one of"),
        (
            {"image_directory": "b"},
            "b does not exist. As in musubi-tuner, a relative path starts",
        ),
        ({"image_directory": None, "image_jsonl_file": "a/0.txt"}, "needs the key cache_directory"),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(keys, message):
    photo("a/0.png")
    write_toml({"image_directory": "a"} | keys)
    with pytest.raises(UsageError, match=message):
        datasets("dataset.toml")


def test_a_file_that_is_no_dataset_toml():
    photo("a/0.png")
    write_toml(
        {"image_directory": "a"}, {"image_directory": "a", "cache_directory": "./a/"}, path="twice.toml"
    )
    write_toml({"image_directory": "a"}, path="uncaptioned.toml", caption_extension=None)
    for path, message in {
        "twice.toml": "data set 1 and 2 both have their cache in",
        "uncaptioned.toml": "needs the key caption_extension",
        "absent.toml": "Cannot read absent.toml .*No such file",
        "a": "Cannot read a .*Is a directory",
        put(Path("training.toml"), "learning_rate = 1"): "has no ..datasets",
        put(Path("loose.toml"), "resolution = 512\n[[datasets]]"): "has resolution outside",
        put(Path("single.toml"), "[datasets]\nimage_directory = 'a'"): r"\[\[datasets\]\]",
        put(Path("windows.toml"), '[[datasets]]\nimage_directory = "C:\\data"'): "line 2",
    }.items():
        with pytest.raises(UsageError, match=message):
            datasets(str(path))


def test_control_images_go_to_the_longest_name_in_the_order_of_their_numbers():
    for name in ("a", "a_1", "b"):
        photo(f"images/{name}.png")
    for name in ("a_10.png", "a_2.JPG", "a.png", "a_1.png", "a_1_0.png", "a_left_3.png", "b_mask.png"):
        photo(f"controls/{name}", caption=None)
    write_toml({"image_directory": "images", "control_directory": "controls"})
    a, a_1, b = datasets("dataset.toml")[0].media()
    assert [Path(path).name for path in a.controls] == ["a.png", "a_2.JPG", "a_left_3.png", "a_10.png"]
    assert [Path(path).name for path in a_1.controls] == ["a_1.png", "a_1_0.png"]
    assert b.problem == "controls has no image named b or b_0"


def test_rows_of_a_list():
    row = {
        "image_path": "x/a.png",
        "caption": " a cat",
        "control_path_10": "d.png",
        "control_path_02": "c.png",
    }
    put_lines(
        Path("rows.jsonl"), [row, row, {"image_path": "b.png"}, {"image_path_0": "e.png", "caption": ""}]
    )
    write_toml({"image_jsonl_file": "rows.jsonl", "cache_directory": "cache"})
    [dataset] = datasets("dataset.toml")
    a, b, e = dataset.media()
    assert [Path(path).name for path in (*a.controls, e.path)] == ["c.png", "d.png", "e.png"]
    assert dataset.caption(a) == " a cat" and '"caption" is missing' in b.problem and "line 3" in b.origin
    put_lines(Path("rows.jsonl"), [row, row | {"image_path": "y/a.jpg"}])
    with pytest.raises(UsageError, match="x/a.png .*line 1.* and .*y/a.jpg .*would share one text file"):
        dataset.media()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "utf-16-le"])
def test_a_caption_as_people_save_it(encoding):
    photo("a/0.png", caption=" café\r\nat night\r\n".encode(encoding))
    write_toml({"image_directory": "a"})
    [dataset] = datasets("dataset.toml")
    if encoding in ("cp1252", "utf-16-le"):
        with pytest.raises(BadItem, match="0.txt is not UTF-8"):
            dataset.caption(*dataset.media())
    else:
        assert dataset.caption(*dataset.media()) == "café\nat night"
