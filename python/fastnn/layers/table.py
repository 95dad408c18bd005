"""The layer that encodes data frames with categorical columns and missing values."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .. import ops
from ..base.arguments import validate_integer
from ..base.arrays import Array, FloatArray
from ..base.dataframes import is_frame, wrap_frame
from ..data.tables.categorical_columns import CategoricalColumn, LegacyCategoricalColumn, fit_categories
from ..data.tables.column_kinds import infer_numeric_kinds, may_have_integer_codes
from ..data.tables.numeric_columns import (
    NumericColumn,
    fit_numeric_array,
    fit_numeric_values,
    has_numeric_dtype,
)
from ..data.tables.state import has_features, validate_columns
from ..data.tables.values import ColumnEntry, ValueParser, count_values, read_column
from ..graph.nodes import Value
from ..graph.trace import require_trace
from ..ops.sparse import densify_rows
from .encoder import _Encoder

type _Column = NumericColumn | CategoricalColumn | LegacyCategoricalColumn

# The lookup tables of each encoder, with the `columns` and `missing` that they are derived from. They are
# not attributes, so that tracing, copying and saving ignore them.
_COLUMN_CACHE: WeakKeyDictionary[TableEncoder, tuple[object, list[str], dict[str, _Column]]]
_COLUMN_CACHE = WeakKeyDictionary()


class TableEncoder(_Encoder):
    """Encodes a pandas, Polars or Arrow frame of N rows as (N, len(features)). It must be the first layer.

    Numbers, booleans, dates, times and durations become `(value - mean) / deviation`, whatever their dtype. A
    missing value is imputed with the median, and a column with missing values in training gains an indicator
    feature. Text, categorical dtypes and the `categorical` columns are one-hot encoded: there is a feature
    for each of the `max_categories` most frequent values that occur in two or more rows, and any other value
    is all zeros. Values in `missing` count as missing, as do common placeholders in numeric columns, such as
    "?" and "NA".

    The first `fit` computes the statistics and categories from the training rows, and they are saved with the
    model. Columns are matched by name, and must keep their kind of values.
    """

    _untraced = _Encoder._untraced | {"columns"}
    # The fitted state, as data/tables/state.py defines it. It is replaced, never mutated.
    columns: dict[str, ColumnEntry] | None = None

    def __init__(
        self,
        *,
        categorical: Sequence[str] = (),
        missing: Sequence[str] = (),
        max_categories: int = 100,
        input: str | int | None = None,
    ) -> None:
        super().__init__(input)
        if isinstance(categorical, str) or isinstance(missing, str):
            raise TypeError(
                f"categorical and missing must be lists of strings, got categorical={categorical!r} and "
                f"missing={missing!r}"
            )
        self.categorical, self.missing = list(map(str, categorical)), list(map(str, missing))
        self.max_categories = validate_integer("max_categories", max_categories)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "columns" and value is not None:
            validate_columns(value)
        super().__setattr__(name, value)

    @property
    def features(self) -> list[str]:
        """The name of each output feature."""
        numeric, categorical = self._get_fitted_entries()
        names = [
            name + suffix
            for name, entry in numeric.items()
            for suffix in ("", " is missing")[: 1 + entry["had_gaps"]]
        ]
        return names + [
            f"{name} is {value or 'missing'}"
            for name, entry in categorical.items()
            for value in entry["categories"]
        ]

    def forward(self, x: Value) -> Value:
        """`x` holds the numeric features, then the one-hot index of each categorical column, or -1."""
        column_count, width = self._get_one_hot_layout()
        if not require_trace().is_encoded(x):
            raise ValueError(
                "TableEncoder takes a data frame that is passed to its model, and must be the first layer, "
                f"got a tensor x of shape {x.shape}"
            )
        if not column_count:
            return x
        codes = x[:, -column_count:]
        one_hot = densify_rows(ops.relu(codes), codes >= 0, width)
        return one_hot if len(self.features) == width else ops.concatenate([x[:, :-column_count], one_hot])

    def _get_extra_state(self) -> dict[str, object]:
        fitted = {} if self.columns is None else {"columns": self.columns, "missing": self.missing}
        return super()._get_extra_state() | fitted

    def _get_traced_attributes(self) -> Iterable[object]:
        """A compiled program depends on `columns` only through the one-hot layout."""
        return [*super()._get_traced_attributes(), self.columns and self._get_one_hot_layout()]

    def _get_one_hot_layout(self) -> tuple[int, int]:
        """Return the number of columns that have categories, and the total number of categories."""
        _, categorical = self._get_fitted_entries()
        return len(categorical), sum(len(entry["categories"]) for entry in categorical.values())

    def _get_fitted_entries(self) -> tuple[dict[str, ColumnEntry], dict[str, ColumnEntry]]:
        """Return the numeric and the categorical entries that have features."""
        if self.columns is None:
            raise ValueError("TableEncoder is not fitted (columns is None): call fit with a data frame first")
        numeric = {name: entry for name, entry in self.columns.items() if "categories" not in entry}
        return numeric, {name: entry for name, entry in self.columns.items() if entry.get("categories")}

    def _accepts_input(self, data: object) -> bool:
        return is_frame(data)

    def _fit_columns(self, name: str, frame: object, row_indices: Array | None) -> None:
        self._record_attributes()
        parser, columns = ValueParser(self.missing), {}
        categorical = {*self.categorical, *_find_categorical_dtypes(name, frame)}
        for label, series in _select_columns(name, frame, self.categorical).items():
            description = f"the column {label!r} of {name}"
            try:
                array = read_column(series, exact_integers=True)
                columns[label] = self._fit_column(
                    description, array, row_indices, parser, label in categorical
                )
            except TypeError as error:
                raise _create_nested_error(description, error) from error
        if not has_features(columns):  # The next layer needs an input.
            next(iter(columns.values()))["categories"] = [""]
        self.columns = columns

    def _fit_column(
        self,
        description: str,
        array: Array,
        row_indices: Array | None,
        parser: ValueParser,
        is_categorical: bool,
    ) -> ColumnEntry:
        training_array = array if row_indices is None else array[row_indices]
        is_numeric = (
            not is_categorical and has_numeric_dtype(array) and not may_have_integer_codes(training_array)
        )
        if is_numeric and (entry := fit_numeric_array(training_array, parser)):
            return entry
        counts = count_values(training_array, parser)
        if not is_categorical:
            present_counts = Counter(
                {value: count for value, count in counts.items() if not parser.is_placeholder(value)}
            )
            if kinds := infer_numeric_kinds(description, present_counts, self.max_categories):
                return fit_numeric_values(present_counts, counts.total() - present_counts.total(), kinds)
        return fit_categories(counts, array, parser, self.max_categories)

    def _encode_input(self, name: str, data: object) -> FloatArray:
        columns = self._get_column_encoders()
        series, features = _select_columns(name, data, columns), []
        for label, column in columns.items():
            description = f"the column {label!r} of {name}"
            try:
                features += column.encode_series(description, series[label])
            except TypeError as error:
                raise _create_nested_error(description, error) from error
        return np.stack(features, axis=1, dtype=np.float32)

    def _get_column_encoders(self) -> dict[str, _Column]:
        """Return an encoder for each column that has features, in the order of the features."""
        cached = _COLUMN_CACHE.get(self)
        if cached is not None and cached[0] is self.columns and cached[1] == self.missing:
            return cached[2]
        columns, (numeric, categorical) = self.columns, self._get_fitted_entries()
        parser, offset = ValueParser(self.missing), 0
        encoders: dict[str, _Column] = {
            label: NumericColumn(entry, parser) for label, entry in numeric.items()
        }
        for label, entry in categorical.items():
            encoders[label] = (
                CategoricalColumn(entry, parser, offset)
                if "kinds" in entry
                else LegacyCategoricalColumn(entry, self.missing, offset)
            )
            offset += len(entry["categories"])
        _COLUMN_CACHE[self] = columns, list(self.missing), encoders
        return encoders


def _select_columns(name: str, data: Any, required: Iterable[str]) -> dict[str, Any]:
    """Return the series of a frame by name, for `read_column`."""
    # Wrapping would make the encoding of one row 1.5 times slower. pandas and Polars do not need it.
    frame = data if hasattr(type(data), "to_numpy") else wrap_frame(name, data)
    labels = list(frame.columns)
    get_column = getattr(type(frame), "get_column", type(frame).__getitem__)
    series = {str(label): get_column(frame, label) for label in labels}
    if len(series) < len(labels) or not series or not len(frame):
        raise ValueError(
            f"{name} must have at least one row, and columns with distinct names, got {len(frame)} rows with "
            f"the columns {labels}"
        )
    if missing_labels := [label for label in required if label not in series]:
        raise ValueError(f"{name} lacks the columns {missing_labels}, got the columns {list(series)}")
    return series


def _find_categorical_dtypes(name: str, frame: object) -> list[str]:
    """Return the names of the columns that have a categorical, enum or dictionary dtype."""
    import narwhals  # noqa: PLC0415  (slow to import)

    schema = wrap_frame(name, frame).schema
    return [str(label) for label, dtype in schema.items() if dtype in (narwhals.Categorical, narwhals.Enum)]


def _create_nested_error(description: str, error: TypeError) -> TypeError:
    """Return the error for a column of unhashable values, such as lists or dicts."""
    return TypeError(f"{description} must hold scalar values: {error}")
