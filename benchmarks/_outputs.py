"""What a run left on the disk."""

import io
import tarfile
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np
import torch

from datasets import _prompts

from ._inputs import name
from ._jobs import Job
from ._scripts import ATTENTION, CODES, TEXT

Features = dict[str, torch.Tensor]


def last_write(output: Path) -> float:
    """A file's change time is that of its last write or, for ours, of its rename."""
    suffixes = (".pt", ".npy", ".safetensors", ".tar", ".h5")
    return max(path.stat().st_ctime for path in output.rglob("*") if path.suffix in suffixes)


def stored_bytes(output: Path) -> int:
    return sum(path.stat().st_size for path in output.rglob("*") if path.is_file())


def read(job: Job, output: Path, indices: Iterable[int]) -> Features:
    """These items' tensors, joined along their first axis."""
    items = [_read_one(job, output, index) for index in indices]
    return {key: torch.cat([item[key] for item in items]) for key in items[0]} if items else {}


def zero_padding(features: Features) -> Features:
    return features | {
        "prompt_embed": features["prompt_embed"] * features["prompt_attention_mask"][..., None]
    }


def difference(features: Features, reference: Features) -> float:
    """The worst tensor's relative L2 error or, for integers, the share of values that differ."""
    errors = []
    for key, expected in reference.items():
        if expected.is_floating_point():
            errors.append((features[key].double() - expected.double()).norm() / expected.double().norm())
        else:
            errors.append((features[key] != expected).double().mean())
    return torch.stack(errors).max().item()


def _read_one(job: Job, output: Path, index: int) -> Features:
    if job.script == ATTENTION:
        with h5py.File(output / "rank_0.h5") as file:
            return {"map": torch.from_numpy(file[f"{name(index)}.JPEG"][()])}
    if job.script == CODES:
        return {
            key: torch.from_numpy(np.load(next(output.glob(f"*_{key}/{index}.npy"))))
            for key in ("codes", "labels")
        }
    if "--pipeline" in job.flags:
        prompt = _prompts.Prompt({}, {})
        _prompts.read_into(prompt, _member(output, f"{name(index)}.prompt.safetensors"))
        return _rows_that_are_read(prompt.tensors)
    if "webdataset" in job.flags:
        return {"latent": torch.from_numpy(np.load(io.BytesIO(_member(output, f"{name(index)}.latent.npy"))))}
    return torch.load(output / f"{name(index)}{'' if job.script == TEXT else '.JPEG'}.pt", weights_only=True)


def _rows_that_are_read(prompt: Features) -> Features:
    """One caption's tensors, without the rows that its mask hides from the transformer."""
    masks = [prompt[key] for key in ("prompt_attention_mask", "prompt_embeds_mask") if key in prompt]
    return {"prompt_embeds": prompt["prompt_embeds"][masks[0].bool()]} if masks else prompt


def _member(output: Path, member: str) -> bytes:
    """An output's bytes. Ours is a member of a tar, and a baseline's is a file."""
    for path in sorted(output.glob("*.tar")):
        with tarfile.open(path) as tar:
            if member in tar.getnames() and (file := tar.extractfile(member)):
                return file.read()
    return (output / member).read_bytes()
