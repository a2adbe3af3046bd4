import os

import pandas as pd
import pytest
from torchvision.datasets import ImageFolder

from common import folders, sources
from common.errors import UsageError
from common.messages import remarks
from tests.support import put


def listed(root):
    return [(item.path, item.label) for item in folders.image_folder(root)]


def test_order_and_labels_are_imagefolders(tmp_path):
    names = [
        "b/z.JPEG",
        "b/a b.v2.png",
        "b/sub/deep/1.jpg",
        "b/sub-2/1.jpg",
        "b/sub/2.jpg",
        "A/猫.webp",
        "A/10.png",
        "A/9.png",
        "A/x.txt",
    ]
    for name in names:
        put(tmp_path / "data" / name, "")
    (tmp_path / "data/linked").symlink_to(put(tmp_path / "elsewhere/1.png", "").parent)
    (tmp_path / "data/A/link.png").symlink_to(tmp_path / "elsewhere/1.png")
    expected = ImageFolder(tmp_path / "data").samples
    assert len(expected) == 10
    for litter in ("A/._10.png", "b/.ipynb_checkpoints/z.png", ".DS_Store"):
        put(tmp_path / "data" / litter, "")
    (tmp_path / "data/b/loop").symlink_to(tmp_path / "data")
    assert listed(tmp_path / "data") == expected


def test_one_image_beside_the_classes_is_left_out_and_named(tmp_path):
    put(tmp_path / "cats/1.avif", "photo"), put(tmp_path / "logo.png", "x")
    assert listed(tmp_path) == [(str(tmp_path / "cats/1.avif"), 0)]
    assert "Left out: 1 file (logo.png)" in remarks[-2]


def test_a_lone_split_is_not_taken_for_the_only_class(tmp_path):
    put(tmp_path / "train/cat/1.png", ""), put(tmp_path / "train/dog/1.png", "")
    with pytest.raises(UsageError, match=f"--data-path {tmp_path}/train. For one class, pass --split all"):
        listed(tmp_path)
    assert [item.label for item in folders.image_folder(tmp_path, "all")] == [0, 0]
    found = [(item.key, item.label) for item in folders.image_folder(tmp_path, "train")]
    assert found == [("cat/1.png", 0), ("dog/1.png", 1)]


@pytest.mark.parametrize("inside", ["", "seg_{}/", "images/"])
def test_a_splits_labels_are_those_of_train_or_the_run_stops(tmp_path, inside):
    def labels(split):
        found = [item.label for item in folders.image_folder(tmp_path, split)]
        [shard] = (source := sources.shards(tmp_path, split=split, output=tmp_path / "out")).items
        assert [int(task.kept["cls"]) for task in source.tasks(shard)] == found
        return found

    for split, name in [("train", "forest"), ("train", "sea"), ("test", "sea")]:
        put(tmp_path / f"seg_{split}" / inside.format(split) / name / "1.png", "")
    assert labels("train") == [0, 1] and labels("test") == [1]
    put(tmp_path / "seg_test" / inside.format("test") / "desert/1.png", "")
    with pytest.raises(UsageError, match="class desert, which the split train lacks"):
        labels("test")


@pytest.mark.parametrize(("column", "split"), [("label", "all"), ("split", None)])
def test_a_table_that_only_shards_read_stops_the_run(tmp_path, column, split):
    (
        put(tmp_path / "images/1.png", ""),
        put(tmp_path / "metadata.csv", f"file_name,{column}\nimages/1.png,3\n"),
    )
    with pytest.raises(UsageError, match=f"csv has the column {column}"):
        folders.image_folder(tmp_path, split)
    pd.read_csv(tmp_path / "metadata.csv").to_parquet(tmp_path / "metadata.parquet")
    (tmp_path / "metadata.csv").unlink()
    with pytest.raises(UsageError, match=f"parquet has the column {column}"):
        folders.image_folder(tmp_path, split)


@pytest.mark.parametrize(
    ("name", "table", "stops"),
    [
        ("metadata.csv", "file_name;Label\na/0.png;5\n", True),
        ("metadata.jsonl", '{"file_name": "a/0.png", "label": 5}', True),
        ("metadata.csv", "file_name,label\na/0.png,a\n", False),
        ("metadata.jsonl", '{"file_name": "a/0.png", "objects": {"label": [5], "split": 1}}', False),
        ("metadata.jsonl", '{"file_name": "a/0.png", "text": "a bottle, split, glass"}', False),
    ],
)
def test_a_tables_class_numbers_stop_the_run_beside_class_folders_too(tmp_path, name, table, stops):
    (
        put(tmp_path / "a/0.png", ""),
        put(tmp_path / "b/1.png", ""),
        put(tmp_path / name, table.encode("utf-8-sig")),
    )
    if stops:
        with pytest.raises(UsageError, match="has the column label"):
            listed(tmp_path)
    else:
        assert listed(tmp_path) == ImageFolder(tmp_path).samples


def test_a_folder_without_classes_is_one_class(tmp_path):
    for name in ("b.png", "a.png", "logs/run.txt"):
        put(tmp_path / name, "")
    assert listed(tmp_path) == [(str(tmp_path / "a.png"), 0), (str(tmp_path / "b.png"), 0)]


def test_a_name_that_is_not_utf8_goes_through_a_whole_run(toy):
    toy.fill(1)
    (toy.data / "c0/000.png").rename(toy.data / "c0" / os.fsdecode(b"caf\xe9.png"))
    assert "1 done" in toy.run()
    assert "1 skipped" in toy.run()
    toy.layout = "hdf5"
    assert "not UTF-8" in toy.run(output=toy.folder / "maps", status=1)
