"""`x[...]` with integers, slices, None, the ellipsis and arrays, and `split`, as in NumPy."""

import itertools
import operator
from collections.abc import Sequence
from numbers import Integral
from typing import cast

from ..graph.dim import Dim, Size
from ..graph.nodes import Value, format_error
from ..graph.sizes import (
    RAGGED_ADVICE,
    describe_shortest_row,
    get_example_size,
    get_max_size,
    is_any_below,
    is_ragged,
)
from ..graph.trace import require_trace
from .array_indexing import convert_index_arrays, index_by_arrays, is_index_array
from .calling import Tensor, convert_to_value, create_value_error, name_operation, normalize_axis, operation
from .indices import count_steps, validate_size
from .layout import slice_axis
from .repeated_calls import cache_eager_calls


@name_operation("x[...]")
def index(x: Tensor, key: object) -> Value:
    value, axis = convert_to_value(x), 0
    items = key if isinstance(key, tuple) else (key,)
    if any(map(is_index_array, items)):
        items = convert_index_arrays(items, value.shape)
    ellipsis_axis_count = value.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if ellipsis_axis_count < 0 or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(format_error(f"too many indices for the shape {value.shape}, got {key!r}"))
    arrays: dict[int, Value] = {}  # by their axis, once all other items are applied
    user_axes: list[int] = []  # of the arrays, in `x`
    removed_axis_count = 0
    for item in items:
        if item is Ellipsis:
            axis += ellipsis_axis_count
        elif isinstance(item, Value):
            user_axes.append(axis + removed_axis_count)
            arrays[axis], axis = item, axis + 1
        elif item is None:
            value, axis = value.view((*value.shape[:axis], 1, *value.shape[axis:])), axis + 1
            removed_axis_count -= 1
        elif isinstance(item, slice):
            value, axis = _apply_slice(value, axis, item), axis + 1
        else:
            value = _select_index(value, axis, _validate_index(item))
            removed_axis_count += 1
    return index_by_arrays(value, arrays, user_axes, _are_separated(items)) if arrays else value


def _are_separated(items: Sequence[object]) -> bool:
    """Whether a slice, None or the ellipsis is between two of the arrays and integers in `items`."""
    positions = [
        position
        for position, item in enumerate(items)
        if not (item is None or item is Ellipsis or isinstance(item, slice))
    ]
    return positions[-1] - positions[0] >= len(positions)


def _validate_index(item: object) -> Size:
    if isinstance(item, bool) or not isinstance(item, Integral | Dim):
        raise TypeError(
            format_error(
                "a traced value takes integers, slices of integers and arrays as indices, got a "
                f"{type(item).__name__}"
            )
        )
    return item if isinstance(item, Dim) else int(item)


def _select_index(x: Value, axis: int, position: Size) -> Value:
    length, is_from_end = x.shape[axis], position < 0
    if is_any_below(length, -position if is_from_end else position + 1):
        raise IndexError(
            format_error(f"index {position} is out of range for axis {axis} of the shape {x.shape}")
            + describe_shortest_row(length)
        )
    selected = slice_axis(x, axis, length + position if is_from_end else position, 1)
    return selected.view(x.shape[:axis] + x.shape[axis + 1 :])


def _apply_slice(x: Value, axis: int, item: slice) -> Value:
    length = x.shape[axis]
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise create_value_error(f"a slice's step cannot be zero, got {item}")
    min_bound, max_bound = (0, length) if step > 0 else (-1, length - 1)

    def resolve_bound(bound: object, default: Size) -> Size:
        if bound is None:
            return default
        position = _validate_index(bound)
        # A shape-only trace must stand for all sizes. Elsewhere, a guard is cheaper than clamping.
        must_clamp = require_trace().options.is_shape_only
        if position < 0:
            position = length + position
            must_clamp = must_clamp or is_any_below(position, min_bound)
            return get_max_size(position, min_bound) if must_clamp else position
        must_clamp = (must_clamp and bool(position)) or is_any_below(max_bound, position)
        return -get_max_size(-position, -max_bound) if must_clamp else position

    start = resolve_bound(item.start, min_bound if step > 0 else max_bound)
    stop = resolve_bound(item.stop, max_bound if step > 0 else min_bound)
    count = count_steps(start, stop, step)
    if is_any_below(count, 1):
        raise create_value_error(
            f"{item} of axis {axis} of the shape {x.shape} is empty{describe_shortest_row(count)}"
        )
    if is_ragged(count) and count == get_example_size(count):  # it is the same for every sequence
        count = get_example_size(count)
    return slice_axis(x, axis, start, count, step)


@cache_eager_calls(tensor_count=1)
@operation
def split(x: Tensor, indices_or_sections: Size | Sequence[Size], axis: int = 0) -> tuple[Value, ...]:
    """Cut `axis` into a number of equal parts, or before each of a sequence of indices."""
    value = convert_to_value(x)
    axis = normalize_axis(value.shape, axis)
    if is_index_array(indices_or_sections):
        bounds = itertools.pairwise([None, *cast("Sequence[Size]", indices_or_sections), None])
        return tuple(_apply_slice(value, axis, slice(start, stop)) for start, stop in bounds)
    count, length = int(validate_size("indices_or_sections", indices_or_sections)), value.shape[axis]
    part_length = length // count
    if is_any_below(part_length * count, length):
        raise create_value_error(
            f"axis {axis} of the shape {value.shape} does not divide into indices_or_sections={count} equal "
            f"parts{f'. {RAGGED_ADVICE}' if is_ragged(length) else ''}"
        )
    return tuple(slice_axis(value, axis, part_length * part, part_length) for part in range(count))
