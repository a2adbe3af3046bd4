import json
import os
import shutil

import numpy as np
import pytest
import xxhash
from safetensors.numpy import save_file

from common import models
from common.errors import UsageError
from common.models import ModelFiles
from common.models.fingerprint import fingerprint, signature


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text('{"width": 8, "_name_or_path": "here", "act": "silu"}')
    save_file({"weight": np.arange(1000, dtype=np.float32)}, folder / "model.safetensors")
    return folder


def of(folder, kind="weights"):
    return fingerprint(models.locate(folder, kind=kind))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_the_stored_format_does_not_change(tmp_path):
    config, weights = tmp_path / "config.json", tmp_path / "weights.bin"
    config.write_text('{"b": [1, 2.5, null], "a": "é", "transformers_version": "5"}', encoding="utf-8")
    weights.write_bytes(bytes(range(256)) * 5000)
    parts = [b'{"a":"\\u00e9","b":[1,2.5,null]}', weights.read_bytes()]
    by_hand = xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, parts)))
    assert (
        fingerprint(ModelFiles("m", tmp_path, (config, weights)))
        == by_hand
        == "d5268c601143784be15f6c5645e70e1c"
    )


def test_copying_renaming_and_other_files_change_nothing(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "elsewhere")
    (copy / "README.md").write_text("notes")
    (copy / "pytorch_model.bin").write_bytes(b"a format that is not used")
    assert of(copy) == of(model)
    renamed = (copy / "model.safetensors").rename(tmp_path / "renamed.safetensors")
    assert fingerprint(models.locate_file(renamed)) == fingerprint(
        models.locate_file(model / "model.safetensors")
    )


def test_a_config_counts_by_its_settings_alone(model):
    before = of(model)
    settings = {"act": "silu", "width": 8, "_name_or_path": "there", "_diffusers_version": "1"}
    (model / "config.json").write_text(json.dumps(settings, indent=4))
    assert of(model) == before
    (model / "config.json").write_text(json.dumps(settings | {"act": "gelu"}))
    assert of(model) != before


def test_one_bit_of_the_weights_counts(model):
    before = of(model)
    flip_last_byte(model / "model.safetensors")
    assert of(model) != before


def test_every_token_of_a_vocabulary_counts(tmp_path):
    (tmp_path / "merges.txt").write_text("a b")
    (tmp_path / "vocab.json").write_text('{"is_local": 0}')
    before = of(tmp_path, "tokenizer")
    (tmp_path / "vocab.json").write_text('{"is_local": 1}')
    assert of(tmp_path, "tokenizer") != before


def test_broken_json_is_wrong_usage(model):
    (model / "config.json").write_text('{"width": ')
    with pytest.raises(UsageError, match="Cannot read .*model"):
        of(model)


def test_the_signature_sees_a_replacement_that_keeps_size_and_mtime(model):
    files = models.locate(model)
    before, status = signature(files), files.files[1].stat()
    assert signature(models.locate(model)) == before
    flip_last_byte(files.files[1])
    os.utime(files.files[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    while files.files[1].stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        os.utime(files.files[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert signature(files) != before


def test_the_signature_follows_links(model, tmp_path):
    (tmp_path / "link").symlink_to(model)
    assert signature(models.locate(tmp_path / "link")) == signature(models.locate(model))
    assert signature(models.locate(shutil.copytree(model, tmp_path / "copy"))) != signature(
        models.locate(model)
    )
