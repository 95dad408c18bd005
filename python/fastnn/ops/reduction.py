"""Reductions over axes, and their adjoint, broadcasting."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Literal

from ..graph.dim import Dim, Size
from ..graph.dtypes import DType
from ..graph.nodes import InternalOp, Node, Op, Value, Values, reject_ragged_shape
from ..graph.op import OpKind
from ..graph.sizes import Shape, describe_length_mismatch, get_shape_key, has_ragged_rows
from .calling import Tensor, convert_to_value, create_value_error, normalize_axis, operation
from .casts import cast_to_float32
from .layout import collapse_to_3d

type Axes = int | Sequence[int] | None
type Reduction = Literal["sum", "mean", "max"]


def _collapse_reduced_axes(node: Node) -> Shape:
    axes = node.attributes["axes"]
    return collapse_to_3d(node.inputs["x"].shape, axes[0], axes[-1] + 1)


def _expand_reduce(node: Node, inputs: Values) -> Values:
    operands = {"x": inputs["x"].view(_collapse_reduced_axes(node))}
    shape, reduction = node.outputs["y"].shape, node.attributes["reduction"]
    if reduction == "max":
        return MAX(operands, {"y": shape, "argmax": shape}).outputs
    return SUM(operands, {"y": shape}, mean=reduction == "mean").outputs


def _differentiate_reduce(node: Node, upstream: Values) -> Values:
    if "y" not in upstream:
        return {}
    shape, reduction = _collapse_reduced_axes(node), node.attributes["reduction"]
    if reduction == "max":
        return {"x": MAX_GRADIENT.apply(shape, {"upstream": upstream["y"], "argmax": node.outputs["argmax"]})}
    return {"x": REPEAT.apply(shape, {"x": upstream["y"]}, mean=reduction == "mean")}


def _differentiate_repeat(node: Node, upstream: Values) -> Values:
    return {"x": _reduce_run(upstream["y"], 1, 2, "mean" if node.attributes["mean"] else "sum")["y"]}


def _differentiate_max_gradient(node: Node, upstream: Values) -> Values:
    ones = create_filled(node.inputs["upstream"].shape, 1.0)
    is_maximum = MAX_GRADIENT.apply(upstream["y"].shape, {**node.inputs, "upstream": ones})
    return {"upstream": sum(upstream["y"] * is_maximum, 1)}


ARGMAX_DTYPES = {"argmax": DType.INT32}
# Reduces the consecutive `axes` to size 1. The reduction "max" also has the output "argmax".
REDUCE = Op(
    "reduce",
    OpKind.REDUCTION,
    "x",
    "y argmax?",
    "axes reduction",
    kernel=None,
    dtypes=ARGMAX_DTYPES,
    gradient=_differentiate_reduce,
    expand=_expand_reduce,
    joins_from=lambda attributes: attributes["axes"][0],
)
# The kernels below view their larger tensor as (outer, middle, inner).
REPEAT = Op("repeat", OpKind.LAYOUT, "x", attributes="mean", gradient=_differentiate_repeat, joins_from=None)
SUM = InternalOp("sum", OpKind.REDUCTION, "x", attributes="mean")
MAX = InternalOp("max", OpKind.REDUCTION, "x", "y? argmax?", dtypes=ARGMAX_DTYPES)
MAX_GRADIENT: Op = InternalOp(
    "max_gradient",
    OpKind.REDUCTION,
    "upstream argmax",
    dtypes=ARGMAX_DTYPES,
    gradient=_differentiate_max_gradient,
)


@operation
def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The sum over `axis`, or over all axes."""
    return _reduce_axes(x, axis, keepdims, "sum")


@operation
def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The mean over `axis`, or over all axes."""
    return _reduce_axes(x, axis, keepdims, "mean")


@operation
def var(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The population variance over `axis`, or over all axes."""
    value = convert_to_value(x)
    return mean((value - mean(value, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)


@operation
def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The maximum over `axis`, or over all axes. A tie's gradient goes to the first, and NaN propagates."""
    return _reduce_axes(x, axis, keepdims, "max")


@operation
def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The minimum over `axis`, or over all axes. A tie's gradient goes to the first, and NaN propagates."""
    return -max(-convert_to_value(x), axis, keepdims=keepdims)


@operation
def argmax(x: Tensor, axis: int = -1, *, keepdims: bool = False) -> Value:
    """The index of the first maximum along `axis`, as a float."""
    return cast_to_float32(_reduce_axes(x, [axis], keepdims, "max", "argmax"))


def _reduce_axes(
    tensor: Tensor, axis: Axes, keepdims: bool, reduction: Reduction, output_name: str = "y"
) -> Value:
    x = convert_to_value(tensor)
    axes = normalize_axes(x.shape, axis)
    for start, stop in find_runs(axes):
        x = _reduce_run(x, start, stop, reduction)[output_name]
    return x if keepdims else drop_axes(x, axes)


def normalize_axes(shape: Shape, axis: Axes) -> set[int]:
    """Return the axes that `axis` names, counted from the first. None names all."""
    requested = range(len(shape)) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    return {normalize_axis(shape, index) for index in requested}


def drop_axes(x: Value, axes: Container[int]) -> Value:
    """Return `x` without `axes`, whose sizes are 1."""
    return x.view(tuple(size for index, size in enumerate(x.shape) if index not in axes))


def _reduce_run(x: Value, start: int, stop: int, reduction: Reduction) -> Values:
    shape = (*x.shape[:start], *(1,) * (stop - start), *x.shape[stop:])
    if start == 0 and has_ragged_rows(shape):
        reject_ragged_shape(shape)
    shapes = {"y": shape, "argmax": shape} if reduction == "max" else {"y": shape}
    return REDUCE({"x": x}, shapes, axes=tuple(range(start, stop)), reduction=reduction).outputs


def compute_broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the shape that `shapes` broadcast to."""
    result = shapes[0]
    for shape in shapes[1:]:
        if get_shape_key(shape) == get_shape_key(result):
            continue
        if (
            len(shape) != len(result)
            and shape
            and result
            and isinstance(shape[0], Dim)
            and shape[0] is result[0]
        ):
            raise create_value_error(
                f"broadcasting {result} with {shape} would pair each row with every other. Give both "
                "the same number of axes, with x[:, None] or x[:, 0]"
            )
        sizes = []
        for first, second in itertools.zip_longest(result[::-1], shape[::-1], fillvalue=1):
            if _is_constant_one(first) or _is_constant_one(second):
                sizes.append(second if _is_constant_one(first) else first)
            elif first == second or second == 1:
                sizes.append(first)
            elif first == 1:
                sizes.append(second)
            else:
                raise create_value_error(
                    f"cannot broadcast {result} with {shape}{describe_length_mismatch(result, shape)}"
                )
        result = tuple(sizes[::-1])
    return result


def broadcast_value(x: Value, shape: Shape) -> Value:
    """Repeat `x` along the axes of `shape` that it lacks, or along which it has size 1."""
    if get_shape_key(x.shape) == get_shape_key(shape):
        return x
    x = x.view((1,) * (len(shape) - x.ndim) + x.shape)
    # A constant 1 is repeated even for a batch of one row, so that the same Program serves larger batches.
    repeated_axes = (
        axis for axis, size in enumerate(x.shape) if _is_constant_one(size) or size != shape[axis]
    )
    for start, stop in find_runs(repeated_axes):
        if not all(map(_is_constant_one, shape[start:stop])):
            expanded = (*x.shape[:start], *shape[start:stop], *x.shape[stop:])
            x = REPEAT.apply(collapse_to_3d(expanded, start, stop), {"x": x}, mean=False).view(expanded)
    return x


def _is_constant_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


@operation
def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Value:
    """Repeat `x` up to `shape`, by NumPy's broadcasting rules."""
    value, requested = convert_to_value(x), tuple(shape)
    if compute_broadcast_shape([requested, value.shape]) != requested:
        raise create_value_error(f"cannot broadcast {value.shape} to the shape {requested}")
    return broadcast_value(value, requested)


def create_filled(shape: Shape, number: float) -> Value:
    """Return a tensor of `shape` that is filled with `number`."""
    return broadcast_value(convert_to_value(number), shape)


def find_runs(axes: Iterable[int]) -> list[tuple[int, int]]:
    """Return the `[start, stop)` range of each run of consecutive `axes`."""
    runs: list[tuple[int, int]] = []
    for axis in sorted(axes):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == axis else axis, axis + 1))
    return runs
