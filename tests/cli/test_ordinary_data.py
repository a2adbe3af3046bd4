"""Data as people have it. Whatever is left out is named, and no row is merged or lost."""

import io
import json
import os
import re
import struct
import sys
import zipfile

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from datasets import ShardDataset
from tests import clips
from tests.shard_runs import picture
from tests.support import ROOT, execute, image_bytes, noise, put, put_lines, put_tar


def read(cache, name):
    items = ShardDataset(cache, members=["json"], sample=False)
    return [each.tolist() if torch.is_tensor(each) else each for each in (item.get(name) for item in items)]


def photos(shards, count, name="data"):
    for number in range(count):
        put(shards.folder / name / f"{number}.png", picture(number))
    return shards.folder / name


def heic(pixels, **options):
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(
        file := io.BytesIO(), quality=-1, chroma=444, **options
    )
    return file.getvalue()


def put_zip(path, members):
    with zipfile.ZipFile(put(path, b""), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_phone_photos_are_read_and_other_formats_are_named(shards):
    data = photos(shards, 1)
    put(data / "1.HEIC", heic(noise(0, 16, 16))), put(data / "2.jfif", image_bytes(noise(2, 16, 16), "JPEG"))
    put(data / "3.jxl", b"\xff\n"), put(data / "0.heic", heic(noise(5, 16, 16)))
    assert re.search(
        r"(?s)other images: 1 file \(0.heic\).*Left out: 1 file \(3.jxl\)", shards.latents("data")
    )
    assert read("latents", "key") == ["0", "1", "2"]
    np.testing.assert_allclose(*read("latents", "latent")[:2], atol=2e-3)
    assert "3 done" in shards.latents("data", "ddt", layout="ddt")


def test_the_heic_library_is_imported_only_for_a_heic_and_named_if_it_is_missing(tmp_path):
    program = f"""
import io, sys
from common import decoding
decoding.open_image("examples/photos/things/rocket.jpg")
assert "pillow_heif" not in sys.modules
sys.modules["pillow_heif"] = None
decoding.open_image("{put(tmp_path / "a.heic", heic(noise(0, 16, 16)))}")
"""
    assert "pip install pillow-heif" in execute(sys.executable, "-c", program, cwd=ROOT, status=1)


def test_a_tars_letter_case_does_not_matter(shards):
    for name in ("0.tar", "1.TAR"):
        put_tar(shards.folder / "data" / name, {f"{name[0]}.png": picture(0)})
    shards.latents("data"), shards.latents("data", "latents", "--check")
    assert read("latents", "key") == ["0", "1"]


def test_an_image_without_a_caption_is_named(shards):
    shards.photos([1])
    put(shards.folder / "photos/logo.png", picture(2))
    output = shards.latents("photos")
    assert re.search(r"Samples without a caption: 1 \(.*logo\)", output)
    assert "2 samples" in output and "With a caption: 1. With a label: 0." in output
    assert "without a label" not in output and "is the limit" not in output


def test_captions_in_other_places_are_read_or_named(shards):
    data = photos(shards, 2)
    put(data / "prompt.txt", "a cat\na dog\n")
    assert re.search(r"Left out: 1 file \(prompt.txt\)", shards.latents("data"))
    put(data / "0.png.txt", "a cat"), put(data / "1.txt", "a dog"), put(data / "1.png.txt", "a hen")
    assert "(1.png.txt, prompt.txt)" in shards.captions("data")
    assert read("text", "txt") == ["a cat", "a dog"] and read("text", "key") == ["0", "1"]


@pytest.mark.parametrize(("inside", "named"), [("", ""), ("images/", "images/"), ("", "images/")])
def test_a_table_beside_a_zip_names_its_members(shards, inside, named):
    def write(seed):
        put_zip(shards.folder / "data/images.zip", {f"{inside}{n}.png": picture(n + seed) for n in range(3)})

    write(0)
    rows = [{"file_name": f"{named}{n}.png", "text": text} for n, text in ((1, "a dog"), (0, "a cat"))]
    put_lines(shards.folder / "data/metadata.jsonl", rows)
    assert f"Left out: 1 file (images.zip/{inside}2.png)" in shards.latents("data")
    shards.captions("data"), shards.latents(photos(shards, 2, "plain"), "expected")
    assert read(["latents", "text"], "txt") == ["a dog", "a cat"]
    np.testing.assert_allclose(read("latents", "latent")[::-1], read("expected", "latent"), atol=1e-3)
    assert "1 skipped" in shards.latents("data")
    write(5)
    assert "1 stale" in shards.latents("data", "latents", "--check", status=1)


def test_what_a_video_job_does_not_encode_is_counted(shards, models):
    data, frames = shards.folder / "data", [Image.fromarray(noise(n, 32, 32)) for n in range(3)]
    clips.make(data / "1.mp4", size="32x32"), put(data / "1.jpg", image_bytes(frames[0], "JPEG"))
    (data / "2.m4v").write_bytes((data / "1.mp4").read_bytes())
    frames[0].save(data / "3.webp", save_all=True, append_images=frames[1:])
    clips.make(data / "4.mov", "-vf format=rgba,colorchannelmixer=aa=0.5 -c:v png", size="32x32")
    large = np.asarray(Image.fromarray(noise(0, 4, 4)).resize((128, 128), Image.BICUBIC))
    put(data / "5.jpg", heic(large, tile_size=64)), put(data / "6.png", image_bytes(large))
    flags = {"vae": models.make("vae", "wan", "wan"), "frames": 5}
    output = shards.latents("data", **flags)
    assert read("latents", "key") == list("123456")
    np.testing.assert_allclose(*read("latents", "latent")[4:], atol=5e-3)
    for note, name in (
        ("gets no latent", "1.mp4"),
        ("first frame is encoded", "3"),
        ("laid over white", "4.mov"),
    ):
        assert re.search(rf"{note}: 1 \(.*/{name}\)", output), note


def test_a_label_column_never_fails_a_row(shards):
    data = photos(shards, 5)
    labels = ["n/a", "3", "-1", "", "2E+00"]
    put(data / "a.csv", "file_name,label\n" + "".join(f"{n}.png,{each}\n" for n, each in enumerate(labels)))
    assert "Samples without a label: 3" in shards.latents("data/a.csv")
    assert read("latents", "label") == [-1, 3, -1, -1, 2]
    assert read("latents", "json")[0] == b'{"label": "n/a"}'
    table = pa.table({"image": [picture(0)], "label": pa.array([None], pa.int64())})
    pq.write_table(table, data / "b.parquet")
    assert "With a label: 0." in shards.latents("data/b.parquet", "null")


def test_the_label_column_can_be_named_or_turned_off(shards):
    put(photos(shards, 1) / "a.csv", "file_name,labels\n0.png,7\n")
    assert "no labels" in shards.latents("data/a.csv")
    assert "1 reused" in shards.latents("data/a.csv", label_column="Labels") and read("latents", "label") == [
        7
    ]
    assert "no label column named class" in shards.latents("data/a.csv", label_column="class", status=2)

    photos(shards, 1, "files/00000"), photos(shards, 1, "files/00001")
    put_tar(shards.folder / "0.tar", {"0.png": picture(0), "0.cls": b"1"})
    for data in ("files", "0.tar"):
        shards.latents(data, f"{data}-out")
        assert read(f"{data}-out", "label")[-1] == 1
        shards.latents(data, f"{data}-out", label_column="none")
        assert not any(read(f"{data}-out", "label"))
        assert "is no table" in shards.latents(data, f"{data}-out", label_column="class", status=2)


@pytest.mark.parametrize("form", ["rows.parquet", "rows.jsonl", "rows.json", "0.tar"])
def test_a_list_of_captions_gives_its_first_or_the_one_that_is_asked_for(shards, form):
    lists = [["a cat", "a red cat"], ["a dog"]]
    rows = [{"file_name": f"data/{n}.png", "text": each} for n, each in enumerate(lists)]
    photos(shards, 2), shards.parquet("rows.parquet", rows), put_lines(shards.folder / "rows.jsonl", rows)
    put(shards.folder / "rows.json", json.dumps(rows, indent=1).encode("utf-16"))
    members = {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows)}
    put_tar(shards.folder / "0.tar", members | {f"{n}.png": picture(n) for n in range(2)})
    shards.latents(form)
    assert "the first is taken" in shards.captions(form) and read("text", "txt") == ["a cat", "a dog"]
    output = shards.captions(form, caption_column="text.2", status=1)
    assert "has no caption number 2" in output and read("text", "txt") == ["a red cat"]


def test_columns_that_a_run_does_not_need_fail_nothing_and_stay_valid_json(shards):
    columns = {
        "image": [picture(0)],
        "text": [4],
        "scores": [[1.0, float("nan")]],
        "when": pa.array([1 << 62], pa.timestamp("ms")),
        "note": pa.array([b"\xff"]).view(pa.string()),
    }
    pq.write_table(pa.table(columns), "a.parquet")
    shards.latents("a.parquet")
    [stored] = read("latents", "json")
    assert json.loads(stored, parse_constant=pytest.fail) == {
        "text": 4,
        "scores": [1.0, None],
        "when": None,
        "note": "\udcff",
    }
    put(photos(shards, 1) / "0.txt", "café".encode("cp1252"))
    assert "save it as UTF-8" in shards.latents("data", "folder", status=1)  # A trainer would get no caption.


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.tsv",
            'file_name\ttext\n0.png\t"a cat\n1.png\ta dog\n2.png\tsix feet"\n',
            "line 2: a quotation.*line 4",
        ),
        (
            "a.csv",
            'text,file_name\nfine,0.png\n"a cat,1.png\nsix feet",2.png\n',
            "line 3: a quotation.*line 4",
        ),
        ("a.csv", 'file_name,label\n0.png,7\n1.png,"1,000"\n', 'label "1,000".*--label-column none'),
        ("a.csv", "file_name;label\n0.png;1.234\n", 'label "1.234"'),
        ("a.txt", "0.png#0\ta cat\n0.png#1\ta dog\n", "line 1: this is a row"),
        ("a.txt", "id,prompt\n1,a cat\n", "Name it .csv"),
        ("a.csv", "0.png,a cat, red\n1.png,text\n", "line 1: this is a row"),
        ("a.csv", "0.png,a cat\n1.png,a dog\n", "line 1: this is a row.*file_name,text"),
        ("a.csv", "My photos\n\n0.png;a cat\n1.png;a dog\n", "line 3: this is a row.*file_name;text"),
        ("a.json", '{"file_name": "0.png"}\n{"file_name": "1.png"}\n', "line 1: .*name it .jsonl"),
    ],
)
def test_an_ambiguous_table_stops_the_run_and_names_the_line(shards, name, content, message):
    put(photos(shards, 3) / name, content)
    assert re.search(f"{name}.*{message}", shards.latents(f"data/{name}", status=2))


def test_prompts_that_a_quotation_mark_would_merge_stop_the_run(shards):
    put(shards.folder / "a.csv", 'prompt,seed\n"a cat,1\na dog,2\nsix feet",3\na car,4\n')
    assert "line 2: a quotation mark" in shards.captions("a.csv", status=2)


def test_a_caption_or_label_that_the_first_rows_lack_is_read(shards):
    photos(shards, 1)
    rows = [{"file_name": "data/0.png"}] * 100 + [{"file_name": "data/0.png", "text": "a cat", "label": 4}]
    shards.captions(put_lines(shards.folder / "rows.jsonl", rows), caption="a dog")
    assert read("text", "txt")[-2:] == ["a dog", "a cat"] and read("text", "label")[-2:] == [-1, 4]


def test_a_tars_cls_is_a_label_only_if_it_is_a_class_number(shards):
    members = {f"{n}.cls": label for n, label in enumerate((b"-1", b"cat", b"2\n"))}
    put_tar(shards.folder / "0.tar", members | {f"{n}.png": picture(n) for n in range(3)})
    assert "With a label: 1." in shards.latents("0.tar") and read("latents", "label") == [-1, -1, 2]


def test_a_table_of_other_images_leaves_a_zip_as_it_is(shards):
    put_zip(shards.folder / "data/images.zip", {"0.png": picture(0), "0.txt": "a cat"})
    put(shards.folder / "data/metadata.csv", "file_name,text\nphotos/0.png,a dog\n")
    assert "names no images in the zips" in shards.latents("data") and read("latents", "txt") == ["a cat"]
    assert "metadata.csv is not read" in shards.latents("data/images.zip", "alone")


def test_a_shard_whose_labels_an_older_featcache_misread_is_redone(shards, monkeypatch):
    put(photos(shards, 4) / "a.csv", "file_name,label\n0.png,-1\n1.png,1\n2.png,1\n3.png,1\n")
    with monkeypatch.context() as older:
        older.setattr("common.sources.samples.class_number", lambda value: abs(int(value)))
        older.setattr("common.cache.record._versions", dict)
        older.setattr("common.loop.script_hash", lambda _: "0")
        shards.latents("data/a.csv")
    for table in shards.folder.glob("latents/*.npy"):
        table.unlink()
    assert "stale: a-00000.tar" in shards.latents("data/a.csv", "latents", "--check", status=1)
    assert "1 done, 1 skipped" in shards.latents("data/a.csv") and read("latents", "label") == [-1, 1, 1, 1]


def test_a_caption_of_several_lines_is_one_row(shards):
    put(photos(shards, 2) / "a.csv", 'image.png,text\n0.png,"a cat,\nred, from 1.jpg"\n1.png,a dog\n')
    shards.latents("data/a.csv")
    assert read("latents", "txt") == ["a cat,\nred, from 1.jpg", "a dog"]


@pytest.mark.parametrize("name", ["train-00000.parquet", "0.tar", "a.zip"])
def test_files_of_one_name_in_two_folders_are_both_read_once(shards, name):
    for number, language in enumerate(("en", "fr")):
        members = {"0.png": picture(number), "0.txt": language.encode()}
        (
            put_tar(shards.folder / language / "0.tar", members),
            put_zip(shards.folder / language / "a.zip", members),
        )
        shards.parquet(f"{language}/train-00000.parquet", [{"image": picture(number), "text": language}])
    shards.latents(f"en/{name}")
    shards.latents(f"??/{name}", "latents", "--repair"), shards.captions(f"??/{name}")
    assert read(["latents", "text"], "txt") == read("latents", "txt") == ["en", "fr"]


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis"])
def test_a_zips_names_stay_distinct_without_the_flag_for_utf_8(shards, encoding):
    """In Shift-JIS, each of these ends with the byte of a backslash."""
    names = [f"{folder}/0.png".encode(encoding) for folder in ("表紙", "表示", "能")]
    blanks = [str(number).ljust(len(name), "x") for number, name in enumerate(names)]
    content = put_zip(shards.folder / "a.zip", dict.fromkeys(blanks, picture(0))).read_bytes()
    for blank, name in zip(blanks, names, strict=True):
        content = content.replace(blank.encode(), name)
    put(shards.folder / "a.zip", content)
    shards.latents("a.zip")
    assert sorted(read("latents", "label")) == [0, 1, 2]
    assert encoding != "utf-8" or read("latents", "key") == ["能/0", "表示/0", "表紙/0"]


def test_a_zip_from_old_windows_has_its_classes(shards):
    content = put_zip(
        shards.folder / "a.zip", dict.fromkeys(["cafX\\0.png", "thX\\0.png"], picture(0))
    ).read_bytes()
    put(shards.folder / "a.zip", content.replace(b"X\\0.png", b"\x82\\0.png"))
    shards.latents("a.zip")
    assert read("latents", "key") == ["café/0", "thé/0"] and read("latents", "label") == [0, 1]


@pytest.mark.parametrize("layout", ["ddt", "webdataset"])
def test_a_pipe_is_a_named_failure_and_an_escape_code_stays_text(shards, layout):
    os.mkfifo(photos(shards, 1) / "x\x1b[2J.png")
    for flags in ([], ["--check"]):
        output = shards.latents("data", "out", *flags, layout=layout, status=1)
        assert "x\\x1b[2J" in output and "\x1b" not in output
        assert flags or "a pipe or a device" in output


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.zip", "a.csv", "photos/0.png"])
def test_a_git_lfs_pointer_is_called_one(shards, name):
    put(shards.folder / name, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    assert "Git LFS pointer" in shards.latents(name.removesuffix("/0.png"), status=1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mistake_in_the_crop_stops_the_run_with_its_line(shards, monkeypatch, workers):
    monkeypatch.setattr("common.transforms.adm_crop", lambda image, size, fast: image.rezise(size))
    with pytest.raises((AttributeError, RuntimeError), match="rezise") as raised:
        shards.latents(photos(shards, 3), num_workers=workers)
    assert "test_ordinary_data.py" in str(raised.getrepr())


def test_an_error_that_is_not_the_disks_has_its_own_cause(toy, monkeypatch):
    def fail(*_):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr("common.loop.work.work_through", fail)
    assert "Error: Too many open files. Fix that" in toy.fill(1).run(status=1)


def test_videos_that_wait_for_their_turn_are_not_in_memory(shards, monkeypatch):
    from common.items import FilePart
    from common.layouts import webdataset as store

    events, read_part, add = [], FilePart.__bytes__, store._Tar.add
    monkeypatch.setattr(FilePart, "__bytes__", lambda part: events.append("read") or read_part(part))
    monkeypatch.setattr(store._Tar, "add", lambda *given: events.append("written") or add(*given))
    for number in range(4):  # the long caption is in another batch, so the others wait for it
        put(shards.folder / f"data/{number}.mp4", struct.pack("I", number))
        put(shards.folder / f"data/{number}.txt", "a cat " * (1 if number else 20) + "a" * number)
    shards.text("data", "text", "--images", batch_size=3)
    assert events[-8:] == ["read", "written"] * 4


def test_a_text_run_with_nothing_to_do_imports_no_model_library(shards, models):
    shards.photos([0]), shards.captions("photos")
    flags = ["--layout=webdataset", "--data-path=photos", "--output=text", f"--model-path={models.t5}"]
    output = execute(
        sys.executable, "-X", "importtime", ROOT / "extract_text_features.py", *flags, "--no-images"
    )
    assert "1 skipped" in output and not re.search(r"\| +(torch|transformers)$", output, re.MULTILINE)
