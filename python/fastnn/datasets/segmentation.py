"""A data set of image files and the masks that give the class of each pixel."""

import copy
import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .. import _native
from ..base.arrays import Array
from ..data.array_source import ArraySource
from ..data.images import ImageFormat, is_image
from ..data.indexed_source import IndexedSource
from ..data.masks import Colors, MaskFormat, check_aspect_ratio
from ..data.reader import DataReader
from ..data.sources import DataSource
from ..data.validation import split_rows
from .image_folder import iterate_image_paths
from .transforms import convert_transformed, record_image_format, stack_transformed, validate_transform

type PairTransform = Callable[[Array, Array], tuple[ArrayLike, ArrayLike]]

# Bounds the images that are held while all masks are read.
_SCAN_ROW_COUNT = 256


def load_mask(
    path: object, *, size: int | Sequence[int], crop: bool = False, colors: Colors | None = None
) -> Array:
    """Return the class indices of the mask file `path` as `(height, width)`, as in `SegmentationDataset`.

    For a list, column or other iterable of files, return one array with a row per file.
    """
    mask_format = MaskFormat.create_validated(ImageFormat.create_validated(size, 1, crop), colors)
    if is_image(path) or isinstance(path, bytes) or not isinstance(path, Iterable):
        return mask_format.read_mask(path)
    masks = list(map(mask_format.read_mask, path))
    return np.stack(masks) if masks else np.zeros((0, *mask_format.image_format.size), np.uint8)


class SegmentationDataset:
    """The images under `image_directory`, each with its mask. `[i]` returns an image and its class indices.

    The image `a/1.jpg` has the mask `a/1<mask_suffix>.png` under `mask_directory`, with any extension. An
    image without a mask is an error. `names` selects images by their relative paths without extension.

    A mask holds class indices as palette indices or gray levels. Otherwise `colors` lists the gray level or
    RGB triple of each class. Masks are resized by nearest neighbor, so no index is created or blended.

    `size`, `channels`, `crop` and `cache` are those of `ImageFolder`. `transform(image, mask)` returns a new
    pair, and is called at every read.
    """

    def __init__(
        self,
        image_directory: str | os.PathLike[str],
        mask_directory: str | os.PathLike[str],
        *,
        size: int | Sequence[int],
        channels: int = 3,
        crop: bool = False,
        cache: bool | None = None,
        mask_suffix: str = "",
        names: Iterable[str] | None = None,
        colors: Colors | None = None,
        transform: PairTransform | None = None,
    ) -> None:
        self._format = ImageFormat.create_validated(size, channels, crop, keep_precision=True)
        self._mask_format = MaskFormat.create_validated(self._format, colors)
        self.transform = validate_transform(transform)
        self.paths, self.mask_paths = _pair_files(
            Path(image_directory).expanduser(), Path(mask_directory).expanduser(), mask_suffix, names
        )
        # At most, each value takes 4 bytes. The subsets from `split` share the cache.
        value_count = len(self) * math.prod(self._format.size) * (self._format.channels + 1)
        is_cached = 4 * value_count <= _native.get_memory_limit() // 4 if cache is None else cache
        _native.require_memory(value_count // 4 * bool(is_cached), f"the cache of {len(self)} images")
        self._cache: dict[str, tuple[Array, Array]] | None = {} if is_cached else None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        images, masks = self._read_rows(np.array([range(len(self))[index]]))
        return images[0], masks[0]

    def __repr__(self) -> str:
        return f"SegmentationDataset({len(self)} images of {self._format.shape})"

    def split(
        self, fraction: float = 0.2, *, seed: int = 0
    ) -> tuple[SegmentationDataset, SegmentationDataset]:
        """Return a random split: the remaining images, and `fraction` of them."""
        training_indices, test_indices = split_rows(len(self), fraction, None, seed)
        return self._select_subset(training_indices), self._select_subset(test_indices)

    def _select_subset(self, indices: Array) -> SegmentationDataset:
        subset = copy.copy(self)
        subset.paths = [self.paths[index] for index in indices]
        subset.mask_paths = [self.mask_paths[index] for index in indices]
        return subset

    def _decode_pair(self, index: int) -> tuple[Array, Array]:
        image_path, mask_path = self.paths[index], self.mask_paths[index]
        pair = self._format.read_all([image_path])[0], self._mask_format.read_mask(mask_path)
        check_aspect_ratio(image_path, mask_path)
        return pair

    def _read_rows(self, indices: Array) -> tuple[Array, Array]:
        cache = {} if self._cache is None else self._cache
        missing = {self.paths[index]: index for index in indices.tolist() if self.paths[index] not in cache}
        with ThreadPoolExecutor(_native.get_thread_count()) as pool:
            cache |= zip(missing, pool.map(self._decode_pair, missing.values()), strict=True)
        paths = [self.paths[index] for index in indices]
        images, masks = (np.stack([cache[path][part] for path in paths]) for part in (0, 1))
        if self.transform is None:
            return images, masks
        pairs = list(map(self._transform_pair, paths, images, masks, strict=True))
        return stack_transformed(paths, [pair[0] for pair in pairs]), stack_transformed(
            paths, [pair[1] for pair in pairs]
        )

    def _transform_pair(self, path: str, image: Array, mask: Array) -> tuple[Array, Array]:
        assert self.transform is not None
        pair = self.transform(image, mask)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"transform must return (image, mask), got a {type(pair).__name__} for {path}")
        return convert_transformed(path, pair[0]), convert_transformed(path, pair[1])

    def _open_source(self, reader: DataReader) -> DataSource:
        record_image_format(reader, self._format, has_transform=self.transform is not None)

        def load_rows(rows: Array, _: object) -> ArraySource:
            return reader.read_arrays(*self._read_rows(rows), None, rows)

        def load_targets() -> ArraySource:
            chunks = np.array_split(np.arange(len(self)), math.ceil(len(self) / _SCAN_ROW_COUNT))
            return ArraySource(
                reader.read_targets(np.concatenate([self._read_rows(rows)[1] for rows in chunks]))
            )

        return IndexedSource.from_loaders(len(self), load_rows, load_targets)


def _list_files_by_name(root: Path) -> dict[str, list[str]]:
    """Return the image files under `root` by their relative path without extension, normalized to NFC."""
    files: dict[str, list[str]] = {}
    for path in sorted(iterate_image_paths(str(root))):
        name = Path(path).relative_to(root).with_suffix("").as_posix()
        files.setdefault(unicodedata.normalize("NFC", name), []).append(path)
    return files


def _pair_files(
    image_root: Path, mask_root: Path, mask_suffix: str, names: Iterable[str] | None
) -> tuple[list[str], list[str]]:
    """Return the paths of the images and of their masks. With a suffix, both may share a directory."""
    if not isinstance(mask_suffix, str) or isinstance(names, str):
        raise TypeError(
            f"mask_suffix must be a string and names a list of strings, got {mask_suffix!r} and {names!r:.60}"
        )
    is_shared = image_root.resolve() == mask_root.resolve()
    if is_shared and not mask_suffix:
        raise ValueError(
            f"image_directory and mask_directory are both {str(image_root)!r}: pass a mask_suffix"
        )
    images, masks = _list_files_by_name(image_root), _list_files_by_name(mask_root)
    images = {name: paths for name, paths in images.items() if not (is_shared and name.endswith(mask_suffix))}
    selected = list(images) if names is None else [unicodedata.normalize("NFC", name) for name in names]
    if not selected:
        raise ValueError(
            f"image_directory={str(image_root)!r} has no images" if names is None else "names is empty"
        )
    return (
        _select_files(f"image_directory={str(image_root)!r}", images, selected),
        _select_files(f"mask_directory={str(mask_root)!r}", masks, [name + mask_suffix for name in selected]),
    )


def _select_files(argument: str, files: dict[str, list[str]], names: Sequence[str]) -> list[str]:
    if missing_names := [name for name in names if name not in files]:
        raise ValueError(
            f"{argument} has no file for {len(missing_names)} of {len(names)} names, such as "
            f"{missing_names[:3]}. It has names such as {list(files)[:3]}: check mask_suffix and names"
        )
    if duplicates := next((files[name] for name in names if len(files[name]) > 1), None):
        raise ValueError(f"{argument} has the files {duplicates} for one name, expected one")
    return [files[name][0] for name in names]
