"""ShardDataset under Lightning, Accelerate, torch's samplers and torchdata, in two processes."""

import json
from pathlib import Path

from tests.shard_runs import picture
from tests.support import TORCHRUN, execute, put


def test_ranks_take_equal_steps_on_different_samples_and_epochs_differ(shards):
    shards.photos(range(16))
    for number in range(0, 16, 4):
        put(shards.folder / f"photos/{number:04d}.png", picture(number, 16, 48))
    shards.latents("photos", "square"), shards.captions("photos")
    shards.latents("photos", "buckets", "--multi-scale", image_size=64)
    execute(*TORCHRUN, "--standalone", "--nproc-per-node=2", Path(__file__).with_name("trainers.py"), ".")
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == 9
    for way in first:
        for ours, theirs in zip(first[way], second[way], strict=True):
            keys = sorted(key for batch in ours + theirs for key in batch)
            assert len(ours) == len(theirs) == 4 and keys == [f"{n:04d}" for n in range(16)], way
        assert first[way][0] != first[way][1], way
    for way in ("DistributedSampler", "buckets"):
        assert first[f"resumed {way}"] == first[way]
