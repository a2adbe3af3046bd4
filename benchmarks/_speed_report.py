"""The speed benchmark's two tables."""

import re
import statistics
from dataclasses import dataclass

from ._inputs import timed_lengths
from ._outputs import Features, difference
from ._settings import Job, Setting
from ._sides import Side, flags_of
from ._tables import figure, print_table, size

_LEGEND = """\
- Weights are random. A baseline takes the first of the items that ours takes, and at most one worker a core.
- items/s is from when outputs land, after a warm-up. Ours are flushed to the disk; a baseline's are not.
- Start-up is the time by which a run is longer than its items at that rate, with empty compiler caches.
- The ceiling's share counts, for both sides, only the arithmetic that the output needs.
- Memory is at its peak: PyTorch's tensors on the device, and the PSS of all processes on the host.
- The share spent encoding is the share of the model-only rate that the whole run reaches.
- A difference or error is relative, in the L2 norm. For VQ codes it is the share that differ."""


@dataclass(frozen=True)
class Result:
    name: str
    job: Job
    flops: float
    ours: Side
    baselines: dict[str, Side]
    reference: Features | None


def print_report(results: list[Result], setting: Setting, ceiling: float, disk: float) -> None:
    product = "an fp16" if setting.device == "cuda" else "a float32"
    print(f"Ceilings: {ceiling / 1e12:.3g} TFLOP/s in {product} matrix product; {size(disk)}/s to the disk.")
    print("" if setting.device == "cuda" else "Both sides compute in float32.\n")
    print_table([row for result in results for row in _speed_rows(result, ceiling, disk)])
    print_table([_job_row(result, setting) for result in results])
    print(_LEGEND)
    # A batch that did not fit, say, or a fast path that a GPU did not take, explains a low figure.
    notable = r"^Warning: (?!Stand-ins).*" + ("|^.*: plain PyTorch.*" if setting.device == "cuda" else "")
    for result in results:
        for line in re.findall(notable, result.ours.printed, re.MULTILINE):
            print(f"- {result.name}: {line}")


def _speed_rows(result: Result, ceiling: float, disk: float) -> list[dict[str, str]]:
    targets = {"baseline": result.job.target, "torch.compile": "above 1×"} if result.job.target else {}
    return [
        {
            "job": result.name,
            "program": name,
            "items timed": f"{side.count.timed:,}",
            "items/s": figure(side.rate),
            "ours ÷ this": "" if name == "ours" else f"{result.ours.rate / side.rate:.2f}×",
            "target": targets.get(name, ""),
            "start-up": f"{side.start_up:.1f} s",
            "of the ceiling": f"{side.rate * result.flops / ceiling:.0%}",
            "of the disk": f"{side.rate * side.item_bytes / disk:.1%}",
            "device memory": size(side.device_bytes),
            "host memory": size(side.host_bytes),
        }
        for name, side in {**result.baselines, "ours": result.ours}.items()
    ]


def _job_row(result: Result, setting: Setting) -> dict[str, str]:
    job, ours, baseline = result.job, result.ours, result.baselines["baseline"]
    what = [job.model]
    if flags := flags_of(job, setting):
        what.append(f"`{' '.join(flags)}`")
    if job.kind == "text_features":
        what.append(f"{statistics.mean(timed_lengths(job)):.0f} tokens on average")
    split = re.search(r"Time: (\d+%) waiting for input, (\d+%) encoding, (\d+%) waiting", ours.printed)
    row = {
        "job": result.name,
        "what was run": ", ".join(what),
        "GFLOP an item": figure(result.flops / 1e9),
        "our time: input / encoding / disk": " / ".join(split.groups()) if split else "not reported",
        "difference": f"{difference(ours.features, baseline.features):.1e}",
    }
    if result.reference:
        our_error, their_error = (difference(side.features, result.reference) for side in (ours, baseline))
        row["our error to float32"], row["baseline's"] = f"{our_error:.1e}", f"{their_error:.1e}"
        row["ratio (target: 1.3 at most)"] = f"{our_error / their_error:.2f}" if their_error else "n/a"
    return row
