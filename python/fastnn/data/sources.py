"""The interface of data sources, and the choice of one for the user's arguments."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Protocol

import numpy as np

from ..base.arrays import Array, is_array
from ..base.dataframes import is_frame
from ..base.trees import get_leaves, is_branch, is_mapping
from .array_source import ArraySource, Chunk
from .images import is_image
from .indexed_source import IndexedSource
from .iterable_source import IterableSource, KerasBatches
from .reader import DataReader

_MAX_DIGEST_ROWS, _MAX_DIGEST_VALUES = 256, 2**16


class DataSource(Protocol):
    """Arrays, a map-style data set or an iterable of batches."""

    @property
    def row_count(self) -> int | None:
        """The number of rows, or None without random access."""

    def select_rows(self, indices: Array) -> DataSource: ...

    def map_chunks(self, function: Callable[[ArraySource], ArraySource]) -> DataSource:
        """Return a source that passes all of its data through `function`."""

    def count_batches(self, batch_size: int) -> int | None: ...

    def get_sample(self) -> ArraySource:
        """Return some rows with which to build and validate a model."""

    def read_targets(self) -> ArraySource | None:
        """Return the targets and sample weights of all rows, if they can be read in advance."""

    def iter_chunks(self, batch_size: int, start: int = 0) -> Iterator[Chunk]:
        """Yield the rows from index `start` on."""


def open_source(reader: DataReader, x: Any, y: Any = None, sample_weight: Any = None) -> DataSource:
    if type(x) is np.ndarray or is_frame(x) or not _is_dataset(reader, x, y):
        return reader.read_arrays(x, y, sample_weight)
    if y is not None or sample_weight is not None:
        raise TypeError(
            f"{reader.name_prefix}x is a {type(x).__name__}, which must supply its own targets: have it "
            "yield (x, y) or (x, y, sample_weight), and pass neither y nor sample_weight"
        )
    if hasattr(x, "_open_source"):  # fastnn's own data sets
        source: DataSource = x._open_source(reader)
        return source
    if hasattr(x, "on_epoch_end") and isinstance(x, Sized):
        return IterableSource(reader, KerasBatches(x))
    # PyTorch's iterable data sets inherit a `__getitem__` that raises.
    is_iterable_only = any(base.__name__ == "IterableDataset" for base in type(x).__mro__)
    if hasattr(x, "__getitem__") and isinstance(x, Sized) and not is_iterable_only:
        return IndexedSource.from_dataset(reader, x)
    return IterableSource(reader, x)


def _is_dataset(reader: DataReader, x: object, y: object) -> bool:
    """Whether `x` yields samples or batches, as opposed to being the input arrays themselves."""
    if isinstance(x, list):
        return y is None and _is_sample_list(reader, x)
    if is_array(x) or is_mapping(x) or isinstance(x, tuple | str | range) or is_image(x):
        return False
    return hasattr(x, "__getitem__") or isinstance(x, Iterable) or callable(x)


def _is_sample_list(reader: DataReader, items: list[Any]) -> bool:
    """Whether a list that is passed without `y` holds `(x, y)` samples, and not the rows of one array."""
    first = items[0] if items else None
    if isinstance(first, tuple) and reader.reads_targets and any(map(is_image, first[:1])):  # or text
        return True
    if not isinstance(first, tuple | list) or not any(
        hasattr(part, "shape") or is_branch(part) for part in first
    ):
        return False
    shapes = [
        np.shape(part) if hasattr(part, "shape") else (len(part),) if isinstance(part, list) else ()
        for part in get_leaves(tuple(first))
    ]
    if not (reader.reads_targets and reader.requires_targets):
        return isinstance(first, tuple) and len(set(shapes)) > 1
    if shapes[0] and len({shape[:1] for shape in shapes}) == 1:
        raise ValueError(
            f"the items of the list {reader.name_prefix}x, with parts of the shapes {shapes}, could be "
            "samples or batches. For batches, pass lambda: iter(items); for samples, pass a list of inputs "
            "as x and one of targets as y"
        )
    return isinstance(first, tuple)


def compute_digest(source: DataSource) -> tuple[int | None, int]:
    """Return the row count and a checksum of some rows.

    A data set's inputs may be random, and are skipped.
    """
    data, checksum = source.get_sample(), 0
    for key, column in data.columns.items():
        if key.role != "x" or not isinstance(source, IndexedSource):
            row_size = column.values.size // column.shape[0] + 1
            stride = len(data) // min(_MAX_DIGEST_ROWS, _MAX_DIGEST_VALUES // row_size + 1) + 1
            if data.row_indices is not None:
                rows = column.gather_values(data.row_indices[::stride].copy())
            else:
                rows = column.gather_values(slice(None) if stride == 1 else np.arange(0, len(data), stride))
            values = np.ascontiguousarray(rows, np.float32)
            checksum = zlib.crc32(values.data, checksum)
    return source.row_count, checksum
