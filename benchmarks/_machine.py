"""What this machine is, and the most that its device and its disk can do."""

import os
import platform
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import psutil
import torch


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


def matmul_rate(device: str) -> float:
    """FLOP/s in a large product, in fp16 on a GPU and float32 on a CPU, kept up for a second."""
    side, dtype, repeats = (8192, torch.float16, 20) if device == "cuda" else (2048, torch.float32, 1)
    left, right, product = torch.randn(3, side, side, device=device, dtype=dtype)
    seconds: list[float] = []
    while sum(seconds[1:]) < 1:
        started = time.perf_counter()
        for _ in range(repeats):
            torch.matmul(left, right, out=product)
        product[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 * repeats / statistics.median(seconds[1:])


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
