"""Today's code computes the hashes that released caches hold. With another value, they would all be stale.

The sample tables' hashes are compared in test_caches.py, and a URL's stamps in test_histories.py.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.released import caches, format_2, sample_tables, whole_inputs
from tests.support import journal, run

JOBS = {name: command for name, (_, command) in (caches.JOBS | format_2.JOBS | sample_tables.JOBS).items()}
# One for each way in which an input is hashed.
KINDS = """
    ddt sigma-multi-scale sigma-text pyramid vq-list attention-coco repa from-tars classes kohya zip tar-gz
    csv tsv jsonl captions-alone metadata prompts parquet-images parquet-paths parquet-unread video
    video-table pipeline-flux tars-text edits-source edits-text
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return caches.unpack(tmp_path_factory.mktemp("released"), format_2.ARCHIVE, sample_tables.ARCHIVE)


def assert_same_hashes(command, released, new):
    """The command makes the cache `new`, of which `released` is the earlier release's."""
    old_defaults = caches.released_defaults(command)
    run(*command.replace(str(released), str(new)).split(), *old_defaults, device="cpu", num_workers=0)
    [made] = new.glob(".featcache/*")
    old = released / ".featcache" / made.name
    ours, theirs = (json.loads((record / "record.json").read_text()) for record in (made, old))
    assert ours["settings"].items() >= theirs["settings"].items()
    assert fingerprints(ours) == fingerprints(theirs)
    assert input_digests(made) == input_digests(old)


def fingerprints(record):
    return {role: model["fingerprint"] for role, model in record["models"].items()}


def input_digests(record):
    return sorted(entry[1] for entry in journal(record).values())


@pytest.mark.parametrize("job", KINDS)
def test_a_new_cache_has_the_released_digests_and_fingerprints(unpacked, tmp_path, monkeypatch, job):
    for part in ("data", "models"):
        (tmp_path / part).symlink_to(unpacked / part)
    monkeypatch.chdir(tmp_path)
    name = re.findall(r"caches/[\w-]+", JOBS[job])[-1]
    shutil.copytree(unpacked / name, name)
    assert_same_hashes(JOBS[job], Path(name), tmp_path / "new_flip")


def test_text_without_glimpses_of_its_photos_stays_finished_until_a_caption_changes(
    unpacked, tmp_path, monkeypatch
):
    """A new cache's digest covers the glimpses too, so this one kind is not among those above."""
    (tmp_path / "models").symlink_to(unpacked / "models")
    monkeypatch.chdir(tmp_path)
    for part in ("data/classes", "caches/zip-text"):
        shutil.copytree(unpacked / part, part)
    for done in ("0 done", "1 done"):
        shutil.make_archive("data/pets", "zip", "data/classes")
        assert done in run(*JOBS["zip-text"].split(), device="cpu")
        Path("data/classes/cat/a.txt").write_text("a hen")


@pytest.mark.parametrize("job", ["Flux2", "HunyuanImage", "LTX", "PixArtSigma", "Sana"])
def test_a_pipeline_has_its_released_prompt_handling(tmp_path, monkeypatch, job):
    from common.pipelines import TextPipeline

    monkeypatch.chdir(whole_inputs.unpack(tmp_path))
    stored = json.loads((tmp_path / f"caches/{job}/.featcache/webdataset/record.json").read_text())[
        "settings"
    ]
    length = re.search(r"--max-length (\d+)", whole_inputs.JOBS[job])
    pipeline = TextPipeline(f"models/{job}", max_length=length and int(length[1]), trimmed_padding=False)
    assert pipeline.settings["prompt_handling"] == stored["prompt_handling"]
