"""The flags that the scripts share, declared once."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .errors import UsageError


def _flag(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


Split = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Where the data has several splits: the one to take, such as train, or all."
    ),
]
Architecture = Annotated[
    Literal["wan", "qi", "qie", "zi", "f2d", "f2k4b", "f2k9b"] | None,
    typer.Option(help="musubi: its name for the model. Default: what the model's files show."),
]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run any script."""

    batch_size: Annotated[
        int | None, _flag("Compute", "Items in a batch. Default: to suit the device.", min=1)
    ] = None
    num_workers: Annotated[
        int | None, _flag("Compute", "Decoding processes for each rank. Default: from its cores.", min=0)
    ] = None
    device: Annotated[str | None, _flag("Compute", "cuda, mps or cpu. Default: the best there is.")] = None
    dtype: Annotated[
        Literal["fp32", "fp16", "bf16"] | None,
        _flag("Compute", "Compute type. Default: the cache's, else the script's; fp32 on a CPU."),
    ] = None
    no_fast: Annotated[bool, _flag("Compute", "Use the stock forward pass.", "--no-fast")] = False
    no_fused: Annotated[
        bool, _flag("Compute", "Keep the fast paths, but not their fused convolutions.", "--no-fused")
    ] = False
    revision: Annotated[str | None, _flag("Compute", "Branch, tag or commit of a hub model.")] = None

    limit: Annotated[int | None, _flag("Job", "Only the first N items, for a trial.", min=1)] = None
    shard: Annotated[str, _flag("Job", "For job arrays: be job I of N, counted from 0.", metavar="I/N")] = (
        "0/1"
    )
    allow_failures: Annotated[int, _flag("Job", "Exit 0 although up to N inputs failed.", min=0)] = 0
    clean_list: Annotated[
        Path | None, _flag("Job", "Write a copy of the input list without the failed items.")
    ] = None

    dry_run: Annotated[bool, _flag("Cache", "Count the work and the disk it needs.", "--dry-run")] = False
    check: Annotated[bool, _flag("Cache", "Read the whole cache, and name what is wrong.", "--check")] = False
    repair: Annotated[
        bool, _flag("Cache", "Check, redo what is wrong, and set strays aside.", "--repair")
    ] = False
    overwrite: Annotated[bool, _flag("Cache", "Redo everything.", "--overwrite")] = False
    preview: Annotated[
        Path | None, _flag("Cache", "Draw a few cached items, and stop.", metavar="FILE.png")
    ] = None

    # torch.distributed.launch passes it. LOCAL_RANK, which it also sets, is what counts.
    local_rank: Annotated[int | None, typer.Option(hidden=True)] = None
    single_process: bool = False  # not a flag: rank 0 does everything, whatever the launcher
    command: str = ""  # not a flag: the command line that the cache records

    def __post_init__(self) -> None:
        index, count = self.subset
        if not 0 <= index < count:
            raise UsageError(f"--shard {self.shard}: jobs count from 0, so I must be less than N.")
        modes = [f"--{name}" for name in ("check", "repair", "overwrite", "preview") if getattr(self, name)]
        if self.dry_run and (self.check or self.preview):
            modes.append("--dry-run")
        if len(modes) > 1:
            raise UsageError(f"{' and '.join(modes)} do not go together. Give one of them.")
        if self.clean_list and (count > 1 or self.limit or self.reads_only):
            raise UsageError(
                "--clean-list needs a run over the whole list: drop --shard, --limit, --check, --dry-run "
                "and --preview. Finished items are skipped, so such a run is short."
            )

    @property
    def subset(self) -> tuple[int, int]:
        """(I, N) for --shard I/N: this job takes every N-th item, from the I-th."""
        match = re.fullmatch(r"(\d+)/(\d+)", self.shard.strip())
        if not match:
            raise UsageError(f"--shard {self.shard}: write it as I/N, such as 0/8.")
        return int(match[1]), int(match[2])

    @property
    def is_whole_run(self) -> bool:
        return self.limit is None and self.subset[1] == 1

    @property
    def reads_only(self) -> bool:
        return self.check or self.dry_run or self.preview is not None

    @property
    def needs_one_rank(self) -> bool:
        return self.reads_only or self.single_process


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """How the image scripts turn a file into pixels."""

    exif: Annotated[
        Literal["apply", "ignore"] | None,
        _flag("Images", "EXIF orientation. Default: apply; ignore for ddt and attention maps."),
    ] = None
    icc: Annotated[
        Literal["apply", "ignore"] | None,
        _flag("Images", "Convert colours to sRGB. Default: apply for shards and musubi, else ignore."),
    ] = None
    raw_pixels: Annotated[
        bool,
        _flag(
            "Images", "Do not rotate, convert colours, fill transparency or scale 16 bits.", "--raw-pixels"
        ),
    ] = False
    fast_resize: Annotated[
        bool,
        _flag(
            "Images",
            "Resize with torch, which is faster than Pillow. Shards always do.",
            "--fast-resize",
        ),
    ] = False

    def __post_init__(self) -> None:
        if self.raw_pixels and self.exif == "apply":
            raise UsageError("--raw-pixels ignores EXIF orientation. Drop it, or drop --exif apply.")
        if self.raw_pixels and self.icc == "apply":
            raise UsageError("--raw-pixels ignores colour profiles. Drop it, or drop --icc apply.")

    def resizes_fast(self, options: Options, *, by_default: bool = False) -> bool:
        """Whether to pass `fast=True` to the functions of `transforms`."""
        return (self.fast_resize or by_default) and not (self.raw_pixels or options.no_fast)

    def input_advice(self, options: Options, *, by_default: bool = False) -> str:
        """For a recipe: the flag that would make this run decode faster, if there is one."""
        return "" if self.fast_resize or by_default or self.raw_pixels or options.no_fast else "--fast-resize"
