"""The edit distance between label sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def error_rate(wanted: Sequence[Any], found: Sequence[Any]) -> float:
    """Return the total edit distance from the predictions `found` to the references `wanted`, per label.

    Both are lists of sequences: of numbers, of words, or strings for their characters. -1 is padding.

    >>> import fastnn as nn
    >>> nn.error_rate([[1, 2, 3], [4, -1, -1]], [[1, 3], [4]])
    0.25
    """
    expected, predicted = (
        [[label for label in row if label != -1] for row in rows] for rows in (wanted, found)
    )
    if (
        isinstance(wanted, str)
        or len(expected) != len(predicted)
        or not (label_count := sum(map(len, expected)))
    ):
        raise ValueError(
            "wanted and found must be lists of as many sequences, with at least one label, got "
            f"{wanted!r:.40} and {found!r:.40}"
        )
    return sum(map(_compute_edit_distance, expected, predicted, strict=True)) / label_count


def _compute_edit_distance(expected: list[object], predicted: list[object]) -> int:
    labels = np.array(predicted, object)
    costs = offsets = np.arange(len(labels) + 1)
    for prefix_length, label in enumerate(expected, 1):
        costs = np.append(prefix_length, np.minimum(costs[1:] + 1, costs[:-1] + (labels != label)))
        costs = np.minimum.accumulate(costs - offsets) + offsets  # insertions
    return int(costs[-1])
