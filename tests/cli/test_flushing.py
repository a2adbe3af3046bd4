"""An output is on the disk before it has its name, and before it is recorded."""

import os
import shutil

import pytest

from common.cache.journal import Journal


@pytest.fixture
def unflushed(toy, monkeypatch):
    """A file that lists the outputs which were named or recorded too early. The workers add to it too."""
    flushed, early = toy.folder / "flushed", toy.folder / "early"
    replace, append = os.replace, Journal.append

    def note(path, line):
        with path.open("a") as file:
            file.write(f"{line}\n")

    def identity(stat):
        return f"{stat.st_ino}-{stat.st_mtime_ns}"

    def require_flushed(path):
        if identity(os.stat(path)) not in flushed.read_text().split():
            note(early, path)

    def checked_replace(source, target):
        require_flushed(source)
        replace(source, target)

    def checked_append(journal, entries):
        for entry in entries:
            require_flushed(toy.output / (entry.key if toy.layout == "shards" else f"{entry.key}.npy"))
        append(journal, entries)

    flushed.touch(), early.touch()
    monkeypatch.setattr(os, "fsync", lambda descriptor: note(flushed, identity(os.fstat(descriptor))))
    monkeypatch.setattr(os, "replace", checked_replace)
    monkeypatch.setattr(Journal, "append", checked_append)
    return early


@pytest.mark.parametrize(("layout", "items"), [("files", 12), ("shards", 4)])
def test_new_outputs_are_flushed_first(toy, unflushed, layout, items):
    toy.fill(12, layout).run()
    assert toy.recorded() == items and unflushed.read_text() == ""


def test_the_outputs_of_a_copy_are_flushed_before_a_run_records_them(toy, unflushed):
    toy.fill(4).run()
    toy.output = shutil.copytree(toy.output, toy.folder / "copy", copy_function=shutil.copy)
    assert "0 done, 4 skipped" in toy.run()
    assert toy.recorded() == 8 and unflushed.read_text() == ""
