"""What this machine is, how busy its GPU is, and the most that its disk can do."""

import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import psutil
import torch
import typer

from ._tables import note

Folder = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="Work on this disk. Default: TMPDIR.")
]


@contextmanager
def workspace(folder: Path | None, device: str) -> Iterator[Path]:
    """A benchmark's temporary folder. Its report starts with what the machine is."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="featcache-benchmark-", dir=folder) as scratch:
        print(describe(device, Path(scratch).resolve()), flush=True)
        yield Path(scratch).resolve()
    note(f"\nThe benchmark took {time.monotonic() - started:.0f} s.")


def describe(device: str, folder: Path) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    hardware = [torch.cuda.get_device_name()] if device == "cuda" else []
    hardware += [
        f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory",
        *(mount.fstype for mount in sorted(mounts, key=lambda each: len(each.mountpoint))[-1:]),
    ]
    libraries = [
        f"{name} {version(name)}" for name in ("torch", "diffusers", "transformers", "pillow", "h5py")
    ]
    return f"{', '.join(hardware)}. Python {platform.python_version()}, {', '.join(libraries)}."


def gpu_busy() -> float | None:
    """The GPU's utilisation as NVML reports it. None without nvidia-smi."""
    card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["nvidia-smi", card, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    try:
        return float(subprocess.run(query, capture_output=True, check=True).stdout) / 100
    except (OSError, subprocess.CalledProcessError, ValueError):
        return None


def disk_rate(folder: Path, total_bytes: int) -> float:
    """Bytes a second, from eight threads that write large files and fsync each."""
    content = os.urandom(8 << 20)
    os.sync()
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(8) as threads:

        def write(number: int) -> int:
            with open(f"{scratch}/{number}", "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            return len(content)

        started = time.perf_counter()
        written = sum(threads.map(write, range(total_bytes // len(content))))
        return written / (time.perf_counter() - started)
