import json
import tracemalloc

import pytest

import datasets
from common import lists
from common.errors import UsageError
from common.items import Item
from common.lists import coco, json_rows, pixart
from tests.support import ROOT, put

ROWS = [
    {"path": "a/1.png", "prompt": "café ☕\u2028[{", "height": 2, "width": 4, "ratio": 0.5},
    {"path": "b/2.png", "prompt": "", "height": 10, "width": 2, "ratio": 5.0},
    {"path": "c/3.png", "prompt": "", "height": 3, "width": 3, "ratio": 1.0},
]
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SHAPES = {"array": ARRAY, "one line": json.dumps(ROWS), "lines": LINES}


def read(tmp_path, content):
    put(tmp_path / "data_info.json", content)
    source = pixart.InternData(tmp_path, sigma=True).source(
        lambda row: [Item(row.path("path"), text=row.text("prompt"))]
    )
    return list(source.items)


FORMS = {
    "plain": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "backslashes": lambda text: text.replace("/", "\\\\"),
    "numbers as strings": lambda text: text.replace("5.0", '"5.0"').replace("0.5", '" 0.5"'),
    "Ctrl-Z": lambda text: text + "\x1a",
    "80 levels": lambda text: text.replace('"height"', '"x": ' + "[" * 80 + "]" * 80 + ', "height"'),
    "sides that are not used": lambda text: text.replace('"width": 4', '"width": 0'),
    "no ratio": lambda text: text.replace('"ratio"', '"other"'),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES)
def test_ordinary_forms_give_the_clean_files_result_to_extractor_and_loader(tmp_path, shape, form):
    items = read(tmp_path, FORMS[form](SHAPES[shape]))
    expected = [(row["path"], row["prompt"]) for row in ROWS[::2]]
    assert [(item.key, item.text) for item in items] == expected
    trained = datasets.InternalDataSigma(tmp_path).meta_data_clean
    assert [(row["path"], row["prompt"]) for row in trained] == expected


@pytest.mark.parametrize("name", ["lists/json_rows.py", "lists/feature_names.py", "decoding.py"])
def test_the_copies_are_equal(name):
    assert (ROOT / "common" / name).read_text() == (ROOT / f"datasets/_{name.rpartition('/')[2]}").read_text()


@pytest.mark.parametrize(
    "line",
    [
        '{"a": ',
        '{"a": "cut',
        "001.jpg",
        '"a" b',
        "[WARN] x",
        "]",
        "x" * 99,
        "[" * 9999,
        "1" * 9999,
        "{},",
        "{}{}",
    ],
    ids=range(11),
)
def test_a_broken_line_is_one_row_so_that_later_rows_keep_their_numbers(tmp_path, line):
    first, bad, *rest = lists.rows(put(tmp_path / "list", f'"first"\n{line}\n{LINES}'))
    assert first.text(None) == "first" and bad.origin.endswith("line 2") and bad.problem
    assert [(row.index, row.value) for row in rest] == list(enumerate(ROWS, 2))
    assert rest[-1].origin.endswith("line 5")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ('{"path": "x.png", "ratio": 1, "prompt": null}', '"prompt" is null'),
        ('{"path": "x.png", "ratio": "tall", "prompt": ""}', '"ratio" is "tall"'),
        ('{"path": "x.png", "ratio": NaN, "prompt": ""}', '"ratio" is NaN'),
        ('{"path": "x.png", "prompt": ""}', 'neither "ratio"'),
        ('{"path": "", "ratio": 1, "prompt": ""}', "not a file's path"),
        ('{"path": "x.png", "ratio": 1, "prompt": "caf\udce9"}', "UTF-8"),
        ("7", "should be an object"),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("form", ["[{0},\n\n{1},\n{0}]", "{0}\n\n{1}\n{0}"], ids=["array", "lines"])
def test_a_bad_row_names_its_line_and_the_rest_are_read(tmp_path, form, row, problem):
    first, bad, last = read(tmp_path, form.format(json.dumps(ROWS[0]), row).encode(errors="surrogateescape"))
    assert problem in bad.problem and "data_info.json, line 3" in bad.origin
    assert first.key == last.key == "a/1.png"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARRAY[:-2], "cut short"),
        (ARRAY.replace("{", "// note\n{", 1), "line 2, row 1: not valid JSON .* at '// note'"),
        (ARRAY[:150], "line 9, row 2: not valid JSON"),
        ("[" * 100_000, "nested deeper"),
        ('{"prompt": "' + "x" * (5 << 20), "line 1: the row is longer"),
        ('[{"prompt": "' + "x" * (13 << 20), "row is longer"),
        (f"{ARRAY}\n{ARRAY}", "line 23: more text follows the array"),
        (ARRAY[:-2] + ",\n]", "line 16, row 3: not valid JSON .* at ','"),
        (f"// a note\n{ARRAY}", "line 2: an array starts here"),
        (LINES.encode("utf-16-be"), "line 1: this is not UTF-8"),
        (ARRAY.encode("utf-16")[:-1], "is not valid text"),
    ],
    ids=range(11),
)
def test_a_list_that_cannot_be_read_is_refused(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_rows_across_the_edges_of_the_window(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_WINDOW", 200)
    rows = [{"path": f"{n}.png", "prompt": "x" * (n % 90), "ratio": 1} for n in range(500)]
    items = read(tmp_path, json.dumps(rows, indent=1))
    assert [(item.key, item.text) for item in items] == [(row["path"], row["prompt"]) for row in rows]
    assert items[-1].origin.endswith(f"line {2 + 5 * 499}, row 500")


@pytest.mark.parametrize("form", ["[{}]", "{}"], ids=["array", "lines"])
def test_a_list_is_never_held_whole(tmp_path, form):
    rows = [json.dumps({"prompt": "x" * 6000})] * 10_000
    path = put(tmp_path / "list", form.format(("\n" if form == "{}" else ",").join(rows)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in lists.rows(path)) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name", ["000000000042.jpg", "val2017/000000000042.jpg", "COCO_val2014_000000000042.jpg"]
)
def test_lvis_v05_images_are_found_under_either_name(tmp_path, name):
    image = {
        "file_name": "COCO_val2014_000000000042.jpg",
        "coco_url": "http://images.cocodataset.org/val2017/000000000042.jpg",
    }
    file = put(tmp_path / "images" / name, b"")
    source = coco.source(put(tmp_path / "lvis.json", json.dumps({"images": [image]})), tmp_path / "images")
    assert [(item.key, item.path) for item in source.items] == [(name, str(file))]
