import pytest
import torch

from benchmarks import reader

pytestmark = pytest.mark.exhaustive  # Only developers run the benchmarks.


@pytest.mark.parametrize("text_width", [0, 8])
@pytest.mark.parametrize("loader", [reader.reader, reader.dataset])
def test_all_sides_make_the_same_batches(tmp_path, monkeypatch, loader, text_width):
    monkeypatch.setattr(torch, "randn", lambda shape, **_: torch.full(shape, 0.5))
    monkeypatch.setattr(torch.Tensor, "normal_", lambda tensor, **_: tensor.fill_(0.5))
    reader.write_shards(tmp_path, reader.Case((4, 2, 2), text_width, 2, 2), 4)
    ours, theirs = (list(side(tmp_path, 2, 0, shuffle=False)) for side in (loader, reader.library))
    assert len(ours) == 8
    for name in ("key", "txt"):
        assert [batch.pop(name) for batch in ours] == [batch.pop(name) for batch in theirs]
    torch.testing.assert_close([{name: batch[name] for name in theirs[0]} for batch in ours], theirs)


def test_a_run_prints_a_row_for_each_case(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reader, "CASES", {"tiny": reader.Case((4, 3, 2, 2), 8, 2, 2)})
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    reader.main(rounds=1, work_dir=tmp_path)
    assert "| tiny | " in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
