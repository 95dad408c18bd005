"""Pickles of the estimators: round trips, the names that they store, and those of fastnn 0.2.0."""

import io
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastnn.sklearn import BernoulliRBM, MLPClassifier, MLPRegressor, NetworkClassifier, NetworkRegressor
from tiny import create_tabular_data

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::sklearn.exceptions.InconsistentVersionWarning"
)

FILES = Path(__file__).parents[1] / "files"
X, Y = create_tabular_data(60)
OPTIONS = {"hidden_layer_sizes": 5, "max_iter": 3, "batch_size": 16, "warm_start": True, "random_state": 0}
ESTIMATORS = {
    "adam": MLPClassifier(dropout=0.3, class_weight={0: 3}, **OPTIONS),
    "sgd": MLPRegressor("poisson", solver="sgd", learning_rate="invscaling", **OPTIONS),
    "sgd without momentum": MLPClassifier(solver="sgd", momentum=0, **OPTIONS),
    "lbfgs": MLPRegressor(solver="lbfgs", **OPTIONS),
    "rbm": BernoulliRBM(5, n_iter=2, random_state=0),
    "classifier": NetworkClassifier(epochs=1, random_state=0),
    "regressor": NetworkRegressor(epochs=1, random_state=0),
}


def compute_outputs(estimator, x):
    method = next(name for name in ("predict_proba", "predict", "transform") if hasattr(estimator, name))
    return getattr(estimator, method)(x)


def continue_training(estimator, x, labels):
    return getattr(estimator, "partial_fit", estimator.fit)(x, labels)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_round_trip_keeps_predictions_and_further_training_bit_identical(name, tmp_path):
    original = continue_training(clone(ESTIMATORS[name]).fit(X, Y), X[:20], Y[:20])
    joblib.dump(original, tmp_path / "estimator.joblib")
    copies = pickle.loads(pickle.dumps(original)), joblib.load(tmp_path / "estimator.joblib", mmap_mode="r")
    expected, *actual = (
        [
            compute_outputs(estimator, X),
            compute_outputs(continue_training(estimator, X, Y), X),
            compute_outputs(estimator.fit(X, Y), X),
        ]
        for estimator in (original, *copies)
    )
    assert_array_equal(actual, [expected, expected])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_pickle_names_only_the_public_estimator_class(name):
    estimator, names = clone(ESTIMATORS[name]).fit(X, Y), set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(estimator))).load()
    # A wrapper's model has its own pickled form.
    prefix = "fastnn.sklearn" if hasattr(estimator, "model_") else "fastnn"
    assert [name for name in names if name.startswith(prefix)] == [
        f"fastnn.sklearn.{type(estimator).__name__}"
    ]


def test_round_trip_keeps_weights_resized_after_the_last_call():
    mlp = clone(ESTIMATORS["adam"]).fit(X, Y)
    mlp.coefs_, mlp.intercepts_[0] = [mlp.coefs_[0][:, :2], mlp.coefs_[1][:2]], mlp.intercepts_[0][:2]
    restored = pickle.loads(pickle.dumps(mlp))
    assert_array_equal(restored.partial_fit(X, Y).coefs_[0], mlp.partial_fit(X, Y).coefs_[0])


def test_newer_state_version_is_rejected():
    state = BernoulliRBM().__getstate__() | {"_state_version": 99}
    with pytest.raises(ValueError, match=r"state version 99.*upgrade fastnn"):
        BernoulliRBM().__setstate__(state)


@pytest.mark.parametrize(
    "file_name",
    ["mlp_adam.pkl", "mlp_sgd.joblib", "mlp_lbfgs.pkl", "rbm.joblib", "classifier.pkl", "unfitted.pkl"],
)
def test_released_pickle_predicts_and_trains_as_in_its_release(file_name):
    """fastnn 0.2.0 wrote the files, and the outputs before and after `continue_training`."""
    path = FILES / f"estimator_{file_name}"
    estimator = joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())
    with np.load(FILES / "estimator_expected.npz") as expected:
        x, labels = expected["X"], expected["y"]
        if file_name != "unfitted.pkl":
            assert_allclose(compute_outputs(estimator, x), expected[f"{path.stem}_loaded"], atol=1e-5)
        continue_training(estimator, x, labels)
        assert_allclose(compute_outputs(estimator, x), expected[f"{path.stem}_trained"], atol=1e-4)
