import json
import pickle
import random
import tracemalloc

import pytest

from datasets import InternalDataMSSigma, InternalDataSigma, _json_rows
from datasets.pixart_names import alpha_name, default_image_root, sigma_name

ROWS = [
    {"path": "a/1.png", "prompt": 'un café, "noir" ] 猫 😀', "height": 300, "width": 200, "ratio": 1.5},
    {"path": "a/2.jpg", "prompt": "", "height": 100, "width": 400, "ratio": 0.25, "sharegpt4v": "long"},
    {
        "path": "b/3.v2.webp",
        "prompt": "x\u2028y",
        "height": 64,
        "width": 64,
        "ratio": 1.0,
        "tags": [{"a": 1}],
    },
]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


ARRAY, LINES = json.dumps(ROWS, ensure_ascii=False, indent=2), as_lines(ROWS)


def load(folder, content):
    (folder / "data_info.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return InternalDataSigma(folder)


FORMS = {
    "array": ARRAY,
    "one line": json.dumps(ROWS),
    "lines": LINES,
    "no last newline": LINES.strip(),
    "bom": ARRAY.encode("utf-8-sig"),
    "joined files": as_lines(ROWS[:1]).encode("utf-8-sig") + as_lines(ROWS[1:]).encode("utf-8-sig"),
    "crlf and blank lines": "\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "utf-16": ARRAY.encode("utf-16"),
    "backslashes": as_lines(row | {"path": row["path"].replace("/", "\\")} for row in ROWS),
    "strings": as_lines(row | {key: f" {row[key]}" for key in ("height", "width", "ratio")} for row in ROWS),
    "no ratio": as_lines({key: row[key] for key in row if key != "ratio"} for row in ROWS),
    "null ratio": as_lines(row | {"ratio": None} for row in ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows(tmp_path, form):
    data = load(tmp_path, FORMS[form])
    assert data.meta_data_clean == ROWS
    assert type(data.get_data_info(0)["height"]) is int
    assert data.load_json(tmp_path / "data_info.json") == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("window", [128, 129, 201])
def test_rows_and_lines_survive_the_edge_of_the_window(tmp_path, monkeypatch, encoding, window):
    monkeypatch.setattr(_json_rows, "_WINDOW", window)
    text = (LINES * 30).replace("\n", "\r\n")
    assert load(tmp_path, text.encode(encoding)).meta_data_clean == ROWS * 30
    assert load(tmp_path, json.dumps(ROWS * 30).encode(encoding)).meta_data_clean == ROWS * 30
    with pytest.raises(ValueError, match="line 91: "):
        load(tmp_path, (text + "{}").encode(encoding))


BAD_ROWS = {
    '"prompt" is null, not text': json.dumps(ROWS[0] | {"prompt": None}),
    '"prompt" is missing': '{"path": "a.png", "ratio": 1}',
    "is not a file's path": json.dumps(ROWS[0] | {"path": ""}),
    '"width" is 0, not a positive number': json.dumps(ROWS[0] | {"width": 0, "ratio": None}),
    '"ratio" is true': json.dumps(ROWS[0] | {"ratio": True}),
    '"ratio" is "1,5"': json.dumps(ROWS[0] | {"ratio": "1,5"}),
    '"ratio" is NaN': json.dumps(ROWS[0] | {"ratio": float("nan")}),
    'neither "ratio"': '{"path": "a.png", "prompt": "", "height": 3}',
    "should be an object": '"a.png"',
    "not valid JSON": '{"path": "a.png", "prompt": "cut sh',
    "limit of 4 MiB": json.dumps(ROWS[0] | {"prompt": "x" * 2**22}),
    "row is longer": json.dumps(ROWS[0] | {"prompt": "x" * 3 * 2**22}),
    "recursion depth": '{"a":' * 100_000,
    "save the list as UTF-8": '{"path": "a.png", "prompt": "café", "ratio": 1}',
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, message):
    content = LINES.encode() + b"\n" + BAD_ROWS[message].encode("cp1252") + b"\n" + LINES.encode()
    with pytest.raises(ValueError, match=rf"data_info.json, line 5\b.*{message}"):
        load(tmp_path, content)


def test_a_bad_row_of_a_one_line_array_is_named_by_number(tmp_path):
    with pytest.raises(ValueError, match="line 1, row 4"):
        load(tmp_path, json.dumps([*ROWS, {"path": "x.png"}]))


def test_a_row_that_the_ratio_filter_drops_needs_no_caption(tmp_path):
    data = load(tmp_path, json.dumps([*ROWS, {"path": "x.png", "prompt": None, "ratio": 9}]))
    assert (len(data), data.ori_imgs_nums) == (3, 4)


def test_an_array_cut_between_rows_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cut short"):
        load(tmp_path, ARRAY[:-1])


@pytest.mark.parametrize("content", ["", "\n", "[]"])
def test_a_list_without_rows_gets_a_warning(tmp_path, content):
    with pytest.warns(UserWarning, match="data_info.json has no rows"):
        assert len(load(tmp_path, content)) == 0


def test_the_multi_scale_loader_needs_usable_sides(tmp_path):
    assert len(load(tmp_path, json.dumps([ROWS[0] | {"width": 0}]))) == 1
    with pytest.raises(ValueError, match='row 1: "width" is 0'):
        InternalDataMSSigma(tmp_path)


def test_the_per_item_lists_behave_as_lists(tmp_path):
    column, plain = load(tmp_path, LINES * 4).txt_samples, [row["prompt"] for row in ROWS * 4]
    edits = [
        lambda values: (values[-1], values[1:9:3], values[::-1], values.index(""), "x" in values),
        lambda values: (values + plain, plain + values, values * 2, values.copy(), list(reversed(values))),
        lambda values: values.append("appended"),
        lambda values: values.extend(["one", "two"]),
        lambda values: (values[-4:], values[12], random.Random(0).sample(values, 5)),
        lambda values: [values.__setitem__(place, text.upper()) for place, text in enumerate(values)],
        lambda values: (values.pop(1), values.insert(0, "first"), values.sort(key=len)),
    ]
    for edit in edits:
        assert edit(column) == edit(plain)
        assert column == plain and plain == pickle.loads(pickle.dumps(column))
    assert column != plain[::-1]
    with pytest.raises(IndexError):
        column[len(plain)]


def test_the_lists_are_small_and_hold_no_object_for_each_item(tmp_path):
    count = 5000
    rows = [ROWS[1] | {"path": f"part{i % 7}/images/{i:012}.jpg", "sharegpt4v": ""} for i in range(count)]
    (tmp_path / "data_info.json").write_text(json.dumps(rows))
    InternalDataSigma(tmp_path, load_vae_feat=True)  # numpy imports some modules on first use
    tracemalloc.start()
    try:
        data = InternalDataSigma(tmp_path, load_vae_feat=True, sample_subset=1.0)
        blocks = tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
    assert len(data) == count
    assert sum(block.size for block in blocks) < 300 * count
    assert len(blocks) < count / 5  # objects are what a forked worker copies


@pytest.mark.parametrize(
    ("path", "alpha", "sigma"),
    [
        ("1.png", "1.npy", "1.npy"),
        ("part0/cats/1.JPG", "part0/cats_1.npy", "1.npy"),
        ("a.png/b.png.v2.webp", "a.png_b.png.v2.npy", "b.png.v2.npy"),
        (".\\a\\\\b", "a_b.npy", "b.npy"),
        ("/data/a/1.png", "data/a_1.npy", "1.npy"),
        ("../../a/1.png", "__/__/a_1.npy", "1.npy"),
        ("x/../../1.png", ".._1.npy", "1.npy"),
    ],
)
def test_feature_names(path, alpha, sigma):
    assert (alpha_name(path, ".npy"), sigma_name(path, ".npy")) == (alpha, sigma)


def test_only_the_last_interndata_is_replaced():
    assert default_image_root("/InternData/x/InternData_v2/sub") == "/InternData/x/InternImgs_v2/sub"
    assert default_image_root("/data/other") == "/data/other"
