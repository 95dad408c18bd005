"""A model's own `train_step` inside `fit`."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from compiled_steps import X, Y, assert_same_weights
from custom_steps import GAN, SupervisedNetwork
from fastnn import ops
from tiny import EpochCallback


def fit_model(model, *data, **options):
    return model.fit(*data, **{"epochs": 2, "batch_size": 5, "verbose": False} | options)


class BuiltInNetwork(SupervisedNetwork):
    train_step = nn.Model.train_step

    def __init__(self, *layers):
        self.seed, self.layers = 0, [nn.Dense(8), *layers, nn.Tanh(), nn.Dense(3)]


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5}], ids=["plain", "averaged"])
def test_step_that_restates_the_built_in_one_gives_its_weights_and_logs(options):
    def create_optimizer():
        return nn.AdamW(
            nn.OneCycle(0.01, epochs=3), groups=[nn.ParameterGroup("*.bias", learning_rate_scale=2)]
        )

    def create_layers():
        return nn.Normalize(), nn.Dropout(0.3)

    model, expected = (
        SupervisedNetwork(create_optimizer(), *create_layers()),
        BuiltInNetwork(*create_layers()),
    )
    options = {"epochs": 3, "validation": (X[:7], Y[:7]), "metrics": ["accuracy"], **options}
    history = fit_model(model, X, Y, **options)
    expected_history = fit_model(
        expected, X, Y, loss="cross_entropy", optimizer=create_optimizer(), **options
    )
    for name, parameter in expected.parameters().items():
        assert_array_equal(model.parameters()[name].numpy(), parameter.numpy())
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    for name in ("loss", "val_loss", "val_accuracy"):
        assert_allclose(history[name], expected_history[name], rtol=1e-6)


def test_fit_equals_a_loop_over_the_eager_method():
    model, expected = (SupervisedNetwork(nn.Adam(0.01), nn.BatchNorm()) for _ in range(2))
    weights = np.arange(1.0, 13)
    fit_model(model, X, Y, sample_weight=weights, shuffle=False)
    logs = model.train_on_batch(X, Y)
    expected.predict(X)
    for start in (0, 5, 10) * 2:
        expected.train_step(*(array[start : start + 5] for array in (X, Y, weights)))
    assert logs == {"loss": expected.train_step(X, Y)}
    assert_same_weights(model, expected)


def test_gan_is_built_and_seeded_by_its_step_and_logs_each_loss():
    first, second, other = GAN(), GAN(), GAN(seed=1)
    histories = [fit_model(model, X, validation=X) for model in (first, second, other)]
    assert histories[0] == histories[1] != histories[2]
    assert_same_weights(first, second)
    for prefix in ("", "val_"):
        total = np.add(histories[0][f"{prefix}critic_loss"], histories[0][f"{prefix}generator_loss"])
        assert_allclose(histories[0][f"{prefix}loss"], total)
    assert first.predict(np.ones((4, 3))).shape == (4, 5)


def test_validation_and_evaluate_change_no_state():
    model, expected = GAN(), GAN()
    assert model.evaluate(X).keys() == {"loss", "critic_loss", "generator_loss"}
    fit_model(model, X, validation=X[::-1])
    assert model.evaluate(X) == model.evaluate(X)
    fit_model(expected, X)
    assert_same_weights(model, expected)


class StopTraining(Exception):
    pass


def test_script_resumes_from_its_checkpoint_bit_identically(tmp_path):
    def run_script(path, interrupted_epoch=None):
        def change_settings(model, epoch):
            model.optimizers["critic"].learning_rate *= 0.5

        def interrupt(model, epoch):
            if epoch == interrupted_epoch:
                model.save(path)
                raise StopTraining

        model = nn.load(path, custom=[GAN]) if path.exists() else GAN()
        callbacks = [EpochCallback(change_settings), EpochCallback(interrupt)]
        fit_model(model, X, epochs=6 - model.epochs_trained, callbacks=callbacks)
        return model

    with pytest.raises(StopTraining):
        run_script(tmp_path / "interrupted", 2)
    assert_same_weights(run_script(tmp_path / "interrupted"), run_script(tmp_path / "whole"))


def save_and_load(model, path):
    model.save(path)
    return nn.load(path, custom=[type(model)])


@pytest.mark.parametrize(
    "copy_model",
    [
        save_and_load,
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
    ],
    ids=["file", "copy", "pickle"],
)
def test_copy_continues_bit_identically(copy_model, tmp_path):
    for model, data in ((GAN(), [X]), (SupervisedNetwork(nn.Muon(nn.WarmUp(0.01, steps=9))), [X, Y])):
        fit_model(model, *data)
        clone = copy_model(model, tmp_path / "model")
        assert fit_model(clone, *data) == fit_model(model, *data)
        assert_same_weights(clone, model)


def test_callbacks_change_optimizers_and_frozen_layers():
    def change_settings(model, epoch):
        model.layers[0].frozen = True
        model.optimizer.clip_value = 1e-3
        states.append(model.state_dict())

    model, states = SupervisedNetwork(nn.SGD(1.0)), []
    fit_model(model, X, Y, batch_size=12, callbacks=[EpochCallback(change_settings)])
    assert_array_equal(states[1]["layers.0.weight"], states[0]["layers.0.weight"])
    assert abs(states[1]["layers.2.weight"] - states[0]["layers.2.weight"]).max() == pytest.approx(
        1e-3, rel=1e-3
    )


def test_divergence_restores_the_weights_and_resets_the_optimizer():
    model, expected = SupervisedNetwork(nn.Adam(1e38)), SupervisedNetwork(nn.Adam(0.01))
    with pytest.raises(nn.DivergenceError, match="Lower the learning rate, clip"):
        fit_model(model, X, Y, epochs=20)
    model.optimizer.learning_rate = 0.01
    assert fit_model(model, X, Y) == fit_model(expected, X, Y)


def test_string_labels_trees_iterables_and_profile():
    class TwoInputNetwork(SupervisedNetwork):
        def train_step(self, x, y, training):
            loss = super().train_step(x["left"] + x["right"], y["label"])
            return {"loss": loss, "is_training": float(training), "offset": y["offset"]}

    batch = {"left": X, "right": X}, {"label": Y, "offset": np.arange(12.0)}
    history = fit_model(TwoInputNetwork(nn.Adam()), lambda: iter([batch, batch]), validation=batch, epochs=1)
    assert [history[name] for name in ("is_training", "val_is_training", "offset")] == [[1], [0], [5.5]]

    model, names = SupervisedNetwork(nn.Adam(0.1)), np.array(["a", "b", "c"])[Y]
    fit_model(model, X, names, epochs=30)
    assert_array_equal(model.predict_classes(X), names)
    assert any("update" in entry.kernel for entry in model.profile(X, names))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mse"}, "loss must be None, got 'mse': SupervisedNetwork has a train_step"),
        ({"optimizer": nn.Adam()}, "optimizer must be None"),
        ({"class_weight": "balanced"}, "cannot weigh classes"),
        ({"micro_batch_size": 2}, "micro_batch_size=2 needs the built-in training step"),
        ({"callbacks": [nn.GradientNorms()]}, "GradientNorms needs the built-in training step"),
        ({"y": Y + 1}, "labels in y must be integers from 0 to 2"),
        ({"y": None}, "y"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_update(options, message):
    model = SupervisedNetwork(nn.Adam())
    model.predict(X)
    expected = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        fit_model(model, X, **{"y": Y} | options)
    assert_same_weights(model, expected)


def count_steps(model, x):
    model.step_count += 1
    return SupervisedNetwork.train_step(model, x, x[:, 0] > 0)


def use_outer_optimizer(model, x, optimizer=nn.Adam()):  # noqa: B008
    optimizer.step(
        model.trainable_parameters(), nn.grad(lambda _: ops.sum(model(x)))(model.trainable_parameters())
    )
    return 0.0


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda model, x: ops.mean(model(x)), ValueError, "updates no parameter"),
        (lambda model, x: None, TypeError, "must return its loss, or a dict"),
        (lambda model, x: {"score": 1.0}, ValueError, r"ends in 'loss', got \['score'\]"),
        (lambda model: 0.0, TypeError, "must take x"),
        (lambda model, x: use_outer_optimizer(model, x), ValueError, "which the model does not hold"),  # noqa: PLW0108
        (count_steps, RuntimeError, "changes 'step_count'"),
    ],
)
def test_invalid_step_is_rejected(function, error, message):
    model = type("Network", (SupervisedNetwork,), {"train_step": function})(nn.Adam())
    model.step_count = 0
    with pytest.raises(error, match=message):
        fit_model(model, X)


def test_sample_weights_that_the_step_would_ignore_are_rejected():
    class UnweightedNetwork(SupervisedNetwork):
        def train_step(self, x, y):
            return super().train_step(x, y)

    with pytest.raises(ValueError, match=r"sample weights, but train_step takes only \['x', 'y'\]"):
        fit_model(UnweightedNetwork(nn.Adam()), X, Y, sample_weight=np.ones(12))
