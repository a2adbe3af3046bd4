"""Hypothesis plays a user who changes a data set and its model between runs, and has some runs killed.

The rules:
- A whole run that exits 0 leaves what a fresh cache holds. So does a cache that passes --check, and one
  that a run leaves ready.
- At no moment are the outputs of two models in a trainer's reach.

For a longer search: HISTORIES=100 pytest tests/whole_cache/test_any_history.py
"""

import json
from collections import defaultdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks._server import serving
from tests.support import visible_files
from tests.whole_cache.histories import CHANGES, RUNS, SEARCH, change
from tests.whole_cache.worlds import CRASHED, LAYOUTS, World

pytestmark = [pytest.mark.filterwarnings(f"ignore:.*{text}") for text in ("is not complete", "fork")]
kills = st.sampled_from([None, None, None]) | st.integers(0, 40)
steps = st.tuples(st.sampled_from(CHANGES), st.integers(0, 11), st.sampled_from(RUNS), kills)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.getbasetemp()) as server:
        yield server


class Watcher:
    """Notes the model that was running when each output appeared."""

    def __init__(self, world):
        self.world, self.made_by = world, {}

    def assert_one_model(self):
        models = defaultdict(set)
        for name in visible_files(self.world.cache):
            if ".stale" not in name and not name.endswith(".json") and not name.startswith("rank_"):
                stat = (self.world.cache / name).stat()
                model = self.made_by.setdefault((name, stat.st_ino, stat.st_mtime_ns), self.world.model)
                models[name.startswith("caption_features")].add(model)  # PixArt's text is a cache of its own.
        assert all(len(each) == 1 for each in models.values()), models


def is_ready(world):
    return all(json.loads(path.read_text())["ready"] for path in world.cache.glob(".featcache/*/record.json"))


@pytest.mark.exhaustive(but=["Ddt", "Attention", "TarShards"])
@pytest.mark.parametrize("layout", LAYOUTS)
@SEARCH
@given(history=st.lists(steps, min_size=5, max_size=8))
@example(
    history=[
        ("remove", 11, "", None),
        ("rename class", 4, "", None),
        ("relabel", 1, "--limit=1", None),
        ("model", 0, "--overwrite", 9),
        ("move", 0, "--overwrite --limit=1", None),
        ("spoil", 1, "--shard=1/2", 4),
        ("nothing", 0, "", None),
    ]
)
def test_after_any_history_a_trainer_reads_what_a_fresh_cache_holds(
    tmp_path_factory, models, server, layout, history
):
    world = World(tmp_path_factory.mktemp("world"), models, layout, in_a_class=4)
    world.url, watcher = f"{server.url}/{world.folder.name}", Watcher(world)
    assert world.run()[0] == 0
    watcher.assert_one_model()
    for step, (what, pick, flags, kill) in enumerate(history):
        change(world, what, pick, step)
        fresh = world.fresh()
        statuses = {
            world.run_or_kill(each, flags, kill) for each in world.layout.commands(world, world.cache)
        }
        assert CRASHED not in statuses
        watcher.assert_one_model()
        if statuses == {0} and flags in ("", "--repair", "--overwrite"):
            assert (0, world.read()) == fresh and is_ready(world)
        elif statuses <= {0, 1} and is_ready(world):
            assert world.read() == fresh[1]
        status, output = world.run("--check")
        assert status or (0, world.read()) == fresh, output

    # Whatever has happened, the commands that the messages name lead back to a sound cache.
    world.photos = {name: (max(seed, 0), caption) for name, (seed, caption) in world.photos.items()}
    world.save()
    status, output = world.run()
    if status == 2:
        assert "--repair" in output or "--overwrite" in output, output
        status, output = world.run("--overwrite" if "--overwrite" in output else "--repair")
    assert status == 0, output
    watcher.assert_one_model()
    assert world.run("--check")[0] == 0 and (0, world.read()) == world.fresh()
