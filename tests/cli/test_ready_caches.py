"""Loaders refuse a cache that is not ready or is damaged, and `info` says so without data or model."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import datasets
from common.__main__ import info
from tests.released import caches, format_2, sample_tables
from tests.support import ROOT, execute, put, put_lines, run, snapshot

pytestmark = pytest.mark.usefixtures("no_workers")

JOBS = {name: command for name, (_, command) in (caches.JOBS | format_2.JOBS).items()}
PIXART = {"image_list_json": "../../data/InternData/data_info.json", "resolution": 32}
# Each job's loader, the output to damage, and a shape that `info` must show.
LAYOUTS = {
    "ddt": (lambda root, **flag: datasets.DDTLatents(root, **flag), "dog/*.pt", "mean: float16 (4, 4, 4)"),
    "repa": (lambda root, **flag: datasets.RepaLatents(root, **flag), "images/*/*.png", "float32 (8, 4, 4)"),
    "vq": (
        lambda root, **flag: datasets.VQCodes(root, "imagenet", 32, **flag),
        "*labels/*",
        "int64 (1, 2, 4)",
    ),
    "attention": (
        lambda root, **flag: datasets.AttentionMaps(root, **flag),
        "parts/*/*/*",
        "float16 (64, 64)",
    ),
    "buckets": (
        lambda root, **flag: datasets.ShardReader(root, 1, **flag),
        "1.tar",
        "latent.npy: float16 (8, ",
    ),
    "pyramid": (
        lambda root, **flag: datasets.PyramidText("data/captions.jsonl", root, **flag),
        "1.pt",
        "prompt_embed: float32 (1, 128, 32)",
    ),
    "sigma-latents": (
        lambda root, **flag: datasets.InternalDataSigma(root, load_vae_feat=True, **PIXART, **flag),
        "img*/*.npy",
        "float32 (8, 4, 4)",
    ),
    "sigma-text": (
        lambda root, **flag: datasets.InternalDataSigma(root, load_t5_feat=True, **PIXART, **flag),
        "sharegpt4v*/*.npz",
        "caption_feature: float16 (1, 300, 32)",
    ),
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return caches.unpack(tmp_path_factory.mktemp("released"), format_2.ARCHIVE, sample_tables.ARCHIVE)


def describe(*arguments, status=0):
    (app := typer.Typer()).command()(info)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("job", LAYOUTS)
def test_from_a_part_to_a_whole_cache_to_a_damaged_copy(unpacked, tmp_path, monkeypatch, job):
    (load, output, shape), command = LAYOUTS[job], JOBS[job].split()
    for part in ("data", "models"):
        (tmp_path / part).symlink_to(unpacked / part)
    monkeypatch.chdir(tmp_path)
    run(*command, limit=1, device="cpu")
    [root] = tmp_path.glob("caches/*")
    with pytest.raises(ValueError, match=rf"(?s)not ready.*allow_partial=True.*\n  {command[0]}.py --"):
        load(root)
    part = len(load(root, allow_partial=True))
    assert not list(root.glob("*/dataset.json"))
    text = describe(root, "--verify")
    assert "ready     NO" in text and " finished, 0 failed, of " in text

    run(*command, device="cpu")
    assert len(load(root)) >= part and not list(root.rglob("*.partial"))
    shutil.copytree(root, bare := root.with_name("bare"), ignore=shutil.ignore_patterns(".featcache"))
    assert len(load(bare)) == len(load(root))
    assert "has no record" in describe(bare, status=2)

    (tmp_path / "data").unlink(), (tmp_path / "models").unlink()
    copy = shutil.copytree(root, tmp_path / "received", copy_function=shutil.copyfile)
    before, text = snapshot(copy), describe(copy, "--verify")
    count = (caches.JOBS | format_2.JOBS)[job][0]
    for part in ("ready     yes", f"{command[0]}.py --", ": models/", 'dtype="fp32"', shape, "0 faults"):
        assert part in text
    assert f"counts    {count - (job == 'sigma-text')} " in text  # The null prompt is no item.
    assert f"Verified {count} outputs" in text and snapshot(copy) == before
    for index in copy.glob("*/dataset.json"):
        put(index, index.read_text().replace("1]", "7]"))
        assert "dataset.json: it is missing, or differs" in describe(copy, "--verify", status=1)
    if job == "ddt":
        (copy / "ant").mkdir()
        assert "ant/: this class folder" in describe(copy, "--verify", status=1)
    flip_a_bit(damaged := min(copy.glob(output)))
    assert "differs from its checksum" in describe(copy, "--verify", status=1)
    damaged.unlink()
    assert f"{damaged}: No such file" in describe(copy, "--verify", status=1)


def test_released_caches_are_described_and_verified(unpacked):
    for root in ("ddt", "ddt-failed", "vq_flip", "attention", "from-tars", "pipeline-flux", "zip-text"):
        text = describe(unpacked / "caches" / root, "--verify")
        assert "ready     not recorded" in text and "  shape  " in text, root


def test_a_long_journal_is_not_parsed_for_its_count(unpacked, monkeypatch):
    monkeypatch.setattr("common.cache.info._QUICK_JOURNAL_BYTES", 10)
    assert "at most 3 items finished; --verify counts" in describe(unpacked / "caches/ddt")


def test_another_lists_unfinished_cache_does_not_stop_pyramids_loader(shards, models):
    for name, flags in (("a", {}), ("b", {"limit": 1})):
        put_lines(Path(f"{name}.jsonl"), [{"text": "a cat", "text_fea": f"{name}/{n}.pt"} for n in range(2)])
        run(
            "extract_text_features",
            anno_file=f"{name}.jsonl",
            model_path=models.pyramid,
            device="cpu",
            **flags,
        )
    assert len(datasets.PyramidText("a.jsonl")) == 2
    with pytest.raises(ValueError, match="(?s)is not ready.*b.jsonl"):
        datasets.PyramidText("b.jsonl")


def test_what_lies_around_the_shards_is_verified_too(shards):
    shards.photos(range(4))
    shards.latents("photos"), shards.text("latents", null_prompt="null.pt")
    Path("null.pt").unlink()  # A colleague gets only the folder.
    assert "1 output outside this folder" in describe("text", "--verify")
    index = json.loads(Path("text/index.json").read_text())
    damage = {
        "its sample table is damaged": lambda root: flip_a_bit(root / "00001.table.npy"),
        "index.json: it is missing, or differs": lambda root: put(
            root / "index.json", json.dumps(index | {"scaling_factor": 1})
        ),
        "2 outputs should be there": lambda root: shutil.rmtree(root / ".featcache/webdataset/journal"),
        "record.json is damaged": lambda root: put(root / ".featcache/webdataset/record.json", "{"),
    }
    for number, (message, spoil) in enumerate(damage.items()):
        spoil(copy := shutil.copytree("text", shards.folder / str(number)))
        assert message in describe(copy, "--verify", status=1)
    with pytest.raises(OSError, match="00001.table.npy.*does not match its checksum"):
        datasets.ShardDataset("0")


@pytest.mark.parametrize("member", ["latent.npy", "t5.npy", "txt"])
def test_a_loader_stops_at_a_damaged_member_also_if_it_came_with_the_input(shards, member):
    shards.photos(range(3))
    shards.latents("photos"), shards.text("latents")
    with tarfile.open("text/00000.tar") as tar:
        header = tar.getmember(f"0001.{member}")
    flip_a_bit(Path("text/00000.tar"), header.offset_data + header.size - 1)
    for loader in (datasets.ShardDataset("text"), datasets.ShardReader("text", 1)):
        with pytest.raises(OSError, match="00000.tar.*0001 does not match its checksum"):
            list(loader)


def test_a_released_table_guards_the_features_of_its_own_run(unpacked, tmp_path):
    root = shutil.copytree(unpacked / "caches/zip-latents", tmp_path / "copy")
    with tarfile.open(path := min(root.glob("*.tar"))) as tar:
        flip_a_bit(path, tar.getmember("dog/c.latent.npy").offset_data + 200)
    with pytest.raises(OSError, match="dog/c does not match its checksum"):
        list(datasets.ShardDataset(root))


def test_the_length_of_the_captions_is_the_caches(shards):
    put_lines(Path("prompts.jsonl"), [{"text": "a cat " * 220}, {"text": "a dog"}])
    shards.text("prompts.jsonl", max_length=512)
    [batch] = datasets.ShardReader("text", 2, shuffle=False)
    assert batch["t5"].shape[:2] == (2, 512) and batch["mask"].sum(1).tolist() == [441, 3]


def test_a_pasted_copy_answers_without_torch(unpacked, tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    put(tmp_path / "torch.py", "raise SystemExit('torch was imported')")
    for cache in ("ddt", "pipeline-flux"):
        text = execute(sys.executable, "-m", "common", unpacked / "caches" / cache, cwd=tmp_path, fresh=True)
        assert "fingerprint" in text and "  shape  " in text
