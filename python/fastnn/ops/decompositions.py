"""Restates the fused backward ops of normalization and attention in differentiable ops.

Only a higher-order gradient calls these functions, and it still takes the first-order values from the fused
kernels. Saved statistics are recomputed, since they depend on the inputs.
"""

from collections.abc import Sequence

import numpy as np

from ..graph.dim import Size, get_traced_value
from ..graph.nodes import Node, Value, Values
from ..graph.sizes import is_any_below, is_ragged
from .activations import SOFTMAX_GRADIENT, softmax
from .attention import ATTENTION_GRADIENT, DROPOUT_ATTENTION, DROPOUT_ATTENTION_GRADIENT
from .comparison import equal, where
from .elementwise import sqrt, stop_gradient
from .layout import slice_pad, transpose
from .matmul import multiply_matrices
from .normalization import INPUT_GRADIENT, LAYER_NORM_GRADIENT, MOMENTS, RMS_NORM_GRADIENT, WEIGHT_GRADIENT
from .reduction import create_filled, mean, sum
from .scan import CUMSUM

# Sequences of different lengths are padded to a multiple of this, so that one Program serves similar batches.
_PADDING_MULTIPLE = 8
# Its softmax is zero beside any other score, and unlike -infinity it is not NaN in a row of its own.
_MASKED_SCORE = -1e30


def _standardize_axes(
    x: Value, axes: Sequence[int], epsilon: float, *, is_centered: bool = True
) -> tuple[Value, Value]:
    """Return `x` standardized over `axes`, and its inverse standard deviation."""
    deviation = x - mean(x, axes, keepdims=True) if is_centered else x
    scale = 1 / sqrt(mean(deviation * deviation, axes, keepdims=True) + epsilon)
    return deviation * scale, scale


def _project_gradient(
    gradient: Value, standardized: Value, axes: Sequence[int], *, is_centered: bool = True
) -> Value:
    """Remove from `gradient` the components that only change the statistics over `axes`."""
    projected = gradient - standardized * mean(gradient * standardized, axes, keepdims=True)
    return projected - mean(gradient, axes, keepdims=True) if is_centered else projected


def _decompose_row_norm_gradient(node: Node) -> Values:
    x, upstream, forward = node.inputs["x"], node.inputs["upstream"], node.inputs["statistics"].node
    assert forward is not None
    is_centered, row_axes = node.op is LAYER_NORM_GRADIENT, range(x.ndim - 1)
    standardized, scale = _standardize_axes(x, [-1], forward.attributes["epsilon"], is_centered=is_centered)
    gradient = upstream * node.inputs["weight"]
    return {
        "x": _project_gradient(gradient, standardized, [-1], is_centered=is_centered) * scale,
        "weight": sum(upstream * standardized, row_axes),
        "bias": sum(upstream, row_axes),
    }


def _decompose_batch_norm_gradient(node: Node) -> Values:
    """Serves the gradient of the input and that of the parameters."""
    x, gradient, epsilon = node.inputs["x"], node.inputs["upstream"], node.attributes["epsilon"]
    axes, has_batch_statistics = range(x.ndim - 1), node.inputs["mean"].get_producer(MOMENTS) is not None
    if has_batch_statistics:
        standardized, scale = _standardize_axes(x, axes, epsilon)
    else:
        scale = 1 / sqrt(stop_gradient(node.inputs["variance"]) + epsilon)
        standardized = (x - stop_gradient(node.inputs["mean"])) * scale
    if node.op is WEIGHT_GRADIENT:
        return {"weight": sum(gradient * standardized, axes), "shift": sum(gradient, axes)}
    if has_batch_statistics:
        gradient = _project_gradient(gradient, standardized, axes)
    return {"y": gradient * (scale * node.inputs["weight"])}


def _compute_padded_length(length: Size) -> Size:
    """Return `length`, or for a ragged one a constant upper bound that a guard protects."""
    if not is_ragged(length):
        return length
    bound = int(np.max(np.asarray(get_traced_value(length))))
    bound += -bound % _PADDING_MULTIPLE
    exceeds_bound = is_any_below(bound, length)  # records the guard
    assert not exceeds_bound
    return bound


def _pad_sequences(x: Value) -> Value:
    return slice_pad(x, 1, 0, _compute_padded_length(x.shape[1])) if is_ragged(x.shape[1]) else x


def _count_remaining_steps(x: Value) -> Value:
    """Return the number of steps from each step of `x` to the end of its sequence, or 0 in the padding."""
    shape = (*x.shape[:2], 1)
    counts = _pad_sequences(CUMSUM.apply(shape, {"x": create_filled(shape, 1.0)}, reverse=True))
    return counts.view(counts.shape[:2])


def _create_attention_mask(node: Node) -> Value | None:
    """Return whether each padded query attends to each padded key, or None if all do."""
    query, key, mask = node.inputs["query"], node.inputs["key"], node.inputs.get("mask")
    if mask is not None and mask.ndim == 2:
        mask = _pad_sequences(mask)[:, None, None]
    elif mask is not None:
        for axis, length in ((2, query.shape[1]), (3, key.shape[1])):
            if is_ragged(length) and mask.shape[axis] != 1:
                mask = slice_pad(mask, axis, 0, _compute_padded_length(length))
    conditions = [] if mask is None else [mask > 0]
    if is_ragged(key.shape[1]) or node.attributes["causal"]:
        key_counts = _count_remaining_steps(key)[:, None, None]
        conditions.append(key_counts > 0)
        if node.attributes["causal"]:
            conditions.append(key_counts >= _count_remaining_steps(query)[:, None, :, None])
    while len(conditions) > 1:
        conditions.append(conditions.pop() & conditions.pop())
    return conditions[0] if conditions else None


def _compute_dropout_factors(node: Node, scores: Value) -> Value:
    """Return the factor that the fused kernel's dropout applies to each attention weight.

    The kernel draws it again: with equal scores and one-hot values, its outputs are the dropped weights.
    """
    batch_size, head_count, query_length, key_length = scores.shape
    zero_keys = create_filled((batch_size, key_length, 1, 1), 0.0)
    steps = _count_remaining_steps(zero_keys)
    inputs = {
        "query": create_filled((batch_size, query_length, head_count, 1), 0.0),
        "key": zero_keys,
        "value": equal(steps[:, :, None, None], steps[:, None, None]),
    }
    shape = (batch_size, query_length, head_count, key_length)
    weights = DROPOUT_ATTENTION.apply(shape, inputs, **{**node.attributes, "causal": False})
    rate: float = node.attributes["rate"]
    return (transpose(weights, (0, 2, 1, 3)) > 0) / (1 - rate)


def _split_key_heads(x: Value, key_head_count: Size) -> Value:
    """Return a matrix for each sequence and key head, with a row for each step of the heads that share it."""
    heads = transpose(_pad_sequences(x), (0, 2, 1, 3))
    batch_size, head_count, length, size = heads.shape
    return heads.view((batch_size * key_head_count, head_count // key_head_count * length, size))


def _merge_key_heads(matrices: Value, original: Value) -> Value:
    """The inverse of `_split_key_heads(original, ...)`."""
    batch_size, length, head_count, size = original.shape
    heads = matrices.view((batch_size, head_count, _compute_padded_length(length), size))
    merged = transpose(heads, (0, 2, 1, 3))
    return slice_pad(merged, 1, 0, length) if is_ragged(length) else merged


def _decompose_attention_gradient(node: Node) -> Values:
    """Unlike the fused kernel, this stores the weights of all pairs of a query and a key."""
    inputs, scale = node.inputs, node.attributes["scale"]
    query, key, value, upstream = (
        _split_key_heads(inputs[name], inputs["key"].shape[2])
        for name in ("query", "key", "value", "upstream")
    )
    query = query * scale
    batch_size, query_length, head_count, _ = inputs["query"].shape
    shape = (batch_size, head_count, _compute_padded_length(query_length), key.shape[1])
    matrix_shape = (*query.shape[:2], key.shape[1])
    scores = multiply_matrices(query, key, right_transposed=True).view(shape)
    if (mask := _create_attention_mask(node)) is None:
        weights = softmax(scores)
    else:
        weights = softmax(where(mask, scores, _MASKED_SCORE)) * mask
    dropped, weight_gradient = weights, multiply_matrices(upstream, value, right_transposed=True).view(shape)
    if node.op is DROPOUT_ATTENTION_GRADIENT:
        factors = _compute_dropout_factors(node, scores)
        dropped, weight_gradient = weights * factors, weight_gradient * factors
    operands = {"upstream": weight_gradient, "output": weights}
    score_gradient = SOFTMAX_GRADIENT.apply(shape, operands).view(matrix_shape)
    gradients = {
        "query": multiply_matrices(score_gradient, key) * scale,
        "key": multiply_matrices(score_gradient, query, left_transposed=True),
        "value": multiply_matrices(dropped.view(matrix_shape), upstream, left_transposed=True),
    }
    return {name: _merge_key_heads(gradient, inputs[name]) for name, gradient in gradients.items()}


def install_decompositions() -> None:
    """Set `Op.decompose` of the backward ops that this module restates."""
    LAYER_NORM_GRADIENT.decompose = RMS_NORM_GRADIENT.decompose = _decompose_row_norm_gradient
    WEIGHT_GRADIENT.decompose = INPUT_GRADIENT.decompose = _decompose_batch_norm_gradient
    ATTENTION_GRADIENT.decompose = DROPOUT_ATTENTION_GRADIENT.decompose = _decompose_attention_gradient
