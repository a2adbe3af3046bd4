"""Runs the kernels' GPU tests on the CPU, under Triton's interpreter.

Triton reads TRITON_INTERPRET once, as it is imported, so they get a process of their own.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_kernels_equal_pytorch_under_the_interpreter():
    files = ["tests/gpu/test_fast_conv.py", "tests/gpu/test_fast_attention.py"]
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "-k", "not on_cuda"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout
