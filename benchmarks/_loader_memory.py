"""Build InternalDataSigma on a folder, read all its lists in workers, and print the memory as JSON."""

import json
import sys
from collections.abc import Iterator

import psutil
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from datasets import InternalDataSigma

_WORKERS = 2


class _Epoch(IterableDataset[int]):
    """Reads the lists as an epoch would, but no files. Each worker then reports its private memory."""

    def __init__(self, data: InternalDataSigma) -> None:
        self._data = data

    def __iter__(self) -> Iterator[int]:
        data, worker = self._data, get_worker_info()
        assert worker is not None
        lists = data.meta_data_clean, data.vae_feat_samples, data.txt_feat_samples, data.txt_samples
        for index in range(worker.id, len(data), _WORKERS):
            for values in lists:
                values[index]
        yield psutil.Process().memory_full_info().uss


def main(root: str) -> None:
    before = psutil.Process().memory_info().rss
    data = InternalDataSigma(root, load_vae_feat=True, load_t5_feat=True)
    added = psutil.Process().memory_info().rss - before
    workers = DataLoader(_Epoch(data), None, num_workers=_WORKERS, multiprocessing_context="fork")
    print("Measured:", json.dumps({"items": len(data), "added": added, "worker": max(workers)}))


if __name__ == "__main__":
    main(sys.argv[1])
