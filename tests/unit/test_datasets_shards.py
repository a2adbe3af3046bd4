import io
import json
import random
import tarfile
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

from datasets import ShardReader
from tests.shard_fixtures import numbers_in, read_as_workers, sample, write, write_sizes

pytestmark = pytest.mark.filterwarnings("ignore:.*leaves out")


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
        assert len(batches) == sum(-(-count // 4) for count in Counter(shapes).values()) // 2
        for batch in batches:
            assert {shapes[number] for number in numbers_in([batch])} == {batch["latent"].shape[2:]}
        seen += numbers_in(batches)
    assert len(seen) == len(set(seen)) >= 70 - 4  # One batch may be left over.


def test_short_batches_stay_if_there_are_several_shapes(tmp_path):
    widths = [1] * 2 + [2] * 7 + [3] * 2 + [4]
    write_sizes(tmp_path, [12], lambda number: (2, widths[number]))
    batches = [numbers_in([batch]) for batch in ShardReader(tmp_path, 4, shuffle=False)]
    assert batches == [[0, 1], [2, 3, 4, 5], [6, 7, 8], [9, 10], [11]]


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


def test_the_shuffle_buffer_holds_no_data(tmp_path):
    clip = np.zeros((2, 4, 128, 128), np.float16)
    write(tmp_path, [[sample(n) | {"latent.npy": clip} for n in range(40)]])
    tracemalloc.start()
    try:
        assert sum(1 for _ in ShardReader(tmp_path, 2, max_length=4)) == 20
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2 * clip.nbytes < peak < 8 * clip.nbytes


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
    with pytest.raises(ValueError, match="is not ready.*allow_partial=True"):
        ShardReader(tmp_path, 1)
    assert len(ShardReader(tmp_path, 1, allow_partial=True)) == 2
    write_sizes(tmp_path, [2], format_version=2)
    with pytest.raises(ValueError, match="format_version 2"):
        ShardReader(tmp_path, 1)
    write_sizes(tmp_path, [2], scaling_factor=...)
    with pytest.raises(ValueError, match="no scaling_factor"):
        list(ShardReader(tmp_path, 1))
    (tmp_path / "00000.tar").unlink()
    with pytest.raises(FileNotFoundError, match="00000.tar"):
        ShardReader(tmp_path, 1)


@pytest.mark.parametrize("member", [4, 7, 11])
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


def test_a_shard_replaced_while_it_is_read_is_named(tmp_path):
    write_sizes(tmp_path, [4])
    batches = iter(ShardReader(tmp_path, 1))
    next(batches)
    write_sizes(tmp_path, [4], lambda _: (64, 64))
    with pytest.raises(OSError, match="00000.tar.*has changed"):
        next(batches)


@pytest.mark.parametrize("suffix", ["latent.npy", "t5.npy", "prompt.safetensors"])
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda _: b"text", lambda _: b""])
def test_a_damaged_member_is_named(tmp_path, suffix, damage):
    array = io.BytesIO()
    np.save(array, np.ones((2, 2, 2), np.float16))
    sound = array.getvalue() if suffix.endswith("npy") else prompt(1, 2, "longest")
    write(tmp_path, [[sample(0) | {suffix: damage(sound)}]])
    with pytest.raises(OSError, match=f"00000.tar.*in.dir/0.{suffix}"):
        list(ShardReader(tmp_path, 1))


def test_a_transposed_array_keeps_its_values(tmp_path):
    rows = np.arange(6, dtype=np.float16).reshape(3, 2).T
    write(tmp_path, [[sample(0) | {"t5.npy": rows}]])
    assert next(iter(ShardReader(tmp_path, 1, max_length=None)))["t5"][0].tolist() == rows.tolist()


def test_labels_come_from_cls(tmp_path):
    write(tmp_path, [[sample(0) | {"cls": 7}, sample(1) | {"cls": b"999\r\n"}]])
    (batch,) = ShardReader(tmp_path, 2, shuffle=False, members=["cls"])
    torch.testing.assert_close(batch["label"], torch.tensor([7, 999]))
    assert batch["cls"] == [b"7", b"999\r\n"]


@pytest.mark.parametrize("size", [1, 2])
def test_a_sample_without_a_number_has_the_label_minus_one(tmp_path, size):
    write(tmp_path, [[sample(0) | {"cls": 7}, sample(1), sample(2) | {"cls": b"tabby"}, sample(3)]])
    with pytest.warns(UserWarning, match="A .cls is no number"):
        labels = [batch["label"] for batch in ShardReader(tmp_path, size, shuffle=False)]
    assert torch.cat(labels).tolist() == [7, -1, -1, -1]
    (batch,) = ShardReader(tmp_path, 4, shuffle=False, members=["cls"])
    assert batch["cls"] == [b"7", None, b"tabby", None]


@pytest.mark.parametrize("caption", ["café".encode("utf-8-sig"), "\ufeffcafé".encode("utf-16-be")])
def test_captions_with_a_mark_and_upper_case_suffixes_are_read(tmp_path, caption):
    stored = {name: value for name, value in sample(0).items() if name != "txt"}
    write(tmp_path, [[stored | {"TXT": caption, "JSON": b"{}", "CLS": b"3"}]])
    (batch,) = ShardReader(tmp_path, 1, members=["JSON", "json"])
    assert (batch["txt"], batch["JSON"], batch["json"], batch["label"]) == (["café"], [b"{}"], [b"{}"], 3)


@pytest.mark.parametrize(
    "caption", ["café".encode("cp1252"), "a cat".encode("utf-16-le"), "一只猫".encode("utf-16-le")]
)
def test_a_caption_in_another_encoding_is_named(tmp_path, caption):
    write(tmp_path, [[sample(0) | {"txt": caption}]])
    with pytest.raises(OSError, match="00000.tar.*in.dir/0.txt is neither UTF-8"):
        list(ShardReader(tmp_path, 1))
    assert next(iter(ShardReader(tmp_path, 1, members=["txt"])))["txt"] == [caption]


def test_clips_are_batched_by_shape_and_scaled_by_channel(tmp_path):
    rng = np.random.default_rng(0)
    means = [rng.normal(size=(3, frames, 2, 4)).astype(np.float16) for frames in (3, 1, 3, 1)]
    clips = [sample(n) | {"latent.npy": np.concatenate([mean, 0 * mean])} for n, mean in enumerate(means)]
    scale, shift = rng.normal(size=(2, 3, 1, 1, 1))
    factors = {"scaling_factor": scale.ravel().tolist(), "shift_factor": shift.ravel().tolist()}
    write(tmp_path, [clips], made_from={"vae": "abc"}, **factors)
    batches = list(ShardReader(tmp_path, 2, shuffle=False))
    assert numbers_in(batches) == [0, 2, 1, 3]
    for batch in batches:
        expected = [(means[number] - shift) * scale for number in numbers_in([batch])]
        np.testing.assert_allclose(batch["latent"], expected, atol=1e-5)


def prompt(value, rows, padding=None):
    tensors = {
        "prompt_embeds": torch.full((rows, 3), value).bfloat16(),
        "pooled_prompt_embeds": torch.ones(2),
    }
    return safetensors.torch.save(tensors, padding and {"padding": json.dumps({"prompt_embeds": padding})})


def test_prompts_are_padded_into_the_batch(tmp_path):
    write(tmp_path, [[{"__key__": f"a/{n}", "prompt.safetensors": prompt(n, n, 3)} for n in (1, 2)]])
    (batch,) = ShardReader(tmp_path, 2, shuffle=False)
    assert batch.keys() == {"key", "txt", "prompt_embeds", "pooled_prompt_embeds"}
    assert batch["prompt_embeds"].dtype == torch.bfloat16
    assert batch["prompt_embeds"][:, :, 0].tolist() == [[1, 0, 0], [2, 2, 0]]


def test_prompts_that_cannot_be_padded_are_batched_by_shape(tmp_path):
    write(tmp_path, [[sample(n) | {"prompt.safetensors": prompt(n, n % 2 + 1)} for n in range(4)]])
    batches = list(ShardReader(tmp_path, 2, shuffle=False))
    assert [batch["prompt_embeds"][:, :, 0].tolist() for batch in batches] == [[[0], [2]], [[1, 1], [3, 3]]]
