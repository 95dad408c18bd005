"""Maps the values of a categorical column to the indices of its one-hot features."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from ...base.arrays import Array
from .values import (
    MAX_EXACT_INTEGER,
    MISSING,
    NUMBER,
    NUMBER_OR_BOOLEAN,
    TEXT,
    ColumnEntry,
    ParsedValue,
    ValueParser,
    count_values,
    is_null,
    map_values,
    normalize_text,
    parse_text,
    read_column,
)

UNKNOWN = -1
# A value that occurs in one row can identify a person, and no model generalizes from it.
_MIN_ROW_COUNT = 2
FLOAT_TYPES: dict[int, type[np.floating]] = {16: np.float16, 32: np.float32, 64: np.float64}


class CategoricalColumn:
    """Encodes one column, given its entry in `TableEncoder.columns` and the index of its first feature.

    Text matches the category with equal text, or else the one that differs in letter case or leading zeros.
    If the value or the training column is not text, its format is unknown, so it matches numerically.
    """

    def __init__(self, entry: ColumnEntry, parser: ValueParser, offset: int) -> None:
        self._parser = parser
        self._kinds, self._was_text = frozenset(entry["kinds"]), entry["was_text"]
        self._float_bits = entry["float_bits"]
        self._indices = {
            text: index
            for index, text in enumerate(entry["categories"], offset)
            if not text or parser.parse_value(text) is not MISSING
        }
        self._categories = [parse_text(text) for text in self._indices if text]
        has_temporal_category = any(
            value.kinds.isdisjoint(TEXT | NUMBER_OR_BOOLEAN) for value in self._categories
        )
        # One CSV reader keeps a placeholder such as "None" as text, where another returns a null.
        placeholders = [value.text for value in self._categories if parser.is_placeholder(value)]
        if len(placeholders) == 1:
            self._indices.setdefault(MISSING.text, self._indices[placeholders[0]])
        self._ignores_text_values = self._was_text and not has_temporal_category and not parser.missing_keys
        # Raw values that need no parsing.
        self._raw_indices: dict[object, int] = {**self._indices}
        for value in () if self._was_text else self._categories:
            if (
                value.text.isdecimal()
                and value.text == str(integer := int(value.text))
                and integer < MAX_EXACT_INTEGER
            ):
                self._raw_indices[integer] = self._indices[value.text]
        exact = set(entry["exact"])
        inexact = (value for value in self._categories if value.text not in exact)
        self._by_folded_text = _group_texts(inexact, lambda value: _fold_text(value.text))
        self._by_value: dict[int, dict[Hashable, list[str]]] = {}

    def encode_series(self, description: str, series: Any) -> list[Array]:
        """Return the feature index of each value, or `UNKNOWN`."""
        array = read_column(series, exact_integers=True)
        float_bits = _get_float_bits(array)

        raw_indices = self._raw_indices if float_bits in (0, 64) else {}
        unknown_values = []

        def find_index(raw: object) -> int:
            if raw in raw_indices:
                return raw_indices[raw]
            if self._ignores_text_values and isinstance(raw, str):
                value = self._parser.parse_label(raw)
            else:
                value = self._parser.parse_value(array.dtype.type(raw) if float_bits else raw)
            matches = self._find_matches(value, float_bits or (64 if isinstance(raw, float) else 0))
            if len(matches) > 1:
                raise ValueError(
                    f"{description} has {raw!r}, which matches several categories, {matches}: read the "
                    "column as text, and format the value as in the training rows"
                )
            if not matches:
                unknown_values.append(value)
            return self._indices.get(matches[0], UNKNOWN) if matches else UNKNOWN

        indices = map_values(find_index, array, np.int32)
        if unknown_values and self._kinds and indices.max() <= self._indices.get(MISSING.text, UNKNOWN):
            self._validate_kinds(description, unknown_values)
        return [indices]

    def _find_matches(self, value: ParsedValue, float_bits: int) -> list[str]:
        is_exact = value.is_text or (not self._was_text and float_bits in (0, 64, self._float_bits))
        if value is MISSING or (is_exact and value.text in self._indices):
            return [value.text]
        if value.is_text:
            if matches := self._by_folded_text.get(_fold_text(value.text)):
                return matches
            if self._parser.is_placeholder(value):
                return [MISSING.text]
            if value.number is None or (self._was_text and value.kinds <= NUMBER_OR_BOOLEAN):
                return []
        bits = min(float_bits, self._float_bits) or max(float_bits, self._float_bits)
        if bits not in self._by_value:
            values = (category for category in self._categories if category.number is not None)
            self._by_value[bits] = _group_texts(values, lambda category: _get_rounded_key(category, bits))
        return self._by_value[bits].get(_get_rounded_key(value, bits), [])

    def _validate_kinds(self, description: str, values: list[ParsedValue]) -> None:
        """Raise if no value has a kind seen in training. A single text is treated as an unknown category."""
        if len(values) == 1 and values[0].is_text:
            return
        parsed_values = (parse_text(value.text) if value.is_text else value for value in values)
        example = next(parsed_values)
        if all(value.kinds.isdisjoint(self._kinds) for value in chain([example], parsed_values)):
            raise ValueError(
                f"{description} held categories of the kinds {sorted(self._kinds)} in fit, but has only "
                f"other kinds, such as the {max(example.kinds)} {example.text!r}: convert it to those kinds"
            )


class LegacyCategoricalColumn:
    """Encodes a column that version 0.2.0 fitted, whose categories are `str` of the raw values."""

    def __init__(self, entry: ColumnEntry, missing: Iterable[str], offset: int) -> None:
        self._missing = set(missing)
        self._indices = {text: index for index, text in enumerate(entry["categories"], offset)}
        self._unpadded = {_strip_leading_zeros(text): index for text, index in self._indices.items()}

    def encode_series(self, description: str, series: Any) -> list[Array]:
        # The categories of a pandas column with a time zone are in local time.
        is_zoned = hasattr(series.dtype, "tz")
        array = series.to_numpy() if is_zoned else read_column(series, exact_integers=False)
        return [map_values(self._find_index, array.astype(object, copy=False), np.int32)]

    def _find_index(self, raw: Any) -> int:
        is_integer = isinstance(raw, (float, np.floating)) and float(raw).is_integer()
        text = "" if is_null(raw) else normalize_text(str(int(raw) if is_integer else raw))
        text = "" if text in self._missing else text
        return self._indices.get(text, self._unpadded.get(_strip_leading_zeros(text), UNKNOWN))


def fit_categories(
    counts: Counter[ParsedValue], array: Array, parser: ValueParser, max_categories: int
) -> ColumnEntry:
    """Return the entry for the training values in `counts`. `array` also has the validation rows."""
    present_values = [value for value in counts if not parser.is_placeholder(value)]
    kinds = frozenset().union(*{value.kinds for value in present_values})
    was_text = all(value.is_text for value in present_values)
    # pandas infers dtypes chunk by chunk, so one column can have both "250.00" and 250.0.
    text_values = (
        () if was_text else (value for value in present_values if value.is_text and value.number is not None)
    )
    texts_by_key = _group_texts(text_values, ParsedValue.get_key)
    text_counts: Counter[str] = Counter()
    for value, row_count in counts.items():
        text = value.text
        if kinds and not kinds >= TEXT and parser.is_placeholder(value):
            text = MISSING.text
        elif not value.is_text and len(matches := texts_by_key.get(value.get_key(), [])) == 1:
            text = matches[0]
        text_counts[text] = text_counts.get(text, 0) + row_count
    repeated_texts = [
        text for text, row_count in text_counts.items() if row_count >= _MIN_ROW_COUNT or not text
    ]
    categories = sorted(
        heapq.nsmallest(max_categories, repeated_texts, lambda text: (-text_counts[text], text))
    )
    return {
        "categories": categories,
        "kinds": sorted(kinds),
        "was_text": was_text,
        "float_bits": _get_float_bits(array),
        "exact": _find_exact_categories(categories, text_counts, array, parser),
    }


def _find_exact_categories(
    categories: list[str], text_counts: Counter[str], array: Array, parser: ValueParser
) -> list[str]:
    """Return the categories that must match exactly, since `array` has a distinct, similar value."""
    groups = defaultdict(list)
    for text in categories:
        groups[_fold_text(text)].append(text)
    texts: Iterable[str] = text_counts
    if len(groups) < len(categories):  # so that no validation row is ambiguous
        texts = {value.text for value in count_values(array, parser)}
    exact = set()
    for text in texts:
        group = groups.get(_fold_text(text), [])
        if any(category != text for category in group):
            # Another letter case in a single row is a typo, unless it is ambiguous.
            is_distinct = text not in group and (len(group) > 1 or text_counts[text] >= _MIN_ROW_COUNT)
            if is_distinct or text.isdecimal():
                exact.update(group)
    return sorted(exact)


def _get_float_bits(array: Array) -> int:
    return min(8 * array.itemsize, 64) if array.dtype.kind == "f" else 0


def _get_rounded_key(value: ParsedValue, float_bits: int) -> Hashable:
    kinds, number = value.get_key()
    if kinds != NUMBER or not float_bits:
        return kinds, number
    with np.errstate(over="ignore"):
        return kinds, float(FLOAT_TYPES[float_bits](number))


def _group_texts(
    values: Iterable[ParsedValue], get_key: Callable[[ParsedValue], Hashable]
) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for value in values:
        groups[get_key(value)].append(value.text)
    return dict(groups)


def _fold_text(text: str) -> str:
    return _strip_leading_zeros(text.casefold())


def _strip_leading_zeros(text: str) -> str:
    return text.lstrip("0") or "0" if text.isdecimal() else text
