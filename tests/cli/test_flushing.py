"""An output is on the disk before it is recorded, whichever way it is flushed."""

import errno
import os
import shutil
import sys
import time

import psutil
import pytest

from common import _flusher, atomic
from common._record.journal import Journal
from tests.support import put


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Says what kind of disk the test's folder is on, whatever it really is."""
    device, proc = tmp_path.stat().st_dev, tmp_path / "proc"
    monkeypatch.setattr(_flusher, "_PROC", proc)
    monkeypatch.setattr("platform.system", lambda: "Linux")

    def describe(kind="ext4", linux="6.1.0-18-amd64", dirty_kb=400, numbers=None):
        numbers = numbers or f"{os.major(device)}:{os.minor(device)}"
        put(proc / "self/mountinfo", f"29 1 {numbers} / /data rw,relatime shared:1 - {kind} /dev/sda1 rw\n")
        put(proc / "meminfo", f"MemTotal:  900000000 kB\nDirty:  {dirty_kb} kB\nWriteback:  0 kB\n")
        monkeypatch.setattr("platform.release", lambda: linux)

    describe()
    return describe


@pytest.fixture
def flushed(toy, monkeypatch):
    """The inodes that each call has made safe, and the keys recorded before theirs was."""
    seen = {"fsync": set(), "syncfs": set(), "too early": []}
    append = Journal.append

    def slow_syncfs(*_):
        seen["syncfs"].update(inodes(toy))
        time.sleep(0.05)  # files that are finished meanwhile must wait for the next one

    def checked_append(journal, entries):
        safe = seen["fsync"] | seen["syncfs"]
        for entry in entries:
            if (toy.output / f"{entry.key}.npy").stat().st_ino not in safe:
                seen["too early"].append(entry.key)
        append(journal, entries)

    monkeypatch.setattr(os, "fsync", lambda descriptor: seen["fsync"].add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(_flusher, "_syncfs", slow_syncfs)
    monkeypatch.setattr(Journal, "append", checked_append)
    monkeypatch.setattr("common._run.writer._COMMIT_SECONDS", 0.02)
    return seen


def inodes(toy):
    return {path.stat().st_ino for path in toy.output.rglob("*.npy")}


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_small_files_on_a_local_disk_share_a_flush(toy, machine, flushed, monkeypatch, kind):
    machine(kind)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # a deleted file's inode may be an output's next
    toy.fill(12).run(batch_size=1, delay=0.01)
    assert len(inodes(toy)) == 12 and inodes(toy) == flushed["syncfs"] and not flushed["too early"]
    assert "0 done, 12 skipped" in toy.run()


@pytest.mark.parametrize(
    "unfit",
    [{"kind": "nfs4"}, {"kind": "lustre"}, {"linux": "4.18.0"}, {"dirty_kb": 9_000_000}, {"numbers": "77:7"}],
    ids=str,
)
def test_elsewhere_each_file_is_flushed_before_it_gets_its_name(toy, machine, flushed, monkeypatch, unfit):
    machine(**unfit)
    replace = os.replace

    def checked_replace(source, target):
        flushed["too early"] += [target] * (os.stat(source).st_ino not in flushed["fsync"])
        replace(source, target)

    monkeypatch.setattr(os, "replace", checked_replace)
    toy.fill(4).run()
    assert len(inodes(toy)) == 4 and not flushed["syncfs"] and not flushed["too early"]


def test_large_files_are_flushed_at_once_and_a_disk_that_gets_busy_is_not_waited_for(toy, machine, flushed):
    def write(name, size):
        return atomic._write(toy.output / name, bytes(size), flusher=flusher).st_ino

    with _flusher.Flusher() as flusher:
        large, small = write("large.npy", 1 << 20), write("small.npy", 4000)
        assert flushed["fsync"] == {large}
        machine(dirty_kb=9_000_000)
        flusher.flush()
        assert flushed["fsync"] == {large, small}
        assert write("later.npy", 4000) in flushed["fsync"]
    assert not flushed["syncfs"]


@pytest.mark.parametrize("kind", ["ext4", "nfs4"])
def test_outputs_that_a_run_finds_are_flushed_before_it_records_them(toy, machine, flushed, kind):
    machine(kind)
    toy.fill(4).run()
    copy = shutil.copytree(toy.output, toy.folder / "copy", copy_function=shutil.copy)
    for path in copy.rglob("*.npy"):
        os.utime(path, (1e9, 1e9))
    toy.output = copy
    for each in flushed.values():
        each.clear()
    assert "0 done, 4 skipped" in toy.run()
    assert inodes(toy) <= flushed["fsync"] | flushed["syncfs"] and not flushed["too early"]


def test_if_the_shared_flush_fails_its_files_go_and_the_recorded_ones_stay(toy, machine, monkeypatch):
    toy.fill(30).run(limit=2)
    recorded, errors = inodes(toy), [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fail_once(_, path):
        if errors:
            time.sleep(0.1)
            errors[0].filename = path
            raise errors.pop()

    monkeypatch.setattr(_flusher, "_syncfs", fail_once)
    monkeypatch.setattr("common._run.writer._COMMIT_SECONDS", 0.02)
    output = toy.run(status=1, batch_size=1, delay=0.02)
    assert "Input/output error" in output and str(toy.output) in output
    assert inodes(toy) == recorded
    assert not [file for file in psutil.Process().open_files() if str(toy.output) in file.path]
    assert "28 done, 2 skipped" in toy.run()
    toy.assert_right()


@pytest.mark.skipif(sys.platform != "linux", reason="syncfs is Linux's")
def test_syncfs_reports_an_error_with_the_path(tmp_path):
    with put(tmp_path / "file", "x").open() as file:
        _flusher._syncfs(file.fileno(), "file")
    with pytest.raises(OSError, match="Bad file descriptor: 'file'"):
        _flusher._syncfs(-1, "file")
