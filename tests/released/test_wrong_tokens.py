"""Released caches of --pipeline: those with right tokens stay, and the others are corrected or refused."""

import pytest
import torch

from datasets import ShardDataset
from tests.released import wrong_tokens
from tests.released.wrong_tokens import command
from tests.support import run


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    wrong_tokens.unpack(tmp_path)
    monkeypatch.chdir(tmp_path)


def features(cache):
    """Without the rows that HunyuanImage masks, which a new cache does not store."""
    items = [
        {name: value for name, value in item.items() if "prompt" in name} for item in ShardDataset(cache)
    ]
    for item in (item for item in items if "prompt_embeds_mask" in item):
        real = item["prompt_embeds_mask"].bool()
        item |= {name: item[name][real] for name in ("prompt_embeds", "prompt_embeds_mask")}
    return items


@pytest.mark.parametrize(("kind", "wrong"), [("Flux", 1), ("Wan", 1), ("ZImage", 0), ("HunyuanImage", 0)])
def test_only_a_shard_with_wrong_tokens_is_redone(kind, wrong):
    before = features(f"caches/{kind}")
    assert f"{wrong} stale" in run(*command(kind), "--check", status=wrong)
    output = run(*command(kind))
    assert f"{wrong} done, {2 - wrong} skipped" in output
    assert ("gave some captions wrong tokens: 1 (odd.tar)" in output) == bool(wrong)
    run(*command(kind, "fresh"))
    fresh = features(f"fresh/{kind}")
    torch.testing.assert_close(features(f"caches/{kind}"), fresh, atol=1e-4, rtol=0)
    assert any((before[1][name] - fresh[1][name]).abs().max() > 0.01 for name in fresh[1]) == bool(wrong)
    assert "0 done, 2 skipped" in run(*command(kind))
    run(*command(kind), "--check")


def test_a_plain_umt5s_shard_with_an_unknown_character_is_redone():
    plain = wrong_tokens.plain_umt5()
    assert "stale: odd.tar" in run(*plain, "--check", status=1) and "1 done, 1 skipped" in run(*plain)
    run(*plain, "--check")


@pytest.mark.parametrize("flags", [[], ["--check"]], ids=str)
def test_a_cache_without_spaces_is_refused_with_the_reason(flags):
    output = run(*command("HunyuanVideo"), *flags, status=2)
    assert "every caption of HunyuanVideoPipeline wrongly" in output and "prompt_handling: " in output
    assert "--overwrite" in output and "2 done" in run(*command("HunyuanVideo"), "--overwrite")
