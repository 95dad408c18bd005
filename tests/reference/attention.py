"""Scaled dot-product attention on (batch, length, heads, size) arrays."""

import numpy as np

from .precision import wrap_float64_op


@wrap_float64_op
def attention(query, key, value, *, causal=False, mask=True, scale=None, dropout_factors=1.0):
    """`mask` and `dropout_factors` broadcast to (batch, heads, query length, key length)."""
    query_length, head_count, size = query.shape[1:]
    key_length, key_head_count = key.shape[1:3]
    scale = size**-0.5 if scale is None else scale
    query = query.swapaxes(1, 2)
    key, value = (np.repeat(x, head_count // key_head_count, 2).swapaxes(1, 2) for x in (key, value))
    allowed = np.not_equal(mask, 0)
    if causal:
        allowed = allowed & np.tri(query_length, key_length, key_length - query_length, bool)
    scores = np.where(allowed, scale * query @ key.mT, -1e300)
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    weights = allowed * exponentials / exponentials.sum(-1, keepdims=True)

    def sum_groups(gradient):
        return gradient.reshape(len(gradient), key_head_count, -1, *gradient.shape[2:]).sum(2).swapaxes(1, 2)

    def backward(upstream):
        upstream = upstream.swapaxes(1, 2)
        d_weights = dropout_factors * (upstream @ value.mT)
        d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        d_value = (dropout_factors * weights).mT @ upstream
        return (d_scores @ key).swapaxes(1, 2), sum_groups(d_scores.mT @ query), sum_groups(d_value)

    return (dropout_factors * weights @ value).swapaxes(1, 2), backward
