"""Run a job with our script or with its baseline, and measure both in one way."""

import gc
import json
import shutil
import statistics
import time
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from . import _inputs, _machine, _outputs
from ._jobs import MODELS, Device, Job, Setting, Size
from ._processes import ROOT, Failed, run_python, tree_memory
from ._scripts import TEXT, path_flags
from .baselines.plan import Plan

_COMPARED = 4  # the baseline's last items, which are compared with ours
_CAPTIONS_PER_TAR = 1000  # as the scripts write them


class Side(NamedTuple):
    rate: float
    model_rate: float  # 0 if not measured
    gpu_busy: float | None
    start_up: float  # the seconds by which the run is longer than its items at that rate
    item_bytes: float
    device_bytes: int
    host_bytes: int
    printed: str
    features: _outputs.Features


class Bench:
    def __init__(self, folder: Path, setting: Setting, device: Device) -> None:
        self._folder, self._setting, self._device = folder, setting, device
        self._output = folder / "output_flip"  # extract_vq_codes.py warns without that word
        self._models: dict[str, Path] = {}
        self._baselines: dict[Plan, Side] = {}  # both kinds of padding have one baseline

    def ours(self, job: Job, *, model_alone: bool) -> Side:
        return self._run_script(job, self._size(job).ours, model_alone, ROOT)

    def in_checkout(self, job: Job, checkout: Path) -> Side:
        """Another checkout's script, on the baseline's items."""
        return self._run_script(job, self._size(job).baseline, False, checkout)

    def baseline(self, job: Job, *, compiled: bool = False) -> Side:
        plan = replace(self._plan(job), compiled=compiled)
        if plan not in self._baselines:
            self._baselines[plan] = self._measure(job, f"baselines.{job.baseline}", asdict(plan), plan.count)
        side = self._baselines[plan]
        return side._replace(features=_like_ours(job, side.features))

    def reference(self, job: Job) -> _outputs.Features:
        """The compared items in true float32. Not timed, so it runs in this process."""
        plan = replace(self._plan(job), reference=True, first=self._compared(job)[0])
        shutil.rmtree(self._output, ignore_errors=True)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        import_module(f"benchmarks.baselines.{job.baseline}").extract(plan)
        return _like_ours(job, _outputs.read(job, self._output, self._compared(job)))

    def _run_script(self, job: Job, items: tuple[int, int], model_alone: bool, checkout: Path) -> Side:
        size, count = self._size(job), sum(items)
        data = self._data(job, count, in_tars="--pipeline" in job.flags)
        flags = [*path_flags(job.script, self._model(job), data, self._output), *job.flags.split()]
        flags += [f"--device={self._device}", f"--limit={count}"]
        flags += [f"--batch-size={size.batch_size}"] if size.batch_size else []
        if len(size.shape) == 3:
            flags += [f"--frames={size.shape[0]}", f"--size={size.shape[1]}x{size.shape[2]}"]
        elif size.shape:
            flags += [f"--image-size={size.shape[0]}"]
        order = {"script": job.script, "flags": flags, "warm_up": items[0], "model_alone": model_alone}
        return self._measure(job, "_timed_script", order, count, checkout)

    def _size(self, job: Job) -> Size:
        return getattr(job, self._setting)

    def _compared(self, job: Job) -> range:
        return range(sum(self._size(job).baseline))[-_COMPARED:]

    def _model(self, job: Job) -> Path:
        if job.model not in self._models:
            build, size = MODELS[job.model], self._size(job).model
            self._models[job.model] = build(self._folder / job.model, size=size, device=self._device)
        return self._models[job.model]

    def _data(self, job: Job, count: int, in_tars: bool = False) -> Path:
        """At least `count` items, of which the first are always the same."""
        size = self._size(job)
        warm_up = 0 if "--pipeline" in job.flags else size.ours[0]  # shards are not sorted by length
        if in_tars:
            return _inputs.write_tars(
                self._folder / f"captions-{warm_up}-{count}",
                count,
                _CAPTIONS_PER_TAR,
                lambda index: {"txt": _inputs.caption(index, warm_up).encode()},
            )
        if job.script == TEXT:
            return _inputs.write_caption_list(self._folder / f"captions-{warm_up}.jsonl", count, warm_up)
        if len(size.shape) == 3:
            clip = partial(_inputs.clip, shape=size.shape)
            # In shards, --limit counts no samples. So each number of them has a folder of its own.
            return _inputs.write_folder(self._folder / f"clips-{size.shape[0]}-{count}", ".mp4", count, clip)
        if "--multi-scale" in job.flags:
            return _inputs.write_folder(self._folder / "photos", ".jpg", count, _inputs.large_photo)
        return _inputs.write_folder(self._folder / "images", ".JPEG", count, _inputs.photo)

    def _plan(self, job: Job) -> Plan:
        size = self._size(job)
        return Plan(
            model=str(self._model(job)),
            data=str(self._data(job, sum(size.baseline))),
            output=str(self._output),
            device=self._device,
            shape=size.shape,
            count=sum(size.baseline),
            warm_up=size.baseline[0],
            ten_crop="--ten-crop" in job.flags,
        )

    def _measure(self, job: Job, module: str, order: dict, count: int, checkout: Path = ROOT) -> Side:
        shutil.rmtree(self._output, ignore_errors=True)
        gc.collect()
        torch.cuda.empty_cache()  # this process has built models on the device
        memory, busy = [], {}

        def watch(process: psutil.Process) -> None:
            memory.append(tree_memory(process))
            if self._device == "cuda" and (share := _machine.gpu_busy()) is not None:
                busy[time.time()] = share

        # Empty at first, so that start-up includes compiling, as in a user's first run.
        caches = {name: str(self._folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        run = run_python(["-m", f"benchmarks.{module}", json.dumps(order)], caches, watch, checkout)
        [figures] = run.measured
        if (started := figures["started"]) is None:
            raise Failed(f"The warm-up took all {count} items, so none was timed:\n{run.output}")
        ended = _outputs.last_write(self._output)
        rate = (count - figures["untimed"]) / max(ended - started, 1e-3)  # the resolution of file times
        shares = [share for moment, share in busy.items() if started < moment < ended]
        return Side(
            rate=rate,
            model_rate=figures.get("model_rate", 0),
            gpu_busy=statistics.mean(shares) if shares else None,
            start_up=started - run.launched - figures["untimed"] / rate,
            item_bytes=_outputs.stored_bytes(self._output) / count,
            device_bytes=figures["device_bytes"],
            host_bytes=max(memory),
            printed=run.output,
            features=_outputs.read(job, self._output, self._compared(job)),
        )


def _like_ours(job: Job, features: _outputs.Features) -> _outputs.Features:
    return _outputs.zero_padding(features) if "--padding=zero" in job.flags else features
