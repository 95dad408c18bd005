"""Collects the targets and outputs of all rows, for a metric that is computed in NumPy.

A chunk of rows is one flat float64 record, so that chunks concatenate like the rows of any other metric. It
has a header with the shapes, and then the outputs, the targets and any weights.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base.arrays import Array
from ..graph.nodes import Value
from ..ops.losses import broadcast_weights, is_label_shape
from .losses import align_targets
from .targets import OutputBatch


class MetricArrays(NamedTuple):
    outputs: Array
    targets: Array
    weights: Array | None = None


def trace_arrays(batch: OutputBatch) -> list[Value]:
    outputs, targets = batch.outputs, align_targets(batch.outputs, batch.targets)
    positions = outputs.shape[: max(outputs.ndim - 1, 1)]
    if batch.spec.activation == "softmax" and is_label_shape(outputs.shape, targets.shape):
        targets = targets.view(positions)
    weights = [] if batch.weights is None else [broadcast_weights(batch.weights, positions)]
    return [outputs, targets, *weights]


def encode_record(arrays: Sequence[Array]) -> Array:
    header = [len(arrays), *(size for array in arrays for size in (array.ndim, *array.shape))]
    return np.concatenate([np.array(header, np.float64), *(array.ravel() for array in arrays)])


def _iter_records(records: Array) -> Iterator[MetricArrays]:
    offset = 0

    def read_values(count: int) -> Array:
        nonlocal offset
        offset += count
        return records[offset - count : offset]

    def read_count() -> int:
        return int(read_values(1)[0])

    while offset < len(records):
        shapes = [[read_count() for _ in range(read_count())] for _ in range(read_count())]
        yield MetricArrays(*(read_values(math.prod(shape)).reshape(shape) for shape in shapes))


def decode_records(records: Array) -> MetricArrays:
    """Return all rows. If they have weights or differ in shape, each time step or pixel becomes a row."""
    chunks = list(_iter_records(records))
    has_weights = any(chunk.weights is not None for chunk in chunks)
    if has_weights or len({chunk.outputs.shape[1:] for chunk in chunks}) > 1:
        chunks = list(map(_flatten_positions, chunks))
    outputs = np.concatenate([chunk.outputs for chunk in chunks])
    targets = np.concatenate([chunk.targets for chunk in chunks])
    if targets.ndim < outputs.ndim and (targets == targets.round()).all():  # class labels
        targets = targets.astype(np.int64)
    if not has_weights:
        return MetricArrays(outputs, targets)
    weights = np.concatenate(
        [np.ones(len(chunk.outputs)) if chunk.weights is None else chunk.weights for chunk in chunks]
    )
    is_counted = weights > 0
    return MetricArrays(outputs[is_counted], targets[is_counted], weights[is_counted])


def _flatten_positions(chunk: MetricArrays) -> MetricArrays:
    axis_count = max(chunk.outputs.ndim - 1, 1)
    return MetricArrays(
        *(array.reshape(-1, *array.shape[axis_count:]) for array in chunk if array is not None)
    )
