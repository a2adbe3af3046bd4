import json
import random
import tarfile
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader

from datasets import ShardReader, _shard_samples, shard_reader


def sample(number, shape=(2, 2)):
    """Every value equals `number`, and the caption has 1 to 4 tokens."""
    return {
        "__key__": f"in.dir/{number}",
        "latent.npy": np.stack([np.full(shape, number), np.zeros(shape)]).astype(np.float16),
        "t5.npy": np.full((number % 4 + 1, 3), number, np.float16),
        "pooled.npy": np.full(2, number, np.float16),
        "txt": f"café {number}",
    }


def write(root, shards, **index):
    for number, samples in enumerate(shards):
        with webdataset.TarWriter(str(root / f"{number:05}.tar")) as tar:
            for each in samples:
                tar.write(each)
    listed = [{"name": f"{number:05}.tar", "samples": len(samples)} for number, samples in enumerate(shards)]
    index = {"format_version": 1, "complete": True, "scaling_factor": 1, "shift_factor": 0, **index}
    index = {"shards": listed} | {key: value for key, value in index.items() if value is not ...}
    (root / "index.json").write_text(json.dumps(index))


def write_sizes(root, sizes, shape_of=lambda number: (2, 2), **index):
    numbers = iter(range(sum(sizes)))
    write(root, [[sample(n := next(numbers), shape_of(n)) for _ in range(size)] for size in sizes], **index)


def numbers_in(batches):
    return [int(key.split("/")[1]) for batch in batches for key in batch["key"]]


def read_as_workers(reader, workers, monkeypatch):
    for worker in range(workers):
        info = SimpleNamespace(id=worker, num_workers=workers)
        monkeypatch.setattr(shard_reader, "get_worker_info", lambda info=info: info)
        yield from reader


def test_a_batch_keeps_each_samples_members_together(tmp_path):
    write(
        tmp_path,
        [[sample(1) | {"json": {"a": 1}, "cls": 7}, sample(3) | {"txt": "café 3\r\n".encode("utf-16")}]],
    )
    (batch,) = ShardReader(tmp_path, 2, shuffle=False, max_length=5, members=["json"])
    assert (batch["key"], batch["txt"]) == (["in.dir/1", "in.dir/3"], ["café 1", "café 3"])
    assert (json.loads(batch["json"][0]), batch["json"][1]) == ({"a": 1}, None)
    torch.testing.assert_close(batch["latent"], torch.tensor([1.0, 3.0]).view(2, 1, 1, 1).expand(2, 1, 2, 2))
    torch.testing.assert_close(batch["mask"], torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]]))
    torch.testing.assert_close(batch["t5"][:, :, 2], torch.tensor([[1, 1, 0, 0, 0], [3, 3, 3, 3, 0]]).half())
    assert batch["pooled"].tolist() == [[1, 1], [3, 3]]
    assert next(iter(ShardReader(tmp_path, 2, max_length=None)))["t5"].shape == (2, 4, 3)
    with pytest.warns(UserWarning, match="max_length=3"):
        (batch,) = ShardReader(tmp_path, 2, shuffle=False, max_length=3)
    assert batch["mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


def test_latent_only_and_text_only_shards(tmp_path):
    write(tmp_path, [[{key: sample(1)[key] for key in ("__key__", "latent.npy")}]])
    assert next(iter(ShardReader(tmp_path, 1))).keys() == {"key", "txt", "latent"}
    text = {key: sample(1)[key] for key in ("__key__", "t5.npy")} | {"jpg": b"left alone"}
    write(tmp_path, [[text]], scaling_factor=..., shift_factor=...)
    assert next(iter(ShardReader(tmp_path, 1))).keys() == {"key", "txt", "t5", "mask"}


@pytest.mark.parametrize(("entries", "patch"), [(1, 1), (2, 1), (8, 2)])
def test_latents_are_shifted_then_scaled(tmp_path, entries, patch):
    rng = np.random.default_rng(0)
    mean, (scale, shift) = rng.normal(size=(2, 4, 6)).astype(np.float16), rng.normal(size=(2, entries))
    index = {"scaling_factor": scale.squeeze().tolist(), "shift_factor": shift.squeeze().tolist()}
    write(
        tmp_path,
        [[sample(0) | {"latent.npy": np.concatenate([mean, 0 * mean])}]],
        latent_patch=patch,
        **index,
    )
    (batch,) = ShardReader(tmp_path, 1)
    for (c, y, x), value in np.ndenumerate(mean):
        entry = {1: 0, 2: c, 8: 4 * c + 2 * (y % 2) + x % 2}[entries]
        assert float(batch["latent"][0, c, y, x]) == pytest.approx(
            (value - shift[entry]) * scale[entry], abs=1e-5
        )


def test_noise_has_the_stored_spread_and_differs_between_ranks_and_epochs(tmp_path):
    moments = np.stack([np.full((64, 64), 3), np.full((64, 64), 2)]).astype(np.float16)
    write(tmp_path, [[sample(n) | {"latent.npy": moments} for n in range(2)]], scaling_factor=0.5)

    def latent(rank, epoch):
        reader = ShardReader(tmp_path, 1, shuffle=False, rank=rank, world_size=2)
        reader.set_epoch(epoch)
        return next(iter(reader))["latent"]

    first = latent(0, 0)
    assert (float(first.mean()), float(first.std())) == pytest.approx((1.5, 1), abs=0.06)
    assert [torch.equal(first, latent(*other)) for other in [(0, 0), (1, 0), (0, 1)]] == [True, False, False]


@pytest.mark.parametrize("seed", range(12))
def test_ranks_get_equal_shares_and_only_the_remainder_is_dropped(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(12, 25), 0] + [rng.randint(1, 9) for _ in range(rng.randint(0, 3))]
    write_sizes(tmp_path, sizes)
    batch_size, ranks, seen = rng.randint(1, 3), rng.randint(1, 4), []
    for rank in range(ranks):
        reader = ShardReader(tmp_path, batch_size, seed=seed, shuffle_buffer=4, rank=rank, world_size=ranks)
        batches = list(read_as_workers(reader, rng.randint(1, 5), monkeypatch))
        assert [len(batch["key"]) for batch in batches] == [batch_size] * len(reader)
        seen += numbers_in(batches)
    assert len(seen) == len(set(seen)) == sum(sizes) - sum(sizes) % (batch_size * ranks)


def test_mixed_shapes_give_every_rank_as_many_batches(tmp_path, monkeypatch):
    shapes = random.Random(0).choices([(2, 4), (4, 2), (2, 2)], [6, 3, 1], k=70)
    write_sizes(tmp_path, [50, 3, 17], shapes.__getitem__)
    seen = []
    for rank in range(2):
        batches = list(read_as_workers(ShardReader(tmp_path, 4, rank=rank, world_size=2), 2, monkeypatch))
        assert len(batches) == 8
        for batch in batches:
            assert {shapes[number] for number in numbers_in([batch])} == {batch["latent"].shape[2:]}
        seen += numbers_in(batches)
    assert len(seen) == len(set(seen)) >= 64 - 4 * 2 * 3  # 4 workers may each drop 2 groups of 3


def test_the_largest_unfilled_groups_make_up_the_count(tmp_path):
    widths = [1] * 2 + [2] * 7 + [3] * 2 + [4]
    write_sizes(tmp_path, [12], lambda number: (2, widths[number]))
    batches = [numbers_in([batch]) for batch in ShardReader(tmp_path, 4, shuffle=False)]
    assert batches == [[2, 3, 4, 5], [6, 7, 8], [0, 1]]


def test_the_order_follows_the_seed_and_no_sample_is_always_left_over(tmp_path):
    write_sizes(tmp_path, [7])

    def order(epoch=0, **options):
        reader = ShardReader(tmp_path, 4, **options)
        reader.set_epoch(epoch)
        return numbers_in(reader)

    assert order() == order() != order(seed=1)
    assert order(shuffle=False, epoch=3) == [0, 1, 2, 3]
    assert {number for epoch in range(12) for number in order(epoch)} == set(range(7))


@pytest.mark.parametrize(("start_method", "workers"), [("fork", 2), ("spawn", 1)])
def test_set_epoch_reaches_persistent_workers(tmp_path, start_method, workers):
    write_sizes(tmp_path, [9, 3])
    reader = ShardReader(tmp_path, 2)
    options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": start_method}
    loader, orders = DataLoader(reader, batch_size=None, **options), []
    for epoch in (0, 1, 0):
        reader.set_epoch(epoch)
        orders.append(numbers_in(loader))
    assert orders[0] == orders[2] != orders[1]
    assert (len(loader), sorted(orders[1])) == (6, list(range(12)))


def test_only_the_buffer_and_a_batch_are_held(tmp_path, monkeypatch):
    write_sizes(tmp_path, [60])
    loaded, load = [], _shard_samples.load_npy

    def watched(file):
        loaded.append(weakref.ref(tensor := load(file)))
        return tensor

    monkeypatch.setattr(_shard_samples, "load_npy", watched)
    held = [sum(ref() is not None for ref in loaded) for _ in ShardReader(tmp_path, 2, shuffle_buffer=5)]
    assert 3 * 5 <= max(held) <= 3 * (5 + 2 + 1)  # three arrays a sample


def test_the_rank_comes_from_the_launcher(tmp_path, monkeypatch):
    write_sizes(tmp_path, [4])
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert numbers_in(ShardReader(tmp_path, 1, shuffle=False)) == [2, 3]
    with pytest.raises(ValueError, match="4 samples: too few"):
        ShardReader(tmp_path, 3)
    with pytest.raises(ValueError, match="rank must be"):
        ShardReader(tmp_path, 1, rank=2)


def test_the_index_is_checked(tmp_path):
    write_sizes(tmp_path, [2], complete=False)
    with pytest.warns(UserWarning, match="index.json is not complete"):
        ShardReader(tmp_path, 1)
    write_sizes(tmp_path, [2], format_version=2)
    with pytest.raises(ValueError, match="format_version 2"):
        ShardReader(tmp_path, 1)
    write_sizes(tmp_path, [2], scaling_factor=...)
    with pytest.raises(ValueError, match="no scaling_factor"):
        list(ShardReader(tmp_path, 1))
    (tmp_path / "00000.tar").unlink()
    with pytest.raises(FileNotFoundError, match="00000.tar"):
        ShardReader(tmp_path, 1)


@pytest.mark.parametrize("member", [4, 7])
@pytest.mark.parametrize("cut_at", ["offset", "offset_data"])
def test_a_shard_cut_short_is_named(tmp_path, member, cut_at):
    write_sizes(tmp_path, [3])
    path = tmp_path / "00000.tar"
    with tarfile.open(path) as tar:
        length = getattr(tar.getmembers()[member], cut_at)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(OSError, match="00000.tar"):
        list(ShardReader(tmp_path, 3, shuffle=False))


def test_a_sample_that_lacks_a_feature_is_named(tmp_path):
    write(tmp_path, [[sample(0), {key: value for key, value in sample(1).items() if key != "t5.npy"}]])
    with pytest.raises(ValueError, match="00000.tar has no in.dir/1.t5.npy"):
        list(ShardReader(tmp_path, 2))
