"""Ragged batches: sequences of different lengths, concatenated along the time axis."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .. import _native
from .arrays import Array, convert_to_array, convert_to_numeric, remap_error_rows
from .dataframes import get_column_names, is_frame


class Ragged:
    """A batch whose row `i` is `values[starts[i] : starts[i + 1]]`, with `lengths[i]` time steps."""

    def __init__(self, values: Array, lengths: Array) -> None:
        self.values = values
        self.lengths = lengths
        self.starts = np.concatenate([[0], lengths.cumsum()])

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def shape(self) -> tuple[Any, ...]:
        return len(self), self.lengths, *self.values.shape[1:]

    def locate_index(self, index: int) -> tuple[int, int]:
        """Return the row and the time step of `values[index]`."""
        row = int(np.searchsorted(self.starts, index, side="right")) - 1
        return row, index - int(self.starts[row])


type Rows = Array | Ragged


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `range(start, start + length)` for each start and length."""
    ends = lengths.cumsum(dtype=np.int64)
    return np.asarray(np.arange(ends[-1]) + np.repeat(starts - (ends - lengths), lengths))


def get_values(rows: Rows) -> Array:
    return rows.values if isinstance(rows, Ragged) else rows


def replace_values(rows: Rows, values: Array) -> Rows:
    return Ragged(values, rows.lengths) if isinstance(rows, Ragged) else values


def locate_errors(rows: Rows) -> AbstractContextManager[None]:
    """Return a context in which errors about `get_values(rows)` name the row and the time step."""
    return remap_error_rows(rows.locate_index) if isinstance(rows, Ragged) else nullcontext()


def unpack_rows(rows: Rows) -> Array | list[Array]:
    return np.split(rows.values, rows.starts[1:-1]) if isinstance(rows, Ragged) else rows


def allocate_rows(shape: Sequence[Any]) -> Rows:
    """Return uninitialized float32 rows. `shape[1]` may be an array with the length of each row."""
    if len(shape) > 1 and isinstance(shape[1], np.ndarray):
        return Ragged(_native.allocate_result_array((int(shape[1].sum()), *shape[2:])), shape[1])
    return _native.allocate_result_array(shape)


def convert_to_rows(name: str, data: object) -> Rows:
    """Return `data` as an array of any dtype or, if its rows differ in length, as a `Ragged`."""
    try:
        array = convert_to_array(name, data)
    except ValueError:
        if not isinstance(data, list):
            raise
        return _concatenate_sequences(name, data)
    if array.dtype.kind == "O" and array.ndim == 1 and array.size and np.ndim(array[0]) > 0:
        return convert_to_rows(name, list(array))
    return array


def convert_to_numeric_rows(name: str, data: object) -> Rows:
    rows = convert_to_rows(name, data)
    if not isinstance(rows, Ragged):
        return convert_to_numeric(name, rows, get_column_names(name, data) if is_frame(data) else ())
    with locate_errors(rows):
        return Ragged(convert_to_numeric(name, rows.values), rows.lengths)


def require_nonempty(name: str, rows: Rows) -> None:
    if isinstance(rows, Ragged) and not rows.lengths.all():
        raise ValueError(
            f"row {rows.lengths.argmin()} of {name} is an empty sequence, expected at least 1 time step"
        )
    if get_values(rows).size == 0:
        raise ValueError(f"{name} has no rows, or no values in them: its shape is {get_values(rows).shape}")


def _concatenate_sequences(name: str, data: list[Any]) -> Ragged:
    items = [convert_to_array(f"{name}[{row}]", item) for row, item in enumerate(data)]
    nonempty_items = {row: item for row, item in enumerate(items) if item.ndim == 0 or len(item)}
    first_row, first_item = next(iter(nonempty_items.items()), (0, items[0]))
    for row, item in nonempty_items.items():
        if item.ndim == 0 or item.shape[1:] != first_item.shape[1:]:
            raise ValueError(
                f"the rows of {name} differ in shape, and in more than their length: "
                f"row {first_row} has {first_item.shape}, and row {row} has {item.shape}"
            )
    if any(item.dtype.kind == "U" for item in items):  # NumPy would turn NaN into the label "nan"
        nonempty_items = {row: np.array(data[row], object) for row in nonempty_items}
    return Ragged(
        np.concatenate([*nonempty_items.values()] or [first_item]), np.array([len(item) for item in items])
    )
