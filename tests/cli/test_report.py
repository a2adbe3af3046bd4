"""`make gpu-report`'s time limit and exit status. `make test` runs its work on the simulated GPU."""

from importlib import import_module

import psutil
import pytest
import torch
import typer

from benchmarks import _sides, report, speed
from tests.support import ROOT, put, wait_until

pytestmark = pytest.mark.exhaustive  # Only developers run the benchmarks.

STEP = """
import os, subprocess, sys, time
print("a result of", sys.argv[1])
if sys.argv[1] == "hangs":
    child = subprocess.Popen([sys.executable, "-c", "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(99)"])
    print("child", child.pid, "in", os.environ["TMPDIR"], *sys.argv[2:])
    time.sleep(99)
sys.exit({"fails": 1, "skips": 5}.get(sys.argv[1]))
"""  # noqa: E501


@pytest.fixture
def run_steps(tmp_path, monkeypatch):
    put(tmp_path / "step.py", STEP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(report, "_SECONDS_TO_STOP", 0.5)

    def run_steps(*steps, minutes=5):
        """Gives the exit status and the report."""
        monkeypatch.setattr(report, "STEPS", {step: f"step {step}" for step in steps})
        try:
            status = report.main(minutes, tmp_path / "report.md", folder=tmp_path) or 0
        except typer.Exit as end:
            status = end.exit_code
        return status, (tmp_path / "report.md").read_text()

    return run_steps


def test_a_failure_fails_the_report_and_later_steps_still_run(run_steps):
    status, text = run_steps("fails", "passes")
    assert status == 1 and "- fails: FAILED\n- passes: passed" in text
    status, again = run_steps("skips", "passes")
    assert status == 0 and again.startswith(text)


@pytest.mark.parametrize(
    ("step", "status", "outcome"), [("hangs", 0, "stopped at"), ("hangs FAILED", 1, "FAILED")]
)
def test_at_the_limit_results_are_kept_and_nothing_else(tmp_path, run_steps, step, status, outcome):
    ended, text = run_steps("passes", step, "fails", minutes=0.08)
    assert ended == status and "a result of hangs" in text
    assert f"- passes: passed\n- {step}: {outcome}" in text and "- fails: not started" in text
    child = int(text.partition("child ")[2].split()[0])
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie")
    assert not list(tmp_path.glob("report-*"))


def test_without_a_gpu_it_says_so(tmp_path):
    if not torch.cuda.is_available():
        with pytest.raises(typer.BadParameter, match="no GPU"):
            report.main(output=tmp_path / "report.md")


@pytest.mark.parametrize("step", report.STEPS.values(), ids=report.STEPS)
def test_each_step_for_a_real_gpu_names_tests_or_jobs_that_exist(step):
    module, *arguments = step.split()
    if module == "pytest":
        paths = [ROOT / word for word in arguments if not word.startswith("-")]
        assert paths and all(path.exists() for path in paths)
    else:
        app = typer.Typer()
        app.command()(import_module(module).main)
        jobs = typer.main.get_command(app).make_context(module, arguments).params["jobs"]
        assert jobs and set(jobs) <= set(speed.JOBS)


@pytest.mark.parametrize(
    ("baseline", "ours", "printed", "passes"),
    [
        (1.0, 1.01, "", True),
        (1.0, 1.03, "", False),
        (1.0, float("nan"), "", False),
        (0.97, 1.03, "", True),  # The model rounds badly on both sides.
        (None, 1.01, "", True),
        (None, 1.03, "", False),
        (1.0, 1.0, "Warning: … Using plain PyTorch from here on.", False),
    ],
)
def test_a_large_difference_fails_the_benchmark(
    tmp_path, monkeypatch, capsys, baseline, ours, printed, passes
):
    def side(value):
        return _sides.Side(1, 0, None, 0, 1, 0, 0, printed, {"mean": torch.full((4,), value)})

    monkeypatch.setattr(speed, "disk_rate", lambda *_: 1.0)
    monkeypatch.setattr(_sides.Bench, "ours", lambda *_, **__: side(ours))
    monkeypatch.setattr(_sides.Bench, "baseline", lambda *_: side(baseline or 1.0))
    monkeypatch.setattr(_sides.Bench, "reference", lambda *_: side(1.0).features)
    try:
        speed.main(["vae"], "tiny", baseline=baseline is not None, folder=tmp_path)
    except typer.Exit as end:
        assert end.exit_code == 1 and not passes and "vae FAILED" in capsys.readouterr().err
    else:
        assert passes
