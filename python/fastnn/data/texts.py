"""Columns of text: lists, NumPy arrays, Series and Arrow arrays."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from ..base.dataframes import get_column_names, is_frame

_INSPECTED_ROW_COUNT = 100


def _unwrap_arrow(data: Any) -> Any:
    """Convert an Arrow column to a list, since iterating over it yields Arrow scalars, not strings."""
    return data.to_pylist() if hasattr(type(data), "to_pylist") and not is_frame(data) else data


def get_first_rows(data: object) -> list[object]:
    """Return the first rows of `data` if it is a column, and otherwise none. A string is one row."""
    rows = [data] if isinstance(data, str) else _unwrap_arrow(data)
    is_column = isinstance(rows, list | tuple) or (
        len(getattr(rows, "shape", ())) == 1 and isinstance(rows, Iterable)
    )
    return list(islice(rows, _INSPECTED_ROW_COUNT)) if is_column else []


def convert_to_list(name: str, column: Any) -> list[Any]:
    """Return the rows of `column`. A string is one row."""
    if is_frame(column):
        raise TypeError(
            f"{name} must be one column, such as frame[{get_column_names(name, column)[0]!r}], got a "
            f"{type(column).__name__}"
        )
    return [column] if isinstance(column, str) else list(_unwrap_arrow(column))


def convert_to_texts(name: str, column: object) -> list[str]:
    texts = convert_to_list(name, column)
    for row, item in enumerate(texts):
        if not isinstance(item, str):
            raise TypeError(f"{name} must hold strings, but row {row} has {item!r:.40}")
    return texts
