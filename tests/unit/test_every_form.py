"""A list of samples, saved in any form that we read, gives exactly those samples or a named cause."""

import csv
import json
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import folders, sources
from common.errors import UsageError
from tests.support import put, put_tar

PIECES = ["a cat", "猫", "é", " ", ",", ";", "\t", "|", '"', "'", "\n", "\\", "1", "text", "x.png", "🙂"]
ENDINGS = ["png", "JPG", "jfif", "heic"]
captions = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).map(str.strip).filter(bool)
endings = st.sampled_from(ENDINGS)
names = st.sampled_from(["a", "b c", "é", "猫", "1", "a,b", "text"])
samples = st.lists(st.tuples(names, endings, captions, st.none() | st.integers(0, 3)), min_size=1, max_size=5)
TABLES = [
    "csv",
    "semicolons",
    "tsv",
    "unquoted tsv",
    "jsonl",
    "json",
    "parquet",
    "embedded",
    "metadata",
    "zipped",
]


def write_table(path, form, rows):
    if form in ("parquet", "embedded"):
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    elif path.suffix.startswith(".json"):
        put(path, json.dumps(rows) if form == "json" else "\n".join(map(json.dumps, rows)))
    else:
        lines = [
            list(rows[0]),
            *(["" if cell is None else str(cell) for cell in row.values()] for row in rows),
        ]
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            if form == "unquoted tsv":
                file.writelines("\t".join(line) + "\n" for line in lines)
            else:
                csv.writer(file, delimiter={"semicolons": ";", "tsv": "\t"}.get(form, ",")).writerows(lines)


def write(folder, form, samples):
    """Gives --data-path. An image's bytes are its name, as nothing is decoded. A .png is in NFD."""
    files, rows = {}, []
    for number, (name, ending, caption, label) in enumerate(samples):
        stem = f"{number}{name}"
        image = f"{stem}.{ending}"
        files[image] = image.encode()
        cell = {"bytes": image.encode(), "path": image} if form == "embedded" else image
        rows.append({"file_name": cell, "text": caption, "label": label})
        if form == "fields":
            files[f"{stem}.json"] = json.dumps({"caption": caption}).encode()
        elif form not in TABLES:
            files[f"{image if form == 'image.txt' else stem}.txt"] = caption.encode()
    files = {
        unicodedata.normalize("NFD", name) if name.endswith(".png") else name: files[name] for name in files
    }
    for name, content in files.items():
        put(folder / "data" / name, content)
    if form == "tar":
        put_tar(folder / "0.tar", files)
        return folder / "0.tar"
    if form in ("zip", "zipped"):
        shutil.make_archive(folder / "zips/images", "zip", folder / "data")
    if form in ("metadata", "zipped"):
        write_table(
            folder / ("data/metadata.csv" if form == "metadata" else "zips/metadata.jsonl"), form, rows
        )
    elif form in TABLES:
        ending = {"semicolons": "csv", "unquoted tsv": "tsv", "embedded": "parquet"}.get(form, form)
        write_table(folder / f"data/rows.{ending}", form, rows)
        return folder / f"data/rows.{ending}"
    return folder / ("zips" if form.startswith("zip") else "data")


def read(path, **flags):
    """Each sample's image, caption and label, or the cause of its failure."""
    source = sources.shards(str(path), prompts=True, **flags)
    for shard in source.items:
        for task in source.tasks(shard):
            kept = {suffix: bytes(member) for suffix, member in task.kept.items()}
            label = int(kept["cls"]) if "cls" in kept else None
            images = [kept[ending.lower()].decode() for ending in ENDINGS if ending.lower() in kept]
            yield task.item.problem or (*images, task.item.text, label)


@pytest.mark.parametrize("form", ["folder", "image.txt", "fields", "zip", "tar", *TABLES])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(samples=samples)
def test_each_form_gives_its_samples_or_names_the_cause(tmp_path_factory, form, samples):
    if form == "unquoted tsv":  # it cannot hold these, and a cell in quotation marks is a quoted cell
        samples = [(*each[:2], " ".join(each[2].split()), each[3]) for each in samples]
        samples = [
            (*each[:2], each[2] + "." * (each[2][0] == each[2][-1] == '"'), each[3]) for each in samples
        ]
    expected = [
        (f"{number}{name}.{ending}", caption, label if form in TABLES else None)
        for number, (name, ending, caption, label) in enumerate(samples)
    ]
    may_be_unclear = form in ("csv", "semicolons", "tsv", "unquoted tsv", "metadata") and any(
        "\n" in caption or (form == "unquoted tsv" and caption[0] == '"') for _, caption, _ in expected
    )
    try:
        found = list(read(write(tmp_path_factory.mktemp("form"), form, samples)))
    except UsageError as error:
        assert may_be_unclear and "line" in str(error) and "quotation mark" in str(error)
        return
    for ours, sample in zip(found, expected, strict=True):
        assert ours == sample or (may_be_unclear and "stray quotation mark" in ours)


# Whole data sets: splits, system folders, masks and label files

SPLIT_NAMES = [("train", "val"), ("Training", "Test"), ("cars_train2017", "cars_validation2017")]
CLASSES = ["bullet_train", "cat", "mask", "test_tube", "train", "é"]
LITTER = ["__MACOSX/{}", "@eaDir/{}/SYNOFILE_THUMB_M.jpg", ".ipynb_checkpoints/{}", "$RECYCLE.BIN/{}"]
MASKS = ["{}-masklabel.png", "{}_mask.png", "{}.heic"]
photos = st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=2, max_size=6)
TREES = ["folder", "zip", "tar", "ImageFolder"]
LABEL_FILES = ["dataset.json", "dataset.json in a zip", "metadata", "metadata in a zip"]
BY_ROWS = ["column", "paths", "files", "hive"]


def write_data_set(folder, form, rows, split_names, litter):
    """Gives --data-path. A row is (whether it is of the second split, its class's number)."""
    data, tables = folder / "data", {}
    for number, (is_second, label) in enumerate(rows):
        split, name = split_names[is_second], f"{number}.jpg"
        path = f"{split}/{CLASSES[label] if form in TREES else 'images'}/{name}"
        row = {"file_name": path.partition("/")[2], "text": "a cat", "label": label}
        if form in BY_ROWS:
            row["file_name"] = str(data / (path if form == "paths" else name))
            path = row["file_name"]
        put(data / path, name)
        if form in TREES:
            put((data / path).with_suffix(".txt"), "a cat")
        for extra in litter if form not in BY_ROWS else ():
            is_mask = extra in MASKS
            put((data / path).parent / extra.format(number if is_mask else name), "litter")
            put(data / LITTER[0].format(name), "litter")
        table = {
            "column": "rows.csv",
            "paths": "rows.jsonl",
            "files": f"{split}-00000-of-00001.parquet",
            "hive": f"split={split}/label={label}/0.parquet",
        }.get(form, f"{split}/metadata.csv")
        row |= {"split": split} if form == "column" else {}
        tables.setdefault(table, []).append(
            {key: row[key] for key in row if (key, form) != ("label", "hive")}
        )
    for name, table in tables.items() if form not in TREES else ():
        if form.startswith("dataset.json"):
            labels = [[row["file_name"], row["label"]] for row in table]
            put((data / name).with_name("dataset.json"), json.dumps({"labels": labels}))
        else:
            path = put((folder / "tables" if form in BY_ROWS else data) / name, "")
            write_table(path, path.suffix[1:], table)
    if form in BY_ROWS:
        return folder / "tables" / {"column": "rows.csv", "paths": "rows.jsonl", "files": "*"}.get(form, "")
    kind = "zip" if form.endswith("zip") else form
    return shutil.make_archive(data, kind, data) if kind in ("zip", "tar") else data


def read_data_set(path, form, split):
    """Each image's label, by the image's name."""
    if form == "ImageFolder":
        return sorted(
            (item.path.rpartition("/")[2], item.label) for item in folders.image_folder(path, split)
        )
    found = list(read(path, split=split, output=f"{path}.out", caption="a cat"))
    if isinstance(found[0], str):  # The splits in a tar show only when it is read.
        raise UsageError(found[0])
    return sorted((image, label) for image, *_, label in found)


@pytest.mark.parametrize("form", TREES + LABEL_FILES + BY_ROWS)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    rows=photos,
    split_names=st.sampled_from(SPLIT_NAMES),
    litter=st.sets(st.sampled_from(LITTER + MASKS), max_size=3),
)
def test_a_data_set_gives_the_split_that_is_asked_for_with_its_labels(
    tmp_path_factory, form, rows, split_names, litter
):
    rows = [(False, 0), (False, 1), (True, 0), *rows]
    path = write_data_set(tmp_path_factory.mktemp("set"), form, rows, split_names, litter)
    with pytest.raises(UsageError, match="--split all"):
        read_data_set(path, form, None)
    for split, taken in (("train", [False]), ("all", [False, True])):
        chosen = {f"{n}.jpg": label for n, (is_second, label) in enumerate(rows) if is_second in taken}
        numbers = sorted(set(chosen.values())) if form in TREES else range(len(CLASSES))
        expected = [(name, None if form == "tar" else numbers.index(label)) for name, label in chosen.items()]
        assert read_data_set(path, form, split) == expected
