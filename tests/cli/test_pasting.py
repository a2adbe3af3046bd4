"""A script pasted into a repository that has a `common` of its own."""

import os
import shutil
import sys

import pytest

from tests.support import PHOTOS, ROOT, execute, put, words


@pytest.mark.parametrize("theirs", ["common/__init__.py", "common/utils.py", "common.py"])
@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("extract_*.py")))
def test_a_script_beside_another_common_says_how_to_place_it(tmp_path, script, theirs):
    put(tmp_path / theirs, "")
    shutil.copy(ROOT / script, tmp_path)
    output = execute(sys.executable, script, "--help", cwd=tmp_path, status=1)
    assert "`common` is not featcache's" in output and "in a folder of their own" in output
    assert "Traceback" not in output


def test_the_advised_placement_works_even_without_the_optional_folders(tmp_path, models):
    put(tmp_path / "common/__init__.py", "raise SystemExit('the wrong common was imported')")
    shutil.copytree(ROOT / "common", tmp_path / "extract/common")
    shutil.copy(ROOT / "extract_vae_latents.py", tmp_path / "extract")
    flags = words(data_path=PHOTOS, output="cache", vae=models.vae, image_size=32, device="cpu")
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    assert "3 done" in execute(sys.executable, "extract/extract_vae_latents.py", *flags, "--limit=3", **place)
    for optional in ("sources", "pipelines", "kernels"):
        shutil.rmtree(tmp_path / "extract/common" / optional)
    output = execute(sys.executable, "-m", "extract.extract_vae_latents", *flags, "--no-fast", **place)
    assert "1 done" in output and "3 skipped" in output
