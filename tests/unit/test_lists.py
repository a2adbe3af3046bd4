import json

import pytest

from common import lists, pixart
from common.errors import UsageError
from common.items import Item
from tests.support import put

ROWS = [
    {"path": "a/1.png", "prompt": "café ☕\u2028[{", "height": 2, "width": 4, "ratio": 0.5},
    {"path": "b/2.png", "prompt": "", "height": 10, "width": 2, "ratio": 5.0},
    {"path": "c/3.png", "prompt": "", "height": 3, "width": 3, "ratio": 1.0},
]
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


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
    "UTF-16 without BOM": lambda text: text.encode("utf-16-be"),
    "backslashes": lambda text: text.replace("/", "\\\\"),
    "numbers as strings": lambda text: text.replace("5.0", '"5.0"').replace("0.5", '" 0.5"'),
    "no ratio": lambda text: text.replace('"ratio"', '"other"'),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("text", [ARRAY, LINES], ids=["array", "lines"])
def test_ordinary_forms_give_the_clean_files_result(tmp_path, text, form):
    items = read(tmp_path, FORMS[form](text))
    assert [(item.key, item.text) for item in items] == [(row["path"], row["prompt"]) for row in ROWS[::2]]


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
        ('{"a": ' * 70 + "1" + "}" * 70, "nested deeper"),
    ],
    ids=range(8),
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
        (ARRAY[:150], "line 9, row 2: not valid JSON"),
        (ARRAY + ARRAY, "more after"),
        ("[" * 100_000, "nested deeper"),
        ('{"prompt": "' + "x" * (5 << 20), "line 1: the row is longer"),
        ('[{"prompt": "' + "x" * (13 << 20), "row is longer"),
    ],
    ids=range(6),
)
def test_a_list_that_cannot_be_read_is_refused(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_rows_across_the_edges_of_the_window(tmp_path, monkeypatch):
    monkeypatch.setattr(lists, "MAX_ROW_CHARACTERS", 150)
    rows = [{"path": f"{n}.png", "prompt": "x" * (n % 90), "ratio": 1} for n in range(500)]
    items = read(tmp_path, json.dumps(rows, indent=1))
    assert [(item.key, item.text) for item in items] == [(row["path"], row["prompt"]) for row in rows]
    assert items[-1].origin.endswith(f"line {2 + 5 * 499}, row 500")
