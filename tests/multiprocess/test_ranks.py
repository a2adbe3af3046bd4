"""Several ranks, several nodes and job arrays."""

import json
import os
import pty
import shutil
import subprocess
import sys
import termios

import pytest

from tests.support import ROOT, TORCHRUN, execute, finish, free_port, put, wait_until


def torchrun(ranks):
    return [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}"]


@pytest.mark.parametrize(("layout", "items", "ranks"), [("hdf5", 7, 2), ("files", 2, 3)])
def test_each_item_is_done_once_under_srun(toy, layout, items, ranks):
    leader, *others = map(finish, toy.fill(items, layout).start_srun(ranks))
    assert f"{items} done" in leader and others == [""] * (ranks - 1)
    assert toy.decoded() == [f"{number:03d}.png" for number in range(items)]
    toy.assert_right()
    if layout == "hdf5":
        assert sorted(path.name for path in toy.output.glob("*.h5")) == ["rank_0.h5", "rank_1.h5"]
        put(toy.data / "c0/002.png", (toy.data / "c0/000.png").read_bytes())  # rank 1 linked it
        assert "1 done, 6 skipped" in toy.run()
        toy.assert_right()


def test_two_nodes(toy):
    place = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    toy.fill(15, "shards")
    first, second = map(
        finish, [toy.start(launcher=[*TORCHRUN, *place, f"--node-rank={node}"]) for node in (0, 1)]
    )
    assert "5 shards of 15 samples" in first and "Finished" not in second
    assert len(toy.decoded()) == 15
    toy.assert_right()


def test_a_rank_with_a_failed_item_gets_no_slower_rank_killed(toy):
    put(toy.fill(5).data / "c0/000.png", b"junk")  # the first item, so rank 0's
    process = toy.start_held(launcher=torchrun(2), hold_rank=1)
    wait_until(lambda: toy.recorded() == 3 and len(toy.traced("held")) > 30)
    toy.hold.unlink()
    assert "4 done, 0 skipped, 1 failed" in finish(process, 1)
    assert len(toy.stored()) == 4


def test_ranks_that_list_different_items_stop(toy):
    job = {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    other = shutil.copytree(toy.fill(4).data, toy.folder / "other")
    (other / "c0/000.png").unlink()
    leader, follower = toy.start(env=job | {"RANK": "0"}), toy.start(env=job | {"RANK": "1"}, data_path=other)
    assert "lists other items" in finish(follower, 1)
    finish(leader, 1)


def test_wrong_settings_are_told_once(toy):
    toy.fill(2).run()
    leader, follower = (finish(process, 2) for process in toy.start_srun(2, size=4))
    assert "other settings" in leader and follower == ""


@pytest.mark.parametrize("layout", ["hdf5", "shards"])
def test_shares_run_at_once_with_different_numbers_of_ranks(toy, layout):
    toy.fill(13, layout).hold.touch()
    processes = [*toy.start_srun(2, shard="0/2", hold=toy.hold), toy.start(shard="1/2", hold=toy.hold)]
    wait_until(lambda: len(toy.traced("load")) == 3)
    toy.hold.unlink()
    for process in processes:
        finish(process)
    assert len(toy.decoded()) == 13
    toy.assert_right()
    toy.run("--check")
    if layout == "shards":
        index = json.loads((toy.output / "index.json").read_text())
        assert index["complete"] and sum(shard["samples"] for shard in index["shards"]) == 13


def test_a_batch_scripts_plain_python_is_one_rank(toy, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert "3 done" in toy.fill(3).run()


def test_a_terminal_gets_a_bar(toy):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [sys.executable, ROOT / "tests/toy_extractor.py", *toy.fill(4).words(delay=0.4, batch_size=1)]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True, timeout=120)
    shown = os.read(ours, 1 << 16).decode()
    assert "\r" in shown and "/4 [" in shown and "items/s" in shown


@pytest.mark.parametrize(("status", "requeued"), [(138, True), (0, False), (1, False)])
def test_the_sbatch_example_requeues_at_the_time_limit_only(tmp_path, status, requeued):
    for name, body in {"srun": f'echo "$@"; exit {status}', "scontrol": 'echo scontrol "$@"'}.items():
        put(tmp_path / name, f"#!/bin/sh\n{body}\n").chmod(0o755)
    slurm = {"SLURM_ARRAY_TASK_ID": "3", "SLURM_ARRAY_TASK_COUNT": "1", "SLURM_ARRAY_JOB_ID": "7"}
    env = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = execute("bash", ROOT / "examples/latents.sbatch", "--data-path", "x", env=env, status=status)
    assert "extract_vae_latents.py --shard 3/16 --data-path x" in output
    assert ("scontrol requeue 7_3" in output) == requeued
