"""Run a job with our script or with its baseline, and measure both in one way."""

import gc
import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path

import torch

from . import _outputs
from ._inputs import Inputs
from ._processes import Failed, run_python, tree_memory
from ._settings import Count, Job, Setting
from .baselines.plan import Plan

_FLAGS = {  # for the model, the data and the output
    "vae_latents": ("--vae", "--data-path", "--output"),
    "vq_codes": ("--vq-ckpt", "--data-path", "--code-path"),
    "text_features": ("--model-path", "--anno-file", "--output"),
    "sd_attention": ("--sd-version", "--image-root", "--cache-dir"),
}


@dataclass(frozen=True, kw_only=True)
class Side:
    count: Count
    rate: float
    start_up: float  # the seconds by which the run is longer than its items at the steady rate
    item_bytes: float
    device_bytes: float
    host_bytes: int
    printed: str
    features: _outputs.Features


class Bench:
    def __init__(self, folder: Path, setting: Setting) -> None:
        self.inputs = Inputs(folder, setting)
        self._setting = setting
        self._output = folder / "output_flip"  # extract_vq_codes.py warns without that word
        self._baselines: dict[tuple[Plan, Count], Side] = {}
        self._references: dict[Plan, _outputs.Features] = {}
        # Empty, so that start-up includes compiling, as in a user's first run.
        self._caches = {name: str(folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}

    def ours(self, job: Job, launcher: Sequence[str] = ()) -> Side:
        paths = self.inputs.model(job), self.inputs.data(job, job.ours.total), self._output
        arguments = [f"{flag}={path}" for flag, path in zip(_FLAGS[job.kind], paths, strict=True)]
        arguments += [*flags_of(job, self._setting), "--device", self._setting.device]
        return self._measure([*launcher, f"extract_{job.kind}.py", *arguments], job, job.ours)

    def baseline(self, job: Job, *, compiled: bool = False) -> Side:
        plan = replace(self._plan(job), compiled=compiled)
        if (plan, job.baseline) not in self._baselines:
            arguments = ["-m", f"benchmarks.baselines.{job.kind}", json.dumps(asdict(plan))]
            self._baselines[plan, job.baseline] = self._measure(arguments, job, job.baseline)
        side = self._baselines[plan, job.baseline]
        return replace(side, features=_like_ours(job, side.features))

    def reference(self, job: Job) -> _outputs.Features:
        """The baseline's last items in true float32. Not timed, so it runs in this process."""
        plan = replace(self._plan(job), reference=True, first=job.baseline.total - job.compared)
        if plan not in self._references:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
            shutil.rmtree(self._output, ignore_errors=True)
            import_module(f"benchmarks.baselines.{job.kind}").extract(plan)
            self._references[plan] = _outputs.compared_features(job, self._output)
        return _like_ours(job, self._references[plan])

    def _plan(self, job: Job) -> Plan:
        return Plan(
            model=str(self.inputs.model(job)),
            data=str(self.inputs.data(job, job.baseline.total)),
            output=str(self._output),
            device=self._setting.device,
            image_size=job.image_size,
            ten_crop=job.ten_crop,
        )

    def _measure(self, arguments: list[str], job: Job, count: Count) -> Side:
        shutil.rmtree(self._output, ignore_errors=True)
        gc.collect()
        torch.cuda.empty_cache()  # this process has built models on the device
        run = run_python(arguments, tree_memory, every=1, environment=self._caches)
        times = _outputs.landing_times(job, self._output)
        if len(times) != count.total:
            raise Failed(f"{' '.join(arguments)}\nwrote {len(times)} of {count.total} items:\n{run.output}")
        rate, began = _outputs.steady_rate(times, count.warm_up)
        return Side(
            count=count,
            rate=rate,
            start_up=began - run.launched,
            item_bytes=_outputs.stored_bytes(self._output) / count.total,
            device_bytes=device_bytes(run.output),
            host_bytes=max(run.readings),
            printed=run.output,
            features=_outputs.compared_features(job, self._output),
        )


def flags_of(job: Job, setting: Setting) -> list[str]:
    """All that our script is told, but for the paths and the device."""
    flags = ["--image-size", str(job.image_size)] if job.image_size else []
    flags += ["--ten-crop"] if job.ten_crop else []
    flags += ["--padding", "zero"] if job.zero_padding else []
    return [*flags, *setting.flags]


def device_bytes(printed: str) -> float:
    found = re.search(r"Peak device memory: ([\d.]+)([kMG]?)B", printed)
    return float(found[1]) * {"": 1, "k": 1e3, "M": 1e6, "G": 1e9}[found[2]] if found else 0


def _like_ours(job: Job, features: _outputs.Features) -> _outputs.Features:
    return _outputs.zero_padding(features) if job.zero_padding else features
