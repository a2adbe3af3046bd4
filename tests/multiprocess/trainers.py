"""Each rank reads ShardDataset in every way that docs/loaders.md names, and saves the keys that it got.

torchrun --nproc-per-node 2 tests/multiprocess/trainers.py FOLDER
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import lightning
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from datasets import BucketBatchSampler, ShardDataset, ShardReader

EPOCHS = range(2)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gain, self.keys = torch.nn.Parameter(torch.ones(())), [[] for _ in EPOCHS]

    def training_step(self, batch):
        self.keys[self.current_epoch].append(batch["key"])
        return (self.gain * batch["latent"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=len(EPOCHS), **quiet, **options
    )
    trainer.fit(model := Model(), loader)
    return model.keys


def passes(loader, sampler=None):
    return [(sampler and sampler.set_epoch(epoch)) or [batch["key"] for batch in loader] for epoch in EPOCHS]


def resumed(make_loader, make_sampler):
    """Each pass is stopped after two batches, and a new loader finishes it."""
    keys = []
    for epoch in EPOCHS:
        samplers = make_sampler(), make_sampler()
        for sampler in samplers:
            sampler.set_epoch(epoch)
        first, second = map(make_loader, samplers)
        batches = iter(first)
        begun = [next(batches), next(batches)]
        second.load_state_dict(first.state_dict())
        keys.append([batch["key"] for batch in (*begun, *second)])
    return keys


def main(folder):
    even, mixed = (ShardDataset([folder / name, folder / "text"]) for name in ("square", "buckets"))
    # These are made before the process group, and without the launcher's variables, as under Lightning.
    launcher = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
    early_sampler, early_reader = BucketBatchSampler(mixed, 2), ShardReader(folder / "square", 2)
    os.environ.update(launcher)

    def plain(kind=DataLoader, **options):
        return kind(even, 2, collate_fn=even.collate, **options)

    def in_buckets(sampler, kind=DataLoader, **options):
        return kind(mixed, batch_sampler=sampler, collate_fn=mixed.collate, **options)

    accelerator, sampler = Accelerator(cpu=True), BucketBatchSampler(mixed, 2)
    spread = DistributedSampler(even)
    found = {
        "DistributedSampler": passes(plain(sampler=spread), spread),
        "prepare": passes(accelerator.prepare(plain(shuffle=True))),
        "buckets": passes(in_buckets(sampler, num_workers=1), sampler),
        "resumed DistributedSampler": resumed(
            lambda each: plain(StatefulDataLoader, sampler=each), lambda: DistributedSampler(even)
        ),
        "resumed buckets": resumed(
            lambda each: in_buckets(each, StatefulDataLoader, num_workers=1),
            lambda: BucketBatchSampler(mixed, 2),
        ),
        "Lightning": fit(plain(shuffle=True)),
        "Lightning, buckets": fit(in_buckets(BucketBatchSampler(mixed, 2))),
        "Lightning, own buckets": fit(in_buckets(early_sampler), use_distributed_sampler=False),
        "ShardReader": passes(DataLoader(early_reader, None, num_workers=1), early_reader),
    }
    with pytest.warns(UserWarning, match="both split the batches"):
        list(accelerator.prepare(in_buckets(BucketBatchSampler(mixed, 2, drop_last=True))))
    (folder / f"{accelerator.process_index}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
