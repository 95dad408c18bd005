"""Defines and applies elementwise ops, whose kernels are in cpp/kernels' elementwise family."""

from collections.abc import Callable, Mapping
from typing import Literal

from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind, ResultRange
from .calling import Tensor, convert_to_value
from .reduction import broadcast_value, compute_broadcast_shape

# Maps the saved value and the attributes of a unary op to a derivative, or to None if that is zero.
type Curvature = Callable[..., Value | float | None]

_OVERWRITES = {"y": ("addend", "x", "left", "middle", "right", "upstream", "input", "output", "condition")}


def define_elementwise_op(
    name: str,
    inputs: str,
    gradient: Callable[[Node, Values], Mapping[str, Value | None]] | None = None,
    *,
    attributes: str = "",
    kernel: str = "",
    result_range: ResultRange = ResultRange.FINITE,
    is_exportable: bool = True,
) -> Op:
    """Return a new elementwise op. One without a `gradient` rule is never exported."""
    return Op(
        name,
        OpKind.ELEMENTWISE,
        inputs,
        "y",
        attributes,
        kernel=kernel,
        gradient=gradient,
        overwrites=_OVERWRITES,
        joins_from=None,
        result_range=result_range,
        is_exportable=is_exportable and gradient is not None,
    )


def _differentiate_triple_product(node: Node, upstream: Values) -> Values:
    gradient = upstream["y"]
    return {
        name: node.op.apply(gradient.shape, {**node.inputs, name: gradient}, **node.attributes)
        for name in node.inputs
    }


# Only a pass sets "addend".
TRIPLE_PRODUCT = define_elementwise_op(
    "triple_product",
    "left middle right addend?",
    _differentiate_triple_product,
    attributes="scale",
    is_exportable=False,
)


def define_gradient_op(
    name: str,
    saved: Literal["input", "output"],
    curvature: Curvature | None,
    attributes: str = "",
    curvature_scale: float = 1.0,
) -> Op:
    """Return the op `upstream * derivative(saved)`.

    `curvature_scale * curvature(saved)` is the derivative of `derivative`. Without a `curvature`, the op
    cannot be differentiated.
    """

    def compute_gradient(node: Node, upstream: Values) -> Values:
        assert curvature is not None
        gradient, value = upstream["y"], node.inputs[saved]
        inputs = {"upstream": gradient, saved: value}
        gradients = {"upstream": node.op.apply(value.shape, inputs, **node.attributes)}
        factor = curvature(value, **node.attributes)
        if isinstance(factor, Value):
            operands = {"left": gradient, "middle": node.inputs["upstream"], "right": factor}
            gradients[saved] = TRIPLE_PRODUCT.apply(value.shape, operands, scale=curvature_scale)
        elif factor is not None:
            gradients[saved] = gradient * node.inputs["upstream"] * (curvature_scale * factor)
        return gradients

    rule = None if curvature is None else compute_gradient
    return define_elementwise_op(name, f"upstream {saved}", rule, attributes=attributes, is_exportable=False)


def get_zero_curvature(_saved: Value, **_attributes: float) -> None:
    """The `curvature` of a piecewise linear function."""


def define_unary_op(
    name: str,
    saved: Literal["input", "output"],
    curvature: Curvature | None = None,
    *,
    curvature_scale: float = 1.0,
    attributes: str = "",
    result_range: ResultRange = ResultRange.FINITE,
) -> tuple[Op, Op]:
    """Return a function of one value and its gradient op, which reads the `saved` value of the forward op."""
    gradient_op = define_gradient_op(f"{name}_gradient", saved, curvature, attributes, curvature_scale)

    def compute_gradient(node: Node, upstream: Values) -> Values:
        value = node.inputs["x"] if saved == "input" else node.outputs["y"]
        inputs = {"upstream": upstream["y"], saved: value}
        return {"x": gradient_op.apply(value.shape, inputs, **node.attributes)}

    forward_op = define_elementwise_op(
        name, "x", compute_gradient, attributes=attributes, result_range=result_range
    )
    return forward_op, gradient_op


def block_gradient(_node: Node, _upstream: Values) -> Values:
    """The gradient rule of an op whose result is constant with respect to its inputs."""
    return {}


def apply_elementwise(op: Op, inputs: Mapping[str, Tensor], **attributes: float) -> Value:
    """Apply `op` to `inputs` with NumPy's broadcasting."""
    values = {name: convert_to_value(tensor, name) for name, tensor in inputs.items()}
    shape = compute_broadcast_shape([value.shape for value in values.values()])
    if len(values) > 1:
        values = {name: broadcast_value(value, shape) for name, value in values.items()}
    return op.apply(shape, values, **attributes)
