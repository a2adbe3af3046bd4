"""The decoder against the ffmpeg program."""

import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from common.errors import BadItem
from common.items import Item
from tests import clips
from tests.clips import H264
from tests.support import PHOTOS, image_bytes, put

pytest.importorskip("av")
import av

from common import video

SCALE = "-vf scale=out_color_matrix={}:out_range={}"
THUMBNAIL = f"-f lavfi -i testsrc2=size=16x16:duration=1 -map 1 -map 0 {H264}"


def decode(path, size=(48, 64), frames=9, fps=None, step=4):
    return video.ClipReader(frames, step, fps, lambda ratio: size).sample(Item("", str(path)), b"")


def assert_shown(sample, expected, mean=0.5):
    """PyAV has another release of FFmpeg, which may round otherwise."""
    pixels = sample.arrays["pixels"]
    assert pixels.shape == expected.shape and pixels.dtype == np.uint8
    assert np.abs(pixels.astype(int) - expected).mean(axis=(1, 2, 3)).max() <= mean


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return clips.make(tmp_path_factory.mktemp("clips") / "plain.mp4", f"{H264} -movflags faststart")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("untagged.mp4", H264),
        ("bt601.mp4", f"{SCALE.format('bt601', 'tv')} {H264} -colorspace smpte170m"),
        ("bt709.mp4", f"{SCALE.format('bt709', 'tv')} {H264} -colorspace bt709 -color_trc bt709"),
        ("full.mp4", f"{SCALE.format('bt709', 'pc')} {H264} -colorspace bt709 -color_range pc"),
        ("full.webm", f"{SCALE.format('bt709', 'pc')} -pix_fmt yuv420p -colorspace bt709 -color_range pc"),
        ("10-bit.mkv", f"{SCALE.format('bt709', 'tv')} {H264} -pix_fmt yuv420p10le -colorspace bt709"),
        ("audio.mov", f"-f lavfi -i sine=duration=3 -map 1 -map 0 {H264}"),
        ("thumbnail-first.mp4", f"{THUMBNAIL} -disposition:v:0 0 -disposition:v:1 default"),
        ("no-default.mkv", f"{THUMBNAIL} -disposition:v 0"),
        ("log.mp4", f"{H264} -color_trc log100"),
        ("jpeg.avi", "-c:v mjpeg -pix_fmt yuvj422p"),
        ("fragments.mp4", f"{H264} -g 4 -movflags frag_keyframe+empty_moov"),
        ("misnamed.mp4", f"{H264} -f mpegts"),
        ("live.webm", "-c:v libvpx -pix_fmt yuv420p -live 1"),
        ("palette.gif", "-f gif"),
    ],
)
def test_frames_are_those_that_ffmpeg_shows(tmp_path, name, options):
    path = clips.make(tmp_path / name, options)
    sample = decode(path)
    assert_shown(sample, clips.shown(path, 48, 64)[:9])
    assert not sample.notes
    from_memory = video.ClipReader(9, 4, None, lambda ratio: (48, 64)).sample(Item(""), path.read_bytes())
    assert_shown(from_memory, sample.arrays["pixels"], mean=0)


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
        ((0, 1, 1, 0), lambda frames: frames.swapaxes(1, 2)),
    ],
)
def test_a_phones_rotation_and_mirroring_are_followed(tmp_path, plain, matrix, turn):
    path, expected = with_matrix(plain, tmp_path, *matrix), turn(clips.shown(plain, 48, 64)[:9])
    size, ratios = expected.shape[1:3], []
    decoder = video.ClipReader(9, 4, None, lambda ratio: ratios.append(ratio) or size)
    sample = decoder.sample(Item("", str(path)), b"")
    assert_shown(sample, expected)
    assert_shown(sample, clips.shown(path, *size)[:9])
    assert ratios[-1] == size[0] / size[1]


def with_matrix(clip, folder, *matrix):
    data = bytearray(clip.read_bytes())
    a, b, c, d = (round(entry * 65536) for entry in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    return put(folder / "turned.mp4", bytes(data))


@pytest.mark.parametrize(
    ("stored", "options", "size", "filters"),
    [
        ("128x72", H264, (32, 32), "scale=56:32,format=rgb24,crop=32:32"),
        ("64x48", H264, (32, 96), "scale=96:72,format=rgb24,crop=96:32"),
        ("67x45", "-c:v libvpx-vp9 -pix_fmt yuv420p", (32, 32), "scale=47:32,format=rgb24,crop=32:32:7:0"),
        ("48x48", f"-vf setsar=2 {H264}", (48, 64), "scale=96:48,format=rgb24,crop=64:48"),
    ],
    ids=["smaller", "larger", "odd", "anamorphic"],
)
def test_a_size_is_covered_and_cropped(tmp_path, stored, options, size, filters):
    path = clips.make(tmp_path / "clip.mkv", options, size=stored)
    assert_shown(decode(path, size), clips.shown(path, *size, filters)[:9])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("steady.mp4", H264),
        ("variable.mp4", f"-vf select=not(between(n\\,4\\,9)+eq(mod(n\\,3)\\,1)) -vsync vfr {H264}"),
        ("late.mkv", f"-output_ts_offset 7.02 {H264}"),
        ("reordered.avi", f"{H264} -bf 2"),
        ("slow.gif", "-r 10"),
    ],
)
def test_resampling_goes_by_time_stamps(tmp_path, name, options):
    path = clips.make(tmp_path / name, options, frames=36, rate=30)
    for fps in (16, 23.976):
        expected = clips.shown(path, 48, 64, f"setpts=PTS-STARTPTS,fps={fps}")
        assert_shown(decode(path, frames=17, fps=fps), expected[:17])
    assert_shown(decode(path, frames=9), clips.shown(path, 48, 64)[:9])


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p", "yuvj420p", "yuv420p10le", "gray"])
def test_an_odd_width_gets_the_values_of_ffmpegs_direct_route(tmp_path, pixels):
    path = clips.make(tmp_path / "clip.mp4", f"-c:v libx264 -pix_fmt {pixels}", size="128x72")
    with av.open(path) as container:
        frame, graph = next(container.decode()), av.filter.Graph()
    source = f"video_size=128x72:pix_fmt={frame.format.name}:time_base=1/10:range={frame.color_range}"
    steps = [("buffer", source), ("scale", "85:48:flags=bicubic"), ("format", "rgb24"), ("buffersink",)]
    graph.link_nodes(*(graph.add(*step) for step in steps)).push(frame)
    np.testing.assert_array_equal(decode(path).arrays["pixels"][0], graph.pull().to_ndarray()[:, 10:74])


def test_a_short_clip_is_cut_and_never_padded(plain):
    expected = clips.shown(plain, 48, 64)
    for step, count in [(4, 9), (8, 9), (16, 1), (1, 12)]:
        sample = decode(plain, frames=17, step=step)
        assert_shown(sample, expected[:count])
        assert len(sample.notes) == 1 and "Shorter than --frames" in sample.notes[0]
    doubled = decode(plain, frames=99, step=1, fps=20)
    assert_shown(doubled, expected.repeat(2, axis=0))
    assert "Frames repeated to reach --fps" in doubled.notes


def test_a_recording_may_change_its_size(tmp_path):
    small = clips.make(tmp_path / "a.ts", frames=4)
    large = clips.make(tmp_path / "b.ts", f"{H264} -output_ts_offset 1", frames=5, size="128x96")
    both = put(tmp_path / "both.mp4", small.read_bytes() + large.read_bytes())
    expected = np.concatenate([clips.shown(small, 48, 64), clips.shown(large, 48, 64, "scale=64:48")])
    assert_shown(decode(both), expected)


def as_stored(path, size=(48, 64)):
    return video.ClipReader(9, 4, None, lambda ratio: size, is_raw=True, converts_colours=False).sample(
        Item("", str(path)), b""
    )


@pytest.mark.exhaustive(but=["HLG"])
@pytest.mark.parametrize("curve", ["arib-std-b67", "smpte2084"], ids=["HLG", "PQ"])
def test_hdr_gives_back_the_picture_that_it_was_made_from(tmp_path, curve):
    """zimg makes the HDR, and FFmpeg's own scaler undoes that."""
    photo = Image.open(PHOTOS / "people/astronaut.png").convert("RGB").resize((64, 48))
    to_hdr = f"zscale=tin=bt709:pin=bt709:min=gbr:rin=pc:t={curve}:p=bt2020:m=bt2020nc:r=tv:npl=203"
    options = f"-vf format=gbrp,{to_hdr},format=yuv444p10le -c:v libx264 -qp 0 -color_trc {curve}"
    path = tmp_path / "hdr.mp4"
    clips.ffmpeg("-i", put(tmp_path / "photo.png", image_bytes(photo)), *options.split(), path)
    assert_shown(decode(path), np.asarray(photo)[None], mean=5)
    assert np.abs(as_stored(path).arrays["pixels"] - np.asarray(photo, int)).mean() > 15


@pytest.mark.parametrize(
    ("size", "matrix"), [("1280x720", "bt709"), ("1280x536", "bt709"), ("720x576", "bt601")]
)
def test_an_untagged_video_has_the_matrix_of_its_size(tmp_path, size, matrix):
    options = f"{SCALE.format(matrix, 'tv')} {H264} -colorspace unknown"
    path = clips.make(tmp_path / "a.mp4", options, source=f"color=0x00c700:{size}:d=0.04,format=rgb24")
    assert np.abs(decode(path).arrays["pixels"] - np.array([0, 199, 0])).max() <= 3


def test_interlaced_frames_are_those_of_bwdif(tmp_path):
    path = clips.make(tmp_path / "clip.mp4", f"-vf interlace {H264} -flags +ildct", frames=18)
    assert_shown(decode(path), clips.shown(path, 48, 64, "bwdif=mode=send_frame"))
    assert_shown(decode(path, fps=2.5, frames=5), clips.shown(path, 48, 64, "bwdif=mode=send_frame,fps=2.5"))
    assert_shown(as_stored(path), clips.shown(path, 48, 64))
    assert np.abs(as_stored(path).arrays["pixels"].astype(int) - decode(path).arrays["pixels"]).mean() > 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mov", "-c:v png"),
        ("prores.mov", "-c:v prores_ks -pix_fmt yuva444p10le"),
        ("a.webm", "-c:v libvpx-vp9 -pix_fmt yuva420p"),
        ("vp8.webm", "-c:v libvpx -pix_fmt yuva420p -auto-alt-ref 0"),
        ("a.gif", "-vf split[a][b];[a]palettegen[p];[b][p]paletteuse"),
    ],
)
def test_white_lies_behind_a_transparent_video(tmp_path, name, options):
    half = "color=red:64x48:r=10:d=0.5,format=rgba,geq=r=200:g=0:b=0:a=255*gte(X\\,32)"
    sample = decode(clips.make(tmp_path / name, options, source=half), frames=5)
    pixels = sample.arrays["pixels"].astype(int)
    assert (
        len(pixels) == 5
        and pixels[:, :, :28].min() >= 250
        and sample.notes == ["Transparency laid over white"]
    )
    assert np.abs(pixels[:, :, 36:] - [200, 0, 0]).max() <= 6


def test_a_large_rgb_video_and_a_portrait_in_sd_are_not_taken_for_bt709(tmp_path):
    for name, options, size in [("a.gif", "-f gif", "1280x720"), ("a.mp4", H264, "480x854")]:
        path = clips.make(tmp_path / name, options, source=f"color=0x00c700:{size}:d=0.04,format=rgb24")
        assert_shown(decode(path), as_stored(path).arrays["pixels"], mean=0)


def test_a_cache_of_raw_clips_takes_no_clip_that_is_now_treated(tmp_path, plain):
    reader = video.ClipReader(9, 4, None, lambda ratio: (48, 64), converts_colours=False, in_old_cache=True)
    assert_shown(reader.sample(Item("", str(plain)), b""), clips.shown(plain, 48, 64)[:9])
    for options in ("-color_trc arib-std-b67", "-vf interlace -flags +ildct"):
        with pytest.raises(BadItem, match="pass --overwrite"):
            reader.sample(Item("", str(clips.make(tmp_path / "a.mp4", f"{H264} {options}"))), b"")


def test_a_containers_crop_is_applied(tmp_path):
    mp4 = clips.make(tmp_path / "a.mp4", "-c:v libx264rgb -qp 0")
    whole, data = clips.shown(mp4, 48, 64)[:9], bytearray(mp4.read_bytes())
    clap = struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 4, 1, -2, 1)  # a size, and its centre's offset
    entry = data.index(b"avc1", data.index(b"stsd"))
    data[data.index(b"avcC", entry) - 4 : data.index(b"avcC", entry) - 4] = clap
    for start in (entry, *map(data.rindex, (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd"))):
        struct.pack_into(">I", data, start - 4, struct.unpack_from(">I", data, start - 4)[0] + len(clap))
    assert_shown(decode(put(mp4, bytes(data)), (32, 48)), whole[:, 6:38, 12:60])

    mkv = clips.make(tmp_path / "a.mkv", "-c:v libx264rgb -qp 0 -write_crc32 0 -vf setsar=0")
    display_unit, crop_bottom = b"\x54\xb2\x81\x04", b"\x54\xaa\x81\x10"
    put(mkv, mkv.read_bytes().replace(display_unit, crop_bottom))
    assert_shown(decode(mkv, (32, 64)), whole[:, :32])
    assert_shown(as_stored(mkv), whole)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("index-last.mp4", H264),
        ("index-first.mov", f"{H264} -movflags faststart"),
        ("clip.mkv", H264),
        ("clip.avi", "-c:v mpeg4"),
        ("clip.gif", "-f gif"),
    ],
)
def test_a_cut_file_fails_wherever_the_cut_is(tmp_path, name, options):
    whole = clips.make(tmp_path / name, options, frames=30).read_bytes()
    for length in (*range(1, len(whole), len(whole) // 15), len(whole) - 3):
        with pytest.raises(BadItem, match="cut short" if length > 100 else "cut short|not a video|no video"):
            decode(put(tmp_path / name, whole[:length]), frames=1)
    assert len(decode(put(tmp_path / name, whole + bytes(40))).arrays["pixels"]) == 9


def test_other_files_fail_with_their_cause(tmp_path, plain):
    webm = clips.make(tmp_path / "whole.webm", "-c:v libvpx -pix_fmt yuv420p -live 1").read_bytes()
    unfinished = [
        whole[: len(whole) * 2 // 3].ljust(len(whole), b"\0") for whole in (plain.read_bytes(), webm)
    ]
    cover = "-f lavfi -i color=duration=0.04 -map 0 -map 1 -c:v mjpeg -disposition:v attached_pic"
    playlist = f"ffconcat version 1.0\nfile {put(tmp_path / 'other.mp4', plain.read_bytes()).name}\n"
    for path, cause in [
        (put(tmp_path / "empty.mp4", b""), "the file is empty"),
        (put(tmp_path / "page.mp4", "<html>Not found</html>"), "not a video"),
        (put(tmp_path / "playlist.mp4", playlist), "not a video"),
        (put(tmp_path / "zeros.mp4", unfinished[0]), "damaged|cannot be decoded"),
        *[(put(tmp_path / "zeros.webm", unfinished[1]), "damaged")] * 2,
        (put(tmp_path / "no-stated-length.webm", webm[:-500]), "cut short"),
        (clips.make(tmp_path / "sound.mp4", "-c:a aac", source="sine=duration=1"), "no video stream"),
        (clips.make(tmp_path / "song.mp4", cover, source="sine=duration=1"), "no video stream"),
        (with_matrix(plain, tmp_path, 0.7, 0.7, -0.7, 0.7), "no multiple of 90"),
        (clips.make(tmp_path / "long.mkv", frames=20, rate="1/1000"), "hours is more than the limit of 4"),
    ]:
        with pytest.raises(BadItem, match=cause):
            decode(path, frames=17)


def test_a_frame_past_the_limit_is_refused(plain, monkeypatch):
    monkeypatch.setattr(video.containers, "_MAX_PIXELS", 64 * 48 - 1)
    with pytest.raises(BadItem, match="64 x 48 pixels is more than the limit"):
        decode(plain, size=(16, 16))


def test_a_long_file_is_neither_held_nor_decoded_to_its_end(tmp_path, monkeypatch):
    path = clips.make(tmp_path / "long.avi", "-c:v rawvideo -pix_fmt yuv420p", frames=2000)
    decoded, seen = video.frames.decoded, []
    monkeypatch.setattr(
        video.frames,
        "decoded",
        lambda *given, **more: (seen.append(1) or each for each in decoded(*given, **more)),
    )
    tracemalloc.start()
    decode(path, fps=5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(seen) == 18 and peak < path.stat().st_size / 10
