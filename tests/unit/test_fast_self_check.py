import contextlib
import copy

import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image

from common import messages
from common.kernels.self_check import SelfCheck
from tests import reference
from tests.support import PHOTO_NAMES, PHOTOS

BATCH = torch.arange(1.0, 13.0).view(4, 3)
CPU = torch.device("cpu")


class Paths:
    """A stock path that returns `truth`, and a fast path that returns or raises `answer`."""

    def __init__(self, answer, truth=BATCH):
        self.answer, self.truth, self.calls, self.check = answer, truth, [], SelfCheck("Encoder")

    def fast(self):
        self.calls.append("fast")
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    def stock(self, items):
        self.calls.append(torch.arange(len(self.truth))[items].tolist())
        return self.truth[items]

    def run(self, mode=0):
        return self.check.run(self.fast, self.stock, len(BATCH), mode, CPU)


@pytest.fixture(autouse=True)
def late_faults():
    yield messages.late_faults
    messages.late_faults.clear()


def test_both_ends_are_compared_once_for_each_mode(caplog):
    paths = Paths(BATCH * (1 + 1e-6))
    assert all(paths.run(mode) is paths.answer for mode in (0, 0, 1, 0))
    assert [call if call == "fast" else (call[0], call[-1]) for call in paths.calls] == [
        "fast", (0, 3), "fast", "fast", (0, 3), "fast"
    ]  # fmt: skip
    assert not caplog.messages


def test_one_item_of_any_place_is_compared_again_every_few_hundred_calls():
    paths = Paths(BATCH.clone())
    for _ in range(9000):
        paths.run()
    _, *later = (call for call in paths.calls if call != "fast")
    assert len(later) == 30 and set(map(tuple, later)) == {(0,), (1,), (2,), (3,)}


def test_a_fault_at_one_position_is_found_though_the_item_is_close(caplog):
    truth = torch.randn(4, 64, 64, 8, generator=torch.Generator().manual_seed(0))
    paths = Paths(truth.clone(), truth)
    paths.check = SelfCheck("Encoder", tolerance=1e-2)  # as on CUDA
    paths.answer[0, 8:10, 16:20] *= 0.85
    assert (paths.answer[0] - truth[0]).norm() < 0.01 * truth[0].norm()
    assert torch.equal(paths.run(), truth) and "1.5e-01 at the worst position" in caplog.text


@pytest.mark.parametrize("fault", ["always the same", "a race"])
def test_a_later_fault_in_a_middle_item_is_found_and_is_held_against_earlier_results(
    caplog, late_faults, fault
):
    paths = Paths(BATCH.clone())
    paths.run()
    fast, middle = paths.fast, torch.tensor([[0], [1], [1], [0]])
    paths.fast = lambda: fast() + middle * (1 if fault == "always the same" else torch.rand(()))
    for _ in range(3000):
        result = paths.run()
    assert torch.equal(result, BATCH) and "from here on" in caplog.text
    [message] = late_faults
    assert "--overwrite and --no-fast" in message


def test_an_item_that_rounds_badly_gets_the_stock_result_and_stops_nothing(caplog, late_faults):
    paths = Paths(BATCH.clone())
    for _ in range(299):
        paths.run()
    good, paths.answer = paths.answer, BATCH * 1.01
    assert torch.equal(paths.run(), BATCH)
    paths.answer = good
    assert all(paths.run() is good for _ in range(600))
    [warning] = caplog.messages
    assert "may be rounding" in warning and not late_faults


def test_one_odd_clip_in_many_pieces_stops_nothing(late_faults):
    paths = Paths(good := BATCH.clone())
    paths.check = SelfCheck("Encoder", takes_pieces=True)
    for call in range(1000):
        paths.answer = BATCH * 1.01 if 290 < call < 380 else good
        paths.run()
    assert not paths.check.failed and not late_faults


@pytest.mark.parametrize(
    "answer",
    [
        BATCH * 1.001,
        BATCH * torch.nan,
        BATCH.index_fill(0, torch.tensor(3), 0),
        BATCH[:, :2],
        RuntimeError("no compiler"),
    ],
    ids=["slightly off", "not a number", "last item", "another shape", "raises"],
)
def test_a_faulty_path_is_given_up_for_good(caplog, answer):
    paths = Paths(answer)
    assert torch.equal(paths.run(), BATCH) and torch.equal(paths.run(mode=1), BATCH)
    assert paths.calls.count("fast") == 1
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_later_failure_also_falls_back(caplog):
    paths = Paths(BATCH)
    paths.run()
    paths.answer = RuntimeError("no compiler")
    assert torch.equal(paths.run(), BATCH)
    assert "no compiler" in caplog.text


@pytest.mark.parametrize(("times", "kept"), [(4, True), (-4, True), (6, False), (-6, False)])
def test_a_path_may_be_a_few_times_as_far_from_float32_as_the_stock_one(times, kept):
    ones = torch.ones(2, 3, dtype=torch.bfloat16)
    answer = ones * (1 + times / 128)

    def stock(items):
        result = ones[items] * 1
        return result if result.dtype == torch.float32 else result + 1 / 128

    assert (SelfCheck("Encoder").run(lambda: answer, stock, 2, 0, CPU) is answer) == kept


def test_zeros_do_not_pass_however_the_stock_path_rounds():
    ones, check = torch.ones(2, 3, dtype=torch.bfloat16), SelfCheck("Encoder")

    def stock(items):
        result = ones[items] * 1
        return result if result.dtype == torch.float32 else result * 1.25

    check.run(lambda: 0 * ones, stock, 2, 0, CPU)
    assert check.failed


@pytest.mark.parametrize("items", [1, 2])
def test_no_room_for_float32_halves_a_batch_and_at_last_ends_the_fast_path(caplog, items):
    ones, check = torch.ones(items, 3, dtype=torch.bfloat16), SelfCheck("Encoder")

    def stock(items):
        if (result := ones[items] * 1).dtype == torch.float32:
            raise torch.OutOfMemoryError
        return result

    with contextlib.suppress(torch.OutOfMemoryError):
        assert torch.equal(check.run(lambda: 2 * ones, stock, items, 0, CPU), ones)
    assert check.failed == ("does not fit" in caplog.text) == (items == 1)


def test_a_fast_path_that_cannot_be_compared_in_float32_is_given_up(caplog):
    ones = torch.ones(2, 3, dtype=torch.bfloat16)

    def stock(items):
        if (result := ones[items] * 1).dtype == torch.float32:
            raise RuntimeError("no float32 kernel")
        return result

    assert torch.equal(SelfCheck("Encoder").run(lambda: 2 * ones, stock, 2, 0, CPU), ones)
    assert "no float32 kernel" in caplog.text


def test_float32_needs_room_for_one_item_only():
    ones = torch.ones(8, 3, dtype=torch.bfloat16)
    answer = ones * (1 + 2 / 128)

    def stock(items):
        if (result := ones[items] * 1).dtype == torch.bfloat16:
            return result + 1 / 128
        if len(result) > 1:
            raise torch.OutOfMemoryError
        return result

    assert SelfCheck("Encoder").run(lambda: answer, stock, 8, 0, CPU) is answer


def with_other_rounding(encoder):
    encoder.to(memory_format=torch.channels_last)


def without_attention(encoder):
    encoder.mid_block.attentions[0] = None


def with_wrong_padding(encoder):
    layer = encoder.down_blocks[2].downsamplers[0]
    layer.padding, layer.conv.padding = 1, (1, 1)


@pytest.mark.parametrize("change", [with_other_rounding, without_attention, with_wrong_padding])
@torch.no_grad()
def test_bf16_hides_no_error_in_the_published_sd_encoder(monkeypatch, change):
    convolve = torch.nn.functional.conv2d

    def as_cudnn_does(x, weight, bias, *rest):
        """It sums in float32. A CPU without bf16 instructions would take minutes."""
        return convolve(x.float(), weight.float(), bias.float(), *rest).to(x.dtype)

    monkeypatch.setattr(torch.nn.functional, "conv2d", as_cudnn_does)
    stock = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-ema").encoder.bfloat16()
    change(changed := copy.deepcopy(stock))
    photos = [reference.adm(Image.open(PHOTOS / name), 64) for name in PHOTO_NAMES[:2]]
    pixels, check = torch.cat(list(map(reference.tensor, photos))).bfloat16(), SelfCheck("Encoder")
    check.run(lambda: changed(pixels), lambda items: stock(pixels[items]), 2, 0, CPU)
    assert check.failed == (change is not with_other_rounding)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_running_out_of_memory_reaches_the_caller_and_decides_nothing(error):
    paths = Paths(error)
    with pytest.raises(type(error)):
        paths.run()
    paths.answer = BATCH.clone()
    assert paths.run() is paths.answer
    assert paths.calls[:2] == ["fast", "fast"] and len(paths.calls) == 3


@pytest.mark.parametrize("later", [BATCH.clone(), BATCH * 2], ids=["right", "wrong"])
def test_a_stock_overflow_is_returned_and_decides_nothing(caplog, later):
    paths = Paths(BATCH, truth=BATCH * torch.inf)
    assert torch.equal(paths.run(), paths.truth)
    assert not caplog.messages
    paths.answer, paths.truth = later, BATCH
    assert torch.equal(paths.run(), BATCH)
    assert paths.check.failed != torch.equal(later, BATCH)


def test_an_input_that_both_paths_refuse_decides_nothing(caplog):
    def refuse(*_):
        raise ValueError("four channels")

    paths = Paths(BATCH.clone())
    with pytest.raises(ValueError, match="four channels"):
        paths.check.run(refuse, refuse, 4, 0, CPU)
    assert paths.run() is paths.answer
    assert not caplog.messages
