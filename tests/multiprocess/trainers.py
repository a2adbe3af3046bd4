"""Training loops as people write them. Each rank saves the keys and the noise that it got in each epoch.

torchrun --nproc-per-node 2 tests/multiprocess/trainers.py FOLDER
"""

import json
import os
import sys
import warnings
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import lightning
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from datasets import BucketBatchSampler, ShardDataset, ShardReader

EPOCHS, STEPS = range(3), 4


def seen(batch):
    return [[key, float(latent.sum())] for key, latent in zip(batch["key"], batch["latent"], strict=True)]


class Model(lightning.LightningModule):
    def __init__(self, counts_steps):
        super().__init__()
        self.counts_steps = counts_steps
        self.gain, self.seen, self.validated = torch.nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch):
        self.seen.append(seen(batch))
        return (self.gain * batch["latent"]).square().mean()

    def validation_step(self, batch):
        self.validated += seen(batch)

    def configure_optimizers(self):
        if self.counts_steps:  # This starts the loader before the checkpoint has reached the loop.
            assert self.trainer.estimated_stepping_batches == len(EPOCHS) * STEPS
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, validation=None, resume=None, callbacks=(), counts_steps=False, **options):
    options |= dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options |= {
        "callbacks": list(callbacks),
        "enable_checkpointing": bool(callbacks),
        "num_sanity_val_steps": 0,
    }
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=len(EPOCHS), **options
    )
    trainer.fit(model := Model(counts_steps), loader, validation, ckpt_path=resume)
    return model


def under_lightning(name, folder, make_loader):
    """A whole run, and runs that go on from after an epoch, from within one, and from its last step."""
    saving = {"dirpath": folder / name, "save_top_k": -1}
    callbacks = [
        ModelCheckpoint(filename="{epoch}", **saving),
        ModelCheckpoint(filename="{step}", every_n_train_steps=1, **saving),
    ]
    found = {name: (whole := fit(make_loader(), callbacks=callbacks).seen)}
    for checkpoint, done, counts_steps in (
        ("epoch=1", 8, False),
        ("step=5", 5, False),
        ("step=6", 6, True),
        ("step=8", 8, False),
    ):
        rest = fit(make_loader(), resume=folder / name / f"{checkpoint}.ckpt", counts_steps=counts_steps).seen
        found[f"{name}, resumed at {checkpoint}"] = whole[:done] + rest
    return found


def passes(loader, sampler=None, epochs=EPOCHS):
    return [each for epoch in epochs for each in (sampler and sampler.set_epoch(epoch)) or map(seen, loader)]


def stateful(make_loader):
    """It stops within the second epoch, and nobody calls set_epoch."""
    first, second = make_loader(), make_loader()
    begun = [*map(seen, first), *map(seen, islice(first, 1))]
    second.load_state_dict(first.state_dict())
    return begun + passes(second, epochs=EPOCHS[1:])


def main(folder):
    warnings.filterwarnings("error", module="datasets")
    torch.manual_seed(0)
    even, mixed = (ShardDataset([folder / name, folder / "text"]) for name in ("square", "buckets"))
    # These are made before the process group, and without the launcher's variables, as under Lightning.
    launcher = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
    early_sampler, early_reader = BucketBatchSampler(mixed, 2), ShardReader(mixed, 2)
    os.environ.update(launcher)

    def buckets(sampler=None, kind=DataLoader, data=mixed, num_workers=1):
        return kind(data, batch_sampler=sampler or BucketBatchSampler(data, 2), num_workers=num_workers)

    def reader(kind=DataLoader, **options):
        return kind(ShardReader([folder / "buckets", folder / "text"], 2), None, num_workers=2, **options)

    accelerator, spread = Accelerator(cpu=True), DistributedSampler(even)
    found = {
        "DistributedSampler": passes(DataLoader(even, 2, sampler=spread), spread),
        "prepare": passes(accelerator.prepare(DataLoader(even, 2, shuffle=True, num_workers=1))),
        "Lightning": fit(DataLoader(even, 2, shuffle=True)).seen,
        "buckets": passes(buckets()),
        "buckets, set_epoch": passes(
            buckets(sampler := BucketBatchSampler(mixed, 2), num_workers=0), sampler
        ),
        "buckets, stateful": stateful(lambda: buckets(kind=StatefulDataLoader)),
        "buckets, own split": fit(buckets(early_sampler, num_workers=0), use_distributed_sampler=False).seen,
        "reader": passes(DataLoader(early_reader, None, num_workers=2)),
        "reader, persistent": passes(reader(persistent_workers=True)),
        "reader, stateful": stateful(lambda: reader(StatefulDataLoader)),
        **under_lightning("buckets, Lightning", folder, buckets),
        **under_lightning("reader, Lightning", folder, reader),
    }
    (sampler := BucketBatchSampler(mixed, 2)).set_epoch(1)
    rest = [*map(seen, skip_first_batches(buckets(sampler), 1)), *map(seen, buckets(sampler))]
    found["buckets, skip_first_batches"] = found["buckets"][: STEPS + 1] + rest
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    (sampler := BucketBatchSampler(mixed, 2)).set_epoch(1)
    rest = passes(fabric.setup_dataloaders(buckets(sampler, num_workers=0)), epochs=EPOCHS[1:])
    found["buckets, Fabric"] = found["buckets"][:STEPS] + rest
    for loader in (buckets(), reader()):
        with pytest.raises(RuntimeError, match="Do not give this DataLoader to prepare"):
            next(iter(accelerator.prepare(loader)))

    train, validation = mixed.split(0.3)
    loaders = (buckets(data=data, num_workers=0) for data in (train, validation))
    validated = [
        fit(*loaders).validated,
        [one for each in passes(ShardReader(validation, 2)) for one in each],
    ]
    (folder / f"{accelerator.process_index}.json").write_text(json.dumps([found, validated]))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
