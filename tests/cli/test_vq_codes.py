import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datasets
from tests.support import PHOTOS, ROOT, image_bytes, noise, put, put_lines, run, visible_files

pytestmark = pytest.mark.usefixtures("no_workers")


def codes(*arguments, **flags):
    return run("extract_vq_codes", *arguments, device="cpu", **flags)


@pytest.mark.exhaustive(but=["vq8_flip"])
@pytest.mark.parametrize(
    ("name", "model", "arguments"),
    [
        ("vq16_flip", "vq16", []),
        ("vq16_ten_crop", "vq16", ["--ten-crop"]),
        ("vq8_flip", "vq8", ["--vq-model=VQ-8"]),
    ],
)
def test_codes_equal_llamagens(tmp_path, models, name, model, arguments):
    expected = np.load(ROOT / "tests/data/llamagen_codes.npz")[name]
    flags = {"data_path": PHOTOS, "code_path": tmp_path, "vq_ckpt": getattr(models, model), "batch_size": 2}
    codes(*arguments, limit=len(expected), **flags)
    stored = np.stack(
        [np.load(tmp_path / f"imagenet256_codes/{index}.npy") for index in range(len(expected))]
    )
    assert stored.dtype == np.int64 and stored.shape == expected.shape
    assert (stored == expected).mean() >= 0.999
    assert len(visible_files(tmp_path)) == 2 * len(expected)
    batch, labels = next(
        iter(DataLoader(datasets.VQCodes(tmp_path, allow_partial=True), batch_size=4, num_workers=1))
    )
    assert labels.dtype == torch.int64 and labels.tolist() == [[0], [1], [2], [2]][: len(expected)]
    assert any((batch[0, 0].numpy() == augmentation).all() for augmentation in stored[0, 0])


def stored_items(folder, dataset):
    count = len(visible_files(folder / f"{dataset}32_codes"))
    return [
        tuple(np.load(folder / f"{dataset}32_{kind}/{index}.npy").tolist() for kind in ("codes", "labels"))
        for index in range(count)
    ]


def test_the_five_data_sets_list_in_llamagens_order(tmp_path, models):
    paths = [
        put(tmp_path / "images" / name, image_bytes(noise(n, 32, 32)))
        for n, name in enumerate(["a/2.png", "b/1.png", "b/10.png"])
    ]
    put(tmp_path / "images" / "image_paths.json", json.dumps(["b/10.png", "a\\2.png"]))
    put_lines(tmp_path / "lists" / "2.jsonl", [{"image_path": str(paths[0])}])
    put_lines(tmp_path / "lists" / "1.jsonl", [{"image_path": str(paths[2])}, {"image_path": str(paths[1])}])
    found = {}
    for dataset, folder in {
        "imagenet": "images",
        "pexels": "images",
        "coco": "images/b",
        "openimage": "images",
        "t2i_image": "lists",
    }.items():
        output = codes(
            "--debug",
            "--global_seed=3",
            dataset=dataset,
            data_path=tmp_path / folder,
            code_path=tmp_path / "flip",
            vq_ckpt=models.vq16,
            image_size=32,
        )
        assert "lacks the word" not in output and "0 decode workers" in output
        found[dataset] = stored_items(tmp_path / "flip", dataset)
    first, second, third = (item[0] for item in found["imagenet"])
    assert first != second != third
    assert found["imagenet"] == found["pexels"] == [(first, [0]), (second, [1]), (third, [1])]
    assert found["coco"] == [(second, [0]), (third, [0])]
    assert found["openimage"] == [(third, [0]), (first, [0])]
    assert found["t2i_image"] == [(third, [0]), (second, [1]), (first, [0])]


def test_a_shifted_index_is_redone_and_a_failure_leaves_a_true_gap(tmp_path, models):
    flags = {
        "data_path": tmp_path / "data",
        "code_path": tmp_path / "out",
        "vq_ckpt": models.vq16,
        "image_size": 32,
    }
    for number in (1, 3):
        put(tmp_path / "data" / f"{number}.png", image_bytes(noise(number, 32, 32)))
    assert "lacks the word 'flip'" in codes(**flags)
    before = stored_items(tmp_path / "out", "imagenet")
    put(tmp_path / "data" / "2.png", b"not an image")
    output = codes(**flags, status=1)
    assert "1 done, 1 skipped, 1 failed" in output and "gap" in output
    assert visible_files(tmp_path / "out/imagenet32_codes") == ["0.npy", "1.npy.old.stale", "2.npy"]
    assert np.load(tmp_path / "out/imagenet32_codes/2.npy").tolist() == before[1][0]


def test_codes_past_the_end_of_a_shrunken_data_set_are_found_and_set_aside(tmp_path, models):
    cache = tmp_path / "flip"
    flags = {"data_path": tmp_path / "data", "code_path": cache, "vq_ckpt": models.vq16, "image_size": 32}
    images = [put(tmp_path / f"data/a/{n}.png", image_bytes(noise(n, 32, 32))) for n in range(3)]
    codes(**flags)
    before = stored_items(cache, "imagenet")
    images[0].unlink()
    (cache / "imagenet32_codes/2.npy").unlink()  # the label alone is a stray too
    assert "--repair" in codes(status=2, **flags)
    assert "2.npy" in codes("--check", status=1, **flags)
    codes("--repair", **flags)
    codes("--check", **flags)
    assert stored_items(cache, "imagenet") == before[1:]
    assert visible_files(cache / "imagenet32_labels") == ["0.npy", "1.npy", "2.npy.stale"]


def test_a_checkpoint_of_another_shape_is_refused_and_binds_nothing(tmp_path, models):
    flags = {"data_path": PHOTOS, "code_path": tmp_path / "flip", "image_size": 32, "limit": 1}
    assert "--vq-model VQ-8" in codes(vq_ckpt=models.vq8, status=2, **flags)
    assert "1 done" in codes(vq_ckpt=models.vq16, **flags)


def test_ten_crops_are_torchvisions():
    import torch
    from torchvision.transforms.functional import ten_crop

    from extract_vq_codes import augment

    image = torch.from_numpy(noise(0, 35, 35))
    expected = torch.stack(ten_crop(image.permute(2, 0, 1), 32)).permute(0, 2, 3, 1)
    assert augment(image[None], 32, ten_crop=True)[0].equal(expected)
