"""Sliding windows over a time series or a token sequence. They are views, not copies."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array, InvalidValueError, check_values, convert_to_array, convert_to_numeric
from ..base.dataframes import is_frame
from ..data.array_source import ArraySource
from ..data.keys import INPUT_KEY, TARGET_KEY
from ..data.reader import DataReader
from ..data.validation import Tail
from .time_order import Timeline, align_rows, find_time_orders, get_reference_name, split_timeline


class Windows:
    """A data set whose `[i]` returns a window and its target. `starts` has each window's first time step.

    A validation fraction selects the last windows of each group, and drops the training windows that overlap
    them. A group that is too short for both is used for training only.
    """

    def __init__(
        self,
        x: Array,
        y: Array,
        span: int,
        stride: int,
        group_bounds: Array,
        frames: Mapping[str, Any] | None = None,
    ) -> None:
        """`x` and `y` have an entry per start index. A window and its target cover `span` time steps.

        `frames` maps "x" and "y" to the data frames that they came from.
        """
        self._frames = frames or {}
        self._x, self._y, self._stride = x, y, stride
        self._gap = -(-span // stride) - 1
        self._groups = [
            np.arange(start, end - span + 1, stride) for start, end in itertools.pairwise(group_bounds)
        ]
        self.starts = np.concatenate(self._groups)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int | Array | slice) -> tuple[Array, Array]:
        if isinstance(index, slice):
            raise TypeError(
                f"windows cannot be indexed with {index}, since adjacent windows overlap: pass an integer, "
                "or slice the series instead"
            )
        return self._x[self.starts[index]], self._y[self.starts[index]]

    def __repr__(self) -> str:
        return f"Windows({len(self)} of {self._x.shape[1:]}, with targets of {self._y.shape[1:]})"

    def _open_source(self, reader: DataReader) -> ArraySource:
        for name, frame in self._frames.items():
            if (name == "x" or reader.reads_targets) and (
                ordered_frame := reader.reorder_columns(INPUT_KEY if name == "x" else TARGET_KEY, frame)
            ) is not frame:
                raise ValueError(
                    f"{name} has its columns in another order than in training: pass "
                    f"{name}[{list(ordered_frame.columns)}]"
                )
        if len(self._groups) == 1:  # so that only the windows that count are checked
            return replace(
                reader.read_arrays(self._x[:: self._stride], self._y[:: self._stride]),
                split=self._split_validation,
            )
        return replace(
            reader.read_arrays(self._x, self._y), row_indices=self.starts, split=self._split_validation
        )

    def _split_validation(self, validation: Real | Tail) -> tuple[Array, Array]:
        """Return the indices of the training windows and of the validation windows."""
        tail = (
            validation
            if isinstance(validation, Tail)
            else Tail(validate_float("validation", validation, 0, 1))
        )
        gap, window_counts = max(self._gap, tail.gap), np.array([len(starts) for starts in self._groups])
        validation_counts = np.maximum(np.round(window_counts * tail.fraction), 1).astype(int)
        validation_counts[window_counts <= validation_counts + gap] = 0
        distance_to_end = np.repeat(window_counts.cumsum(), window_counts) - np.arange(len(self))
        excluded_counts = validation_counts + gap * (validation_counts > 0)
        is_training = distance_to_end > np.repeat(excluded_counts, window_counts)
        is_validation = distance_to_end <= np.repeat(validation_counts, window_counts)
        if not validation_counts.any() or not tail.fraction:
            raise ValueError(
                f"a validation fraction of {tail.fraction:g} and a gap of {gap} leave no training or no "
                f"validation windows out of {len(self)}, expected at least one of each"
            )
        return np.flatnonzero(is_training), np.flatnonzero(is_validation)


def windows(
    x: object, y: object, *, length: int, horizon: int = 1, stride: int = 1, groups: object = None
) -> Windows:
    """Return windows of `length` time steps of `x`, with the next `horizon` values of `y` as targets.

    `x` is (steps,) or (steps, features), and a window is (length, features). With a horizon of 1 a target is
    one entry of `y`, and otherwise (horizon, ...). With a horizon of 0, it is the entry of `y` at the
    window's last step. `groups` has each step's series ID, and no window spans two series.

    Rows are sorted, within each group, by a pandas time index or by a frame's only date or datetime column.

    >>> import numpy as np
    >>> windows(np.arange(6), np.arange(6), length=2, horizon=2)[1]
    (array([[1],
           [2]]), array([3, 4]))
    """
    length, horizon = validate_integer("length", length), validate_integer("horizon", horizon, minimum=0)
    (x, x_timeline), (y, y_timeline) = split_timeline("x", x), split_timeline("y", y)
    inputs, targets = convert_to_numeric("x", x, getattr(x, "columns", ())), _convert_labels("y", y)
    if not inputs.ndim or targets.shape[:1] != inputs.shape[:1]:
        raise ValueError(
            f"x and y must have one entry per time step, got the shapes {inputs.shape} and {targets.shape}"
        )
    check_values("x", inputs)
    timelines = {"x": x_timeline, "y": y_timeline}
    group_bounds = _find_group_bounds(groups, len(inputs), timelines)
    orders = find_time_orders(timelines, group_bounds)
    inputs, targets = inputs[orders["x"]], targets[orders["y"]]
    if np.diff(group_bounds).max() < length + horizon:
        raise ValueError(
            f"length={length} and horizon={horizon} require {length + horizon} steps, but the longest series "
            f"has {np.diff(group_bounds).max()}"
        )
    window_targets = (
        targets[length + horizon - 1 :] if horizon <= 1 else _create_sliding_view(targets[length:], horizon)
    )
    features = inputs[:, None] if inputs.ndim == 1 else inputs
    window_inputs = _create_sliding_view(features, length)[: len(window_targets)]
    frames = {name: frame[:0] for name, frame in (("x", x), ("y", y)) if is_frame(frame)}
    stride = validate_integer("stride", stride)
    return Windows(window_inputs, window_targets, length + horizon, stride, group_bounds, frames)


def text_windows(tokens: object, *, length: int, stride: int | None = None) -> Windows:
    """Return windows of `length` tokens for a language model. Each token's target is the next token.

    `stride` defaults to `length`, so the windows do not overlap.
    """
    token_ids, length = convert_to_numeric("tokens", tokens), validate_integer("length", length)
    if token_ids.ndim != 1 or len(token_ids) <= length:
        raise ValueError(
            f"tokens must be one sequence of more than length={length} token IDs, got the shape "
            f"{token_ids.shape}"
        )
    check_values("tokens", token_ids)
    stride = length if stride is None else validate_integer("stride", stride)
    return Windows(
        _create_sliding_view(token_ids[:-1], length),
        _create_sliding_view(token_ids[1:], length),
        length + 1,
        stride,
        np.array([0, len(token_ids)]),
    )


def _create_sliding_view(values: Array, length: int) -> Array:
    return np.moveaxis(sliding_window_view(values, length, axis=0), -1, 1)


def _convert_labels(name: str, data: object) -> Array:
    """Return `data` as an array of numbers, strings or other labels, and reject missing values."""
    array = convert_to_array(name, data)
    if array.dtype.kind in "biuf":
        check_values(name, array)
        return array
    items = array
    if array.dtype.kind == "T" or (array.dtype.kind in "US" and isinstance(data, list | tuple)):
        items = np.array(data, object)  # among strings, NumPy converts NaN to "nan"
    is_missing = np.vectorize(_is_missing, [bool])(items) if items.dtype.kind == "O" else items != items
    if is_missing.any():
        raise InvalidValueError.from_flat_index(
            f"{name} cannot have missing values, but", items, int(is_missing.argmax()), ": impute it"
        )
    return array


def _is_missing(item: object) -> bool:
    # NaN and NaT are unequal to themselves, and a comparison with pandas.NA or a masked value is not a bool.
    is_equal = item == item
    return item is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def _find_group_bounds(groups: object, step_count: int, timelines: dict[str, Timeline]) -> Array:
    """Return the start index of each group, followed by `step_count`."""
    if groups is None:
        return np.array([0, step_count])
    names = _convert_labels("groups", groups)
    if names.shape != (step_count,):
        raise ValueError(
            f"groups must have one series ID per time step, expected the shape {(step_count,)}, got "
            f"{names.shape}"
        )
    reference = get_reference_name(timelines)
    names = names[align_rows("groups", split_timeline("groups", groups)[1], reference, timelines[reference])]
    group_starts = np.flatnonzero(np.concatenate([[True], names[1:] != names[:-1]]))
    seen_names = set()
    for start, name in zip(group_starts.tolist(), names[group_starts].tolist(), strict=True):
        if name in seen_names:
            raise ValueError(
                f"groups has {name!r} at row {start} and in an earlier run of rows, expected contiguous "
                "groups: sort the rows by group, and then by time"
            )
        seen_names.add(name)
    return np.append(group_starts, step_count)
