"""A fork must behave as a new interpreter does, or the tests that use one would show nothing."""

import os
import sys

import pytest

from tests.support import execute, put

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems get new interpreters")

PROGRAM = """
import atexit, os, sys
import beside, elsewhere
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.getcwd(), os.environ["COLOUR"], os.getsid(0) == os.getpid(), flush=True)
print("common" in sys.modules, "datasets" in sys.modules, file=sys.stderr)
sys.exit(3)
"""
PRELOADED = "import sys; print('torch' in sys.modules)"


@pytest.mark.parametrize(
    "form", [["program.py"], ["-m", "program"], ["-c", PROGRAM]], ids=["file", "-m", "-c"]
)
def test_a_fork_prints_and_ends_as_a_new_interpreter_does(tmp_path, form):
    for name, text in {"program.py": PROGRAM, "beside.py": "", "other/elsewhere.py": ""}.items():
        put(tmp_path / name, text)
    place = {"cwd": tmp_path, "env": os.environ | {"COLOUR": "red", "PYTHONPATH": "other"}, "status": 3}
    forked, new = (execute(sys.executable, *form, "a b", fresh=fresh, **place) for fresh in (False, True))
    assert forked == new and "red" in forked


def test_a_variable_that_libraries_read_at_their_import_gets_a_new_interpreter():
    assert execute(sys.executable, "-c", PRELOADED, fresh=False) == "True\n"
    offline = os.environ | {"HF_HUB_OFFLINE": "yes"}
    assert execute(sys.executable, "-c", PRELOADED, fresh=False, env=offline) == "False\n"
