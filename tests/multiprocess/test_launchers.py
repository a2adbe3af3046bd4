"""How ranks find each other under each launcher, and after a restart."""

import contextlib
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
from torch.distributed import TCPStore

from common.distributed import Ranks, team
from common.distributed.team import Team
from common.errors import RunError, UsageError
from tests.support import TORCHRUN, finish, free_port, wait_until

STEP = "SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[1-2]"
SRUN = f"{STEP} SLURM_PROCID=5 SLURM_LOCALID=1"
OPEN_MPI = " ".join(
    f"OMPI_COMM_WORLD_{pair}" for pair in ("RANK=2", "SIZE=4", "LOCAL_RANK=2", "LOCAL_SIZE=4")
)
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
PTY = "SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=40000"


def ranks_with(monkeypatch, variables):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    return Ranks.from_environment()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"{SRUN} RANK=5 WORLD_SIZE=8", (5, 8, 1, 4, "gpu1")),
        (f"{SRUN} RANK=6 WORLD_SIZE=16 LOCAL_RANK=6 LOCAL_WORLD_SIZE=8 MASTER_ADDR=a", (6, 16, 6, 8, "a")),
        ("RANK=5 WORLD_SIZE=8 SLURM_LOCALID=1", (5, 8, 1, 1, "127.0.0.1")),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", (5, 8, 1, 4, "gpu1")),
        (f"{SRUN} {OPEN_MPI}", (2, 4, 2, 4, "127.0.0.1")),
        (f"{MPICH} MASTER_ADDR=a", (3, 4, 1, 2, "a")),
    ],
    ids=["RANK by hand", "torchrun in srun", "local id alone", "srun with PMI", "Open MPI in Slurm", "MPICH"],
)
def test_each_launchers_variables(monkeypatch, variables, expected):
    ranks = ranks_with(monkeypatch, variables)
    assert (ranks.rank, ranks.count, ranks.local_rank, ranks.local_count, ranks.host) == expected


def test_mpirun_on_several_nodes_asks_where_to_meet(monkeypatch):
    with pytest.raises(UsageError, match="MASTER_ADDR"):
        ranks_with(monkeypatch, MPICH)


def test_a_command_typed_into_sruns_shell_is_alone_but_sruns_own_command_is_not(monkeypatch, toy):
    assert ranks_with(monkeypatch, f"{PTY} SLURM_TASK_PID={os.getpid()}").count == 8
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as shell:
        monkeypatch.setenv("SLURM_TASK_PID", str(shell.pid))
        assert "9 done" in toy.fill(9).run()


def test_torch_distributed_launch(toy):
    launcher = [sys.executable, "-m", "torch.distributed.launch", "--standalone", "--nproc-per-node=1"]
    assert "2 done" in finish(toy.fill(2).start(launcher=launcher))


def rank_of(agent):
    """A rank from the fork server is its agent's sibling, and prints to the same pipe."""
    siblings = (each for each in agent.parent().children() if each != agent)
    pipe = f"/proc/{agent.pid}/fd/1"
    [rank] = agent.children() or [each for each in siblings if prints_to(each, pipe)]
    return rank


def prints_to(process, pipe):
    with contextlib.suppress(OSError):  # Another test's process may have ended.
        return os.path.samefile(f"/proc/{process.pid}/fd/1", pipe)


def test_two_agents_finish_after_one_worker_is_killed(toy):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    launcher = [*TORCHRUN, "--nnodes=2", "--max-restarts=3", *meeting]
    toy.fill(6).hold.touch()
    agents = [toy.start(launcher=launcher, hold=toy.hold, batch_size=1) for _ in range(2)]
    wait_until(lambda: len(set(toy.traced("held"))) == 2)
    try:
        rank_of(psutil.Process(agents[0].pid)).kill()
        wait_until(lambda: len(toy.traced("load")) == 4)
        toy.hold.unlink()
        assert "".join(map(finish, agents)).count("Finished") == 1
    finally:
        for agent in agents:
            agent.terminate()  # so that it stops its workers, which have sessions of their own
    toy.assert_right()


@pytest.fixture
def member(monkeypatch):
    """Makes Teams that meet in a launcher's store, which outlives them."""
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    store = TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60), wait_for_workers=False)
    return lambda rank, count=2, data="": Team(Ranks(rank, count, port=store.port), data)


@pytest.mark.parametrize("first", [0, 1])
def test_nothing_is_heard_from_an_earlier_attempt(member, first):
    with member(0) as leader, member(1) as follower:
        for one in (leader, follower):
            one.post("word", "old")
        assert leader.wait_for(1, "word") == follower.wait_for(0, "word") == "old"
    with member(first), member(2, 3):  # an attempt in which the other rank never arrived
        pass
    with member(first) as early:
        with pytest.raises(RunError):
            early.wait_for(1 - first, "word", seconds=0.6)
        with member(1 - first) as late:
            for one in (early, late):
                one.post("word", "new")
            assert early.wait_for(1 - first, "word") == late.wait_for(first, "word") == "new"


def test_a_listing_may_be_larger_than_a_value_of_the_store_and_runs_no_code(member):
    large = os.urandom(7 << 20)
    with member(0) as leader, member(1) as follower, ThreadPoolExecutor() as threads:
        threads.submit(team._send, leader, large, 60)
        assert team._receive(follower) == large
    with member(0) as leader, member(1) as follower, ThreadPoolExecutor() as threads:
        threads.submit(team._send, leader, os.system, 60)
        with pytest.raises(RunError, match="has sent a system"):
            team._receive(follower)


@pytest.mark.parametrize("other", ["s3://b/*.tar", ""])
def test_ranks_with_other_data_do_not_wait_for_each_other(member, other):
    with member(0, data="s3://a/*.tar") as leader, member(1, data=other) as follower:
        for one, rank in ((leader, 1), (follower, 0)):
            with pytest.raises(RunError, match="differ in their data"):
                one.wait_for(rank, "process")


def test_a_ranks_first_notes_have_its_counters(member):
    with member(0) as leader, member(1):
        wait_until(lambda: leader.notes(1))
        assert leader.notes(1)["counters"] == {}


def test_a_wait_says_whom_it_awaits(member, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "featcache")
    with member(0, 4) as leader, member(1, 4) as follower:
        follower.post("here", True)
        leader.wait_for(1, "here")
        monkeypatch.setattr(team, "_FIRST_REPORT_SECONDS", 0)
        with pytest.raises(RunError):
            leader.wait_for(1, "ended", seconds=0.2)
    with member(3, 4) as stray, pytest.raises(RunError):
        stray.wait_for(0, "order", seconds=0.2)
    leaders, strays = caplog.messages
    assert "still at work: 1" in leaders and "not started: 2, 3" in leaders
    assert strays.startswith("Rank 3 is waiting") and "not started: 0" in strays
