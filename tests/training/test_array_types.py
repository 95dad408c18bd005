"""Every array, mapping and data frame type matches its float32 copy, and missing values are rejected."""

import array
from collections import UserDict
from datetime import datetime, timedelta
from types import MappingProxyType

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from tiny import (
    CLASS_NAMES,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
)

X, Y = create_tabular_data()
X = np.round(X * 2) / 2  # exact in float8
COLUMNS = dict(zip("abcd", X.T.copy(), strict=True))


class DLPackOnly:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


ARRAY_TYPES = {
    "bfloat16": lambda values: values.astype(ml_dtypes.bfloat16),
    "float8_e4m3": lambda values: values.astype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": lambda values: values.astype(ml_dtypes.float8_e5m2),
    "DLPack": DLPackOnly,
    "DLPack rows": lambda values: [DLPackOnly(np.array(row)) for row in values],
    "memoryview": memoryview,
    "unmasked rows": lambda values: [np.ma.masked_invalid(row) for row in values],
}


@pytest.mark.parametrize("convert", ARRAY_TYPES.values(), ids=ARRAY_TYPES)
def test_array_types_match_their_float32_copy(convert):
    x = X.astype(ml_dtypes.float8_e5m2).astype(np.float32)
    y = Y.astype(np.float32)
    model = create_fitted_model(convert(x), convert(y), validation=(convert(x), convert(y)))
    assert_same_weights(model, create_fitted_model(x, y))
    for _ in range(3):  # later calls take the native fast path
        assert_array_equal(model.predict(convert(x)), model.predict(x))


def test_standard_library_array_is_accepted_as_labels():
    assert_same_weights(create_fitted_model(X, array.array("q", Y)), create_fitted_model(X, Y))


@pytest.mark.parametrize("container_type", ["array", "matrix"])
@pytest.mark.parametrize("sparse_format", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
def test_every_sparse_format_matches_dense_array(sparse_format, container_type):
    convert = getattr(scipy.sparse, f"{sparse_format}_{container_type}")
    model = create_fitted_model(convert(X), convert(np.eye(3)[Y]), validation=(convert(X), Y))
    assert_same_weights(model, create_fitted_model(X, Y), 1e-6)
    assert_allclose(model.predict(convert(X)), model.predict(X), atol=1e-6)


def test_duplicate_sparse_entries_match_scipy():
    matrix = scipy.sparse.csr_array((np.ones(3, bool), [1, 1, 0], [0, 3]), shape=(1, 2))
    assert_array_equal(nn.Sequential(nn.Rescale(1)).predict(matrix), matrix.toarray())


@pytest.mark.parametrize("mapping_type", [UserDict, MappingProxyType])
def test_any_mapping_is_accepted_as_dict(mapping_type):
    class TwoInputs(nn.Model):
        def __init__(self):
            super().__init__(seed=0)
            self.dense = nn.Dense(3)

        def forward(self, left, right):
            return {"kind": self.dense(left * right)}

    inputs = {"left": X, "right": X + 1}
    expected = create_fitted_model(inputs, {"kind": Y}, TwoInputs(), shuffle=False)
    arguments = mapping_type(inputs), mapping_type({"kind": Y})
    assert_same_weights(create_fitted_model(*arguments, TwoInputs(), shuffle=False), expected)
    samples = [
        (mapping_type({"left": x, "right": x + 1}), mapping_type({"kind": y}))
        for x, y in zip(X, Y, strict=True)
    ]
    assert_same_weights(create_fitted_model(samples, None, TwoInputs(), shuffle=False), expected)


FRAME_TYPES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


@pytest.mark.parametrize("create_frame", FRAME_TYPES)
def test_frames_are_matched_by_column_name(create_frame):
    model = create_fitted_model(create_frame(COLUMNS), pa.array(CLASS_NAMES[Y]))
    assert_same_weights(model, create_fitted_model(X, Y))
    for create_other in FRAME_TYPES:
        assert_array_equal(model.predict(create_other(dict(reversed(COLUMNS.items())))), model.predict(X))


def test_arrow_table_drops_pandas_index():
    frame = pd.DataFrame(COLUMNS, index=np.arange(40) ** 2)
    assert_same_weights(create_fitted_model(pa.Table.from_pandas(frame), Y), create_fitted_model(X, Y))


@pytest.mark.parametrize("create_frame", FRAME_TYPES)
@pytest.mark.parametrize("value", [None, datetime(2024, 1, 1), timedelta(1), "text"], ids=repr)
def test_non_numeric_frame_column_is_reported(create_frame, value):
    column = [1, None] if value is None else [value] * 2
    with pytest.raises(ValueError, match=r"in the column 'other'.*TableEncoder"):
        create_mlp().predict(create_frame({"size": [1.0, 2.0], "other": column}))


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([0, 1, None]).dictionary_encode(),
        pa.chunked_array([pa.array(["a", "b", None]).dictionary_encode()]),
        pl.Series([0, 1, None]),
        pd.array([0, 1, None], "Int64"),
        np.array(["a", "b", None], np.dtypes.StringDType(na_object=None)),
        np.array([0, 1, np.timedelta64("NaT", "s")], object),
    ],
    ids=["Arrow", "Arrow strings", "Polars", "pandas", "StringDType", "NaT"],
)
def test_missing_label_is_reported(labels):
    with pytest.raises(ValueError, match="row 2 has"):
        fit_quietly(create_mlp(), X[:3], labels)


@pytest.mark.parametrize(
    "nest_row", [lambda row: [row, row], lambda row: [[row], [row]], lambda row: [list(row)[::-1]]]
)
def test_nested_masked_values_are_rejected(nest_row):
    with pytest.raises(ValueError, match="masked"):
        create_mlp().predict(nest_row(np.ma.masked_equal([1.0, -9999.0], -9999.0)))


@pytest.mark.parametrize("argument", ["y", "sample_weight"])
def test_permuted_pandas_index_is_rejected(argument):
    arguments = {"y": pd.Series(Y), "sample_weight": pd.Series(np.ones(40))}
    arguments[argument] = arguments[argument][::-1]
    with pytest.raises(ValueError, match=f"x and {argument} have the same index labels in different orders"):
        fit_quietly(create_mlp(), pd.DataFrame(X), **arguments)


def test_unrelated_pandas_indexes_pair_by_position():
    frame = pd.DataFrame(X, index=np.arange(40)[::-1] * 3)
    assert_same_weights(create_fitted_model(frame, pd.Series(Y)), create_fitted_model(X, Y))


def test_keras_sequence_is_read_as_batches():
    class BatchSequence:
        epoch_count = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return X[10 * index : 10 * index + 10], Y[10 * index : 10 * index + 10]

        def on_epoch_end(self):
            self.epoch_count += 1

    model = create_fitted_model(sequence := BatchSequence(), None, epochs=2)
    assert_same_weights(model, create_fitted_model(X, Y, batch_size=10, shuffle=False, epochs=2))
    assert sequence.epoch_count == 2


def test_labels_match_in_any_unicode_normalization():
    model = create_fitted_model(X, np.array(["a", "caf\u00e9", "z"])[Y])
    assert model.evaluate(X, np.array(["a", "cafe\u0301", "z"])[Y]) == model.evaluate(X, Y)


def test_oversized_window_error_suggests_padding():
    with pytest.raises(ValueError, match='padding="same"'):
        nn.Sequential(nn.Conv1D(2, 3)).predict([np.ones((1, 2)), np.ones((5, 2))])


def test_indexes_that_differ_in_one_label_and_in_order_are_rejected():
    frame, labels = pd.DataFrame(X).drop(3), pd.Series(Y).drop(30)
    with pytest.raises(ValueError, match="index labels in different orders"):
        fit_quietly(create_mlp(), frame[::-1], labels)


def test_call_and_outer_model_match_columns_by_name():
    frame = pd.DataFrame(COLUMNS)
    model, reordered = create_fitted_model(frame, Y), frame[list("dcba")]
    assert_allclose(model(reordered), model.predict(frame), atol=1e-6)
    assert_array_equal(nn.Sequential(model).predict(reordered), model.predict(frame))
