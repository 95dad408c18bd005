"""Computes a convolution's gradients only at the argmax positions of a max pool, where that is cheaper."""

from ..graph.dim import Size
from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node, Op
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import Shape, count_elements, has_ragged_rows
from ..graph.target import Target
from ..ops.convolution import CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT
from ..ops.layout import SLICE_PAD, transpose
from ..ops.pooling import MAX_POOL_GRADIENT, convert_to_fused_pool
from ..ops.reduction import ARGMAX_DTYPES, MAX_GRADIENT, sum
from ..ops.window import GEOMETRY_ATTRIBUTES
from . import algorithms
from .algorithms import is_ungrouped_and_undilated, reset_precision
from .canonicalize import expand_value

_KIND, _POOLED_ATTRIBUTES = OpKind.CONVOLUTION, f"{GEOMETRY_ATTRIBUTES} pool unpooled"
POOLED_INPUT_GRADIENT = InternalOp(
    "pooled_input_gradient",
    _KIND,
    "upstream argmax weight",
    "y",
    _POOLED_ATTRIBUTES,
    dtypes=ARGMAX_DTYPES,
    has_epilogue=True,
)
POOLED_WEIGHT_GRADIENT = InternalOp(
    "pooled_weight_gradient",
    _KIND,
    "x upstream argmax",
    "weight bias?",
    _POOLED_ATTRIBUTES,
    dtypes=ARGMAX_DTYPES,
    has_sinks=True,
)
POOLED_SELECT_WEIGHT_GRADIENT = InternalOp(
    "pooled_select_weight_gradient",
    _KIND,
    "x upstream argmax",
    "weight bias?",
    f"{_POOLED_ATTRIBUTES} groups",
    dtypes=ARGMAX_DTYPES,
    has_sinks=True,
)
ARGMAX_INPUT_GRADIENT = InternalOp(
    "argmax_input_gradient", _KIND, "upstream argmax weight", "y", "size stride", dtypes=ARGMAX_DTYPES
)
ARGMAX_WEIGHT_GRADIENT = InternalOp(
    "argmax_weight_gradient", _KIND, "x upstream argmax", "weight", "size stride", dtypes=ARGMAX_DTYPES
)


def estimate_pooled_costs(node: Node, pooled_shape: Shape, window: Shape, target: Target) -> dict[Op, Size]:
    """Return the cost of each kernel that can compute this gradient from a pool. The factors are measured."""
    height, width = node.attributes["size"]
    # For each pooled value, of which ReLU has zeroed some: locating its patch, then the patch itself.
    if node.op is CONVOLUTION:
        patch_cost = height * width * target.count_vectors(int(node.outputs["y"].shape[-1]))
        return {POOLED_INPUT_GRADIENT: count_elements(pooled_shape) * (8 + 2 * patch_cost)}
    channel_count = int(node.inputs["x"].shape[-1])
    patch_cost = height * target.count_vectors(width * channel_count)
    costs: dict[Op, Size] = {POOLED_WEIGHT_GRADIENT: count_elements(pooled_shape) * (6 + patch_cost)}
    if window == (2, 2) or (len(pooled_shape) == 3 and window[0] <= 4):
        # For each window: laying out its inputs, then each vector of filters.
        vector_count = target.count_vectors(int(pooled_shape[-1]))
        window_cost = 12 * channel_count + vector_count * (8 + 2 * height * width * channel_count)
        costs[POOLED_SELECT_WEIGHT_GRADIENT] = count_elements(pooled_shape[:-1]) * window_cost
    return costs


def _get_upstream_name(node: Node) -> str | None:
    """Return the input that holds the upstream gradient, if `node` is a gradient that these kernels cover."""
    if node.op not in (CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT) or not is_ungrouped_and_undilated(node):
        return None
    if node.op is CONVOLUTION_WEIGHT_GRADIENT:
        return "upstream"
    return "x" if node.attributes["transposed"] and "bias" not in node.inputs else None


@match_ops(CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT)
def use_pooled_gradient(_: Graph, node: Node, target: Target) -> bool:
    """Below a max pool, most of a convolution's upstream gradient is zero and need not be multiplied."""
    if (upstream_name := _get_upstream_name(node)) is None:
        return False
    upstream = node.inputs[upstream_name]
    unpool = upstream.get_producer(MAX_POOL_GRADIENT)
    if unpool is None or unpool.outputs["y"].shape != upstream.shape:
        return False
    pooled_shape = unpool.inputs["upstream"].shape
    pool = convert_to_fused_pool(unpool, upstream.shape, pooled_shape)
    if pool is None:
        return False
    costs = estimate_pooled_costs(node, pooled_shape, pool.window_size, target)
    op = min(costs, key=costs.__getitem__)
    dense_cost = algorithms.estimate_dense_cost(node, target)[0]
    if node.op is CONVOLUTION:
        dense_cost //= count_elements(node.attributes["stride"])
    # Selection suits first layers, which have no input gradient to share the cost of unpooling with.
    unpooling_cost = 12 if op is POOLED_SELECT_WEIGHT_GRADIENT else 4
    if costs[op] >= dense_cost + unpooling_cost * count_elements(upstream.shape) // target.lane_count:
        return False
    inputs = {name: value for name, value in node.inputs.items() if name != upstream_name}
    node.replace_op(op, {**inputs, **unpool.inputs}, pool=pool.window_size, unpooled=pool.unpooled_size)
    reset_precision(node)
    return True


@match_ops(CONVOLUTION, CONVOLUTION_WEIGHT_GRADIENT)
def use_sequence_max_gradient(graph: Graph, node: Node, target: Target) -> bool:
    """The same below the maximum over each of some ragged sequences, which the convolution takes as one."""
    if (upstream_name := _get_upstream_name(node)) is None:
        return False
    padding = node.inputs[upstream_name].get_producer(SLICE_PAD)
    if padding is None or not has_ragged_rows(padded_shape := padding.outputs["y"].shape):
        return False
    scatter = padding.inputs["x"].get_producer(MAX_GRADIENT)
    if (
        scatter is None
        or (padding.attributes["start"], padding.attributes["step"]) != (0, 1)
        or scatter.outputs["y"].shape != padding.inputs["x"].shape
    ):
        return False
    is_weight_gradient = node.op is CONVOLUTION_WEIGHT_GRADIENT
    geometry = {name: node.attributes[name] for name in ("size", "stride")}
    joined = node.inputs["x"] if is_weight_gradient else node.outputs["y"]
    row_count, slot_count, filter_count = padded_shape
    channel_count = int(joined.shape[-1])
    patch_cost = 10 + 2 * target.count_vectors(geometry["size"][0] * channel_count)
    if row_count * filter_count * patch_cost > algorithms.estimate_dense_cost(node, target)[0]:
        return False
    inputs = {name: value.view((row_count, filter_count)) for name, value in scatter.inputs.items()}
    shape = (row_count, slot_count * geometry["stride"][0], channel_count)
    if is_weight_gradient:
        shapes = {"weight": node.outputs["weight"].shape}
        gradients = ARGMAX_WEIGHT_GRADIENT({**inputs, "x": joined.view(shape)}, shapes, **geometry).outputs
        graph.replace_value(node.outputs["weight"], gradients["weight"])
        if "bias" in node.outputs:
            graph.replace_value(node.outputs["bias"], expand_value(sum(inputs["upstream"], axis=0)))
    else:
        inputs["weight"] = expand_value(transpose(node.inputs["weight"], (2, 0, 1)))
        graph.replace_value(joined, ARGMAX_INPUT_GRADIENT.apply(shape, inputs, **geometry))
    return True
