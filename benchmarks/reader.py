"""Our two loaders beside the webdataset library: the same shards, to the same shuffled training batches."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer
import webdataset
from torch.utils.data import DataLoader

from datasets import BucketBatchSampler, ShardDataset, ShardReader

from . import _machine
from ._shard_caches import SCALE, npy, write_cache
from ._tables import figure, note, print_table

Batch = dict[str, Any]
_SHARDS, _MAX_LENGTH, _BUFFER = 4, 120, 1000


class Case(NamedTuple):
    latent: tuple[int, ...]
    text_width: int  # 0: a class label in place of text features
    batch_size: int
    batches: int  # in each shard


CASES = {
    "latents at 256 px, with labels": Case((8, 32, 32), 0, 64, 16),
    "latents at 512 px, with T5-XXL features": Case((8, 64, 64), 4096, 16, 12),
    "Wan clips of 81 × 480 × 832": Case((32, 21, 60, 104), 0, 1, 6),
}
_LEGEND = """\
- Samples a second: the median of rounds that take turns, with the shards in the page cache.
- All sides shuffle, decode, sample and scale the latents, pad the text, and stack a batch."""


def main(
    workers: Annotated[int, typer.Option(min=0, max=_SHARDS, help="DataLoader workers on each side.")] = 0,
    rounds: Annotated[int, typer.Option(min=1, help="Timed passes of each side.")] = 3,
    scale: Annotated[float, typer.Option(help="Multiplies the number of samples.")] = 1,
    work_dir: Annotated[Path | None, typer.Option(help="Where the shards go, for the run's length.")] = None,
) -> None:
    torch.set_num_threads(1)  # as in a DataLoader's worker
    print(_machine.describe("cpu", (work_dir or Path(tempfile.gettempdir())).resolve()), end="\n\n")
    rows = []
    for name, case in CASES.items():
        note(name)
        with tempfile.TemporaryDirectory(dir=work_dir) as folder:
            count = max(1, round(case.batches * scale)) * case.batch_size
            write_shards(Path(folder), case, count)
            sides = {
                side.__name__: partial(side, Path(folder), case.batch_size, workers)
                for side in (library, reader, dataset)
            }
            rows.append({"shards": name, **compare(sides, count * _SHARDS, rounds)})
    print_table(rows)
    print(_LEGEND)


def compare(sides: Mapping[str, Callable[[], Any]], samples: int, rounds: int) -> dict[str, str]:
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds + 1):  # the first warms up
        for side, loader in sides.items():
            started = time.perf_counter()
            served = {key for batch in loader() for key in batch["key"]}
            seconds[side].append(time.perf_counter() - started)
            if len(served) != samples:
                raise RuntimeError(f"The {side} served {len(served)} of {samples} samples")
    theirs, streamed, mapped = (samples / statistics.median(each[1:]) for each in seconds.values())
    return {
        "webdataset": figure(theirs),
        "ShardReader": f"{figure(streamed)} ({streamed / theirs:.2f}×)",
        "ShardDataset": f"{figure(mapped)} ({mapped / streamed:.0%} of ShardReader)",
    }


def reader(root: Path, batch_size: int, workers: int, shuffle: bool = True) -> Iterable[Batch]:
    batches = ShardReader(root, batch_size, max_length=_MAX_LENGTH, shuffle=shuffle, shuffle_buffer=_BUFFER)
    return DataLoader(batches, batch_size=None, num_workers=workers)


def dataset(root: Path, batch_size: int, workers: int, shuffle: bool = True) -> Iterable[Batch]:
    data = ShardDataset(root, max_length=_MAX_LENGTH)
    sampler = BucketBatchSampler(data, batch_size, shuffle=shuffle)
    return DataLoader(data, batch_sampler=sampler, num_workers=workers)


def library(root: Path, batch_size: int, workers: int, shuffle: bool = True) -> Iterable[Batch]:
    shards = sorted(map(str, root.glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards) if shuffle else False)
    batches = samples.shuffle(_BUFFER if shuffle else 0).decode().batched(batch_size, collation_fn=collate)
    return DataLoader(batches, batch_size=None, num_workers=workers)


def collate(samples: list[dict[str, Any]]) -> Batch:
    """What ShardReader does after decoding, written as tightly."""
    batch: Batch = {"key": [each["__key__"] for each in samples], "txt": [each["txt"] for each in samples]}
    mean, std = torch.from_numpy(np.stack([each["latent.npy"] for each in samples])).float().chunk(2, dim=1)
    batch["latent"] = torch.randn(mean.shape).mul_(std).add_(mean).mul_(SCALE)
    if "cls" in samples[0]:
        batch["label"] = torch.tensor([each["cls"] for each in samples])
    if "t5.npy" in samples[0]:
        captions = [each["t5.npy"] for each in samples]
        padded = np.zeros((len(captions), _MAX_LENGTH, captions[0].shape[1]), np.float16)
        for row, caption in zip(padded, captions, strict=True):
            row[: len(caption)] = caption
        batch["t5"] = torch.from_numpy(padded)
        batch["mask"] = (torch.arange(_MAX_LENGTH) < torch.tensor([[len(each)] for each in captions])).long()
    return batch


def write_shards(root: Path, case: Case, count: int) -> None:
    rng = np.random.default_rng(0)
    latent, text = npy(rng.random(case.latent)), rng.random((_MAX_LENGTH, case.text_width))
    captions = [npy(text[:tokens]) for tokens in rng.integers(5, 60, size=32)]

    def members(number: int) -> dict[str, bytes]:
        other = {"t5.npy": captions[number % 32]} if case.text_width else {"cls": b"%d" % (number % 1000)}
        return {"txt": b"a photo of a cat", "latent.npy": latent, **other}

    write_cache(root, _SHARDS * count, count, members)


if __name__ == "__main__":
    typer.run(main)
