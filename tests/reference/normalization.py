"""Batch normalization in training mode, and group, layer and RMS normalization."""

import numpy as np

from .precision import wrap_float64_op

EPSILON = 1e-5


@wrap_float64_op
def batch_norm(x, weight, bias):
    """Normalize by the mean and biased variance over all axes but the last."""
    leading_axes = tuple(range(x.ndim - 1))
    standard_deviation = np.sqrt(x.var(leading_axes) + EPSILON)
    normalized = (x - x.mean(leading_axes)) / standard_deviation

    def backward(upstream):
        mean_term = upstream.mean(leading_axes)
        variance_term = normalized * (upstream * normalized).mean(leading_axes)
        d_x = weight / standard_deviation * (upstream - mean_term - variance_term)
        return d_x, (upstream * normalized).sum(leading_axes), upstream.sum(leading_axes)

    return normalized * weight + bias, backward


@wrap_float64_op
def rms_norm(x, weight, *, epsilon=1e-6):
    """Normalize by the root mean square over the last axis."""
    root_mean_square = np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)
    normalized = x / root_mean_square

    def backward(upstream):
        scaled = upstream * weight
        d_x = (scaled - normalized * (scaled * normalized).mean(-1, keepdims=True)) / root_mean_square
        return d_x, (upstream * normalized).sum(tuple(range(x.ndim - 1)))

    return normalized * weight, backward


@wrap_float64_op
def layer_norm(x, weight, bias, *, epsilon=EPSILON):
    """The RMS norm of the centered rows, plus `bias`."""
    y, rms_backward = rms_norm(x - x.mean(-1, keepdims=True), weight, epsilon=epsilon)

    def backward(upstream):
        d_centered, d_weight = rms_backward(upstream)
        return (
            d_centered - d_centered.mean(-1, keepdims=True),
            d_weight,
            upstream.sum(tuple(range(x.ndim - 1))),
        )

    return y + bias, backward


@wrap_float64_op
def group_norm(x, weight, bias, *, group_count, epsilon=EPSILON):
    """Normalize each row over all positions and each group of consecutive channels."""

    def average_groups(values):
        groups = values.reshape(len(x), -1, group_count, x.shape[-1] // group_count)
        return np.broadcast_to(groups.mean((1, 3), keepdims=True), groups.shape).reshape(x.shape)

    centered = x - average_groups(x)
    standard_deviation = np.sqrt(average_groups(centered**2) + epsilon)
    normalized = centered / standard_deviation

    def backward(upstream):
        scaled, leading_axes = upstream * weight, tuple(range(x.ndim - 1))
        d_x = scaled - average_groups(scaled) - normalized * average_groups(scaled * normalized)
        return d_x / standard_deviation, (upstream * normalized).sum(leading_axes), upstream.sum(leading_axes)

    return normalized * weight + bias, backward
