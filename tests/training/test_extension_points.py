"""Custom metrics, update rules that are written in ops, and the ownership of the training state."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
Y = X[:, :2] - X[:, 2:]


class MaxError(nn.Metric):
    higher_is_better = False

    def forward(self, outputs, targets):
        return nn.ops.max(abs(outputs - targets), axis=-1)


class Closeness(nn.Metric):
    name = "closeness_loss"  # the direction must not be read from the name
    higher_is_better = True

    def forward(self, outputs, targets):
        return -abs(outputs - targets)


def create_regressor():
    return nn.Sequential(nn.Dense(5, penalty=nn.Penalty(l1=0.01, l2=0.02)), nn.Tanh(), nn.Dense(2), seed=0)


def test_custom_metric_is_the_weighted_mean_of_its_scores():
    model, weights = create_regressor(), np.arange(40.0)
    logs = model.evaluate(X, Y, loss="mse", metrics=[MaxError()], sample_weight=weights, batch_size=7)
    assert logs["max_error"] == pytest.approx(np.average(abs(model.predict(X) - Y).max(1), weights=weights))


@pytest.mark.parametrize("metric", [MaxError(), Closeness()], ids=repr)
def test_monitors_take_the_direction_from_the_metric(metric):
    monitor = f"val_{metric.name}"
    stopping, schedule = (
        nn.EarlyStopping(monitor=monitor, patience=1),
        nn.ReduceOnPlateau(0.05, monitor=monitor, patience=0),
    )
    options = {"metrics": [metric], "validation": (X, Y), "callbacks": [stopping], "verbose": False}
    history = create_regressor().fit(X, Y, loss="mse", optimizer=nn.SGD(schedule), epochs=5, **options)
    assert stopping.best_epoch == 5
    assert history["learning_rate"] == [0.05] * 5


def test_custom_metric_is_saved_with_the_model(tmp_path):
    model = create_regressor()
    model.fit(X, Y, loss="mse", metrics=[MaxError()], verbose=False)
    model.save(tmp_path / "model")
    assert nn.load(tmp_path / "model", custom=[MaxError]).evaluate(X, Y) == model.evaluate(X, Y)


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1}, {"clip_norm": 0.5, "clip_value": 0.1}], ids=str
)
@pytest.mark.parametrize(
    ("optimizer_class", "settings"),
    [
        (nn.SGD, {}),
        (nn.SGD, {"momentum": 0.9}),
        (nn.SGD, {"momentum": 0.9, "nesterov": True}),
        (nn.Adam, {}),
        (nn.AdamW, {}),
        (nn.RMSprop, {}),
        (nn.RMSprop, {"momentum": 0.5}),
        (nn.Adagrad, {}),
    ],
)
def test_fused_update_equals_its_definition_in_ops(optimizer_class, settings, options):
    rule = dataclasses.replace(optimizer_class(0.01, **settings)._get_rule(), kernel=None)

    class Unfused(optimizer_class):
        def _get_rule(self):
            return rule

    fused, unfused = create_regressor(), create_regressor()
    for model, create_optimizer in ((fused, optimizer_class), (unfused, Unfused)):
        optimizer = create_optimizer(0.01, **settings, **options)
        model.fit(X, Y, loss="mse", optimizer=optimizer, epochs=2, batch_size=8, verbose=False)
    for name, expected in unfused.state_dict().items():
        assert_allclose(fused.state_dict()[name], expected, atol=2e-6)


def test_training_state_rejects_assignment():
    with pytest.raises(dataclasses.FrozenInstanceError):
        create_regressor()._training.optimizer = nn.Adam()
