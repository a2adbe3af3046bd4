import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from torchvision.transforms import InterpolationMode

from common import transforms
from common.errors import BadItem
from common.images import Decoder
from common.options import ImageOptions
from datasets._images import load_image
from tests import reference
from tests.support import PHOTO_NAMES, PHOTOS, image_bytes, noise, put

PIXELS = noise(0, 12, 16)
GREY = PIXELS[..., 0]


def decode(data, transform=lambda image: image.convert("RGB"), **options):
    return Decoder(ImageOptions(**options)).sample(data, transform)


@pytest.mark.parametrize("shape", [(32, 32), (33, 90), (131, 64), (20, 27), (257, 300), (35, 32), (65, 63)])
def test_transforms_equal_torchvisions_bit_for_bit(shape, monkeypatch):
    image = Image.fromarray(noise(1, *shape))
    assert transforms.adm_crop(image, 32) == reference.adm(image, 32)
    assert transforms.pixart_crop(image, 32) == reference.pixart(image, 32)
    assert transforms.resize_longest(image, 32) == reference.longest(image, 32)
    assert transforms.bucket_crop(image, (24, 40), 32) == reference.bucket(image, 24, 40)
    monkeypatch.setattr(transforms, "_LANCZOS_FROM", 32)
    assert transforms.pixart_crop(image, 32) == reference.pixart(image, 32, InterpolationMode.LANCZOS)


CROPS = {
    "adm": lambda image, **fast: transforms.adm_crop(image, 96, **fast),
    "adm, larger": lambda image, **fast: transforms.adm_crop(image, 512, **fast),
    "pixart": lambda image, **fast: transforms.pixart_crop(image, 96, **fast),
    "longest": lambda image, **fast: transforms.resize_longest(image, 96, **fast),
    "bucket": lambda image, **fast: transforms.bucket_crop(image, (80, 112), 96, **fast),
    "lanczos": lambda image, **fast: transforms.bucket_crop(image, (80, 112), 2048, **fast),
}


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
@pytest.mark.parametrize("name", PHOTO_NAMES)
def test_the_fast_resize_is_within_rounding_of_pillows(name, mode, crop):
    image = Image.open(PHOTOS / name).convert(mode)
    exact, fast = (np.asarray(CROPS[crop](image, fast=fast), int) for fast in (False, True))
    assert fast.shape == exact.shape
    assert np.abs(fast - exact).max() <= 2 and (fast != exact).mean() < 0.04


def palette_image():
    image = Image.fromarray(GREY).convert("P")
    image.putpalette([value for index in range(256) for value in (index, 255 - index, 7)])
    return image


def large_xmp():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<x/>" * 2**19, zip=True)
    return image_bytes(PIXELS, pnginfo=text)


def grey_tiff(bits, samples, *, photometric=1):
    """Written by hand, as Pillow has no 12-bit writer."""
    if bits == 12:
        strip = bytes.fromhex("".join(f"{value:03x}" for value in samples.flat))
    else:
        strip = samples.astype("<u2").tobytes()
    height, width = samples.shape
    tags = {256: width, 257: height, 258: bits, 262: photometric, 273: 8, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return struct.pack("<2sHI", b"II", 42, 8 + len(strip)) + strip + struct.pack("<H", 7) + entries + bytes(4)


FORMS = {
    "large XMP": (large_xmp(), PIXELS),
    "12-bit TIFF": (grey_tiff(12, np.rint(GREY / 255 * 4095).astype(int)), np.dstack([GREY] * 3)),
    "16-bit, 0 is white": (
        grey_tiff(16, 65535 - 257 * GREY.astype(int), photometric=0),
        np.dstack([GREY] * 3),
    ),
    "sRGB profile": (
        image_bytes(PIXELS, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        PIXELS,
    ),
    **{name: (image_bytes(PIXELS, name), PIXELS) for name in ("PNG", "BMP", "TIFF", "PPM")},
    "webp": (image_bytes(PIXELS, "WEBP", lossless=True), PIXELS),
    "grey": (image_bytes(GREY), np.dstack([GREY] * 3)),
    "palette": (image_bytes(palette_image()), np.dstack([GREY, 255 - GREY, GREY * 0 + 7])),
    "cmyk": (
        image_bytes(Image.frombytes("CMYK", (16, 12), np.dstack([255 - PIXELS, 0 * GREY]).tobytes()), "TIFF"),
        PIXELS,
    ),
    "opaque alpha": (image_bytes(np.dstack([PIXELS, GREY * 0 + 255])), PIXELS),
    "animated": (
        image_bytes(PIXELS, save_all=True, append_images=[Image.fromarray(noise(1, 12, 16))]),
        PIXELS,
    ),
    **{
        f"16-bit {name}": (image_bytes(GREY.astype(np.uint16) * 257, name), np.dstack([GREY] * 3))
        for name in ("PNG", "TIFF")
    },
    "16-bit PPM": (b"P5 16 12 65535 " + GREY.repeat(2).tobytes(), np.dstack([GREY] * 3)),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_clean_pixels_to_extractor_and_loader(tmp_path, form):
    data, expected = FORMS[form]
    sample = decode(data)
    np.testing.assert_array_equal(sample.arrays["pixels"], expected)
    assert bool(sample.notes) == ("-bit" in form or form == "animated")
    np.testing.assert_array_equal(load_image(put(tmp_path / "image", data)), expected)


def linear_profile():
    """sRGB's profile, with its curves (one parametric tag) made a gamma of 1."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    curve = profile.index(b"para" + bytes(4))
    return profile[: curve + 8] + struct.pack(">HHI", 0, 0, 1 << 16) + profile[curve + 16 :]


@pytest.mark.parametrize("alpha", [None, 255, 100])
def test_a_colour_profile_is_counted_and_applied_on_request(alpha):
    stored = PIXELS if alpha is None else np.dstack([PIXELS, GREY * 0 + alpha])
    data, cover = image_bytes(stored, icc_profile=linear_profile()), (alpha or 255) / 255
    linear = PIXELS / 255
    srgb = 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    for icc, colours, note in (("ignore", PIXELS, "--icc apply"), ("apply", srgb, "converted to sRGB")):
        sample = decode(data, icc=icc)
        assert np.abs(sample.arrays["pixels"] - (colours * cover + 255 * (1 - cover))).max() < 2
        assert note in sample.notes[0]


def test_a_damaged_profile_is_named_and_spoils_no_pixels():
    sample = decode(image_bytes(PIXELS, icc_profile=b"junk"), icc="apply")
    np.testing.assert_array_equal(sample.arrays["pixels"], PIXELS)
    assert "cannot be read" in sample.notes[0]


def test_icc_is_a_setting_only_when_applied():
    assert Decoder(ImageOptions()).settings == {"exif": "apply", "raw_pixels": False}
    assert Decoder(ImageOptions(icc="apply")).settings["icc"] == "apply"


@pytest.mark.parametrize(
    ("samples", "message"),
    [(GREY.astype(np.float32), "floating-point"), (GREY.astype(np.int32) << 20, "32-bit")],
)
def test_samples_without_a_range_are_refused_by_extractor_and_loader(tmp_path, samples, message):
    data = image_bytes(samples, "TIFF")
    with pytest.raises(BadItem, match=message):
        decode(data)
    with pytest.raises(OSError, match=f"scan.tif.*{message}"):
        load_image(put(tmp_path / "scan.tif", data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "late PNG", "WEBP", "TIFF"])
def test_the_size_from_the_header_is_the_upright_images(tmp_path, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = image_bytes(PIXELS, format.split()[-1], exif=exif)
    if format == "late PNG":  # ImageMagick puts the chunk after the pixels
        start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
        data = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    decoder, path = Decoder(ImageOptions()), put(tmp_path / "image", data)
    assert decoder.size(path) == decoder.image(data).size == load_image(path).size == (12, 16)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("RGB", "AVIF")])
def test_lossy_forms_keep_their_colour(mode, format):
    if format not in Image.registered_extensions().values():
        pytest.skip(f"this Pillow has no {format}")
    data = image_bytes(Image.new("RGB", (16, 16), (200, 30, 90)).convert(mode), format, quality=95)
    assert np.abs(decode(data).arrays["pixels"] - np.array([200, 30, 90])).max() <= 4


def test_transparency_is_laid_over_white():
    alpha = noise(2, 12, 16)[..., :1]
    sample = decode(image_bytes(np.dstack([PIXELS, alpha])))
    assert np.abs(sample.arrays["pixels"] - (PIXELS * (alpha / 255) + 255 - alpha)).max() <= 1
    assert sample.notes == ["Transparency laid over white"]
    keyed = decode(image_bytes(palette_image(), transparency=int(GREY[0, 0])))
    assert keyed.arrays["pixels"][0, 0].tolist() == [255, 255, 255]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = image_bytes(PIXELS, "JPEG", exif=exif)
    stored = Image.open(io.BytesIO(data))
    np.testing.assert_array_equal(decode(data).arrays["pixels"], ImageOps.exif_transpose(stored))
    np.testing.assert_array_equal(decode(data, exif="ignore").arrays["pixels"], stored)


@pytest.mark.parametrize(
    "data",
    [FORMS["palette"][0], FORMS["cmyk"][0], image_bytes(np.dstack([PIXELS, GREY])), FORMS["16-bit PNG"][0]],
    ids=range(4),
)
def test_raw_pixels_are_the_originals(data):
    if data is FORMS["16-bit PNG"][0] and Image.__version__.startswith("10."):
        pytest.skip("Pillow 10 cannot resize 16-bit grey, in the original either")
    for ours, theirs in (
        (transforms.adm_crop, reference.adm),
        (transforms.resize_longest, reference.longest),
    ):
        sample = decode(data, lambda image, ours=ours: ours(image, 8), raw_pixels=True)
        np.testing.assert_array_equal(sample.arrays["pixels"], theirs(Image.open(io.BytesIO(data)), 8))


def claiming(width, height):
    """A PNG whose header claims a size. Decoding it would report it truncated instead."""
    data = image_bytes(PIXELS)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (claiming(15000, 14000), "200 megapixels"),
        (claiming(90000, 90000), "200 megapixels"),
        (claiming(60000, 10), "aspect ratio"),
        (image_bytes(PIXELS)[:200], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    ],
    ids=range(5),
)
def test_what_is_refused(data, message):
    with pytest.raises(BadItem, match=message):
        decode(data)


def test_a_strip_is_not_scaled_up_past_the_limit():
    with pytest.raises(BadItem, match="200 megapixels"):
        transforms.adm_crop(Image.new("RGB", (990, 10)), 2048)
