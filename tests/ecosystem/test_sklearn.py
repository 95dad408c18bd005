"""The estimators, compared with scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastnn as nn
from fastnn.sklearn import BernoulliRBM, MLPClassifier, MLPRegressor, NetworkClassifier, NetworkRegressor
from tiny import CLASS_NAMES, create_tabular_data, generate_normal, generate_sequences

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = create_tabular_data(250)
X = X.astype(np.float64)
(DIGITS, LABELS), TEST_SPLIT = ((x.reshape(-1, 64) / 16, y) for x, y in nn.datasets.digits())
TASKS = {
    "multiclass": ("MLPClassifier", CLASS_NAMES[Y], {}),
    "binary": ("MLPClassifier", np.where(Y, 7, -1), {}),
    "multilabel": ("MLPClassifier", (X > 0).astype(int), {}),
    "single output": ("MLPRegressor", X[:, 0] * X[:, 1], {}),
    "multioutput": ("MLPRegressor", X[:, :3] ** 2, {}),
    "poisson": ("MLPRegressor", Y, {"loss": "poisson"}),
}


@parametrize_with_checks(
    [MLPClassifier(), MLPRegressor(), BernoulliRBM(), NetworkClassifier(), NetworkRegressor()]
)
@pytest.mark.filterwarnings("default")
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor", "BernoulliRBM"])
def test_parameters_and_defaults_match_scikit_learn(name):
    estimator, reference = (getattr(module, name)().get_params() for module in (nn.sklearn, neural_network))
    assert {
        key: value for key, value in estimator.items() if key not in ("dropout", "class_weight")
    } == reference


def create_mlp_pair(task, **options):
    name, y, task_options = TASKS[task]
    settings = {
        "hidden_layer_sizes": (9, 5),
        "activation": "tanh",
        "random_state": 0,
        "shuffle": False,
        **task_options,
        **options,
    }
    return [getattr(module, name)(**settings) for module in (nn.sklearn, neural_network)], y


def assert_same_attributes(estimator, reference, tolerance=1e-3):
    attribute_names = {name for name in vars(reference) if name.endswith("_") and not name.startswith("_")}
    assert attribute_names == {
        name for name in vars(estimator) if name.endswith("_") and not name.startswith("_")
    }
    for name in attribute_names:
        actual, expected = getattr(estimator, name), getattr(reference, name)
        for actual_array, expected_array in (
            zip(actual, expected, strict=True) if name in ("coefs_", "intercepts_") else [(actual, expected)]
        ):
            if np.asarray(expected_array).dtype.kind == "f":
                assert_allclose(actual_array, expected_array, rtol=tolerance, atol=tolerance, err_msg=name)
            else:
                assert_array_equal(actual_array, expected_array, err_msg=name)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_training_without_shuffling_matches_scikit_learn(task, solver):
    (estimator, reference), y = create_mlp_pair(
        task, solver=solver, max_iter=8, alpha=0.5, batch_size=64, learning_rate_init=0.01
    )
    assert_same_attributes(estimator.fit(X, y), reference.fit(X, y))
    for method in ("predict", "predict_proba", "predict_log_proba"):
        if hasattr(reference, method):
            actual, expected = getattr(estimator, method)(X), getattr(reference, method)(X)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert np.mean(actual == expected) > 0.99 or np.allclose(actual, expected, atol=1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {"tol": 0.01, "n_iter_no_change": 3},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.02, "n_iter_no_change": 1},
        {
            "solver": "sgd",
            "learning_rate": "invscaling",
            "nesterovs_momentum": False,
            "power_t": 0.2,
            "tol": 0.01,
        },
        {"solver": "sgd", "momentum": 0.0, "activation": "logistic", "tol": 0.01},
    ],
    ids=str,
)
def test_stopping_and_learning_rate_schedules_match_scikit_learn(options):
    (estimator, reference), y = create_mlp_pair("multiclass", learning_rate_init=0.02, **options)
    assert_same_attributes(estimator.fit(X, y), reference.fit(X, y))
    assert estimator.n_iter_ < 200


def test_partial_fit_and_warm_start_match_scikit_learn():
    pair, y = create_mlp_pair("multiclass", max_iter=3)
    for mlp in pair:
        mlp.partial_fit(X[Y == 1], y[Y == 1], classes=CLASS_NAMES).partial_fit(X, y)
        mlp.coefs_[0][0] = 0
        mlp.set_params(warm_start=True).fit(X, y)
    assert_same_attributes(*pair)
    with pytest.raises(ValueError, match="'dog'"):
        pair[0].partial_fit(X[:1], ["dog"])


def test_early_stopping_keeps_the_weights_with_the_best_validation_score():
    mlp = MLPRegressor(early_stopping=True, learning_rate_init=0.05, random_state=0).fit(
        X, X[:, 0] + generate_normal(250, seed=1)
    )
    assert mlp.n_iter_ == len(mlp.validation_scores_) < 200
    assert mlp.best_validation_score_ == max(mlp.validation_scores_) > mlp.validation_scores_[-1]
    shorter = MLPRegressor(**mlp.get_params() | {"max_iter": int(np.argmax(mlp.validation_scores_)) + 1})
    with pytest.warns(ConvergenceWarning):
        assert_array_equal(shorter.fit(X, X[:, 0] + generate_normal(250, seed=1)).predict(X), mlp.predict(X))


def test_assigned_weights_are_used_in_prediction():
    (estimator, reference), y = create_mlp_pair("multiclass", max_iter=2)
    estimator.fit(X, y).predict(X)
    estimator.coefs_ = [-array for array in reference.fit(X, y).coefs_]
    reference.coefs_ = estimator.coefs_
    assert_allclose(estimator.predict_proba(X), reference.predict_proba(X), atol=1e-4)


def test_sparse_matrices_and_frames_match_arrays_and_column_order_is_checked():
    frame, rows = pd.DataFrame(X * (X > 1), columns=list("abcd")), X * (X > 1)
    dense, sparse, from_frame = (
        MLPClassifier(max_iter=5, random_state=0).fit(x, Y)
        for x in (rows, scipy.sparse.csc_array(rows), frame)
    )
    assert_allclose(sparse.predict_proba(scipy.sparse.csr_matrix(rows)), dense.predict_proba(rows), atol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(from_frame)).predict_proba(frame), dense.predict_proba(rows))
    with pytest.raises(ValueError, match="same order"):
        from_frame.predict(frame[list("badc")])


def test_class_weights_equal_sample_weights_and_dropout_applies_only_in_training():
    y, options = CLASS_NAMES[Y], {"max_iter": 20, "random_state": 0}
    weighted = MLPClassifier(class_weight={"ant": 9, "bee": 1, "cow": 1}, **options).fit(X, y)
    assert_array_equal(
        weighted.coefs_[0], MLPClassifier(**options).fit(X, y, sample_weight=1 + 8 * (Y == 0)).coefs_[0]
    )
    baseline, with_dropout = (MLPClassifier(dropout=rate, **options).fit(X, y) for rate in (0, 0.9))
    assert (weighted.predict(X) == "ant").sum() > (baseline.predict(X) == "ant").sum()
    assert with_dropout.loss_ > baseline.loss_
    assert_array_equal(with_dropout.predict_proba(X), with_dropout.predict_proba(X))


def test_estimators_work_in_a_pipeline_and_a_parallel_grid_search():
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(max_iter=40, random_state=0))
    search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [1e-4, 1e3]}, cv=2, n_jobs=2).fit(DIGITS, LABELS)
    assert search.best_params_ == {"mlpclassifier__alpha": 1e-4}
    assert search.score(*TEST_SPLIT) > 0.95
    cnn = nn.Sequential(nn.Reshape((8, 8, 1)), nn.Conv2D(16, 3), nn.ReLU(), nn.Flatten(), nn.Dense(10))
    search = GridSearchCV(NetworkClassifier(cnn, random_state=0), {"epochs": [1, 20]}, cv=2, n_jobs=2).fit(
        DIGITS, LABELS
    )
    assert search.score(*TEST_SPLIT) > 0.95
    assert not cnn.parameters()


def test_rbm_matches_scikit_learn():
    estimator, reference = (
        rbm_class(64, n_iter=15, learning_rate=0.05, random_state=0).fit(DIGITS)
        for rbm_class in (BernoulliRBM, neural_network.BernoulliRBM)
    )
    assert estimator.score_samples(DIGITS).mean() == pytest.approx(
        reference.score_samples(DIGITS).mean(), rel=0.1
    )
    assert_allclose(
        estimator.transform(DIGITS), neural_network.BernoulliRBM.transform(estimator, DIGITS), atol=1e-5
    )
    assert (
        make_pipeline(estimator, StandardScaler(), LogisticRegression(max_iter=500))
        .fit(DIGITS, LABELS)
        .score(*TEST_SPLIT)
        > 0.92
    )


def test_wrappers_accept_tables_and_ragged_sequences():
    frame = pd.DataFrame({"kind": CLASS_NAMES[Y], "size": np.where(Y, X[:, 0], np.nan)})
    tabular = NetworkClassifier(
        nn.Sequential(nn.TableEncoder(), nn.Dense(1)), optimizer=nn.Adam(0.1), validation=0.1
    )
    assert tabular.fit(frame, Y == 1).score(frame, Y == 1) == 1
    rows = generate_sequences(np.arange(60) % 5 + 1, 2)
    sums = [row.sum() for row in rows]
    recurrent = NetworkRegressor(
        lambda output_count: nn.Sequential(nn.GRU(16), nn.Dense(output_count)),
        optimizer=nn.Adam(0.03),
        epochs=60,
        random_state=0,
    )
    assert recurrent.fit(rows, sums).score(rows, sums) > 0.9


def test_wrapper_validation_uses_original_labels_and_no_class_weights():
    labels = np.array([5, 1, 9])[Y]
    options = {"epochs": 1, "class_weight": {5: 30}, "random_state": 0}
    wrapped = NetworkClassifier(validation=(X[:50], labels[:50]), **options).fit(X, labels)
    probabilities = wrapped.predict_proba(X[:50])[
        np.arange(50), np.searchsorted(wrapped.classes_, labels[:50])
    ]
    assert wrapped.history_["val_loss"] == pytest.approx([-np.log(probabilities).mean()], rel=1e-4)
    assert_allclose(
        wrapped.predict_proba(X), NetworkClassifier(**options).fit(X, labels).predict_proba(X), atol=1e-4
    )


def test_class_weights_do_not_affect_the_early_stopping_score():
    options = {"early_stopping": True, "max_iter": 1, "learning_rate_init": 1e-12, "random_state": 0}
    baseline, weighted = (
        MLPClassifier(class_weight=class_weight, **options).fit(X, Y) for class_weight in (None, {0: 30})
    )
    assert weighted.validation_scores_ == baseline.validation_scores_


def test_lbfgs_converges_with_a_large_feature_offset():
    rows, y = X + np.eye(X.shape[1])[0] * 2000, X[:, 0] + X[:, 1]
    mlp = MLPRegressor(hidden_layer_sizes=8, solver="lbfgs", random_state=0, warm_start=True)
    assert mlp.fit(rows, y).score(rows, y) > 0.99
    assert mlp.set_params(max_iter=1).fit(rows, y).score(rows, y) > 0.99
