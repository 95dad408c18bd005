"""Embedding lookup."""

from ..graph.dtypes import DType
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.trace import require_trace
from .calling import Tensor, convert_to_value, create_value_error, operation
from .casts import cast_to_int32

_DTYPES = {"tokens": DType.INT32}


def _differentiate_embedding_gradient(node: Node, upstream: Values) -> Values:
    inputs = {"tokens": node.inputs["tokens"], "scales": node.inputs.get("scales"), **upstream}
    op = EMBEDDING_SUMS if "scales" in node.inputs else EMBEDDING
    return {"upstream": op.apply(node.inputs["upstream"].shape, inputs)}


EMBEDDING_GRADIENT: Op = InternalOp(
    "embedding_gradient",
    OpKind.EMBEDDING,
    "tokens upstream scales? addend?",
    "weight",
    "vocabulary",
    dtypes=_DTYPES,
    gradient=_differentiate_embedding_gradient,
    overwrites={"weight": ("addend",)},
    has_sinks=True,
)


def _differentiate_embedding(node: Node, upstream: Values) -> Values:
    shape = node.inputs["weight"].shape
    inputs = {"tokens": node.inputs["tokens"], "upstream": upstream["y"], "scales": node.inputs.get("scales")}
    return EMBEDDING_GRADIENT(inputs, {"weight": shape}, vocabulary=shape[0]).outputs


EMBEDDING = Op(
    "embedding",
    OpKind.EMBEDDING,
    "tokens weight",
    dtypes=_DTYPES,
    gradient=_differentiate_embedding,
    joins_from=None,
)
# For each row, the sum of the embeddings of its tokens, weighted by `scales`.
EMBEDDING_SUMS = Op(
    "embedding_sums",
    OpKind.EMBEDDING,
    "tokens scales weight",
    dtypes=_DTYPES,
    gradient=_differentiate_embedding,
    is_exportable=False,
)


def look_up_rows(indices: Value, table: Value) -> Value:
    """Return `table[indices]`. Unlike `embedding`, it adds no constraint on the inputs."""
    return EMBEDDING.apply(
        (*indices.shape, table.shape[1]), {"tokens": cast_to_int32(indices), "weight": table}
    )


@operation
def embedding(tokens: Tensor, weight: Tensor) -> Value:
    """`weight[tokens]`: integers of any shape and a (vocabulary, size) table to (..., size)."""
    indices, table = convert_to_value(tokens, "tokens"), convert_to_value(weight, "weight")
    if table.ndim != 2:
        raise create_value_error(f"weight must have the shape (vocabulary, size), got {table.shape}")
    require_trace().constrain_indices(indices, int(table.shape[0]), "tokens")
    return look_up_rows(indices, table)
