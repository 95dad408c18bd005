"""The `transform` argument of the data sets that read image files."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..base.arrays import Array, convert_to_numeric
from ..data.images import ImageFormat
from ..data.keys import INPUT_KEY
from ..data.reader import DataReader


def validate_transform[Transform](transform: Transform) -> Transform:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function or None, got {transform!r:.60}")
    return transform


def convert_transformed(path: str, result: object) -> Array:
    """Return a copy of the `result` for the file `path`, since a transform may reuse its buffer."""
    if result is None:
        raise TypeError(f"transform must return an array, got None for {path}")
    return convert_to_numeric(f"the result of transform for {path}", result).copy()


def stack_transformed(paths: Sequence[str], arrays: Sequence[Array]) -> Array:
    for path, array in zip(paths, arrays, strict=True):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"transform returned the shape {array.shape} for {path}, expected {arrays[0].shape} as for "
                f"{paths[0]}"
            )
    return np.stack(arrays)


def record_image_format(reader: DataReader, image_format: ImageFormat, *, has_transform: bool) -> None:
    """Let the model read image files, unless that would skip a transform, which it cannot store."""
    reader.schema = replace(reader.schema, images={} if has_transform else {INPUT_KEY: image_format})
