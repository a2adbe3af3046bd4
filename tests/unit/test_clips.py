"""Spans and clips of a video, against the frames that the ffmpeg program gives."""

import datetime
from fractions import Fraction

import numpy as np
import pytest

from common.errors import BadItem
from common.items import Excerpt, Item
from common.sources.spans import excerpt_of
from tests import clips
from tests.clips import H264

pytest.importorskip("av")
import av

from common import video

SIZE = (48, 64)
GAPS = "-vf select='not(between(mod(n,20),3,6))' -vsync vfr"
KINDS = {
    "b-frames.mp4": f"{H264} -g 12 -sc_threshold 0",
    "open-gop.mp4": f"{H264} -x264-params open-gop=1:keyint=12:scenecut=0:b-adapt=0",
    "refresh.mp4": f"{H264} -x264-params intra-refresh=1:keyint=12",
    "fragments.mp4": f"{H264} -g 12 -movflags frag_keyframe+empty_moov",
    "transport.mp4": f"{H264} -g 12 -f mpegts",
    "late.mkv": f"{H264} -g 12 -output_ts_offset 0.5",
    "gaps.mkv": f"{GAPS} {H264} -g 12",
    "hevc.mov": "-c:v libx265 -pix_fmt yuv420p -x265-params keyint=12:log-level=none",
    "live.webm": "-c:v libvpx -pix_fmt yuv420p -g 12 -live 1",
    "b-frames.avi": "-c:v mpeg4 -q:v 2 -g 12 -bf 2",
    "gaps.avi": f"{GAPS} {H264} -g 12",
    "packed.avi": "-c:v libxvid -q:v 2 -g 12 -bf 2",
    "palette.gif": "-f gif",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")

    def made(name):
        return (
            folder / name if (folder / name).exists() else clips.make(folder / name, KINDS[name], frames=70)
        )

    return made


def reader(frames=9, fps=None, count=None, step=1):
    return video.ClipReader(frames, step, fps, lambda ratio: SIZE, clips=count)


def span(path, excerpt, **options):
    return reader(**options).sample(Item("", str(path), excerpt=excerpt), b"").arrays["pixels"]


def cut(path, excerpt=None, **options):
    """Each clip by its first frame. It must be the same whether its decode goes on or begins anew."""
    one, item = reader(**options), Item("", str(path), excerpt=excerpt)
    items = one.cut(item, b"")
    found = {first: one.sample(each, b"").arrays["pixels"] for first, each in items.items()}
    for first, each in items.items():
        assert np.array_equal(reader(**options).sample(each, b"").arrays["pixels"], found[first])
    return found


def assert_same(pixels, expected):
    """PyAV has another release of FFmpeg, which may round otherwise. The next frame differs by over 5."""
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean(axis=(1, 2, 3)).max() <= 0.5


@pytest.mark.parametrize("name", KINDS)
def test_spans_and_clips_hold_ffmpegs_frames(made, name):
    path = made(name)
    every = clips.shown(path, *SIZE)
    for start, end in [("2.3", "2.95"), ("3.66", "5")]:
        expected = clips.shown(path, *SIZE, f"trim={start}:{end}")
        assert_same(span(path, Excerpt(Fraction(start), Fraction(end)), frames=99), expected)
    assert_same(span(path, Excerpt(35, 41, in_frames=True)), every[35:41])
    found = cut(path, count="all")
    assert list(found) == list(range(0, len(every) - 8, 9))
    assert_same(np.concatenate(list(found.values())), every[: 9 * len(found)])
    for count in (3, 11):  # apart, and overlapping
        found = cut(path, count=str(count))
        assert list(found) == [number * (len(every) - 9) // (count - 1) for number in range(count)]
        for first, pixels in found.items():
            assert_same(pixels, every[first : first + 9])


@pytest.mark.parametrize("name", ["b-frames.mp4", "gaps.mkv"])
@pytest.mark.parametrize("fps", [4, 16])
def test_spans_and_clips_are_resampled_as_by_ffmpeg(made, name, fps):
    path = made(name)
    every = clips.shown(path, *SIZE, f"fps={fps}")
    found = cut(path, fps=fps, frames=5, count="4")
    assert max(found) == len(every) - 5
    for first, pixels in found.items():
        assert_same(pixels, every[first : first + 5])
    later = clips.shown(path, *SIZE, f"fps={fps}", start=2.83)
    assert_same(span(path, Excerpt(Fraction("2.83")), fps=fps), later[:9])
    found = cut(path, Excerpt(Fraction("2.83")), fps=fps, frames=5, count="all")
    assert_same(np.concatenate(list(found.values())), later[: len(later) // 5 * 5])


def test_a_copy_that_was_cut_between_keyframes_counts_only_its_shown_frames(tmp_path, made):
    clips.ffmpeg("-ss", 1.7, "-i", made("b-frames.mp4"), "-c", "copy", tmp_path / "cut.mp4")
    every = clips.shown(made("b-frames.mp4"), *SIZE)[17:]
    found = cut(tmp_path / "cut.mp4", count="2")
    assert list(found) == [0, 44]
    assert_same(found[44], every[44:])
    assert_same(span(tmp_path / "cut.mp4", Excerpt(Fraction("0.2"))), every[2:11])


def test_hidden_frames_are_not_counted(tmp_path):
    options = f"-c:v libvpx -pix_fmt yuv420p -b:v 100k -auto-alt-ref 1 -g 40 -passlogfile {tmp_path}/log"
    for number in (1, 2):
        path = clips.make(tmp_path / "a.webm", f"{options} -pass {number}", frames=100)
    with av.open(path) as container:
        assert sum(packet.size > 0 for packet in container.demux()) > 100
    assert_same(np.concatenate(list(cut(path, count="all").values())), clips.shown(path, *SIZE)[:99])


def test_an_interlaced_clip_that_starts_at_a_keyframe_has_the_frame_before_it(tmp_path):
    path = clips.make(tmp_path / "a.mkv", f"{H264} -g 9 -sc_threshold 0 -flags +ildct+ilme -top 1", frames=30)
    whole = span(path, None, frames=27)
    assert np.array_equal(np.concatenate(list(cut(path, count="all").values())), whole)


def test_a_short_video_gives_one_clip_and_no_clip_is_repeated(made):
    path = made("b-frames.mp4")
    assert [pixels.shape[0] for pixels in cut(path, count="all", frames=81, step=4).values()] == [69]
    assert list(cut(path, count="5", frames=69)) == [0, 1]
    assert list(cut(path, Excerpt(10, 31, in_frames=True), count="2")) == [0, 12]


def test_a_span_is_reached_by_seeking(monkeypatch, made):
    decoded, seen = video.frames.decoded, []
    monkeypatch.setattr(
        video.frames,
        "decoded",
        lambda *given, **more: (seen.append(1) or each for each in decoded(*given, **more)),
    )
    for excerpt in (Excerpt(Fraction("6.1")), Excerpt(61, in_frames=True)):
        seen.clear()
        span(made("b-frames.mp4"), excerpt, frames=5)
        assert len(seen) == 6


@pytest.mark.parametrize("count", [None, "all"])
@pytest.mark.parametrize(
    ("excerpt", "cause"),
    [
        (Excerpt(Fraction(8)), "reaches 8 s, and the video is 7 s long. If the videos are cut already"),
        (Excerpt(Fraction(2), Fraction(9)), "reaches 9 s"),
        (Excerpt(Fraction("0.8"), Fraction("7.8")), "cut already"),
        (Excerpt(Fraction("2.31"), Fraction("2.39")), "holds no frame"),
        (Excerpt(70, in_frames=True), "reaches frame 70, and the video has 70"),
        (Excerpt(60, 90, in_frames=True), "reaches frame 90"),
    ],
)
def test_a_span_outside_its_video_fails(made, excerpt, cause, count):
    with pytest.raises(BadItem, match=cause):
        (cut if count else span)(made("b-frames.mp4"), excerpt, count=count)


@pytest.mark.parametrize(
    "row",
    [
        {"start": 62.5, "end": 70},
        {" Start Time (seconds) ": "62.5", "End Time (seconds)": "70", "Start Frame": "1", "End Frame": "9"},
        {"start_time": "1:02.5", "end_time": "00:01:10"},
        {"time_start": "00:01:02,500", "time_end": "70 s"},
        {"Start_timestamp": "62,5", "stop_timestamp": "70,0"},
        {"startSec": datetime.timedelta(seconds=62.5), "endSec": datetime.time(0, 1, 10)},
        {"begin": "0 days 00:01:02.500000", "duration": 7.5},
        {"clip_start_ms": 62500, "clip_end_ms": "70000", "duration": 600},
        {"timestamp": "['0:01:02.500', '0:01:10.000']"},
        {"segment": [62.5, 70]},
        {"starttimestamp": 62.5, "tend": 70},
        {"STARTMS": 62500, "duration_us": 7_500_000},
        {"segment_start": 62.5, "segment_duration": 7.5, "video_duration": 600},
        {"timeStamp_ms": [62500, 70000]},
        {"start": "6.25E+01", "end": "7e1"},
        {"span": [datetime.timedelta(seconds=62.5), datetime.timedelta(seconds=70)]},
        {"timestamps": "[62.5 70. ]"},
        {"time_range": "1:02.5 - 1:10"},
        {"segment": {"start": 62.5, "end": 70}},
        {"ms_start": 62500, "duration": 7.5},
        {"Start (mm:ss)": "01:02.5", "finish": "01:10", "Start Time (seconds)": 62.5},
        {"starttime": 62.5, "event_end_us": 70_000_000, "start_date": "2024-01-02", "first_frame": "a.png"},
    ],
)
def test_the_usual_spellings_of_a_span(row):
    assert excerpt_of({"text": "a", **row}) == Excerpt(Fraction(125, 2), 70)


def test_frames_open_edges_and_rows_without_a_span():
    assert excerpt_of({"start_frame": "3", "end_frame": 9.0}) == Excerpt(3, 9, in_frames=True)
    assert excerpt_of({"frame_start": 3, "num_frames": 6, "start": ""}) == Excerpt(3, 9, in_frames=True)
    assert excerpt_of({"start_frame_id": 3, "end_frame_number": 9}) == excerpt_of({"frame_range": [3, 9]})
    assert excerpt_of({"frame_range": [3, 9]}) == Excerpt(3, 9, in_frames=True)
    assert not excerpt_of({"f_stop": 2, "finish": "matte", "send": 1, "range": [0, 1], "start_year": 2020})
    assert excerpt_of({"start": float("nan"), "end": 2}) == Excerpt(0, 2)
    assert excerpt_of({"start": 2, "end": None}) == excerpt_of({"timestamp": [2, None]}) == Excerpt(2, None)
    assert excerpt_of({"start": 2, "start_frame": 20, "nframes": 6}) == Excerpt(20, 26, in_frames=True)
    assert not excerpt_of({"start": " ", "duration": 4, "timestamp": "2024-01-02", "legend": 3, "trend": 1})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"start": "soon"}, 'its "start" is soon, and not a time'),
        ({"start": -1}, "is -1"),
        ({"start": "1,250"}, "is 1,250"),
        ({"start": "00:00:01:12"}, "is 00:00:01:12"),
        ({"start": "inf"}, "is inf"),
        ({"start_frame": 2.5}, "not a frame's number"),
        ({"start": 4, "end": 4}, "not after its start"),
        ({"start_frame": 4, "end": 9}, "different units"),
        ({"start": 2, "num_frames": 9}, "different units"),
        ({"video_start": 100, "clip_start": 2}, '"clip_start" gives another start'),
        ({"timestamp": "[['0:01', '0:02']]"}, "not one start and one end"),
        ({"timestamp": [1, 2, 3]}, "not one start and one end"),
    ],
)
def test_a_bad_span_names_its_cause(row, cause):
    with pytest.raises(BadItem, match=cause):
        excerpt_of(row)
