"""Conversions between float32, which user code computes in, and the int32 of tokens, labels and indices.

Canonicalization removes most of them: it reads an input directly as int32, and cancels round trips.
"""

from ..graph.dtypes import DType
from ..graph.nodes import Op, Value
from ..graph.op import OpKind

# Rounds down. Both kernels raise for a value that float32 may have rounded, or would round.
CAST_TO_INT32 = Op(
    "cast_to_int32", OpKind.LAYOUT, "x", dtypes={"y": DType.INT32}, gradient=lambda *_: {}, joins_from=None
)
CAST_TO_FLOAT32 = Op(
    "cast_to_float32", OpKind.LAYOUT, "x", dtypes={"x": DType.INT32}, gradient=lambda *_: {}, joins_from=None
)


def cast_to_int32(x: Value) -> Value:
    return x if x.dtype is DType.INT32 else CAST_TO_INT32.apply(x.shape, {"x": x})


def cast_to_float32(x: Value) -> Value:
    return CAST_TO_FLOAT32.apply(x.shape, {"x": x})
