"""The loaders of shards under plain torch, Accelerate, Lightning and torchdata, in two processes."""

import json
from collections import Counter
from pathlib import Path

from datasets import ShardDataset
from tests.shard_runs import picture
from tests.support import TORCHRUN, execute, put


def keys_of(batches):
    return [[key for key, _ in batch] for batch in batches]


def test_each_epoch_has_every_sample_once_in_a_new_order_with_new_noise(shards):
    shards.photos(range(16))
    for number in range(0, 16, 4):
        put(shards.folder / f"photos/{number:04d}.png", picture(number, 16, 48))
    shards.latents("photos", "square"), shards.captions("photos")
    shards.latents("photos", "buckets", "--multi-scale", image_size=64)
    execute(*TORCHRUN, "--standalone", "--nproc-per-node=2", Path(__file__).with_name("trainers.py"), ".")
    (first, validated), (second, more) = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == 22
    for way in first:
        assert len(first[way]) == len(second[way]) == 12, way
        epochs = [first[way][step : step + 4] + second[way][step : step + 4] for step in (0, 4, 8)]
        for epoch in epochs:
            assert sorted(key for batch in epoch for key, _ in batch) == [f"{n:04d}" for n in range(16)], way
        assert len({str(keys_of(epoch)) for epoch in epochs}) == 3, way
        assert len({tuple(sample) for epoch in epochs for batch in epoch for sample in batch}) == 48, way
        if way.startswith("buckets"):
            assert keys_of(first[way]) == keys_of(first["buckets"]), way
        if way.startswith("reader"):
            assert first[way] == first["reader"], way
    for ours, theirs in zip(validated, more, strict=True):  # the same values in each of three epochs
        assert list(Counter(map(tuple, ours + theirs)).values()) == [3] * len(
            ShardDataset("buckets").split(0.3)[1]
        )
