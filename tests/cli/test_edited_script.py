"""A copy of a script is edited between two runs. Its cache must not mix the features of both versions."""

import importlib
import json
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from common.formats import npy
from tests.support import PHOTOS, ROOT, finish, image_bytes, noise, put, put_tar, run, snapshot

pytestmark = pytest.mark.usefixtures("no_workers")

CROP = "common.transforms.adm_crop(image, size)"
MIRROR = (CROP, f"{CROP}.transpose(0)")
HARMLESS = ("encoded = 0", "encoded = 1 - 1")
GAIN = ".flatten(1, 2) * gain"


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Writes a script with some text replaced, always to one path, and gives its module's name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def copy_of(script, *edits):
        text = (ROOT / script).read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        put(tmp_path / "my_script.py", text)
        sys.modules.pop("my_script", None)
        importlib.invalidate_caches()
        return "my_script"

    yield copy_of
    sys.modules.pop("my_script", None)


@pytest.fixture
def edited(toy, copy_of):
    def edited(edits, *arguments, status=0, **flags):
        toy.trace.unlink(missing_ok=True)
        script = copy_of("tests/toy_extractor.py", *edits)
        return run(script, *toy.words(*arguments, **{"num_workers": 0} | flags), status=status)

    return edited


def files(toy):
    return {path: state for path, state in snapshot(toy.output).items() if path.is_file()}


@pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])
def test_another_crop_is_refused_and_changes_nothing(toy, edited, layout):
    toy.fill(6, layout).run(limit=1)
    before = files(toy)
    output = edited([MIRROR], status=2)
    assert "now gets other values" in output and "--overwrite" in output
    assert files(toy) == before
    assert "script or common/ has changed" in edited([MIRROR], "--check", limit=1)
    assert "has changed" not in edited([], "--check", limit=1)
    edited([])
    toy.assert_right()


@pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])
def test_a_harmless_edit_is_compared_once(toy, edited, layout):
    toy.fill(30, layout).run()
    assert "0 done" in edited([HARMLESS]) and 8 <= len(toy.traced("compare: decode")) <= 9
    assert "has changed" not in edited([HARMLESS], "--check")
    assert "0 done" in edited([HARMLESS]) and not toy.trace.exists()


def test_comments_docstrings_and_layout_cost_nothing(toy, edited):
    toy.fill(3).run()
    edits = [("encoded = 0", "encoded = (\n0)  # so far"), ("A rank stalls", "A rank waits")]
    assert "has changed" not in edited(edits, "--check") + edited(edits) and not toy.trace.exists()


def test_an_edit_inside_common_is_noticed(toy, tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "copy/common")
    script = put(tmp_path / "copy/tests/toy.py", (ROOT / "tests/toy_extractor.py").read_text())
    with (tmp_path / "copy/common/transforms.py").open("a") as file:
        file.write("\ndef adm_crop(image, size):\n    return image.transpose(0)\n")
    toy.fill(3).run()
    launcher = [
        sys.executable,
        "-c",
        f"import runpy, sys; del sys.argv[1]; runpy.run_path('{script}', run_name='__main__')",
    ]
    assert "other values" in finish(toy.start(launcher=launcher), status=2)


@pytest.mark.parametrize(
    ("layout", "edit", "cause"),
    [
        ("shards", ('{"toy.npy": npy(f)}', '{"toy.npy": npy(f), "more.npy": npy(f)}'), "'more.npy'"),
        ("shards", ('"toy.npy"', '"renamed.npy"'), "'renamed.npy'"),
        ("files", ('npy(feature["map"])', 'npy(feature["map"].half())'), "float16"),
        ("files", (CROP, "image.resize((-1, -1))"), "now fails: ValueError"),
        ("files", (GAIN, f"{GAIN} * 1.05"), "other values"),
        (
            "files",
            ('note(f"decode {item.name}")', 'data = data if "1" in item.key[3:] else b""'),
            "now fails",
        ),
        ("files", (CROP, f'image.transpose(0) if "003" in item.key else {CROP}'), "003.png"),
    ],
)
def test_other_changes_to_what_is_stored_are_refused(toy, edited, layout, edit, cause):
    toy.fill(6, layout).run()
    assert cause in edited([edit], status=2)


def rounding(seed):
    """An error of 4% in 16 bits, which differs from run to run, as a large language model's does."""
    noise = f"torch.randn(24, 8, generator=torch.Generator().manual_seed({seed}))"
    return GAIN, f"{GAIN} * (1 + 0.04 * (compute.dtype != torch.float32) * {noise})"


@pytest.mark.parametrize("room", ["", "narrow, no room"])
def test_rounding_is_not_taken_for_a_change(toy, edited, room):
    toy.fill(8)
    edited([rounding(1)], dtype="bf16")
    assert "0 done, 8 skipped" in edited([rounding(2)], overflow=room)
    assert toy.traced("load") == ["torch.bfloat16", "torch.float32"]
    assert "other values" in edited([rounding(3), MIRROR], overflow=room, status=2)


def test_a_partial_overwrite_keeps_nothing_of_a_script_that_differs(toy, edited):
    toy.fill(6).run()
    edited([HARMLESS], "--overwrite", limit=2)
    assert "0 done, 6 skipped" in edited([HARMLESS])
    edited([MIRROR], "--overwrite", limit=2)
    assert len(toy.stored()) == 2 and "4 missing" in edited([MIRROR], "--check", status=1)
    edited([], status=2)
    assert "4 done, 2 skipped" in edited([MIRROR])


def test_a_script_that_was_never_compared_replaces_the_old_one(toy, edited):
    toy.fill(2).run()
    first, second = sorted(toy.data.glob("*/*.png"))
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert "2 done" in edited([MIRROR])
    assert "other values" in edited([], status=2)


def test_outputs_of_another_list_are_not_taken_on_trust(toy, edited):
    second = {"data_path": put(toy.folder / "more/new/0.png", image_bytes(noise(9))).parents[1]}
    toy.fill(2).run()
    assert "cannot be compared" in edited([HARMLESS], status=2, **second)
    assert "0 done, 2 skipped" in edited([HARMLESS])
    assert "1 done" in edited([HARMLESS], **second) and len(toy.stored()) == 3


def test_a_wider_pattern_goes_on_after_an_upgrade(toy, edited):
    toy.fill(6, "shards").run(data_path=toy.data / "000.tar")
    assert "1 done, 1 skipped" in edited([HARMLESS], data_path=toy.data / "{000,003}.tar")
    toy.assert_right()


@pytest.fixture
def own_module(toy, edited, monkeypatch):
    """The script stays the same, and takes its gain and its crop from a module of the user's."""
    module = SimpleNamespace(gain=1, crop=lambda image: image)
    monkeypatch.setitem(sys.modules, "mine", module)
    edits = [
        ("import common\n", "import common, mine\n"),
        (GAIN, f"{GAIN} * mine.gain"),
        (CROP, f"mine.crop({CROP})"),
    ]
    module.run = partial(edited, edits)
    return module


@pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])
@pytest.mark.parametrize("change", [{"gain": 2}, {"crop": lambda image: image.transpose(0)}], ids=list)
def test_a_change_outside_the_script_is_noticed_before_anything_is_added(toy, own_module, layout, change):
    toy.fill(6, layout), own_module.run()
    vars(own_module).update(change)
    before = files(toy.fill(9, layout))
    assert "A module, a file or a library has changed" in own_module.run(status=2) and files(toy) == before
    own_module.run("--overwrite", limit=1)
    assert len(toy.stored()) == (3 if layout == "shards" else 1)


def test_a_shard_lends_nothing_that_this_run_would_not_compute(toy, own_module):
    toy.layout, members = "shards", {f"{n}.png": image_bytes(noise(n)) for n in range(3)}
    put_tar(toy.data / "0.tar", members), own_module.run()
    put_tar(toy.data / "0.tar", members | {"3.png": image_bytes(noise(3))})
    own_module.gain = 2
    assert "other values" in own_module.run(status=2)
    own_module.gain = 1
    assert "1 encoded, 3 reused" in own_module.run()


def test_shards_without_a_record_lend_nothing_after_a_partial_overwrite(toy, edited):
    toy.fill(9, "shards").run()
    shutil.rmtree(toy.record)
    double = (GAIN, f"{GAIN} * 2")
    edited([double], "--overwrite", limit=1)
    assert "6 encoded, 0 reused" in edited([double])
    toy.weights.write_text("4")
    toy.assert_right()


def test_outputs_that_are_no_longer_listed_are_given_up_only_by_overwrite(toy, edited):
    toy.fill(2).run()
    (toy.data / "c0").rename(toy.folder / "c0"), (toy.data / "c1").rename(toy.folder / "c1")
    put(toy.data / "new/0.png", image_bytes(noise(9)))
    before = files(toy)
    assert "cannot be compared" in edited([HARMLESS], status=2) and files(toy) == before
    assert "1 done" in edited([HARMLESS], "--overwrite")


def test_a_script_that_agreed_under_other_settings_is_compared_again(toy, edited):
    mirror_at_4 = (CROP, f"{CROP}.transpose(0) if size == 4 else {CROP}")
    toy.fill(6).run()
    edited([mirror_at_4])
    edited([], "--overwrite", size=4, limit=3)
    assert "other values" in edited([mirror_at_4], size=4, status=2)


def test_going_back_to_earlier_settings_revives_no_output_of_another_script(toy, edited):
    toy.fill(6).run()
    edited([MIRROR], "--overwrite", size=4, limit=2)
    edited([MIRROR], "--overwrite", limit=2)
    assert "4 done, 2 skipped" in edited([MIRROR])


def test_an_output_without_a_record_may_differ_by_the_recipes_tolerance(toy, edited):
    lenient = ("feature_bytes=feature_bytes,", "feature_bytes=feature_bytes, tolerance=0.08,")
    toy.fill(6)
    edited([(GAIN, f"{GAIN} * 1.05")])
    shutil.rmtree(toy.record)
    edited([], status=2)
    assert "6 done" in edited([lenient])
    toy.assert_right()


def test_another_null_prompt_is_refused(tmp_path, copy_of, models):
    data = put_tar(tmp_path / "0.tar", {"0.png": image_bytes(noise(0)), "0.txt": b"a cat"})
    flags = {"data_path": data, "output": tmp_path / "out", "null_prompt": tmp_path / "out/null.pt"}
    flags |= {"layout": "webdataset", "model_path": models.t5, "device": "cpu", "num_workers": 0}
    run("extract_text_features", **flags)
    harmless = copy_of("extract_text_features.py", ("import os\n", "import os, sys\n"))
    assert "again, to compare" in run(harmless, **flags)
    unpadded = copy_of("extract_text_features.py", (" or item.key == self.null_key", ""))
    assert "null.pt" in run(unpadded, status=2, **flags)


def test_bytes_of_an_unknown_format_may_round_otherwise_unless_the_script_has_changed(
    toy, own_module, edited
):
    toy.fill(6, "shards")
    edits = [*own_module.run.args[0], TEXT]
    edited(edits, limit=1)
    own_module.gain = 1.0001
    assert "1 done" in edited(edits)
    assert 'set "script" to ""' in edited([*edits, HARMLESS], status=2)
    record = toy.record / "record.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"script": ""}))
    assert "0 done" in edited([*edits, HARMLESS]) and not toy.trace.exists()


def test_another_script_does_not_join_a_job_that_has_finished_nothing_yet(toy, edited):
    process = toy.fill(8).start_held(shard="0/2")
    assert "cannot be compared" in edited([MIRROR], shard="1/2", status=2)
    toy.hold.unlink(), finish(process)
    toy.assert_right(complete=False)


@pytest.mark.parametrize("layout", ["ddt", "repa", "webdataset"])
def test_the_latents_script_notices_another_crop_but_not_another_resize(tmp_path, copy_of, models, layout):
    flags = {"data_path": PHOTOS, "output": tmp_path / "cache", "vae": models.vae, "layout": layout}
    flags |= {"image_size": 32, "device": "cpu", "num_workers": 0}
    run("extract_vae_latents", "--no-fast", **flags)
    harmless = copy_of("extract_vae_latents.py", ("import os\n", "import os, sys\n"))
    assert "again, to compare" in run(harmless, "--fast-resize", **flags)
    other_crop = copy_of("extract_vae_latents.py", ("adm_crop(image,", "adm_crop(image.rotate(5),"))
    assert "other values" in run(other_crop, status=2, **flags)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("where", ["model", "crop"])
def test_a_random_recipe_goes_on(toy, own_module, edited, dtype, where):
    flips = iter([0, 1, 1, 1, 1, 1, 1, 0, *[1] * 99])  # a coin that rarely shows its other side
    edits = own_module.run.args[0]
    if where == "crop":
        own_module.crop = lambda image: image.transpose(next(flips))
    else:
        edits = [(GAIN, f"{GAIN} + 0.2 * torch.randn(24, 8)")]
    toy.fill(2), edited(edits, limit=1, dtype=dtype)
    assert "1 done, 1 skipped" in edited(edits)


def test_a_run_that_is_refused_for_its_data_does_not_make_its_script_trusted(toy, edited):
    toy.fill(6, "shards").run()
    other = put_tar(toy.folder / "other/000.tar", {"x.png": image_bytes(noise(99))}).parent
    edited([MIRROR], data_path=other, status=2)
    assert "other values" in edited([MIRROR], status=2)
    assert "0 done, 2 skipped" in edited([])


PT = ('{"toy.npy": npy(f)}', '{"toy.pt": common.formats.pt(f)}')
TEXT = ('{"toy.npy": npy(f)}', '{"toy.csv": repr(f["map"].tolist()).encode()}')
LABELLED = (
    'return common.formats.npy(feature["map"])',
    "import io, torch; torch.save({'map': feature['map'].clone(), 'label': 7}, file := io.BytesIO()); "
    "return file.getvalue()",
)


def test_tensors_in_lists_are_compared_by_value(toy, edited):
    nested = (LABELLED[0], LABELLED[1].replace("feature['map'].clone()", "[{'0': feature['map'].clone()}]"))
    toy.fill(6)
    edited([nested])
    assert "0 done" in edited([nested, (GAIN, f"{GAIN} * 1.001")])
    assert "other values" in edited([nested, MIRROR], status=2)


@pytest.mark.parametrize(("layout", "own_format"), [("shards", PT), ("shards", TEXT), ("files", LABELLED)])
def test_a_scripts_own_format_is_compared_too(toy, edited, layout, own_format):
    toy.fill(6, layout)
    edited([own_format])
    assert "0 done" in edited([own_format, HARMLESS])
    assert "Undo the change" in edited([own_format, MIRROR], status=2)
    assert "0 skipped" in edited([TEXT, MIRROR], "--overwrite")


def test_members_that_are_only_copied_do_not_matter(toy, edited):
    members = {"0.png": image_bytes(noise(0)), "0.depth.npy": npy(np.array([np.nan])), "0.odd.npy": b"junk"}
    put_tar(toy.data / "0.tar", members)
    edited([], layout="shards")
    assert "0 done, 1 skipped" in edited([HARMLESS], layout="shards")


def test_jobs_that_overwrite_at_the_same_time_keep_each_others_work(toy):
    toy.fill(9).run()
    toy.weights.write_text("3")
    for process in [toy.start("--overwrite", shard=f"{number}/3", num_workers=0) for number in range(3)]:
        assert "3 done" in finish(process)
    toy.assert_right()
    toy.run("--check")


def test_a_shard_that_is_put_back_from_another_recipe_lends_nothing(toy, own_module):
    toy.fill(6, "shards"), own_module.run()
    backup = {path: path.read_bytes() for path in toy.output.glob("003.*")}
    own_module.gain = 3
    own_module.run("--overwrite")
    for path, content in backup.items():
        put(path, content)
    assert "3 encoded, 0 reused" in own_module.run("--repair")
    toy.weights.write_text("6")
    toy.assert_right(tolerance=1e-5)


def test_an_unreadable_tar_does_not_excuse_the_others_from_the_comparison(toy, own_module):
    toy.fill(6, "shards"), own_module.run()
    own_module.gain = 3
    put(toy.data / "000.tar", b"junk")
    put_tar(toy.data / "003.tar", {f"00{n}.png": image_bytes(noise(n)) for n in range(3, 7)})
    assert "other values" in own_module.run(status=2)


@pytest.mark.parametrize("change", [{"gain": 3}, {"crop": lambda image: image.resize((8, 4))}], ids=list)
def test_a_little_noise_does_not_hide_another_recipe(toy, own_module, edited, change):
    edits = [
        *own_module.run.args[0],
        ('{"map": feature}', '{"map": feature + 0.1 * torch.randn_like(feature)}'),
    ]
    toy.fill(6), edited(edits, limit=4)
    assert "1 done" in edited(edits, "--overwrite", limit=1) and len(toy.stored()) == 1
    edited(edits, limit=4)
    vars(own_module).update(change)
    assert "Undo the change" in edited(edits, status=2)
