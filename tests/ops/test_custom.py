"""`custom_op` and `check_gradients`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from fastnn import ops
from tiny import (
    LambdaLayer,
    assert_same_weights,
    create_fitted_model,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data()
tanh = nn.custom_op(np.tanh, lambda upstream, output, x: upstream * (1 - output**2))


def create_model(function):
    return nn.Sequential(nn.Dense(8), LambdaLayer(function), nn.Dense(3), seed=0)


def test_custom_op_trains_like_builtin_op():
    assert_same_weights(
        create_fitted_model(X, Y, create_model(tanh), epochs=3),
        create_fitted_model(X, Y, create_model(ops.tanh), epochs=3),
        1e-6,
    )


def test_custom_op_supports_multiple_inputs_and_output_shape():
    dot = nn.custom_op(
        lambda a, b: (a * b).sum(1),
        lambda upstream, _, a, b: (upstream[:, None] * b, None),
        shape=lambda a, b: a[:1],
    )
    _, (left, right) = nn.value_and_grad(lambda pair: ops.sum(dot(*pair)))((X, 2 * X))
    assert_allclose(left, 2 * X)
    assert not right.any()


def test_custom_op_preserves_denormals_and_cannot_mutate_input():
    def overwrite_input(x):
        denormals = np.float32(1e-40) * np.ones_like(x)
        x[...] = 0
        return denormals > 0

    assert_allclose(
        nn.Sequential(LambdaLayer(lambda x: nn.custom_op(overwrite_input)(x) + x)).predict(X), X + 1
    )


def test_training_resumes_exactly_after_exception_in_custom_op():
    calls = []

    def raise_on_eighth_call(x):
        calls.append(None)
        if len(calls) == 8:
            raise OSError("injected failure")
        return np.tanh(x)

    model = create_model(
        nn.custom_op(raise_on_eighth_call, lambda upstream, output, x: upstream * (1 - output**2))
    )
    with pytest.raises(OSError, match="injected failure"):
        fit_quietly(model, X, Y, batch_size=4)
    assert_same_weights(
        create_fitted_model(X, Y, model, batch_size=4),
        create_fitted_model(X, Y, create_model(tanh), batch_size=4),
    )


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (nn.custom_op(np.sum), r"result of sum must have the shape \(32, 8\), got \(\). Pass shape="),
        (nn.custom_op(np.sin, lambda upstream, *_: upstream.T), "gradient 0 of sin must have the shape"),
        (nn.custom_op(np.sin, lambda upstream, *_: (upstream, upstream)), "must return 1 gradients, got 2"),
    ],
)
def test_error_names_result_with_invalid_shape(op, message):
    with pytest.raises(ValueError, match=message):
        fit_quietly(create_model(op), X, Y) if "gradient" in message else create_model(op).predict(X[:32])


def test_training_rejects_op_without_backward():
    with pytest.raises(ValueError, match="sin has no gradient"):
        fit_quietly(create_model(nn.custom_op(np.sin)), X, Y)


@pytest.mark.parametrize("factor", [0, -1, 1.05])
def test_check_gradients_detects_incorrect_gradient(factor):
    incorrect_op = nn.custom_op(np.sin, lambda upstream, _, x: upstream * np.cos(x) * factor)
    with pytest.raises(AssertionError, match=r"gradient of inputs\[0\] at \[\d+, \d\] is"):
        nn.check_gradients(incorrect_op, X)
    with pytest.raises(AssertionError, match=r"gradient of 0\.weight"):
        nn.check_gradients(create_model(incorrect_op), (X > 0).astype(int))


def test_check_gradients_accepts_correct_gradients_and_preserves_weights():
    model = create_fitted_model(X, Y, create_model(ops.relu))
    initial_weights = model.state_dict()
    sequences = [generate_normal(3, 4), generate_normal(5, 4)]
    for function, *inputs in [(model, X), (tanh, X), (nn.CrossEntropy(), X, Y), (nn.GRU(3), sequences)]:
        assert nn.check_gradients(function, *inputs) < 0.01
    assert_same_weights(model, initial_weights)


def test_second_derivative_is_correct_or_raises():
    def differentiate_twice(function):
        return nn.value_and_grad(lambda x: ops.sum(nn.value_and_grad(function)(x)[1] ** 2))

    weight = generate_normal(4, 4)
    _, gradient = differentiate_twice(lambda x: ops.sum(ops.dense(x, weight) ** 2))(X)
    assert_allclose(gradient, 8 * X @ np.linalg.matrix_power(weight @ weight.T, 2), rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="cannot be differentiated again"):
        differentiate_twice(lambda x: ops.sum(tanh(x)))(X)
