"""ShardDataset and its sampler, and ShardReader's ranks and warnings, on shards that webdataset wrote."""

import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

from datasets import BucketBatchSampler, ShardDataset, ShardReader, _ranks
from tests.shard_fixtures import numbers_in, sample, write, write_sizes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("max_length", [6, None])
def test_collated_items_are_the_readers_batch(tmp_path, max_length):
    write(tmp_path, [[sample(n) | {"cls": n, "json": b"{}"} for n in numbers] for numbers in ([0, 1], [2])])
    options = {"max_length": max_length, "members": ["json"]}
    data = ShardDataset(tmp_path, **options)
    [ours], [theirs] = (
        DataLoader(data, 3),
        ShardReader(tmp_path, 3, shuffle=False, **options),
    )
    assert [ours.pop(name) for name in ("key", "txt", "json")] == [
        theirs.pop(name) for name in ("key", "txt", "json")
    ]
    torch.testing.assert_close(ours, theirs)
    assert data[-1]["t5"].shape == (3, 3) and data[-1]["label"].shape == ()
    with pytest.raises(IndexError):
        data[3]


def test_the_noise_follows_torchs_seed_and_is_new_at_each_read(tmp_path):
    posterior = np.stack([np.full((40, 40), 3), np.full((40, 40), 0.5)]).astype(np.float16)
    write(tmp_path, [[sample(0) | {"latent.npy": posterior}]], scaling_factor=2, shift_factor=1)
    data = ShardDataset(str(tmp_path))
    torch.manual_seed(1)
    first, second = data[0]["latent"], data[0]["latent"]
    torch.manual_seed(1)
    assert data[0]["latent"].equal(first) and not first.equal(second)
    assert (float(first.mean()), float(first.std())) == pytest.approx((4, 1), abs=0.1)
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


def test_sums_and_subsets_need_no_collate_fn(tmp_path):
    for name, length in (("a", 6), ("b", 8)):
        (tmp_path / name).mkdir()
        write_sizes(tmp_path / name, [4], max_length=length)
    a, b = ShardDataset(tmp_path / "a"), ShardDataset(tmp_path / "b")
    for data, length in ((random_split(a, [3, 1])[0], 6), (a + b + a, 8), (Subset(b, [0, 3]) + a, 8)):
        [batch] = DataLoader(data, len(data), num_workers=length == 6)
        numbers = numbers_in([batch])
        assert batch["mask"].tolist() == [[int(n <= number % 4) for n in range(length)] for number in numbers]
        assert batch["t5"].equal(
            (batch["mask"] * torch.tensor(numbers)[:, None]).half()[..., None].expand(-1, -1, 3)
        )
    assert (a + b).collate([dict(a[0]), dict(a[3])])["t5"].shape == (2, 6, 3)


def test_an_item_takes_what_a_wrapper_adds_and_is_saved_as_plain_data(tmp_path):
    write_sizes(tmp_path, [2])
    items = list(data := ShardDataset(tmp_path))
    for item in items:
        item.update(weight=np.float32(2), more={"box": np.ones(4)})
    [batch] = DataLoader(items, 2)
    assert (batch["weight"].tolist(), batch["more"]["box"].shape, batch["t5"].shape[1]) == (
        [2, 2],
        (2, 4),
        300,
    )
    torch.save(data[1], tmp_path / "item.pt")
    assert torch.load(tmp_path / "item.pt", weights_only=True)["key"] == "in.dir/1"
    with pytest.raises(TypeError, match="Give the caches' paths"):
        ShardReader(data + data, 1)


def test_a_caption_is_cut_only_on_request(tmp_path):
    write(tmp_path, [[sample(0) | {"t5.npy": np.ones((441, 3), np.float16)}, sample(1)]])
    [batch] = ShardReader(tmp_path, 2, shuffle=False)  # This index does not say how long they may be.
    assert batch["mask"].sum(1).tolist() == [441, 2]


@pytest.mark.parametrize(("entries", "patch", "shape"), [(1, 1, (4, 6)), (2, 1, (2, 4, 6)), (8, 2, (4, 6))])
def test_unscale_gives_the_stored_mean(tmp_path, entries, patch, shape):
    rng = np.random.default_rng(0)
    mean, (scale, shift) = rng.normal(size=(2, *shape)).astype(np.float16), 1 + rng.random((2, entries))
    index = {"scaling_factor": scale.squeeze().tolist(), "shift_factor": shift.squeeze().tolist()}
    stored = [sample(n) | {"latent.npy": np.concatenate([mean, 0 * mean])} for n in range(2)]
    write(tmp_path, [stored], latent_patch=patch, **index)
    data, reader = ShardDataset(tmp_path), ShardReader(tmp_path, 2)
    [batch] = reader
    np.testing.assert_allclose((data + data).unscale(data[0]["latent"]), mean, atol=1e-5)
    np.testing.assert_allclose(reader.unscale(batch["latent"]), [mean, mean], atol=1e-5)
    assert data.unscale(batch["latent"].bfloat16()).dtype == torch.bfloat16


def test_data_sets_of_other_models_do_not_mix(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_sizes(tmp_path / name, [2], made_from={"vae": name, "t5": "same"})
    a, b = ShardDataset(tmp_path / "a"), ShardDataset(tmp_path / "b")
    for mix in (
        lambda: a + a + b,
        lambda: BucketBatchSampler(Subset(a, [0]) + b, 1),
        lambda: list(DataLoader(ConcatDataset([a, b]), 4)),
    ):
        with pytest.raises(ValueError, match="/a and .*/b are from different models.* their vae differ"):
            mix()
    assert len(a + ShardDataset(tmp_path / "b", allow_other_models=True)) == 4


@pytest.mark.parametrize("shape", [(4, 8, 2, 2), (3, 8, 2, 2), (8, 4)])
def test_augmentations_are_not_taken_for_a_clip(tmp_path, shape):
    views = np.random.default_rng(0).normal(size=shape).astype(np.float16)
    views[:, 4:] = 0.5
    write(tmp_path, [[sample(0) | {"latent.npy": views}]])
    with pytest.raises(ValueError, match="is not a mean and then a std"):
        ShardDataset(tmp_path)


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_validation_set_is_stable_and_each_of_its_samples_counts_once(tmp_path, ranks):
    noisy = np.ones((2, 2, 2), np.float16)
    write(tmp_path, [[sample(n) | {"latent.npy": noisy} for n in range(40)]])
    torch.save({"prompt_embed": torch.ones(1, 1, 3), "prompt_attention_mask": torch.ones(1, 1)}
               | {"pooled_prompt_embed": torch.ones(1, 2)}, tmp_path / "null.pt")  # fmt: skip
    data = ShardDataset(tmp_path, null_prompt=tmp_path / "null.pt", caption_dropout=1)
    train, validation = data.split(0.2)
    keys = [item["key"] for item in validation]
    assert sorted(keys + [item["key"] for item in train]) == sorted(item["key"] for item in data)
    assert (
        keys
        == [item["key"] for item in data.split(0.2)[1]]
        != [item["key"] for item in data.split(0.2, seed=1)[1]]
    )
    (tmp_path / "fewer").mkdir()
    write(tmp_path / "fewer", [[sample(n) for n in range(40) if f"in.dir/{n}" != keys[0]]])
    assert [item["key"] for item in ShardDataset(tmp_path / "fewer").split(0.2)[1]] == keys[1:]
    assert train[0]["txt"] == "" and not train[0]["latent"].equal(train[0]["latent"])
    for make in (
        lambda **on: DataLoader(validation, batch_sampler=BucketBatchSampler(validation, 2, **on)),
        lambda **on: ShardReader(validation, 2, **on),
    ):
        loaders = [make(rank=rank, world_size=ranks) for rank in range(ranks)]
        assert [len(each) for each in loaders] == [len(list(each)) for each in loaders]
        batches = [batch for each in loaders for batch in each]
        assert sorted(key for batch in batches for key in batch["key"]) == sorted(keys)
        assert all(all(batch["txt"]) and batch["latent"].eq(1).all() for batch in batches)
    with pytest.raises(ValueError, match="holds out 40 of 40 samples"):
        data.split(7)
