"""Losses: the weighted mean over rows, a row being the last axis of the first argument.

`weights` has that argument's shape without its last axis, and a sum above zero.
"""

import numpy as np

from .activations import log_softmax, sigmoid
from .precision import wrap_float64_op


@wrap_float64_op
def cross_entropy(logits, targets, weights=None):
    """`targets` holds one label per row, or class probabilities in the shape of `logits`."""
    if targets.shape != logits.shape:
        targets = np.eye(logits.shape[-1])[targets]
    log_probabilities = log_softmax(logits)
    d_rows = np.exp(log_probabilities) * targets.sum(-1, keepdims=True) - targets
    return _compute_weighted_mean(-(targets * log_probabilities).sum(-1), d_rows, weights)


@wrap_float64_op
def binary_cross_entropy(logits, targets, weights=None):
    assert targets.shape == logits.shape
    losses = targets * np.logaddexp(0, -logits) + (1 - targets) * np.logaddexp(0, logits)
    probabilities, _ = sigmoid(logits)
    return _compute_weighted_mean(losses.mean(-1), (probabilities - targets) / logits.shape[-1], weights)


@wrap_float64_op
def mse(outputs, targets, weights=None):
    assert targets.shape == outputs.shape
    errors = outputs - targets
    return _compute_weighted_mean((errors**2).mean(-1), 2 * errors / outputs.shape[-1], weights)


def _compute_weighted_mean(row_losses, d_rows, weights):
    """Return the weighted mean of `row_losses`, and its backward function from the gradients `d_rows`."""
    if weights is None:
        weights = np.ones_like(row_losses)
    assert weights.shape == row_losses.shape
    normalized_weights = weights / weights.sum()
    return (normalized_weights * row_losses).sum(), lambda upstream=1.0: (
        upstream * normalized_weights[..., None] * d_rows,
    )
