"""Position encodings of (rows, steps, features)."""

import numpy as np


def _compute_angles(length, width, base):
    return np.arange(length)[:, None] / base ** (np.arange(0, width, 2) / width)


def learned_positions(x, weight):
    def backward(upstream):
        return upstream, np.pad(upstream.sum(0), [(0, len(weight) - x.shape[1]), (0, 0)])

    return x + weight[: x.shape[1]], backward


def sinusoidal_positions(x, base=10000.0):
    angles = _compute_angles(*x.shape[1:], base)
    table = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(len(angles), -1)
    return x + table[:, : x.shape[2]], lambda upstream: (upstream,)


def rotary_positions(x, base=10000.0):
    """Multiply the complex numbers `first half + i * second half`. `x` may have an axis of heads."""
    factors = np.exp(1j * _compute_angles(x.shape[1], x.shape[-1], base))
    factors = factors[:, None] if x.ndim == 4 else factors

    def rotate_pairs(values, factors):
        real, imaginary = np.split(values.astype(np.float64), 2, -1)
        products = (real + 1j * imaginary) * factors
        return np.concatenate([products.real, products.imag], -1)

    return rotate_pairs(x, factors), lambda upstream: (rotate_pairs(upstream, factors.conj()),)
