import io
import json
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datasets
from tests import reference
from tests.support import put, put_lines, put_tar, run, tar_members, visible_files

pytestmark = pytest.mark.usefixtures("no_workers")

CAPTIONS = ["A cat.", "a very long story " * 60, "", "It’s “quoted” &amp; more", "A cat."]
AS_CLIP_SEES_THEM = [*CAPTIONS[:3], 'It\'s "quoted" & more', CAPTIONS[4]]


def text(*arguments, **flags):
    return run("extract_text_features", *arguments, device="cpu", **flags)


def annotate(path, captions=CAPTIONS, folder="features"):
    return put_lines(
        path, [{"text": caption, "text_fea": f"{folder}/{n}.pt"} for n, caption in enumerate(captions)]
    )


@pytest.mark.parametrize(
    ("model_name", "arguments"),
    [("pyramid_flux", []), ("pyramid_mmdit", ["--no-fast"]), ("pyramid_flux", ["--padding=zero"])],
)
def test_pyramid_equals_the_stock_models(tmp_path, monkeypatch, models, flan_t5, model_name, arguments):
    monkeypatch.chdir(tmp_path)
    pipeline = models.make("pyramid", f"{model_name}-flan", model_name, t5=flan_t5)
    anno_file = annotate(tmp_path / "lists" / "anno.jsonl")
    original_flags = [
        "--anno_file",
        anno_file,
        "--model_path",
        pipeline,
        "--model_name",
        model_name,
        "--batch_size",
        3,
    ]
    output = text(*original_flags, "--model_dtype", "fp32", *arguments, null_prompt="null.pt")
    assert "6 done" in output and "Captions truncated: 1" in output and "line 2" in output
    assert ("T5: fast path" in output) == ("--no-fast" not in arguments)
    expected = reference.t5_features(flan_t5, CAPTIONS, 128)
    for number, (embed, mask) in enumerate(expected):
        stored = torch.load(tmp_path / f"features/{number}.pt", weights_only=True)
        caption = AS_CLIP_SEES_THEM[number]
        if model_name == "pyramid_flux":
            pooled = reference.clip_output(pipeline, "", caption, False).pooler_output
        else:
            pooled = torch.cat(
                [reference.clip_output(pipeline, n, caption, True).text_embeds for n in ("", "_2")], -1
            )
        embed = embed * mask[..., None] if "--padding=zero" in arguments else embed
        wanted = {"prompt_embed": embed, "prompt_attention_mask": mask, "pooled_prompt_embed": pooled}
        torch.testing.assert_close(stored, wanted, atol=1e-4, rtol=0)
        assert all(value.untyped_storage().nbytes() == value.nbytes for value in stored.values())
    torch.testing.assert_close(torch.load("null.pt")["prompt_embed"], expected[2][0], atol=1e-4, rtol=0)
    assert (tmp_path / "lists" / ".featcache").is_dir()
    batch = next(iter(DataLoader(datasets.PyramidText(anno_file), batch_size=5, num_workers=1)))
    assert batch["text"] == CAPTIONS and batch["prompt_embed"].shape == (5, 1, 128, 512)


def test_a_rerun_keeps_the_caches_type_and_refuses_another(tmp_path, models):
    flags = {"anno_file": annotate(tmp_path / "anno.jsonl"), "model_path": models.pyramid, "output": tmp_path}
    text(dtype="bf16", limit=2, **flags)
    assert "3 done, 2 skipped" in text(**flags)
    assert torch.load(tmp_path / "features/4.pt")["prompt_embed"].dtype == torch.bfloat16
    assert 'dtype: "bf16" in the cache, "fp32" now' in text(dtype="fp32", status=2, **flags)


def test_a_repeated_caption_is_encoded_once(tmp_path, monkeypatch, models):
    from common.fast_t5 import FastT5

    rows = []
    original = FastT5.__call__
    monkeypatch.setattr(
        FastT5, "__call__", lambda self, ids, *a, **k: rows.append(len(ids)) or original(self, ids, *a, **k)
    )
    anno_file = annotate(tmp_path / "anno.jsonl", ["a cat", "a dog", "a hen"] * 10)
    assert "30 done" in text(anno_file=anno_file, model_path=models.pyramid, output=tmp_path, batch_size=2)
    assert rows == [2, 1]


def test_a_changed_caption_is_redone_and_a_moved_cache_is_not(tmp_path, models):
    anno_file = annotate(tmp_path / "lists/anno.jsonl", ["a cat", "a dog"], tmp_path / "here")
    text(anno_file=anno_file, model_path=models.pyramid)
    shutil.move(tmp_path / "here", tmp_path / "there")
    annotate(anno_file, ["a cat", "a dog"], tmp_path / "there")
    assert "0 done, 2 skipped" in text(anno_file=anno_file, model_path=models.pyramid)
    annotate(anno_file, ["a cat", "a hen"], tmp_path / "there")
    assert "1 done, 1 skipped" in text(anno_file=anno_file, model_path=models.pyramid)
    [(expected, _)] = reference.t5_features(models.pyramid / "t5", ["a hen"], 128)
    torch.testing.assert_close(
        torch.load(tmp_path / "there/1.pt")["prompt_embed"], expected, atol=1e-4, rtol=0
    )


def test_bad_rows_name_their_lines_and_the_rest_go_on(tmp_path, models):
    good = [json.dumps({"text": "fine", "text_fea": f"out/{name}.pt"}) for name in "ab"]
    bad = [
        '{"text": null, "text_fea": "out/c.pt"}',
        '{"text": "cut',
        '{"text": "no path"}',
        json.dumps({"text": "x", "text_fea": "y" * 300}),
    ]
    anno_file = put(tmp_path / "anno.jsonl", "\n".join([good[0], "", *bad, good[1]]))
    flags = {"anno_file": anno_file, "model_path": models.pyramid, "output": tmp_path}
    output = text(clean_list=tmp_path / "clean.jsonl", status=1, **flags)
    for message in (
        'line 3: "text" is null',
        "line 4: not valid JSON",
        'line 5: "text_fea" is missing',
        "line 6): its output cannot be named",
    ):
        assert message in output
    assert visible_files(tmp_path / "out") == ["a.pt", "b.pt"]
    assert (tmp_path / "clean.jsonl").read_text().splitlines() == good
    assert "2 skipped, 4 failed" in text(allow_failures=4, **flags)


def test_an_output_that_is_an_input_is_refused(tmp_path, models):
    anno_file = put_lines(tmp_path / "anno.jsonl", [{"text": "a", "text_fea": "link/anno.jsonl"}])
    (tmp_path / "link").symlink_to(tmp_path)
    before = anno_file.read_bytes()
    assert "which is an input" in text(
        "--overwrite", anno_file=anno_file, model_path=models.pyramid, output=tmp_path, status=2
    )
    assert anno_file.read_bytes() == before


def test_an_edited_copy_of_the_list_shares_its_record(tmp_path, models):
    flags = {"model_path": models.pyramid, "output": tmp_path}
    text(anno_file=annotate(tmp_path / "v1.jsonl", ["a cat", "a dog"]), **flags)
    flags["anno_file"] = annotate(tmp_path / "v2.jsonl", ["a cat", "a hen"])
    assert "another list or data path" in text(status=2, **flags)
    assert "1 done, 1 skipped" in text("--repair", **flags)


def test_captions_with_unknown_tokens_are_counted_and_named(tmp_path, models):
    anno_file = annotate(tmp_path / "anno.jsonl", ["a cat", "一只猫", "一只狗"])
    output = text(anno_file=anno_file, model_path=models.pyramid, output=tmp_path)
    [line] = [line for line in output.splitlines() if "the tokenizer does not know: 2" in line]
    assert "line 2" in line and "line 3" in line and "line 1" not in line


def test_two_lists_in_one_folder_may_have_different_models(tmp_path, models):
    for name in ("pyramid_flux", "pyramid_mmdit"):
        anno_file = annotate(tmp_path / f"{name}.jsonl", ["a cat"], tmp_path / name)
        text(anno_file=anno_file, model_path=models.make("pyramid", name, name), model_name=name)
    widths = [torch.load(path)["pooled_prompt_embed"].shape[1] for path in sorted(tmp_path.glob("*/0.pt"))]
    assert widths == [32, 32 + 48]


def test_multi_scale_gives_the_names_of_sigmas_multi_scale_loader(tmp_path, models):
    put(tmp_path / "data_info.json", json.dumps([{"path": "part0/img0.png", "prompt": "a cat", "ratio": 1}]))
    flags = {"data_path": tmp_path, "model_path": models.t5}
    text("--multi-scale", layout="pixart-sigma", **flags)
    assert visible_files(tmp_path / "caption_features_new") == ["part0_img0.npz"]
    assert "is for --layout pixart-sigma" in text("--multi-scale", layout="pixart-alpha", status=2, **flags)


def test_caption_column_chooses_the_caption(tmp_path, models):
    put_tar(tmp_path / "in/0.tar", {"a.txt": b"a cat", "a.json": b'{"long": "a red dog sits"}'})
    flags = {"layout": "webdataset", "data_path": tmp_path / "in", "output": tmp_path / "out"}
    text(model_path=models.t5, caption_column="long", **flags)
    [(expected, _)] = reference.t5_features(models.t5, ["a red dog sits"], 5)
    feature = np.load(io.BytesIO(tar_members(tmp_path / "out/0.tar")["a.t5.npy"]))
    np.testing.assert_allclose(feature, expected[0], atol=5e-3)
