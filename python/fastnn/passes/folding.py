"""Folds a batch norm with constant statistics into the constant weights before it."""

from ..graph.graph import Graph
from ..graph.nodes import Node
from ..graph.rewrite import match_ops
from ..graph.target import Target
from ..ops.convolution import CONVOLUTION
from ..ops.dense import DENSE
from ..ops.elementwise import sqrt
from ..ops.normalization import NORMALIZE


@match_ops(NORMALIZE)
def fold_batch_norm(graph: Graph, node: Node, _: Target) -> bool:
    """The new weights depend only on parameters, so a Program computes them once."""
    x = node.inputs["x"]
    host = graph.get_exclusive_producer(x)
    if host is None or host.op not in (DENSE, CONVOLUTION) or host.attributes["transposed"]:
        return False
    weights = [value for part in (host, node) for name, value in part.inputs.items() if name != "x"]
    if host.outputs["y"].shape[-1] != x.shape[-1] or not all(map(graph.is_constant, weights)):
        return False
    scale = node.inputs["weight"] / sqrt(node.inputs["variance"] + node.attributes["epsilon"])
    centred = host.inputs["bias"] - node.inputs["mean"] if "bias" in host.inputs else -node.inputs["mean"]
    weight, bias = host.inputs["weight"] * scale, centred * scale + node.inputs["shift"]
    host.inputs = {**host.inputs, "weight": weight, "bias": bias}
    graph.replace_value(node.outputs["y"], host.outputs["y"])
    return True
