"""Finds the largest output of a wide Dense layer from an int8 copy of its weight, with the float32 result."""

from ..graph.dtypes import DType, Precision
from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node
from ..graph.op import OpKind
from ..graph.rewrite import match_ops
from ..graph.sizes import count_elements, get_shape_key
from ..graph.target import Target
from ..ops.dense import DENSE
from ..ops.reduction import MAX

# A smaller weight, of under 16 MB, stays in the cache.
_MIN_WEIGHT_SIZE = 2**22
# With fewer outputs, the candidates that are recomputed in float32 are a large part of them.
_MIN_COLUMN_COUNT = 4096
# The error bound grows with the depth, until it excludes few outputs.
_MAX_DEPTH = 8192
# With more rows, arithmetic takes longer than reading the weight.
_MAX_ROW_COUNT = 8

QUANTIZE_MATRIX = InternalOp(
    "quantize_matrix",
    OpKind.LAYOUT,
    "weight",
    "quantized scales",
    "transposed",
    dtypes={"quantized": DType.INT8},
)
# Like `DENSE`, but only the maxima of each row of "y" are exact. The other values are below them.
SCREENED_DENSE = InternalOp(
    "screened_dense",
    OpKind.LINEAR,
    "x weight quantized scales bias?",
    attributes="transposed",
    dtypes={"quantized": DType.INT8},
)


@match_ops(MAX)
def screen_dense_outputs(graph: Graph, node: Node, target: Target) -> bool:
    """Greedy decoding is bound by reading the output layer's weight, and needs only the argmax."""
    logits = node.inputs["x"]
    dense = graph.get_exclusive_producer(logits)
    if dense is None or dense.op is not DENSE or dense.fused.precision is not Precision.FLOAT32:
        return False
    weight, is_transposed = dense.inputs["weight"], dense.attributes["transposed"]
    match weight.shape[:: -1 if is_transposed else 1]:
        case int(depth), int(column_count) if graph.is_constant(weight):
            if (
                depth * column_count < _MIN_WEIGHT_SIZE
                or column_count < _MIN_COLUMN_COUNT
                or depth > _MAX_DEPTH
            ):
                return False
        case _:
            return False
    if get_shape_key(logits.shape[1:]) != (column_count, 1):
        return False
    if count_elements(dense.inputs["x"].shape[:-1]) > _MAX_ROW_COUNT:
        return False
    # The kernel's panels are four vectors wide, with four bytes of the depth in each lane.
    padded_column_count = -(-target.count_vectors(column_count) // 4) * 4 * target.lane_count
    shapes = {"quantized": (-(-depth // 4) * 4, padded_column_count), "scales": (padded_column_count,)}
    copy = QUANTIZE_MATRIX({"weight": weight}, shapes, transposed=is_transposed)
    dense.replace_op(SCREENED_DENSE, {**dense.inputs, **copy.outputs})
    return True
