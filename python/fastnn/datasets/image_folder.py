"""A data set of image files, with one subdirectory per class."""

import copy
import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .. import _native
from ..base.arrays import Array, convert_to_array
from ..data.array_source import ArraySource
from ..data.images import SUFFIXES, ImageFormat, is_image, merge_images
from ..data.indexed_source import IndexedSource
from ..data.reader import DataReader
from ..data.sources import DataSource
from ..data.validation import split_rows
from .split_directories import find_split_directories
from .transforms import convert_transformed, record_image_format, stack_transformed, validate_transform


def load_image(path: object, *, size: int | Sequence[int], channels: int = 3, crop: bool = False) -> Array:
    """Return the image file `path` as `(height, width, channels)`, preprocessed as in `ImageFolder`.

    For a list, column or other iterable of files, return one array with a row per file.
    """
    image_format = ImageFormat.create_validated(size, channels, crop, keep_precision=True)
    if not is_image(path) and hasattr(path, "__array__"):
        path = convert_to_array("path", path)
    is_single_item = is_image(path) or isinstance(path, bytes) or hasattr(path, "read")
    if not is_single_item and isinstance(path, Iterable) and getattr(path, "ndim", 1) == 1:
        return image_format.read_all(list(path))
    return np.asarray(image_format.read_all([path])[0])


class ImageFolder:
    """The images under `path/<class>/`, at any depth. `[i]` returns an image and its class index.

    Pixels are uint8. An image that needs more than 8 bits is float32 on the same scale: integers are divided
    by 257, and floats are unchanged. Class names are normalized to NFC.

    Images are rotated by their EXIF orientation, composited over white if transparent, and resized to `size`,
    which is `(height, width)`. With `crop`, they are first center-cropped to its aspect ratio. `cache` keeps
    decoded images in memory, by default if they fit in a quarter of it. `classes` selects subdirectories by
    name. `transform` maps each resized image to a new array, at every read.

    A model fitted on it stores the class names and these settings, so `predict` accepts image files. It
    cannot store a `transform`, and then accepts only arrays and data sets.
    """

    _float_cache: dict[int, Array] | None = None  # the float32 images, by their index in `_cache`

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        size: int | Sequence[int],
        channels: int = 3,
        crop: bool = False,
        cache: bool | None = None,
        classes: Sequence[str] | None = None,
        transform: Callable[[Array], ArrayLike] | None = None,
    ) -> None:
        self.transform = validate_transform(transform)
        root = Path(path).expanduser()
        self._format = ImageFormat.create_validated(size, channels, crop, keep_precision=True)
        paths_by_class = _list_images_by_class(root, classes)
        self.classes = sorted(paths_by_class)
        if not self.classes:
            raise ValueError(
                f"path={str(root)!r} has no subdirectories with images, expected files such as "
                f"{root / 'cat' / '1.jpg'}"
            )
        if classes is None and (splits := find_split_directories(root, paths_by_class)):
            raise ValueError(
                f"path={str(root)!r} has the directories {splits}, which are splits of a data set and not "
                f"classes: pass one, such as {root / splits[0]}. If they are classes, pass "
                f"classes={self.classes}"
            )
        self.paths = [file for name in self.classes for file in paths_by_class[name]]
        self.labels = np.repeat(
            np.arange(len(self.classes)), [len(paths_by_class[name]) for name in self.classes]
        )
        cache_bytes = len(self) * math.prod(self._format.shape)
        is_cached = cache_bytes <= _native.get_memory_limit() // 4 if cache is None else cache
        _native.require_memory(cache_bytes // 4 * bool(is_cached), f"the cache of {len(self)} images")
        # The subsets from `split` share the cache. Its pages are committed only as images are read.
        self._cache_slots = np.arange(len(self))
        self._is_read = np.zeros(len(self), bool)
        self._cache = np.zeros((len(self), *self._format.shape), np.uint8) if is_cached else None
        if cache or 4 * cache_bytes <= _native.get_memory_limit() // 4:
            self._float_cache = {}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Array, int]:
        return self._read_images(np.array([range(len(self))[index]]))[0], int(self.labels[index])

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images of {self._format.shape} in {len(self.classes)} classes)"

    def split(self, fraction: float = 0.2, *, seed: int = 0) -> tuple[ImageFolder, ImageFolder]:
        """Return a stratified random split: the remaining images, and `fraction` of each class."""
        training_indices, test_indices = split_rows(len(self), fraction, self.labels, seed)
        return self._select_subset(training_indices), self._select_subset(test_indices)

    def _select_subset(self, indices: Array) -> ImageFolder:
        subset = copy.copy(self)
        subset.paths = [self.paths[index] for index in indices]
        subset.labels = self.labels[indices]
        subset._cache_slots = self._cache_slots[indices]
        return subset

    def _read_images(self, indices: Array) -> Array:
        images = self._decode_images(indices)
        if self.transform is None:
            return images
        paths = [self.paths[index] for index in indices]
        results = map(convert_transformed, paths, map(self.transform, images), strict=True)
        return stack_transformed(paths, list(results))

    def _decode_images(self, indices: Array) -> Array:
        if self._cache is None:
            return self._format.read_all([self.paths[index] for index in indices])
        slots = self._cache_slots[indices]
        float_cache = {} if self._float_cache is None else self._float_cache
        missing_indices = indices[~self._is_read[slots]]
        if len(missing_indices):
            missing_slots = self._cache_slots[missing_indices]
            images, float_images = self._format.read_by_dtype(
                [self.paths[index] for index in missing_indices]
            )
            float_cache.update({int(missing_slots[index]): image for index, image in float_images.items()})
            self._cache[missing_slots] = images
            uncached_indices = list(float_images) if self._float_cache is None else []
            self._is_read[np.delete(missing_slots, uncached_indices)] = True
        return merge_images(
            self._cache[slots],
            {index: float_cache[slot] for index, slot in enumerate(slots.tolist()) if slot in float_cache},
        )

    def _open_source(self, reader: DataReader) -> DataSource:
        """Labels are matched by name, so that a directory with fewer classes still agrees with the model."""
        names = np.array(self.classes)
        record_image_format(reader, self._format, has_transform=self.transform is not None)
        if reader.reads_targets:
            reader.schema = replace(reader.schema, classes={(): names} | reader.schema.classes)

        def load_rows(rows: Array, _: object) -> ArraySource:
            return reader.read_arrays(self._read_images(rows), names[self.labels[rows]], None, rows)

        return IndexedSource.from_loaders(
            len(self), load_rows, lambda: ArraySource(reader.read_targets(names[self.labels]))
        )


def _list_images_by_class(root: Path, classes: Sequence[str] | None) -> dict[str, list[str]]:
    """Return the sorted paths of each class with images. Directories with the same NFC name are one class."""
    directories: dict[str, list[str]] = {}
    for entry in _list_visible_entries(root):
        if entry.is_dir():
            directories.setdefault(unicodedata.normalize("NFC", entry.name), []).append(entry.path)
    names = directories if classes is None else [unicodedata.normalize("NFC", str(name)) for name in classes]
    paths = {
        name: sorted(
            path for directory in directories.get(name, ()) for path in iterate_image_paths(directory)
        )
        for name in names
    }
    if classes is not None and (empty_classes := [name for name in paths if not paths[name]]):
        raise ValueError(
            f"path={str(root)!r} has no images of the classes {empty_classes}: its directories are "
            f"{sorted(directories)}"
        )
    return {name: class_paths for name, class_paths in paths.items() if class_paths}


def _list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return [
            entry
            for entry in entries
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "@eaDir")
        ]


def iterate_image_paths(directory: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the image files under `directory`. Follow symbolic links, except those that form a cycle."""
    if (real_path := os.path.realpath(directory)) not in ancestors:
        for entry in _list_visible_entries(directory):
            if entry.is_dir():
                yield from iterate_image_paths(entry.path, ancestors | {real_path})
            elif entry.name[entry.name.rfind(".") :].lower() in SUFFIXES:
                yield entry.path
