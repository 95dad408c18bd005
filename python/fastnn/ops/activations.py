"""Activation functions."""

import math
from collections.abc import Callable

from ..base.arguments import validate_bool, validate_float
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind, ResultRange
from ..graph.sizes import is_ragged
from .calling import Tensor, convert_to_value, normalize_axis, operation
from .comparison import clip
from .elementwise import exp, log, stop_gradient
from .maps import apply_elementwise, define_elementwise_op, define_unary_op, get_zero_curvature
from .reduction import max, sum

# Beyond this magnitude the second derivative of GELU is zero in float32, and its factors could overflow.
_MAX_GELU_INPUT = 16.0


def _differentiate_leaky_relu(node: Node, upstream: Values) -> Values:
    inputs = {"upstream": upstream["y"], "input": node.inputs["x"]}
    return {
        "x": apply_elementwise(LEAKY_RELU_GRADIENT, {**inputs, "slope": node.inputs["slope"]}),
        "slope": apply_elementwise(LEAKY_RELU_SLOPE_GRADIENT, inputs),
    }


def _differentiate_leaky_relu_gradient(node: Node, upstream: Values) -> Values:
    """Serves the gradient of the input and that of the slope. Each is linear in all its operands."""
    gradient, x = upstream["y"], node.inputs["input"]
    product = gradient * node.inputs["upstream"] * (x <= 0)
    return {
        "upstream": node.op.apply(x.shape, {**node.inputs, "upstream": gradient}),
        "slope" if node.op is LEAKY_RELU_GRADIENT else "input": product,
    }


def _compute_softplus_curvature(x: Value) -> Value:
    return sigmoid(x) * sigmoid(-x)


def _compute_gelu_curvature(x: Value) -> Value:
    square = clip(x, -_MAX_GELU_INPUT, _MAX_GELU_INPUT) ** 2
    return exp(square * -0.5 - math.log(2 * math.pi) / 2) * (2 - square)


def _compute_gated_curvature(
    x: Value, logit: Value, slope: Value | float, logit_curvature: Value | float
) -> Value:
    """Return `(x * sigmoid(logit))''`, given `slope = logit'` and `logit_curvature = logit''`."""
    gate, complement = sigmoid(logit), sigmoid(-logit)
    return gate * complement * (x * ((complement - gate) * (slope * slope) + logit_curvature) + 2 * slope)


def _compute_gelu_tanh_curvature(x: Value) -> Value:
    linear = 2 * math.sqrt(2 / math.pi)
    x, cubic = clip(x, -_MAX_GELU_INPUT, _MAX_GELU_INPUT), 0.044715 * linear
    square = x * x
    return _compute_gated_curvature(
        x, x * (square * cubic + linear), square * (3 * cubic) + linear, x * (6 * cubic)
    )


def _decompose_softmax_gradient(node: Node) -> Values:
    upstream, output = node.inputs["upstream"], node.inputs["output"]
    return {"y": output * (upstream - sum(upstream * output, -1, keepdims=True))}


def _decompose_log_softmax_gradient(node: Node) -> Values:
    upstream = node.inputs["upstream"]
    return {"y": upstream - exp(node.inputs["output"]) * sum(upstream, -1, keepdims=True)}


def _define_softmax_ops(
    name: str, result_range: ResultRange, decompose: Callable[[Node], Values]
) -> tuple[Op, Op]:
    """Return an op on the last axis, and its gradient op, which `decompose` restates."""
    gradient_op = InternalOp(
        f"{name}_gradient",
        OpKind.NORMALIZATION,
        "upstream output",
        overwrites={"y": ("upstream",)},
        decompose=decompose,
    )

    def compute_gradient(node: Node, upstream: Values) -> Values:
        output = node.outputs["y"]
        return {"x": gradient_op.apply(output.shape, {"upstream": upstream["y"], "output": output})}

    op = Op(
        name,
        OpKind.NORMALIZATION,
        "x",
        gradient=compute_gradient,
        overwrites={"y": ("x",)},
        joins_from=-1,
        result_range=result_range,
    )
    return op, gradient_op


RELU, RELU_GRADIENT = define_unary_op("relu", "output", get_zero_curvature)
SIGMOID, _ = define_unary_op("sigmoid", "output", lambda y: y - 0.5, curvature_scale=-2.0)
TANH, _ = define_unary_op("tanh", "output", lambda y: y, curvature_scale=-2.0)
ELU, _ = define_unary_op("elu", "output", lambda y, alpha: y <= 0, attributes="alpha")
GELU, GELU_GRADIENT = define_unary_op("gelu", "input", _compute_gelu_curvature)
GELU_TANH, GELU_TANH_GRADIENT = define_unary_op("gelu_tanh", "input", _compute_gelu_tanh_curvature)
SILU, SILU_GRADIENT = define_unary_op("silu", "input", lambda x: _compute_gated_curvature(x, x, 1.0, 0.0))
SOFTPLUS, _ = define_unary_op("softplus", "input", _compute_softplus_curvature)
HARD_SWISH, _ = define_unary_op("hard_swish", "input", lambda x: (abs(x) < 3) * (1 / 3))
LEAKY_RELU = define_elementwise_op("leaky_relu", "x slope", _differentiate_leaky_relu)
LEAKY_RELU_GRADIENT = define_elementwise_op(
    "leaky_relu_gradient", "upstream input slope", _differentiate_leaky_relu_gradient, is_exportable=False
)
LEAKY_RELU_SLOPE_GRADIENT = define_elementwise_op(
    "leaky_relu_slope_gradient", "upstream input", _differentiate_leaky_relu_gradient, is_exportable=False
)
SOFTMAX, SOFTMAX_GRADIENT = _define_softmax_ops("softmax", ResultRange.FINITE, _decompose_softmax_gradient)
LOG_SOFTMAX, _ = _define_softmax_ops("log_softmax", ResultRange.ANY, _decompose_log_softmax_gradient)


@operation
def relu(x: Tensor) -> Value:
    """`max(x, 0)`."""
    return apply_elementwise(RELU, {"x": x})


@operation
def leaky_relu(x: Tensor, slope: Tensor = 0.01) -> Value:
    """`x` where it is positive, else `slope * x`. `slope` may be a trainable tensor."""
    return apply_elementwise(LEAKY_RELU, {"x": x, "slope": slope})


@operation
def elu(x: Tensor, alpha: float = 1.0) -> Value:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return apply_elementwise(ELU, {"x": x}, alpha=validate_float("alpha", alpha, 0))


@operation
def gelu(x: Tensor, *, approximate: bool = False) -> Value:
    """`x * Phi(x)`, where `Phi` is the distribution function of the standard normal distribution.

    With `approximate`, `Phi(x)` is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`.
    """
    return apply_elementwise(GELU_TANH if validate_bool("approximate", approximate) else GELU, {"x": x})


@operation
def silu(x: Tensor) -> Value:
    """`x * sigmoid(x)`."""
    return apply_elementwise(SILU, {"x": x})


@operation
def hard_swish(x: Tensor) -> Value:
    """`x * clip(x + 3, 0, 6) / 6`."""
    return apply_elementwise(HARD_SWISH, {"x": x})


@operation
def softplus(x: Tensor) -> Value:
    """`log(1 + exp(x))`."""
    return apply_elementwise(SOFTPLUS, {"x": x})


@operation
def sigmoid(x: Tensor) -> Value:
    """`1 / (1 + exp(-x))`."""
    return apply_elementwise(SIGMOID, {"x": x})


@operation
def tanh(x: Tensor) -> Value:
    """The hyperbolic tangent."""
    return apply_elementwise(TANH, {"x": x})


def _is_contiguous_axis(x: Value, axis: int) -> bool:
    return normalize_axis(x.shape, axis) == x.ndim - 1 and not is_ragged(x.shape[-1])


@operation
def softmax(x: Tensor, axis: int = -1) -> Value:
    """`exp(x) / sum(exp(x))` over `axis`."""
    value = convert_to_value(x)
    return (
        SOFTMAX.apply(value.shape, {"x": value})
        if _is_contiguous_axis(value, axis)
        else exp(log_softmax(value, axis))
    )


@operation
def log_softmax(x: Tensor, axis: int = -1) -> Value:
    """`log(softmax(x))`, computed without underflow."""
    value = convert_to_value(x)
    if _is_contiguous_axis(value, axis):
        return LOG_SOFTMAX.apply(value.shape, {"x": value})
    shifted = value - stop_gradient(max(value, axis, keepdims=True))
    return shifted - log(sum(exp(shifted), axis, keepdims=True))
