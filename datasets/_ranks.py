"""This process's rank and the number of ranks, which decide its part of the data."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info


class OnRank:
    """Has `rank` and `world_size`. If not given, they are looked up at each use, as ranks may start later."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank, self._world_size = rank, world_size
        self._of_parent: tuple[int, int] | None = None
        if rank is not None:
            _check(rank, self.world_size)

    @property
    def rank(self) -> int:
        return _check(self._found()[0] if self._rank is None else self._rank, self.world_size)

    @rank.setter
    def rank(self, value: int) -> None:
        self._rank = value

    @property
    def world_size(self) -> int:
        return self._found()[1] if self._world_size is None else self._world_size

    @world_size.setter
    def world_size(self, value: int) -> None:
        self._world_size = value

    def __getstate__(self) -> dict[str, Any]:
        """A spawned DataLoader worker does not see its rank's process group."""
        return {**self.__dict__, "_of_parent": _from_group()}

    def _found(self) -> tuple[int, int]:
        return _from_group() or (get_worker_info() and self._of_parent) or _from_environment()


def _check(rank: int, world_size: int) -> int:
    if not 0 <= rank < world_size:
        raise ValueError(
            f"rank must be from 0 to world_size - 1, but is {rank} with world_size {world_size}. "
            "If the launcher does not tell it, start the process group first, or pass rank=."
        )
    return rank


def _from_group() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def _from_environment() -> tuple[int, int]:
    """From the variables of torchrun and Accelerate, of srun, or of Lightning. An unknown rank is -1."""
    env = os.environ
    # Not SLURM_NTASKS: a batch script has that too, and its plain `python` is alone. So is one under --pty.
    tasks = 1 if "SLURM_PTY_PORT" in env else int(env.get("SLURM_STEP_NUM_TASKS", 1))
    world_size = int(env.get("WORLD_SIZE", tasks))
    if "RANK" in env or world_size == 1:
        return int(env.get("RANK", 0)), world_size
    if tasks == world_size:
        return int(env["SLURM_PROCID"]), world_size
    node, per_node = int(env.get("NODE_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 0))
    return node * per_node + int(env.get("LOCAL_RANK", 0)) if per_node or not node else -1, world_size
