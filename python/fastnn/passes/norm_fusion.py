"""Rewrites that fuse the backward pass of a residual connection into the gradient of a layer or RMS norm."""

from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node, Value
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import get_shape_key
from ..graph.target import Target
from ..ops.elementwise import ADD
from ..ops.normalization import LAYER_NORM_GRADIENT, RMS_NORM_GRADIENT
from ..ops.random import DROPOUT
from .fusion import can_add_operand, get_operand_orders

# For each gradient op, its variant that also outputs the dropout of "x", and therefore always stores "x".
_DROPOUT_VARIANTS = {
    op: InternalOp(
        f"{op.name}_dropout",
        OpKind.RANDOM,
        op.input_signature.declaration,
        op.output_signature.declaration.replace("x?", "x dropped"),
        "stream rate",
        kernel=op.name,
        overwrites=op.overwrites,
    )
    for op in (LAYER_NORM_GRADIENT, RMS_NORM_GRADIENT)
}


def _find_host(graph: Graph, value: Value) -> Node | None:
    """Return the norm's gradient node, if `value` is its input gradient."""
    host = value.get_producer(*_DROPOUT_VARIANTS)
    return host if host and host.outputs["x"] is value.root and not graph.is_constant(value) else None


@match_ops(ADD)
def fuse_gradient_addition(graph: Graph, node: Node, _: Target) -> bool:
    for value, addend in get_operand_orders(node):
        host = _find_host(graph, value) if graph.get_exclusive_producer(value) else None
        if host is not None and "addend" not in host.inputs and can_add_operand(host, addend):
            host.inputs = {**host.inputs, "addend": addend}
            graph.replace_value(node.outputs["y"], value.root)
            return True
    return False


@match_ops(DROPOUT)
def fuse_gradient_dropout(graph: Graph, node: Node, _: Target) -> bool:
    x = node.inputs["x"]
    host = _find_host(graph, x)
    # The random numbers depend on the shape.
    if host is None or get_shape_key(x.shape) != get_shape_key(x.root.shape):
        return False
    dropped = Value(x.shape, host)
    host.replace_op(_DROPOUT_VARIANTS[host.op], host.inputs, **node.attributes)
    host.outputs = {**host.outputs, "dropped": dropped}
    graph.replace_value(node.outputs["y"], dropped)
    return True
