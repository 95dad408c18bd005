"""Rewrites that multiply the rows of an embedding table where they are stored, without a copy of them.

Together they cover the scores `sum(query[:, None] * table[tokens], axis=-1)` and both of their gradients. The
tokens have the shape (rows, count), and no tensor of the shape (rows, count, size) remains.
"""

from ..graph.dtypes import DType
from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node, Value, find_reachable_nodes
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import Shape, Size, get_shape_key
from ..graph.target import Target
from ..ops.elementwise import MULTIPLY
from ..ops.embedding import EMBEDDING, EMBEDDING_GRADIENT, EMBEDDING_SUMS
from ..ops.reduction import REPEAT, SUM
from ..ops.row_update import UPDATE_ROWS
from .fusion import get_operand_orders

# The dot product of each row of `x` with the embedding of each of that row's tokens.
EMBEDDING_DOTS = InternalOp(
    "embedding_dots", OpKind.EMBEDDING, "tokens weight x", dtypes={"tokens": DType.INT32}
)


def _ends_with(shape: Shape, *sizes: Size) -> bool:
    return get_shape_key(shape[-len(sizes) :]) == get_shape_key(sizes)


def _find_repeat(value: Value, *last_sizes: Size) -> Node | None:
    """Return the broadcast that computes `value`, if its shape (outer, middle, inner) has `last_sizes`."""
    node = value.get_producer(REPEAT)
    is_match = node and not node.attributes["mean"] and _ends_with(node.outputs["y"].shape, *last_sizes)
    return node if is_match else None


@match_ops(SUM)
def fuse_lookup_sum(graph: Graph, node: Node, _: Target) -> bool:
    """Replace a sum of products with looked-up rows, over their elements or over the tokens."""
    shape, product = node.inputs["x"].shape, graph.get_exclusive_producer(node.inputs["x"])
    if product is None or product.op is not MULTIPLY or node.attributes["mean"]:
        return False
    for rows, factor in get_operand_orders(product):
        lookup = rows.get_producer(EMBEDDING)
        # The sum reads the table later than the lookup did, and must still be able to precede its update.
        if lookup is None or any(ancestor.writes for ancestor in find_reachable_nodes([factor])):
            continue
        tokens, weight = lookup.inputs["tokens"], lookup.inputs["weight"]
        size = weight.shape[1]
        if _ends_with(shape, size, 1) and (queries := _find_repeat(factor, size)):
            tokens = tokens.view((*queries.outputs["y"].shape[:2], 1))
            node.replace_op(EMBEDDING_DOTS, {"tokens": tokens, "weight": weight, "x": queries.inputs["x"]})
            return True
        if _ends_with(shape, size) and (repeat := _find_repeat(factor, size, 1)):
            scales = repeat.inputs["x"].view((*shape[:2], 1))
            node.replace_op(EMBEDDING_SUMS, {"tokens": tokens, "scales": scales, "weight": weight})
            return True
    return False


def _factor_outer_product(graph: Graph, upstream: Value) -> tuple[Value, Value] | None:
    """Return a row for each sequence and a scale for each token, if `upstream` is their product."""
    size, product = upstream.shape[-1], upstream.get_producer(MULTIPLY)
    for left, right in get_operand_orders(product) if product else ():
        rows, scales = _find_repeat(left, size), _find_repeat(right, size, 1)
        if (
            rows
            and scales
            and graph.buffers.keys().isdisjoint(node.inputs["x"].root for node in (rows, scales))
        ):
            row_count, token_count, _ = rows.outputs["y"].shape
            return rows.inputs["x"].view((row_count, size)), scales.inputs["x"].view(
                (row_count, token_count, 1)
            )
    return None


@match_ops(EMBEDDING_GRADIENT, UPDATE_ROWS)
def fuse_upstream_scales(graph: Graph, node: Node, _: Target) -> bool:
    """Scale the rows of an upstream gradient while they are summed."""
    replacements: dict[str, Value] = {}
    for name, value in node.inputs.items():
        scales_name = name.replace("upstream", "scales")  # each lookup has its own suffix
        if scales_name not in node.inputs and (factors := _factor_outer_product(graph, value)):
            replacements[name], replacements[scales_name] = factors
    node.inputs = {**node.inputs, **replacements}
    return bool(replacements)
