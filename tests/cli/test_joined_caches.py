"""--no-images and --caption, and ShardDataset over caches that were made apart."""

import io
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image

from common import sources
from datasets import ShardDataset, ShardReader
from examples import stand_in_pipelines
from tests import reference
from tests.shard_runs import caption, picture
from tests.support import image_bytes, noise, put, put_lines, put_tar, tar_members

ROWS = range(5)


def members_of(folder):
    return {name: data for tar in sorted(folder.glob("*.tar")) for name, data in tar_members(tar).items()}


def mean_of(models, seed):
    posterior = reference.mean_and_std(models.vae, Image.fromarray(noise(seed, 16, 16)))
    return torch.as_tensor(posterior[:4]) * 0.18215


def assert_rows(data, models, numbers, *, source=False):
    """Row n has picture n and caption n, and its source is picture n + 1."""
    expected = reference.t5_features(models.t5, list(map(caption, numbers)), 300)
    for item, number, (embed, mask) in zip(data, numbers, expected, strict=True):
        assert item["txt"] == caption(number)
        np.testing.assert_allclose(item["t5"], embed[0, : mask.sum()], atol=2e-3)
        np.testing.assert_allclose(item["latent"], mean_of(models, number), atol=1e-3)
        if source:
            np.testing.assert_allclose(item["source_latent"], mean_of(models, number + 1), atol=1e-3)


def write(shards, form, numbers=ROWS, text=caption):
    """The same pairs in each form. Gives --data-path. One row's source is the next row's target."""
    folder = shards.folder
    for number in {*numbers, *(number + 1 for number in numbers)}:
        put(folder / f"data/frames/{number}.png", picture(number))
    paths = [{"target": f"frames/{n}.png", "source": f"frames/{n + 1}.png", "text": text(n)} for n in numbers]
    if form == "parquet":
        rows = [{"target": picture(n), "source": picture(n + 1), "text": text(n)} for n in numbers]
        shards.parquet("data/rows.parquet", rows, row_group_size=1)
    elif form == "tars":  # each tar numbers its samples from 0
        for first in (0, 3):
            members = {}
            for key, n in enumerate(numbers[first : first + 3]):
                members |= {f"{key}.target.png": picture(n), f"{key}.source.png": picture(n + 1)}
                members[f"{key}.txt"] = text(n).encode()
            put_tar(folder / f"data/tars/{first}.tar", members)
    elif form == "jsonl":
        put_lines(folder / "data/rows.jsonl", paths)
    else:
        pd.DataFrame(paths).to_csv(folder / "data/metadata.csv", index=False)
    return {"tars": "data/tars", "metadata": "data"}.get(form, f"data/rows.{form}")


FORMS = ["parquet", "tars", "jsonl", "metadata"]


def extract_all(shards, data):
    shards.latents(data, "target", image_column="target")
    shards.latents(data, "source", image_column="source")
    shards.captions(data, image_column="target")


def pairs():
    return ShardDataset(["text", "target"], extra={"source": "source"}, sample=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_two_columns_join_by_row_until_the_rows_change(shards, models, form):
    data = write(shards, form)
    extract_all(shards, data)
    assert_rows(pairs(), models, ROWS, source=True)
    assert not any(name.endswith("png") for name in members_of(shards.folder / "text"))
    assert [item["key"] for item in ShardDataset("text")] == [item["key"] for item in ShardDataset("target")]

    changed = [4, 0, 1, 2, 3]
    write(shards, form, changed)
    shards.latents(data, "target", image_column="target")
    with pytest.raises(ValueError, match=r"different rows.*/text is the older cache"):
        pairs()
    shards.captions(data, image_column="target")
    with pytest.raises(ValueError, match=r"different rows.*/source is the older cache"):
        pairs()
    shards.latents(data, "source", image_column="source")
    assert_rows(pairs(), models, changed, source=True)


@pytest.mark.parametrize("form", ["parquet", "tars"])
def test_rows_that_differ_only_in_their_images_are_told_apart(shards, form):
    data = write(shards, form, text=lambda _: "a cat")
    extract_all(shards, data)
    write(shards, form, [1, 0, 2, 3, 4], text=lambda _: "a cat")
    shards.latents(data, "source", image_column="source")
    with pytest.raises(ValueError, match=r"different rows: 2 differ.*/target is the older cache"):
        pairs()


def test_a_cache_of_a_cache_does_not_join_with_a_column_by_its_keys(shards):
    data = write(shards, "jsonl")
    extract_all(shards, data)
    shards.text("target", "chained")
    with pytest.raises(ValueError, match="not from the same table or tars"):
        ShardDataset("chained", extra={"source": "source"})


def test_folders_join_by_key_and_leave_out_only_what_has_failed(shards, models):
    shards.photos([1, 2, 4, 5])
    for number in (1, 2, 4, 5):
        webp = image_bytes(noise(number + 1, 16, 16), "WEBP", lossless=True)
        put(shards.folder / f"sources/{number:04d}.webp", webp)
    put(shards.folder / "photos/0002.png", "not an image")
    shards.latents("photos", "target", allow_failures=1), shards.latents("sources", "source")
    shards.captions("photos")
    with pytest.warns(UserWarning, match=r"3 samples are in every cache.*text has 4 and .*target has 3"):
        assert_rows(pairs(), models, [1, 4, 5], source=True)

    shards.photos([6]), shards.captions("photos")
    with pytest.raises(ValueError, match=r"(?s)Only 3 .*/target is the older cache.*extract_vae_latents.py"):
        ShardDataset(["target", "text"])
    with pytest.warns(UserWarning, match="left out"):
        assert_rows(ShardDataset(["target", "text"], sample=False, allow_partial=True), models, [1, 4, 5])


def test_a_failure_of_both_caches_excuses_only_one_sample(shards):
    shards.photos([0, 2]), put(shards.folder / "photos/0001.png", "neither an image nor with a caption")
    shards.latents("photos", allow_failures=1)
    for ending in ("png", "txt"):
        (shards.folder / f"photos/0002.{ending}").rename(f"photos/0003.{ending}")
    shards.captions("photos", allow_failures=1)
    with pytest.raises(ValueError, match="Only 1 samples .* no recorded failures explain"):
        ShardDataset(["latents", "text"])


def test_a_tar_that_failed_in_one_cache_is_left_out(shards, models):
    data = write(shards, "tars")
    shards.captions(data, image_column="target")
    put(shards.folder / data / "3.tar", "not a tar")
    shards.latents(data, image_column="target", allow_failures=1)
    with pytest.warns(UserWarning, match="left out"):
        assert_rows(ShardDataset(["latents", "text"], sample=False), models, range(3))


def renumber(folder, order):
    contents = [[path.read_bytes() for path in sorted(folder.glob(f"{n:04d}.*"))] for n in order]
    for number, files in enumerate(contents):
        for path, content in zip(sorted(folder.glob(f"{number:04d}.*")), files, strict=True):
            put(path, content)


@pytest.mark.parametrize("form", ["folder", "zip", "moved"])
@pytest.mark.parametrize("captions_come_late", [False, True])
def test_renumbered_photos_stop_the_join_and_an_edited_caption_does_not(
    shards, models, form, captions_come_late
):
    """All these photos have one size in bytes."""

    def data():
        if form == "moved":  # as to a new temporary folder for each job
            return shutil.copytree("photos", f"copy-{len(list(shards.folder.glob('copy-*')))}")
        return "photos" if form == "folder" else shutil.make_archive("pets", "zip", "photos")

    shards.photos(ROWS)
    for path in shards.folder.glob("photos/*.txt") if captions_come_late else ():
        path.unlink()
    shards.latents(data()), shards.photos(ROWS)
    put(shards.folder / "photos/0001.txt", "a hen")
    shards.captions(data())
    assert [item["txt"] for item in ShardDataset(["latents", "text"])][:2] == [caption(0), "a hen"]

    shards.photos(ROWS), renumber(shards.folder / "photos", [0, 1, 2, 4, 3])
    shards.captions(data(), "text", "--repair")
    for options in ({"roots": ["text", "latents"]}, {"roots": "latents", "extra": {"other": "text"}}):
        with pytest.raises(
            ValueError, match=r"000[34] was made from different photos.*/latents is the older"
        ):
            ShardDataset(**options, allow_partial=True)
    shards.latents(data(), "latents", "--repair")
    assert_rows(ShardDataset(["latents", "text"], sample=False), models, [0, 1, 2, 4, 3])


def test_a_photo_that_is_replaced_under_its_caption_is_harmless_only_to_the_text(shards):
    shards.photos(range(2))
    shards.latents("photos"), shards.latents("photos", "flipped", "--flip"), shards.captions("photos")
    put(shards.folder / "photos/0001.png", picture(7))
    shards.latents("photos")
    assert len(ShardDataset(["latents", "text"])) == 2
    with pytest.raises(ValueError, match=r"0001 was made from different photos.*/flipped is the older"):
        ShardDataset("latents", extra={"flipped": "flipped"})


def test_running_both_commands_mends_the_join_of_photos_that_have_no_captions(shards):
    for seed in (0, 1):
        put(shards.folder / "photos/dog.png", picture(seed))
        shards.latents("photos"), shards.captions("photos", caption="a dog")
        assert len(ShardDataset(["latents", "text"])) == 1


def test_new_captions_from_a_table_join_with_the_folder_of_their_photos(shards):
    shards.photos(range(2))
    put_lines(
        shards.folder / "photos/long.jsonl", [{"file_name": f"000{n}.png", "text": "a hen"} for n in (1, 0)]
    )
    shards.latents("photos"), shards.captions("photos/long.jsonl")
    assert [item["txt"] for item in ShardDataset(["latents", "text"])] == ["a hen"] * 2


@pytest.mark.parametrize("captions_read", [256, 0])
def test_other_photos_with_the_same_names_do_not_lend_their_captions(shards, monkeypatch, captions_read):
    monkeypatch.setattr("datasets._join._CAPTIONS_READ", captions_read)
    for name, number in (("a", 0), ("b", 1)):
        (
            put(shards.folder / name / "0.png", picture(number)),
            put(shards.folder / name / "0.txt", caption(number)),
        )
        shutil.make_archive(name, "zip", name)
    shards.latents("a.zip"), shards.captions("b.zip")
    for options in ({"roots": ["latents", "text"]}, {"roots": "latents", "extra": {"other": "text"}}):
        with pytest.raises(ValueError, match="0 has different captions, and nothing shows"):
            ShardDataset(**options)[0] if captions_read == 0 else ShardDataset(**options)


def test_extra_text_of_a_table_from_before_its_edit_is_refused(shards):
    data = write(shards, "metadata")
    shards.captions(data, "old", image_column="target")
    write(shards, "metadata", text=lambda number: caption(number + 1))
    shards.latents(data, image_column="target")
    with pytest.raises(ValueError, match=r"different rows.*/old is the older cache"):
        ShardDataset("latents", extra={"old": "old"})


def test_an_extra_cache_or_a_null_prompt_of_another_model_is_refused(shards, models):
    weights = shutil.copytree(models.t5, "other-t5") + "/model.safetensors"
    tensors = safetensors.torch.load_file(weights)
    safetensors.torch.save_file({name: 2 * each for name, each in tensors.items()}, weights, {"format": "pt"})
    shards.photos([1])
    shards.captions("photos"), shards.captions("photos", "again", null_prompt="same.pt")
    shards.captions("photos", "other", model_path="other-t5", null_prompt="other.pt")
    assert len(ShardDataset("text", extra={"again": "again"}, null_prompt="same.pt")) == 1
    for options in ({"extra": {"other": "other"}}, {"null_prompt": "other.pt"}):
        with pytest.raises(ValueError, match="other(.pt)? are from different models.* their t5 differ"):
            ShardDataset("text", **options)
        assert len(ShardDataset("text", **options, allow_other_models=True)) == 1


def test_a_table_whose_every_row_has_changed_is_still_one_table(shards, models):
    def write_table(numbers):
        put_lines(
            shards.folder / "data/metadata.jsonl",
            [{"file_name": f"{row}.png", "text": caption(n)} for row, n in enumerate(numbers)],
        )
        for row, number in enumerate(numbers):
            put(shards.folder / f"data/{row}.png", picture(number))

    write_table([0, 1, 2, 3])
    shards.latents("data"), shards.captions("data/metadata.jsonl")
    assert_rows(ShardDataset(["latents", "text"], sample=False), models, [0, 1, 2, 3])
    write_table([1, 2, 3])
    shards.latents("data", "latents", "--repair")
    with pytest.raises(ValueError, match=r"different rows.*/text is the older cache"):
        ShardDataset(["latents", "text"])


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("roots", [["frames", "text"], ["text", "frames"]], ids=" ".join)
def test_two_columns_join_by_row_beside_a_folder(shards, models, roots):
    put_lines(
        shards.folder / "frames/rows.jsonl",
        [{"target": f"{n}.png", "source": f"{n + 1}.png", "text": caption(n)} for n in range(3)],
    )
    for number in range(4):
        put(shards.folder / f"frames/{number}.png", picture(number))
    shards.captions("frames/rows.jsonl", image_column="target")
    shards.latents("frames/rows.jsonl", "source", image_column="source"), shards.latents("frames", "folder")
    roots = [name.replace("frames", "folder") for name in roots]
    data = ShardDataset(roots, extra={"source": "source"}, sample=False, allow_partial=True)
    assert_rows(data, models, range(3), source=True)


def test_an_images_second_row_is_not_taken_for_another_file(shards):
    put(shards.folder / "data/dog.png", picture(0)), put(shards.folder / "data/dog_1.png", picture(1))
    put(shards.folder / "data/rows.csv", "file_name,text\ndog.png,a dog\ndog.png,a red dog\n")
    shards.latents("data", "folder"), shards.latents("data/rows.csv"), shards.captions("data/rows.csv")
    assert len(ShardDataset(["latents", "text"])) == 2
    with pytest.raises(ValueError, match="text has several rows for an image"):
        ShardDataset(["folder", "text"])


def test_tables_that_were_not_copied_with_their_tars_are_not_trusted(shards):
    data = write(shards, "parquet")
    extract_all(shards, data)
    shutil.copytree("target", "copy")
    write(shards, "parquet", [1, 0, 2, 3, 4])
    shards.latents(data, "target", image_column="target")
    shutil.copytree("target", "copy", ignore=shutil.ignore_patterns("*.npy"), dirs_exist_ok=True)
    with pytest.raises(ValueError, match="needs the sample tables, which .*copy lacks"):
        ShardDataset(["copy", "text"])


def test_equal_captions_do_not_pair_two_photos_through_the_text(shards):
    extract_all(shards, write(shards, "parquet"))
    (shards.folder / "target/rows-00000.table.npy").unlink()
    assert len(ShardDataset(["target", "text"])) == len(ROWS)
    for roots in (["target", "text"], ["text", "target"]):
        with pytest.raises(ValueError, match="needs the sample tables, which .*target lacks"):
            ShardDataset(roots, extra={"source": "source"})


def test_two_folders_with_their_own_metadata_join_by_key(shards, models):
    for name, shift, numbers in (("photos", 0, [0, 1, 2]), ("sources", 1, [2, 0, 1])):
        rows = [{"file_name": f"{n}.png", "text": "before" if shift and n else caption(n)} for n in numbers]
        put_lines(shards.folder / name / "metadata.jsonl", rows)
        for n in numbers:
            put(shards.folder / name / f"{n}.png", picture(n + shift))
    shards.latents("photos", "target"), shards.latents("sources", "source"), shards.captions("photos")
    assert_rows(pairs(), models, [0, 1, 2], source=True)


def test_zips_may_repeat_their_keys(shards, models):
    for name, number in (("a", 0), ("b", 1)):
        (
            put(shards.folder / name / "0.png", picture(number)),
            put(shards.folder / name / "0.txt", caption(number)),
        )
        shutil.make_archive(f"zips/{name}", "zip", name)
    shards.latents("zips"), shards.captions("zips"), shards.latents("a", "folder")
    assert_rows(ShardDataset(["latents", "text"], sample=False), models, [0, 1])
    with pytest.raises(ValueError, match="text has the key 0 more than once"):
        ShardDataset(["folder", "text"])


def test_caches_that_cannot_be_one_data_set_are_refused(shards):
    shards.photos([0]), shards.photos([1], "others")
    shards.latents("photos"), shards.latents("photos", "flipped", "--flip"), shards.captions("others")
    with pytest.raises(ValueError, match=r"both hold latent.npy.*extra=.*\+"):
        ShardDataset(["latents", "flipped"])
    with pytest.raises(ValueError, match="no sample in common"):
        ShardDataset(["latents", "text"])


@pytest.mark.parametrize("form", ["folder", "zip", "parquet", "tars", "jsonl"])
def test_without_images_none_is_read_whole_and_a_new_one_costs_no_encoding(shards, form):
    def write_data(seed):
        large = np.random.default_rng(seed).bytes(1 << 20)
        files = {"0.jpg": large, "0.txt": b"a cat", "1.mp4": large, "1.txt": b"a dog"}
        for name, content in files.items():
            put(shards.folder / "folder" / name, content)
        put_tar(shards.folder / "tars/0.tar", files)
        put_lines(shards.folder / "rows.jsonl", [{"file_name": "folder/0.jpg", "text": "a cat"}])
        shards.parquet("rows.parquet", [{"image": {"bytes": large, "path": "0.jpg"}, "text": "a cat"}])
        shutil.make_archive("rows", "zip", "folder")

    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    data = form if form in ("folder", "tars") else f"rows.{form}"
    write_data(0)
    shards.captions(data)
    assert {name.partition(".")[2] for name in members_of(shards.folder / "text")} == {"txt", "t5.npy"}
    write_data(1)
    assert ("0 done, 1 skipped" if form in ("parquet", "tars") else "0 encoded") in shards.captions(data)
    if sys.platform == "linux":
        before = bytes_read()
        source = sources.shards(data, prompts=True, videos=True, images=False)
        for shard in source.items:
            list(source.read(shard)), source.digest(shard), source.stamp(shard)
        assert bytes_read() - before < 1 << 20


@pytest.mark.parametrize(
    "form", ["folder", "tar", "csv", "csv without the column", "parquet of images alone"]
)
def test_a_caption_for_the_samples_that_have_none(shards, form):
    files = {
        "0.png": picture(0),
        "1.png": picture(1),
        "1.txt": b" \r\n",
        "2.png": picture(2),
        "2.txt": b"a cat",
    }
    for name, content in files.items():
        put(shards.folder / "folder" / name, content)
    put_tar(shards.folder / "0.tar", files)
    put(shards.folder / "a.csv", "file_name,text\nfolder/0.png\nfolder/1.png,\nfolder/2.png,a cat\n")
    put(shards.folder / "b.csv", "file_name\nfolder/0.png\nfolder/1.png\nfolder/2.png\n")
    shards.parquet("c.parquet", {"image": list(map(picture, range(3)))})
    data = {"folder": "folder", "tar": "0.tar", "csv": "a.csv"}.get(form) or (
        "b.csv" if "csv" in form else "c.parquet"
    )
    given = 3 if " " in form else 2
    shards.latents(data)
    for text, flags in (("a dog", []), ("a red dog", []), ("a red dog", ["--images"])):
        assert f"which got --caption: {given}" in shards.text(data, "text", *flags, caption=text)
        assert [item["txt"] for item in ShardDataset(["latents", "text"])] == [text] * given + ["a cat"] * (
            3 - given
        )


def test_a_caption_that_is_ambiguous_is_not_replaced(shards):
    put_tar(shards.folder / "0.tar", {"0.png": picture(0), "0.en.txt": b"a cat", "0.fr.txt": b"un chat"})
    assert "--caption-column names one" in shards.captions("0.tar", caption="a dog", status=1)


@pytest.mark.parametrize("model", ["pyramid", "Flux", "QwenImage", "Wan", "ZImage"])
def test_dropout_gives_the_features_of_an_empty_caption(shards, models, tmp_path, model):
    path = models.pyramid if model == "pyramid" else stand_in_pipelines.pipeline(tmp_path / "model", model)
    put_lines(
        tmp_path / "prompts.jsonl", [{"text": text} for text in ("a red cat on a red car", "", "a dog")]
    )
    flags = [] if model == "pyramid" else ["--pipeline"]
    shards.text("prompts.jsonl", "text", *flags, model_path=path, null_prompt="null.pt", max_length=48)
    plain, dropped = (ShardDataset("text", null_prompt="null.pt", caption_dropout=rate) for rate in (0, 1))
    [expected] = ShardReader("text", 3, shuffle=False)
    ours = plain.collate([plain[0], dropped[0], plain[2]])
    assert ours.pop("txt") == expected.pop("txt") and ours.pop("key") != expected.pop("key")
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=2e-3)


def test_dropout_has_its_rate_and_refuses_a_file_with_other_shapes(shards, models):
    shards.photos([1, 2])
    shards.captions("photos", null_prompt="null.pt")
    shards.captions("photos", "other", model_path=models.pyramid, null_prompt="other.pt")
    torch.manual_seed(0)
    data = ShardDataset("text", null_prompt="null.pt", caption_dropout=0.25)
    assert 200 < sum(data[0]["txt"] == "" for _ in range(1000)) < 300
    by_rank = [(torch.manual_seed(0), [data[rank]["txt"] == "" for _ in range(400)])[1] for rank in (0, 1)]
    assert 10 < sum(map(all, zip(*by_rank, strict=True))) < 45  # With one seed, both drop a sixteenth.
    with pytest.raises(ValueError, match="other.pt does not fit the text features"):
        ShardDataset("text", null_prompt="other.pt")
    with pytest.raises(ValueError, match="needs null_prompt"):
        ShardDataset("text", caption_dropout=0.1)


def test_an_array_that_came_with_the_input_is_no_feature_of_either_cache(shards):
    def npy(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    members = {}
    for n in range(2):
        members |= {f"{n}.png": picture(n), f"{n}.txt": b"a cat", f"{n}.depth.npy": npy(np.ones(n + 1))}
        members |= {f"{n}.{name}.npy": npy(np.ones((n + 1, 2))) for name in ("mask", "sd_latent")}
        members[f"{n}.label.npy"] = npy(np.eye(2)[n])
        members |= {f"{n}.tags.npy": npy(np.array(["x"])), f"{n}.json": json.dumps({"n": n}).encode()}
    put_tar(shards.folder / "0.tar", members)
    shards.latents("0.tar"), shards.captions("0.tar")
    with pytest.warns(UserWarning, match="tags.npy is not a tensor"):
        with pytest.raises(
            ValueError, match=r'0.mask.npy .* both be called mask. Pass members=\["mask.npy"\]'
        ):
            ShardDataset(["latents", "text"])
        data = ShardDataset(["latents", "text"], members=["json", "absent", "mask.npy"])
        batch, [streamed] = data.collate([data[0], data[1]]), ShardReader("latents", 2, shuffle=False)
        assert next(iter(ShardReader("latents", 2)))["label"].shape == (2, 2)
    assert batch["mask.npy"] == [members[f"{n}.mask.npy"] for n in range(2)]
    assert batch["mask"].shape == (2, 300) and len(batch["sd_latent"]) == 2
    assert (
        [each.tolist() for each in batch["depth"]]
        == [each.tolist() for each in streamed["depth"]]
        == [[1], [1, 1]]
    )
    assert (batch["json"], batch["absent"]) == ([b'{"n": 0}', b'{"n": 1}'], [None, None])
    assert len(data.indices_by_shape()) == 1
