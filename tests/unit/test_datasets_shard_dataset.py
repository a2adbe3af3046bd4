"""ShardDataset and its sampler, and ShardReader's ranks and warnings, on shards that webdataset wrote."""

import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, random_split

from datasets import BucketBatchSampler, ShardDataset, ShardReader, _ranks
from tests.shard_fixtures import numbers_in, read_as_workers, sample, write, write_sizes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("max_length", [6, None])
def test_collated_items_are_the_readers_batch(tmp_path, max_length):
    write(tmp_path, [[sample(n) | {"cls": n, "json": b"{}"} for n in numbers] for numbers in ([0, 1], [2])])
    options = {"max_length": max_length, "members": ["json"]}
    data = ShardDataset(tmp_path, **options)
    [ours], [theirs] = (
        DataLoader(data, 3, collate_fn=data.collate),
        ShardReader(tmp_path, 3, shuffle=False, **options),
    )
    assert [ours.pop(name) for name in ("key", "txt", "json")] == [
        theirs.pop(name) for name in ("key", "txt", "json")
    ]
    torch.testing.assert_close(ours, theirs)
    assert data[-1]["t5"].shape == (3, 3) and data[-1]["label"].shape == ()
    with pytest.raises(IndexError):
        data[3]


def test_the_noise_is_torchs_and_new_at_each_read(tmp_path):
    posterior = np.stack([np.full((40, 40), 3), np.full((40, 40), 0.5)]).astype(np.float16)
    write(tmp_path, [[sample(0) | {"latent.npy": posterior}]], scaling_factor=2, shift_factor=1)
    data = ShardDataset(str(tmp_path))
    torch.manual_seed(1)
    first, second = data[0]["latent"], data[0]["latent"]
    torch.manual_seed(1)
    torch.testing.assert_close(first, (3 + 0.5 * torch.randn(1, 40, 40) - 1) * 2)
    assert not first.equal(second)
    assert ShardDataset(tmp_path, sample=False)[0]["latent"].unique().tolist() == [4]


def test_the_sampler_takes_sums_and_subsets_and_yields_every_sample(tmp_path):
    for name, shape_of in (("a", lambda n: (2, 2 + n % 3)), ("b", lambda n: (2, 3 + n % 3))):
        (tmp_path / name).mkdir()
        write_sizes(tmp_path / name, [7, 6], shape_of)
    a, b = ShardDataset(tmp_path / "a"), ShardDataset(tmp_path / "b")
    train, _ = random_split(a + b + Subset(a, [-1, 0, 0]), [24, 5])
    for data in (a + b, train, Subset(train, range(3, 20)) + b):
        batches = list(BucketBatchSampler(data, 4))
        assert sorted(index for batch in batches for index in batch) == list(range(len(data)))
        assert sum(len(batch) < 4 for batch in batches) <= 4  # one for each shape
        for batch in batches:
            assert len(a.collate([data[index] for index in batch])["latent"]) == len(batch)
    with pytest.raises(ValueError, match="Use a BucketBatchSampler"):
        a.collate([a[0], a[1]])
    with pytest.raises(ValueError, match="This list has no ratio_index"):
        len(BucketBatchSampler([1], 1))


def test_it_goes_to_a_spawned_worker_whole(shards):
    shards.photos(range(4))
    shards.latents("photos"), shards.captions("photos")
    data = ShardDataset(["latents", "text"], sample=False)
    assert pickle.loads(pickle.dumps(data))[3]["latent"].equal(data[3]["latent"])


LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1": [2, 3],
    "SLURM_NTASKS=2 SLURM_PROCID=0": [0, 1, 2, 3],  # the batch script's own process
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_PTY_PORT=1": [0, 1, 2, 3],
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 RANK=2 WORLD_SIZE=4": [2],
    "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2": [2, 3],
    "LOCAL_RANK=1 NODE_RANK=1 LOCAL_WORLD_SIZE=2 WORLD_SIZE=4": [3],
}


@pytest.mark.parametrize("variables", LAUNCHERS)
def test_the_reader_takes_its_rank_when_a_pass_starts(tmp_path, monkeypatch, variables):
    write_sizes(tmp_path, [4])
    reader = ShardReader(tmp_path, 1, shuffle=False)
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
    assert numbers_in(reader) == LAUNCHERS[variables]


def test_a_rank_that_the_variables_do_not_tell_is_not_guessed(tmp_path, monkeypatch):
    write_sizes(tmp_path, [4])
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "1", "NODE_RANK": "1", "WORLD_SIZE": "4"})
    reader = ShardReader(tmp_path, 1)  # its process group may still come
    with pytest.raises(ValueError, match="pass rank="):
        list(reader)


def test_a_spawned_worker_has_the_rank_of_its_parents_group(tmp_path, monkeypatch):
    write_sizes(tmp_path, [4])
    with monkeypatch.context() as parent:
        parent.setattr(_ranks, "_from_group", lambda: (1, 2))
        copy = pickle.loads(pickle.dumps(ShardReader(tmp_path, 1, shuffle=False)))
    assert copy.world_size == 1
    monkeypatch.setattr(_ranks, "get_worker_info", lambda: True)
    assert numbers_in(copy) == [2, 3]


def test_a_second_pass_without_set_epoch_is_warned_of(tmp_path, monkeypatch):
    write_sizes(tmp_path, [8])
    reader, in_order = ShardReader(tmp_path, 2), ShardReader(tmp_path, 2, shuffle=False)
    for epoch in (0, 1, 1):
        reader.set_epoch(epoch)
        list(read_as_workers(reader, 2, monkeypatch)), list(in_order)
    with pytest.warns(UserWarning, match="repeats the order and the noise"):
        list(read_as_workers(reader, 2, monkeypatch))


@pytest.mark.parametrize(
    ("label_of", "buffer", "is_warned"),
    [
        (lambda n: n // 100, 30, True),
        (lambda n: n // 300, 30, True),
        (lambda n: n // 100, 600, False),
        (lambda n: n * n // 7 % 6, 2, False),
        (lambda n: 0, 30, False),
    ],
)
def test_classes_that_the_buffer_cannot_mix_are_warned_of(tmp_path, label_of, buffer, is_warned):
    write(tmp_path, [[{"__key__": str(n), "x.npy": np.ones(1), "cls": label_of(n)} for n in range(600)]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(ShardReader(tmp_path, 20, shuffle_buffer=buffer))
    assert ["sorted by class" in str(each.message) for each in caught] == [True] * is_warned
