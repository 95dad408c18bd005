"""Activations. All are elementwise except softmax, which normalizes over the last axis."""

import numpy as np
from scipy.special import ndtr

from .precision import wrap_float64_op


@wrap_float64_op
def relu(x):
    """NaN propagates. The gradient is zero unless x > 0."""
    return np.maximum(x, 0), lambda upstream: (np.where(x > 0, upstream, 0.0),)


@wrap_float64_op
def sigmoid(x):
    y = np.exp(-np.logaddexp(0, -x))  # 1 / (1 + exp(-x)), without overflow
    return y, lambda upstream: (upstream * y * (1 - y),)


@wrap_float64_op
def tanh(x):
    y = np.tanh(x)
    return y, lambda upstream: (upstream * (1 - y**2),)


@wrap_float64_op
def softmax(x):
    y = np.exp(log_softmax(x))
    return y, lambda upstream: (y * (upstream - (upstream * y).sum(-1, keepdims=True)),)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _apply_gate(x, gate, gate_derivative):
    return x * gate, lambda upstream: (upstream * (gate + x * gate_derivative),)


@wrap_float64_op
def gelu(x):
    return _apply_gate(x, ndtr(x), np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi))


@wrap_float64_op
def gelu_tanh(x):
    scale = np.sqrt(2 / np.pi)
    t = np.tanh(scale * (x + 0.044715 * x**3))
    return _apply_gate(x, (1 + t) / 2, (1 - t**2) / 2 * scale * (1 + 3 * 0.044715 * x**2))


@wrap_float64_op
def silu(x):
    gate, _ = sigmoid(x)
    return _apply_gate(x, gate, gate * (1 - gate))


@wrap_float64_op
def hard_swish(x):
    return _apply_gate(x, np.clip(x / 6 + 0.5, 0, 1), (abs(x) < 3) / 6)
