"""Sparse matrices, stored as a sequence of column indices and a sequence of values for each row."""

from ..graph.dim import allow_estimates
from ..graph.dtypes import DType
from ..graph.nodes import Op, Value
from ..graph.op import OpKind
from ..graph.sizes import count_elements
from .casts import cast_to_int32
from .embedding import EMBEDDING_SUMS

DENSIFY = Op("densify", OpKind.LAYOUT, "indices values", dtypes={"indices": DType.INT32}, is_exportable=False)

# Looking up, scaling and adding one row of weights is assumed to cost as much as this many rows of a GEMM.
_COST_PER_NONZERO = 12


def densify_rows(indices: Value, values: Value, columns: int) -> Value:
    """Return a dense matrix of width `columns` that has `values` at the column `indices` of each row."""
    inputs = {"indices": cast_to_int32(indices), "values": values.view((*values.shape, 1))}
    return DENSIFY.apply((values.shape[0], columns), inputs)


def multiply_sparse(x: Value, weight: Value) -> Value | None:
    """Return `x @ weight` from the nonzero values alone, or None unless `x` is sparse enough."""
    node = x.get_producer(DENSIFY)
    if node is None or x.shape != x.root.shape:
        return None
    indices, values = node.inputs["indices"], node.inputs["values"]
    with allow_estimates():
        if count_elements(indices.shape) * _COST_PER_NONZERO > count_elements(x.shape):
            return None
    inputs = {"tokens": indices, "scales": values, "weight": weight}
    return EMBEDDING_SUMS.apply((x.shape[0], weight.shape[1]), inputs)
