"""Reductions of the rows that have the same segment ID, as in the aggregation of a graph network."""

from ..graph.dim import Size
from ..graph.dtypes import DType
from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import Shape, count_elements, describe_length_mismatch, has_ragged_rows
from .calling import Tensor, convert_to_value, create_value_error, operation
from .comparison import clip, where
from .gather import SCATTER_ADD
from .indices import resolve_labels, validate_size
from .reduction import create_filled
from .repeated_calls import cache_eager_calls


def _count_rows(indices: Value, segment_count: Size) -> Value:
    """Return the number of rows in each segment, with the shape (1, `segment_count`, 1)."""
    inputs = {"x": create_filled(indices.shape, 1.0), "indices": indices}
    return SCATTER_ADD.apply((1, segment_count, 1), inputs)


def _differentiate_segment_max(node: Node, upstream: Values) -> Values:
    if "y" not in upstream:
        return {}
    row_counts = _count_rows(node.inputs["indices"], upstream["y"].shape[1])
    inputs = {"x": where(row_counts, upstream["y"], 0.0), "indices": node.outputs["argmax"]}
    return {"x": SCATTER_ADD.apply(node.inputs["x"].shape, inputs)}


# "argmax" is the row of each maximum. Both outputs are 0 for an empty segment.
SEGMENT_MAX = Op(
    "segment_max",
    OpKind.REDUCTION,
    "x indices",
    "y argmax",
    dtypes=dict.fromkeys(("indices", "argmax"), DType.INT32),
    gradient=_differentiate_segment_max,
    joins_from=1,
)


def _convert_arguments(x: Tensor, segment_ids: Tensor, segment_count: Size) -> tuple[Values, Shape, Shape]:
    """Return the inputs of a kernel, the shape of its output, and the shape of the result."""
    value, ids = convert_to_value(x), convert_to_value(segment_ids, "segment_ids")
    count, row_shape = validate_size("segment_count", segment_count), value.shape[ids.ndim :]
    if ids.shape != value.shape[: ids.ndim] or (ids.ndim < 2 and has_ragged_rows(value.shape)):
        raise create_value_error(
            f"segment_ids must have the leading axes of x, including any of varying length, got the shapes "
            f"{ids.shape} and {value.shape}{describe_length_mismatch(ids.shape, value.shape)}"
        )
    row_count, row_size = count_elements(ids.shape), count_elements(row_shape)
    indices = resolve_labels(ids, "segment ID", "segment_count", count).view((1, row_count, 1))
    inputs = {"x": value.view((1, row_count, row_size)), "indices": indices}
    return inputs, (1, count, row_size), (count, *row_shape)


@cache_eager_calls(tensor_count=2)
@operation
def segment_sum(x: Tensor, segment_ids: Tensor, segment_count: Size) -> Value:
    """Row `s` is the sum of the rows of `x` whose ID is `s`. `segment_ids` need not be sorted."""
    inputs, view, shape = _convert_arguments(x, segment_ids, segment_count)
    return SCATTER_ADD.apply(view, inputs).view(shape)


@cache_eager_calls(tensor_count=2)
@operation
def segment_mean(x: Tensor, segment_ids: Tensor, segment_count: Size) -> Value:
    """Row `s` is the mean of the rows of `x` whose ID is `s`, or 0 if there is none."""
    inputs, view, shape = _convert_arguments(x, segment_ids, segment_count)
    return (SCATTER_ADD.apply(view, inputs) / clip(_count_rows(inputs["indices"], view[1]), 1)).view(shape)


@cache_eager_calls(tensor_count=2)
@operation
def segment_max(x: Tensor, segment_ids: Tensor, segment_count: Size) -> Value:
    """Row `s` is the maximum of the rows of `x` whose ID is `s`, or 0 if there is none.

    A tie's gradient goes to the first, and NaN propagates.
    """
    inputs, view, shape = _convert_arguments(x, segment_ids, segment_count)
    return SEGMENT_MAX(inputs, {"y": view, "argmax": view}).outputs["y"].view(shape)
