"""The largest or smallest elements along an axis."""

from typing import Literal

from ..base.arguments import validate_choice
from ..graph.dim import Size
from ..graph.dtypes import DType
from ..graph.nodes import Op, Value, format_error
from ..graph.op import OpKind
from ..graph.sizes import describe_shortest_row, is_any_below
from .calling import Tensor, create_value_error, operation
from .casts import cast_to_float32
from .gather import Selection, collapse_indexed_axes, flatten_if_no_axis
from .indices import validate_size
from .repeated_calls import cache_eager_calls

# The indices alone, along the middle axis of (outer, middle, inner).
TOP_K = Op(
    "top_k",
    OpKind.REDUCTION,
    "x",
    attributes="k smallest",
    dtypes={"y": DType.INT32},
    gradient=lambda *_: {},
    joins_from=1,
)


@cache_eager_calls(tensor_count=1)
@operation
def top_k(
    x: Tensor, k: Size, *, axis: int | None = -1, mode: Literal["largest", "smallest"] = "largest"
) -> tuple[Value, Value]:
    """The `k` largest or smallest values along `axis` in sorted order, and their indices as floats.

    Equal values keep their order, and NaN comes last in both modes.
    """
    (value, axis), k = flatten_if_no_axis(x, axis), validate_size("k", k)
    is_smallest = validate_choice(format_error("mode"), mode, ("largest", "smallest")) == "smallest"
    outer, length, inner = view = collapse_indexed_axes(value.shape, axis, axis + 1)
    if is_any_below(length, k):
        raise create_value_error(
            f"k must be at most the size of axis {axis} of the shape {value.shape}, got {k}"
            + describe_shortest_row(length)
        )
    indices = TOP_K.apply((outer, k, inner), {"x": value.view(view)}, k=k, smallest=is_smallest)
    shape = (*value.shape[:axis], k, *value.shape[axis + 1 :])
    return Selection(indices, view, shape).gather(value), cast_to_float32(indices).view(shape)
