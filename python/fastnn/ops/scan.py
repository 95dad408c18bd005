"""Cumulative sums."""

from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from .calling import Tensor, convert_to_value, normalize_axis, operation
from .layout import collapse_to_3d


def _differentiate_cumsum(node: Node, upstream: Values) -> Values:
    reverse = not node.attributes["reverse"]
    return {"x": CUMSUM.apply(node.inputs["x"].shape, {"x": upstream["y"]}, reverse=reverse)}


CUMSUM: Op = Op(
    "cumsum",
    OpKind.SCAN,
    "x",
    attributes="reverse",
    gradient=_differentiate_cumsum,
    overwrites={"y": ("x",)},
    joins_from=1,
)


@operation
def cumsum(x: Tensor, axis: int = -1) -> Value:
    """The inclusive cumulative sum along `axis`."""
    value = convert_to_value(x)
    axis = normalize_axis(value.shape, axis)
    shape = collapse_to_3d(value.shape, axis, axis + 1)
    return CUMSUM.apply(shape, {"x": value.view(shape)}, reverse=False).view(value.shape)
