"""Run a program in a process of its own, and watch its memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import psutil

Reading = TypeVar("Reading")
_ROOT = Path(__file__).parents[1]


class Failed(Exception):
    pass


class Run(NamedTuple, Generic[Reading]):
    launched: float  # on the clock that dates files
    seconds: float
    output: str
    readings: list[Reading]


def run_python(
    arguments: Sequence[object],
    read: Callable[[psutil.Process], Reading],
    *,
    every: float,
    environment: Mapping[str, str] | None = None,
) -> Run[Reading]:
    """Calls `read` now and then until the program ends."""
    command = [sys.executable, *map(str, arguments)]
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", **(environment or {})}
    readings = []
    os.sync()  # or this program would wait for the last one's writes
    with tempfile.TemporaryFile("w+") as log:
        launched = time.time()
        with subprocess.Popen(command, cwd=_ROOT, env=variables, stdout=log, stderr=log) as child:
            while child.returncode is None:
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is ending
                    readings.append(read(psutil.Process(child.pid)))
                with suppress(subprocess.TimeoutExpired):
                    child.wait(every)
        seconds = time.time() - launched
        log.seek(0)
        output = log.read()
    if child.returncode:
        raise Failed(f"{' '.join(command)}\nexited with {child.returncode}:\n{output[-3000:]}")
    return Run(launched, seconds, output, readings)


def tree_memory(process: psutil.Process) -> int:
    """Of a process and its workers, with each shared page divided among its users (PSS)."""
    return sum(_each([process, *process.children(recursive=True)], "pss"))


def worker_memory(process: psutil.Process) -> int:
    """The most that any one worker shares with no other process (USS). 0 without workers."""
    return max(_each(process.children(), "uss"), default=0)


def peak_memory() -> int:
    """This process's highest resident size. getrusage's would include that of the one that started it."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["VmHWM"].split()[0])


def _each(processes: list[psutil.Process], measure: str) -> list[int]:
    sizes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            sizes.append(getattr(process.memory_full_info(), measure))
    return sizes
