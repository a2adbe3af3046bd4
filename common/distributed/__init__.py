"""Who this process is: its rank, from the variables that its launcher sets, and its place on a machine."""

import math
import os
import re
import socket
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from ..errors import UsageError

# Rank, count, local rank and local count. srun may set PMI's too, but not the local ones.
_MPI_VARIABLES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)


@dataclass(frozen=True)
class Ranks:
    """The processes of a job, as one of them sees it. The defaults are those of plain `python`."""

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
            ranks = _from_mpirun() or _from_srun() or cls()
            if "RANK" in env and "WORLD_SIZE" in env:  # torchrun, accelerate launch, or set by hand
                local_rank = env.get("LOCAL_RANK") or (ranks.count == 1 and env.get("SLURM_LOCALID"))
                ranks = replace(
                    ranks,
                    rank=int(env["RANK"]),
                    count=int(env["WORLD_SIZE"]),
                    local_rank=int(local_rank or ranks.local_rank),
                    local_count=int(env.get("LOCAL_WORLD_SIZE", ranks.local_count)),
                )
            if ranks.count > 1:
                host, port = env.get("MASTER_ADDR", ranks.host), int(env.get("MASTER_PORT", ranks.port))
                ranks = replace(ranks, host=host, port=port)
        except (KeyError, ValueError) as error:
            raise UsageError(f"The launcher's environment variables are incomplete: {error}") from None
        if not 0 <= ranks.rank < ranks.count:
            raise UsageError(
                f"The environment makes this rank {ranks.rank} of {ranks.count}. Check RANK and WORLD_SIZE."
            )
        if ranks.count > 1 and not ranks.host:
            raise UsageError(
                "mpirun does not tell ranks on several nodes where to meet. Name rank 0's host: "
                "-x MASTER_ADDR=HOST for Open MPI, -genv MASTER_ADDR HOST for MPICH."
            )
        return ranks

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """How many of the node's cores are this rank's."""
        return max(1, _usable_cores() // self.local_count)

    def workers_for_leader(self, given: int | None) -> int:
        """For work that the other ranks wait for, rank 0 uses their cores too. `given` is --num-workers."""
        return min(self.cores * self.local_count, 32) if given is None else given


def _from_mpirun() -> Ranks | None:
    env = os.environ
    for names in _MPI_VARIABLES:
        if all(name in env for name in names):
            rank, count, local_rank, local_count = (int(env[name]) for name in names)
            host = Ranks.host if local_count == count else ""
            job = env.get("PMIX_NAMESPACE") or env.get("SLURM_JOB_ID")
            return Ranks(rank, count, local_rank, local_count, host, _port_for(job) if job else Ranks.port)
    return None


def _from_srun() -> Ranks | None:
    env = os.environ
    # Not SLURM_NTASKS: a batch script has that too, and its plain `python` is alone.
    if "SLURM_STEP_NUM_TASKS" not in env or _was_typed_into_a_shell():
        return None
    count = int(env["SLURM_STEP_NUM_TASKS"])
    has_own_cores = _usable_cores() <= int(env.get("SLURM_CPUS_PER_TASK", 0))
    return Ranks(
        rank=int(env["SLURM_PROCID"]),
        count=count,
        local_rank=int(env.get("SLURM_LOCALID", 0)),
        local_count=1 if has_own_cores else math.ceil(count / int(env.get("SLURM_STEP_NUM_NODES", 1))),
        host=_first_host(env.get("SLURM_STEP_NODELIST", Ranks.host)),
        port=_port_for(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"),
    )


def _was_typed_into_a_shell() -> bool:
    """Under `srun -n 8 --pty bash`, only task 0 has a terminal, and the other seven run nothing.

    A further srun from there inherits SLURM_PTY_PORT. But its command stays in its task's process
    group, whereas an interactive shell gives each command a new one.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    try:
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, OSError):
        return True


def _port_for(job: str) -> int:
    """A port that all of a job's ranks agree on, and that other jobs on the node are unlikely to take."""
    return 20000 + zlib.crc32(job.encode()) % 10000


def _first_host(node_list: str) -> str:
    """gpu[03-05,09],login1 -> gpu03"""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


class Process(NamedTuple):
    """A process, told apart from any that later gets its pid."""

    host: str
    machine: str  # two containers, or two boots, may have one host name
    pid: int
    started: float

    @classmethod
    def this(cls) -> "Process":
        return cls(socket.gethostname(), _machine(), os.getpid(), psutil.Process().create_time())

    def is_alive(self) -> bool | None:
        """None for a process on another machine: there only a heartbeat can tell."""
        if self.machine != _machine():
            return None
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - self.started) < 2
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None


@cache
def _machine() -> str:
    """Equal for two processes only if they see the same pids."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            os.readlink("/proc/self/ns/pid"),
        ]
    return " ".join(parts)
