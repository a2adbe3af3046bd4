"""Small shards written by the webdataset library, for the reader's tests."""

import json
from types import SimpleNamespace

import numpy as np
import webdataset

from datasets import _epochs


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
    """Bytes are stored as they are. An index entry of `...` is left out."""
    encode = webdataset.writer.make_encoder(True)
    for number, samples in enumerate(shards):
        with webdataset.TarWriter(str(root / f"{number:05}.tar")) as tar:
            tar.encoder = lambda each: {
                name: value if isinstance(value, bytes) else encode({name: value})[name]
                for name, value in each.items()
            }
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
        monkeypatch.setattr(_epochs, "get_worker_info", lambda info=info: info)
        yield from reader
