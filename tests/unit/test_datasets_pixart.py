import inspect
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from datasets import (
    BucketBatchSampler,
    InternalData,
    InternalDataMSSigma,
    InternalDataSigma,
    get_data_path,
    set_data_root,
)

BUCKETS = json.loads((Path(__file__).parents[1] / "data/pixart_buckets.json").read_text())
NAMES = ["0.png", "1.jpg", "2.v1.png.webp", "3.JPEG", "4.png", "5.png"]
both_layouts = pytest.mark.parametrize("layout", [InternalData, InternalDataSigma])


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_list(root, rows):
    for folder in (root, root / "partition"):
        made(folder / "data_info.json").write_text(json.dumps(rows))


def row_of(path, height=32, width=32, **fields):
    return {"path": path, "prompt": "", "height": height, "width": width, "ratio": height / width, **fields}


def write_text(path, value, feature_type, mask_type):
    features = (value + np.arange(5) / 8).reshape(1, 5, 1).repeat(3, axis=2).astype(feature_type)
    np.savez(made(path), caption_feature=features, attention_mask=np.array([[1, 1, 1, 0, 0]], mask_type))


@pytest.fixture
def root(tmp_path):
    """Both layouts. Every value of item i is i. Items 0 to 2 also have a long caption, with 100 + i."""
    root = tmp_path / "InternData"
    rows = [row_of(f"part/{name}", prompt=f"short {i}") for i, name in enumerate(NAMES)]
    for i, long in enumerate(["long 0", "long 1", "long 2", None, ""]):
        rows[i]["sharegpt4v"] = long
    write_list(root, rows)
    for i, name in enumerate(NAMES):
        stem = name.rsplit(".", 1)[0]
        Image.new("RGB", (32, 32), (i, i, i)).save(made(tmp_path / "InternImgs/part" / name), "PNG")
        moments = np.concatenate([np.full((4, 2, 2), i), np.zeros((4, 2, 2))]).astype(np.float32)
        np.save(made(root / f"img_vae_features_256resolution/noflip/part_{stem}.npy"), moments)
        np.save(made(root / f"img_sdxl_vae_features_256resolution_new/{stem}.npy"), moments)
        write_text(root / f"caption_feature_wmask/part_{stem}.npz", i, np.float32, np.int64)
        write_text(root / f"caption_features_new/{stem}.npz", i, np.float16, np.int16)
        if i < 3:
            write_text(root / f"sharegpt4v_caption_features_new/{stem}.npz", 100 + i, np.float16, np.int16)
    return root


def cached(layout, root, **options):
    return layout(root, **{"load_vae_feat": True, "load_t5_feat": True, "max_length": 5, **options})


def test_the_constructors_take_pixarts_arguments_in_order():
    def positional(layout):
        arguments = inspect.signature(layout).parameters.values()
        return " ".join(
            f"{a.name}={a.default}" for a in list(arguments)[1:] if a.kind is a.POSITIONAL_OR_KEYWORD
        )

    start = (
        "image_list_json=data_info.json transform=None resolution=256 sample_subset=None load_vae_feat=False"
    )
    assert positional(InternalData) == (
        f"{start} input_size=32 patch_size=2 mask_ratio=0.0 load_mask_index=False max_length=120 config=None"
    )
    assert positional(InternalDataSigma) == (
        f"{start} load_t5_feat=False input_size=32 patch_size=2 mask_ratio=0.0 mask_type=null "
        "load_mask_index=False real_prompt_ratio=1.0 max_length=300 config=None"
    )


@pytest.mark.parametrize(
    ("layout", "types", "extra"),
    [
        (InternalData, (torch.float32, torch.int64), {"prompt": "short 2"}),
        (InternalDataSigma, (torch.float16, torch.int16), {"mask_type": "null"}),
    ],
)
def test_items_have_pixarts_shapes_and_types_for_any_extension(root, layout, types, extra):
    data = cached(layout, root, strict=True, transform=pytest.fail)
    assert [(int(latent.mean()), int(text[0, 0, 0])) for latent, text, *_ in data] == [
        (i, i) for i in range(6)
    ]
    latent, text, mask, info = data[2]
    assert (latent.shape, latent.dtype, text.shape) == ((4, 2, 2), torch.float32, (1, 5, 3))
    assert (text.dtype, mask.dtype, mask.tolist()) == (*types, [[[1, 1, 1, 0, 0]]])
    torch.testing.assert_close(info.pop("img_hw"), torch.tensor([256.0, 256.0]))
    torch.testing.assert_close(info.pop("aspect_ratio"), torch.tensor(1.0))
    assert info == extra
    assert (data.N, data.max_lenth, data.max_length, data.mask_index_samples) == (16, 5, 5, [])


def test_sigma_without_features_gives_the_image_and_the_caption(root):
    image, text, mask, _ = InternalDataSigma(root, transform=np.asarray)[4]
    assert (image == 4).all() and text == "short 4"
    torch.testing.assert_close(mask, torch.ones(1, 1, 300, dtype=torch.int16))


@pytest.mark.parametrize(("layout", "kept"), [(InternalData, 2), (InternalDataSigma, 4)])
def test_ratio_filter_and_several_lists(tmp_path, layout, kept):
    write_list(tmp_path, [row_of(f"{height}.png", height, 100) for height in (400, 450, 451)])
    data = layout(tmp_path, ["data_info.json"] * 2)
    assert (len(data), data.ori_imgs_nums) == (kept, 6)


def test_latents_are_drawn_from_torchs_generator(tmp_path):
    moments = torch.rand(8, 3, 3)
    np.save(tmp_path / "x.npy", moments.numpy())
    torch.manual_seed(1)
    expected = moments[:4] + moments[4:] * torch.randn(4, 3, 3)
    torch.manual_seed(1)
    assert torch.equal(InternalData.vae_feat_loader(tmp_path / "x.npy"), expected)


@both_layouts
def test_subsets_keep_the_fields_together(root, layout):
    random.seed(3)
    data = cached(layout, root, sample_subset=0.9, strict=True)
    data.sample_subset(0.7)
    assert len(data) == len(data.meta_data_clean) == 3
    for index, (latent, text, *_) in enumerate(data):
        path, row = data.img_samples[index], data.meta_data_clean[index]
        number = NAMES.index(Path(path).name)
        assert (latent.mean(), text[0, 0, 0], row["prompt"]) == (number, number, f"short {number}")


@both_layouts
def test_text_is_padded_to_the_maximum_and_never_cut(root, layout):
    data = cached(layout, root, max_length=2)
    with pytest.raises(ValueError, match="1.npz has 5 tokens, but max_length is 2. Pass max_length=5"):
        data[1]
    data.max_length = 7
    _, text, mask, _ = data[1]
    assert text[0, :, 0].tolist() == [1, 1.125, 1.25, 1.375, 1.5, 1.5, 1.5]
    assert mask.tolist() == [[[1, 1, 1, 0, 0, 0, 0]]]
    assert mask.dtype == (torch.float32 if layout is InternalData else torch.int16)


def test_images_that_would_share_features_are_named(tmp_path):
    write_list(tmp_path, [row_of(path) for path in ("a/1.png", "./a/1.png", "a/2.png", "b/1.png")])
    assert len(InternalDataSigma(tmp_path)) == len(InternalData(tmp_path)) == 4
    for option in ("load_vae_feat", "load_t5_feat"):
        with pytest.raises(ValueError, match="a/1.png and b/1.png"):
            InternalDataSigma(tmp_path, **{option: True})
    write_list(tmp_path, [row_of("a/1.png"), row_of("a/1.jpg")])
    with pytest.raises(ValueError, match="a/1.png and a/1.jpg"):
        InternalData(tmp_path)


def test_the_prompt_stands_in_for_a_missing_long_caption(root):
    captions = [item[1] for item in InternalDataSigma(root, real_prompt_ratio=0)]
    assert captions == ["long 0", "long 1", "long 2", "short 3", "short 4", "short 5"]
    data = cached(InternalDataSigma, root, real_prompt_ratio=0, strict=True)
    assert [int(item[1][0, 0, 0]) for item in data] == [100, 101, 102, 3, 4, 5]


def test_real_prompt_ratio_draws_from_pythons_generator(root):
    data, reference = InternalDataSigma(root, real_prompt_ratio=0.3), random.Random(5)
    random.seed(5)
    assert [data[0][1] == "short 0" for _ in range(20)] == [reference.random() < 0.3 for _ in range(20)]


@both_layouts
def test_a_bad_item_is_swapped_with_a_warning_or_raises_when_strict(root, layout):
    data = cached(layout, root)
    Path(data.vae_feat_samples[1]).write_bytes(b"")
    with pytest.warns(UserWarning, match="1.npy"):
        latent, text, *_ = data[1]
    assert latent.mean() == text[0, 0, 0] != 1
    with pytest.raises(OSError, match="1.npy"):
        cached(layout, root, strict=True)[1]


@pytest.mark.filterwarnings("ignore:Using another item")
@pytest.mark.parametrize(
    ("count", "missing", "stops"), [(20, 2, False), (20, 10, True), (3000, 150, False), (3000, 600, True)]
)
def test_over_a_tenth_of_bad_items_stop_it_early(tmp_path, count, missing, stops):
    write_list(tmp_path, [row_of(f"{n}.png") for n in range(count)])
    data, rng = InternalDataSigma(tmp_path, load_vae_feat=True), random.Random(0)
    bad = {data.vae_feat_samples[n] for n in rng.sample(range(count), missing)}
    data.loader = lambda path: data.vae_feat_loader(path) if path in bad else path
    indices = rng.sample(range(count), min(count, 500))
    if stops:
        with pytest.raises(RuntimeError, match="Too many bad data.*allow_partial=True"):
            [data[index] for index in indices]
        data.allow_partial = True
    assert not bad & {data[index][0] for index in indices}


def test_the_last_error_carries_the_cause(root):
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="Too many.*512resolution") as raised:
        cached(InternalData, root, resolution=512)[0]
    assert isinstance(raised.value.__cause__, FileNotFoundError)


def test_pickled_arrays_are_refused(root):
    data = cached(InternalData, root, strict=True)
    np.savez(data.txt_feat_samples[0], caption_feature=np.array([{}], dtype=object))
    with pytest.raises(OSError, match="part_0.npz.*allow_pickle"):
        data[0]


def test_the_data_root_and_the_image_root(tmp_path, monkeypatch):
    write_list(tmp_path / "InternData/v1/InternData", [row_of("a.png")])
    monkeypatch.chdir(tmp_path)
    assert get_data_path("x") == str(tmp_path / "x")
    set_data_root("InternData")
    try:
        assert InternalData("v1/InternData").img_samples == [f"{tmp_path}/InternData/v1/InternImgs/a.png"]
        assert InternalData("v1/InternData", image_root="/photos").img_samples == ["/photos/a.png"]
    finally:
        set_data_root(None)


def test_a_subclass_may_read_its_own_lists(tmp_path):
    class FromElsewhere(InternalDataSigma):
        def load_json(self, file_path):
            return [row_of("a.png", prompt=Path(file_path).name)]

    assert FromElsewhere(tmp_path, "list.csv").txt_samples == ["list.csv"]


@both_layouts
def test_inherited_methods_work_for_subclasses_that_skip_init(root, layout):
    source = cached(layout, root)
    lists = ["meta_data_clean", "img_samples", "txt_feat_samples", "vae_feat_samples"]
    if layout is InternalDataSigma:
        lists += ["txt_samples", "sharegpt4v_txt_samples", "gpt4v_txt_feat_samples"]

    class MultiScale(layout):
        def __init__(self):
            vars(self).update({name: list(getattr(source, name)) for name in lists}, mask_index_samples=[])
            vars(self).update(load_vae_feat=True, load_t5_feat=True, transform=None, resolution=256)
            vars(self).update(
                max_lenth=5, real_prompt_ratio=1.0, mask_type="null", loader=self.vae_feat_loader
            )

    data = MultiScale()
    data.set_epoch(1)
    data.sample_subset(0.5)
    assert (len(data), data.max_length, data.get_data_info(2)) == (3, 5, {"height": 32, "width": 32})
    assert [f"short {int(item[0].mean())}" for item in data] == [
        row["prompt"] for row in data.meta_data_clean
    ]
    assert data.load_ori_img(data.img_samples[0]).shape == (3, 256, 256)
    assert len(data.load_json(root / "data_info.json")) == 6
    data.vae_feat_samples[0] = "missing.npy"
    with pytest.warns(UserWarning, match="missing.npy"):
        data[0]


def test_images_are_decoded_as_the_extractors_decode_them(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.array([[10, 20]], np.uint8)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "deep.png")
    Image.fromarray(np.array([[[0, 0, 0, 0], [9, 9, 9, 255]]], np.uint8)).save(tmp_path / "clear.png")
    write_list(tmp_path, [row_of(name) for name in ("turned.png", "deep.png", "clear.png")])
    data = InternalDataSigma(tmp_path, image_root=tmp_path, transform=np.asarray, strict=True)
    assert [item[0][..., 2].tolist() for item in data] == [[[10], [20]], [[0, 100, 255]], [[255, 9]]]


@pytest.mark.parametrize("size", BUCKETS)
def test_buckets_are_pixarts_and_the_first_nearest_wins(tmp_path, size):
    heights = range(20, 901, 5)
    write_list(tmp_path, [row_of(f"{height}.png", height, 200, ratio=1) for height in heights])
    data = InternalDataMSSigma(tmp_path, aspect_ratio_type=f"ASPECT_RATIO_{size}")
    assert list(data.aspect_ratio.items()) == list(BUCKETS[size].items())
    expected = [min(map(float, BUCKETS[size]), key=lambda ratio: abs(ratio - h / 200)) for h in heights]
    assert all(index in data.ratio_index[ratio] for index, ratio in enumerate(expected))
    assert +Counter(data.ratio_nums) == Counter(expected)


@pytest.mark.parametrize("options", [{"resolution": 300}, {"aspect_ratio_type": "print(1)"}])
def test_unknown_buckets_are_refused(root, options):
    with pytest.raises(ValueError, match="512"):
        InternalDataMSSigma(root, **options)


@pytest.mark.parametrize(
    ("height", "width", "ratio", "cover"), [(50, 83, 0.6, (192, 320)), (91, 60, 1.46, (315, 208))]
)
def test_multi_scale_images_cover_their_bucket(tmp_path, height, width, ratio, cover):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    image.save(tmp_path / "a.png")
    write_list(tmp_path, [row_of("a.png", height, width)])
    pixels, _, _, info = InternalDataMSSigma(tmp_path, image_root=tmp_path, strict=True)[0]
    cropped = transforms.CenterCrop(BUCKETS["256"][str(ratio)])(image.resize(cover[::-1], Image.BICUBIC))
    torch.testing.assert_close(pixels, transforms.ToTensor()(cropped) * 2 - 1)
    assert (info["img_hw"].tolist(), info["aspect_ratio"]) == ([height, width], ratio)


def test_a_strip_is_not_scaled_up_whole(tmp_path):
    Image.new("L", (60_000, 1)).save(tmp_path / "strip.png")
    write_list(tmp_path, [row_of("strip.png", 1, 60_000)])
    with pytest.raises(ValueError, match="strip.png is too narrow"):
        InternalDataMSSigma(tmp_path, image_root=tmp_path, strict=True)[0]


@pytest.fixture
def multi_scale(tmp_path):
    """Buckets of 11, 7 and 1 items, with only `ratio` listed. Item i's latent is all i."""
    ratios = [1.0] * 11 + [0.5] * 7 + [2.0]
    random.Random(0).shuffle(ratios)
    write_list(tmp_path, [{"path": f"p/{i}.jpg", "prompt": "", "ratio": r} for i, r in enumerate(ratios)])
    for i, ratio in enumerate(ratios):
        moments = np.zeros((2, int(2 * ratio), 2), np.float32)
        moments[0] = i
        np.save(made(tmp_path / f"img_sdxl_vae_features_512resolution_ms_new/{i}.npy"), moments)
    return InternalDataMSSigma(tmp_path, resolution=512, load_vae_feat=True), ratios


def test_a_bad_item_is_swapped_within_its_bucket(multi_scale):
    data, ratios = multi_scale
    Path(data.vae_feat_samples[ratios.index(0.5)]).unlink()
    with pytest.warns(UserWarning):
        assert {ratios[int(data[ratios.index(0.5)][0].mean())] for _ in range(30)} == {0.5}


def test_a_loader_stacks_each_bucket_after_a_subset(multi_scale):
    data, ratios = multi_scale
    data.sample_subset(0.8)
    seen = []
    for latents, _, _, info in DataLoader(data, batch_sampler=BucketBatchSampler(data, 4), num_workers=1):
        numbers = latents[:, 0, 0, 0].int().tolist()
        assert info["aspect_ratio"].tolist() == [ratios[number] for number in numbers]
        assert info["img_hw"][0].tolist() == BUCKETS["512"][str(ratios[numbers[0]])]
        seen += numbers
    assert len(seen) == len(set(seen)) == 15


@pytest.mark.parametrize(
    ("drop_last", "world_size", "batches"),
    [(False, 1, 8), (False, 3, 3), (False, 20, 1), (True, 1, 5), (True, 2, 2), (True, 6, 0)],
)
def test_every_rank_gets_as_many_batches_of_one_bucket(multi_scale, drop_last, world_size, batches):
    data, ratios = multi_scale
    everything = []
    for rank in range(world_size):
        sampler = BucketBatchSampler(data, 3, drop_last=drop_last, rank=rank, world_size=world_size)
        assert len(sampler) == len(list(sampler)) == batches
        everything += sampler
    assert all(len({ratios[index] for index in batch}) == 1 for batch in everything)
    distinct = {index for batch in everything for index in batch}
    assert len(distinct) == (3 * batches * world_size if drop_last else 19)


def test_the_order_follows_the_seed_and_the_epoch(multi_scale):
    def order(epoch=0, **options):
        sampler = BucketBatchSampler(multi_scale[0], 3, **options)
        sampler.set_epoch(epoch)
        return list(sampler)

    assert order() == order() != order(epoch=1) != order(seed=1)
    assert order(shuffle=False) == order(shuffle=False, epoch=1) == [sorted(b) for b in order(shuffle=False)]


def test_the_sampler_refuses_lists_that_changed_behind_its_back(multi_scale):
    data, _ = multi_scale
    data.img_samples = data.img_samples[:5]
    with pytest.raises(ValueError, match="sample_subset"):
        list(BucketBatchSampler(data, 2))
