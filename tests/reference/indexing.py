"""Indexing, segment reductions, logsumexp and Einstein summation."""

import numpy as np


def select_elements(function, x):
    """Any `function` that only copies elements of `x`, as NumPy's indexing does."""
    sources = function(np.arange(x.size).reshape(x.shape))
    return np.float64(x).ravel()[sources], lambda upstream: (
        np.bincount(np.ravel(sources), np.ravel(upstream), x.size).reshape(x.shape),
    )


def add_to_elements(function, x, updates):
    """Add `updates` to the elements of `x` that `function` selects."""
    (sums,) = select_elements(function, x)[1](updates)
    return x + sums, lambda upstream: (upstream, function(upstream))


def top_k(x, k, axis=-1, mode="largest"):
    indices = np.argsort(-x if mode == "largest" else x, axis, kind="stable").take(range(k), axis)
    return select_elements(lambda array: np.take_along_axis(array, indices, axis), x)


def reduce_segments(x, ids, segment_count, reduction):
    """Each result is a weighted sum of its rows, and the weights are also the derivatives."""
    weights = np.zeros(x.shape)
    for segment in np.unique(ids):
        rows = np.float64(x[ids == segment])
        if reduction == "max":
            weights[ids == segment] = (np.arange(len(rows)) == rows.argmax(0)[..., None]).transpose(
                -1, *range(rows.ndim - 1)
            )
        else:
            weights[ids == segment] = 1 / len(rows) if reduction == "mean" else 1
    y = np.zeros((segment_count, *x.shape[ids.ndim :]))
    np.add.at(y, ids, weights * x)
    return y, lambda upstream: (weights * upstream[ids],)


def logsumexp(x, axis=None):
    y = np.logaddexp.reduce(np.float64(x), axis, keepdims=True)
    return y.squeeze(axis), lambda upstream: (np.exp(x - y) * np.reshape(upstream, y.shape),)


def einsum(subscripts, *operands):
    """The result is linear in each operand, so a derivative is the result for a one-hot operand."""
    operands = [np.float64(operand) for operand in operands]

    def compute_gradient(position, upstream):
        shape = operands[position].shape
        return np.reshape(
            [
                np.sum(
                    np.einsum(
                        subscripts, *operands[:position], unit.reshape(shape), *operands[position + 1 :]
                    )
                    * upstream
                )
                for unit in np.eye(operands[position].size)
            ],
            shape,
        )

    return np.einsum(subscripts, *operands), lambda upstream: tuple(
        compute_gradient(position, upstream) for position in range(len(operands))
    )
