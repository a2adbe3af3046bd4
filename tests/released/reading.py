"""Holds each loader against a plain read of the released caches. Runs on Python 3.9, without pytest."""

import io
import json
import tarfile
import warnings

import h5py
import numpy as np
import torch
from numpy.testing import assert_array_equal
from PIL import Image

import datasets

NAMES = ["cat/a.png", "cat/b.png", "dog/c.png"]
DRAWS = 100


def assert_drawn_from(draws, mean, std):
    draws, mean, std = torch.stack(draws), torch.as_tensor(mean).float(), torch.as_tensor(std).float()
    assert draws.shape[1:] == mean.shape
    normal = (draws - mean) / std
    assert normal.mean(0).abs().max() < 7 / len(draws) ** 0.5 and 0.9 < normal.std() < 1.1


def ddt(caches, cache="ddt", names=NAMES):
    data = datasets.DDTLatents(caches / cache)
    assert [label for _, label in (data[index] for index in range(len(data)))] == [0, 0, 1][: len(names)]
    for index, name in enumerate(names):
        stored = torch.load(caches / cache / f"{name}.pt")
        std = (stored["logvar"].float() / 2).exp()
        assert_drawn_from([data[index][0] for _ in range(DRAWS)], stored["mean"], std)


def pixart(caches):
    kinds = [
        (datasets.InternalData, "alpha", 32, "img_vae_features_32resolution/noflip", "feature_wmask"),
        (datasets.InternalDataSigma, "sigma", 32, "img_sdxl_vae_features_32resolution_new", "features_new"),
        (
            datasets.InternalDataMSSigma,
            "sigma",
            256,
            "img_sdxl_vae_features_256resolution_ms_new",
            "features_new",
        ),
    ]
    for loader, cache, size, latents, text in kinds:
        root, place = caches / cache, "partition/" if cache == "alpha" else ""
        (root / place).mkdir(exist_ok=True)
        (root / place / "data_info.json").write_bytes(
            (caches / "../data/InternData/data_info.json").read_bytes()
        )
        length = 120 if cache == "alpha" else 300
        flags = {"load_vae_feat": True, "load_t5_feat": True, "strict": True, "max_length": length}
        data = loader(
            root, resolution=size, **flags, **({"real_prompt_ratio": 1} if cache == "sigma" else {})
        )
        assert len(data) == 3
        for index, name in enumerate(NAMES):
            stem = name[:-4].replace("/", "_") if cache == "alpha" else name[4:-4]
            [latent] = (root / latents).glob(f"*{stem}.npy")  # newer multi-scale names have the folder too
            mean, std = np.split(np.load(latent), 2)
            assert_drawn_from([data[index][0] for _ in range(DRAWS)], mean, std)
            with np.load(root / f"caption_{text}" / f"{stem}.npz") as stored:
                assert_array_equal(data[index][1], stored["caption_feature"])
                assert_array_equal(data[index][2].flatten(), stored["attention_mask"][0])


def shards(caches):
    for cache in ("from-tars", "from-folder", "text-shards", "text-from-folder"):
        stored = {}
        for path in (caches / cache).glob("*.tar"):
            with tarfile.open(path) as tar:
                arrays = (member for member in tar if member.name.endswith(".npy"))
                stored.update({npy.name: np.load(io.BytesIO(tar.extractfile(npy).read())) for npy in arrays})
        reader, draws = datasets.ShardReader(caches / cache, batch_size=3), {}
        for epoch in range(DRAWS if cache != "text-from-folder" else 1):
            reader.set_epoch(epoch)
            [batch] = reader
            assert len(set(batch["key"])) == 3 and "A cat sleeps." in batch["txt"]
            for row, key in enumerate(batch["key"]):
                if cache.startswith("text"):
                    assert_array_equal(batch["t5"][row][batch["mask"][row].bool()], stored[f"{key}.t5.npy"])
                if cache != "text-from-folder":
                    draws.setdefault(key, []).append(batch["latent"][row] / 0.18215)
        data = datasets.ShardDataset(caches / cache)
        [indices] = datasets.BucketBatchSampler(data, 3)
        assert set(data.collate([data[index] for index in indices])) >= set(batch)
        for key, latents in draws.items():
            assert_drawn_from(latents, *np.split(stored[f"{key}.latent.npy"], 2))


def pyramid(caches):
    anno_file = caches / "../data/captions.jsonl"
    for cache in ("pyramid", "mmdit"):
        data = datasets.PyramidText(anno_file, caches / cache)
        assert len(data) == 3
        for index, line in enumerate(anno_file.read_text().splitlines()):
            assert data[index]["text"] == json.loads(line)["text"]
            for name, stored in torch.load(caches / cache / f"{index}.pt").items():
                assert_array_equal(data[index][name], stored)


def vq(caches):
    for dataset, labels in (("imagenet", [0, 0, 1]), ("t2i_image", [0, 1, 2])):
        data = datasets.VQCodes(caches / "vq_flip", dataset, 32, all_augmentations=True)
        assert [int(data[index][1][0]) for index in range(len(data))] == labels
        for index in range(3):
            assert_array_equal(data[index][0], np.load(caches / f"vq_flip/{dataset}32_codes/{index}.npy"))


def attention(caches):
    for cache, names in (("attention", NAMES), ("attention-coco", NAMES[:2])):
        data = datasets.AttentionMaps(caches / cache)
        assert list(data.names) == names
        with h5py.File(caches / cache / "rank_0.h5") as file:
            for index, name in enumerate(names):
                assert_array_equal(data[index][1], file[name][()])


READERS = [ddt, pixart, shards, pyramid, vq, attention]


# The caches of format_2.py.


def ddt_format_2(caches):
    names = ["cat/a.png", "cat/b.v2.png", "dog/c.png"]
    ddt(caches, "ddt-2", names)
    ddt(caches, "ddt-failed", names[:1])
    ddt(caches, "ddt-moved", NAMES[:2])


def repa(caches):
    data = datasets.RepaLatents(caches / "repa")
    assert [data[index][2] for index in range(len(data))] == [0, 0, 1]
    for index in range(3):
        with Image.open(caches / f"repa/images/00000/img{index:08d}.png") as crop:
            assert_array_equal(data[index][0].permute(1, 2, 0), crop)
        mean, std = np.split(np.load(caches / f"repa/vae-sd/00000/img-mean-std-{index:08d}.npy"), 2)
        assert_drawn_from([data[index][1] for _ in range(DRAWS)], mean, std)


def features_in(suffix, data):
    """A member's tensors, under the names that a batch gives them."""
    if suffix.endswith(".safetensors"):
        import safetensors.torch

        return safetensors.torch.load(data)
    return {suffix[:-4]: torch.from_numpy(np.load(io.BytesIO(data)))} if suffix.endswith(".npy") else {}


def samples_in(cache):
    """Each key's members, by suffix. In these caches no two shards share a key."""
    samples = {}
    for path in sorted(cache.glob("*.tar")):
        with tarfile.open(path) as tar:
            for member in tar:
                key, suffix = member.name.split(".", 1)
                samples.setdefault(key, {})[suffix] = tar.extractfile(member).read()
    return samples


def rows_of(reader, epoch):
    reader.set_epoch(epoch)
    for batch in reader:
        for row in range(len(batch["key"])):
            yield {name: values[row] for name, values in batch.items()}


def assert_row_holds(row, members):
    assert row["txt"] == members.get("txt", b"").decode().strip() and row["json"] == members.get("json")
    assert row.get("label") == (int(members["cls"]) if "cls" in members else None)
    for suffix, data in members.items():
        for name, stored in features_in(suffix, data).items():
            if name != "latent":
                assert_array_equal(row[name][: len(stored)], stored)
                assert not row[name][len(stored) :].any()
            if name == "t5":
                assert row["mask"].sum() == len(stored)


def shard_cache(cache):
    samples, index = samples_in(cache), json.loads((cache / "index.json").read_text())
    reader = datasets.ShardReader(cache, len(samples), max_length=None, members=["json"], drop_last=False)
    rows = list(rows_of(reader, 0))
    assert sorted(row["key"] for row in rows) == sorted(samples)
    for row in rows:
        assert_row_holds(row, samples[row["key"]])
    if "scaling_factor" not in index:
        return
    rows = [row for epoch in range(DRAWS) for row in rows_of(reader, epoch)]
    for key, members in samples.items():
        mean, std = features_in("latent.npy", members["latent.npy"])["latent"].float().chunk(2)
        scale, shift = (
            torch.tensor(index.get(name) or 0).view(-1, *[1] * (mean.ndim - 1))
            for name in ("scaling_factor", "shift_factor")
        )
        assert_drawn_from([row["latent"] / scale + shift for row in rows if row["key"] == key], mean, std)


def shard_dataset(cache):
    samples, data = samples_in(cache), datasets.ShardDataset(cache, members=["json"])
    assert [item["key"] for item in data] == list(samples)
    for item, members in zip(data, samples.values()):
        assert_row_holds(item, members)
        assert ("latent" in item) == ("latent.npy" in members)


def reader_states(caches):
    """A saved state goes on in its epoch, after as many batches as it had served."""
    for saved in json.loads((caches / "reader-states.json").read_text()):
        reader, whole = (
            datasets.ShardReader(caches / "text-over-latents", **saved["arguments"]) for _ in "ab"
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reader.load_state_dict(saved["state"])
        assert "in a new order" in str(caught[0].message)
        whole.set_epoch(3)
        rest = [batch["key"] for batch in reader]
        assert rest == [batch["key"] for batch in whole][2:] and len(rest) == len(saved["rest"])


FORMAT_2_READERS = [ddt_format_2, repa, reader_states]
