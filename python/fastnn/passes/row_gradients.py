"""A rewrite that computes the norm of an embedding table's gradient without storing that gradient."""

from ..graph.graph import Graph
from ..graph.nodes import Node
from ..graph.rewrite import match_ops
from ..graph.target import Target
from ..ops.norms import L2_NORM
from ..ops.row_update import ROW_GRADIENT_NORM, create_lookup_inputs, find_lookup_gradients


@match_ops(L2_NORM)
def use_row_gradient_norm(graph: Graph, node: Node, _: Target) -> bool:
    """Sum over the rows that were looked up, if only norms need the gradient of the whole table."""
    gradient = node.inputs["x"].root
    if any(
        consumer is None or consumer.op not in (L2_NORM, ROW_GRADIENT_NORM)
        for consumer in graph.consumers[gradient]
    ):
        return False
    if terms := find_lookup_gradients(gradient, gradient.shape):
        node.replace_op(ROW_GRADIENT_NORM, create_lookup_inputs(terms), vocabulary=gradient.shape[0])
    return bool(terms)
