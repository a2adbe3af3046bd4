"""Hypothesis plays a user with several caches of one data set, who skips some steps and has others killed.

The rule: when --check exits 0 for what the trainer opens, it reads what fresh caches give, or the join
refuses. A cache of a cache knows only its input, so "fresh" means as of the last run that saw the data.
For a longer search: HISTORIES=100 pytest tests/whole_cache/test_two_caches.py
"""

import shutil

import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import datasets
from tests.support import image_bytes, noise, put
from tests.whole_cache import worlds
from tests.whole_cache.histories import CHANGES, RUNS, SEARCH, change
from tests.whole_cache.worlds import CRASHED, JUNK, World

pytestmark = [pytest.mark.filterwarnings(f"ignore:.*{text}") for text in ("not complete", "left out", "fork")]
runs = st.tuples(st.sampled_from(RUNS), st.sampled_from([None, None, None, *range(9)]))  # flags, and the kill
steps = st.tuples(st.sampled_from(CHANGES), st.integers(0, 9), st.tuples(runs, runs, runs))


def text(world, data, output, *flags):
    own = {"model_path": world.models.t5, "layout": "webdataset", "data_path": data, "output": output}
    return "extract_text_features", worlds.text, own | {"": flags}


class JoinedFolder:
    data, extra, joins_by_row = "images", (), False

    @classmethod
    def commands(cls, world, cache):
        return [
            worlds.latents(world, cache / "latents", "webdataset", cls.data),
            text(world, world.data / cls.data, cache / "text", "--no-images"),
        ]

    @classmethod
    def open(cls, cache):
        extra = {name: cache / name for name in cls.extra}
        return datasets.ShardDataset([cache / "latents", cache / "text"], extra=extra)


class JoinedTars(JoinedFolder):
    data, joins_by_row = "tars", True


class JoinedColumns(JoinedFolder):
    """Its keys are row numbers, which say nothing of what a row holds."""

    extra, joins_by_row = ("source",), True

    def commands(world, cache):
        def image(seed):
            return b"junk" if seed == JUNK else image_bytes(noise(seed, 16, 16))

        rows = [
            {"target": image(seed), "source": image(seed + 1000), "text": caption[:3]}
            for _, (seed, caption) in sorted(world.photos.items())
        ]
        table, content = world.data / "rows.parquet", pd.DataFrame(rows).to_parquet(row_group_size=2)
        if not table.exists() or table.read_bytes() != content:
            put(table, content)
        return [
            worlds.latents(world, cache / "latents", "webdataset", table.name, image_column="target"),
            text(world, table, cache / "text", "--no-images", "--image-column=target"),
            worlds.latents(world, cache / "source", "webdataset", table.name, image_column="source"),
        ]


class ChainedFolder:
    data = "images"

    @classmethod
    def commands(cls, world, cache):
        first = worlds.latents(world, cache / "latents", "webdataset", cls.data)
        return [first, text(world, cache / "latents", cache / "text")]

    def open(cache):
        return datasets.ShardDataset(cache / "text")


class ChainedTars(ChainedFolder):
    data = "tars"


def read(world, cache):
    """None if the loader refuses."""
    try:
        items = list(world.layout.open(cache))
    except (OSError, ValueError):
        return None
    return [
        {name: each.tolist() if torch.is_tensor(each) else each for name, each in one.items()}
        for one in items
    ]


def fresh(world, commands):
    for command in commands:
        shutil.rmtree(command[2]["output"], ignore_errors=True)
        world.run_one(command)


def is_clean(world, commands):
    return all(world.run_one(command, "--check")[0] == 0 for command in commands)


def repair(world):
    """Whatever has happened, the commands that the messages name lead back to sound caches."""
    world.photos = {name: (max(seed, 0), caption) for name, (seed, caption) in world.photos.items()}
    world.save()
    for command in world.layout.commands(world, world.cache):
        status, output = world.run_one(command, "--repair")
        if status == 2 and "--overwrite" in output:
            world.run_one(command, "--overwrite")
            status, output = world.run_one(command, "--repair")
        assert status == 0 and is_clean(world, [command]), output
    fresh(world, world.layout.commands(world, world.folder / "fresh"))
    assert read(world, world.cache) == read(world, world.folder / "fresh") is not None


def features(items):
    return {repr([item.get(name) for name in ("latent", "source_latent", "t5")]) for item in items or ()}


@pytest.mark.exhaustive(but=["JoinedTars"])
@pytest.mark.parametrize("layout", [JoinedFolder, JoinedTars, JoinedColumns])
@SEARCH
@given(history=st.lists(steps, min_size=3, max_size=5))
@example(
    history=[
        ("add", 0, (("", 3), ("", None), (None, None))),
        ("nothing", 0, (("", None), (None, None), (None, None))),
        ("replace", 2, ((None, None), ("", None), ("", None))),
        ("nothing", 0, (("", None), ("", None), ("", None))),
        ("nothing", 0, (("--overwrite", 0), (None, None), (None, None))),
    ]
)
def test_joined_caches_that_pass_their_checks_read_as_fresh_ones(tmp_path_factory, models, layout, history):
    world = World(tmp_path_factory.mktemp("world"), models, layout)
    assert world.run()[0] == 0
    ever_together = features(read(world, world.cache))
    for step, (what, pick, plans) in enumerate(history):
        change(world, what, pick, step)
        fresh(world, layout.commands(world, world.folder / "fresh"))
        expected, commands = read(world, world.folder / "fresh"), layout.commands(world, world.cache)
        ever_together |= features(expected)
        for command, plan in zip(commands, plans, strict=False):
            assert world.run_or_kill(command, *plan) != CRASHED
            found = read(world, world.cache)
            if layout.joins_by_row and not world.model:  # even without any check
                assert features(found) <= ever_together
            assert found == expected or not is_clean(world, commands)
    repair(world)


@pytest.mark.exhaustive(but=["ChainedFolder"])
@pytest.mark.parametrize("layout", [ChainedFolder, ChainedTars])
@SEARCH
@given(history=st.lists(steps, min_size=3, max_size=5))
@example(
    history=[
        ("add", 0, (("", 5), ("", None), None)),
        ("remove class", 0, (("", None), ("", None), None)),
        ("edit", 4, (("--limit=1", None), ("--repair", None), None)),
    ]
)
def test_a_cache_of_a_cache_that_passes_its_check_reads_as_a_fresh_one(
    tmp_path_factory, models, layout, history
):
    def shown():
        """What the second script reads of the first cache, which is not its sample tables."""
        paths = (world.cache / "latents").glob("[!.]*")
        return {path.name: path.read_bytes() for path in paths if path.suffix != ".npy"}

    world = World(tmp_path_factory.mktemp("world"), models, layout)
    assert world.run()[0] == 0
    fresh(world, layout.commands(world, world.folder / "fresh")[:1])
    for step, (what, pick, plans) in enumerate(history):
        change(world, what, pick, step)
        (first, second), before = layout.commands(world, world.cache), shown()
        has_seen_the_data = world.run_or_kill(first, *plans[0]) in (0, 1) or shown() != before
        assert world.run_or_kill(second, *plans[1]) != CRASHED
        fresh(world, layout.commands(world, world.folder / "fresh")[0 if has_seen_the_data else 1 :])
        assert read(world, world.cache) == read(world, world.folder / "fresh") or not is_clean(
            world, [second]
        )
    repair(world)
