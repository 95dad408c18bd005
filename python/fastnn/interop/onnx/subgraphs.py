"""Small ONNX subgraphs that several converters share."""

import numpy as np

from .builder import FLOAT, Builder, Tensor


def compute_any(add: Builder, flags: Tensor) -> str:
    """Return a boolean of shape (1,) that is true if any element of `flags` is."""
    count = add("ReduceSum", add("Cast", flags, to=FLOAT), keepdims=0)
    return add("Greater", count, np.zeros(1, np.float32))


def reduce_max(add: Builder, x: Tensor, axes: Tensor) -> str:
    """Return the maximum over `axes`, or NaN if an element is NaN, which ReduceMax may ignore."""
    return add("Add", add("ReduceMax", x, axes), extract_nan(add, add("ReduceL1", x, axes)))


def extract_nan(add: Builder, magnitudes: Tensor) -> str:
    """Return NaN where the non-negative `magnitudes` are NaN, and 0 elsewhere."""
    return add("Min", magnitudes, 0.0)


def move_channels_first(add: Builder, x: Tensor, rank: int) -> str:
    return add("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])


def move_channels_last(add: Builder, x: Tensor, rank: int) -> str:
    return add("Transpose", x, perm=[0, *range(2, rank), 1])
