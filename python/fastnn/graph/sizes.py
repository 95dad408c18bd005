"""Shapes whose sizes may be symbolic, so that one Program serves any batch size and sequence length.

Sequences of different lengths have a ragged `Dim` as their second axis. The product of the first two axes of
such a shape is the total length of the batch.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from .dim import Dim, Size, combine_sizes, compare_sizes, get_expression, get_traced_value
from .evaluation import RAGGED_ADVICE, BatchTotal, SizeValue, estimate_value, evaluate_expression
from .expressions import Expression

__all__ = [
    "RAGGED_ADVICE",
    "Dim",
    "Expression",
    "Shape",
    "Size",
    "SizeValue",
    "count_elements",
    "describe_length_mismatch",
    "describe_shortest_row",
    "evaluate_expression",
    "get_example_size",
    "get_expression",
    "get_max_size",
    "get_shape_key",
    "has_ragged_rows",
    "is_any_below",
    "is_ragged",
]

type Shape = tuple[Size, ...]


def is_ragged(size: Size) -> bool:
    return isinstance(size, Dim) and size.expression.is_ragged


def has_ragged_rows(shape: Sequence[Size]) -> bool:
    """Return whether the rows of a value with this `shape` differ in length."""
    return len(shape) > 1 and isinstance(length := shape[1], Dim) and length.expression.is_ragged


def get_example_size(size: Size) -> int:
    """Return the traced value of `size`, or its mean. Unlike `int()`, this records no guard."""
    value = size.traced_value if isinstance(size, Dim) else operator.index(size)
    return value if isinstance(value, int) else estimate_value(value)


def get_shape_key(shape: Shape) -> tuple[Expression, ...]:
    """Return a form of `shape` that can be hashed and compared without recording guards."""
    return tuple([size.expression if isinstance(size, Dim) else size for size in shape])


def get_max_size(left: Size, right: Size) -> Size:
    return combine_sizes("maximum", left, right)


def is_any_below(size: Size, minimum: Size) -> bool:
    """Return whether `size < minimum` for at least one sequence or batch."""
    if isinstance(size, Dim) or isinstance(minimum, Dim):
        return compare_sizes("maybe_less", size, minimum)
    return size < minimum


def count_elements(sizes: Iterable[Size]) -> Size:
    """Return the number of elements in a shape."""
    shape = list(sizes)
    if has_ragged_rows(shape):
        shape[:2] = [combine_sizes("total", shape[1], shape[0])]
    return reduce(operator.mul, shape) if shape else 1


def describe_shortest_row(size: Size) -> str:
    """Return the suffix of an error message that names the row in which a ragged `size` is smallest."""
    lengths = get_traced_value(size)
    return f": row {lengths.argmin()} is the shortest" if isinstance(lengths, np.ndarray) else ""


def describe_length_mismatch(first: Shape, second: Shape) -> str:
    """Return the suffix of an error message that names the first row in which two ragged shapes differ."""
    if min(len(first), len(second)) < 2 or not (has_ragged_rows(first) or has_ragged_rows(second)):
        return ""
    first_lengths, second_lengths = get_traced_value(first[1]), get_traced_value(second[1])
    if isinstance(first_lengths, BatchTotal) or isinstance(second_lengths, BatchTotal):
        return ""
    left, right = np.broadcast_arrays(first_lengths, second_lengths)
    row = int(np.argmax(left != right))
    return f": row {row} has {left[row]} steps against {right[row]}" if left[row] != right[row] else ""
