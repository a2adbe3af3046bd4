"""Wide and HDR colours, against the published formulas of each colour space."""

import io
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from common.errors import BadItem
from common.images import Decoder, colours
from common.options import ImageOptions
from tests.support import image_bytes

SHOWN = np.array([[200, 60, 50], [60, 180, 70], [50, 80, 200], [128, 128, 128], [220, 190, 120]], float)
# From linear sRGB, by the primaries of each standard.
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_ADOBE = np.array([[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]])
LINEAR = ((SHOWN / 255 + 0.055) / 1.055) ** 2.4


def pq(linear):
    """BT.2100, with white at 203 cd/m²."""
    power = (linear * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def patches(values):
    return np.round(255 * values).astype(np.uint8)[None].repeat(32, 0).repeat(32, 1)


def error(data, **options):
    sample = Decoder(ImageOptions(**options), default_icc="apply").sample(data, lambda image: image)
    return np.abs(sample.arrays["pixels"][16, 16::32] - SHOWN).mean()


def heic(pixels, primaries, curve):
    space = {"color_primaries": primaries, "transfer_characteristics": curve, "matrix_coefficients": 6}
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(
        file := io.BytesIO(), quality=-1, chroma=444, save_nclx_profile=True, full_range_flag=1, **space
    )
    return file.getvalue()


def avif(pixels, primaries, curve):
    before, box, after = image_bytes(pixels, "AVIF", quality=100, subsampling="4:4:4").partition(b"colrnclx")
    return before + box + bytes([0, primaries, 0, curve]) + after[4:]


def png(pixels, primaries, curve):
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, curve, 0, 1]))
    return image_bytes(pixels, pnginfo=chunks)


P3 = patches(1.055 * (LINEAR @ TO_P3.T) ** (1 / 2.4) - 0.055), 12, 13
HDR = patches(pq(LINEAR @ TO_2020.T)), 9, 16


@pytest.mark.parametrize("stored", [P3, HDR], ids=["P3", "PQ"])
def test_a_numbered_colour_space_is_converted(stored):
    for save in (heic, avif, png):
        assert error(save(*stored)) < 4 and error(save(*stored), icc="ignore") > 6, save.__name__
        assert error(save(patches(SHOWN / 255), 1, 13)) < 1


def test_a_cameras_adobe_rgb_has_no_profile_and_is_converted():
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    stored = patches((LINEAR @ TO_ADOBE.T) ** (256 / 563))
    data = image_bytes(stored, "JPEG", quality=100, subsampling=0, exif=exif)
    assert error(data) < 1.5 and error(data, icc="ignore") > 6 and error(data, raw_pixels=True) > 6


def test_without_an_ffmpeg_that_converts_the_item_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BadItem, match="need FFmpeg 8"):
        error(png(*HDR))


def test_every_pixel_keeps_its_place_in_any_size():
    pixels = np.random.default_rng(0).permutation(P3[0].reshape(-1, 3).repeat(15, 0))[: 301 * 251]
    one_by_one = {tuple(each): colours.converted(each, 12, 13, 13) for each in np.unique(pixels, axis=0)}
    expected = np.array([one_by_one[tuple(each)] for each in pixels], int).reshape(301, 251, 3)
    assert np.abs(colours.converted(pixels.reshape(301, 251, 3), 12, 13, 13) - expected).max() <= 1
