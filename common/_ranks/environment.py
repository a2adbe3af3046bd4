"""Where this process stands in its job, under python, torchrun, accelerate launch or srun."""

import math
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1  # ranks that share this process's cores
    host: str = "127.0.0.1"  # where the ranks meet
    port: int = 29500

    @classmethod
    def from_environment(cls) -> "Ranks":
        env = os.environ
        try:
            if "RANK" in env and "WORLD_SIZE" in env:  # torchrun, which accelerate launch also uses
                names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
                rank, count, local_rank, local_count = map(int, map(env.get, names, ("0", "1", "0", "1")))
                host, port = cls.host, cls.port
            # Not SLURM_NTASKS: a batch script has that too, and its plain `python` is alone.
            elif "SLURM_STEP_NUM_TASKS" in env:
                rank, count = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
                local_rank = int(env.get("SLURM_LOCALID", 0))
                local_count = math.ceil(count / int(env.get("SLURM_STEP_NUM_NODES", 1)))
                if _usable_cores() <= int(env.get("SLURM_CPUS_PER_TASK", 0)):
                    local_count = 1  # Slurm has bound this task to cores of its own
                host = _first_host(env.get("SLURM_STEP_NODELIST", cls.host))
                step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
                port = 20000 + zlib.crc32(step.encode()) % 10000
            else:
                return cls()
            host, port = env.get("MASTER_ADDR", host), int(env.get("MASTER_PORT", port))
        except (KeyError, ValueError) as error:
            raise UsageError(f"The launcher's environment variables are incomplete: {error}") from None
        if not 0 <= rank < count:
            raise UsageError(f"The environment makes this rank {rank} of {count}. Check RANK and WORLD_SIZE.")
        return cls(rank, count, local_rank, local_count, host, port)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This rank's fair part of the node's."""
        return max(1, _usable_cores() // self.local_count)

    def lane(self, share: tuple[int, int]) -> tuple[int, int]:
        """This rank takes items `first`, `first + step`, ...

        Every lane of share I/N is I modulo N, so shares never meet, whatever their numbers of ranks.
        """
        index, shares = share
        return index + shares * self.rank, shares * self.count


def _first_host(node_list: str) -> str:
    """gpu[03-05,09],login1 -> gpu03"""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
