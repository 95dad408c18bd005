"""The estimators' assigned weights, divergence, logits, and class and sample weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_expit, log_softmax
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning

import fastnn as nn
from fastnn.sklearn import BernoulliRBM, MLPClassifier, MLPRegressor, NetworkClassifier
from tiny import create_tabular_data, generate_normal

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = create_tabular_data(120)
X = X.astype(np.float64)
BINARY_FEATURES = (X > 0).astype(np.float64)


def create_estimator_pair(name, **options):
    """Return fastnn's estimator and scikit-learn's."""
    return [getattr(module, name)(random_state=0, **options) for module in (nn.sklearn, neural_network)]


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_warm_start_trains_assigned_weights(solver):
    options = {"hidden_layer_sizes": 3, "solver": solver, "max_iter": 4, "warm_start": True}
    actual, expected = create_estimator_pair("MLPClassifier", **options)
    expected.fit(X, Y)
    expected.coefs_ = [generate_normal(4, 3).astype(np.float64), np.eye(3)]
    expected.intercepts_ = [np.zeros(3), np.ones(3)]
    actual.coefs_, actual.intercepts_ = (
        [generate_normal(4, 3).tolist(), np.eye(3, dtype=int)],
        [0, np.ones((1, 3))],
    )
    assert_allclose(actual.fit(X, Y).predict_proba(X), expected.fit(X, Y).predict_proba(X), atol=1e-4)
    assert (actual.n_layers_, actual.n_outputs_, actual.out_activation_) == (3, 3, "softmax")


def test_partial_fit_keeps_assigned_classes_and_does_not_truncate_integer_weights():
    mlp = MLPClassifier(solver="sgd", momentum=0, alpha=0, learning_rate_init=0.5)
    mlp.coefs_, mlp.intercepts_, mlp.classes_ = [np.zeros((1, 1), int)], [np.zeros(1, int)], ["no", "yes"]
    mlp.partial_fit([[1]], ["yes"])
    assert mlp.coefs_[0] == 0.25
    assert_array_equal(mlp.predict([[-5], [5]]), ["no", "yes"])


def test_pruned_mlp_predicts_and_trains():
    actual, expected = create_estimator_pair(
        "MLPRegressor", hidden_layer_sizes=6, max_iter=2, warm_start=True
    )
    for mlp in (actual, expected):
        mlp.fit(X, Y).predict(X)
        mlp.coefs_, mlp.intercepts_[0] = [mlp.coefs_[0][:, :2], mlp.coefs_[1][:2]], mlp.intercepts_[0][:2]
        mlp.coefs_[1] *= 3
    assert_allclose(actual.predict(X), expected.predict(X), atol=1e-5)
    assert_allclose(actual.fit(X, Y).predict(X), expected.fit(X, Y).predict(X), atol=1e-5)


def test_inconsistent_weights_name_the_attribute():
    mlp = MLPRegressor(hidden_layer_sizes=6, max_iter=1).fit(X, Y)
    mlp.coefs_[0] = mlp.coefs_[0][:, :2]
    with pytest.raises(ValueError, match=r"coefs_ has the shapes \[\(4, 2\), \(6, 1\)\]"):
        mlp.predict(X)
    mlp.coefs_[1] = mlp.coefs_[1][:2]
    with pytest.raises(ValueError, match=r"intercepts_\[0\].*\(2,\), got \(6,\)"):
        mlp.predict(X)


@pytest.mark.parametrize(
    ("name", "method", "activation"),
    [("MLPRegressor", "predict", "logistic"), ("MLPClassifier", "predict_proba", "identity")],
)
def test_assigned_output_activation_is_applied(name, method, activation):
    pair = [mlp.fit(X, Y) for mlp in create_estimator_pair(name, max_iter=2)]
    for mlp in pair:
        mlp.out_activation_ = activation
    assert_allclose(*(getattr(mlp, method)(X) for mlp in pair), atol=1e-4)


def test_partial_fit_trains_after_lbfgs():
    mlp = MLPRegressor(solver="lbfgs", max_iter=2, alpha=0, random_state=0).fit(X, Y)
    bias = mlp.intercepts_[-1].copy()
    mlp.set_params(solver="adam").partial_fit(X, Y + 10)
    assert_allclose(mlp.intercepts_[-1] - bias, mlp.learning_rate_init, rtol=1e-3)


@pytest.mark.parametrize("is_fitted", [False, True])
def test_rbm_uses_assigned_components_of_any_size(is_fitted):
    actual, expected = create_estimator_pair("BernoulliRBM", n_components=5, n_iter=1)
    for rbm in (actual, expected):
        if is_fitted:
            rbm.fit(BINARY_FEATURES)
        rbm.components_, rbm.intercept_hidden_ = np.arange(8).reshape(2, 4) - 4, np.array([0.5, -0.5])
    assert_allclose(actual.transform(BINARY_FEATURES), expected.transform(BINARY_FEATURES), atol=1e-6)
    assert actual.get_feature_names_out().tolist() == ["bernoullirbm0", "bernoullirbm1"]
    update = actual.partial_fit(BINARY_FEATURES).components_ - expected.components_
    assert 0 < np.abs(update).max() <= actual.learning_rate
    assert actual.h_samples_.shape == (10, 2)


def test_rbm_scores_with_weights_changed_in_place():
    rbm = BernoulliRBM(3, n_iter=1, random_state=0).fit(BINARY_FEATURES)
    rbm.score_samples(BINARY_FEATURES)
    rbm.components_[...], rbm.intercept_visible_[...] = 0, 200
    assert_allclose(rbm.score_samples(BINARY_FEATURES), -200 * (1 - BINARY_FEATURES).sum(axis=1), atol=1e-4)


@pytest.mark.parametrize("learning_rate", [3, 1e20])
def test_early_stopping_restores_the_best_weights_after_divergence(learning_rate):
    options = {"activation": "identity", "solver": "sgd", "batch_size": 32, "random_state": 0}
    mlp = MLPRegressor(early_stopping=True, warm_start=True, learning_rate_init=0.01, **options)
    expected = mlp.fit(X, X[:, 0]).predict(X)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        mlp.set_params(learning_rate_init=learning_rate, n_iter_no_change=np.inf).fit(X, X[:, 0])
    assert_array_equal(mlp.predict(X), expected)
    assert np.isnan(mlp.validation_scores_[-1])
    assert len(mlp.validation_scores_) == len(mlp.loss_curve_)
    with pytest.raises(ValueError, match="Solver produced non-finite"):
        MLPRegressor(learning_rate_init=learning_rate, **options).fit(X, X[:, 0])


def test_lbfgs_backtracks_from_a_step_that_overflows():
    rows = np.linspace(-1, 1, 50)[:, None] * 200
    counts = np.exp(1 + rows[:, 0] / 200)
    mlp = MLPRegressor("poisson", (), solver="lbfgs", warm_start=True)
    mlp.coefs_, mlp.intercepts_ = [np.zeros((1, 1))], [np.zeros(1)]
    assert_allclose(mlp.fit(rows, counts).predict(rows), counts, rtol=1e-2)


LOGITS = np.array([[-900.0, 0, 3], [-120, 1, 0], [0.5, 0, 0], [20, 0, 1], [25, 0, 1], [30, 0, 1]])


def assert_probabilities(classifier, logits, log_probabilities):
    assert_allclose(classifier.predict_log_proba(logits), log_probabilities, rtol=1e-6, atol=1e-12)
    assert_allclose(classifier.predict_proba(logits), np.exp(log_probabilities), rtol=1e-6)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_mlp_probabilities_come_from_logits(task):
    logits = LOGITS[:, :1] if task == "binary" else LOGITS
    labels, expected = {
        "binary": (Y > 0, log_expit(LOGITS[:, :1] * [-1, 1])),
        "multiclass": (Y, log_softmax(LOGITS, axis=1)),
        "multilabel": (BINARY_FEATURES[:, :3], log_expit(LOGITS)),
    }[task]
    logit_count = logits.shape[1]
    mlp = MLPClassifier((), max_iter=1).fit(X[:, :logit_count], labels)
    mlp.coefs_, mlp.intercepts_ = [np.eye(logit_count)], [np.zeros(logit_count)]
    assert_probabilities(mlp, logits, expected)
    assert (np.diff(mlp.predict_proba(logits)[:, int(task == "binary")][1:]) > 0).all()
    assert_array_equal(
        mlp.predict(np.eye(logit_count)[-1:] * 1e-12),
        {"binary": [1], "multiclass": [2]}.get(task, [[0, 0, 1]]),
    )


@pytest.mark.parametrize("has_activation", [False, True])
@pytest.mark.parametrize(("logit_count", "class_count"), [(1, 2), (3, 3), (3, 2)])
def test_wrapper_probabilities_come_from_logits(logit_count, class_count, has_activation):
    activation = [nn.Sigmoid() if logit_count == 1 else nn.Softmax()] * has_activation
    classifier = NetworkClassifier(nn.Sequential(nn.Dense(logit_count), *activation), epochs=1)
    classifier.fit(X[:, :logit_count], Y % class_count).predict(X[:, :logit_count])
    classifier.model_[0].load_state_dict({"weight": np.eye(logit_count), "bias": np.zeros(logit_count)})
    logits = LOGITS[:, :1] * [0, 1] if logit_count == 1 else LOGITS[:, :class_count]
    assert_probabilities(classifier, LOGITS[:, :logit_count], log_softmax(logits, axis=1))
    assert_array_equal(classifier.predict(LOGITS[:, :logit_count]), logits.argmax(axis=1))


@pytest.mark.parametrize("batch_size", [1, 4, 40])
def test_partial_fit_applies_class_weights_at_any_batch_size(batch_size):
    rows, labels = np.zeros((400, 1)), (np.arange(400) % 10 == 5).astype(int)
    mlp = MLPClassifier((), solver="sgd", momentum=0, learning_rate_init=0.03 * batch_size, random_state=0)
    mlp.set_params(class_weight={1: 9})
    for start in range(0, 400, batch_size):
        mlp.partial_fit(rows[start : start + batch_size], labels[start : start + batch_size], classes=[0, 1])
    assert mlp.predict_proba([[0.0]])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_partial_fit_skips_a_batch_of_zero_weight():
    mlp = MLPClassifier(class_weight={0: 0}, random_state=0).partial_fit(X, Y, classes=[0, 1, 2])
    expected = mlp.predict_proba(X)
    assert_array_equal(mlp.partial_fit(X[Y == 0], Y[Y == 0]).predict_proba(X), expected)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sample_weights_scale_the_l2_term_as_in_scikit_learn(solver):
    pair = create_estimator_pair("MLPRegressor", hidden_layer_sizes=4, solver=solver, alpha=20, max_iter=5)
    for mlp in pair:
        mlp.set_params(warm_start=True, activation="tanh")
        mlp.fit(X, Y, sample_weight=100 + 300 * Y).fit(X, Y, sample_weight=0.1 + Y)
    assert_allclose(pair[0].predict(X), pair[1].predict(X), atol=1e-3)
    assert pair[0].loss_ == pytest.approx(pair[1].loss_, rel=1e-3)


def test_wrapper_replaces_the_classes_of_a_trained_model():
    model = nn.Sequential(nn.Dense(3), seed=0)
    model.fit(X, np.array(["1", "2", "3"])[Y], loss="cross_entropy", verbose=False)
    classifier = NetworkClassifier(model, optimizer=nn.Adam(0.1), random_state=0)
    assert classifier.fit(X, Y + 1).score(X, Y + 1) > 0.9
    assert classifier.fit(X, model.classes[Y]).model_.classes.tolist() == ["1", "2", "3"]


def test_wrapper_keeps_the_column_of_a_class_with_zero_weight():
    classifier = NetworkClassifier(optimizer=nn.Adam(0.05), batch_size=120, random_state=0)
    classifier.fit(X, Y + 1, sample_weight=Y > 0)
    assert classifier.score(X[Y > 0], Y[Y > 0] + 1) > 0.95
