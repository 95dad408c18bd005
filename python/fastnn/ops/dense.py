"""The matrix multiplication of the last axis by a weight matrix."""

from collections.abc import Callable

from ..graph.differentiate import is_captured
from ..graph.dim import Size, allow_estimates
from ..graph.dtypes import Precision
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import Shape, count_elements, get_shape_key
from ..graph.target import Target
from ..graph.trace import require_trace
from .calling import Tensor, convert_bias, convert_to_value, create_value_error, operation
from .csr_matmul import is_sparse_operand, multiply_with_sparse
from .embedding import EMBEDDING, look_up_rows
from .layout import TRANSPOSE
from .reduction import broadcast_value, sum
from .sparse import multiply_sparse


def _differentiate_weight_gradient(node: Node, upstream: Values) -> Values:
    x, gradient = node.inputs["x"], node.inputs["upstream"]
    if (weight := upstream.get("weight")) is None:
        return {"upstream": broadcast_value(upstream["bias"], gradient.shape)}
    return {
        "x": DENSE.apply(x.shape, {"x": gradient, "weight": weight}, transposed=True),
        "upstream": DENSE.apply(gradient.shape, {"x": x, **upstream}, transposed=False),
    }


PACK_MATRIX = InternalOp("pack_matrix", OpKind.LAYOUT, "weight", "packed", "transposed")
DENSE_WEIGHT_GRADIENT: Op = InternalOp(
    "dense_weight_gradient",
    OpKind.LINEAR,
    "x upstream",
    "weight bias?",
    "sparse?",
    gradient=_differentiate_weight_gradient,
    has_sinks=True,
)


def compute_packed_shape(node: Node, target: Target, depth: Size, column_count: int) -> Shape:
    """Return the shape of a packed matrix for `node`. In bfloat16, each of its rows interleaves two."""
    row_size = target.count_packed_columns(column_count)
    if node.fused.precision is Precision.BFLOAT16:
        return (depth + 1) // 2, 2 * row_size
    return depth, row_size


def pack_weight(node: Node, op: Op, shape: Shape, **attributes: object) -> None:
    """Replace the input "weight" of `node` by "packed", which `op` computes in the node's precision."""
    inputs = dict(node.inputs)
    packing = op({"weight": inputs.pop("weight")}, {"packed": shape}, **attributes)
    if node.fused.precision is not Precision.FLOAT32:
        packing.fused = packing.fused._replace(precision=node.fused.precision)
        packing.outputs = {"packed": Value(shape, packing, dtype=node.fused.precision.packed_dtype)}
    node.inputs = inputs | dict(packing.outputs)


def pack_matrix(node: Node, target: Target, *, transposed: bool) -> None:
    depth, column_count = node.inputs["weight"].shape[:: -1 if transposed else 1]
    shape = compute_packed_shape(node, target, depth, int(column_count))
    pack_weight(node, PACK_MATRIX, shape, transposed=transposed)


def compute_weight_gradients(x: Value, upstream: Value) -> Values:
    """Return the gradients of "weight" and "bias" in `x @ weight + bias`."""
    shapes = {"weight": (x.shape[-1], upstream.shape[-1]), "bias": upstream.shape[-1:]}
    return DENSE_WEIGHT_GRADIENT({"x": x, "upstream": upstream}, shapes).outputs


def _differentiate_dense(node: Node, upstream: Values) -> Values:
    x, transposed = node.inputs["x"], node.attributes["transposed"]
    inputs = {"x": upstream["y"], "weight": node.inputs["weight"]}
    x_gradient = DENSE.apply(x.shape, inputs, transposed=not transposed)
    if not transposed:
        return {"x": x_gradient, **compute_weight_gradients(x, upstream["y"])}
    bias_gradient = sum(upstream["y"], range(x.ndim - 1))
    return {
        "x": x_gradient,
        "weight": compute_weight_gradients(upstream["y"], x)["weight"],
        "bias": bias_gradient,
    }


def _lower_dense(node: Node, target: Target, is_constant: Callable[[Value], bool]) -> None:
    # The kernel packs weights that change at every step by itself, a block at a time, in cache.
    if is_constant(node.inputs["weight"]):
        pack_matrix(node, target, transposed=node.attributes["transposed"])


DENSE: Op = Op(
    "dense",
    OpKind.LINEAR,
    "x weight|packed bias?",
    attributes="transposed sparse?",
    gradient=_differentiate_dense,
    lower=_lower_dense,
    has_epilogue=True,
    joins_from=-1,
)


def apply_dense_transposed(x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    """Return `x @ weight.T + bias`, without copying `weight`."""
    matrix = convert_to_value(weight, "weight")
    inputs = {"x": x, "weight": matrix, "bias": convert_bias(bias, matrix.shape[:1])}
    return DENSE.apply((*x.shape[:-1], matrix.shape[0]), inputs, transposed=True)


@operation
def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value:
    """`x @ weight + bias`: (..., inputs) by (inputs, outputs) to (..., outputs)."""
    value, matrix = convert_to_value(x), convert_to_value(weight, "weight")
    if matrix.ndim != 2:
        raise create_value_error(f"weight must have the shape (inputs, outputs), got {matrix.shape}")
    if value.shape[-1:] != matrix.shape[:1]:
        raise create_value_error(
            f"expected {matrix.shape[0]} features on the last axis of x, got the shape {value.shape}"
        )
    lookup = value.get_producer(EMBEDDING)
    if lookup is not None and not is_captured(lookup) and _should_multiply_table(lookup, value):
        return look_up_rows(lookup.inputs["tokens"], dense(lookup.inputs["weight"], matrix, bias))
    bias_value = convert_bias(bias, matrix.shape[1:])
    product = (multiply_with_sparse if is_sparse_operand(value) else multiply_sparse)(value, matrix)
    if product is not None:
        return product if bias_value is None else product + bias_value
    if (source := _find_transposed_source(matrix)) is not None:
        return apply_dense_transposed(value, source, bias_value)
    inputs = {"x": value, "weight": matrix, "bias": bias_value}
    return DENSE.apply((*value.shape[:-1], matrix.shape[1]), inputs, transposed=False)


def _find_transposed_source(matrix: Value) -> Value | None:
    """Return `source` if `matrix` is `source.T`, as the weight of an output layer tied to an embedding is."""
    transpose = matrix.get_producer(TRANSPOSE)
    if transpose is None or is_captured(transpose):
        return None
    if get_shape_key(transpose.outputs["y"].shape) != get_shape_key(matrix.shape):
        return None
    return transpose.inputs["x"]


def _should_multiply_table(lookup: Node, x: Value) -> bool:
    """With a small vocabulary, it is cheaper to multiply each embedding once and look up the results."""
    if require_trace().options.is_shape_only or lookup.outputs["y"].shape != x.shape:
        return False
    table = require_trace().find_parameter(lookup.inputs["weight"].root)
    if table is not None and table.is_sparse:  # its update needs the gradient of the lookup itself
        return False
    vocabulary_size, embedding_size = lookup.inputs["weight"].shape
    with allow_estimates():
        return 2 * vocabulary_size <= count_elements(lookup.inputs["tokens"].shape) and embedding_size >= 8
