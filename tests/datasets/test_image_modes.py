"""Pillow modes, bit depths and EXIF orientations."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import fastnn as nn
from fastnn.data.images import ImageFormat
from fastnn.datasets import ImageFolder, load_image
from tiny import create_fitted_model, save_and_reload

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
SAMPLES = np.random.default_rng(0).integers(4096, size=(6, 5, 4), dtype=np.uint16)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "La", "P", "PA", "RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "LAB", "HSV"]
)
def test_8_bit_modes_load_as_uint8(mode, channels):
    expected = (RAMP > 99) * np.uint8(255) if mode == "1" else RAMP
    parent_mode = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, "L")
    image = Image.fromarray(expected).convert(parent_mode).convert(mode)
    actual = load_image(image, size=16, channels=channels)
    assert actual.dtype == np.uint8
    assert_allclose(actual, expected[..., None].repeat(channels, 2), atol=2 * (mode == "LAB"))


@pytest.mark.parametrize(("mode", "pixel"), [("La", (20, 100)), ("RGBa", (20, 20, 20, 100))])
def test_premultiplied_alpha_is_composited_over_white(mode, pixel):
    assert_allclose(load_image(Image.new(mode, (2, 2), pixel), size=2), 20 + 155, atol=1)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "dtype", "offset", "divisor"),
    [
        ("I;16", "<u2", 0, 257),
        ("I;16L", "<u2", 0, 257),
        ("I;16B", ">u2", 0, 257),
        ("I;16N", "=u2", 0, 257),
        ("I", "=i4", -1024, 257),
        ("I", "=i4", 100_000, 257),
        ("F", "=f4", -0.25, 1),
    ],
)
def test_high_precision_modes_have_a_fixed_scale(mode, dtype, offset, divisor, channels):
    samples = (SAMPLES[..., :1].astype(float) + offset).astype(dtype)
    image = Image.frombytes(mode, (5, 6), samples.tobytes())
    actual = load_image(image, size=(6, 5), channels=channels)
    assert actual.dtype == np.float32
    assert_allclose(actual, samples.repeat(channels, 2) / divisor, rtol=1e-6)
    assert_allclose(load_image(image, size=(12, 10)).mean(), actual.mean(), rtol=1e-3)


def encode_16_bit_png(samples):
    height, width, channels = samples.shape
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels]),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def encode_16_bit_tiff(samples, byte_order, is_compressed):
    data = samples.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: 5, 257: 6, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 110, 277: 3, 279: len(data)}
    header = struct.pack(f"{byte_order}2sHIH", b"II" if byte_order == "<" else b"MM", 42, 8, len(tags))
    entries = [struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    return header + b"".join(entries) + bytes(4) + data


COLOR = SAMPLES[..., :3]
COLOR_FILES = {
    "a.png": encode_16_bit_png(COLOR),
    "a.ppm": b"P6 5 6 65535\n" + COLOR.astype(">u2").tobytes(),
    "little_endian.tif": encode_16_bit_tiff(COLOR, "<", False),
    "big_endian.tif": encode_16_bit_tiff(COLOR, ">", False),
    "compressed.tif": encode_16_bit_tiff(COLOR, ">", True),
}


@pytest.mark.parametrize("name", COLOR_FILES)
def test_16_bit_color_files_keep_their_low_bytes(name, tmp_path):
    (path := tmp_path / name).write_bytes(COLOR_FILES[name])
    with Image.open(path) as image:
        assert_allclose(load_image([path, image, image], size=(6, 5)), [COLOR / 257] * 3, rtol=1e-6)
    luma = COLOR @ [0.299, 0.587, 0.114] / 257
    assert_allclose(load_image(path, size=(6, 5), channels=1)[..., 0], luma, rtol=1e-5)


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bit_alpha_is_composited_over_white(channels, tmp_path):
    samples = SAMPLES[..., :channels] * 16
    (path := tmp_path / "a.png").write_bytes(encode_16_bit_png(samples))
    opacity = samples[..., -1:] / 65535
    expected = samples[..., :-1] / 257 * opacity + 255 * (1 - opacity)
    assert_allclose(load_image(path, size=(6, 5), channels=channels - 1), expected, rtol=1e-5)


def test_non_finite_pixel_error_names_the_file(tmp_path):
    Image.new("F", (2, 2), np.nan).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif.*nan"):
        load_image(tmp_path / "a.tif", size=2)


def test_format_without_keep_precision_rounds_to_8_bits():
    actual = ImageFormat.create_validated((6, 5), 1, False).read_all([Image.fromarray(SAMPLES[..., 0])])
    assert_array_equal(actual[0], np.round(SAMPLES[..., :1] / 257).astype(np.uint8), strict=True)


@pytest.mark.parametrize(("cache", "has_float_cache"), [(False, False), (True, False), (True, True)])
def test_data_set_with_mixed_bit_depths_trains_and_reloads(cache, has_float_cache, tmp_path):
    images = [RAMP, RAMP + np.uint16(300), RAMP, RAMP + np.uint16(3000)]
    for index, image in enumerate(images):
        (directory := tmp_path / "images" / "ab"[index // 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    data = ImageFolder(tmp_path / "images", size=16, channels=1, cache=cache)
    data._float_cache = {} if has_float_cache else None
    model = nn.Sequential(nn.Normalize(), nn.Flatten(), nn.Dense(2), seed=0)
    model = save_and_reload(create_fitted_model(data, None, model, epochs=2, batch_size=1), tmp_path)
    expected = np.array([image / (257 if image.itemsize == 2 else 1) for image in images])[..., None]
    assert [image.dtype for image, _ in data] == [np.uint8, np.float32] * 2
    assert_allclose([image for image, _ in data], expected, rtol=1e-6)
    assert_allclose(model.predict(data.paths), model.predict(expected), atol=1e-5)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(orientation, suffix, tmp_path):
    image = Image.fromarray(RAMP)
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=image.getexif())
    with Image.open(path) as opened:
        actual = load_image([path, opened, opened], size=16, channels=1)[..., 0]
    assert_array_equal(actual, [ImageOps.exif_transpose(image)] * 3)


def test_malformed_exif_does_not_prevent_loading(tmp_path):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 3) + struct.pack("<HHI4s", 0x011B, 2, 4, b"300")
    rotated = b"II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    for exif, expected in ((rotated, RAMP[::-1, ::-1]), (b"not EXIF data", RAMP)):
        Image.fromarray(RAMP).save(tmp_path / "a.png", exif=exif)
        assert_array_equal(load_image(tmp_path / "a.png", size=16, channels=1)[..., 0], expected)
