"""Converts Pillow images of any mode to grayscale or RGB, on a scale from 0 to 255."""

import struct
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.arrays import Array, FloatArray

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

_LEVELS_PER_8_BIT_LEVEL = 257  # 65535 / 255
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow
# Pillow converts these modes only through an intermediate mode.
_INTERMEDIATE_MODES = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}
_ORIENTATION_TAG = 0x0112
# The member of `Image.Transpose` that undoes each EXIF orientation.
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# Pillow keeps the high byte of 16-bit color samples. The opposite byte order selects the low byte.
_SWAPPED_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{mode};16{order}": f"{mode};16{swapped_order}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, swapped_order in _SWAPPED_BYTE_ORDERS.items()
} | {"LA;16B": "RGBA"}


def read_orientation(image: PillowImage) -> int:
    """Return the EXIF orientation of `image`, or 1 if it has none or its EXIF data is malformed."""
    with suppress(SyntaxError, ValueError, struct.error):
        orientation: int = image.getexif().get(_ORIENTATION_TAG, 1)
        return orientation
    return 1


def apply_orientation(image: PillowImage) -> PillowImage:
    """Return `image` transposed as its EXIF orientation specifies.

    `ImageOps.exif_transpose` also serializes the other tags, which fails if one has a nonstandard type.
    """
    from PIL import Image  # noqa: PLC0415

    image.load()  # which applies and removes a TIFF file's orientation
    name = _TRANSPOSITIONS.get(read_orientation(image))
    return image if name is None else image.transpose(Image.Transpose[name])


def decode_samples(image: PillowImage, *, keep_precision: bool) -> PillowImage | Array:
    """Return the oriented image: a Pillow image for at most 8 bits per sample, and otherwise an array.

    The array is `(height, width, channels)` from 0 to 255, with alpha last if `channels` is 2 or 4. Integers
    are divided by 257, never by the image's own maximum, so that brightness is comparable between images.
    """
    if keep_precision and _get_raw_mode(image) in _LOW_BYTE_RAW_MODES:
        samples = _decode_16_bit_color(image)
    elif keep_precision and _is_16_bit_ppm(image):
        samples = _decode_16_bit_ppm(image)
    elif image.mode.startswith(("I", "F")):
        samples = np.atleast_3d(np.asarray(apply_orientation(image)))
    else:
        return apply_orientation(image)
    if image.mode == "F":
        return samples
    if not keep_precision and 0 <= samples.min() <= samples.max() < 2**16:
        return ((samples.astype(np.int32) + 128) // _LEVELS_PER_8_BIT_LEVEL).astype(np.uint8)
    scaled = scale_16_bit_samples(samples)
    if (transparent_color := image.info.get("transparency")) is not None:
        scaled[(samples == transparent_color).all(axis=-1)] = 255
    return scaled


def scale_16_bit_samples(samples: Array) -> FloatArray:
    return np.divide(samples, _LEVELS_PER_8_BIT_LEVEL, dtype=np.float32)


def _get_raw_mode(image: Any) -> object:
    """Return the sample layout in the file, or None if `image` is already decoded."""
    if not getattr(image, "tile", None):
        return None
    arguments = image.tile[0].args
    return arguments[0] if isinstance(arguments, tuple) else arguments


def _is_16_bit_ppm(image: Any) -> bool:
    return _get_raw_mode(image) == "RGB" and image.tile[0].codec_name == "ppm" and image.tile[0].args[1] > 255


def _decode_16_bit_ppm(image: Any) -> Array:
    """Return the samples scaled from the file's maximum value to 65535, as Pillow does for grayscale."""
    image.fp.seek(image.tile[0].offset)
    samples = np.frombuffer(image.fp.read(6 * image.height * image.width), ">u2")
    return np.asarray(samples.reshape(image.height, image.width, 3) * (65535 / image.tile[0].args[1]))


def _decode_16_bit_color(image: Any) -> Array:
    from PIL import Image  # noqa: PLC0415

    def decode_bytes(raw_mode: object) -> Array:
        reopened = Image.open(image.fp, formats=[image.format])
        reopened.seek(image.tell())
        reopened.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else str(raw_mode))
            for tile in reopened.tile
        ]
        return np.asarray(apply_orientation(reopened))

    raw_mode = str(_get_raw_mode(image))
    low_bytes = decode_bytes(_LOW_BYTE_RAW_MODES[raw_mode])
    if raw_mode == "LA;16B":  # the four bytes of "RGBA" are both samples in full
        return low_bytes.view(">u2")
    return decode_bytes(raw_mode).astype(np.uint16) << 8 | low_bytes


def convert_to_planes(image: PillowImage | Array, channels: int) -> list[PillowImage]:
    """Composite a result of `decode_samples` over white, and convert it to 1 or 3 `channels`.

    Return one "L" or "RGB" image if 8 bits hold all values exactly, and otherwise an "F" image for each
    channel. A grayscale "F" image is not repeated.
    """
    from PIL import Image  # noqa: PLC0415

    if isinstance(image, np.ndarray):
        if not np.isfinite(image).all():
            invalid_value = image[~np.isfinite(image)][0]
            raise ValueError(f"the image has the pixel value {invalid_value}, expected finite values")
        if not np.array_equal(rounded := image.clip(0, 255).astype(np.uint8), image):
            return [Image.fromarray(plane) for plane in _convert_float_samples(image, channels)]
        image = Image.fromarray(rounded[..., 0] if rounded.shape[-1] == 1 else rounded)
    if image.mode in _INTERMEDIATE_MODES:
        image = image.convert(_INTERMEDIATE_MODES[image.mode])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return [image if image.mode == mode else image.convert(mode)]


def _convert_float_samples(samples: Array, channels: int) -> Array:
    """Return the planes `(1 or 3, height, width)`."""
    samples = samples.astype(np.float32, copy=False)
    if samples.shape[-1] in (2, 4):
        opacity = samples[..., -1:] / 255
        samples = samples[..., :-1] * opacity + 255 * (1 - opacity)
    if samples.shape[-1] > channels:
        samples = (samples @ _LUMA_WEIGHTS)[..., None]
    return np.moveaxis(samples, -1, 0)
