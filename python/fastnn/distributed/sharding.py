"""Selects the rows of each batch that a rank computes. None is a step in which the rank has no row."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..base.arrays import Array
from ..base.ragged import expand_ranges
from ..data.array_source import ArraySource, Chunk
from ..data.sources import DataSource


def _get_row_range(batch_size: int, rank: int, rank_count: int) -> range:
    """Return the rank's offsets in a batch. The lowest ranks take the remainder."""
    quotient, remainder = divmod(batch_size, rank_count)
    return range(rank * quotient + min(rank, remainder), (rank + 1) * quotient + min(rank + 1, remainder))


def slice_batch(data: ArraySource, rank: int, rank_count: int) -> Chunk | None:
    offsets = _get_row_range(len(data), rank, rank_count)
    return (data.select_rows(np.array(offsets)), len(offsets)) if offsets else None


def slice_replicated_source(
    source: DataSource, batch_size: int, start: int, rank: int, rank_count: int
) -> Iterator[Chunk | None]:
    """Take the same offsets from every batch, as stateful layers need. The last batch may lack them."""
    assert source.row_count is not None
    offsets = _get_row_range(batch_size, rank, rank_count)
    starts = np.arange(start, source.row_count, batch_size) + offsets.start
    return _iter_chunks(source, starts, (source.row_count - starts).clip(0, len(offsets)))


def slice_sharded_source(
    source: DataSource, batch_size: int, row_counts: Sequence[int], rank: int
) -> Iterator[Chunk | None]:
    """Spread each shard evenly over the epoch. Ranks round with offsets, so that batches keep their size."""
    total = sum(row_counts)
    boundaries = np.append(np.arange(0, total, batch_size), total).astype(
        object
    )  # products may exceed 64 bits
    starts = ((row_counts[rank] * boundaries + sum(row_counts[:rank])) // total).astype(np.int64)
    return _iter_chunks(source, starts[:-1], np.diff(starts))


def _iter_chunks(source: DataSource, starts: Array, sizes: Array) -> Iterator[Chunk | None]:
    """Merge consecutive steps of equal size into one chunk."""
    boundaries = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(sizes)] if len(sizes) else []
    for begin, end in itertools.pairwise(boundaries):
        if size := int(sizes[begin]):
            yield from source.select_rows(expand_ranges(starts[begin:end], sizes[begin:end])).iter_chunks(
                size
            )
        else:
            yield from [None] * (end - begin)
