"""Reads and additions at arrays of indices. `GATHER` and `SCATTER_ADD` are each other's gradient.

Both view their tensors as (outer, middle, inner), and index the middle axis. The indices have a size of 1
along the outer or inner axis if they are shared along it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.dim import Size
from ..graph.dtypes import DType
from ..graph.nodes import Node, Op, Value, Values, format_error, reject_ragged_shape
from ..graph.op import OpKind
from ..graph.sizes import Shape, count_elements, get_shape_key, has_ragged_rows, is_ragged
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, create_value_error, normalize_axis, operation
from .embedding import look_up_rows
from .indices import resolve_indices, resolve_labels, validate_size
from .layout import collapse_to_3d
from .masks import is_mask
from .reduction import broadcast_value, compute_broadcast_shape, create_filled
from .repeated_calls import cache_eager_calls


def _differentiate_gather(node: Node, upstream: Values) -> Values:
    inputs = {"x": upstream["y"], "indices": node.inputs["indices"]}
    return {"x": SCATTER_ADD.apply(node.inputs["x"].shape, inputs)}


def _differentiate_scatter_add(node: Node, upstream: Values) -> Values:
    inputs = {"x": upstream["y"], "indices": node.inputs["indices"]}
    return {"x": GATHER.apply(node.inputs["x"].shape, inputs), "addend": upstream["y"]}


# y[o, m, i] = x[o, indices[o, m, i], i]
GATHER: Op = Op(
    "gather",
    OpKind.LAYOUT,
    "x indices",
    dtypes={"indices": DType.INT32},
    gradient=_differentiate_gather,
    joins_from=1,
)
# y = addend or 0, and then y[o, indices[o, m, i], i] += x[o, m, i]
SCATTER_ADD: Op = Op(
    "scatter_add",
    OpKind.REDUCTION,
    "x indices addend?",
    dtypes={"indices": DType.INT32},
    gradient=_differentiate_scatter_add,
    overwrites={"y": ("addend",)},
    joins_from=1,
)


class Selection(NamedTuple):
    """Validated indices into a tensor, and the shapes that the kernels and the user see."""

    indices: Value
    table_view: Shape  # of the indexed tensor
    shape: Shape  # of the selected elements

    @property
    def item_view(self) -> Shape:
        return self.table_view[0], self.indices.shape[1], self.table_view[2]

    def gather(self, x: Value) -> Value:
        inputs = {"x": x.view(self.table_view), "indices": self.indices}
        return GATHER.apply(self.item_view, inputs).view(self.shape)

    def scatter_add(self, x: Value, updates: Tensor) -> Value:
        items = convert_to_value(updates, "updates")
        if compute_broadcast_shape([self.shape, items.shape]) != self.shape:
            raise create_value_error(
                f"updates must broadcast to the shape {self.shape} that indices selects, got {items.shape}"
            )
        items = broadcast_value(items, self.shape).view(self.item_view)
        inputs = {"x": items, "indices": self.indices, "addend": x.view(self.table_view)}
        return SCATTER_ADD.apply(self.table_view, inputs).view(x.shape)


def collapse_indexed_axes(shape: Shape, start: int, stop: int) -> Shape:
    if start == 0 and has_ragged_rows(shape):
        reject_ragged_shape(shape)
    return collapse_to_3d(shape, start, stop)


def select_by_arrays(shape: Shape, start: int, arrays: Sequence[Value], axes: Sequence[int]) -> Selection:
    """Index the axes of `shape` from `start` on by `arrays`, which broadcast. Errors call them `axes`."""
    stop, index_shape = start + len(arrays), compute_broadcast_shape([array.shape for array in arrays])
    outer, length, _ = table_view = collapse_indexed_axes(shape, start, stop)
    result_shape = (*shape[:start], *index_shape, *shape[stop:])
    if start and has_ragged_rows(index_shape):
        reject_ragged_shape(result_shape)
    # A negative index counts from the end of each sequence.
    view = (outer if is_ragged(length) else 1, count_elements(index_shape), 1)
    flat_indices = None
    for array, size, axis in zip(arrays, shape[start:stop], axes, strict=True):
        indices = broadcast_value(broadcast_value(array, index_shape).view((1, *view[1:])), view)
        flat_indices = resolve_indices(indices, size, axis, flat_indices)
    assert flat_indices is not None
    return Selection(flat_indices, table_view, result_shape)


def gather_by_arrays(x: Value, start: int, arrays: Sequence[Value], axes: Sequence[int]) -> Value:
    """Return the elements of `x` that `select_by_arrays` selects."""
    selection = select_by_arrays(x.shape, start, arrays, axes)
    is_table = x.ndim == 2 and require_trace().is_parameter(x)
    if is_table and start == 0 and len(arrays) == 1:  # an embedding's gradient is fused with its update
        return look_up_rows(selection.indices.view(arrays[0].shape), x)
    return selection.gather(x)


def _select_along_axis(x: Value, indices: Value, axis: int) -> tuple[Value, Selection]:
    """Return `x`, broadcast against `indices` along all other axes, and the selection from it."""
    if indices.ndim != x.ndim:
        raise create_value_error(
            f"indices must have as many axes as x, got the shapes {indices.shape} and {x.shape}"
        )
    axis = normalize_axis(x.shape, axis)
    before, after = (
        compute_broadcast_shape([x.shape[part], indices.shape[part]])
        for part in (slice(axis), slice(axis + 1, None))
    )
    length, count = x.shape[axis], indices.shape[axis]
    x = broadcast_value(x, (*before, length, *after))
    table_view, shape = collapse_indexed_axes(x.shape, axis, axis + 1), (*before, count, *after)
    if axis == 0 and has_ragged_rows(indices.shape):
        reject_ragged_shape(shape)
    # The kernels broadcast along all axes before `axis`, or after it, but not along some of them.
    if _has_only_ones(indices.shape[:axis]) and not (is_ragged(length) or is_ragged(count)):
        before = indices.shape[:axis]
    if _has_only_ones(indices.shape[axis + 1 :]):
        after = indices.shape[axis + 1 :]
    indices = broadcast_value(indices, (*before, count, *after))
    resolved = resolve_indices(indices, length, axis).view(collapse_to_3d(indices.shape, axis, axis + 1))
    return x, Selection(resolved, table_view, shape)


def _has_only_ones(shape: Shape) -> bool:
    return all(size == 1 for size in get_shape_key(shape))


def flatten_if_no_axis(x: Tensor, axis: int | None) -> tuple[Value, int]:
    """Return `x` and its normalized `axis` or, for None, the flattened `x` and 0."""
    value = convert_to_value(x)
    if axis is None:
        return value.view((count_elements(value.shape),)), 0
    return value, normalize_axis(value.shape, axis)


@cache_eager_calls(tensor_count=2)
@operation
def take(x: Tensor, indices: Tensor, axis: int | None = None) -> Value:
    """The entries `indices` of `axis`, or of the flattened `x`. The axes of `indices` replace `axis`."""
    value, axis = flatten_if_no_axis(x, axis)
    return gather_by_arrays(value, axis, [convert_to_value(indices, "indices")], [axis])


@cache_eager_calls(tensor_count=2)
@operation
def take_along_axis(x: Tensor, indices: Tensor, axis: int | None = -1) -> Value:
    """`y[i, j] = x[i, indices[i, j]]` along `axis`. The other axes of `x` and `indices` broadcast."""
    value, axis = flatten_if_no_axis(x, axis)
    value, selection = _select_along_axis(value, convert_to_value(indices, "indices"), axis)
    return selection.gather(value)


@cache_eager_calls(tensor_count=3)
@operation
def scatter_add(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0) -> Value:
    """A copy of `x` with `updates` added to the entries that `take` selects. Repeated indices accumulate."""
    value = convert_to_value(x)
    axis, index_value = normalize_axis(value.shape, axis), convert_to_value(indices, "indices")
    if is_mask(index_value):
        raise TypeError(
            format_error(
                f"indices must hold integers, got a boolean mask of shape {index_value.shape}: use ops.where"
            )
        )
    selection = select_by_arrays(value.shape, axis, [index_value], [axis])
    return selection.scatter_add(value, updates)


@cache_eager_calls(tensor_count=3)
@operation
def scatter_add_along_axis(x: Tensor, indices: Tensor, updates: Tensor, axis: int = -1) -> Value:
    """A copy of `x` with `updates` added to the entries that `take_along_axis` selects."""
    value, index_value = convert_to_value(x), convert_to_value(indices, "indices")
    expanded, selection = _select_along_axis(value, index_value, axis)
    if expanded.shape != value.shape:
        raise create_value_error(
            f"except along axis {axis}, indices must broadcast to the shape {value.shape} of x, got "
            f"{index_value.shape}"
        )
    return selection.scatter_add(value, updates)


@cache_eager_calls(tensor_count=1)
@operation
def one_hot(labels: Tensor, class_count: Size) -> Value:
    """1 at each label and 0 elsewhere, along a new last axis of size `class_count`."""
    value, count = convert_to_value(labels, "labels"), validate_size("class_count", class_count)
    view = (count_elements(value.shape), 1, 1)
    indices = resolve_labels(value, "label", "class_count", count).view(view)
    inputs = {"x": create_filled(view, 1.0), "indices": indices}
    return SCATTER_ADD.apply((view[0], count, 1), inputs).view((*value.shape, count))
