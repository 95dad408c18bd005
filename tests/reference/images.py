"""Bilinear resizing and constant padding of channels-last images."""

import numpy as np

from .precision import wrap_float64_op


def _create_interpolation_matrix(length, resized_length, align_corners):
    positions = (
        np.linspace(0, length - 1, resized_length)
        if align_corners
        else (np.arange(resized_length) + 0.5) * length / resized_length - 0.5
    )
    return np.maximum(1 - abs(positions.clip(0, length - 1)[:, None] - np.arange(length)), 0)


@wrap_float64_op
def resize(x, *, size, align_corners=False):
    rows, columns = (
        _create_interpolation_matrix(x.shape[1 + axis], size[axis], align_corners) for axis in (0, 1)
    )
    return (
        np.einsum("ia,jb,nabc->nijc", rows, columns, x, optimize=True),
        lambda upstream: (np.einsum("ia,jb,nijc->nabc", rows, columns, upstream, optimize=True),),
    )


@wrap_float64_op
def pad(x, *, padding, value=0.0):
    """`padding` has a pair (before, after) for each axis between the rows and the channels."""
    interior = [
        slice(before, before + length) for (before, _), length in zip(padding, x.shape[1:-1], strict=True)
    ]
    return np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=value), lambda upstream: (
        upstream[:, *interior],
    )
