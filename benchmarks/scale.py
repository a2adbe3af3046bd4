"""How time and memory grow with the number of items: each part runs at one size, and at ten times that."""

import csv
import json
import shutil
import statistics
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import common
from examples import stand_ins

from . import _inputs
from ._costs import Against, Cost, checkouts, costs
from ._machine import Folder, workspace
from ._processes import Failed, run_python
from ._scripts import LATENTS, path_flags
from ._server import serving
from ._shard_caches import npy, write_cache
from ._tables import Table, choose, figure, size

_PARTS = ("files", "sources", "remote", "loader", "dataset")
_REPEATS = 3  # of each run that changes nothing on the disk; the median is reported
_GPU_RATE = 450  # images a second: about that of the SD VAE at 512 px on an H100
_image = partial(_inputs.plain_image, file_bytes=_inputs.IMAGE_BYTES)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(_PARTS)}. Default: all.")] = None,
    items: Annotated[int, typer.Option(min=10, help="The larger size of files and loader.")] = 100_000,
    samples: Annotated[int, typer.Option(min=10, help="The larger size of sources, 110 kB each.")] = 10_000,
    shards: Annotated[int, typer.Option(min=10, help="The larger size of remote, 110 MB each.")] = 50,
    joined: Annotated[
        int, typer.Option(min=250_000, help="The larger size of dataset, 6 kB each.")
    ] = 1_000_000,
    against: Against = None,
    folder: Folder = None,
) -> None:
    """Run extract_vae_latents.py on 8 px images, with a model that costs nothing.

    files: a first run, a rerun with nothing to do and --check, in the ddt layout. Takes --against.

    sources: the same images from tars, parquet, a zip and a folder with metadata.csv, into shards.

    remote: the same run from a local folder, and from a server on the loopback that answers after 50 ms.

    loader: the memory of InternalDataSigma.

    dataset: ShardDataset over two caches of tiny features, beside ShardReader.

    python -m benchmarks.scale files --items 1000000 --against ../featcache-before
    """
    chosen, sides, table = choose(parts, _PARTS), checkouts(against), Table()
    with workspace(folder, "cpu") as work:
        stand_ins.vae(work / "vae")
        if "files" in chosen:
            for count in (items // 10, items):
                _files(work, count, sides, table)
        if "sources" in chosen:
            for name, write in _SOURCES.items():
                for count in (samples // 10, samples):
                    table.add({"source": name} | _source(work, count, write, sides["this"]))
        if "remote" in chosen:
            for name in ("tars", "parquet", "zip"):
                for count in (shards // 10, shards):
                    for row in _remote(work, 1000 * count, _SOURCES[name], sides["this"]):
                        table.add({"source": name, "shards": str(count)} | row)
        if "loader" in chosen:
            for count in (items // 10, items):
                table.add(_loader(work, count))
        if "dataset" in chosen:
            for count in (joined // 10, joined):
                for row in _dataset(work, count):
                    table.add(row)


def _extract(checkout: Path, work: Path, data: Path, runs: list[list[str]], rate: float = 0) -> list[Cost]:
    """The first run, a dry one, only does the imports."""
    flags = [*path_flags(LATENTS, work / "vae", data, work / "cache"), "--image-size=8"]
    shapes = {"latent": (8, 1, 1)}
    runs = [[*runs[0], "--dry-run", "--limit=1"], *runs]
    return costs(checkout, LATENTS, shapes, 128, [flags + more for more in runs], rate)[1:]


def _files(work: Path, count: int, sides: dict[str, Path], table: Table) -> None:
    images = _inputs.write_folder(work / "images", ".JPEG", count, _inputs.plain_image)
    seconds = {}
    for side, checkout in sides.items():
        [first] = _extract(checkout, work, images, [[]])
        later = _extract(checkout, work, images, [[]] * _REPEATS + [["--check"]] * _REPEATS)
        if first.items != count or any(run.items for run in later):
            raise Failed(f"In {checkout}, the first run did not do all {count:,} items and the rest none.")
        # Kept until the end: just after many files are deleted, ext4 can be slow to create the next side's.
        (work / "cache").rename(work / f"cache-{count}-{side}")
        runs = {"first run": [first], "rerun": later[:_REPEATS], "`--check`": later[_REPEATS:]}
        seconds[side] = {name: statistics.median(run.seconds for run in each) for name, each in runs.items()}
        row = {"items": f"{count:,}", "checkout": side}
        for name, taken in seconds[side].items():
            ratio = f" ({taken / seconds['other'][name]:.2f}×)" if side == "this" and len(sides) > 1 else ""
            row[name] = f"{figure(taken)} s{ratio}"
        peaks = {"first run": first, "rerun": later[0], "`--check`": later[_REPEATS]}
        table.add(row | {f"peak memory, {name}": size(run.peak) for name, run in peaks.items()})


def _source(work: Path, count: int, write: Callable[[Path, int], Path], checkout: Path) -> dict[str, str]:
    (work / "source").mkdir()
    data = write(work / "source", count)
    reading = statistics.median(_seconds_to_read(data, count) for _ in range(_REPEATS))
    [run] = _extract(checkout, work, data, [["--layout=webdataset"]])
    for made in ("source", "cache"):
        shutil.rmtree(work / made)
    return {
        "images": f"{count:,}",
        "reading alone": f"{figure(reading)} s",
        "whole run": f"{figure(run.seconds)} s",
        "peak memory": size(run.peak),
        "of the largest worker": size(run.worker_peak),
    }


def _remote(
    work: Path, count: int, write: Callable[[Path, int], Path], checkout: Path
) -> Iterator[dict[str, str]]:
    """With a model that costs nothing, and with one that takes a GPU's time. The server shares the cores."""
    (folder := work / "source").mkdir()
    data = write(folder, count)
    pattern = "*.tar" if data.is_dir() else data.name
    with serving(folder, delay=0.05) as server:
        for rate in (0, _GPU_RATE):
            runs = []
            for place in (folder, server.url):
                flags = ["--layout=webdataset", f"--data-path={place}/{pattern}"]
                runs += _extract(checkout, work, data, [flags], rate)
                shutil.rmtree(work / "cache")
            local, remote = runs
            if not local.items == remote.items == count:
                raise Failed(f"{server.url}/{pattern} gave {remote.items:,} of its {count:,} images.")
            yield {
                "the model's images/s": str(rate or "no limit"),
                "local": f"{figure(local.seconds)} s",
                "remote": f"{figure(remote.seconds)} s",
                "ratio": f"{remote.seconds / local.seconds:.2f}×",
                "peak memory": size(remote.peak),
                "of the largest worker": size(remote.worker_peak),
                "temporary disk": size(remote.temporary_bytes) if rate else "",
            }
    shutil.rmtree(folder)


def _seconds_to_read(data: Path, count: int) -> float:
    started = time.perf_counter()
    source = common.sources.shards(str(data))
    found = sum(bool(sample.image) for shard in source.items for sample in source.read(shard))
    if found != count:
        raise Failed(f"{data} gave {found:,} of its {count:,} images.")
    return time.perf_counter() - started


def _members(index: int) -> dict[str, bytes]:
    return {"jpg": _image(index), "txt": _inputs.caption(index).encode()}


def _write_parquet(folder: Path, count: int) -> Path:
    """As Hugging Face's datasets saves images, with a hundred in a row group."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    image = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    schema = pa.schema({"image": image, "text": pa.string()})
    with ParquetWriter(folder / "train.parquet", schema) as file:
        for first in range(0, count, 100):
            rows = [
                {"image": {"bytes": _image(index), "path": f"{index}.jpg"}, "text": _inputs.caption(index)}
                for index in range(first, min(first + 100, count))
            ]
            file.write_table(pa.Table.from_pylist(rows, schema))
    return folder / "train.parquet"


def _write_zip(folder: Path, count: int) -> Path:
    with zipfile.ZipFile(folder / "train.zip", "w") as file:
        for index in range(count):
            for suffix, data in _members(index).items():
                file.writestr(f"{_inputs.name(index)}.{suffix}", data)
    return folder / "train.zip"


def _write_table(folder: Path, count: int) -> Path:
    rows = ((f"{_inputs.name(index)}.jpg", _inputs.caption(index)) for index in range(count))
    with open(folder / "metadata.csv", "w", newline="") as file:
        csv.writer(file).writerows([("file_name", "text"), *rows])
    return _inputs.write_folder(folder, ".jpg", count, _image)


_SOURCES: dict[str, Callable[[Path, int], Path]] = {
    "tars": partial(_inputs.write_tars, per_tar=1000, members=_members),
    "parquet": _write_parquet,
    "zip": _write_zip,
    "metadata.csv": _write_table,
}


def _loader(work: Path, count: int) -> dict[str, str]:
    path = work / "InternData/data_info.json"
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        for index in range(count):
            row = {"path": f"{_inputs.name(index)}.png", "prompt": _inputs.caption(index), "ratio": 0.75}
            file.write(("," if index else "[") + json.dumps(row | {"height": 375, "width": 500}))
        file.write("]")
    [found] = run_python(["-m", "benchmarks._loader_memory", path.parent]).measured
    return {
        "InternalDataSigma's items": f"{found['items']:,}",
        "its list": size(path.stat().st_size),
        "memory that it adds": size(found["added"]),
        "a worker's own": size(found["worker"]),
    }


def _dataset(work: Path, count: int) -> Iterator[dict[str, str]]:
    features = {"latents": {"latent.npy": npy(np.ones((8, 4, 4)))}, "text": {"t5.npy": npy(np.ones((9, 8)))}}
    for name, own in features.items():
        write_cache(work / name, count, 1000, partial(_with_caption, own))
    roots = [work / name for name in features]
    for state in ("warm", "cold") if sys.platform == "linux" else ("warm",):
        [found] = run_python(["-m", "benchmarks._dataset_costs", *roots, state]).measured
        yield {
            "ShardDataset's samples": f"{count:,}",
            "page cache": state,
            "opening two caches": f"{figure(found['opening'])} s",
            "bytes a sample and cache": figure(found["added"] / count / 2),
            "a worker's own memory": size(found["worker"]),
            "ShardReader, samples/s": figure(found["reader"]),
            "ShardDataset": figure(found["single"]),
            "with the join": figure(found["joined"]),
        }
    for root in roots:
        shutil.rmtree(root)


def _with_caption(features: dict[str, bytes], number: int) -> dict[str, bytes]:
    return {"txt": b"photo number %d" % number, **features}


if __name__ == "__main__":
    typer.run(main)
