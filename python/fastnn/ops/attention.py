"""Scaled dot-product attention."""

import math

import numpy as np

from ..base.arguments import validate_float
from ..graph.dim import Dim, Size, get_expression
from ..graph.nodes import InternalOp, Node, Op, Value, Values
from ..graph.op import OpKind
from ..graph.sizes import RAGGED_ADVICE, Shape, describe_length_mismatch, has_ragged_rows
from .calling import Tensor, convert_to_value, create_value_error, operation
from .random import allocate_stream

_MASK_LAYOUT = "(batch, heads, query length, key length)"


def _differentiate_attention(node: Node, upstream: Values) -> Values:
    op = ATTENTION_GRADIENT if node.op is ATTENTION else DROPOUT_ATTENTION_GRADIENT
    shapes = {name: node.inputs[name].shape for name in ("query", "key", "value")}
    return op({"upstream": upstream["y"], **node.inputs, **node.outputs}, shapes, **node.attributes).outputs


def _define_attention_ops(name: str, kind: OpKind, attributes: str) -> tuple[Op, Op]:
    """Return a forward op and its gradient op."""
    inputs = "query key value mask?"
    forward = Op(
        name,
        kind,
        inputs,
        "y statistics?",
        attributes,
        kernel="attention",
        gradient=_differentiate_attention,
        joins_from=1,
        is_exportable=kind is not OpKind.RANDOM,
    )
    return forward, InternalOp(
        f"{name}_gradient",
        kind,
        f"upstream y statistics {inputs}",
        "query? key? value?",
        attributes,
        kernel="attention_gradient",
    )


ATTENTION, ATTENTION_GRADIENT = _define_attention_ops("attention", OpKind.ATTENTION, "causal scale")
# These are separate ops, so that only nodes with dropout are volatile.
DROPOUT_ATTENTION, DROPOUT_ATTENTION_GRADIENT = _define_attention_ops(
    "dropout_attention", OpKind.RANDOM, "causal scale rate stream"
)


def _convert_to_heads(name: str, operand: Tensor) -> Value:
    value = convert_to_value(operand, name)
    if value.ndim != 4:
        raise create_value_error(
            f"{name} must have the shape (batch, length, heads, size), got {value.shape}"
        )
    return value


def _validate_shapes(query: Shape, key: Shape, value: Shape) -> None:
    if key[:3] != value[:3]:
        raise create_value_error(
            f"key and value must have the same batch size, length and head count, got the shapes {key} and "
            f"{value}{describe_length_mismatch(key, value) if key[0] == value[0] else ''}"
        )
    if query[0] != key[0] or query[3] != key[3]:
        raise create_value_error(
            f"query and key must have the same batch size and head size, got the shapes {query} and {key}"
        )
    if query[2] % key[2] != 0:
        raise create_value_error(
            f"the head count of key must divide that of query, got {key[2]} and {query[2]} in the shapes "
            f"{key} and {query}"
        )


def _is_same_symbol(left: Size, right: Size) -> bool:
    return isinstance(left, Dim) and get_expression(left) == get_expression(right)


def _has_batch_axis(mask: Shape, scores: Shape) -> bool:
    """Return whether the first of a mask's 2 or 3 axes is the batch, and not the axis that NumPy aligns."""
    size, batch_size, aligned_size = mask[0], scores[0], scores[-len(mask)]
    if _is_same_symbol(size, batch_size) or has_ragged_rows(mask):
        return True
    if isinstance(batch_size, Dim) or size != batch_size or size == 1:
        return False
    if size == aligned_size:
        axis_name, index = ("queries", "[:, None, None]") if len(mask) == 2 else ("heads", "[:, None]")
        raise create_value_error(
            f"mask has the ambiguous shape {mask}: its first axis may be the batch or the {axis_name}. Pass "
            f"mask{index} for the batch, or mask[{', '.join(['None'] * (4 - len(mask)))}] for the {axis_name}"
        )
    return True


def _convert_mask(operand: Tensor, scores: Shape) -> Value:
    """Return a mask with 4 axes that broadcasts to `scores`, or a ragged one with a value for each key."""
    mask = convert_to_value(operand, "mask")
    shape = mask.shape
    has_batch_axis = mask.ndim in (2, 3) and _has_batch_axis(shape, scores)
    padding = (1,) * (4 - mask.ndim)
    expanded = (shape[0], *padding, *shape[1:]) if has_batch_axis else (*padding, *shape)
    if has_ragged_rows(shape):
        if shape != (scores[0], scores[3]):
            raise create_value_error(
                f"a mask of sequences of different lengths must have the shape (batch, key length) = "
                f"{(scores[0], scores[3])}, got {shape}. {RAGGED_ADVICE}"
            )
        return mask
    if mask.ndim > 4 or any(
        (isinstance(size, Dim) or size != 1) and size != expected and size != 1
        for size, expected in zip(expanded, scores, strict=True)
    ):
        raise create_value_error(f"mask must broadcast to {_MASK_LAYOUT} = {scores}, got the shape {shape}")
    return mask.view(expanded)


@operation
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Value:
    """`softmax(scale * query @ key.T) @ value` for each head, in memory that is linear in the lengths.

    Args:
        query: (batch, query length, heads, size).
        key: (batch, key length, key heads, size). The key head count divides the query's, and consecutive
            query heads share one key head.
        value: (batch, key length, key heads, value size).
        causal: Whether query `i` attends only to the keys up to `i + key length - query length`. The last
            query is thus aligned with the last key.
        mask: True or positive where a query attends to a key, and zero elsewhere. It broadcasts to (batch,
            heads, query length, key length), or is (batch, key length) or (batch, query length, key length).
            A negative value, as in an additive mask, is an error. A query with no key returns zeros.
        scale: Defaults to `size ** -0.5`.
        dropout: The probability of zeroing each attention weight in training.

    Returns:
        (batch, query length, heads, value size).
    """
    queries, keys, values = (
        _convert_to_heads("query", query),
        _convert_to_heads("key", key),
        _convert_to_heads("value", value),
    )
    _validate_shapes(queries.shape, keys.shape, values.shape)
    if not isinstance(causal, bool | np.bool):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    batch_size, query_length, head_count, size = queries.shape
    scores_shape = (batch_size, head_count, query_length, keys.shape[1])
    allowed = None if mask is None else _convert_mask(mask, scores_shape)
    factor = 1 / math.sqrt(size) if scale is None else validate_float("scale", scale)
    rate = validate_float("dropout", dropout, 0, 1)
    stream = allocate_stream(None)
    attributes = {"causal": bool(causal), "scale": factor}
    inputs = {"query": queries, "key": keys, "value": values, "mask": allowed}
    shapes = {"y": (*queries.shape[:3], values.shape[3]), "statistics": (*queries.shape[:3], 2)}
    if rate and stream:
        return DROPOUT_ATTENTION(inputs, shapes, **attributes, rate=rate, stream=stream).outputs["y"]
    return ATTENTION(inputs, shapes, **attributes).outputs["y"]
