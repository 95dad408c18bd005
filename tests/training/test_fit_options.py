"""Scaling, penalties, initial weights, schedules and callbacks."""

import csv
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import ops
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    save_and_reload,
)

X, Y = create_tabular_data()


def test_scaling_is_fitted_once_on_training_rows_and_inverted_by_predict(tmp_path):
    x = generate_normal(700, 4) * [1, 1e3, 1, 0] + [0, 0, 1e4, 0.1]
    x, y = x.astype(np.float32), x[:, :2] @ [[5e4], [70]] + 1e6
    model = nn.Sequential(nn.Rescale(2), nn.Normalize(), nn.Dense(1), nn.ScaleTargets(), seed=0)
    logs = fit_quietly(
        model,
        x,
        y[:, 0],
        loss="mse",
        optimizer=nn.SGD(0.1),
        epochs=5,
        validation=nn.Tail(0.1),
        metrics=["rmse"],
    )
    training_inputs = 2 * x[:630].astype(float)
    assert_allclose(model[1].mean, training_inputs.mean(axis=0), rtol=1e-6, atol=1e-4)
    assert_allclose(model[1].variance, [*training_inputs.var(axis=0)[:3], 1], rtol=1e-4)
    assert_allclose(
        [model[3].mean, model[3].variance], [y[:630].mean(axis=0), y[:630].var(axis=0)], rtol=1e-5
    )
    assert_allclose(model.predict(x), y, rtol=1e-4)
    assert logs["rmse"][0] == pytest.approx(np.sqrt(logs["loss"][0] * y[:630].var()), rel=1e-4)
    resumed = create_fitted_model(x[:50] + 1, y[:50], save_and_reload(model, tmp_path))
    for layer_index in (1, 3):
        assert_same_weights(resumed[layer_index], model[layer_index])


def test_scaling_statistics_use_sample_weights():
    weights, x = np.arange(40) % 3, np.where(np.arange(40)[:, None] % 3, X, -999)
    models = [
        nn.Sequential(nn.Normalize(), nn.Dense(4, initializer=np.eye(4)), nn.ScaleTargets()) for _ in "ab"
    ]
    fit_quietly(models[0], x, x, loss="mse", sample_weight=weights, epochs=0)
    fit_quietly(models[1], x.repeat(weights, 0), x.repeat(weights, 0), loss="mse", epochs=0)
    assert_same_weights(*models, 1e-5)


def test_scaling_that_cannot_be_fitted_raises():
    model = nn.Sequential(nn.Normalize(), create_mlp())
    with pytest.raises(ValueError, match=r"fit\(x, y, loss=..., epochs=0\)"):
        model.train_on_batch(X, Y, loss="cross_entropy")
    create_fitted_model(X, Y, model, epochs=0).train_on_batch(X[:2], Y[:2])
    assert_allclose(model[0].mean, X.mean(axis=0), atol=1e-6)
    for layers, message in (
        ([nn.ScaleTargets(), create_mlp()], "must be the last layer"),
        ([create_mlp(), nn.ScaleTargets()], "is for regression"),
    ):
        with pytest.raises(ValueError, match=message):
            fit_quietly(nn.Sequential(*layers), X, Y)


@pytest.mark.parametrize("clipping", [{}, {"clip_value": 1e9}], ids=["in the update", "in the graph"])
def test_penalties_add_their_value_and_gradient(clipping):
    def create_model(penalty, *penalty_layers):
        return nn.Sequential(
            nn.Sequential(nn.Dense(5, penalty=penalty), nn.Sigmoid(), *penalty_layers), nn.Dense(3), seed=0
        )

    model = create_model(
        nn.Penalty(l1=0.1, l2=0.2), nn.ActivityPenalty(l1=0.3, l2=0.4), nn.SparsityPenalty(0.5, target=0.1)
    )
    reference_model = create_model(None)
    reference_model.predict(X)

    def compute_loss(parameters):
        weight, hidden = parameters["0.0.weight"], reference_model[0](X)
        mean = ops.mean(hidden, 0)
        penalty = (
            ops.sum(0.1 * abs(weight) + 0.2 * weight**2) + ops.sum(0.3 * abs(hidden) + 0.4 * hidden**2) / 40
        )
        penalty += 0.5 * ops.sum(0.1 * ops.log(0.1 / mean) + 0.9 * ops.log(0.9 / (1 - mean)))
        return ops.cross_entropy(reference_model[1](hidden), Y) + penalty, penalty

    (total, penalty), gradients = nn.value_and_grad(compute_loss)(reference_model.parameters())
    nn.SGD(0.1).step(reference_model.parameters(), gradients)
    total, penalty = float(total), float(penalty)
    expected = pytest.approx({"loss": total, "data_loss": total - penalty, "penalty": penalty}, rel=1e-5)
    assert model.evaluate(X, Y, loss="cross_entropy") == expected
    assert model.train_on_batch(X, Y, loss="cross_entropy", optimizer=nn.SGD(0.1, **clipping)) == expected
    assert_same_weights(model, reference_model, 1e-6)


@pytest.mark.parametrize(
    ("name", "variance"), [("he", 2 / 180), ("lecun", 1 / 180), ("glorot", 2 / 630), ("orthogonal", 1 / 180)]
)
def test_initializers_have_expected_variance(name, variance):
    layer = nn.Conv2D(50, 3, initializer=name)
    layer(generate_normal(1, 3, 3, 20))
    matrix = layer.weight.numpy().reshape(180, 50)
    assert matrix.var() == pytest.approx(variance, rel=0.06)
    assert np.allclose(matrix.T @ matrix, np.eye(50), atol=1e-5) == (name == "orthogonal")


def test_model_loads_without_its_initializer_function(tmp_path):
    model = nn.Sequential(nn.Dense(3, initializer=lambda generator, shape: generator.integers(5, 7, shape)))
    model.predict(X)
    assert set(save_and_reload(model, tmp_path)[0].weight.numpy().flat) == {5, 6}
    with pytest.raises(ValueError, match=r"initializer's result must have the shape \(4, 3\)"):
        nn.Dense(3, initializer=lambda *_: np.ones(3))(X)


def test_defaults_train_deep_relu_network_and_lstm():
    (x, y), _ = nn.datasets.digits()
    deep = nn.Sequential(
        nn.Rescale(1 / 16),
        nn.Flatten(),
        *(layer for _ in range(20) for layer in (nn.Dense(64), nn.ReLU())),
        nn.Dense(10),
        seed=0,
    )
    recurrent = nn.Sequential(nn.Rescale(1 / 16), nn.Reshape((8, 8)), nn.LSTM(64), nn.Dense(10), seed=0)
    for model in (deep, recurrent):
        assert fit_quietly(model, x, y, epochs=15, metrics=["accuracy"])["accuracy"][-1] > 0.9


class HarmonicSchedule(nn.Schedule):
    def __call__(self, step):
        return 0.1 / (1 + step)


SCHEDULES = [
    nn.WarmUp(HarmonicSchedule(), epochs=1),
    nn.StepDecay(0.1, epochs=2, factor=0.5),
    nn.WarmUp(nn.CosineDecay(0.1, epochs=4), steps=7),
    nn.OneCycle(0.1, steps=30),
    nn.ReduceOnPlateau(0.1, monitor="accuracy", patience=1, min_delta=1, factor=0.5),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_schedule_resumes_from_file(schedule, tmp_path):
    def train_with_schedule(epochs):
        model = create_fitted_model(X, Y)  # the schedule does not begin at the model's first step
        return model, fit_quietly(
            model, X, Y, optimizer=nn.RMSprop(schedule), epochs=epochs, batch_size=8, metrics=["accuracy"]
        )

    uninterrupted, logs = train_with_schedule(6)
    model = save_and_reload(train_with_schedule(2)[0], tmp_path, HarmonicSchedule)
    assert fit_quietly(model, X, Y, epochs=4, batch_size=8) == {
        name: values[2:] for name, values in logs.items()
    }
    assert_same_weights(model, uninterrupted)
    decay_counts = np.array([0, 0, 0, 1, 1, 2]) * isinstance(schedule, nn.ReduceOnPlateau)
    assert_allclose(logs["learning_rate"], schedule(np.arange(4, 30, 5), 5) / 2**decay_counts)


def test_epoch_interrupted_in_validation_is_completed_by_next_fit(tmp_path):
    call_counter = itertools.count()

    def load_validation_batches():
        if next(call_counter) == 2:
            raise KeyboardInterrupt
        return [(X[:32], Y[:32]), (X[32:], Y[32:])]

    def create_optimizer():
        return nn.Adam(nn.ReduceOnPlateau(0.1, patience=0, min_delta=9))

    model, uninterrupted = create_mlp(), create_mlp()
    logs = fit_quietly(uninterrupted, X, Y, optimizer=create_optimizer(), epochs=5, validation=(X, Y))
    with pytest.raises(KeyboardInterrupt):
        fit_quietly(model, X, Y, optimizer=create_optimizer(), epochs=5, validation=load_validation_batches)
    model = save_and_reload(model, tmp_path)
    assert fit_quietly(model, X, Y, epochs=3, validation=load_validation_batches) == {
        name: values[2:] for name, values in logs.items()
    }
    assert_same_weights(model, uninterrupted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.CosineDecay(0.1), "either steps or epochs"),
        (lambda: nn.SGD(0.1, nesterov=True), "needs a positive momentum"),
        (lambda: nn.Adam(clip_norm=0), "clip_norm must be in"),
        (lambda: nn.Dense(3, initializer="xavier"), "must be one of"),
        (lambda: nn.Dense(3, penalty=0.1), "such as fastnn.L2"),
        (
            lambda: fit_quietly(create_mlp(), X, Y, optimizer=nn.Adam(nn.ReduceOnPlateau(0.1))),
            "monitors 'val_loss'",
        ),
        (lambda: fit_quietly(create_mlp(), X, Y, callbacks=[nn.ReduceOnPlateau(0.1)]), "not a callback"),
        (
            lambda: fit_quietly(create_mlp(), X, Y, callbacks=[nn.Checkpoint("no/such/model")]),
            "does not exist",
        ),
        (lambda: fit_quietly(create_mlp(), X, Y, callbacks=[nn.Checkpoint("{val_loss}")]), "may use only"),
        (
            lambda: fit_quietly(
                create_mlp(), X, Y, callbacks=[type("Old", (nn.Callback,), {"on_batch_end": print})()]
            ),
            "never calls Old",
        ),
        (lambda: nn.Conv2D(3, 8, 3), r"Conv2D takes \['filters', 'kernel_size'"),
        (lambda: fit_quietly(create_mlp(), X, Y, metrics=[nn.F1(threshold=0.3)]), "needs sigmoid outputs"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_invalid_option_raises_descriptive_error(call, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        call()


def test_checkpoints_save_each_epoch_or_best_across_fits(tmp_path):
    best_path, states = tmp_path / "best", []
    options = {"validation": (X, (Y + 1) % 3), "epochs": 2}  # training increases this loss
    callbacks = [
        nn.Checkpoint(tmp_path / "at{epoch:02d}"),
        nn.Checkpoint(best_path, monitor="val_loss"),
        EpochCallback(lambda m, _: states.append(m.state_dict())),
    ]
    create_fitted_model(X, Y, optimizer=nn.Adam(0.2), callbacks=callbacks, **options)
    fit_quietly(
        nn.load(tmp_path / "at02"), X, Y, callbacks=[nn.Checkpoint(best_path, monitor="val_loss")], **options
    )
    assert_same_weights(nn.load(best_path), states[0])
    assert_same_weights(nn.load(tmp_path / "at02"), states[1])


def test_csv_log_appends_and_never_overwrites(tmp_path):
    class NamedOutputModel(nn.Model):
        def __init__(self):
            self.backbone = create_mlp()

        def forward(self, x):
            return {"=1,é": self.backbone(x)}

    path, model, y = tmp_path / "log.csv", NamedOutputModel(), {"=1,é": Y}
    losses = fit_quietly(model, X, y, epochs=2, callbacks=[nn.CSVLog(path)])["loss"]
    path.write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().strip().replace(b"\n", b"\r\n")
    )  # BOM and CRLF, as a spreadsheet writes them
    losses += fit_quietly(model, X, y, callbacks=[nn.CSVLog(path)])["loss"]
    with pytest.raises(ValueError, match="pass another path"):
        fit_quietly(model, X, y, metrics=["accuracy"], callbacks=[nn.CSVLog(path)])
    header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    assert header == ["epoch", "loss", "'=1,é_loss"]
    assert_array_equal(np.array(rows, float), np.transpose([[1, 2, 3], losses, losses]))


def test_gradient_norms_are_per_layer_and_do_not_affect_training():
    model, callback = create_mlp(), nn.GradientNorms()
    model.predict(X)
    _, gradients = nn.value_and_grad(lambda _: ops.cross_entropy(model(X), Y))(model.parameters())
    fit_quietly(model, X, Y, batch_size=40, epochs=2, callbacks=[callback])
    expected = {
        name: np.hypot(*(np.linalg.norm(gradients[f"{name}.{part}"]) for part in ("weight", "bias")))
        for name in "03"
    }
    assert {name: values[0] for name, values in callback.norms.items()} == pytest.approx(expected, rel=1e-5)
    assert_same_weights(model, create_fitted_model(X, Y, batch_size=40, epochs=2))


def test_fit_after_end_of_decay_warns():
    model, data = nn.Sequential(nn.Dense(1)), (np.ones((4, 2)), np.ones(4))
    model.fit(*data, loss="mse", optimizer=nn.SGD(nn.CosineDecay(0.1, epochs=2)), verbose=False)
    model.fit(*data, verbose=False)
    with pytest.warns(UserWarning, match="has ended at a learning rate of 0") as caught:
        model.fit(*data, verbose=False)
    assert caught[0].filename == __file__
