"""How many requests a data set on the hub takes, on one rank and on several."""

import io
import shutil
import tarfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from examples import stand_ins

from . import _inputs
from ._costs import Against, checkouts
from ._hub import REPO, Hub, Quota, serving_hub
from ._machine import Folder, workspace
from ._processes import ROOT, Failed, run_python
from ._scripts import LATENTS
from ._tables import Table, figure


def main(
    tars: Annotated[int, typer.Option(min=1, help="As many as CC12M has.")] = 2176,
    parquet_files: Annotated[int, typer.Option(min=1, help="As many as ImageNet's training set has.")] = 294,
    ranks: Annotated[list[int], typer.Option(min=1, help="Repeatable.")] = [1, 8],  # noqa: B006
    against: Against = None,
    folder: Folder = None,
) -> None:
    """Run extract_vae_latents.py without a login against a mock of the hub, which has the real rate limits.

    Each file holds one tiny image, and the model is a stand-in. A wait for the limit takes up to 5 minutes.

    python -m benchmarks.hub --ranks 8 --against ../featcache-before
    """
    table, braces = Table(), f"{{0000..{tars - 1:04d}}}.tar"
    patterns = {
        "tars by `*`": ("hf://datasets/{repo}/tars/*.tar", tars),
        "tars by braces": ("hf://datasets/{repo}/tars/{braces}", tars),
        "tars by HTTP URLs": ("{hub}/datasets/{repo}/resolve/main/tars/{braces}", tars),
        "parquet files": ("hf://datasets/{repo}/parquet/*.parquet", parquet_files),
    }
    with workspace(folder, "cpu") as work:
        stand_ins.vae(work / "vae")
        _write(work / "data", tars, parquet_files)
        for name, (pattern, files) in patterns.items():
            for count in ranks:
                for side, checkout in checkouts(against).items():
                    row = {"input": f"{files:,} {name}", "ranks": str(count), "checkout": side}
                    table.add(row | _run(checkout, work, pattern.replace("{braces}", braces), count, files))


def _run(checkout: Path, work: Path, pattern: str, ranks: int, files: int) -> dict[str, str]:
    cache, planning = work / "cache", Counter[str]()

    class Counting(Hub):
        def respond(self, path: Path) -> None:
            super().respond(path)
            if not any(cache.glob(".featcache/*/record.json")):  # A run writes it before any output.
                planning["resolvers" if "/resolve/" in self.path else "api"] += 1

    with serving_hub(work / "data", Counting) as hub:
        quota: Quota = hub.quota
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        flags = [f"--vae={work / 'vae'}", f"--output={cache}", "--image-size=8", "--layout=webdataset"]
        flags += [f"--data-path={pattern.replace('{repo}', REPO).replace('{hub}', hub.url)}", "--device=cpu"]
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "*"}
        started = time.perf_counter()
        with suppress(*[Failed] * (checkout != ROOT)):  # The table shows what another checkout lacks.
            command = [*launcher, f"--nproc-per-node={ranks}", f"{LATENTS}.py", *flags]
            run_python(command, variables, checkout=checkout)
    finished = len(list(cache.glob("*.tar")))
    shutil.rmtree(cache, ignore_errors=True)
    return {
        "API calls, planning": f"{planning['api']:,}",
        "resolver calls, planning": f"{planning['resolvers']:,}",
        "API calls, in all": f"{quota.asked['api']:,}",
        "resolver calls, in all": f"{quota.asked['resolvers']:,}",
        "answered 429": f"{quota.refused:,}",
        "shards that it lacks": f"{files - finished:,}",
        "time": f"{figure(time.perf_counter() - started)} s",
    }


def _write(folder: Path, tars: int, parquet_files: int) -> None:
    import pyarrow as pa
    from pyarrow.parquet import write_table

    for kind in ("tars", "parquet"):
        (folder / kind).mkdir(parents=True)
    for number in range(tars):
        with tarfile.open(folder / f"tars/{number:04d}.tar", "w") as tar:
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = len(image := _inputs.plain_image(number))
            tar.addfile(member, io.BytesIO(image))
    for number in range(parquet_files):
        row = {"image": {"bytes": _inputs.plain_image(number), "path": f"{number}.jpg"}, "label": number}
        write_table(pa.Table.from_pylist([row]), folder / f"parquet/{number:04d}.parquet")


if __name__ == "__main__":
    typer.run(main)
