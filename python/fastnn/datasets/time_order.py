"""The chronological order of a series' rows, from its pandas index or its date column."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.arrays import Array
from ..base.dataframes import is_frame, wrap_frame

type RowOrder = Array | slice

_ALL_ROWS = slice(None)  # selects a view, and not a copy
_DATE_FORMATS = ("ISO8601", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d/%m/%Y %H:%M")
# Other numeric indexes are row labels, which `sort_values` leaves in any order.
_NUMERIC_TIME_NAMES = {"date", "datetime", "step", "time", "timestamp", "timestep", "year"}


@dataclass(frozen=True, eq=False)
class Timeline:
    """The pandas index of an argument and the time of each of its rows, as far as it has them."""

    index: Any = None
    times: Array | None = None
    is_time_index: bool = False


def split_timeline(name: str, data: Any) -> tuple[Any, Timeline]:
    """Return `data` without its time column, if it has one, and its timeline."""
    index = data.index if hasattr(data, "iloc") else None
    levels = [] if index is None else map(index.get_level_values, range(index.nlevels))
    # Levels such as year and date form one key, whose first level is the most significant.
    keys = [times for level in levels if (times := _convert_to_times(level)) is not None]
    is_time_index = bool(keys)
    if not keys and is_frame(data) and len(data.columns) > 1:
        data, keys = _split_time_column(name, data)
    for times in keys:
        if (is_missing := times != times).any():
            raise ValueError(f"{name} has no time in row {is_missing.argmax()}: fill it in or drop the row")
    if len(keys) > 1:
        keys = [np.unique(np.rec.fromarrays(keys), return_inverse=True)[1]]
    return data, Timeline(index, keys[0] if keys else None, is_time_index)


def _split_time_column(name: str, frame: Any) -> tuple[Any, list[Array]]:
    if hasattr(frame, "iloc") and not frame.columns.is_unique:  # which narwhals rejects
        return frame, []
    import narwhals  # noqa: PLC0415  (slow to import)

    wrapped = wrap_frame(name, frame)
    columns = [key for key, dtype in wrapped.schema.items() if dtype in (narwhals.Date, narwhals.Datetime)]
    if len(columns) != 1:
        return frame, []
    times = wrapped.get_column(columns[0]).to_numpy()
    return wrapped.drop(columns).to_native(), [times.astype("M8[us]") if times.dtype.kind == "O" else times]


def _convert_to_times(level: Any) -> Array | None:
    """Return one level of a pandas index as sortable times, or None if it holds other labels."""
    import pandas as pd  # type: ignore[import-untyped]  # noqa: PLC0415  (loaded, since `level` exists)

    if isinstance(level, pd.CategoricalIndex):
        level = pd.Index(np.asarray(level))
    if isinstance(level, pd.PeriodIndex):
        level = level.to_timestamp()
    if level.dtype.kind == "m":
        return np.asarray(pd.to_timedelta(level))
    if level.dtype.kind in "iuf":
        return np.asarray(level) if str(level.name).lower() in _NUMERIC_TIME_NAMES else None
    labels = level.dropna()
    if level.dtype.kind == "M" or labels.inferred_type in ("date", "datetime"):
        return np.asarray(pd.to_datetime(level, utc=True).tz_localize(None))
    if labels.inferred_type == "string" and len(labels) and re.match(r"\d{1,4}[-/.]\d\d?\b", labels[0]):
        for date_format in _DATE_FORMATS:
            with suppress(ValueError):
                return np.asarray(pd.to_datetime(level, format=date_format, utc=True).tz_localize(None))
    return None


def get_reference_name(timelines: Mapping[str, Timeline]) -> str:
    """Return the argument in whose row order arrays without an index are given."""
    return "y" if timelines["x"].index is None and timelines["x"].times is None else "x"


def align_rows(name: str, timeline: Timeline, reference_name: str, reference: Timeline) -> RowOrder:
    """Return the rows of `name` in the order of the reference, if their indexes are permutations."""
    index, expected = timeline.index, reference.index
    if index is None or expected is None or index.nlevels != expected.nlevels or index.equals(expected):
        return _ALL_ROWS
    if not (index.isin(expected).all() and expected.isin(index).all()):
        return _ALL_ROWS
    if reference.is_time_index and index.is_unique:
        return np.asarray(index.get_indexer(expected))
    row = int(np.argmax(index != expected))
    raise ValueError(
        f"the index of {name} has the labels of {reference_name} in another order: row {row} has "
        f"{index[row]!r}, expected {expected[row]!r}. Sort both alike, or pass {name}.to_numpy() to pair "
        "rows by position"
    )


def find_time_orders(timelines: Mapping[str, Timeline], group_bounds: Array) -> dict[str, RowOrder]:
    """Return the rows of "x" and "y" in chronological order within each group.

    `y` may be ahead of `x`, as in `windows(series[:-k], series[k:])`, but not behind it.
    """
    x, y = timelines["x"], timelines["y"]
    y_rows = align_rows("y", y, "x", x)
    if x.times is None or y.times is None:
        name = "y" if x.times is None else "x"
        return dict.fromkeys("xy", _sort_by_time(name, timelines[name], group_bounds))
    x_order = _sort_by_time("x", x, group_bounds)
    if not isinstance(y_rows, slice):
        return {"x": x_order, "y": y_rows[x_order]}
    y_order = _sort_by_time("y", y, group_bounds)
    x_times, y_times = x.times[x_order], y.times[y_order]
    is_comparable = x_times.dtype.kind == y_times.dtype.kind
    if is_comparable and (differs := x_times != y_times).any() and not (y_times > x_times).all():
        step = differs.argmax()
        raise ValueError(
            f"x and y have different time indexes: step {step} is {x_times[step]} in x and {y_times[step]} "
            "in y. Select the same times in both, or pass y.to_numpy() to pair rows by position"
        )
    return {"x": x_order, "y": y_order}


def _sort_by_time(name: str, timeline: Timeline, group_bounds: Array) -> RowOrder:
    if (times := timeline.times) is None:
        return _ALL_ROWS
    group_ids = np.repeat(np.arange(len(group_bounds) - 1), np.diff(group_bounds))
    is_same_group = group_ids[1:] == group_ids[:-1]
    if not (is_decreasing := (times[1:] < times[:-1]) & is_same_group).any():
        return _ALL_ROWS
    order = np.lexsort((times, group_ids))
    sorted_times = times[order]
    if (is_repeated := (sorted_times[1:] == sorted_times[:-1]) & is_same_group).any():
        raise ValueError(
            f"the time index of {name} decreases at row {is_decreasing.argmax() + 1} and repeats "
            f"{sorted_times[is_repeated.argmax()]}, so the order of its rows is ambiguous: sort them by "
            "time, or pass groups= if they hold several series"
        )
    return order
