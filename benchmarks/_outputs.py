"""What a run left on the disk: when each item landed, and what it holds."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import torch

from ._inputs import image_name, text_name
from ._settings import Job

Features = dict[str, torch.Tensor]


def landing_times(job: Job, output: Path) -> list[float]:
    """A file's change time is that of its last write or, for ours, of its rename."""
    if job.kind == "sd_attention" and not (output / "parts").exists():
        with h5py.File(output / "rank_0.h5") as file:
            return [each.attrs["landed"] for group in file.values() for each in group.values()]
    patterns = {"vq_codes": "*_labels/*.npy", "sd_attention": "parts/**/*.h5"}  # labels are written last
    return [path.stat().st_ctime for path in output.glob(patterns.get(job.kind, "*/*.pt"))]


def steady_rate(times: Sequence[float], warm_up: int) -> tuple[float, float]:
    """Items a second after the warm-up, and the moment from which that rate would have made them all.

    Items land in bursts of a batch, so the clock runs from the end of one burst to the end of the last.
    It starts at the warm-up's last pause, so that no timed item is left out; or, if the first
    burst outlasts the warm-up, at the end of that burst.
    """
    landed = np.sort(times)
    gaps = np.diff(landed)
    burst_ends = 1 + np.flatnonzero(gaps >= gaps[warm_up - 1 :].mean() / 2)
    before = int(burst_ends[burst_ends <= warm_up].max(initial=burst_ends[0]))
    seconds = max(landed[-1] - landed[before - 1], 1e-3)  # file times are no finer
    rate = (len(landed) - before) / seconds
    return float(rate), float(landed[before - 1] - before / rate)


def stored_bytes(output: Path) -> int:
    return sum(path.stat().st_size for path in output.rglob("*") if path.is_file())


def compared_features(job: Job, output: Path) -> Features:
    indices = range(job.baseline.total - job.compared, job.baseline.total)
    items = [_read(job, output, index) for index in indices]
    return {name: torch.stack([item[name] for item in items]) for name in items[0]}


def zero_padding(features: Features) -> Features:
    return features | {
        "prompt_embed": features["prompt_embed"] * features["prompt_attention_mask"][..., None]
    }


def difference(features: Features, reference: Features) -> float:
    """That of the worst tensor: the relative L2 error or, for integers, the share that differ."""
    errors = []
    for name, expected in reference.items():
        if expected.is_floating_point():
            errors.append((features[name].double() - expected.double()).norm() / expected.double().norm())
        else:
            errors.append((features[name] != expected).double().mean())
    return torch.stack(errors).max().item()


def _read(job: Job, output: Path, index: int) -> Features:
    if job.kind == "sd_attention":
        with h5py.File(output / "rank_0.h5") as file:
            return {"map": torch.from_numpy(file[image_name(index)][()])}
    if job.kind == "vq_codes":
        return {
            name: torch.from_numpy(np.load(output / f"imagenet{job.image_size}_{name}/{index}.npy"))
            for name in ("codes", "labels")
        }
    name = text_name(index) if job.kind == "text_features" else f"{image_name(index)}.pt"
    return torch.load(output / name, weights_only=True)
