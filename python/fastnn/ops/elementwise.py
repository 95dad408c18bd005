"""Arithmetic and elementary functions, with NumPy's broadcasting."""

import math
from numbers import Real

from ..graph.dim import Dim
from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind, ResultRange
from ..graph.schedule import IDENTITY_ATTRIBUTES
from .calling import Tensor, convert_to_value, operation
from .maps import (
    apply_elementwise,
    block_gradient,
    define_elementwise_op,
    define_unary_op,
    get_zero_curvature,
)

# Integer powers up to this magnitude are computed by repeated multiplication.
_MAX_UNROLLED_EXPONENT = 4


def _differentiate_add(_: Node, upstream: Values) -> Values:
    return {"left": upstream["y"], "right": upstream["y"]}


def _differentiate_subtract(_: Node, upstream: Values) -> Values:
    return {"left": upstream["y"], "right": -upstream["y"]}


def _differentiate_multiply(node: Node, upstream: Values) -> Values:
    return {"left": upstream["y"] * node.inputs["right"], "right": upstream["y"] * node.inputs["left"]}


def _differentiate_divide(node: Node, upstream: Values) -> Values:
    left_gradient = upstream["y"] / node.inputs["right"]
    return {"left": left_gradient, "right": -(left_gradient * node.outputs["y"])}


def _differentiate_affine(node: Node, upstream: Values) -> Values:
    return {"x": upstream["y"] * node.attributes["scale"]}


def _differentiate_power(node: Node, upstream: Values) -> Values:
    exponent = node.attributes["exponent"]
    return {"x": upstream["y"] * power(node.inputs["x"], exponent - 1) * exponent}


def _compute_erf_curvature(x: Value) -> Value:
    return x * exp(-(x * x)) * (-4 / math.sqrt(math.pi))


def _compute_sin_curvature(x: Value) -> Value:
    return sin(x)


def _compute_cos_curvature(x: Value) -> Value:
    return cos(x)


_INTEGER, _ANY = ResultRange.INTEGER, ResultRange.ANY
ADD = define_elementwise_op("add", "left right", _differentiate_add, result_range=_INTEGER)
SUBTRACT = define_elementwise_op("subtract", "left right", _differentiate_subtract, result_range=_INTEGER)
MULTIPLY = define_elementwise_op("multiply", "left right", _differentiate_multiply, result_range=_INTEGER)
DIVIDE = define_elementwise_op("divide", "left right", _differentiate_divide, result_range=_ANY)
AFFINE = define_elementwise_op(
    "affine", "x", _differentiate_affine, attributes="scale offset", result_range=_INTEGER
)
STOP_GRADIENT = define_elementwise_op(
    "stop_gradient", "x", block_gradient, attributes="scale offset", kernel="affine", result_range=_INTEGER
)
POWER = define_elementwise_op("power", "x", _differentiate_power, attributes="exponent", result_range=_ANY)
EXP, _ = define_unary_op("exp", "output", lambda _: 1.0, result_range=_ANY)
LOG, _ = define_unary_op("log", "input", lambda x: -1 / (x * x), result_range=_ANY)
SQRT, _ = define_unary_op("sqrt", "output", lambda y: -0.5 / (y * y), result_range=_ANY)
ABS, _ = define_unary_op("abs", "input", get_zero_curvature, result_range=_INTEGER)
SIN, _ = define_unary_op("sin", "input", _compute_sin_curvature, curvature_scale=-1.0)
COS, _ = define_unary_op("cos", "input", _compute_cos_curvature, curvature_scale=-1.0)
ERF, _ = define_unary_op("erf", "input", _compute_erf_curvature)
# The identity, as a value of its own that can receive a gradient. Canonicalization removes it.
ALIAS = Op(
    "alias",
    OpKind.LAYOUT,
    "x",
    kernel=None,
    gradient=lambda _, upstream: {"x": upstream["y"]},
    expand=lambda _, inputs: {"y": inputs["x"]},
    joins_from=None,
    result_range=_INTEGER,
)


def _get_scalar(operand: object) -> float | None:
    """Return `operand` as a float if it is a plain number or a size."""
    return float(operand) if not isinstance(operand, Value) and isinstance(operand, (Real, Dim)) else None


def apply_affine(x: Tensor, scale: float, offset: float = 0.0) -> Value:
    """Return `x * scale + offset`."""
    if scale == 1 and offset == 0:
        return convert_to_value(x)
    return apply_elementwise(AFFINE, {"x": x}, scale=float(scale), offset=float(offset))


@operation
def add(left: Tensor, right: Tensor) -> Value:
    """`left + right`."""
    for tensor, other in ((left, right), (right, left)):
        if (scalar := _get_scalar(other)) is not None:
            return apply_affine(tensor, 1, scalar)
    return apply_elementwise(ADD, {"left": left, "right": right})


@operation
def subtract(left: Tensor, right: Tensor) -> Value:
    """`left - right`."""
    if (scalar := _get_scalar(left)) is not None:
        return apply_affine(right, -1, scalar)
    if (scalar := _get_scalar(right)) is not None:
        return apply_affine(left, 1, -scalar)
    return apply_elementwise(SUBTRACT, {"left": left, "right": right})


@operation
def multiply(left: Tensor, right: Tensor) -> Value:
    """`left * right`."""
    for tensor, other in ((left, right), (right, left)):
        if (scalar := _get_scalar(other)) is not None:
            return apply_affine(tensor, scalar)
    return apply_elementwise(MULTIPLY, {"left": left, "right": right})


@operation
def divide(left: Tensor, right: Tensor) -> Value:
    """`left / right`."""
    if scalar := _get_scalar(right):
        return apply_affine(left, 1 / scalar)
    return apply_elementwise(DIVIDE, {"left": left, "right": right})


@operation
def power(base: Tensor, exponent: Tensor) -> Value:
    """`base ** exponent`. Unless `exponent` is a plain number, `base` must be positive."""
    x, scalar = convert_to_value(base, "base"), _get_scalar(exponent)
    if scalar is None:
        return exp(log(x) * exponent)
    if scalar == 0.5:
        return sqrt(x)
    if scalar not in range(-_MAX_UNROLLED_EXPONENT, _MAX_UNROLLED_EXPONENT + 1):
        return apply_elementwise(POWER, {"x": x}, exponent=scalar)
    result = x if scalar else apply_affine(x, 0, 1)
    for _ in range(1, int(max(scalar, -scalar))):
        result = result * x
    return result if scalar >= 0 else 1 / result


@operation
def exp(x: Tensor) -> Value:
    """The exponential function."""
    return apply_elementwise(EXP, {"x": x})


@operation
def log(x: Tensor) -> Value:
    """The natural logarithm."""
    return apply_elementwise(LOG, {"x": x})


@operation
def sqrt(x: Tensor) -> Value:
    """The square root."""
    return apply_elementwise(SQRT, {"x": x})


@operation
def abs(x: Tensor) -> Value:
    """The absolute value. Its gradient at zero is zero."""
    return apply_elementwise(ABS, {"x": x})


@operation
def sin(x: Tensor) -> Value:
    """The sine of an angle in radians."""
    return apply_elementwise(SIN, {"x": x})


@operation
def cos(x: Tensor) -> Value:
    """The cosine of an angle in radians."""
    return apply_elementwise(COS, {"x": x})


@operation
def erf(x: Tensor) -> Value:
    """The error function: the integral of `2 / sqrt(pi) * exp(-t ** 2)` from 0 to `x`."""
    return apply_elementwise(ERF, {"x": x})


@operation
def stop_gradient(x: Tensor) -> Value:
    """Return `x` as a constant, through which no gradient flows."""
    return apply_elementwise(STOP_GRADIENT, {"x": x}, **IDENTITY_ATTRIBUTES)
