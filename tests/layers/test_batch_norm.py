"""How training updates and restores the running statistics of batch normalization."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data(96)


def create_batch_norm_model():
    return nn.Sequential(nn.BatchNorm(), nn.Dense(3), seed=0)


def test_single_row_batch_trains_without_updating_statistics():
    with_row, without_row = (
        create_fitted_model(X[:row_count], Y[:row_count], create_batch_norm_model(), shuffle=False)
        for row_count in (33, 32)
    )
    for name in ("running_mean", "running_variance"):
        assert_allclose(getattr(with_row[0], name), getattr(without_row[0], name), rtol=0, equal_nan=False)
    assert not np.array_equal(with_row[1].weight, without_row[1].weight)


def test_statistics_are_a_cumulative_mean_then_use_momentum_0_1():
    layer = create_fitted_model(X, Y, create_batch_norm_model(), batch_size=8, shuffle=False)[0]
    means = X.reshape(12, 8, 4).mean(axis=1)
    assert_allclose(
        layer.running_mean, 0.81 * means[:10].mean(axis=0) + 0.09 * means[10] + 0.1 * means[11], atol=1e-6
    )


def test_inference_loss_matches_training_loss_with_a_large_input_offset():
    x, model = X + 1e4, create_batch_norm_model()
    logs = fit_quietly(model, x, Y, optimizer=nn.SGD(0.0))
    assert model.evaluate(x, Y)["loss"] == pytest.approx(logs["loss"][0], rel=0.05)
    assert_allclose(model[0].running_variance, X.var(axis=0), rtol=0.1)


def test_early_stopping_restores_running_statistics():
    model, states = nn.Sequential(nn.Dense(4), create_batch_norm_model(), seed=0), []
    callbacks = [nn.EarlyStopping(), EpochCallback(lambda model, _: states.append(model.state_dict()))]
    fit_quietly(
        model, X, Y, optimizer=nn.Adam(0.1), epochs=3, validation=(X, (Y + 1) % 3), callbacks=callbacks
    )
    assert not np.array_equal(states[0]["1.0.running_mean"], states[-1]["1.0.running_mean"])
    assert_same_weights(model, states[0])


@pytest.mark.parametrize(
    "get_frozen_layer", [lambda body: body, lambda body: body[0]], ids=["parent", "layer"]
)
def test_frozen_layer_uses_running_statistics_without_updating_them(get_frozen_layer):
    body = create_batch_norm_model()
    model = create_fitted_model(X, Y, nn.Sequential(body, nn.Dense(3), seed=0))
    get_frozen_layer(body).frozen = True
    before, x = body[0].state_dict(), 3 * generate_normal(96, 4, seed=1) + 2
    logs = fit_quietly(model, x, Y, optimizer=nn.SGD(0.0))
    assert_same_weights(body[0], before)
    assert logs["loss"][0] == pytest.approx(model.evaluate(x, Y)["loss"])


def test_divergence_restores_finite_statistics():
    model = create_fitted_model(
        X, X[:, :3], nn.Sequential(nn.Dense(4), create_batch_norm_model(), seed=0), loss="mse"
    )
    before = model.state_dict()
    with pytest.raises(nn.DivergenceError):
        fit_quietly(model, X, X[:, :3], optimizer=nn.SGD(1e6), epochs=50)
    assert_same_weights(model, before)
