"""Decodes image files to arrays of one size, on a scale from 0 to 255."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeIs

import numpy as np

from .. import _native
from ..base.arguments import validate_choice, validate_float, validate_integer, validate_per_axis
from ..base.arrays import Array, convert_to_numeric
from ..base.optional import import_optional
from .image_modes import convert_to_planes, decode_samples, scale_16_bit_samples

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

type FilePath = str | os.PathLike[str]

# Pillow can also open formats that run other programs or contain no raster image.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_EXTENSIONS = "jpg jpeg jpe jfif mpo png apng bmp gif tif tiff webp pnm ppm pgm pbm avif heic heif hif"
SUFFIXES = frozenset(f".{name}" for name in _EXTENSIONS.split())
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
# Small images are decoded mostly in Python, where threads would contend for the GIL.
_MIN_BYTES_FOR_THREADS = 8000


@dataclass(frozen=True)
class ImageFormat:
    """The preprocessing from image files to a model's input.

    An image is resized to `size`. With `crop`, it is first center-cropped to the aspect ratio of `size`. With
    `crop_fraction`, it is resized to `size / crop_fraction` and center-cropped to `size`, as in timm and
    torchvision. Without `keep_precision`, 16-bit samples are rounded to 8 bits. The defaults are the behavior
    of model files that lack these fields.
    """

    size: tuple[int, ...]
    channels: int
    crop: bool
    keep_precision: bool = False
    interpolation: str = "bilinear"
    crop_fraction: float | None = None

    @classmethod
    def create_validated(
        cls,
        size: object,
        channels: int,
        crop: bool,
        *,
        keep_precision: bool = False,
        interpolation: str = "bilinear",
        crop_fraction: float | None = None,
    ) -> ImageFormat:
        if validate_integer("channels", channels) not in (1, 3):
            raise ValueError(f"channels must be 1 for grayscale or 3 for RGB, got {channels}")
        return cls(
            validate_per_axis("size", size, 2),
            int(channels),
            bool(crop),
            bool(keep_precision),
            validate_choice("interpolation", interpolation, _INTERPOLATIONS),
            None
            if crop_fraction is None
            else validate_float("crop_fraction", crop_fraction, 0.01, 1 + 1e-12),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.size, self.channels

    def read_all(self, sources: Sequence[object]) -> Array:
        """Decode paths or Pillow images into one array: uint8, or float32 if any image needs it."""
        return merge_images(*self.read_by_dtype(sources))

    def read_by_dtype(self, sources: Sequence[object]) -> tuple[Array, dict[int, Array]]:
        """Return a uint8 array with a row for each source, and by index the rows that need float32 instead.

        Large files are decoded on as many threads as the kernels use.
        """
        description = f"{len(sources)} images of the shape {self.shape}"
        _native.require_memory(len(sources) * int(np.prod(self.shape)) // 4, description)
        images = np.zeros((len(sources), *self.shape), np.uint8)
        float_images: dict[int, Array] = {}
        formats = get_allowed_formats()

        def read_row(index: int) -> None:
            pixels = self._read_image(sources[index], formats)
            (images if pixels.dtype == np.uint8 else float_images)[index] = pixels

        is_large = (
            len(sources) > 1
            and is_path(sources[0])
            and Path(sources[0]).expanduser().stat().st_size >= _MIN_BYTES_FOR_THREADS
        )
        if is_large:
            from concurrent.futures import ThreadPoolExecutor  # noqa: PLC0415  (slow to import)

            with ThreadPoolExecutor(_native.get_thread_count()) as pool:
                list(pool.map(read_row, range(len(sources))))
        else:
            for index in range(len(sources)):
                read_row(index)
        return images, float_images

    def convert_array(self, name: str, image: object) -> Array:
        """Return what `read_all` gives for the image whose decoded pixels are `image`."""
        import_optional("PIL.Image", "resizing images")
        samples = convert_to_numeric(name, image)
        if not samples.size or samples.shape[2:] not in ((), (1,), (2,), (3,), (4,)) or samples.ndim < 2:
            raise ValueError(
                f"{name} has the shape {samples.shape}, expected (height, width) or (height, width, "
                "channels) with 1 to 4 channels"
            )
        if samples.dtype.kind == "b":
            samples = samples * np.uint8(255)
        elif (samples.dtype.kind, samples.itemsize) == ("u", 2):
            samples = scale_16_bit_samples(samples)
        try:
            return self._convert_image(np.atleast_3d(samples))[None]
        except ValueError as error:
            raise ValueError(f"cannot convert {name}: {error}") from error

    def _read_image(self, source: object, formats: list[str]) -> Array:
        from PIL import Image  # noqa: PLC0415

        if not is_image(source):
            raise TypeError(
                f"each image must be a file path or a Pillow image, got a {type(source).__name__}"
            )
        if not is_path(source):
            return self._convert_image(decode_samples(source, keep_precision=self.keep_precision))
        with open(os.path.expanduser(source), "rb") as file:  # noqa: PTH111, PTH123  (a Path takes a tenth longer)
            try:
                with Image.open(file, formats=formats) as image:
                    # A large JPEG decodes faster at a reduced size, but a checkpoint needs exact resizing.
                    if self.crop_fraction is None:
                        image.draft(None, (2 * max(self.size),) * 2)
                    return self._convert_image(decode_samples(image, keep_precision=self.keep_precision))
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise ValueError(f"cannot read the image {source}: {error}") from error

    def _convert_image(self, image: PillowImage | Array) -> Array:
        planes = convert_to_planes(image, self.channels)
        resized = [np.asarray(self.resize_image(plane)) for plane in planes]
        if planes[0].mode == "F":
            return np.stack(resized * (self.channels // len(planes)), axis=-1)
        return resized[0].reshape(self.shape)

    def resize_image(self, image: PillowImage) -> PillowImage:
        size = self.size[1], self.size[0]
        if image.size == size and self.crop_fraction is None:
            return image
        from PIL import Image, ImageOps  # noqa: PLC0415

        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop_fraction is not None:
            return image.resize(size, resampling, self._get_crop_box(image.size, self.crop_fraction))
        return ImageOps.fit(image, size, resampling) if self.crop else image.resize(size, resampling)

    def _get_crop_box(
        self, image_size: tuple[int, int], crop_fraction: float
    ) -> tuple[float, float, float, float]:
        """Return the source region of timm's center crop, with its rounding. Only this region is resized."""
        source, target = np.array(image_size), np.array(self.size[::-1])
        scaled = np.floor(target / crop_fraction)
        if self.crop and scaled[0] == scaled[1]:
            scaled = np.floor(scaled * source / source.min())
        elif self.crop:
            scaled = np.round(source / (source / scaled).min())
        start = np.round((scaled - target) / 2)
        (left, top), (right, bottom) = (np.array([start, start + target]) * source / scaled).tolist()
        return left, top, right, bottom


def merge_images(images: Array, float_images: Mapping[int, Array]) -> Array:
    """Combine the two results of `ImageFormat.read_by_dtype`."""
    if float_images:
        _native.require_memory(images.size, f"{len(images)} float32 images of the shape {images.shape[1:]}")
        images = images.astype(np.float32)
        for index, pixels in float_images.items():
            images[index] = pixels
    return images


def get_allowed_formats() -> list[str]:
    """Return the names of the installed formats that Pillow is allowed to open."""
    pillow = import_optional("PIL.Image", "reading images")
    pillow.init()
    return [name for name in (*_FORMATS, "HEIF") if name in pillow.OPEN]


def is_path(item: object) -> TypeIs[FilePath]:
    return isinstance(item, str | os.PathLike)


def is_image(item: object) -> TypeIs[FilePath | PillowImage]:
    return is_path(item) or hasattr(item, "getexif")
