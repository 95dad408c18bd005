"""Matrix multiplication, also of batches of matrices."""

from ..graph.evaluation import RAGGED_ADVICE
from ..graph.nodes import Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import count_elements, has_ragged_rows
from .calling import Tensor, convert_to_value, create_value_error, operation
from .csr_matmul import is_sparse_operand, multiply_with_sparse
from .dense import dense
from .reduction import broadcast_value, compute_broadcast_shape


def multiply_matrices(
    left: Value, right: Value, *, left_transposed: bool = False, right_transposed: bool = False
) -> Value:
    """Multiply two tensors of the shape (matrices, rows, columns), either of which may be read transposed."""
    shape = (
        left.shape[0],
        left.shape[2 if left_transposed else 1],
        right.shape[1 if right_transposed else 2],
    )
    flags = {"left_transposed": left_transposed, "right_transposed": right_transposed}
    return MATMUL_GRADIENT.apply(
        shape, {"left": left, "right": right}, **{name: True for name, flag in flags.items() if flag}
    )


def _differentiate_matmul(node: Node, upstream: Values) -> Values:
    left, right, gradient = node.inputs["left"], node.inputs["right"], upstream["y"]
    is_left_transposed = node.attributes.get("left_transposed", False)
    is_right_transposed = node.attributes.get("right_transposed", False)
    return {
        "left": multiply_matrices(right, gradient, left_transposed=is_right_transposed, right_transposed=True)
        if is_left_transposed
        else multiply_matrices(gradient, right, right_transposed=not is_right_transposed),
        "right": multiply_matrices(gradient, left, left_transposed=True, right_transposed=is_left_transposed)
        if is_right_transposed
        else multiply_matrices(left, gradient, left_transposed=not is_left_transposed),
    }


MATMUL = Op("matmul", OpKind.LINEAR, "left right", gradient=_differentiate_matmul, joins_from=1)
MATMUL_GRADIENT: Op = Op(
    "matmul_gradient",
    OpKind.LINEAR,
    "left right",
    attributes="left_transposed? right_transposed?",
    kernel="matmul",
    gradient=_differentiate_matmul,
)


@operation
def matmul(left: Tensor, right: Tensor) -> Value:
    """`left @ right`, as in NumPy: over the last two axes, with the others broadcast.

    One operand may be a SciPy sparse matrix, which is a constant.
    """
    if is_sparse_operand(left) or is_sparse_operand(right):
        return multiply_with_sparse(left, right)
    first, second = convert_to_value(left, "left"), convert_to_value(right, "right")
    if min(first.ndim, second.ndim) < 1 or first.shape[-1] != second.shape[-min(second.ndim, 2)]:
        raise create_value_error(
            f"cannot multiply the shapes {first.shape} and {second.shape} of left and right: "
            "the contracted axes must have one size"
        )
    if second.ndim <= 2 and not has_ragged_rows(second.shape):
        matrix = second.view((second.shape[0], count_elements(second.shape[1:])))
        result = dense(first, matrix)
        return result.view(first.shape[:-1] + second.shape[1:])
    if has_ragged_rows(first.shape) or has_ragged_rows(second.shape):
        raise create_value_error(
            f"sequences of different lengths multiply only by one matrix, got the shapes "
            f"{first.shape} and {second.shape}. {RAGGED_ADVICE}"
        )
    row_shape = first.shape[-2:-1]
    first = first.view((*first.shape[:-2], count_elements(row_shape), first.shape[-1]))
    batch_shape = compute_broadcast_shape([first.shape[:-2], second.shape[:-2]])
    operands = {
        name: broadcast_value(value, batch_shape + value.shape[-2:]).view(
            (count_elements(batch_shape), *value.shape[-2:])
        )
        for name, value in (("left", first), ("right", second))
    }
    result = MATMUL.apply(
        (count_elements(batch_shape), count_elements(row_shape), second.shape[-1]), operands
    )
    return result.view((*batch_shape, *row_shape, second.shape[-1]))
