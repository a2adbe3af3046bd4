"""An output is on the disk before it is recorded, whichever way it is flushed."""

import errno
import os
import sys

import pytest

from common import _flusher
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

    def checked_append(journal, entries):
        safe = seen["fsync"] | seen["syncfs"]
        for entry in entries:
            if (toy.output / f"{entry.key}.npy").stat().st_ino not in safe:
                seen["too early"].append(entry.key)
        append(journal, entries)

    monkeypatch.setattr(os, "fsync", lambda descriptor: seen["fsync"].add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(_flusher, "_syncfs", lambda *_: seen["syncfs"].update(inodes(toy)))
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


def test_large_files_and_those_written_once_the_disk_is_busy_are_flushed_at_once(tmp_path, machine, flushed):
    flusher = _flusher.Flusher()

    def is_flushed_at_once(name, size):
        with put(tmp_path / name, bytes(size)).open("ab") as file:
            flusher.add(file.fileno(), name)
        return (tmp_path / name).stat().st_ino in flushed["fsync"]

    flusher.look_at_disk()
    assert is_flushed_at_once("large", 1 << 20) and not is_flushed_at_once("small", 4000)
    machine(dirty_kb=9_000_000)
    flusher.flush()
    assert is_flushed_at_once("later", 4000)


def test_nothing_is_recorded_if_the_shared_flush_fails(toy, machine, monkeypatch):
    def fail(_, path):
        raise OSError(errno.EIO, os.strerror(errno.EIO), path)

    with monkeypatch.context() as patch:
        patch.setattr(_flusher, "_syncfs", fail)
        output = toy.fill(4).run(status=1)
    assert "Input/output error" in output and str(toy.output) in output
    assert "4 done, 0 skipped" in toy.run()


@pytest.mark.skipif(sys.platform != "linux", reason="syncfs is Linux's")
def test_syncfs_reports_an_error_with_the_path(tmp_path):
    with put(tmp_path / "file", "x").open() as file:
        _flusher._syncfs(file.fileno(), "file")
    with pytest.raises(OSError, match="Bad file descriptor: 'file'"):
        _flusher._syncfs(-1, "file")
