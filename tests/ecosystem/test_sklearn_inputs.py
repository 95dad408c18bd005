"""The input containers that the estimators accept, and their rejection of missing values."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastnn as nn
from fastnn.sklearn import BernoulliRBM, MLPClassifier, MLPRegressor, NetworkClassifier, NetworkRegressor
from tiny import CLASS_NAMES, create_tabular_data

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = create_tabular_data(40)
X = np.maximum(X, 0).astype(np.float64)
COLUMNS = dict(zip("abcd", X.T, strict=True))
SUPERVISED = [
    MLPClassifier(4, max_iter=2, batch_size=16, random_state=0),
    MLPRegressor(hidden_layer_sizes=4, max_iter=2, batch_size=16, random_state=0),
    NetworkClassifier(epochs=1, random_state=0),
    NetworkRegressor(epochs=1, random_state=0),
]
ESTIMATORS = [*SUPERVISED, BernoulliRBM(3, n_iter=1, random_state=0)]


def get_class_name(estimator):
    return type(estimator).__name__


def compute_outputs(estimator, rows):
    method = next(name for name in ("predict_proba", "predict", "transform") if hasattr(estimator, name))
    return getattr(estimator, method)(rows)


def create_csr_with_duplicates(rows):
    halves = scipy.sparse.csr_array(rows / 2)
    parts = halves.data.repeat(2), halves.indices.repeat(2), halves.indptr * 2
    return scipy.sparse.csr_array(parts, rows.shape)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_class_name)
def test_every_container_gives_the_result_of_an_array(estimator):
    expected = compute_outputs(clone(estimator).fit(X, Y), X)
    for rows, labels in [
        (np.ma.array(X), np.ma.array(Y)),
        (np.asfortranarray(X).astype(">f8"), Y.tolist()),
        (pd.DataFrame(COLUMNS, dtype="Float64"), pd.Series(Y, dtype="Int64")),
        (pl.DataFrame(COLUMNS), pl.Series(Y)),
        (create_csr_with_duplicates(X), Y),
        *(
            (scipy.sparse.coo_array(X).asformat(name), Y)
            for name in ("bsr", "coo", "csc", "dia", "dok", "lil")
        ),
    ]:
        assert_allclose(compute_outputs(clone(estimator).fit(rows, labels), rows), expected, atol=1e-5)


def test_arrow_record_batch_columns_are_checked_by_name():
    batch = pyarrow.record_batch(COLUMNS)
    mlp = clone(SUPERVISED[0]).fit(batch, pyarrow.array(Y))
    assert_array_equal(mlp.predict_proba(batch), clone(mlp).fit(X, Y).predict_proba(X))
    with pytest.raises(ValueError, match="same order"):
        mlp.predict(batch.select(list("badc")))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_class_name)
def test_missing_and_overflowing_features_are_rejected(estimator):
    fitted, is_missing = clone(estimator).fit(X, Y), X.max() == X
    with_nan = np.where(is_missing, np.nan, X)
    for rows, message in [
        (np.ma.array(X, mask=is_missing), "masked"),
        (with_nan, "NaN"),
        (np.where(is_missing, None, X), "NaN"),
        (pd.DataFrame(with_nan, dtype="Float64"), "NaN"),
        (scipy.sparse.dok_array(with_nan), "NaN"),
        (np.where(is_missing, 1e300, X), "finite in float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            clone(estimator).fit(rows, Y)
        with pytest.raises(ValueError, match=message):
            compute_outputs(fitted, rows)


@pytest.mark.parametrize("estimator", SUPERVISED, ids=get_class_name)
def test_missing_targets_and_weights_are_rejected(estimator):
    fitted, masked = clone(estimator).fit(X, Y), np.ma.masked_equal(Y + 1, 1)
    for method in (fitted.score, clone(estimator).fit):
        for arguments in [(masked,), (Y, masked)]:
            with pytest.raises(ValueError, match="masked"):
                method(X, *arguments)
        for missing in (None, np.nan, pd.NA, pd.NaT):
            with pytest.raises(ValueError, match=r"y must not contain missing values, but row 39"):
                method(X, [*CLASS_NAMES[Y[:-1]].tolist(), missing])


def test_gibbs_rejects_masked_values():
    rbm = clone(ESTIMATORS[-1]).fit(X)
    assert rbm.gibbs(X[0]).shape == (4,)
    with pytest.raises(ValueError, match="masked"):
        rbm.gibbs(np.ma.masked_equal(X, 0))


def test_float64_data_reaches_a_wrapped_model_unrounded():
    received = []

    class RecordingModel(nn.Model):
        def fit(self, x, y, **options):
            received.extend((x, y))
            return {}

    rows, targets = 1.7e9 + np.arange(8.0)[:, None], 1e9 + np.arange(8.0)
    NetworkRegressor(RecordingModel()).fit(pd.DataFrame(rows), pd.Series(targets))
    assert_array_equal(received[0], rows)
    assert_array_equal(received[1], targets)


def test_rows_that_are_equal_only_in_float32_are_not_merged():
    rows, targets = 1.7e9 + np.arange(8.0)[:, None], np.arange(8) >= 4
    mlp = MLPClassifier((), solver="lbfgs", alpha=0, max_iter=20, random_state=0)
    offset, centered = (clone(mlp).fit(values, targets) for values in (rows, rows - rows.mean()))
    assert_allclose(offset.coefs_[0], centered.coefs_[0], rtol=1e-2)


@pytest.mark.parametrize("wrapper", SUPERVISED[2:], ids=get_class_name)
def test_wrappers_reject_indexes_in_different_orders(wrapper):
    frame, labels = pd.DataFrame(COLUMNS), pd.Series(Y)
    for method in (clone(wrapper).fit(frame, labels).score, clone(wrapper).fit):
        for arguments in [(labels[::-1],), (labels, labels[::-1] + 1)]:
            with pytest.raises(ValueError, match="different orders"):
                method(frame, *arguments)
    with pytest.raises(ValueError, match="validation X and validation y"):
        clone(wrapper).set_params(validation=(frame, labels[::-1])).fit(frame, labels)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_class_name)
def test_dlpack_arrays_give_the_result_of_numpy_arrays(estimator):
    class DLPackArray:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    actual = compute_outputs(clone(estimator).fit(DLPackArray(X), DLPackArray(Y)), DLPackArray(X))
    assert_array_equal(actual, compute_outputs(clone(estimator).fit(X, Y), X))
