"""This process's rank and the number of ranks, which decide its part of the data."""

from __future__ import annotations

import os

import torch.distributed as dist


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what was not given from the process group, else from the launcher's RANK and WORLD_SIZE."""
    grouped = dist.is_available() and dist.is_initialized()
    if rank is None:
        rank = dist.get_rank() if grouped else int(os.environ.get("RANK", 0))
    if world_size is None:
        world_size = dist.get_world_size() if grouped else int(os.environ.get("WORLD_SIZE", 1))
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but is {rank} with world_size {world_size}")
    return rank, world_size
