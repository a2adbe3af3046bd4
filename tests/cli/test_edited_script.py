"""A copy of a script is edited between two runs. Its cache must not mix the features of both versions."""

import importlib
import os
import shutil
import sys

import numpy as np
import pytest

from common.formats import npy
from tests.support import PHOTOS, ROOT, execute, finish, image_bytes, noise, put, put_tar, run, snapshot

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
    assert "script now computes other values for" in output and "--overwrite" in output
    assert files(toy) == before
    assert "script or common/ has changed" in edited([MIRROR], "--check", limit=1)
    assert "has changed" not in edited([], "--check", limit=1)
    edited([])
    toy.assert_right()


@pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])
def test_a_harmless_edit_is_compared_once(toy, edited, layout):
    toy.fill(30, layout).run()
    assert "0 done" in edited([HARMLESS]) and 8 <= len(toy.traced("decode")) <= 9
    for version in ([HARMLESS], []):
        assert "has changed" not in edited(version, "--check")
        assert "0 done" in edited(version) and not toy.trace.exists()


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
    assert "computes other values" in finish(toy.start(launcher=launcher), status=2)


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
    assert "4 outputs left from before an --overwrite" in edited([MIRROR], "--overwrite", limit=2)
    assert "4 stale" in edited([MIRROR], "--check", status=1)
    edited([], status=2)
    assert "4 done, 2 skipped" in edited([MIRROR])


def test_a_script_that_was_never_compared_replaces_the_old_one(toy, edited):
    toy.fill(2).run()
    first, second = sorted(toy.data.glob("*/*.png"))
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert "2 done" in edited([MIRROR])
    assert "other values" in edited([], status=2)


def test_outputs_of_another_pattern_are_not_taken_on_trust(toy, edited):
    first, second = ({"data_path": toy.data / name} for name in ("000.tar", "003.tar"))
    toy.fill(6, "shards").run(**first)
    assert "cannot be compared" in edited([HARMLESS], status=2, **second)
    assert "cannot be compared" in edited([HARMLESS], "--overwrite", status=2, **second)
    assert "0 done, 1 skipped" in edited([HARMLESS], **first)
    assert "1 done" in edited([HARMLESS], **second)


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


def test_an_adopted_output_may_differ_by_the_recipes_tolerance(toy, edited):
    lenient = ("feature_bytes=feature_bytes,", "feature_bytes=feature_bytes, tolerance=0.08,")
    toy.fill(6)
    edited([(GAIN, f"{GAIN} * 1.05")])
    shutil.rmtree(toy.record)
    edited([lenient])
    assert "0 done, 6 skipped" in edited([lenient, HARMLESS])
    assert "other values" in edited([lenient, MIRROR], status=2)


def test_another_null_prompt_is_refused(tmp_path, copy_of, models):
    data = put_tar(tmp_path / "0.tar", {"0.png": image_bytes(noise(0)), "0.txt": b"a cat"})
    flags = {"data_path": data, "output": tmp_path / "out", "null_prompt": tmp_path / "out/null.pt"}
    flags |= {"layout": "webdataset", "model_path": models.t5, "device": "cpu", "num_workers": 0}
    run("extract_text_features", **flags)
    harmless = copy_of("extract_text_features.py", ("import os\n", "import os, sys\n"))
    assert "computed again" in run(harmless, **flags)
    unpadded = copy_of("extract_text_features.py", (" or item.key == self.null_key", ""))
    assert "null.pt" in run(unpadded, status=2, **flags)


def test_a_cache_that_notes_no_script_is_trusted_and_then_notes_one(toy, edited):
    toy.fill(3).run()
    assert f"remove {toy.record / 'scripts'}" in edited([MIRROR], status=2)
    shutil.rmtree(toy.record / "scripts")
    assert "has changed" not in edited([MIRROR], "--check") + edited([MIRROR]) and not toy.trace.exists()
    assert "A few finished items are computed again" in edited([])


def test_a_running_share_stops_when_another_script_takes_the_cache_over(toy, edited):
    process = toy.fill(8).start_held(shard="0/2")
    edited([MIRROR], shard="1/2")
    toy.hold.unlink()
    assert "changed the settings or the script" in finish(process, status=1)
    assert "4 done, 4 skipped" in edited([MIRROR])


@pytest.mark.parametrize("layout", ["ddt", "repa", "webdataset"])
def test_the_latents_script_notices_another_crop_but_not_another_resize(tmp_path, copy_of, models, layout):
    flags = {"data_path": PHOTOS, "output": tmp_path / "cache", "vae": models.vae, "layout": layout}
    flags |= {"image_size": 32, "device": "cpu", "num_workers": 0}
    run("extract_vae_latents", "--no-fast", **flags)
    harmless = copy_of("extract_vae_latents.py", ("import os\n", "import os, sys\n"))
    assert "computed again" in run(harmless, "--fast-resize", **flags)
    other_crop = copy_of("extract_vae_latents.py", ("adm_crop(image,", "adm_crop(image.rotate(5),"))
    assert "other values" in run(other_crop, status=2, **flags)


def test_random_features_are_not_taken_for_rounding(toy, edited):
    toy.fill(8).run(dtype="fp16")
    assert "now random" in edited([(GAIN, f"{GAIN} + 0.2 * torch.randn(24, 8)")], status=2)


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


def test_shares_that_overwrite_at_the_same_time_keep_each_others_work(toy, edited, monkeypatch):
    """The second share has read the old record before the first has begun."""
    from common.loop.job import Job

    toy.fill(8).run()
    compare, waiting = Job._edit_is_harmless, ["0/2"]

    def compare_slowly(*arguments):
        agrees = compare(*arguments)
        if waiting:
            script = put(toy.folder / "copy/same.py", (toy.folder / "my_script.py").read_text())
            words = toy.words("--overwrite", shard=waiting.pop())
            assert "4 done" in execute(
                sys.executable, script, *words, env=os.environ | {"PYTHONPATH": str(ROOT)}
            )
        return agrees

    monkeypatch.setattr(Job, "_edit_is_harmless", compare_slowly)
    assert "4 done" in edited([MIRROR], "--overwrite", shard="1/2")
    assert not waiting and "has changed" not in edited([MIRROR], "--check")
