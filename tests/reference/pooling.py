"""Pooling of x (N, *space, C), defined as global pooling of each window clipped to the bounds of x.

`size` and `stride` hold one integer per axis, `padding` one (before, after) pair per axis. Padding is
excluded from maxima and averages, so every window must contain at least one element of x.
"""

import numpy as np

from .precision import wrap_float64_op


@wrap_float64_op
def global_max_pool(x):
    """NaN propagates. The gradient goes to the first maximum, or NaN, in row-major order."""
    flattened = x.reshape(len(x), -1, x.shape[-1])

    def backward(upstream):
        d_flattened = np.zeros_like(flattened)
        np.put_along_axis(d_flattened, flattened.argmax(1, keepdims=True), upstream[:, None], axis=1)
        return (d_flattened.reshape(x.shape),)

    return flattened.max(1), backward


@wrap_float64_op
def global_avg_pool(x):
    spatial_axes = tuple(range(1, x.ndim - 1))
    weights = np.ones_like(x) / np.prod(x.shape[1:-1])
    return x.mean(spatial_axes), lambda upstream: (weights * np.expand_dims(upstream, spatial_axes),)


@wrap_float64_op
def max_pool(x, *, size, stride, padding):
    return _pool_windows(global_max_pool, x, size, stride, padding)


@wrap_float64_op
def avg_pool(x, *, size, stride, padding):
    return _pool_windows(global_avg_pool, x, size, stride, padding)


def _pool_windows(reduce_window, x, size, stride, padding):
    window_slices = [
        _compute_window_slices(*axis) for axis in zip(x.shape[1:-1], size, stride, padding, strict=True)
    ]
    y = np.zeros((len(x), *map(len, window_slices), x.shape[-1]))
    windows = []
    for position in np.ndindex(y.shape[1:-1]):
        x_index = (
            slice(None),
            *(axis_slices[i] for axis_slices, i in zip(window_slices, position, strict=True)),
        )
        y_index = (slice(None), *position)
        y[y_index], window_backward = reduce_window(x[x_index])
        windows.append((x_index, y_index, window_backward))

    def backward(upstream):
        d_x = np.zeros_like(x)
        for x_index, y_index, window_backward in windows:
            d_x[x_index] += window_backward(upstream[y_index])[0]
        return (d_x,)

    return y, backward


def _compute_window_slices(length, size, stride, padding):
    """Return the slice that each window covers along one axis."""
    before, after = padding
    assert max(before, after) < size, f"padding is {padding}, expected less than the window size {size}"
    starts = range(-before, length + after - size + 1, stride)
    return [slice(max(start, 0), start + size) for start in starts]
