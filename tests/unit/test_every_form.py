"""A list of samples, saved in any form that we read, gives exactly those samples or a named cause."""

import csv
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import sources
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
    """Gives --data-path. An image's bytes are its name, as nothing is decoded."""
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


def read(path):
    """Each sample's image, caption and label, or the cause of its failure."""
    source = sources.shards(str(path), prompts=True)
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
