"""The product of a constant or fed SciPy sparse matrix and a dense tensor, as in a graph convolution."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..base.csr import convert_to_csr, is_sparse_matrix, is_spmatrix
from ..graph.dtypes import DType
from ..graph.nodes import Node, Op, Operand, Value, Values, format_error
from ..graph.op import OpKind
from ..graph.sizes import count_elements, is_ragged
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, create_value_error
from .casts import cast_to_int32
from .gather import one_hot
from .indices import arange
from .layout import collapse_to_3d, transpose


class _SparseOperands:
    """The sparse matrices of a trace.

    A transpose is among the leaves from the start, since an eager call reuses the compiled gradient, with
    its constants, for every trace of the same structure.
    """

    def __init__(self) -> None:
        self.transposes: dict[Value, Values] = {}  # by the leaf "values" of a matrix
        # By the `id` of the converted rows, which the entry keeps alive.
        self.inputs: dict[int, tuple[object, Values]] = {}
        self.fed: dict[Value, Values] = {}  # by the dense value that stands for a fed matrix

    def add_matrix(self, arrays: Sequence[Tensor]) -> Values:
        """Return the kernel's inputs for the compressed rows in `arrays`, which its transpose's follow."""
        inputs, transposed = _add_leaves(arrays[:3]), _add_leaves(arrays[3:])
        self.transposes |= {inputs["values"]: transposed, transposed["values"]: inputs}
        return inputs


def _differentiate_csr_matmul(node: Node, upstream: Values) -> Values:
    transposed = require_trace().get_context(_SparseOperands).transposes[node.inputs["values"]]
    return {"x": CSR_MATMUL.apply(node.inputs["x"].shape, {"x": upstream["y"], **transposed})}


# Multiplies each matrix of x, which is (matrices, depth, width), from the left.
CSR_MATMUL: Op = Op(
    "csr_matmul",
    OpKind.EMBEDDING,
    "x starts columns values",
    dtypes=dict.fromkeys(("starts", "columns"), DType.INT32),
    gradient=_differentiate_csr_matmul,
    joins_from=1,
)


def _add_leaves(arrays: Iterable[Tensor]) -> Values:
    starts, columns, values = map(convert_to_value, arrays)
    return {"starts": cast_to_int32(starts), "columns": cast_to_int32(columns), "values": values}


def _convert_to_inputs(name: str, matrix: object) -> tuple[Values, Values]:
    """Return the kernel's inputs for `matrix` and for its transpose."""
    operands = require_trace().get_context(_SparseOperands)
    if isinstance(matrix, Value):
        inputs = operands.fed[matrix]
    else:
        pair = convert_to_csr(format_error(name), matrix)
        if id(pair) not in operands.inputs:
            operands.inputs[id(pair)] = pair, operands.add_matrix([*pair[0], *pair[1]])
        inputs = operands.inputs[id(pair)][1]
    return inputs, operands.transposes[inputs["values"]]


class _FedMatrix(Value):
    """A sparse argument. It is made dense only for ops other than products and `T`."""

    __slots__ = ()

    @property
    def T(self) -> Value:
        operands = require_trace().get_context(_SparseOperands)
        return _create_dense_view(
            type(self), self.shape[::-1], operands.transposes[operands.fed[self]["values"]]
        )


def _create_checked_operator(name: str, *, allows_scalar: bool) -> Callable[[Operand, object], Value]:
    def apply_operator(matrix: Any, other: Any) -> Value:
        if allows_scalar and not convert_to_value(other).ndim:
            return Operand.operators[name](matrix, other)
        raise TypeError(
            f"an argument of shape {matrix.shape} is a scipy.sparse.spmatrix, whose * and ** are matrix "
            f"products in SciPy but would be elementwise here: use @ or ops.{name}, or pass a csr_array"
        )

    return apply_operator


class _FedSpmatrix(_FedMatrix):
    """An argument of one of SciPy's matrix classes, as opposed to its array classes."""

    __slots__ = ()
    __mul__ = __rmul__ = _create_checked_operator("multiply", allows_scalar=True)
    __pow__ = _create_checked_operator("power", allows_scalar=False)


def create_fed_matrix(matrix: Any, arrays: Sequence[Value]) -> Value:
    """Return the value that stands for the sparse `matrix`, whose rows the inputs `arrays` hold."""
    inputs = require_trace().get_context(_SparseOperands).add_matrix(arrays)
    return _create_dense_view(_FedSpmatrix if is_spmatrix(matrix) else _FedMatrix, matrix.shape, inputs)


def _create_dense_view(cls: type[_FedMatrix], shape: Any, inputs: Values) -> Value:
    operands, size = require_trace().get_context(_SparseOperands), min(shape)
    is_wide = shape[0] < shape[1]
    factor = operands.transposes[inputs["values"]] if is_wide else inputs
    identity = one_hot(arange(size), size).view((1, size, size))
    product = CSR_MATMUL.apply((1, max(shape), size), {"x": identity, **factor}).view((max(shape), size))
    matrix = cls(shape, base=transpose(product) if is_wide else product)
    operands.fed[matrix] = inputs
    return matrix


def is_sparse_operand(operand: object) -> bool:
    if isinstance(operand, Value):
        return operand in require_trace().get_context(_SparseOperands).fed
    return is_sparse_matrix(operand)


def multiply_with_sparse(left: Any, right: Any) -> Value:
    """Return `left @ right`, where one is a two-dimensional sparse matrix. The other is made dense."""
    is_left = is_sparse_operand(left)
    matrix, x = (
        (left, convert_to_value(right, "right")) if is_left else (right, convert_to_value(left, "left"))
    )
    axis = max(x.ndim - 2, 0) if is_left else x.ndim - 1
    row_count, depth = matrix.shape if is_left else matrix.shape[::-1]
    if not x.ndim or any(map(is_ragged, x.shape[axis:])) or x.shape[axis] != depth:
        shapes = (matrix.shape, x.shape) if is_left else (x.shape, matrix.shape)
        raise create_value_error(
            f"cannot multiply the shapes {shapes[0]} and {shapes[1]} of left and right: the contracted axes "
            "must have one size"
        )
    shape = (*x.shape[:axis], row_count, *x.shape[axis + 1 :])
    if is_left:
        outer, _, width = view = collapse_to_3d(x.shape, axis, axis + 1)
        inputs = {"x": x.view(view), **_convert_to_inputs("left", matrix)[0]}
        return CSR_MATMUL.apply((outer, row_count, width), inputs).view(shape)
    # The kernel is vectorized along the last axis, so x @ matrix is (matrix.T @ x.T).T.
    width = count_elements(x.shape[:-1])
    columns = transpose(x.view((width, depth))).view((1, depth, width))
    inputs = {"x": columns, **_convert_to_inputs("right", matrix)[1]}
    product = CSR_MATMUL.apply((1, row_count, width), inputs)
    return transpose(product.view((row_count, width))).view(shape)
