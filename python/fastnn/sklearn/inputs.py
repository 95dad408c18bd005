"""Validation and conversion of the estimators' parameters and data."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import assert_all_finite, check_array
from sklearn.utils.validation import validate_data

from ..base.arrays import Array, InvalidValueError, check_values, convert_to_array
from ..base.dataframes import is_frame, wrap_frame

type Features = Array | csr_array | csr_matrix
type Seed = int | np.random.RandomState | None
type ClassWeight = dict[Any, float] | str | None

_MAX_MERGED_ELEMENTS = 2**20


def store_parameters(arguments: dict[str, Any]) -> None:
    """Store a constructor's `locals()` as attributes of `self`, unchanged, as scikit-learn requires."""
    vars(arguments["self"]).update({name: value for name, value in arguments.items() if name != "self"})


def convert_input(name: str, data: Any) -> Any:
    """Return `data` as a NumPy array, sparse matrix or data frame, with its values and dtype unchanged.

    All data passes through here before scikit-learn's validation, which would drop a mask, reject a tensor
    and ignore the column names of an Arrow record batch.
    """
    if data is None or issparse(data):
        return data
    if is_frame(data):
        return data if hasattr(data, "iloc") else wrap_frame(name, data).to_native()
    return convert_to_array(name, data)


def convert_targets(name: str, y: Any) -> Any:
    """Return `convert_input(name, y)` in dense form. Reject missing values, which would become labels."""
    targets = y.toarray() if issparse(y) else convert_input(name, y)
    if not isinstance(targets, np.ndarray):
        return targets
    # In a list of strings, NumPy converts NaN to the string "nan".
    is_string_list = targets.dtype.kind in "US" and isinstance(y, list | tuple)
    if is_string_list or targets.dtype.kind in "OTMm":
        values = np.atleast_1d(np.array(y if is_string_list else targets, object))
        for index, value in enumerate(values.flat):
            if type(value) is not str and _is_missing(value):
                raise InvalidValueError.from_flat_index(
                    f"{name} must not contain missing values, but", values, index
                )
    return targets


def _is_missing(value: Any) -> bool:
    """NaN and NaT are unequal to themselves. `pandas.NA` and `numpy.ma.masked` propagate through `==`."""
    if value is None:
        return True
    is_equal = value == value
    return not is_equal if isinstance(is_equal, bool | np.bool_) else is_equal is value


def validate_features(
    estimator: BaseEstimator, X: Any, *, reset: bool = False, allow_nd: bool = False
) -> Features:
    """Return `X` as a C-contiguous array or CSR matrix. It keeps its dtype: kernels convert each batch."""
    if reset or not _can_skip_validation(estimator, X):
        options = {"accept_sparse": "csr", "order": "C", "ensure_all_finite": False, "allow_nd": allow_nd}
        X = validate_data(estimator, convert_input("X", X), reset=reset, **options)
    try:
        check_float32_range("X", X)
    except InvalidValueError:  # NaN and infinity get scikit-learn's message
        assert_all_finite(X, estimator_name=type(estimator).__name__, input_name="X")
        raise
    return X


def _can_skip_validation(estimator: BaseEstimator, X: object) -> bool:
    """Return whether `validate_data`, which is far slower than this check, would return `X` unchanged."""
    return bool(
        type(X) is np.ndarray
        and X.dtype.char in "fd"
        and X.size
        and X.flags.c_contiguous
        and X.shape[1:] == (getattr(estimator, "n_features_in_", None),)
        and not hasattr(estimator, "feature_names_in_")
    )


def check_float32_range(name: str, data: Features) -> None:
    """Raise `InvalidValueError` unless all values of an array or CSR matrix are finite in float32."""
    if isinstance(data, np.ndarray):
        check_values(name, data)
    else:
        check_values(f"{name}.data", data.data[: data.nnz])


def validate_samples(
    estimator: BaseEstimator, X: object, y: object, *, reset: bool
) -> tuple[Features, Array]:
    """Return `X` in the layout of `validate_features`, and `y` as an array with as many rows."""
    X, y = convert_input("X", X), convert_targets("y", y)
    options = {"accept_sparse": "csr", "order": "C", "y_numeric": not is_classifier(estimator)}
    features, targets = validate_data(estimator, X, y, reset=reset, multi_output=True, **options)
    return features, targets


def get_float_dtype(data: object) -> type[np.floating]:
    """Return the dtype that scikit-learn computes in for `data`."""
    return np.float32 if getattr(data, "dtype", None) == np.float32 else np.float64


def validate_sample_weight(sample_weight: object, row_count: int) -> Array | None:
    """Return one finite, non-negative float64 weight per row, or None if `sample_weight` is None."""
    if sample_weight is None:
        return None
    weights: Array = convert_input("sample_weight", sample_weight)
    if not weights.shape:
        weights = np.full(row_count, weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have the shape {(row_count,)}, got {weights.shape}")
    if weights.min() < 0:
        raise InvalidValueError.from_flat_index(
            "sample_weight cannot be negative, but", weights, int(weights.argmin())
        )
    return weights


def check_nonzero_weight(weights: Array | None) -> None:
    if weights is not None and not weights.any():
        raise ValueError(
            f"sample_weight times class_weight is zero in all {len(weights)} training rows, expected at "
            "least one non-zero weight"
        )


class ScoreMixin:
    """Makes scikit-learn's `score` read `y` and `sample_weight` as `fit` does."""

    def score(self, X: object, y: object, sample_weight: object = None) -> float:
        """Return the accuracy of a classifier, or the coefficient of determination of a regressor."""
        y, sample_weight = convert_targets("y", y), convert_input("sample_weight", sample_weight)
        return super().score(X, y, sample_weight)  # type: ignore[misc, no-any-return]


def encode_labels(classes: Array, y: Array) -> Array:
    """Return the index of each label of `y` in the sorted array `classes`."""
    indices = np.searchsorted(classes, y).clip(max=len(classes) - 1)
    if (is_unknown := classes[indices] != y).any():
        raise ValueError(f"y has the class {y[is_unknown][0]!r}, which is not in classes_: {classes}")
    return np.asarray(indices)


def merge_duplicate_rows(
    X: Features, y: Array, weights: Array | None
) -> tuple[Features, Array, Array | None]:
    """Return the distinct rows of one batch in sorted order, each with the sum of its `weights`.

    Training amplifies float32 rounding errors. After merging, the result is bit-identical for any row order,
    and for a repeated or a weighted row. scikit-learn's checks expect this invariance at float64 precision.
    """
    if np.prod(X.shape) > _MAX_MERGED_ELEMENTS:
        return X, y, weights
    rows = X.toarray() if hasattr(X, "toarray") else X
    # Rows are compared in float64, since values that are equal in float32 can differ once centered.
    samples = np.empty((len(y), rows[0].size + y[0].size))
    np.concatenate([rows.reshape(len(y), -1), y.reshape(len(y), -1)], axis=1, out=samples)
    samples += 0.0  # converts -0.0 to 0.0, since rows are compared as bytes
    _, first_indices, group_indices = np.unique(
        samples.view(f"V{samples[0].nbytes}").ravel(), return_index=True, return_inverse=True
    )
    weight_sums = np.bincount(group_indices, weights)
    is_weighted = weight_sums != 0
    indices = first_indices[is_weighted]
    return rows[indices], y[indices], weight_sums[is_weighted].astype(np.float64)
