"""Parses the values of a data frame into a form that is independent of their column's dtype."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ...base.arrays import Array
from .temporal_text import DATETIME, DURATION, TIME, convert_to_timestamp, parse_temporal_text

# The kinds that a value can have. Some values have two: 0 and 1, or the text 01:30:00.
type Kinds = frozenset[str]
TEXT, NUMBER, BOOLEAN = frozenset({"text"}), frozenset({"number"}), frozenset({"boolean"})
NUMBER_OR_BOOLEAN = NUMBER | BOOLEAN
NUMERIC_KINDS = NUMBER | BOOLEAN | DATETIME | TIME | DURATION

# The fitted state of one column, as JSON data. state.py lists its keys.
type ColumnEntry = dict[str, Any]

# Float64 represents every integer up to this one.
MAX_EXACT_INTEGER = 2**53
# Longer text is not parsed, which bounds the time of the regular expressions.
MAX_PARSED_LENGTH = 100
_PADDING = "\0"  # in fixed-width exports
_EPOCH = date(1970, 1, 1)
# Narwhals and Polars dtypes that have no one-dimensional NumPy equivalent.
_DTYPES_WITHOUT_ARRAY = frozenset({"Int128", "UInt128", "Struct", "Array"})

# How libraries and databases print a missing value. Some CSV readers convert these and others do not.
_NULL_TEXTS = frozenset({"", "nan", "NaN", "NaT", "<NA>", "#N/A", "N/A", "n/a", "NULL", "null"})
# Missing among numbers and dates. Among other text they can be categories: "NA" is Namibia.
_PLACEHOLDERS = frozenset(
    {text.lower() for text in _NULL_TEXTS}
    | {"?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "na", "none", "-nan", "+nan", "\\n"}
    | {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
# Stricter than `float`, which accepts the code 1_12.
_NUMBER = re.compile(r"[-+]?+(?:(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?\d++)?+|(?i:inf|infinity))")
# The minus sign, and the full-width minus, plus and decimal point.
_ASCII_PUNCTUATION = str.maketrans("\u2212\uff0d\uff0b\uff0e", "--+.")


class ParsedValue(NamedTuple):
    """A parsed value. `number` is in seconds for dates, times and durations, and None for other text."""

    text: str  # as in the frame if `is_text`, and otherwise the canonical format of `number`
    kinds: Kinds
    number: float | None
    is_text: bool

    def get_key(self) -> tuple[Kinds, float | None]:
        """Return a key that is equal for equal values, whatever their format."""
        if self.kinds <= NUMBER_OR_BOOLEAN:
            return NUMBER, self.number
        return DATETIME if self.kinds == DATETIME else DURATION, self.number and round(self.number, 6)


MISSING = ParsedValue("", frozenset(), None, is_text=False)


class ValueParser:
    """Converts raw values to `ParsedValue`, given the `missing` argument of a `TableEncoder`."""

    def __init__(self, missing: Iterable[str]) -> None:
        values = list(map(parse_text, missing))
        self._null_texts = _NULL_TEXTS | {value.text for value in values}
        self._placeholders = _PLACEHOLDERS | {value.text.lower() for value in values}
        self.missing_keys = {value.get_key() for value in values if value.number is not None}

    def parse_value(self, raw: object) -> ParsedValue:
        value = parse_text(raw) if isinstance(raw, str) else _parse_object(raw)
        is_missing = value.text in self._null_texts or (
            self.missing_keys and not value.is_text and self.is_placeholder(value)
        )
        return MISSING if is_missing else value

    def parse_label(self, raw: str) -> ParsedValue:
        """Parse `raw` as text only. Faster than `parse_value` where the number is not needed."""
        text = normalize_text(raw.rstrip(_PADDING))
        return MISSING if text in self._null_texts else ParsedValue(text, TEXT, None, True)

    def is_placeholder(self, value: ParsedValue) -> bool:
        """Return whether `value` denotes a missing value, provided that it is not a category."""
        if value.number is None:
            return value.text.lower() in self._placeholders
        return bool(self.missing_keys) and value.get_key() in self.missing_keys


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def parse_text(text: str) -> ParsedValue:
    text = normalize_text(text.rstrip(_PADDING))
    if len(text) > MAX_PARSED_LENGTH:
        return ParsedValue(text, TEXT, None, True)
    if _NUMBER.fullmatch(digits := text if text.isascii() else text.translate(_ASCII_PUNCTUATION)):
        number = float(digits)
        if MAX_EXACT_INTEGER <= abs(number) < math.inf and "e" not in digits.lower():
            number = int(Decimal(digits))
        return ParsedValue(text, NUMBER_OR_BOOLEAN if number in (0, 1) else NUMBER, number, True)
    if temporal := parse_temporal_text(text):
        return ParsedValue(text, *temporal, True)
    if text.lower() in ("true", "false"):
        return ParsedValue(text, BOOLEAN, text.lower() == "true", True)
    return ParsedValue(text, TEXT, None, True)


def _parse_object(raw: object) -> ParsedValue:
    if isinstance(raw, (np.datetime64, np.timedelta64)):
        raw = raw.astype(f"{raw.dtype.kind}8[us]").item()
    if is_null(raw):
        return MISSING
    if isinstance(raw, (date, time, timedelta)):
        return _parse_temporal(raw)
    if isinstance(raw, (bool, np.bool_)):
        return ParsedValue(str(raw), BOOLEAN, bool(raw), False)
    if isinstance(raw, (float, int, Decimal, Real)):
        return _parse_number(raw)
    if hasattr(raw, "start_time"):  # a pandas Period
        return _parse_temporal(raw.start_time)
    return parse_text(raw.decode(errors="backslashreplace") if isinstance(raw, bytes) else str(raw))


def is_null(raw: object) -> bool:
    """Return whether `raw` is None, a NaN, a NaT or pandas.NA."""
    return raw is None or type(raw).__name__ == "NAType" or bool(raw != raw)


def _parse_number(raw: Any) -> ParsedValue:
    # The shortest decimal representation of a float32 is the one in its source file.
    number = float(str(raw) if isinstance(raw, np.floating) else raw)
    if number.is_integer() and (abs(number) < MAX_EXACT_INTEGER or not isinstance(raw, (float, np.floating))):
        number = int(raw)
    return ParsedValue(str(number), NUMBER_OR_BOOLEAN if number in (0, 1) else NUMBER, number, False)


def _parse_temporal(raw: date | time | timedelta) -> ParsedValue:
    if isinstance(raw, timedelta):
        return ParsedValue(timedelta.__str__(raw), DURATION, raw.total_seconds(), False)
    if isinstance(raw, time):
        return ParsedValue(str(raw), TIME, convert_to_timestamp(datetime.combine(_EPOCH, raw)), False)
    if not isinstance(raw, datetime):
        return ParsedValue(str(raw), DATETIME, (raw - _EPOCH).total_seconds(), False)
    timestamp = convert_to_timestamp(raw)
    text = str(datetime.fromtimestamp(timestamp, UTC)).removesuffix("+00:00").removesuffix(" 00:00:00")
    return ParsedValue(text, DATETIME, timestamp, False)


def read_column(series: Any, *, exact_integers: bool) -> Array:
    """Return the values of a narwhals, pandas or Polars series.

    `exact_integers` keeps the nullable integers that a conversion to float64 would round.
    """
    dtype = series.dtype
    dtype_name = type(dtype).__name__
    if dtype_name in _DTYPES_WITHOUT_ARRAY:
        return np.fromiter(series.to_list(), object)
    # pandas would create an object for each value of a column with a time zone. `dtype.base` gives UTC.
    array: Array = series.to_numpy(dtype.base) if dtype_name == "DatetimeTZDtype" else series.to_numpy()
    if dtype_name == "Categorical" and series.null_count():
        # Arrow converts the nulls of a dictionary column to its first value.
        array = array.astype(object if array.dtype.kind in "biu" else array.dtype)
        array[series.is_null().to_numpy()] = None
    may_be_rounded = exact_integers and array.dtype == np.float64 and np.count_nonzero(np.isnan(array))
    if may_be_rounded and (np.abs(array) >= MAX_EXACT_INTEGER).any():
        return np.fromiter(series.to_list(), object)
    return array


def convert_to_objects(array: Array) -> list[object]:
    """Return the values as Python objects. `tolist` alone converts nanosecond times to integers."""
    if array.dtype.kind in "mM":
        array = array.astype(f"{array.dtype.kind}8[us]")
    return array.tolist()  # type: ignore[no-any-return]


def count_values(array: Array, parser: ValueParser) -> Counter[ParsedValue]:
    """Return the row count of each distinct parsed value."""
    if array.dtype.kind == "O":
        raw_counts: Iterable[tuple[object, int]] = Counter(array.tolist()).items()
    else:
        unique_values, row_counts = np.unique(array, return_counts=True)
        raw_counts = zip(
            unique_values if array.dtype.kind == "f" else convert_to_objects(unique_values),
            row_counts.tolist(),
            strict=True,
        )
    counts: Counter[ParsedValue] = Counter()
    for raw, row_count in raw_counts:
        value = parser.parse_value(raw)
        counts[value] = counts.get(value, 0) + row_count
    return counts


class _MemoizedFunction(dict[object, float]):
    def __init__(self, function: Callable[[object], float]) -> None:
        self._function = function

    def __missing__(self, raw: object) -> float:
        result = self[raw] = self._function(raw)
        return result


def map_values(function: Callable[[object], float], array: Array, dtype: type[np.generic]) -> Array:
    """Apply `function` to each element of `array`, with one call per distinct value."""
    return np.fromiter(
        map(_MemoizedFunction(function).__getitem__, convert_to_objects(array)), dtype, len(array)
    )
