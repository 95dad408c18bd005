"""Decodes segmentation masks to class indices."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..base.arrays import Array
from .image_modes import apply_orientation, read_orientation
from .images import FilePath, ImageFormat, get_allowed_formats, is_image, is_path

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

# For each class, a gray level or (red, green, blue).
type Colors = Sequence[int | Sequence[int]]

_INDEX_MODES = ("P", "PA", "1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_RGB_PLACE_VALUES = np.array([2**16, 2**8, 1], np.int32)


@dataclass(frozen=True, eq=False)
class MaskFormat:
    """Reads masks with the geometry of `image_format`. `color_codes` has the packed RGB of each class."""

    image_format: ImageFormat
    color_codes: Array | None

    @classmethod
    def create_validated(cls, image_format: ImageFormat, colors: Colors | None) -> MaskFormat:
        nearest_format = replace(image_format, interpolation="nearest")
        return cls(nearest_format, None if colors is None else _pack_colors(colors))

    def read_mask(self, source: object) -> Array:
        """Return the `(height, width)` indices of a path or Pillow image: uint8 if they fit, or int32."""
        from PIL import Image  # noqa: PLC0415

        if not is_image(source):
            raise TypeError(f"each mask must be a file path or a Pillow image, got a {type(source).__name__}")
        if not is_path(source):
            return self._convert_mask(source)
        with Path(source).expanduser().open("rb") as file:
            try:
                with Image.open(file, formats=get_allowed_formats()) as image:
                    return self._convert_mask(image)
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise ValueError(f"cannot read the mask {os.fspath(source)}: {error}") from error

    def _convert_mask(self, image: PillowImage) -> Array:
        from PIL import Image  # noqa: PLC0415

        if image.format in ("JPEG", "MPO"):
            raise ValueError("it is a JPEG, whose compression changes class indices: expected a PNG")
        image = apply_orientation(image)
        indices = _read_indices(image) if self.color_codes is None else _match_colors(image, self.color_codes)
        resized = np.asarray(self.image_format.resize_image(Image.fromarray(indices.astype(np.int32))))
        return resized.astype(np.uint8 if 0 <= resized.min() <= resized.max() <= 255 else np.int32)


def _pack_colors(colors: Colors) -> Array:
    triples = [np.broadcast_to(color, 3) if np.shape(color) in ((), (3,)) else None for color in colors]
    for color, triple in zip(colors, triples, strict=True):
        if triple is None or triple.dtype.kind not in "iu" or not 0 <= triple.min() <= triple.max() <= 255:
            raise ValueError(
                f"each of colors must be an integer from 0 to 255, or three of them for RGB, got {color!r}"
            )
    codes = np.reshape(np.array(triples, np.int32), (-1, 3)) @ _RGB_PLACE_VALUES
    if not len(codes) or len(np.unique(codes)) < len(codes):
        raise ValueError(f"colors must have a distinct color for each class, got {colors!r}")
    return np.asarray(codes)


def _read_indices(image: PillowImage) -> Array:
    """Return the palette indices or gray levels. Transparency is ignored."""
    if image.mode in _INDEX_MODES:
        samples = np.atleast_3d(np.asarray(image))[..., 0]
        if image.mode == "F" and (is_invalid := ~(abs(samples) < 2**31) | (samples != samples.round())).any():
            raise ValueError(f"it has the value {samples[is_invalid][0]}, expected integers")
        return samples
    pixels = np.asarray(image.convert("RGB"))
    if (is_colored := (pixels != pixels[..., :1]).any(axis=-1)).any():
        raise ValueError(
            f"it has the color {tuple(pixels[is_colored][0].tolist())}, expected palette indices or gray "
            "levels: pass the color of each class as colors"
        )
    return pixels[..., 0]


def _match_colors(image: PillowImage, color_codes: Array) -> Array:
    pixels = np.asarray(image.convert("RGBA"))[..., :3]
    codes, order = pixels @ _RGB_PLACE_VALUES, color_codes.argsort()
    indices = order.take(np.searchsorted(color_codes, codes, sorter=order), mode="clip")
    if (is_unknown := color_codes[indices] != codes).any():
        raise ValueError(f"it has the color {tuple(pixels[is_unknown][0].tolist())}, which is not in colors")
    return np.asarray(indices)


def check_aspect_ratio(image_path: FilePath, mask_path: FilePath) -> None:
    """Raise unless two readable files have one aspect ratio, up to a pixel of the smaller one."""
    sizes = [_read_oriented_size(path) for path in (image_path, mask_path)]
    (small_height, small_width), (large_height, large_width) = sorted(sizes)
    if abs(small_height * large_width - small_width * large_height) > large_height + large_width:
        raise ValueError(
            f"the mask {mask_path} has the size {sizes[1]}, expected the aspect ratio of the size {sizes[0]} "
            f"of its image {image_path}, after their EXIF orientations"
        )


def _read_oriented_size(path: FilePath) -> tuple[int, int]:
    from PIL import Image  # noqa: PLC0415

    with Image.open(path, formats=get_allowed_formats()) as image:
        width, height = image.size
        # Pillow reports the size of a TIFF file after its orientation.
        is_transposed = image.format != "TIFF" and read_orientation(image) in (5, 6, 7, 8)
    return (width, height) if is_transposed else (height, width)
