"""Seeded property tests: the share-out, the names, the batches and a torn record."""

import json
import posixpath
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import transforms
from common.cache.item_list import ItemList
from common.cache.journal import Entry, Journal
from common.distributed import Ranks
from common.items import Item, Sample, Source, Task
from common.lists import pixart
from common.loop import batch as batching
from datasets import pixart_names
from tests.support import ROOT

seeded = settings(derandomize=True, database=None, deadline=None)
paths = st.lists(st.sampled_from([*"ab./\\ 猫_", "..", ".png", "InternData"]), min_size=1, max_size=12).map(
    "".join
)


@seeded
@given(st.integers(1, 200), st.integers(1, 9), st.none() | st.integers(1, 300))
def test_every_item_falls_to_exactly_one_job_of_an_array(count, jobs, limit):
    items = ItemList(Source(Item(str(number)) for number in range(count)), [Item("extra")])
    taken = [item.key for job in range(jobs) for item in items.at(items.of_job((job, jobs), limit))]
    assert sorted(taken) == sorted(["extra", *map(str, range(count)[:limit])])


@seeded
@given(paths)
def test_the_two_naming_rules_agree_and_stay_inside_their_folder(path):
    for rule in ("alpha_name", "sigma_name"):
        name = getattr(pixart, rule)(path, ".npy")
        assert name == getattr(pixart_names, rule)(path, ".npy")
        assert name.endswith(".npy") and posixpath.normpath(posixpath.join("/top", name)).startswith("/top/")
    root = posixpath.normpath(f"/x/{path}")
    assert pixart.default_image_root(root) == pixart_names.default_image_root(root)


@seeded
@given(st.lists(st.sampled_from([f"{n}\udce9" for n in range(30)]), min_size=1, max_size=80))
def test_an_item_list_gives_back_its_items_and_drops_repeats(keys):
    items = [Item(key, f"/data/{key}", row=row) for row, key in enumerate(keys)]
    packed = ItemList(Source(items))
    assert list(packed) == items
    assert [item.row for item in packed.at(packed.listed)] == [keys.index(key) for key in dict.fromkeys(keys)]


def task(number):
    return Task(Item(""), "", position=number, content_hash=number)


@seeded
@given(st.lists(st.integers(1, 4), max_size=100), st.integers(1, 9))
def test_batches_have_one_shape_and_all_but_each_shapes_last_are_full(widths, size):
    samples = ((task(n), Sample({"x": np.full(width, n)})) for n, width in enumerate(widths))
    batches = list(batching.batches(samples, batching.BatchSize(size, float("inf")), pin=False))
    assert sorted(task.position for batch in batches for (task,) in batch.tasks) == list(range(len(widths)))
    for batch in batches:
        assert batch.tensors["x"].tolist() == [
            [task.position] * widths[task.position] for (task,) in batch.tasks
        ]
    assert len(batches) == sum(-(-count // size) for count in Counter(widths).values())


def test_a_rare_shape_does_not_wait_for_the_end(monkeypatch):
    monkeypatch.setattr(batching, "_PATIENCE", 10)
    samples = ((task(n), Sample({"x": np.zeros(1 + (n == 0))})) for n in range(100))
    order = [
        batch.tasks[0][0].position
        for batch in batching.batches(samples, batching.BatchSize(4, float("inf")), pin=False)
    ]
    assert order.index(0) == 2


def test_a_journal_torn_or_garbled_at_any_byte_keeps_the_rest_and_invents_nothing(tmp_path):
    numbers = np.random.default_rng(0).integers(1, 2**63, (3, 6)).tolist()
    entries = [
        Entry(key, *row, failures=[]) for key, row in zip(["a.pt", "猫\n.pt", "c.pt"], numbers, strict=True)
    ]
    Journal(tmp_path, "g").append(entries)
    (path,) = tmp_path.glob("journal/*")
    whole = path.read_bytes()
    for at in range(len(whole)):
        intact = entries[: whole[:at].count(b"\n")]
        for tail in (b"", bytes(len(whole) - at)):  # a power cut can leave zeros
            path.write_bytes(whole[:at] + tail)
            assert list(Journal(tmp_path, "g")) in (intact, entries[: len(intact) + (whole[at] == 10)])
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        read = list(Journal(tmp_path, "g"))
        assert all(entry in entries for entry in read) and len(read) >= 1 + (whole[at] != 10)


def test_a_run_finishes_from_a_journal_torn_anywhere(toy):
    toy.fill(4).run()
    for cut in np.random.default_rng(0).uniform(size=8):
        path = max(toy.record.glob("journal/*"))
        path.write_bytes(path.read_bytes()[: int(cut * path.stat().st_size)])
        toy.run(num_workers=0)
        toy.run("--check", num_workers=0)
    toy.assert_right()


@pytest.mark.parametrize("size", [256, 512, 1024, 2048, 2880])
def test_the_buckets_are_pixarts(size):
    table = json.loads((ROOT / "tests/data/pixart_buckets.json").read_text())[str(size)]
    assert list(transforms.bucket_table(size).items()) == [
        (float(ratio), tuple(shape)) for ratio, shape in table.items()
    ]


@pytest.mark.parametrize(
    ("nodes", "host"), [("gpu[03-05,09],login1", "gpu03"), ("a,b", "a"), ("r[1-2]n[7,9]", "r1n7")]
)
def test_srun_meets_on_its_first_node(monkeypatch, nodes, host):
    step = {
        "STEP_NUM_TASKS": "4",
        "STEP_NUM_NODES": "2",
        "PROCID": "3",
        "LOCALID": "1",
        "STEP_NODELIST": nodes,
    }
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr("common.distributed._usable_cores", lambda: 12)
    ranks = Ranks.from_environment()
    assert (ranks.rank, ranks.count, ranks.local_rank, ranks.host, ranks.cores) == (3, 4, 1, host, 6)
