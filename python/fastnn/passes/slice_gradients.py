"""Joins the gradients of adjacent slices, such as those of `ops.split`, without padding each of them."""

from typing import NamedTuple

from ..graph.dim import Size, get_expression
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..graph.rewrite import match_ops
from ..graph.sizes import get_shape_key
from ..graph.target import Target
from ..ops.elementwise import ADD
from ..ops.layout import CONCATENATE, SLICE_PAD


class _PaddedParts(NamedTuple):
    """Zeros, except for the concatenation of `parts` from `start` to `stop` along the middle axis."""

    parts: list[Value]
    start: Size
    stop: Size


def _find_padded_parts(graph: Graph, node: Node) -> _PaddedParts | None:
    attributes = node.attributes
    if node.op is not SLICE_PAD or not attributes["transposed"] or attributes["step"] != 1:
        return None
    x = node.inputs["x"]
    inner = graph.get_exclusive_producer(x)
    is_joined = inner and inner.op is CONCATENATE and get_shape_key(x.root.shape) == get_shape_key(x.shape)
    parts = list(inner.inputs.values()) if inner and is_joined else [x]
    return _PaddedParts(parts, attributes["start"], attributes["start"] + x.shape[1])


@match_ops(ADD)
def join_slice_gradients(graph: Graph, node: Node, _: Target) -> bool:
    """Replace the sum of two zero-padded tensors, of which one ends where the other starts."""
    operands, shapes = [], []
    for value in node.inputs.values():
        producer = graph.get_exclusive_producer(value)
        if producer is None or (padded := _find_padded_parts(graph, producer)) is None:
            return False
        operands.append(padded)
        shapes.append(value.root.shape)
    if get_shape_key(shapes[0]) != get_shape_key(shapes[1]):
        return False
    for first, second in (operands, operands[::-1]):
        if get_expression(first.stop) == get_expression(second.start):
            outer, length, inner = shapes[0]
            inputs = {str(index): part for index, part in enumerate(first.parts + second.parts)}
            result = CONCATENATE.apply((outer, second.stop - first.start, inner), inputs)
            if get_shape_key((first.start, second.stop)) != get_shape_key((0, length)):
                joined = result
                result = SLICE_PAD.apply(
                    shapes[0], {"x": joined}, start=first.start, step=1, fill=0.0, transposed=True
                )
                graph.consumers[joined] = [result.node]  # so that the next sum extends it
            graph.replace_value(node.outputs["y"], result)
            return True
    return False
