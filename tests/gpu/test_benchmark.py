"""Each job of the speed benchmark at its tiny size, on the simulated device."""

import contextlib
import io
import runpy
import sys
import time

import psutil
import pytest
import torch

from benchmarks import speed
from benchmarks._jobs import JOBS
from benchmarks._processes import Run
from tests.gpu.harness import DEVICE

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Where the simulation is. Triton is hidden, as its interpreter would take an hour over these jobs."""

    def run_python(arguments, _environment, watch):
        _, module, order = arguments
        monkeypatch.setattr(sys, "argv", [module, order])
        launched, output = time.time(), io.StringIO()
        watch(psutil.Process())
        with (
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
            contextlib.suppress(SystemExit),
        ):
            runpy.run_module(module, run_name="__main__")
        return Run(launched, output.getvalue())

    monkeypatch.setattr("benchmarks._sides.run_python", run_python)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("SLURM_LOCALID", DEVICE.removeprefix("cuda:"))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    torch.cuda.set_device(DEVICE)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("job", JOBS)
def test_both_sides_run_and_agree(tmp_path, capsys, job):
    speed.main([job], "tiny", device="cuda", folder=tmp_path)
    printed = capsys.readouterr().out
    header, _, cells = (line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("|"))
    row = dict(zip(header, cells, strict=True))
    assert float(row["difference"]) < 0.1 and {"device memory", "our model alone"} < row.keys()
    assert "from here on" not in printed
