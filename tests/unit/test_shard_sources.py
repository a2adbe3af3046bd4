"""Every kind of input to the webdataset layout, as the real writers save it, and without a model."""

import gzip
import io
import json
import os
import shutil
import sys
import tarfile
import tracemalloc
import zipfile
from datetime import date

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from common import sources
from common.errors import BadItem, UsageError
from common.hashes import Identity
from common.items import Item, Source, input_digest, input_stamp
from common.messages import remarks
from tests.support import execute, image_bytes, noise, put, put_lines, put_tar

IMAGES = [image_bytes(noise(seed)) for seed in range(7)]
CAPTIONS = ["a cat", 'a dog, "Rex"; red', "café 猫"]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(sources, "SAMPLES_PER_SHARD", 2)
    remarks.clear()


def source_of(path, **flags):
    return sources.shards(str(path), **{"output": f"{path}.out"} | flags)


def read(path, reads="image", **flags):
    """{key: (the image or caption for the model, the members kept)}, or the problem for a failure."""
    source = source_of(path, prompts=reads == "text", **flags)
    found = {}
    for shard in source.items:
        for task in source.tasks(shard):
            item, kept = task.item, {suffix: bytes(member) for suffix, member in task.kept.items()}
            if task.is_whole_item:
                raise BadItem(item.problem)
            assert task.name not in found
            given = item.text if reads == "text" else item.path or task.data
            found[task.name] = item.problem or (given, kept)
    return found


def inputs(path, reads="image", **flags):
    return [value if isinstance(value, str) else value[0] for value in read(path, reads, **flags).values()]


def identities(path, **flags):
    source = source_of(path, **flags)
    return {item.key: (source.stamp(item), source.digest(item)) for item in source.items}


def changed(before, after):
    """The shards that would be redone."""
    return [key for key in after if all(new != old for new, old in zip(after[key], before[key], strict=True))]


def summary():
    return "\n".join(remarks)


def put_all(folder, files):
    for name, content in files.items():
        put(folder / name, content)
    return folder


def put_archive(path, members):
    """`members` is a list of pairs, so that a name can come twice."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members:
                archive.writestr(name, data)
        return path
    with tarfile.open(path, {".tar": "w", ".xz": "w:xz"}.get(path.suffix, "w:gz")) as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def put_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


# Archives


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_tars_read_as_the_webdataset_library_reads_them(tmp_path, name):
    with webdataset.TarWriter(str(tmp_path / name)) as writer:
        writer.write({"__key__": "s0", "input.jpg": IMAGES[0], "txt": "one", "cls": 3})
        writer.write({"__key__": "v1.2/IMG_1", "JPG": IMAGES[1], "TXT": b"two", "json": {"a": 1}})
        writer.write({"__key__": "__meta__/x", "json": {}})
    theirs = {
        sample["__key__"]: {name: data for name, data in sample.items() if not name.startswith("__")}
        for sample in webdataset.WebDataset(str(tmp_path / name), shardshuffle=False)
    }
    assert {key: kept for key, (_, kept) in read(tmp_path, "text").items()} == theirs
    assert inputs(tmp_path) == IMAGES[:2]
    assert list(identities(tmp_path)) == ["a.tar"]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.tar.xz", "a.zip"])
def test_members_in_any_order_are_paired(tmp_path, name):
    members = [(f"d/{n}.png", IMAGES[n]) for n in range(3)]
    members += [(f"d/{n}.txt", CAPTIONS[n].encode()) for n in (2, 0, 1)]
    members += [("__MACOSX/d/0.png", b"x"), ("d/._1.png", b"x")]
    found = read(put_archive(tmp_path / name, members))
    assert found == {f"d/{n}": (IMAGES[n], {"txt": CAPTIONS[n].encode()}) for n in range(3)}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_a_repeated_key_fails_by_name(tmp_path, name):
    found = read(put_archive(tmp_path / name, [("0.png", IMAGES[0]), ("1.png", IMAGES[1]), ("0.png", b"x")]))
    assert found == {"0": "two samples have this key (its members: png, png)", "1": (IMAGES[1], {})}


def test_dotted_members_are_found_or_listed(tmp_path):
    members = {"photo 2.0.jpg": IMAGES[0], "photo 2.0.txt": b"a cat"}
    tar = put_tar(tmp_path / "a.tar", members | {"s.input.jpg": IMAGES[1], "s.output.jpg": IMAGES[2]})
    found = read(tar)
    assert found["photo 2"][0] == IMAGES[0] and found["photo 2"][1]["txt"] == b"a cat"
    assert "lacks an image (its members: input.jpg, output.jpg" in found["s"]
    assert read(tar, image_column="Output")["s"] == (IMAGES[2], {"input.jpg": IMAGES[1]})


def test_the_caption_column_names_a_field_or_a_member(tmp_path):
    fields = json.dumps({"Caption": "short", "long": "at length"}).encode()
    tar = put_tar(tmp_path / "a.tar", {"0.png": IMAGES[0], "0.json": fields, "0.tags": b"x, y"})
    assert inputs(tar, "text") == ["short"]
    assert inputs(tar, "text", caption_column="LONG") == ["at length"]
    assert read(tar, caption_column=".tags")["0"][1]["txt"] == b"x, y"
    assert "fields of its .json: Caption, long" in read(tar, caption_column="lnog")["0"]
    assert changed(identities(tar), identities(tar, caption_column="long")) == ["a.tar"]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar.xz", "a.zip", "a.parquet"])
def test_a_cut_file_fails_as_a_shard(tmp_path, name):
    path = tmp_path / name
    put_parquet(path, {"image": IMAGES}) if "parquet" in name else put_archive(path, [("0.png", IMAGES[0])])
    put(path, path.read_bytes()[:-10])
    with pytest.raises(BadItem, match="damaged"):
        read(path)


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_tars_content_tells_its_compression(tmp_path, name, compression):
    large = bytes(range(256)) * 100
    with tarfile.open(tmp_path / name, f"w:{compression}") as tar:
        for member in ("0.png", "1.png", "0.bin"):
            tar.add(put(tmp_path / "files" / member, large), member)
    assert read(tmp_path / name) == {"0": (large, {"bin": large}), "1": (large, {})}
    source = source_of(tmp_path / name)
    first, _ = source.tasks(*source.items)
    assert first.bytes_in_memory == (len(large) if compression else 0)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.xz"])
@pytest.mark.parametrize("damage", ["empty", "start", "middle", "cut"])
def test_a_damaged_tar_fails_with_a_short_message(tmp_path, name, damage):
    path = put_archive(tmp_path / name, [(f"{n}.png", IMAGES[n][:512]) for n in range(7)])
    data = path.read_bytes()
    at = {"empty": 0, "start": 20}.get(damage, 1024)
    put(path, data[:at] + (b"\xff" * 200 + data[at + 200 :] if damage in ("start", "middle") else b""))
    with pytest.raises(BadItem, match=r"^the tar is damaged.{,100}$"):
        read(path)


def test_a_flipped_byte_in_a_zip_fails_its_sample_alone(tmp_path):
    path = put_archive(tmp_path / "a.zip", [("0.png", IMAGES[0]), ("1.png", IMAGES[1])])
    data = bytearray(path.read_bytes())
    data[150] ^= 1
    first, second = inputs(put(path, data))
    assert "damaged" in first and second == IMAGES[1]


def test_a_zip_of_class_folders_is_labelled_and_cut_into_shards(tmp_path):
    names = ["pets/cat/a.v1.png", "pets/cat/a.v2.png", "pets/hen/b.png"]
    members = [*zip(names, IMAGES, strict=False), ("pets/dog/", b"")]
    path = put_archive(tmp_path / "pets.zip", members)
    labels = {key: kept["cls"] for key, (_, kept) in read(path).items()}
    assert labels == {"pets/cat/a_v1": b"0", "pets/cat/a_v2": b"0", "pets/hen/b": b"2"}
    before = identities(path)
    members[2] = names[2], IMAGES[5]
    assert changed(before, identities(put_archive(path, members))) == ["pets-00001.tar"]


# Limits and encodings


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["folder", "a.tar.gz", "a.zip"])
def test_a_huge_caption_is_refused_unread(tmp_path, name):
    members = {"0.png": IMAGES[0], "0.txt": b"a " * (10 << 20), "1.png": IMAGES[1], "1.txt": b"fine"}
    path = put_all(tmp_path, members) if name == "folder" else put_archive(tmp_path / name, members.items())
    found, peak = peak_bytes(lambda: inputs(path, "text"))
    assert found == ["its caption is larger than the limit of 1 MiB", "fine"] and peak < 5 << 20


def test_huge_members_and_headers_are_refused_unread(tmp_path):
    header = tarfile.TarInfo("0.png")
    header.size = (1 << 30) + 512
    os.truncate(put(tmp_path / "a.tar", header.tobuf()), header.size + 2048)
    assert inputs(tmp_path / "a.tar") == ["the sample is larger than the limit of 1 GiB"]
    header.type = tarfile.XHDTYPE
    with pytest.raises(BadItem, match="a header claims"):
        read(put(tmp_path / "b.tgz", gzip.compress(tarfile.TarInfo("0.txt").tobuf() + header.tobuf())))


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["a.png", *(f"a.{n}" for n in range(2999))], "it has 3,000 members, and the limit is 100"),
        (["k" * 200_000 + ".png"], "longer than the limit of 2,048 bytes"),
        (["a.png", "a." + "s" * 200_000], "longer than the limit of 2,048 bytes"),
        (["a.png", *(f"a.{n:099d}" for n in range(50))], "longer than the limit of 2,048 bytes"),
    ],
    ids=["members", "key", "suffix", "suffixes"],
)
def test_a_sample_that_would_widen_the_sample_table_fails_alone(tmp_path, names, problem):
    source = source_of(put_tar(tmp_path / "a.tar", dict.fromkeys([*names, "z" * 1000 + ".png"], b"x")))
    bad, good = source.tasks(*source.items)
    assert problem in bad.item.problem and len(bad.item.problem) < 100 and not bad.kept
    assert len(bad.name) < 100 and len(bad.item.name) < len(str(tmp_path)) + 100
    assert good.name == "z" * 1000 and not good.item.problem


def test_a_long_key_fails_in_a_zip_and_in_a_table(tmp_path):
    name = "k" * 60_000 + ".png"
    archive = put_archive(tmp_path / "a.zip", [(name, b"x")])
    table = put_lines(tmp_path / "a.jsonl", [{"file_name": name, "text": "a cat"}])
    for found in (read(archive), read(table, "text", images=False)):
        [(key, problem)] = found.items()
        assert len(key) < 100 and "longer than the limit" in problem


def test_a_row_group_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("common.sources.parquet.MAX_ROW_GROUP_BYTES", 1000)
    with pytest.raises(BadItem, match=r"row group 0 unpacks to .* smaller row_group_size"):
        read(put_parquet(tmp_path / "a.parquet", {"image": IMAGES}))


@pytest.mark.parametrize("reads", ["image", "text"])
def test_a_caption_is_decoded_by_its_mark_or_as_utf8(tmp_path, reads):
    encodings = ["cp1252", "utf-16", "utf-16-be", "utf-16-le", "utf-8", "utf-8-sig"]
    for name in encodings:
        put_all(tmp_path, {f"{name}.png": IMAGES[0], f"{name}.txt": "café\r\n".encode(name)})
    found = read(tmp_path, reads)
    lost = {key for key, value in found.items() if "not UTF-8" in value}
    assert lost == {"cp1252", "utf-16-be", "utf-16-le"}
    assert {found[key][0] for key in found.keys() - lost} == {"café" if reads == "text" else IMAGES[0]}


# Folders


def test_what_a_folder_holds_beside_its_tars_is_named(tmp_path):
    for name in ("0.tar", "latents/0.tar", "@eaDir/0.tar"):
        put_tar(tmp_path / name, {"0.png": IMAGES[0]})
    put_all(tmp_path, {"cat.png": b"", "0_stats.json": b"", "latents/.featcache/webdataset/x": b""})
    assert list(identities(tmp_path)) == ["0.tar"]
    assert "Left out: 2 files (0_stats.json, cat.png)" in summary()
    assert "@eaDir" not in str([item.path for item in source_of(tmp_path / "*/*.tar").items])
    put_tar(tmp_path / "part2/3.tar", {"0.png": IMAGES[0]})
    with pytest.raises(UsageError, match=r"leave out 1 file \(part2/3.tar\).*\*\*/\*.tar"):
        read(tmp_path)


def test_kohya_folders(tmp_path):
    files = {"10_dog/a.png": IMAGES[0], "10_dog/a.caption": "a dog", "10_dog/a.json": '{"x": 1}'}
    files |= {"2_cat/B.PNG": IMAGES[1], "2_cat/B.TXT": "a cat", "2_cat/B.caption": "other", "2_cat/c.txt": ""}
    found = read(put_all(tmp_path, files), "text")
    assert [(text, kept["cls"], json.loads(kept["json"])) for text, kept in found.values()] == [
        ("a dog", b"0", {"x": 1, "repeats": 10}),
        ("a cat", b"1", {"repeats": 2}),
    ]
    assert "2 files (2_cat/B.caption, 2_cat/c.txt)" in summary()
    assert inputs(tmp_path, "text", caption_column="caption") == ["a dog", "other"]


def test_labels_are_image_folders_and_a_shift_redoes_the_shards(tmp_path):
    from torchvision.datasets import ImageFolder

    put_all(tmp_path, dict(zip(["a/0.png", "a/x/1.png", "a-b/2.png", "c/3.png"], IMAGES, strict=False)))
    before = identities(tmp_path)
    (tmp_path / "b").mkdir()
    labels = [int(kept["cls"]) for _, kept in read(tmp_path).values()]
    expected = dict(ImageFolder(tmp_path, allow_empty=True).samples)
    assert labels == [expected[f"{tmp_path}/{key}.png"] for key in read(tmp_path)]
    assert changed(before, identities(tmp_path)) == ["00001.tar"]
    put(tmp_path / "logo.png", IMAGES[0])
    assert [bool(kept) for _, kept in read(tmp_path).values()] == [False] + [True] * 4
    put_all(tmp_path, {"x.png": IMAGES[0], "y.png": IMAGES[0]})
    assert not any(kept for _, kept in read(tmp_path).values()) and "No classes" in summary()


def put_images(tmp_path, name, files):
    members = dict.fromkeys(files, IMAGES[0])
    return put_all(tmp_path, members) if name == "folder" else put_archive(tmp_path / name, members.items())


@pytest.mark.parametrize("name", ["folder", "a.zip"])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train/cat/0.png", "train/dog/1.png"], [0, 1]),
        (["bus/0.png", "test tube/1.png", "train/2.png"], [0, 1, 2]),
        (["bullet_train/0.png", "test_tube/1.png"], [0, 1]),
        (["mask/0.png", "no_mask/0.png"], [0, 1]),
        (["00000/00000_00000.ppm", "00001/00000_00000.ppm"], [0, 1]),  # as in GTSRB
        (["0/0.png", "0/1.png", "1/2.png"], [0, 0, 1]),
        (["00000/00000.png", "00000/00999.png", "01000/01000.png"], [None] * 3),  # as in FFHQ
        (["cat/cat_0.png", "test_tube/test_tube_0.png", "train/train_0.png"], [0, 1, 2]),
        (["10_ohwx/0.png", "5_test/0.png"], [0, 1]),
        (["a train.png", "test.png", "zoo.png"], [None] * 3),
    ],
)
def test_which_folders_are_classes(tmp_path, name, files, expected):
    found = read(put_images(tmp_path, name, files)).values()
    assert [int(kept["cls"]) if "cls" in kept else None for _, kept in found] == expected


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["ILSVRC2012_img_train/a/0.png"], ["ILSVRC2012_img_val/1.png"]),
        (["Data/Training/0.png"], ["Data/TestSet/1.png", "Data/extra/2.png"]),
        (["cat/train/0.png", "dog/train/1.png"], ["cat/test/2.png"]),
        (["Training/a/0.png"], ["PublicTest/a/1.png", "PrivateTest/a/2.png"]),
        (["train_blurred/0.png"], ["val/1.png"]),
        (["train_0001.png", "train_0002.png"], ["test_0001.png"]),
        (["images/0.png"], ["test_images/1.png"]),
        ([f"{name}/{n}.png" for name in ("cat", "dog") for n in range(6)], ["test/1.png"]),
        (["train/0.png", "train/1.png"], ["test_v2/2.png"]),
    ],
)
def test_splits_as_data_sets_name_them(tmp_path, train, others):
    path = put_images(tmp_path, "folder", train + others)
    with pytest.raises(UsageError, match="--split train"):
        read(path)
    assert [f"{key}.png" for key in read(path, split="train")] == train
    assert len(read(path, split="all")) == len(train + others)


@pytest.mark.parametrize("form", ["folder", "a.zip", "a.tar", "metadata"])
def test_splits_in_the_images_own_names(tmp_path, form):
    files = ["logo.png", "test_0.png", "train_0.png", "train_1.png"]
    path = put_images(tmp_path, "folder" if form == "metadata" else form, files)
    if form == "metadata":
        put(path / "metadata.csv", "\n".join(["file_name", *files]))
    with pytest.raises(UsageError, match="splits test, train"):
        read(path)
    assert list(read(path, split="train")) == ["train_0", "train_1"]


def test_a_file_whose_name_adds_a_word_to_its_split(tmp_path):
    for name in ("train", "test_seen"):
        put_parquet(tmp_path / f"{name}-00000-of-00001.parquet", {"text": [name]})
    with pytest.raises(UsageError, match="splits test, train"):
        read(tmp_path, "text")
    assert inputs(tmp_path, "text", split="train") == ["train"]


@pytest.mark.parametrize("column", ["data_split", "Split Name", "image_set", "phase"])
def test_a_column_of_splits_by_another_name(tmp_path, column):
    path = put(tmp_path / "a.csv", f"text,{column}\na cat,train\na dog,val\n")
    with pytest.raises(UsageError, match="splits train, val"):
        read(path, "text")
    assert inputs(path, "text", split="val") == ["a dog"]
    assert len(inputs(put(path, f"text,{column}\na cat,steam train\na dog,full moon\n"), "text")) == 2


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("column", "cells", "split"),
    [
        ("is_train", [0, 1], "train"),
        ("Is Test", [True, False], "train"),
        ("partition", [2, 0], "0"),
        ("subset", ["query", "train"], "train"),
    ],
)
def test_splits_as_flags_and_numbers(tmp_path, form, column, cells, split):
    table = pd.DataFrame({"text": ["held out", "a cat"], column: cells})
    getattr(table, f"to_{form}")(path := tmp_path / f"a.{form}", index=False)
    with pytest.raises(UsageError, match=f"Take one with --split {split}"):
        read(path, "text")
    assert inputs(path, "text", split=split) == ["a cat"]


def test_lists_of_splits_beside_the_images_stop_the_run(tmp_path):
    put_images(tmp_path, "folder", ["images/0.png", "images/1.png", "images/train.png", "images/test.png"])
    put_all(tmp_path, {"images/train.png.txt": "a train", "images/test.png.txt": "an exam"})
    put_all(tmp_path, {"train_config.txt": "", "validation_prompts.txt": ""})
    assert len(read(tmp_path)) == 4
    put_all(tmp_path, {"train.csv": "file_name\nimages/0.png\n", "test.csv": "file_name\nimages/1.png\n"})
    with pytest.raises(UsageError, match="lists of several splits: test.csv, train.csv"):
        read(tmp_path, split="train")
    assert list(read(tmp_path / "train.csv")) == ["images/0"] and len(read(tmp_path, split="all")) == 4


def labels_of(path, **flags):
    return [int(kept["cls"]) if "cls" in kept else None for _, kept in read(path, **flags).values()]


def test_two_splits_are_never_two_classes(tmp_path):
    put_images(tmp_path, "folder", ["images/0.png", "val/1.png"])
    assert labels_of(tmp_path, split="all") == [None, None]


@pytest.mark.parametrize(
    ("folders", "split", "expected"),
    [
        ("set/train/a set/train/b set/val/a set/val/b test", "train", [0, 1]),
        ("Ann/x Ann/y Bob/x Val/y", "all", [0, 0, 1, 2]),
        ("a b test/a test/b", "all", [0, 1, 0, 1]),
    ],
)
def test_the_classes_beside_a_lone_test_or_val(tmp_path, folders, split, expected):
    put_images(tmp_path, "folder", [f"{folder}/0.png" for folder in folders.split()])
    assert labels_of(tmp_path, split=split) == expected


def test_the_name_of_a_table_or_a_tar_decides_before_those_of_its_images(tmp_path):
    files = ["COCO_train2014_0.png", "COCO_val2014_1.png"]
    table = put(put_images(tmp_path, "folder", files) / "train.csv", "\n".join(["file_name", *files]))
    assert len(read(table)) == len(read(put_images(tmp_path, "train-0.tar", files))) == 2


def test_tars_that_each_mix_their_splits_stop_the_run_also_once_it_has_begun(tmp_path):
    for number, splits in enumerate([("train", "val"), ("val", "train")]):
        put_tar(tmp_path / f"data/{number}.tar", {f"{split}_{number}.png": IMAGES[0] for split in splits})
    for path in ("data", "data/0.tar"):
        with pytest.raises(UsageError, match="Take one with --split train"):
            source_of(tmp_path / path, output=put(tmp_path / "out/0.tar", b"").parent)
    assert list(read(tmp_path / "data", split="train")) == ["train_0", "train_1"]


def test_the_column_named_split_decides_before_any_other(tmp_path):
    path = put(tmp_path / "a.csv", "text,subset,source_split,split\na,train,val,train\nb,train,train,test\n")
    assert inputs(path, "text", split="train") == ["a"]
    assert inputs(put(path, "text,source_split\na,train\nb,val\n"), "text") == ["a", "b"]


def test_a_splits_masks_are_no_class(tmp_path):
    kinds, splits = ("images", "masks"), ("train", "val")
    put_images(tmp_path, "folder", [f"{k}/{s}/{c}/0.png" for k in kinds for s in splits for c in "ab"])
    assert labels_of(tmp_path, split="train") == labels_of(tmp_path, split="val") == [0, 1]
    assert labels_of(tmp_path, split="all") == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("zips", "split", "expected"),
    [
        ({"train": "a b c", "val": "a c"}, "val", [0, 2]),
        ({"train": "train/a train/b train/c", "val": "val/a val/c"}, "val", [0, 2]),
        ({"train": "a b c", "val": "c", "test": "test"}, "all", [None, 0, 1, 2, 2]),
        ({"0": "train/a train/b train/c", "1": "val/a val/c"}, "val", [0, 2]),
        ({"train": "train/a train/b", "val": "val/a val/c"}, "all", [0, 1, 0, 2]),
        ({"0": "a b", "1": "b c"}, None, [0, 1, 1, 2]),
        ({"0": "part0", "1": "part1"}, None, [None] * 2),
        ({"0": "images", "1": "images"}, None, [None] * 2),
    ],
)
def test_several_zips_number_their_classes_together(tmp_path, zips, split, expected):
    for name, folders in zips.items():
        put_images(tmp_path, f"{name}.zip", [f"{folder}/{ord(name[-1])}.png" for folder in folders.split()])
    assert labels_of(tmp_path, split=split) == expected
    assert ("No classes" in summary()) == (None in expected)


def test_each_split_may_have_a_table_and_a_zip(tmp_path):
    for label, split in enumerate(["train", "val"]):
        put(tmp_path / split / "metadata.csv", f"file_name,text,label\n0.png,a {split},{label + 5}\n")
        put_images(tmp_path / split, "images.zip", ["0.png"])
    with pytest.raises(UsageError, match="splits train, val"):
        read(tmp_path)
    assert read(tmp_path, split="val") == {"val/0": (IMAGES[0], {"txt": b"a val", "cls": b"6"})}
    shutil.rmtree(tmp_path / "val")
    assert inputs(tmp_path, "text", caption="another") == ["a train"]
    put(tmp_path / "train/metadata.csv", "file_name,label\nother.png,5\n")
    with pytest.raises(UsageError, match="names no images in the zips"):
        read(tmp_path)


@pytest.mark.parametrize(("plain", "other"), [("face", "face_mask"), ("Ski", "Ski Mask")])
def test_a_folder_that_may_be_masks_or_a_class_stops_the_run(tmp_path, plain, other):
    put_images(tmp_path, "folder", [f"{name}/{name}_{n}.jpg" for name in (plain, other) for n in range(2)])
    with pytest.raises(UsageError, match="or an image of another class"):
        read(tmp_path)
    (tmp_path / other).rename(tmp_path / other.lower().replace("_", "").replace(" ", ""))
    assert labels_of(tmp_path) == [0, 0, 1, 1]


@pytest.mark.parametrize("form", ["a.tar", "a.zip", "metadata.csv"])
def test_a_video_that_is_not_read_names_the_flag(tmp_path, form):
    path = put_images(tmp_path, "folder" if form.endswith("csv") else form, ["a.mp4"])
    put(tmp_path / "metadata.csv", "file_name\na.mp4\n")
    try:
        [problem] = inputs(path)
    except BadItem as error:
        problem = str(error)
    assert "--frames" in problem


def test_every_spelling_of_a_split_is_taken(tmp_path):
    cells = ["Train", "train.", "ｔｒａｉｎ", "training", "test", "", "train_extra"]
    path = put(tmp_path / "a.csv", "text,split\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))
    assert inputs(path, "text", split="train") == list("0123")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archives_that_each_hold_one_split_are_not_mixed(tmp_path, kind):
    put_images(tmp_path, f"0.{kind}", ["train/a.png"]), put_images(tmp_path, f"1.{kind}", ["val/b.png"])
    with pytest.raises(UsageError, match="splits.*--split all"):
        read(tmp_path)
    assert list(read(tmp_path, split="all")) == ["train/a", "val/b"]
    assert kind == "tar" or list(read(tmp_path, split="train")) == ["train/a"]


def test_a_table_does_not_hide_the_splits_beside_it(tmp_path):
    put_images(tmp_path / "a", "folder", [*(f"train/{n}.png" for n in range(5)), "val/0.png"])
    put(tmp_path / "a/val/metadata.csv", "file_name,text\n0.png,a cat\n")
    with pytest.raises(UsageError, match="holds the splits"):
        read(tmp_path / "a")
    assert len(read(tmp_path / "a", split="train")) == 5
    put(tmp_path / "a/train/metadata.csv", "file_name,text\n0.png,a cat\n")
    with pytest.raises(UsageError, match="They have no row"):
        read(tmp_path / "a", split="train")
    put(tmp_path / "b/metadata.csv", "file_name,text\n0.png,a cat\n1.png,a dog\n")
    put_images(tmp_path / "b", "train.zip", ["0.png"]), put_images(tmp_path / "b", "val.zip", ["1.png"])
    with pytest.raises(UsageError, match="Add a column named split"):
        read(tmp_path / "b")


@pytest.mark.parametrize(
    ("data", "others"),
    [
        (["JPEGImages/0.jpg"], ["SegmentationClass/0.png"]),
        (["images1024x1024/00000/00000.png"], ["thumbnails128x128/00000/00000.png"]),
        ([f"train/{n}.jpg" for n in range(4)], [f"train_masks/{n}.gif" for n in range(5)]),
        (["images/0.png"], ["GT/0.png", "ground_truth/0.png"]),
        (["Task1-2_Input/ISIC_0.jpg"], ["Task1_GroundTruth/ISIC_0_segmentation.png"]),
        (
            ["leftImg8bit/a/0_leftImg8bit.png"],
            [f"gtFine/a/0_gtFine_{each}.png" for each in ("color", "labelIds")],
        ),
        (["with/0_mask.jpg", "with/mask_1.png", "without/0.jpg", "without/1.png"], []),
        (["images/0.png"], ["binary_mask/0.png"]),
        (["Ford 2012/0.jpg", "Ford GT 2012/0.jpg", "masked/0_mask.png", "plain/0.png"], []),
        (["a/cyst (1).png"], ["a/cyst (1)_mask.png", "a/cyst (1)_mask_1.png"]),
        (["wine/0.jpg", *(f"wine_labels/{n}.jpg" for n in range(5))], []),
        ([*(f"{n}.png" for n in range(30)), "logs/train_loss.png", "logs/val_loss.png"], []),
    ],
)
def test_which_images_are_the_data(tmp_path, data, others):
    found = read(put_images(tmp_path, "folder", data + others))
    assert sorted(found) == sorted(name[:-4] for name in data)
    assert (f"other images: {len(others)} file" in summary()) == bool(others)


def test_an_archive_of_masks_and_an_unpacked_download_are_left_out(tmp_path):
    put_images(tmp_path, "images.zip", ["0.png"]), put_images(tmp_path, "masks.zip", ["0.png"])
    assert len(inputs(tmp_path)) == 1
    put_images(put_images(tmp_path / "b", "folder", ["cat/0.png"]), "archive.zip", ["cat/0.png"])
    assert list(read(tmp_path / "b")) == ["cat/0"]


def test_a_tars_table_is_no_sample(tmp_path):
    members = {"0.png": IMAGES[0], "metadata.csv": b"file_name,text\n0.png,a cat\n"}
    with pytest.raises(BadItem, match="metadata.csv is not read inside a tar"):
        read(put_tar(tmp_path / "a.tar", members), "text", caption="a dog")
    assert inputs(put_tar(tmp_path / "a.tar", members | {"0.txt": b"a hen"}), "text", caption="a") == [
        "a hen"
    ]


@pytest.mark.parametrize("folder", ["label={}", "split=train/label={}"])
def test_a_partitioned_parquet_has_the_columns_of_its_folders(tmp_path, folder):
    for label in (2, 10):
        put_parquet(tmp_path / folder.format(label) / "part-0.parquet", {"image": [IMAGES[label % 7]]})
    assert {kept["cls"]: image for image, kept in read(tmp_path).values()} == {
        b"2": IMAGES[2],
        b"10": IMAGES[3],
    }


def test_a_zips_table_gives_its_captions_and_labels_and_a_missing_image_fails_alone(tmp_path):
    table = "file_name,text,label\ncat/0.png,a cat,7\ndog/1.png,a dog,3\ngone.png,a hen,1\n"
    members = {"set/cat/0.png": IMAGES[0], "set/dog/1.png": IMAGES[1], "set/metadata.csv": table}
    path = put_archive(tmp_path / "a.zip", members.items())
    assert read(path) == {
        "set/cat/0": (IMAGES[0], {"txt": b"a cat", "cls": b"7"}),
        "set/dog/1": (IMAGES[1], {"txt": b"a dog", "cls": b"3"}),
        "set/gone": "the zip does not hold its image, set/gone.png",
    }
    put_archive(tmp_path / "b.zip", [("0.png", IMAGES[0])])
    with pytest.raises(UsageError, match="a.zip has a table, and .*b.zip has none"):
        read(tmp_path)


def test_a_table_beside_many_zips_parses_each_once(tmp_path, monkeypatch):
    for number in range(8):
        put_archive(tmp_path / f"{number}.zip", [(f"{number}-{n}.png", IMAGES[n]) for n in range(3)])
    put_lines(
        tmp_path / "metadata.jsonl", ({"file_name": f"{z}-{n}.png"} for n in range(3) for z in range(8))
    )
    parsed, parse = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: parsed.append(file) or parse(file))
    assert inputs(tmp_path) == [IMAGES[n] for n in range(3) for _ in range(8)] and len(parsed) == 8


@pytest.mark.parametrize("nested", [False, True])
def test_a_text_that_a_dictionary_repeats_is_refused_unread(tmp_path, nested):
    column = pa.DictionaryArray.from_arrays([0] * 300, ["a" * (8 << 20)])
    column = pa.ListArray.from_arrays([0, 300], column) if nested else column
    path = put_parquet(
        tmp_path / "a.parquet",
        {"text": column},
        compression="zstd",
        store_schema=False,
        write_statistics=False,
    )
    assert path.stat().st_size < 2000
    with pytest.raises(BadItem, match="has a text of 8.39MB"):
        read(path, "text")


def test_a_tars_packed_caption_and_a_member_without_a_suffix_are_read(tmp_path):
    members = {"0": IMAGES[0], "0.txt.gz": gzip.compress(b"a cat"), "README": b"BMW", "1.jpe": IMAGES[1]}
    members |= {"2.png": IMAGES[2], "2.txt.gz": gzip.compress(bytes(2 << 20))}
    assert read(put_tar(tmp_path / "a.tgz", members)) == {
        "0": (IMAGES[0], {"txt": b"a cat"}),
        "1": (IMAGES[1], {}),
        "2": "its .txt.gz unpacks to more than the limit of 1 MiB",
    }


def test_a_caption_file_is_taken_whole_or_by_one_line(tmp_path):
    put_all(
        tmp_path, {"0.png": IMAGES[0], "0.txt": "one\n\ntwo\nthree\n", "1.png": IMAGES[1], "1.txt": "only"}
    )
    assert inputs(tmp_path, "text") == ["one\n\ntwo\nthree", "only"]
    assert inputs(tmp_path, "text", caption_column="txt.2") == ["two", 'its "txt" has no caption number 2']


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("captions.txt", 'image,caption\n0.jpg,a cat\n0.jpg,"a cat, red"\n', ["a cat", "a cat, red"]),
        ("a.txt", '"image","caption"\n"0.jpg","a cat"\n', ["a cat"]),
        (
            "a.txt",
            "text, in neon\nIMG_1.jpg of a cat\na dog\n",
            ["text, in neon", "IMG_1.jpg of a cat", "a dog"],
        ),
        (
            "a.tsv",
            'Prompt\tKind\n"Open" on a door\tx\n"a" and "b"\tx\n"Wet paint\tx\na cat\tx\n',
            ['"Open" on a door', '"a" and "b"', '"Wet paint', "a cat"],
        ),
        (
            "a.csv",
            'id,prompt\n1,"A cat\nred, big\nblue, small"\n2,a dog\n',
            ["A cat\nred, big\nblue, small", "a dog"],
        ),
        (
            "a.csv",
            'prompt\n"A cat\nred, big\nblue, small"\n"Open" on a door\n',
            ["A cat\nred, big\nblue, small", '"Open" on a door'],
        ),
    ],
    ids=["Flickr8k", "quoted", "prompts", "PartiPrompts", "lines", "one column"],
)
def test_quotation_marks_and_tables_named_txt(tmp_path, name, content, expected):
    assert inputs(put(tmp_path / name, content), "text", images=False) == expected


def test_a_folders_key_is_one_that_the_next_script_reads(tmp_path):
    (key,) = read(put_all(tmp_path / "data", {"__background__/0.png": IMAGES[0]}))
    assert inputs(put_tar(tmp_path / "a.tar", {f"{key}.txt": b"sky"}), "text") == ["sky"]


def test_a_cache_without_labels_keeps_its_identities_and_gets_none(tmp_path):
    data = put_all(tmp_path / "data", {"cat/0.png": IMAGES[0], "cat/0.txt": "a", "cat/stray.gif": b"GIF"})
    flags = {"output": tmp_path / "out", "prompts": True, "videos": True}
    put_tar(tmp_path / "out/00000.tar", {"cat/0.txt": b"a", "cat/0.latent.npy": b""})
    (item,) = sources.shards(str(data), **flags).items
    assert item.members == ("cat/0.png", "cat/0.txt")
    assert identities(data, **flags) == {"00000.tar": (input_stamp(item), input_digest(item))}
    assert (
        read(data, output=tmp_path / "out")
        == read(data, output=None)
        == {"cat/0": (IMAGES[0], {"txt": b"a"})}
    )
    put_tar(tmp_path / "out/00000.tar", {"cat/0.cls": b"0", "cat/0.latent.npy": b""})
    assert read(data, output=tmp_path / "out")["cat/0"][1] == {"txt": b"a", "cls": b"0"}


def test_a_video_in_a_folder_is_given_by_its_path(tmp_path):
    put_all(tmp_path, {"a.jpg": IMAGES[0], "a.MP4": b"clip", "a.txt": "a run", "b.png": IMAGES[1]})
    assert read(tmp_path, "text", videos=True)["a"][1] == {"mp4": b"clip", "jpg": IMAGES[0], "txt": b"a run"}
    os.truncate(tmp_path / "a.MP4", 2 << 30)
    assert inputs(tmp_path, videos=True) == [str(tmp_path / "a.MP4"), IMAGES[1]]
    os.truncate(tmp_path / "a.MP4", 4)
    assert inputs(tmp_path) == IMAGES[:2] and "Left out: 1 file (a.MP4)" in summary()


@pytest.mark.parametrize("has_table", [False, True])
def test_a_shard_holds_32_videos(tmp_path, monkeypatch, has_table):
    monkeypatch.setattr(sources, "SAMPLES_PER_SHARD", 1000)
    put_all(tmp_path, {f"{n}.mp4": b"clip" for n in range(70)})
    if has_table:
        put_lines(tmp_path / "metadata.jsonl", ({"file_name": f"{n}.mp4"} for n in range(70)))
    source = sources.shards(str(tmp_path), videos=True)
    assert [len(list(source.tasks(shard))) for shard in source.items] == [32, 32, 6]


@pytest.mark.parametrize(
    ("files", "pattern", "message"),
    [
        (["a.png", "metadata.csv"], "*", "Give it as --data-path"),
        (["prompts.txt"], "", r"holds 1 file \(prompts.txt\)"),
        (["a.xlsx"], "a.xlsx", "not made from .xlsx"),
        (["a.b/x.png", "a_b/x.jpg"], "", "would both get the key a_b/x"),
        (["data/train-00-of-01.parquet", "data/test-00-of-01.parquet"], "", "--split train"),
        (["dev/c10-train-0.parquet", "dev/c10-test-0.parquet"], "", "splits test, train\\."),
    ],
)
def test_a_path_that_cannot_be_read_says_what_to_give(tmp_path, files, pattern, message):
    put_all(tmp_path, dict.fromkeys(files, b"x"))
    with pytest.raises(UsageError, match=message):
        read(tmp_path / pattern)


# Tables

HUGGING_FACE = """
import datasets as hf
features = hf.Features(image=hf.Image(), Text=hf.Value("string"), label=hf.ClassLabel(names=["a", "b", "c"]))
paths = [f"{n}.png" for n in range(3)]
rows = {"Text": ["zero", "one", "two"], "label": [2, 0, 1]}
embedded = [{"bytes": open(path, "rb").read(), "path": None} for path in paths]
hf.Dataset.from_dict(rows | {"image": embedded}, features).to_parquet("set/data/train-00000-of-00001.parquet")
hf.Dataset.from_dict(rows | {"image": paths}, features).to_parquet("linked.parquet")
"""


def test_parquet_from_hugging_faces_datasets(tmp_path):
    put_all(tmp_path, {f"{n}.png": IMAGES[n] for n in range(3)} | {"set/assets/logo.png": IMAGES[5]})
    (tmp_path / "set/data").mkdir()
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf"), "PYTHONPATH": ""}
    execute(sys.executable, "-c", HUGGING_FACE, cwd=tmp_path, env=offline | {"USE_TORCH": "0"})
    for path in ("set", "set/data/train-*.parquet", "linked.parquet"):
        found = [(text, kept["png"], kept["cls"]) for text, kept in read(tmp_path / path, "text").values()]
        assert found == list(zip(["zero", "one", "two"], IMAGES, [b"2", b"0", b"1"], strict=False))
    assert "assets/logo.png" in summary()
    before = identities(tmp_path / "linked.parquet")
    put(tmp_path / "1.png", IMAGES[6])
    assert changed(before, identities(tmp_path / "linked.parquet")) == ["linked-00000.tar"]


def test_parquet_is_cut_at_row_groups_which_have_their_own_digests(tmp_path):
    path = put_parquet(tmp_path / "a.parquet", {"jpg": IMAGES}, row_group_size=3)
    assert read(path) == {f"a_{n:09d}": (IMAGES[n], {}) for n in range(7)}
    before = identities(path)
    assert list(before) == ["a-00000.tar", "a-00001.tar", "a-00002.tar"]
    put_parquet(path, {"jpg": [*IMAGES[:4], IMAGES[0] * 2, *IMAGES[5:]]}, row_group_size=3)
    assert changed(before, identities(path)) == ["a-00001.tar"]
    moved = identities(shutil.copy(path, put(tmp_path / "moved/a.parquet", b"")))
    assert [digest for _, digest in moved.values()] == [digest for _, digest in identities(path).values()]


@pytest.mark.parametrize("group", [1, 3, 5000])
def test_every_prompt_comes_once_however_the_rows_are_grouped(tmp_path, group):
    prompts = [f"p{n}" for n in range(2500 if group > 3 else 11)]
    path = put_parquet(tmp_path / "a.parquet", {"prompt": prompts}, row_group_size=group)
    assert inputs(path, "text") == prompts
    assert 3 < len(identities(path, prompts=True)) <= 64


def test_other_columns_go_into_the_json_and_bad_rows_fail_alone(tmp_path):
    columns = {"image": [IMAGES[0], None, *IMAGES[2:4]], "caption": ["a", "b", "c", None]}
    columns |= {"label": [1, 1, None, 0], "score": float("nan"), "day": date(2020, 1, 2), "tags": [["x"]] * 4}
    pd.DataFrame(columns, index=[9, 4, 7, 1]).to_parquet(tmp_path / "a.parquet")
    first, second, third, fourth = read(tmp_path / "a.parquet").values()
    assert json.loads(first[1].pop("json")) == {"score": None, "day": "2020-01-02", "tags": ["x"]}
    assert first == (IMAGES[0], {"txt": b"a", "cls": b"1"}) and "txt" not in fourth[1]
    assert second == 'its "image" is empty' and third[1].keys() == {"txt", "json"}
    assert inputs(tmp_path / "a.parquet", "text")[3] == 'its caption "caption" is missing'


def test_ambiguous_and_missing_columns_are_listed(tmp_path):
    columns = {"source": IMAGES[:1], "Target": IMAGES[1:2], "text": ["a"], "prompt": ["b"], "label": ["cat"]}
    path = put_parquet(tmp_path / "a.parquet", columns)
    for flags, message in [
        ({}, "more than one image column"),
        ({"image_column": "target", "reads": "text"}, "more than one caption column"),
        ({"image_column": "x"}, "no image column named x"),
    ]:
        with pytest.raises(UsageError, match=f"{message}.*Its columns: source, Target, text, prompt"):
            read(path, **flags)
    assert "txt" not in next(iter(read(path, image_column="target").values()))[1]
    assert "several caption columns" in summary()
    flags = {"image_column": "TARGET", "caption_column": "prompt"}
    assert list(read(path, **flags).values()) == [
        (IMAGES[1], {"txt": b"b", "json": b'{"text": "a", "label": "cat"}'})
    ]
    assert "no labels; not read: source" in summary()
    assert changed(identities(path, **flags), identities(path, **flags | {"caption_column": "text"}))


def test_a_tables_digest_is_the_released_one(tmp_path):
    put_all(tmp_path, {"0.png": b"image", "a.txt": "a cat\n"})
    columns = {"file_name": ["0.png"], "text": ["a cat"], "label": [3], "masks": [[b"x"]]}
    put_parquet(tmp_path / "a.parquet", columns)
    assert identities(tmp_path / "a.parquet", prompts=True)["a-00000.tar"][1] == 2072680061272493599
    assert identities(tmp_path / "a.txt", prompts=True)["a-00000.tar"][1] == 15075885317246502905


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_folder_with_a_metadata_table(tmp_path, kind):
    put_all(tmp_path / "train", {"x/0.png": IMAGES[0], "1.png": IMAGES[1], "rowless.png": IMAGES[2]})
    names = ["x\\0.png", "./x/0.png", "1.png", "gone.png"]
    frame = pd.DataFrame({"File_Name": names, "text": [*CAPTIONS, "z"], "label": [4, 4, 0, 1], "by": "me"})
    WRITERS[kind](frame, tmp_path / f"train/metadata.{kind}")
    found = read(tmp_path)
    assert found.pop("train/gone") == f"{tmp_path}/train/gone.png: No such file or directory"
    assert found == {
        key: (image, {"txt": caption.encode(), "cls": label, "json": b'{"by": "me"}'})
        for key, image, caption, label in [
            ("train/x/0", IMAGES[0], CAPTIONS[0], b"4"),
            ("train/x/0_1", IMAGES[0], CAPTIONS[1], b"4"),
            ("train/1", IMAGES[1], CAPTIONS[2], b"0"),
        ]
    }
    assert "Left out: 1 file (train/rowless.png)" in summary()
    before = identities(tmp_path)
    frame.loc[0, "text"] = "a much longer caption"
    WRITERS[kind](frame, tmp_path / f"train/metadata.{kind}")
    assert changed(before, after := identities(tmp_path)) == ["00000.tar"]
    assert after["00001.tar"] == before["00001.tar"]  # With the same stamp, its images are not hashed again.
    put(tmp_path / "train/1.png", IMAGES[6])
    assert changed(after, identities(tmp_path)) == ["00001.tar"]


def digest_of(path, **flags):
    source = source_of(path, **flags)
    return source.digest(*source.items)


@pytest.mark.parametrize("form", ["csv", "no bytes", "empty bytes"])
def test_a_shard_has_no_digest_if_none_of_its_image_files_can_be_read(tmp_path, form):
    names = ["0.png", "1.png"]
    if form == "csv":
        path = put(tmp_path / "a.csv", "file_name,text\n0.png,a\n1.png,b\n")
    else:
        cells = [{"bytes": None if form == "no bytes" else b"", "path": name} for name in names]
        path = put_parquet(tmp_path / "a.parquet", {"image": cells, "text": ["a", "b"]})
    put(tmp_path / f"{path.name}.out/a-00000.tar", b"")  # A new cache would ask for --image-root.
    with pytest.raises(BadItem, match=r"none of its image files can be read, such as .*0\.png"):
        digest_of(path)
    assert digest_of(path, prompts=True, images=False)
    put(tmp_path / "1.png", IMAGES[1])
    assert digest_of(path)


def test_an_embedded_image_keeps_a_shard_whose_only_file_is_missing(tmp_path):
    cells = [{"bytes": None, "path": "0.png"}, {"bytes": IMAGES[1], "path": None}]
    assert digest_of(put_parquet(tmp_path / "a.parquet", {"image": cells}))


@pytest.mark.parametrize("kind", WRITERS)
def test_dropping_labels_that_the_first_rows_lack_redoes_their_shard(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(sources, "SAMPLES_PER_SHARD", 1000)
    path = tmp_path / f"a.{kind}"
    WRITERS[kind](pd.DataFrame({"text": "a cat", "label": [None] * 100 + [4]}), path)
    assert read(path, "text")["a_000000100"][1]["cls"] == b"4"
    assert "cls" not in read(path, "text", label_column="none")["a_000000100"][1]
    before = identities(path, prompts=True)
    assert changed(before, identities(path, prompts=True, label_column="none")) == ["a-00000.tar"]


def test_moving_a_table_redoes_a_shard_only_if_its_keys_change(tmp_path):
    image = put(tmp_path / "data/photos/0.png", IMAGES[0])
    tables = [put(tmp_path / folder / "a.csv", f"file_name\n{image}\n") for folder in ("", "data", "x", "y")]
    assert [list(read(table)) for table in tables] == [
        ["data/photos/0"],
        ["photos/0"],
        *[["a_000000000"]] * 2,
    ]
    stamps, digests = zip(*(identities(table)["a-00000.tar"] for table in tables), strict=True)
    assert len(set(stamps)) == 4 and len(set(digests)) == 3 and digests[2] == digests[3]
    inside, outside = (
        put(tmp_path / name / "b.csv", "file_name\n../data/photos/0.png\n") for name in ("data", "x")
    )
    assert changed(identities(inside), identities(outside)) == ["b-00000.tar"]


def test_an_item_without_a_path_is_read_as_in_the_plain_source(tmp_path):
    ours = source_of(put(tmp_path / "a.txt", "a cat"), prompts=True, images=False, caption="a dog")
    null, plain = Item("null.pt"), Source([])
    assert (ours.stamp(null), ours.digest(null)) == (plain.stamp(null), plain.digest(null))
    assert [vars(task) for task in ours.tasks(null)] == [vars(task) for task in plain.tasks(null)]
    assert ours.identity(null, Identity(1, 2)) == (1, 2)


def test_an_unrelated_metadata_table_leaves_the_captions_beside_the_images(tmp_path):
    put_all(tmp_path, {"0.png": IMAGES[0], "0.txt": "a cat", "metadata.csv": "file_name,width\n0.png,8\n"})
    assert inputs(tmp_path, "text") == ["a cat"] and "has no caption column" in summary()


def test_a_readme_does_not_displace_a_table_of_labels(tmp_path):
    put_all(
        tmp_path, {"x/0.png": IMAGES[0], "README.txt": "", "metadata.csv": "file_name,label\nx/0.png,7\n"}
    )
    assert read(tmp_path) == {"x/0": (IMAGES[0], {"cls": b"7"})}


def test_a_damaged_first_parquet_does_not_leave_the_logo_as_the_data_set(tmp_path):
    put_all(tmp_path, {"logo.png": IMAGES[0], "data/0.parquet": b"cut short"})
    put_parquet(tmp_path / "data/1.parquet", {"image": IMAGES[:1]})
    assert [item.key for item in source_of(tmp_path).items] == ["0-00000.tar", "1-00000.tar"]


def test_the_captions_of_images_that_are_not_at_hand(tmp_path):
    path = put(tmp_path / "a.csv", "file_name,caption\n0.jpg,a cat\n")
    with pytest.raises(UsageError, match="Give --image-root.*or pass --no-images"):
        read(path, "text")
    assert read(path, "text", image_column="none") == {
        "a_000000000": ("a cat", {"txt": b"a cat", "json": b'{"file_name": "0.jpg"}'})
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", '\ufeffa cat\r\n\r\na dog, "Rex"; red \r\ncafé 猫\r\n\x1a'),
        ("p.txt", 'a cat\ra dog, "Rex"; red\rcafé 猫'.encode("utf-16")),
        (
            "p.csv",
            'Set, 24;;\r\n;;\r\nid; Prompt ;\r\n1;a cat;\r\n;;\r\n2;"a dog, ""Rex""; red";\r\n3;café 猫;',
        ),
        ("p.csv", 'sep=,\nprompt\na cat\n"a dog, ""Rex""; red"\n\ufeffprompt\ncafé 猫\n'),
        ("p.json", json.dumps([{"text": text} for text in CAPTIONS], indent=1).encode("utf-16")),
        ("p.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({"Caption": text}) for text in CAPTIONS)),
    ],
)
def test_prompts_as_people_save_them(tmp_path, name, content):
    assert inputs(put(tmp_path / name, content), "text") == CAPTIONS
    with pytest.raises(UsageError, match="no image column"):
        read(tmp_path / name)


def test_a_bad_line_fails_alone_and_by_number(tmp_path):
    csv = put(tmp_path / "a.csv", b'prompt\n"two\r\nlines,"\none, two\n"a "b"\ncaf\xe9\nlast\n')
    found = inputs(csv, "text")
    assert (found[0], found[4]) == ("two\nlines,", "last") and "not UTF-8" in found[3]
    assert "line 4 has 2 cells" in found[1] and "line 5 has a stray quotation mark" in found[2]
    jsonl = put(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": \n{"text": [4]}\n7\n')
    assert inputs(jsonl, "text")[1:] == [
        "line 2 is not valid JSON (Expecting value)",
        'its caption "text" is [4], not text',
        "line 4 is not a JSON object",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('prompt\n"open\nb\nc\n', "line 2: a quotation mark is not closed"),
        ('prompt\n"open\n' + "a cat\n" * 50 + 'six feet"\nlast\n', "line 2: .* ends on line 53"),
        ('prompt\n"open, wide\n' + "a cat\n" * 50 + 'six feet"\n', "line 2: .* ends on line 53"),
        ('prompt,seed\n"a cat, red,1\nsix feet",2\n', "line 2: .* ends on line 3"),
        ("prompt\na\n".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("prompt\n" + "a" * (5 << 20), "line 2: the row is longer than the limit"),
        ("prompt\n", "has no rows"),
        ("id,tags\n1,cat\n2,text\n3,dog\n", "no caption column. Its columns: id, tags"),
        ("id\ttags\n1\tcat, text, solo\n2\tdog\n", "no caption column. Its columns: id, tags"),
    ],
    ids=[
        "quote",
        "merged",
        "merged with a comma",
        "two merged",
        "unmarked",
        "long",
        "empty",
        "cell like a header",
        "tag like a header",
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(put(tmp_path / "a.csv", content), "text")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '{"prompt": ["a cat", "a dog"]}',
            "line 1: this is not a JSON array. If it is JSON Lines, name it .jsonl",
        ),
        ('[{"text": "a"},\n{"text": }]', "line 2, row 2: not valid JSON"),
    ],
)
def test_a_json_table_must_be_an_array(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(put(tmp_path / "a.json", content), "text")


def test_a_table_edited_during_the_run_is_not_read_at_old_positions(tmp_path):
    source = sources.shards(str(put(tmp_path / "a.txt", "a\nb\nc\n")), prompts=True)
    put(tmp_path / "a.txt", "aaaaaaa\nb\nc\n")
    (task,) = source.tasks(source.items[1])
    assert "changed during the run" in task.item.problem


def test_a_table_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SAMPLES_PER_SHARD", 1000)
    path = put_lines(tmp_path / "a.jsonl", ({"text": f"{n:01000d}"} for n in range(5000)))

    def count():
        source = sources.shards(str(path), prompts=True)
        return sum(1 for shard in source.items for _ in source.tasks(shard))

    found, peak = peak_bytes(count)
    assert found == 5000 and peak < path.stat().st_size / 5


# Our own caches as input


def put_cache(folder, shards, **facts):
    for name in shards:
        put_tar(folder / name, {f"{name[:-4]}.txt": b"a"})
    listed = [{"name": name, "samples": count} for name, count in shards.items() if count is not None]
    put(folder / "index.json", json.dumps({"format_version": 1, "complete": True, **facts, "shards": listed}))
    return folder


def test_facts_come_from_every_folder_and_must_agree(tmp_path):
    facts = {"scaling_factor": 0.5, "made_from": {"vae": "one"}}
    put_cache(tmp_path / "a", {"0.tar": 1}, **facts)
    put_cache(tmp_path / "b", {"1.tar": 1}, scaling_factor=0.5, complete=False)
    record = tmp_path / "b/.featcache/webdataset/record.json"
    put(record, json.dumps({"models": {"vae": {"fingerprint": "one"}}}))
    assert sources.shards(f"{tmp_path}/*/*.tar").facts == facts | {"complete": False}
    put(record, json.dumps({"models": {"vae": {"fingerprint": "two"}}}))
    with pytest.raises(UsageError, match=rf"{tmp_path}/a and in {tmp_path}/b differ in their model \(vae\)"):
        sources.shards(f"{tmp_path}/*/*.tar")
    put_cache(tmp_path / "c", {"2.tar": 1}, scaling_factor=0.25)
    with pytest.raises(UsageError, match="differ in their autoencoder's scaling"):
        sources.shards(f"{tmp_path}/{{a,c}}/*.tar")
    (tmp_path / "b/index.json").unlink()
    with pytest.raises(UsageError, match="Finish the job that made it"):
        sources.shards(str(tmp_path / "b"))


def test_only_the_tars_that_an_index_lists_are_read(tmp_path):
    put_cache(tmp_path, {"0.tar": 1, "empty.tar": 0, "lost.tar": 1, "unlisted.tar": None})
    (tmp_path / "lost.tar").unlink()
    assert [item.key for item in sources.shards(str(tmp_path)).items] == ["0.tar", "lost.tar"]
    assert len(remarks) == 1 and "2 tars" in summary() and "unlisted.tar" in summary()
