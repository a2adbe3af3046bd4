"""Everything that needs a GPU, the most valuable first, within a time limit: `make gpu-report`."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Timer
from typing import Annotated

import torch
import typer

from ._jobs import JOBS
from ._machine import Folder
from ._processes import ROOT

_TESTS, _FUSED_TESTS = "pytest -q -rfE --tb=short", "tests/gpu/test_fast_fused.py"
_OTHER_JOBS = " ".join(name for name in JOBS if name not in ("vae", "vae-unfused"))
# Each step's title, and its arguments to `python -m`.
STEPS = {
    "The tests of the fused convolutions": f"{_TESTS} {_FUSED_TESTS}",
    "The SD VAE, fused and unfused": "benchmarks.speed vae vae-unfused",
    "Video and --pipeline, against float32": "benchmarks.speed wan z-image flux2 --no-baseline",
    "The other tests": f"{_TESTS} tests/gpu --ignore {_FUSED_TESTS}",
    "The other jobs, with their baselines": f"benchmarks.speed {_OTHER_JOBS}",
    "The SD VAE against torch.compile": "benchmarks.speed vae --compile",
}
# The same work in fewer processes, and each job once. At the tiny size, vae-256 is the same job as vae.
_TINY_JOBS = " ".join(name for name in JOBS if name != "vae-256")
SIMULATED_STEPS = {
    "The tests": f"{_TESTS} tests/gpu",
    "The jobs, with their baselines": f"benchmarks.speed {_TINY_JOBS} --compile",
    "Video and --pipeline, against float32": "benchmarks.speed wan z-image --no-baseline",
}
_PLAIN_OUTPUT = {"PYTHONUNBUFFERED": "1", "PYTHONWARNINGS": "ignore", "TQDM_DISABLE": "1"}
_NO_TESTS = 5  # pytest's exit status, as when Triton is too old for all of a file's tests
_SECONDS_TO_STOP = 5  # in which an interrupted step prints what it has found


def main(
    minutes: Annotated[float, typer.Option(min=0, help="Stop after so long.")] = 9,
    output: Annotated[Path, typer.Option(help="Results are added to this file as they come.")] = Path(
        "gpu-report.md"
    ),
    simulated: Annotated[
        bool, typer.Option("--simulated", help="Use the tests' simulated GPU. Its rates mean nothing.")
    ] = False,
    folder: Folder = None,
) -> None:
    """Run the GPU's tests and benchmarks, each step in its own process. Needs no network.

    It exits with 1 if a test fails, a fast path is given up, or a job's outputs differ too much.
    """
    if not simulated and not torch.cuda.is_available():
        raise typer.BadParameter("PyTorch finds no GPU here. --simulated runs the same work without one.")
    deadline = time.monotonic() + 60 * minutes - _SECONDS_TO_STOP
    python = [sys.executable, "-m", *["tests.simulated_cuda"] * simulated]
    steps = SIMULATED_STEPS if simulated else STEPS
    outcomes = dict.fromkeys(steps, "not started")
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("ab", buffering=0) as file:

        def show(text: bytes) -> None:
            file.write(text)
            print(text.decode(errors="replace"), end="", flush=True)

        device = "a SIMULATED GPU, whose rates mean nothing" if simulated else torch.cuda.get_device_name()
        show(f"\n# Report of {time.strftime('%Y-%m-%d %H:%M')}, on {device}\n".encode())
        for title, arguments in steps.items():
            if time.monotonic() < deadline:
                show(f"\n## {title}\n\n`python -m {arguments}`\n\n".encode())
                outcomes[title] = _run([*python, *arguments.split()], deadline, folder, show)
        show(
            "\n".join(
                ["\n## Summary\n", *(f"- {step}: {how}" for step, how in outcomes.items()), ""]
            ).encode()
        )
    if "FAILED" in outcomes.values() or "passed" not in outcomes.values():
        raise typer.Exit(1)


def _run(command: list[str], deadline: float, folder: Path | None, show: Callable[[bytes], None]) -> str:
    """Run one step, and say how it ended. Neither its processes nor its temporary files outlive it."""
    printed = b""
    with (
        tempfile.TemporaryDirectory(prefix="report-", dir=folder) as scratch,
        subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | _PLAIN_OUTPUT | {"TMPDIR": os.path.abspath(scratch)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        ) as step,
    ):

        def send(number: int) -> None:
            with suppress(ProcessLookupError):
                os.killpg(step.pid, number)

        left = deadline - time.monotonic()
        timers = Timer(left, send, [signal.SIGINT]), Timer(left + _SECONDS_TO_STOP, send, [signal.SIGKILL])
        try:
            for timer in timers:
                timer.start()
            while step.stdout and (text := os.read(step.stdout.fileno(), 1 << 16)):
                show(text)
                printed += text
            step.wait()
        finally:
            for timer in timers:
                timer.cancel()
            send(signal.SIGKILL)
    if step.returncode and time.monotonic() >= deadline and not re.search(rb"FAILED|ERROR", printed):
        return "stopped at the time limit"
    return {0: "passed", _NO_TESTS: "skipped"}.get(step.returncode, "FAILED")


if __name__ == "__main__":
    typer.run(main)
