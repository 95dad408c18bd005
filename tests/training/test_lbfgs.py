"""`LBFGS` in a custom loop and in `fit`, and its algorithm beside SciPy's."""

import copy
import pickle
from collections import deque

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import ops
from fastnn.optimizers.quasi_newton import StoppingCriteria, minimize_loss
from tiny import (
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    generate_sequences,
    save_and_reload,
)

X, LABELS = create_tabular_data(70)
TARGETS = np.sin(X[:, :3])


def compute_rosenbrock(x):
    return ops.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("function", "derivative"),
    [
        (scipy.optimize.rosen, scipy.optimize.rosen_der),
        (lambda x: np.sum(np.sin(5 * x) + x**2 / 9), lambda x: 5 * np.cos(5 * x) + 2 * x / 9),
        (lambda x: np.sum(np.sqrt(1e-3 + (x - 30) ** 2)), lambda x: (x - 30) / np.sqrt(1e-3 + (x - 30) ** 2)),
    ],
)
def test_algorithm_evaluates_the_points_of_scipy(function, derivative, seed, scale):
    parameter, actual, expected = nn.Parameter((5,), generate_normal(5, seed=seed)), [], []

    def evaluate_point(values, points):
        points.append(x := np.float32(values).astype(float))
        return float(scale * function(x)), scale * derivative(x)

    def compute_loss():
        loss, gradient = evaluate_point(parameter.memory, actual)
        return loss, [gradient]

    options = {"maxiter": 8, "maxcor": 4, "gtol": 0, "ftol": 1e-5}
    scipy.optimize.minimize(
        evaluate_point, parameter.numpy().astype(float), (expected,), "L-BFGS-B", True, options=options
    )
    minimize_loss([parameter], compute_loss, deque(maxlen=4), StoppingCriteria(8, 0, 1e-5))
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_history_carries_over_between_steps():
    x, optimizer = nn.Parameter((6,), -1.0), nn.LBFGS(max_iterations=1)
    losses = [optimizer.step(x, nn.value_and_grad(compute_rosenbrock)) for _ in range(90)]
    assert losses == sorted(losses, reverse=True)
    assert_allclose(x.numpy(), 1, atol=1e-3)


def test_step_takes_arguments_a_compiled_function_and_auxiliary_results():
    model = nn.Sequential(nn.Dense(3, bias=False), seed=0)
    model.predict(X)
    function = nn.jit(nn.value_and_grad(lambda _, x, *, y: (ops.mse(outputs := model(x), y), outputs)))
    loss = nn.LBFGS(max_iterations=50).step(model.trainable_parameters(), function, X, y=TARGETS)
    assert_allclose(model.predict(X), X @ np.linalg.lstsq(X, TARGETS)[0], atol=1e-3)
    assert loss == pytest.approx(model.evaluate(X, TARGETS, loss="mse")["loss"], 1e-5)


def test_step_skips_frozen_parameters():
    model, optimizer = create_fitted_model(X, LABELS), nn.LBFGS(max_iterations=3)
    function = nn.value_and_grad(lambda _: ops.cross_entropy(model(X), LABELS))
    first_loss = optimizer.step(model.parameters(), function)
    model[0].frozen, weight = True, model[0].weight.numpy()
    assert optimizer.step(model.parameters(), function) < first_loss
    assert_array_equal(model[0].weight.numpy(), weight)


def test_line_search_backtracks_from_a_loss_that_is_not_finite():
    x = nn.Parameter((), 0.3)
    nn.LBFGS().step(x, nn.value_and_grad(lambda x: 100 * x - ops.log(x)))
    assert x.numpy() == pytest.approx(0.01, 1e-3)
    with pytest.raises(FloatingPointError, match="at the initial parameters"):
        nn.LBFGS().step(x, nn.value_and_grad(lambda x: ops.log(-x)))


def test_exception_leaves_the_last_accepted_parameters():
    x, points = nn.Parameter((4,), -1.0), []

    def evaluate_once(x):
        if points:
            raise KeyboardInterrupt
        points.append(x.numpy())
        return nn.value_and_grad(compute_rosenbrock)(x)

    with pytest.raises(KeyboardInterrupt):
        nn.LBFGS().step(x, evaluate_once)
    assert_array_equal(x.numpy(), points[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_copied_optimizer_continues_bit_identically(clone):
    x, optimizer, function = (
        nn.Parameter((4,), -1.0),
        nn.LBFGS(max_iterations=4),
        nn.value_and_grad(compute_rosenbrock),
    )
    optimizer.step(x, function)
    other_x, other_optimizer = clone(x), clone(optimizer)
    assert other_optimizer.step(other_x, function) == optimizer.step(x, function)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 16}, {"batch_size": 7}])
def test_fit_solves_weighted_ridge_regression(options):
    weights, model = (
        np.linspace(0.1, 3, len(X)),
        nn.Sequential(nn.Dense(3, bias=False, penalty=nn.L2(0.05)), seed=0),
    )
    fit_quietly(model, X, TARGETS, loss="mse", optimizer=nn.LBFGS(), sample_weight=weights, **options)
    weighted = X.T * weights / weights.sum() / 3
    expected = np.linalg.solve(weighted @ X + 0.05 * np.eye(4), weighted @ TARGETS)
    assert_allclose(model[0].weight.numpy(), expected, atol=1e-3)


def test_epoch_of_fit_is_a_step_of_a_custom_loop():
    model, expected = create_fitted_model(X, LABELS), create_fitted_model(X, LABELS)
    history = fit_quietly(model, X, LABELS, optimizer=nn.LBFGS(max_iterations=2), epochs=3, shuffle=False)
    optimizer, function = (
        nn.LBFGS(max_iterations=2),
        nn.value_and_grad(lambda _: ops.cross_entropy(expected(X), LABELS)),
    )
    losses = [optimizer.step(expected.parameters(), function) for _ in range(3)]
    assert_same_weights(model, expected, 1e-4)
    assert_allclose(history["loss"][1:], losses[:2], rtol=1e-4)


@pytest.mark.parametrize(
    ("layers", "x"),
    [
        ([nn.Conv2D(4, 3), nn.BatchNorm(), nn.GELU(), nn.Flatten()], generate_normal(24, 6, 6, 2)),
        ([nn.Embedding(30, 6), nn.GRU(8)], np.random.default_rng(0).integers(30, size=(24, 3))),
        ([nn.TransformerBlock(2, 8), nn.GlobalAvgPool()], generate_sequences(range(1, 25), 4)),
    ],
)
def test_fit_memorizes_labels_with_any_layers(layers, x):
    model, labels = nn.Sequential(*layers, nn.Dense(3), seed=0), LABELS[:24]
    history = fit_quietly(
        model, x, labels, optimizer=nn.LBFGS(), epochs=5, validation=(x, labels), metrics=["accuracy"]
    )
    assert history["val_accuracy"][-1] == 1


def test_fit_backtracks_from_overflow():
    model = nn.Sequential(nn.Dense(1, bias=False, initializer=np.zeros((1, 1))), seed=0)
    x, y = np.full((4, 1), 1000.0), np.full((4, 1), 5.0)
    fit_quietly(
        model, x, y, loss=lambda outputs, y: ops.exp(outputs) - y * outputs, optimizer=nn.LBFGS(), epochs=2
    )
    assert_allclose(model.predict(x), np.log(y), rtol=1e-3)


def test_saved_model_continues_bit_identically(tmp_path):
    model = create_fitted_model(
        X, LABELS, create_mlp(dropout=0.1), optimizer=nn.LBFGS(max_iterations=3), epochs=2
    )
    for other in (save_and_reload(model, tmp_path), pickle.loads(pickle.dumps(model))):
        fit_quietly(other, X, LABELS, epochs=2)
        expected = create_fitted_model(
            X, LABELS, create_mlp(dropout=0.1), optimizer=nn.LBFGS(max_iterations=3), epochs=4
        )
        assert_same_weights(other, expected)


def test_train_on_batch_takes_one_step():
    model, optimizer = create_mlp(), nn.LBFGS()
    losses = [
        model.train_on_batch(X, LABELS, loss="cross_entropy", optimizer=optimizer)["loss"] for _ in range(2)
    ]
    assert losses[1] < losses[0] / 10


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.LBFGS(history_size=0), ValueError, "history_size"),
        (lambda: nn.LBFGS(max_iterations=0), ValueError, "max_iterations"),
        (lambda: nn.LBFGS(tolerance=-1), ValueError, "tolerance"),
        (lambda: setattr(nn.LBFGS(), "weight_decay", 0.1), AttributeError, "cannot set weight_decay=0.1"),
        (lambda: nn.LBFGS().step(nn.Parameter((2,)), np.ones(2)), TypeError, "a function such as"),
        (lambda: nn.LBFGS().step(nn.Parameter((2,)), nn.grad(ops.sum)), TypeError, "a scalar loss and"),
        (lambda: nn.LBFGS().step(nn.Parameter((2,)), lambda _: (1, np.ones(3))), ValueError, r"shape \(2,\)"),
        (nn.jit(lambda: nn.LBFGS().step(nn.Parameter((2,)), len)), RuntimeError, "compile only its function"),
        (
            lambda: fit_quietly(create_mlp(), iter([(X, LABELS)]), None, optimizer=nn.LBFGS()),
            ValueError,
            "an iterable",
        ),
        (
            lambda: fit_quietly(create_mlp(), X, LABELS, optimizer=nn.LBFGS(), ema_decay=0.9),
            ValueError,
            "got 0.9",
        ),
        (lambda: nn.RBM(3).fit(X > 0, optimizer=nn.LBFGS()), ValueError, "its own learning rule"),
    ],
)
def test_invalid_use_is_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()
