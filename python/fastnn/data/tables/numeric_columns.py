"""Standardizes the columns of a table that hold numbers, booleans, dates, times or durations."""

import math
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from ...base.arrays import Array, InvalidValueError
from .temporal_text import DATETIME, DURATION
from .values import (
    BOOLEAN,
    MAX_EXACT_INTEGER,
    NUMBER,
    NUMBER_OR_BOOLEAN,
    NUMERIC_KINDS,
    ColumnEntry,
    Kinds,
    ParsedValue,
    ValueParser,
    map_values,
    read_column,
)

_KINDS_BY_DTYPE = {"b": BOOLEAN, "i": NUMBER, "u": NUMBER, "f": NUMBER, "M": DATETIME, "m": DURATION}
# Relative ranges that rounding errors explain, by item size: 256 ulps of float64 and 2 of float32.
_ROUNDING_TOLERANCES = {8: 2.0**-44, 4: 2.0**-22}
# The median, mean and deviation determine up to three values.
_MAX_RECOVERABLE_COUNT = 3
_ORIGIN_STEP = 2**32


class NumericColumn:
    """Encodes one column, given its entry in `TableEncoder.columns`."""

    def __init__(self, entry: ColumnEntry, parser: ValueParser) -> None:
        self._parser = parser
        # An entry of version 0.2.0 has no kinds, and `missing` did not apply to numeric dtypes.
        self._kinds = frozenset(entry.get("kinds", NUMERIC_KINDS))
        self._missing_keys = parser.missing_keys if "kinds" in entry else set()
        self._median, self._mean = entry["median"], entry["mean"]
        # Training gives no information about a constant column, so it is encoded as zero.
        self._deviation = entry["deviation"] or math.inf
        self._origin = entry.get("origin", 0)
        self._has_indicator = entry["had_gaps"]

    def encode_series(self, description: str, series: Any) -> list[Array]:
        """Return the standardized values, followed by the missing-value indicator if there is one."""
        array = read_column(series, exact_integers=bool(self._origin))
        if has_numeric_dtype(array):
            values = _convert_array(array, self._origin, self._missing_keys)
            self._validate_dtype(description, array, values)
        else:
            values = map_values(partial(self._convert_value, description, array), array, np.float64)
        is_missing = ~np.isfinite(values)
        if np.count_nonzero(is_missing):
            if np.count_nonzero(is_infinite := np.isinf(values)):
                raise InvalidValueError.from_flat_index(
                    f"{description} must be finite, but", array, int(is_infinite.argmax())
                )
            values[is_missing] = self._median
        values -= self._mean
        values /= self._deviation
        return [values, is_missing] if self._has_indicator else [values]

    def _validate_dtype(self, description: str, array: Array, values: Array) -> None:
        kinds = _KINDS_BY_DTYPE[array.dtype.kind]
        if kinds.isdisjoint(self._kinds):
            is_valid = np.isnan(values)  # A column without values can have any dtype.
            if kinds == NUMBER and self._kinds == BOOLEAN:
                is_valid |= (values == 0) | (values == 1)
            if not is_valid.all():
                raise self._create_kind_error(description, array, int(is_valid.argmin()))

    def _convert_value(self, description: str, array: Array, raw: object) -> float:
        value = self._parser.parse_value(raw)
        if (value.number is None or self._parser.missing_keys) and self._parser.is_placeholder(value):
            return math.nan
        if value.number is None or value.kinds.isdisjoint(self._kinds):
            raise self._create_kind_error(description, array, _find_row(array, raw))
        return _subtract_origin(value.number, self._origin) if self._origin else value.number

    def _create_kind_error(self, description: str, array: Array, row: int) -> InvalidValueError:
        kind = "number" if self._kinds >= NUMBER else max(self._kinds)
        remedy = f": convert the column to {kind}s, or list a placeholder in missing="
        return InvalidValueError.from_flat_index(
            f"{description} held {kind}s in fit, but", array, row, remedy
        )


def has_numeric_dtype(array: Array) -> bool:
    return array.dtype.kind in _KINDS_BY_DTYPE


def fit_numeric_array(array: Array, parser: ValueParser) -> ColumnEntry | None:
    """Return the entry for an array of a numeric dtype, or None if all its values are missing."""
    values = _convert_array(array, 0, parser.missing_keys)
    if np.isnan(values).all():
        return None
    origin = _choose_origin(values) if array.dtype.kind in "iu" else 0
    if origin:
        values = _convert_array(array, origin, parser.missing_keys)
    kinds = _KINDS_BY_DTYPE[array.dtype.kind]
    if kinds == NUMBER and not origin and ((values == 0) | (values == 1) | np.isnan(values)).all():
        kinds = NUMBER_OR_BOOLEAN
    return _create_entry(values, kinds, origin, item_size=4 if array.dtype == np.float32 else 8)


def fit_numeric_values(counts: Counter[ParsedValue], missing_count: int, kinds: Kinds) -> ColumnEntry:
    """Return the entry for parsed values with these row counts."""
    numbers: list[Any] = [value.number for value in counts]
    values = np.array(numbers, np.float64)
    origin = _choose_origin(values) if any(isinstance(number, int) for number in numbers) else 0
    if origin:
        values = np.array([_subtract_origin(number, origin) for number in numbers], np.float64)
    values = np.append(values, math.nan).repeat([*counts.values(), missing_count])
    return _create_entry(values, kinds, origin, item_size=8)


def _find_row(array: Array, raw: object) -> int:
    return next((row for row, item in enumerate(array) if item is raw), 0)


def _choose_origin(values: Array) -> int:
    """Return an integer to subtract before the conversion to float64, if that would round all values."""
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if max(low, -high) < MAX_EXACT_INTEGER or not math.isfinite(high - low):
        return 0
    return round((low / 2 + high / 2) / _ORIGIN_STEP) * _ORIGIN_STEP - _ORIGIN_STEP // 2


def _subtract_origin(value: float, origin: int) -> float:
    return int(value) - origin if origin and float(value).is_integer() else value - origin


def _convert_array(array: Array, origin: int, missing_keys: set[tuple[Kinds, float | None]]) -> Array:
    """Return a new float64 array of `array - origin`, with NaN for missing values."""
    kinds = _KINDS_BY_DTYPE[array.dtype.kind]
    if array.dtype.kind in "mM":
        array = (array - np.zeros((), array.dtype)) / np.timedelta64(1, "s")
    if origin and array.dtype.kind in "iu" and array.itemsize == 8:
        high, low = (part.astype(np.float64) for part in np.divmod(array, _ORIGIN_STEP))
        values = (high - origin // _ORIGIN_STEP) * _ORIGIN_STEP + (low - origin % _ORIGIN_STEP)
    else:
        values = array.astype(np.float64)
        if origin:
            values -= origin
    for missing_kinds, missing_value in missing_keys:
        if missing_kinds == kinds:
            with np.errstate(over="ignore"):  # The comparison casts `missing_value` to a float array's dtype.
                values[array == missing_value] = math.nan
    return values


def _create_entry(values: Array, kinds: Kinds, origin: int, item_size: int) -> ColumnEntry:
    """Return the entry for `values`. Infinities are skipped, since encoding reports them with their row."""
    finite_values, missing_count = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
    entry = {
        "kinds": sorted(kinds),
        "median": 0.0,
        "mean": 0.0,
        "deviation": 0.0,
        "had_gaps": missing_count > 0,
    }
    if not len(finite_values) or _is_constant(
        finite_values, _ROUNDING_TOLERANCES[item_size] if kinds == NUMBER else 0
    ):
        return entry
    # Scaling by a power of two is exact, and keeps the squares finite.
    scale = math.ldexp(1, math.frexp(np.abs(finite_values).max())[1] - 1)
    finite_values /= scale
    median = _avoid_unique_value(float(np.median(finite_values)), finite_values)
    imputed_values = np.append(finite_values, np.full(missing_count, median))
    mean, deviation = float(imputed_values.mean()), float(imputed_values.std())
    if len(finite_values) <= _MAX_RECOVERABLE_COUNT:
        deviation = 2.0 ** math.floor(math.log2(deviation))
        median = mean = _avoid_unique_value((mean // deviation + 0.5) * deviation, finite_values)
    entry |= {"median": median * scale, "mean": mean * scale, "deviation": deviation * scale}
    return entry | {"origin": origin} if origin else entry


def _is_constant(values: Array, tolerance: float) -> bool:
    """Return whether `values` differ only by rounding errors. Integers have none."""
    low, high = float(values.min()), float(values.max())
    magnitude = max(-low, high)
    # A value and its float32 rounding, as after concatenating frames of both widths.
    is_float32_copy = magnitude < 2**23 and float(np.float32(low)) == float(np.float32(high)) in (low, high)
    if high - low > tolerance * magnitude and not is_float32_copy:
        return False
    return low == high or magnitude > MAX_EXACT_INTEGER or bool((values % 1).any())


def _avoid_unique_value(statistic: float, values: Array) -> float:
    """Move a `statistic` that equals the value of a single row halfway to the nearest other value."""
    other_values = values[values != statistic]
    if len(other_values) != len(values) - 1:
        return statistic
    return float(statistic + other_values[np.abs(other_values - statistic).argmin()]) / 2
