"""An iterable of batches as a data source."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from ..base.arrays import Array
from ..base.trees import is_mapping
from .array_source import ArraySource, Chunk
from .prefetching import prefetch_items
from .reader import DataReader
from .samples import unpack_item

REITERABLE_ADVICE = "Pass an object that can be iterated again, or a function that returns a new generator"


class IterableSource:
    """An iterable of batches, or a function that returns a new one for each epoch."""

    row_count = None

    def __init__(self, reader: DataReader, batches: Any) -> None:
        self._reader = reader
        self._batches = batches
        self._transforms: list[Callable[[ArraySource], ArraySource]] = []
        self.is_single_pass = isinstance(batches, Iterator)
        items = self._start_iteration()
        if (first := next(items, None)) is None:
            raise ValueError(
                f"the {type(batches).__name__} passed as {reader.name_prefix}x yields no batches"
            )
        self._sample = first
        self._started_items: Iterator[ArraySource] | None = itertools.chain([first], items)

    def _start_iteration(self) -> Iterator[ArraySource]:
        reader, batches = self._reader, self._batches
        items = iter(batches if isinstance(batches, Iterable) else batches())
        # PyTorch's default collation converts each tuple to a list.
        is_collated = getattr(getattr(batches, "collate_fn", None), "__name__", "") == "default_collate"
        return prefetch_items(lambda _: _read_batches(reader, items, is_collated))

    def select_rows(self, indices: Array) -> IterableSource:
        raise TypeError(f"cannot select {len(indices)} rows of x, which is an iterable without random access")

    def map_chunks(self, function: Callable[[ArraySource], ArraySource]) -> IterableSource:
        """Change this source in place, since its iterator cannot be copied."""
        self._transforms.append(function)
        self._sample = function(self._sample)
        return self

    def count_batches(self, batch_size: int) -> int | None:
        try:
            return len(self._batches)
        except TypeError:  # also raised by the `__len__` of a DataLoader over an iterable data set
            return None

    def get_sample(self) -> ArraySource:
        return self._sample

    def read_targets(self) -> None:
        return None

    def iter_chunks(self, batch_size: int, start: int = 0) -> Iterator[Chunk]:
        items, self._started_items = self._started_items or self._start_iteration(), None
        is_empty = True
        for data in items:
            is_empty = False
            yield reduce(ArraySource.map_chunks, self._transforms, data), len(data)
        if is_empty:
            raise ValueError(
                f"the {type(self._batches).__name__} passed as {self._reader.name_prefix}x yielded no "
                f"batches in this pass. {REITERABLE_ADVICE}"
            )


@dataclass(frozen=True)
class KerasBatches:
    """Iterates over a Keras `Sequence` or `PyDataset`, whose items are batches."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        yield from map(self.dataset.__getitem__, range(len(self)))
        self.dataset.on_epoch_end()


def is_single_pass(source: object) -> bool:
    """Whether `source` is an iterator, which one epoch exhausts."""
    return isinstance(source, IterableSource) and source.is_single_pass


def require_passes(source: object, epoch_count: int) -> None:
    if epoch_count > 1 and is_single_pass(source):
        raise ValueError(
            f"an iterator is exhausted after one epoch, but epochs={epoch_count}. {REITERABLE_ADVICE}"
        )


def _read_batches(reader: DataReader, items: Iterator[Any], is_collated: bool) -> Iterator[ArraySource]:
    row_offset = 0
    for index, item in enumerate(items):
        # A list is (x, y), unless it can be the samples of an x without targets.
        is_argument_list = isinstance(item, list) and (
            is_collated or reader.reads_targets or not _is_homogeneous(item)
        )
        try:
            data = reader.read_arrays(*unpack_item(_convert_to_tuples(item) if is_argument_list else item))
        except ValueError as error:
            raise ValueError(f"in batch {index}: {error}") from error
        # The iterable may reuse its buffers while this batch is queued.
        columns = {key: column.copy() for key, column in data.columns.items()}
        yield replace(data, columns=columns, reported_indices=np.arange(row_offset, row_offset + len(data)))
        row_offset += len(data)


def _is_homogeneous(samples: list[Any]) -> bool:
    return len({tuple(item.shape[1:]) if hasattr(item, "shape") else type(item) for item in samples}) == 1


def _convert_to_tuples(item: Any) -> Any:
    if is_mapping(item):
        return {key: _convert_to_tuples(part) for key, part in item.items()}
    return tuple(map(_convert_to_tuples, item)) if isinstance(item, list | tuple) else item
