"""The last pass: adds the nodes that pack weights, and removes the outputs that nothing consumes."""

from ..graph.graph import Graph
from ..graph.nodes import OwnerScope
from ..graph.target import Target
from .canonicalize import SubexpressionTable


def lower_graph(graph: Graph, target: Target) -> None:
    packings, has_new_nodes = SubexpressionTable(), False
    for node in graph.nodes:
        if node.op.lower is None:
            continue
        with OwnerScope(node.owner):
            node.op.lower(node, target, graph.is_constant)
        # Calls that share a weight share its packed copy.
        if "packed" in node.inputs and (packing := node.inputs["packed"].node) is not None:
            node.inputs = {**node.inputs, **packings.find_equivalent(packing, packing.inputs).outputs}
            has_new_nodes = True
    if has_new_nodes:
        graph.refresh_nodes()
    for node in graph.nodes:
        if optional_names := node.op.output_signature.optional:
            node.outputs = {
                name: value
                for name, value in node.outputs.items()
                if name not in optional_names or graph.consumers[value]
            }
