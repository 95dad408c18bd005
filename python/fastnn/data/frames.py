"""Matches the columns of data frames, and the fields of rows taken from them, by label."""

from typing import Any

import numpy as np

from ..base.dataframes import get_column_names, is_frame, is_pandas, select_columns


def is_labeled_type(item_type: type) -> bool:
    """Whether `item_type` is a data frame, a pandas Series or a named tuple."""
    return any(hasattr(item_type, name) for name in ("columns", "iloc", "_fields"))


def get_labeled_items(data: Any) -> list[Any]:
    """Return the items of a list or an object column if any of them has labels, and otherwise none."""
    is_sequence = isinstance(data, list) or (
        getattr(data, "ndim", 0) == 1 and getattr(data, "dtype", None) == np.object_
    )
    return list(data) if is_sequence and any(map(is_labeled_type, set(map(type, data)))) else []


def get_shared_labels(name: str, items: list[Any]) -> tuple[str, ...]:
    """Return the columns of the first frame, or the labels that all rows share.

    Series with differing labels are sequences, not rows, and give no labels.
    """
    for item in items:
        if is_frame(item):
            return tuple(map(str, get_column_names(name, item)))
    if all(map(_has_string_index, items)) and len({frozenset(item.index) for item in items}) == 1:
        return tuple(items[0].index)
    return ()


def reorder_labels(name: str, data: Any, expected: tuple[str, ...]) -> Any:
    """Return a frame or row with its labels in the `expected` order. A single label is not compared."""
    if is_frame(data):
        labels = get_column_names(name, data)
    else:
        labels = list(data.index if is_pandas(data) else getattr(data, "_fields", ()))
    actual = tuple(map(str, labels))
    if len(actual) < 2 or actual == expected:
        return data
    if sorted(actual) != sorted(expected) or len(set(actual)) < len(actual):
        if is_frame(data) or _has_string_index(data):
            raise ValueError(
                f"{name} has the columns {list(actual)}, expected the training columns {list(expected)}"
            )
        return data
    indices = [actual.index(label) for label in expected]
    if is_frame(data):
        return select_columns(name, data, [labels[index] for index in indices])
    return data.iloc[indices] if is_pandas(data) else [data[index] for index in indices]


def _has_string_index(item: Any) -> bool:
    return is_pandas(item) and item.index.inferred_type == "string"
