"""`python -m tests.simulated_cuda MODULE ARGUMENTS` runs pytest or benchmarks.speed on the simulated GPU."""

import contextlib
import gc
import io
import os
import runpy
import sys
import time
import warnings

import psutil
import pytest


def run_in_this_process(arguments, _environment, watch, _checkout):
    """Takes the place of a benchmark's child processes, as the simulation is in this one."""
    from benchmarks._processes import Failed, Run

    _, module, order = arguments
    sys.argv = [module, order]
    launched, output = time.time(), io.StringIO()
    watch(psutil.Process())
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            runpy.run_module(module, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise Failed(output.getvalue()) from None
    return Run(launched, output.getvalue())


def run_benchmark(arguments):
    """At the tiny sizes. Triton is hidden, as its interpreter would take an hour over these jobs."""
    from . import driver, plugin

    plugin.pytest_configure()
    import torch
    import typer

    from benchmarks import _sides, speed

    last = driver.GPUS - 1
    os.environ |= {"SLURM_LOCALID": str(last), "RANK": "0", "WORLD_SIZE": "1"}
    warnings.filterwarnings("ignore", ".*found in sys.modules")
    sys.modules["triton"], _sides.run_python = None, run_in_this_process
    torch.compile = lambda model: model  # It would compile for a real GPU.
    os.sync = lambda: None  # It would wait for the writes of all other tests.
    gc.freeze()  # The benchmark collects before each run, which would visit all the libraries' objects.
    os.register_at_fork(after_in_child=gc.freeze)  # A worker must not free this process's garbage.
    gc.freeze = gc.unfreeze = lambda: None
    torch.cuda.set_device(last)
    app = typer.Typer()
    app.command()(speed.main)
    status = app([*arguments, "--setting=tiny", "--device=cuda"], standalone_mode=False)
    assert not driver.take_faults() and driver.machine.touched == {last}
    return status


if __name__ == "__main__":
    _, module, *rest = sys.argv
    is_test = {"pytest": True, "benchmarks.speed": False}[module]
    sys.exit(pytest.main(["-p", "tests.simulated_cuda.plugin", *rest]) if is_test else run_benchmark(rest))
