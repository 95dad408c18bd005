"""Comparisons, which return 1 or 0, and elementwise selection."""

import math

from ..graph.nodes import Node, Value, Values
from ..graph.op import ResultRange
from .calling import Tensor, convert_to_value, create_value_error, name_operation, operation
from .maps import (
    apply_elementwise,
    block_gradient,
    define_elementwise_op,
    define_unary_op,
    get_zero_curvature,
)


def _differentiate_where(node: Node, upstream: Values) -> Values:
    condition = node.inputs["condition"]
    return {"left": where(condition, upstream["y"], 0.0), "right": where(condition, 0.0, upstream["y"])}


def _differentiate_extremum(node: Node, upstream: Values) -> Values:
    is_left = equal(node.inputs["left"], node.outputs["y"])
    return {"left": where(is_left, upstream["y"], 0.0), "right": where(is_left, 0.0, upstream["y"])}


_BOOLEAN, _INTEGER = ResultRange.BOOLEAN, ResultRange.INTEGER
LESS = define_elementwise_op("less", "left right", block_gradient, result_range=_BOOLEAN)
LESS_EQUAL = define_elementwise_op("less_equal", "left right", block_gradient, result_range=_BOOLEAN)
EQUAL = define_elementwise_op("equal", "left right", block_gradient, result_range=_BOOLEAN)
WHERE = define_elementwise_op("where", "condition left right", _differentiate_where, result_range=_INTEGER)
MAXIMUM = define_elementwise_op("maximum", "left right", _differentiate_extremum, result_range=_INTEGER)
MINIMUM = define_elementwise_op("minimum", "left right", _differentiate_extremum, result_range=_INTEGER)
CLIP, _ = define_unary_op("clip", "input", get_zero_curvature, attributes="low high", result_range=_INTEGER)


@name_operation("the operator < or >")
def less(left: Tensor, right: Tensor) -> Value:
    return apply_elementwise(LESS, {"left": left, "right": right})


@name_operation("the operator <= or >=")
def less_equal(left: Tensor, right: Tensor) -> Value:
    return apply_elementwise(LESS_EQUAL, {"left": left, "right": right})


@name_operation("the operator ==")
def equal(left: Tensor, right: Tensor) -> Value:
    return apply_elementwise(EQUAL, {"left": left, "right": right})


@name_operation("the operator !=")
def not_equal(left: Tensor, right: Tensor) -> Value:
    return 1 - equal(left, right)


@operation
def where(condition: Tensor, left: Tensor, right: Tensor) -> Value:
    """`left` where `condition` is not zero, else `right`. Comparisons such as `x > 0` give conditions."""
    return apply_elementwise(WHERE, {"condition": condition, "left": left, "right": right})


@operation
def maximum(left: Tensor, right: Tensor) -> Value:
    """The elementwise maximum. A tie's gradient goes to `left`, and NaN propagates."""
    return apply_elementwise(MAXIMUM, {"left": left, "right": right})


@operation
def minimum(left: Tensor, right: Tensor) -> Value:
    """The elementwise minimum. A tie's gradient goes to `left`, and NaN propagates."""
    return apply_elementwise(MINIMUM, {"left": left, "right": right})


@operation
def clip(x: Tensor, low: float | None = None, high: float | None = None) -> Value:
    """Limit `x` to `[low, high]`. Each bound is a plain number or None."""
    min_value, max_value = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if not min_value <= max_value:
        raise create_value_error(f"low must be at most high, got low={low} and high={high}")
    return apply_elementwise(CLIP, {"x": convert_to_value(x)}, low=min_value, high=max_value)
