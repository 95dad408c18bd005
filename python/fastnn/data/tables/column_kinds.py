"""Infers from the training values of a column whether it is numeric or categorical."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from ...base.arrays import Array
from .temporal_text import MONTH_PATTERN
from .values import BOOLEAN, MAX_PARSED_LENGTH, NUMBER, NUMBER_OR_BOOLEAN, Kinds, ParsedValue

# Text in at most this fraction of the rows is an error in a numeric column, not a category.
_MAX_INVALID_FRACTION = 0.1
# A rating scale with an "unknown" level has at most this many distinct numbers. A measurement has more.
_MAX_LEVEL_COUNT = 12
# A column with more distinct numbers is not inferred to hold codes.
_MAX_CODE_COUNT = 100
# A standardized float32 feature resolves about this many intervals of its range.
_FLOAT32_INTERVAL_COUNT = 2**23

_GROUP_SEPARATOR = r"[,.'\u2019\s]"
_AMOUNT = rf"(?:\d*[.,]?\d+|\d{{1,3}}(?:{_GROUP_SEPARATOR}\d{{2,3}})*{_GROUP_SEPARATOR}\d{{3}}(?:[.,]\d+)?)"
_CURRENCY = r"(?:[a-z]{0,2}\$|[€£¥₹₩₽₺]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|kr|zł)"
_SIGN = r"[-+\u2212]?"
# Prefixes of the month names of other western European languages.
_OTHER_MONTHS = (
    "janv|janu|janei|ene|genn|f[eé][bv]r|fever|m[aä]r[sçz]|maart|a[bv]r|ma[iy]|mei|magg|ju[iln]|giu"
)
_OTHER_MONTHS += "|lugl|ago|août|se[pt]t|o[ckut]t|novi?e|d[eéi][cz]"
_MONTH = rf"(?:{MONTH_PATTERN}|(?:{_OTHER_MONTHS})[^\W\d]{{0,6}})\.?"
_CLOCK_SUFFIX = r"(?:[ ,t]+(?:at )?\d\d?[:.h]\d\d.*| \d\d? ?[ap]m)?"
# Numbers and dates whose value depends on a locale, a unit, a century or a time zone abbreviation.
_FORMATTED = re.compile(
    rf"\(?{_SIGN}(?:{_CURRENCY}\s?)?{_SIGN}{_AMOUNT}(?:e[-+]\d+)?(?:\s?(?:%|{_CURRENCY}))?[-)]?"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d\d?([-/.]) ?\d\d?\1 ?(?:\d\d|\d{{4}})|\d{{4}}([-/.])\d\d?\2\d\d?"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.| de)?[-/ ]?)?{_MONTH}(?:[-/ ]\d\d?,?)?(?: de)?[-/ ']+(?:\d\d|\d{{4}})"
    rf"|\d\d?[- ]{_MONTH}|\d\d?{_MONTH}\d\d){_CLOCK_SUFFIX}"
    r"|\d+:[0-5]\d(?:[:.]\d+)*|(?:\d+ ?[dhm] ?)+\d+ ?[hms]|q[1-4][-/ ']+\d\d|[1-4]q\d\d(?:\d\d)?"
    r"|(?:19|20)\d\d[- ]?[hs][12]|[0-3]\d/[0-3]\d"
    rf"|(?:19|20)\d\d\D{{1,2}}[01]?\d\D{{1,2}}[0-3]?\d\D?{_CLOCK_SUFFIX}",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(rf"{_SIGN}{_CURRENCY}?{_AMOUNT}\s?((?:[^\W\d]|[°/ ]){{1,12}}[23]?)", re.IGNORECASE)
_DIGIT = re.compile(r"\d")
_CODE = re.compile(r"\d+(?:[.eE]\d+)?")


def infer_numeric_kinds(description: str, counts: Counter[ParsedValue], max_categories: int) -> Kinds | None:
    """Return the kinds that all values share, or None for a categorical column.

    `counts` has the row count of each value that is not missing. An ambiguous column raises ValueError.
    """
    text_values = [value for value in counts if value.number is None]
    if text_values:
        _reject_numeric_text(description, counts, text_values, max_categories)
        return None
    if not counts:
        return None
    examples = {value.kinds: value.text for value in counts}
    kinds = frozenset.intersection(*examples)
    if not kinds:
        raise ValueError(
            f"{description} mixes kinds of values, such as {sorted(examples.values())}: convert them to one "
            "kind, list placeholders in missing=, or list the column in categorical="
        )
    is_code = kinds >= NUMBER and (_has_integer_codes(counts) or _has_text_codes(description, counts))
    return None if is_code else kinds


def may_have_integer_codes(array: Array) -> bool:
    """Return False if an array of a numeric dtype is numeric, without `infer_numeric_kinds`."""
    if array.dtype.kind not in "iuf":
        return False
    values = np.abs(array, dtype=np.float64)
    return bool((values >= _FLOAT32_INTERVAL_COUNT).any()) and (
        len(np.unique(array[: 10 * _MAX_CODE_COUNT])) <= _MAX_CODE_COUNT
    )


def _reject_numeric_text(
    description: str, counts: Counter[ParsedValue], text_values: list[ParsedValue], max_categories: int
) -> None:
    """Raise if a column contains text only because of number formats or a few invalid values."""
    formatted_values = _find_formatted_values(text_values)
    other_values = [value for value in text_values if value not in formatted_values]
    numeric_values = [
        value
        for value in counts
        if (value.number is not None and value.kinds != BOOLEAN) or value in formatted_values
    ]
    if other_values:
        numeric_row_count, other_row_count = (
            sum(map(counts.__getitem__, part)) for part in (numeric_values, other_values)
        )
        is_numeric = len(numeric_values) > _MAX_LEVEL_COUNT * len(other_values) or (
            numeric_row_count > other_row_count
            and (
                other_row_count <= max(_MAX_INVALID_FRACTION * counts.total(), len(other_values) == 1)
                or len(numeric_values) > max_categories
                or all(not value.kinds <= NUMBER_OR_BOOLEAN for value in numeric_values)
            )
        )
        if not is_numeric:
            return
    if formatted_values:
        example = next(value.text for value in text_values if value in formatted_values)
        raise ValueError(
            f"{description} has numbers or dates as text, such as {example!r}: convert them, as with "
            "read_csv's decimal=, thousands= or parse_dates=, or list the column in categorical="
        )
    raise ValueError(
        f"{description} has values such as {numeric_values[0].text!r}, and text such as "
        f"{other_values[0].text!r}: list that text in missing=, or the column in categorical="
    )


def _find_formatted_values(text_values: list[ParsedValue]) -> set[ParsedValue]:
    """Return the values that are numbers or dates in a format that is not parsed."""
    formatted_values: set[ParsedValue] = set()
    by_unit = defaultdict(list)
    for value in text_values:
        if len(value.text) > MAX_PARSED_LENGTH or not _DIGIT.search(value.text):
            continue
        if _FORMATTED.fullmatch(value.text):
            formatted_values.add(value)
        elif match := _WITH_UNIT.fullmatch(value.text):
            by_unit[match[1]].append(value)
    # Weights such as "72 kg" share a unit. Seats such as "12A" have many suffixes.
    measurements = max(by_unit.values(), key=len, default=[])
    if len(measurements) > max(_MAX_LEVEL_COUNT, len(text_values) / 2):
        formatted_values.update(measurements)
    return formatted_values


def _has_few_repeated_values(counts: Counter[ParsedValue]) -> bool:
    return len(counts) <= _MAX_CODE_COUNT and counts.total() >= 2 * len(counts)


def _has_integer_codes(counts: Counter[ParsedValue]) -> bool:
    """Return whether the values are a few large integers that standardization would merge."""
    if not _has_few_repeated_values(counts):
        return False
    numbers = sorted({value.number or 0 for value in counts})
    resolution = (numbers[-1] - numbers[0]) / _FLOAT32_INTERVAL_COUNT
    return all(number % 1 == 0 for number in numbers) and any(
        abs(low) >= _FLOAT32_INTERVAL_COUNT and high - low < resolution for low, high in pairwise(numbers)
    )


def _has_text_codes(description: str, counts: Counter[ParsedValue]) -> bool:
    """Return whether the values are codes that a conversion to float would merge, such as 007 and 7."""
    first_by_number: dict[float | None, ParsedValue] = {}
    collisions = [
        (first, value)
        for value in counts
        if value.is_text and (first := first_by_number.setdefault(value.number, value)) is not value
    ]
    if not collisions or not all(_CODE.fullmatch(value.text) for value in counts):
        return False
    # One number is often written as both 2 and 2.0.
    if any(("." in first.text) != ("." in value.text) for first, value in collisions):
        return False
    if _has_few_repeated_values(counts):
        return True
    for first, value in collisions:
        if "." not in value.text:
            raise ValueError(
                f"{description} has both {first.text!r} and {value.text!r}, which are equal as numbers and "
                "distinct as codes: convert the column to numbers, or list it in categorical="
            )
    return False
