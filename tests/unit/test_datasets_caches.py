import argparse
import fcntl
import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import find_classes

import datasets
from datasets import (
    AttentionMaps,
    BucketBatchSampler,
    DDTLatents,
    InternalDataMSSigma,
    PyramidText,
    RepaLatents,
    VQCodes,
)


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_latent(path, mean, logvar=-30.0, side=2):
    moments = {"mean": mean, "logvar": logvar}
    torch.save({key: torch.full((4, side, side), value).half() for key, value in moments.items()}, made(path))


def write_codes(root, numbers):
    for number in numbers:
        np.save(made(root / f"imagenet256_codes/{number}.npy"), np.arange(6).reshape(1, 2, 3) + 100 * number)
        np.save(made(root / f"imagenet256_labels/{number}.npy"), np.array([number]))


def write_pyramid(root):
    stored = {
        "prompt_embed": torch.randn(1, 4, 3).bfloat16(),
        "prompt_attention_mask": torch.tensor([[1, 1, 0, 0]]),
        "pooled_prompt_embed": torch.randn(1, 2).bfloat16(),
    }
    torch.save(stored, made(root / "fea/a.pt"))
    rows = [{"text": "relative", "text_fea": "fea\\a.pt"}, {"text": "", "text_fea": str(root / "fea/a.pt")}]
    (root / "anno.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return stored


def write_linked_maps(root, rank, values):
    with h5py.File(made(root / f"rank_{rank}.h5"), "w") as index:
        for name, value in values.items():
            with h5py.File(made(root / f"parts/id/{value}.h5"), "w") as part:
                part.create_dataset("map", data=np.full((4, 4), value, np.float16), compression="lzf")
            index[name] = h5py.ExternalLink(f"parts/id/{value}.h5", "/map")


def test_ddt_latents_come_in_image_folder_order(tmp_path):
    for i, name in enumerate(
        ["b/a.png-2.png", "b/a.png", "b/Z.jpg", "b/in/x.jpg", "b/in-2/x.jpg", "a/9.JPEG"]
    ):
        made(tmp_path / "images" / name).touch()
        write_latent(tmp_path / f"latents/{name}.pt", i + 1.0)
    for litter in (".featcache/x.pt", "a/._9.JPEG.pt", "a/8.jpg.pt.stale", "a/.tmp/1.pt", "old.stale/1.pt"):
        made(tmp_path / "latents" / litter).touch()
    data, images = DDTLatents(tmp_path / "latents"), ImageFolder(tmp_path / "images")
    assert data.samples == [
        (p.replace("/images/", "/latents/") + ".pt", label) for p, label in images.samples
    ]
    assert data.classes == images.classes
    assert [(round(float(x.mean())), label) for x, label in data] == [
        (6, 0),
        (3, 1),
        (2, 1),
        (1, 1),
        (4, 1),
        (5, 1),
    ]


def test_an_empty_class_takes_a_label_and_what_was_set_aside_takes_none(tmp_path):
    for name in ("cat/1.jpg", "hen/2.jpg"):
        made(tmp_path / "images" / name).touch()
        write_latent(tmp_path / f"latents/{name}.pt", 0.0)
    for empty in ("images/dog", "latents/dog"):
        (tmp_path / empty).mkdir()
    for stray in ("cow.stale/3.jpg.pt", "hen/old.stale/4.jpg.pt", "dog/5.jpg.pt.stale"):
        write_latent(tmp_path / "latents" / stray, 0.0)
    data, (classes, label_of) = DDTLatents(tmp_path / "latents"), find_classes(tmp_path / "images")
    assert data.classes == classes
    assert [label for _, label in data] == [label_of["cat"], label_of["hen"]] == [0, 2]


def write_repa(root, numbers):
    """Item n has the label n + 1, the colour (n, 1, 2), and a latent of mean n and deviation 2."""
    names = {"images": "00000/img{:08}.png", "vae-sd": "00000/img-mean-std-{:08}.npy"}
    for n in numbers:
        Image.new("RGB", (8, 4), (n, 1, 2)).save(made(root / "images" / names["images"].format(n)))
        moments = np.repeat(np.float32([n, 2]), 4 * 32 * 32).reshape(8, 32, 32)
        np.save(made(root / "vae-sd" / names["vae-sd"].format(n)), moments)
    for folder, name in names.items():
        labels = [[name.format(n), n + 1] for n in numbers]
        (root / folder / "dataset.json").write_text(json.dumps({"labels": labels}))


def test_repa_items_are_those_that_dataset_json_lists(tmp_path):
    write_repa(tmp_path, [1])
    write_repa(tmp_path, [7, 0])
    torch.manual_seed(0)
    data = RepaLatents(tmp_path)
    assert [label for _, _, label in data] == [1, 8]
    image, latent, _ = data[1]
    torch.testing.assert_close(
        image, torch.tensor([7, 1, 2], dtype=torch.uint8).view(3, 1, 1).expand(3, 4, 8)
    )
    assert (latent.shape, latent.dtype) == ((4, 32, 32), torch.float32)
    assert (float(latent.mean()), float(latent.std())) == pytest.approx((7, 2), abs=0.15)


def test_repa_lists_that_disagree_are_refused(tmp_path):
    write_repa(tmp_path, [0, 1])
    earlier = (tmp_path / "images/dataset.json").read_bytes()
    write_repa(tmp_path, [0, 2])
    (tmp_path / "images/dataset.json").write_bytes(earlier)
    with pytest.raises(ValueError, match="only one lists item 1"):
        RepaLatents(tmp_path)


def test_the_bucket_sampler_says_what_it_leaves_out(tmp_path):
    rows = [{"path": f"{n}.jpg", "prompt": "", "ratio": 1 + n % 2} for n in range(6)]
    (tmp_path / "data_info.json").write_text(json.dumps(rows))
    data = InternalDataMSSigma(tmp_path)
    with pytest.warns(UserWarning, match="leaves out 6 of the 6 samples"):
        assert list(BucketBatchSampler(data, 4, drop_last=True)) == []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len([*BucketBatchSampler(data, 4), *BucketBatchSampler(data, 3, drop_last=True)]) == 4


def test_a_flat_folder_is_one_class_and_its_latents_are_sampled(tmp_path):
    write_latent(tmp_path / "a.jpg.pt", 3.0, logvar=2.0, side=64)
    (tmp_path / ".featcache").mkdir()
    torch.manual_seed(0)
    ((latent, label),) = DDTLatents(tmp_path)
    assert (latent.dtype, latent.shape, label) == (torch.float32, (4, 64, 64), 0)
    assert (float(latent.mean()), float(latent.std())) == pytest.approx((3, np.e), abs=0.1)


@pytest.mark.parametrize("content", [{"mean": argparse.Namespace(), "logvar": 0}, {"other": torch.ones(1)}])
def test_a_latent_file_of_another_kind_is_named(tmp_path, content):
    torch.save(content, tmp_path / "a.jpg.pt")
    with pytest.raises(OSError, match="a.jpg.pt: (UnpicklingError|KeyError)"):
        DDTLatents(tmp_path)[0]


def test_vq_codes_skip_gaps_and_pick_an_augmentation(tmp_path):
    write_codes(tmp_path, [10, 0, 2, 7])
    (tmp_path / "imagenet256_labels/7.npy").rename(tmp_path / "imagenet256_labels/7.npy.stale")
    (tmp_path / "imagenet256_codes/._3.npy").touch()
    data = VQCodes(tmp_path)
    assert [label.tolist() for _, label in data] == [[0], [2], [10]]
    torch.manual_seed(0)
    assert {str(data[1][0].tolist()) for _ in range(20)} == {"[[200, 201, 202]]", "[[203, 204, 205]]"}
    assert VQCodes(tmp_path, all_augmentations=True)[0][0].tolist() == [[[0, 1, 2], [3, 4, 5]]]
    (tmp_path / "imagenet256_codes/2.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(OSError, match="codes/2.npy"):
        data[1]


def test_pyramid_text_starts_from_the_root_or_the_working_directory(tmp_path, monkeypatch):
    stored = write_pyramid(tmp_path)
    items = list(PyramidText(tmp_path / "anno.jsonl", root=tmp_path))
    assert [item.pop("text") for item in items] == ["relative", ""]
    torch.testing.assert_close(items, [stored, stored])
    monkeypatch.chdir(tmp_path)
    assert PyramidText("anno.jsonl")[0]["text"] == "relative"
    with pytest.raises(FileNotFoundError, match="elsewhere/fea/a.pt"):
        PyramidText("anno.jsonl", root="elsewhere")[0]


def test_a_null_pyramid_caption_names_its_line(tmp_path):
    (tmp_path / "anno.jsonl").write_text('{"text": "", "text_fea": "a"}\n{"text": null, "text_fea": "b"}')
    with pytest.raises(ValueError, match="anno.jsonl, line 2"):
        PyramidText(tmp_path / "anno.jsonl")


def test_attention_maps_are_read_through_links_and_from_the_originals_files(tmp_path):
    write_linked_maps(tmp_path / "made", 0, {"train/deep/b.jpg": 2, "a.jpg": 1})
    with h5py.File(tmp_path / "made/rank_17.h5", "w") as original:
        for name, value in {"train/é.jpg": 3, "a.jpg": 1}.items():
            original.create_dataset(name, data=np.full((4, 4), value, np.float16), compression="lzf")
    for litter in ("._rank_0.h5", "rank_1.h5.stale"):
        (tmp_path / "made" / litter).touch()
    data = AttentionMaps((tmp_path / "made").rename(tmp_path / "moved"))
    assert [(name, int(m.mean())) for name, m in data] == [
        ("a.jpg", 1),
        ("train/deep/b.jpg", 2),
        ("train/é.jpg", 3),
    ]
    torch.testing.assert_close(data.map_of("train/deep/b.jpg"), torch.full((4, 4), 2, dtype=torch.float16))
    for absent in ("b.jpg", "z.jpg"):
        with pytest.raises(KeyError, match=absent):
            data.map_of(absent)


def test_attention_maps_are_read_where_no_lock_can_be_had(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    write_linked_maps(tmp_path, 0, {"a.jpg": 1})
    with open(tmp_path / "rank_0.h5") as index, open(tmp_path / "parts/id/1.h5") as part:
        for file in (index, part):
            fcntl.flock(file, fcntl.LOCK_EX)  # so that every other flock fails, as with ENOLCK
        assert AttentionMaps(tmp_path).map_of("a.jpg").mean() == 1


def test_names_are_listed_without_the_parts_and_a_lost_part_is_named(tmp_path):
    write_linked_maps(tmp_path, 3, {"x/a.jpg": 1})
    shutil.rmtree(tmp_path / "parts")
    data = AttentionMaps(tmp_path)
    assert data.names == ["x/a.jpg"]
    with pytest.raises(OSError, match="parts/id/1.h5"):
        data[0]


@pytest.mark.parametrize("reader", [DDTLatents, RepaLatents, VQCodes, AttentionMaps])
def test_a_folder_without_a_cache_is_named(tmp_path, reader):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        reader(tmp_path)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_every_data_set_works_in_a_worker(tmp_path, start_method):
    write_latent(tmp_path / "ddt/a.jpg.pt", 5.0)
    write_codes(tmp_path, [4])
    write_pyramid(tmp_path)
    write_linked_maps(tmp_path, 0, {"a.jpg": 7})
    (tmp_path / "data_info.json").write_text('{"path": "a.jpg", "prompt": "a cat", "ratio": 1}')
    np.save(made(tmp_path / "img_sdxl_vae_features_256resolution_ms_new/a.npy"), np.ones((2, 1, 1), "f4"))
    maps = AttentionMaps(tmp_path)
    maps.map_of("a.jpg")  # an HDF5 file left open here would reach the worker
    parts = [
        DDTLatents(tmp_path / "ddt"),
        VQCodes(tmp_path),
        PyramidText(tmp_path / "anno.jsonl", tmp_path),
        maps,
    ]
    data = ConcatDataset([*parts, InternalDataMSSigma(tmp_path, load_vae_feat=True)])
    ddt, vq, text, _, attention, pixart = DataLoader(
        data, num_workers=1, multiprocessing_context=start_method
    )
    assert (round(float(ddt[0].mean())), int(vq[1]), int(attention[1].mean())) == (5, 4, 7)
    assert (text["text"], list(pixart[1])) == (["relative"], ["a cat"])


def test_the_folder_works_alone_under_another_name(tmp_path):
    shutil.copytree(Path(datasets.__file__).parent, tmp_path / "my_loaders")
    write_codes(tmp_path, [4])
    program = (
        "import sys\n"
        "for name in 'datasets common h5py webdataset diffusers transformers accelerate'.split():\n"
        "    sys.modules[name] = None\n"
        "from my_loaders import *\n"
        "print(VQCodes('.')[0][1].item())"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "4\n", result.stderr
