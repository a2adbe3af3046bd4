"""Whole passes of ShardReader: every sample, what is left out, and resuming."""

import copy
import json
import math
import multiprocessing
import pickle
import random
import traceback
import warnings
from collections import Counter
from functools import partial
from itertools import chain, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks._shard_caches import npy, write_cache
from datasets import BucketBatchSampler, ShardDataset, ShardReader, _epochs
from tests.shard_fixtures import numbers_in, read_as_workers, sample, write, write_sizes
from tests.support import put

pytestmark = pytest.mark.filterwarnings("ignore:.*(leaves out|set_vital|will create)")


@pytest.fixture
def stateful_loader():
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return lambda reader, workers, **options: loader(reader, batch_size=None, num_workers=workers, **options)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """41 samples of three shapes, whose latents are pure noise."""
    root, widths = tmp_path_factory.mktemp("noisy"), random.Random(0).choices([1, 2, 3], [6, 3, 1], k=41)
    moments = [np.stack([np.zeros((2, width)), np.ones((2, width))]).astype(np.float16) for width in widths]
    samples = [sample(n) | {"latent.npy": each} for n, each in enumerate(moments)]
    write(root, [samples[:20], samples[20:23], samples[23:]])
    return root


def reader_of(root, epoch=None, **options):
    reader = ShardReader(root, **{"batch_size": 3, "shuffle_buffer": 5, "max_length": 4, **options})
    if epoch is not None:
        reader.set_epoch(epoch)
    return reader


def contents(batches):
    return [(batch["key"], batch["latent"].tolist()) for batch in batches]


@pytest.mark.parametrize("seed", range(20))
def test_without_drop_last_every_sample_comes_and_ranks_get_as_many_batches(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 20), 0] + [rng.randint(1, 9) for _ in range(rng.randint(0, 3))]
    shapes = rng.choices([(2, 4), (4, 2), (2, 2)], [6, 3, 1], k=sum(sizes))
    write_sizes(tmp_path, sizes, shapes.__getitem__)
    size, ranks, batches = rng.randint(1, 8), rng.randint(1, 5), []
    fewest = sum(math.ceil(count / size) for count in Counter(shapes).values())
    options = {"batch_size": size, "shuffle": seed % 4 > 0, "world_size": ranks, "drop_last": False}
    for rank in range(ranks):
        reader = reader_of(tmp_path, epoch=seed, rank=rank, **options)
        mine = list(read_as_workers(reader, rng.randint(1, 4), monkeypatch))
        assert len(mine) == len(reader) == math.ceil(fewest / ranks)
        batches += mine
    for batch in batches:
        assert batch["latent"][:, 0, 0, 0].tolist() == numbers_in([batch])
        assert {shapes[number] for number in numbers_in([batch])} == {batch["latent"].shape[2:]}
    assert set(numbers_in(batches)) == set(range(sum(sizes)))
    assert len(numbers_in(batches)) <= sum(sizes) + (len(batches) - fewest) * size


def test_each_pass_is_a_new_epoch_unless_one_is_chosen(noisy):
    data = ShardDataset(noisy, sample=False)
    for make in (lambda: reader_of(noisy), lambda: BucketBatchSampler(data, 3)):

        def read(source):
            return contents(source) if isinstance(source, ShardReader) else list(source)

        def chosen(epoch, make=make):
            (source := make()).set_epoch(epoch)
            return read(source)

        source = make()
        assert [read(source), read(source)] == [chosen(0), chosen(1)]
        next(iter(source))  # A loop that ends its epochs early must not get the same start each time.
        assert read(source) == chosen(3) != chosen(0)
        source.set_epoch(1)
        assert [read(source), read(source)] == [chosen(1), chosen(2)]


def test_any_number_of_workers_gives_the_same_epochs(noisy):
    reader = reader_of(noisy)
    for epoch, workers in enumerate([1, 3, 0, 2]):
        loader = DataLoader(reader, batch_size=None, num_workers=workers)
        assert contents(loader) == contents(reader_of(noisy, epoch))


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_are_forked_from_one_process_count_their_own_epochs(noisy, tmp_path, workers):
    def rank():
        put(tmp_path / "seen.json", json.dumps([numbers_in(loader) for _ in range(2)]))

    loader = DataLoader(reader_of(noisy, epoch=3), batch_size=None, num_workers=workers)
    for _ in range(2):
        (process := multiprocessing.get_context("fork").Process(target=rank)).start()
        process.join()
        assert json.loads((tmp_path / "seen.json").read_text()) == [
            numbers_in(reader_of(noisy, n)) for n in (3, 4)
        ]
        (tmp_path / "seen.json").unlink()


def test_a_worker_that_missed_a_pass_stops_the_next(noisy, monkeypatch):
    reader = reader_of(noisy)
    next(read_as_workers(reader, 2, monkeypatch))
    with pytest.raises(RuntimeError, match="workers are in different epochs"):
        list(read_as_workers(reader, 2, monkeypatch))


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_rare_shape_has_the_same_chance(tmp_path, ranks):
    write_sizes(tmp_path, [30, 28], lambda number: (2, 8 if number in (3, 40) else 2))
    readers = [ShardReader(tmp_path, 8, max_length=4, rank=rank, world_size=ranks) for rank in range(ranks)]
    assert Counter(numbers_in(chain(*readers, *readers))) == dict.fromkeys(range(58), 2)
    readers = [ShardReader(tmp_path, 8, max_length=4, rank=rank, world_size=3) for rank in range(3)]
    seen = Counter(number for _ in range(20) for number in numbers_in(chain(*readers)))
    assert len(seen) == 58 and min(seen.values()) >= 8 and seen[3] < 20  # 15 are expected


def test_sorted_classes_mix_while_each_part_is_read_from_front_to_back(tmp_path):
    def members(number):
        return {"cls": b"%d" % (number // 1000), "x.npy": one}

    one = npy(np.ones(1))
    write_cache(tmp_path, 10_000, 1000, members)
    batches = list(islice(ShardReader(tmp_path, 32), 150))
    assert max(batch["label"].bincount().max() for batch in batches) < 14
    read = np.sort([int(key.split("/")[1]) for batch in batches for key in batch["key"]])
    assert 50 < (np.diff(read) > 32).sum() <= 62 + 10  # the streams, and the ends of the shards


def test_a_tar_without_a_table_takes_little_memory(tmp_path):
    def pickled_size(count):
        write(tmp_path, [[{"__key__": str(n), "t5.npy": np.ones((1, 1))} for n in range(count)]])
        return len(pickle.dumps(ShardReader(tmp_path, 2, drop_last=False)))

    assert pickled_size(220) - pickled_size(20) < 200 * 30


def test_the_warning_starts_above_two_percent(tmp_path):
    write_sizes(tmp_path, [50])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(numbers_in(ShardReader(tmp_path, 7))) == 49
    with pytest.warns(UserWarning, match="leaves out 2 of the 50 samples"):
        ShardReader(tmp_path, 4, rank=0, world_size=2)


def test_a_deep_copy_has_its_own_epoch_under_persistent_workers(noisy):
    original = reader_of(noisy)
    duplicate = copy.deepcopy(original)
    loader = DataLoader(duplicate, batch_size=None, num_workers=1, persistent_workers=True)
    first = contents(loader)
    duplicate.set_epoch(1)
    assert contents(loader) == contents(reader_of(noisy, epoch=1)) != first == contents(original)


@pytest.mark.parametrize("drop_last", [True, False])
def test_a_pass_resumes_from_every_step_in_its_own_epoch(noisy, drop_last):
    reader = reader_of(noisy, epoch=2, drop_last=drop_last)
    states, unbroken = [reader.state_dict()], []
    for batch in reader:
        unbroken += contents([batch])
        states.append(json.loads(json.dumps(reader.state_dict())))
    for step, state in enumerate(states):
        resumed = reader_of(noisy, drop_last=drop_last)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert contents(resumed) == unbroken[step:]
    resumed.set_epoch(2)
    assert contents(resumed) == unbroken


def test_set_epoch_keeps_a_loaded_state_only_for_its_epoch(noisy):
    reader = reader_of(noisy, epoch=2)
    next(iter(reader))
    for epoch, skipped in [(2, 1), (3, 0)]:
        resumed = reader_of(noisy)
        resumed.load_state_dict(reader.state_dict())
        resumed.set_epoch(epoch)
        assert contents(resumed) == contents(reader_of(noisy, epoch))[skipped:]


def test_what_was_served_is_not_decoded_again(tmp_path):
    write_sizes(tmp_path, [12])
    reader = reader_of(tmp_path)
    batches = iter(reader)
    served, state = numbers_in(islice(batches, 2)), reader.state_dict()
    rest = contents(batches)
    spoilt = set(served) - {0}  # The first sample is read when the cache is opened.
    write(tmp_path, [[sample(n) | ({"txt": b"\xff"} if n in spoilt else {}) for n in range(12)]])
    resumed = reader_of(tmp_path)
    resumed.load_state_dict(state)
    assert contents(resumed) == rest
    with pytest.raises(OSError, match="neither UTF-8"):
        resumed.set_epoch(0)
        list(resumed)


@pytest.mark.parametrize(
    ("workers", "rank", "drop_last", "persistent"),
    [(0, 0, True, False), (3, 0, True, True), (3, 1, True, False), (2, 0, False, False), (2, 1, False, True)],
)
def test_a_stateful_loader_resumes_twice_and_goes_on(
    noisy, stateful_loader, workers, rank, drop_last, persistent
):
    def start(state):
        reader = reader_of(noisy, epoch=1, rank=rank, world_size=2, drop_last=drop_last)
        loader = stateful_loader(reader, workers, persistent_workers=persistent)
        loader.load_state_dict(state)
        return loader

    def with_the_next_epoch(loader):
        batches = contents(loader)
        loader.dataset.set_epoch(2)
        return batches + contents(loader)

    broken, state = [], {}
    for steps in (2, 3):  # the second stop comes after one worker has ended
        loader = start(state)
        broken += contents(islice(loader, steps))
        state = copy.deepcopy(loader.state_dict())
    assert broken + with_the_next_epoch(start(state)) == with_the_next_epoch(start({}))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_saved_between_epochs_starts_the_next_one(noisy, stateful_loader, tmp_path, workers):
    loader = stateful_loader(reader_of(noisy, epoch=4), workers)
    ended = contents(loader)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    resumed = stateful_loader(reader_of(noisy), workers)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for each in (loader, resumed):
        each.dataset.set_epoch(5)
    assert contents(resumed) == contents(loader) != ended


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("steps", [2, None])
@pytest.mark.parametrize("is_older", [False, True])
def test_a_stateful_loader_resumes_a_sampler(noisy, workers, steps, is_older):
    """An older state has only torchdata's count of batches, and its program calls set_epoch."""
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    data = ShardDataset(noisy, sample=False)
    first, second = (
        stateful(data, batch_sampler=BucketBatchSampler(data, 3), num_workers=workers) for _ in "ab"
    )
    (sampler := BucketBatchSampler(data, 3)).set_epoch(4)
    expected = [index for _ in range(2) for batch in sampler for index in batch]
    first.batch_sampler.set_epoch(4)
    begun, state = numbers_in(islice(first, steps)), first.state_dict()
    if is_older:
        (state["_snapshot"]["_main_snapshot"] if workers else state)["_sampler_iter_state"] = None
        second.batch_sampler.set_epoch(4 if steps else 5)
    second.load_state_dict(state)
    assert begun + numbers_in(second) + (numbers_in(second) if steps else []) == expected


def test_an_older_state_of_workers_leaves_each_as_many_batches(noisy, monkeypatch):
    for worker, served, left in ((0, 4, 0), (1, 4, 1), (2, 5, 0)):  # Of 14 batches, they had 4, 5 and 5.
        monkeypatch.setattr(_epochs, "get_worker_info", partial(SimpleNamespace, id=worker, num_workers=3))
        reader = reader_of(noisy, drop_last=False)
        assert len(reader) == 14
        state = reader.state_dict() | {"epoch": 3, "served": served, "noise": ""}
        del state["skipped"]
        with pytest.warns(
            UserWarning, match="Epoch 3 goes on after the same number of batches, but in a new"
        ):
            reader.load_state_dict(state)
        assert len(list(reader)) == left


def test_a_prepared_loader_keeps_the_epoch_of_a_resumed_job(noisy):
    from accelerate.data_loader import prepare_data_loader

    data = ShardDataset(noisy, sample=False)
    sampler, reference, reader = BucketBatchSampler(data, 3), BucketBatchSampler(data, 3), reader_of(noisy, 2)
    sampler.set_epoch(2), reference.set_epoch(2)
    buckets = prepare_data_loader(DataLoader(data, batch_sampler=sampler))
    stream = prepare_data_loader(DataLoader(reader, None))
    with pytest.raises(RuntimeError, match="Do not give this DataLoader to prepare"):
        list(prepare_data_loader(DataLoader(reader, None), torch.device("cpu"), put_on_device=True))
    for epoch in (2, 3):
        assert numbers_in(buckets) == [index for batch in reference for index in batch]
        assert contents(stream) == contents(reader_of(noisy, epoch))


@pytest.mark.parametrize("workers", [1, 3])
def test_another_number_of_workers_is_refused(noisy, stateful_loader, workers):
    loader = stateful_loader(reader_of(noisy), 2)
    next(iter(loader))
    resumed = stateful_loader(reader_of(noisy), workers)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=f"num_workers=2, and now num_workers={workers}") as caught:
        iter(resumed)
    traceback.clear_frames(caught.tb)  # left to the garbage collector, each worker takes five seconds to end
    del loader


@pytest.mark.parametrize(
    "change", [{"world_size": 3}, {"rank": 1}, {"batch_size": 2}, {"seed": 1}, {"drop_last": False}]
)
def test_other_settings_are_refused_by_name(noisy, change):
    settings, ((name, value),) = {"rank": 0, "world_size": 2}, change.items()
    state = reader_of(noisy, **settings).state_dict()
    with pytest.raises(ValueError, match=f"now {name}={value}"):
        reader_of(noisy, **settings | change).load_state_dict(state)


def test_other_shards_are_refused(noisy, tmp_path):
    write_sizes(tmp_path, [41])
    with pytest.raises(ValueError, match="now shards="):
        reader_of(tmp_path).load_state_dict(reader_of(noisy).state_dict())


def test_a_plain_loaders_workers_cannot_be_saved_or_resumed(noisy, monkeypatch):
    reader = reader_of(noisy)
    state = reader.state_dict()
    next(iter(DataLoader(reader, batch_size=None, num_workers=1)))
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        reader.state_dict()
    reader.load_state_dict(state)
    with pytest.raises(ValueError, match="now num_workers=2"):
        next(read_as_workers(reader, 2, monkeypatch))
