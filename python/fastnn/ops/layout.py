"""Ops that rearrange elements.

`SLICE`, `PAD` and `TRANSPOSE` keep the user's axes in the traced graph. The first pass expands them into
kernels that view a tensor as (outer, middle, inner).
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..base.arguments import validate_integer
from ..graph.dim import Size, get_expression
from ..graph.evaluation import RAGGED_ADVICE
from ..graph.nodes import InternalOp, Node, Op, Value, Values, reject_ragged_shape
from ..graph.op import OpKind
from ..graph.sizes import Shape, count_elements, describe_length_mismatch, has_ragged_rows, is_any_below
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, create_value_error, normalize_axis, operation

# Exchanges two adjacent runs of axes, `[start, middle)` and `[middle, stop)`.
type _Swap = tuple[int, int, int]


def collapse_to_3d(shape: Shape, start: int, stop: int) -> Shape:
    """Return `shape` as (outer, middle, inner), where the axes `[start, stop)` form the middle."""
    return count_elements(shape[:start]), count_elements(shape[start:stop]), count_elements(shape[stop:])


def _replace_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _apply_slice_kernel(node: Node, x: Value, shape: Shape, *, transposed: bool) -> Value:
    """Apply the kernel of a `SLICE` or `PAD` node to `x`. If `transposed`, scatter instead of gathering."""
    attributes, axis = node.attributes, node.attributes["axis"]
    return SLICE_PAD.apply(
        collapse_to_3d(shape, axis, axis + 1),
        {"x": x.view(collapse_to_3d(x.shape, axis, axis + 1))},
        start=attributes["start"] if node.op is SLICE else -attributes["before"],
        step=attributes.get("step", 1),
        fill=0.0 if transposed else attributes.get("fill", 0.0),
        transposed=transposed,
    ).view(shape)


def _expand_slice(node: Node, inputs: Values) -> Values:
    return {"y": _apply_slice_kernel(node, inputs["x"], node.outputs["y"].shape, transposed=False)}


def _differentiate_slice(node: Node, upstream: Values) -> Values:
    return {"x": _apply_slice_kernel(node, upstream["y"], node.inputs["x"].shape, transposed=True)}


def _differentiate_slice_kernel(node: Node, upstream: Values) -> Values:
    attributes = {**node.attributes, "fill": 0.0, "transposed": not node.attributes["transposed"]}
    return {"x": SLICE_PAD.apply(node.inputs["x"].shape, {"x": upstream["y"]}, **attributes)}


def _differentiate_concatenate(node: Node, upstream: Values) -> Values:
    gradients = {}
    start: Size = 0
    for name, part in node.inputs.items():
        gradients[name] = slice_axis(upstream["y"], 1, start, part.shape[1])
        start = part.shape[1] + start
    return gradients


def invert_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(axes.index, range(len(axes))))


def _plan_swaps(axes: Sequence[int]) -> list[_Swap]:
    """Return swaps that permute by `axes`. Each moves forward the longest run that is already in order."""
    order, swaps = list(range(len(axes))), []
    for start in range(len(axes)):
        middle = stop = order.index(axes[start])
        while stop < len(axes) and order[stop] == axes[start + stop - middle]:
            stop += 1
        if middle > start:
            order[start:stop] = order[middle:stop] + order[start:middle]
            swaps.append((start, middle, stop))
    return swaps


def _expand_transpose(node: Node, inputs: Values) -> Values:
    x, axes = inputs["x"], node.attributes["axes"]
    # The plan is greedy, so undoing that of the inverse permutation may take fewer swaps.
    inverse_swaps = _plan_swaps(invert_permutation(axes))
    undoing = [(start, start + stop - middle, stop) for start, middle, stop in reversed(inverse_swaps)]
    for start, middle, stop in min(_plan_swaps(axes), undoing, key=len):
        parts = x.shape[:start], x.shape[start:middle], x.shape[middle:stop], x.shape[stop:]
        outer, row_count, column_count, inner = map(count_elements, parts)
        swapped = SWAP_AXES.apply(
            (outer, column_count, row_count, inner), {"x": x.view((outer, row_count, column_count, inner))}
        )
        x = swapped.view(parts[0] + parts[2] + parts[1] + parts[3])
    return {"y": x}


def _differentiate_transpose(node: Node, upstream: Values) -> Values:
    axes = invert_permutation(node.attributes["axes"])
    return {"x": TRANSPOSE.apply(node.inputs["x"].shape, {"x": upstream["y"]}, axes=axes)}


def _find_first_moved_axis(attributes: Mapping[str, Any]) -> int:
    return next(index for index, axis in enumerate(attributes["axes"]) if axis != index)


# y[i] = x[start + i * step] along `axis`, for positions inside x.
SLICE = Op(
    "slice",
    OpKind.LAYOUT,
    "x",
    attributes="axis start step",
    kernel=None,
    gradient=_differentiate_slice,
    expand=_expand_slice,
    joins_from=lambda attributes: attributes["axis"],
)
# y[i] = x[i - before] along `axis`, or `fill` outside x. A negative `before` crops.
PAD = Op(
    "pad",
    OpKind.LAYOUT,
    "x",
    attributes="axis before fill",
    kernel=None,
    gradient=_differentiate_slice,
    expand=_expand_slice,
    joins_from=lambda attributes: attributes["axis"],
)
TRANSPOSE: Op = Op(
    "transpose",
    OpKind.LAYOUT,
    "x",
    attributes="axes",
    kernel=None,
    gradient=_differentiate_transpose,
    expand=_expand_transpose,
    joins_from=_find_first_moved_axis,
)
CONCATENATE = Op("concatenate", OpKind.LAYOUT, "0 *", gradient=_differentiate_concatenate, joins_from=1)
SLICE_PAD: Op = InternalOp(
    "slice_pad",
    OpKind.LAYOUT,
    "x",
    attributes="start step fill transposed",
    gradient=_differentiate_slice_kernel,
    joins_from=1,
)
SWAP_AXES = InternalOp("swap_axes", OpKind.LAYOUT, "x", kernel="transpose")


def _is_whole_axis(x: Value, axis: int, start: Size, length: Size) -> bool:
    if not isinstance(start, int) or start != 0:
        return False
    # A shape-only trace must record no guard here, or its export would reject the sizes that fail it.
    if require_trace().options.is_shape_only:
        return get_expression(length) == get_expression(x.shape[axis])
    return length == x.shape[axis]


def _resize_axis(op: Op, x: Value, axis: int, length: Size, **attributes: Size | float) -> Value:
    shape = _replace_size(x.shape, axis, length)
    if axis == 0 and has_ragged_rows(shape):
        reject_ragged_shape(shape)
    return op.apply(shape, {"x": x}, axis=axis, **attributes)


def slice_axis(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    """Return `length` positions of `axis` from `start` on, which must all be inside `x`."""
    if step == 1 and _is_whole_axis(x, axis, start, length):
        return x
    return _resize_axis(SLICE, x, axis, length, start=start, step=step)


def slice_pad(x: Value, axis: int, start: Size, length: Size, *, fill: float = 0.0) -> Value:
    """Return `length` positions of `axis` from `start` on, with `fill` at those outside `x`."""
    if _is_whole_axis(x, axis, start, length):
        return x
    return _resize_axis(PAD, x, axis, length, before=-start, fill=fill)


@operation
def reshape(x: Tensor, shape: Sequence[Size]) -> Value:
    """Return the elements of `x` with another `shape`, without copying. One size may be -1."""
    value, requested = convert_to_value(x), tuple(shape)
    free_axes = [axis for axis, size in enumerate(requested) if isinstance(size, int) and size == -1]
    # Skipping the axes that both shapes begin with keeps the free size concrete.
    shared_count = 0
    while shared_count < min(value.ndim, len(requested)) and (
        requested[shared_count] is value.shape[shared_count]
    ):
        shared_count += 1
    if has_ragged_rows(requested) and has_ragged_rows(value.shape) and not shared_count:
        raise create_value_error(
            f"sequences of different lengths must keep their rows, got the shape {requested} for "
            f"{value.shape}. {RAGGED_ADVICE}"
        )
    element_count = count_elements(value.shape[shared_count:])
    resolved = requested
    if free_axes:
        fixed_count = count_elements(
            size for axis, size in enumerate(requested) if axis >= shared_count and axis not in free_axes
        )
        resolved = _replace_size(requested, free_axes[0], element_count // (fixed_count or 1))
    if any(is_any_below(size, 1) for size in resolved) or (
        count_elements(resolved[shared_count:]) != element_count
    ):
        raise create_value_error(
            f"cannot give the shape {requested} to x of shape {value.shape}: expected positive sizes "
            "with the same product"
        )
    return value.view(resolved)


@operation
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Value:
    """Permute the axes of `x` by `axes`, or reverse them by default."""
    value = convert_to_value(x)
    identity = tuple(range(value.ndim))
    order = identity[::-1] if axes is None else tuple(int(normalize_axis(value.shape, axis)) for axis in axes)
    if tuple(sorted(order)) != identity:
        raise create_value_error(f"axes must name each axis of the shape {value.shape} once, got {axes}")
    if order == identity:
        return value
    shape = tuple(value.shape[axis] for axis in order)
    if has_ragged_rows(value.shape) and order[:2] != (0, 1):
        reject_ragged_shape(shape)
    return TRANSPOSE.apply(shape, {"x": value}, axes=order)


@operation
def concatenate(tensors: Sequence[Tensor], axis: int = -1) -> Value:
    """Join `tensors` along `axis`. Their sizes along all other axes must agree."""
    values = [convert_to_value(tensor) for tensor in tensors]
    if not values:
        raise create_value_error(f"tensors must hold at least one tensor, got {tensors!r}")
    first_shape = values[0].shape
    axis = normalize_axis(first_shape, axis)
    length: Size = 0
    for value in values:
        if value.ndim != len(first_shape) or (
            _replace_size(value.shape, axis, 1) != _replace_size(first_shape, axis, 1)
        ):
            raise create_value_error(
                f"the shapes {first_shape} and {value.shape} in tensors differ in more than axis {axis}"
                + (describe_length_mismatch(first_shape, value.shape) if axis != 1 else "")
            )
        length = value.shape[axis] + length
    shape = _replace_size(first_shape, axis, length)
    inputs = {
        str(index): value.view(collapse_to_3d(value.shape, axis, axis + 1))
        for index, value in enumerate(values)
    }
    if len(values) == 1:
        return values[0]
    return CONCATENATE.apply(collapse_to_3d(shape, axis, axis + 1), inputs).view(shape)


@operation
def stack(tensors: Sequence[Tensor], axis: int = -1) -> Value:
    """Join `tensors` of one shape along a new `axis`."""
    values = [convert_to_value(tensor) for tensor in tensors]
    axis = normalize_axis((*values[0].shape, 1), axis) if values else axis
    return concatenate([value.view((*value.shape[:axis], 1, *value.shape[axis:])) for value in values], axis)


@operation
def pad(x: Tensor, widths: Sequence[Sequence[int]], *, value: float = 0.0) -> Value:
    """Extend each axis of `x` by the `(before, after)` positions in `widths`, filled with `value`."""
    padded = convert_to_value(x)
    if len(widths) != padded.ndim or not all(
        isinstance(pair, Sequence) and len(pair) == 2 for pair in widths
    ):
        raise create_value_error(
            f"widths must have a pair (before, after) for each axis of the shape {padded.shape}, got {widths}"
        )
    for axis, pair in enumerate(widths):
        before, after = (validate_integer(f"widths[{axis}]", width, minimum=0) for width in pair)
        padded = slice_pad(padded, axis, -before, padded.shape[axis] + (before + after), fill=float(value))
    return padded
