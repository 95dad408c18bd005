"""Finds the inputs of a graph that hold tokens."""

from collections.abc import Collection, Mapping

from ...graph.nodes import Node, Value, find_reachable_nodes
from ...graph.op import OpKind, ResultRange
from ...ops.elementwise import AFFINE, MULTIPLY
from ...ops.embedding import EMBEDDING
from ...ops.indices import RESOLVE_INDICES
from ...ops.layout import SLICE


def find_token_inputs(inputs: Collection[Value], outputs: Collection[Value]) -> set[Value]:
    """Return the inputs whose values reach an embedding, or index a tensor, as integers.

    An input of which only slices reach one is excluded if the graph also computes with it as real numbers,
    as with a table of category codes and measurements.
    """
    # For each value, the inputs that it is derived from by integer ops, and whether each is unsliced.
    origins: dict[Value, dict[Value, bool]] = {value: {value: True} for value in inputs}
    unsliced_tokens: set[Value] = set()
    tokens: set[Value] = set()
    real_valued: set[Value] = set()
    for node in find_reachable_nodes(outputs):
        sources = {
            source: is_unsliced and node.op is not SLICE
            for name, value in node.inputs.items()
            if name != "condition"
            for source, is_unsliced in origins.get(value.root, {}).items()
        }
        if node.op in (EMBEDDING, RESOLVE_INDICES):
            indices = origins.get(node.inputs["tokens"].root, {}) if node.op is EMBEDDING else sources
            tokens.update(indices)
            unsliced_tokens.update(source for source, is_unsliced in indices.items() if is_unsliced)
        elif _preserves_integers(node, sources):
            origins[node.outputs["y"]] = sources
        elif node.op.result_range is not ResultRange.BOOLEAN:
            real_valued.update(sources)
    real_valued.update(source for value in outputs for source in origins.get(value.root, {}))
    return unsliced_tokens | (tokens - real_valued)


def _preserves_integers(node: Node, sources: Mapping[Value, bool]) -> bool:
    # In a product of two inputs, either may be a float32 mask.
    is_ambiguous = node.op is MULTIPLY and len(sources) > 1
    is_fractional = node.op is AFFINE and any(number % 1 for number in node.attributes.values())
    is_integer_op = node.op.kind is OpKind.LAYOUT or node.op.result_range is ResultRange.INTEGER
    return is_integer_op and not is_ambiguous and not is_fractional
