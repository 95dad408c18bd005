"""Group normalization."""

from ..base.arguments import validate_float, validate_integer
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import is_ragged
from .calling import Tensor, convert_to_value, convert_with_shape, create_value_error, operation
from .elementwise import sqrt
from .layout import collapse_to_3d
from .normalization import EPSILON
from .reduction import mean, sum


def _decompose_group_norm_gradient(node: Node) -> Values:
    """The saved statistics are recomputed, since they depend on `x`."""
    x, upstream, weight = (node.inputs[name] for name in ("x", "upstream", "weight"))
    group_count = node.attributes["groups"]
    shape = (*x.shape[:2], group_count, x.shape[2] // group_count)

    def average_groups(values: Value) -> Value:
        return mean(mean(values, 3, keepdims=True), 1, keepdims=True)

    centered = x.view(shape) - average_groups(x.view(shape))
    deviation = sqrt(average_groups(centered * centered) + node.attributes["epsilon"])
    standardized, scaled = centered / deviation, (upstream * weight).view(shape)
    projection = average_groups(scaled) + standardized * average_groups(scaled * standardized)
    return {
        "x": ((scaled - projection) / deviation).view(x.shape),
        "weight": sum(upstream * standardized.view(x.shape), (0, 1)),
        "bias": sum(upstream, (0, 1)),
    }


GROUP_NORM_GRADIENT = InternalOp(
    "group_norm_gradient",
    OpKind.NORMALIZATION,
    "upstream x weight statistics",
    "x weight? bias?",
    "groups",
    annotations="epsilon",
    decompose=_decompose_group_norm_gradient,
    overwrites={"x": ("upstream",)},
)


def _differentiate_group_norm(node: Node, upstream: Values) -> Values:
    x, weight = node.inputs["x"], node.inputs["weight"]
    inputs = {"upstream": upstream["y"], "x": x, "weight": weight, "statistics": node.outputs["statistics"]}
    shapes = {"x": x.shape, "weight": weight.shape, "bias": weight.shape}
    return GROUP_NORM_GRADIENT(inputs, shapes, **node.attributes).outputs


GROUP_NORM = Op(
    "group_norm",
    OpKind.NORMALIZATION,
    "x weight bias",
    "y statistics?",
    "groups epsilon",
    gradient=_differentiate_group_norm,
    joins_from=1,
)


@operation
def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, group_count: int, epsilon: float = EPSILON
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, with the statistics of each row and group.

    `x` is (N, ..., channels). A group is `channels / group_count` consecutive channels at all positions.
    """
    value, group_count = convert_to_value(x), validate_integer("group_count", group_count)
    if value.ndim < 2 or is_ragged(value.shape[-1]):
        raise create_value_error(f"expected the shape (rows, ..., channels) for x, got {value.shape}")
    if value.shape[-1] % group_count != 0:
        raise create_value_error(
            f"group_count must divide the {value.shape[-1]} channels on the last axis of x, got {group_count}"
        )
    samples = value.view(collapse_to_3d(value.shape, 1, value.ndim - 1))
    node = GROUP_NORM(
        {
            "x": samples,
            "weight": convert_with_shape("weight", weight, value.shape[-1:]),
            "bias": convert_with_shape("bias", bias, value.shape[-1:]),
        },
        {"y": samples.shape, "statistics": (value.shape[0], group_count, 2)},
        groups=group_count,
        epsilon=validate_float("epsilon", epsilon, 1e-30),
    )
    return node.outputs["y"].view(value.shape)
