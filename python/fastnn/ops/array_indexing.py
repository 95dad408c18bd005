"""The arrays in `x[...]`, with NumPy's rules for advanced indexing."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..base.arrays import is_array
from ..base.ragged import Ragged, convert_to_numeric_rows
from ..graph.dim import Dim
from ..graph.nodes import Operand, Value, format_error
from ..graph.sizes import Shape, get_shape_key
from ..graph.trace import require_trace
from .calling import convert_to_value
from .gather import gather_by_arrays, take_along_axis
from .indices import ARANGE
from .layout import transpose
from .masks import is_mask


def is_index_array(item: object) -> bool:
    if item is None or isinstance(item, int | slice | Dim | np.generic | bytes):
        return False
    return isinstance(item, Operand | list | tuple | range) or is_array(item)


def convert_index_arrays(items: Sequence[object], shape: Shape) -> tuple[object, ...]:
    """Return `items` with a value for each array. A constant mask becomes one for each of its axes."""
    operands = [
        convert_to_numeric_rows("an index", item)
        if is_index_array(item) and not isinstance(item, Operand)
        else item
        for item in items
    ]
    masks = [item if isinstance(item, np.ndarray) and item.dtype.kind == "b" else None for item in operands]
    axis_counts = [
        int(item is not None and item is not Ellipsis) if mask is None else mask.ndim
        for item, mask in zip(operands, masks, strict=True)
    ]
    converted: list[object] = []
    axis = 0
    for item, operand, mask, axis_count in zip(items, operands, masks, axis_counts, strict=True):
        if mask is not None:
            if not mask.ndim or mask.shape != shape[axis : axis + mask.ndim]:
                raise IndexError(
                    format_error(f"a mask of shape {mask.shape} does not match axis {axis} of {shape}")
                )
            converted += (convert_to_value(indices, "a mask's selection") for indices in mask.nonzero())
        elif is_index_array(item):
            converted.append(_convert_index_array(item if isinstance(operand, Ragged) else operand))
        else:
            converted.append(item)
        axis += len(shape) - sum(axis_counts) if item is Ellipsis else axis_count
    return tuple(converted)


def _convert_index_array(item: object) -> Value:
    value = require_trace().convert_to_value(item, "an index")
    if is_mask(value):
        raise TypeError(
            format_error(
                f"an index of shape {value.shape} is a traced mask, so the shape of the result would depend "
                "on the data. Use ops.where, or ops.take to read it as the indices 0 and 1"
            )
        )
    return value


def index_by_arrays(x: Value, arrays: Mapping[int, Value], user_axes: Sequence[int], leads: bool) -> Value:
    """Index each axis of `x` in `arrays`. The axes of the indices replace them, or come first if `leads`."""
    axes, indices = list(arrays), list(arrays.values())
    if axes == [0, 1] == user_axes and _selects_each_row(x, *indices):
        columns = indices[1].view((x.shape[0], *(1,) * (x.ndim - 1)))
        return take_along_axis(x, columns, 1).view((x.shape[0], *x.shape[2:]))
    if axes[-1] - axes[0] >= len(axes):
        x = transpose(x, [*axes, *(axis for axis in range(x.ndim) if axis not in arrays)])
        return gather_by_arrays(x, 0, indices, user_axes)
    result = gather_by_arrays(x, axes[0], indices, user_axes)
    if not leads:
        return result
    stop = axes[0] + result.ndim - (x.ndim - len(axes))
    return transpose(result, [*range(axes[0], stop), *range(axes[0]), *range(stop, result.ndim)])


def _selects_each_row(x: Value, rows: Value, columns: Value) -> bool:
    """Whether these are the operands of `x[arange(len(x)), columns]`, which also serves ragged sequences."""
    node = rows.get_producer(ARANGE)
    if node is None or get_shape_key((node.attributes["start"], node.attributes["step"])) != (0, 1):
        return False
    return rows.shape == columns.shape == x.shape[:1]
