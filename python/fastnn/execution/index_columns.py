"""Validates tokens that are columns of an input, such as `x[:, 0]`, without running the model on all rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base.arrays import InvalidValueError, ValueConstraint, check_values
from ..data.array_source import ArraySource
from ..data.keys import ColumnKey
from ..graph.nodes import Value
from ..graph.sizes import get_shape_key
from ..graph.trace import Trace
from ..ops.layout import SLICE


class IndexColumns(NamedTuple):
    """The `columns` of the input `key`, whose values must satisfy `constraint`."""

    key: ColumnKey
    columns: slice
    constraint: ValueConstraint


def find_index_columns(trace: Trace) -> list[IndexColumns] | None:
    """Return the sources of the indices that are not whole inputs, or None if the graph computes any."""
    results = []
    for value, constraint in trace.constraints:
        if value not in trace.leaves:
            if (source := _find_sliced_input(trace, value)) is None:
                return None
            results.append(IndexColumns(*source, constraint))
    return results


def _find_sliced_input(trace: Trace, value: Value) -> tuple[ColumnKey, slice] | None:
    if (node := value.get_producer(SLICE)) is None:
        return None
    x, attributes = node.inputs["x"], node.attributes
    key, is_reshaped = trace.leaves.get(x.root), get_shape_key(x.shape) != get_shape_key(x.root.shape)
    if not isinstance(key, ColumnKey) or is_reshaped or attributes["axis"] != 1:
        return None
    match attributes["start"], attributes["step"], node.outputs["y"].shape[1]:
        case int(start), 1, int(count):
            return key, slice(start, start + count)
        case int(start), 1, count if get_shape_key((start + count,)) == get_shape_key(x.shape[1:2]):
            return key, slice(start, None)
    return None


def are_index_columns_valid(data: ArraySource, index_columns: Sequence[IndexColumns] | None) -> bool:
    """Return whether `data` is known to give only valid indices. Otherwise, only a run can tell."""
    if index_columns is None:
        return False
    for key, columns, constraint in index_columns:
        if not isinstance(rows := data.columns[key].rows, np.ndarray) or rows.ndim < 2:
            return False
        try:
            check_values(str(key), rows[:, columns], constraint)
        except InvalidValueError:
            return False
    return True
