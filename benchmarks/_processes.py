"""Run a program in a process of its own, and watch it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]


class Failed(Exception):
    pass


class Run(NamedTuple):
    launched: float  # on the clock that file times use
    output: str

    @property
    def measured(self) -> list[dict[str, Any]]:
        """The figures that the program printed about itself."""
        return [json.loads(each) for each in re.findall(r"^Measured: (.*)", self.output, re.MULTILINE)]


def run_python(
    arguments: Sequence[object],
    environment: Mapping[str, str] | None = None,
    watch: Callable[[psutil.Process], None] = lambda _: None,
    checkout: Path = ROOT,
) -> Run:
    """Calls `watch` once a second until the program ends."""
    command = [sys.executable, *map(str, arguments)]
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", **(environment or {})}
    os.sync()  # otherwise this program would wait for the previous one's writes
    with tempfile.TemporaryFile("w+") as log:
        launched = time.time()
        with subprocess.Popen(command, cwd=checkout, env=variables, stdout=log, stderr=log) as child:
            while child.returncode is None:
                watch(psutil.Process(child.pid))
                with suppress(subprocess.TimeoutExpired):
                    child.wait(1)
        log.seek(0)
        output = log.read()
    if child.returncode:
        raise Failed(f"{' '.join(command)}\nexited with {child.returncode}:\n{output[-3000:]}")
    return Run(launched, output)


def tree_memory(process: psutil.Process) -> int:
    """The memory of a process and its workers, with each shared page divided among its users (PSS)."""
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is ending
            total += each.memory_full_info().pss
    return total
