"""Each channel's mean and std over a cache of latents, which training with a new autoencoder needs."""

import json
from collections.abc import Callable
from pathlib import Path

import torch

from . import atomic, loop
from .distributed import Ranks
from .errors import UsageError
from .items import Tensors
from .messages import counted, remarks, say
from .options import Options
from .recipe import Recipe


def write(
    path: Path,
    recipe: Recipe,
    options: Options,
    posterior: Callable[[Tensors], tuple[torch.Tensor, torch.Tensor]],
) -> None:
    """Write {"count", "mean", "std"} of the latent as a trainer samples it. All cells have equal weight.

    `posterior` gives a stored feature's mean and std, channels first, in float64.
    """
    if options.reads_only or options.repair or options.overwrite or options.clean_list:
        raise UsageError(
            "--stats reads the cache and stops. Drop --check, --dry-run, --preview, --repair, --overwrite "
            "and --clean-list."
        )
    _require_safe_to_replace(path)
    if not Ranks.from_environment().leads:
        return
    count = cells = 0
    sums = squares = torch.zeros(())
    for _, stored in loop.stored(recipe, options):
        mean, std = (part.flatten(1) for part in posterior(stored))
        count, cells = count + 1, cells + mean.shape[1]
        sums = sums + mean.sum(1)
        squares = squares + (mean**2 + std**2).sum(1)  # the expected square of a sampled latent
    if not count:
        raise UsageError(f"{recipe.layout.root} has no finished item. Run without --stats first.")
    mean = sums / cells
    std = (squares / cells - mean**2).clamp(min=0).sqrt()
    result = {"count": count, "mean": mean.tolist(), "std": std.tolist()}
    atomic.write(path.absolute(), f"{json.dumps(result)}\n".encode())
    say(f"Wrote {path}, from {counted(count, 'latent')}.", *remarks)


def _require_safe_to_replace(path: Path) -> None:
    """A typing mistake must not overwrite a list or an index.json."""
    if path.suffix.lower() != ".json":
        raise UsageError(f"--stats {path}: give a name that ends in .json.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(9) not in (b"", b'{"count":'):
                raise UsageError(
                    f"--stats {path} would replace a file that holds something else. Give another name."
                )
