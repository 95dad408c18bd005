"""Computes a max pool or batch statistics from a convolution's output while that is in cache."""

from ..graph.graph import Graph
from ..graph.nodes import Node, Op, Value
from ..graph.rewrite import match_ops
from ..graph.sizes import count_elements
from ..graph.target import Target
from ..ops.convolution import CONVOLUTION
from ..ops.normalization import MOMENTS
from ..ops.pooling import MAX_POOL, convert_to_fused_pool
from .algorithms import WINOGRAD

# With fused statistics the shape fixes the convolution's tasks, and there must be enough for many threads.
_MIN_STATISTICS_PIXEL_COUNT = 2**14


def _find_forward_producer(value: Value, *ops: Op) -> Node | None:
    host = value.get_producer(*ops)
    if host is None or host.attributes["transposed"] or len(host.outputs) > 1:
        return None
    return host if host.outputs["y"].shape == value.shape else None


def _move_outputs(source: Node, host: Node) -> None:
    host.outputs = {**host.outputs, **source.outputs}
    for value in source.outputs.values():
        value.node = host


@match_ops(MAX_POOL)
def fuse_max_pool(graph: Graph, node: Node, _: Target) -> bool:
    """A convolution that only a max pool consumes never stores its full output."""
    x = node.inputs["x"]
    host = _find_forward_producer(x, CONVOLUTION)
    if host is None or graph.get_exclusive_producer(x) is None or host.fused.get_operands():
        return False
    pool = convert_to_fused_pool(node, x.shape, node.outputs["y"].shape)
    if pool is None:
        return False
    host.fused = host.fused._replace(pool=pool)
    _move_outputs(node, host)
    return True


@match_ops(MOMENTS)
def fuse_batch_statistics(_graph: Graph, node: Node, _: Target) -> bool:
    x = node.inputs["x"]
    host = _find_forward_producer(x, CONVOLUTION, WINOGRAD)
    if host is None or count_elements(x.shape[:-1]) < _MIN_STATISTICS_PIXEL_COUNT:
        return False
    host.fused = host.fused._replace(has_statistics=True)
    _move_outputs(node, host)
    return True
