"""A map-style data set as a data source: any object with `len()` whose `[i]` returns one sample."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..base.arrays import Array
from .array_source import ArraySource, Chunk
from .prefetching import prefetch_items
from .reader import DataReader
from .samples import collate_samples, copy_sample, unpack_item

# A chunk has whole batches with about this many rows. It is a constant, since the sequence lengths in a chunk
# affect the choice of kernels.
_CHUNK_ROWS = 256
_SAMPLE_ROWS = 32

# Loads the rows at some indices. It may stop early once its second argument returns False.
type RowLoader = Callable[[Array, Callable[[], bool]], ArraySource]


@dataclass(frozen=True, eq=False)
class IndexedSource:
    load_rows: RowLoader
    row_indices: Array
    sample: ArraySource
    load_targets: Callable[[], ArraySource]  # of the whole data set; cached

    @classmethod
    def from_loaders(
        cls, row_count: int, load_rows: RowLoader, load_targets: Callable[[], ArraySource]
    ) -> IndexedSource:
        indices = np.arange(row_count)
        return cls(load_rows, indices, load_rows(indices[:_SAMPLE_ROWS], lambda: True), cache(load_targets))

    @classmethod
    def from_dataset(cls, reader: DataReader, dataset: Any) -> IndexedSource:
        stored_classes = reader.schema.classes
        if not len(dataset):
            raise ValueError(f"the {type(dataset).__name__} passed as {reader.name_prefix}x has no rows")
        source = cls.from_loaders(
            len(dataset), partial(_load_rows, reader, dataset), partial(_load_targets, reader, dataset)
        )
        if reader.schema.classes.keys() == stored_classes.keys():
            return source
        reader.schema = replace(reader.schema, classes=stored_classes)  # the sample may lack some classes
        source.read_targets()
        return cls.from_loaders(source.row_count, source.load_rows, source.load_targets)

    @property
    def row_count(self) -> int:
        return len(self.row_indices)

    def select_rows(self, indices: Array) -> IndexedSource:
        return replace(self, row_indices=self.row_indices[indices])

    def map_chunks(self, function: Callable[[ArraySource], ArraySource]) -> IndexedSource:
        return IndexedSource(
            lambda indices, is_active: function(self.load_rows(indices, is_active)),
            self.row_indices,
            function(self.sample),
            cache(lambda: function(self.load_targets())),
        )

    def count_batches(self, batch_size: int) -> int:
        return -(-self.row_count // batch_size)

    def get_sample(self) -> ArraySource:
        return self.sample

    def read_targets(self) -> ArraySource:
        return self.load_targets().select_rows(self.row_indices)

    def iter_chunks(self, batch_size: int, start: int = 0) -> Iterator[Chunk]:
        chunk_size = max(_CHUNK_ROWS // batch_size, 1) * batch_size

        def load_chunks(is_active: Callable[[], bool]) -> Iterator[Chunk]:
            for offset in range(start - start % chunk_size, self.row_count, chunk_size):
                data = self.load_rows(self.row_indices[offset : offset + chunk_size], is_active)
                yield from data.iter_chunks(batch_size, max(start - offset, 0))

        return prefetch_items(load_chunks)


def _load_targets(reader: DataReader, dataset: Any) -> ArraySource:
    indices = np.arange(len(dataset))
    samples = [copy_sample(unpack_item(dataset[index])[1:]) for index in indices.tolist()]
    y, sample_weight = collate_samples(samples, indices)
    targets = reader.read_targets(y)
    return ArraySource(targets | reader.read_weights(sample_weight, [key.path for key in targets]))


def _load_rows(
    reader: DataReader, dataset: Any, indices: Array, is_active: Callable[[], bool]
) -> ArraySource:
    active_indices = itertools.takewhile(lambda _: is_active(), indices.tolist())
    samples = [copy_sample(unpack_item(dataset[index])) for index in active_indices]
    x, y, sample_weight = collate_samples(samples, indices)
    return reader.read_arrays(x, y, sample_weight, indices)
