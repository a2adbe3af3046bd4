"""Run a script with a model that costs nothing, several times in one process, and print what each run took.

It is started by its path and imports nothing from this package, so that it can drive any checkout.
"""

import gc
import json
import math
import os
import resource
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import psutil
import torch

import common
from common.items import Tensors
from common.options import Options
from common.recipe import Recipe


def main(
    script: str, shapes: dict[str, list[int]], batch_size: int, runs: list[list[str]], rate: float
) -> None:
    torch.manual_seed(0)  # A run that adds to a cache compares its features with the stored ones.
    # Integers of float16's width: the loop does not search them for NaN, which is a GPU's work.
    features = {
        name: torch.randint(1 << 14, shape, dtype=torch.int16).repeat(batch_size, *[1] * len(shape))
        for name, shape in shapes.items()
    }
    feature_bytes = 2 * sum(map(math.prod, shapes.values()))
    run_loop, encoded, open_tars, temporary = common.loop.run, [], [], []

    def run_without_model(recipes: Recipe | list[Recipe], options: Options) -> None:
        [recipe] = recipes if isinstance(recipes, list) else [recipes]

        def encode(batch: Tensors) -> Tensors:
            encoded.append(len(next(iter(batch.values()))))
            if type(recipe.layout).__name__ == "TarShards":
                open_tars.append(sum(name.endswith(".tmp") for name in os.listdir(recipe.layout.root)))
            if rate:
                ends = time.perf_counter() + encoded[-1] / rate
                temporary.append(_unnamed_bytes())
                time.sleep(max(0, ends - time.perf_counter()))
            return {name: tensor[: encoded[-1]] for name, tensor in features.items()}

        run_loop(replace(recipe, load=lambda _: encode, feature_bytes=feature_bytes), options)

    app = import_module(script).app
    for flags in runs:
        encoded.clear()
        open_tars.clear()
        temporary.clear()
        gc.collect()  # or the one that the imports have made due falls in some run, and adds 0.2 s to it
        started, cpu_before = time.perf_counter(), time.process_time()
        with patch.object(common.loop, "run", run_without_model):
            if status := app([*flags, "--device=cpu", f"--batch-size={batch_size}"], standalone_mode=False):
                sys.exit(status)
        cost = {
            "items": sum(encoded),
            "seconds": time.perf_counter() - started,
            "cpu_seconds": time.process_time() - cpu_before,
            # getrusage's figure for this process would include the one that started it.
            "peak": 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]),
            "worker_peak": 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
            "open_tars": max(open_tars, default=0),
            "temporary_bytes": max(temporary, default=0),
        }
        print(f"Measured: {json.dumps(cost)}", flush=True)


def _unnamed_bytes() -> int:
    """The disk space of the files that this process and its workers hold open, and that have no name."""
    sizes = {}
    for process in (psutil.Process(), *psutil.Process().children()):
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):
                if not (stat := path.stat()).st_nlink and os.readlink(path).startswith(tempfile.gettempdir()):
                    sizes[stat.st_ino] = 512 * stat.st_blocks
    return sum(sizes.values())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
