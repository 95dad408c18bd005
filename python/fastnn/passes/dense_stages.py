"""Rewrites that apply elementwise ops to each strip of a dense layer's output while it is in cache.

The kernels are in cpp/kernels' dense_stages.h. They compute the bits of the unfused ops.
"""

from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node, Op, Value
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import get_shape_key
from ..graph.target import Target
from ..ops.activations import GELU, GELU_GRADIENT, GELU_TANH, GELU_TANH_GRADIENT, SILU, SILU_GRADIENT
from ..ops.dense import DENSE
from ..ops.elementwise import ADD, MULTIPLY
from ..ops.random import DROPOUT
from .fusion import can_add_operand, get_operand_orders


def _define_staged_op(
    name: str, kind: OpKind, inputs: str = "", outputs: str = "", attributes: str = ""
) -> Op:
    return InternalOp(
        name,
        kind,
        f"x weight|packed bias? {inputs}",
        f"y {outputs}",
        f"transposed {attributes}",
        lower=DENSE.lower,
        has_epilogue=True,
        joins_from=-1,
    )


DENSE_ACTIVATION = _define_staged_op(
    "dense_activation", OpKind.LINEAR, outputs="derivative?", attributes="activation"
)
DENSE_PRODUCT = _define_staged_op(
    "dense_product", OpKind.LINEAR, "y_factor y_second_factor? side_factor? side_second_factor?", "side?"
)
DENSE_DROPOUT = _define_staged_op("dense_dropout", OpKind.RANDOM, "residual", attributes="stream rate")

_ACTIVATION_GRADIENTS = {GELU: GELU_GRADIENT, GELU_TANH: GELU_TANH_GRADIENT, SILU: SILU_GRADIENT}


def _find_host(graph: Graph, value: Value) -> Node | None:
    """Return the dense node that computes `value` at every step, unless it skips zeros."""
    host = value.get_producer(DENSE)
    return None if host is None or "sparse" in host.attributes or graph.is_constant(value) else host


@match_ops(*_ACTIVATION_GRADIENTS)
def fuse_activation(graph: Graph, node: Node, _: Target) -> bool:
    """Store the derivative instead of the activation's input, which makes its gradient a multiplication."""
    x = node.inputs["x"].root
    if node.fused.input_views or (host := _find_host(graph, x)) is None:
        return False
    gradients = [
        consumer
        for consumer in graph.consumers[x]
        if consumer is not None
        and consumer.op is _ACTIVATION_GRADIENTS[node.op]
        and consumer.inputs["input"].root is x
        and not consumer.fused.input_views
    ]
    if len(graph.consumers[x]) != len(set(gradients)) + 1:
        return False
    derivative = Value(x.shape, host)
    host.replace_op(DENSE_ACTIVATION, host.inputs, activation=node.op.name)
    host.outputs = {"y": x, "derivative": derivative}
    for gradient in gradients:
        upstream = gradient.inputs["upstream"]
        gradient.replace_op(MULTIPLY, {"left": upstream, "right": derivative.view(upstream.shape)})
    graph.consumers[derivative] = [*gradients]
    graph.replace_value(node.outputs["y"], x)
    return True


def _start_product(graph: Graph, node: Node, value: Value, factor: Value) -> bool:
    host = _find_host(graph, value)
    if host is None or not can_add_operand(host, factor):
        return False
    product = Value(value.root.shape, host)
    host.replace_op(DENSE_PRODUCT, {**host.inputs, "y_factor": factor})
    host.outputs = {"y": product, "side": value.root}
    graph.consumers[value.root].remove(node)
    graph.replace_value(node.outputs["y"], product)
    return True


def _extend_product(graph: Graph, node: Node, value: Value, factor: Value) -> bool:
    host = graph.get_exclusive_producer(value)
    if host is None or host.op is not DENSE_PRODUCT or not can_add_operand(host, factor):
        return False
    output_name = "y" if host.outputs["y"] is value.root else "side"
    for input_name in (f"{output_name}_factor", f"{output_name}_second_factor"):
        if input_name not in host.inputs:
            host.inputs = {**host.inputs, input_name: factor}
            graph.replace_value(node.outputs["y"], value.root)
            return True
    return False


@match_ops(MULTIPLY)
def fuse_product(graph: Graph, node: Node, _: Target) -> bool:
    """Fuse the gate of a gated MLP, and the products in the gradient of an activation or a gate."""
    return any(
        rewrite(graph, node, value, factor)
        for rewrite in (_extend_product, _start_product)
        for value, factor in get_operand_orders(node)
    )


@match_ops(ADD)
def fuse_residual_dropout(graph: Graph, node: Node, _: Target) -> bool:
    for value, residual in get_operand_orders(node):
        dropout = graph.get_exclusive_producer(value)
        if dropout is None or dropout.op is not DROPOUT:
            continue
        x = dropout.inputs["x"]
        host = _find_host(graph, x) if graph.get_exclusive_producer(x) else None
        # The random numbers depend on the shape.
        if host is not None and x.ndim > 1 and get_shape_key(x.shape) == get_shape_key(x.root.shape):
            host.replace_op(DENSE_DROPOUT, {**host.inputs, "residual": residual}, **dropout.attributes)
            graph.replace_value(node.outputs["y"], x.root)
            return True
    return False
