"""Real processes and real signals."""

import json
import os
import signal
import sys
import threading

import psutil
import pytest

from tests.support import ROOT, execute, finish, image_bytes, noise, put, put_tar, wait_until, words


def with_limit(resource, most):
    """A launcher that sets the limit, as ulimit does, and then runs the script."""
    program = f"""
import resource, runpy, sys
resource.setrlimit(resource.RLIMIT_{resource}, ({most}, {most}))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    return [sys.executable, "-c", program]


def temporary_files(toy):
    return list(toy.output.rglob("*.tmp"))


@pytest.mark.parametrize("layout", ["files", "hdf5", "shards"])
def test_after_sigkill_all_that_shows_is_whole_and_other_ranks_finish(toy, layout):
    process = toy.fill(12, layout).start_held(after=7)
    wait_until(lambda: toy.recorded() == (2 if layout == "shards" else 7))
    workers = psutil.Process(process.pid).children()
    process.kill()
    finish(process, -signal.SIGKILL)  # which also waits for the workers, as they hold its output open
    assert workers
    toy.assert_right(complete=False)
    (claim,) = toy.record.glob("claims/*")
    put(toy.output / f".featcache-{claim.stem.split('-')[2]}-99.tmp", "as if killed in a write")

    toy.trace.unlink()
    for process in toy.start_srun(2):
        finish(process)
    assert len(toy.decoded()) == (6 if layout == "shards" else 5)
    assert not temporary_files(toy) and not list(toy.record.glob("claims/*"))
    toy.assert_right()


@pytest.mark.parametrize("layout", ["files", "shards"])
def test_a_killed_overwrite_leaves_no_old_item_counted_as_new(toy, layout):
    toy.fill(6, layout).run()
    toy.weights.write_text("3")
    process = toy.start_held("--overwrite", after=2)
    process.kill()
    process.wait()
    assert layout == "files" or json.loads((toy.output / "index.json").read_text())["shards"] == []
    toy.assert_right(complete=False)
    toy.run("--check", status=1)
    toy.run()
    toy.assert_right()


@pytest.mark.parametrize(
    ("number", "layout"), [(signal.SIGTERM, "hdf5"), (signal.SIGUSR1, "files"), (signal.SIGINT, "shards")]
)
def test_a_signal_seals_what_is_encoded(toy, number, layout):
    process = toy.fill(12, layout).start_held(after=4)
    os.killpg(process.pid, number)  # to the workers too, as a terminal or Slurm sends it
    output = finish(process, 128 + number, seconds=10)
    sealed = 1 if layout == "shards" else 4
    assert output.count("Stopped: ") == 1 and f"{sealed} done" in output and "Traceback" not in output
    assert not temporary_files(toy)
    assert f"{sealed} skipped" in toy.run()
    toy.assert_right()


def test_a_signal_to_every_rank_gives_one_summary(toy):
    toy.fill(8).hold.touch()
    processes = toy.start_srun(2, hold=toy.hold, hold_after=2, batch_size=1)
    wait_until(lambda: set(toy.traced("held")) == {"0", "1"})
    for process in processes:
        process.send_signal(signal.SIGUSR1)
    leader, follower = (finish(process, 138, seconds=10) for process in processes)
    assert "Stopped: 4 done" in leader and follower == ""


@pytest.mark.parametrize(
    ("victim", "message", "layout"),
    [
        (0, "reader died", "files"),
        (-2, "decode worker died", "files"),
        (-1, "writer process died", "files"),
        (-1, "writer process died", "shards"),
    ],
)
def test_a_dead_worker_is_an_error(toy, victim, message, layout):
    process = toy.fill(300, layout).start_held(after=1, num_workers=1)
    sorted(psutil.Process(process.pid).children(), key=lambda worker: worker.pid)[victim].kill()
    toy.hold.unlink()
    output = finish(process, 1)
    assert message in output and "Traceback" not in output and not temporary_files(toy)
    toy.run()
    toy.assert_right()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_is_an_error_and_the_other_finishes_its_share(toy, victim):
    toy.fill(6).hold.touch()
    processes = toy.start_srun(2, hold=toy.hold, hold_rank=victim)
    wait_until(lambda: toy.traced("held") and len(toy.traced("load")) == 2)
    processes[victim].kill()
    output = finish(processes[1 - victim], 1)
    assert f"Rank {victim} " in output and "Traceback" not in output
    assert "3 done, 3 skipped" in toy.run()


def test_a_second_job_on_the_same_items_is_refused_and_one_on_others_is_not(toy):
    process = toy.fill(8).start_held(shard="0/2")
    for shard in ("0/1", "0/2", "2/4", "1/3"):
        assert f"Another job (process {process.pid}" in toy.run("--overwrite", shard=shard, status=2)
    assert "other settings" in toy.run(shard="1/2", size=4, status=2)  # although nothing is written yet
    assert "2 done" in toy.run(shard="1/4")
    toy.hold.unlink()
    assert "4 done" in finish(process)


def test_a_claim_from_another_machine_holds_only_while_it_beats(toy, monkeypatch):
    monkeypatch.setattr("common.cache.claims._SILENCE_SECONDS", 1.5)
    claim = put(toy.record / "claims/0-1-abc.claim", json.dumps(["node7", "elsewhere", 1, 0.0]) + "\n")
    silenced = threading.Event()

    def beat():
        while not silenced.wait(0.05):
            with claim.open("a") as file:
                file.write(".")

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    assert "on node7" in toy.fill(2).run(status=2)
    silenced.set()
    heart.join()
    assert "2 done" in toy.run() and not claim.exists()


def test_a_job_whose_claim_was_taken_stops(toy):
    process = toy.fill(200).start_held(delay=0.1)
    next(toy.record.glob("claims/*")).unlink()
    toy.hold.unlink()
    assert "took this one for dead" in finish(process, 1)


def test_an_overwrite_with_another_model_waits_for_a_job_that_is_at_work(toy):
    first = toy.fill(6).start_held(shard="1/2", after=1)
    second = toy.start("--overwrite", shard="0/2", weights=put(toy.folder / "other", "3"), fresh=True)
    assert any("--overwrite waits for it" in line for line in second.stdout)
    toy.assert_right(complete=False)
    toy.hold.unlink(), finish(first), finish(second)
    toy.weights.write_text("3")
    toy.assert_right(complete=False)
    assert len(toy.stored()) == 3


def test_a_file_size_limit_is_a_real_write_error(toy):
    limited = with_limit("FSIZE", 2048)
    output = finish(toy.fill(2).start(launcher=limited, size=32, trace="/dev/null"), 1)
    assert "Cannot write" in output and "File too large" in output and "Traceback" not in output
    assert not toy.stored() and not temporary_files(toy)


def test_many_small_shards_need_few_open_files(toy):
    limited = with_limit("NOFILE", 64)
    assert "100 done" in finish(toy.fill(300, "shards").start(launcher=limited, trace="/dev/null"))


def test_shards_that_wait_for_a_rare_bucket_are_not_all_open_at_once(tmp_path, models):
    for number in range(400):
        sizes = [(16, 16), (16 + 4 * (number % 12), 16)]
        members = {f"{n}.png": image_bytes(noise(2 * number + n, *size)) for n, size in enumerate(sizes)}
        put_tar(tmp_path / f"data/{number:03d}.tar", members)
    flags = words("--multi-scale", data_path=tmp_path / "data", output=tmp_path / "out", vae=models.vae)
    flags += words(layout="webdataset", image_size=32, batch_size=64, device="cpu", num_workers=0)
    limited = with_limit("NOFILE", 200)
    assert "400 done" in execute(*limited, ROOT / "extract_vae_latents.py", *flags, fresh=False, cwd=ROOT)
